//! A back end wrapped so that an observer sees each operation. Timing lives here, and not in the step.

use crate::Result;
use crate::backend::{
    Activation, AdamW, Attended, Attention, AttentionShape, Backend, Dropout, EachTrained, Form, HeadLoss, Ids, Lookup,
    Muon, Norm, NormGradients, Number, Output, Pending, Precision, Product, Role, Rotary, Shape, Tensor, Totals,
};
use std::sync::Arc;

/// The operations that mark the parts of a step.
pub(super) const UPLOAD: &str = "upload";
pub(super) const LOSS: &str = "matmul head and loss";
pub(super) const GRADIENT_NORM: &str = "gradient norm";

const FORWARD: &str = "matmul forward";
const INPUT_GRADIENT: &str = "matmul input gradient";

/// Whether an operation's arithmetic is in the step's `precision`, and not in f32.
#[cfg(not(target_arch = "wasm32"))]
pub(super) fn computes_in(name: &str, precision: Precision) -> bool {
    [FORWARD, INPUT_GRADIENT, LOSS].contains(&name) || (precision == Precision::Bf16 && name.starts_with("matmul"))
}

/// A result with a side of at most this, as an adapter's have, is counted apart.
const THIN: usize = 16;

pub(crate) struct Operation {
    pub name: &'static str,
    pub flop: f64,
    /// Each operand read or written once.
    pub bytes: u64,
}

pub(crate) trait Observer: Send + Sync + 'static {
    /// Calls `enqueue`, which gives the operation to `backend`.
    fn observe(&self, backend: &dyn Backend, operation: Operation, enqueue: impl FnOnce() -> Result<()>) -> Result<()>;

    /// Passes on a wait for the device.
    fn wait<'a>(&self, pending: Pending<'a>) -> Pending<'a> {
        pending
    }
}

pub(crate) struct Observed<O> {
    pub inner: Arc<dyn Backend>,
    pub observer: Arc<O>,
}

impl<O: Observer> Observed<O> {
    fn report(
        &self,
        name: &'static str,
        flop: f64,
        bytes: u64,
        enqueue: impl FnOnce(&dyn Backend) -> Result<()>,
    ) -> Result<()> {
        self.observer.observe(&*self.inner, Operation { name, flop, bytes }, || enqueue(&*self.inner))
    }
}

/// Of products that run together, which are named after the first. Each comes with the bytes of its result.
fn multiplying<'a, 'p: 'a>(products: impl Iterator<Item = (u64, &'a Product<'p>)>) -> Option<Operation> {
    let operations = products.map(|(result_bytes, product)| {
        let ([m, n, k], rank) = (product.sizes(), product.low_rank.map_or(0, |[low, _]| low.cols()));
        let name = match product.form {
            _ if m.min(n) <= THIN => "matmul thin",
            Form::Forward => FORWARD,
            Form::InputGradient => INPUT_GRADIENT,
            Form::WeightGradient => "matmul weight gradient",
        };
        let flop = 2.0 * m as f64 * n as f64 * (k + rank) as f64;
        Operation { name, flop, bytes: result_bytes + product.a.bytes() + product.b.bytes() }
    });
    operations.reduce(|all, one| Operation { flop: all.flop + one.flop, bytes: all.bytes + one.bytes, ..all })
}

