//! GPT-2's block, forward and backward. N is the number of tokens, C the width, F the MLP's width and H the heads.

use super::layers::{Linear, Norm, Normed};
use super::network::{Blocks, Buffers, Context, Site, Turn};
use super::parameters::{Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{AttentionShape, Memory, Output, Tensor, Then};
use crate::formats::config::{Config, Gpt2Settings};

#[derive(Clone)]
pub(super) struct Gpt2 {
    config: Config,
    settings: Gpt2Settings,
    blocks: Vec<Block>,
}

#[derive(Clone, Copy)]
struct Block {
    norm1: Norm,
    qkv: Linear,
    attention_out: Linear,
    norm2: Norm,
    up: Linear,
    down: Linear,
}

pub(super) struct Activations {
    qkv: Tensor,         // [N, 3C]
    attended: Tensor,    // [N, C]
    log_sums: Tensor,    // [N, H]
    middle: Tensor,      // [N, C]: the residual stream between the two halves
    before_gelu: Tensor, // [N, F]
    after_gelu: Tensor,  // [N, F]
}

pub(super) struct Scratch {
    normed: Normed,   // [N, C]: either norm's output, which is cheaper to make again than to keep
    d_narrow: Tensor, // [N, C]
    d_masked: Tensor, // [N, C]: the stream's gradient after dropout
    d_qkv: Tensor,    // [N, 3C]
    d_wide: Tensor,   // [N, F]
}

impl Blocks for Gpt2 {
    type Activations = Activations;
    type Scratch = Scratch;

    /// `middle = x + attention(norm1(x))`, then `out = middle + mlp(norm2(middle))`.
    fn forward(
        &self,
        cx: &mut Context,
        Turn { layer, x, a, s }: Turn<Self>,
        out: Option<&mut Tensor>,
        cache: Option<&mut Tensor>,
    ) -> Result<()> {
        let block = self.blocks[layer];
        block.norm1.forward(cx, &mut s.normed, x)?;
        block.qkv.forward(cx, &mut a.qkv, &s.normed.out, Then::Nothing)?;
        cx.backend.attention(&mut a.attended, &mut a.log_sums, &a.qkv, cache, self.attention_shape(cx, layer))?;
        block.attention_out.forward(
            cx,
            &mut a.middle,
            &a.attended,
            Then::AddTo(x, cx.mask(layer, Site::AttentionBranch)),
        )?;

        block.norm2.forward(cx, &mut s.normed, &a.middle)?;
        let gelu = Then::Activate(self.settings.activation, cx.gradients.is_some().then_some(&mut a.before_gelu));
        block.up.forward(cx, &mut a.after_gelu, &s.normed.out, gelu)?;
        let Some(out) = out else { return Ok(()) };
        block.down.forward(cx, out, &a.after_gelu, Then::AddTo(&a.middle, cx.mask(layer, Site::MlpBranch)))
    }

    fn backward(&self, cx: &mut Context, Turn { layer, x, a, s }: Turn<Self>, d_stream: &mut Tensor) -> Result<()> {
        let (block, Scratch { normed, d_narrow, d_masked, d_qkv, d_wide }) = (self.blocks[layer], s);

        let d_mlp = cx.masked(d_masked, d_stream, layer, Site::MlpBranch)?;
        let gelu = Then::Slope(self.settings.activation, &a.before_gelu);
        block.down.backward(cx, Output::overwrite(d_wide), d_mlp, &a.after_gelu, gelu)?;
        block.norm2.forward(cx, normed, &a.middle)?;
        block.up.backward(cx, Output::overwrite(d_narrow), d_wide, &normed.out, Then::Nothing)?;
        block.norm2.backward(cx, Output::add_to(d_stream), d_narrow, &a.middle, normed)?;

        let d_attention = cx.masked(d_masked, d_stream, layer, Site::AttentionBranch)?;
        block.attention_out.backward(cx, Output::overwrite(d_narrow), d_attention, &a.attended, Then::Nothing)?;
        cx.backend.attention_backward(
            d_qkv,
            d_narrow,
            &a.attended,
            &a.log_sums,
            &a.qkv,
            self.attention_shape(cx, layer),
        )?;
        block.norm1.forward(cx, normed, x)?;
        block.qkv.backward(cx, Output::overwrite(d_narrow), d_qkv, &normed.out, Then::Nothing)?;
        block.norm1.backward(cx, Output::add_to(d_stream), d_narrow, x, normed)
    }

    fn first_parameter(&self, layer: usize) -> ParameterId {
        self.blocks[layer].norm1.weight
    }

    fn activations(&self, memory: &mut Memory, tokens: usize) -> Result<Activations> {
        let Config { width: c, mlp_width: f, heads, .. } = self.config;
        let [qkv, attended, log_sums, middle, before_gelu, after_gelu] =
            memory.tensors(tokens, [3 * c, c, heads, c, f, f])?;
        Ok(Activations { qkv, attended, log_sums, middle, before_gelu, after_gelu })
    }

    fn scratch(&self, memory: &mut Memory, tokens: usize, backward_tokens: usize) -> Result<Scratch> {
        let Config { width: c, mlp_width: f, .. } = self.config;
        let [d_narrow, d_masked, d_qkv, d_wide] = memory.tensors(backward_tokens, [c, c, 3 * c, f])?;
        Ok(Scratch { normed: Normed::new(memory, tokens, c)?, d_narrow, d_masked, d_qkv, d_wide })
    }
}

impl Gpt2 {
    /// Adds the blocks' parameters to `list`.
    pub fn new(list: &mut ParameterList, config: &Config, settings: Gpt2Settings) -> Self {
        let Config { width: c, mlp_width: f, layers, epsilon, init_deviation: deviation, .. } = *config;
        // Each block adds to the residual stream twice; this keeps its variance from growing with depth.
        let residual_deviation = deviation / (2.0 * layers as f32).sqrt();
        let block = |layer| {
            let name = |part| format!("transformer.h.{layer}.{part}");
            let linear = |list: &mut _, part, shape, deviation| {
                Linear::new(list, &name(part), shape, Layout::Transposed, deviation, true)
            };
            Block {
                norm1: Norm::new(list, &name("ln_1"), c, epsilon, true),
                qkv: linear(list, "attn.c_attn", (3 * c, c), deviation),
                attention_out: linear(list, "attn.c_proj", (c, c), residual_deviation),
                norm2: Norm::new(list, &name("ln_2"), c, epsilon, true),
                up: linear(list, "mlp.c_fc", (f, c), deviation),
                down: linear(list, "mlp.c_proj", (c, f), residual_deviation),
            }
        };
        Self { config: config.clone(), settings, blocks: (0..layers).map(block).collect() }
    }

    fn attention_shape(&self, cx: &Context, layer: usize) -> AttentionShape {
        let by_head_size = if self.settings.scale_by_head_size { (self.config.head_size as f32).sqrt() } else { 1.0 };
        let by_layer = if self.settings.scale_by_layer { (layer + 1) as f32 } else { 1.0 };
        cx.attention_shape(&self.config, layer, 1.0 / (by_head_size * by_layer))
    }
}

impl Buffers for Activations {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        let narrow = [&mut self.qkv, &mut self.before_gelu, &mut self.after_gelu].map(|tensor| (tensor, true));
        let exact = [&mut self.attended, &mut self.log_sums, &mut self.middle].map(|tensor| (tensor, false));
        narrow.into_iter().chain(exact)
    }
}

impl Buffers for Scratch {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        [&mut self.d_narrow, &mut self.d_masked, &mut self.d_qkv, &mut self.d_wide]
            .into_iter()
            .map(|tensor| (tensor, false))
            .chain(self.normed.each())
    }
}
