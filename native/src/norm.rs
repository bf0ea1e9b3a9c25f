//! Layer norm, and RMS norm, which is the same with a mean of zero and no bias.
//! `x` is [rows, width]; `stats` is [rows, 2]: each row's mean and reciprocal deviation.

use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::{Region, rows_per_piece};
use crate::reduce::columns_per_piece;
use crate::simd::{Simd, Vector, vectorize};
use rayon::prelude::*;

fn check(width: usize, stats: &[f32], matrices: &[usize]) -> Result<()> {
    same("the length of the last row of a norm's statistics", stats.len() % 2, 0)?;
    matrices.iter().try_for_each(|&len| same("the length of a norm's matrix", len, stats.len() / 2 * width))
}

/// What multiplies each normalised value: its weight, plus one number for all.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Gain<'a> {
    pub weight: &'a [f32],
    pub offset: f32,
}

impl Gain<'_> {
    #[inline(always)]
    fn at<S: Simd>(self, s: S, i: usize) -> S::V {
        s.load(&self.weight[i..]) + s.splat(self.offset)
    }
}

/// `out = (x - mean) / √(variance + epsilon) * gain + bias`, row by row. With no bias, it is RMS norm.
pub fn norm(
    kernel: Kernel,
    out: &mut [f32],
    stats: &mut [f32],
    x: &[f32],
    gain @ Gain { weight, .. }: Gain,
    bias: Option<&[f32]>,
    epsilon: f32,
) -> Result<()> {
    check(weight.len(), stats, &[out.len(), x.len()])?;
    same("the length of a norm's bias", bias.unwrap_or(weight).len(), weight.len())?;
    let (width, piece) = (weight.len().max(1), rows_per_piece(weight.len()));
    let _region = Region::of(x.len().div_ceil(width * piece));
    let pieces = (out.par_chunks_mut(width * piece), stats.par_chunks_mut(2 * piece), x.par_chunks(width * piece));
    pieces.into_par_iter().for_each(|(out, stats, x)| {
        let rows = out.chunks_mut(width).zip(stats.chunks_mut(2)).zip(x.chunks(width));
        vectorize!(kernel, |s| for ((out, stats), x) in rows {
            let (mut sum, mut squares) = (s.splat(0.0), s.splat(0.0));
            for i in s.steps(if bias.is_some() { width } else { 0 }) {
                sum = sum + s.load(&x[i..]);
            }
            let mean = if bias.is_some() { sum.sum() / width as f32 } else { 0.0 };
            for i in s.steps(width) {
                let centred = s.load_or(&x[i..], mean) - s.splat(mean);
                squares = centred.mul_add(centred, squares);
            }
            stats.copy_from_slice(&[mean, 1.0 / (squares.sum() / width as f32 + epsilon).sqrt()]);
            for i in s.steps(width) {
                let bias = if let Some(bias) = bias { s.load(&bias[i..]) } else { s.splat(0.0) };
                let value = normalized(s, &x[i..], stats).mul_add(gain.at(s, i), bias);
                s.store(&mut out[i..], value);
            }
        });
    });
    Ok(())
}

#[inline(always)]
fn normalized<S: Simd>(s: S, x: &[f32], stats: &[f32]) -> S::V {
    (s.load(x) - s.splat(stats[0])) * s.splat(stats[1])
}

/// What the backward pass needs of a norm's forward pass.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Normed<'a> {
    pub x: &'a [f32],
    pub stats: &'a [f32],
    /// False for RMS norm.
    pub centred: bool,
}

/// Writes the gradient of `x`, or adds it to the residual stream's if `accumulate`.
pub fn norm_backward_input(
    kernel: Kernel,
    d_x: &mut [f32],
    d_out: &[f32],
    Normed { x, stats, centred }: Normed,
    gain @ Gain { weight, .. }: Gain,
    accumulate: bool,
) -> Result<()> {
    check(weight.len(), stats, &[d_x.len(), d_out.len(), x.len()])?;
    let (width, piece) = (weight.len().max(1), rows_per_piece(weight.len()));
    let _region = Region::of(x.len().div_ceil(width * piece));
    d_x.par_chunks_mut(width * piece).enumerate().for_each(|(index, d_x)| {
        vectorize!(kernel, |s| for (row, d_x) in (index * piece..).zip(d_x.chunks_mut(width)) {
            let (d_out, x, stats) =
                (&d_out[row * width..][..width], &x[row * width..][..width], &stats[row * 2..][..2]);
            // The norm discards shifts and scalings of x, so both directions leave the gradient.
            let (mut shift, mut scaling) = (s.splat(0.0), s.splat(0.0));
            for i in s.steps(width) {
                let d_normalized = s.load(&d_out[i..]) * gain.at(s, i);
                shift = shift + d_normalized;
                scaling = d_normalized.mul_add(normalized(s, &x[i..], stats), scaling);
            }
            let (shift, scaling) = (
                s.splat(if centred { shift.sum() / width as f32 } else { 0.0 }),
                s.splat(scaling.sum() / width as f32),
            );
            for i in s.steps(width) {
                let kept = s.load(&d_out[i..]) * gain.at(s, i) - shift - normalized(s, &x[i..], stats) * scaling;
                let before = if accumulate { s.load(&d_x[i..]) } else { s.splat(0.0) };
                s.store(&mut d_x[i..], kept.mul_add(s.splat(stats[1]), before));
            }
        });
    });
    Ok(())
}

/// Writes the gradient of the weight, or adds it. The bias's is the column sums of `d_out`.
pub fn norm_backward_weight(
    kernel: Kernel,
    d_weight: &mut [f32],
    d_out: &[f32],
    Normed { x, stats, .. }: Normed,
    accumulate: bool,
) -> Result<()> {
    let width = d_weight.len();
    check(width, stats, &[d_out.len(), x.len()])?;
    let piece = columns_per_piece(stats.len() / 2);
    let _region = Region::of(width.div_ceil(piece));
    d_weight.par_chunks_mut(piece).enumerate().for_each(|(index, d_weight)| {
        if !accumulate {
            d_weight.fill(0.0);
        }
        vectorize!(kernel, |s| for (row, stats) in stats.chunks(2).enumerate() {
            let first = row * width + index * piece;
            for i in s.steps(d_weight.len()) {
                let sum =
                    s.load(&d_out[first + i..]).mul_add(normalized(s, &x[first + i..], stats), s.load(&d_weight[i..]));
                s.store(&mut d_weight[i..], sum);
            }
        });
    });
    Ok(())
}
