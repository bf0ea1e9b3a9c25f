//! Softmax, and the row operations that attention and the loss build it from.

use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::rows_per_piece;
use crate::simd::{ABREAST, Simd, Vector, vectorize};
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
    let (mut largest, mut groups) = ([s.splat(f32::NEG_INFINITY); ABREAST], row.chunks_exact(ABREAST * S::LANES));
    for group in &mut groups {
        for (largest, values) in largest.iter_mut().zip(group.chunks_exact(S::LANES)) {
            *largest = largest.max(s.load(values));
        }
    }
    for values in groups.remainder().chunks(S::LANES) {
        largest[0] = largest[0].max(s.load_or(values, f32::NEG_INFINITY));
    }
    largest[0].max(largest[1]).max(largest[2].max(largest[3])).largest()
}

/// Replaces each x by `exp(x - shift)`, and returns their sum. No x is above `shift`.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, row: &mut [f32], shift: f32) -> f32 {
    let (mut total, shift) = (0.0f64, s.splat(shift));
    // Short runs keep a vocabulary's worth of small terms from being rounded away.
    for run in row.chunks_mut(1024) {
        let (mut sum, mut groups) = (s.splat(0.0), run.chunks_exact_mut(ABREAST * S::LANES));
        for group in &mut groups {
            let mut values = [shift; ABREAST];
            for (i, value) in values.iter_mut().enumerate() {
                *value = s.load(&group[i * S::LANES..]) - shift;
            }
            for (i, value) in s.exp_of_each(values).into_iter().enumerate() {
                s.store(&mut group[i * S::LANES..], value);
                sum = sum + value;
            }
        }
        for values in groups.into_remainder().chunks_mut(S::LANES) {
            let value = s.exp(s.load_or(values, f32::NEG_INFINITY) - shift);
            s.store(values, value);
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
