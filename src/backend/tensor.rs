//! Buffers on a device, and the plan that both counts and allocates them.

use super::{Backend, Form, Number, Sequence};
use crate::Result;
use tilegrad_native::PackedMatrix;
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
    /// For a frozen weight: what [`Backend::add_int8_copy`] has made, as the B of the forward and the backward product.
    pub(super) int8_copies: [Option<Box<PackedMatrix>>; 2],
}

/// What a tensor is for, which decides how a device may store it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Activation,
    /// A parameter, or what is shaped like one. It may be cut up: it serves as a table, as a product's b and as a
    /// weight gradient, but never as an activation. Unless it is f32, its rows are whole blocks of 32 or more.
    Parameter,
    /// An f32 parameter that no operation writes. It may be kept in whatever order products read best.
    Frozen,
}

pub(super) enum Storage {
    /// Counted by a plan, and never used.
    Planned,
    Cpu(Buffer),
    /// Its transpose, as the CPU's matmul reads it.
    Packed(PackedMatrix),
    #[cfg(feature = "gpu")]
    Gpu(Vec<super::gpu::Shard>),
}

impl Tensor {
    pub(super) fn new((rows, cols): Shape, number: Number, storage: Storage) -> Self {
        Self { rows, cols, capacity: rows, number, storage, int8_copies: [None, None] }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn number(&self) -> Number {
        self.number
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub fn bytes(&self) -> u64 {
        self.number.bytes_of(self.len() as u64)
    }

    pub fn drop_int8_copies(&mut self, keep_forward: bool) {
        self.int8_copies = [self.int8_copies[0].take().filter(|_| keep_forward), None];
    }

    /// Uses only the first `rows` rows from now on.
    pub fn with_rows(&mut self, rows: usize) -> &mut Self {
        assert!(rows <= self.capacity, "{rows} rows exceed the {} planned", self.capacity);
        self.rows = rows;
        self
    }
}

/// Row numbers on a device: tokens or positions. They are kept as the bits of a one-column tensor.
pub(crate) struct Ids(pub(super) Tensor);

impl Ids {
    /// Replaces the ids, by at most as many as were planned.
    pub fn write(&mut self, backend: &dyn Backend, ids: &[u32]) -> Result<()> {
        backend.write(self.0.with_rows(ids.len()), 0, bytemuck::cast_slice(ids))
    }

    pub fn len(&self) -> usize {
        self.0.rows()
    }
}

/// A batch's sequences, on the host and on the device.
pub(crate) struct Sequences {
    pub list: Vec<Sequence>,
    /// A row for each, with the bits of its fields.
    pub(super) table: Tensor,
    words: Vec<u32>,
}

impl Sequences {
    const FIELDS: usize = 8;

    /// Replaces them, by at most as many as were planned.
    pub fn write(&mut self, backend: &dyn Backend, sequences: &[Sequence]) -> Result<()> {
        let fields = |s: &Sequence| -> [u32; Self::FIELDS] {
            [s.first_row, s.rows, s.shared, s.cached, s.cache_row, s.ring_row, s.first_target, s.targets]
        };
        sequences.clone_into(&mut self.list);
        self.words.clear();
        self.words.extend(sequences.iter().flat_map(fields));
        backend.write(self.table.with_rows(sequences.len()), 0, bytemuck::cast_slice(&self.words))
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

    pub fn with_rows(self, rows: usize) -> Self {
        Self { tensor: self.tensor.with_rows(rows), ..self }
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

    /// Zeroed tensors. No operation may write one of a group and only read another, so a device can put them in one buffer.
    pub fn group(&mut self, shapes: &[Shape], number: Number, role: Role) -> Result<Vec<Tensor>> {
        for &shape in shapes {
            self.bytes = self.bytes.saturating_add(self.backend.measure(shape, number, role)?);
        }
        if self.allocate {
            self.backend.allocate(shapes, number, role)
        } else {
            Ok(shapes.iter().map(|&shape| Tensor::new(shape, number, Storage::Planned)).collect())
        }
    }

    /// Gives a frozen weight what it lacks for products in int8, in the forward pass and perhaps the `backward` one.
    pub fn int8_copies(&mut self, weight: &mut Tensor, backward: bool) -> Result<()> {
        let (rows, cols) = (weight.rows, weight.cols);
        let copies =
            [(!weight.number.is_blocked(), Form::Forward, (rows, cols)), (backward, Form::InputGradient, (cols, rows))];
        for (_, form, shape) in copies.into_iter().filter(|&(is_needed, ..)| is_needed) {
            self.bytes = self.bytes.saturating_add(self.backend.measure(shape, Number::Q8, Role::Frozen)?);
            if self.allocate {
                self.backend.add_int8_copy(weight, form)?;
            }
        }
        Ok(())
    }

    /// A group of one.
    pub fn parameter(&mut self, rows: usize, cols: usize, number: Number) -> Result<Tensor> {
        Ok(self.group(&[(rows, cols)], number, Role::Parameter)?.remove(0))
    }

    /// One zeroed activation.
    pub fn tensor(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(self.group(&[(rows, cols)], Number::F32, Role::Activation)?.remove(0))
    }

    /// One activation for each width.
    pub fn tensors<const N: usize>(&mut self, rows: usize, widths: [usize; N]) -> Result<[Tensor; N]> {
        let tensors = widths.iter().map(|&cols| self.tensor(rows, cols)).collect::<Result<Vec<_>>>()?;
        Ok(tensors.try_into().unwrap_or_else(|_| unreachable!("there is one for each width")))
    }

    /// A group of activations: the results of products that run together.
    pub fn together<const N: usize>(&mut self, shapes: [Shape; N]) -> Result<[Tensor; N]> {
        let tensors = self.group(&shapes, Number::F32, Role::Activation)?;
        Ok(tensors.try_into().unwrap_or_else(|_| unreachable!("there is one for each shape")))
    }

    pub fn ids(&mut self, count: usize) -> Result<Ids> {
        self.tensor(count, 1).map(Ids)
    }

    pub fn sequences(&mut self, count: usize) -> Result<Sequences> {
        let table = self.tensor(count, Sequences::FIELDS)?;
        Ok(Sequences { table, list: self.on_host(count), words: self.on_host(count.saturating_mul(Sequences::FIELDS)) })
    }

    /// Room for a few numbers on their way to the device.
    pub fn on_host<T>(&self, count: usize) -> Vec<T> {
        Vec::with_capacity(if self.allocate { count } else { 0 })
    }

    /// A table that is computed once: `value(row, col)`.
    pub fn table(&mut self, rows: usize, cols: usize, value: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
        let mut table = self.tensor(rows, cols)?;
        if self.allocate {
            let values: Vec<_> = (0..rows * cols).map(|index| value(index / cols, index % cols)).collect();
            self.backend.write(&mut table, 0, &values)?;
        }
        Ok(table)
    }
}
