//! What a user may set, and why a text ends.

use crate::Result;
use crate::error::ensure;

/// How to generate. Start from the default and set what you need.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = Self::default().max_tokens)]
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Self::default().temperature)]
    pub temperature: f64,
    /// Draw among this many likeliest tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = Self::default().top_k)]
    pub top_k: usize,
    /// Draw among the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Self::default().top_p)]
    pub top_p: f64,
    /// Draw among the tokens that have at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", default_value_t = Self::default().min_p)]
    pub min_p: f64,
    /// Above 1, makes the tokens of the prompt and of the text so far less likely
    #[arg(long, value_name = "R", default_value_t = Self::default().repetition_penalty)]
    pub repetition_penalty: f64,
    /// End before this text; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// Seeds the draws
    #[arg(long, value_name = "N", default_value_t = Self::default().seed)]
    pub seed: u64,
    /// Read `<|endoftext|>` in the prompt as ordinary characters, not as the end token
    #[arg(long)]
    pub literal_special_tokens: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 128,
            temperature: 0.8,
            top_k: 200,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            stop: Vec::new(),
            seed: 0,
            literal_special_tokens: false,
        }
    }
}

impl GenerateOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Usage,
            "--temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, Usage, "--top-p must be above 0 and at most 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), Usage, "--min-p must be from 0 to 1, not {min_p}");
        ensure!(
            (1e-6..=1e6).contains(&repetition_penalty),
            Usage,
            "--repetition-penalty must be from 1e-6 to 1e6, not {repetition_penalty}; 1 is none"
        );
        ensure!(self.stop.iter().all(|stop| !stop.is_empty()), Usage, "--stop must not be empty");
        Ok(())
    }
}

/// Why a text has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or wrote one of the texts to stop at.
    Stop,
    /// It has `max_tokens` tokens.
    Length,
    /// The user stopped it.
    Interrupted,
}
