//! Checked, strided views of matrices.

use crate::error::{Error, Result};
use crate::numbers::Number;
use crate::simd::MAX_LANES;
use half::{bf16, f16};
use std::marker::PhantomData;
use std::ops::Range;

/// Unnameable outside this crate, which seals [`Element`].
pub trait Sealed {
    const NUMBER: Number;
}

/// A number type that a matrix may hold: `f32`, [`f16`](struct@f16) or [`bf16`]. Sums are always f32.
pub trait Element: Sealed + Copy + Sync {}

macro_rules! elements {
    ($($type:ty => $number:ident),*) => {$(
        impl Element for $type {}
        impl Sealed for $type {
            const NUMBER: Number = Number::$number;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => Bf16);

/// Sizes and strides in elements, checked against a slice of `len`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
    pub batch: usize,
    pub batch_stride: usize,
    len: usize,
}

impl Geometry {
    /// The size of one matrix that is not addressed by strides.
    pub fn unstrided(rows: usize, cols: usize) -> Self {
        Self { rows, cols, row_stride: 0, col_stride: 0, batch: 1, batch_stride: 0, len: 0 }
    }

    fn new(len: usize, rows: usize, cols: usize, row_stride: usize, col_stride: usize) -> Result<Self> {
        Self { rows, cols, row_stride, col_stride, batch: 1, batch_stride: 0, len }.checked()
    }

    fn checked(mut self) -> Result<Self> {
        let axes = [(self.rows, self.row_stride), (self.cols, self.col_stride), (self.batch, self.batch_stride)];
        if self.rows == 0 || self.cols == 0 {
            // Nothing is ever read, and zero strides keep every offset in bounds.
            (self.row_stride, self.col_stride, self.batch_stride) = (0, 0, 0);
            return Ok(self);
        }
        let needed = axes
            .iter()
            .fold(1usize, |sum, &(size, stride)| sum.saturating_add(size.saturating_sub(1).saturating_mul(stride)));
        if needed > self.len {
            return Err(Error::OutOfBounds { needed, len: self.len });
        }
        // The stride of an axis of one element is never used. Calling it 1 lets fast paths apply,
        // and a batch stride of 0 repeats a lone matrix.
        self.row_stride = if self.rows == 1 { 1 } else { self.row_stride };
        self.col_stride = if self.cols == 1 { 1 } else { self.col_stride };
        self.batch_stride = if self.batch == 1 { 0 } else { self.batch_stride };
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0 || self.batch == 0
    }

    /// One matrix of the batch, cut down to a block, and the offset of its first element.
    #[inline]
    fn block(self, batch: usize, rows: Range<usize>, cols: Range<usize>) -> (usize, Self) {
        assert!(rows.end <= self.rows && cols.end <= self.cols && (batch < self.batch || self.batch == 1));
        let offset = batch * self.batch_stride + rows.start * self.row_stride + cols.start * self.col_stride;
        let len = self.len.saturating_sub(offset);
        (offset, Self { rows: rows.len(), cols: cols.len(), batch: 1, batch_stride: 0, len, ..self })
    }
}

/// A read-only matrix, or a batch of them, at any strides.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a> {
    pub(crate) start: *const u8,
    pub(crate) number: Number,
    pub(crate) shape: Geometry,
    borrow: PhantomData<&'a [f32]>,
}

// SAFETY: a `MatRef` is a shared borrow of plain numbers.
unsafe impl Send for MatRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for MatRef<'_> {}

impl<'a> MatRef<'a> {
    /// A row-major matrix at the start of `data`.
    pub fn new<T: Element>(data: &'a [T], rows: usize, cols: usize) -> Result<Self> {
        Self::strided(data, rows, cols, cols, 1)
    }

    /// A matrix whose element (i, j) is `data[i * row_stride + j * col_stride]`.
    pub fn strided<T: Element>(
        data: &'a [T],
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
    ) -> Result<Self> {
        let shape = Geometry::new(data.len(), rows, cols, row_stride, col_stride)?;
        Ok(Self { start: data.as_ptr().cast(), number: T::NUMBER, shape, borrow: PhantomData })
    }

    /// `count` matrices like this one, each `stride` elements after the one before.
    pub fn batched(self, count: usize, stride: usize) -> Result<Self> {
        Ok(Self { shape: Geometry { batch: count, batch_stride: stride, ..self.shape }.checked()?, ..self })
    }

    /// The transpose. Nothing is copied.
    #[must_use]
    pub fn t(self) -> Self {
        let Geometry { rows, cols, row_stride, col_stride, .. } = self.shape;
        let shape = Geometry { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, ..self.shape };
        Self { shape, ..self }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.shape.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.shape.cols
    }

    #[inline]
    pub(crate) fn block(self, batch: usize, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (offset, shape) = self.shape.block(batch, rows, cols);
        Self { start: self.start.wrapping_add(offset * self.number.bytes()), shape, ..self }
    }

    #[inline(always)]
    pub(crate) fn address(&self, row: usize, col: usize) -> *const u8 {
        self.start.wrapping_add((row * self.shape.row_stride + col * self.shape.col_stride) * self.number.bytes())
    }

    pub(crate) fn get(&self, row: usize, col: usize) -> f32 {
        assert!(row < self.rows() && col < self.cols() && self.shape.batch > 0);
        let address = self.address(row, col);
        // SAFETY: the position is inside the view, which was checked against its slice.
        unsafe {
            match self.number {
                Number::F32 => *address.cast::<f32>(),
                Number::F16 => (*address.cast::<f16>()).to_f32(),
                Number::Bf16 => (*address.cast::<bf16>()).to_f32(),
                _ => unreachable!("a view holds floats"),
            }
        }
    }

    /// A 16-bit matrix as one of 32-bit words, two neighbours in a row to each, if alignment allows.
    /// An odd last column is left out.
    pub(crate) fn pairs(self) -> Option<Self> {
        let Geometry { cols, row_stride, col_stride, len, .. } = self.shape;
        let aligned = self.start.cast::<f32>().is_aligned() && row_stride.is_multiple_of(2);
        let shape = Geometry { cols: cols / 2, row_stride: row_stride / 2, len: len / 2, ..self.shape };
        (self.number.bytes() == 2 && col_stride == 1 && aligned).then_some(Self { number: Number::F32, shape, ..self })
    }

    /// Whether each row may be read in whole vectors: the slice goes on far enough past the last.
    pub(crate) fn has_room_for_vectors(&self) -> bool {
        let Geometry { rows, cols, row_stride, len, .. } = self.shape;
        rows.saturating_sub(1) * row_stride + cols.next_multiple_of(MAX_LANES) <= len
    }

    pub(crate) fn has_f32_rows(&self) -> bool {
        self.number == Number::F32 && (self.shape.col_stride == 1 || self.shape.is_empty())
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &'a [f32] {
        assert!(row < self.rows() && self.shape.batch > 0 && self.has_f32_rows());
        // SAFETY: the row is inside the view, and is contiguous f32.
        unsafe { std::slice::from_raw_parts(self.address(row, 0).cast(), self.cols()) }
    }
}

/// A row-major matrix of floats, as `encode` stores it, in memory that is aligned as f32 is.
pub fn encoded(words: &[f32], number: Number, rows: usize, cols: usize) -> Result<MatRef<'_>> {
    let len = size_of_val(words).checked_div(number.bytes()).ok_or(Error::Unsupported("blocks must be packed"))?;
    Ok(MatRef {
        start: words.as_ptr().cast(),
        number,
        shape: Geometry::new(len, rows, cols, cols, 1)?,
        borrow: PhantomData,
    })
}

