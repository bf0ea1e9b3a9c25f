//! Training for a given time. A rehearsal times some steps, and the run takes as many as then fit. If the machine's pace
//! changes, the last step moves.

use super::defaults::settle_steps;
use super::optimizer::state_bytes;
use super::samples::SAMPLE_TOKENS;
use super::saving::SAVE_INTERVAL;
use super::{TrainOptions, Trainer};
use crate::Result;
use web_time::Instant;

/// A rehearsal ends once it has taken this share of the time, or so many seconds.
const REHEARSAL: [f64; 2] = [0.025, 5.0];
/// The first step is slower than the rest, so a second follows unless it has taken this share of the time.
const FIRST_STEP: f64 = 0.1;
/// The pace is a mean over about this share of the time.
const MEMORY: f64 = 0.15;
/// The end may be off by this share of the time; and by this much more of what is left, since the pace may yet come back.
const SLACK: [f64; 2] = [0.03, 0.06];
/// References are found for so many times the steps. The time is then kept on a machine that becomes this much faster.
pub(super) const SPARE_STEPS: f64 = 1.5;
/// Guesses that hold until each thing has been timed: of a disk, of reading weights to decode, and of a forward pass.
const SAVED_BYTES_PER_SECOND: f64 = 400e6;
const READ_BYTES_PER_SECOND: f64 = 20e9;
pub(super) const FORWARD_SHARE: f64 = 0.3;

/// The time that there is, and what things take, in seconds.
#[derive(Default)]
pub(super) struct Clock {
    budget: f64,
    /// The steps' time and their number, in which older ones fade.
    steps: [f64; 2],
    pub validation: f64,
    pub sample: f64,
    pub saved_byte: f64,
    /// Of one pair.
    reference: f64,
}

impl Clock {
    pub fn new(minutes: f64) -> Self {
        Self { budget: 60.0 * minutes, saved_byte: 1.0 / SAVED_BYTES_PER_SECOND, ..Self::default() }
    }

    /// Counts in work that was so many usual steps.
    pub fn count_steps(&mut self, steps: f64, seconds: f64) {
        let fading = (-seconds / (MEMORY * self.budget)).exp();
        self.steps = [self.steps[0] * fading + seconds, self.steps[1] * fading + steps];
    }

    fn step(&self) -> f64 {
        self.steps[0] / self.steps[1]
    }
}

/// The most steps, from `least` on, that `fit`.
fn most_steps(least: u64, fit: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (least, super::options::MAX_STEPS + 1);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if fit(middle) { &mut low } else { &mut high }) = middle;
    }
    low
}

impl Trainer {
    fn clock(&mut self) -> &mut Clock {
        self.clock.as_mut().expect("only a run with --minutes asks")
    }

    /// Of the best checkpoint, and of the latest.
    pub(super) fn checkpoint_bytes(&self) -> [f64; 2] {
        let (parameters, kind) = (self.model.parameters(), self.planned.options().optimizer.unwrap_or_default());
        let weights = 4.0 * parameters.trainable_count() as f64;
        [weights, weights + state_bytes(kind, parameters) as f64]
    }

    /// When the run would end with these options, in seconds from its start.
    fn end_with(&self, clock: &Clock, options: &TrainOptions, steps: u64) -> f64 {
        let due = |every: Option<u64>| {
            let between =
                every.filter(|&every| every > 0).map_or(0, |every| (steps - 1) / every - self.steps_done() / every);
            (between + 1) as f64
        };
        let stepping = (steps - self.steps_done()) as f64 * clock.step();
        let validations = if self.planned.validation.is_some() { due(options.eval_every) } else { 0.0 };
        let samples = if options.sample_every == Some(0) { 0.0 } else { due(options.sample_every) };
        let timed_saves = options.save_every.map_or((stepping / SAVE_INTERVAL.as_secs_f64()).floor(), |_| 0.0);
        let [best, latest] = self.checkpoint_bytes().map(|bytes| if self.run.is_some() { bytes } else { 0.0 });
        let saved = validations * best + (due(options.save_every) + timed_saves) * latest;
        let besides = validations * clock.validation + samples * clock.sample + saved * clock.saved_byte;
        self.started.elapsed().as_secs_f64() + stepping + besides
    }

