//! Buffers on a device, and the plan that both counts and allocates them.

use super::{Backend, Number};
use crate::Result;
use tilegrad_native::internal::Buffer;

/// Rows and columns.
pub(crate) type Shape = (usize, usize);

/// A row-major matrix on a device. A vector is one row.
///
/// Operations take and give f32, except that a table, a product's b and the head may hold any number type,
/// and [`Backend::copy`] converts to and from bf16 on a device that computes in it.
pub(crate) struct Tensor {
    rows: usize,
    cols: usize,
    /// The rows that were allocated; `rows` may be set lower.
    capacity: usize,
    pub(super) number: Number,
    pub(super) storage: Storage,
}

pub(super) enum Storage {
    /// Counted by a plan, and never used.
    Planned,
    Cpu(Buffer),
    #[cfg(feature = "gpu")]
    Gpu(Vec<super::gpu::Shard>),
}

impl Tensor {
    pub(super) fn new((rows, cols): Shape, number: Number, storage: Storage) -> Self {
        Self { rows, cols, capacity: rows, number, storage }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub fn bytes(&self) -> u64 {
        self.number.bytes_of(self.len() as u64)
    }

    /// Uses only the first `rows` rows from now on.
    pub fn set_rows(&mut self, rows: usize) {
        assert!(rows <= self.capacity, "{rows} rows exceed the {} planned", self.capacity);
        self.rows = rows;
    }
}

/// Row numbers on a device: tokens or positions. They are kept as the bits of a one-column tensor.
pub(crate) struct Ids(pub(super) Tensor);

impl Ids {
    /// Replaces the ids, by at most as many as were planned.
    pub fn write(&mut self, backend: &dyn Backend, ids: &[u32]) -> Result<()> {
        self.0.set_rows(ids.len());
        backend.write(&mut self.0, 0, bytemuck::cast_slice(ids))
    }
}

/// A tensor that an operation either overwrites or adds to. Overwriting first saves ever clearing a gradient.
pub(crate) struct Output<'a> {
    pub tensor: &'a mut Tensor,
    pub accumulate: bool,
}

impl<'a> Output<'a> {
    pub fn overwrite(tensor: &'a mut Tensor) -> Self {
        Self { tensor, accumulate: false }
    }

    pub fn add_to(tensor: &'a mut Tensor) -> Self {
        Self { tensor, accumulate: true }
    }
}

/// Hands out a job's tensors. The same code runs once to learn the size and once to allocate,
/// so the figure that the user is shown cannot drift from the truth.
pub(crate) struct Memory<'a> {
    pub backend: &'a dyn Backend,
    allocate: bool,
    bytes: u64,
}

impl<'a> Memory<'a> {
    pub fn allocating(backend: &'a dyn Backend) -> Self {
        Self { backend, allocate: true, bytes: 0 }
    }

    /// The bytes that `build` would allocate.
    pub fn measure<T>(backend: &'a dyn Backend, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<u64> {
        let mut memory = Self { backend, allocate: false, bytes: 0 };
        build(&mut memory)?;
        Ok(memory.bytes)
    }

    fn take(&mut self, shapes: &[Shape], number: Number, grouped: bool) -> Result<Vec<Tensor>> {
        for &(rows, cols) in shapes {
            self.backend.check((rows, cols), grouped)?;
            self.bytes = self.bytes.saturating_add(number.bytes_of((rows as u64).saturating_mul(cols as u64)));
        }
        if self.allocate {
            self.backend.allocate(shapes, number, grouped)
        } else {
            Ok(shapes.iter().map(|&shape| Tensor::new(shape, number, Storage::Planned)).collect())
        }
    }

    /// Zeroed parameters, or what is shaped like them. No operation both reads and writes within one group, so a
    /// device may put them in one buffer. It may also cut one up: they serve as tables, as a product's b and as
    /// a weight gradient, but never as activations. Unless they are f32, their rows are multiples of 32 values.
    pub fn group(&mut self, shapes: &[Shape], number: Number) -> Result<Vec<Tensor>> {
        self.take(shapes, number, true)
    }

    /// A group of one.
    pub fn parameter(&mut self, rows: usize, cols: usize, number: Number) -> Result<Tensor> {
        Ok(self.group(&[(rows, cols)], number)?.remove(0))
    }

    /// One zeroed activation.
    pub fn tensor(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(self.take(&[(rows, cols)], Number::F32, false)?.remove(0))
    }

    /// One activation for each width.
    pub fn tensors<const N: usize>(&mut self, rows: usize, widths: [usize; N]) -> Result<[Tensor; N]> {
        let tensors = widths.iter().map(|&cols| self.tensor(rows, cols)).collect::<Result<Vec<_>>>()?;
        Ok(tensors.try_into().unwrap_or_else(|_| unreachable!("there is one for each width")))
    }

    pub fn ids(&mut self, count: usize) -> Result<Ids> {
        self.tensor(count, 1).map(Ids)
    }
}
