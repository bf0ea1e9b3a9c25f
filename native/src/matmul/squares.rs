//! How a packed matrix holds 8- and 4-bit blocks, which it takes and gives in squares of 32 × 32.
//!
//! For each 32 rows, a panel has its columns' f16 scales and then their integers, each plus the micro-kernel's offset.
//! A column's integers lie together in groups of 4 or 8 bytes. In Q4, byte i holds those of rows i and i + 16.
//! The values are those of GGUF's Q8_0 and Q4_0.

use super::micro::Micro;
use super::pack::pack_floats;
use super::{Operand, PackedMatrix};
use crate::buffer::with_scratch;
use crate::numbers::{BLOCK, Number, integer_of, inverse_of, scale_for, scale_of};
use crate::simd::vectorize;
use crate::view::pieces;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use std::ops::Range;

/// A block of each of 32 columns. Every loop runs across the columns, and so vectorises.
#[derive(Default)]
struct Square {
    scales: [f16; BLOCK],
    /// Four bytes of each column. Q4 needs only the first half.
    words: [[u32; BLOCK]; BLOCK / 4],
}

impl Square {
    #[inline(always)]
    fn encode(number: Number, offset: u8, values: &[[f32; BLOCK]]) -> Self {
        let (mut square, mut extremes) = (Self::default(), [0.0f32; BLOCK]);
        for row in values {
            for (extreme, &value) in extremes.iter_mut().zip(row) {
                *extreme = if value.abs() > extreme.abs() { value } else { *extreme };
            }
        }
        let (mut scales, mut inverses) = (extremes, extremes);
        for (scale, inverse) in scales.iter_mut().zip(&mut inverses) {
            *scale = scale_for(number, *scale);
            *inverse = inverse_of(*scale);
        }
        square.scales.convert_from_f32_slice(&scales);
        for (index, row) in values.iter().enumerate() {
            let (word, shift) = place(number, index);
            for ((word, value), inverse) in square.words[word].iter_mut().zip(row).zip(&inverses) {
                *word |= ((integer_of(number, value * inverse) + i32::from(offset)) as u32 & mask(number)) << shift;
            }
        }
        square
    }

    /// Writes its rows `stride` apart.
    #[inline(always)]
    fn decode(&self, micro: &Micro, to: &mut [f32], stride: usize) {
        let mut scales = [0.0; BLOCK];
        scales.iter_mut().zip(&self.scales).for_each(|(to, scale)| *to = scale_of(&scale.to_le_bytes()));
        for (index, row) in to.chunks_mut(stride).take(BLOCK).enumerate() {
            let (word, shift) = place(micro.input, index);
            for ((to, word), scale) in row[..BLOCK].iter_mut().zip(&self.words[word]).zip(&scales) {
                *to = scale * integer_in(micro, word >> shift);
            }
        }
    }
}

/// The word that holds a row's integers, and their lowest bit.
#[inline(always)]
fn place(number: Number, row: usize) -> (usize, usize) {
    if number == Number::Q8 { (row / 4, row % 4 * 8) } else { (row % 16 / 4, row % 4 * 8 + row / 16 * 4) }
}

#[inline(always)]
fn mask(number: Number) -> u32 {
    if number == Number::Q8 { 255 } else { 15 }
}

#[inline(always)]
fn integer_in(micro: &Micro, low_bits: u32) -> f32 {
    (((low_bits & mask(micro.input)).wrapping_sub(micro.signs.offset().into()) << 24) as i32 >> 24) as f32
}

/// In f32 slots from the start of a panel's block: where one word of one column lies.
#[inline(always)]
fn slot(micro: &Micro, word: usize, col: usize) -> usize {
    micro.nr / 2 + if micro.group == 4 { word * micro.nr + col } else { word / 2 * 2 * micro.nr + 2 * col + word % 2 }
}

/// Copies some columns of a square into one block of a panel, from its column `first` on.
#[inline(always)]
fn store(micro: &Micro, block: &mut [f32], first: usize, square: &Square, cols: Range<usize>) {
    // SAFETY: any bits are a valid f16.
    unsafe { block.align_to_mut::<f16>() }.1[first..][..cols.len()].copy_from_slice(&square.scales[cols.clone()]);
    for (index, words) in square.words[..micro.input.block_bytes() / 4].iter().enumerate() {
        let (to, words) = (block[slot(micro, index, first)..].iter_mut(), &words[cols.clone()]);
        match micro.group {
            4 => to.zip(words).for_each(|(to, &word)| *to = f32::from_bits(word)),
            _ => to.step_by(2).zip(words).for_each(|(to, &word)| *to = f32::from_bits(word)),
        }
    }
}

