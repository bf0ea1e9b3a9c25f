//! What a run takes of its data: each example fitted to the sequence length, and some held out for validation.

use super::TrainOptions;
use crate::data::{Fitted, Reading, check_length};
use crate::error::ensure;
use crate::model::Recipe;
use crate::{Dataset, Result};

/// The most tokens in an example, unless more are asked for.
pub(super) const USUAL_EXAMPLE_LEN: usize = 1024;

pub(super) struct Selection {
    pub training: Dataset,
    /// It never overlaps with `training`.
    pub validation: Option<Dataset>,
    pub seq_len: usize,
    pub fitted: Fitted,
    /// Of the training data, then of any separate validation data.
    pub readings: Vec<Reading>,
    /// Whether `validation` is the end of the training data.
    is_held_out: bool,
    /// Sequences in a batch, over all ranks.
    sequences: u64,
}

/// In examples or, for running text, in tokens.
fn size(data: &Dataset) -> u64 {
    data.example_count().unwrap_or(data.len())
}

impl Selection {
    /// `data` is the training data, then any separate validation data. Settles the batch size and the sequence length.
    pub fn new(
        mut data: Vec<Dataset>,
        options: &mut TrainOptions,
        context: usize,
        recipe: Recipe,
        ranks: usize,
    ) -> Result<Self> {
        let sequences = *options.batch_size.get_or_insert(recipe.batch_size()) as u64 * ranks as u64;
        let longest = data.iter().filter_map(Dataset::longest_example).max();
        let usual_len = longest.map_or(if recipe.is_from_scratch() { usize::MAX } else { 64 }, |longest| {
            longest.clamp(1, USUAL_EXAMPLE_LEN)
        });
        let seq_len = *options.seq_len.get_or_insert(context.min(usual_len));
        check_length(seq_len, context)?;
        let (readings, mut fitted) = (data.iter().map(|data| data.origin.reading.clone()).collect(), Fitted::default());
        data.iter_mut().for_each(|data| data.fit(seq_len, &mut fitted));

        let (all, separate) = (data.remove(0), data.pop());
        let is_held_out = !options.overfit_batch && separate.is_none() && options.val_fraction > 0.0;
        let (training, validation) = if options.overfit_batch {
            (all.split_at(all.example_count().map_or(sequences * seq_len as u64 + 1, |_| sequences)).0, None)
        } else if is_held_out {
            let (training, held_out) =
                all.split_at(all.between_rows((size(&all) as f64 * (1.0 - options.val_fraction)) as u64));
            (training, Some(held_out))
        } else {
            (all, separate)
        };
        Ok(Self { training, validation, seq_len, fitted, readings, is_held_out, sequences })
    }

    /// Training needs one batch of text or one example, and validation one target.
    pub fn check(&self, context: usize) -> Result<()> {
        let Self { training, validation, seq_len, .. } = self;
        let held_out = validation.as_ref().filter(|_| self.is_held_out).map_or(0, size);
        if held_out == 0 {
            [training].into_iter().chain(validation).try_for_each(|data| self.fitted.check(data, *seq_len, context))?;
        }
        let after =
            if held_out > 0 { format!(", after {held_out} are held out by --val-fraction") } else { String::new() };
        ensure!(
            training.example_count() != Some(0),
            Input,
            "there are too few examples: 0 to train on{after}; add examples, or set --val-fraction to 0"
        );
        let (tokens, needed) = (training.len(), self.sequences * *seq_len as u64 + 1);
        let remedy = match (tokens > self.sequences, tokens >= 2) {
            (true, _) => "add text, or lower --batch-size or --seq-len",
            (false, true) => "add text, or lower both --batch-size and --seq-len",
            (false, false) => "add text",
        };
        ensure!(
            training.example_count().is_some() || tokens >= needed,
            Input,
            "there is too little text: {tokens} tokens to train on{after}, and one batch needs {needed}; {remedy}"
        );
        let tokens = validation.as_ref().map_or(2, Dataset::len);
        ensure!(
            tokens >= 2,
            Input,
            "there is too little text to validate on: {tokens} tokens, and 2 are needed; give more --val-data, raise --val-fraction, or set it to 0"
        );
        Ok(())
    }
}
