//! Conversations: read from JSON Lines, laid out by the model's own template, and marked where the replies are.

use super::Tokenizer;
use crate::Result;
use crate::error::{ensure, error};
use minijinja::{Environment, context};
use serde_json::{Map, Value, json};
use std::ops::Range;

/// For a model that has no template of its own.
pub(crate) const PLAIN_TEMPLATE: &str = "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}\
    {% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";
/// A template is a program from a stranger: this bounds its steps, and the next its output beyond the messages.
const MAX_STEPS: u64 = 10_000_000;
const MAX_TEMPLATE_BYTES: usize = 1 << 20;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn as_json(messages: &[Message]) -> Vec<Value> {
    messages.iter().map(|Message { role, content }| message(role, content)).collect()
}

impl Tokenizer {
    /// Lays a conversation out by the model's chat template or, if it has none, as `User:` and `Assistant:` lines.
    /// With `add_generation_prompt`, the text goes on to ask for the next reply.
    pub fn apply_chat_template(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        Template::new(self, false)?.render(&as_json(messages), add_generation_prompt)
    }
}

/// One line of chat or prompt/completion data.
pub(super) struct Example {
    messages: Vec<Value>,
    /// Replies before this message are part of the prompt.
    first_trained: usize,
    /// Whether it is two bare strings, which a model without a template takes as they are.
    is_bare: bool,
}

impl Example {
    /// `None` if the record has neither `messages` nor `prompt` and `completion`.
    pub fn from_record(record: &Map<String, Value>) -> Result<Option<Self>> {
        let turns = |field: &str, role: &str| match &record[field] {
            Value::String(text) if field != "messages" => Ok(vec![message(role, text)]),
            Value::Array(messages) => Ok(messages.clone()),
            _ => Err(error!(Input, "`{field}` is not a list of messages")),
        };
        let example = if record.contains_key("messages") {
            Self { messages: turns("messages", "")?, first_trained: 0, is_bare: false }
        } else if record.contains_key("prompt") && record.contains_key("completion") {
            let (prompt, is_bare) =
                (turns("prompt", "user")?, record["prompt"].is_string() && record["completion"].is_string());
            Self {
                first_trained: prompt.len(),
                messages: [prompt, turns("completion", "assistant")?].concat(),
                is_bare,
            }
        } else {
            return Ok(None);
        };
        example.checked().map(Some)
    }

    pub fn of_messages(messages: &[Message]) -> Result<Self> {
        Self { messages: as_json(messages), first_trained: 0, is_bare: false }.checked()
    }

    fn checked(mut self) -> Result<Self> {
        for (index, message) in self.messages.iter_mut().enumerate() {
            let is_known = matches!(
                message["role"].as_str(),
                Some("system" | "user" | "assistant" | "tool" | "developer" | "ipython")
            );
            ensure!(
                is_known,
                Input,
                "the `role` of message {} is {}, not system, user, assistant or tool",
                index + 1,
                message["role"]
            );
            let content = message["content"]
                .as_str()
                .ok_or_else(|| error!(Input, "the `content` of message {} is not a string", index + 1))?;
            message["content"] = super::text::with_unix_lines(content).into();
        }
        Ok(self)
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.messages.iter().filter_map(|message| message["content"].as_str())
    }
}

pub(crate) struct Template<'a> {
    tokenizer: &'a Tokenizer,
    environment: Environment<'a>,
    /// Whether special tokens that messages spell out stay ordinary text.
    literal: bool,
}

/// Put inside a spelled-out special token while the template runs. The text is then tokenised in parts at it.
const BREAK: char = '\u{10fffd}';

