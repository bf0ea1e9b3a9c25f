//! Layers with parameters, each backward beside its forward.

use super::network::Context;
use super::parameters::{Gradients, Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{Form, Ids, Memory, Norm, Output, Product, Tensor, Then};

#[derive(Clone, Copy)]
pub(super) struct Embedding(pub ParameterId);

impl Embedding {
    pub fn forward(self, cx: &Context, out: Output, ids: &Ids) -> Result<()> {
        cx.backend.embedding(out, &cx.weights[self.0], ids)
    }

    pub fn backward(self, cx: &Context, gradients: &mut Gradients, d_out: &Tensor, ids: &Ids) -> Result<()> {
        gradients.of(self.0).map_or(Ok(()), |d_table| cx.backend.embedding_backward(d_table, d_out, ids))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Linear {
    weight: ParameterId,
    bias: ParameterId,
}

impl Linear {
    pub fn new(list: &mut ParameterList, name: &str, inputs: usize, outputs: usize, deviation: f32) -> Self {
        Self {
            weight: list.add(format!("{name}.weight"), (outputs, inputs), Layout::Transposed, Init::Normal(deviation)),
            bias: list.add(format!("{name}.bias"), (1, outputs), Layout::Vector, Init::Constant(0.0)),
        }
    }

    pub fn forward(self, cx: &Context, out: &mut Tensor, x: &Tensor, then: Then) -> Result<()> {
        let product = Product::new(Form::Forward, x, &cx.weights[self.weight]);
        cx.backend.matmul(Output::overwrite(out), Product { bias: Some(&cx.weights[self.bias]), then, ..product })
    }

    /// `then` carries `d_x` on through the activation that made `x`.
    pub fn backward(
        self,
        cx: &Context,
        gradients: &mut Gradients,
        d_x: &mut Tensor,
        d_out: &Tensor,
        x: &Tensor,
        then: Then,
    ) -> Result<()> {
        if let Some(d_bias) = gradients.of(self.bias) {
            cx.backend.column_sums(d_bias, d_out)?;
        }
        if let Some(d_weight) = gradients.of(self.weight) {
            cx.backend.matmul(d_weight, Product::new(Form::WeightGradient, d_out, x))?;
        }
        let product = Product::new(Form::InputGradient, d_out, &cx.weights[self.weight]);
        cx.backend.matmul(Output::overwrite(d_x), Product { then, ..product })
    }
}

#[derive(Clone, Copy)]
pub(super) struct LayerNorm {
    weight: ParameterId,
    bias: ParameterId,
    epsilon: f32,
}

/// A norm's output [N, C], and the statistics [N, 2] that its backward pass needs.
pub(super) struct Normed {
    pub out: Tensor,
    pub stats: Tensor,
}

impl Normed {
    pub fn new(memory: &mut Memory, tokens: usize, width: usize) -> Result<Self> {
        Ok(Self { out: memory.tensor(tokens, width)?, stats: memory.tensor(tokens, 2)? })
    }

    pub fn tensors(&mut self) -> [&mut Tensor; 2] {
        [&mut self.out, &mut self.stats]
    }
}

impl LayerNorm {
    pub fn new(list: &mut ParameterList, name: &str, width: usize, epsilon: f32) -> Self {
        Self {
            weight: list.add(format!("{name}.weight"), (1, width), Layout::Vector, Init::Constant(1.0)),
            bias: list.add(format!("{name}.bias"), (1, width), Layout::Vector, Init::Constant(0.0)),
            epsilon,
        }
    }

    fn parameters<'a>(self, cx: &Context<'a>) -> Norm<'a> {
        Norm { weight: &cx.weights[self.weight], bias: Some(&cx.weights[self.bias]), epsilon: self.epsilon }
    }

    pub fn forward(self, cx: &Context, normed: &mut Normed, x: &Tensor) -> Result<()> {
        cx.backend.norm(&mut normed.out, &mut normed.stats, x, self.parameters(cx))
    }

    pub fn backward(
        self,
        cx: &Context,
        gradients: &mut Gradients,
        d_x: Output,
        d_out: &Tensor,
        x: &Tensor,
        normed: &Normed,
    ) -> Result<()> {
        if let Some(d_bias) = gradients.of(self.bias) {
            cx.backend.column_sums(d_bias, d_out)?;
        }
        if let Some(d_weight) = gradients.of(self.weight) {
            cx.backend.norm_backward_weight(d_weight, d_out, x, &normed.stats)?;
        }
        cx.backend.norm_backward_input(d_x, d_out, x, &normed.stats, self.parameters(cx))
    }
}
