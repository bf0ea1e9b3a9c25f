//! What a model makes of pairs of replies. A pair's *lead* is the log-probability of its chosen reply, less that of its
//! rejected one.

use super::{Buffers, GROUP};
use crate::backend::Sequence;
use crate::data::{Batch, Window};
use crate::error::ensure;
use crate::{Dataset, Model, Progress, Result};
use std::collections::BTreeMap;

/// A smaller difference of leads may be rounding alone, and counts as a tie.
pub(crate) const TIE: f64 = 1e-3;

/// For each pair of a batch: its row of the data, its two sequences, and its lead, given each target's loss.
pub(crate) fn leads_in<'a>(
    pairs: &'a [u32],
    sequences: &'a [Sequence],
    losses: &'a [f32],
) -> impl Iterator<Item = (u32, &'a [Sequence; 2], f64)> {
    let sum = |side: &Sequence| losses[side.own_targets()].iter().copied().map(f64::from).sum::<f64>();
    pairs.iter().zip(sequences.as_chunks().0).map(move |(&row, sides)| (row, sides, sum(&sides[1]) - sum(&sides[0])))
}

/// The leads of these pairs by their rows, and the number of tokens that were predicted for them.
pub(crate) async fn leads(
    model: &Model,
    (network, head, batches): Buffers<'_>,
    data: &Dataset,
    mut pairs: impl ExactSizeIterator<Item = Window>,
    progress: &Progress,
) -> Result<(BTreeMap<u32, f64>, u64)> {
    let (on, all, mut leads, mut tokens) = (model.compute(), pairs.len() as u64, BTreeMap::new(), 0);
    while pairs.len() > 0 {
        batches.start_pairs(data, pairs.by_ref().take(GROUP as usize).map(|pair| (pair, None)), 1.0);
        while let Some((batch, _)) = batches.next(data) {
            progress.task("Evaluating", leads.len() as u64, all, false);
            progress.give_way().await?;
            on.backend.run(|| head.loss(on, network.forward(on, batch)?, batch, None).map(drop))?;
            let (Batch { pairs, sequences, .. }, losses) = (&*batch, head.take_losses(on.backend).await?);
            leads.extend(leads_in(pairs, sequences, losses).map(|(row, _, lead)| (row, lead)));
            tokens += losses.len() as u64;
        }
    }
    progress.task("Evaluating", all, all, false);
    ensure!(
        leads.values().all(|lead| lead.is_finite()),
        Diverged,
        "the likelihood of a reply is not a number: the weights have diverged or are damaged"
    );
    Ok((leads, tokens))
}

impl Model {
    /// The lead of each pair that fits in `seq_len`, in the data's order.
    pub(super) async fn leads(&self, data: &Dataset, seq_len: usize, progress: &Progress) -> Result<Vec<f64>> {
        let (data, _) = self.fitted(data, seq_len, &Progress::silent())?;
        let (mut network, mut head, mut batches) = self.buffers_for(&data, data.most_rows().unwrap_or(seq_len))?;
        let pairs = data.spread(seq_len, u64::MAX);
        let (leads, _) = leads(self, (&mut *network, &mut head, &mut batches), &data, pairs, progress).await?;
        Ok(leads.into_values().collect())
    }
}
