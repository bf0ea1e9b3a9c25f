//! The loss on held-out tokens.

use crate::backend::Memory;
use crate::error::ensure;
use crate::model::network::Purpose;
use crate::model::pass::{Batch, Pass};
use crate::{Dataset, Model, Progress, Result};

/// Tokens that [`Model::evaluate`] puts in one batch.
const BATCH_TOKENS: usize = 1024;

/// How well a model predicts some tokens.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy, in nats a token.
    pub loss: f64,
    /// e to the loss.
    pub perplexity: f64,
    /// Tokens predicted.
    pub tokens: u64,
}

pub(super) fn check_length(seq_len: usize, context: usize) -> Result<()> {
    ensure!(seq_len >= 1, Usage, "--seq-len must be at least 1");
    ensure!(
        seq_len <= context,
        Input,
        "--seq-len {seq_len} is longer than the model's context of {context} tokens; use {context} or less"
    );
    Ok(())
}

impl Model {
    /// Predicts every token after the first once, in consecutive windows of `seq_len`.
    pub async fn evaluate(&self, data: &Dataset, seq_len: usize, progress: &Progress) -> Result<Evaluation> {
        check_length(seq_len, self.config().context)?;
        ensure!(data.len() >= 2, Input, "there is too little text: {} tokens, and evaluation needs 2", data.len());
        data.check_vocabulary(self.config().vocabulary)?;
        let seq_len = (seq_len as u64).min(data.len() - 1) as usize;
        let batch_size = (BATCH_TOKENS / seq_len).max(1);
        let mut pass = Pass::new(
            &mut Memory::allocating(self.backend()),
            &self.architecture,
            batch_size * seq_len,
            Purpose::Evaluate,
        )?;
        evaluate(self, &mut pass, data, (batch_size, seq_len), u64::MAX, progress).await
    }
}

/// Evaluates at most `batches` batches, spread evenly over `data`.
pub(super) async fn evaluate(
    model: &Model,
    pass: &mut Pass,
    data: &Dataset,
    (batch_size, seq_len): (usize, usize),
    batches: u64,
    progress: &Progress,
) -> Result<Evaluation> {
    let (len, mut batch) = (seq_len as u64, Batch::default());
    let windows = (data.len() - 1).div_ceil(len);
    let taken = windows.min(batches.saturating_mul(batch_size as u64));
    let (mut sum, mut tokens) = (0.0, 0);
    for first in (0..taken).step_by(batch_size) {
        progress.task("Evaluating", first, taken, false);
        batch.start(seq_len);
        for index in first..taken.min(first + batch_size as u64) {
            let start = (u128::from(index) * u128::from(windows) / u128::from(taken)) as u64 * len;
            batch.push(data.tokens(start..start + len + 1), 1.0);
            tokens += len.min(data.len() - 1 - start);
        }
        pass.run(model, &batch, None)?;
        sum += f64::from(model.backend().read_one(&pass.total).await?);
    }
    progress.task("Evaluating", taken, taken, false);
    let loss = sum / tokens as f64;
    ensure!(
        loss.is_finite(),
        Diverged,
        "the loss on held-out text is {loss}: the weights have diverged or are damaged"
    );
    Ok(Evaluation { loss, perplexity: loss.exp(), tokens })
}
