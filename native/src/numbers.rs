//! How values are stored: as floats, or in GGUF's blocks of 32 small integers with one f16 scale.

use crate::error::{Error, Result, same};
use crate::parallel::{PIECE, Region};
use crate::simd::{ROUNDER, Simd, vectorize};
use crate::{Kernel, MatRef};
use half::f16;
use rayon::prelude::*;

/// Values in a block.
pub const BLOCK: usize = 32;

/// A way to store values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Number {
    F32,
    F16,
    Bf16,
    /// Q8_0: the scale, then 32 signed bytes.
    Q8,
    /// Q4_0: the scale, then 16 bytes. Byte i holds values i and i + 16, low half first, each plus 8.
    Q4,
}

impl Number {
    /// The bytes that `count` values take. For blocks, `count` is a multiple of [`BLOCK`].
    pub const fn bytes_of(self, count: u64) -> u64 {
        count.saturating_mul(self.block_bytes() as u64) / BLOCK as u64
    }

    /// Whether values come in blocks.
    pub const fn is_blocked(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }

    pub(crate) const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4 * BLOCK,
            Self::F16 | Self::Bf16 => 2 * BLOCK,
            Self::Q8 => 2 + BLOCK,
            Self::Q4 => 2 + BLOCK / 2,
        }
    }

    /// Of one float. A value in a block has no address of its own, and this is zero.
    pub(crate) const fn bytes(self) -> usize {
        if self.is_blocked() { 0 } else { self.block_bytes() / BLOCK }
    }
}

/// The bits of the nearest bf16, ties to even, in the upper half. It has no branch, so loops over it vectorise.
#[inline(always)]
pub(crate) fn rounded_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    (if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) }) & 0xffff_0000
}

/// A block's scale, which is finite, without the call that `half` would make.
#[inline(always)]
pub(crate) fn scale_of(block: &[u8]) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[0], block[1]]));
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23)
}

#[inline(always)]
fn integers_of(number: Number, block: &[u8]) -> [i8; BLOCK] {
    let mut integers = [0; BLOCK];
    if number == Number::Q8 {
        integers.iter_mut().zip(&block[2..2 + BLOCK]).for_each(|(to, &byte)| *to = byte as i8);
    } else {
        for (i, byte) in block[2..2 + BLOCK / 2].iter().enumerate() {
            (integers[i], integers[i + BLOCK / 2]) = ((byte & 15) as i8 - 8, (byte >> 4) as i8 - 8);
        }
    }
    integers
}

/// Fills `to` from the blocks' values, starting at index `first`.
#[inline(always)]
pub(crate) fn decode_blocks(number: Number, to: &mut [f32], blocks: &[u8], first: usize) {
    let values = |index: usize| {
        let block = &blocks[index * number.block_bytes()..][..number.block_bytes()];
        let (scale, mut values) = (scale_of(block), [0.0; BLOCK]);
        values
            .iter_mut()
            .zip(integers_of(number, block))
            .for_each(|(value, integer)| *value = scale * f32::from(integer));
        values
    };
    let (head, rest) = to.split_at_mut((first.wrapping_neg() % BLOCK).min(to.len()));
    let ((whole, tail), next) = (rest.as_chunks_mut::<BLOCK>(), first.div_ceil(BLOCK));
    for (index, to) in whole.iter_mut().enumerate() {
        *to = values(next + index);
    }
    for (part, start) in [(head, first), (tail, (next + whole.len()) * BLOCK)] {
        if !part.is_empty() {
            part.copy_from_slice(&values(start / BLOCK)[start % BLOCK..][..part.len()]);
        }
    }
}

/// The scale of a block whose value furthest from zero is `extreme`. This and [`integer_of`] round as llama.cpp's
/// reference quantisers do.
#[inline(always)]
pub(crate) fn scale_for(number: Number, extreme: f32) -> f32 {
    if number == Number::Q8 { extreme.abs() / 127.0 } else { extreme / -8.0 }
}

