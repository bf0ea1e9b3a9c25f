//! Text of any length to the very tokens that the tokenizer gives for it whole, in parallel and in bounded memory.

use super::Tokenizer;
use super::tokenizer::Method;
use crate::Result;
use ahash::AHashMap;
use rayon::prelude::*;
use std::sync::{Mutex, PoisonError};

pub(super) const PIECE_BYTES: usize = 32 << 10;
/// Text with no place to cut for this long is cut where it stands, which may change a token there.
pub(super) const LONGEST_WORD: usize = 256 << 10;
/// How many characters around a cut are taken to decide the tokens there. In a run that repeats, such as digits in
/// threes, the tokens depend on where it began; a cut must then hold under each of the other reaches too.
const REACH: usize = 128;
const OTHER_REACHES: [usize; 3] = [127, 125, 121];
/// Words remembered, over all threads, and the longest of them.
const REMEMBERED: usize = 1 << 20;
const REMEMBERED_BYTES: usize = 48;

/// The places at or after `from` where one of `spaces` follows something that is not white space.
pub(super) fn word_ends<'a>(text: &'a str, from: usize, spaces: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    (from.max(1)..text.len()).filter(|&at| {
        spaces.contains(&text.as_bytes()[at])
            && text[..at].chars().next_back().is_some_and(|before| !before.is_whitespace())
    })
}

/// Pieces of `least` to `most` bytes, but for the last, that end at the end of a word where there is one.
pub(super) fn words<'a>(
    mut text: &'a str,
    [least, most]: [usize; 2],
    spaces: &'a [u8],
) -> impl Iterator<Item = &'a str> {
    std::iter::from_fn(move || {
        let (reach, piece) = (&text[..text.floor_char_boundary(most)], text);
        let len = word_ends(reach, least, spaces).next().unwrap_or(reach.len());
        text = &text[len..];
        (len > 0).then(|| &piece[..len])
    })
}

/// The end of `text`, as far back as it can affect the tokens after it.
pub(super) fn tail(text: &str) -> &str {
    last(text, REACH)
}

fn last(text: &str, characters: usize) -> &str {
    &text[text.char_indices().rev().nth(characters - 1).map_or(0, |(at, _)| at)..]
}

type Words = AHashMap<Box<str>, Box<[u32]>>;

pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    /// One for each thread at work.
    memories: Mutex<Vec<Words>>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, memories: Mutex::default() }
    }

    /// The tokens of `text` where it follows `before`, whose own tokens are settled.
    pub fn encode_after(&self, before: &str, text: &str) -> Result<Vec<u32>> {
        if text.len() <= PIECE_BYTES {
            return self.encode_piece(before, text);
        }
        let pieces = self.cut(before, text)?;
        let encoded: Vec<_> = pieces.par_iter().map(|(before, piece)| self.encode_piece(before, piece)).collect();
        Ok(encoded.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// Pieces that can be encoded apart, each after the text before it.
    pub fn cut<'t>(&self, mut before: &'t str, mut text: &'t str) -> Result<Vec<(&'t str, &'t str)>> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(self.piece_len(text)?);
            pieces.push((std::mem::replace(&mut before, piece), piece));
        }
        Ok(pieces)
    }

    fn piece_len(&self, text: &str) -> Result<usize> {
        // The text may go on, so its last characters cannot vouch for a cut.
        let known = text.len() - tail(text).len();
        let reach = text.floor_char_boundary(known.min(PIECE_BYTES + LONGEST_WORD));
        let near = &text[..text.floor_char_boundary(reach.min(PIECE_BYTES + 4096))];
        for at in word_ends(near, PIECE_BYTES, b" ").take(8) {
            if !matches!(self.tokenizer.method, Method::Whole) || self.is_seam(text, at, REACH)? {
                return Ok(at);
            }
        }
        'places: for at in (PIECE_BYTES..reach).step_by(509).map(|at| text.floor_char_boundary(at)) {
            for reach in [REACH].into_iter().chain(OTHER_REACHES) {
                if !self.is_seam(text, at, reach)? {
                    continue 'places;
                }
            }
            return Ok(at);
        }
        Ok(if reach == known { text.len() } else { reach })
    }

    /// Whether the text around `at` has the same tokens when it is cut there.
    fn is_seam(&self, text: &str, at: usize, reach: usize) -> Result<bool> {
        let end = text[at..].char_indices().nth(reach).map_or(text.len(), |(len, _)| at + len);
        let (left, right) = (last(&text[..at], reach), &text[at..end]);
        Ok(match self.continuation(left, right)? {
            Some(tokens) => matches!(self.tokenizer.method, Method::Whole) || tokens == self.tokenizer.encode(right)?,
            None => false,
        })
    }

    /// The tokens that `text` adds to those of `before`, unless it changes them.
    fn continuation(&self, before: &str, text: &str) -> Result<Option<Vec<u32>>> {
        let both = self.tokenizer.encode(&[before, text].concat())?;
        Ok(both.strip_prefix(&self.tokenizer.encode(before)?[..]).map(<[u32]>::to_vec))
    }

    pub fn encode_piece(&self, before: &str, piece: &str) -> Result<Vec<u32>> {
        match self.tokenizer.method {
            Method::Words(rule) => return self.encode_words(piece, rule.spaces()),
            // Such a tokenizer may treat the start of a text otherwise, as by putting `▁` there. Where the piece would
            // merge with what is before it, something that merges with little stands in for that.
            Method::Whole if !before.is_empty() && !piece.is_empty() => {
                for before in [tail(before), "\n", "0", "\u{1}"] {
                    if let Some(tokens) = self.continuation(before, piece)? {
                        return Ok(tokens);
                    }
                }
            }
            Method::Whole | Method::Characters(_) => {}
        }
        self.tokenizer.encode(piece)
    }

    fn encode_words(&self, piece: &str, spaces: &[u8]) -> Result<Vec<u32>> {
        let memories = || self.memories.lock().unwrap_or_else(PoisonError::into_inner);
        let mut memory = memories().pop().unwrap_or_default();
        if memory.len() > REMEMBERED / rayon::current_num_threads() {
            memory.clear();
        }
        let mut tokens = Vec::with_capacity(piece.len() / 3);
        for word in words(piece, [1, usize::MAX], spaces) {
            if let Some(known) = memory.get(word) {
                tokens.extend_from_slice(known);
                continue;
            }
            let new = self.tokenizer.encode(word)?;
            tokens.extend_from_slice(&new);
            if word.len() <= REMEMBERED_BYTES {
                memory.insert(word.into(), new.into());
            }
        }
        memories().push(memory);
        Ok(tokens)
    }
}
