//! What every architecture shares: embeddings, a stack of blocks on one residual stream, and a final norm.
//! A batch has N rows, of which T are targets, and C is the width.

use super::architecture::{AnyBlocks, Architecture};
use super::batch::{Capacity, DeviceBatch, Keep, Purpose};
use super::block::{Activations, Blocks, Turn};
use super::context::{Compute, Context, LowRank, MOST_TOGETHER, Site};
use super::norms::Normed;
use super::parameters::{GradientSink, Gradients};
use crate::Result;
use crate::backend::{Memory, Number, Output, Role, Tensor};
use crate::data::Batch;

/// An architecture with its activations: everything between the tokens and the output head.
pub(crate) trait Network: Send + Sync {
    /// Returns the head's input [T, C].
    fn forward(&mut self, on: Compute, batch: &Batch) -> Result<&Tensor>;

    /// What the last `forward` returned.
    fn hidden(&self) -> &Tensor;

    /// Follows a `forward`, when planned for training, and goes down to the lowest tensor that trains.
    fn backward(
        &mut self,
        on: Compute,
        d_hidden: &Tensor,
        gradients: &mut Gradients,
        sink: Option<&mut dyn GradientSink>,
    ) -> Result<()>;

    /// Each block's keys and values, a row for each token, when planned for generating.
    fn caches(&mut self) -> &mut [Tensor];
}

impl Architecture {
    /// Plans the buffers for batches of up to `capacity`.
    pub fn network(&self, memory: &mut Memory, capacity: Capacity) -> Result<Box<dyn Network>> {
        Ok(match &self.blocks {
            AnyBlocks::Gpt2(blocks) => Box::new(Stack::plan(memory, self, blocks, capacity)?),
            AnyBlocks::Llama(blocks) => Box::new(Stack::plan(memory, self, blocks, capacity)?),
        })
    }
}

struct Stack<B: Blocks> {
    model: Architecture,
    blocks: B,
    purpose: Purpose,
    /// The lowest block that a backward pass reaches; without one, the number of blocks. Those below it keep nothing.
    lowest: usize,
    batch: DeviceBatch,
    /// The residual stream [N, C] before each block from the lowest on, and after the last.
    stream: Vec<Tensor>,
    /// One for each block from the lowest on, or one that they all share.
    activations: Vec<B::Activations>,
    /// For [`Keep::Bf16`]: the copies of each of those blocks but the last.
    stored: Vec<Vec<Tensor>>,
    scratch: B::Scratch,
    low_rank: LowRank,
    caches: Vec<Tensor>,
    hidden: Normed,
    d_stream: Tensor,
}

/// Where a block's input is in the stream. Below the lowest block, the first two tensors take turns.
fn stream_index(layer: usize, lowest: usize) -> usize {
    layer.checked_sub(lowest).unwrap_or_else(|| (lowest - layer) % 2)
}

impl<B: Blocks> Network for Stack<B> {
    fn forward(&mut self, Compute { backend, weights }: Compute, batch: &Batch) -> Result<&Tensor> {
        self.batch.write(backend, batch)?;
        let Self { model, blocks, batch, stream, activations, stored, scratch, low_rank, caches, hidden, .. } = self;
        let (layers, lowest, sets, trains) =
            (model.config.layers, self.lowest, activations.len(), matches!(self.purpose, Purpose::Train(_)));
        let cx = &mut Context { backend, weights, gradients: None, trains, low_rank, batch, layer: 0, selection: None };

        let embedded = stream[stream_index(0, lowest)].with_rows(cx.input_rows());
        model.tokens.forward(cx, Output::overwrite(embedded), &batch.tokens)?;
        if let Some(positions) = model.positions {
            positions.forward(cx, Output::add_to(embedded), &batch.positions)?;
        }
        if let Some(mask) = cx.mask(Site::Embedding) {
            cx.dropout(embedded, mask, None)?;
        }
        for layer in 0..layers {
            (cx.layer, cx.selection) = (layer, batch.target_rows().filter(|_| layer + 1 == layers));
            let [x, out] = stream
                .get_disjoint_mut([layer, layer + 1].map(|at| stream_index(at, lowest)))
                .expect("neighbours differ");
            let a = &mut activations[layer.saturating_sub(lowest) % sets];
            blocks.forward(cx, Turn { x, a, s: scratch }, Some(out), caches.get_mut(layer))?;
            if let Some(copies) = layer.checked_sub(lowest).and_then(|index| stored.get_mut(index)) {
                copies
                    .iter_mut()
                    .zip(a.each())
                    .try_for_each(|(copy, (tensor, _))| backend.copy(copy.with_rows(tensor.rows()), tensor))?;
            }
        }
        model.final_norm.forward(cx, hidden, &stream[layers - lowest])?;
        Ok(&hidden.out)
    }

    fn hidden(&self) -> &Tensor {
        &self.hidden.out
    }

