//! Llama's block, forward and backward; also SmolLM2's and Qwen2's. It takes N rows and passes on M. C is the width,
//! F the MLP's width, Q the width of all queries, and K that of all keys, or of all values.

use super::batch::Capacity;
use super::block::{self, Blocks, Turn};
use super::context::{Context, Site};
use super::layers::{Attending, Attention, AttentionGradient, Linear, Norm, Normed};
use super::parameters::{Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{Memory, Output, Rotary, Tensor, Then};
use crate::formats::config::{Config, LlamaSettings};

#[derive(Clone)]
pub(super) struct Llama {
    config: Config,
    settings: LlamaSettings,
    blocks: Vec<Block>,
}

#[derive(Clone, Copy)]
struct Block {
    norm1: Norm,
    /// To queries, keys and values.
    projections: [Linear; 3],
    attention: Attention,
    attention_out: Linear,
    norm2: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

pub(super) struct Activations {
    /// With queries and keys turned by their positions.
    attending: Attending,
    middle: Tensor, // [M, C]: the residual stream between the two halves
    gate: Tensor,   // [M, F]
    up: Tensor,     // [M, F]
}

pub(super) struct Scratch {
    angles: Tensor,     // [positions, head_size]: cosines, then sines
    normed: Normed,     // [N, C]: either norm's output, which is cheaper to make again than to keep
    spare: Tensor,      // [M, C]: selected rows, or the stream's gradient after dropout
    parts: [Tensor; 3], // [M, Q], [N, K], [N, K]: before turning; backward, their gradients
    gated: Tensor,      // [M, F]; backward, it goes on to hold the gate's gradient
    d_narrow: Tensor,   // [N, C]
    d_wide: Tensor,     // [M, F]
    d_attention: AttentionGradient,
}

impl Blocks for Llama {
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
        let inputs = [cx.select(&mut s.spare, &s.normed.out)?, &s.normed.out, &s.normed.out];
        for (i, rotary) in self.rotaries(cx, &s.angles, false).into_iter().enumerate() {
            block.projections[i].forward(cx, &mut s.parts[i], inputs[i], Then::Nothing)?;
            cx.backend.rotary(a.attending.qkv.with_rows(x.rows()), &s.parts[i], rotary)?;
        }
        block.attention.forward(cx, &mut a.attending, cache)?;
        let x = cx.select(&mut s.spare, x)?;
        block.attention_out.forward_onto(cx, &mut a.middle, &a.attending.out, x, Site::AttentionBranch)?;

        block.norm2.forward(cx, &mut s.normed, &a.middle)?;
        block.gate.forward(cx, &mut a.gate, &s.normed.out, Then::Nothing)?;
        block.up.forward(cx, &mut a.up, &s.normed.out, Then::Nothing)?;
        let Some(out) = out else { return Ok(()) };
        cx.backend.swiglu(s.gated.with_rows(x.rows()), &a.gate, &a.up)?;
        block.down.forward_onto(cx, out, &s.gated, &a.middle, Site::MlpBranch)
    }

    fn backward(&self, cx: &mut Context, Turn { x, a, s }: Turn<Self>, d_stream: &mut Tensor) -> Result<()> {
        let (block, Scratch { angles, normed, spare, parts, gated, d_narrow, d_wide, d_attention }) =
            (self.blocks[cx.layer], s);

        let d_mlp = cx.masked(spare, d_stream, Site::MlpBranch)?;
        cx.backend.swiglu(gated.with_rows(d_mlp.rows()), &a.gate, &a.up)?; // cheaper to make again than to keep
        block.down.backward(cx, Output::overwrite(d_wide), d_mlp, gated, Then::Nothing)?;
        if block.down.is_lowest(cx) {
            return Ok(());
        }
        let d_gate = gated;
        cx.backend.swiglu_backward(d_gate, d_wide, &a.gate, &a.up)?;
        block.norm2.forward(cx, normed, &a.middle)?;
        block.up.backward(cx, Output::overwrite(d_narrow), d_wide, &normed.out, Then::Nothing)?;
        block.gate.backward(cx, Output::add_to(d_narrow), d_gate, &normed.out, Then::Nothing)?;
        if block.gate.is_lowest(cx) {
            return Ok(());
        }
        block.norm2.backward(cx, Output::add_to(d_stream), d_narrow, &a.middle, normed)?;

        let (d_branch, d_attended) = (cx.masked(spare, d_stream, Site::AttentionBranch)?, &mut parts[0]);
        block.attention_out.backward(cx, Output::overwrite(d_attended), d_branch, &a.attending.out, Then::Nothing)?;
        if block.attention_out.is_lowest(cx) {
            return Ok(());
        }
        block.attention.backward(cx, d_attention, d_attended, &a.attending)?;
        for (d_part, rotary) in parts.iter_mut().zip(self.rotaries(cx, angles, true)) {
            cx.backend.rotary(
                d_part.with_rows(rotary.rows.unwrap_or(rotary.positions).len()),
                &d_attention.d_qkv,
                rotary,
            )?;
        }
        let ([query, key, value], [d_q, d_k, d_v]) = (block.projections, parts);
        block.norm1.forward(cx, normed, x)?;
        let asking = cx.select(spare, &normed.out)?;
        query.backward(cx, Output::overwrite(d_narrow), d_q, asking, Then::Nothing)?;
        if !query.is_lowest(cx) {
            cx.deselect(spare, d_narrow)?;
        }
        key.backward(cx, Output::add_to(d_narrow), d_k, &normed.out, Then::Nothing)?;
        value.backward(cx, Output::add_to(d_narrow), d_v, &normed.out, Then::Nothing)?;
        if query.is_lowest(cx) {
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
        let [middle, gate, up] = memory.tensors(rows, [c, f, f])?;
        Ok(Activations { attending: self.blocks[0].attention.buffers(memory, rows)?, middle, gate, up })
    }

    fn scratch(&self, memory: &mut Memory, capacity: Capacity) -> Result<Scratch> {
        let (Config { width: c, mlp_width: f, head_size, .. }, [q, k]) = (self.config.clone(), widths(&self.config));
        // In f32, as transformers has them: the models were trained with that rounding.
        let rates: Vec<_> =
            self.settings.frequencies(head_size).map(|(frequency, divisor)| (frequency / divisor) as f32).collect();
        let angles = memory.table(capacity.positions, head_size, |position, col| {
            [f32::cos, f32::sin][col / rates.len()](position as f32 * rates[col % rates.len()])
        })?;
        let ([spare, gated], parts) =
            (memory.tensors(capacity.rows, [c, f])?, memory.tensors(capacity.rows, [q, k, k])?);
        let [d_narrow, d_wide] = memory.tensors(capacity.backward_rows(), [c, f])?;
        let (normed, d_attention) =
            (Normed::new(memory, capacity.rows, c)?, self.blocks[0].attention.gradient_buffers(memory, capacity)?);
        Ok(Scratch { angles, normed, spare, parts, gated, d_narrow, d_wide, d_attention })
    }
}

/// Q and K.
fn widths(config: &Config) -> [usize; 2] {
    [config.heads, config.kv_heads].map(|heads| heads * config.head_size)
}

impl Llama {
    /// Adds the blocks' parameters to `list`.
    pub fn new(list: &mut ParameterList, config: &Config, settings: LlamaSettings) -> Self {
        let (Config { width: c, mlp_width: f, layers, epsilon, init_deviation, .. }, [q, k]) =
            (config.clone(), widths(config));
        let LlamaSettings { is_qwen, attention_bias, mlp_bias, .. } = settings;
        let block = |layer| {
            let name = |part| format!("model.layers.{layer}.{part}");
            let linear = |list: &mut _, part, shape, bias| {
                Linear::new(list, &name(part), shape, Layout::Matrix, init_deviation, bias)
            };
            let projections = [("self_attn.q_proj", q), ("self_attn.k_proj", k), ("self_attn.v_proj", k)];
            let norm1 = Norm::new(list, &name("input_layernorm"), c, epsilon, false);
            let projections =
                projections.map(|(part, outputs)| linear(list, part, (outputs, c), attention_bias || is_qwen));
            let attention_out = linear(list, "self_attn.o_proj", (c, q), attention_bias);
            let norm2 = Norm::new(list, &name("post_attention_layernorm"), c, epsilon, false);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| linear(list, part, (f, c), mlp_bias));
            Block {
                norm1,
                projections: projections.map(|projection| projection.beside(projections[0])),
                attention: Attention::new(config, 1.0 / (config.head_size as f32).sqrt()),
                attention_out,
                norm2,
                gate,
                up: up.beside(gate),
                down: linear(list, "mlp.down_proj", (c, f), mlp_bias),
            }
        };
        Self { config: config.clone(), settings, blocks: (0..layers).map(block).collect() }
    }

    /// Where queries, keys and values lie in `qkv`. Only the selection has queries, and values are not turned.
    fn rotaries<'a, 'c: 'a>(&self, cx: &Context<'c>, angles: &'a Tensor, backward: bool) -> [Rotary<'a>; 3] {
        let ([q, k], positions) = (widths(&self.config), &cx.batch.positions);
        [(0..q, Some(angles), cx.selection), (q..q + k, Some(angles), None), (q + k..q + 2 * k, None, None)]
            .map(|(columns, angles, rows)| Rotary { columns, angles, positions, rows, backward })
    }
}

impl block::Activations for Activations {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        self.attending.each().into_iter().chain([
            (&mut self.middle, false),
            (&mut self.gate, true),
            (&mut self.up, true),
        ])
    }
}
