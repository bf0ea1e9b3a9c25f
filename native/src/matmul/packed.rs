//! A right-hand operand packed once, for many products.

use super::convert::pack;
use super::micro::{Micro, pick_micro};
use super::pack::panel_len;
use crate::buffer::{Buffer, with_scratch};
use crate::error::{Error, Result, same};
use crate::numbers::{BLOCK, Number, decode, encode};
use crate::{Kernel, MatRef, Operand};
use rayon::prelude::*;
use std::ops::Range;

/// A copy of B in the layout that one kernel reads, which saves each product the packing.
///
/// ```
/// use tilegrad_native::{Kernel, MatMut, MatRef, Matmul, PackedMatrix};
///
/// let weight = PackedMatrix::new(MatRef::new(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?, Kernel::best())?;
/// let mut y = [0.0; 2];
/// Matmul::new(MatRef::new(&[1.0f32, 1.0], 1, 2)?, &weight).run(MatMut::new(&mut y, 1, 2)?)?;
/// assert_eq!(y, [4.0, 6.0]);
/// # Ok::<(), tilegrad_native::Error>(())
/// ```
pub struct PackedMatrix {
    pub(super) panels: Buffer,
    pub(super) panel_len: usize,
    pub(super) kernel: Kernel,
    pub(super) micro: &'static Micro,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) number: Number,
}

impl PackedMatrix {
    /// Packs one matrix for `kernel`, which the products with it then use. If it is f16 or bf16,
    /// their A must be of the same type.
    pub fn new(b: MatRef, kernel: Kernel) -> Result<Self> {
        same("the batch of a matrix to pack", b.shape.batch, 1)?;
        let mut packed = Self::zeroed(b.rows(), b.cols(), b.number, kernel)?;
        packed.write_columns(0, b).map(|()| packed)
    }

    /// The f32 slots in a panel, and in all.
    #[doc(hidden)]
    pub fn lens(rows: usize, cols: usize, number: Number, kernel: Kernel) -> [usize; 2] {
        let micro = pick_micro(kernel, number, number);
        // The product with the transpose reads the same rows of many panels, which must not meet in a cache's sets.
        let lines = panel_len(micro, rows, micro.nr) / 32;
        let len = ((lines + if lines.is_multiple_of(64) { lines / 128 } else { 0 }) | 1) * 32;
        // It also takes whole tiles, past the last row.
        [len, len.saturating_mul(cols.div_ceil(micro.nr)).saturating_add(micro.mr * micro.nr)]
    }

    #[doc(hidden)]
    pub fn zeroed(rows: usize, cols: usize, number: Number, kernel: Kernel) -> Result<Self> {
        let kernel = Kernel { rounds_to_bf16: false, rounds_to_int8: false, ..kernel };
        let (micro, [panel_len, len]) = (pick_micro(kernel, number, number), Self::lens(rows, cols, number, kernel));
        Ok(Self { panels: Buffer::zeroed(len)?, panel_len, kernel, micro, rows, cols, number })
    }

    /// `b`, rounded to Q8 in blocks that run down its columns.
    #[doc(hidden)]
    pub fn in_q8(b: Operand, kernel: Kernel) -> Result<Self> {
        same("the batch of a matrix to pack", b.shape().batch, 1)?;
        let mut packed = Self::zeroed(b.shape().rows, b.shape().cols, Number::Q8, kernel)?;
        packed.encode_columns(0, b);
        Ok(packed)
    }

    /// Replaces the columns from `first` on. In f16 or bf16, they must fill whole panels or end the matrix.
    #[doc(hidden)]
    pub fn write_columns(&mut self, first: usize, b: MatRef) -> Result<()> {
        let (nr, end) = (self.micro.nr, first.saturating_add(b.cols()));
        same("the number of rows to pack", b.rows(), self.rows)?;
        same("the last column to pack", end, end.min(self.cols))?;
        if matches!(self.number, Number::Q8 | Number::Q4) {
            self.encode_columns(first, b.into());
            return Ok(());
        }
        if self.number.is_blocked() {
            let mut values = Buffer::zeroed(b.rows() * b.cols())?;
            let mut blocks = vec![0; self.number.bytes_of(values.len() as u64) as usize];
            decode(self.kernel, &mut values, b.t())?;
            encode(self.kernel, self.number, &mut blocks, &values)?;
            return self.write_blocks(first, &blocks);
        }
        let panels = self.panels.par_chunks_mut(self.panel_len).enumerate().take(end.div_ceil(nr)).skip(first / nr);
        panels.for_each(|(index, panel)| {
            let (own, given) =
                (index * nr..self.cols.min((index + 1) * nr), first.max(index * nr)..end.min((index + 1) * nr));
            let columns = b.block(0, 0..b.rows(), given.start - first..given.end - first);
            if given == own {
                return with_scratch(|staging| pack(self.kernel, self.micro, panel, columns, nr, staging));
            }
            assert_eq!(self.micro.input, Number::F32);
            for (col, row) in (0..given.len()).flat_map(|col| (0..b.rows()).map(move |row| (col, row))) {
                panel[row * nr + given.start % nr + col] = columns.get(row, col);
            }
        });
        Ok(())
    }

