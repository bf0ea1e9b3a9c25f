//! The rungs below the real matmul, for `tilegrad bench ladder`.
//! Each computes `out [m, n] = x [m, k] · weight [n, k]ᵀ` on one thread; m and n are multiples of 8.
#![allow(clippy::needless_range_loop)] // the loops are the lesson

use crate::Kernel;
use crate::simd::{Simd, Vector, vectorize};

/// The definition. Each sum waits for the one before it.
pub fn naive(_: Kernel, out: &mut [f32], x: &[f32], weight: &[f32], k: usize) {
    let n = weight.len() / k;
    for i in 0..x.len() / k {
        for j in 0..n {
            let mut sum = 0.0;
            for p in 0..k {
                sum += x[i * k + p] * weight[j * k + p];
            }
            out[i * n + j] = sum;
        }
    }
}

/// One instruction for each multiply and add, on eight sums that need not wait for one another.
pub fn fused(kernel: Kernel, out: &mut [f32], x: &[f32], weight: &[f32], k: usize) {
    #[inline(always)]
    fn run<S: Simd>(_: S, out: &mut [f32], x: &[f32], weight: &[f32], k: usize) {
        let n = weight.len() / k;
        for i in (0..x.len() / k).step_by(8) {
            let rows: [&[f32]; 8] = std::array::from_fn(|row| &x[(i + row) * k..][..k]);
            for j in 0..n {
                let mut sums = [0.0f32; 8];
                for (p, &w) in weight[j * k..][..k].iter().enumerate() {
                    for row in 0..8 {
                        let (x, sum) = (rows[row][p], sums[row]);
                        sums[row] = if S::FUSED { x.mul_add(w, sum) } else { x * w + sum };
                    }
                }
                (0..8).for_each(|row| out[(i + row) * n + j] = sums[row]);
            }
        }
    }
    vectorize!(kernel, |s| run(s, out, x, weight, k));
}

/// A vector of terms at a time, for 2 × 4 sums held in registers.
pub fn unrolled(kernel: Kernel, out: &mut [f32], x: &[f32], weight: &[f32], k: usize) {
    let n = weight.len() / k;
    vectorize!(kernel, |s| for (i, x) in x.chunks_exact(2 * k).enumerate() {
        for (j, weight) in weight.chunks_exact(4 * k).enumerate() {
            let mut sums = [[s.splat(0.0); 4]; 2];
            for p in s.steps(k) {
                for row in 0..2 {
                    for col in 0..4 {
                        let (x, w) = (s.load(&x[row * k..][p..k]), s.load(&weight[col * k..][p..k]));
                        sums[row][col] = x.mul_add(w, sums[row][col]);
                    }
                }
            }
            for row in 0..2 {
                for col in 0..4 {
                    out[(2 * i + row) * n + 4 * j + col] = sums[row][col].sum();
                }
            }
        }
    });
}
