//! Settles every open option, and checks the run against the data and the memory before it starts.

use super::learner::Learner;
use super::options::{Rates, Schedule, TrainOptions};
use crate::backend::Memory;
use crate::data::Order;
use crate::error::{ensure, error};
use crate::generate::Decoder;
use crate::model::Architecture;
use crate::model::parameters::ParameterList;
use crate::{Dataset, Device, Result};
use indicatif::{HumanBytes, HumanCount};

/// Tokens in a sample made during training.
pub(super) const SAMPLE_TOKENS: usize = 64;

/// What a run is going to do.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// `cpu` or `gpu`.
    pub device: String,
    /// The processor's threads, or the adapter.
    pub device_name: String,
    /// The kernel in use.
    pub kernel: String,
    /// Values in all the parameters.
    pub parameters: u64,
    /// Tokens to train on.
    pub tokens: u64,
    /// Tokens held out.
    pub validation_tokens: u64,
    /// The last step.
    pub steps: u64,
    /// Sequences in a batch.
    pub batch_size: usize,
    /// Tokens in a sequence.
    pub seq_len: usize,
    /// Batches in a step.
    pub grad_accum: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// Every buffer on the device: weights, gradients, the optimiser's state and activations.
    pub memory_bytes: u64,
    /// 6 × parameters × tokens, plus causal attention; recomputation is not counted.
    pub flop_per_step: f64,
}

impl Plan {
    /// Tokens that one step learns from.
    pub fn tokens_per_step(&self) -> u64 {
        self.batch_size as u64 * self.seq_len as u64 * self.grad_accum as u64
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device_name, kernel, steps, batch_size, seq_len, grad_accum, lr, .. } = self;
        let epochs = *steps as f64 * self.tokens_per_step() as f64 / self.tokens as f64;
        let accumulated = if *grad_accum > 1 { format!("{grad_accum} batches of ") } else { String::new() };
        writeln!(f, "device  {device_name}, {kernel} kernel")?;
        writeln!(f, "model   {} parameters", HumanCount(self.parameters))?;
        writeln!(
            f,
            "data    {} tokens to train on, {} to validate on",
            HumanCount(self.tokens),
            HumanCount(self.validation_tokens)
        )?;
        writeln!(
            f,
            "steps   {steps} of {accumulated}{batch_size} × {seq_len} tokens ({epochs:.2} epochs), learning rate {lr:e}"
        )?;
        write!(f, "memory  {}", HumanBytes(self.memory_bytes))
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
}

/// A model as far as planning needs it.
pub(super) struct Subject<'a> {
    pub device: &'a Device,
    pub architecture: &'a Architecture,
    pub parameters: &'a ParameterList,
    pub from_scratch: bool,
    /// Whether the weights have their memory already.
    pub loaded: bool,
}

