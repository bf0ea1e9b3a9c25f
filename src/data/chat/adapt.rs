//! What a conversation has and a template has no place for. A template passes over such things without a word.

use super::abilities::{Abilities, REASONING_FIELDS, THOUGHT_TAGS};
use super::{Conversation, Template, field, has_role, to_json, with_field};
use crate::Result;
use minijinja::Value;
use std::collections::{BTreeMap, BTreeSet};

/// SmolLM3's template asks the model for calls between these, and leaves writing them to it.
const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

const SYSTEM: &str = "a system message, so the model does not see it";
const TOOLS: &str = "`tools`, so the model does not see those";
const CALLS: &str = "tool calls, so each is learned as JSON in its reply";
const RESULTS: &str = "the results of tools, so the model does not see those";
const REASONING: &str = "reasoning, so that is left out";

/// How many conversations had each.
#[derive(Default)]
pub(in crate::data) struct Omissions(BTreeMap<&'static str, u64>);

impl Omissions {
    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, rows)| *self.0.entry(what).or_default() += rows);
    }

    pub fn notices(self) -> impl Iterator<Item = String> {
        let notice =
            |(what, rows)| format!("The model's chat template has no place for {what}. Rows affected: {rows}.");
        self.0.into_iter().map(notice)
    }
}

impl Template<'_> {
    pub(super) fn adapt(&self, conversation: &mut Conversation) -> Result<Omissions> {
        let (abilities, source) = (self.abilities(conversation), &self.variant(conversation).source);
        let mut omitted = BTreeSet::from_iter((abilities.drops_tools && conversation.tools.is_some()).then_some(TOOLS));
        for message in &mut conversation.messages {
            omitted.extend((abilities.drops_system && has_role(message, "system")).then_some(SYSTEM));
            omitted.extend((abilities.drops_results && has_role(message, "tool")).then_some(RESULTS));
            if field(message, "tool_calls").is_true() {
                match (field(message, "content").is_true(), &abilities.content_for_calls) {
                    (true, _) if !abilities.drops_calls_beside_text => {}
                    (false, Some(content)) => *message = with_field(message, "content", content.clone()),
                    _ => {
                        omitted.insert(CALLS);
                        *message = with_calls_as_text(message, source.contains(CALL_TAGS[0]))?;
                    }
                }
            }
            let is_text = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
            if let Some(reasoning) = REASONING_FIELDS.iter().map(|name| field(message, name)).find(is_text) {
                match with_reasoning(message, reasoning, abilities) {
                    Some(placed) => *message = placed,
                    None => _ = omitted.insert(REASONING),
                }
            }
        }
        Ok(Omissions(omitted.into_iter().map(|what| (what, 1)).collect()))
    }
}

/// Without this the model would learn to answer with nothing.
fn with_calls_as_text(message: &Value, are_tagged: bool) -> Result<Value> {
    let mut lines = Vec::from_iter(Some(field(message, "content").to_string()).filter(|text| !text.is_empty()));
    for call in field(message, "tool_calls").try_iter().into_iter().flatten() {
        let json = to_json(&field(&call, "function"))?;
        lines.push(if are_tagged { [CALL_TAGS[0], &json, CALL_TAGS[1]].join("\n") } else { json });
    }
    Ok(with_field(message, "content", lines.join("\n")))
}

/// The message with its reasoning where the template looks for that, if it does.
fn with_reasoning(message: &Value, reasoning: Value, abilities: &Abilities) -> Option<Value> {
    if let Some(name) = abilities.reasoning_field {
        return Some(with_field(message, name, reasoning));
    }
    let ([opening, closing], content) = (THOUGHT_TAGS, field(message, "content"));
    let content = content.as_str().filter(|_| abilities.drops_thoughts)?;
    Some(with_field(message, "content", format!("{opening}\n{reasoning}\n{closing}\n\n{content}")))
}

/// What of the thought that starts a reply is left for the model to write after `prompt`, which may have opened it.
pub(super) fn thought_after(prompt: &str, reply: &Value) -> Option<String> {
    let ([opening, closing], content) = (THOUGHT_TAGS, field(reply, "content"));
    let content = content.as_str()?;
    let answer = content.rsplit_once(closing)?.1.trim_start();
    let thought = &content[..content.len() - answer.len()];
    let inside = thought.trim_start().strip_prefix(opening).unwrap_or(thought);
    Some(match prompt.trim_end() {
        asked if !asked.ends_with(opening) => thought.to_owned(),
        asked if asked.len() < prompt.len() => inside.trim_start().to_owned(),
        _ => inside.to_owned(),
    })
}
