//! What a user may set.

use crate::error::ensure;
use crate::{Precision, Result};
use serde::{Deserialize, Serialize};

/// How the learning rate moves from its peak to its minimum, after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// It stays at the peak.
    Constant,
    /// In a straight line.
    Linear,
    /// Along half a cosine.
    Cosine,
    /// It stays at the peak for three tenths of the way, and then falls in a straight line.
    Trapezoid,
}

/// What moves the weights by their gradient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// As PyTorch's.
    #[default]
    AdamW,
    /// AdamW with the moments of matrices in 8 bits, and so a quarter of their memory.
    AdamW8,
    /// Muon for the blocks' matrices, and AdamW for the rest. It needs fewer steps, and each takes longer.
    Muon,
}

/// How to train. Start from the default and set what you need: each field is the flag of the same name.
/// What is left as `None` is chosen to suit the model and the data.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Optimiser steps (default: one epoch, or up to three for 100 steps; from scratch, at least 1000, or 300 for quick)
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    pub steps: Option<u64>,
    /// Passes over the training data, instead of steps
    #[arg(long, value_name = "N")]
    pub epochs: Option<f64>,
    /// Train for about this long instead, with validations and saving: the steps and the schedule are fitted to it
    #[arg(long, value_name = "M", conflicts_with_all = ["steps", "epochs"])]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minutes: Option<f64>,
    /// Sequences, or pairs of replies, in one batch (default: 4; from scratch, 12, or 16 for quick)
    #[arg(long, value_name = "B")]
    pub batch_size: Option<usize>,
    /// Tokens in one sequence (default: 64; from scratch, the context; for chat data, the longest example up to 1024)
    #[arg(long, value_name = "T")]
    pub seq_len: Option<usize>,
    /// Batches whose gradients are summed for each step
    #[arg(long, value_name = "N", default_value_t = Self::default().grad_accum)]
    pub grad_accum: usize,
    /// The most tokens that go through the model at once, which sets the memory; a step with more takes several passes (default: batch-size × seq-len; for chat data, what most batches need)
    #[arg(long, value_name = "N")]
    pub pass_tokens: Option<usize>,
    /// Peak learning rate (default: 1e-4; with LoRA, 5e-4; for preferences, 2e-6 and 5e-5; from scratch, 1e-3, or 6e-4 from width 768; for quick, by the steps)
    #[arg(long, value_name = "RATE")]
    pub lr: Option<f64>,
    /// Learning rate at the last step (default: a tenth of the peak; for quick, 0)
    #[arg(long, value_name = "RATE")]
    pub min_lr: Option<f64>,
    /// Steps over which the rate rises to its peak (default: 0; from scratch with a falling rate, a tenth of the steps up to 100, except for quick)
    #[arg(long, value_name = "N")]
    pub warmup: Option<u64>,
    /// How the rate falls (default: constant; cosine from scratch or with a minimum rate; trapezoid for quick)
    #[arg(long)]
    pub schedule: Option<Schedule>,
    /// What moves the weights (default: adamw; for quick, muon)
    #[arg(long, ignore_case = true)]
    pub optimizer: Option<OptimizerKind>,
    /// Muon's decay of the gradient's mean (default: 0.95; for quick, 0.8)
    #[arg(long, value_name = "M")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub momentum: Option<f64>,
    /// AdamW's decay of the gradient's mean
    #[arg(long, value_name = "B1", default_value_t = Self::default().beta1)]
    pub beta1: f64,
    /// AdamW's decay of the gradient's square
    #[arg(long, value_name = "B2", default_value_t = Self::default().beta2)]
    pub beta2: f64,
    /// Decay of tensors of two or more dimensions
    #[arg(long, value_name = "W", default_value_t = Self::default().weight_decay)]
    pub weight_decay: f64,
    /// The largest gradient norm; 0 is off
    #[arg(long, value_name = "NORM", default_value_t = Self::default().grad_clip)]
    pub grad_clip: f64,
    /// The share of embeddings, attention weights and branch outputs to drop
    #[arg(long, value_name = "P", default_value_t = Self::default().dropout)]
    pub dropout: f64,
    /// For chosen and rejected replies: how closely DPO holds the model to its start (default: 0.1)
    #[arg(long, value_name = "BETA")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dpo_beta: Option<f64>,
    /// The share of the data, from its end, held out for validation; 0 is none
    #[arg(long, value_name = "F", default_value_t = Self::default().val_fraction)]
    pub val_fraction: f64,
    /// Steps between validations, besides the first and last; 0 is none between (default: an eighth of the steps, at least 50; with --patience, at most an epoch)
    #[arg(long, value_name = "N")]
    pub eval_every: Option<u64>,
    /// Examples or windows in a validation, spread over its data (default: 100 examples; of running text, 4096 tokens, or 16384 from scratch)
    #[arg(long, value_name = "N", conflicts_with = "eval_batches")]
    pub eval_examples: Option<u64>,
    /// The same in batches, of the size that the run has then
    #[arg(long, value_name = "N")]
    pub eval_batches: Option<u64>,
    /// Stop after this many validations in a row with no new lowest loss; 0 is never (default: 0)
    #[arg(long, value_name = "N")]
    pub patience: Option<u64>,
    /// Steps between samples, besides the last; 0 is none at all (default: --eval-every, or an eighth of the steps and at least 50)
    #[arg(long, value_name = "N")]
    pub sample_every: Option<u64>,
    /// Steps between checkpoints, besides the last; 0 is none between (default: every five minutes)
    #[arg(long, value_name = "N")]
    pub save_every: Option<u64>,
    /// Seeds the starting weights, the order of the data, dropout and samples
    #[arg(long, value_name = "N", default_value_t = Self::default().seed)]
    pub seed: u64,
    /// The arithmetic of the forward and backward passes; int8 is for LoRA
    #[arg(long, default_value = "f32")]
    pub precision: Precision,
    /// Run each block twice instead of keeping its activations: far less memory for a third more time
    #[arg(long)]
    pub recompute: bool,
    /// Repeat the first batch-size × seq-len + 1 tokens, with no validation
    #[arg(long)]
    pub overfit_batch: bool,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            minutes: None,
            batch_size: None,
            seq_len: None,
            grad_accum: 1,
            pass_tokens: None,
            lr: None,
            min_lr: None,
            warmup: None,
            schedule: None,
            optimizer: None,
            momentum: None,
            beta1: 0.9,
            beta2: 0.95,
            weight_decay: 0.0,
            grad_clip: 1.0,
            dropout: 0.0,
            dpo_beta: None,
            val_fraction: 0.1,
            eval_every: None,
            eval_examples: None,
            eval_batches: None,
            patience: None,
            sample_every: None,
            save_every: None,
            seed: 0,
            precision: Precision::F32,
            recompute: false,
            overfit_batch: false,
        }
    }
}

