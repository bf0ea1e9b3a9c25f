//! One step of training, and all that it keeps on the device besides the weights.

use super::optimizer::Optimizer;
use super::ranks::Exchange;
use crate::backend::{AdamW, Backend, Memory};
use crate::data::Batches;
use crate::model::parameters::{GradientSink, Gradients};
use crate::model::{Architecture, Capacity, Compute, Cost, Head, Network};
use crate::{Dataset, Model, Result};

pub(super) struct Step {
    pub batches: Batches,
    pub network: Box<dyn Network>,
    pub head: Head,
    pub gradients: Gradients,
    pub optimizer: Optimizer,
    cost: Cost,
}

/// What a step found, over all ranks.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub loss: f64,
    /// Before clipping.
    pub norm: f64,
    pub flop: f64,
}

impl Step {
    pub fn new(
        memory: &mut Memory,
        architecture: &Architecture,
        capacity: Capacity,
        loss_budget: usize,
    ) -> Result<Self> {
        Ok(Self {
            batches: Batches::new(capacity.rows),
            network: architecture.network(memory, capacity)?,
            head: Head::new(memory, architecture, capacity, loss_budget)?,
            gradients: Gradients::new(memory, &architecture.parameters)?,
            optimizer: Optimizer::new(memory, &architecture.parameters)?,
            cost: Cost::of(architecture),
        })
    }

    /// Sums the gradients of the windows that `batches` has been started on. It changes no weight, so it may be
    /// begun again.
    pub async fn find_gradient(
        &mut self,
        backend: &dyn Backend,
        model: &Model,
        data: &Dataset,
        mut exchange: Option<&mut Exchange>,
    ) -> Result<Outcome> {
        let Self { batches, network, head, gradients, optimizer, cost } = self;
        let (on, mut flop) = (Compute { backend, weights: &model.weights }, 0.0);
        gradients.start_step();
        backend.enqueue(&mut || {
            while let Some((batch, is_last)) = batches.next(data) {
                let other_ranks =
                    exchange.as_deref_mut().filter(|_| is_last).map(|ranks| ranks as &mut dyn GradientSink);
                let hidden = network.forward(on, batch)?; // [targets, C]
                let d_hidden = head.loss(on, hidden, batch, Some(gradients))?; // logits in chunks, never whole
                network.backward(on, d_hidden, gradients, other_ranks)?; // down to the lowest tensor that trains
                flop += cost.of_batch(batch);
            }
            Ok(())
        })?;
        let mut sums = [head.take_total(backend).await?, flop as f32];
        exchange.map_or(Ok(()), |exchange| exchange.finish(backend, gradients, &mut sums))?;
        let ([loss, flop], norm) = (sums.map(f64::from), optimizer.norm(backend, gradients).await?);
        Ok(Outcome { loss, norm, flop })
    }

    /// Makes one update from that gradient, whose `norm` is first cut to `clip` unless that is zero.
    pub fn update(
        &mut self,
        backend: &dyn Backend,
        model: &mut Model,
        update: AdamW,
        [norm, clip]: [f64; 2],
    ) -> Result<()> {
        let gradient_scale = if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let weights = (&model.architecture.parameters, &mut model.weights);
        self.optimizer.update(backend, weights, &self.gradients, &AdamW { gradient_scale, ..update })
    }
}
