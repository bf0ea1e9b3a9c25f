//! One query, as in decoding. It would fill one lane of a tile's vectors, so here they run along the head instead.
//! Memory limits it: each key and value is fetched once, for all the heads that share it.

use super::AttentionShape;
use crate::arch::prefetch;
use crate::buffer::with_scratch_of;
use crate::error::Result;
use crate::simd::{ABREAST, Simd, Vector, vectorize};
use crate::view::pieces;
use crate::{Kernel, MatRef};
use std::ops::Range;

/// The keys between two updates of the running maximum. Their rows may share a few sets of the cache, and still fit.
const KEYS: usize = 32;
/// Each row may have a page of its own, which no processor foresees.
const ROWS_AHEAD: usize = 8;

/// `q` and `out` have the heads that share the keys and values of `tiles`, end to end.
pub(super) fn attend<'a>(
    kernel: Kernel,
    &AttentionShape { head_size, scale, .. }: &AttentionShape,
    q: &[f32],
    tiles: impl Iterator<Item = [MatRef<'a>; 2]>,
    [out, log_sums]: [&mut [f32]; 2],
) -> Result<()> {
    with_scratch_of(log_sums.len() * (KEYS + 2), |scratch| {
        // For each head, the largest score so far and the sum of exp(score - largest).
        let (totals, scores) = scratch.split_at_mut(2 * log_sums.len());
        let (totals, scores) = (totals.as_chunks_mut().0, scores.as_chunks_mut::<KEYS>().0);
        totals.fill([f32::MIN, 0.0]);
        out.fill(0.0);
        for (turn, [k, v]) in tiles.enumerate() {
            let fetch = |row| [k, v].into_iter().for_each(|matrix| prefetch_row(matrix, row));
            (0..ROWS_AHEAD).filter(|_| turn == 0).for_each(fetch);
            vectorize!(kernel, |s| for keys in pieces(0..k.rows(), KEYS) {
                for (index, key) in keys.clone().enumerate() {
                    fetch(key + ROWS_AHEAD);
                    for (scores, q) in scores.iter_mut().zip(q.chunks(head_size)) {
                        scores[index] = scale * dot(s, q, k.row(key));
                    }
                }
                for ((scores, total), out) in scores.iter_mut().zip(&mut *totals).zip(out.chunks_mut(head_size)) {
                    let weights = &mut scores[..keys.len()];
                    let shrink = softmax(s, weights, total);
                    add_values(s, out, shrink, weights, (v, keys.clone()));
                }
            });
        }
        for ((&mut [peak, sum], log_sum), out) in totals.iter_mut().zip(log_sums).zip(out.chunks_mut(head_size)) {
            let inverse = 1.0 / sum;
            out.iter_mut().for_each(|value| *value *= inverse);
            *log_sum = peak + sum.ln();
        }
    })
}

/// The row may be past the last, where the next tile's mostly are.
#[inline(always)]
fn prefetch_row(matrix: MatRef, row: usize) {
    let start = matrix.start.wrapping_add(4 * row * matrix.shape.row_stride);
    (0..4 * matrix.cols()).step_by(64).for_each(|byte| prefetch(start.wrapping_add(byte)));
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for at in s.steps(a.len()) {
        sum = s.load(&a[at..]).mul_add(s.load(&b[at..a.len()]), sum);
    }
    sum.sum()
}

/// Turns scores into `exp(score - peak)`, for the new peak. Returns what earlier weights shrink by.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut [f32], [peak, sum]: &mut [f32; 2]) -> S::V {
    let (mut peaks, mut sums) = (s.splat(*peak), s.splat(0.0));
    for part in scores.chunks(S::LANES) {
        peaks = peaks.max(s.load_or(part, f32::MIN));
    }
    let old_peak = std::mem::replace(peak, peaks.largest());
    for part in scores.chunks_mut(S::LANES) {
        let weights = s.exp(s.load_or(part, f32::NEG_INFINITY) - s.splat(*peak));
        s.store(part, weights);
        sums = sums + weights;
    }
    let shrink = s.exp(s.splat(old_peak - *peak));
    *sum = *sum * shrink.largest() + sums.sum();
    shrink
}

/// `out = shrink * out + weights · v[keys]`.
#[inline(always)]
fn add_values<S: Simd>(s: S, out: &mut [f32], shrink: S::V, weights: &[f32], (v, keys): (MatRef, Range<usize>)) {
    let in_groups = out.len() - out.len() % (ABREAST * S::LANES);
    for at in (0..in_groups).step_by(ABREAST * S::LANES) {
        add_columns::<S, ABREAST>(s, &mut out[at..][..ABREAST * S::LANES], at, shrink, weights, (v, keys.clone()));
    }
    for cols in pieces(in_groups..out.len(), S::LANES) {
        add_columns::<S, 1>(s, &mut out[cols.clone()], cols.start, shrink, weights, (v, keys.clone()));
    }
}

/// The same, for the vectors from column `at` on.
#[inline(always)]
fn add_columns<S: Simd, const VECTORS: usize>(
    s: S,
    out: &mut [f32],
    at: usize,
    shrink: S::V,
    weights: &[f32],
    (v, keys): (MatRef, Range<usize>),
) {
    let mut sums = [shrink; VECTORS];
    for (index, sum) in sums.iter_mut().enumerate() {
        *sum = s.load(&out[index * S::LANES..]) * shrink;
    }
    for (&weight, key) in weights.iter().zip(keys) {
        let values = &v.row(key)[at..][..out.len()];
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = s.splat(weight).mul_add(s.load(&values[index * S::LANES..]), *sum);
        }
    }
    for (index, sum) in sums.into_iter().enumerate() {
        s.store(&mut out[index * S::LANES..], sum);
    }
}
