//! The CPU back end: each operation is a call into `tilegrad-native`, finished when it returns.

use super::tensor::Storage;
use super::{Activation, Attended, Attention, Lookup, NormGradients, Number, Precision, Role, Rotary, Totals};
use super::{
    AdamW, AttentionShape, Backend, Dropout, EachTrained, Form, HeadLoss, Ids, Muon, Norm, Output, Pending, Product,
    Shape, Tensor, Then, Trained,
};
use crate::Result;
use crate::error::error;
use rayon::prelude::*;
use std::ops::Range;
use std::sync::Arc;
use tilegrad_native::internal::{self as native, Buffer, MuonMatrix, Ragged, Rotation};
use tilegrad_native::{Kernel, MatMut, MatRef, Matmul, Operand, PackedMatrix};

type NativeResult<T> = std::result::Result<T, tilegrad_native::Error>;

/// Tokens in a chunk of the loss that repay reading a head which needs no packing. More would only take memory.
const PACKED_LOSS_TOKENS: usize = 128;

/// Frozen matrices are packed once, as they are loaded, and serve both passes from there. Blocks are always frozen.
fn is_packed((rows, _): Shape, number: Number, role: Role) -> bool {
    number.is_blocked() || (role == Role::Frozen && rows > 1)
}

pub(super) struct Cpu {
    kernel: Kernel,
    precision: Precision,
    /// A browser tab has no threads to start.
    pool: Option<Arc<rayon::ThreadPool>>,
}

impl Cpu {
    pub fn new(kernel: Kernel, threads: usize) -> Result<Self> {
        let builder =
            rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("tilegrad-{index}"));
        let pool = (!cfg!(target_arch = "wasm32")).then(|| builder.build().map(Arc::new)).transpose();
        let pool = pool.map_err(|cause| error!(Device, "cannot start {threads} threads ({cause}); lower --threads"))?;
        pool.iter().for_each(|pool| drop(pool.broadcast(|_| native::reserve_scratch())));
        Ok(Self { kernel, precision: Precision::F32, pool })
    }

    /// From a thread of the pool, as inside `enqueue`, this is a plain call.
    fn in_pool<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.pool {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }

    fn run<T: Send>(&self, operation: impl FnOnce(Kernel) -> NativeResult<T> + Send) -> Result<T> {
        Ok(self.in_pool(|| operation(self.kernel))?)
    }

    /// Copies `x` into some columns of `out`, turning each head; or, backward, those columns of `x` into `out`.
    fn turn(&self, out: &mut Tensor, x: &Tensor, rotary: Rotary, backward: bool) -> Result<()> {
        let (Rotary { columns, angles, positions, rows }, out_rows, out_stride) = (rotary, out.rows(), out.cols());
        let (out_first, x_first) = if backward { (0, columns.start) } else { (columns.start, 0) };
        self.run(|kernel| {
            let out = MatMut::strided(&mut out.values_mut()[out_first..], out_rows, columns.len(), out_stride)?;
            let x = MatRef::strided(&x.values()[x_first..], x.rows(), columns.len(), x.cols(), 1)?;
            let (angles, positions, rows) =
                (angles.map(Tensor::view).transpose()?, positions.values(), rows.map(Ids::values));
            native::rotary(kernel, out, x, Rotation { angles, positions, rows, backward })
        })
    }

    /// A weight [O, I], or in int8 its copy for products of this `form`.
    fn weight<'a>(&self, weight: &'a Tensor, form: Form) -> NativeResult<Operand<'a>> {
        match (self.precision, form, &weight.int8_copies) {
            (Precision::Int8, Form::InputGradient, [_, Some(backward)]) => Ok(Operand::from(&**backward)),
            (Precision::Int8, _, [Some(forward), _]) => Ok(Operand::from(&**forward).t()),
            _ => weight.operand(),
        }
    }
}

impl Tensor {
    /// The whole buffer, whatever it holds.
    fn words(&self) -> &[f32] {
        let Storage::Cpu(buffer) = &self.storage else { unreachable!("a tensor of another device") };
        buffer
    }

    fn words_mut(&mut self) -> &mut [f32] {
        let Storage::Cpu(buffer) = &mut self.storage else { unreachable!("a tensor of another device") };
        buffer
    }

    fn values(&self) -> &[f32] {
        assert_eq!(self.number, Number::F32);
        &self.words()[..self.len()]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        let len = self.values().len();
        &mut self.words_mut()[..len]
    }

