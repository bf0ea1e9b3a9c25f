//! The trainer: a stepper that prints nothing and owns no thread.

use super::evaluate::evaluate;
use super::learner::Learner;
use super::plan::{SAMPLE_TOKENS, Settled, Subject};
use super::run::Run;
use super::{Event, Plan, TrainOptions};
use crate::backend::{AdamW, Memory};
use crate::error::{ensure, error};
use crate::formats::checkpoint::State;
use crate::model::pass::{Batch, Learning};
use crate::{Dataset, GenerateOptions, Model, Progress, Result, mix};
use std::collections::VecDeque;
use web_time::{Duration, Instant};

const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Trains a model. Take events from it, with [`Trainer::next_event`] or as an iterator, until there are none.
pub struct Trainer {
    model: Model,
    settled: Settled,
    learner: Learner,
    batch: Batch,
    run: Option<Run>,
    /// Updates made.
    step: u64,
    /// What comes before the next step.
    queue: VecDeque<Action>,
    stopping: bool,
    ended: bool,
    started: Instant,
    /// The step and the time of the latest checkpoint.
    saved: (u64, Instant),
}

#[derive(Clone, Copy)]
enum Action {
    Announce,
    Step,
    Validate,
    SaveBest(f64),
    Sample,
    Save,
    Finish,
}

impl Trainer {
    /// Checks the options against the model, the data and the memory, and allocates all that training needs.
    /// Without `validation`, the end of `data` is held out.
    pub fn new(model: Model, data: Dataset, validation: Option<Dataset>, options: TrainOptions) -> Result<Self> {
        let Model { device, architecture, parameters, from_scratch, .. } = &model;
        let settled = Subject { device, architecture, parameters, from_scratch: *from_scratch, loaded: true }
            .settle(data, validation, options)?;
        Self::start(model, settled, None)
    }

    /// Continues from the run's latest checkpoint, if it has one; `model` then holds that checkpoint's weights.
    pub(super) fn start(model: Model, settled: Settled, mut run: Option<Run>) -> Result<Self> {
        let (tokens, memory) =
            (settled.plan.batch_size * settled.plan.seq_len, &mut Memory::allocating(model.backend()));
        let mut learner =
            Learner::new(memory, &model.architecture, &model.parameters, tokens, settled.options.recompute)?;
        let step = run.as_mut().map_or(Ok(0), |run| run.restore(&model, &mut learner))?;
        let validate = (step == 0 && settled.validation.is_some()).then_some(Action::Validate);
        let (queue, now) = ([Action::Announce].into_iter().chain(validate).collect(), Instant::now());
        Ok(Self {
            model,
            settled,
            learner,
            batch: Batch::default(),
            run,
            step,
            queue,
            stopping: false,
            ended: false,
            started: now,
            saved: (step, now),
        })
    }

    /// What the run is going to do.
    pub fn plan(&self) -> &Plan {
        &self.settled.plan
    }

    pub(crate) fn steps_done(&self) -> u64 {
        self.step
    }

    /// The model, as trained so far.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Gives the model back, and frees the rest.
    pub fn into_model(self) -> Model {
        self.model
    }

    /// Makes no more steps. The remaining events end with [`Event::Done`].
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// A parameter's gradient in the last step, before clipping, laid out as in a Hugging Face file.
    pub async fn gradient(&self, name: &str) -> Result<Vec<f32>> {
        let index = self.model.index_of(name)?;
        let gradient =
            self.learner.gradients.tensors[index].as_ref().ok_or_else(|| error!(Usage, "`{name}` is frozen"))?;
        self.model.parameters[index].read_as_in_file(self.model.backend(), gradient).await
    }

