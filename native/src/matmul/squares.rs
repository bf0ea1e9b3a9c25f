//! How a packed matrix holds GGUF's blocks, which it takes and gives in squares: a run of each of 32 columns.
//!
//! A panel has a block of each of its columns, and then the next. Within those, each field lies side by side for all
//! the columns: the scales, any minima, and for each run any factors and the words of its codes. In Q8 a code is a byte,
//! plus the micro-kernel's offset. Otherwise byte i of four words has the low bits of rows i and i + 16, and further
//! words have the other bits, in the same bytes. Some micro-kernels have a column's words in pairs.

use super::micro::Micro;
use super::pack::pack_floats;
use super::{Operand, PackedMatrix};
use crate::blocks::{Run, Scales, with_constant};
use crate::buffer::with_scratch;
use crate::numbers::{BLOCK, Number};
use crate::quantize::{integer_of, inverse_of, scale_for};
use crate::simd::vectorize;
use crate::view::pieces;
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use rayon::prelude::*;
use std::array::from_fn;
use std::ops::Range;

/// Where the fields of a packed block start, in bytes for each column of its panel.
impl Number {
    pub(super) const fn minima_at(self) -> usize {
        if matches!(self, Self::Fp4) { 1 } else { 2 }
    }

    /// It starts with its factors. One past the last run, this is the size of the block.
    pub(super) const fn run_at(self, run: usize) -> usize {
        self.minima_at() + 2 * self.has_minimum() as usize + run * (self.factor_count() + 4 * self.bits())
    }

    pub(super) const fn factor_count(self) -> usize {
        if self.runs() > 1 { 2 } else { 0 }
    }

    /// For the four codes from row `4 * step` on: the word, the lowest bit in each byte and the number of their low
    /// bits, and of their others.
    pub(super) const fn places(self, step: usize) -> [(usize, usize, usize); 2] {
        match self.bits() - 4 {
            4 => [(step, 0, 8), (0, 0, 0)],
            more => [(step % 4, step / 4 * 4, 4), (4 + step * more / 8, step * more % 8, more)],
        }
    }
}

/// Every loop runs across the columns, and so vectorises.
#[derive(Default)]
struct Square {
    scales: [u16; BLOCK],
    minima: [u16; BLOCK],
    factors: [[u8; BLOCK]; 2],
    words: [[u32; BLOCK]; BLOCK / 4],
}

/// So many of the lowest bits of each byte.
#[inline(always)]
pub(super) const fn byte_masks(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// Turns each byte of a word from a code into what a panel has, or back.
#[inline(always)]
fn flips(micro: &Micro) -> u32 {
    if micro.input == Number::Q8 { u32::from_ne_bytes([micro.signs.offset() ^ 128; 4]) } else { 0 }
}

impl Square {
    /// For Q8 and Q4, which need no search.
    #[inline(always)]
    fn encode(number: Number, flips: u32, values: &[[f32; BLOCK]]) -> Self {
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
        square.scales.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&scales);
        for (index, row) in values.iter().enumerate() {
            let (word, shift, _) = number.places(index / 4)[0];
            for ((word, value), inverse) in square.words[word].iter_mut().zip(row).zip(&inverses) {
                let code = (integer_of(number, value * inverse) - number.integer(0)) as u32;
                *word |= ((code ^ flips) & 255) << (index % 4 * 8 + shift);
            }
        }
        square
    }

    #[inline(always)]
    fn scales_of(&self, col: usize) -> Scales {
        let factors = [self.factors[0][col], self.factors[1][col]];
        Scales { scale: self.scales[col], minimum: self.minima[col], factors }
    }

    /// The four codes of a column from row `4 * step` on.
    #[inline(always)]
    fn codes(&self, number: Number, flips: u32, step: usize, col: usize) -> u32 {
        let [low, high] =
            number.places(step).map(|(word, shift, bits)| self.words[word][col] >> shift & byte_masks(bits));
        (low | high << 4) ^ flips
    }

    #[inline(always)]
    fn set(&mut self, number: Number, flips: u32, col: usize, Run { scales, codes }: Run) {
        (self.scales[col], self.minima[col]) = (scales.scale, scales.minimum);
        [self.factors[0][col], self.factors[1][col]] = scales.factors;
        let mut words = [0; BLOCK / 4];
        for (step, codes) in codes.into_iter().enumerate() {
            for ((word, shift, bits), codes) in number.places(step).into_iter().zip([codes ^ flips, codes >> 4]) {
                words[word] |= (codes & byte_masks(bits)) << shift;
            }
        }
        self.words.iter_mut().zip(&words[..number.bits()]).for_each(|(to, &word)| to[col] = word);
    }

    /// Writes its rows `stride` apart.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // indexed loops over constants are what vectorises
    fn decode(&self, number: Number, flips: u32, to: &mut [f32], stride: usize) {
        let (mut terms, mut codes) = ([[0.0; BLOCK]; 3], [0; BLOCK]);
        for col in 0..BLOCK {
            [terms[0][col], terms[1][col], terms[2][col]] = self.scales_of(col).terms(number);
        }
        for step in 0..BLOCK / 4 {
            for col in 0..BLOCK {
                codes[col] = self.codes(number, flips, step, col);
            }
            for byte in 0..4 {
                let row = &mut to[(4 * step + byte) * stride..][..BLOCK];
                for col in 0..BLOCK {
                    let value = terms[step / 4][col] * number.integer(codes[col] >> (8 * byte) & 255) as f32;
                    row[col] = if number.has_minimum() { value + terms[2][col] } else { value };
                }
            }
        }
    }
}