    /// Where a row starts, among the bytes of the buffer.
    fn byte_of(&self, row: usize) -> usize {
        self.number.bytes_of((row * self.cols()) as u64) as usize
    }

    fn view(&self) -> NativeResult<MatRef<'_>> {
        native::encoded(self.words(), self.number, self.rows(), self.cols())
    }

    fn operand(&self) -> NativeResult<Operand<'_>> {
        match &self.storage {
            Storage::Packed(transpose) => Ok(Operand::from(transpose).t()),
            _ => self.view().map(Operand::from),
        }
    }

    fn view_mut(&mut self) -> NativeResult<MatMut<'_>> {
        let (rows, cols) = (self.rows(), self.cols());
        MatMut::new(self.values_mut(), rows, cols)
    }
}

impl Ids {
    fn values(&self) -> &[u32] {
        bytemuck::cast_slice(self.0.values())
    }
}

impl<'a> Lookup<'a> {
    fn native(self) -> native::Lookup<'a> {
        native::Lookup { ids: self.ids.values(), scale: self.scale, padding: self.padding }
    }
}

impl<'a> Norm<'a> {
    fn gain(self) -> native::Gain<'a> {
        native::Gain { weight: self.weight.values(), offset: self.offset }
    }
}

impl<'a> Attention<'a> {
    fn ragged(self) -> Ragged<'a> {
        Ragged { sequences: &self.sequences.list, target_rows: self.target_rows.map(Ids::values) }
    }
}

impl Backend for Cpu {
    fn rounding_to(&self, precision: Precision) -> Result<Option<Arc<dyn Backend>>> {
        let kernel = match precision {
            Precision::F32 | Precision::F16 => return Ok(None),
            Precision::Bf16 => native::rounding_to_bf16(self.kernel),
            Precision::Int8 => native::rounding_to_int8(self.kernel),
        };
        Ok(Some(Arc::new(Self { kernel, precision, pool: self.pool.clone() })))
    }

    fn add_int8_copy(&self, weight: &mut Tensor, form: Form) -> Result<()> {
        let copy = self.run(|kernel| match (form, &weight.int8_copies) {
            (Form::Forward, _) => PackedMatrix::in_q8(weight.operand()?.t(), kernel),
            (_, [Some(forward), _]) => PackedMatrix::in_q8(Operand::from(&**forward).t(), kernel),
            _ => PackedMatrix::in_q8(weight.operand()?, kernel),
        })?;
        weight.int8_copies[usize::from(form != Form::Forward)] = Some(Box::new(copy));
        Ok(())
    }

    fn measure(&self, shape @ (rows, cols): Shape, number: Number, role: Role) -> Result<u64> {
        Ok(match is_packed(shape, number, role) {
            true => Number::F32.bytes_of(PackedMatrix::lens(cols, rows, number, self.kernel)[1] as u64),
            false => number.bytes_of((rows as u64).saturating_mul(cols as u64)),
        })
    }

    fn allocate(&self, shapes: &[Shape], number: Number, role: Role) -> Result<Vec<Tensor>> {
        let tensor = |&shape @ (rows, cols): &Shape| {
            let words = self.measure(shape, number, role)?.div_ceil(4);
            let storage = match is_packed(shape, number, role) {
                true => Storage::Packed(PackedMatrix::zeroed(cols, rows, number, self.kernel)?),
                false => Storage::Cpu(Buffer::zeroed(words.try_into().unwrap_or(usize::MAX))?),
            };
            Ok(Tensor::new(shape, number, storage))
        };
        shapes.iter().map(tensor).collect()
    }

    fn free_memory(&self) -> Option<u64> {
        super::free_system_memory()
    }

    fn loss_chunk(&self, tokens: usize, vocabulary: usize, budget: usize, head: Role) -> Shape {
        let tokens = if head == Role::Frozen { tokens.min(PACKED_LOSS_TOKENS) } else { tokens };
        (1, tilegrad_native::HeadLoss::workspace_len(tokens, vocabulary, budget))
    }

    fn attention_workspace(&self, rows: usize, shape: AttentionShape) -> Shape {
        (rows, native::attention_workspace(shape))
    }

    fn muon_workspace(&self, matrices: &[Shape]) -> Vec<Shape> {
        vec![Muon::workspace(matrices, self.pool.as_ref().map_or(1, |pool| pool.current_num_threads()))]
    }

