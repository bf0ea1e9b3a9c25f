//! Llama's block, forward and backward; also SmolLM2's and Qwen2's. N is the number of tokens, C the width,
//! F the MLP's width, H the heads, Q the width of all queries, and K that of all keys, or of all values.

use super::layers::{Linear, Norm, Normed};
use super::network::{Blocks, Buffers, Context, Site, Turn};
use super::parameters::{Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{AttentionShape, Memory, Output, Rotary, Tensor, Then};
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
    attention_out: Linear,
    norm2: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

pub(super) struct Activations {
    qkv: Tensor,      // [N, Q + 2K], with queries and keys turned by their positions
    attended: Tensor, // [N, Q]
    log_sums: Tensor, // [N, H]
    middle: Tensor,   // [N, C]: the residual stream between the two halves
    gate: Tensor,     // [N, F]
    up: Tensor,       // [N, F]
}

pub(super) struct Scratch {
    /// [len, head_size], for the positions that `angles_for` names.
    angles: Tensor,
    angles_for: std::ops::Range<usize>,
    normed: Normed,     // [N, C]: either norm's output, which is cheaper to make again than to keep
    parts: [Tensor; 3], // [N, Q], [N, K], [N, K]: before turning; backward, their gradients
    gated: Tensor,      // [N, F]; backward, it goes on to hold the gate's gradient
    d_narrow: Tensor,   // [N, C]
    d_masked: Tensor,   // [N, C]: the stream's gradient after dropout
    d_qkv: Tensor,      // [N, Q + 2K]
    d_wide: Tensor,     // [N, F]
}

impl Blocks for Llama {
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
        for ((projection, part), rotary) in
            block.projections.iter().zip(&mut s.parts).zip(self.rotaries(&s.angles, false))
        {
            projection.forward(cx, part, &s.normed.out, Then::Nothing)?;
            cx.backend.rotary(&mut a.qkv, part, rotary)?;
        }
        cx.backend.attention(&mut a.attended, &mut a.log_sums, &a.qkv, cache, self.attention_shape(cx, layer))?;
        block.attention_out.forward(
            cx,
            &mut a.middle,
            &a.attended,
            Then::AddTo(x, cx.mask(layer, Site::AttentionBranch)),
        )?;

        block.norm2.forward(cx, &mut s.normed, &a.middle)?;
        block.gate.forward(cx, &mut a.gate, &s.normed.out, Then::Nothing)?;
        block.up.forward(cx, &mut a.up, &s.normed.out, Then::Nothing)?;
        let Some(out) = out else { return Ok(()) };
        cx.backend.swiglu(&mut s.gated, &a.gate, &a.up)?;
        block.down.forward(cx, out, &s.gated, Then::AddTo(&a.middle, cx.mask(layer, Site::MlpBranch)))
    }

    fn backward(&self, cx: &mut Context, Turn { layer, x, a, s }: Turn<Self>, d_stream: &mut Tensor) -> Result<()> {
        let block = self.blocks[layer];
        let Scratch { angles, normed, parts, gated, d_narrow, d_masked, d_qkv, d_wide, .. } = s;

        let d_mlp = cx.masked(d_masked, d_stream, layer, Site::MlpBranch)?;
        cx.backend.swiglu(gated, &a.gate, &a.up)?; // cheaper to make again than to keep
        block.down.backward(cx, Output::overwrite(d_wide), d_mlp, gated, Then::Nothing)?;
        let d_gate = gated;
        cx.backend.swiglu_backward(d_gate, d_wide, &a.gate, &a.up)?;
        block.norm2.forward(cx, normed, &a.middle)?;
        block.up.backward(cx, Output::overwrite(d_narrow), d_wide, &normed.out, Then::Nothing)?;
        block.gate.backward(cx, Output::add_to(d_narrow), d_gate, &normed.out, Then::Nothing)?;
        block.norm2.backward(cx, Output::add_to(d_stream), d_narrow, &a.middle, normed)?;

        let (d_attention, d_attended) = (cx.masked(d_masked, d_stream, layer, Site::AttentionBranch)?, &mut parts[0]);
        block.attention_out.backward(cx, Output::overwrite(d_attended), d_attention, &a.attended, Then::Nothing)?;
        cx.backend.attention_backward(
            d_qkv,
            d_attended,
            &a.attended,
            &a.log_sums,
            &a.qkv,
            self.attention_shape(cx, layer),
        )?;
        block.norm1.forward(cx, normed, x)?;
        for ((projection, d_part), rotary) in block.projections.iter().zip(parts).zip(self.rotaries(angles, true)) {
            let d_normed = Output { tensor: d_narrow, accumulate: rotary.columns.start > 0 };
            cx.backend.rotary(d_part, d_qkv, rotary)?;
            projection.backward(cx, d_normed, d_part, &normed.out, Then::Nothing)?;
        }
        block.norm1.backward(cx, Output::add_to(d_stream), d_narrow, x, normed)
    }

    /// Fills the table of angles, unless it already covers these positions.
    fn prepare(&self, cx: &Context, s: &mut Scratch) -> Result<()> {
        let positions = cx.past..cx.past + cx.len;
        if std::mem::replace(&mut s.angles_for, positions.clone()) == positions {
            return Ok(());
        }
        // In f32, as transformers has them: the models were trained with that rounding.
        let rates: Vec<_> = self
            .settings
            .frequencies(self.config.head_size)
            .map(|(frequency, divisor)| (frequency / divisor) as f32)
            .collect();
        let row = |position: usize| {
            [f32::cos, f32::sin]
                .into_iter()
                .flat_map(|f| rates.iter().map(move |rate| f(position as f32 * rate)))
                .collect::<Vec<_>>()
        };
        s.angles.set_rows(cx.len);
        cx.backend.write(&mut s.angles, 0, &positions.flat_map(row).collect::<Vec<_>>())
    }

    fn first_parameter(&self, layer: usize) -> ParameterId {
        self.blocks[layer].norm1.weight
    }

    fn activations(&self, memory: &mut Memory, tokens: usize) -> Result<Activations> {
        let (Config { width: c, mlp_width: f, heads, .. }, [q, k]) = (&self.config, widths(&self.config));
        let [qkv, attended, log_sums, middle, gate, up] = memory.tensors(tokens, [q + 2 * k, q, *heads, *c, *f, *f])?;
        Ok(Activations { qkv, attended, log_sums, middle, gate, up })
    }

    fn scratch(&self, memory: &mut Memory, tokens: usize, backward_tokens: usize) -> Result<Scratch> {
        let (c, f, [q, k]) = (self.config.width, self.config.mlp_width, widths(&self.config));
        let ([angles, gated], parts) =
            (memory.tensors(tokens, [self.config.head_size, f])?, memory.tensors(tokens, [q, k, k])?);
        let [d_narrow, d_masked, d_qkv, d_wide] = memory.tensors(backward_tokens, [c, c, q + 2 * k, f])?;
        let normed = Normed::new(memory, tokens, c)?;
        Ok(Scratch { angles, angles_for: 0..0, normed, parts, gated, d_narrow, d_masked, d_qkv, d_wide })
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
            Block {
                norm1: Norm::new(list, &name("input_layernorm"), c, epsilon, false),
                projections: projections
                    .map(|(part, outputs)| linear(list, part, (outputs, c), attention_bias || is_qwen)),
                attention_out: linear(list, "self_attn.o_proj", (c, q), attention_bias),
                norm2: Norm::new(list, &name("post_attention_layernorm"), c, epsilon, false),
                gate: linear(list, "mlp.gate_proj", (f, c), mlp_bias),
                up: linear(list, "mlp.up_proj", (f, c), mlp_bias),
                down: linear(list, "mlp.down_proj", (c, f), mlp_bias),
            }
        };
        Self { config: config.clone(), settings, blocks: (0..layers).map(block).collect() }
    }

    /// Where queries, keys and values lie in `qkv`. Values are not turned.
    fn rotaries<'a>(&self, angles: &'a Tensor, backward: bool) -> [Rotary<'a>; 3] {
        let [q, k] = widths(&self.config);
        [(0..q, Some(angles)), (q..q + k, Some(angles)), (q + k..q + 2 * k, None)].map(|(columns, angles)| Rotary {
            columns,
            angles,
            backward,
        })
    }

    fn attention_shape(&self, cx: &Context, layer: usize) -> AttentionShape {
        cx.attention_shape(&self.config, layer, 1.0 / (self.config.head_size as f32).sqrt())
    }
}

impl Buffers for Activations {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        let narrow = [&mut self.qkv, &mut self.gate, &mut self.up].map(|tensor| (tensor, true));
        let exact = [&mut self.attended, &mut self.log_sums, &mut self.middle].map(|tensor| (tensor, false));
        narrow.into_iter().chain(exact)
    }
}

impl Buffers for Scratch {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        let others = [&mut self.gated, &mut self.d_narrow, &mut self.d_masked, &mut self.d_qkv, &mut self.d_wide];
        self.parts.iter_mut().chain(others).map(|tensor| (tensor, false)).chain(self.normed.each())
    }
}
