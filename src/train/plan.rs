//! The summary of a planned run, for people and programs.

use crate::{OptimizerKind, Precision};
use indicatif::{HumanBytes, HumanCount};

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
    /// Examples or pairs to train on, if the data is not running text.
    pub examples: Option<u64>,
    /// How the data was read, in one line for people. It is empty for tokens that a program gave.
    #[serde(default)]
    pub reading: String,
    /// The last step. Against the clock it is a guess until [`Event::Plan`](crate::Event::Plan), and may move later.
    pub steps: u64,
    /// Passes over the training data that those make.
    pub epochs: f64,
    /// Sequences or pairs in one rank's batch.
    pub batch_size: usize,
    /// Tokens in a sequence; for examples, at most.
    pub seq_len: usize,
    /// Batches in a step.
    pub grad_accum: usize,
    /// The most tokens that go through the model at once. A step with more takes several passes.
    #[serde(default)]
    pub pass_tokens: usize,
    /// Processes that share each step.
    pub ranks: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// What moves the weights.
    #[serde(default)]
    pub optimizer: OptimizerKind,
    /// DPO's β, if the data is preferences.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dpo_beta: Option<f64>,
    /// What the run takes on one rank's device: its buffers or, for `tilegrad train` on the CPU, at most what the whole
    /// process does.
    pub memory_bytes: u64,
    /// The buffers alone: weights, gradients, the optimiser's state and activations.
    #[serde(default)]
    pub buffer_bytes: u64,
    /// The most that the run's folder holds, if it has one.
    #[serde(default)]
    pub disk_bytes: u64,
    /// For each token, 4 × parameters, 2 × the trainable ones, and causal attention. Recomputation is not counted, nor
    /// a backward pass below the lowest tensor that trains. For examples it is an upper bound.
    pub flop_per_step: f64,
    /// What the user should know before it starts.
    pub notes: Vec<String>,
}

impl Plan {
    /// Tokens that one step takes, over all ranks; for examples, at most.
    pub fn tokens_per_step(&self) -> u64 {
        self.sequences_per_step().saturating_mul(self.seq_len as u64 * self.sides())
    }

    /// The sequences of one example.
    pub(super) fn sides(&self) -> u64 {
        if self.dpo_beta.is_some() { 2 } else { 1 }
    }

    /// A pair counts as one.
    pub(super) fn sequences_per_step(&self) -> u64 {
        self.batch_size as u64 * self.grad_accum as u64 * self.ranks as u64
    }
}

impl std::fmt::Display for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { device_name, kernel, steps, epochs, batch_size, seq_len, grad_accum, ranks, lr, .. } = self;
        let only_if = |applies: bool, text: String| if applies { text } else { String::new() };
        let (precision, ranks) = (
            only_if(self.precision != Precision::F32, format!(", {}", self.precision.name())),
            only_if(*ranks > 1, format!(", on each of {ranks} ranks")),
        );
        let trained = only_if(
            self.trainable_parameters < self.parameters,
            format!(", of which {} are trained", HumanCount(self.trainable_parameters)),
        );
        let (what, of_pairs) = if self.dpo_beta.is_some() { ("pairs", " pairs") } else { ("examples", "") };
        let examples = self.examples.map_or(String::new(), |count| format!(" in {} {what}", HumanCount(count)));
        let optimizer = match self.optimizer {
            OptimizerKind::AdamW => "",
            OptimizerKind::AdamW8 => ", AdamW in 8 bits",
            OptimizerKind::Muon => ", Muon",
        };
        let by_dpo = self.dpo_beta.map_or(String::new(), |beta| format!(", by DPO with beta {beta}"));
        let accumulated = only_if(*grad_accum > 1, format!("{grad_accum} batches of "));
        writeln!(f, "device  {device_name}, {kernel} kernel{precision}{ranks}")?;
        writeln!(f, "model   {} parameters{trained}", HumanCount(self.parameters))?;
        write!(f, "{}", only_if(!self.reading.is_empty(), format!("read    {}\n", self.reading)))?;
        writeln!(
            f,
            "data    {} tokens{examples} to train on, {} to validate on",
            HumanCount(self.tokens),
            HumanCount(self.validation_tokens)
        )?;
        writeln!(
            f,
            "steps   {steps} of {accumulated}{batch_size}{of_pairs} × {seq_len} tokens ({epochs:.2} epochs), learning rate {lr:e}{optimizer}{by_dpo}"
        )?;
        let passes = only_if(
            (1..batch_size.saturating_mul(*seq_len)).contains(&self.pass_tokens),
            format!(", for passes of up to {} tokens", HumanCount(self.pass_tokens as u64)),
        );
        write!(f, "memory  {}{passes}", HumanBytes(self.memory_bytes))?;
        write!(
            f,
            "{}",
            only_if(self.disk_bytes > 0, format!("\ndisk    {}, to be saved", HumanBytes(self.disk_bytes)))
        )?;
        self.notes.iter().try_for_each(|note| write!(f, "\nnote    {note}"))
    }
}
