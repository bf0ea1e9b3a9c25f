//! GPT-2, forward and backward. N = batch × len tokens, C is the width, F the MLP's width and H the heads.

use super::layers::{Embedding, LayerNorm, Linear, Normed};
use super::network::{Context, Network, Purpose};
use super::parameters::{Gradients, Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{AttentionShape, Dropout, Memory, Output, Tensor, Then};
use crate::formats::gpt2_config::Gpt2Config;

// The places where dropout acts.
const EMBEDDING: u64 = 0;
const ATTENTION_WEIGHTS: u64 = 1;
const ATTENTION_BRANCH: u64 = 2;
const MLP_BRANCH: u64 = 3;

#[derive(Clone)]
pub(crate) struct Gpt2 {
    pub config: Gpt2Config,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    final_norm: LayerNorm,
    /// [V, C]. It is the token table itself when they are tied.
    pub head: ParameterId,
}

#[derive(Clone, Copy)]
struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    attention_out: Linear,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
}

/// What a block computes on the way, and its backward pass reads.
struct Activations {
    norm1: Normed,               // [N, C]
    qkv: Tensor,                 // [N, 3C]
    attended: Tensor,            // [N, C]
    log_sums: Tensor,            // [N, H]
    middle: Tensor,              // [N, C]: the residual stream between the two halves
    norm2: Normed,               // [N, C]
    before_gelu: Option<Tensor>, // [N, F], when training
    after_gelu: Tensor,          // [N, F]
}

/// Gradients of activations. One set serves every block.
struct Backward {
    d_stream: Tensor, // [N, C]: of the residual stream
    d_narrow: Tensor, // [N, C]
    d_qkv: Tensor,    // [N, 3C]
    d_wide: Tensor,   // [N, F]
    d_masked: Tensor, // [N, C]: `d_stream` after dropout
}

struct Gpt2Network {
    model: Gpt2,
    /// The residual stream [N, C] before each block and after the last. Without a backward pass, two take turns.
    stream: Vec<Tensor>,
    /// One for each block, or one that they all share.
    activations: Vec<Activations>,
    /// Keys and values [context, 2C] for each block, when generating.
    caches: Vec<Tensor>,
    hidden: Normed,
    backward: Option<Backward>,
}

impl Network for Gpt2Network {
    fn forward(&mut self, cx: &Context) -> Result<()> {
        self.set_tokens(cx.batch * cx.len);
        let Self { model, stream, activations, caches, hidden, .. } = self;
        let (streams, sets) = (stream.len(), activations.len());

        let mask = cx.mask(0, EMBEDDING);
        let embedded = if mask.is_some() { &mut hidden.out } else { &mut stream[0] };
        model.tokens.forward(cx, Output::overwrite(embedded), cx.tokens)?;
        model.positions.forward(cx, Output::add_to(embedded), cx.positions)?;
        if let Some(mask) = mask {
            cx.backend.dropout(&mut stream[0], &hidden.out, mask)?;
        }
        for layer in 0..model.blocks.len() {
            let [x, out] =
                stream.get_disjoint_mut([layer % streams, (layer + 1) % streams]).expect("there are two or more");
            model.block_forward(cx, layer, Some(out), &mut activations[layer % sets], x, caches.get_mut(layer))?;
        }
        model.final_norm.forward(cx, hidden, &stream[model.blocks.len() % streams])
    }

    fn hidden(&self) -> &Tensor {
        &self.hidden.out
    }

    fn backward(&mut self, cx: &Context, gradients: &mut Gradients, d_hidden: &Tensor) -> Result<()> {
        let Self { model, stream, activations, hidden, backward, .. } = self;
        let (d, layers, sets) =
            (backward.as_mut().expect("planned for training"), model.blocks.len(), activations.len());

        model.final_norm.backward(
            cx,
            gradients,
            Output::overwrite(&mut d.d_stream),
            d_hidden,
            &stream[layers],
            hidden,
        )?;
        for layer in (0..layers).rev() {
            // A shared set of activations still holds the last block's, and is filled again for the others.
            if sets < layers && layer + 1 < layers {
                model.block_forward(cx, layer, None, &mut activations[0], &stream[layer], None)?;
            }
            model.block_backward(cx, layer, gradients, d, &activations[layer % sets], &stream[layer])?;
        }
        let d_embedded = masked(cx, &mut d.d_masked, &d.d_stream, cx.mask(0, EMBEDDING))?;
        model.positions.backward(cx, gradients, d_embedded, cx.positions)?;
        model.tokens.backward(cx, gradients, d_embedded, cx.tokens)
    }
}

