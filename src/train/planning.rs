//! What was planned: a request with every open option settled, and checked against the data and the memory.

use super::defaults::{settle_method, settle_steps, settle_validation};
use super::options::TrainOptions;
use super::rates::Rates;
use super::run::{check_room, disk_bytes};
use super::selection::Selection;
use super::{Counts, Plan, Ranks, Request};
use crate::data::{Fingerprint, Masks, Order, Window};
use crate::error::ensure;
use crate::files::check_apart;
use crate::formats::run_folder::RunFolder;
use crate::model::load::FoundModel;
use crate::model::{Architecture, Cost, Recipe};
use crate::{Dataset, Device, Progress, Result, mix};
use std::path::{Path, PathBuf};

/// The most that one rank lists for a step.
const MAX_SEQUENCES: u64 = 1 << 24;

/// Until a run against the clock has timed itself, its steps are guessed from this many operations a second.
const GUESSED_FLOP_PER_SECOND: f64 = 200e9;
const GUESSED_STEPS: &str = "the steps are a guess; the run times itself first, and then fits them to --minutes";

/// Where a run computes, and reports.
#[derive(Clone)]
pub(crate) struct Host {
    pub device: Device,
    pub progress: Progress,
    pub ranks: Ranks,
    /// Whether the process does nothing else, so that all its memory is the run's.
    pub owns_process: bool,
    /// Whether the run is going to be saved, as far as is known.
    pub saves: bool,
    /// The bytes that a run's folder may take, instead of what is free.
    pub disk_limit: Option<u64>,
    /// Bytes beyond what the CPU and a GPU have free: those of a run that this one replaces, less any that a browser
    /// needs for its files.
    pub further_memory: [i64; 2],
}

impl Host {
    /// With no other ranks.
    pub fn alone(device: Device, progress: Progress) -> Self {
        let ranks = Ranks::default();
        Self { device, progress, ranks, owns_process: false, saves: true, disk_limit: None, further_memory: [0; 2] }
    }
}

/// A run that has passed every check, and has neither allocated nor written anything.
pub(crate) struct Planned {
    pub plan: Plan,
    /// With nothing left open that affects the result, so that later defaults cannot change a stored run.
    pub(super) request: Request,
    /// Of the training data as it was given, then of any separate validation data.
    pub(super) fingerprints: Vec<Fingerprint>,
    pub(super) host: Host,
    pub(super) rates: Rates,
    /// As [`Planned::place_on`] has found.
    pub(super) has_large_loss_chunks: bool,
    order: Order,
    pub(super) steps_in_epoch: f64,
    /// Of an example or a pair.
    mean_inputs: Option<f64>,
    pub(super) data: Dataset,
    pub(super) validation: Option<Dataset>,
    /// The files and folders of the model and the data.
    inputs: Vec<PathBuf>,
    /// If it saves once, and if again.
    disk_bytes: [u64; 2],
}

impl Planned {
    /// Finds the request's model and reads its files.
    pub fn of(mut request: Request, host: Host) -> Result<(FoundModel, Self)> {
        let (model, data, inputs) = request.open(&host.progress)?;
        let planned = Self::new(request, &model.architecture, model.recipe(), data, host)?;
        Ok((model, Self { inputs, ..planned }))
    }

