//! What every architecture shares: embeddings, a stack of blocks on one residual stream, and a final norm.
//! N = batch × len tokens, and C is the width.

use super::Architecture;
use super::layers::Normed;
use super::parameters::{Gradients, ParameterId, Weights};
use crate::Result;
use crate::backend::{AttentionShape, Backend, Dropout, Ids, Memory, Number, Output, Tensor};
use crate::formats::config::Config;

/// The places where dropout acts.
#[derive(Clone, Copy)]
pub(super) enum Site {
    Embedding,
    AttentionWeights,
    AttentionBranch,
    MlpBranch,
}

/// What a network's buffers are planned for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Forward and backward.
    Train(Keep),
    /// Forward only.
    Evaluate,
    /// Forward only, on one sequence whose keys and values are cached for up to `positions`.
    Generate { positions: usize },
}

/// How a block's activations last until its backward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    /// Each block has its own.
    F32,
    /// The blocks share one set, and each stores a copy in bf16.
    Bf16,
    /// The blocks share one set, and each runs again.
    Nothing,
}

/// Is told, during a backward pass, that the gradients from this place in the list on are complete.
pub(crate) type Finished<'a> = &'a mut (dyn FnMut(&Gradients, usize) -> Result<()> + Send);

/// One batch on its way through a network.
pub(crate) struct Context<'a> {
    pub backend: &'a dyn Backend,
    pub weights: &'a Weights,
    pub gradients: Option<&'a mut Gradients>,
    pub finished: Option<Finished<'a>>,
    /// [N, rank] each: what passes between an adapter's two halves, and its gradient.
    pub low_rank: &'a mut [Tensor; 2],
    /// [N] each.
    pub tokens: &'a Ids,
    pub positions: &'a Ids,
    pub batch: usize,
    pub len: usize,
    /// Positions already in the key-value cache.
    pub past: usize,
    /// The rate, and a seed for this batch.
    pub dropout: Option<(f64, u64)>,
}

impl Context<'_> {
    /// The mask at one site of one layer: the same each time it is asked for in this batch.
    pub(super) fn mask(&self, layer: usize, site: Site) -> Option<Dropout> {
        self.dropout.map(|(rate, seed)| Dropout::new(rate, crate::mix(&[seed, layer as u64, site as u64]) as u32))
    }

    /// `gradient` itself, or its masked copy in `scratch`.
    pub(super) fn masked<'t>(
        &self,
        scratch: &'t mut Tensor,
        gradient: &'t Tensor,
        layer: usize,
        site: Site,
    ) -> Result<&'t Tensor> {
        let Some(mask) = self.mask(layer, site) else { return Ok(gradient) };
        self.backend.copy(scratch, gradient, Some(mask))?;
        Ok(scratch)
    }

    pub(super) fn attention_shape(&self, config: &Config, layer: usize, scale: f32) -> AttentionShape {
        let (&Self { batch, len, past, .. }, &Config { heads, kv_heads, head_size, .. }) = (self, config);
        AttentionShape {
            batch,
            len,
            past,
            heads,
            kv_heads,
            head_size,
            scale,
            dropout: self.mask(layer, Site::AttentionWeights),
        }
    }

    /// Calls `compute` with a parameter's gradient, unless it is frozen.
    pub(super) fn gradient(
        &mut self,
        id: ParameterId,
        compute: impl FnOnce(&dyn Backend, Output) -> Result<()>,
    ) -> Result<()> {
        self.gradients
            .as_mut()
            .and_then(|gradients| gradients.of(id))
            .map_or(Ok(()), |gradient| compute(self.backend, gradient))
    }
}

/// A set of tensors with a row for each token.
pub(super) trait Buffers: Send + Sync {
    /// Each, and whether bf16 holds it well enough: that is, whether it only feeds products or an activation.
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)>;
}

