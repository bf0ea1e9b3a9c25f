//! Text from a model, a token at a time.
//!
//! A `continuation` is one text in the making, and a `decoder` takes any number of them through the model. A
//! [`Generator`] has one, `many` has as many as fit, and a `dialogue` keeps its decoder from turn to turn.

mod continuation;
mod decoder;
mod dialogue;
mod many;
mod options;
mod sampling;
mod stops;

pub(crate) use continuation::Reply;
pub(crate) use decoder::{Decoder, Pass, Room};
pub(crate) use dialogue::Dialogue;
pub(crate) use many::{MAX_SEQUENCES, USUAL_SEQUENCES};
pub use options::{FinishReason, GenerateOptions};
pub(crate) use sampling::place_of_highest;

use crate::data::Prompt;
use crate::error::ensure;
use crate::{Model, Result};
use continuation::{Continuation, advance, rows_needed};

/// A continuation in the making. Each piece of it is made of whole characters.
pub struct Generator<'a> {
    model: &'a Model,
    options: GenerateOptions,
    decoder: Decoder,
    text: Continuation,
    /// Bytes of the text that have been given out.
    given: usize,
    has_failed: bool,
}

impl Model {
    /// Starts to continue `prompt`, until the end token, a stop or `max_tokens`. An empty prompt starts a new text.
    /// Of a text longer than the context, the model sees the end.
    pub fn generate(&self, prompt: &str, options: &GenerateOptions) -> Result<Generator<'_>> {
        let tokenizer = self.tokenizer()?;
        let literal = options.literal_special_tokens.then(|| tokenizer.literal());
        self.generate_from(Prompt::of_text(literal.as_ref().unwrap_or(tokenizer), prompt)?, options)
    }

    /// The score of each token in the vocabulary, before the softmax, as the one that follows `tokens`.
    pub async fn logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (context, vocabulary) = (self.config().context, self.config().vocabulary);
        ensure!(
            (1..=context).contains(&tokens.len()),
            Input,
            "there are {} tokens, and the model takes from 1 to {context}",
            tokens.len()
        );
        crate::Dataset::from_tokens(tokens).check_vocabulary(vocabulary)?;
        let (mut decoder, mut fed) = (Decoder::allocate(self, Room::for_one(&self.architecture, tokens.len()))?, 0);
        while fed < tokens.len() {
            decoder.begin(Pass::Prompts);
            fed += decoder.add(&decoder.room.place(0), fed, &tokens[fed..]);
            decoder.run(self)?;
        }
        Ok(decoder.logits(self).await?.to_vec())
    }

    pub(crate) fn generate_from(&self, prompt: Prompt, options: &GenerateOptions) -> Result<Generator<'_>> {
        let room = Room::for_one(&self.architecture, rows_needed(self, prompt.tokens.len(), options));
        Generator::new(self, Decoder::allocate(self, room)?, prompt, options)
    }
}

impl<'a> Generator<'a> {
    fn new(model: &'a Model, decoder: Decoder, prompt: Prompt, options: &GenerateOptions) -> Result<Self> {
        options.check()?;
        let text = Continuation::new(model, prompt, decoder.room.place(0), options)?;
        Ok(Self { model, options: options.clone(), decoder, text, given: 0, has_failed: false })
    }

    /// The next piece of text, or `None` at the end. If the future is dropped, the next call goes on from there.
    pub async fn next_text(&mut self) -> Result<Option<String>> {
        while self.finish_reason().is_none() && !self.has_failed {
            let piece = self.advance().await?;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// The tokens generated so far.
    pub fn generated(&self) -> &[u32] {
        self.text.generated()
    }

    /// Why the text has ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.text.finish_reason
    }

    /// Makes one pass through the model, and returns any text that it has added.
    pub(crate) async fn advance(&mut self) -> Result<String> {
        let result = advance(self.model, &mut self.decoder, std::slice::from_mut(&mut self.text), &self.options).await;
        self.has_failed = result.is_err();
        result.map(|()| self.new_text())
    }

    /// Ends the text here, and returns what it still held back.
    pub(crate) fn interrupt(&mut self) -> Result<String> {
        self.text.finish(FinishReason::Interrupted, self.model.tokenizer()?, &self.options)?;
        Ok(self.new_text())
    }

    fn new_text(&mut self) -> String {
        self.text.text[std::mem::replace(&mut self.given, self.text.text.len())..].to_owned()
    }

    /// Once it has ended.
    pub(crate) fn reply(&self) -> Option<Reply> {
        self.text.reply()
    }

    /// The tokens at the start that do not fit in the context, or no longer do.
    pub(crate) fn unseen(&self) -> usize {
        self.text.unseen()
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Iterator for Generator<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_text()).transpose()
    }
}