/// The reverse, for a whole panel's width.
#[inline(always)]
fn load(micro: &Micro, square: &mut Square, cols: Range<usize>, block: &[f32]) {
    // SAFETY: any bits are a valid f16.
    square.scales[cols.clone()].copy_from_slice(&unsafe { block.align_to::<f16>() }.1[..cols.len()]);
    for (index, words) in square.words[..micro.input.block_bytes() / 4].iter_mut().enumerate() {
        let (words, from) = (words[cols.clone()].iter_mut(), block[slot(micro, index, 0)..].iter());
        match micro.group {
            4 => words.zip(from).for_each(|(word, from)| *word = from.to_bits()),
            _ => words.zip(from.step_by(2)).for_each(|(word, from)| *word = from.to_bits()),
        }
    }
}

impl PackedMatrix {
    /// The block of a panel that holds this row and column, and all that follows it.
    #[inline(always)]
    fn block_at(&self, row: usize, col: usize) -> &[f32] {
        &self.panels[col / self.micro.nr * self.panel_len + row / BLOCK * self.micro.step_bytes(self.micro.nr) / 4..]
    }

    /// Rounds `source` into the columns from `first` on.
    pub(super) fn encode_columns(&mut self, first: usize, source: Operand) {
        let (kernel, micro, panel_len, end) = (self.kernel, self.micro, self.panel_len, first + source.shape().cols);
        let (rows, nr, block_len) = (self.rows, micro.nr, micro.step_bytes(micro.nr) / 4);
        let groups = self.panels.par_chunks_mut(BLOCK / nr * panel_len).enumerate();
        groups.take(end.div_ceil(BLOCK)).skip(first / BLOCK).for_each(|(index, panels)| {
            let given = first.max(index * BLOCK)..end.min((index + 1) * BLOCK);
            with_scratch(|scratch| {
                let (values, staging) = scratch.split_at_mut(BLOCK * BLOCK);
                for depth in pieces(0..rows, BLOCK) {
                    let part = source.part(depth.clone(), given.start - first..given.end - first, staging);
                    pack_floats(kernel, values, BLOCK * BLOCK, part, BLOCK);
                    values[depth.len() * BLOCK..].fill(0.0);
                    vectorize!(kernel, |_s| {
                        let square = match micro.input {
                            Number::Q8 => Square::encode(Number::Q8, micro.signs.offset(), values.as_chunks().0),
                            _ => Square::encode(Number::Q4, micro.signs.offset(), values.as_chunks().0),
                        };
                        for panel in given.start / nr..given.end.div_ceil(nr) {
                            let cols = given.start.max(panel * nr)..given.end.min((panel + 1) * nr);
                            let start = panel % (BLOCK / nr) * panel_len + depth.start / BLOCK * block_len;
                            let in_square = cols.start - given.start..cols.end - given.start;
                            store(micro, &mut panels[start..], cols.start % nr, &square, in_square);
                        }
                    });
                }
            });
        });
    }

    /// Writes the values of whole squares as a row-major matrix.
    pub(super) fn decode_squares(&self, to: &mut [f32], rows: Range<usize>, cols: Range<usize>) {
        let (micro, mut square) = (self.micro, Square::default());
        vectorize!(self.kernel, |_s| for col in cols.clone().step_by(BLOCK) {
            for row in rows.clone().step_by(BLOCK) {
                for within in pieces(0..BLOCK, micro.nr).take_while(|within| col + within.start < self.cols) {
                    load(micro, &mut square, within.clone(), self.block_at(row, col + within.start));
                }
                square.decode(micro, &mut to[(row - rows.start) * cols.len() + col - cols.start..], cols.len());
            }
        });
    }

    /// Writes the values of one column, from row `first` on.
    pub(super) fn decode_column(&self, to: &mut [f32], first: usize, col: usize) {
        let (micro, within, end) = (self.micro, col % self.micro.nr, first + to.len());
        for start in (first / BLOCK * BLOCK..end).step_by(BLOCK) {
            let block = self.block_at(start, col);
            let scale = scale_of(&block[within / 2].to_ne_bytes()[within % 2 * 2..]);
            for row in start.max(first)..end.min(start + BLOCK) {
                let (word, shift) = place(micro.input, row - start);
                to[row - first] = scale * integer_in(micro, block[slot(micro, word, within)].to_bits() >> shift);
            }
        }
    }
}
