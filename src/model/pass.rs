//! A batch's way from token ids to a loss, and back to the gradients.

use super::Architecture;
use super::network::{Context, Finished, Network, Purpose};
use super::parameters::{Gradients, ParameterId, Weights};
use crate::Result;
use crate::backend::{Backend, HeadLoss, Ids, LOSS_BUDGET, LossWorkspace, Memory, Output, Tensor};
use web_time::Instant;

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

    /// Adds a sequence in which each token of `window` predicts the next, with `weight` where that one is marked.
    /// A window of fewer than `len + 1` tokens is padded at weight zero; attention is causal, so the padding
    /// changes nothing before it.
    pub fn push(&mut self, window: impl Iterator<Item = (u32, bool)>, weight: f32) {
        let end = self.tokens.len() + self.len;
        for (index, (token, is_target)) in window.enumerate() {
            self.tokens.extend((index < self.len).then_some(token));
            self.targets.extend((index > 0).then_some(token));
            self.weights.extend((index > 0).then_some(if is_target { weight } else { 0.0 }));
        }
        self.positions.extend(0..self.len as u32);
        self.tokens.resize(end, 0);
        self.targets.resize(end, 0);
        self.weights.resize(end, 0.0);
    }
}

/// The device's buffers for batches of up to a planned number of tokens.
pub(crate) struct Pass {
    network: Box<dyn Network>,
    low_rank: [Tensor; 2],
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
    /// Where to add the seconds of the forward pass, the loss and the backward pass. A GPU then waits after each.
    pub seconds: Option<&'a mut [f64]>,
    pub finished: Option<Finished<'a>>,
}

impl Pass {
    pub fn new(memory: &mut Memory, architecture: &Architecture, tokens: usize, purpose: Purpose) -> Result<Self> {
        let (network, low_rank) = architecture.network(memory, tokens, purpose)?;
        Ok(Self {
            network,
            low_rank,
            head: architecture.head,
            tokens: memory.ids(tokens)?,
            positions: memory.ids(tokens)?,
            targets: memory.ids(tokens)?,
            weights: memory.tensor(tokens, 1)?,
            workspace: LossWorkspace::new(memory, tokens, architecture.config.vocabulary, LOSS_BUDGET)?,
            d_hidden: matches!(purpose, Purpose::Train(_))
                .then(|| memory.tensor(tokens, architecture.config.width))
                .transpose()?,
            total: memory.tensor(1, 1)?,
        })
    }

    /// Enqueues the forward pass and the loss and, with `learning`, the backward pass.
    pub async fn run(
        &mut self,
        backend: &dyn Backend,
        weights: &Weights,
        batch: &Batch,
        learning: Option<Learning<'_>>,
    ) -> Result<()> {
        self.tokens.write(backend, &batch.tokens)?;
        self.positions.write(backend, &batch.positions)?;
        self.targets.write(backend, &batch.targets)?;
        self.d_hidden.iter_mut().chain([&mut self.weights]).for_each(|tensor| tensor.set_rows(batch.tokens.len()));
        backend.write(&mut self.weights, 0, &batch.weights)?;
        let (gradients, dropout, accumulate, mut seconds, finished) = learning
            .map_or((None, None, false, None, None), |l| {
                (Some(l.gradients), l.dropout, l.accumulate, l.seconds, l.finished)
            });
        let (tokens, positions, len, mut d_hidden) =
            (&self.tokens, &self.positions, batch.len, self.d_hidden.as_mut().filter(|_| gradients.is_some()));
        let cx = &mut Context {
            backend,
            weights,
            gradients,
            finished: finished.map(|finished| finished as _),
            low_rank: &mut self.low_rank,
            tokens,
            positions,
            batch: batch.tokens.len() / len,
            len,
            past: 0,
            dropout,
        };

        let mut phase = async |index: usize, operations: &mut (dyn FnMut() -> Result<()> + Send)| {
            let start = Instant::now();
            backend.enqueue(operations)?;
            let Some(seconds) = &mut seconds else { return Ok(()) };
            backend.finish().await.map(|()| seconds[index] += start.elapsed().as_secs_f64())
        };
        phase(0, &mut || self.network.forward(cx)).await?;
        let mut loss = || {
            backend.head_loss(HeadLoss {
                total: Output { tensor: &mut self.total, accumulate },
                d_hidden: d_hidden.as_deref_mut(),
                d_head: cx.gradients.as_mut().and_then(|gradients| gradients.of(self.head)),
                workspace: &mut self.workspace,
                hidden: self.network.hidden(),
                head: &weights[self.head],
                targets: &self.targets,
                weights: &self.weights,
            })
        };
        phase(1, &mut loss).await?;
        let Some(d_hidden) = d_hidden else { return Ok(()) };
        phase(2, &mut || self.network.backward(cx, d_hidden)).await
    }
}
