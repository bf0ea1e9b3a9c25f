//! Settles every open option, and checks the run against the data and the memory before it starts.

use super::learner::Learner;
use super::options::{Precision, Rates, Schedule, TrainOptions};
use super::ranks::Ranks;
use crate::backend::Memory;
use crate::data::{Fitted, Order};
use crate::error::{ensure, error};
use crate::generate::Decoder;
use crate::model::Architecture;
use crate::model::network::Keep;
use crate::model::parameters::ParameterList;
use crate::{Dataset, Device, Result};
use indicatif::{HumanBytes, HumanCount};

/// Tokens in a sample made during training.
pub(super) const SAMPLE_TOKENS: usize = 64;

/// What a run is going to do.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// `cpu` or `gpu`.
    pub device: String,
    /// The processor's threads, or the adapter.
    pub device_name: String,
    /// The kernel in use.
    pub kernel: String,
    /// The precision in use.
    pub precision: Precision,
    /// Values in all the parameters.
    pub parameters: u64,
    /// Those that training changes.
    pub trainable_parameters: u64,
    /// Tokens to train on.
    pub tokens: u64,
    /// Tokens held out.
    pub validation_tokens: u64,
    /// Examples to train on, if the data is not running text.
    pub examples: Option<u64>,
    /// The last step.
    pub steps: u64,
    /// Passes over the training data that those make.
    pub epochs: f64,
    /// Sequences in one rank's batch.
    pub batch_size: usize,
    /// Tokens in a sequence; for examples, at most.
    pub seq_len: usize,
    /// Batches in a step.
    pub grad_accum: usize,
    /// Processes that share each step.
    pub ranks: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// Every buffer on one rank's device: weights, gradients, the optimiser's state and activations.
    pub memory_bytes: u64,
    /// For each token, 4 × parameters, 2 × the trainable ones, and causal attention; recomputation is not counted.
    pub flop_per_step: f64,
    /// What the user should know before it starts.
    pub notes: Vec<String>,
}

impl Plan {
    /// Tokens that one step takes, over all ranks; for examples, at most.
    pub fn tokens_per_step(&self) -> u64 {
        self.sequences_per_step().saturating_mul(self.seq_len as u64)
    }

    pub(super) fn sequences_per_step(&self) -> u64 {
        self.batch_size as u64 * self.grad_accum as u64 * self.ranks as u64
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device_name, kernel, steps, epochs, batch_size, seq_len, grad_accum, ranks, lr, .. } = self;
        let only_if = |applies: bool, text: String| if applies { text } else { String::new() };
        let (bf16, ranks) = (
            only_if(self.precision == Precision::Bf16, ", bf16".into()),
            only_if(*ranks > 1, format!(", on each of {ranks} ranks")),
        );
        let trained = only_if(
            self.trainable_parameters < self.parameters,
            format!(", of which {} are trained", HumanCount(self.trainable_parameters)),
        );
        let examples = self.examples.map_or(String::new(), |count| format!(" in {} examples", HumanCount(count)));
        let accumulated = only_if(*grad_accum > 1, format!("{grad_accum} batches of "));
        writeln!(f, "device  {device_name}, {kernel} kernel{bf16}{ranks}")?;
        writeln!(f, "model   {} parameters{trained}", HumanCount(self.parameters))?;
        writeln!(
            f,
            "data    {} tokens{examples} to train on, {} to validate on",
            HumanCount(self.tokens),
            HumanCount(self.validation_tokens)
        )?;
        writeln!(
            f,
            "steps   {steps} of {accumulated}{batch_size} × {seq_len} tokens ({epochs:.2} epochs), learning rate {lr:e}"
        )?;
        write!(f, "memory  {}", HumanBytes(self.memory_bytes))?;
        self.notes.iter().try_for_each(|note| write!(f, "\nnote    {note}"))
    }
}

/// A plan with everything that the trainer needs to follow it.
pub(super) struct Settled {
    pub plan: Plan,
    /// With nothing left open that affects the result.
    pub options: TrainOptions,
    pub rates: Rates,
    pub order: Order,
    pub data: Dataset,
    pub validation: Option<Dataset>,
    pub ranks: Ranks,
}

pub(super) fn keep(recompute: bool, precision: Precision) -> Keep {
    match (recompute, precision) {
        (true, _) => Keep::Nothing,
        (false, Precision::F32) => Keep::F32,
        (false, Precision::Bf16) => Keep::Bf16,
    }
}

