//! GPT-2's block, forward and backward. It takes N rows and passes on M. C is the width, and F the MLP's width.

use super::batch::Capacity;
use super::block::{self, Blocks, Turn};
use super::context::{Context, Site};
use super::layers::{Attending, Attention, AttentionGradient, Linear};
use super::norms::{Norm, Normed};
use super::parameters::{Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{Memory, Output, Tensor, Then};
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
    attention: Attention,
    attention_out: Linear,
    norm2: Norm,
    up: Linear,
    down: Linear,
}

pub(super) struct Activations {
    attending: Attending,
    middle: Tensor,      // [M, C]: the residual stream between the two halves
    before_gelu: Tensor, // [M, F]
    after_gelu: Tensor,  // [M, F]
}

pub(super) struct Scratch {
    normed: Normed,   // [N, C]: either norm's output, which is cheaper to make again than to keep
    spare: Tensor,    // [M, C]: selected rows, or the stream's gradient after dropout
    d_narrow: Tensor, // [N, C]
    d_wide: Tensor,   // [M, F]
    d_attention: AttentionGradient,
}

impl Blocks for Gpt2 {
    type Activations = Activations;
    type Scratch = Scratch;

    /// `middle = x + attention(norm1(x))`, then `out = middle + mlp(norm2(middle))`.
    fn forward(
        &self,
        cx: &mut Context,
        Turn { x, a, s }: Turn<Self>,
        out: Option<&mut Tensor>,
        cache: Option<&mut Tensor>,
    ) -> Result<()> {
        let block = self.blocks[cx.layer];
        block.norm1.forward(cx, &mut s.normed, x)?;
        block.qkv.forward(cx, &mut a.attending.qkv, &s.normed.out, Then::Nothing)?;
        block.attention.forward(cx, &mut a.attending, cache)?;
        let x = cx.select(&mut s.spare, x)?;
        block.attention_out.forward_onto(cx, &mut a.middle, &a.attending.out, x, Site::AttentionBranch)?;

        block.norm2.forward(cx, &mut s.normed, &a.middle)?;
        let gelu = Then::Activate(self.settings.activation, cx.trains.then(|| a.before_gelu.with_rows(x.rows())));
        block.up.forward(cx, &mut a.after_gelu, &s.normed.out, gelu)?;
        let Some(out) = out else { return Ok(()) };
        block.down.forward_onto(cx, out, &a.after_gelu, &a.middle, Site::MlpBranch)
    }

    fn backward(&self, cx: &mut Context, Turn { x, a, s }: Turn<Self>, d_stream: &mut Tensor) -> Result<()> {
        let (block, Scratch { normed, spare, d_narrow, d_wide, d_attention }) = (self.blocks[cx.layer], s);

        let d_mlp = cx.masked(spare, d_stream, Site::MlpBranch)?;
        let gelu = Then::Slope(self.settings.activation, &a.before_gelu);
        block.down.backward(cx, Output::overwrite(d_wide), d_mlp, &a.after_gelu, gelu)?;
        if block.down.is_lowest(cx) {
            return Ok(());
        }
        block.norm2.forward(cx, normed, &a.middle)?;
        block.up.backward(cx, Output::overwrite(d_narrow), d_wide, &normed.out, Then::Nothing)?;
        if block.up.is_lowest(cx) {
            return Ok(());
        }
        block.norm2.backward(cx, Output::add_to(d_stream), d_narrow, &a.middle, normed)?;

        let d_branch = cx.masked(spare, d_stream, Site::AttentionBranch)?;
        block.attention_out.backward(cx, Output::overwrite(d_narrow), d_branch, &a.attending.out, Then::Nothing)?;
        if block.attention_out.is_lowest(cx) {
            return Ok(());
        }
        block.attention.backward(cx, d_attention, d_narrow, &a.attending)?;
        block.norm1.forward(cx, normed, x)?;
        block.qkv.backward(cx, Output::overwrite(d_narrow), &d_attention.d_qkv, &normed.out, Then::Nothing)?;
        if block.qkv.is_lowest(cx) {
            return Ok(());
        }
        cx.deselect(spare, d_stream)?;
        block.norm1.backward(cx, Output::add_to(d_stream), d_narrow, x, normed)
    }

    fn landmarks(&self, layer: usize) -> [ParameterId; 2] {
        [self.blocks[layer].norm1.weight, self.blocks[layer].attention_out.weight]
    }

    fn activations(&self, memory: &mut Memory, rows: usize) -> Result<Activations> {
        let Config { width: c, mlp_width: f, .. } = self.config;
        let [middle, before_gelu, after_gelu] = memory.tensors(rows, [c, f, f])?;
        Ok(Activations { attending: self.blocks[0].attention.buffers(memory, rows)?, middle, before_gelu, after_gelu })
    }

    fn scratch(&self, memory: &mut Memory, capacity: Capacity) -> Result<Scratch> {
        let Config { width: c, mlp_width: f, .. } = self.config;
        let (normed, spare) = (Normed::new(memory, capacity.rows, c)?, memory.tensor(capacity.rows, c)?);
        let [d_narrow, d_wide] = memory.tensors(capacity.backward_rows(), [c, f])?;
        let d_attention = self.blocks[0].attention.gradient_buffers(memory, capacity)?;
        Ok(Scratch { normed, spare, d_narrow, d_wide, d_attention })
    }
}

impl Gpt2 {
    /// Adds the blocks' parameters to `list`.
    pub fn new(list: &mut ParameterList, config: &Config, settings: Gpt2Settings) -> Self {
        let Config { width: c, mlp_width: f, layers, init_deviation: deviation, .. } = *config;
        // Each block adds to the residual stream twice; this keeps its variance from growing with depth.
        let residual_deviation = deviation / (2.0 * layers as f32).sqrt();
        let by_head_size = if settings.scale_by_head_size { (config.head_size as f32).sqrt() } else { 1.0 };
        let block = |layer| {
            let by_layer = if settings.scale_by_layer { (layer + 1) as f32 } else { 1.0 };
            let name = |part| format!("transformer.h.{layer}.{part}");
            let linear = |list: &mut _, part, shape, deviation| {
                Linear::new(list, &name(part), shape, Layout::Transposed, deviation, true)
            };
            Block {
                norm1: Norm::new(list, &name("ln_1"), c, config),
                qkv: linear(list, "attn.c_attn", (3 * c, c), deviation),
                attention: Attention::new(config, 1.0 / (by_head_size * by_layer), None),
                attention_out: linear(list, "attn.c_proj", (c, c), residual_deviation),
                norm2: Norm::new(list, &name("ln_2"), c, config),
                up: linear(list, "mlp.c_fc", (f, c), deviation),
                down: linear(list, "mlp.c_proj", (c, f), residual_deviation),
            }
        };
        Self { config: config.clone(), settings, blocks: (0..layers).map(block).collect() }
    }
}

impl block::Activations for Activations {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        let others = [(&mut self.middle, false), (&mut self.before_gelu, true), (&mut self.after_gelu, true)];
        self.attending.each().into_iter().chain(others)
    }
}
