//! What a conversation has and a template has no place for. A template passes over such things without a word.

use super::{Conversation, Template, field, to_json};
use crate::Result;
use crate::data::containers::Fields;
use minijinja::Value;

/// SmolLM3's template asks the model for calls between these, and leaves writing them to it.
const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// How many conversations had each.
#[derive(Clone, Copy, Default)]
pub(in crate::data) struct Omissions {
    tools: u64,
    calls: u64,
    reasoning: u64,
}

impl Omissions {
    pub fn add(&mut self, other: Self) {
        *self = Self {
            tools: self.tools + other.tools,
            calls: self.calls + other.calls,
            reasoning: self.reasoning + other.reasoning,
        };
    }

    pub fn notices(self) -> impl Iterator<Item = String> {
        let all = [
            (self.tools, "`tools`, so the model does not see those"),
            (self.calls, "tool calls, so each is learned as JSON in its reply"),
            (self.reasoning, "reasoning, so that is left out"),
        ];
        let present = all.into_iter().filter(|&(rows, _)| rows > 0);
        present.map(|(rows, what)| format!("The model's chat template has no place for {what}. Rows affected: {rows}."))
    }
}

impl Template<'_> {
    pub(super) fn adapt(&self, conversation: &mut Conversation) -> Result<Omissions> {
        let source = &self.variant(conversation).source;
        let drops =
            |name| conversation.messages.iter().any(|message| field(message, name).is_true()) && !source.contains(name);
        let omissions = Omissions {
            tools: u64::from(conversation.tools.is_some() && !source.contains("tools")),
            calls: drops("tool_calls").into(),
            reasoning: drops("reasoning_content").into(),
        };
        if omissions.calls > 0 {
            let are_tagged = source.contains(CALL_TAGS[0]);
            for message in conversation.messages.iter_mut().filter(|message| field(message, "tool_calls").is_true()) {
                *message = with_calls_as_text(message, are_tagged)?;
            }
        }
        Ok(omissions)
    }
}

/// Without this the model would learn to answer with nothing.
fn with_calls_as_text(message: &Value, are_tagged: bool) -> Result<Value> {
    let mut lines = Vec::from_iter(Some(field(message, "content").to_string()).filter(|text| !text.is_empty()));
    for call in field(message, "tool_calls").try_iter().into_iter().flatten() {
        let json = to_json(&field(&call, "function"))?;
        lines.push(if are_tagged { [CALL_TAGS[0], &json, CALL_TAGS[1]].join("\n") } else { json });
    }
    let fields = Fields::of(message).map_or(Vec::new(), |fields| fields.0);
    Ok(fields.into_iter().chain([("content".into(), Value::from(lines.join("\n")))]).collect())
}