impl Subject<'_> {
    pub fn settle(&self, data: Dataset, validation: Option<Dataset>, mut options: TrainOptions) -> Result<Settled> {
        options.check()?;
        let (config, scratch) = (&self.architecture.config, self.from_scratch);
        let batch_size = *options.batch_size.get_or_insert(if scratch { 12 } else { 4 });
        let seq_len = *options.seq_len.get_or_insert(config.context.min(if scratch { usize::MAX } else { 64 }));
        super::evaluate::check_length(seq_len, config.context)?;
        let (data, validation) = split(data, validation, &options, batch_size as u64 * seq_len as u64 + 1)?;
        [&data].into_iter().chain(&validation).try_for_each(|data| data.check_vocabulary(config.vocabulary))?;

        let order = Order::new(data.len(), seq_len, options.seed);
        let steps_in = |epochs: f64| {
            (epochs * order.windows as f64 / (batch_size as f64 * options.grad_accum as f64)).ceil() as u64
        };
        let usual = if options.overfit_batch {
            10
        } else {
            steps_in(1.0).max(if scratch { 1000 } else { steps_in(3.0).min(100) })
        };
        let steps = options.steps.or(options.epochs.take().map(steps_in)).unwrap_or(usual).max(1);
        options.steps = Some(steps);

        let peak = *options.lr.get_or_insert(if !scratch {
            1e-4
        } else if config.width >= 768 {
            6e-4
        } else {
            1e-3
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

        let attention_flop = 6.0 * (config.layers * config.width) as f64 * (seq_len + 1) as f64;
        let mut plan = Plan {
            device: self.device.kind().to_owned(),
            device_name: self.device.name.clone(),
            kernel: self.device.kernel().to_owned(),
            parameters: self.parameters.count(),
            tokens: data.len(),
            validation_tokens: validation.as_ref().map_or(0, Dataset::len),
            steps,
            batch_size,
            seq_len,
            grad_accum: options.grad_accum,
            lr: peak,
            memory_bytes: self.memory_within_limit(batch_size, seq_len, &options)?,
            flop_per_step: 0.0,
        };
        plan.flop_per_step = plan.tokens_per_step() as f64 * (6.0 * plan.parameters as f64 + attention_flop);
        Ok(Settled { plan, options, rates: Rates { schedule, peak, least, warmup, steps }, order, data, validation })
    }

    fn memory(&self, batch_size: usize, seq_len: usize, recompute: bool, samples: bool) -> Result<u64> {
        Memory::measure(&*self.device.backend, |memory| {
            self.parameters.allocate(memory)?;
            Learner::new(memory, self.architecture, self.parameters, batch_size.saturating_mul(seq_len), recompute)?;
            samples.then(|| Decoder::new(memory, self.architecture, SAMPLE_TOKENS + 1)).transpose()
        })
    }

    /// The run's memory or, if it does not fit, an error with settings that do.
    fn memory_within_limit(&self, batch_size: usize, seq_len: usize, options: &TrainOptions) -> Result<u64> {
        let held = if self.loaded { self.parameters.count() * 4 } else { 0 };
        let limit = self.device.free_memory().map_or(u64::MAX, |free| free.saturating_add(held));
        let samples = options.sample_every != Some(0);
        let problem = match self.memory(batch_size, seq_len, options.recompute, samples) {
            Ok(needed) if needed <= limit => return Ok(needed),
            Ok(needed) => format!("this run needs {} of memory, and {} is free", HumanBytes(needed), HumanBytes(limit)),
            Err(beyond_the_device) => beyond_the_device.to_string(),
        };
        // First what leaves the result as it is, then shorter sequences.
        let smaller = (1..=batch_size)
            .rev()
            .filter(|&size| batch_size.is_multiple_of(size))
            .map(|size| (size, seq_len, options.recompute));
        let shorter =
            std::iter::successors(Some(seq_len), |&len| (len > 1).then_some(len / 2)).map(|len| (1, len, true));
        let fits = |&(size, len, recompute): &_| {
            self.memory(size, len, recompute, samples).is_ok_and(|needed| needed <= limit)
        };
        let remedy = smaller.chain(shorter).find(fits).map_or(
            "no batch is small enough, so choose a smaller model".to_owned(),
            |(size, len, recompute)| {
                let (accumulate, recompute) =
                    (options.grad_accum * (batch_size / size), if recompute { " --recompute" } else { "" });
                format!("it would fit with --batch-size {size} --grad-accum {accumulate} --seq-len {len}{recompute}")
            },
        );
        Err(error!(Memory, "{problem}; {remedy}"))
    }
}

/// The training and validation tokens, which never overlap. Training needs one batch, `needed` tokens.
fn split(
    data: Dataset,
    validation: Option<Dataset>,
    options: &TrainOptions,
    needed: u64,
) -> Result<(Dataset, Option<Dataset>)> {
    let (data, validation, held_out) = match validation {
        _ if options.overfit_batch => (data.split_at(needed).0, None, 0),
        None if options.val_fraction > 0.0 => {
            let (training, held_out) = data.split_at((data.len() as f64 * (1.0 - options.val_fraction)) as u64);
            (training, Some(held_out.clone()), held_out.len())
        }
        validation => (data, validation, 0),
    };
    let after = if held_out > 0 { format!(", after {held_out} are held out by --val-fraction") } else { String::new() };
    ensure!(
        data.len() >= needed,
        Input,
        "there is too little text: {} tokens to train on{after}, and one batch needs {needed}; add text, or lower --batch-size or --seq-len",
        data.len()
    );
    let tokens = validation.as_ref().map_or(2, Dataset::len);
    ensure!(
        tokens >= 2,
        Input,
        "there is too little text to validate on: {tokens} tokens, and 2 are needed; give more --val-data, raise --val-fraction, or set it to 0"
    );
    Ok((data, validation))
}
