//! Text from a model, a token at a time.

mod decoder;
mod sampling;

pub(crate) use decoder::Decoder;

use crate::backend::Memory;
use crate::data::{Template, TextStream};
use crate::error::ensure;
use crate::{Message, Model, Result, Tokenizer};
use rand::SeedableRng;

/// How to generate. Start from the default and set what you need.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = Self::default().max_tokens)]
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Self::default().temperature)]
    pub temperature: f64,
    /// Draw among this many likeliest tokens; 0 is all
    #[arg(long, value_name = "K", default_value_t = Self::default().top_k)]
    pub top_k: usize,
    /// Draw among the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Self::default().top_p)]
    pub top_p: f64,
    /// Seeds the draws
    #[arg(long, value_name = "N", default_value_t = Self::default().seed)]
    pub seed: u64,
    /// Read `<|endoftext|>` in the prompt as ordinary characters, not as the end token
    #[arg(long)]
    pub literal_special_tokens: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 128, temperature: 0.8, top_k: 200, top_p: 1.0, seed: 0, literal_special_tokens: false }
    }
}

/// A continuation in the making. Each piece of it is made of whole characters.
pub struct Generator<'a> {
    model: &'a Model,
    tokenizer: &'a Tokenizer,
    options: GenerateOptions,
    decoder: Decoder,
    /// The prompt and everything since. The first `fed` have been through the model.
    tokens: Vec<u32>,
    fed: usize,
    prompt_len: usize,
    text: TextStream,
    random: rand_pcg::Pcg64Mcg,
    values: Vec<f32>,
    order: Vec<u32>,
    /// Rows of the head past the tokenizer's vocabulary are padding, and are never drawn.
    vocabulary: usize,
    closing_token: Option<u32>,
    ended: bool,
}

impl Model {
    /// Starts to continue `prompt`, until the end token or `max_tokens`. An empty prompt starts a new text.
    /// Of a text longer than the context, the model sees the end.
    pub fn generate(&self, prompt: &str, options: &GenerateOptions) -> Result<Generator<'_>> {
        let tokenizer = self.tokenizer()?;
        let mut tokens = if options.literal_special_tokens {
            tokenizer.literal().encode(prompt)?
        } else {
            tokenizer.encode(prompt)?
        };
        tokens.splice(..0, tokenizer.start_token);
        self.generate_from(tokens, None, options)
    }

    /// Starts the assistant's next reply in a conversation, which the model's chat template lays out.
    /// If the context is too short for both, the oldest turns after any system message make way for the reply.
    pub fn chat(&self, messages: &[Message], options: &GenerateOptions) -> Result<Generator<'_>> {
        let (template, context) =
            (Template::new(self.tokenizer()?, options.literal_special_tokens)?, self.config().context);
        let (opening, turns) =
            messages.split_at(messages.iter().take_while(|message| message.role == "system").count());
        let prompt_from = |turn: usize| template.prompt(&[opening, &turns[turn..]].concat());
        let is_too_long = |prompt: Vec<u32>| prompt.len() > context - options.max_tokens.min(context / 2);
        let starts: Vec<_> = (0..turns.len().max(1)).filter(|&turn| turn == 0 || turns[turn].role == "user").collect();
        let dropped = starts[..starts.len() - 1].partition_point(|&turn| prompt_from(turn).is_ok_and(is_too_long));
        self.generate_from(prompt_from(starts[dropped])?, template.closing_token(), options)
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
        let mut decoder = Decoder::new(&mut Memory::allocating(self.backend()), &self.architecture, tokens.len())?;
        decoder.feed(self, tokens)?;
        self.backend().read_all(&decoder.logits).await
    }

    /// It stops at the model's stop tokens, and at any `closing_token`.
    pub(crate) fn generate_from(
        &self,
        mut tokens: Vec<u32>,
        closing_token: Option<u32>,
        options: &GenerateOptions,
    ) -> Result<Generator<'_>> {
        let (GenerateOptions { temperature, top_p, .. }, tokenizer) = (options.clone(), self.tokenizer()?);
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            Usage,
            "--temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, Usage, "--top-p must be above 0 and at most 1, not {top_p}");
        if tokens.is_empty() {
            tokens.push(
                tokenizer
                    .start_token
                    .or(tokenizer.end_token)
                    .or_else(|| tokenizer.encode("\n").ok()?.pop())
                    .unwrap_or(0),
            );
        }
        let bytes = Memory::measure(self.backend(), |memory| {
            Decoder::new(memory, &self.architecture, tokens.len().saturating_add(options.max_tokens))
        })?;
        let fits = bytes < 1 << 26 || self.device.free_memory().is_none_or(|free| bytes <= free);
        ensure!(
            fits,
            Memory,
            "the keys and values of so many tokens need {}, more than is free; lower --max-tokens",
            indicatif::HumanBytes(bytes)
        );
        let positions = tokens.len().saturating_add(options.max_tokens);
        Ok(Generator {
            model: self,
            tokenizer,
            options: options.clone(),
            decoder: Decoder::new(&mut Memory::allocating(self.backend()), &self.architecture, positions)?,
            prompt_len: tokens.len(),
            text: TextStream::after(tokenizer, &tokens)?,
            tokens,
            fed: 0,
            random: rand_pcg::Pcg64Mcg::seed_from_u64(options.seed),
            values: vec![0.0; self.config().vocabulary],
            order: Vec::new(),
            vocabulary: tokenizer.vocabulary(),
            closing_token,
            ended: false,
        })
    }
}

