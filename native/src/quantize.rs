//! Chooses the scales and codes of blocks, by the methods of llama.cpp's reference quantisers.
//!
//! No product is fused with a sum, and each lane has values of its own, so every kernel gives the same bytes.

use crate::Kernel;
use crate::blocks::{Run, Scales};
use crate::numbers::{BLOCK, Number};
use crate::simd::{MAX_LANES, ROUNDER, Simd, Vector, vectorize};
use half::f16;
use std::array::from_fn;

/// Fills `to` with the blocks of `values`.
pub(crate) fn quantize(kernel: Kernel, number: Number, to: &mut [u8], values: &[f32]) {
    to.fill(0);
    if number.runs() == 1 {
        for (block, values) in to.chunks_mut(number.block_bytes()).zip(values.as_chunks().0) {
            lone_run(number, values).write(number, block, 0);
        }
        return;
    }
    // Two blocks have a run for each lane of the widest vector.
    for (pair, values) in to.chunks_mut(2 * number.block_bytes()).zip(values.chunks(2 * number.block_len())) {
        let fits = fit_runs(kernel, number, values);
        for (index, block) in pair.chunks_mut(number.block_bytes()).enumerate() {
            let (fits, runs) = (&fits.as_chunks::<8>().0[index], &values.as_chunks().0[8 * index..]);
            for (run, (scales, values)) in rounded_fits(number, fits).into_iter().zip(runs).enumerate() {
                nearest_codes(number, scales, values).write(number, block, run);
            }
        }
    }
}

/// The first of those furthest from zero.
fn extreme_of(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |extreme: f32, value| if value.abs() > extreme.abs() { value } else { extreme })
}

fn narrowed(value: f32) -> u16 {
    f16::from_f32(value).to_bits()
}

/// For a type with no minimum: the scale of a run whose value furthest from zero is `extreme`.
#[inline(always)]
pub(crate) fn scale_for(number: Number, extreme: f32) -> f32 {
    if number == Number::Q8 { extreme.abs() / 127.0 } else { extreme / -f32::from(number.middle()) }
}

#[inline(always)]
pub(crate) fn inverse_of(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The integer for a value of so many times its scale, above any minimum. It has no call, so loops over it vectorise.
#[inline(always)]
pub(crate) fn integer_of(number: Number, steps: f32) -> i32 {
    let floor = |x: f32, most: f32| {
        let x = if x < most { x } else { most };
        let nearest = x + ROUNDER;
        (nearest.to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32 + i32::from(nearest - ROUNDER > x))
    };
    if number == Number::Q8 {
        let size = floor(steps.abs() + 0.5f32.next_down(), 127.0);
        return if steps < 0.0 { -size } else { size };
    }
    let zero = -number.integer(0);
    floor(steps + (zero as f32 + 0.5), f32::from(2 * number.middle() - 1)).max(0) - zero
}

#[inline(always)]
fn code_of(number: Number, steps: f32) -> u8 {
    (integer_of(number, steps) - number.integer(0)) as u8
}

/// A block of one run takes its scale from its extremes.
fn lone_run(number: Number, values: &[f32; BLOCK]) -> Run {
    if number == Number::Fp4 {
        let exponent = (extreme_of(*values).abs().to_bits() >> 23).saturating_sub(2) as u16;
        let scales = Scales { scale: exponent, ..Scales::default() };
        let inverse = inverse_of(scales.terms(number)[0]);
        // Halfway between two sizes, the smaller is taken.
        let halfway = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0];
        let size = |value: f32| halfway.iter().map(|&bound| u8::from(value.abs() * inverse > bound)).sum::<u8>();
        return Run::of_codes(scales, values.map(|value| size(value) + 8 * u8::from(value < 0.0 && size(value) > 0)));
    }
    let (scale, minimum) = if number.has_minimum() {
        let [least, most] = [f32::min, f32::max].map(|pick| values.iter().copied().fold(values[0], pick));
        ((most - least) / f32::from(2 * number.middle() - 1), least)
    } else {
        (scale_for(number, extreme_of(*values)), 0.0)
    };
    let (scales, inverse) =
        (Scales { scale: narrowed(scale), minimum: narrowed(minimum), factors: [0; 2] }, inverse_of(scale));
    Run::of_codes(scales, values.map(|value| code_of(number, (value - minimum) * inverse)))
}

/// For each of up to 16 runs, what its two factors should stand for: its scale and minus its minimum, or in Q6_K the
/// scales of its halves.
fn fit_runs(kernel: Kernel, number: Number, values: &[f32]) -> [[f32; 2]; MAX_LANES] {
    let mut fits = [[0.0; 2]; MAX_LANES];
    vectorize!(kernel, |s| for (fits, runs) in fits.chunks_mut(s.lanes()).zip(values.chunks(s.lanes() * BLOCK)) {
        let mut columns = [s.splat(0.0); BLOCK];
        for (i, column) in columns.iter_mut().enumerate() {
            *column = s.gather(runs.len() / BLOCK, 0.0, |run| runs[run * BLOCK + i]);
        }
        let [first, second] = match number {
            Number::Q6K => [fit_around_zero(s, &columns[..16]), fit_around_zero(s, &columns[16..])],
            Number::Q4K => fit_with_minimum(s, &columns, 15.0, -10..=10),
            _ => fit_with_minimum(s, &columns, 31.0, -5..=10),
        };
        let (first, second) = (s.spilled(first), s.spilled(second));
        fits.iter_mut().enumerate().for_each(|(run, fit)| *fit = [first[run], second[run]]);
    });
    fits
}

