//! Each `Backend` operation, as dispatches of the kernels in wgsl/.

use super::design::Epilogue;
use super::matmul::{Finish, Multiply, pieces};
use super::queue::{Buffer, Dispatch, lock, words};
use super::shaders::Shader;
use super::storage::{self, Run, View};
use super::{Gpu, PARTIAL_SUMS};
use crate::Result;
use crate::backend::{Activation, Attended, Attention, Lookup, Number, Role, Rotary};
use crate::backend::{
    AdamW, AttentionShape, Backend, Dropout, Form, HeadLoss, Ids, Norm, Output, Pending, Precision, Product, Shape,
    Tensor, Then, Trained,
};
use crate::error::ensure;
use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

/// Moving one value takes about as long as this many of a matmul's operations.
const VALUE_COST: f64 = 100.0;
/// An epilogue sums a second product with no tiles, which suits only a small depth.
const MAX_RIDING_RANK: usize = 32;
/// Tokens whose ids the embedding's backward pass compares with one another.
const EMBEDDING_TOKENS: usize = 512;

impl Gpu {
    /// Runs a kernel whose time goes to moving `values` values.
    fn run(
        &self,
        (file, pass): (&'static str, &'static str),
        [writes, reads]: [&[&Buffer]; 2],
        arguments: &[u32],
        groups: usize,
        values: usize,
    ) -> Result<()> {
        self.queue.dispatch(Dispatch {
            shader: Shader::Plain(file, pass),
            writes,
            reads,
            arguments,
            groups,
            cost: VALUE_COST * values as f64,
        })
    }

    /// `out` is contiguous, here and in `clear`.
    fn copy_block(&self, out: View, x: View) -> Result<()> {
        let arguments = words![x.len(), x.cols, out.at, x.at, x.stride];
        self.run(("copy", ""), [&[out.buffer], &[x.buffer]], arguments, x.len().div_ceil(256), 2 * x.len())
    }

    /// Copies each sequence's rows of `x` to their places in `cache`.
    pub(super) fn store_in_cache(
        &self,
        cache: &Tensor,
        x: View,
        Attention { sequences, shape, .. }: Attention,
    ) -> Result<()> {
        let ring = shape.window.map_or(0, |window| window.ring());
        let arguments = words![x.len(), x.cols, 0u32, x.at, x.stride, 0f32, sequences.list.len(), ring];
        let reads = [x.buffer, sequences.table.buffer()];
        self.run(("copy", "cache"), [&[cache.buffer()], &reads], arguments, x.len().div_ceil(256), 2 * x.len())
    }

    pub(super) fn clear(&self, out: View) -> Result<()> {
        self.run(
            ("copy", "clear"),
            [&[out.buffer], &[]],
            words![out.len(), 0u32, out.at],
            out.len().div_ceil(256),
            out.len(),
        )
    }

    /// The backward pass is the one that `writes` two buffers.
    fn gate(&self, activation: Activation, writes: &[&Buffer], [gate, up]: [&Tensor; 2]) -> Result<()> {
        self.queue.dispatch(Dispatch {
            shader: Shader::Gated { activation, backward: writes.len() == 2 },
            writes,
            reads: &[gate.buffer(), up.buffer()],
            arguments: words![up.len()],
            groups: up.len().div_ceil(256),
            cost: VALUE_COST * ((2 * writes.len() + 1) * up.len()) as f64,
        })
    }

    /// Sums the first `count` values of a buffer.
    fn total(&self, out: Output, values: &Buffer, count: usize) -> Result<()> {
        self.run(
            ("sum", ""),
            [&[out.tensor.buffer()], &[values]],
            words![count, count, 0u32, 0u32, false, out.accumulate],
            1,
            count,
        )
    }
}

impl Backend for Gpu {
    fn rounding_to(&self, _: Precision) -> Option<Arc<dyn Backend>> {
        None
    }

    fn add_int8_copy(&self, _: &mut Tensor, _: Form) -> Result<()> {
        unreachable!("a GPU does not round to int8")
    }

    fn measure(&self, (rows, cols): Shape, number: Number, role: Role) -> Result<u64> {
        storage::check(&self.queue, (rows, cols), role != Role::Activation)?;
        Ok(number.bytes_of(rows as u64 * cols as u64))
    }

