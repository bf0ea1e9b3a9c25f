//! Keeps special tokens that messages spell out as ordinary text, while the template's own stay special.
//!
//! A mark goes inside each before the template runs, and comes out again before the text is tokenised.

use super::Conversation;
use crate::data::encode::Encoder;
use crate::error::error;
use crate::{Result, Tokenizer};
use minijinja::Value;
use minijinja::value::ValueKind;
use std::collections::BTreeSet;

/// The mark is one of these private characters that the conversation does not have.
const MARKS: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

pub(super) struct Literal(pub Tokenizer);

/// A copy of `value` in which `change` has been applied to every text.
fn with_texts(value: &Value, change: &mut dyn FnMut(&Value) -> Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::String => change(value),
        ValueKind::Seq => items().map(|item| with_texts(&item, change)).collect(),
        ValueKind::Map => {
            items().map(|key| (key.clone(), with_texts(&value.get_item(&key).unwrap_or_default(), change))).collect()
        }
        _ => value.clone(),
    }
}

impl Literal {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self(tokenizer.literal())
    }

    /// Returns the mark, if any was needed.
    pub fn protect(&self, conversation: &mut Conversation) -> Result<Option<char>> {
        let (mut present, mut is_needed) = (BTreeSet::new(), false);
        for value in conversation.messages.iter().chain(&conversation.tools) {
            with_texts(value, &mut |value| {
                let text = value.as_str().unwrap_or_default();
                present.extend(text.chars().filter(|c| MARKS.contains(c)));
                is_needed |= self.0.specials_in(text).next().is_some();
                value.clone()
            });
        }
        if !is_needed {
            return Ok(None);
        }
        let mark = MARKS.rev().find(|mark| !present.contains(mark));
        let mark =
            mark.ok_or_else(|| error!(Input, "the messages hold every private character, and one must be free"))?;
        for value in conversation.messages.iter_mut().chain(&mut conversation.tools) {
            *value = with_texts(value, &mut |value| {
                let (text, mut marked, mut done) = (value.as_str().unwrap_or_default(), String::new(), 0);
                for inside in self.0.specials_in(text).map(|special| text.ceil_char_boundary(special.start + 1)) {
                    marked += &text[done..inside];
                    marked.push(mark);
                    done = inside;
                }
                (marked + &text[done..]).into()
            });
        }
        Ok(Some(mark))
    }

    /// Between the template's own special tokens, a stretch with a mark is encoded as plain text.
    pub fn encode(&self, encoder: &Encoder, before: &str, text: &str, mark: char) -> Result<Vec<u32>> {
        let (plain, mut tokens) = (Encoder::new(&self.0), Vec::new());
        let (mut before, mut done, mut start) = (before.replace(mark, ""), 0, 0);
        let mut add = |encoder: &Encoder, text: String| -> Result<()> {
            if !text.is_empty() {
                tokens.extend(encoder.encode_after(&std::mem::replace(&mut before, text.clone()), &text)?);
            }
            Ok(())
        };
        for special in self.0.specials_in(text).chain(std::iter::once(text.len()..text.len())) {
            if text[start..special.start].contains(mark) {
                add(encoder, text[done..start].to_owned())?;
                add(&plain, text[start..special.start].replace(mark, ""))?;
                done = special.start;
            }
            start = special.end;
        }
        add(encoder, text[done..].to_owned())?;
        Ok(tokens)
    }
}
