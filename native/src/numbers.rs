//! How values are stored: as floats, or in GGUF's blocks.

use crate::blocks::Run;
use crate::error::{Error, Result, same};
use crate::parallel::{PIECE, Region};
use crate::quantize::quantize;
use crate::simd::{MAX_LANES, Simd, vectorize};
use crate::{Kernel, MatRef};
use half::f16;
use rayon::prelude::*;

/// Values in the smallest block, and in a run of any.
pub const BLOCK: usize = 32;

/// A way to store values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Number {
    /// Q8_0: 32 integers of 8 bits, times a scale.
    Q8,
    /// Q4_0: the same, of 4 bits.
    Q4,
    /// The same, above a minimum.
    Q4_1,
    /// As Q4_0, of 5 bits.
    Q5_0,
    /// As Q4_1, of 5 bits.
    Q5_1,
    /// Eight runs like Q4_1's, whose scales and minima are themselves small integers.
    Q4K,
    /// The same, of 5 bits.
    Q5K,
    /// 256 integers of 6 bits, with a small scale for each 16.
    Q6K,
    /// MXFP4: 32 floats of 4 bits, times a power of two.
    Fp4,
    /// IEEE's single precision.
    F32,
    /// IEEE's half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl Number {
    /// Those in blocks, each at its own discriminant.
    pub const BLOCKED: [Self; 9] =
        [Self::Q8, Self::Q4, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q4K, Self::Q5K, Self::Q6K, Self::Fp4];

    /// The bytes that `count` values take. For blocks, `count` is a multiple of [`Self::block_len`].
    pub const fn bytes_of(self, count: u64) -> u64 {
        count.saturating_mul(self.block_bytes() as u64) / self.block_len() as u64
    }

    /// Whether values come in blocks.
    pub const fn is_blocked(self) -> bool {
        (self as usize) < Self::BLOCKED.len()
    }

    /// The values in a block. A float is its own.
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q4K | Self::Q5K | Self::Q6K => 8 * BLOCK,
            _ => BLOCK,
        }
    }

    /// The bytes of a block.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Q8 => 34,
            Self::Q4 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Fp4 => 17,
        }
    }

    /// Of one float. A value in a block has no address of its own, and this is zero.
    pub(crate) const fn bytes(self) -> usize {
        if self.is_blocked() { 0 } else { self.block_bytes() }
    }

    fn check_bytes(self, bytes: usize, values: usize) -> Result<()> {
        if !values.is_multiple_of(self.block_len()) {
            return Err(Error::Unsupported("values of a few bits come in whole blocks"));
        }
        same("the bytes of the encoded values", bytes, self.bytes_of(values as u64) as usize)
    }
}

/// The bits of the nearest bf16, ties to even, in the upper half. It has no branch, so loops over it vectorise.
#[inline(always)]
pub(crate) fn rounded_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    (if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) }) & 0xffff_0000
}

/// Stores `values` as `number`.
pub fn encode(kernel: Kernel, number: Number, to: &mut [u8], values: &[f32]) -> Result<()> {
    number.check_bytes(to.len(), values.len())?;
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
            _ => quantize(kernel, number, to, values),
        }
    });
    Ok(())
}

/// The reverse of [`encode`].
pub fn decode_bytes(kernel: Kernel, number: Number, to: &mut [f32], bytes: &[u8]) -> Result<()> {
    number.check_bytes(bytes.len(), to.len())?;
    let _region = Region::of(to.len().div_ceil(PIECE));
    to.par_chunks_mut(PIECE).zip(bytes.par_chunks(number.bytes_of(PIECE as u64) as usize)).for_each(|(to, bytes)| {
        match number {
            Number::F32 => {
                to.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, bytes)| *to = f32::from_le_bytes(*bytes))
            }
            Number::F16 | Number::Bf16 => {
                vectorize!(kernel, |s| for (to, bytes) in to.chunks_mut(s.lanes()).zip(bytes.chunks(2 * s.lanes())) {
                    let mut padded = [0; 2 * MAX_LANES];
                    let whole = if to.len() == s.lanes() {
                        bytes
                    } else {
                        padded[..bytes.len()].copy_from_slice(bytes);
                        &padded
                    }
                    .as_ptr();
                    // SAFETY: those are the bytes of a whole vector.
                    s.store(to, unsafe {
                        if number == Number::F16 { s.read_f16(whole.cast()) } else { s.read_bf16(whole.cast()) }
                    });
                })
            }
            _ => {
                for (index, to) in to.as_chunks_mut().0.iter_mut().enumerate() {
                    let block = &bytes[index / number.runs() * number.block_bytes()..];
                    *to = Run::read(number, block, index % number.runs()).values(number);
                }
            }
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
        _ => unreachable!("a view holds floats"),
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
