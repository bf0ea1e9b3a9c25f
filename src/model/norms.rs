//! Norms: before a layer, or after one. Each backward is beside its forward.

use super::context::{Context, Site};
use super::layers::{Linear, add_bias};
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{self, Memory, NormGradients, Output, Rotary, Tensor, Then};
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
        let (backend, norm) = (cx.backend, self.parameters(cx));
        let [d_weight, d_bias] = cx.gradients([Some(self.weight), self.bias]);
        backend.norm_backward(NormGradients { d_x: d_x.with_rows(x.rows()), d_weight, d_bias }, d_out, x, stats, norm)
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
    /// For the results of layers that run together, or for their gradients: one for each that has a norm.
    pub fn between<const N: usize>(layers: [Self; N], memory: &mut Memory, rows: usize) -> Result<[Option<Tensor>; N]> {
        let widths = layers.map(|layer| layer.norm.map_or(0, |(_, [outputs, _])| outputs));
        if widths == [0; N] {
            return Ok([const { None }; N]);
        }
        Ok(memory.together(widths.map(|cols| (rows, cols)))?.map(|tensor| Some(tensor).filter(|it| it.cols() > 0)))
    }

    pub fn buffers<const N: usize>(layers: [Self; N], memory: &mut Memory, rows: usize) -> Result<[BeforeNorm; N]> {
        let mut all = [const { BeforeNorm(None) }; N];
        for ((kept, before), layer) in all.iter_mut().zip(Self::between(layers, memory, rows)?).zip(layers) {
            if let Some((before, (_, [_, parts]))) = before.zip(layer.norm) {
                kept.0 = Some([before, memory.tensor(rows, 2 * parts)?]);
            }
        }
        Ok(all)
    }

    /// Queries, keys and values, by way of `parts` to their places in `qkv`.
    pub fn project(
        layers: [Self; 3],
        cx: &mut Context,
        (qkv, parts, kept): (&mut Tensor, &mut [Tensor; 3], &mut [BeforeNorm; 3]),
        inputs: [&Tensor; 3],
        [turn_q, turn_k, turn_v]: [Rotary; 3],
    ) -> Result<()> {
        parts.iter_mut().zip(inputs).for_each(|(part, x)| _ = part.with_rows(x.rows()));
        let (backend, products) = (cx.backend, Linear::products(layers.map(|layer| layer.linear), cx, inputs)?);
        if layers.iter().all(|layer| layer.norm.is_none()) {
            let ([q, k, v], [of_q, of_k, of_v]) = (parts, products);
            return backend.turned_matmuls(qkv, [(q, of_q, turn_q), (k, of_k, turn_k), (v, of_v, turn_v)]);
        }
        let outs = parts.iter_mut().zip(kept.iter_mut()).map(|(part, kept)| match &mut kept.0 {
            Some([before, _]) => Output::overwrite(before.with_rows(part.rows())),
            None => Output::overwrite(part),
        });
        backend.matmuls(&mut outs.zip(products))?;
        for ((layer, part), kept) in layers.into_iter().zip(parts.iter_mut()).zip(kept) {
            if let Some(((norm, _), [before, stats])) = layer.norm.zip(kept.0.as_mut()) {
                norm.forward_with(cx, part, stats, before)?;
            }
        }
        backend.rotary(qkv, [(&parts[0], turn_q), (&parts[1], turn_k), (&parts[2], turn_v)])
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

    /// The gradient of the linear layer's own result: `d_out` itself or, through a norm, in `d_before`.
    pub fn norm_backward<'t>(
        self,
        cx: &mut Context,
        d_out: &'t Tensor,
        kept: &BeforeNorm,
        d_before: &'t mut Option<Tensor>,
    ) -> Result<&'t Tensor> {
        let (Some((norm, _)), Some([before, stats]), Some(d_before)) = (self.norm, &kept.0, d_before) else {
            return Ok(d_out);
        };
        norm.backward_with(cx, Output::overwrite(d_before), d_out, before, stats).map(|()| &*d_before)
    }
}
