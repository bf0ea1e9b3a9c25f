//! Conversations: laid out by the model's own `template`, and marked where the `replies` are.

mod abilities;
mod adapt;
mod literal;
mod outline;
mod python;
mod question;
mod replies;
mod template;

pub(super) use adapt::Omissions;
pub(crate) use outline::Outline;
pub(super) use python::to_json;
pub(crate) use question::{Prompt, Question};
pub(super) use replies::Example;
pub(crate) use template::Template;
pub(super) use template::{Layout, PLAIN_TEMPLATE};

use super::Tokenizer;
use super::containers::Fields;
use super::text::with_unix_lines;
use crate::Result;
use minijinja::Value;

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

impl Tokenizer {
    /// Lays a conversation out by the model's chat template or, if it has none, as `User:` and `Assistant:` lines.
    /// With `add_generation_prompt`, the text goes on to ask for the next reply.
    pub fn apply_chat_template(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        Template::new(self, false)?.render(&Conversation::of(messages), messages.len(), add_generation_prompt)
    }
}

/// What a template is given.
#[derive(Clone, Default)]
pub(super) struct Conversation {
    /// Objects with a `role` and a text `content`, and perhaps `tool_calls`, `reasoning_content` and more.
    pub messages: Vec<Value>,
    /// For each message: whether it is a reply to learn.
    pub learned: Vec<bool>,
    pub tools: Option<Value>,
    /// The row's own variables for the template, such as `enable_thinking`.
    pub variables: Vec<(Value, Value)>,
    /// Whether it is a prompt and a completion as two strings, which a model without a template takes as they are.
    pub is_bare: bool,
    /// Whether it is one text from a file of prompts, which is continued as it is unless it is said to be a message.
    pub is_lone_text: bool,
    /// Whether it is a text and its continuation, which any model takes as they are.
    pub is_transcript: bool,
    /// The same prompt, with a worse reply.
    pub rejected: Option<Box<Conversation>>,
}

fn message(role: &str, content: &str) -> Value {
    Value::from_iter([("role", role), ("content", content)])
}

fn field(message: &Value, name: &str) -> Value {
    message.get_attr(name).unwrap_or_default()
}

/// A copy of `message` with this field.
fn with_field(message: &Value, name: &str, value: impl Into<Value>) -> Value {
    let fields = Fields::of(message).map_or(Vec::new(), |fields| fields.0);
    fields.into_iter().chain([(name.into(), value.into())]).collect()
}

pub(super) fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").as_str() == Some(role)
}

impl Conversation {
    /// The messages exactly as they are, to be answered.
    pub fn of(messages: &[Message]) -> Self {
        let mut conversation = Self::default();
        messages.iter().for_each(|Message { role, content }| conversation.say(role, content));
        conversation
    }

    /// The messages as a file's would be read, to be learned.
    pub fn checked(messages: &[Message]) -> Result<Self> {
        let mut conversation = Self::default();
        for (index, Message { role, content }) in messages.iter().enumerate() {
            let role = super::messages::role_named(role)
                .map_err(|error| error.within(format_args!("message {}", index + 1)))?;
            conversation.say(role, &with_unix_lines(content));
        }
        Ok(conversation)
    }

    pub fn say(&mut self, role: &str, content: &str) {
        self.push(message(role, content), true);
    }

    pub fn push(&mut self, message: Value, may_be_learned: bool) {
        self.learned.push(may_be_learned && has_role(&message, "assistant"));
        self.messages.push(message);
    }

    /// Adds the answer to this prompt. Some datasets give as the answer the whole conversation, the prompt included.
    pub fn go_on_with(&mut self, answer: Self) {
        let is_last_asked = |message: &Value| {
            let is_same = |last| ["role", "content"].iter().all(|name| field(last, name) == field(message, name));
            !has_role(message, "assistant") && self.messages.last().is_some_and(is_same)
        };
        let is_whole = !answer.messages.first().is_some_and(|first| has_role(first, "assistant"));
        // The same words may have been said before.
        let earlier = self.messages.iter().filter(|message| is_last_asked(message)).count().saturating_sub(1);
        let mut places = (0..answer.messages.len()).filter(|&index| is_last_asked(&answer.messages[index]));
        match places.nth(earlier).filter(|_| is_whole) {
            Some(last_asked) => {
                *self = answer;
                self.learned[..last_asked].fill(false);
            }
            None => {
                self.messages.extend(answer.messages);
                self.learned.extend(answer.learned);
            }
        }
    }

    /// Puts a system message first, unless one is there.
    pub fn open_with(&mut self, system: &str) {
        if !self.messages.first().is_some_and(|first| has_role(first, "system") || has_role(first, "developer")) {
            self.messages.insert(0, message("system", system));
            self.learned.insert(0, false);
        }
    }

    pub fn contents(&self) -> impl Iterator<Item = Value> {
        let rejected = self.rejected.iter().flat_map(|rejected| rejected.messages.last());
        self.messages.iter().chain(rejected).map(|message| field(message, "content"))
    }

    /// What [`PLAIN_TEMPLATE`] writes around the contents.
    pub fn plain_labels(&self) -> impl Iterator<Item = String> {
        let label = |message| {
            let role = field(message, "role").to_string();
            let (first, rest) = role.split_at(role.ceil_char_boundary(1));
            format!("{}{rest}: \n", first.to_uppercase())
        };
        self.messages.iter().filter(|_| !self.is_bare).map(label)
    }

    /// Roughly how much text it has.
    pub fn bytes(&self) -> usize {
        self.contents().map(|content| 100 + content.as_str().map_or(0, str::len)).sum()
    }
}
