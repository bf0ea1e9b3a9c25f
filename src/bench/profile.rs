//! A back end wrapped so that each operation is waited for, timed and counted.

use crate::Result;
use crate::backend::{
    AdamW, AttentionShape, Backend, Dropout, Form, HeadLoss, Ids, Norm, Number, Output, Pending, Product, Rotary,
    Shape, Tensor, Trained,
};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;
use tilegrad_native::internal::record_sharing;

/// Threads that the work should be able to keep busy.
pub(crate) const MANY_THREADS: usize = 16;

/// All the calls of one operation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub name: &'static str,
    pub calls: u64,
    pub seconds: f64,
    pub flop: f64,
    /// Each operand read or written once.
    pub bytes: f64,
    /// The fewest pieces that any call offered at once.
    pub fewest_pieces: Option<usize>,
    /// The time spent with fewer than [`MANY_THREADS`] pieces on offer.
    pub narrow_seconds: f64,
}

pub(super) struct Profiled {
    inner: Arc<dyn Backend>,
    entries: Arc<Mutex<Vec<Entry>>>,
}

impl Profiled {
    pub fn new(inner: Arc<dyn Backend>) -> Self {
        Self { inner, entries: Arc::default() }
    }

    /// The entries since the last call, longest first.
    pub fn take(&self) -> Vec<Entry> {
        let mut entries = std::mem::take(&mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner));
        entries.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        entries
    }

    fn time(
        &self,
        name: &'static str,
        flop: f64,
        bytes: u64,
        operation: impl FnOnce(&dyn Backend) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let (result, shared) = record_sharing(|| operation(&*self.inner));
        result.and_then(|()| pollster::block_on(self.inner.finish()))?;
        let seconds = start.elapsed().as_secs_f64();
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
            entries.push(Entry { name, ..Entry::default() });
            entries.len() - 1
        });
        let entry = &mut entries[index];
        entry.calls += 1;
        entry.seconds += seconds;
        entry.flop += flop;
        entry.bytes += bytes as f64;
        entry.fewest_pieces = shared.iter().map(|stretch| stretch.pieces).chain(entry.fewest_pieces).min();
        entry.narrow_seconds += seconds
            - shared
                .iter()
                .filter(|stretch| stretch.pieces >= MANY_THREADS)
                .map(|stretch| stretch.seconds)
                .sum::<f64>();
        Ok(())
    }
}

/// Of one of attention's products: only the causal half counts.
fn attention_flop(shape: AttentionShape) -> f64 {
    (shape.batch * shape.query_width()) as f64 * shape.len as f64 * (2 * shape.past + shape.len + 1) as f64
}

