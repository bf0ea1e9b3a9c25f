//! AdamW with a byte for each value of both moments.

use super::adamw::Factors;
use super::{AdamW, NEGLIGIBLE, magnitude};
use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::{Region, rows_per_piece};
use crate::simd::{MAX_LANES, ROUNDER, Simd, Vector, vectorize};
use rayon::prelude::*;

/// How the moments of a matrix are stored. Each row is cut into blocks, so that a rare token's row does not share a scale
/// with a common one's. A block is two f32 scales, a code for each first moment, and a code for each second:
///
/// - the first moment is `t * |t|`, with `t = (code - 128) * scale`;
/// - the second is `(code * scale)⁴`.
///
/// So the first and the root of the second are as fine as each other, and no table is needed.
pub struct PackedMoments;

impl PackedMoments {
    /// The most values in a block.
    pub const BLOCK: usize = 256;
    /// A second moment that rounded to zero under a first that did not would leave only epsilon to divide by. At this
    /// code its root is as small a share of its block's largest as any first moment can be.
    pub const LEAST_SECOND_CODE: f32 = 2.0;
    /// Rounding to the nearest code would keep a small moment from ever decaying. So value i is rounded up or down by
    /// `(i + step) * DITHER % BLOCK`, which spreads evenly over any few steps, being the golden share of `BLOCK`.
    pub const DITHER: usize = 157;

    /// The words of a block of so many values. Its codes are padded to a multiple of 16.
    pub const fn block_words(values: usize) -> usize {
        if values == 0 { 0 } else { 2 + values.next_multiple_of(MAX_LANES) / 2 }
    }

    /// The words of a row.
    pub const fn row_words(cols: usize) -> usize {
        cols / Self::BLOCK * Self::block_words(Self::BLOCK) + Self::block_words(cols % Self::BLOCK)
    }
}

const BLOCK: usize = PackedMoments::BLOCK;

/// Between -0.5 and 0.5. It comes twice, so that a block may start anywhere in it.
static DITHERS: [f32; 2 * BLOCK] = {
    let (mut table, mut i) = ([0.0; 2 * BLOCK], 0);
    while i < table.len() {
        table[i] = ((i * PackedMoments::DITHER % BLOCK) as f32 + 0.5) / BLOCK as f32 - 0.5;
        i += 1;
    }
    table
};

/// Updates `values`, which has rows of `cols`, and its packed `moments`. It moves by the moments before they are rounded.
pub fn adamw8(
    kernel: Kernel,
    update: &AdamW,
    values: &mut [f32],
    gradient: &[f32],
    moments: &mut [f32],
    cols: usize,
) -> Result<()> {
    let cols = cols.max(1);
    let (rows, row_words, piece) = (values.len() / cols, PackedMoments::row_words(cols), rows_per_piece(cols));
    [values.len(), gradient.len()].into_iter().try_for_each(|len| same("the length of a matrix", len, rows * cols))?;
    same("the length of the packed moments", moments.len(), rows * row_words)?;
    let dithers = DITHERS[(update.step % BLOCK as u64) as usize..].first_chunk().expect("the table comes twice");
    let factors = Factors::of(update);
    let _region = Region::of(rows.div_ceil(piece));
    let pieces = (
        values.par_chunks_mut(piece * cols),
        gradient.par_chunks(piece * cols),
        moments.par_chunks_mut(piece * row_words),
    );
    pieces.into_par_iter().for_each(|(values, gradient, moments)| {
        let mut unpacked = [[0.0; BLOCK]; 2];
        let rows = values.chunks_mut(cols).zip(gradient.chunks(cols)).zip(moments.chunks_mut(row_words));
        vectorize!(kernel, |s| for ((values, gradient), moments) in rows {
            let blocks = moments.chunks_mut(PackedMoments::block_words(BLOCK));
            for ((values, gradient), block) in values.chunks_mut(BLOCK).zip(gradient.chunks(BLOCK)).zip(blocks) {
                // With its length known, a whole block needs no checks.
                match (values.first_chunk_mut::<BLOCK>(), gradient.first_chunk::<BLOCK>()) {
                    (Some(values), Some(gradient)) => {
                        advance(s, factors, values, gradient, block, &mut unpacked, dithers)
                    }
                    _ => advance(s, factors, values, gradient, block, &mut unpacked, dithers),
                }
            }
        });
    });
    Ok(())
}

/// Updates one block. In one loop, its chain of roots would be too long for a processor to overlap its turns.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    factors: Factors,
    values: &mut [f32],
    gradient: &[f32],
    block: &mut [f32],
    [firsts, seconds]: &mut [[f32; BLOCK]; 2],
    dithers: &[f32; BLOCK],
) {
    let (len, padded, zero) = (values.len(), values.len().next_multiple_of(MAX_LANES), s.splat(0.0));
    let (scales, codes) = block[..PackedMoments::block_words(len)].split_at_mut(2);
    let (codes, mut largest) = (codes.as_mut_ptr().cast::<u8>(), [zero; 2]);
    let [first_scale, second_scale] = [s.splat(scales[0]), s.splat(scales[1])];
    for i in s.steps(padded) {
        // SAFETY: there are `padded` bytes for each moment, and that is whole vectors.
        let (first, second) = unsafe { (s.read_bytes(codes.add(i)), s.read_bytes(codes.add(padded + i))) };
        let (first, second) = ((first - s.splat(128.0)) * first_scale, second * second_scale);
        let deviation = (second * second).if_less(s.splat(NEGLIGIBLE), zero, second * second);
        let moments = [first * magnitude(s, first), deviation * deviation];
        let [m, v] = factors.moments(s, s.load(&gradient[i.min(len)..]), moments);
        largest = [largest[0].max(magnitude(s, m)), largest[1].max(v)];
        s.store(&mut firsts[i..], m);
        s.store(&mut seconds[i..], v);
    }
    for i in s.steps(padded) {
        let (values, deviation) = (&mut values[i.min(len)..], s.load(&seconds[i..]).sqrt());
        s.store(values, factors.moved(s, s.load(values), s.load(&firsts[i..]), deviation));
        s.store(&mut seconds[i..], deviation);
    }

    let (first_factor, second_factor);
    [scales[0], first_factor] = scale_and_inverse(largest[0].largest().sqrt(), 127.0);
    [scales[1], second_factor] = scale_and_inverse(largest[1].largest().sqrt().sqrt(), 255.0);
    for i in s.steps(padded) {
        let (m, dither) = (s.load(&firsts[i..]), s.load(&dithers[i..]));
        let first = magnitude(s, m).sqrt();
        let first = m.if_less(zero, zero - first, first).mul_add(s.splat(first_factor), dither).max(s.splat(-127.0));
        let second = s.load(&seconds[i..]).sqrt().mul_add(s.splat(second_factor), dither);
        let second = second.max(s.splat(PackedMoments::LEAST_SECOND_CODE));
        // SAFETY: as in reading them.
        unsafe {
            s.write_low_bytes(codes.add(i).cast(), first + s.splat(ROUNDER + 128.0));
            s.write_low_bytes(codes.add(padded + i).cast(), second + s.splat(ROUNDER));
        }
    }
}

/// For codes up to `span`, which stands for the `largest` root.
#[inline(always)]
fn scale_and_inverse(largest: f32, span: f32) -> [f32; 2] {
    if largest * largest < NEGLIGIBLE { [0.0; 2] } else { [largest / span, span / largest] }
}