/// An f32 matrix to write, or a batch of them. Each row is contiguous; for a column-major result,
/// compute the transpose, Bᵀ Aᵀ.
#[derive(Debug)]
pub struct MatMut<'a> {
    pub(crate) start: *mut f32,
    pub(crate) shape: Geometry,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a `MatMut` is an exclusive borrow of plain numbers.
unsafe impl Send for MatMut<'_> {}
// SAFETY: the only way to write through `&MatMut` is `claim`, which is unsafe.
unsafe impl Sync for MatMut<'_> {}

impl<'a> MatMut<'a> {
    /// A row-major matrix at the start of `data`.
    pub fn new(data: &'a mut [f32], rows: usize, cols: usize) -> Result<Self> {
        Self::strided(data, rows, cols, cols)
    }

    /// A matrix whose element (i, j) is `data[i * row_stride + j]`.
    pub fn strided(data: &'a mut [f32], rows: usize, cols: usize, row_stride: usize) -> Result<Self> {
        if rows > 1 && row_stride < cols {
            return Err(Error::Overlap);
        }
        let shape = Geometry::new(data.len(), rows, cols, row_stride, 1)?;
        Ok(Self { start: data.as_mut_ptr(), shape, borrow: PhantomData })
    }

    /// `count` matrices like this one, each `stride` elements after the one before. They may follow
    /// one another or lie side by side within the rows, but may not overlap.
    pub fn batched(self, count: usize, stride: usize) -> Result<Self> {
        let shape = Geometry { batch: count, batch_stride: stride, ..self.shape }.checked()?;
        if count > 1 && !shape.is_empty() {
            let one_after_another = stride >= (shape.rows - 1) * shape.row_stride + shape.cols;
            let side_by_side = stride >= shape.cols && shape.row_stride >= (count - 1) * stride + shape.cols;
            if !one_after_another && !side_by_side {
                return Err(Error::Overlap);
            }
        }
        Ok(Self { shape, ..self })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.shape.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.shape.cols
    }

    /// A block for one task to write while others write theirs.
    ///
    /// # Safety
    /// Nothing else may touch these elements while the result lives.
    #[inline]
    pub(crate) unsafe fn claim(&self, batch: usize, rows: Range<usize>, cols: Range<usize>) -> MatMut<'_> {
        let (offset, shape) = self.shape.block(batch, rows, cols);
        MatMut { start: self.start.wrapping_add(offset), shape, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatMut<'_> {
        // SAFETY: `&mut self` is exclusive.
        unsafe { self.claim(0, rows, cols) }
    }

    /// Fills its first matrix with zeros.
    pub(crate) fn clear(&mut self) {
        if self.shape.row_stride == self.cols() && !self.shape.is_empty() {
            // SAFETY: the rows lie end to end, and `&mut self` is exclusive.
            return unsafe { self.start.write_bytes(0, self.rows() * self.cols()) };
        }
        (0..self.rows()).for_each(|i| self.row(i).fill(0.0));
    }

    #[inline]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows() && self.shape.batch > 0);
        // SAFETY: the row is inside the view, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.shape.row_stride), self.cols()) }
    }
}

/// `range` cut into consecutive pieces of `size`, the last one shorter.
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
}