impl<O: Observer> Backend for Observed<O> {
    fn rounding_to(&self, precision: Precision) -> Result<Option<Arc<dyn Backend>>> {
        let observed = |inner| Arc::new(Self { inner, observer: self.observer.clone() }) as Arc<dyn Backend>;
        Ok(self.inner.rounding_to(precision)?.map(observed))
    }
    fn add_int8_copy(&self, weight: &mut Tensor, form: Form) -> Result<()> {
        self.inner.add_int8_copy(weight, form)
    }
    fn measure(&self, shape: Shape, number: Number, role: Role) -> Result<u64> {
        self.inner.measure(shape, number, role)
    }
    fn allocate(&self, shapes: &[Shape], number: Number, role: Role) -> Result<Vec<Tensor>> {
        self.inner.allocate(shapes, number, role)
    }
    fn free_memory(&self) -> Option<u64> {
        self.inner.free_memory()
    }
    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize, head: Role) -> Shape {
        self.inner.loss_chunk(tokens, vocabulary, budget, head)
    }
    fn attention_workspace(&self, rows: usize, shape: AttentionShape) -> Shape {
        self.inner.attention_workspace(rows, shape)
    }
    fn muon_workspace(&self, matrices: &[Shape]) -> Vec<Shape> {
        self.inner.muon_workspace(matrices)
    }
    fn write(&self, to: &mut Tensor, first_row: usize, values: &[f32]) -> Result<()> {
        self.report(UPLOAD, 0.0, size_of_val(values) as u64, |inner| inner.write(to, first_row, values))
    }
    fn read<'a>(&'a self, to: &'a mut [f32], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        self.observer.wait(self.inner.read(to, from, first_row))
    }
    fn write_encoded(&self, to: &mut Tensor, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.report(UPLOAD, 0.0, bytes.len() as u64, |inner| inner.write_encoded(to, first_row, bytes))
    }
    fn read_encoded<'a>(&'a self, to: &'a mut [u8], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        self.observer.wait(self.inner.read_encoded(to, from, first_row))
    }
    fn read_totals<'a>(&'a self, to: &'a mut Totals, from: [&'a Tensor; 2]) -> Pending<'a> {
        self.observer.wait(self.inner.read_totals(to, from))
    }
    fn finish(&self) -> Pending<'_> {
        self.observer.wait(self.inner.finish())
    }
    fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.inner.when_finished(then)
    }
    fn enqueue(&self, operations: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()> {
        self.inner.enqueue(operations)
    }

    fn embedding(&self, out: Output, table: &Tensor, lookup: Lookup) -> Result<()> {
        self.report("embedding", 0.0, 2 * out.tensor.bytes(), |inner| inner.embedding(out, table, lookup))
    }
    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, lookup: Lookup) -> Result<()> {
        self.report("embedding backward", 0.0, 3 * d_out.bytes(), |inner| {
            inner.embedding_backward(d_table, d_out, lookup)
        })
    }
    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()> {
        self.report("norm", 0.0, out.bytes() + x.bytes(), |inner| inner.norm(out, stats, x, norm))
    }
    fn norm_backward(&self, to: NormGradients, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()> {
        self.report("norm backward", 0.0, 3 * x.bytes(), |inner| inner.norm_backward(to, d_out, x, stats, norm))
    }
    fn matmul(&self, out: Output, product: Product) -> Result<()> {
        self.matmuls(&mut std::iter::once((out, product)))
    }
    fn matmuls(&self, products: &mut dyn Iterator<Item = (Output, Product)>) -> Result<()> {
        let products: Vec<_> = products.collect();
        let Some(all) = multiplying(products.iter().map(|(out, product)| (out.tensor.bytes(), product))) else {
            return Ok(());
        };
        self.report(all.name, all.flop, all.bytes, |inner| inner.matmuls(&mut products.into_iter()))
    }
    fn matmul_sum(&self, out: Output, terms: &mut dyn Iterator<Item = Product>) -> Result<()> {
        let terms: Vec<_> = terms.collect();
        let Some(all) = multiplying(terms.iter().map(|term| (out.tensor.bytes(), term))) else { return Ok(()) };
        self.report(all.name, all.flop, all.bytes, |inner| inner.matmul_sum(out, &mut terms.into_iter()))
    }
    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()> {
        self.report("bias gradient", 0.0, matrix.bytes(), |inner| inner.column_sums(out, matrix))
    }
    fn rotary(&self, qkv: &mut Tensor, parts: [(&Tensor, Rotary); 3]) -> Result<()> {
        self.report("rotary", 0.0, 2 * qkv.bytes(), |inner| inner.rotary(qkv, parts))
    }
    fn rotary_backward(&self, d_parts: [(&mut Tensor, Rotary); 3], d_qkv: &Tensor) -> Result<()> {
        self.report("rotary", 0.0, 2 * d_qkv.bytes(), |inner| inner.rotary_backward(d_parts, d_qkv))
    }
    fn attention(
        &self,
        out: &mut Tensor,
        log_sums: &mut Tensor,
        qkv: &Tensor,
        cache: Option<&mut Tensor>,
        attention: Attention,
    ) -> Result<()> {
        let (flop, bytes) = (2.0 * attention.flop(), out.bytes() + qkv.bytes());
        self.report("attention", flop, bytes, |inner| inner.attention(out, log_sums, qkv, cache, attention))
    }
    fn attention_backward(
        &self,
        d_qkv: &mut Tensor,
        workspace: &mut Tensor,
        d_out: &Tensor,
        attended: Attended,
        attention: Attention,
    ) -> Result<()> {
        let (flop, bytes) = (5.0 * attention.flop(), 2 * (d_out.bytes() + d_qkv.bytes()));
        self.report("attention backward", flop, bytes, |inner| {
            inner.attention_backward(d_qkv, workspace, d_out, attended, attention)
        })
    }
    fn gated(&self, out: &mut Tensor, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<()> {
        let name = if activation == Activation::Silu { "swiglu" } else { "geglu" };
        self.report(name, 0.0, 3 * up.bytes(), |inner| inner.gated(out, activation, gate, up))
    }
    fn gated_backward(
        &self,
        d_gate: &mut Tensor,
        d_out: &mut Tensor,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<()> {
        let name = if activation == Activation::Silu { "swiglu backward" } else { "geglu backward" };
        self.report(name, 0.0, 4 * up.bytes(), |inner| inner.gated_backward(d_gate, d_out, activation, gate, up))
    }
    fn copy(&self, out: &mut Tensor, x: &Tensor) -> Result<()> {
        self.report("copy", 0.0, out.bytes() + x.bytes(), |inner| inner.copy(out, x))
    }
    fn copy_rows(&self, tensor: &mut Tensor, to: usize, from: std::ops::Range<usize>) -> Result<()> {
        let bytes = 8 * (from.len() * tensor.cols()) as u64;
        self.report("copy", 0.0, bytes, |inner| inner.copy_rows(tensor, to, from))
    }
    fn dropout(&self, values: &mut Tensor, mask: Dropout, mask_rows: &Ids, residual: Option<&Tensor>) -> Result<()> {
        let bytes = values.bytes() + residual.map_or(0, Tensor::bytes);
        self.report("dropout", 0.0, bytes, |inner| inner.dropout(values, mask, mask_rows, residual))
    }
    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()> {
        self.report("add", 0.0, 2 * x.bytes(), |inner| inner.add_scaled(out, x, factor))
    }
    fn head_loss(&self, loss: HeadLoss) -> Result<()> {
        let products = 1 + u64::from(loss.d_hidden.is_some()) + u64::from(loss.d_head.is_some());
        let flop = 2.0 * products as f64 * loss.hidden.rows() as f64 * loss.head.len() as f64;
        self.report(LOSS, flop, products * loss.head.bytes(), |inner| inner.head_loss(loss))
    }
    fn sum_of_squares(&self, out: &mut Tensor, tensors: &mut dyn Iterator<Item = &Tensor>) -> Result<()> {
        let tensors: Vec<_> = tensors.collect();
        let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum();
        self.report(GRADIENT_NORM, 0.0, bytes, |inner| inner.sum_of_squares(out, &mut tensors.into_iter()))
    }
    fn adamw(&self, parameters: EachTrained<2>, update: &AdamW) -> Result<()> {
        // Four streams are read; three of them are written back in place, which costs little more.
        let parameters: Vec<_> = parameters.collect();
        let bytes = parameters.iter().map(|parameter| 4 * parameter.values.bytes()).sum();
        self.report("adamw", 0.0, bytes, |inner| inner.adamw(&mut parameters.into_iter(), update))
    }
    fn adamw8(&self, parameters: EachTrained<1>, update: &AdamW) -> Result<()> {
        let parameters: Vec<_> = parameters.collect();
        let bytes = parameters.iter().map(|parameter| 2 * parameter.values.bytes() + parameter.state[0].bytes()).sum();
        self.report("adamw8", 0.0, bytes, |inner| inner.adamw8(&mut parameters.into_iter(), update))
    }
    fn muon(&self, parameters: EachTrained<1>, workspace: &mut [Tensor], update: &Muon) -> Result<()> {
        let parameters: Vec<_> = parameters.collect();
        let matrices = || parameters.iter().map(|parameter| &parameter.values);
        let flop = matrices().map(|matrix| Muon::flop((matrix.rows(), matrix.cols()))).sum();
        let bytes = matrices().map(|matrix| 3 * matrix.bytes()).sum();
        self.report("matmul muon", flop, bytes, |inner| inner.muon(&mut parameters.into_iter(), workspace, update))
    }
}