impl Backend for Profiled {
    fn in_bf16(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { inner: self.inner.in_bf16()?, entries: self.entries.clone() }))
    }
    fn check(&self, shape: Shape, grouped: bool) -> Result<()> {
        self.inner.check(shape, grouped)
    }
    fn allocate(&self, shapes: &[Shape], number: Number, grouped: bool) -> Result<Vec<Tensor>> {
        self.inner.allocate(shapes, number, grouped)
    }
    fn free_memory(&self) -> Option<u64> {
        self.inner.free_memory()
    }
    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize) -> Shape {
        self.inner.loss_chunk(tokens, vocabulary, budget)
    }
    fn write(&self, to: &mut Tensor, first_row: usize, values: &[f32]) -> Result<()> {
        self.inner.write(to, first_row, values)
    }
    fn read<'a>(&'a self, to: &'a mut [f32], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        self.inner.read(to, from, first_row)
    }
    fn finish(&self) -> Pending<'_> {
        self.inner.finish()
    }
    fn enqueue(&self, operations: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()> {
        self.inner.enqueue(operations)
    }

    fn embedding(&self, out: Output, table: &Tensor, ids: &Ids) -> Result<()> {
        self.time("embedding", 0.0, 2 * out.tensor.bytes(), |inner| inner.embedding(out, table, ids))
    }
    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, ids: &Ids) -> Result<()> {
        self.time("embedding backward", 0.0, 3 * d_out.bytes(), |inner| inner.embedding_backward(d_table, d_out, ids))
    }
    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()> {
        self.time("norm", 0.0, out.bytes() + x.bytes(), |inner| inner.norm(out, stats, x, norm))
    }
    fn norm_backward_input(&self, d_x: Output, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()> {
        self.time("norm backward", 0.0, 3 * x.bytes(), |inner| inner.norm_backward_input(d_x, d_out, x, stats, norm))
    }
    fn norm_backward_weight(&self, d_weight: Output, d_out: &Tensor, x: &Tensor, stats: &Tensor) -> Result<()> {
        self.time("norm backward", 0.0, 2 * x.bytes(), |inner| inner.norm_backward_weight(d_weight, d_out, x, stats))
    }
    fn matmul(&self, out: Output, product: Product) -> Result<()> {
        let name = match product.form {
            Form::Forward => "matmul forward",
            Form::InputGradient => "matmul input gradient",
            Form::WeightGradient => "matmul weight gradient",
        };
        let flop = 2.0 * product.sizes().iter().map(|&size| size as f64).product::<f64>();
        self.time(name, flop, out.tensor.bytes() + product.a.bytes() + product.b.bytes(), |inner| {
            inner.matmul(out, product)
        })
    }
    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()> {
        self.time("bias gradient", 0.0, matrix.bytes(), |inner| inner.column_sums(out, matrix))
    }
    fn rotary(&self, out: &mut Tensor, x: &Tensor, rotary: Rotary) -> Result<()> {
        self.time("rotary", 0.0, 2 * out.bytes().min(x.bytes()), |inner| inner.rotary(out, x, rotary))
    }
    fn attention(
        &self,
        out: &mut Tensor,
        log_sums: &mut Tensor,
        qkv: &Tensor,
        cache: Option<&mut Tensor>,
        shape: AttentionShape,
    ) -> Result<()> {
        let (flop, bytes) = (2.0 * attention_flop(shape), out.bytes() + qkv.bytes());
        self.time("attention", flop, bytes, |inner| inner.attention(out, log_sums, qkv, cache, shape))
    }
    fn attention_backward(
        &self,
        d_qkv: &mut Tensor,
        d_out: &Tensor,
        out: &Tensor,
        log_sums: &Tensor,
        qkv: &Tensor,
        shape: AttentionShape,
    ) -> Result<()> {
        let (flop, bytes) = (5.0 * attention_flop(shape), 2 * (out.bytes() + qkv.bytes()));
        self.time("attention backward", flop, bytes, |inner| {
            inner.attention_backward(d_qkv, d_out, out, log_sums, qkv, shape)
        })
    }
    fn swiglu(&self, out: &mut Tensor, gate: &Tensor, up: &Tensor) -> Result<()> {
        self.time("swiglu", 0.0, 3 * up.bytes(), |inner| inner.swiglu(out, gate, up))
    }
    fn swiglu_backward(&self, d_gate: &mut Tensor, d_out: &mut Tensor, gate: &Tensor, up: &Tensor) -> Result<()> {
        self.time("swiglu backward", 0.0, 4 * up.bytes(), |inner| inner.swiglu_backward(d_gate, d_out, gate, up))
    }
    fn copy(&self, out: &mut Tensor, x: &Tensor, mask: Option<Dropout>) -> Result<()> {
        self.time(if mask.is_some() { "dropout" } else { "copy" }, 0.0, out.bytes() + x.bytes(), |inner| {
            inner.copy(out, x, mask)
        })
    }
    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()> {
        self.time("add", 0.0, 2 * x.bytes(), |inner| inner.add_scaled(out, x, factor))
    }
    fn softmax(&self, values: &mut Tensor, factor: f32) -> Result<()> {
        self.time("softmax", 0.0, 2 * values.bytes(), |inner| inner.softmax(values, factor))
    }
    fn head_loss(&self, loss: HeadLoss) -> Result<()> {
        let products = 1 + u64::from(loss.d_hidden.is_some()) + u64::from(loss.d_head.is_some());
        let flop = 2.0 * products as f64 * loss.hidden.rows() as f64 * loss.head.len() as f64;
        self.time("matmul head and loss", flop, products * loss.head.bytes(), |inner| inner.head_loss(loss))
    }
    fn sum_of_squares(&self, out: &mut Tensor, tensors: &mut dyn Iterator<Item = &Tensor>) -> Result<()> {
        let tensors: Vec<_> = tensors.collect();
        let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum();
        self.time("gradient norm", 0.0, bytes, |inner| inner.sum_of_squares(out, &mut tensors.into_iter()))
    }
    fn adamw(&self, parameters: &mut dyn Iterator<Item = Trained>, update: &AdamW) -> Result<()> {
        // Four streams are read; three of them are written back in place, which costs little more.
        let parameters: Vec<_> = parameters.collect();
        let bytes = parameters.iter().map(|parameter| 4 * parameter.values.bytes()).sum();
        self.time("adamw", 0.0, bytes, |inner| inner.adamw(&mut parameters.into_iter(), update))
    }
}