impl Gpt2 {
    /// `middle = x + attention(norm1(x))`, then `out = middle + mlp(norm2(middle))`.
    fn block_forward(
        &self,
        cx: &Context,
        layer: usize,
        out: Option<&mut Tensor>,
        a: &mut Activations,
        x: &Tensor,
        cache: Option<&mut Tensor>,
    ) -> Result<()> {
        let block = self.blocks[layer];
        block.norm1.forward(cx, &mut a.norm1, x)?;
        block.qkv.forward(cx, &mut a.qkv, &a.norm1.out, Then::Nothing)?;
        cx.backend.attention(&mut a.attended, &mut a.log_sums, &a.qkv, cache, self.attention_shape(cx, layer))?;
        block.attention_out.forward(
            cx,
            &mut a.middle,
            &a.attended,
            Then::AddTo(x, cx.mask(layer, ATTENTION_BRANCH)),
        )?;

        block.norm2.forward(cx, &mut a.norm2, &a.middle)?;
        let gelu = Then::Activate(self.config.activation, a.before_gelu.as_mut());
        block.up.forward(cx, &mut a.after_gelu, &a.norm2.out, gelu)?;
        let Some(out) = out else { return Ok(()) }; // recomputing: the backward pass does not read the output
        block.down.forward(cx, out, &a.after_gelu, Then::AddTo(&a.middle, cx.mask(layer, MLP_BRANCH)))
    }

    /// Turns `d.d_stream` from the gradient of the block's output into that of its input, `x`.
    fn block_backward(
        &self,
        cx: &Context,
        layer: usize,
        gradients: &mut Gradients,
        d: &mut Backward,
        a: &Activations,
        x: &Tensor,
    ) -> Result<()> {
        let block = self.blocks[layer];
        let Backward { d_stream, d_narrow, d_qkv, d_wide, d_masked } = d;

        let d_mlp = masked(cx, d_masked, d_stream, cx.mask(layer, MLP_BRANCH))?;
        let gelu = a.before_gelu.as_ref().map_or(Then::Nothing, |input| Then::Slope(self.config.activation, input));
        block.down.backward(cx, gradients, d_wide, d_mlp, &a.after_gelu, gelu)?;
        block.up.backward(cx, gradients, d_narrow, d_wide, &a.norm2.out, Then::Nothing)?;
        block.norm2.backward(cx, gradients, Output::add_to(d_stream), d_narrow, &a.middle, &a.norm2)?;

        let d_attention = masked(cx, d_masked, d_stream, cx.mask(layer, ATTENTION_BRANCH))?;
        block.attention_out.backward(cx, gradients, d_narrow, d_attention, &a.attended, Then::Nothing)?;
        cx.backend.attention_backward(
            d_qkv,
            d_narrow,
            &a.attended,
            &a.log_sums,
            &a.qkv,
            self.attention_shape(cx, layer),
        )?;
        block.qkv.backward(cx, gradients, d_narrow, d_qkv, &a.norm1.out, Then::Nothing)?;
        block.norm1.backward(cx, gradients, Output::add_to(d_stream), d_narrow, x, &a.norm1)
    }

    fn attention_shape(&self, cx: &Context, layer: usize) -> AttentionShape {
        let Gpt2Config { heads, width, scale_by_head_size, scale_by_layer, .. } = self.config;
        let head_size = width / heads;
        let by_head_size = if scale_by_head_size { (head_size as f32).sqrt() } else { 1.0 };
        let by_layer = if scale_by_layer { (layer + 1) as f32 } else { 1.0 };
        let (scale, dropout) = (1.0 / (by_head_size * by_layer), cx.mask(layer, ATTENTION_WEIGHTS));
        AttentionShape {
            batch: cx.batch,
            len: cx.len,
            past: cx.past,
            heads,
            kv_heads: heads,
            head_size,
            scale,
            dropout,
        }
    }

