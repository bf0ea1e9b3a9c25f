//! One step of training, and all that it keeps on the device besides the weights.

use super::optimizer::Optimizer;
use super::ranks::Exchange;
use crate::backend::{AdamW, Backend, Memory, Totals};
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
    /// What the loss was multiplied by, and so the gradients are.
    pub gradient_factor: f64,
    cost: Cost,
}

/// What a step found, over all ranks.
#[derive(Clone, Copy, Default)]
pub(super) struct Outcome {
    pub loss: f64,
    /// Before clipping.
    pub norm: f64,
    pub flop: f64,
    /// As in [`Totals`]. The gradient is then wrong.
    pub gradient_overflowed: bool,
    pub operand_overflowed: bool,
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
            gradient_factor: 1.0,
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
        let Self { batches, network, head, gradients, optimizer, gradient_factor, cost } = self;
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
        let (loss, mut totals) = (head.take_total(), Totals::default());
        if let Some(exchange) = exchange {
            backend.read_totals(&mut totals, [loss; 2]).await?;
            let mut sums =
                [totals.loss, flop as f32, totals.gradient_overflowed.into(), totals.operand_overflowed.into()];
            exchange.finish(backend, gradients, &mut sums)?;
            (totals.loss, flop) = (sums[0], sums[1].into());
            (totals.gradient_overflowed, totals.operand_overflowed) = (sums[2] > 0.0, sums[3] > 0.0);
            totals.squared_norm = backend.read_one(optimizer.squared_norm(backend, gradients)?).await?;
        } else {
            backend.read_totals(&mut totals, [loss, optimizer.squared_norm(backend, gradients)?]).await?; // the one wait
        }
        let Totals { loss, squared_norm, gradient_overflowed, operand_overflowed } = totals;
        let [loss, norm] = [loss.into(), f64::from(squared_norm).sqrt()].map(|scaled| scaled / *gradient_factor);
        Ok(Outcome { loss, norm, flop, gradient_overflowed, operand_overflowed })
    }

    /// Makes one update from that gradient, whose `norm` is first cut to `clip` unless that is zero.
    pub fn update(
        &mut self,
        backend: &dyn Backend,
        model: &mut Model,
        update: AdamW,
        [norm, clip]: [f64; 2],
    ) -> Result<()> {
        let gradient_scale = if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 } / self.gradient_factor;
        let weights = (&model.architecture.parameters, &mut model.weights);
        self.optimizer.update(backend, weights, &self.gradients, &AdamW { gradient_scale, ..update })
    }
}
