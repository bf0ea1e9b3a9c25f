//! What was planned: a request with every open option settled, and checked against the data and the memory.

use super::options::{Precision, Rates, Schedule, TrainOptions};
use super::selection::Selection;
use super::step::Step;
use super::{Counts, Plan, Ranks, Request};
use crate::backend::Memory;
use crate::data::{Batches, Fingerprint, Masks, Order, Window};
use crate::error::{ensure, error};
use crate::generate::Decoder;
use crate::model::load::FoundModel;
use crate::model::{Architecture, Capacity, Cost, Keep, Purpose};
use crate::{Dataset, Device, Progress, Result, mix};
use indicatif::HumanBytes;

/// Tokens in a sample made during training.
pub(super) const SAMPLE_TOKENS: usize = 64;
/// The most that one rank lists for a step.
const MAX_SEQUENCES: u64 = 1 << 24;

/// Where a run computes, and reports.
#[derive(Clone)]
pub(crate) struct Host {
    pub device: Device,
    pub progress: Progress,
    pub ranks: Ranks,
}

impl Host {
    /// With no other ranks.
    pub fn alone(device: Device, progress: Progress) -> Self {
        Self { device, progress, ranks: Ranks::default() }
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
    order: Order,
    pub(super) data: Dataset,
    pub(super) validation: Option<Dataset>,
}

impl Planned {
    /// Finds the request's model and reads its files.
    pub fn of(mut request: Request, host: Host) -> Result<(FoundModel, Self)> {
        let (model, data) = request.open(&host.progress)?;
        let planned = Self::new(request, &model.architecture, model.is_from_scratch(), data, host)?;
        Ok((model, planned))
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
        let (precision, precision_note) = precision(&host.device, options.precision);
        let mut plan = Plan {
            device: host.device.kind().to_owned(),
            device_name: host.device.name.clone(),
            kernel: host.device.kernel().to_owned(),
            precision,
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
            flop_per_step: 0.0,
            notes: fitted.notes(seq_len).chain(precision_note).collect(),
        };
        plan.flop_per_step = plan.tokens_per_step() as f64 * Cost::of(model).of_token(seq_len);
        let mut planned = Self { plan, request, fingerprints, host, rates, order, data, validation };
        planned.settle_memory(model, from_scratch)?;
        Ok(planned)
    }