    /// Does the next piece of work. `None` follows [`Event::Done`], or an error.
    pub async fn next_event(&mut self) -> Result<Option<Event>> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(None);
        }
        let is_over = self.stopping || self.step >= self.plan().steps;
        let unsaved = self.run.is_some() && self.saved.0 != self.step;
        let otherwise = if !is_over {
            Action::Step
        } else if unsaved {
            Action::Save
        } else {
            Action::Finish
        };
        if self.stopping {
            self.queue.retain(|action| !matches!(action, Action::Validate | Action::Sample));
        }
        let (action, step) = (self.queue.pop_front().unwrap_or(otherwise), self.step);
        let event = match action {
            Action::Announce => Event::Plan(self.plan().clone()),
            Action::Step => self.step().await?,
            Action::Validate => self.validate().await?,
            Action::Sample => self.sample().await?,
            Action::SaveBest(loss) => self.save(Some(loss)).await?,
            Action::Save => self.save(None).await?,
            Action::Finish => Event::Done {
                step,
                seconds: self.started.elapsed().as_secs_f64(),
                interrupted: step < self.plan().steps,
            },
        };
        if let Some(run) = &mut self.run {
            run.record(&event)?;
        }
        self.ended = matches!(action, Action::Finish);
        Ok(Some(event))
    }

    /// Forward and backward on each batch, then one update.
    async fn step(&mut self) -> Result<Event> {
        let start = Instant::now();
        let Self { model, settled: Settled { plan, options, rates, order, data, .. }, learner, batch, .. } = self;
        let (step, batch_size, len) = (self.step + 1, plan.batch_size as u64, plan.seq_len as u64);

        // Each token weighs one over the whole step's tokens, so accumulating changes no gradient.
        let weight = (1.0 / plan.tokens_per_step() as f64) as f32;
        learner.gradients.start_step();
        for part in 0..plan.grad_accum as u64 {
            let batch_index = self.step.wrapping_mul(plan.grad_accum as u64).wrapping_add(part);
            batch.start(plan.seq_len);
            for row in 0..batch_size {
                let first = if options.overfit_batch {
                    row * len
                } else {
                    order.start(batch_index.wrapping_mul(batch_size).wrapping_add(row))
                };
                batch.push(data.tokens(first..first + len + 1), weight);
            }
            let dropout = (options.dropout > 0.0).then(|| (options.dropout, mix(&[options.seed, step, part])));
            learner.pass.run(
                model,
                batch,
                Some(Learning { gradients: &mut learner.gradients, dropout, accumulate: part > 0 }),
            )?;
        }
        let backend = &*model.device.backend;
        let grad_norm = learner.gradient_norm(backend).await?;
        let loss = f64::from(backend.read_one(&learner.pass.total).await?);
        ensure!(
            loss.is_finite() && grad_norm.is_finite(),
            Diverged,
            "at step {step} the loss is {loss} and the gradient's norm {grad_norm}, so the run stopped without that update; lower --lr"
        );

        let (lr, clips) = (rates.at(step), options.grad_clip > 0.0);
        let gradient_scale = if clips { (options.grad_clip / (grad_norm + 1e-6)).min(1.0) } else { 1.0 };
        let TrainOptions { beta1, beta2, weight_decay, .. } = *options;
        let update = AdamW { step, learning_rate: lr, beta1, beta2, epsilon: 1e-8, weight_decay, gradient_scale };
        learner.update(backend, &model.parameters, &mut model.weights, &update)?;
        backend.finish().await?;

        let seconds = start.elapsed().as_secs_f64().max(1e-9);
        let (tokens_per_second, gflops) = (plan.tokens_per_step() as f64 / seconds, plan.flop_per_step / seconds / 1e9);
        self.step = step;
        self.queue_what_is_due();
        Ok(Event::Step { step, loss, grad_norm, lr, step_ms: seconds * 1e3, tokens_per_second, gflops })
    }

    fn queue_what_is_due(&mut self) {
        let Settled { options, plan, validation, .. } = &self.settled;
        let is_due =
            |every: Option<u64>| self.step == plan.steps || every.is_some_and(|every| self.step.is_multiple_of(every));
        let validate = validation.is_some() && is_due(options.eval_every);
        let sample = self.model.tokenizer.is_some() && options.sample_every != Some(0) && is_due(options.sample_every);
        let save = self.run.is_some()
            && (is_due(options.save_every) || (options.save_every.is_none() && self.saved.1.elapsed() > SAVE_INTERVAL));
        let actions = [(validate, Action::Validate), (sample, Action::Sample), (save, Action::Save)];
        self.queue.extend(actions.into_iter().filter_map(|(due, action)| due.then_some(action)));
    }

    async fn validate(&mut self) -> Result<Event> {
        let Settled { plan, options, validation, .. } = &self.settled;
        let (data, batches) =
            (validation.as_ref().expect("queued only with data"), options.eval_batches.unwrap_or(u64::MAX));
        let shape = (plan.batch_size, plan.seq_len);
        let result = evaluate(&self.model, &mut self.learner.pass, data, shape, batches, &Progress::silent()).await?;
        if self.step > 0 && self.run.as_ref().is_some_and(|run| result.loss < run.best_loss) {
            self.queue.push_front(Action::SaveBest(result.loss));
        }
        Ok(Event::Eval { step: self.step, loss: result.loss, tokens: result.tokens })
    }

    async fn sample(&self) -> Result<Event> {
        let options = GenerateOptions {
            max_tokens: SAMPLE_TOKENS,
            seed: self.settled.options.seed,
            ..GenerateOptions::default()
        };
        let (mut generator, mut text) = (self.model.generate("", &options)?, String::new());
        while let Some(piece) = generator.next_text().await? {
            text.push_str(&piece);
        }
        Ok(Event::Sample { step: self.step, text })
    }

    /// Saves the best weights, given their validation loss, or else the latest state.
    async fn save(&mut self, validation_loss: Option<f64>) -> Result<Event> {
        let (run, best) = (self.run.as_mut().expect("queued only with a run"), validation_loss.is_some());
        let path =
            run.save(&self.model, (!best).then_some(&self.learner), State { step: self.step, validation_loss }).await?;
        if !best {
            self.saved = (self.step, Instant::now());
        }
        Ok(Event::Checkpoint { step: self.step, path: path.display().to_string(), best })
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Iterator for Trainer {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_event()).transpose()
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Trainer(step {} of {})", self.step, self.plan().steps)
    }
}
