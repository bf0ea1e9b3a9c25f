//! What a template has a place for, found by giving it one of each thing and looking for that in what it writes.

use super::template::PLACEHOLDER;
use super::{Conversation, message, with_field};
use minijinja::{Value, context};

/// The fields in which templates look for a reply's reasoning.
pub(super) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
pub(super) const THOUGHT_TAGS: [&str; 2] = ["<think>", "</think>"];

/// Where a template refuses a thing, it does not drop it: its own message is the one to show.
pub(super) struct Abilities {
    pub drops_system: bool,
    pub drops_tools: bool,
    pub drops_results: bool,
    pub drops_calls_beside_text: bool,
    /// The `content` with which it writes a reply that is only calls, if any: empty text or null.
    pub content_for_calls: Option<Value>,
    pub reasoning_field: Option<&'static str>,
    /// Whether even the last reply loses a thought that its text starts with, as in DeepSeek-R1's.
    pub drops_thoughts: bool,
}

impl Abilities {
    /// `render` gives `None` where the template refuses.
    pub fn probe(render: impl Fn(&Conversation) -> Option<String>) -> Self {
        let shows = |messages: &[Value], tools: Option<Value>| {
            let conversation = Conversation { messages: messages.to_vec(), tools, ..Conversation::default() };
            render(&conversation).map(|text| text.contains(PLACEHOLDER))
        };
        let (asked, said) = (message("user", "Hello"), message("assistant", "Hi"));
        let shows_reply = |reply: Value| shows(&[asked.clone(), reply], None);
        // Mistral's wants an id of nine characters.
        let id = "123456789";
        let call = |name: &str, content: Value| {
            let call = context!(id, type => "function", function => context!(name, arguments => context!()));
            context!(role => "assistant", content, tool_calls => vec![call])
        };
        let drops_call = |content: &str| shows_reply(call(PLACEHOLDER, content.into())) == Some(false);
        let (empty, null) = (Value::from(""), Value::from(()));
        let content_for_calls = match drops_call("") {
            true => (shows_reply(call(PLACEHOLDER, null.clone())) == Some(true)).then_some(null),
            false => Some(empty.clone()),
        };
        let called = call("look", content_for_calls.clone().unwrap_or(empty));
        let result = context!(role => "tool", name => "look", tool_call_id => id, content => PLACEHOLDER);
        let parameters = context!(type => "object", properties => context!(), required => Vec::<Value>::new());
        let tool =
            context!(type => "function", function => context!(name => PLACEHOLDER, description => "", parameters));
        let [opening, closing] = THOUGHT_TAGS;
        Self {
            drops_system: shows(&[message("system", PLACEHOLDER), asked.clone(), said.clone()], None) == Some(false),
            drops_tools: shows(&[asked.clone(), said.clone()], Some(vec![tool].into())) == Some(false),
            drops_results: shows(&[asked.clone(), called, result, said.clone()], None) == Some(false),
            drops_calls_beside_text: drops_call("Hi"),
            content_for_calls,
            reasoning_field: REASONING_FIELDS
                .into_iter()
                .find(|name| shows_reply(with_field(&said, name, PLACEHOLDER)) == Some(true)),
            drops_thoughts: shows_reply(message("assistant", &format!("{opening}{PLACEHOLDER}{closing}Hi")))
                == Some(false),
        }
    }
}