    fn backward(
        &mut self,
        Compute { backend, weights }: Compute,
        d_hidden: &Tensor,
        gradients: &mut Gradients,
        mut sink: Option<&mut dyn GradientSink>,
    ) -> Result<()> {
        let Self { model, blocks, batch, stream, activations, stored, scratch, low_rank, hidden, d_stream, .. } = self;
        let (layers, lowest, sets, gradients) = (model.config.layers, self.lowest, activations.len(), Some(gradients));
        let cx = &mut Context { backend, weights, gradients, trains: true, low_rank, batch, layer: 0, selection: None };

        model.final_norm.backward(cx, Output::overwrite(d_stream), d_hidden, &stream[layers - lowest], hidden)?;
        for layer in (lowest..layers).rev() {
            (cx.layer, cx.selection) = (layer, batch.target_rows().filter(|_| layer + 1 == layers));
            let (x, a) = (&stream[layer - lowest], &mut activations[(layer - lowest) % sets]);
            // A shared set of activations still holds the last block's, and is filled again for the others.
            if let Some(copies) = stored.get(layer - lowest) {
                copies
                    .iter()
                    .zip(a.each())
                    .try_for_each(|(copy, (tensor, _))| backend.copy(tensor.with_rows(copy.rows()), copy))?;
            } else if self.purpose == Purpose::Train(Keep::Nothing) && layer + 1 < layers {
                blocks.forward(cx, Turn { x, a, s: scratch }, None, None)?;
            }
            blocks.backward(cx, Turn { x, a, s: scratch }, d_stream)?;
            if let (Some(sink), Some(gradients)) = (&mut sink, &cx.gradients) {
                sink.take_from(backend, gradients, blocks.landmarks(layer)[0].0)?;
            }
        }
        if !cx.trains_before(blocks.landmarks(0)[0]) {
            return Ok(());
        }
        cx.selection = None;
        if let Some(mask) = cx.mask(Site::Embedding) {
            cx.dropout(d_stream, mask, None)?;
        }
        if let Some(positions) = model.positions {
            positions.backward(cx, d_stream, &batch.positions)?;
        }
        model.tokens.backward(cx, d_stream, &batch.tokens)
    }

    fn caches(&mut self) -> &mut [Tensor] {
        &mut self.caches
    }
}

impl<B: Blocks> Stack<B> {
    fn plan(memory: &mut Memory, model: &Architecture, blocks: &B, capacity: Capacity) -> Result<Self> {
        let (Capacity { rows, purpose, .. }, config) = (capacity, &model.config);
        let trains = matches!(purpose, Purpose::Train(_));
        let lowest = if trains { model.lowest_trained_block() } else { config.layers };
        let kept = config.layers - lowest;

        let sets = if purpose == Purpose::Train(Keep::F32) { kept } else { 1 };
        let mut activations = (0..sets).map(|_| blocks.activations(memory, rows)).collect::<Result<Vec<_>>>()?;
        let mut stored = Vec::new();
        while purpose == Purpose::Train(Keep::Bf16) && stored.len() + 1 < kept {
            let copy = |(tensor, narrows): (&mut Tensor, bool)| {
                memory.parameter(rows, tensor.cols(), if narrows { Number::Bf16 } else { Number::F32 })
            };
            stored.push(activations[0].each().map(copy).collect::<Result<_>>()?);
        }
        let (adapters, rank) = (model.parameters.adapters, model.parameters.lora.as_ref().map_or(0, |lora| lora.rank));
        let low_ranks =
            |memory: &mut Memory, count, rows| memory.group(&vec![(rows, rank); count], Number::F32, Role::Activation);
        let cache_rows = (0..config.layers).filter_map(|layer| match purpose {
            Purpose::Generate { cache_rows, ring_rows } => {
                Some(config.window_of(layer).map_or(cache_rows, |_| ring_rows))
            }
            _ => None,
        });
        Ok(Self {
            model: model.clone(),
            blocks: blocks.clone(),
            purpose,
            lowest,
            stream: (0..=kept.max(1)).map(|_| memory.tensor(rows, config.width)).collect::<Result<_>>()?,
            low_rank: LowRank {
                values: low_ranks(memory, if trains { adapters } else { adapters.min(MOST_TOGETHER) }, rows)?,
                gradients: low_ranks(memory, adapters.min(MOST_TOGETHER), capacity.backward_rows())?,
            },
            caches: cache_rows
                .map(|rows| memory.tensor(rows, 2 * config.kv_heads * config.head_size))
                .collect::<Result<_>>()?,
            batch: DeviceBatch::new(memory, capacity)?,
            activations,
            stored,
            scratch: blocks.scratch(memory, capacity)?,
            hidden: Normed::new(memory, rows, config.width)?,
            d_stream: memory.tensor(capacity.backward_rows(), config.width)?,
        })
    }
}
