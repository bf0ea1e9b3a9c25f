//! The loss on held-out tokens.

use crate::backend::Memory;
use crate::data::{Fitted, Window};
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

/// Gives each window a row of its own, as long as the longest, so that none attends to another.
pub(super) fn fill(batch: &mut Batch, data: &Dataset, windows: impl Iterator<Item = Window> + Clone, weight: f32) {
    batch.start(windows.clone().map(|window| window.inputs()).max().unwrap_or(1));
    windows.for_each(|window| batch.push(data.marked(&window), weight));
}

impl Model {
    /// Predicts every token after the first once, in consecutive windows of `seq_len`.
    /// Of chat data it predicts the replies, with each example cut to that length.
    pub async fn evaluate(&self, data: &Dataset, seq_len: usize, progress: &Progress) -> Result<Evaluation> {
        check_length(seq_len, self.config().context)?;
        ensure!(data.len() >= 2, Input, "there is too little text: {} tokens, and evaluation needs 2", data.len());
        data.check_vocabulary(self.config().vocabulary)?;
        let (mut data, mut fitted) = (data.clone(), Fitted::default());
        data.fit(seq_len, &mut fitted)?;
        fitted.notes(seq_len).for_each(|note| progress.notice(&note));
        let seq_len = data.longest_example().unwrap_or((seq_len as u64).min(data.len() - 1) as usize);
        let batch_size = (BATCH_TOKENS / seq_len).max(1);
        let mut pass = Pass::new(
            &mut Memory::allocating(self.backend()),
            &self.architecture,
            batch_size * seq_len,
            Purpose::Evaluate,
        )?;
        evaluate(self, &mut pass, &data, (batch_size, seq_len), u64::MAX, progress).await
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
    let ((windows, apart), mut batch) = (data.consecutive(seq_len), Batch::default());
    let taken = windows.min(batches.saturating_mul(batch_size as u64));
    let window =
        |index: u64| data.window((u128::from(index) * u128::from(windows) / u128::from(taken)) as u64 * apart, seq_len);
    let mut sum = 0.0;
    for first in (0..taken).step_by(batch_size) {
        progress.task("Evaluating", first, taken, false);
        fill(&mut batch, data, (first..taken.min(first + batch_size as u64)).map(window), 1.0);
        pass.run(model.backend(), &model.weights, &batch, None).await?;
        sum += f64::from(model.backend().read_one(&pass.total).await?);
    }
    progress.task("Evaluating", taken, taken, false);
    let tokens = (0..taken).map(|index| window(index).targets).sum();
    let loss = sum / tokens as f64;
    ensure!(
        loss.is_finite(),
        Diverged,
        "the loss on held-out text is {loss}: the weights have diverged or are damaged"
    );
    Ok(Evaluation { loss, perplexity: loss.exp(), tokens })
}
