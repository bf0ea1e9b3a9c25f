//! A model's chat template: from a conversation to text, and to the tokens of a prompt.

use super::abilities::Abilities;
use super::literal::Literal;
use super::{Conversation, Message, Prompt, python};
use crate::data::encode::Encoder;
use crate::data::options::Settled;
use crate::data::text::with_unix_lines;
use crate::error::{ensure, error};
use crate::{Result, Tokenizer};
use chrono::NaiveDate;
use minijinja::{Environment, ErrorKind, Value};
use std::sync::OnceLock;

/// For a model that has no template of its own.
pub(in crate::data) const PLAIN_TEMPLATE: &str = "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}\
    {% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";
/// For such a model's bare prompts and completions. It follows the start token, or what stands in for an empty prompt.
const JOINED_TEMPLATE: &str = "{% for message in messages %}{{ message['content'] }}{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}";
const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// Stands for a reply, to see what a template writes around one.
pub(super) const PLACEHOLDER: &str = "7f3a\u{2603}reply";

/// What a model learns of the form of a conversation. A tuned model keeps it, so that it is used as it was trained.
#[derive(Clone)]
pub(crate) struct Layout {
    /// Unless the model has its own.
    pub template: Option<String>,
    pub closing_token: Option<u32>,
}

/// One of the templates that a model may have.
pub(super) struct Variant {
    name: &'static str,
    pub source: String,
    /// The special token that it writes after a reply, and that token's text.
    pub closing: Option<(u32, String)>,
    abilities: OnceLock<Abilities>,
}

pub(crate) struct Template<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    encoder: Encoder<'a>,
    environment: Environment<'static>,
    usual: Variant,
    for_tools: Option<Variant>,
    /// For transcripts, and for bare pairs unless the model has a template of its own.
    joined: Variant,
    is_the_models: bool,
    pub(super) literal: Option<Literal>,
    pub(super) longest_prompt: usize,
}

impl<'a> Template<'a> {
    /// With `literal`, special tokens that messages spell out stay ordinary text.
    pub fn new(tokenizer: &'a Tokenizer, literal: bool) -> Result<Self> {
        Self::as_settled(tokenizer, literal, &Settled::default())
    }

    pub(in crate::data) fn as_settled(tokenizer: &'a Tokenizer, literal: bool, settled: &Settled) -> Result<Self> {
        let date = settled.clone().fix_date().to_owned();
        let date: NaiveDate = date.parse().map_err(|_| error!(Input, "`{date}` is not a date such as 2024-07-26"))?;
        let mut environment = python::environment(date.into());
        for (name, text) in [("bos_token", ""), ("eos_token", "")].into_iter().chain(tokenizer.named_tokens()) {
            environment.add_global(name.to_owned(), text);
        }
        environment.add_global("eos_token", tokenizer.end_text());
        environment.add_global("documents", ());

        let mut compile = |name, source: &str| -> Result<_> {
            ensure!(source.len() <= MAX_TEMPLATE_BYTES, Input, "the model's chat template is larger than 1 MiB");
            environment
                .add_template_owned(name, python::without_generation_tags(&with_unix_lines(source)))
                .map_err(|cause| error!(Input, "the model's chat template is not supported: {cause}"))?;
            let mut variant = Variant { name, source: source.to_owned(), closing: None, abilities: OnceLock::new() };
            variant.closing = variant.find_closing(&environment, tokenizer);
            Ok(variant)
        };
        let own = tokenizer.chat_template.as_deref().filter(|_| !settled.without_template);
        Ok(Self {
            usual: compile("chat", own.unwrap_or(PLAIN_TEMPLATE))?,
            for_tools: tokenizer.tool_template.as_deref().map(|source| compile("tool_use", source)).transpose()?,
            joined: compile("joined", &joined_template(tokenizer)?)?,
            is_the_models: own.is_some(),
            environment,
            tokenizer,
            encoder: Encoder::new(tokenizer),
            literal: literal.then(|| Literal::new(tokenizer)),
            longest_prompt: settled.longest_prompt.unwrap_or(usize::MAX),
        })
    }

    pub(super) fn variant(&self, conversation: &Conversation) -> &Variant {
        let for_tools = self.for_tools.as_ref().filter(|_| conversation.tools.is_some());
        let is_joined = conversation.is_transcript || (conversation.is_bare && !self.is_the_models);
        is_joined.then_some(&self.joined).or(for_tools).unwrap_or(&self.usual)
    }

