//! Preferences: a prompt with a chosen reply and a rejected one. The chosen side is an ordinary conversation, and then
//! an ordinary example, to all that knows nothing of pairs.

use super::chat::{Conversation, Example, Omissions, Template, has_role};
use super::{Dataset, Window};
use crate::Result;
use crate::error::{ensure, error};
use std::sync::Arc;

/// The rejected example of each row.
#[derive(Clone)]
pub(super) struct Rejected {
    pub by_row: Arc<[Window]>,
    /// That a pair takes in a batch, once it has been fitted.
    pub most_rows: usize,
}

/// What the rows of one dataset must agree in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowKind {
    Example,
    Pair,
    /// A pair with no prompt but its common start. Among other pairs, it is one that has lost its prompt.
    Transcripts,
}

impl RowKind {
    /// Holds a row to the kind of the `first`, which it may be itself.
    pub fn check(row: &Conversation, first: &mut Option<Self>) -> Result<()> {
        let kind = match row.rejected {
            None => Self::Example,
            Some(_) if row.is_transcript => Self::Transcripts,
            Some(_) => Self::Pair,
        };
        let replies = "a chosen and a rejected reply";
        let remedy = "to learn one reply of each row, name it with --reply-field";
        Err(match (kind, *first.get_or_insert(kind)) {
            (kind, first) if kind == first => return Ok(()),
            (Self::Example, _) => error!(Input, "it lacks {replies}, which the rows before it have; {remedy}"),
            (_, Self::Example) => error!(Input, "it has {replies}, which the rows before it do not; {remedy}"),
            (Self::Transcripts, _) => error!(Input, "it lacks a prompt, which the rows before it have"),
            (Self::Pair, _) => error!(Input, "it has a prompt, which the rows before it do not"),
        })
    }
}

impl Conversation {
    /// Makes a pair of two whole conversations. The turns that they begin with alike are the prompt.
    pub(super) fn preferred_to(mut self, mut rejected: Self) -> Result<Self> {
        let alike = self.messages.iter().zip(&rejected.messages).take_while(|(own, other)| own == other).count();
        let prompt = alike.min(self.messages.len().min(rejected.messages.len()) - 1);
        for side in [&mut self, &mut rejected] {
            ensure!(
                prompt > 0 && has_role(&side.messages[prompt], "assistant"),
                Input,
                "the chosen and the rejected side are not two replies to the same prompt"
            );
            side.learned[..prompt].fill(false);
        }
        Ok(Self { rejected: Some(Box::new(rejected)), ..self })
    }
}

/// Parts two texts that begin alike into what they share and the rest of each. It cuts before white space, as words are
/// tokenised.
pub(super) fn split_transcripts([chosen, rejected]: [&str; 2]) -> [&str; 3] {
    let alike = chosen.bytes().zip(rejected.bytes()).take_while(|(own, other)| own == other).count();
    let shared = &chosen[..chosen.floor_char_boundary(alike)];
    let words = shared.trim_end_matches(|c: char| !c.is_whitespace()).trim_end();
    let prompt = if words.is_empty() { shared } else { words };
    [prompt, &chosen[prompt.len()..], &rejected[prompt.len()..]]
}

impl Template<'_> {
    /// As [`Template::mark`]. A pair gives two examples: the chosen, and the rejected.
    pub(super) fn mark_both(&self, mut conversation: Conversation) -> Result<(Vec<Example>, Omissions)> {
        let Some(rejected) = conversation.rejected.take() else { return self.mark(conversation) };
        let (mut examples, omissions) = self.mark(conversation)?;
        examples.extend(self.mark(*rejected)?.0);
        ensure!(
            examples.len() == 2,
            Input,
            "the two sides go on for several turns, and the model's chat template rewrites earlier ones; end each with its first reply"
        );
        Ok((examples, omissions))
    }
}

impl Dataset {
    pub(crate) fn has_pairs(&self) -> bool {
        self.rejected.is_some()
    }

    /// The other side of an example, if it has one.
    pub(crate) fn rejected(&self, chosen: &Window) -> Option<&Window> {
        Some(&self.rejected.as_ref()?.by_row[chosen.row as usize])
    }

    /// An example, and any other side of it.
    pub(crate) fn sides<'a>(&'a self, chosen: &'a Window) -> impl Iterator<Item = &'a Window> {
        [chosen].into_iter().chain(self.rejected(chosen))
    }

    /// The most rows that a batch needs for one example or, with its prompt taken once, for one pair.
    pub(crate) fn most_rows(&self) -> Option<usize> {
        self.longest_example().max(self.rejected.as_ref().map(|rejected| rejected.most_rows))
    }

    /// How many tokens the two sides begin with alike, short of either's last. They are as likely on both sides, so
    /// they cancel from the loss and its gradient, and count as prompt.
    pub(super) fn alike(&self, chosen: &Window, rejected: &Window) -> usize {
        let tokens = self.marked(chosen).zip(self.marked(rejected));
        tokens.take(chosen.inputs().min(rejected.inputs())).take_while(|(own, other)| own == other).count()
    }
}
