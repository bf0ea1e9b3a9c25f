//! The trainer: a stepper that prints nothing and owns no thread.

mod starting;
#[cfg(feature = "gui")]
mod steering;

use super::clock::{Clock, SPARE_STEPS};
use super::loss_scale::Verdict;
use super::preferences::{Preferences, Ranking};
use super::ranks::Exchange;
use super::run::Run;
use super::saving::SAVE_INTERVAL;
use super::step::{Outcome, Step};
use super::{Event, Plan, Planned, Request};
use crate::backend::Backend;
use crate::error::{ensure, error};
use crate::evaluate::evaluate;
use crate::formats::checkpoint::LossScale;
use crate::formats::run_record::{Validation, Validations};
use crate::model::Network;
use crate::{ErrorKind, Evaluation, Model, Precision, Progress, Result};
use std::collections::VecDeque;
use std::sync::Arc;
use web_time::Instant;

/// Trains a model. Take events from it, with [`Trainer::next_event`] or as an iterator, until there are none.
pub struct Trainer {
    pub(super) model: Model,
    pub(super) planned: Planned,
    pub(super) step: Step,
    /// The model's device, in the run's precision.
    pub(super) backend: Arc<dyn Backend>,
    exchange: Option<Exchange>,
    pub(super) preferences: Option<Preferences>,
    /// With `--minutes`, unless it has been resumed.
    pub(super) clock: Option<Clock>,
    pub(super) run: Option<Run>,
    updates: u64,
    /// From the first step of a run that was asked to be in f16, whatever its device: ranks must agree on it.
    pub(super) loss_scale: Option<LossScale>,
    /// What comes next. An action stays in front until it is done, so a future that is dropped loses nothing.
    queue: VecDeque<Action>,
    pub(super) validations: Validations,
    stopping: Option<Stop>,
    ended: bool,
    pub(super) started: Instant,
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
    Rehearse,
    Announce,
    ScoreReferences,
    Step,
    KeepTime,
    Validate,
    SaveBest(f64),
    Sample,
    Save,
    Finish,
}

/// What a piece of work has come to.
#[allow(clippy::large_enum_variant)] // a step allocates nothing
pub(crate) enum Piece {
    Event(Event),
    /// Nothing to report.
    Silent,
    Ended,
}

impl Trainer {
    fn list_needed_references(&mut self) {
        let steps = match (&self.clock, self.plan().steps) {
            (Some(_), steps) => (SPARE_STEPS * steps as f64) as u64,
            // A model that has no name cannot be asked again, should the run be made longer.
            (None, _) if self.request().model.is_empty() && self.updates == 0 => u64::MAX,
            (None, steps) => steps,
        };
        self.list_references(steps, true);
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
        loop {
            match self.next_piece().await? {
                Piece::Event(event) => return Ok(Some(event)),
                Piece::Silent => {}
                Piece::Ended => return Ok(None),
            }
        }
    }

