//! A batch's way from token ids to a loss, and back to the gradients.

use super::Architecture;
use super::network::{Context, Network, Purpose};
use super::parameters::{Gradients, ParameterId};
use crate::backend::{HeadLoss, Ids, LOSS_BUDGET, LossWorkspace, Memory, Output, Tensor};
use crate::{Model, Result};

/// Sequences of equal length, on the host.
#[derive(Default)]
pub(crate) struct Batch {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    targets: Vec<u32>,
    /// Multiplies each token's loss.
    weights: Vec<f32>,
    len: usize,
}

impl Batch {
    /// Empties the batch, keeping its memory.
    pub fn start(&mut self, len: usize) {
        [&mut self.tokens, &mut self.positions, &mut self.targets].into_iter().for_each(Vec::clear);
        self.weights.clear();
        self.len = len;
    }

    /// Adds a sequence in which each token of `window` predicts the next, with `weight`. A window of fewer than
    /// `len + 1` tokens is padded at weight zero; attention is causal, so the padding changes nothing before it.
    pub fn push(&mut self, window: impl Iterator<Item = u32> + Clone, weight: f32) {
        let end = self.tokens.len() + self.len;
        self.targets.extend(window.clone().skip(1));
        self.weights.resize(self.targets.len(), weight);
        self.tokens.extend(window);
        self.positions.extend(0..self.len as u32);
        self.tokens.resize(end, 0);
        self.targets.resize(end, 0);
        self.weights.resize(end, 0.0);
    }
}

/// The device's buffers for batches of up to a planned number of tokens.
pub(crate) struct Pass {
    network: Box<dyn Network>,
    head: ParameterId,
    tokens: Ids,
    positions: Ids,
    targets: Ids,
    weights: Tensor,
    workspace: LossWorkspace,
    d_hidden: Option<Tensor>,
    /// [1, 1]: the sum of the weighted losses.
    pub total: Tensor,
}

/// What makes a pass a training pass.
pub(crate) struct Learning<'a> {
    pub gradients: &'a mut Gradients,
    /// The rate, and a seed for this batch.
    pub dropout: Option<(f64, u64)>,
    /// Whether the loss adds to that of the batch before.
    pub accumulate: bool,
}

impl Pass {
    pub fn new(memory: &mut Memory, architecture: &Architecture, tokens: usize, purpose: Purpose) -> Result<Self> {
        let training = matches!(purpose, Purpose::Train { .. });
        Ok(Self {
            network: architecture.network(memory, tokens, purpose)?,
            head: architecture.head,
            tokens: memory.ids(tokens)?,
            positions: memory.ids(tokens)?,
            targets: memory.ids(tokens)?,
            weights: memory.tensor(tokens, 1)?,
            workspace: LossWorkspace::new(memory, tokens, architecture.config.vocabulary, LOSS_BUDGET)?,
            d_hidden: training.then(|| memory.tensor(tokens, architecture.config.width)).transpose()?,
            total: memory.tensor(1, 1)?,
        })
    }

    /// Enqueues the forward pass and the loss and, with `learning`, the backward pass.
    pub fn run(&mut self, model: &Model, batch: &Batch, mut learning: Option<Learning>) -> Result<()> {
        let backend = model.backend();
        self.tokens.write(backend, &batch.tokens)?;
        self.positions.write(backend, &batch.positions)?;
        self.targets.write(backend, &batch.targets)?;
        self.d_hidden.iter_mut().chain([&mut self.weights]).for_each(|tensor| tensor.set_rows(batch.tokens.len()));
        backend.write(&mut self.weights, 0, &batch.weights)?;
        let cx = Context {
            backend,
            weights: &model.weights,
            tokens: &self.tokens,
            positions: &self.positions,
            batch: batch.tokens.len() / batch.len,
            len: batch.len,
            past: 0,
            dropout: learning.as_ref().and_then(|learning| learning.dropout),
        };
        backend.enqueue(&mut || {
            self.network.forward(&cx)?;
            backend.head_loss(HeadLoss {
                total: Output { tensor: &mut self.total, accumulate: learning.as_ref().is_some_and(|l| l.accumulate) },
                d_hidden: self.d_hidden.as_mut().filter(|_| learning.is_some()),
                d_head: learning.as_mut().and_then(|learning| learning.gradients.of(self.head)),
                workspace: &mut self.workspace,
                hidden: self.network.hidden(),
                head: &model.weights[self.head],
                targets: &self.targets,
                weights: &self.weights,
            })?;
            match (&mut learning, &self.d_hidden) {
                (Some(learning), Some(d_hidden)) => self.network.backward(&cx, learning.gradients, d_hidden),
                _ => Ok(()),
            }
        })
    }
}
