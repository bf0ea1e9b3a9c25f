//! The Llama family's block, forward and backward: Llama's, SmolLM's, Qwen's and Gemma's differ only in its settings.
//! It takes N rows and passes on M. C is the width, F the MLP's width, Q the width of all queries, and K that of all
//! keys, or of all values.

use super::batch::{Capacity, window_of};
use super::block::{self, Blocks, Turn};
use super::context::{Context, Site};
use super::layers::{Attending, Attention, AttentionGradient, Linear};
use super::norms::{BeforeNorm, Norm, Normed, NormedLinear};
use super::parameters::{Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{Memory, Output, Rotary, Tensor, Then};
use crate::formats::config::{Config, LayerSettings, LlamaSettings, Rope};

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
    projections: [NormedLinear; 3],
    attention: Attention,
    attention_out: NormedLinear,
    norm2: Norm,
    gate: Linear,
    up: Linear,
    down: NormedLinear,
}

pub(super) struct Activations {
    projected: [BeforeNorm; 3],
    /// With queries and keys turned by their positions.
    attending: Attending,
    middle: Tensor, // [M, C]: the residual stream between the two halves
    gate: Tensor,   // [M, F]
    up: Tensor,     // [M, F]
    /// Of attention, and of the MLP.
    branches: [BeforeNorm; 2],
}

pub(super) struct Scratch {
    angles: Vec<Tensor>, // [positions, head_size]: cosines, then sines; last, any for layers that slide
    normed: Normed,      // [N, C]: either norm's output, which is cheaper to make again than to keep
    spare: Tensor,       // [M, C]: selected rows, or the stream's gradient after dropout
    parts: [Tensor; 3],  // [M, Q], [N, K], [N, K]: before turning; backward, their gradients
    gated: Tensor,       // [M, F]; backward, it goes on to hold the gate's gradient
    d_narrow: Tensor,    // [N, C]
    d_wide: Tensor,      // [M, F]
    d_attention: AttentionGradient,
    d_projected: [Option<Tensor>; 3],
    d_branch: Option<Tensor>,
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
        let (qkv, rotaries) = (a.attending.qkv.with_rows(x.rows()), self.rotaries(cx, &s.angles));
        NormedLinear::project(block.projections, cx, (qkv, &mut s.parts, &mut a.projected), inputs, rotaries)?;
        block.attention.forward(cx, &mut a.attending, cache)?;
        let x = cx.select(&mut s.spare, x)?;
        block.attention_out.forward_onto(
            cx,
            (&mut a.middle, &mut a.branches[0]),
            &a.attending.out,
            x,
            Site::AttentionBranch,
        )?;