#[inline(always)]
fn rounded_within<S: Simd>(s: S, x: S::V, least: f32, most: f32) -> S::V {
    (x.max(s.splat(least)).min(s.splat(most)) + s.splat(ROUNDER)) - s.splat(ROUNDER)
}

#[inline(always)]
fn magnitude<S: Simd>(s: S, x: S::V) -> S::V {
    x.max(s.splat(0.0) - x)
}

/// Spreads each lane's range over `top` steps and so many `tenths` more, fits a line to the codes that this gives, and
/// keeps the one with the least squared error. Large values weigh more. Returns the slope, and minus the start.
#[inline(always)]
fn fit_with_minimum<S: Simd>(s: S, x: &[S::V; BLOCK], top: f32, tenths: std::ops::RangeInclusive<i8>) -> [S::V; 2] {
    let (zero, mut weights) = (s.splat(0.0), *x);
    let (mut start, mut most, mut squares, mut sum_w, mut sum_x) = (zero, x[0], zero, zero, zero);
    for &x in x {
        (start, most, squares) = (start.min(x), most.max(x), squares + x * x);
    }
    for (weight, &x) in weights.iter_mut().zip(x) {
        *weight = (squares / s.splat(BLOCK as f32)).sqrt() + magnitude(s, x);
        (sum_w, sum_x) = (sum_w + *weight, sum_x + *weight * x);
    }
    let (mut slope, mut least_error) = ((most - start) / s.splat(top), s.splat(f32::MAX));
    // The first turn only measures the line through the extremes.
    for tenths in [None].into_iter().chain(tenths.map(Some)) {
        let inverse = s.splat(top + 0.1 * f32::from(tenths.unwrap_or(0))) / (most - start).max(s.splat(1e-30));
        let (mut sum_c, mut sum_cc, mut sum_cx) = (zero, zero, zero);
        for (&weight, &x) in weights.iter().zip(x) {
            let code = rounded_within(s, (x - start) * inverse, 0.0, top);
            (sum_c, sum_cc, sum_cx) =
                (sum_c + weight * code, sum_cc + weight * code * code, sum_cx + weight * code * x);
        }
        let (mut a, mut b) = (slope, start);
        if tenths.is_some() {
            // The format has no start above zero. With none, the best slope is this in any case.
            b = ((sum_cc * sum_x - sum_c * sum_cx) / (sum_w * sum_cc - sum_c * sum_c)).min(zero);
            a = (sum_cx - b * sum_c) / sum_cc;
        }
        // Of `a * code + b`, less what all lines share. It is NaN, and so never less, where the codes are all alike.
        let error = a * (a * sum_cc + (b + b) * sum_c - (sum_cx + sum_cx)) + b * (b * sum_w - (sum_x + sum_x));
        let error = a.if_less(zero, least_error, error);
        (slope, start) = (error.if_less(least_error, a, slope), error.if_less(least_error, b, start));
        least_error = error.if_less(least_error, error, least_error);
    }
    [slope, zero - start]
}

/// The same for integers from -32 to 31 and no start, where a value weighs as its square.
#[inline(always)]
fn fit_around_zero<S: Simd>(s: S, x: &[S::V]) -> S::V {
    let (zero, mut extreme) = (s.splat(0.0), s.splat(1e-30));
    for &x in x {
        extreme = magnitude(s, extreme).if_less(magnitude(s, x), x, extreme);
    }
    let (inverse, mut slope, mut most_explained) = (s.splat(1.0) / extreme, zero, zero);
    for tenths in -9..=9i8 {
        let (steps, mut sum_cc, mut sum_cx) = (s.splat(-32.0 - 0.1 * f32::from(tenths)), zero, zero);
        for &x in x {
            let x = x * inverse;
            let integer = rounded_within(s, x * steps, -32.0, 31.0);
            (sum_cc, sum_cx) = (sum_cc + x * x * integer * integer, sum_cx + x * x * integer * x);
        }
        let (fitted, explained) = (sum_cx / sum_cc, sum_cx * sum_cx / sum_cc);
        slope = most_explained.if_less(explained, fitted, slope);
        most_explained = most_explained.if_less(explained, explained, most_explained);
    }
    slope * extreme
}

/// A block stores its runs' fits as small multiples of one f16, or of two.
fn rounded_fits(number: Number, fits: &[[f32; 2]; 8]) -> [Scales; 8] {
    let (units, zero) = match number {
        Number::Q6K => ([extreme_of(fits.as_flattened().iter().copied()) / -128.0; 2], 128.0),
        _ => ([0, 1].map(|i| extreme_of(fits.map(|fit| fit[i])) / 63.0), 0.0),
    };
    let (scale, minimum) = (narrowed(units[0]), if number.has_minimum() { narrowed(units[1]) } else { 0 });
    let factor = |fit: f32, unit| ((fit * inverse_of(unit)).round_ties_even() + zero) as u8;
    fits.map(|fit| Scales { scale, minimum, factors: from_fn(|i| factor(fit[i], units[i])) })
}

fn nearest_codes(number: Number, scales: Scales, values: &[f32; BLOCK]) -> Run {
    let [first, second, start] = scales.terms(number);
    let inverses = [first, second].map(inverse_of);
    Run::of_codes(scales, from_fn(|i| code_of(number, (values[i] - start) * inverses[i / 16])))
}
