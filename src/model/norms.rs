//! Norms: before a layer, or after one. Each backward is beside its forward.

use super::context::{Context, Site};
use super::layers::{Linear, add_bias, bias_backward};
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{self, Memory, Output, Tensor, Then};
use crate::formats::config::Config;

/// Layer norm or, with no bias, RMS norm. If its input is wider than it, it takes each part of a row alone.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub weight: ParameterId,
    bias: Option<ParameterId>,
    epsilon: f32,
    offset: f32,
}

/// A norm's output [N, C], and the statistics [N, 2] that its backward pass needs.
pub(super) struct Normed {
    pub out: Tensor,
    stats: Tensor,
}

impl Normed {
    pub fn new(memory: &mut Memory, rows: usize, width: usize) -> Result<Self> {
        memory.tensors(rows, [width, 2]).map(|[out, stats]| Self { out, stats })
    }
}

impl Norm {
    /// Of the kind that this model has.
    pub fn new(list: &mut ParameterList, name: &str, width: usize, config: &Config) -> Self {
        let offset = config.llama().map_or(0.0, |settings| settings.kind.norm_offset());
        let weight = list.add(format!("{name}.weight"), (1, width), Layout::Vector, Init::Constant(1.0 - offset));
        Self { weight, bias: config.is_gpt2().then(|| add_bias(list, name, width)), epsilon: config.epsilon, offset }
    }

    fn parameters<'a>(self, cx: &Context<'a>) -> backend::Norm<'a> {
        let (weight, bias) = (&cx.weights[self.weight], self.bias.map(|bias| &cx.weights[bias]));
        backend::Norm { weight, bias, epsilon: self.epsilon, offset: self.offset }
    }

    pub fn forward(self, cx: &Context, Normed { out, stats }: &mut Normed, x: &Tensor) -> Result<()> {
        self.forward_with(cx, out, stats, x)
    }

    fn forward_with(self, cx: &Context, out: &mut Tensor, stats: &mut Tensor, x: &Tensor) -> Result<()> {
        cx.backend.norm(out.with_rows(x.rows()), stats.with_rows(x.rows()), x, self.parameters(cx))
    }

    pub fn backward(self, cx: &mut Context, d_x: Output, d_out: &Tensor, x: &Tensor, normed: &Normed) -> Result<()> {
        self.backward_with(cx, d_x, d_out, x, &normed.stats)
    }

    fn backward_with(self, cx: &mut Context, d_x: Output, d_out: &Tensor, x: &Tensor, stats: &Tensor) -> Result<()> {
        bias_backward(cx, self.bias, d_out)?;
        cx.gradient(self.weight, |backend, d_weight| backend.norm_backward_weight(d_weight, d_out, x, stats))?;
        cx.backend.norm_backward_input(d_x.with_rows(x.rows()), d_out, x, stats, self.parameters(cx))
    }
}

/// A linear layer whose result, in some models, is normed.
#[derive(Clone, Copy)]
pub(super) struct NormedLinear {
    pub linear: Linear,
    /// With the layer's number of outputs, and how many parts of those it takes alone.
    pub norm: Option<(Norm, [usize; 2])>,
}

/// If there is a norm: the layer's own result, and the norm's statistics.
pub(super) struct BeforeNorm(Option<[Tensor; 2]>);

impl BeforeNorm {
    /// As [`Activations::each`](super::block::Activations::each).
    pub fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        self.0.iter_mut().flatten().map(|tensor| (tensor, false))
    }
}

impl NormedLinear {
    pub fn buffers(self, memory: &mut Memory, rows: usize) -> Result<BeforeNorm> {
        self.norm.map(|(_, [outputs, parts])| memory.tensors(rows, [outputs, 2 * parts])).transpose().map(BeforeNorm)
    }

    /// For the gradient between the two.
    pub fn gradient_buffer(self, memory: &mut Memory, rows: usize) -> Result<Option<Tensor>> {
        self.norm.map(|(_, [outputs, _])| memory.tensor(rows, outputs)).transpose()
    }

    pub fn forward(self, cx: &mut Context, out: &mut Tensor, kept: &mut BeforeNorm, x: &Tensor) -> Result<()> {
        let Some(((norm, _), [before, stats])) = self.norm.zip(kept.0.as_mut()) else {
            return self.linear.forward(cx, out, x, Then::Nothing);
        };
        self.linear.forward(cx, before, x, Then::Nothing)?;
        norm.forward_with(cx, out, stats, before)
    }

    /// Ends a branch: `out = residual + dropout(norm(linear(x)))`.
    pub fn forward_onto(
        self,
        cx: &mut Context,
        (out, kept): (&mut Tensor, &mut BeforeNorm),
        x: &Tensor,
        residual: &Tensor,
        site: Site,
    ) -> Result<()> {
        if self.norm.is_none() {
            return self.linear.forward_onto(cx, out, x, residual, site);
        }
        self.forward(cx, out, kept, x)?;
        match cx.mask(site) {
            Some(mask) => cx.dropout(out, mask, Some(residual)),
            None => cx.backend.add_scaled(out, residual, 1.0),
        }
    }

    pub fn backward(
        self,
        cx: &mut Context,
        d_x: Output,
        d_out: &Tensor,
        x: &Tensor,
        (kept, d_before): (&BeforeNorm, &mut Option<Tensor>),
    ) -> Result<()> {
        let (Some((norm, _)), Some([before, stats]), Some(d_before)) = (self.norm, &kept.0, d_before) else {
            return self.linear.backward(cx, d_x, d_out, x, Then::Nothing);
        };
        norm.backward_with(cx, Output::overwrite(d_before), d_out, before, stats)?;
        self.linear.backward(cx, d_x, d_before, x, Then::Nothing)
    }
}