        block.norm2.forward(cx, &mut s.normed, &a.middle)?;
        let [gate, up, gated] = [&mut a.gate, &mut a.up, &mut s.gated].map(|tensor| tensor.with_rows(x.rows()));
        let (backend, [of_gate, of_up]) =
            (cx.backend, Linear::products([block.gate, block.up], cx, [&s.normed.out; 2])?);
        // The backward pass needs the MLP's result only for a norm.
        if out.is_none() && block.down.norm.is_none() {
            return backend.matmuls(&mut [gate, up].map(Output::overwrite).into_iter().zip([of_gate, of_up]));
        }
        backend.gated_matmuls(gated, self.settings.gate, [(gate, of_gate), (up, of_up)])?;
        let out = out.unwrap_or(&mut s.normed.out);
        block.down.forward_onto(cx, (out, &mut a.branches[1]), &s.gated, &a.middle, Site::MlpBranch)
    }

    fn backward(&self, cx: &mut Context, Turn { x, a, s }: Turn<Self>, d_stream: &mut Tensor) -> Result<()> {
        let (
            block,
            Scratch { angles, normed, spare, parts, gated, d_narrow, d_wide, d_attention, d_projected, d_branch },
        ) = (self.blocks[cx.layer], s);

        let d_mlp = cx.masked(spare, d_stream, Site::MlpBranch)?;
        let d_mlp = block.down.norm_backward(cx, d_mlp, &a.branches[1], d_branch)?;
        // Cheaper to make again than to keep.
        cx.backend.gated(gated.with_rows(d_mlp.rows()), self.settings.gate, &a.gate, &a.up)?;
        block.down.linear.backward(cx, Output::overwrite(d_wide), d_mlp, gated, Then::Nothing)?;
        if block.down.linear.is_lowest(cx) {
            return Ok(());
        }
        let d_gate = gated;
        cx.backend.gated_backward(d_gate, d_wide, self.settings.gate, &a.gate, &a.up)?;
        block.norm2.forward(cx, normed, &a.middle)?;
        Linear::parameters_backward([block.gate, block.up], cx, [d_gate, d_wide], [&normed.out; 2])?;
        if block.gate.is_lowest(cx) {
            return Ok(());
        }
        Linear::sum_input_gradients(cx, Output::overwrite(d_narrow), [(block.up, d_wide), (block.gate, d_gate)])?;
        block.norm2.backward(cx, Output::add_to(d_stream), d_narrow, &a.middle, normed)?;

        let (d_out, d_attended) = (cx.masked(spare, d_stream, Site::AttentionBranch)?, &mut parts[0]);
        let d_out = block.attention_out.norm_backward(cx, d_out, &a.branches[0], d_branch)?;
        block.attention_out.linear.backward(
            cx,
            Output::overwrite(d_attended),
            d_out,
            &a.attending.out,
            Then::Nothing,
        )?;
        if block.attention_out.linear.is_lowest(cx) {
            return Ok(());
        }
        block.attention.backward(cx, d_attention, d_attended, &a.attending)?;
        let ([d_q, d_k, d_v], [turn_q, turn_k, turn_v]) = (parts, self.rotaries(cx, angles));
        let (d_q, [d_k, d_v]) = (d_q.with_rows(cx.output_rows()), [d_k, d_v].map(|d_part| d_part.with_rows(x.rows())));
        cx.backend.rotary_backward([(d_q, turn_q), (d_k, turn_k), (d_v, turn_v)], &d_attention.d_qkv)?;
        let mut d_parts = [&*d_q, d_k, d_v];
        for (i, d_before) in d_projected.iter_mut().enumerate() {
            d_parts[i] = block.projections[i].norm_backward(cx, d_parts[i], &a.projected[i], d_before)?;
        }
        block.norm1.forward(cx, normed, x)?;
        let (layers, asking) = (block.projections.map(|projection| projection.linear), cx.select(spare, &normed.out)?);
        Linear::parameters_backward(layers, cx, d_parts, [asking, &normed.out, &normed.out])?;
        if layers[0].is_lowest(cx) {
            return Ok(());
        }
        let [query, key, value] = [0, 1, 2].map(|i| (layers[i], d_parts[i]));
        if cx.selection.is_some() {
            Linear::sum_input_gradients(cx, Output::overwrite(d_narrow), [query])?;
            cx.deselect(spare, d_narrow)?;
            Linear::sum_input_gradients(cx, Output::add_to(d_narrow), [key, value])?;
        } else {
            Linear::sum_input_gradients(cx, Output::overwrite(d_narrow), [query, key, value])?;
        }
        cx.deselect(spare, d_stream)?;
        block.norm1.backward(cx, Output::add_to(d_stream), d_narrow, x, normed)
    }

    fn landmarks(&self, layer: usize) -> [ParameterId; 2] {
        [self.blocks[layer].norm1.weight, self.blocks[layer].attention_out.linear.weight]
    }

    fn activations(&self, memory: &mut Memory, rows: usize) -> Result<Activations> {
        let Config { width: c, mlp_width: f, .. } = self.config;
        let (middle, [gate, up]) = (memory.tensor(rows, c)?, memory.together([(rows, f); 2])?);
        let Block { projections, attention, attention_out, down, .. } = self.blocks[0];
        let projected = NormedLinear::buffers(projections, memory, rows)?;
        let branches = NormedLinear::buffers([attention_out, down], memory, rows)?;
        Ok(Activations { projected, attending: attention.buffers(memory, rows)?, middle, gate, up, branches })
    }

    fn scratch(&self, memory: &mut Memory, capacity: Capacity) -> Result<Scratch> {
        let (Config { width: c, mlp_width: f, head_size, .. }, [q, k]) = (self.config.clone(), widths(&self.config));
        let angles_of = |rope: &Rope| {
            // In f32, as transformers has them: the models were trained with that rounding.
            let rates: Vec<_> =
                rope.frequencies(head_size).map(|(frequency, divisor)| (frequency / divisor) as f32).collect();
            memory.table(capacity.positions, head_size, |position, col| {
                [f32::cos, f32::sin][col / rates.len()](position as f32 * rates[col % rates.len()])
            })
        };
        let angles =
            self.settings.ropes.chunk_by(Rope::eq).map(|same| &same[0]).map(angles_of).collect::<Result<_>>()?;
        let (block, rows, backward_rows) = (self.blocks[0], capacity.rows, capacity.backward_rows());
        let (spare, parts) = (memory.tensor(rows, c)?, memory.together([(rows, q), (rows, k), (rows, k)])?);
        let (d_narrow, [gated, d_wide]) =
            (memory.tensor(backward_rows, c)?, memory.together([(rows, f), (backward_rows, f)])?);
        let (normed, d_attention) =
            (Normed::new(memory, capacity.rows, c)?, block.attention.gradient_buffers(memory, capacity)?);
        let d_projected = NormedLinear::between(block.projections, memory, backward_rows)?;
        let [d_branch] = NormedLinear::between([block.down], memory, backward_rows)?;
        Ok(Scratch { angles, normed, spare, parts, gated, d_narrow, d_wide, d_attention, d_projected, d_branch })
    }
}

