//! The sequences that a dataset is trained and evaluated on: windows into running text, or whole examples.

use super::{Dataset, Window};
use crate::Result;
use crate::error::ensure;

/// What became of a set of examples at some sequence length.
#[derive(Default)]
pub(crate) struct Fitted {
    pub truncated: u64,
    /// Dropped, since no part of a reply is within the length.
    pub targetless: u64,
}

pub(crate) fn check_length(seq_len: usize, context: usize) -> Result<()> {
    ensure!(seq_len >= 1, Usage, "--seq-len must be at least 1");
    ensure!(
        seq_len <= context,
        Input,
        "--seq-len {seq_len} is longer than the model's context of {context} tokens; use {context} or less"
    );
    Ok(())
}

impl Dataset {
    /// The number of examples, or `None` for running text.
    pub(crate) fn example_count(&self) -> Option<u64> {
        self.examples.as_ref().map(|examples| examples.len() as u64)
    }

    pub(crate) fn longest_example(&self) -> Option<usize> {
        self.examples.as_ref()?.iter().map(Window::inputs).max()
    }

    /// Example number `at`, or the text from token `at` on, with at most `len` inputs.
    pub(crate) fn window(&self, at: u64, len: usize) -> Window {
        if let Some(examples) = &self.examples {
            return examples[at as usize].clone();
        }
        let tokens = self.range.start + at..self.range.end.min(self.range.start + at + len as u64 + 1);
        Window { targets: tokens.end - tokens.start - 1, tokens }
    }

    /// How many windows predict every target once, and how far apart they start.
    pub(crate) fn consecutive(&self, len: usize) -> (u64, u64) {
        self.example_count().map_or((self.len().saturating_sub(1).div_ceil(len as u64), len as u64), |count| (count, 1))
    }

    /// Each token of the window, and whether it counts towards the loss.
    pub(crate) fn marked(&self, window: &Window) -> impl Iterator<Item = (u32, bool)> + use<'_> {
        window.tokens.clone().map(|index| self.marked_at(index))
    }

    /// Cuts each example to `len` inputs, or at its last target if that comes first. Running text needs no fitting.
    pub(crate) fn fit(&mut self, len: usize, report: &mut Fitted) -> Result<()> {
        let Some(examples) = &self.examples else { return Ok(()) };
        let mut kept = Vec::new();
        for example in examples.iter() {
            let start = example.tokens.start;
            let targets = || (start + 1..example.tokens.end).filter(|&index| self.marked_at(index).1);
            let within = || targets().take_while(|&index| index <= start + len as u64);
            match within().last() {
                Some(last) => kept.push(Window { tokens: start..last + 1, targets: within().count() as u64 }),
                None => report.targetless += 1,
            }
            report.truncated += u64::from(within().next().is_some() && within().count() < targets().count());
        }
        ensure!(
            !kept.is_empty(),
            Input,
            "none of {} examples has an assistant's reply or a completion within {len} tokens; add replies, or raise --seq-len",
            examples.len()
        );
        self.examples = Some(kept.into());
        Ok(())
    }
}

impl Fitted {
    pub fn notes(&self, len: usize) -> impl Iterator<Item = String> {
        let truncated = (self.truncated > 0)
            .then(|| format!("examples truncated to {len} tokens, which lose the end of a reply: {}", self.truncated));
        let targetless = (self.targetless > 0)
            .then(|| format!("examples left out, with no reply within {len} tokens: {}", self.targetless));
        truncated.into_iter().chain(targetless)
    }
}
