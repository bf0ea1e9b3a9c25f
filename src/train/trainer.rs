//! The trainer: a stepper that prints nothing and owns no thread.

use super::evaluate::{evaluate, fill};
use super::learner::Learner;
use super::plan::{SAMPLE_TOKENS, Settled, Subject, keep};
use super::ranks::{Exchange, Ranks};
use super::run::{Run, state_of};
use super::{Event, Plan, Precision, TrainOptions};
use crate::backend::{AdamW, Backend, Memory};
use crate::error::{ensure, error};
use crate::formats::checkpoint::State;
use crate::formats::tensor_file::TensorFile;
use crate::model::parameters::Gradients;
use crate::model::pass::{Batch, Learning};
use crate::{Dataset, GenerateOptions, Model, Progress, Result, mix};
use std::collections::VecDeque;
use std::sync::Arc;
use web_time::{Duration, Instant};

const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Trains a model. Take events from it, with [`Trainer::next_event`] or as an iterator, until there are none.
pub struct Trainer {
    model: Model,
    settled: Settled,
    pub(crate) learner: Learner,
    /// The model's device, in the run's precision.
    backend: Arc<dyn Backend>,
    exchange: Option<Exchange>,
    /// If set, the last step's seconds in the forward pass, the loss, the backward pass and the update.
    pub(crate) phases: Option<[f64; 4]>,
    batch: Batch,
    run: Option<Run>,
    /// Updates made.
    step: u64,
    /// What comes before the next step.
    queue: VecDeque<Action>,
    /// Among ranks, a stop is only a request until the next step has told them all.
    asked_to_stop: bool,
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
        let settled = Subject {
            device,
            architecture,
            parameters,
            from_scratch: *from_scratch,
            loaded: true,
            ranks: Ranks::default(),
        }
        .settle(data, validation, options)?;
        Self::start(model, settled, None, None)
    }

    /// With a `checkpoint`, it continues from there; `model` then holds that checkpoint's weights.
    pub(super) fn start(
        model: Model,
        settled: Settled,
        mut run: Option<Run>,
        checkpoint: Option<&TensorFile>,
    ) -> Result<Self> {
        let (Settled { plan, options, ranks, .. }, memory) = (&settled, &mut Memory::allocating(model.backend()));
        let mut learner = Learner::new(
            memory,
            &model.architecture,
            &model.parameters,
            plan.batch_size * plan.seq_len,
            keep(options.recompute, plan.precision),
        )?;
        let step = checkpoint.map_or(Ok(0), |file| {
            state_of(file).and_then(|state| learner.restore(&model, file).map(|()| state.step))
        })?;
        run.as_mut().map_or(Ok(()), |run| run.continue_at(step))?;
        let validate = (step == 0 && ranks.leads() && settled.validation.is_some()).then_some(Action::Validate);
        let in_bf16 = model.backend().in_bf16().filter(|_| plan.precision == Precision::Bf16);
        Ok(Self {
            backend: in_bf16.unwrap_or_else(|| model.device.backend.clone()),
            exchange: Exchange::new(ranks),
            model,
            settled,
            learner,
            phases: None,
            batch: Batch::default(),
            run,
            step,
            queue: [Action::Announce].into_iter().chain(validate).collect(),
            asked_to_stop: false,
            stopping: false,
            ended: false,
            started: Instant::now(),
            saved: (step, Instant::now()),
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
        self.asked_to_stop = true;
        self.stopping |= self.exchange.is_none();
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

    /// Forward and backward on each of this rank's batches. Returns the step's inputs on all ranks.
    async fn accumulate(&mut self) -> Result<u64> {
        let Self {
            model,
            settled: Settled { plan, options, order, data, ranks, .. },
            learner,
            backend,
            exchange,
            phases,
            batch,
            step,
            ..
        } = self;
        let (size, sequences, (windows, apart)) =
            (plan.batch_size as u64, plan.sequences_per_step(), data.consecutive(plan.seq_len));
        let window = |index: u64| {
            let at = if options.overfit_batch {
                index % (size * plan.ranks as u64) % windows * apart
            } else {
                order.start(step.wrapping_mul(sequences).wrapping_add(index))
            };
            data.window(at, plan.seq_len)
        };
        // Each target weighs one over the whole step's targets, so neither accumulating nor ranks change a gradient.
        let (targets, inputs) = (0..sequences)
            .map(window)
            .fold((0, 0), |(targets, inputs), window| (targets + window.targets, inputs + window.inputs() as u64));
        learner.gradients.start_step();
        for turn in 0..plan.grad_accum {
            let part = (turn * plan.ranks + ranks.rank()) as u64;
            fill(batch, data, (part * size..(part + 1) * size).map(window), (1.0 / targets as f64) as f32);
            let mut send = exchange
                .as_mut()
                .filter(|_| turn + 1 == plan.grad_accum)
                .map(|exchange| |gradients: &Gradients, first| exchange.offer(&**backend, gradients, first));
            let learning = Learning {
                gradients: &mut learner.gradients,
                dropout: (options.dropout > 0.0).then(|| (options.dropout, mix(&[options.seed, *step + 1, part]))),
                accumulate: turn > 0,
                seconds: phases.as_mut().map(|phases| &mut phases[..]),
                finished: send.as_mut().map(|send| send as _),
            };
            learner.pass.run(&**backend, &model.weights, batch, Some(learning)).await?;
        }
        Ok(inputs)
    }

    /// The gradients of a step's batches, then one update.
    async fn step(&mut self) -> Result<Event> {
        let (start, step) = (Instant::now(), self.step + 1);
        self.phases = self.phases.map(|_| [0.0; 4]);
        let inputs = self.accumulate().await?;
        let Self { model, settled: Settled { plan, options, rates, .. }, learner, backend, .. } = self;
        let mut shared = [backend.read_one(&learner.pass.total).await?, f32::from(self.asked_to_stop)];
        self.exchange
            .as_mut()
            .map_or(Ok(()), |exchange| exchange.finish(&**backend, &mut learner.gradients, &mut shared))?;
        self.stopping |= shared[1] > 0.0;
        let (loss, grad_norm) = (f64::from(shared[0]), learner.gradient_norm(&**backend).await?);
        ensure!(
            loss.is_finite() && grad_norm.is_finite(),
            Diverged,
            "at step {step} the loss is {loss} and the gradient's norm {grad_norm}, so the run stopped without that update; lower --lr"
        );

        let (lr, clips) = (rates.at(step), options.grad_clip > 0.0);
        let gradient_scale = if clips { (options.grad_clip / (grad_norm + 1e-6)).min(1.0) } else { 1.0 };
        let TrainOptions { beta1, beta2, weight_decay, .. } = *options;
        let update = AdamW { step, learning_rate: lr, beta1, beta2, epsilon: 1e-8, weight_decay, gradient_scale };
        learner.update(&**backend, &model.parameters, &mut model.weights, &update)?;
        backend.finish().await?;

        let seconds = start.elapsed().as_secs_f64().max(1e-9);
        self.phases = self
            .phases
            .map(|[forward, loss, backward, _]| [forward, loss, backward, seconds - forward - loss - backward]);
        let tokens_per_second = inputs as f64 / seconds;
        let gflops = tokens_per_second * plan.flop_per_step / plan.tokens_per_step() as f64 / 1e9;
        self.step = step;
        self.queue_what_is_due();
        Ok(Event::Step { step, loss, grad_norm, lr, step_ms: seconds * 1e3, tokens_per_second, gflops })
    }

    fn queue_what_is_due(&mut self) {
        let Settled { options, plan, validation, ranks, .. } = &self.settled;
        let is_due =
            |every: Option<u64>| self.step == plan.steps || every.is_some_and(|every| self.step.is_multiple_of(every));
        let validate = ranks.leads() && validation.is_some() && is_due(options.eval_every);
        let sample = ranks.leads()
            && self.model.tokenizer.is_some()
            && options.sample_every != Some(0)
            && is_due(options.sample_every);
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
        // For examples, the answer to a held-out prompt; for running text, a new one.
        let data = self.settled.validation.as_ref().unwrap_or(&self.settled.data);
        let prompt = data
            .example_count()
            .map(|_| data.marked(&data.window(0, 0)).map_while(|(token, is_target)| (!is_target).then_some(token)));
        let (mut generator, mut text) =
            (self.model.generate_from(prompt.into_iter().flatten().collect(), &options)?, String::new());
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

#[cfg(feature = "gui")]
impl Trainer {
    pub(crate) fn folder(&self) -> Option<&std::path::Path> {
        self.run.as_ref().map(|run| &*run.folder)
    }

    /// Writes a checkpoint, after moving into a new run's folder with the metrics so far, if those are given.
    pub(crate) async fn save_now(&mut self, new: Option<(Run, &str)>) -> Result<()> {
        if let Some((mut run, metrics)) = new {
            crate::files::write_whole(&run.folder.join(super::run::METRICS), metrics.as_bytes())?;
            run.continue_at(self.step)?;
            self.run = Some(run);
        }
        self.save(None).await.map(drop)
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
