//! One step of training, and all that it keeps on the device besides the weights.

use super::optimizer::{Optimizer, Update};
use super::preferences::{Preferences, Ranking};
use super::ranks::Exchange;
use crate::backend::{Backend, Memory, Totals};
use crate::data::Batches;
use crate::model::parameters::{GradientSink, Gradients};
use crate::model::{Architecture, Capacity, Compute, Cost, Head, Network};
use crate::{Dataset, Model, OptimizerKind, Progress, Result, TrainOptions};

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
    /// Of preferences. Its loss is then the step's.
    pub ranking: Option<Ranking>,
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
        optimizer: OptimizerKind,
    ) -> Result<Self> {
        Ok(Self {
            batches: Batches::new(capacity.rows),
            network: architecture.network(memory, capacity)?,
            head: Head::new(memory, architecture, capacity, loss_budget)?,
            gradients: Gradients::new(memory, &architecture.parameters)?,
            optimizer: Optimizer::new(memory, optimizer, &architecture.parameters)?,
            gradient_factor: 1.0,
            cost: Cost::of(architecture),
        })
    }

    /// Sums the gradients of the windows that `batches` has been started on. It changes no weight, so it may be
    /// given up between passes, and begun again. With `preferences` comes the number of pairs in the step, over
    /// all ranks.
    pub async fn find_gradient(
        &mut self,
        backend: &dyn Backend,
        model: &Model,
        data: &Dataset,
        preferences: Option<(&Preferences, u64)>,
        mut exchange: Option<&mut Exchange>,
        progress: &Progress,
    ) -> Result<Outcome> {
        let Self { batches, network, head, gradients, optimizer, gradient_factor, cost } = self;
        let (on, mut flop, mut ranking) = (Compute { backend, weights: &model.weights }, 0.0, Ranking::default());
        gradients.start_step();
        while let Some((batch, is_last)) = batches.next(data) {
            let other_ranks =
                exchange.as_deref_mut().filter(|_| is_last).map(|ranks| ranks as &mut (dyn GradientSink + Send));
            if let Some((preferences, pairs)) = preferences {
                backend.run(|| head.loss(on, network.forward(on, batch)?, batch, None).map(drop))?;
                let losses = head.take_losses(backend).await?;
                preferences.weigh(batch, losses, *gradient_factor / pairs as f64, &mut ranking);
            }
            backend.run(|| {
                let hidden = if preferences.is_some() { network.hidden() } else { network.forward(on, batch)? }; // [targets, C]
                let d_hidden = head.loss(on, hidden, batch, Some(gradients))?; // logits in chunks, never whole
                network.backward(on, d_hidden, gradients, other_ranks.map(|ranks| ranks as _))
            })?;
            flop += cost.of_batch(batch);
            if !is_last {
                progress.give_way().await.inspect_err(|_| _ = head.take_total())?;
            }
        }
        let (loss, mut totals) = (head.take_total(), Totals::default());
        if let Some(exchange) = exchange {
            backend.read_totals(&mut totals, [loss; 2]).await?;
            let overflows = [totals.gradient_overflowed, totals.operand_overflowed].map(f64::from);
            let mut sums =
                [totals.loss.into(), flop, overflows[0], overflows[1], ranking.loss, ranking.margin, ranking.right]
                    .map(|x| x as f32);
            exchange.finish(backend, gradients, &mut sums)?;
            (totals.loss, flop) = (sums[0], sums[1].into());
            (totals.gradient_overflowed, totals.operand_overflowed) = (sums[2] > 0.0, sums[3] > 0.0);
            ranking = Ranking { loss: sums[4].into(), margin: sums[5].into(), right: sums[6].into() };
            totals.squared_norm = backend.read_one(optimizer.squared_norm(backend, gradients)?).await?;
        } else {
            backend.read_totals(&mut totals, [loss, optimizer.squared_norm(backend, gradients)?]).await?; // the one wait
        }
        let Totals { loss, squared_norm, gradient_overflowed, operand_overflowed } = totals;
        let [loss, norm] = [loss.into(), f64::from(squared_norm).sqrt()].map(|scaled| scaled / *gradient_factor);
        let ranking = preferences.map(|(_, pairs)| ranking.mean_of(pairs));
        let loss = ranking.map_or(loss, |ranking| ranking.loss);
        Ok(Outcome { loss, norm, flop, ranking, gradient_overflowed, operand_overflowed })
    }

    /// Makes one update from that gradient, which has this `norm` before it is clipped.
    pub fn update(
        &mut self,
        backend: &dyn Backend,
        model: &mut Model,
        options: &TrainOptions,
        (step, learning_rate): (u64, f64),
        norm: f64,
    ) -> Result<()> {
        let clipping = if options.grad_clip > 0.0 { (options.grad_clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let update = Update { step, learning_rate, gradient_scale: clipping / self.gradient_factor };
        self.apply(backend, model, options, update)
    }

    /// Takes as long as an update. Before the first, it changes nothing.
    pub fn rehearse_update(&mut self, backend: &dyn Backend, model: &mut Model, options: &TrainOptions) -> Result<()> {
        self.apply(backend, model, options, Update { step: 1, learning_rate: 0.0, gradient_scale: 0.0 })
    }

    fn apply(
        &mut self,
        backend: &dyn Backend,
        model: &mut Model,
        options: &TrainOptions,
        update: Update,
    ) -> Result<()> {
        let weights = (&model.architecture.parameters, &mut model.weights);
        self.optimizer.update(backend, weights, &self.gradients, options, update)
    }
}
