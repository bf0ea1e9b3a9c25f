//! Softmax, and the row operations that attention and the loss build it from.

use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::rows_per_piece;
use crate::simd::{Simd, Vector, vectorize};
use rayon::prelude::*;

/// Turns each row of `cols` values, times `factor`, into probabilities, in place.
pub fn softmax(kernel: Kernel, values: &mut [f32], cols: usize, factor: f32) -> Result<()> {
    if values.is_empty() {
        return Ok(());
    }
    same("the length of the last row", (values.len() - 1) % cols.max(1) + 1, cols)?;
    values.par_chunks_mut(rows_per_piece(cols) * cols).for_each(|rows| {
        vectorize!(kernel, |s| for row in rows.chunks_mut(cols) {
            scale(s, row, factor);
            let largest = largest(s, row);
            let sum = exponentiate(s, row, largest);
            scale(s, row, 1.0 / sum);
        });
    });
    Ok(())
}

#[inline(always)]
pub(crate) fn largest<S: Simd>(s: S, row: &[f32]) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for i in s.steps(row.len()) {
        largest = largest.max(s.load_or(&row[i..], f32::NEG_INFINITY));
    }
    largest.largest()
}

/// Replaces each x by `exp(x - shift)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, row: &mut [f32], shift: f32) -> f32 {
    let mut total = 0.0f64;
    // Short runs keep a vocabulary's worth of small terms from being rounded away.
    for run in row.chunks_mut(1024) {
        let mut sum = s.splat(0.0);
        for i in s.steps(run.len()) {
            let value = s.exp(s.load_or(&run[i..], f32::NEG_INFINITY) - s.splat(shift));
            s.store(&mut run[i..], value);
            sum = sum + value;
        }
        total += f64::from(sum.sum());
    }
    total as f32
}

#[inline(always)]
pub(crate) fn scale<S: Simd>(s: S, row: &mut [f32], factor: f32) {
    for i in s.steps(row.len()) {
        let value = s.load(&row[i..]) * s.splat(factor);
        s.store(&mut row[i..], value);
    }
}