/// The blocks of one architecture.
pub(super) trait Blocks: Clone + Send + Sync + 'static {
    /// What a block computes on the way, and its backward pass reads.
    type Activations: Buffers;
    /// What every block may overwrite.
    type Scratch: Buffers;

    fn activations(&self, memory: &mut Memory, tokens: usize) -> Result<Self::Activations>;
    /// `backward_tokens` is zero if there is to be no backward pass.
    fn scratch(&self, memory: &mut Memory, tokens: usize, backward_tokens: usize) -> Result<Self::Scratch>;

    /// A block's parameters lie together in the list, from this one on.
    fn first_parameter(&self, layer: usize) -> ParameterId;

    /// Comes before the first block.
    fn prepare(&self, _: &Context, _: &mut Self::Scratch) -> Result<()> {
        Ok(())
    }

    /// With no `out`, this only fills the activations again.
    fn forward(
        &self,
        cx: &mut Context,
        at: Turn<Self>,
        out: Option<&mut Tensor>,
        cache: Option<&mut Tensor>,
    ) -> Result<()>;

    /// Turns `d_stream` from the gradient of the block's output into that of its input.
    fn backward(&self, cx: &mut Context, at: Turn<Self>, d_stream: &mut Tensor) -> Result<()>;
}

/// One block's turn: its number, its input `x` [N, C], and its buffers.
pub(super) struct Turn<'a, B: Blocks> {
    pub layer: usize,
    pub x: &'a Tensor,
    pub a: &'a mut B::Activations,
    pub s: &'a mut B::Scratch,
}

/// An architecture with its activations: everything between the token ids and the output head.
pub(crate) trait Network: Send + Sync {
    /// Takes at most as many tokens as were planned.
    fn forward(&mut self, cx: &mut Context) -> Result<()>;

    /// [N, C]: the input of the output head.
    fn hidden(&self) -> &Tensor;

    /// Follows a `forward` on the same context, when planned for training.
    fn backward(&mut self, cx: &mut Context, d_hidden: &Tensor) -> Result<()>;
}

pub(super) struct Stack<B: Blocks> {
    model: Architecture,
    blocks: B,
    /// The residual stream [N, C] before each block and after the last. Without a backward pass, two take turns.
    stream: Vec<Tensor>,
    /// One for each block, or one that they all share.
    activations: Vec<B::Activations>,
    /// For [`Keep::Bf16`]: the copies of each block but the last.
    stored: Vec<Vec<Tensor>>,
    scratch: B::Scratch,
    /// Keys and values [positions, kv_width] for each block, when generating.
    caches: Vec<Tensor>,
    hidden: Normed,
    d_stream: Option<Tensor>,
}

impl<B: Blocks> Network for Stack<B> {
    fn forward(&mut self, cx: &mut Context) -> Result<()> {
        self.set_tokens(cx.batch * cx.len);
        cx.low_rank.iter_mut().for_each(|tensor| tensor.set_rows(cx.batch * cx.len));
        let Self { model, blocks, stream, activations, stored, scratch, caches, hidden, .. } = self;
        let (streams, sets) = (stream.len(), activations.len());

        let mask = cx.mask(0, Site::Embedding);
        let embedded = if mask.is_some() { &mut hidden.out } else { &mut stream[0] };
        model.tokens.forward(cx, Output::overwrite(embedded), cx.tokens)?;
        if let Some(positions) = model.positions {
            positions.forward(cx, Output::add_to(embedded), cx.positions)?;
        }
        if mask.is_some() {
            cx.backend.copy(&mut stream[0], &hidden.out, mask)?;
        }
        blocks.prepare(cx, scratch)?;
        for layer in 0..model.config.layers {
            let [x, out] =
                stream.get_disjoint_mut([layer % streams, (layer + 1) % streams]).expect("there are two or more");
            blocks.forward(
                cx,
                Turn { layer, x, a: &mut activations[layer % sets], s: scratch },
                Some(out),
                caches.get_mut(layer),
            )?;
            if let Some(copies) = stored.get_mut(layer).filter(|_| cx.gradients.is_some()) {
                copies
                    .iter_mut()
                    .zip(activations[0].each())
                    .try_for_each(|(copy, (tensor, _))| cx.backend.copy(copy, tensor, None))?;
            }
        }
        model.final_norm.forward(cx, hidden, &stream[model.config.layers % streams])
    }

