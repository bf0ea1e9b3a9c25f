//! Sums. Each is cut into pieces by its size alone, so the thread count changes no bit.

use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::{PIECE, Region};
use crate::simd::{Simd, Vector, vectorize};
use rayon::prelude::*;

#[inline(always)]
pub(crate) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for i in s.steps(a.len()) {
        sum = s.load(&a[i..]).mul_add(s.load(&b[i..]), sum);
    }
    sum.sum()
}

/// The square of a gradient's norm.
pub fn sum_of_squares(kernel: Kernel, values: &[f32]) -> f64 {
    let _region = Region::of(values.len().div_ceil(2 * PIECE));
    sum_by_halves(kernel, values)
}

fn sum_by_halves(kernel: Kernel, values: &[f32]) -> f64 {
    if values.len() > 2 * PIECE {
        let (left, right) = values.split_at((values.len() / 2).next_multiple_of(PIECE));
        let (left, right) = rayon::join(|| sum_by_halves(kernel, left), || sum_by_halves(kernel, right));
        return left + right;
    }
    vectorize!(kernel, |s| {
        let mut total = 0.0;
        for run in values.chunks(512) {
            total += f64::from(dot(s, run, run));
        }
        total
    })
}

/// Columns that one task sums over all `rows`: whole cache lines, and enough of them to repay a hand-off.
pub(crate) fn columns_per_piece(rows: usize) -> usize {
    (PIECE / rows.max(1)).max(1).next_multiple_of(32)
}

/// Writes the sum of the rows of `matrix`, [rows, sums.len()], or adds it: the gradient of a bias.
pub fn column_sums(kernel: Kernel, sums: &mut [f32], matrix: &[f32], accumulate: bool) -> Result<()> {
    let cols = sums.len();
    let rows = matrix.len().checked_div(cols).unwrap_or(0);
    same("the length of the matrix to sum", matrix.len(), rows * cols)?;
    let width = columns_per_piece(rows).max((cols / 24).next_multiple_of(16));
    let _region = Region::of(cols.div_ceil(width));
    sums.par_chunks_mut(width).enumerate().for_each(|(index, sums)| {
        if !accumulate {
            sums.fill(0.0);
        }
        vectorize!(kernel, |_s| for row in matrix.chunks(cols) {
            for (sum, value) in sums.iter_mut().zip(&row[index * width..]) {
                *sum += value;
            }
        });
    });
    Ok(())
}

/// `out += factor * x`.
pub fn add_scaled(kernel: Kernel, out: &mut [f32], x: &[f32], factor: f32) -> Result<()> {
    same("the length of what is added", x.len(), out.len())?;
    out.par_chunks_mut(PIECE).zip(x.par_chunks(PIECE)).for_each(|(out, x)| {
        vectorize!(kernel, |_s| for (out, x) in out.iter_mut().zip(x) {
            *out += factor * x;
        });
    });
    Ok(())
}