    /// The same, but it also returns between pieces of work that have no event, so that it can be told to stop.
    pub(crate) async fn next_piece(&mut self) -> Result<Piece> {
        while !self.ended {
            let error = match self.advance().await {
                Ok(event) => return Ok(event.map_or(Piece::Silent, Piece::Event)),
                // An update that is half made must be neither saved nor repeated.
                Err(error) if self.ended => return Err(error),
                // The action is still in front.
                Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Piece::Silent),
                Err(error) => error,
            };
            if let Err(error) = self.go_on_with_cpu(error).await {
                let error = self.save_despite(error).await;
                self.ended = true;
                return Err(error);
            }
        }
        Ok(Piece::Ended)
    }

    pub(super) fn is_announced(&self) -> bool {
        !matches!(self.queue.front(), Some(Action::Rehearse | Action::Announce))
    }

    pub(crate) fn is_unsaved(&self) -> bool {
        self.run.is_some() && self.saved.0 != self.updates
    }

    async fn advance(&mut self) -> Result<Option<Event>> {
        if self.stopping.is_some() {
            self.queue.retain(|action| {
                matches!(action, Action::Announce | Action::SaveBest(_) | Action::Save | Action::Finish)
            });
        }
        if self.queue.is_empty() {
            self.queue.push_back(match self.stopping.is_some() || self.updates >= self.plan().steps {
                false => Action::Step,
                true if self.is_unsaved() => Action::Save,
                true => Action::Finish,
            });
        }
        let (action, start) = (self.queue[0], Instant::now());
        let event = match action {
            Action::Rehearse => self.rehearse().await.map(|()| self.list_needed_references()).map(|()| None)?,
            Action::Announce => Some(Event::Plan(self.plan().clone())),
            Action::ScoreReferences if self.lacks_references() => {
                ensure!(self.updates == 0, Input, "the checkpoint lacks the reference of some pairs; start a new run");
                return self.score_references().await.map(|()| None);
            }
            Action::ScoreReferences => None,
            Action::Step => Some(self.step().await?),
            Action::KeepTime => self.keep_time().map(|()| None)?,
            Action::Validate => Some(self.validate().await?),
            Action::Sample => Some(self.planned.sample(&self.model, self.updates).await?),
            Action::SaveBest(loss) => Some(self.checkpoint(Some(loss)).await?),
            Action::Save => Some(self.checkpoint(None).await?),
            Action::Finish => Some(self.backend.finish().await.map(|()| self.done())?),
        };
        self.tell_clock(action, start.elapsed().as_secs_f64());
        self.ended = matches!(self.queue.pop_front(), Some(Action::Finish));
        event.iter().try_for_each(|event| self.record(event)).map(|()| event)
    }

    fn tell_clock(&mut self, action: Action, seconds: f64) {
        let Some(mut clock) = self.clock.take() else { return };
        match action {
            Action::Step => clock.count_steps(self.planned.size_of_step(self.updates - 1), seconds),
            Action::Validate => clock.validation = seconds,
            Action::Sample => clock.sample = seconds,
            Action::SaveBest(_) => clock.saved_byte = seconds / self.checkpoint_bytes()[0],
            Action::Save => clock.saved_byte = seconds / self.checkpoint_bytes()[1],
            _ => {}
        }
        self.clock = Some(clock);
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

    /// What a step's loss is a mean over: its targets, or its pairs.
    fn terms_of_step(&self, updates: u64) -> u64 {
        self.planned.windows(updates).map(|window| if self.preferences.is_some() { 1 } else { window.targets }).sum()
    }

    /// Of the step after so many updates, with its loss multiplied by `factor`.
    async fn try_gradient(&mut self, updates: u64, factor: f64) -> Result<Outcome> {
        let (planned, terms) = (&self.planned, self.terms_of_step(updates));
        // Each term weighs one over the whole step's, so neither passes nor ranks change a gradient. A pair is weighed
        // only once its losses are known.
        let weight = if self.preferences.is_some() { 1.0 } else { (factor / terms as f64) as f32 };
        self.step.batches.start_pairs(&planned.data, planned.windows_of(planned.host.ranks.rank(), updates), weight);
        self.step.gradient_factor = factor;
        let preferences = self.preferences.as_ref().map(|preferences| (preferences, terms));
        let (exchange, progress) = (self.exchange.as_mut(), &planned.host.progress);
        self.step.find_gradient(&*self.backend, &self.model, &planned.data, preferences, exchange, progress).await
    }

    /// Does the work of that step before the first, and changes nothing.
    pub(super) async fn rehearse_step(&mut self, updates: u64) -> Result<()> {
        if self.try_gradient(updates, 1.0).await?.norm.is_finite() {
            self.step.rehearse_update(&*self.backend, &mut self.model, self.planned.options())?;
        }
        self.backend.finish().await
    }

    /// Of the next step. In f16 it tries until nothing overflows; data and dropout depend only on the step's number.
    async fn find_gradient(&mut self) -> Result<Outcome> {
        if self.planned.options().precision == Precision::F16 && self.loss_scale.is_none() {
            // A pair's targets begin by weighing half of β.
            let each = self.plan().dpo_beta.map_or(1.0, |beta| beta / 2.0);
            self.loss_scale = Some(LossScale::for_a_step_of((self.terms_of_step(self.updates) as f64 / each) as u64));
        }
        loop {
            let outcome = self.try_gradient(self.updates, self.loss_scale.map_or(1.0, LossScale::factor)).await?;
            match self.loss_scale.as_mut().map_or(Verdict::Keep, |scale| scale.judge(&outcome)) {
                Verdict::Keep => return Ok(outcome),
                Verdict::Repeat => {}
                Verdict::RepeatInF32(why) => {
                    let step = self.updates + 1;
                    self.planned.host.progress.notice(&format!("At step {step} {why}, so the run goes on in f32."));
                    self.planned.plan.precision = Precision::F32;
                    self.backend = self.planned.backend()?;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Event> {
        let (start, step) = (Instant::now(), self.updates + 1);
        let (Outcome { loss, norm, flop, ranking, .. }, planned) = (self.find_gradient().await?, &self.planned);
        ensure!(
            loss.is_finite() && norm.is_finite(),
            Diverged,
            "at step {step} the loss is {loss} and the gradient's norm {norm}, so the run stopped without that update; lower --lr"
        );

        let learning_rate = planned.rates.at(step);
        self.step
            .update(&*self.backend, &mut self.model, planned.options(), (step, learning_rate), norm)
            .inspect_err(|_| self.ended = true)?;

        self.stopping = self.stopping.or(self.exchange.as_ref().and_then(|exchange| exchange.stopping));
        self.updates = step;
        self.queue_what_is_due();

        let seconds = start.elapsed().as_secs_f64().max(1e-9);
        Ok(Event::Step {
            step,
            loss,
            grad_norm: norm,
            lr: learning_rate,
            step_ms: seconds * 1e3,
            tokens_per_second: self.planned.inputs(step - 1) as f64 / seconds,
            gflops: flop / seconds / 1e9,
            loss_scale: (self.plan().precision == Precision::F16).then_some(self.step.gradient_factor),
            margin: ranking.map(|ranking| ranking.margin),
            accuracy: ranking.map(|ranking| ranking.right),
            steps: self.clock.as_ref().map(|_| self.plan().steps),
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
        let keep_time = self.clock.is_some() && self.updates < plan.steps;
        let actions = [
            (validate, Action::Validate),
            (sample, Action::Sample),
            (save, Action::Save),
            (keep_time, Action::KeepTime),
        ];
        self.queue.extend(actions.into_iter().filter_map(|(due, action)| due.then_some(action)));
    }

    /// With the ranking, if the data is preferences.
    pub(super) async fn evaluate(&mut self, progress: &Progress) -> Result<(Validation, Option<Ranking>)> {
        let step = self.updates;
        if self.preferences.is_some() {
            let (ranking, tokens) = self.rank_validation(progress).await?;
            return Ok((Validation { step, loss: ranking.loss, tokens }, Some(ranking)));
        }
        let (Planned { plan, validation, .. }, Step { network, head, batches, .. }) = (&self.planned, &mut self.step);
        let (data, windows) = (validation.as_ref().expect("asked only with data"), self.planned.validation_windows());
        let buffers: (&mut dyn Network, _, _) = (&mut **network, head, batches);
        let Evaluation { loss, tokens, .. } =
            evaluate(&self.model, buffers, data, (plan.seq_len, windows), progress, None).await?;
        Ok((Validation { step, loss, tokens }, None))
    }

    async fn validate(&mut self) -> Result<Event> {
        let progress = self.planned.host.progress.silent_unless_stoppable();
        let (found @ Validation { step, loss, tokens }, ranking) = self.evaluate(&progress).await?;
        if step > 0 && self.run.as_ref().is_some_and(|run| loss < run.best_loss) {
            self.queue.insert(1, Action::SaveBest(loss));
        }
        self.validations.push(found);
        self.stop_if_out_of_patience();
        let (margin, accuracy) = ranking.map(|ranking| (ranking.margin, ranking.right)).unzip();
        Ok(Event::Eval { step, loss, tokens, margin, accuracy })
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
