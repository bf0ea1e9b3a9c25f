//! Our matmul as a WebAssembly module, which `speed.py` builds with and without SIMD and times in Node.js.

use tilegrad_native::{MatMut, MatRef, Matmul};

/// Multiplies an [m, k] matrix by the transpose of an [n, k] one, `times` times, and returns one of the sums.
#[unsafe(no_mangle)]
pub extern "C" fn multiply(m: usize, n: usize, k: usize, times: usize) -> f32 {
    let (a, b, mut c) = (vec![0.5f32; m * k], vec![0.25f32; n * k], vec![0.0; m * n]);
    for _ in 0..times {
        let product = Matmul::new(MatRef::new(&a, m, k).unwrap(), MatRef::new(&b, n, k).unwrap().t());
        product.run(MatMut::new(&mut c, m, n).unwrap()).unwrap();
    }
    c[m * n - 1]
}
