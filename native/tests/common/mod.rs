//! What the kernel tests share.
#![allow(dead_code)]

use amx_model as _; // under emulation, this adds the `amx` kernel
use tilegrad_native::internal::Number;
use tilegrad_native::{Kernel, MatRef, PackedMatrix, plain};

/// Every kernel, or only the one that `TILEGRAD_TEST_KERNEL` names, which must then be available.
pub fn kernels() -> Vec<Kernel> {
    std::env::var("TILEGRAD_TEST_KERNEL")
        .map_or_else(|_| Kernel::available().to_vec(), |name| vec![Kernel::named(&name).unwrap()])
}

/// Runs `work` on 1, 2 and 3 threads, checks that the bits are the same, and returns them.
#[track_caller]
pub fn at_any_thread_count<const N: usize>(work: impl Fn() -> [Vec<f32>; N] + Sync) -> [Vec<f32>; N] {
    if cfg!(target_family = "wasm") {
        return work();
    }
    static POOLS: std::sync::OnceLock<[rayon::ThreadPool; 3]> = std::sync::OnceLock::new();
    let pools = POOLS
        .get_or_init(|| [1, 2, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap()));
    let [first, others @ ..] = pools.each_ref().map(|pool| pool.install(&work));
    let bits = |results: &[Vec<f32>; N]| results.iter().flatten().map(|value| value.to_bits()).collect::<Vec<_>>();
    assert!(others.iter().all(|other| bits(other) == bits(&first)), "the thread count changed a bit");
    first
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], what: impl std::fmt::Debug) {
    let error = plain::error(actual, expected);
    assert!(error < 1e-5, "{what:?} is wrong by {error:e}");
}

/// The transpose of a weight, written `part` rows at a time.
pub fn packed_weight(
    kernel: Kernel,
    number: Number,
    weight: &[f32],
    [outputs, inputs]: [usize; 2],
    part: usize,
) -> PackedMatrix {
    let mut packed = PackedMatrix::zeroed(inputs, outputs, number, kernel).unwrap();
    for first in (0..outputs).step_by(part) {
        let rows = MatRef::new(&weight[first * inputs..], part.min(outputs - first), inputs).unwrap();
        packed.write_columns(first, rows.t()).unwrap();
    }
    packed
}

pub fn nans(count: usize) -> Vec<f32> {
    vec![f32::NAN; count]
}

/// Seeded choices.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 += 1;
        ((f64::from(plain::noise(2, self.0)[1]) + 1.0) / 2.0 * count as f64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn noise(&mut self, count: usize) -> Vec<f32> {
        self.0 += 1;
        plain::noise(count, self.0)
    }
}
