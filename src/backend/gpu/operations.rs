//! Each `Backend` operation, as dispatches of the kernels in wgsl/.

use super::Gpu;
use super::count::Figures;
use super::matmul::{Multiply, pieces};
use super::norms::walks;
use super::piece::Piece;
use super::queue::{Binding, Buffer, Dispatch, Jobs, lock, words};
use super::shaders::Shader;
use super::storage::{self, Run, View};
use crate::Result;
use crate::backend::{Activation, Attended, Attention, Lookup, NormGradients, Number, Role, Rotary, Totals};
use crate::backend::{
    AdamW, AttentionShape, Backend, Dropout, EachTrained, Form, HeadLoss, Ids, Muon, Norm, Output, Pending, Precision,
    Product, Shape, Tensor, fused,
};
use crate::error::ensure;
use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

/// Moving one value takes about as long as this many of a matmul's operations.
pub(super) const VALUE_COST: f64 = 100.0;
/// Tokens whose ids the embedding's backward pass compares with one another.
const EMBEDDING_TOKENS: usize = 512;
/// The first round of the gradient's norm leaves about so many sums.
const PARTIAL_SUMS: usize = 1 << 15;
/// In a workgroup of the kernels that go value by value.
const THREADS: usize = 256;

impl Gpu {
    /// Runs a kernel whose time goes to moving bytes.
    pub(super) fn run(
        &self,
        shader: Shader,
        [writes, reads]: [&[Binding]; 2],
        arguments: &[u32],
        groups: usize,
        figures: Figures,
    ) -> Result<()> {
        let cost = VALUE_COST * figures.bytes as f64 / 4.0;
        self.queue.dispatch(Dispatch { shader, writes, reads, arguments, groups, cost, figures: &|| figures })
    }

    /// The same, with an invocation for each of `count` places, at which it reads and writes `values_each` in all.
    pub(super) fn run_on_each(
        &self,
        shader: Shader,
        bindings: [&[Binding]; 2],
        arguments: &[u32],
        [count, values_each]: [usize; 2],
    ) -> Result<()> {
        self.run(shader, bindings, arguments, count.div_ceil(THREADS), Figures::moving(count * values_each))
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
        let reads = [x.buffer.whole(), sequences.table.binding()];
        self.run_on_each(Shader::Plain("copy", "cache"), [&[cache.binding()], &reads], arguments, [x.len(), 2])
    }

    /// `out` is contiguous.
    pub(super) fn clear(&self, out: View) -> Result<()> {
        let arguments = words![out.len(), 0u32, out.at];
        self.run_on_each(Shader::Plain("copy", "clear"), [&[out.buffer.whole()], &[]], arguments, [out.len(), 1])
    }

    /// The backward pass is the one that `writes` two tensors.
    fn gate(&self, activation: Activation, writes: &[Binding], [gate, up]: [&Tensor; 2]) -> Result<()> {
        let (shader, reads) =
            (Shader::Gated { activation, backward: writes.len() == 2 }, [gate.binding(), up.binding()]);
        self.run_on_each(shader, [writes, &reads], words![up.len()], [up.len(), 2 * writes.len() + 1])
    }

    /// Sums the first `count` values of a buffer.
    fn total(&self, out: Output, values: Binding, count: usize) -> Result<()> {
        let (arguments, figures) =
            (words![count, count, 0u32, 0u32, false, out.accumulate], Figures::moving(count + 1));
        let bindings = [&[out.tensor.binding()][..], &[values]];
        self.run(Shader::Plain("sum", ""), bindings, arguments, 1, figures.in_turns(count.div_ceil(THREADS)))
    }