    /// Replaces the columns from `first` on with `blocks` of its own type, as GGUF stores the rows of its transpose.
    #[doc(hidden)]
    pub fn write_blocks(&mut self, first: usize, blocks: &[u8]) -> Result<()> {
        self.column_bytes(first, blocks.len()).map(|_| self.copy_blocks(first, blocks))
    }

    /// The reverse.
    #[doc(hidden)]
    pub fn read_blocks(&self, first: usize, to: &mut [u8]) -> Result<()> {
        let each = self.column_bytes(first, to.len())?;
        let columns = to.par_chunks_mut(each).enumerate().with_min_len(BLOCK);
        columns.for_each(|(index, to)| self.blocks_of_column(to, first + index));
        Ok(())
    }

    /// Those of one column's blocks. It checks that `bytes` are whole columns from `first` on.
    fn column_bytes(&self, first: usize, bytes: usize) -> Result<usize> {
        let each = self.number.bytes_of(self.rows as u64) as usize;
        if !self.number.is_blocked() || !self.rows.is_multiple_of(self.number.block_len()) || each == 0 {
            return Err(Error::Unsupported("the columns are not whole blocks"));
        }
        same("the bytes of the columns", bytes, each * (bytes / each).min(self.cols.saturating_sub(first)))
            .map(|()| each)
    }

    /// A block of an f32 matrix that lies within one panel.
    pub(super) fn block(&self, rows: Range<usize>, cols: Range<usize>) -> MatRef<'_> {
        let nr = self.micro.nr;
        assert!(self.micro.input == Number::F32 && rows.end <= self.rows && cols.end <= self.cols);
        let start = cols.start / nr * self.panel_len + rows.start * nr + cols.start % nr;
        MatRef::strided(&self.panels[start..], rows.len(), cols.len(), nr, 1).expect("it lies within a panel")
    }

    /// Any block, as f32 in `staging`. That needs room for the squares of 32 that the block touches.
    pub(super) fn unpack<'s>(&self, rows: Range<usize>, cols: Range<usize>, staging: &'s mut [f32]) -> MatRef<'s> {
        let [down, across] = [&rows, &cols].map(|range| range.start / BLOCK * BLOCK..range.end.next_multiple_of(BLOCK));
        if self.number.is_blocked() {
            self.decode_squares(staging, down.clone(), across.clone());
        } else {
            let nr = self.micro.nr;
            for panel in cols.start / nr..cols.end.div_ceil(nr) {
                let own = cols.start.max(panel * nr)..cols.end.min((panel + 1) * nr);
                let (block, corner) = (self.block(rows.clone(), own.clone()), own.start - across.start);
                for (row, to) in staging.chunks_mut(across.len()).skip(rows.start % BLOCK).take(rows.len()).enumerate()
                {
                    to[corner..][..own.len()].copy_from_slice(block.row(row));
                }
            }
        }
        let corner = rows.start % BLOCK * across.len() + cols.start % BLOCK;
        MatRef::strided(&staging[corner..], rows.len(), cols.len(), across.len(), 1).expect("it lies in its squares")
    }

    /// The memory that holds a block, with a row for each panel: for prefetching.
    pub(super) fn runs(&self, rows: Range<usize>, cols: Range<usize>) -> MatRef<'_> {
        let (nr, depth, step_len) = (self.micro.nr, self.micro.step_depth(), self.micro.step_bytes(self.micro.nr) / 4);
        let steps = rows.start / depth..rows.end.div_ceil(depth);
        let start = self.panels.get(cols.start / nr * self.panel_len + steps.start * step_len..).unwrap_or_default();
        MatRef::strided(start, cols.len().div_ceil(nr), steps.len() * step_len, self.panel_len, 1)
            .expect("the block exists")
    }
}

impl std::fmt::Debug for PackedMatrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PackedMatrix({} × {} for {})", self.rows, self.cols, self.kernel)
    }
}
