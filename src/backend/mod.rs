//! The operations that every device provides. Models are written over these and nothing else.
//!
//! Outputs come first. N is a number of rows, one for each token, C the model's width and V its vocabulary.
//! An operation only enqueues work; reading and [`Backend::finish`] alone wait.

mod choice;
mod cpu;
mod device;
mod fused;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod measurements;
mod precision;
mod speed;
mod system;
mod tensor;

pub(crate) use device::thread_count;
pub use device::{Device, DeviceKind, DeviceOptions};
pub use precision::Precision;
pub(crate) use speed::{Job, Speed};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use system::processor;
pub(crate) use system::{free_system_memory, resident_memory, return_freed_memory};
pub(crate) use tensor::{Ids, Memory, Output, Role, Sequences, Shape, Tensor};
pub(crate) use tilegrad_native::Activation;
pub(crate) use tilegrad_native::internal::{
    AdamW, AttentionShape, BLOCK, Dropout, Muon, Number, PackedMoments, Sequence, WeightDropout, Window,
};

use crate::Result;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;

/// A wait for the device.
pub(crate) type Pending<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

/// The memory that the logits of one chunk of the loss may take.
pub(crate) const LOSS_BUDGET: usize = 64 << 20;

/// What a GPU with memory to spare gives it: there, reading the head again costs more than the arithmetic hides.
pub(crate) const LARGE_LOSS_BUDGET: usize = 256 << 20;

/// Each chunk reads the whole head, so a large vocabulary gets up to half as much again, for 128 tokens.
pub(crate) fn loss_budget(vocabulary: usize) -> usize {
    vocabulary.next_multiple_of(64).saturating_mul(128 * size_of::<f32>()).clamp(LOSS_BUDGET, LOSS_BUDGET / 2 * 3)
}

/// The three products of a linear layer with weight [O, I].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// `a · bᵀ`: out [N, O] = x [N, I] · weightᵀ.
    Forward,
    /// `a · b`: d_x [N, I] = d_out [N, O] · weight.
    InputGradient,
    /// `aᵀ · b`: d_weight [O, I] = d_outᵀ · x.
    WeightGradient,
}

impl Form {
    pub const ALL: [Self; 3] = [Self::Forward, Self::InputGradient, Self::WeightGradient];

    /// The shapes of a and b in a product of these sizes.
    pub fn operand_shapes(self, [m, n, k]: [usize; 3]) -> [Shape; 2] {
        match self {
            Self::Forward => [(m, k), (n, k)],
            Self::InputGradient => [(m, k), (k, n)],
            Self::WeightGradient => [(k, m), (k, n)],
        }
    }
}

/// What a product does to each result before storing it.
pub(crate) enum Then<'a> {
    Nothing,
    /// Applies the function. The tensor, if any, keeps the values from before it.
    Activate(Activation, Option<&'a mut Tensor>),
    /// Multiplies by the function's slope at the given values: its backward pass.
    Slope(Activation, &'a Tensor),
    /// Adds the residual stream.
    AddTo(&'a Tensor),
    /// For a weight's gradient: the tensor gets the bias's, which is the sum of a's rows. It accumulates if the result does.
    SumColumns(&'a mut Tensor),
}

/// The arguments of [`Backend::matmul`]: `then(scale * product + low_rank + bias)`, where an output that
/// accumulates is added with the bias.
pub(crate) struct Product<'a> {
    pub form: Form,
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub scale: f32,
    /// The a and b of a second, shallow product of the same form: an adapter's.
    pub low_rank: Option<[&'a Tensor; 2]>,
    pub bias: Option<&'a Tensor>,
    pub then: Then<'a>,
    /// Sums as if `a` had so many rows. A row of the result then has the same bits whatever rows are beside it.
    pub planned_rows: Option<usize>,
}

impl<'a> Product<'a> {
    pub fn new(form: Form, a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { form, a, b, scale: 1.0, low_rank: None, bias: None, then: Then::Nothing, planned_rows: None }
    }

    /// The result is [m, n], and each value sums k terms.
    pub fn sizes(&self) -> [usize; 3] {
        let Self { a, b, .. } = self;
        match self.form {
            Form::Forward => [a.rows(), b.rows(), a.cols()],
            Form::InputGradient => [a.rows(), b.cols(), a.cols()],
            Form::WeightGradient => [a.cols(), b.cols(), a.rows()],
        }
    }
}

/// The parameters of a norm.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub epsilon: f32,
    /// Is added to each weight.
    pub offset: f32,
}

/// What [`Backend::norm_backward`] writes.
pub(crate) struct NormGradients<'a> {
    pub d_x: Output<'a>,
    pub d_weight: Option<Output<'a>>,
    pub d_bias: Option<Output<'a>>,
}

/// The rows that [`Backend::embedding`] takes. Every id has one.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    pub ids: &'a Ids,
    /// Multiplies them.
    pub scale: f32,
    /// The id whose row gets no gradient.
    pub padding: Option<u32>,
}

