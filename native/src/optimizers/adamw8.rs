//! AdamW with a byte for each value of both moments.

use super::adamw::Factors;
use super::{AdamW, NEGLIGIBLE, flush, magnitude};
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
    let (factors, dithers) = (Factors::of(update), &DITHERS[(update.step % BLOCK as u64) as usize..][..BLOCK]);
    let _region = Region::of(rows.div_ceil(piece));
    let pieces = (
        values.par_chunks_mut(piece * cols),
        gradient.par_chunks(piece * cols),
        moments.par_chunks_mut(piece * row_words),
    );
    pieces.into_par_iter().for_each(|(values, gradient, moments)| {
        let mut roots = [[0.0; BLOCK]; 2];
        let rows = values.chunks_mut(cols).zip(gradient.chunks(cols)).zip(moments.chunks_mut(row_words));
        vectorize!(kernel, |s| for ((values, gradient), moments) in rows {
            let blocks = moments.chunks_mut(PackedMoments::block_words(BLOCK));
            for ((values, gradient), block) in values.chunks_mut(BLOCK).zip(gradient.chunks(BLOCK)).zip(blocks) {
                // With its length known, a whole block needs no checks.
                let largest = match (values.first_chunk_mut::<BLOCK>(), gradient.first_chunk::<BLOCK>()) {
                    (Some(values), Some(gradient)) => advance(s, factors, values, gradient, block, &mut roots),
                    _ => advance(s, factors, values, gradient, block, &mut roots),
                };
                pack(s, block, &roots, largest, dithers);
            }
        });
    });
    Ok(())
}

/// Moves one block's values. `roots` gets what the new codes stand for, and the largest magnitude of each is returned.
#[inline(always)]
fn advance<S: Simd>(
    s: S,
    factors: Factors,
    values: &mut [f32],
    gradient: &[f32],
    block: &[f32],
    [first_roots, second_roots]: &mut [[f32; BLOCK]; 2],
) -> [f32; 2] {
    let (len, padded, zero) = (values.len(), values.len().next_multiple_of(MAX_LANES), s.splat(0.0));
    let (scales, codes) = block[..PackedMoments::block_words(len)].split_at(2);
    let ([first_scale, second_scale], mut largest) = ([s.splat(scales[0]), s.splat(scales[1])], [zero; 2]);
    for i in s.steps(padded) {
        let (codes, at) = (codes.as_ptr().cast::<u8>(), i.min(len));
        // SAFETY: there are `padded` bytes for each moment, and that is whole vectors.
        let (first, second) = unsafe { (s.read_bytes(codes.add(i)), s.read_bytes(codes.add(padded + i))) };
        let (first, second) = ((first - s.splat(128.0)) * first_scale, second * second_scale);
        let deviation = flush(s, second * second, NEGLIGIBLE);
        let moments = [first * magnitude(s, first), deviation * deviation];
        let (value, [m, _], deviation) = factors.apply(s, s.load(&values[at..]), s.load(&gradient[at..]), moments);
        s.store(&mut values[at..], value);

        let (first, second) = (magnitude(s, m).sqrt(), deviation.sqrt());
        largest = [largest[0].max(first), largest[1].max(second)];
        s.store(&mut first_roots[i..], m.if_less(zero, zero - first, first));
        s.store(&mut second_roots[i..], second);
    }
    [largest[0].largest(), largest[1].largest()]
}

#[inline(always)]
fn pack<S: Simd>(s: S, block: &mut [f32], roots: &[[f32; BLOCK]; 2], largest: [f32; 2], dithers: &[f32]) {
    let (scales, codes) = block.split_at_mut(2);
    let padded = 2 * codes.len();
    // The span of the codes, the code of zero, and the least code.
    let ranges = [(127.0, 128.0, -127.0), (255.0, 0.0, PackedMoments::LEAST_SECOND_CODE)];
    for (moment, (span, offset, least)) in ranges.into_iter().enumerate() {
        let is_zero = largest[moment] * largest[moment] < NEGLIGIBLE;
        scales[moment] = if is_zero { 0.0 } else { largest[moment] / span };
        let factor = s.splat(if is_zero { 0.0 } else { span / largest[moment] });
        for i in s.steps(padded) {
            let code = s.load(&roots[moment][i..]).mul_add(factor, s.load(&dithers[i..])).max(s.splat(least));
            // SAFETY: as in reading them.
            unsafe {
                s.write_low_bytes(
                    codes.as_mut_ptr().cast::<i8>().add(moment * padded + i),
                    code + s.splat(ROUNDER + offset),
                )
            };
        }
    }
}