    fn write(&self, to: &mut Tensor, first_row: usize, values: &[f32]) -> Result<()> {
        let (number, cols, start) = (to.number, to.cols(), to.byte_of(first_row));
        if let Storage::Packed(transpose) = &mut to.storage {
            return self
                .run(|_| transpose.write_columns(first_row, MatRef::new(values, values.len() / cols, cols)?.t()));
        }
        let len = number.bytes_of(values.len() as u64) as usize;
        let bytes = &mut bytemuck::cast_slice_mut(to.words_mut())[start..][..len];
        if number == Number::F32 && values.len() < 1 << 16 {
            bytes.copy_from_slice(bytemuck::cast_slice(values)); // too little to wake the threads for
            return Ok(());
        }
        self.run(|kernel| native::encode(kernel, number, bytes, values))
    }

    fn read<'a>(&'a self, to: &'a mut [f32], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        if let Storage::Packed(transpose) = &from.storage {
            let (matrix, rows) = (Operand::from(transpose).t(), to.par_chunks_mut(from.cols()).enumerate());
            self.in_pool(|| {
                rows.with_min_len(64).for_each(|(row, to)| matrix.read(self.kernel, to, first_row + row, 0))
            });
            return self.finish();
        }
        if from.number == Number::F32 {
            to.copy_from_slice(&from.values()[first_row * from.cols()..][..to.len()]);
            return self.finish();
        }
        let bytes = &bytemuck::cast_slice(from.words())[from.byte_of(first_row)..];
        let bytes = &bytes[..from.number.bytes_of(to.len() as u64) as usize];
        Box::pin(std::future::ready(self.run(|kernel| native::decode_bytes(kernel, from.number, to, bytes))))
    }

    fn write_encoded(&self, to: &mut Tensor, first_row: usize, bytes: &[u8]) -> Result<()> {
        let start = to.byte_of(first_row);
        if let Storage::Packed(transpose) = &mut to.storage {
            return self.run(|_| transpose.write_blocks(first_row, bytes));
        }
        bytemuck::cast_slice_mut(to.words_mut())[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read_encoded<'a>(&'a self, to: &'a mut [u8], from: &'a Tensor, first_row: usize) -> Pending<'a> {
        if let Storage::Packed(transpose) = &from.storage {
            return Box::pin(std::future::ready(self.run(|_| transpose.read_blocks(first_row, to))));
        }
        to.copy_from_slice(&bytemuck::cast_slice(from.words())[from.byte_of(first_row)..][..to.len()]);
        self.finish()
    }

    fn read_totals<'a>(&'a self, to: &'a mut Totals, from: [&'a Tensor; 2]) -> Pending<'a> {
        let [loss, squared_norm] = from.map(|total| total.values()[0]);
        *to = Totals { loss, squared_norm, ..Totals::default() };
        self.finish()
    }

    fn finish(&self) -> Pending<'_> {
        /// It has no size, so boxing it allocates nothing.
        struct Finished;
        impl Future for Finished {
            type Output = Result<()>;
            fn poll(self: std::pin::Pin<&mut Self>, _: &mut std::task::Context) -> std::task::Poll<Result<()>> {
                std::task::Poll::Ready(Ok(()))
            }
        }
        Box::pin(Finished)
    }

    fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        then();
        Ok(())
    }

    fn enqueue(&self, operations: &mut (dyn FnMut() -> Result<()> + Send)) -> Result<()> {
        match &self.pool {
            Some(pool) if pool.current_thread_index().is_none() => {
                pool.install(|| native::with_threads_awake(operations))
            }
            _ => operations(),
        }
    }

    fn embedding(&self, out: Output, table: &Tensor, lookup: Lookup) -> Result<()> {
        self.run(|kernel| {
            let table = self.weight(table, Form::Forward)?;
            native::embedding(kernel, out.tensor.values_mut(), table, lookup.native(), out.accumulate)
        })
    }

    fn embedding_backward(&self, d_table: Output, d_out: &Tensor, lookup: Lookup) -> Result<()> {
        let Output { tensor: d_table, accumulate } = d_table;
        self.run(|kernel| {
            native::embedding_backward(
                kernel,
                d_table.values_mut(),
                d_out.values(),
                lookup.native(),
                d_out.cols(),
                accumulate,
            )
        })
    }

    fn norm(&self, out: &mut Tensor, stats: &mut Tensor, x: &Tensor, norm: Norm) -> Result<()> {
        let (weight, bias) = (norm.gain(), norm.bias.map(Tensor::values));
        self.run(|kernel| {
            native::norm(kernel, out.values_mut(), stats.values_mut(), x.values(), weight, bias, norm.epsilon)
        })
    }

    fn norm_backward(&self, to: NormGradients, d_out: &Tensor, x: &Tensor, stats: &Tensor, norm: Norm) -> Result<()> {
        let NormGradients { d_x, d_weight, d_bias } = to;
        d_bias.map_or(Ok(()), |d_bias| self.column_sums(d_bias, d_out))?;
        let (d_out, normed) =
            (d_out.values(), |centred| native::Normed { x: x.values(), stats: stats.values(), centred });
        self.run(|kernel| {
            if let Some(Output { tensor, accumulate }) = d_weight {
                native::norm_backward_weight(kernel, tensor.values_mut(), d_out, normed(true), accumulate)?;
            }
            let normed = normed(norm.bias.is_some());
            native::norm_backward_input(kernel, d_x.tensor.values_mut(), d_out, normed, norm.gain(), d_x.accumulate)
        })
    }

    fn matmul(&self, out: Output, product: Product) -> Result<()> {
        let Product { form, a, b, scale, low_rank, bias, then, planned_rows } = product;
        self.run(|kernel| {
            let matrix = a;
            let a = if form == Form::WeightGradient { a.view()?.t() } else { a.view()? };
            let b = if form == Form::Forward { self.weight(b, form)?.t() } else { self.weight(b, form)? };
            let mut product = Matmul::new(a, b).kernel(kernel).alpha(scale).beta(out.accumulate.into());
            if let Some([a, b]) = low_rank {
                product = product.plus(a.view()?, if form == Form::Forward { b.view()?.t() } else { b.view()? });
            }
            if let Some(rows) = planned_rows {
                product = product.planned_for(rows);
            }
            if let Some(bias) = bias {
                product = product.bias(bias.values());
            }
            let product = match then {
                Then::Nothing => product,
                Then::Activate(activation, None) => product.activation(activation),
                Then::Activate(activation, Some(kept)) => {
                    product.activation(activation).keep_pre_activation(kept.view_mut()?)
                }
                Then::Slope(activation, input) => product.activation_gradient(activation, input.view()?),
                Then::AddTo(residual) => product.residual(residual.view()?),
                Then::SumColumns(sums) => {
                    native::column_sums(kernel, sums.values_mut(), matrix.values(), out.accumulate).map(|()| product)?
                }
            };
            product.run(out.tensor.view_mut()?)
        })
    }

    fn column_sums(&self, out: Output, matrix: &Tensor) -> Result<()> {
        self.run(|kernel| native::column_sums(kernel, out.tensor.values_mut(), matrix.values(), out.accumulate))
    }

    fn rotary(&self, qkv: &mut Tensor, parts: [(&Tensor, Rotary); 3]) -> Result<()> {
        parts.into_iter().try_for_each(|(part, rotary)| self.turn(qkv, part, rotary, false))
    }

    fn rotary_backward(&self, d_parts: [(&mut Tensor, Rotary); 3], d_qkv: &Tensor) -> Result<()> {
        d_parts.into_iter().try_for_each(|(d_part, rotary)| self.turn(d_part, d_qkv, rotary, true))
    }

    fn attention(
        &self,
        out: &mut Tensor,
        log_sums: &mut Tensor,
        qkv: &Tensor,
        cache: Option<&mut Tensor>,
        attention: Attention,
    ) -> Result<()> {
        let (outputs, cache) = ([out, log_sums].map(Tensor::values_mut), cache.map(Tensor::values_mut));
        self.run(|kernel| native::attention(kernel, attention.shape, attention.ragged(), outputs, qkv.values(), cache))
    }

    fn attention_backward(
        &self,
        d_qkv: &mut Tensor,
        workspace: &mut Tensor,
        d_out: &Tensor,
        Attended { qkv, out, log_sums }: Attended,
        attention: Attention,
    ) -> Result<()> {
        let (outputs, inputs) =
            ([d_qkv, workspace].map(Tensor::values_mut), [d_out, out, log_sums, qkv].map(Tensor::values));
        self.run(|kernel| native::attention_backward(kernel, attention.shape, attention.ragged(), outputs, inputs))
    }

    fn gated(&self, out: &mut Tensor, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<()> {
        self.run(|kernel| native::gated(kernel, activation, out.values_mut(), gate.values(), up.values()))
    }

    fn gated_backward(
        &self,
        d_gate: &mut Tensor,
        d_out: &mut Tensor,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
    ) -> Result<()> {
        self.run(|kernel| {
            native::gated_backward(
                kernel,
                activation,
                d_gate.values_mut(),
                d_out.values_mut(),
                gate.values(),
                up.values(),
            )
        })
    }

    fn copy(&self, out: &mut Tensor, x: &Tensor) -> Result<()> {
        match x.number {
            Number::F32 => self.write(out, 0, x.values()),
            _ => self.run(|kernel| native::decode(kernel, out.values_mut(), x.view()?)),
        }
    }

    fn copy_rows(&self, tensor: &mut Tensor, to: usize, from: Range<usize>) -> Result<()> {
        let cols = tensor.cols();
        tensor.values_mut().copy_within(from.start * cols..from.end * cols, to * cols);
        Ok(())
    }

    fn dropout(&self, values: &mut Tensor, mask: Dropout, mask_rows: &Ids, residual: Option<&Tensor>) -> Result<()> {
        self.run(|kernel| {
            native::dropout(kernel, mask, mask_rows.values(), values.values_mut(), residual.map(Tensor::values))
        })
    }

    fn add_scaled(&self, out: &mut Tensor, x: &Tensor, factor: f32) -> Result<()> {
        self.run(|kernel| native::add_scaled(kernel, out.values_mut(), x.values(), factor))
    }

    fn head_loss(&self, loss: HeadLoss) -> Result<()> {
        let HeadLoss { total, d_hidden, d_head, workspace, hidden, head, targets, weights, cap } = loss;
        let losses = &mut workspace.losses.values_mut()[..hidden.rows()];
        self.run(|kernel| {
            let head = [self.weight(head, Form::Forward)?, self.weight(head, Form::InputGradient)?];
            let mut loss = tilegrad_native::HeadLoss::of_operands(hidden.view()?, head, targets.values());
            if let Some(d_hidden) = d_hidden {
                loss = loss.hidden_gradient(d_hidden.view_mut()?);
            }
            if let Some(d_head) = d_head {
                loss = loss.head_gradient(d_head.tensor.view_mut()?, d_head.accumulate);
            }
            loss.weights(weights.values()).capped(cap).kernel(kernel).run(losses, workspace.logits.values_mut())
        })?;
        let sum = losses.iter().copied().map(f64::from).sum::<f64>() as f32;
        let value = &mut total.tensor.values_mut()[0];
        *value = if total.accumulate { *value + sum } else { sum };
        Ok(())
    }

    fn sum_of_squares(&self, out: &mut Tensor, tensors: &mut dyn Iterator<Item = &Tensor>) -> Result<()> {
        let sums = tensors.map(|tensor| self.run(|kernel| Ok(native::sum_of_squares(kernel, tensor.values()))));
        out.values_mut()[0] = sums.sum::<Result<f64>>()? as f32;
        Ok(())
    }

    fn adamw(&self, parameters: EachTrained<2>, update: &AdamW) -> Result<()> {
        for Trained { values, gradient, state, decays } in parameters {
            let (update, [first, second]) = (update.decaying(decays), state.map(Tensor::values_mut));
            self.run(|kernel| native::adamw(kernel, &update, values.values_mut(), gradient.values(), first, second))?;
        }
        Ok(())
    }

    fn adamw8(&self, parameters: EachTrained<1>, update: &AdamW) -> Result<()> {
        for Trained { values, gradient, state: [moments], decays } in parameters {
            let (update, [values, moments]) = (update.decaying(decays), [values, moments].map(Tensor::values_mut));
            self.run(|kernel| native::adamw8(kernel, &update, values, gradient.values(), moments, gradient.cols()))?;
        }
        Ok(())
    }

    fn muon(&self, parameters: EachTrained<1>, workspace: &mut [Tensor], update: &Muon) -> Result<()> {
        let matrices = parameters.map(|Trained { values, gradient, state: [momentum], .. }| {
            Ok(MuonMatrix { values: values.view_mut()?, gradient: gradient.values(), momentum: momentum.values_mut() })
        });
        self.run(|kernel| native::muon(kernel, update, matrices, workspace[0].view_mut()?))
    }
}
