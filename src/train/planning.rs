//! What was planned: a request with every open option settled, and checked against the data and the memory.

use super::options::{Rates, Schedule, TrainOptions};
use super::run::{check_room, disk_bytes};
use super::selection::Selection;
use super::{Counts, Plan, Ranks, Request};
use crate::data::{Fingerprint, Masks, Order, Window};
use crate::error::ensure;
use crate::files::check_apart;
use crate::formats::run_folder::RunFolder;
use crate::model::load::FoundModel;
use crate::model::{Architecture, Cost};
use crate::{Dataset, Device, Progress, Result, mix};
use std::path::{Path, PathBuf};

/// In a validation: examples; or tokens of running text, when fine-tuning and from scratch.
const VALIDATION_EXAMPLES: u64 = 100;
const VALIDATION_TOKENS: [u64; 2] = [4096, 16384];
/// The most that one rank lists for a step.
const MAX_SEQUENCES: u64 = 1 << 24;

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
}

impl Host {
    /// With no other ranks.
    pub fn alone(device: Device, progress: Progress) -> Self {
        Self { device, progress, ranks: Ranks::default(), owns_process: false, saves: true, disk_limit: None }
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
        let planned = Self::new(request, &model.architecture, model.is_from_scratch(), data, host)?;
        Ok((model, Self { inputs, ..planned }))
    }

    /// `data` is the training data, then any separate validation data.
    pub fn new(
        mut request: Request,
        model: &Architecture,
        from_scratch: bool,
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
        let selection = Selection::new(data, options, config.context, from_scratch, ranks)?;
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
        let rates = settle_steps(model, from_scratch, options, steps_in_epoch)?;
        settle_validation(options, validation.as_ref(), seq_len, from_scratch)?;
        let disk_bytes = disk_bytes(model, rates.steps, validation.is_some());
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
            memory_bytes: 0,
            buffer_bytes: 0,
            disk_bytes: disk_bytes[usize::from(saves_again)],
            flop_per_step: 0.0,
            notes: fitted.notes(seq_len).collect(),
        };
        plan.flop_per_step = plan.tokens_per_step() as f64 * Cost::of(model).of_token(seq_len);
        let mut planned = Self {
            plan,
            request,
            fingerprints,
            host,
            rates,
            order,
            data,
            validation,
            inputs: Vec::new(),
            disk_bytes,
            has_large_loss_chunks: false,
        };
        let (device, job) = (planned.host.device.clone(), planned.job(model));
        device.try_for(job, |device| planned.place_on(device, model, from_scratch))?;
        Ok(planned)
    }

    pub(super) fn options(&self) -> &TrainOptions {
        &self.request.options
    }

    /// Window number `index` of the step after so many updates, counted over all ranks.
    fn window(&self, updates: u64, index: u64) -> Window {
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

/// Fills in the number of steps, the rates, and how often things happen.
fn settle_steps(model: &Architecture, scratch: bool, options: &mut TrainOptions, steps_in_epoch: f64) -> Result<Rates> {
    let steps_in = |epochs: f64| (epochs * steps_in_epoch).ceil() as u64;
    let usual =
        if options.overfit_batch { 10 } else { steps_in(1.0).max(if scratch { 1000 } else { steps_in(3.0).min(100) }) };
    let steps = options.steps.or(options.epochs.take().map(steps_in)).unwrap_or(usual).max(1);
    options.steps = Some(steps);

    let peak = *options.lr.get_or_insert(match scratch {
        false if model.parameters.lora.is_some() => 5e-4,
        false => 1e-4,
        true if model.config.width >= 768 => 6e-4,
        true => 1e-3,
    });
    let schedule = *options.schedule.get_or_insert(if scratch || options.min_lr.is_some() {
        Schedule::Cosine
    } else {
        Schedule::Constant
    });
    let least = *options.min_lr.get_or_insert(peak / 10.0);
    ensure!(least <= peak || schedule == Schedule::Constant, Usage, "--min-lr {least} is above --lr {peak}");
    let warmup = *options.warmup.get_or_insert(if scratch && schedule != Schedule::Constant {
        (steps / 10).min(100)
    } else {
        0
    });
    let usual_interval = (steps / 8).max(50);
    let samples = options.eval_every.map_or(usual_interval, |every| if every == 0 { steps } else { every });
    options.sample_every.get_or_insert(if options.overfit_batch { 0 } else { samples });
    // A few examples can be learned by heart between two of the usual validations.
    let is_patient = options.patience.is_some_and(|patience| patience > 0);
    options.eval_every.get_or_insert(if is_patient {
        usual_interval.min(steps_in(1.0).max(5))
    } else {
        usual_interval
    });
    Ok(Rates { schedule, peak, least, warmup, steps })
}

/// Fixes how many examples or windows a validation takes. Unless it is given in batches, the batch size has no part in it.
fn settle_validation(options: &mut TrainOptions, data: Option<&Dataset>, seq_len: usize, scratch: bool) -> Result<()> {
    ensure!(
        options.patience.unwrap_or(0) == 0 || (data.is_some() && options.eval_every != Some(0)),
        Usage,
        "--patience counts validations, and this run has none between its ends; give it validation data, and an --eval-every above 0"
    );
    let usual = match data.and_then(Dataset::example_count) {
        Some(_) => VALIDATION_EXAMPLES,
        None => (VALIDATION_TOKENS[usize::from(scratch)] / seq_len as u64).max(8),
    };
    options.count_validation_in_examples();
    options.eval_examples.get_or_insert(usual);
    Ok(())
}