/// Where one run of some columns lies in a panel. Each place is in items of that field's own size.
#[derive(Clone, Copy)]
struct Places<'a> {
    micro: &'a Micro,
    /// In bytes.
    block: usize,
    run: usize,
    first_col: usize,
}

impl<'a> Places<'a> {
    #[inline(always)]
    fn new(micro: &'a Micro, row: usize, col: usize) -> Self {
        let (number, nr) = (micro.input, micro.nr);
        let block = row / number.block_len() * micro.step_bytes(nr);
        Self { micro, block, run: block + nr * number.run_at(row % number.block_len() / BLOCK), first_col: col % nr }
    }

    #[inline(always)]
    fn scales(self) -> usize {
        self.block / self.micro.input.minima_at() + self.first_col
    }

    #[inline(always)]
    fn minima(self) -> usize {
        self.scales() + self.micro.nr
    }

    #[inline(always)]
    fn factors(self, index: usize) -> usize {
        self.run + index * self.micro.nr + self.first_col
    }

    /// In pairs, the columns are two words apart.
    #[inline(always)]
    fn words(self, word: usize) -> usize {
        let (&Micro { nr, group, input, .. }, col) = (self.micro, self.first_col);
        let within = if group == 4 { word * nr + col } else { word / 2 * 2 * nr + 2 * col + word % 2 };
        (self.run + input.factor_count() * nr) / 4 + within
    }

    /// Copies some columns of a square there.
    #[inline(always)]
    fn store(self, panel: &mut [f32], square: &Square, cols: Range<usize>) {
        #[inline(always)]
        fn put<T: Copy>(panel: &mut [f32], at: usize, step: usize, items: impl Iterator<Item = T>) {
            // SAFETY: the items are plain integers, no larger than an f32.
            let to = unsafe { panel.align_to_mut::<T>() }.1[at..].iter_mut();
            match step {
                1 => to.zip(items).for_each(|(to, item)| *to = item),
                _ => to.step_by(2).zip(items).for_each(|(to, item)| *to = item),
            }
        }
        let (number, scales) = (self.micro.input, square.scales[cols.clone()].iter().copied());
        match number {
            Number::Fp4 => put(panel, self.scales(), 1, scales.map(|exponent| exponent as u8)),
            _ => put(panel, self.scales(), 1, scales),
        }
        if number.has_minimum() {
            put(panel, self.minima(), 1, square.minima[cols.clone()].iter().copied());
        }
        for (index, factors) in square.factors[..number.factor_count()].iter().enumerate() {
            put(panel, self.factors(index), 1, factors[cols.clone()].iter().copied());
        }
        for (index, words) in square.words[..number.bits()].iter().enumerate() {
            put(panel, self.words(index), self.micro.group / 4, words[cols.clone()].iter().copied());
        }
    }

    /// The reverse.
    #[inline(always)]
    fn load(self, square: &mut Square, cols: Range<usize>, panel: &[f32]) {
        #[inline(always)]
        fn take<T: Copy, U: From<T>>(to: &mut [U], panel: &[f32], at: usize, step: usize) {
            // SAFETY: the items are plain integers, no larger than an f32.
            let from = unsafe { panel.align_to::<T>() }.1[at..].iter();
            match step {
                1 => to.iter_mut().zip(from).for_each(|(to, &item)| *to = item.into()),
                _ => to.iter_mut().zip(from.step_by(2)).for_each(|(to, &item)| *to = item.into()),
            }
        }
        let (number, scales) = (self.micro.input, &mut square.scales[cols.clone()]);
        match number {
            Number::Fp4 => take::<u8, _>(scales, panel, self.scales(), 1),
            _ => take::<u16, _>(scales, panel, self.scales(), 1),
        }
        if number.has_minimum() {
            take::<u16, _>(&mut square.minima[cols.clone()], panel, self.minima(), 1);
        }
        for (index, factors) in square.factors[..number.factor_count()].iter_mut().enumerate() {
            take::<u8, _>(&mut factors[cols.clone()], panel, self.factors(index), 1);
        }
        for (index, words) in square.words[..number.bits()].iter_mut().enumerate() {
            take::<u32, _>(&mut words[cols.clone()], panel, self.words(index), self.micro.group / 4);
        }
    }
}

impl PackedMatrix {
    /// Copies one run of some columns of one panel into `square`.
    #[inline(always)]
    fn load(&self, square: &mut Square, within: Range<usize>, row: usize, col: usize) {
        Places::new(self.micro, row, col).load(square, within, &self.panels[col / self.micro.nr * self.panel_len..]);
    }