    pub(super) fn abilities(&self, conversation: &Conversation) -> &Abilities {
        let variant = self.variant(conversation);
        let render = |probe: &Conversation| variant.render(&self.environment, probe, probe.messages.len(), false).ok();
        variant.abilities.get_or_init(|| Abilities::probe(render))
    }

    /// The token that ends a reply, if the template writes one.
    pub fn closing_token(&self) -> Option<u32> {
        self.usual.closing.as_ref().map(|&(token, _)| token)
    }

    /// What is learned from data that is all bare pairs, or is not.
    pub(in crate::data) fn layout(&self, is_all_bare: bool) -> Layout {
        let template = (!self.is_the_models).then_some(if is_all_bare { &self.joined } else { &self.usual });
        Layout { template: template.map(|variant| variant.source.clone()), closing_token: self.closing_token() }
    }

    /// The text of the first `count` messages.
    pub(super) fn render(
        &self,
        conversation: &Conversation,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String> {
        self.variant(conversation).render(&self.environment, conversation, count, add_generation_prompt)
    }

    /// The tokens of `text` where it follows `before`. `mark` is what [`Literal::protect`] has put in the messages.
    pub(super) fn encode(&self, before: &str, text: &str, mark: Option<char>) -> Result<Vec<u32>> {
        match self.literal.as_ref().zip(mark) {
            Some((literal, mark)) => literal.encode(&self.encoder, before, text, mark),
            None => self.encoder.encode_after(before, text),
        }
    }

    /// What asks for the next reply.
    pub fn prompt(&self, messages: &[Message]) -> Result<Prompt> {
        self.prompt_after(Conversation::of(messages), messages.len())
    }

    pub fn prompt_text(&self, messages: &[Message]) -> Result<String> {
        self.render(&Conversation::of(messages), messages.len(), true)
    }

    pub(super) fn prompt_after(&self, mut conversation: Conversation, count: usize) -> Result<Prompt> {
        let mark = self.literal.as_ref().map(|literal| literal.protect(&mut conversation)).transpose()?;
        let tokens = self.encode("", &self.render(&conversation, count, true)?, mark.flatten())?;
        Ok(Prompt { tokens, closing_token: self.variant(&conversation).closing.as_ref().map(|&(token, _)| token) })
    }
}

fn joined_template(tokenizer: &Tokenizer) -> Result<String> {
    Ok(match tokenizer.start_token.and_then(|token| tokenizer.token_text(token)) {
        Some(start) => format!("{{{{ {} }}}}{JOINED_TEMPLATE}", python::to_json(&start.into())?),
        None => format!("{{% if not messages[0]['content'] %}}{{{{ eos_token }}}}{{% endif %}}{JOINED_TEMPLATE}"),
    })
}

impl Variant {
    fn render(
        &self,
        environment: &Environment,
        conversation: &Conversation,
        count: usize,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let given = [
            ("messages", conversation.messages[..count].to_vec().into()),
            ("tools", conversation.tools.clone().unwrap_or(Value::from(()))),
            ("add_generation_prompt", add_generation_prompt.into()),
        ];
        let variables: Value =
            conversation.variables.iter().cloned().chain(given.map(|(name, value)| (name.into(), value))).collect();
        let text = environment.get_template(self.name).and_then(|template| template.render(variables));
        text.map_err(|cause| match cause.kind() {
            ErrorKind::UnknownMethod
            | ErrorKind::UnknownFilter
            | ErrorKind::UnknownTest
            | ErrorKind::UnknownFunction => {
                error!(Input, "the model's chat template is not supported: {cause}")
            }
            _ => error!(Input, "the model's chat template refuses these messages: {cause}"),
        })
    }

    /// It need not be the end token: a base model's template often closes a turn with a token that it has yet to learn.
    fn find_closing(&self, environment: &Environment, tokenizer: &Tokenizer) -> Option<(u32, String)> {
        let exchange = Conversation::of(&[Message::new("user", "Hello"), Message::new("assistant", PLACEHOLDER)]);
        let text = self.render(environment, &exchange, 2, false).ok()?;
        let after = tokenizer.encode(text.rsplit_once(PLACEHOLDER)?.1).ok()?;
        let is_stop = |token: u32| tokenizer.added_token_is_special(token) == Some(true) || tokenizer.stops_at(token);
        let closing = after.iter().find(|&&token| is_stop(token));
        let &closing =
            closing.or_else(|| after.iter().rfind(|&&token| tokenizer.added_token_is_special(token).is_some()))?;
        Some((closing, tokenizer.token_text(closing)?))
    }
}
