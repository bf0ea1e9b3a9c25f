//! What a trainer reports. The terminal and `metrics.jsonl` are two readers of the same events.

use super::Plan;
use crate::progress::{ends, printable};

/// Something that happened in a run. It displays as a line for people, and serialises as one for programs.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
#[non_exhaustive]
#[allow(clippy::large_enum_variant)] // a box around the plan would change the API
pub enum Event {
    /// Comes first.
    Plan(Plan),
    /// One update of the weights.
    #[non_exhaustive]
    Step {
        /// Counted from 1.
        step: u64,
        /// The mean loss of the step's tokens or pairs, before the update.
        loss: f64,
        /// Before clipping.
        grad_norm: f64,
        /// The learning rate used.
        lr: f64,
        /// The time taken. A GPU is not waited for after an update, whose time counts towards the next step.
        step_ms: f64,
        /// The step's tokens over its time.
        tokens_per_second: f64,
        /// The operations on the rows that it computed, counted as for [`Plan::flop_per_step`], over its time.
        gflops: f64,
        /// In f16: what the loss was multiplied by, for the backward pass.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        loss_scale: Option<f64>,
        /// Of preferences: the mean of β times how much more the chosen reply's log-probability has risen than the
        /// rejected one's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        margin: Option<f64>,
        /// Of preferences: the share of pairs in which it has risen more.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        accuracy: Option<f64>,
        /// Against the clock: the last step, as it is foreseen now.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        steps: Option<u64>,
    },
    /// A validation.
    #[non_exhaustive]
    Eval {
        /// Updates made before it.
        step: u64,
        /// The mean loss on held-out tokens or pairs.
        loss: f64,
        /// Tokens predicted.
        tokens: u64,
        /// Of preferences: as for a step.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        margin: Option<f64>,
        /// Likewise.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        accuracy: Option<f64>,
    },
    /// Text from the model as it is now.
    #[non_exhaustive]
    Sample {
        /// Updates made before it.
        step: u64,
        /// What the model wrote.
        text: String,
        /// For chat data: the message that it answered, which is held out if any data is.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        prompt: Option<String>,
        /// And the data's own reply to that.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reference: Option<String>,
    },
    /// A file is safely on the disk.
    #[non_exhaustive]
    Checkpoint {
        /// Updates that it holds.
        step: u64,
        /// The file.
        path: String,
        /// Whether it is the best so far, rather than the latest.
        best: bool,
    },
    /// Comes last, unless there is an error.
    #[non_exhaustive]
    Done {
        /// Updates made.
        step: u64,
        /// Since the trainer was made.
        seconds: f64,
        /// Whether it was told to stop before its last step.
        interrupted: bool,
        /// Whether it stopped by itself, since its patience ran out.
        #[serde(default)]
        stopped_early: bool,
        /// The validation loss before training.
        loss_before: Option<f64>,
        /// The lowest since.
        best_loss: Option<f64>,
        /// The step that had it.
        best_step: Option<u64>,
        /// The latest.
        last_loss: Option<f64>,
        /// Whether that is clearly above an earlier one.
        #[serde(default)]
        overfitted: bool,
    },
}

fn ranked(margin: Option<f64>, accuracy: Option<f64>) -> String {
    let line = |(margin, share): (f64, f64)| format!("  margin {margin:.3}  {:.0}% ranked rightly", 100.0 * share);
    margin.zip(accuracy).map_or(String::new(), line)
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Plan(plan) => plan.fmt(f),
            Self::Step { step, loss, grad_norm, lr, step_ms, tokens_per_second, gflops, margin, accuracy, .. } => {
                write!(
                    f,
                    "step {step:>4}  loss {loss:.4}{}  norm {grad_norm:5.2}  lr {lr:.1e}  {step_ms:.0} ms  {tokens_per_second:.0} tokens/s  {gflops:.0} GFLOP/s",
                    ranked(*margin, *accuracy)
                )
            }
            Self::Eval { step, loss, tokens, margin, accuracy } => {
                write!(f, "step {step:>4}  validation loss {loss:.4} on {tokens} tokens{}", ranked(*margin, *accuracy))
            }
            Self::Sample { step, text, prompt, reference } => {
                write!(f, "step {step:>4}  sample:")?;
                let parts = [
                    (">", prompt.as_deref().map(ends)),
                    ("|", Some(text.clone())),
                    ("=", reference.as_deref().map(ends)),
                ];
                parts.into_iter().filter_map(|(mark, text)| Some((mark, text?))).try_for_each(|(mark, text)| {
                    printable(text.trim()).lines().try_for_each(|line| write!(f, "\n  {mark} {line}"))
                })
            }
            Self::Checkpoint { step, path, .. } => write!(f, "step {step:>4}  saved {path}"),
            Self::Done { step, seconds, interrupted, stopped_early, .. } => {
                let how = if *stopped_early {
                    "stopped early"
                } else if *interrupted {
                    "stopped"
                } else {
                    "finished"
                };
                write!(f, "{how} after step {step}, in {seconds:.1} s")
            }
        }
    }
}