impl<'a> Template<'a> {
    pub fn new(tokenizer: &'a Tokenizer, literal: bool) -> Result<Self> {
        // As transformers sets Jinja up.
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |why: String| {
            Err::<(), _>(minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, why))
        });
        // transformers' own tags for marking replies; we find those by rendering the turns before them.
        let mut source = tokenizer.chat_template.as_deref().unwrap_or(PLAIN_TEMPLATE).to_owned();
        for (tag, plain) in [(" endgeneration ", " endif "), (" generation ", " if true ")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(&[open, tag, close].concat(), &[open, plain, close].concat());
            }
        }
        ensure!(source.len() <= MAX_TEMPLATE_BYTES, Input, "the model's chat template is larger than 1 MiB");
        environment
            .add_template_owned("chat", source)
            .map_err(|cause| error!(Input, "the model's chat template is not supported: {cause}"))?;
        Ok(Self { tokenizer, environment, literal })
    }

    fn end_text(&self) -> String {
        self.tokenizer.end_token.and_then(|id| self.tokenizer.token_text(id)).unwrap_or_default()
    }

    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        let variables = context!(messages, add_generation_prompt, bos_token => self.tokenizer.named("bos_token").unwrap_or_default(), eos_token => self.end_text());
        let text = self.environment.get_template("chat").and_then(|template| template.render(variables));
        text.map_err(|cause| error!(Input, "the model's chat template refuses these messages: {cause}"))
    }

    fn protected(&self, messages: &[Value]) -> Vec<Value> {
        let mut messages = messages.to_vec();
        for special in self.tokenizer.special_texts().filter(|_| self.literal) {
            let (first, rest) = special.split_at(special.ceil_char_boundary(1));
            messages.iter_mut().for_each(|message| {
                message["content"] = message["content"]
                    .as_str()
                    .unwrap_or_default()
                    .replace(special, &format!("{first}{BREAK}{rest}"))
                    .into()
            });
        }
        messages
    }

    /// Each token, and the bytes of `text` that it covers.
    fn locate(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        for part in text.split(|c| self.literal && c == BREAK) {
            tokens.extend(
                self.tokenizer
                    .encode_located(part)?
                    .into_iter()
                    .map(|(token, (from, to))| (token, start + from..start + to)),
            );
            start += part.len() + BREAK.len_utf8();
        }
        Ok(tokens)
    }

    /// The tokens that ask for the next reply.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self
            .locate(&self.render(&self.protected(&as_json(messages)), true)?)?
            .into_iter()
            .map(|(token, _)| token)
            .collect())
    }

    /// The example's tokens, each with whether it is to be learned: the replies, and the token that ends each.
    pub(super) fn mark(&self, example: &Example) -> Result<Vec<(u32, bool)>> {
        let messages = self.protected(&example.messages);
        let content = |index: usize| messages[index]["content"].as_str().unwrap_or_default();
        if example.is_bare && self.tokenizer.chat_template.is_none() {
            // Apart, since the prompt alone is what the model will be given.
            let start = self.tokenizer.start_token.or(self.tokenizer.end_token.filter(|_| content(0).is_empty()));
            let [prompt, completion] = [0, 1]
                .map(|index| self.locate(content(index)).map(|tokens| tokens.into_iter().map(|(token, _)| token)));
            let completion = completion?.chain(self.tokenizer.end_token).map(|token| (token, true));
            return Ok(start.into_iter().chain(prompt?).map(|token| (token, false)).chain(completion).collect());
        }
        let (mut text, end, mut replies) = (self.render(&messages, false)?, self.end_text(), Vec::new());
        for index in
            (example.first_trained.max(1)..messages.len()).filter(|&index| messages[index]["role"] == "assistant")
        {
            let (before, through) = (self.render(&messages[..index], true)?, self.render(&messages[..=index], false)?);
            let is_last = index + 1 == messages.len();
            let grows = through.starts_with(&before) && (is_last || text.starts_with(&through));
            ensure!(
                grows,
                Input,
                "the model's chat template rewrites earlier turns, so the reply in message {} cannot be located",
                index + 1
            );
            let reply = match through[before.len()..].rfind(&end).filter(|_| !end.is_empty()) {
                Some(at) => before.len()..before.len() + at + end.len(),
                None if is_last => {
                    text += &end;
                    before.len()..text.len()
                }
                None => before.len()..through.len(),
            };
            replies.push(reply);
        }
        let is_reply =
            |bytes: &Range<usize>| replies.iter().any(|reply| bytes.end > reply.start && bytes.start < reply.end);
        Ok(self.locate(&text)?.iter().map(|(token, bytes)| (*token, is_reply(bytes))).collect())
    }

    /// How often the example spells out a token that would be read as special.
    pub(super) fn markers(&self, example: &Example) -> u64 {
        let count = |text: &str| {
            self.tokenizer.special_texts().map(|special| text.matches(special).count() as u64).sum::<u64>()
        };
        if self.literal { 0 } else { example.texts().map(count).sum() }
    }
}