    /// Each job copies between a narrow tensor and its columns of `wide`. Those that share a buffer share a dispatch.
    fn turn(&self, wide: &Tensor, parts: &[(&Tensor, Rotary)], backward: bool) -> Result<()> {
        for parts in parts.chunk_by(|(one, _), (other, _)| one.whole().buffer == other.whole().buffer) {
            let (mut jobs, mut values) = (Jobs::new(), 0);
            for (narrow, Rotary { columns, angles, rows, .. }) in parts {
                let (narrow, head, has_rows) = (narrow.whole(), angles.map_or(0, Tensor::cols), rows.is_some());
                let fields =
                    words![narrow.len(), narrow.cols, narrow.at, head, backward, has_rows, columns.start, wide.cols()];
                jobs.push(narrow.len().div_ceil(THREADS), fields);
                values += 2 * narrow.len();
            }
            // What the kernel does not use is bound all the same.
            let (narrow, positions) = (parts[0].0.whole().buffer.whole(), parts[0].1.positions);
            let angles = parts.iter().find_map(|(_, rotary)| rotary.angles);
            let rows = parts.iter().find_map(|(_, rotary)| rotary.rows).unwrap_or(positions);
            let [out, x] = if backward { [narrow, wide.binding()] } else { [wide.binding(), narrow] };
            let reads = [x, angles.map_or(x, Tensor::binding), positions.0.binding(), rows.0.binding()];
            let figures =
                Figures::moving(values + angles.map_or(0, |angles| angles.len().min(wide.rows() * angles.cols())));
            self.run(Shader::Plain("rotary", ""), [&[out], &reads], &jobs.words, jobs.groups, figures)?;
        }
        Ok(())
    }
}

