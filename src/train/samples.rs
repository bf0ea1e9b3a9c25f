//! What a model writes during training: a new text or, for chat data, its answer to a held-out prompt.

use super::{Event, Planned};
use crate::data::{Prompt, Template};
use crate::{GenerateOptions, Model, Result};

pub(super) const SAMPLE_TOKENS: usize = 64;
/// Samples answer this many prompts in turn.
const SAMPLE_PROMPTS: u64 = 8;

impl Planned {
    /// Held-out prompts, each with the reply that follows it. Running text has none.
    pub(super) fn sample_exchanges(&self) -> impl ExactSizeIterator<Item = [Vec<u32>; 2]> {
        let data = self.validation.as_ref().unwrap_or(&self.data);
        let all = data.example_count().unwrap_or(0);
        (0..all.min(SAMPLE_PROMPTS) as u32).map(move |index| {
            let tokens: Vec<_> =
                data.marked(&data.window(u64::from(index) * all / all.min(SAMPLE_PROMPTS), 0)).collect();
            let mut stretches =
                tokens.chunk_by(|a, b| a.1 == b.1).map(|part| part.iter().map(|&(token, _)| token).collect());
            let prompt = if tokens[0].1 { None } else { stretches.next() };
            [prompt, stretches.next()].map(Option::unwrap_or_default)
        })
    }

    pub(super) async fn sample(&self, model: &Model, step: u64) -> Result<Event> {
        let turn = step.div_ceil(self.options().sample_every.unwrap_or(1).max(1)).saturating_sub(1);
        let mut exchanges = self.sample_exchanges();
        let exchange = exchanges.nth((turn % exchanges.len().max(1) as u64) as usize);
        let mut options =
            GenerateOptions { max_tokens: SAMPLE_TOKENS, seed: self.options().seed, ..Default::default() };
        let (mut tokens, mut prompt, mut reference, tokenizer) = (Vec::new(), None, None, model.tokenizer()?);
        if let Some([asked, mut reply]) = exchange {
            // An answer is the likeliest one, as it is when it is judged.
            options.temperature = 0.0;
            reply.pop_if(|&mut token| tokenizer.stops_at(token));
            let (text, outline) = (
                tokenizer.decode(&asked)?,
                Template::new(tokenizer, false).ok().and_then(|template| template.outline()),
            );
            prompt = Some(outline.map_or(&*text, |outline| outline.last_message(&text)).to_owned());
            (tokens, reference) = (asked, Some(tokenizer.decode(&reply)?));
        }
        let (mut generator, mut text) =
            (model.generate_from(Prompt { tokens, closing_token: None }, &options)?, String::new());
        while let Some(piece) = generator.next_text().await? {
            text.push_str(&piece);
        }
        Ok(Event::Sample { step, text, prompt, reference })
    }
}
