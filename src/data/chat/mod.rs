//! Conversations: laid out by the model's own `template`, and marked where the `replies` are.

mod adapt;
mod literal;
mod python;
mod replies;
mod template;

pub(super) use adapt::Omissions;
pub(super) use python::to_json;
pub(super) use replies::Example;
pub(crate) use template::Template;
pub(super) use template::{Layout, PLAIN_TEMPLATE};

use super::Tokenizer;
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
}

fn message(role: &str, content: &str) -> Value {
    Value::from_iter([("role", role), ("content", content)])
}

fn field(message: &Value, name: &str) -> Value {
    message.get_attr(name).unwrap_or_default()
}

fn has_role(message: &Value, role: &str) -> bool {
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

    /// Puts a system message first, unless one is there.
    pub fn open_with(&mut self, system: &str) {
        if !self.messages.first().is_some_and(|first| has_role(first, "system") || has_role(first, "developer")) {
            self.messages.insert(0, message("system", system));
            self.learned.insert(0, false);
        }
    }

    pub fn contents(&self) -> impl Iterator<Item = Value> {
        self.messages.iter().map(|message| field(message, "content"))
    }

    /// Roughly how much text it has.
    pub fn bytes(&self) -> usize {
        self.contents().map(|content| 100 + content.as_str().map_or(0, str::len)).sum()
    }
}
