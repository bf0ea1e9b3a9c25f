//! The forms that a product's B may take.

use super::PackedMatrix;
use crate::numbers::{Number, decode_row};
use crate::view::Geometry;
use crate::{Kernel, MatRef};
use std::ops::Range;

/// The B of a product: made from a [`MatRef`] or a reference to a [`PackedMatrix`].
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(pub(super) Source<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    View(MatRef<'a>),
    Packed(&'a PackedMatrix),
    /// The transpose of one in f32, or in blocks.
    Transposed(&'a PackedMatrix),
}

impl<'a> From<MatRef<'a>> for Operand<'a> {
    fn from(view: MatRef<'a>) -> Self {
        Self(Source::View(view))
    }
}

impl<'a> From<&'a PackedMatrix> for Operand<'a> {
    fn from(packed: &'a PackedMatrix) -> Self {
        Self(Source::Packed(packed))
    }
}

impl<'a> Operand<'a> {
    /// The transpose. Nothing is copied; a packed matrix must not be f16 or bf16.
    #[doc(hidden)]
    #[must_use]
    pub fn t(self) -> Self {
        Self(match self.0 {
            Source::View(view) => Source::View(view.t()),
            Source::Packed(packed) => {
                assert!(packed.number == Number::F32 || packed.number.is_blocked());
                Source::Transposed(packed)
            }
            Source::Transposed(packed) => Source::Packed(packed),
        })
    }

    /// Copies some values of one row, from column `first` on, as f32.
    #[doc(hidden)]
    pub fn read(self, kernel: Kernel, to: &mut [f32], row: usize, first: usize) {
        match self.0 {
            Source::View(view) => decode_row(kernel, to, view.block(0, 0..view.rows(), first..first + to.len()), row),
            Source::Packed(packed) if packed.number.is_blocked() => {
                (first..).zip(to.chunks_mut(1)).for_each(|(col, value)| packed.decode_column(value, row, col))
            }
            Source::Transposed(packed) if packed.number.is_blocked() => packed.decode_column(to, first, row),
            Source::Packed(packed) => {
                (first..).zip(to).for_each(|(col, value)| *value = packed.block(row..row + 1, col..col + 1).get(0, 0))
            }
            Source::Transposed(packed) => {
                decode_row(kernel, to, packed.block(first..first + to.len(), row..row + 1).t(), 0)
            }
        }
    }

    /// A block, where it lies or unpacked into `staging`.
    pub(super) fn part<'s>(self, rows: Range<usize>, cols: Range<usize>, staging: &'s mut [f32]) -> MatRef<'s>
    where
        'a: 's,
    {
        match self.0 {
            Source::View(view) => view.block(0, rows, cols),
            Source::Packed(packed) => packed.unpack(rows, cols, staging),
            Source::Transposed(packed) => packed.unpack(cols, rows, staging).t(),
        }
    }

    /// The memory that holds a block: for prefetching.
    pub(super) fn memory(self, batch: usize, rows: Range<usize>, cols: Range<usize>) -> MatRef<'a> {
        match self.0 {
            Source::View(view) => view.block(batch, rows, cols),
            Source::Packed(packed) => packed.runs(rows, cols),
            Source::Transposed(packed) => packed.runs(cols, rows),
        }
    }

    pub(crate) fn shape(self) -> Geometry {
        match self.0 {
            Source::View(view) => view.shape,
            Source::Packed(packed) => Geometry::unstrided(packed.rows, packed.cols),
            Source::Transposed(packed) => Geometry::unstrided(packed.cols, packed.rows),
        }
    }
}
