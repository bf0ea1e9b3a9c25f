//! The sequences that a dataset is trained and evaluated on: windows into running text, or whole examples.

use super::batches::rows_of_pair;
use super::pairs::Rejected;
use super::{Dataset, Window};
use crate::Result;
use crate::error::ensure;
use std::ops::Range;

/// What became of a set of examples at some sequence length.
#[derive(Default)]
pub(crate) struct Fitted {
    /// Examples that lose the end of a reply, or later replies.
    truncated: u64,
    /// Examples that are dropped, since no part of a reply is within the length.
    targetless: u64,
    /// Rows that give an example, those of them that lose something, and rows that give none.
    pub kept_rows: u64,
    pub cut_rows: u64,
    pub dropped_rows: u64,
    /// Pairs whose two sides are the same within the length.
    ties: u64,
    /// Whether a longer sequence would have kept more.
    has_later_replies: bool,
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
        self.examples.as_ref()?.iter().flat_map(|example| self.sides(example)).map(Window::inputs).max()
    }

    /// Example number `at`, or the text from token `at` on, with at most `len` inputs.
    pub(crate) fn window(&self, at: u64, len: usize) -> Window {
        if let Some(examples) = &self.examples {
            return examples[at as usize].clone();
        }
        let tokens = self.range.start + at..self.range.end.min(self.range.start + at + len as u64 + 1);
        Window { targets: tokens.end - tokens.start - 1, tokens, ..Window::default() }
    }

    /// How many windows predict every target once, and how far apart they start.
    pub(crate) fn consecutive(&self, len: usize) -> (u64, u64) {
        self.example_count().map_or((self.len().saturating_sub(1).div_ceil(len as u64), len as u64), |count| (count, 1))
    }

    /// At most `most` of those windows, spread evenly.
    pub(crate) fn spread(&self, len: usize, most: u64) -> impl ExactSizeIterator<Item = Window> {
        let (windows, apart) = self.consecutive(len);
        let taken = windows.min(most);
        (0..taken as usize).map(move |index| {
            self.window((index as u128 * u128::from(windows) / u128::from(taken)) as u64 * apart, len)
        })
    }

    /// Each token of the window, and whether it counts towards the loss.
    pub(crate) fn marked(&self, window: &Window) -> impl Iterator<Item = (u32, bool)> + use<'_> {
        window.tokens.clone().map(|index| self.marked_at(index))
    }

    /// An example cut to `len` inputs, or at its last target if that comes first. It may be left with none.
    fn cut(&self, example: &Window, len: usize) -> Window {
        let Range { start, end } = example.tokens;
        let targets = |range: Range<u64>| range.filter(|&index| self.marked_at(index).1);
        let limit = end.min(start + len as u64 + 1);
        Window {
            tokens: start..targets(start + 1..limit).next_back().map_or(start, |last| last + 1),
            targets: targets(start + 1..limit).count() as u64,
            row: example.row,
            is_cut: example.is_cut || targets(limit..end).next().is_some(),
        }
    }

    /// Cuts each example so, and keeps those that have a target on every side. Running text needs no fitting.
    pub(crate) fn fit(&mut self, len: usize, report: &mut Fitted) {
        let Some(examples) = &self.examples else { return };
        let rejected = self.rejected.as_ref().map(|rejected| rejected.by_row.iter().map(|side| self.cut(side, len)));
        let (mut kept, mut rejected) =
            (Vec::new(), rejected.map(|sides| Rejected { by_row: sides.collect(), most_rows: 0 }));
        for row in examples.chunk_by(|a, b| a.row == b.row) {
            let (before, mut is_row_cut) = (kept.len(), false);
            for example in row.iter().map(|example| self.cut(example, len)) {
                let other = rejected.as_ref().map(|rejected| rejected.by_row[example.row as usize].clone());
                let is_cut = example.is_cut || other.as_ref().is_some_and(|other| other.is_cut);
                is_row_cut |= is_cut;
                if example.targets == 0 || other.as_ref().is_some_and(|other| other.targets == 0) {
                    report.targetless += 1;
                    continue;
                }
                if let Some((rejected, other)) = rejected.as_mut().zip(other) {
                    rejected.most_rows = rejected.most_rows.max(rows_of_pair(self, &example, &other));
                    report.ties += u64::from(self.marked(&example).eq(self.marked(&other)));
                }
                report.truncated += u64::from(is_cut);
                kept.push(example);
            }
            let is_kept = kept.len() > before;
            report.kept_rows += u64::from(is_kept);
            report.cut_rows += u64::from(is_kept && is_row_cut);
            report.dropped_rows += u64::from(!is_kept);
            report.has_later_replies |= is_row_cut;
        }
        self.release(&self.range);
        (self.examples, self.rejected) = (Some(kept.into()), rejected);
    }

    /// The nearest number of examples to `count` that does not part a row's, if any leaves some on both sides.
    pub(crate) fn between_rows(&self, count: u64) -> u64 {
        let Some(examples) = self.examples.as_ref().filter(|examples| count < examples.len() as u64) else {
            return count;
        };
        let row = examples[count as usize].row;
        let [start, end] =
            [examples.partition_point(|other| other.row < row), examples.partition_point(|other| other.row <= row)];
        (if start > 0 || count == 0 || end == examples.len() { start } else { end }) as u64
    }

    /// The first `count` rows or, of running text, windows of `len`.
    pub(crate) fn first(&self, count: u64, len: usize) -> Self {
        let within =
            |examples: &[Window]| examples.partition_point(|example| example.row() - examples[0].row() < count);
        let count =
            self.examples.as_ref().map_or(count.saturating_mul(len as u64).saturating_add(1), |all| within(all) as u64);
        self.split_at(count).0
    }

    /// The examples, a row's at a time.
    pub(crate) fn rows(&self) -> impl Iterator<Item = &[Window]> {
        self.examples.iter().flat_map(|examples| examples.chunk_by(|a, b| a.row == b.row))
    }

    /// The stretches of running text between end tokens.
    pub(crate) fn documents(&self, end_token: Option<u32>) -> impl Iterator<Item = Window> {
        let ends = self.range.clone().filter(move |&index| Some(self.marked_at(index).0) == end_token);
        let mut start = self.range.start;
        let documents = ends.chain([self.range.end]).map(move |end| std::mem::replace(&mut start, end + 1)..end);
        documents.filter(|tokens| !tokens.is_empty()).map(|tokens| Window {
            targets: tokens.end - tokens.start,
            tokens,
            ..Window::default()
        })
    }
}

impl Fitted {
    /// Fails if fitting has left `data` with no example.
    pub fn check(&self, data: &Dataset, len: usize, context: usize) -> Result<()> {
        let remedy = match (self.has_later_replies, len < context) {
            (false, _) => "add replies, or see what is learned with `tilegrad data`",
            (true, true) => "raise --seq-len",
            (true, false) => "that is the model's whole context, so shorten the prompts",
        };
        ensure!(
            data.example_count() != Some(0),
            Input,
            "none of {} examples has an assistant's reply or a completion within {len} tokens; {remedy}",
            self.targetless
        );
        Ok(())
    }

    pub fn notes(&self, len: usize) -> impl Iterator<Item = String> {
        let truncated = (self.truncated > 0)
            .then(|| format!("examples truncated to {len} tokens, which lose the end of a reply: {}", self.truncated));
        let targetless = (self.targetless > 0)
            .then(|| format!("examples left out, with no reply within {len} tokens: {}", self.targetless));
        let ties = (self.ties > 0)
            .then(|| format!("pairs whose replies are the same within {len} tokens, and teach nothing: {}", self.ties));
        truncated.into_iter().chain(targetless).chain(ties)
    }
}
