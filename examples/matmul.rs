//! The matmul library on its own: a linear layer whose epilogue is partly built in and partly yours.
//!
//!     cargo run --example matmul

use std::time::Instant;
use tilegrad_native::{Activation, Error, Kernel, MatMut, MatRef, Matmul, PackedMatrix, Position, bf16};

fn main() -> Result<(), Error> {
    let (m, n, k) = (256, 3072, 768);
    let wave = |count: usize| (0..count).map(|i| (i as f32).sin()).collect::<Vec<_>>();
    let (x, weight, bias, gains) = (wave(m * k), wave(n * k), wave(n), wave(n));
    let mut y = vec![0.0; m * n];

    // y = gelu(x · weightᵀ + bias), then a gain for each column and a cap. The closure gets each piece
    // of a row while it is still in the nearest cache, so it costs no pass over memory.
    let gain_and_cap = |at: Position, values: &mut [f32]| {
        for (value, gain) in values.iter_mut().zip(&gains[at.col..]) {
            *value = (*value * gain).min(6.0);
        }
    };
    let (a, b) = (MatRef::new(&x, m, k)?, MatRef::new(&weight, n, k)?.t());
    let mut time = |name: &str, product: &dyn Fn(MatMut) -> Result<(), Error>| {
        let start = Instant::now();
        (0..20).try_for_each(|_| product(MatMut::new(&mut y, m, n)?))?;
        let gflops = 20.0 * 2.0 * (m * n * k) as f64 / start.elapsed().as_secs_f64() / 1e9;
        println!("{name:24} {gflops:6.0} GFLOP/s   y[0][1] = {:.3}", y[1]);
        Ok(())
    };
    println!("{m}x{n}x{k} on {}", Kernel::best());
    time("plain", &|y| Matmul::new(a, b).run(y))?;
    time("bias, GELU and a closure", &|y| {
        Matmul::new(a, b).bias(&bias).activation(Activation::GeluTanh).then(&gain_and_cap).run(y)
    })?;

    // Weights that serve many products can be packed once.
    let packed = PackedMatrix::new(b, Kernel::best())?;
    time("packed beforehand", &|y| Matmul::new(a, &packed).run(y))?;

    // 16-bit inputs, with f32 sums.
    let [x, weight] = [&x, &weight].map(|values| values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>());
    time("bf16", &|y| Matmul::new(MatRef::new(&x, m, k)?, MatRef::new(&weight, n, k)?.t()).run(y))
}
