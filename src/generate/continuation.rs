//! One text in the making, and the pass that takes any number of them further.

use super::decoder::{Decoder, Pass, Place};
use super::stops::StopFinder;
use super::{FinishReason, GenerateOptions, sampling};
use crate::backend::Window;
use crate::data::{Prompt, TextStream};
use crate::error::error;
use crate::{Model, Result, Tokenizer};
use rand::SeedableRng;
use rayon::prelude::*;
use std::ops::Range;

/// A text that has ended.
#[derive(serde::Serialize)]
pub(crate) struct Reply {
    pub text: String,
    pub tokens: usize,
    pub finish_reason: FinishReason,
    pub prompt_tokens: usize,
    /// Those of the prompt that had been computed already, for another prompt or an earlier turn.
    pub cached_tokens: usize,
}

pub(super) struct Continuation {
    /// The prompt and everything since.
    tokens: Vec<u32>,
    prompt_len: usize,
    closing_token: Option<u32>,
    /// Its place in the cache, and the tokens that are there. Earlier ones have slid out of the context.
    pub place: Place,
    cached: Range<usize>,
    /// The most tokens that its rows have held. In a ring, the last of those have replaced the first.
    pub most_cached: usize,
    window: Option<Window>,
    /// Of those, how many went in as a prompt; and how many it was given.
    cached_as_prompt: usize,
    reused: usize,
    /// While it is set, another is about to compute some of its prompt.
    pub waits: bool,
    stream: TextStream,
    stops: StopFinder,
    pub text: String,
    pub finish_reason: Option<FinishReason>,
    random: rand_pcg::Pcg64Mcg,
    order: Vec<u32>,
}

/// The rows of a cache that a prompt of `len` tokens and its continuation take.
pub(super) fn rows_needed(model: &Model, len: usize, options: &GenerateOptions) -> usize {
    len.max(1).saturating_add(options.max_tokens).min(model.config().context)
}

fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Continuation {
    /// An empty prompt starts a new text. Of one that is longer than its `place`, the model sees the end.
    pub fn new(model: &Model, prompt: Prompt, place: Place, options: &GenerateOptions) -> Result<Self> {
        let (Prompt { mut tokens, closing_token }, tokenizer) = (prompt, model.tokenizer()?);
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= model.config().vocabulary) {
            let text = tokenizer.token_text(token).unwrap_or_default();
            return Err(error!(
                Input,
                "the prompt holds `{text}`, a token that the model has no weights for; remove it"
            ));
        }
        if tokens.is_empty() {
            let first = tokenizer.start_token.or(tokenizer.end_token);
            tokens.push(first.or_else(|| tokenizer.encode("\n").ok()?.pop()).unwrap_or(0));
        }
        let unseen = tokens.len().saturating_sub(place.rows.len());
        Ok(Self {
            prompt_len: tokens.len(),
            closing_token,
            place,
            most_cached: 0,
            window: model.architecture.window(),
            cached: unseen..unseen,
            cached_as_prompt: 0,
            reused: 0,
            waits: false,
            stream: TextStream::after(tokenizer, &tokens)?,
            stops: StopFinder::default(),
            text: String::new(),
            finish_reason: (options.max_tokens == 0).then_some(FinishReason::Length),
            random: rand_pcg::Pcg64Mcg::seed_from_u64(options.seed),
            order: Vec::new(),
            tokens,
        })
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Tokens at the start that the model does not see.
    pub fn unseen(&self) -> usize {
        self.cached.start
    }

    /// What it sees of its prompt.
    pub fn prompt(&self) -> &[u32] {
        self.tokens.get(self.cached.start..self.prompt_len).unwrap_or_default()
    }

    /// The tokens whose keys and values are in its rows.
    pub fn cached(&self) -> &[u32] {
        &self.tokens[self.cached.clone()]
    }

    /// Those of them that another prompt would compute to the very same bits.
    pub fn cached_as_prompt(&self) -> &[u32] {
        &self.cached()[..self.cached_as_prompt]
    }

    /// How much of its prompt it could take from a cache of these tokens, which has held `most_cached`. The last one is
    /// needed for its logits.
    pub fn reusable(&self, cached: &[u32], most_cached: usize) -> usize {
        let count = common_len(&self.prompt()[..self.prompt().len() - 1], cached);
        let is_replaced = |window: Window| window.oldest_seen_from(count) + window.ring() < most_cached;
        if self.window.is_some_and(is_replaced) { 0 } else { count }
    }

    /// Before its first pass: so many tokens of its prompt are in its rows already, from such a cache.
    pub fn reuse(&mut self, count: usize, most_cached: usize) {
        (self.cached.end, self.cached_as_prompt, self.reused) = (self.cached.start + count, count, count);
        self.most_cached = if count > 0 { most_cached } else { 0 };
    }

    /// The pass that it needs next, unless it has ended, waits, or has its logits.
    fn next_pass(&self) -> Option<Pass> {
        let has_drawn = self.cached.end >= self.prompt_len && !self.cached.is_empty();
        match self.tokens.len() - self.cached.end {
            _ if self.waits || self.finish_reason.is_some() => None,
            0 => None,
            1 if has_drawn => Some(Pass::Drawn),
            _ => Some(Pass::Prompts),
        }
    }

    fn has_logits(&self) -> bool {
        self.cached.end == self.tokens.len() && self.finish_reason.is_none()
    }

    fn feed(&mut self, decoder: &mut Decoder, pass: Pass) {
        self.cached.end += decoder.add(&self.place, self.cached.len(), &self.tokens[self.cached.end..]);
        self.most_cached = self.most_cached.max(self.cached.len());
        if pass == Pass::Prompts {
            self.cached_as_prompt = self.cached.len();
        }
    }

    fn draw(&mut self, logits: &mut [f32], tokenizer: &Tokenizer, options: &GenerateOptions) -> Result<()> {
        // Rows of the head past the tokenizer's vocabulary are padding, and are never drawn.
        let drawable = logits.len().min(tokenizer.vocabulary());
        let logits = &mut logits[..drawable];
        let token = sampling::pick(logits, &self.tokens, options, &mut self.order, &mut self.random)?;
        if tokenizer.stops_at(token) || Some(token) == self.closing_token {
            return self.finish(FinishReason::Stop, tokenizer, options);
        }
        self.tokens.push(token);
        if self.stops.push(&self.stream.push(tokenizer, token)?, &options.stop, &mut self.text) {
            self.finish_reason = Some(FinishReason::Stop);
        } else if self.generated().len() == options.max_tokens {
            self.finish(FinishReason::Length, tokenizer, options)?;
        } else if self.cached.len() == self.place.rows.len() {
            // Keys hold their positions, so the cache cannot slide. Start again from the last half of the
            // context, which leaves as many steps again before the next restart.
            let first = self.tokens.len() - self.place.rows.len().div_ceil(2);
            (self.cached, self.cached_as_prompt, self.most_cached) = (first..first, 0, 0);
        }
        Ok(())
    }

    pub fn finish(&mut self, reason: FinishReason, tokenizer: &Tokenizer, options: &GenerateOptions) -> Result<()> {
        let has_stopped = self.stops.push(&self.stream.held(tokenizer)?, &options.stop, &mut self.text);
        self.stops.release(&mut self.text);
        self.finish_reason = Some(if has_stopped { FinishReason::Stop } else { reason });
        Ok(())
    }

    /// Once it has ended.
    pub fn reply(&self) -> Option<Reply> {
        self.finish_reason.map(|finish_reason| Reply {
            text: self.text.clone(),
            tokens: self.generated().len(),
            finish_reason,
            prompt_tokens: self.prompt_len,
            cached_tokens: self.reused,
        })
    }
}

/// Makes one pass, over prompts while there are any, and draws a token for each text that it brings to its end. If the
/// future is dropped, the next call goes on from there.
pub(super) async fn advance(
    model: &Model,
    decoder: &mut Decoder,
    all: &mut [Continuation],
    options: &GenerateOptions,
) -> Result<()> {
    if !all.iter().any(Continuation::has_logits) {
        let is_needed = |pass: &Pass| all.iter().any(|one| one.next_pass() == Some(*pass));
        let Some(pass) = [Pass::Prompts, Pass::Drawn].into_iter().find(is_needed) else { return Ok(()) };
        decoder.begin(pass);
        all.iter_mut().filter(|one| one.next_pass() == Some(pass)).for_each(|one| one.feed(decoder, pass));
        decoder.run(model)?;
    }
    let drawing: Vec<_> = all.iter_mut().filter(|one| one.has_logits()).collect();
    if drawing.is_empty() {
        return Ok(());
    }
    let (logits, tokenizer) = (decoder.logits(model).await?, model.tokenizer()?);
    let pairs = drawing.into_par_iter().zip(logits.par_chunks_mut(model.config().vocabulary));
    model.backend().run(|| pairs.try_for_each(|(one, logits)| one.draw(logits, tokenizer, options)))
}
