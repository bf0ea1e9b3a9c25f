//! Conversations: which turns fit in the context, and a cache that lasts from one turn to the next.

use super::continuation::rows_needed;
use super::decoder::{Decoder, Room};
use super::{GenerateOptions, Generator};
use crate::data::Template;
use crate::{Message, Model, Result};
use std::ops::Range;

impl Model {
    /// Starts the assistant's next reply in a conversation, which the model's chat template lays out.
    /// If the context is too short for both, the oldest turns after any system message make way for the reply.
    pub fn chat(&self, messages: &[Message], options: &GenerateOptions) -> Result<Generator<'_>> {
        let (template, mut messages) =
            (Template::new(self.tokenizer()?, options.literal_special_tokens)?, messages.to_vec());
        messages.drain(oldest_turns(&template, &messages, longest_prompt(self, options)));
        self.generate_from(template.prompt(&messages)?, options)
    }
}

/// The reply may have up to half of the context.
fn longest_prompt(model: &Model, options: &GenerateOptions) -> usize {
    let context = model.config().context;
    context - options.max_tokens.min(context / 2)
}

/// The messages that must go for the prompt to have at most `len` tokens. The last turn stays in any case.
fn oldest_turns(template: &Template, messages: &[Message], len: usize) -> Range<usize> {
    let (opening, turns) = messages.split_at(messages.iter().take_while(|message| message.role == "system").count());
    let is_too_long_from = |&turn: &usize| {
        template.prompt(&[opening, &turns[turn..]].concat()).is_ok_and(|prompt| prompt.tokens.len() > len)
    };
    let starts: Vec<_> = (0..turns.len().max(1)).filter(|&turn| turn == 0 || turns[turn].role == "user").collect();
    opening.len()..opening.len() + starts[starts[..starts.len() - 1].partition_point(is_too_long_from)]
}

/// A conversation in which each turn computes only what is new.
pub(crate) struct Dialogue {
    pub messages: Vec<Message>,
    /// With the tokens that its cache holds, and the most that it has held.
    kept: Option<(Decoder, (Vec<u32>, usize))>,
}

impl Dialogue {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, kept: None }
    }

    /// Starts the next reply, and returns with it how many messages were forgotten to make room. Those that stay must
    /// then be computed again, so half of the room is cleared at once.
    pub fn answer<'m>(&mut self, model: &'m Model, options: &GenerateOptions) -> Result<(Generator<'m>, usize)> {
        let template = Template::new(model.tokenizer()?, options.literal_special_tokens)?;
        let (mut prompt, longest, mut forgotten) =
            (template.prompt(&self.messages)?, longest_prompt(model, options), 0);
        if prompt.tokens.len() > longest {
            forgotten = self.messages.drain(oldest_turns(&template, &self.messages, longest / 2)).count();
            prompt = template.prompt(&self.messages)?;
        }
        let needed = rows_needed(model, prompt.tokens.len(), options);
        let (decoder, (cached, most_cached)) = match self.kept.take() {
            Some((decoder, cached)) if decoder.room.positions >= needed => (decoder, cached),
            smaller => {
                // With room to spare, if that fits, most turns need no new cache.
                let allocate = |positions| Decoder::allocate(model, Room::for_one(&model.architecture, positions));
                let mut decoder = allocate(2 * needed).or_else(|_| allocate(needed))?;
                let cached = smaller.map(|(old, cached)| decoder.inherit(model, old, cached.0.len()).map(|()| cached));
                (decoder, cached.transpose()?.unwrap_or_default())
            }
        };
        let mut generator = Generator::new(model, decoder, prompt, options)?;
        generator.text.reuse(generator.text.reusable(&cached, most_cached), most_cached);
        Ok((generator, forgotten))
    }

    /// Takes a reply into the conversation, as far as it has got.
    pub fn hear(&mut self, Generator { decoder, text, .. }: Generator) {
        self.messages.push(Message::new("assistant", text.text.trim()));
        self.kept = Some((decoder, (text.cached().to_vec(), text.most_cached)));
    }
}