/// Q and K.
fn widths(config: &Config) -> [usize; 2] {
    [config.heads, config.kv_heads].map(|heads| heads * config.head_size)
}

impl Llama {
    /// Adds the blocks' parameters to `list`.
    pub fn new(list: &mut ParameterList, config: &Config, settings: &LlamaSettings) -> Self {
        let (&Config { width: c, mlp_width: f, head_size, init_deviation, .. }, [q, k]) = (config, widths(config));
        let &LlamaSettings { kind, attention_bias, mlp_bias, score_divisor, .. } = settings;
        let (head_norm, branch_norm) =
            (|name| kind.norms_heads().then_some((name, head_size)), |name| kind.norms_branches().then_some((name, c)));
        // Where the branches have no norms, Llama gives the name of attention's to the one before the MLP.
        let norm2_name = if kind.norms_branches() { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let block = |layer| {
            let name = |part| format!("model.layers.{layer}.{part}");
            let linear = |list: &mut _, part, shape, bias| {
                Linear::new(list, &name(part), shape, Layout::Matrix, init_deviation, bias)
            };
            let normed = |list: &mut _, part, shape @ (outputs, _), bias, norm: Option<(_, usize)>| NormedLinear {
                linear: linear(list, part, shape, bias),
                norm: norm
                    .map(|(part, width)| (Norm::new(list, &name(part), width, config), [outputs, outputs / width])),
            };
            let norm1 = Norm::new(list, &name("input_layernorm"), c, config);
            let projections = [
                ("self_attn.q_proj", q, head_norm("self_attn.q_norm")),
                ("self_attn.k_proj", k, head_norm("self_attn.k_norm")),
                ("self_attn.v_proj", k, None),
            ]
            .map(|(part, outputs, norm)| {
                normed(list, part, (outputs, c), attention_bias || kind.has_input_biases(), norm)
            });
            let attention_out =
                normed(list, "self_attn.o_proj", (c, q), attention_bias, branch_norm("post_attention_layernorm"));
            let norm2 = Norm::new(list, &name(norm2_name), c, config);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| linear(list, part, (f, c), mlp_bias));
            Block {
                norm1,
                projections: projections
                    .map(|one| NormedLinear { linear: one.linear.beside(projections[0].linear), ..one }),
                attention: Attention::new(config, 1.0 / (score_divisor as f32).sqrt(), window_of(config, layer)),
                attention_out,
                norm2,
                gate,
                up: up.beside(gate),
                down: normed(list, "mlp.down_proj", (c, f), mlp_bias, branch_norm("post_feedforward_layernorm")),
            }
        };
        Self { config: config.clone(), settings: settings.clone(), blocks: (0..config.layers).map(block).collect() }
    }

    /// Where queries, keys and values lie in `qkv`. Only the selection has queries, and values are not turned.
    fn rotaries<'a, 'c: 'a>(&self, cx: &Context<'c>, angles: &'a [Tensor]) -> [Rotary<'a>; 3] {
        let ([q, k], positions) = (widths(&self.config), &cx.batch.positions);
        let LayerSettings { slides, turns } = self.settings.layers[cx.layer];
        let angles = if slides { angles.last() } else { angles.first() }.filter(|_| turns);
        [(0..q, angles, cx.selection), (q..q + k, angles, None), (q + k..q + 2 * k, None, None)]
            .map(|(columns, angles, rows)| Rotary { columns, angles, positions, rows })
    }
}

impl block::Activations for Activations {
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)> {
        let others = [(&mut self.middle, false), (&mut self.gate, true), (&mut self.up, true)];
        let before_norms = self.projected.iter_mut().chain(&mut self.branches).flat_map(BeforeNorm::each);
        self.attending.each().into_iter().chain(others).chain(before_norms)
    }
}