impl<'a> Lookup<'a> {
    pub fn of(ids: &'a Ids) -> Self {
        Self { ids, scale: 1.0, padding: None }
    }
}

/// Where [`Backend::rotary`] puts one of its parts, and how it turns it.
#[derive(Clone)]
pub(crate) struct Rotary<'a> {
    /// Of the wider tensor, which joins queries, keys and values.
    pub columns: Range<usize>,
    /// [positions, head_size]: the cosines, then the sines. Values have none.
    pub angles: Option<&'a Tensor>,
    /// Of each row of the wider tensor.
    pub positions: &'a Ids,
    /// If the narrower tensor has only some of those rows: which, in ascending order.
    pub rows: Option<&'a Ids>,
}

/// The arguments of [`Backend::attention`]: the only operation that knows about sequences.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub shape: AttentionShape,
    pub sequences: &'a Sequences,
    /// If given, only these rows ask, and the output has a row for each.
    pub target_rows: Option<&'a Ids>,
}

impl Attention<'_> {
    /// Of one of its products: only the keys that are seen count. Target rows are taken to be a sequence's last.
    pub fn flop(self) -> f64 {
        let Self { shape, sequences, target_rows } = self;
        let pairs = sequences.list.iter().map(|sequence| {
            let (queries, end) =
                (if target_rows.is_some() { sequence.targets } else { sequence.rows }, sequence.positions());
            let seen =
                |position: usize| position + 1 - shape.window.map_or(0, |window| window.oldest_seen_from(position));
            2.0 * (end - queries as usize..end).map(seen).sum::<usize>() as f64
        });
        shape.query_width() as f64 * pairs.sum::<f64>()
    }
}

/// What attention's forward pass leaves for its backward pass.
pub(crate) struct Attended<'a> {
    pub qkv: &'a Tensor,
    pub out: &'a Tensor,
    pub log_sums: &'a Tensor,
}

/// The buffers of [`Backend::head_loss`].
pub(crate) struct LossWorkspace {
    /// One chunk of logits.
    logits: Tensor,
    /// [N, 1]: each token's weighted loss.
    pub losses: Tensor,
}

impl LossWorkspace {
    pub fn new(memory: &mut Memory, tokens: usize, vocabulary: usize, budget: usize, head: Role) -> Result<Self> {
        let (rows, cols) = memory.backend.loss_chunk(tokens, vocabulary, budget, head);
        Ok(Self { logits: memory.tensor(rows, cols)?, losses: memory.tensor(tokens, 1)? })
    }
}

/// The arguments of [`Backend::head_loss`].
pub(crate) struct HeadLoss<'a> {
    /// [1, 1]: the sum of the weighted losses.
    pub total: Output<'a>,
    pub d_hidden: Option<&'a mut Tensor>,
    pub d_head: Option<Output<'a>>,
    pub workspace: &'a mut LossWorkspace,
    /// [N, C].
    pub hidden: &'a Tensor,
    /// [V, C].
    pub head: &'a Tensor,
    pub targets: &'a Ids,
    /// [N, 1]: multiplies each token's loss and gradients.
    pub weights: &'a Tensor,
    /// Each logit is taken as `cap * tanh(logit / cap)`.
    pub cap: Option<f32>,
}

/// What a step reads back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub loss: f32,
    pub squared_norm: f32,
    /// In f16: whether a product has had to clamp a gradient, or any other operand, since the last such read.
    pub gradient_overflowed: bool,
    pub operand_overflowed: bool,
}

/// One trainable parameter, as an optimiser sees it that keeps N tensors for it.
pub(crate) struct Trained<'a, const N: usize> {
    pub values: &'a mut Tensor,
    pub gradient: &'a Tensor,
    pub state: [&'a mut Tensor; N],
    pub decays: bool,
}

