//! How good a model is: its loss on held-out tokens, its `answers`, its `choices`, its `preferences`, and whether a
//! difference could be chance. An `exam` is any of those, ready for a model to sit.

mod answers;
mod choices;
mod exam;
mod preferences;
mod statistics;

pub(crate) use answers::Grader;
pub(crate) use exam::{Answering, Exam, Marks, Prediction, Scores};
pub(crate) use preferences::{TIE, leads, leads_in};
pub(crate) use statistics::Difference;

use crate::backend::{Memory, Sequence, loss_budget};
use crate::data::{Batches, Fitted, Window, check_length};
use crate::error::ensure;
use crate::model::{Capacity, Head, Network, Purpose};
use crate::{Dataset, Model, Progress, Result};
use std::collections::BTreeMap;

/// Rows that [`Model::evaluate`] puts in one batch.
const BATCH_ROWS: usize = 1024;
/// Windows among which shared prefixes are looked for.
const GROUP: u64 = 256;

/// What a forward pass and its loss are computed in.
pub(crate) type Buffers<'a> = (&'a mut dyn Network, &'a mut Head, &'a mut Batches);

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

impl Model {
    /// Predicts every token after the first once, in consecutive windows of `seq_len`.
    /// Of chat data it predicts the replies, and of preferences the chosen ones, with each example cut to that length.
    pub async fn evaluate(&self, data: &Dataset, seq_len: usize, progress: &Progress) -> Result<Evaluation> {
        self.evaluate_each(data, seq_len, progress, None).await
    }

    /// Also gives `losses` the sum for each window or example, in the data's order.
    pub(crate) async fn evaluate_each(
        &self,
        data: &Dataset,
        seq_len: usize,
        progress: &Progress,
        losses: Option<&mut Vec<f64>>,
    ) -> Result<Evaluation> {
        let (data, seq_len) = self.fitted(data, seq_len, progress)?;
        let (mut network, mut head, mut batches) = self.buffers_for(&data, seq_len)?;
        evaluate(self, (&mut *network, &mut head, &mut batches), &data, (seq_len, u64::MAX), progress, losses).await
    }

    /// The data within `seq_len`, and its longest window.
    fn fitted(&self, data: &Dataset, seq_len: usize, progress: &Progress) -> Result<(Dataset, usize)> {
        check_length(seq_len, self.config().context)?;
        ensure!(data.len() >= 2, Input, "there is too little text: {} tokens, and evaluation needs 2", data.len());
        data.check_vocabulary(self.config().vocabulary)?;
        let (mut data, mut fitted) = (data.clone(), Fitted::default());
        data.fit(seq_len, &mut fitted);
        fitted.check(&data, seq_len, self.config().context)?;
        fitted.notes(seq_len).for_each(|note| progress.notice(&note));
        let longest = data.longest_example().unwrap_or((seq_len as u64).min(data.len() - 1) as usize);
        Ok((data, longest))
    }

    fn buffers_for(&self, data: &Dataset, longest: usize) -> Result<(Box<dyn Network>, Head, Batches)> {
        let rows = data.len().min(BATCH_ROWS as u64).max(longest as u64) as usize;
        let (capacity, memory) = (
            Capacity { rows, positions: longest, purpose: Purpose::Evaluate },
            &mut Memory::allocating(self.backend()),
        );
        let network = self.architecture.network(memory, capacity)?;
        let head = Head::new(memory, &self.architecture, capacity, loss_budget(self.config().vocabulary))?;
        Ok((network, head, Batches::new(rows)))
    }
}

/// Evaluates at most `most` windows of `seq_len`, spread evenly over `data`.
pub(crate) async fn evaluate(
    model: &Model,
    (network, head, batches): Buffers<'_>,
    data: &Dataset,
    (seq_len, most): (usize, u64),
    progress: &Progress,
    losses: Option<&mut Vec<f64>>,
) -> Result<Evaluation> {
    let (mut windows, on) = (data.spread(seq_len, most), model.compute());
    let taken = windows.len() as u64;
    let (mut sum, mut tokens, mut done, mut by_start) = (0.0, 0, 0, BTreeMap::new());
    while done < taken {
        batches.start(data, windows.by_ref().take(GROUP as usize).map(|window| (window, None)), 1.0);
        while let Some((batch, _)) = batches.next(data) {
            progress.task("Evaluating", done, taken, false);
            progress.give_way().await?;
            on.backend.run(|| head.loss(on, network.forward(on, batch)?, batch, None).map(drop))?;
            sum += f64::from(on.backend.read_one(head.take_total()).await?);
            (tokens, done) = (tokens + batch.targets.len() as u64, done + batch.sequences.len() as u64);
            if losses.is_some() {
                let of_targets = head.take_losses(on.backend).await?;
                let sum = |sequence: &Sequence| of_targets[sequence.own_targets()].iter().copied().map(f64::from).sum();
                let sums: Vec<f64> = batch.sequences.iter().rev().map(sum).collect();
                by_start.extend(batches.taken().rev().map(Window::start).zip(sums));
            }
        }
    }
    progress.task("Evaluating", taken, taken, false);
    losses.into_iter().for_each(|losses| *losses = by_start.values().copied().collect());
    let loss = sum / tokens as f64;
    ensure!(
        loss.is_finite(),
        Diverged,
        "the loss on held-out text is {loss}: the weights have diverged or are damaged"
    );
    Ok(Evaluation { loss, perplexity: loss.exp(), tokens })
}
