//! Layers with parameters, each backward beside its forward.

use super::lora::Adapter;
use super::network::{Buffers, Context};
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{self, Form, Ids, Memory, Output, Product, Shape, Tensor, Then};

#[derive(Clone, Copy)]
pub(super) struct Embedding(pub ParameterId);

impl Embedding {
    pub fn forward(self, cx: &Context, out: Output, ids: &Ids) -> Result<()> {
        cx.backend.embedding(out, &cx.weights[self.0], ids)
    }

    pub fn backward(self, cx: &mut Context, d_out: &Tensor, ids: &Ids) -> Result<()> {
        cx.gradient(self.0, |backend, d_table| backend.embedding_backward(d_table, d_out, ids))
    }
}

fn add_bias(list: &mut ParameterList, name: &str, width: usize) -> ParameterId {
    list.add(format!("{name}.bias"), (1, width), Layout::Vector, Init::Constant(0.0))
}

fn bias_backward(cx: &mut Context, bias: Option<ParameterId>, d_out: &Tensor) -> Result<()> {
    bias.map_or(Ok(()), |bias| cx.gradient(bias, |backend, d_bias| backend.column_sums(d_bias, d_out)))
}

#[derive(Clone, Copy)]
pub(super) struct Linear {
    weight: ParameterId,
    bias: Option<ParameterId>,
    adapter: Option<Adapter>,
}

impl Linear {
    /// `shape` is [outputs, inputs].
    pub fn new(
        list: &mut ParameterList,
        name: &str,
        shape: Shape,
        layout: Layout,
        deviation: f32,
        has_bias: bool,
    ) -> Self {
        Self {
            weight: list.add(format!("{name}.weight"), shape, layout, Init::Normal(deviation)),
            bias: has_bias.then(|| add_bias(list, name, shape.0)),
            adapter: Adapter::new(list, name, shape),
        }
    }

    pub fn forward(self, cx: &mut Context, out: &mut Tensor, x: &Tensor, then: Then) -> Result<()> {
        // An adapter's part goes in first, so that `then` sees the whole sum.
        self.adapter.map_or(Ok(()), |adapter| adapter.forward(cx, out, x))?;
        let product = Product {
            bias: self.bias.map(|bias| &cx.weights[bias]),
            then,
            ..Product::new(Form::Forward, x, &cx.weights[self.weight])
        };
        cx.backend.matmul(Output { tensor: out, accumulate: self.adapter.is_some() }, product)
    }

    /// `then` carries `d_x` on through the activation that made `x`.
    pub fn backward(self, cx: &mut Context, mut d_x: Output, d_out: &Tensor, x: &Tensor, then: Then) -> Result<()> {
        bias_backward(cx, self.bias, d_out)?;
        cx.gradient(self.weight, |backend, d_weight| {
            backend.matmul(d_weight, Product::new(Form::WeightGradient, d_out, x))
        })?;
        if let Some(adapter) = self.adapter {
            adapter.backward(cx, Output { tensor: d_x.tensor, accumulate: d_x.accumulate }, d_out, x)?;
            d_x.accumulate = true;
        }
        cx.backend.matmul(d_x, Product { then, ..Product::new(Form::InputGradient, d_out, &cx.weights[self.weight]) })
    }
}

/// Layer norm or, with no bias, RMS norm.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub weight: ParameterId,
    bias: Option<ParameterId>,
    epsilon: f32,
}

/// A norm's output [N, C], and the statistics [N, 2] that its backward pass needs.
pub(super) struct Normed {
    pub out: Tensor,
    stats: Tensor,
}

impl Normed {
    pub fn new(memory: &mut Memory, tokens: usize, width: usize) -> Result<Self> {
        memory.tensors(tokens, [width, 2]).map(|[out, stats]| Self { out, stats })
    }
}

impl Buffers for Normed {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        [(&mut self.out, true), (&mut self.stats, false)].into_iter()
    }
}

impl Norm {
    pub fn new(list: &mut ParameterList, name: &str, width: usize, epsilon: f32, has_bias: bool) -> Self {
        let weight = list.add(format!("{name}.weight"), (1, width), Layout::Vector, Init::Constant(1.0));
        Self { weight, bias: has_bias.then(|| add_bias(list, name, width)), epsilon }
    }

    fn parameters<'a>(self, cx: &Context<'a>) -> backend::Norm<'a> {
        backend::Norm {
            weight: &cx.weights[self.weight],
            bias: self.bias.map(|bias| &cx.weights[bias]),
            epsilon: self.epsilon,
        }
    }

    pub fn forward(self, cx: &Context, normed: &mut Normed, x: &Tensor) -> Result<()> {
        cx.backend.norm(&mut normed.out, &mut normed.stats, x, self.parameters(cx))
    }

    pub fn backward(self, cx: &mut Context, d_x: Output, d_out: &Tensor, x: &Tensor, normed: &Normed) -> Result<()> {
        bias_backward(cx, self.bias, d_out)?;
        cx.gradient(self.weight, |backend, d_weight| backend.norm_backward_weight(d_weight, d_out, x, &normed.stats))?;
        cx.backend.norm_backward_input(d_x, d_out, x, &normed.stats, self.parameters(cx))
    }
}