    /// Replaces some columns, a square at a time. `fill` is given scratch, the rows, and the columns counted from the
    /// first of all.
    fn store_squares(&mut self, cols: Range<usize>, fill: impl Fn(&mut Square, &mut [f32], [Range<usize>; 2]) + Sync) {
        let (kernel, micro, panel_len, rows, nr) = (self.kernel, self.micro, self.panel_len, self.rows, self.micro.nr);
        let groups = self.panels.par_chunks_mut(BLOCK / nr * panel_len).enumerate();
        groups.take(cols.end.div_ceil(BLOCK)).skip(cols.start / BLOCK).for_each(|(index, panels)| {
            let (given, mut square) =
                (cols.start.max(index * BLOCK)..cols.end.min((index + 1) * BLOCK), Square::default());
            with_scratch(|scratch| {
                for depth in pieces(0..rows, BLOCK) {
                    fill(&mut square, scratch, [depth.clone(), given.start - cols.start..given.end - cols.start]);
                    vectorize!(kernel, |_s| for panel in given.start / nr..given.end.div_ceil(nr) {
                        let own = given.start.max(panel * nr)..given.end.min((panel + 1) * nr);
                        let (to, in_square) =
                            (panel % (BLOCK / nr) * panel_len, own.start - given.start..own.end - given.start);
                        Places::new(micro, depth.start, own.start).store(&mut panels[to..], &square, in_square);
                    });
                }
            });
        });
    }

    /// Rounds `source` to Q8 or Q4, into the columns from `first` on.
    pub(super) fn encode_columns(&mut self, first: usize, source: Operand) {
        let (kernel, number, flips) = (self.kernel, self.number, flips(self.micro));
        self.store_squares(first..first + source.shape().cols, |square, scratch, [depth, cols]| {
            let (values, staging) = scratch.split_at_mut(BLOCK * BLOCK);
            pack_floats(kernel, values, BLOCK * BLOCK, source.part(depth.clone(), cols, staging), BLOCK);
            values[depth.len() * BLOCK..].fill(0.0);
            vectorize!(kernel, |_s| *square = match number {
                Number::Q8 => Square::encode(Number::Q8, flips, values.as_chunks().0),
                _ => Square::encode(Number::Q4, 0, values.as_chunks().0),
            });
        });
    }

    /// Takes whole columns from `first` on, as GGUF stores them.
    pub(super) fn copy_blocks(&mut self, first: usize, blocks: &[u8]) {
        let (number, flips, stride) = (self.number, flips(self.micro), self.number.bytes_of(self.rows as u64) as usize);
        self.store_squares(first..first + blocks.len() / stride, |square, _, [depth, cols]| {
            with_constant!(number, NUMBER => {
                let (block, run) = (depth.start / NUMBER.block_len(), depth.start / BLOCK % NUMBER.runs());
                for (within, col) in (0..BLOCK).zip(cols) {
                    let block = &blocks[col * stride + block * NUMBER.block_bytes()..];
                    square.set(NUMBER, flips, within, Run::read(NUMBER, block, run));
                }
            })
        });
    }

    /// Writes the values of whole squares as a row-major matrix.
    pub(super) fn decode_squares(&self, to: &mut [f32], rows: Range<usize>, cols: Range<usize>) {
        let (flips, mut square) = (flips(self.micro), Square::default());
        vectorize!(self.kernel, |_s| for col in cols.clone().step_by(BLOCK) {
            for row in rows.clone().step_by(BLOCK) {
                for within in pieces(0..BLOCK, self.micro.nr).take_while(|within| col + within.start < self.cols) {
                    self.load(&mut square, within.clone(), row, col + within.start);
                }
                let to = &mut to[(row - rows.start) * cols.len() + col - cols.start..];
                with_constant!(self.number, NUMBER => square.decode(NUMBER, flips, to, cols.len()));
            }
        });
    }

    /// The run of one column that starts at `row`, by way of `square`.
    fn run(&self, square: &mut Square, row: usize, col: usize) -> Run {
        self.load(square, 0..1, row, col);
        let codes = from_fn(|step| square.codes(self.number, flips(self.micro), step, 0));
        Run { scales: square.scales_of(0), codes }
    }

    /// The reverse of [`Self::copy_blocks`], for one column.
    pub(super) fn blocks_of_column(&self, to: &mut [u8], col: usize) {
        let (number, mut square) = (self.number, Square::default());
        to.fill(0);
        for (block, first) in to.chunks_mut(number.block_bytes()).zip((0..).step_by(number.block_len())) {
            (0..number.runs())
                .for_each(|run| self.run(&mut square, first + run * BLOCK, col).write(number, block, run));
        }
    }

    /// Writes the values of one column, from row `first` on.
    pub(super) fn decode_column(&self, to: &mut [f32], first: usize, col: usize) {
        let (end, mut square) = (first + to.len(), Square::default());
        for start in (first / BLOCK * BLOCK..end).step_by(BLOCK) {
            let (values, rows) =
                (self.run(&mut square, start, col).values(self.number), start.max(first)..end.min(start + BLOCK));
            to[rows.start - first..rows.end - first].copy_from_slice(&values[rows.start - start..rows.end - start]);
        }
    }
}