    /// `data` is the training data, then any separate validation data.
    pub fn new(
        mut request: Request,
        model: &Architecture,
        recipe: Recipe,
        data: Vec<Dataset>,
        host: Host,
    ) -> Result<Self> {
        request.make_lasting();
        request.asked.get_or_insert_with(|| request.options.clone());
        request.data_options.settled = data[0].origin.settled.clone();
        let (options, config, ranks, trainable) =
            (&mut request.options, &model.config, host.ranks.count(), model.parameters.trainable_count());
        options.check()?;
        ensure!(trainable > 0, Usage, "only f32 weights can be trained; with other --weights, add --lora-rank");
        data.iter().try_for_each(|data| data.check_vocabulary(config.vocabulary))?;
        let fingerprints = data.iter().map(Dataset::fingerprint).collect();
        let selection = Selection::new(data, options, config.context, recipe, ranks)?;
        let batch_size = options.batch_size.expect("the selection has settled it");
        ensure!(
            batch_size as u64 * options.grad_accum as u64 <= MAX_SEQUENCES,
            Usage,
            "--batch-size times --grad-accum must be at most {MAX_SEQUENCES}"
        );
        selection.check(config.context)?;
        let reading = Some(Counts::of(&selection)).filter(|counts| counts.rows > 0).map(|counts| counts.to_string());
        let Selection { training: data, validation, seq_len, fitted, .. } = selection;

        let order = data.example_count().map_or_else(
            || Order::new(data.len(), seq_len, options.seed),
            |count| Order::of_examples(count, options.seed),
        );
        let steps_in_epoch = order.windows as f64 / (batch_size as f64 * options.grad_accum as f64 * ranks as f64);
        settle_method(recipe, options, &data, validation.as_ref())?;
        let mut guessed = options.minutes.map(|minutes| {
            let tokens = batch_size as f64 * options.grad_accum as f64 * data.len() as f64 / order.windows as f64;
            let steps = 60.0 * minutes * GUESSED_FLOP_PER_SECOND / (tokens * Cost::of(model).of_token(seq_len));
            TrainOptions { steps: Some((steps as u64).clamp(1, super::options::MAX_STEPS)), ..options.clone() }
        });
        let rates = settle_steps(model, recipe, guessed.as_mut().unwrap_or(options), steps_in_epoch)?;
        let rates = Rates { earlier_ends: request.earlier_ends.clone(), ..rates };
        settle_validation(options, validation.as_ref(), seq_len, recipe)?;
        let disk_bytes = disk_bytes(model, options.optimizer.unwrap_or_default(), rates.steps, validation.is_some());
        let saves_again = rates.steps > 1 && options.save_every.is_none_or(|every| (1..rates.steps).contains(&every));
        let mut plan = Plan {
            device: String::new(),
            device_name: String::new(),
            kernel: String::new(),
            precision: options.precision,
            parameters: model.parameters.count(),
            trainable_parameters: trainable,
            tokens: data.len(),
            validation_tokens: validation.as_ref().map_or(0, Dataset::len),
            examples: data.example_count(),
            reading: reading.unwrap_or_default(),
            steps: rates.steps,
            epochs: rates.steps as f64 / steps_in_epoch,
            batch_size,
            seq_len,
            grad_accum: options.grad_accum,
            pass_tokens: 0,
            ranks,
            lr: rates.peak,
            optimizer: options.optimizer.unwrap_or_default(),
            dpo_beta: options.dpo_beta,
            memory_bytes: 0,
            buffer_bytes: 0,
            disk_bytes: disk_bytes[usize::from(saves_again)],
            flop_per_step: 0.0,
            notes: fitted.notes(seq_len).chain(guessed.map(|_| GUESSED_STEPS.to_owned())).collect(),
        };
        plan.flop_per_step = plan.tokens_per_step() as f64 * Cost::of(model).of_token(seq_len);
        let mut planned = Self {
            plan,
            request,
            fingerprints,
            host,
            rates,
            order,
            steps_in_epoch,
            mean_inputs: data.example_count().map(|count| {
                data.rows()
                    .flatten()
                    .flat_map(|example| data.sides(example))
                    .map(|side| side.inputs() as f64)
                    .sum::<f64>()
                    / count as f64
            }),
            data,
            validation,
            inputs: Vec::new(),
            disk_bytes,
            has_large_loss_chunks: false,
        };
        let (device, job) = (planned.host.device.clone(), planned.job(model));
        device.try_for(job, |device| planned.place_on(device, model, recipe))?;
        Ok(planned)
    }

    pub(super) fn options(&self) -> &TrainOptions {
        &self.request.options
    }

    /// For a run against the clock, before its first step. From then on it is as if so many steps had been asked for.
    pub(super) fn settle_on(&mut self, model: &Architecture, recipe: Recipe, steps: u64) -> Result<()> {
        let options = &mut self.request.options;
        (options.steps, options.minutes) = (Some(steps), None);
        self.rates = settle_steps(model, recipe, options, self.steps_in_epoch)?;
        self.plan.lr = self.rates.peak;
        self.plan.notes.retain(|note| note != GUESSED_STEPS);
        self.end_at(steps, 0);
        Ok(())
    }