    /// The layers, and the list of their parameters.
    pub fn new(config: Gpt2Config) -> (Self, ParameterList) {
        let Gpt2Config { vocabulary, context, width, mlp_width, layers, epsilon, init_deviation: deviation, .. } =
            config;
        // Each block adds to the residual stream twice; this keeps its variance from growing with depth.
        let residual_deviation = deviation / (2.0 * layers as f32).sqrt();
        let mut parameters = ParameterList::default();
        let list = &mut parameters;
        let table = |list: &mut ParameterList, name: &str, rows| {
            list.add(name.to_owned(), (rows, width), Layout::Matrix, Init::Normal(deviation))
        };

        let tokens = Embedding(table(list, "transformer.wte.weight", vocabulary));
        let positions = Embedding(table(list, "transformer.wpe.weight", context));
        let block = |layer| {
            let name = |part| format!("transformer.h.{layer}.{part}");
            Block {
                norm1: LayerNorm::new(list, &name("ln_1"), width, epsilon),
                qkv: Linear::new(list, &name("attn.c_attn"), width, 3 * width, deviation),
                attention_out: Linear::new(list, &name("attn.c_proj"), width, width, residual_deviation),
                norm2: LayerNorm::new(list, &name("ln_2"), width, epsilon),
                up: Linear::new(list, &name("mlp.c_fc"), width, mlp_width, deviation),
                down: Linear::new(list, &name("mlp.c_proj"), mlp_width, width, residual_deviation),
            }
        };
        let blocks = (0..layers).map(block).collect();
        let final_norm = LayerNorm::new(list, "transformer.ln_f", width, epsilon);
        let head = if config.tied_head { tokens.0 } else { table(list, "lm_head.weight", vocabulary) };
        (Self { config, tokens, positions, blocks, final_norm, head }, parameters)
    }

    /// Plans the buffers for up to `tokens` tokens at a time.
    pub fn network(&self, memory: &mut Memory, tokens: usize, purpose: Purpose) -> Result<Box<dyn Network>> {
        let Gpt2Config { width, mlp_width, layers, heads, .. } = self.config;
        let training = matches!(purpose, Purpose::Train { .. });
        let sets = if purpose == (Purpose::Train { recompute: false }) { layers } else { 1 };
        let activations = |_| {
            Ok(Activations {
                norm1: Normed::new(memory, tokens, width)?,
                qkv: memory.tensor(tokens, 3 * width)?,
                attended: memory.tensor(tokens, width)?,
                log_sums: memory.tensor(tokens, heads)?,
                middle: memory.tensor(tokens, width)?,
                norm2: Normed::new(memory, tokens, width)?,
                before_gelu: training.then(|| memory.tensor(tokens, mlp_width)).transpose()?,
                after_gelu: memory.tensor(tokens, mlp_width)?,
            })
        };
        let activations = (0..sets).map(activations).collect::<Result<_>>()?;
        let mut tensors = |count, rows, cols| (0..count).map(|_| memory.tensor(rows, cols)).collect::<Result<Vec<_>>>();
        let stream = tensors(if training { layers + 1 } else { 2 }, tokens, width)?;
        let caches = match purpose {
            Purpose::Generate { positions } => tensors(layers, positions, 2 * width)?,
            _ => Vec::new(),
        };
        let backward = training.then(|| -> Result<_> {
            Ok(Backward {
                d_stream: memory.tensor(tokens, width)?,
                d_narrow: memory.tensor(tokens, width)?,
                d_qkv: memory.tensor(tokens, 3 * width)?,
                d_wide: memory.tensor(tokens, mlp_width)?,
                d_masked: memory.tensor(tokens, width)?,
            })
        });
        let hidden = Normed::new(memory, tokens, width)?;
        Ok(Box::new(Gpt2Network {
            model: self.clone(),
            stream,
            activations,
            caches,
            hidden,
            backward: backward.transpose()?,
        }))
    }
}

/// `gradient` itself, or its masked copy in `scratch`.
fn masked<'a>(
    cx: &Context,
    scratch: &'a mut Tensor,
    gradient: &'a Tensor,
    mask: Option<Dropout>,
) -> Result<&'a Tensor> {
    let Some(mask) = mask else { return Ok(gradient) };
    cx.backend.dropout(scratch, gradient, mask)?;
    Ok(scratch)
}

impl Gpt2Network {
    fn set_tokens(&mut self, tokens: usize) {
        let forward = self.activations.iter_mut().flat_map(|a| {
            let plain = [&mut a.qkv, &mut a.attended, &mut a.log_sums, &mut a.middle, &mut a.after_gelu];
            plain.into_iter().chain(a.norm1.tensors()).chain(a.norm2.tensors()).chain(&mut a.before_gelu)
        });
        let backward = self
            .backward
            .iter_mut()
            .flat_map(|d| [&mut d.d_stream, &mut d.d_narrow, &mut d.d_qkv, &mut d.d_wide, &mut d.d_masked]);
        forward
            .chain(backward)
            .chain(&mut self.stream)
            .chain(self.hidden.tensors())
            .for_each(|tensor| tensor.set_rows(tokens));
    }
}
