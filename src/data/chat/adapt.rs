//! What a conversation has and a template has no place for. A template passes over such things without a word.

use super::{Conversation, Template, field, to_json};
use crate::Result;
use crate::data::containers::Fields;
use minijinja::Value;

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
        // Otherwise the model would learn to answer with nothing.
        for message in conversation
            .messages
            .iter_mut()
            .filter(|message| omissions.calls > 0 && field(message, "tool_calls").is_true())
        {
            let calls = field(message, "tool_calls")
                .try_iter()
                .into_iter()
                .flatten()
                .map(|call| to_json(&field(&call, "function")));
            let text = Some(field(message, "content").to_string()).filter(|text| !text.is_empty());
            let content = text.map(Ok).into_iter().chain(calls).collect::<Result<Vec<_>>>()?.join("\n");
            let fields = Fields::of(message).map_or(Vec::new(), |fields| fields.0);
            *message = fields.into_iter().chain([("content".into(), Value::from(content))]).collect();
        }
        Ok(omissions)
    }
}
