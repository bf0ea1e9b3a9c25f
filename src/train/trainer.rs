//! The trainer: a stepper that prints nothing and owns no thread.

use super::planning::SAMPLE_TOKENS;
use super::ranks::Exchange;
use super::run::{Run, Settings, checkpoint};
use super::step::{Outcome, Step};
use super::{Event, Host, Plan, Planned, Precision, Request, TrainOptions};
use crate::backend::{AdamW, Backend, Memory};
use crate::error::error;
use crate::evaluate::evaluate;
use crate::files::Sink;
use crate::formats::checkpoint::State;
use crate::formats::run_folder::RunFolder;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::FoundModel;
use crate::{Dataset, GenerateOptions, Model, Progress, Result};
use serde_json::json;
use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use web_time::{Duration, Instant};

const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Trains a model. Take events from it, with [`Trainer::next_event`] or as an iterator, until there are none.
pub struct Trainer {
    model: Model,
    planned: Planned,
    step: Step,
    /// The model's device, in the run's precision.
    backend: Arc<dyn Backend>,
    exchange: Option<Exchange>,
    run: Option<Run>,
    updates: u64,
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
        let data: Vec<_> = [data].into_iter().chain(validation).collect();
        let mut request = Request { options, ..Request::default() };
        request.model_options.weights = model.parameters().weights;
        if let Some(files) = data.iter().map(|data| data.files.as_deref().cloned()).collect::<Option<Vec<_>>>() {
            (request.data, request.data_options) = files[0].clone();
            request.val_data = files.get(1).map_or(Vec::new(), |(paths, _)| paths.clone());
        }
        // The plan counts the weights, which have their memory already.
        let mut device = model.device.clone();
        device.memory_limit = device.free_memory().map(|free| free.saturating_add(model.parameters().bytes()));
        let planned = Planned::new(
            request,
            &model.architecture,
            model.from_scratch,
            data,
            Host::alone(device, Progress::silent()),
        )?;
        Self::allocate(model, planned, None)
    }

    /// With a `checkpoint`, it goes on from there; `model` then stands for that checkpoint's weights.
    pub(crate) fn start(model: FoundModel, planned: Planned, checkpoint: Option<&TensorFile>) -> Result<Self> {
        let mut shared = json!(planned.options());
        (shared["data"], shared["version"]) = (json!(planned.fingerprints), json!(env!("CARGO_PKG_VERSION")));
        (shared["model"], shared["checkpoint"]) =
            (model.identity()?, json!(checkpoint.and_then(|file| file.metadata("state"))));
        // A rank with less memory may take more passes.
        shared["pass_tokens"] = json!(null);
        planned.host.ranks.agree(shared)?;
        Self::allocate(model.build(&planned.host.device)?, planned, checkpoint)
    }

    fn allocate(mut model: Model, planned: Planned, checkpoint: Option<&TensorFile>) -> Result<Self> {
        model
            .tokenizer
            .iter_mut()
            .zip(&planned.data.origin.layout)
            .for_each(|(tokenizer, layout)| tokenizer.adopt(layout));
        let mut step = Step::new(&mut Memory::allocating(model.backend()), &model.architecture, planned.capacity())?;
        let updates = checkpoint.map_or(Ok(0), |file| checkpoint::restore(&mut step.optimizer, &model, file))?;
        let validate =
            (updates == 0 && planned.host.ranks.leads() && planned.validation.is_some()).then_some(Action::Validate);
        let in_bf16 = model.backend().in_bf16().filter(|_| planned.plan.precision == Precision::Bf16);
        Ok(Self {
            backend: in_bf16.unwrap_or_else(|| model.device.backend.clone()),
            exchange: Exchange::new(&planned.host.ranks),
            model,
            planned,
            step,
            run: None,
            updates,
            queue: [Action::Announce].into_iter().chain(validate).collect(),
            stopping: false,
            ended: false,
            started: Instant::now(),
            saved: (updates, Instant::now()),
        })
    }

    /// Writes a checkpoint into `folder`, from which [`Trainer::resume`] goes on, and which is a model too.
    /// From then on the folder is this trainer's run, and gets its checkpoints and metrics as they fall due.
    /// A folder that holds another run or a model is refused.
    pub async fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let is_announced = !matches!(self.queue.front(), Some(Action::Announce));
        let metrics =
            if is_announced { format!("{}\n", json!(Event::Plan(self.plan().clone()))) } else { String::new() };
        self.save_after(folder.as_ref(), &metrics).await
    }

    /// As `save`. If the run is new, these lines start its metrics.
    pub(crate) async fn save_after(&mut self, folder: &Path, metrics: &str) -> Result<()> {
        let is_own = |run: &Run| {
            run.folder.path.canonicalize().is_ok_and(|own| folder.canonicalize().is_ok_and(|given| given == own))
        };
        if !self.run.as_ref().is_some_and(is_own) {
            self.begin_run(folder, metrics, false)?;
        }
        self.checkpoint(None).await.map(drop)
    }

    /// Makes `folder` this trainer's run.
    pub(crate) fn begin_run(&mut self, folder: &Path, metrics: &str, overwrite: bool) -> Result<()> {
        self.keep_in(Run::begin(RunFolder::at(folder), &self.model, &self.settings(), metrics, overwrite)?)
    }

    pub(super) fn keep_in(&mut self, mut run: Run) -> Result<()> {
        run.continue_at(self.updates, &self.settings())?;
        self.run = Some(run);
        Ok(())
    }

    /// What else decided its data's tokens, beside the options.
    #[cfg(feature = "gui")]
    pub(crate) fn settled(&self) -> &crate::data::Settled {
        &self.planned.request.data_options.settled
    }

    fn settings(&self) -> Settings {
        Settings::new(self.planned.request.clone(), self.plan().ranks, self.planned.fingerprints.clone())
    }

    /// Writes a checkpoint that belongs to no run, with `files` inside. [`Trainer::start`] goes on from it.
    #[cfg_attr(not(feature = "gui"), allow(dead_code))]
    pub(crate) async fn write_checkpoint(
        &self,
        sink: &mut (dyn Sink + Send),
        files: Vec<(&str, String)>,
    ) -> Result<()> {
        let state = State { step: self.updates, validation_loss: None };
        checkpoint::write(sink, &self.model, Some(&self.step.optimizer), state, files).await
    }

    /// Sends the operations of every later step through a wrapper, which may time or count them.
    pub(crate) fn wrap_backend<B: Backend + 'static>(&mut self, wrap: impl FnOnce(Arc<dyn Backend>) -> B) {
        self.backend = Arc::new(wrap(self.backend.clone()));
    }

    /// What the run is going to do.
    pub fn plan(&self) -> &Plan {
        &self.planned.plan
    }

    pub(crate) fn steps_done(&self) -> u64 {
        self.updates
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
        // Among ranks it is only a request, until the next step has told them all.
        *self.exchange.as_mut().map_or(&mut self.stopping, |exchange| &mut exchange.stopping) = true;
    }

    /// A parameter's gradient in the last step, before clipping, laid out as in a Hugging Face file.
    pub async fn gradient(&self, name: &str) -> Result<Vec<f32>> {
        let index = self.model.index_of(name)?;
        let gradient =
            self.step.gradients.tensors[index].as_ref().ok_or_else(|| error!(Usage, "`{name}` is frozen"))?;
        self.model.parameters()[index].read_as_in_file(self.model.backend(), gradient).await
    }

    /// Does the next piece of work. `None` follows [`Event::Done`], or an error.
    pub async fn next_event(&mut self) -> Result<Option<Event>> {
        if std::mem::replace(&mut self.ended, true) {
            return Ok(None);
        }
        let is_over = self.stopping || self.updates >= self.plan().steps;
        let unsaved = self.run.is_some() && self.saved.0 != self.updates;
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
        let (action, step) = (self.queue.pop_front().unwrap_or(otherwise), self.updates);
        let event = match action {
            Action::Announce => Event::Plan(self.plan().clone()),
            Action::Step => self.step().await?,
            Action::Validate => self.validate().await?,
            Action::Sample => self.sample().await?,
            Action::SaveBest(loss) => self.checkpoint(Some(loss)).await?,
            Action::Save => self.checkpoint(None).await?,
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

    async fn step(&mut self) -> Result<Event> {
        let (start, planned, step) = (Instant::now(), &self.planned, self.updates + 1);
        let windows = (0..planned.plan.sequences_per_step()).map(|index| planned.window(self.updates, index));
        let (targets, inputs) = windows
            .fold((0, 0), |(targets, inputs), window| (targets + window.targets, inputs + window.inputs() as u64));
        // Each target weighs one over the whole step's targets, so neither passes nor ranks change a gradient.
        self.step.batches.start(
            &planned.data,
            planned.windows_of(planned.host.ranks.rank(), self.updates),
            (1.0 / targets as f64) as f32,
        );

        let (&TrainOptions { beta1, beta2, weight_decay, grad_clip, .. }, lr) =
            (planned.options(), planned.rates.at(step));
        let update = AdamW { step, learning_rate: lr, beta1, beta2, epsilon: 1e-8, weight_decay, gradient_scale: 1.0 };
        let taken =
            self.step.take(&*self.backend, &mut self.model, &planned.data, self.exchange.as_mut(), (update, grad_clip));
        let Outcome { loss, norm: grad_norm, flop } = taken.await?;

        self.stopping |= self.exchange.as_ref().is_some_and(|exchange| exchange.stopping);
        self.updates = step;
        self.queue_what_is_due();
        let seconds = start.elapsed().as_secs_f64().max(1e-9);
        let (tokens_per_second, gflops) = (inputs as f64 / seconds, flop / seconds / 1e9);
        Ok(Event::Step { step, loss, grad_norm, lr, step_ms: seconds * 1e3, tokens_per_second, gflops })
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

    async fn validate(&mut self) -> Result<Event> {
        let (Planned { plan, validation, .. }, Step { network, head, batches, .. }) = (&self.planned, &mut self.step);
        let data = validation.as_ref().expect("queued only with data");
        let windows = self.planned.options().eval_batches.unwrap_or(u64::MAX).saturating_mul(plan.batch_size as u64);
        let result =
            evaluate(&self.model, (&mut **network, head, batches), data, plan.seq_len, windows, &Progress::silent())
                .await?;
        if self.updates > 0 && self.run.as_ref().is_some_and(|run| result.loss < run.best_loss) {
            self.queue.push_front(Action::SaveBest(result.loss));
        }
        Ok(Event::Eval { step: self.updates, loss: result.loss, tokens: result.tokens })
    }

    async fn sample(&self) -> Result<Event> {
        let options = GenerateOptions {
            max_tokens: SAMPLE_TOKENS,
            seed: self.planned.options().seed,
            ..GenerateOptions::default()
        };
        // For examples, the answer to a held-out prompt; for running text, a new one.
        let data = self.planned.validation.as_ref().unwrap_or(&self.planned.data);
        let prompt = data
            .example_count()
            .map(|_| data.marked(&data.window(0, 0)).map_while(|(token, is_target)| (!is_target).then_some(token)));
        let (mut generator, mut text) =
            (self.model.generate_from(prompt.into_iter().flatten().collect(), None, &options)?, String::new());
        while let Some(piece) = generator.next_text().await? {
            text.push_str(&piece);
        }
        Ok(Event::Sample { step: self.updates, text })
    }

    /// Saves the best weights, given their validation loss, or else the latest state.
    async fn checkpoint(&mut self, validation_loss: Option<f64>) -> Result<Event> {
        let (run, best) = (self.run.as_mut().expect("queued only with a run"), validation_loss.is_some());
        let path = run
            .save(&self.model, (!best).then_some(&self.step.optimizer), State { step: self.updates, validation_loss })
            .await?;
        if !best {
            self.saved = (self.updates, Instant::now());
        }
        Ok(Event::Checkpoint { step: self.updates, path: path.display().to_string(), best })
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