#[inline(always)]
pub(crate) fn inverse_of(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// What is stored for a value of so many times its scale. It has no call, so loops over it vectorise.
#[inline(always)]
pub(crate) fn integer_of(number: Number, steps: f32) -> i32 {
    let floor = |x: f32, most: f32| {
        let x = if x < most { x } else { most };
        let nearest = x + ROUNDER;
        (nearest.to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32 + i32::from(nearest - ROUNDER > x))
    };
    if number == Number::Q4 {
        return floor(steps + 8.5, 15.0).max(0) - 8;
    }
    let size = floor(steps.abs() + 0.5f32.next_down(), 127.0);
    if steps < 0.0 { -size } else { size }
}

fn encode_block(number: Number, to: &mut [u8], values: &[f32]) {
    let extreme =
        values.iter().fold(0.0f32, |extreme, &value| if value.abs() > extreme.abs() { value } else { extreme });
    let scale = scale_for(number, extreme);
    to[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    let integer = |index: usize| integer_of(number, values[index] * inverse_of(scale));
    for (i, byte) in to[2..].iter_mut().enumerate() {
        *byte =
            if number == Number::Q8 { integer(i) } else { (integer(i) + 8) | (integer(i + BLOCK / 2) + 8) << 4 } as u8;
    }
}

/// Stores `values` as `number`.
pub fn encode(kernel: Kernel, number: Number, to: &mut [u8], values: &[f32]) -> Result<()> {
    if number.is_blocked() && !values.len().is_multiple_of(BLOCK) {
        return Err(Error::Unsupported("8- and 4-bit values come in whole blocks of 32"));
    }
    same("the bytes of the encoded values", to.len(), number.bytes_of(values.len() as u64) as usize)?;
    let _region = Region::of(values.len().div_ceil(PIECE));
    to.par_chunks_mut(number.bytes_of(PIECE as u64) as usize).zip(values.par_chunks(PIECE)).for_each(|(to, values)| {
        match number {
            Number::F32 => {
                to.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, value)| *to = value.to_le_bytes())
            }
            Number::F16 => to
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(to, &value)| *to = f16::from_f32(value).to_le_bytes()),
            Number::Bf16 => vectorize!(kernel, |_s| for (to, &value) in to.as_chunks_mut().0.iter_mut().zip(values) {
                *to = ((rounded_to_bf16(value) >> 16) as u16).to_le_bytes();
            }),
            Number::Q8 | Number::Q4 => to
                .chunks_mut(number.block_bytes())
                .zip(values.chunks(BLOCK))
                .for_each(|(to, values)| encode_block(number, to, values)),
        }
    });
    Ok(())
}

/// One row of `source`, as f32.
pub(crate) fn decode_row(kernel: Kernel, to: &mut [f32], source: MatRef, row: usize) {
    #[inline(always)]
    fn widen<S: Simd, T: crate::matmul::Widen>(s: S, to: &mut [f32], from: *const u8) {
        for j in s.steps(to.len()) {
            // SAFETY: the row has as many contiguous values as `to`.
            let vector = unsafe { T::load(s, from.add(j * size_of::<T>()), S::LANES.min(to.len() - j)) };
            s.store(&mut to[j..], vector);
        }
    }
    assert!(to.len() == source.cols() && row < source.rows() && source.shape.batch > 0);
    match source.number {
        _ if source.shape.col_stride != 1 => {
            to.iter_mut().enumerate().for_each(|(col, value)| *value = source.get(row, col))
        }
        Number::F32 => to.copy_from_slice(source.row(row)),
        Number::F16 => vectorize!(kernel, |s| widen::<_, f16>(s, to, source.address(row, 0))),
        Number::Bf16 => vectorize!(kernel, |s| widen::<_, half::bf16>(s, to, source.address(row, 0))),
        Number::Q8 | Number::Q4 => {
            let (blocks, first) = source.blocks(row, 0..to.len());
            vectorize!(kernel, |_s| if source.number == Number::Q8 {
                decode_blocks(Number::Q8, to, blocks, first)
            } else {
                decode_blocks(Number::Q4, to, blocks, first)
            });
        }
    }
}

/// Copies `source`, of any number type and strides, into `to` as f32: with `source.t()`, a fast transpose.
pub fn decode(kernel: Kernel, to: &mut [f32], source: MatRef) -> Result<()> {
    same("the length of the copy", to.len(), source.rows() * source.cols())?;
    let (cols, by_rows) = (source.cols().max(1), source.shape.col_stride == 1);
    let height = if by_rows { crate::parallel::rows_per_piece(cols) } else { crate::matmul::SQUARE };
    let _region = Region::of(source.rows().div_ceil(height));
    to.par_chunks_mut(height * cols).enumerate().for_each(|(index, to)| {
        let rows = source.block(0, index * height..index * height + to.len() / cols, 0..cols);
        if by_rows {
            to.chunks_mut(cols).enumerate().for_each(|(row, to)| decode_row(kernel, to, rows, row));
        } else {
            crate::matmul::copy_by_squares(kernel, to, rows);
        }
    });
    Ok(())
}
