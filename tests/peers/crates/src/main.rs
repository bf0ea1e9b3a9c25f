//! `matmul-crates THREADS MxNxK` prints each crate's GFLOP/s on row-major f32, as JSON.
//! matrixmultiply takes its threads from `MATMUL_NUM_THREADS`.

use std::time::Instant;

fn gflops(flop: f64, mut run: impl FnMut()) -> f64 {
    run();
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed().as_secs_f64() < 0.15 {
        let start = Instant::now();
        run();
        times.push(start.elapsed());
    }
    times.sort();
    flop / times[times.len() / 2].as_secs_f64() / 1e9
}

fn main() {
    let arguments = std::env::args().skip(1).collect::<Vec<_>>().join("x");
    let sizes: Vec<usize> = arguments.split('x').map(|size| size.parse().expect("a number")).collect();
    let [threads, m, n, k] = sizes[..] else { panic!("give THREADS MxNxK") };
    let wave = |count: usize| (0..count).map(|i| (i % 97) as f32 / 97.0 - 0.5).collect::<Vec<_>>();
    let (a, b, mut c, flop) = (wave(m * k), wave(k * n), wave(m * n), 2.0 * (m * n * k) as f64);
    let (a, b, c, wide, deep) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr(), n as isize, k as isize);
    let threads = if threads == 1 { gemm::Parallelism::None } else { gemm::Parallelism::Rayon(threads) };
    // SAFETY: the matrices have the sizes and strides given.
    let (gemm, matrixmultiply) = unsafe {
        (
            gflops(flop, || {
                gemm::gemm(m, n, k, c, 1, wide, false, a, 1, deep, b, 1, wide, 0.0, 1.0, false, false, false, threads)
            }),
            gflops(flop, || matrixmultiply::sgemm(m, k, n, 1.0, a, deep, 1, b, wide, 1, 0.0, c, wide, 1)),
        )
    };
    println!(r#"{{"gemm":{gemm},"matrixmultiply":{matrixmultiply}}}"#);
}