    pub(super) fn options(&self) -> &TrainOptions {
        &self.request.options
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

    pub(super) fn capacity(&self) -> Capacity {
        self.capacity_with(self.plan.pass_tokens, self.longest_window(), self.options().recompute)
    }

    fn capacity_with(&self, rows: usize, positions: usize, recompute: bool) -> Capacity {
        let keep = match (recompute, self.plan.precision) {
            (true, _) => Keep::Nothing,
            (false, Precision::F32) => Keep::F32,
            (false, Precision::Bf16) => Keep::Bf16,
        };
        Capacity { rows, positions, purpose: Purpose::Train(keep) }
    }

    fn longest_window(&self) -> usize {
        let longest = |data: &Dataset| data.longest_example().unwrap_or(self.plan.seq_len);
        self.validation.iter().map(longest).fold(longest(&self.data), usize::max)
    }

    /// The rows that the median batch of examples needs. A pass with more than a ceiling would be no faster.
    /// Every rank goes by the first one's batches, since a run stores one figure for all.
    fn usual_rows(&self) -> usize {
        let ceiling = self.longest_window().max(if self.host.device.cpu.is_some() { 1024 } else { 2048 });
        let (mut batches, size) = (Batches::new(ceiling), self.plan.batch_size.min(ceiling + 1));
        let mut rows: [usize; 31] = std::array::from_fn(|updates| {
            batches.start(&self.data, self.windows_of(0, updates as u64).take(size), 1.0);
            batches.next(&self.data).filter(|&(_, is_last)| is_last).map_or(ceiling, |(batch, _)| batch.rows())
        });
        rows.sort_unstable();
        rows[rows.len() / 2]
    }

    fn memory(&self, model: &Architecture, capacity: Capacity) -> Result<u64> {
        let (plan, device) = (&self.plan, &self.host.device);
        Memory::measure(&*device.backend, |memory| {
            model.parameters.allocate(memory)?;
            Step::new(memory, model, capacity)?;
            // Ranks sum a copy of the gradients.
            (plan.ranks > 1 && device.cpu.is_some())
                .then(|| model.parameters.allocate_trainable(memory))
                .transpose()?;
            let sample =
                || Decoder::new(memory, model, SAMPLE_TOKENS + plan.examples.map_or(1, |_| capacity.positions));
            (self.options().sample_every != Some(0)).then(sample).transpose()
        })
    }

    /// Settles the rows of a pass, and the run's memory. If that does not fit, the error has settings that do.
    fn settle_memory(&mut self, model: &Architecture, from_scratch: bool) -> Result<()> {
        let (Plan { batch_size, seq_len, grad_accum, .. }, &TrainOptions { recompute, pass_tokens, .. }) =
            (self.plan.clone(), self.options());
        let (longest, limit) = (self.longest_window(), self.host.device.free_memory().unwrap_or(u64::MAX));
        ensure!(
            pass_tokens.is_none_or(|rows| rows >= longest),
            Usage,
            "--pass-tokens must hold the longest sequence, which has {longest} tokens; raise it, or lower --seq-len"
        );
        let fits = |rows, len, recompute| {
            self.memory(model, self.capacity_with(rows, len, recompute)).is_ok_and(|needed| needed <= limit)
        };
        let most = |size: usize, len: usize| size.saturating_mul(len).min(pass_tokens.unwrap_or(usize::MAX));
        let mut rows = most(batch_size, longest);
        let is_open = pass_tokens.is_none() && self.plan.examples.is_some();
        if is_open {
            rows = self.usual_rows().max(longest);
            while rows > longest && !fits(rows, longest, recompute) {
                rows = longest.max(rows * 7 / 8);
            }
        }

        let problem = match self.memory(model, self.capacity_with(rows, longest, recompute)) {
            Ok(needed) if needed <= limit => {
                (self.plan.pass_tokens, self.plan.memory_bytes) = (rows, needed);
                // The split changes how sums are rounded, so a resumed run must have the same.
                self.request.options.pass_tokens = if is_open { Some(rows) } else { pass_tokens };
                return Ok(());
            }
            Ok(needed) => format!("this run needs {} of memory, and {} is free", HumanBytes(needed), HumanBytes(limit)),
            Err(beyond_the_device) => beyond_the_device.to_string(),
        };
        // First what leaves the result as it is, then shorter sequences.
        let smaller = (1..=batch_size)
            .rev()
            .filter(|&size| batch_size.is_multiple_of(size))
            .map(|size| (size, seq_len, recompute));
        let shorter =
            std::iter::successors(Some(seq_len), |&len| (len > 1).then_some(len / 2)).map(|len| (1, len, true));
        let fitting = smaller
            .chain(shorter)
            .find(|&(size, len, recompute)| fits(most(size, len.min(longest)), len.min(longest), recompute));
        let remedy = match fitting {
            Some((size, len, recompute)) => {
                let (accumulate, recompute) =
                    (grad_accum * (batch_size / size), if recompute { " --recompute" } else { "" });
                format!("it would fit with --batch-size {size} --grad-accum {accumulate} --seq-len {len}{recompute}")
            }
            None if from_scratch => "no batch is small enough, so choose a smaller model".to_owned(),
            None => "no batch is small enough, so try --lora-rank 8 --weights q4, or a smaller model".to_owned(),
        };
        Err(error!(Memory, "{problem}; {remedy}"))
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
    let eval_every = *options.eval_every.get_or_insert((steps / 8).max(50));
    options.eval_batches.get_or_insert((steps.saturating_mul(options.grad_accum as u64) / 40).clamp(8, 200));
    options.sample_every.get_or_insert(if options.overfit_batch {
        0
    } else if eval_every == 0 {
        steps
    } else {
        eval_every
    });
    Ok(Rates { schedule, peak, least, warmup, steps })
}

/// The precision that the device will use, and what to say if it brings no gain.
fn precision(device: &Device, wanted: Precision) -> (Precision, Option<String>) {
    match (wanted, device.cpu) {
        (Precision::Bf16, None) => {
            (Precision::F32, Some("a GPU has no bf16 instructions through WebGPU, so this run is in f32".to_owned()))
        }
        (Precision::Bf16, Some((kernel, _))) if !tilegrad_native::internal::multiplies_bf16(kernel) => (
            wanted,
            Some(format!(
                "the {kernel} kernel has no bf16 instructions here: bf16 saves memory, but is slower than f32"
            )),
        ),
        _ => (wanted, None),
    }
}
