//! A stream of documents to one run of tokens, with the end token between them.

use super::encode::{Encoder, tail};
use super::{Tokenizer, version_1};
use crate::Result;
use rayon::prelude::*;

/// Text is gathered to about this size, then encoded on all threads.
const ROUND_BYTES: usize = 4 << 20;

type Emit<'a> = &'a mut dyn FnMut(&[u32]) -> Result<()>;

pub(super) struct Documents<'a> {
    encoder: Encoder<'a>,
    is_version_1: bool,
    /// The text of this round, and where documents start in it.
    text: String,
    starts: Vec<usize>,
    /// The end of what the last round encoded of the first of them.
    before: String,
    /// A document has begun, and has no text yet.
    at_start: bool,
    any_text: bool,
    /// End tokens that were spelled out in the text.
    pub markers: u64,
}

impl<'a> Documents<'a> {
    /// `continues` says that other tokens come before these, so that the first document is separated too.
    pub fn new(tokenizer: &'a Tokenizer, continues: bool, is_version_1: bool) -> Self {
        Self {
            encoder: Encoder::new(tokenizer),
            is_version_1,
            text: String::new(),
            starts: Vec::new(),
            before: String::new(),
            at_start: true,
            any_text: continues,
            markers: 0,
        }
    }

    pub fn push(&mut self, text: &str, starts_document: bool, emit: Emit) -> Result<()> {
        self.at_start |= starts_document;
        if text.is_empty() {
            return Ok(());
        }
        if !self.any_text {
            emit(self.encoder.tokenizer.start_token.as_slice())?;
        } else if self.at_start {
            self.starts.push(self.text.len());
        }
        self.at_start = false;
        self.any_text = true;
        self.text.push_str(text);
        if self.text.len() < ROUND_BYTES { Ok(()) } else { self.encode(false, emit) }
    }

    /// Encodes what has gathered. Unless this is the end, the last piece waits for the text that follows it.
    pub fn encode(&mut self, is_end: bool, emit: Emit) -> Result<()> {
        let (encoder, mut pieces) = (&self.encoder, Vec::new());
        let bounds: Vec<_> = [0].into_iter().chain(self.starts.iter().copied()).chain([self.text.len()]).collect();
        for (document, bounds) in bounds.windows(2).enumerate() {
            let (before, text) =
                (if document == 0 { self.before.as_str() } else { "" }, &self.text[bounds[0]..bounds[1]]);
            let cut = if self.is_version_1 { version_1::cut(text) } else { encoder.cut(before, text)? };
            pieces.extend(cut.into_iter().enumerate().map(|(index, piece)| (document > 0 && index == 0, piece)));
        }
        let waiting = if is_end { None } else { pieces.pop() };
        let encode = |&(_, (before, piece)): &(bool, _)| {
            if self.is_version_1 {
                version_1::encode_piece(encoder, piece)
            } else {
                encoder.encode_piece(before, piece)
            }
        };
        let encoded: Vec<_> = pieces.par_iter().map(encode).collect();
        let Tokenizer { end_token, start_token, .. } = *encoder.tokenizer;
        for (&(separated, _), tokens) in pieces.iter().zip(encoded) {
            let tokens = tokens?;
            self.markers += tokens.iter().filter(|&&token| Some(token) == end_token).count() as u64;
            [end_token, start_token].iter().filter(|_| separated).try_for_each(|token| emit(token.as_slice()))?;
            emit(&tokens)?;
        }
        let (separated, (before, rest)) = waiting.unwrap_or_default();
        self.starts = separated.then_some(0).into_iter().collect();
        (self.before, self.text) = (tail(before).to_owned(), rest.to_owned());
        Ok(())
    }
}
