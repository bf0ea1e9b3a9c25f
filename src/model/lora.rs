//! LoRA: beside a frozen weight W [out, in], a trained pair A [rank, in] and B [out, rank].
//!
//! The two products that end in a layer's full width, `low · Bᵀ` and `d_low · A`, ride along with W's own.

use super::context::{Context, LowRank, MOST_TOGETHER};
use super::parameters::{Init, Layout, ParameterId, ParameterList, pick};
use crate::Result;
use crate::backend::{Form, Output, Product, Shape, Tensor};
use crate::formats::peft::{HALVES, PREFIX};

#[derive(Clone, Copy)]
pub(super) struct Adapter {
    a: ParameterId,
    b: ParameterId,
    scale: f32,
    /// Among the model's adapters.
    number: usize,
}

/// Of a layer's A and B.
pub(super) fn names(layer: &str) -> [String; 2] {
    HALVES.map(|half| format!("{PREFIX}{layer}{half}"))
}

impl Adapter {
    /// `None` unless the list's LoRA targets this layer. B starts at zero, so training starts from the base.
    pub fn new(list: &mut ParameterList, layer: &str, (outputs, inputs): Shape) -> Option<Self> {
        let lora = list.lora.as_ref().filter(|lora| lora.adapts(layer))?;
        let (rank, scale, [a, b], number) = (lora.rank, lora.scale(), names(layer), list.adapters);
        list.adapters += 1;
        let a = list.add(a, (rank, inputs), Layout::Matrix, Init::Uniform(1.0 / (inputs as f32).sqrt()));
        Some(Self { a, b: list.add(b, (outputs, rank), Layout::Matrix, Init::Constant(0.0)), scale, number })
    }

    /// Its tensor among `values`. Layers that run together have neighbouring numbers, so theirs differ.
    fn place(self, values: &[Tensor]) -> usize {
        self.number % values.len()
    }

    /// Computes `low = scale * x · Aᵀ` for each of the layers that has an adapter.
    pub fn forward<const N: usize>(adapters: [Option<Self>; N], cx: &mut Context, inputs: [&Tensor; N]) -> Result<()> {
        let (planned_rows, Context { backend, weights, low_rank, .. }) = (cx.batch.planned_rows, cx);
        let places = adapters.map(|adapter| Some(adapter?.place(&low_rank.values)));
        let lows = pick(&mut low_rank.values, places).into_iter().zip(adapters).zip(inputs);
        backend.matmuls(&mut lows.filter_map(|((low, adapter), x)| {
            let (Self { a, scale, .. }, low) = (adapter?, Output::overwrite(low?.with_rows(x.rows())));
            Some((low, Product { scale, planned_rows, ..Product::new(Form::Forward, x, &weights[a]) }))
        }))
    }

    /// After that: the operands of `low · Bᵀ`.
    pub fn forward_operands<'c>(self, cx: &'c Context) -> [&'c Tensor; 2] {
        [&cx.low_rank.values[self.place(&cx.low_rank.values)], &cx.weights[self.b]]
    }

    /// Computes each one's `d_low`, and the gradients of its A and B.
    pub fn backward<const N: usize>(
        adapters: [Option<Self>; N],
        cx: &mut Context,
        d_outs: [&Tensor; N],
        inputs: [&Tensor; N],
    ) -> Result<()> {
        let Context { backend, weights, gradients, low_rank: LowRank { values, gradients: d_lows }, .. } = cx;
        let places = adapters.map(|adapter| Some(adapter?.place(d_lows)));
        let each = pick(d_lows, places).into_iter().zip(adapters).zip(d_outs);
        backend.matmuls(&mut each.filter_map(|((d_low, adapter), d_out)| {
            let (Self { b, scale, .. }, d_low) = (adapter?, Output::overwrite(d_low?.with_rows(d_out.rows())));
            Some((d_low, Product { scale, ..Product::new(Form::InputGradient, d_out, &weights[b]) }))
        }))?;

        // Every B, and then every A.
        let halves: [_; 2 * MOST_TOGETHER] = std::array::from_fn(|index| {
            let (nth, is_b) = (index % MOST_TOGETHER, index < MOST_TOGETHER);
            let adapter = (*adapters.get(nth)?)?;
            let (low, d_low) = (&values[adapter.number], &d_lows[adapter.place(d_lows)]);
            Some(if is_b { (adapter.b, d_outs[nth], low) } else { (adapter.a, d_low, inputs[nth]) })
        });
        let gradients = gradients.as_mut().expect("this is a backward pass").of_each(halves.map(|half| Some(half?.0)));
        backend.matmuls(&mut gradients.into_iter().zip(halves).filter_map(|(gradient, half)| {
            half.map(|(_, d_out, x)| {
                (gradient.expect("adapters always train"), Product::new(Form::WeightGradient, d_out, x))
            })
        }))
    }

    /// After that: the operands of `d_low · A`.
    pub fn backward_operands<'c>(self, cx: &'c Context) -> [&'c Tensor; 2] {
        [&cx.low_rank.gradients[self.place(&cx.low_rank.gradients)], &cx.weights[self.a]]
    }
}
