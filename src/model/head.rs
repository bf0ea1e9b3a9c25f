//! The output head and the loss, on a batch's T target rows. Logits exist a chunk at a time, never whole.

use super::Architecture;
use super::batch::Capacity;
use super::context::Compute;
use super::parameters::{Gradients, ParameterId};
use crate::Result;
use crate::backend::{Backend, HeadLoss, Ids, LossWorkspace, Memory, Output, Tensor};
use crate::data::Batch;

pub(crate) struct Head {
    weight: ParameterId,
    cap: Option<f32>,
    /// [T] each.
    targets: Ids,
    loss_weights: Tensor,
    workspace: LossWorkspace,
    /// [T, C].
    d_hidden: Tensor,
    /// [1, 1]: the sum of the weighted losses since it was last taken, if there are any.
    total: Tensor,
    has_total: bool,
    /// Room on the host for the loss of each target.
    losses: Vec<f32>,
}

impl Head {
    /// One chunk of logits takes at most `budget` bytes.
    pub fn new(memory: &mut Memory, architecture: &Architecture, capacity: Capacity, budget: usize) -> Result<Self> {
        let (config, role) = (&architecture.config, architecture.parameters[architecture.head.0].role());
        Ok(Self {
            weight: architecture.head,
            cap: config.logit_cap(),
            targets: memory.ids(capacity.rows)?,
            loss_weights: memory.tensor(capacity.rows, 1)?,
            workspace: LossWorkspace::new(memory, capacity.rows, config.vocabulary, budget, role)?,
            d_hidden: memory.tensor(capacity.backward_rows(), config.width)?,
            total: memory.tensor(1, 1)?,
            has_total: false,
            losses: memory.on_host(capacity.rows),
        })
    }

    /// Adds the batch's weighted losses to the total. With `gradients`, it returns that of `hidden` [T, C].
    pub fn loss(
        &mut self,
        on: Compute,
        hidden: &Tensor,
        batch: &Batch,
        gradients: Option<&mut Gradients>,
    ) -> Result<&Tensor> {
        self.targets.write(on.backend, &batch.targets)?;
        on.backend.write(self.loss_weights.with_rows(hidden.rows()), 0, &batch.loss_weights)?;
        on.backend.head_loss(HeadLoss {
            total: Output { tensor: &mut self.total, accumulate: std::mem::replace(&mut self.has_total, true) },
            d_hidden: gradients.is_some().then(|| self.d_hidden.with_rows(hidden.rows())),
            d_head: gradients.and_then(|gradients| gradients.of_each([Some(self.weight)]).into_iter().flatten().next()),
            workspace: &mut self.workspace,
            hidden,
            head: &on.weights[self.weight],
            targets: &self.targets,
            weights: &self.loss_weights,
            cap: self.cap,
        })?;
        Ok(&self.d_hidden)
    }

    /// The weighted loss of each of the last batch's targets. The next loss starts a new total.
    pub async fn take_losses(&mut self, backend: &dyn Backend) -> Result<&[f32]> {
        self.has_total = false;
        self.losses.resize(self.targets.len(), 0.0);
        backend.read(&mut self.losses, &self.workspace.losses, 0).await?;
        Ok(&self.losses)
    }

    /// The total [1, 1]. The next loss starts a new one.
    pub fn take_total(&mut self) -> &Tensor {
        self.has_total = false;
        &self.total
    }
}