/// The most sequences or batches that one setting may ask for. Their products then fit in 64 bits.
const MAX_COUNT: usize = 1 << 20;
pub(super) const MAX_STEPS: u64 = 1 << 40;

impl TrainOptions {
    /// Once the batch size is known. A later change to that then leaves the validation as it is.
    pub(super) fn count_validation_in_examples(&mut self) {
        let examples =
            self.eval_batches.take().map(|batches| batches.saturating_mul(self.batch_size.unwrap_or(1) as u64));
        self.eval_examples = examples.or(self.eval_examples);
    }

    /// Checks what can be checked without the model or the data.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.steps.is_none() || self.epochs.is_none(), Usage, "give --steps or --epochs, not both");
        ensure!(
            self.steps.is_none_or(|steps| (1..=MAX_STEPS).contains(&steps)),
            Usage,
            "--steps must be from 1 to {MAX_STEPS}"
        );
        ensure!(
            self.epochs.is_none_or(|epochs| epochs > 0.0 && epochs <= 1e6),
            Usage,
            "--epochs must be above 0 and at most a million"
        );
        ensure!(
            self.minutes.is_none() || (self.steps.is_none() && self.epochs.is_none()),
            Usage,
            "give --minutes or else --steps or --epochs, not both"
        );
        for (flag, value) in [("minutes", self.minutes), ("dpo-beta", self.dpo_beta)] {
            ensure!(
                value.is_none_or(|value| value > 0.0 && value <= 1e6),
                Usage,
                "--{flag} must be above 0 and at most a million"
            );
        }
        for (flag, count) in [("eval-batches", self.eval_batches), ("eval-examples", self.eval_examples)] {
            ensure!(count != Some(0), Usage, "--{flag} must be at least 1; --val-fraction 0 turns validation off");
        }
        for (flag, count) in
            [("batch-size", self.batch_size), ("seq-len", self.seq_len), ("grad-accum", Some(self.grad_accum))]
        {
            ensure!(
                count.is_none_or(|count| (1..=MAX_COUNT).contains(&count)),
                Usage,
                "--{flag} must be from 1 to {MAX_COUNT}"
            );
        }
        ensure!(self.pass_tokens != Some(0), Usage, "--pass-tokens must be at least 1");
        let rates = [
            ("lr", self.lr),
            ("min-lr", self.min_lr),
            ("weight-decay", Some(self.weight_decay)),
            ("grad-clip", Some(self.grad_clip)),
        ];
        for (flag, value) in rates {
            ensure!(
                value.is_none_or(|value| value >= 0.0 && (value as f32).is_finite()),
                Usage,
                "--{flag} must be a finite number, 0 or more"
            );
        }
        for (flag, value) in [
            ("momentum", self.momentum.unwrap_or(0.0)),
            ("beta1", self.beta1),
            ("beta2", self.beta2),
            ("dropout", self.dropout),
            ("val-fraction", self.val_fraction),
        ] {
            ensure!((0.0..1.0).contains(&value), Usage, "--{flag} must be at least 0 and below 1, not {value}");
        }
        Ok(())
    }
}
