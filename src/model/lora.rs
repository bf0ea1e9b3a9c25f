//! LoRA: beside a frozen weight W [out, in], a trained pair A [rank, in] and B [out, rank].
//!
//! The two products that end in a layer's full width, `low · Bᵀ` and `d_low · A`, ride along with W's own.

use super::context::Context;
use super::parameters::{Init, Layout, ParameterId, ParameterList};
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

    /// Computes `low = scale * x · Aᵀ`, and returns the operands of `low · Bᵀ`.
    pub fn forward<'c>(self, cx: &'c mut Context, x: &Tensor) -> Result<[&'c Tensor; 2]> {
        let index = self.number % cx.low_rank.values.len();
        let product = Product { scale: self.scale, ..cx.product(x, &cx.weights[self.a]) };
        let low = cx.low_rank.values[index].with_rows(x.rows());
        cx.backend.matmul(Output::overwrite(low), product)?;
        Ok([low, &cx.weights[self.b]])
    }

    /// Computes the gradients of A and B, and returns the operands of `d_low · A`.
    pub fn backward<'c>(self, cx: &'c mut Context, d_out: &Tensor, x: &Tensor) -> Result<[&'c Tensor; 2]> {
        let Context { backend, weights, gradients, low_rank, .. } = cx;
        let (low, d_low) = (&low_rank.values[self.number], low_rank.gradient.with_rows(x.rows()));
        let product = Product { scale: self.scale, ..Product::new(Form::InputGradient, d_out, &weights[self.b]) };
        backend.matmul(Output::overwrite(d_low), product)?;
        for (id, d_out, x) in [(self.b, d_out, low), (self.a, &*d_low, x)] {
            let gradient = gradients.as_mut().and_then(|gradients| gradients.of(id)).expect("adapters always train");
            backend.matmul(gradient, Product::new(Form::WeightGradient, d_out, x))?;
        }
        Ok([d_low, &weights[self.a]])
    }
}