/// A model as far as planning needs it.
pub(super) struct Subject<'a> {
    pub device: &'a Device,
    pub architecture: &'a Architecture,
    pub parameters: &'a ParameterList,
    pub from_scratch: bool,
    /// Whether the weights have their memory already.
    pub loaded: bool,
    pub ranks: Ranks,
}

impl Subject<'_> {
    pub fn settle(self, data: Dataset, validation: Option<Dataset>, mut options: TrainOptions) -> Result<Settled> {
        options.check()?;
        let (config, scratch, trainable) =
            (&self.architecture.config, self.from_scratch, self.parameters.trainable_count());
        ensure!(trainable > 0, Usage, "only f32 weights can be trained; with other --weights, add --lora-rank");
        let batch_size = *options.batch_size.get_or_insert(if scratch { 12 } else { 4 });
        let longest = [&data].into_iter().chain(&validation).filter_map(Dataset::longest_example).max();
        let usual_len = longest.map_or(if scratch { usize::MAX } else { 64 }, |longest| longest.clamp(1, 1024));
        let seq_len = *options.seq_len.get_or_insert(config.context.min(usual_len));
        super::evaluate::check_length(seq_len, config.context)?;
        let (mut data, mut validation, mut fitted) = (data, validation, Fitted::default());
        for data in [&mut data].into_iter().chain(&mut validation) {
            data.check_vocabulary(config.vocabulary)?;
            data.fit(seq_len, &mut fitted)?;
        }
        let (data, validation) =
            split(data, validation, &options, batch_size as u64 * self.ranks.count() as u64, seq_len)?;

        let order = data.example_count().map_or_else(
            || Order::new(data.len(), seq_len, options.seed),
            |count| Order::of_examples(count, options.seed),
        );
        let steps_in_epoch =
            order.windows as f64 / (batch_size as f64 * options.grad_accum as f64 * self.ranks.count() as f64);
        let rates = self.settle_steps(&mut options, steps_in_epoch)?;
        let (precision, precision_note) = self.precision(options.precision);
        let parameters = self.parameters.count();
        let mut plan = Plan {
            device: self.device.kind().to_owned(),
            device_name: self.device.name.clone(),
            kernel: self.device.kernel().to_owned(),
            precision,
            parameters,
            trainable_parameters: trainable,
            tokens: data.len(),
            validation_tokens: validation.as_ref().map_or(0, Dataset::len),
            examples: data.example_count(),
            steps: rates.steps,
            epochs: rates.steps as f64 / steps_in_epoch,
            batch_size,
            seq_len,
            grad_accum: options.grad_accum,
            ranks: self.ranks.count(),
            lr: rates.peak,
            memory_bytes: 0,
            flop_per_step: 0.0,
            notes: fitted.notes(seq_len).chain(precision_note).collect(),
        };
        let attention = 6.0 * (config.layers * config.heads * config.head_size) as f64 * (seq_len + 1) as f64;
        plan.flop_per_step =
            plan.tokens_per_step() as f64 * (4.0 * parameters as f64 + 2.0 * trainable as f64 + attention);
        plan.memory_bytes = self.memory_within_limit(&plan, &options)?;
        Ok(Settled { plan, options, rates, order, data, validation, ranks: self.ranks })
    }

    /// Fills in the number of steps, the rates, and how often things happen.
    fn settle_steps(&self, options: &mut TrainOptions, steps_in_epoch: f64) -> Result<Rates> {
        let (scratch, steps_in) = (self.from_scratch, |epochs: f64| (epochs * steps_in_epoch).ceil() as u64);
        let usual = if options.overfit_batch {
            10
        } else {
            steps_in(1.0).max(if scratch { 1000 } else { steps_in(3.0).min(100) })
        };
        let steps = options.steps.or(options.epochs.take().map(steps_in)).unwrap_or(usual).max(1);
        options.steps = Some(steps);

        let peak = *options.lr.get_or_insert(match scratch {
            false if self.parameters.lora.is_some() => 5e-4,
            false => 1e-4,
            true if self.architecture.config.width >= 768 => 6e-4,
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
    fn precision(&self, wanted: Precision) -> (Precision, Option<String>) {
        match (wanted, self.device.cpu) {
            (Precision::Bf16, None) => (
                Precision::F32,
                Some("a GPU has no bf16 instructions through WebGPU, so this run is in f32".to_owned()),
            ),
            (Precision::Bf16, Some((kernel, _))) if !tilegrad_native::internal::multiplies_bf16(kernel) => (
                wanted,
                Some(format!(
                    "the {kernel} kernel has no bf16 instructions here: bf16 saves memory, but is slower than f32"
                )),
            ),
            _ => (wanted, None),
        }
    }

    fn memory(
        &self,
        plan: &Plan,
        (batch_size, seq_len, recompute): (usize, usize, bool),
        samples: bool,
    ) -> Result<u64> {
        Memory::measure(&*self.device.backend, |memory| {
            self.parameters.allocate(memory)?;
            Learner::new(
                memory,
                self.architecture,
                self.parameters,
                batch_size.saturating_mul(seq_len),
                keep(recompute, plan.precision),
            )?;
            // Ranks sum a copy of the gradients.
            (plan.ranks > 1 && self.device.cpu.is_some())
                .then(|| self.parameters.allocate_trainable(memory))
                .transpose()?;
            samples
                .then(|| Decoder::new(memory, self.architecture, SAMPLE_TOKENS + plan.examples.map_or(1, |_| seq_len)))
                .transpose()
        })
    }

    /// The run's memory or, if it does not fit, an error with settings that do.
    fn memory_within_limit(&self, plan: &Plan, options: &TrainOptions) -> Result<u64> {
        let (Plan { batch_size, seq_len, .. }, samples) = (plan, options.sample_every != Some(0));
        let held = if self.loaded { self.parameters.bytes() } else { 0 };
        let limit = self.device.free_memory().map_or(u64::MAX, |free| free.saturating_add(held));
        let problem = match self.memory(plan, (*batch_size, *seq_len, options.recompute), samples) {
            Ok(needed) if needed <= limit => return Ok(needed),
            Ok(needed) => format!("this run needs {} of memory, and {} is free", HumanBytes(needed), HumanBytes(limit)),
            Err(beyond_the_device) => beyond_the_device.to_string(),
        };
        // First what leaves the result as it is, then shorter sequences.
        let smaller = (1..=*batch_size)
            .rev()
            .filter(|&size| batch_size.is_multiple_of(size))
            .map(|size| (size, *seq_len, options.recompute));
        let shorter =
            std::iter::successors(Some(*seq_len), |&len| (len > 1).then_some(len / 2)).map(|len| (1, len, true));
        let remedy = match smaller
            .chain(shorter)
            .find(|&sizes| self.memory(plan, sizes, samples).is_ok_and(|needed| needed <= limit))
        {
            Some((size, len, recompute)) => {
                let (accumulate, recompute) =
                    (options.grad_accum * (batch_size / size), if recompute { " --recompute" } else { "" });
                format!("it would fit with --batch-size {size} --grad-accum {accumulate} --seq-len {len}{recompute}")
            }
            None if self.from_scratch => "no batch is small enough, so choose a smaller model".to_owned(),
            None => "no batch is small enough, so try --lora-rank 8 --weights q4, or a smaller model".to_owned(),
        };
        Err(error!(Memory, "{problem}; {remedy}"))
    }
}

/// The training and validation data, which never overlap. Training needs one batch of text, or one example.
fn split(
    data: Dataset,
    validation: Option<Dataset>,
    options: &TrainOptions,
    sequences: u64,
    seq_len: usize,
) -> Result<(Dataset, Option<Dataset>)> {
    let size = |data: &Dataset| data.example_count().unwrap_or(data.len());
    let (unit, batch, needed) =
        data.example_count().map_or(("tokens", sequences * seq_len as u64 + 1, sequences * seq_len as u64 + 1), |_| {
            ("examples", sequences, 1)
        });
    let (data, validation, held_out) = match validation {
        _ if options.overfit_batch => (data.split_at(batch).0, None, 0),
        None if options.val_fraction > 0.0 => {
            let (training, held_out) = data.split_at((size(&data) as f64 * (1.0 - options.val_fraction)) as u64);
            (training, Some(held_out.clone()), size(&held_out))
        }
        validation => (data, validation, 0),
    };
    let after = if held_out > 0 { format!(", after {held_out} are held out by --val-fraction") } else { String::new() };
    ensure!(
        size(&data) >= needed,
        Input,
        "there is too little text: {} {unit} to train on{after}, and one batch needs {needed}; add text, or lower --batch-size or --seq-len",
        size(&data)
    );
    let tokens = validation.as_ref().map_or(2, Dataset::len);
    ensure!(
        tokens >= 2,
        Input,
        "there is too little text to validate on: {tokens} tokens, and 2 are needed; give more --val-data, raise --val-fraction, or set it to 0"
    );
    Ok((data, validation))
}