    fn hidden(&self) -> &Tensor {
        &self.hidden.out
    }

    fn backward(&mut self, cx: &mut Context, d_hidden: &Tensor) -> Result<()> {
        let Self { model, blocks, stream, activations, stored, scratch, hidden, d_stream, .. } = self;
        let (d_stream, layers, sets) =
            (d_stream.as_mut().expect("planned for training"), model.config.layers, activations.len());

        model.final_norm.backward(cx, Output::overwrite(d_stream), d_hidden, &stream[layers], hidden)?;
        for layer in (0..layers).rev() {
            let (x, a) = (&stream[layer], &mut activations[layer % sets]);
            // A shared set of activations still holds the last block's, and is filled again for the others.
            if let Some(copies) = stored.get(layer) {
                copies.iter().zip(a.each()).try_for_each(|(copy, (tensor, _))| cx.backend.copy(tensor, copy, None))?;
            } else if sets < layers && layer + 1 < layers {
                blocks.forward(cx, Turn { layer, x, a, s: scratch }, None, None)?;
            }
            blocks.backward(cx, Turn { layer, x, a, s: scratch }, d_stream)?;
            if let (Some(finished), Some(gradients)) = (&mut cx.finished, &cx.gradients) {
                finished(gradients, blocks.first_parameter(layer).0)?;
            }
        }
        let d_embedded = cx.masked(&mut hidden.out, d_stream, 0, Site::Embedding)?;
        if let Some(positions) = model.positions {
            positions.backward(cx, d_embedded, cx.positions)?;
        }
        model.tokens.backward(cx, d_embedded, cx.tokens)
    }
}

impl<B: Blocks> Stack<B> {
    /// Plans the buffers for up to `tokens` tokens at a time.
    pub fn plan(
        memory: &mut Memory,
        model: &Architecture,
        blocks: &B,
        tokens: usize,
        purpose: Purpose,
    ) -> Result<Box<dyn Network>> {
        let (Config { width, layers, kv_heads, head_size, .. }, training) =
            (&model.config, matches!(purpose, Purpose::Train(_)));
        let sets = if purpose == Purpose::Train(Keep::F32) { *layers } else { 1 };
        let mut activations = (0..sets).map(|_| blocks.activations(memory, tokens)).collect::<Result<Vec<_>>>()?;
        let mut stored = Vec::new();
        while purpose == Purpose::Train(Keep::Bf16) && stored.len() + 1 < *layers {
            let copy = |(tensor, narrows): (&mut Tensor, bool)| {
                memory.parameter(tokens, tensor.cols(), if narrows { Number::Bf16 } else { Number::F32 })
            };
            stored.push(activations[0].each().map(copy).collect::<Result<_>>()?);
        }
        let mut tensors = |count, rows, cols| (0..count).map(|_| memory.tensor(rows, cols)).collect::<Result<Vec<_>>>();
        let caches = if let Purpose::Generate { positions } = purpose {
            tensors(*layers, positions, 2 * kv_heads * head_size)?
        } else {
            Vec::new()
        };
        Ok(Box::new(Self {
            model: model.clone(),
            blocks: blocks.clone(),
            stream: tensors(if training { layers + 1 } else { 2 }, tokens, *width)?,
            activations,
            stored,
            scratch: blocks.scratch(memory, tokens, if training { tokens } else { 0 })?,
            caches,
            hidden: Normed::new(memory, tokens, *width)?,
            d_stream: training.then(|| memory.tensor(tokens, *width)).transpose()?,
        }))
    }

    fn set_tokens(&mut self, tokens: usize) {
        let in_blocks =
            self.activations.iter_mut().flat_map(Buffers::each).chain(self.scratch.each()).chain(self.hidden.each());
        let all = in_blocks
            .map(|(tensor, _)| tensor)
            .chain(self.stored.iter_mut().flatten())
            .chain(&mut self.stream)
            .chain(&mut self.d_stream);
        // What only a backward pass needs was otherwise planned with no rows.
        all.filter(|tensor| tensor.rows() > 0).for_each(|tensor| tensor.set_rows(tokens));
    }
}
