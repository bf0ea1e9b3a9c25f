//! Tokenises a stream of documents in parallel, in bounded memory.

use super::Tokenizer;
use super::tokenizer::Method;
use crate::Result;
use ahash::AHashMap;
use rayon::prelude::*;
use std::sync::{Mutex, PoisonError};

/// Text is gathered to about this size, then encoded on all threads.
const ROUND_BYTES: usize = 4 << 20;
const PIECE_BYTES: usize = 32 << 10;
/// Text with no white space for this long is cut where it stands, which may change one token there.
const LONGEST_WORD: usize = 256 << 10;
/// Words remembered, over all threads.
const REMEMBERED: usize = 1 << 20;

/// The first place at or after `from` where white space follows something else.
fn word_end(text: &str, from: usize, spaces: &[u8]) -> Option<usize> {
    let bytes = text.as_bytes();
    (from.max(1)..bytes.len()).find(|&i| {
        spaces.contains(&bytes[i]) && text[..i].chars().next_back().is_some_and(|before| !before.is_whitespace())
    })
}

/// Pieces of at least `least` bytes, but for the last, that end at the end of a word. Long pieces end before
/// a space where they can: some tokenizers join a line break to the punctuation before it.
pub(super) fn cut(mut text: &str, least: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let reach = &text[..text.floor_char_boundary(least + LONGEST_WORD)];
        let piece;
        (piece, text) = text.split_at(
            word_end(reach, least, if least > 1 { b" " } else { b" \n\t" })
                .or_else(|| word_end(reach, least, b"\n").filter(|_| reach.len() < text.len()))
                .unwrap_or(reach.len()),
        );
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

type Words = AHashMap<Box<str>, Box<[u32]>>;

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The text of this round, and where documents start in it.
    text: String,
    starts: Vec<usize>,
    /// A document has begun, and has no text yet.
    at_start: bool,
    any_text: bool,
    /// One for each thread at work.
    memories: Mutex<Vec<Words>>,
    /// End tokens that were spelled out in the text.
    pub markers: u64,
}

impl<'a> Encoder<'a> {
    /// `continues` says that other tokens come before these, so that the first document is separated too.
    pub fn new(tokenizer: &'a Tokenizer, continues: bool) -> Self {
        Self {
            tokenizer,
            text: String::new(),
            starts: Vec::new(),
            at_start: true,
            any_text: continues,
            memories: Mutex::default(),
            markers: 0,
        }
    }

    pub fn push(
        &mut self,
        text: &str,
        starts_document: bool,
        emit: &mut dyn FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        self.at_start |= starts_document;
        if text.is_empty() {
            return Ok(());
        }
        if !self.any_text {
            emit(self.tokenizer.start_token.as_slice())?;
        } else if self.at_start {
            self.starts.push(self.text.len());
        }
        self.at_start = false;
        self.any_text = true;
        self.text.push_str(text);
        if self.text.len() < ROUND_BYTES { Ok(()) } else { self.encode(false, emit) }
    }

    /// Encodes what has gathered. Unless this is the end, the last piece waits for the text that follows it.
    pub fn encode(&mut self, is_end: bool, emit: &mut dyn FnMut(&[u32]) -> Result<()>) -> Result<()> {
        let mut pieces = Vec::new();
        let bounds: Vec<_> = [0].into_iter().chain(self.starts.iter().copied()).chain([self.text.len()]).collect();
        for (document, bounds) in bounds.windows(2).enumerate() {
            let document_pieces = cut(&self.text[bounds[0]..bounds[1]], PIECE_BYTES).enumerate();
            pieces.extend(document_pieces.map(|(index, piece)| (document > 0 && index == 0, piece)));
        }
        let waiting = if is_end { None } else { pieces.pop() };
        let encoded: Vec<_> = pieces.par_iter().map(|(_, piece)| self.encode_piece(piece)).collect();
        for (&(separated, _), tokens) in pieces.iter().zip(encoded) {
            let (tokens, end_token) = (tokens?, self.tokenizer.end_token);
            self.markers += tokens.iter().filter(|&&token| Some(token) == end_token).count() as u64;
            [end_token, self.tokenizer.start_token]
                .iter()
                .filter(|_| separated)
                .try_for_each(|token| emit(token.as_slice()))?;
            emit(&tokens)?;
        }
        let (separated, rest) = waiting.unwrap_or_default();
        self.starts = separated.then_some(0).into_iter().collect();
        self.text = rest.to_owned();
        Ok(())
    }

    fn encode_piece(&self, piece: &str) -> Result<Vec<u32>> {
        if !matches!(self.tokenizer.method, Method::Words) {
            return self.tokenizer.encode(piece);
        }
        let memories = || self.memories.lock().unwrap_or_else(PoisonError::into_inner);
        let mut words = memories().pop().unwrap_or_default();
        if words.len() > REMEMBERED / rayon::current_num_threads() {
            words.clear();
        }
        let mut tokens = Vec::with_capacity(piece.len() / 3);
        for word in cut(piece, 1) {
            if let Some(known) = words.get(word) {
                tokens.extend_from_slice(known);
                continue;
            }
            let new = self.tokenizer.encode(word)?;
            tokens.extend_from_slice(&new);
            if word.len() <= 32 {
                words.insert(word.into(), new.into());
            }
        }
        memories().push(words);
        Ok(tokens)
    }
}