    fn allocate(&self, shapes: &[Shape], number: Number, role: Role) -> Result<Vec<Tensor>> {
        storage::allocate(&self.queue, shapes, number, role != Role::Activation)
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.memory.free()?.saturating_add(self.queue.bytes_to_free()))
    }

    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize, _: Role) -> Shape {
        let (stride, tokens) = (vocabulary.next_multiple_of(64), tokens.max(1));
        let most = ((budget / 4).min(self.queue.limits.shard_words) / stride).max(1);
        // Whole tiles of tokens, where there is room for one.
        let most = if (64..tokens).contains(&most) { most / 64 * 64 } else { most };
        (most.min(tokens), stride)
    }

    fn attention_workspace(&self, _: usize, _: AttentionShape) -> Shape {
        (0, 0)
    }

    fn write(&self, to: &mut Tensor, first_row: usize, values: &[f32]) -> Result<()> {
        storage::write(&self.queue, to, first_row, values)
    }

    fn read<'a>(&'a self, to: &'a mut [f32], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        Box::pin(storage::read(&self.queue, to, from, first_row))
    }

    fn write_encoded(&self, to: &mut Tensor, first_row: usize, bytes: &[u8]) -> Result<()> {
        storage::write_encoded(&self.queue, to, first_row, bytes)
    }

    fn read_encoded<'a>(&'a self, to: &'a mut [u8], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        Box::pin(storage::read_encoded(&self.queue, to, from, first_row))
    }

    fn finish(&self) -> Pending<'_> {
        Box::pin(self.queue.finish())
    }

    fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.queue.when_finished(then)
    }

    fn enqueue(&self, operations: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()> {
        operations()
    }

    fn embedding(&self, out: Output, table: &Tensor, lookup: Lookup) -> Result<()> {
        let (accumulate, out) = (out.accumulate, out.tensor.whole());
        table.shards().try_for_each(|(first, table)| {
            self.queue.dispatch(Dispatch {
                shader: Shader::Embedding(table.number),
                writes: &[out.buffer],
                reads: &[table.buffer, lookup.ids.0.buffer()],
                arguments: words![0u32, out.rows, out.cols, first, table.rows, table.at, lookup.scale, accumulate],
                groups: out.len().div_ceil(256),
                cost: VALUE_COST * out.len() as f64,
            })
        })
    }

    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, lookup: Lookup) -> Result<()> {
        for (first, shard) in d_table.tensor.shards() {
            if !d_table.accumulate {
                self.clear(shard)?;
            }
            for tokens in pieces(0..d_out.rows(), EMBEDDING_TOKENS.min(self.queue.limits.depth)) {
                let (arguments, values) = (
                    words![
                        tokens.start,
                        tokens.len(),
                        shard.cols,
                        first,
                        shard.rows,
                        shard.at,
                        lookup.scale,
                        false,
                        lookup.padding.unwrap_or(u32::MAX)
                    ],
                    tokens.len() * shard.cols,
                );
                self.run(
                    ("embedding", "backward"),
                    [&[shard.buffer], &[d_out.buffer(), lookup.ids.0.buffer()]],
                    arguments,
                    values.div_ceil(256),
                    32 * values,
                )?;
            }
        }
        Ok(())
    }

    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()> {
        let (weight, bias) = (norm.weight.whole(), norm.bias.unwrap_or(norm.weight).whole());
        let rows = x.len() / weight.cols;
        let arguments = words![rows, weight.cols, norm.bias.is_some(), norm.epsilon, norm.offset, weight.at, bias.at];
        self.run(
            ("norm", "forward"),
            [&[out.buffer(), stats.buffer()], &[bias.buffer, x.buffer(), weight.buffer]],
            arguments,
            rows,
            2 * x.len(),
        )
    }

    fn norm_backward_input(&self, d_x: Output, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()> {
        let weight = norm.weight.whole();
        let rows = x.len() / weight.cols;
        let arguments =
            words![rows, weight.cols, norm.bias.is_some(), norm.epsilon, norm.offset, weight.at, 0u32, d_x.accumulate];
        self.run(
            ("norm", "backward"),
            [&[d_x.tensor.buffer()], &[stats.buffer(), d_out.buffer(), x.buffer(), weight.buffer]],
            arguments,
            rows,
            4 * x.len(),
        )
    }

    fn norm_backward_weight(&self, d_weight: Output, d_out: &Tensor, x: &Tensor, stats: &Tensor) -> Result<()> {
        let out = d_weight.tensor.whole();
        pieces(0..x.len() / out.cols, storage::MAX_ROWS).try_for_each(|rows| {
            let arguments = words![rows.end, out.cols, out.at, d_weight.accumulate || rows.start > 0, rows.start];
            self.run(
                ("column_sums", "norm"),
                [&[out.buffer], &[d_out.buffer(), x.buffer(), stats.buffer()]],
                arguments,
                out.cols.div_ceil(16),
                2 * rows.len() * out.cols,
            )
        })
    }

    fn matmul(&self, out: Output, product: Product) -> Result<()> {
        let Product { form, a, b, scale, planned_rows, .. } = product;
        let (then, activation, other) = match &product.then {
            Then::Nothing => ("", None, None),
            Then::Activate(activation, None) => ("activate", Some(*activation), None),
            Then::Activate(activation, Some(kept)) => ("keep", Some(*activation), Some(kept.whole())),
            Then::Slope(activation, input) => ("slope", Some(*activation), Some(input.whole())),
            Then::AddTo(residual) => ("add", None, Some(residual.whole())),
        };
        let (mut low_rank, mut accumulate) = (product.low_rank, out.accumulate);
        if let Some([a, b]) = low_rank.take_if(|[a, b]| a.cols() > MAX_RIDING_RANK || b.shards().count() > 1) {
            let first = Multiply { planned_rows, ..Multiply::new(form, a.whole(), accumulate) };
            first.run(self, out.tensor.shards(), b.shards())?;
            accumulate = true;
        }
        let finish = Finish {
            epilogue: Epilogue { low_rank: low_rank.is_some(), then, activation },
            low_rank: low_rank.map(|operands| operands.map(Tensor::whole)),
            bias: product.bias.map(Tensor::whole),
            other,
        };
        Multiply { scale, finish, planned_rows, ..Multiply::new(form, a.whole(), accumulate) }.run(
            self,
            out.tensor.shards(),
            b.shards(),
        )
    }

    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()> {
        let sums = out.tensor.whole();
        let arguments = words![matrix.rows(), matrix.cols(), sums.at, out.accumulate, 0u32];
        self.run(
            ("column_sums", ""),
            [&[sums.buffer], &[matrix.buffer()]],
            arguments,
            matrix.cols().div_ceil(16),
            matrix.len(),
        )
    }

    fn rotary(
        &self,
        out: &mut Tensor,
        x: &Tensor,
        Rotary { columns, angles, positions, rows, backward }: Rotary,
    ) -> Result<()> {
        let (narrow, wide) = if backward { (&*out, x) } else { (x, &*out) };
        let head = angles.map_or(0, Tensor::cols);
        // What the kernel does not use is bound all the same.
        let reads = [x, angles.unwrap_or(x), &positions.0, &rows.unwrap_or(positions).0].map(Tensor::buffer);
        let arguments = words![narrow.len(), narrow.cols(), head, backward, rows.is_some(), columns.start, wide.cols()];
        self.run(("rotary", ""), [&[out.buffer()], &reads], arguments, narrow.len().div_ceil(256), 2 * narrow.len())
    }

    fn attention(
        &self,
        out: &mut Tensor,
        log_sums: &mut Tensor,
        qkv: &Tensor,
        cache: Option<&mut Tensor>,
        attention: Attention,
    ) -> Result<()> {
        attention.forward(self, [out, log_sums], qkv, cache.as_deref())
    }

    fn attention_backward(
        &self,
        d_qkv: &mut Tensor,
        _: &mut Tensor,
        d_out: &Tensor,
        attended: Attended,
        attention: Attention,
    ) -> Result<()> {
        attention.backward(self, d_qkv, d_out, attended)
    }

    fn gated(&self, out: &mut Tensor, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<()> {
        self.gate(activation, &[out.buffer()], [gate, up])
    }

    fn gated_backward(
        &self,
        d_gate: &mut Tensor,
        d_out: &mut Tensor,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<()> {
        self.gate(activation, &[d_gate.buffer(), d_out.buffer()], [gate, up])
    }

    fn copy(&self, out: &mut Tensor, x: &Tensor) -> Result<()> {
        self.copy_block(out.whole(), x.whole())
    }

    fn copy_rows(&self, tensor: &mut Tensor, to: usize, from: Range<usize>) -> Result<()> {
        let (cols, len) = (tensor.cols(), from.len() * tensor.cols());
        let arguments = words![len, cols, to * cols, from.start * cols, cols];
        self.run(("copy", "within"), [&[tensor.buffer()], &[]], arguments, len.div_ceil(256), 2 * len)
    }

    fn dropout(&self, values: &mut Tensor, mask: Dropout, mask_rows: &Ids, residual: Option<&Tensor>) -> Result<()> {
        let arguments = words![values.len(), values.cols(), residual.is_some(), mask.key, mask.threshold, mask.scale];
        let reads = [&mask_rows.0, residual.unwrap_or(&mask_rows.0)].map(Tensor::buffer);
        self.run(("dropout", ""), [&[values.buffer()], &reads], arguments, values.len().div_ceil(256), 3 * values.len())
    }

    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()> {
        let arguments = words![x.len(), x.cols(), 0u32, 0u32, x.cols(), factor];
        self.run(("copy", "add"), [&[out.buffer()], &[x.buffer()]], arguments, x.len().div_ceil(256), 3 * x.len())
    }

    fn head_loss(&self, loss: HeadLoss) -> Result<()> {
        let HeadLoss { total, d_hidden, d_head, workspace, hidden, head, targets, weights, cap } = loss;
        let (losses, backward) = (workspace.losses.buffer(), d_hidden.is_some() || d_head.is_some());
        for chunk in pieces(0..hidden.rows(), workspace.logits.rows()) {
            let logits = workspace.logits.whole().block(0..chunk.len(), 0..head.rows());
            let rows_of = |tensor| Tensor::whole(tensor).block(chunk.clone(), 0..hidden.cols());
            Multiply::new(Form::Forward, rows_of(hidden), false).run(self, once((0, logits)), head.shards())?;
            let arguments = words![logits.rows, logits.cols, logits.stride, chunk.start, backward, cap.unwrap_or(0.0)];
            self.run(
                ("loss", ""),
                [&[logits.buffer, losses], &[targets.0.buffer(), weights.buffer()]],
                arguments,
                chunk.len(),
                4 * logits.len(),
            )?;
            if let Some(d_hidden) = d_hidden.as_deref() {
                Multiply::new(Form::InputGradient, logits, false).run(
                    self,
                    once((0, rows_of(d_hidden))),
                    head.shards(),
                )?;
            }
            if let Some(d_head) = &d_head {
                let accumulate = d_head.accumulate || chunk.start > 0;
                Multiply::new(Form::WeightGradient, logits, accumulate).run(
                    self,
                    d_head.tensor.shards(),
                    once((0, rows_of(hidden))),
                )?;
            }
        }
        self.total(total, losses, hidden.rows())
    }

    fn sum_of_squares(&self, out: &mut Tensor, tensors: &mut dyn Iterator<Item = &Tensor>) -> Result<()> {
        let runs = storage::runs(tensors.map(|tensor| ([tensor], false)));
        let all: u64 = runs.iter().map(|run| run.words as u64).sum();
        ensure!(runs.len() <= PARTIAL_SUMS / 2, Device, "the model has too many tensors for this GPU's limits");
        let (span, mut sums) = (all.div_ceil(PARTIAL_SUMS as u64 / 2).max(1 << 14) as usize, 0);
        let partial_sums = lock(&self.partial_sums);
        for Run { starts: [start], words, .. } in runs {
            self.run(
                ("sum", ""),
                [&[&partial_sums], &[start.buffer]],
                words![words, span, start.at, sums, true, false],
                words.div_ceil(span),
                words,
            )?;
            sums += words.div_ceil(span);
        }
        self.total(Output::overwrite(out), &partial_sums, sums)
    }

    fn adamw(&self, parameters: &mut dyn Iterator<Item = Trained>, update: &AdamW) -> Result<()> {
        let tensors = parameters.map(|p| ([&*p.values, p.gradient, &*p.first_moment, &*p.second_moment], p.decays));
        let ([keep, rate, root_correction], AdamW { beta1, beta2, .. }) = (update.factors(), *update);
        let [beta1, rest1, beta2, rest2, epsilon, gradient_scale] =
            [beta1, 1.0 - beta1, beta2, 1.0 - beta2, update.epsilon, update.gradient_scale].map(|x| x as f32);
        storage::runs(tensors).into_iter().try_for_each(
            |Run { starts: [values, gradient, first, second], words, tag: decays }| {
                let arguments = words![
                    words / 4,
                    values.at / 4,
                    gradient.at / 4,
                    first.at / 4,
                    second.at / 4,
                    if decays { keep } else { 1.0 },
                    rate,
                    root_correction,
                    beta1,
                    rest1,
                    beta2,
                    rest2,
                    epsilon,
                    gradient_scale,
                ];
                self.run(
                    ("adamw", ""),
                    [&[values.buffer, first.buffer, second.buffer], &[gradient.buffer]],
                    arguments,
                    words.div_ceil(1024),
                    4 * words,
                )
            },
        )
    }
}