    /// Times some steps, which change nothing, and settles on as many as fit.
    pub(super) async fn rehearse(&mut self) -> Result<()> {
        let (start, ranks) = (Instant::now(), self.planned.host.ranks.clone());
        let budget = self.clock().budget;
        let mut scoring = 0.0;
        for updates in 0.. {
            let scored = Instant::now();
            self.list_references(updates + 1, false);
            while self.lacks_references() {
                self.score_references().await?;
            }
            scoring += scored.elapsed().as_secs_f64();
            let (stepped, size) = (Instant::now(), self.planned.size_of_step(updates));
            self.rehearse_step(updates).await?;
            let pairs = self.planned.pairs_met(updates + 1).max(1) as f64;
            let clock = self.clock();
            // The first has touched new pages, and compiled kernels.
            if updates == 1 {
                clock.steps = [0.0; 2];
            }
            clock.count_steps(size, stepped.elapsed().as_secs_f64());
            clock.reference = scoring / pairs;
            let limit = if updates == 0 { FIRST_STEP * budget } else { (REHEARSAL[0] * budget).min(REHEARSAL[1]) };
            if ranks.leaders(start.elapsed().as_secs_f64() - scoring >= limit)? {
                break;
            }
        }

        let (in_validation, per_step) =
            (self.planned.validation_windows() as f64, self.plan().sequences_per_step() as f64);
        let decoded = if self.model.tokenizer.is_some() {
            SAMPLE_TOKENS as f64 * self.model.parameters().bytes() as f64
        } else {
            0.0
        };
        let clock = self.clock();
        clock.validation = FORWARD_SHARE * clock.step() * in_validation * ranks.count() as f64 / per_step;
        clock.sample = decoded / READ_BYTES_PER_SECOND;

        let (clock, planned) = (self.clock.as_ref().expect("it was just set"), &self.planned);
        let (architecture, recipe) = (&self.model.architecture, self.model.recipe);
        let known = self.preferences.as_ref().map_or(0, |preferences| preferences.reference[0].len() as u64);
        let fit = |steps: u64| {
            let mut options = TrainOptions { steps: Some(steps), ..planned.options().clone() };
            let _ = settle_steps(architecture, recipe, &mut options, planned.steps_in_epoch);
            let pairs =
                planned.pairs_met((SPARE_STEPS * steps as f64) as u64).saturating_sub(known) as f64 + in_validation;
            let before = clock.validation + if self.preferences.is_some() { pairs * clock.reference } else { 0.0 };
            before + self.end_with(clock, &options, steps) <= clock.budget + clock.step() / 2.0
        };
        let steps = ranks.leaders(most_steps(1, fit))?;
        self.planned.settle_on(architecture, recipe, steps)?;
        self.store_settings()
    }

    /// Moves the last step, if the run would otherwise end well off its time.
    pub(super) fn keep_time(&mut self) -> Result<()> {
        let Some(clock) = &self.clock else { return Ok(()) };
        let (done, planned) = (self.steps_done(), self.plan().steps);
        let end = |steps| self.end_with(clock, self.planned.options(), steps);
        let left = (clock.budget - self.started.elapsed().as_secs_f64()).max(0.0);
        let steps = match (end(planned) - clock.budget).abs() > SLACK[0] * clock.budget + SLACK[1] * left {
            true => most_steps(done + 1, |steps| end(steps) <= clock.budget + clock.step() / 2.0),
            false => planned,
        };
        let steps = self.planned.host.ranks.leaders(steps.min(self.steps_with_references()))?;
        if steps == planned {
            return Ok(());
        }
        self.planned.end_at(steps, done);
        self.store_settings()
    }
}