    /// Moves the last step of a run that has made `done`.
    pub(super) fn end_at(&mut self, steps: u64, done: u64) {
        self.rates.end_at(steps, done);
        (self.request.options.steps, self.request.earlier_ends) = (Some(steps), self.rates.earlier_ends.clone());
        (self.plan.steps, self.plan.epochs) = (steps, steps as f64 / self.steps_in_epoch);
    }

    /// Window number `index` of the step after so many updates, counted over all ranks.
    pub(super) fn window(&self, updates: u64, index: u64) -> Window {
        let (plan, (windows, apart)) = (&self.plan, self.data.consecutive(self.plan.seq_len));
        let at = match self.options().overfit_batch {
            true => index % (plan.batch_size as u64 * plan.ranks as u64) % windows * apart,
            false => self.order.start(updates.wrapping_mul(plan.sequences_per_step()).wrapping_add(index)),
        };
        self.data.window(at, plan.seq_len)
    }

    /// All the windows of that step.
    pub(super) fn windows(&self, updates: u64) -> impl Iterator<Item = Window> {
        (0..self.plan.sequences_per_step()).map(move |index| self.window(updates, index))
    }

    /// The tokens that go into the model in that step, with any that its examples share.
    pub(super) fn inputs(&self, updates: u64) -> u64 {
        self.windows(updates).map(|window| self.data.sides(&window).map(Window::inputs).sum::<usize>() as u64).sum()
    }

    /// Those over a mean step's.
    pub(super) fn size_of_step(&self, updates: u64) -> f64 {
        self.mean_inputs
            .map_or(1.0, |mean| self.inputs(updates) as f64 / (mean * self.plan.sequences_per_step() as f64))
    }

    pub(super) fn validation_pairs(&self) -> impl Iterator<Item = Window> {
        self.validation.iter().flat_map(|data| data.spread(self.plan.seq_len, self.validation_windows()))
    }

    /// How many windows or examples a validation takes.
    pub(super) fn validation_windows(&self) -> u64 {
        let all = self.validation.as_ref().map_or(0, |data| data.consecutive(self.plan.seq_len).0);
        all.min(self.options().eval_examples.unwrap_or(u64::MAX))
    }

    /// One rank's windows of that step, with their masks. The ranks take `--batch-size` windows in turn.
    pub(super) fn windows_of(&self, rank: usize, updates: u64) -> impl Iterator<Item = (Window, Option<Masks>)> {
        let (&TrainOptions { dropout: rate, seed, .. }, plan) = (self.options(), &self.plan);
        (0..plan.grad_accum).flat_map(move |turn| {
            let (part, size) = ((turn * plan.ranks + rank) as u64, plan.batch_size as u64);
            let windows = (part * size..(part + 1) * size).map(move |index| self.window(updates, index));
            let (len, seed) =
                (windows.clone().map(|window| window.inputs()).max().unwrap_or(1), mix(&[seed, updates + 1, part]));
            windows.enumerate().map(move |(first_sequence, window)| {
                (window, (rate > 0.0).then_some(Masks { rate, seed, len, first_sequence }))
            })
        })
    }

    /// Fails if a run in `folder` would outgrow the disk or, in replacing another, destroy what this one reads.
    pub fn check_folder(&self, folder: &Path, overwrite: bool) -> Result<()> {
        let folder = RunFolder::at(folder);
        if overwrite {
            check_apart(&[folder.path.clone()].into_iter().chain(folder.files()).collect::<Vec<_>>(), &self.inputs)?;
        }
        check_room(&folder, [self.plan.disk_bytes, self.disk_bytes[0]], self.host.disk_limit)
    }

    pub(super) fn check_room_for_one_save(&self, folder: &Path) -> Result<()> {
        check_room(&RunFolder::at(folder), [self.disk_bytes[0]; 2], None)
    }

    /// For a run that has a checkpoint already.
    pub(super) fn saving_again(mut self) -> Self {
        (self.plan.disk_bytes, self.disk_bytes[0]) = (self.disk_bytes[1], self.disk_bytes[1]);
        self
    }
}