pub(crate) type EachTrained<'i, 'a, const N: usize> = &'i mut (dyn Iterator<Item = Trained<'a, N>> + Send);

pub(crate) trait Backend: Send + Sync {
    /// The same device, rounding the operands of its products. `None` for f32, and if it cannot.
    fn rounding_to(&self, precision: Precision) -> Result<Option<Arc<dyn Backend>>>;

    /// Gives a frozen weight the copy in Q8 that products of this `form` take in int8, with its blocks along their sums.
    /// The forward one comes first, unless the weight is in blocks itself: the other is rounded from those values.
    fn add_int8_copy(&self, weight: &mut Tensor, form: Form) -> Result<()>;

    /// The bytes that such a tensor takes. Fails if the device cannot hold it.
    fn measure(&self, shape: Shape, number: Number, role: Role) -> Result<u64>;

    /// Zeroed tensors that have passed that check.
    fn allocate(&self, shapes: &[Shape], number: Number, role: Role) -> Result<Vec<Tensor>>;

    /// Bytes that could still be allocated, where the device can tell.
    fn free_memory(&self) -> Option<u64>;

    /// The shape of the chunk of logits that [`Self::head_loss`] needs within `budget` bytes.
    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize, head: Role) -> Shape;

    /// The shape of the workspace that [`Self::attention_backward`] needs for so many rows.
    fn attention_workspace(&self, rows: usize, shape: AttentionShape) -> Shape;

    /// The shapes of the tensors that [`Self::muon`] works in, for matrices of these shapes.
    fn muon_workspace(&self, matrices: &[Shape]) -> Vec<Shape>;

    /// Copies whole rows to the device, rounding them to the tensor's number type.
    fn write(&self, to: &mut Tensor, first_row: usize, values: &[f32]) -> Result<()>;

    /// Copies whole rows back, once all earlier work is done.
    fn read<'a>(&'a self, to: &'a mut [f32], from: &'a Tensor, first_row: usize) -> Pending<'a>;

    /// As those two, for a tensor that is not f32: with the bytes of its own type, as GGUF has them.
    fn write_encoded(&self, to: &mut Tensor, first_row: usize, bytes: &[u8]) -> Result<()>;
    fn read_encoded<'a>(&'a self, to: &'a mut [u8], from: &'a Tensor, first_row: usize) -> Pending<'a>;

    /// Reads the loss and the squared norm, which are [1, 1] each, in one wait.
    fn read_totals<'a>(&'a self, to: &'a mut Totals, from: [&'a Tensor; 2]) -> Pending<'a>;

    /// Waits for all earlier work.
    fn finish(&self) -> Pending<'_>;

    /// Calls `then` once all earlier work is done. That is before it returns, except in a browser, which cannot wait.
    #[cfg_attr(not(feature = "gui"), allow(dead_code))]
    fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// Runs a sequence of operations where issuing them is cheapest.
    fn enqueue(&self, operations: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()>;

    /// Row i of `out` [N, C] is row `ids[i]` of `table`. The table may be an activation.
    fn embedding(&self, out: Output, table: &Tensor, lookup: Lookup) -> Result<()>;
    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, lookup: Lookup) -> Result<()>;

    /// Layer norm or, with no bias, RMS norm. A row of `x` may be several of the weight's width, as its heads are. `stats`
    /// has two columns for each of those: its mean and reciprocal deviation.
    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()>;
    fn norm_backward(&self, to: NormGradients, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()>;

    fn matmul(&self, out: Output, product: Product) -> Result<()>;
    /// The sum of the rows: a bias's gradient.
    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()>;

    /// Products that do not depend on one another. Where their tensors are of one group, a device may run them as one.
    fn matmuls(&self, products: &mut dyn Iterator<Item = (Output, Product)>) -> Result<()> {
        for (out, product) in products {
            self.matmul(out, product)?;
        }
        Ok(())
    }

    /// The sum of plain input gradients, likewise.
    fn matmul_sum(&self, out: Output, terms: &mut dyn Iterator<Item = Product>) -> Result<()> {
        let Output { tensor, accumulate } = out;
        terms
            .enumerate()
            .try_for_each(|(nth, term)| self.matmul(Output { tensor, accumulate: accumulate || nth > 0 }, term))
    }

    /// Plain forward products, each into its tensor, and then [`Self::gated`] or [`Self::rotary`] of those. In decoding,
    /// which keeps nothing, those tensors may be left unwritten.
    fn gated_matmuls(
        &self,
        out: &mut Tensor,
        activation: Activation,
        halves: [(&mut Tensor, Product); 2],
    ) -> Result<()> {
        fused::gated_matmuls(self, out, activation, halves)
    }
    fn turned_matmuls(&self, qkv: &mut Tensor, parts: [(&mut Tensor, Product, Rotary); 3]) -> Result<()> {
        fused::turned_matmuls(self, qkv, parts)
    }

    /// Copies queries, keys and values into their columns of `qkv`, turning each head; or, backward, out of them.
    fn rotary(&self, qkv: &mut Tensor, parts: [(&Tensor, Rotary); 3]) -> Result<()>;
    fn rotary_backward(&self, d_parts: [(&mut Tensor, Rotary); 3], d_qkv: &Tensor) -> Result<()>;

    /// Causal attention. Each row of `qkv` holds all queries, then all keys, then all values. `log_sums` is
    /// [queries, heads]. With a `cache` [positions, kv_width], the keys and values are first stored there,
    /// under a window in each sequence's ring.
    fn attention(
        &self,
        out: &mut Tensor,
        log_sums: &mut Tensor,
        qkv: &Tensor,
        cache: Option<&mut Tensor>,
        attention: Attention,
    ) -> Result<()>;
    /// A row that does not ask has a zero gradient for its query.
    fn attention_backward(
        &self,
        d_qkv: &mut Tensor,
        workspace: &mut Tensor,
        d_out: &Tensor,
        attended: Attended,
        attention: Attention,
    ) -> Result<()>;

    /// `activation(gate) * up`.
    fn gated(&self, out: &mut Tensor, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<()>;
    /// `d_out` becomes the gradient of `up`.
    fn gated_backward(
        &self,
        d_gate: &mut Tensor,
        d_out: &mut Tensor,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<()>;

    fn copy(&self, out: &mut Tensor, x: &Tensor) -> Result<()>;

    /// Copies some of a tensor's rows to others, from row `to` on. The two ranges do not overlap.
    fn copy_rows(&self, tensor: &mut Tensor, to: usize, from: Range<usize>) -> Result<()>;

    /// Masks row i with row `mask_rows[i]` of the mask, then adds any residual. This is its own backward pass.
    fn dropout(&self, values: &mut Tensor, mask: Dropout, mask_rows: &Ids, residual: Option<&Tensor>) -> Result<()>;

    /// `out += factor * x`.
    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()>;

    /// The output head, cross-entropy and the gradients asked for, a chunk of logits at a time.
    fn head_loss(&self, loss: HeadLoss) -> Result<()>;

    /// Writes the sum of the squares of all the values to `out` [1, 1].
    fn sum_of_squares(&self, out: &mut Tensor, tensors: &mut dyn Iterator<Item = &Tensor>) -> Result<()>;

    /// The state is the first and the second moment.
    fn adamw(&self, parameters: EachTrained<2>, update: &AdamW) -> Result<()>;
    /// The state has a row of [`PackedMoments`] for each of the parameter's.
    fn adamw8(&self, parameters: EachTrained<1>, update: &AdamW) -> Result<()>;
    /// The state is the momentum. Every parameter is a matrix, and decays.
    fn muon(&self, parameters: EachTrained<1>, workspace: &mut [Tensor], update: &Muon) -> Result<()>;
}

impl dyn Backend + '_ {
    /// As [`Backend::enqueue`], for work that has a result.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let (mut work, mut result) = (Some(work), None);
        self.enqueue(&mut || work.take().map(|work| work()).transpose().map(|value| result = value))?;
        Ok(result.expect("a back end runs what it is given"))
    }

    /// The whole tensor, in a new vector.
    pub async fn read_all(&self, from: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; from.len()];
        self.read(&mut values, from, 0).await?;
        Ok(values)
    }

    /// The same, as [`Backend::read_encoded`] gives it.
    pub async fn read_all_encoded(&self, from: &Tensor) -> Result<Vec<u8>> {
        let mut bytes = vec![0; from.bytes() as usize];
        self.read_encoded(&mut bytes, from, 0).await.map(|()| bytes)
    }

    /// The value of a [1, 1] tensor.
    pub async fn read_one(&self, from: &Tensor) -> Result<f32> {
        let mut value = [0.0];
        self.read(&mut value, from, 0).await?;
        Ok(value[0])
    }
}
