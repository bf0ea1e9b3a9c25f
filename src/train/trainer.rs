//! The trainer: a stepper that prints nothing and owns no thread.

use super::loss_scale::Verdict;
use super::ranks::Exchange;
use super::run::{Run, checkpoint};
use super::step::{Outcome, Step};
use super::{Event, Host, Plan, Planned, Request, TrainOptions};
use crate::backend::{AdamW, Backend};
use crate::error::{ensure, error};
use crate::evaluate::evaluate;
use crate::formats::checkpoint::{LossScale, State};
use crate::formats::run_record::{Validation, Validations};
use crate::formats::tensor_file::TensorFile;
use crate::model::Network;
use crate::model::load::FoundModel;
use crate::{Dataset, Device, Evaluation, Model, Precision, Progress, Result};
use serde_json::json;
use std::collections::VecDeque;
use std::sync::Arc;
use web_time::{Duration, Instant};

const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Trains a model. Take events from it, with [`Trainer::next_event`] or as an iterator, until there are none.
pub struct Trainer {
    pub(super) model: Model,
    pub(super) planned: Planned,
    pub(super) step: Step,
    /// The model's device, in the run's precision.
    pub(super) backend: Arc<dyn Backend>,
    exchange: Option<Exchange>,
    pub(super) run: Option<Run>,
    updates: u64,
    /// From the first step of a run that was asked to be in f16, whatever its device: ranks must agree on it.
    pub(super) loss_scale: Option<LossScale>,
    /// What comes next. An action stays in front until it is done, so a future that is dropped loses nothing.
    queue: VecDeque<Action>,
    pub(super) validations: Validations,
    stopping: Option<Stop>,
    ended: bool,
    started: Instant,
    /// The step and the time of the latest checkpoint.
    pub(super) saved: (u64, Instant),
}

/// Why a run ends before its last step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    OutOfPatience,
    Asked,
}