impl Backend for Gpu {
    fn rounding_to(&self, precision: Precision) -> Result<Option<Arc<dyn Backend>>> {
        let Some(choose) = self.f16_choices.as_ref().filter(|_| precision == Precision::F16) else { return Ok(None) };
        let (choices, overflows) = (choose(self)?, Arc::new(self.queue.buffer(1)?));
        Ok(Some(Arc::new(Self { choices, overflows, watches_overflows: true, ..self.clone() })))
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
        Some(self.memory.as_ref()?.free()?.saturating_add(self.queue.bytes_to_free()))
    }

    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize, _: Role) -> Shape {
        let (stride, tokens) = (vocabulary.next_multiple_of(64), tokens.max(1));
        let most = ((budget / 4).min(self.queue.limits.shard_words) / stride).max(1);
        if !(64..tokens).contains(&most) {
            return (most.min(tokens), stride);
        }
        // Whole tiles of tokens, and no more than equal chunks need.
        (tokens.div_ceil(tokens.div_ceil(most / 64 * 64)).next_multiple_of(64), stride)
    }

    fn attention_workspace(&self, rows: usize, shape: AttentionShape) -> Shape {
        (rows, shape.heads)
    }

    fn muon_workspace(&self, matrices: &[Shape]) -> Vec<Shape> {
        super::optimizers::muon_workspace(matrices)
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

    fn read_totals<'a>(&'a self, to: &'a mut Totals, from: [&'a Tensor; 2]) -> Pending<'a> {
        Box::pin(async move {
            let [loss, squared_norm] =
                from.map(|tensor| tensor.whole()).map(|view| (view.buffer, view.at..view.at + 1));
            let (sources, count): ([(&Buffer, _); 3], _) =
                ([loss, squared_norm, (&self.overflows, 0..1)], 2 + usize::from(self.watches_overflows));
            let mut words = [0; 3];
            self.queue.read_together(&mut words[..count], &sources[..count]).await?;
            let ([loss, squared_norm, _], bits) = (words.map(f32::from_bits), words[2]);
            *to = Totals { loss, squared_norm, gradient_overflowed: bits & 1 != 0, operand_overflowed: bits & 2 != 0 };
            if bits == 0 { Ok(()) } else { self.queue.write(&self.overflows, 0, &[0]) }
        })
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
        let (accumulate, out) = (out.accumulate, &*out.tensor);
        table.shards().try_for_each(|(first, table)| {
            self.run_on_each(
                Shader::Embedding(table.number),
                [&[out.binding()], &[table.buffer.whole(), lookup.ids.0.binding()]],
                words![0u32, out.rows(), out.cols(), first, table.rows, table.at, lookup.scale, accumulate],
                [out.len(), 2 + usize::from(accumulate)],
            )
        })
    }

    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, lookup: Lookup) -> Result<()> {
        for (first, shard) in d_table.tensor.shards() {
            if !d_table.accumulate {
                self.clear(shard)?;
            }
            for tokens in pieces(0..d_out.rows(), EMBEDDING_TOKENS.min(self.queue.limits.depth)) {
                let (Lookup { ids, scale, padding }, values) = (lookup, tokens.len() * shard.cols);
                let (padding, View { rows, cols, at, .. }) = (padding.unwrap_or(u32::MAX), shard);
                self.queue.dispatch(Dispatch {
                    shader: Shader::Plain("embedding", "backward"),
                    writes: &[shard.buffer.whole()],
                    reads: &[d_out.binding(), ids.0.binding()],
                    arguments: words![tokens.start, tokens.len(), cols, first, rows, at, scale, false, padding],
                    groups: values.div_ceil(THREADS),
                    cost: 32.0 * VALUE_COST * values as f64,
                    figures: &|| Figures::moving(values + 2 * values.min(shard.len())).in_turns(tokens.len()),
                })?;
            }
        }
        Ok(())
    }

    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()> {
        norm.forward(self, out, stats, x)
    }

    fn norm_backward(&self, to: NormGradients, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()> {
        norm.backward(self, to, [d_out, x, stats])
    }

    fn matmul(&self, out: Output, product: Product) -> Result<()> {
        self.multiply(&[(out, product)])
    }

    fn matmuls(&self, products: &mut dyn Iterator<Item = (Output, Product)>) -> Result<()> {
        self.multiply(&products.collect::<Vec<_>>())
    }

    fn matmul_sum(&self, out: Output, terms: &mut dyn Iterator<Item = Product>) -> Result<()> {
        self.multiply_and_sum(out, &terms.collect::<Vec<_>>())
    }

    fn gated_matmuls(
        &self,
        out: &mut Tensor,
        activation: Activation,
        halves: [(&mut Tensor, Product); 2],
    ) -> Result<()> {
        let decoded = self.decode_gated(out, activation, halves.each_ref().map(|(_, product)| product));
        decoded.unwrap_or_else(|| fused::gated_matmuls(self, out, activation, halves))
    }

    fn turned_matmuls(&self, qkv: &mut Tensor, parts: [(&mut Tensor, Product, Rotary); 3]) -> Result<()> {
        let decoded = self.decode_turned(qkv, parts.each_ref().map(|(_, product, rotary)| (product, rotary)));
        decoded.unwrap_or_else(|| fused::turned_matmuls(self, qkv, parts))
    }

    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()> {
        let (sums, matrix) = (out.tensor.whole(), matrix.whole());
        pieces(0..matrix.rows, self.queue.limits.depth).try_for_each(|rows| {
            let accumulate = out.accumulate || rows.start > 0;
            self.launch_together(&[Piece::adding(sums, matrix.block(rows, 0..matrix.cols), accumulate)])
        })
    }

    fn rotary(&self, qkv: &mut Tensor, parts: [(&Tensor, Rotary); 3]) -> Result<()> {
        self.turn(qkv, &parts, false)
    }

    fn rotary_backward(&self, d_parts: [(&mut Tensor, Rotary); 3], d_qkv: &Tensor) -> Result<()> {
        self.turn(d_qkv, &d_parts.map(|(d_part, rotary)| (&*d_part, rotary)), true)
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
        workspace: &mut Tensor,
        d_out: &Tensor,
        attended: Attended,
        attention: Attention,
    ) -> Result<()> {
        attention.backward(self, [d_qkv, workspace], d_out, attended)
    }

    fn gated(&self, out: &mut Tensor, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<()> {
        self.gate(activation, &[out.binding()], [gate, up])
    }

    fn gated_backward(
        &self,
        d_gate: &mut Tensor,
        d_out: &mut Tensor,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<()> {
        self.gate(activation, &[d_gate.binding(), d_out.binding()], [gate, up])
    }

    fn copy(&self, out: &mut Tensor, x: &Tensor) -> Result<()> {
        let arguments = words![x.len(), x.cols(), 0u32, 0u32, x.cols()];
        self.run_on_each(Shader::Plain("copy", ""), [&[out.binding()], &[x.binding()]], arguments, [x.len(), 2])
    }

    fn copy_rows(&self, tensor: &mut Tensor, to: usize, from: Range<usize>) -> Result<()> {
        let (cols, len) = (tensor.cols(), from.len() * tensor.cols());
        let arguments = words![len, cols, to * cols, from.start * cols, cols];
        self.run_on_each(Shader::Plain("copy", "within"), [&[tensor.binding()], &[]], arguments, [len, 2])
    }

    fn dropout(&self, values: &mut Tensor, mask: Dropout, mask_rows: &Ids, residual: Option<&Tensor>) -> Result<()> {
        let arguments = words![values.len(), values.cols(), residual.is_some(), mask.key, mask.threshold, mask.scale];
        let reads = [&mask_rows.0, residual.unwrap_or(&mask_rows.0)].map(Tensor::binding);
        let sizes = [values.len(), 2 + usize::from(residual.is_some())];
        self.run_on_each(Shader::Plain("dropout", ""), [&[values.binding()], &reads], arguments, sizes)
    }

    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()> {
        let arguments = words![x.len(), x.cols(), 0u32, 0u32, x.cols(), factor];
        self.run_on_each(Shader::Plain("copy", "add"), [&[out.binding()], &[x.binding()]], arguments, [x.len(), 3])
    }

    fn head_loss(&self, loss: HeadLoss) -> Result<()> {
        let HeadLoss { total, d_hidden, d_head, workspace, hidden, head, targets, weights, cap } = loss;
        let (losses, backward) = (workspace.losses.binding(), d_hidden.is_some() || d_head.is_some());
        for chunk in pieces(0..hidden.rows(), workspace.logits.rows()) {
            let logits = workspace.logits.whole().block(0..chunk.len(), 0..head.rows());
            let rows_of = |tensor| Tensor::whole(tensor).block(chunk.clone(), 0..hidden.cols());
            Multiply::new(Form::Forward, rows_of(hidden), false).run(self, once((0, logits)), head.shards())?;
            let arguments = words![logits.rows, logits.cols, logits.stride, chunk.start, backward, cap.unwrap_or(0.0)];
            let (all_walks, written) = (1 + usize::from(backward), usize::from(backward));
            let figures =
                Figures::moving((all_walks.min(walks(logits.cols)) + written) * logits.len() + 3 * chunk.len());
            self.run(
                Shader::Plain("loss", ""),
                [&[logits.buffer.whole(), losses], &[targets.0.binding(), weights.binding()]],
                arguments,
                chunk.len(),
                figures.in_turns(all_walks * logits.cols.div_ceil(THREADS)),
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
        ensure!(runs.len() <= PARTIAL_SUMS, Device, "the model has too many tensors for this GPU's limits");
        let (span, mut sums) = (all.div_ceil(PARTIAL_SUMS as u64).max(1 << 14) as usize, 0);
        let scratch = lock(&self.scratch);
        for Run { starts: [start], words, .. } in runs {
            self.run(
                Shader::Plain("sum", ""),
                [&[scratch.results.whole()], &[start.buffer.whole()]],
                words![words, span, start.at, sums, true, false],
                words.div_ceil(span),
                Figures::moving(words + words.div_ceil(span)).in_turns(span.min(words).div_ceil(THREADS)),
            )?;
            sums += words.div_ceil(span);
        }
        self.total(Output::overwrite(out), scratch.results.whole(), sums)
    }

    fn adamw(&self, parameters: EachTrained<2>, update: &AdamW) -> Result<()> {
        self.update_by_adamw(parameters, update)
    }

    fn adamw8(&self, parameters: EachTrained<1>, update: &AdamW) -> Result<()> {
        self.update_by_adamw8(parameters, update)
    }

    fn muon(&self, parameters: EachTrained<1>, workspace: &mut [Tensor], update: &Muon) -> Result<()> {
        self.update_by_muon(parameters, workspace, update)
    }
}