impl Generator<'_> {
    /// The next piece of text, or `None` at the end. If the future is dropped, the next call goes on from there.
    pub async fn next_text(&mut self) -> Result<Option<String>> {
        while !self.ended {
            let token =
                if self.generated().len() < self.options.max_tokens { Some(self.next_token().await) } else { None };
            self.ended = true; // it stays so after an error
            let text = match token
                .transpose()?
                .filter(|&token| !self.tokenizer.stops_at(token) && Some(token) != self.closing_token)
            {
                Some(token) => {
                    self.tokens.push(token);
                    self.ended = false;
                    self.text.push(self.tokenizer, token)?
                }
                None => self.text.held(self.tokenizer)?,
            };
            if !text.is_empty() {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// The tokens generated so far.
    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Tokens at the start of the prompt that do not fit in the context.
    pub(crate) fn unseen_prompt(&self) -> usize {
        self.prompt_len.saturating_sub(self.decoder.capacity)
    }

    async fn next_token(&mut self) -> Result<u32> {
        let Self { model, options, decoder, tokens, .. } = self;
        if decoder.cached + (tokens.len() - self.fed) > decoder.capacity {
            // Keys hold their positions, so the cache cannot slide. Start again from the last half of the
            // context, which leaves as many steps again before the next restart.
            let kept = if self.fed == 0 { decoder.capacity } else { decoder.capacity.div_ceil(2) };
            (decoder.cached, self.fed) = (0, tokens.len() - kept);
        }
        // Below this, dividing by the temperature overflows, and the draw is certain anyway.
        let greedy = options.temperature < 1e-6 || options.top_k == 1;
        // Otherwise a call that was dropped while it waited has done this already.
        if self.fed < tokens.len() {
            decoder.feed(model, &tokens[self.fed..])?;
            self.fed = tokens.len();
            if !greedy {
                model.backend().softmax(&mut decoder.logits, (1.0 / options.temperature) as f32)?;
            }
        }
        model.backend().read(&mut self.values, &decoder.logits, 0).await?;
        let values = &self.values[..self.vocabulary];
        ensure!(
            values.iter().all(|value| value.is_finite()),
            Diverged,
            "the model's output is not finite; its weights are damaged"
        );
        Ok(if greedy {
            sampling::likeliest(values)
        } else {
            sampling::draw(values, options.top_k, options.top_p, &mut self.order, &mut self.random)
        })
    }
}

#[cfg(not(target_arch = "wasm32"))]
impl Iterator for Generator<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_text()).transpose()
    }
}