impl Stop {
    pub const ALL: [Self; 2] = [Self::OutOfPatience, Self::Asked];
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
        let (model, data) = (model.into_trainable()?, Vec::from_iter([data].into_iter().chain(validation)));
        let mut request = Request { options, ..Request::default() };
        request.model_options.weights = model.parameters().weights;
        if let Some(files) = data.iter().map(|data| data.files.as_deref().cloned()).collect::<Option<Vec<_>>>() {
            (request.data, request.data_options) = files[0].clone();
            request.val_data = files.get(1).map_or(Vec::new(), |(paths, _)| paths.clone());
        }
        // The plan counts the weights, which have their memory already.
        let mut device = model.device.pinned();
        device.memory_limit = device.free_memory().map(|free| free.saturating_add(model.parameters().bytes()));
        let prepare = |device: Device| -> Result<_> {
            let (host, architecture) = (Host::alone(device, Progress::silent()), &model.architecture);
            let planned = Planned::new(request.clone(), architecture, model.from_scratch, data.clone(), host)?;
            Ok((planned.allocate_step(architecture)?, planned))
        };
        match prepare(device) {
            Ok((step, planned)) => Self::assemble(model, planned, step, None),
            Err(error) => {
                let cpu = model.device.cpu_instead(error)?;
                let (step, planned) = prepare(cpu.clone())?;
                Self::assemble(pollster::block_on(model.copied_to(&cpu))?, planned, step, None)
            }
        }
    }

    /// With a `checkpoint`, it goes on from there; `model` then stands for that checkpoint's weights.
    pub(crate) fn start(model: &FoundModel, mut planned: Planned, checkpoint: Option<&TensorFile>) -> Result<Self> {
        let mut shared = json!(planned.options());
        (shared["data"], shared["version"]) = (json!(planned.fingerprints), json!(env!("CARGO_PKG_VERSION")));
        (shared["model"], shared["checkpoint"]) =
            (model.identity()?, json!(checkpoint.and_then(|file| file.metadata("state"))));
        // A rank with less memory may take more passes.
        shared["pass_tokens"] = json!(null);
        planned.host.ranks.agree(shared)?;
        let allocate = |planned: &Planned| -> Result<_> {
            let model = model.build_as(planned.stored(&model.architecture), &planned.host.device)?;
            // As it is stored, which decides the size of a chunk of logits.
            let step = planned.allocate_step(&model.architecture)?;
            Ok((model, step))
        };
        let (model, step) = allocate(&planned).or_else(|error| {
            planned.place_on(&planned.host.device.cpu_instead(error)?, &model.architecture, model.is_from_scratch())?;
            allocate(&planned)
        })?;
        Self::assemble(model, planned, step, checkpoint)
    }

    fn assemble(
        mut model: Model,
        mut planned: Planned,
        mut step: Step,
        checkpoint: Option<&TensorFile>,
    ) -> Result<Self> {
        model.origin.checkpoint = None;
        planned.prepare(&mut model)?;
        model
            .tokenizer
            .iter_mut()
            .zip(&planned.data.origin.layout)
            .for_each(|(tokenizer, layout)| tokenizer.adopt(layout));
        let State { step: updates, loss_scale, .. } =
            checkpoint.map_or(Ok(State::default()), |file| checkpoint::restore(&mut step.optimizer, &model, file))?;
        let loss_scale = loss_scale.filter(|_| planned.options().precision == Precision::F16);
        if loss_scale.is_some_and(|scale| scale.is_in_f32) && planned.plan.precision == Precision::F16 {
            planned.plan.precision = Precision::F32;
            planned.plan.notes.push("this run has outgrown the range of f16, and goes on in f32".to_owned());
        }
        let validate =
            (updates == 0 && planned.host.ranks.leads() && planned.validation.is_some()).then_some(Action::Validate);
        Ok(Self {
            backend: planned.backend()?,
            exchange: Exchange::new(&planned.host.ranks),
            model,
            planned,
            step,
            run: None,
            updates,
            loss_scale,
            queue: [Action::Announce].into_iter().chain(validate).collect(),
            validations: Validations::default(),
            stopping: None,
            ended: false,
            started: Instant::now(),
            saved: (updates, Instant::now()),
        })
    }

    /// Sends the operations of every later step through a wrapper, which may time or count them.
    pub(crate) fn wrap_backend<B: Backend + 'static>(&mut self, wrap: impl FnOnce(Arc<dyn Backend>) -> B) {
        self.backend = Arc::new(wrap(self.backend.clone()));
    }

    /// What the run is going to do.
    pub fn plan(&self) -> &Plan {
        &self.planned.plan
    }

    /// With everything settled.
    pub(crate) fn request(&self) -> &Request {
        &self.planned.request
    }

    pub(crate) fn steps_done(&self) -> u64 {
        self.updates
    }

    /// The model, as trained so far.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Gives the model back, and frees the rest.
    pub fn into_model(mut self) -> Model {
        self.model.end_training();
        self.model
    }

    /// Makes no more steps. The remaining events end with [`Event::Done`].
    pub fn stop(&mut self) {
        self.stop_for(Stop::Asked);
    }

    fn stop_for(&mut self, why: Stop) {
        // Among ranks it is only a request, until the next step has told them all.
        self.exchange.as_mut().map_or(&mut self.stopping, |exchange| &mut exchange.stopping).get_or_insert(why);
    }

    pub(super) fn stop_if_out_of_patience(&mut self) {
        let patience = self.planned.options().patience.filter(|&patience| patience > 0);
        if patience.is_some_and(|patience| self.validations.without_gain() >= patience)
            && self.updates < self.plan().steps
        {
            self.stop_for(Stop::OutOfPatience);
        }
    }

    /// A parameter's gradient in the last step, before clipping, laid out as in a Hugging Face file.
    pub async fn gradient(&self, name: &str) -> Result<Vec<f32>> {
        let index = self.model.index_of(name)?;
        let gradient =
            self.step.gradients.tensors[index].as_ref().ok_or_else(|| error!(Usage, "`{name}` is frozen"))?;
        let mut values = self.model.parameters()[index].read_as_in_file(self.model.backend(), gradient).await?;
        values.iter_mut().for_each(|value| *value /= self.step.gradient_factor as f32);
        Ok(values)
    }

    /// Does the next piece of work. `None` follows [`Event::Done`], or an error. Before an error, a run saves the steps
    /// that it has made, if it can. If the future is dropped, the next call takes the same work up again.
    pub async fn next_event(&mut self) -> Result<Option<Event>> {
        while !self.ended {
            let error = match self.advance().await {
                Ok(event) => return Ok(Some(event)),
                // An update that is half made must be neither saved nor repeated.
                Err(error) if self.ended => return Err(error),
                Err(error) => error,
            };
            if let Err(error) = self.go_on_with_cpu(error).await {
                let error = self.save_despite(error).await;
                self.ended = true;
                return Err(error);
            }
        }
        Ok(None)
    }

    pub(super) fn is_announced(&self) -> bool {
        !matches!(self.queue.front(), Some(Action::Announce))
    }

    pub(super) fn is_unsaved(&self) -> bool {
        self.run.is_some() && self.saved.0 != self.updates
    }

    async fn advance(&mut self) -> Result<Event> {
        if self.stopping.is_some() {
            self.queue.retain(|action| !matches!(action, Action::Step | Action::Validate | Action::Sample));
        }
        if self.queue.is_empty() {
            self.queue.push_back(match self.stopping.is_some() || self.updates >= self.plan().steps {
                false => Action::Step,
                true if self.is_unsaved() => Action::Save,
                true => Action::Finish,
            });
        }
        let event = match self.queue[0] {
            Action::Announce => Event::Plan(self.plan().clone()),
            Action::Step => self.step().await?,
            Action::Validate => self.validate().await?,
            Action::Sample => self.planned.sample(&self.model, self.updates).await?,
            Action::SaveBest(loss) => self.checkpoint(Some(loss)).await?,
            Action::Save => self.checkpoint(None).await?,
            Action::Finish => self.backend.finish().await.map(|()| self.done())?,
        };
        self.ended = matches!(self.queue.pop_front(), Some(Action::Finish));
        self.record(&event).map(|()| event)
    }

    fn done(&self) -> Event {
        let (validations, stop) = (&self.validations, self.stopping.filter(|_| self.updates < self.plan().steps));
        Event::Done {
            step: self.updates,
            seconds: self.started.elapsed().as_secs_f64(),
            interrupted: stop == Some(Stop::Asked),
            stopped_early: stop == Some(Stop::OutOfPatience),
            loss_before: validations.at(0),
            best_loss: validations.best().map(|best| best.loss),
            best_step: validations.best().map(|best| best.step),
            last_loss: validations.last().map(|last| last.loss),
            overfitted: validations.show_overfitting(),
        }
    }

    pub(super) fn record(&mut self, event: &Event) -> Result<()> {
        self.run.as_mut().map_or(Ok(()), |run| run.record(event))
    }

    /// Of the next step. In f16 it tries until nothing overflows; data and dropout depend only on the step's number.
    async fn find_gradient(&mut self) -> Result<Outcome> {
        let targets: u64 = self.planned.windows(self.updates).map(|window| window.targets).sum();
        if self.planned.options().precision == Precision::F16 {
            self.loss_scale.get_or_insert_with(|| LossScale::for_a_step_of(targets));
        }
        loop {
            let (planned, factor) = (&self.planned, self.loss_scale.map_or(1.0, LossScale::factor));
            // Each target weighs one over the whole step's targets, so neither passes nor ranks change a gradient.
            let windows = planned.windows_of(planned.host.ranks.rank(), self.updates);
            self.step.batches.start(&planned.data, windows, (factor / targets as f64) as f32);
            self.step.gradient_factor = factor;
            let outcome =
                self.step.find_gradient(&*self.backend, &self.model, &planned.data, self.exchange.as_mut()).await?;
            match self.loss_scale.as_mut().map_or(Verdict::Keep, |scale| scale.judge(&outcome)) {
                Verdict::Keep => return Ok(outcome),
                Verdict::Repeat => {}
                Verdict::RepeatInF32(why) => {
                    let step = self.updates + 1;
                    planned.host.progress.notice(&format!("At step {step} {why}, so the run goes on in f32."));
                    self.planned.plan.precision = Precision::F32;
                    self.backend = self.planned.backend()?;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Event> {
        let (start, step) = (Instant::now(), self.updates + 1);
        let (Outcome { loss, norm, flop, .. }, planned) = (self.find_gradient().await?, &self.planned);
        ensure!(
            loss.is_finite() && norm.is_finite(),
            Diverged,
            "at step {step} the loss is {loss} and the gradient's norm {norm}, so the run stopped without that update; lower --lr"
        );

        let (&TrainOptions { beta1, beta2, weight_decay, grad_clip, .. }, learning_rate) =
            (planned.options(), planned.rates.at(step));
        let update = AdamW { step, learning_rate, beta1, beta2, epsilon: 1e-8, weight_decay, gradient_scale: 1.0 };
        self.step
            .update(&*self.backend, &mut self.model, update, [norm, grad_clip])
            .inspect_err(|_| self.ended = true)?;

        self.stopping = self.stopping.or(self.exchange.as_ref().and_then(|exchange| exchange.stopping));
        self.updates = step;
        self.queue_what_is_due();

        let seconds = start.elapsed().as_secs_f64().max(1e-9);
        let inputs: u64 = self.planned.windows(step - 1).map(|window| window.inputs() as u64).sum();
        Ok(Event::Step {
            step,
            loss,
            grad_norm: norm,
            lr: learning_rate,
            step_ms: seconds * 1e3,
            tokens_per_second: inputs as f64 / seconds,
            gflops: flop / seconds / 1e9,
            loss_scale: (self.plan().precision == Precision::F16).then_some(self.step.gradient_factor),
        })
    }

    fn queue_what_is_due(&mut self) {
        let (Planned { plan, validation, host, .. }, options) = (&self.planned, self.planned.options());
        let is_due = |every: Option<u64>| {
            self.updates == plan.steps || every.is_some_and(|every| self.updates.is_multiple_of(every))
        };
        let validate = host.ranks.leads() && validation.is_some() && is_due(options.eval_every);
        let sample = host.ranks.leads()
            && self.model.tokenizer.is_some()
            && options.sample_every != Some(0)
            && is_due(options.sample_every);
        let save = self.run.is_some()
            && (is_due(options.save_every) || (options.save_every.is_none() && self.saved.1.elapsed() > SAVE_INTERVAL));
        let actions = [(validate, Action::Validate), (sample, Action::Sample), (save, Action::Save)];
        self.queue.extend(actions.into_iter().filter_map(|(due, action)| due.then_some(action)));
    }

    pub(super) async fn evaluate(&mut self) -> Result<Evaluation> {
        let (Planned { plan, validation, .. }, Step { network, head, batches, .. }) = (&self.planned, &mut self.step);
        let (data, windows) = (validation.as_ref().expect("asked only with data"), self.planned.validation_windows());
        let buffers: (&mut dyn Network, _, _) = (&mut **network, head, batches);
        evaluate(&self.model, buffers, data, (plan.seq_len, windows), &Progress::silent(), None).await
    }

    async fn validate(&mut self) -> Result<Event> {
        let result = self.evaluate().await?;
        if self.updates > 0 && self.run.as_ref().is_some_and(|run| result.loss < run.best_loss) {
            self.queue.insert(1, Action::SaveBest(result.loss));
        }
        self.validations.push(Validation { step: self.updates, loss: result.loss, tokens: result.tokens });
        self.stop_if_out_of_patience();
        Ok(Event::Eval { step: self.updates, loss: result.loss, tokens: result.tokens })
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
        write!(f, "Trainer(step {} of {})", self.updates, self.plan().steps)
    }
}
