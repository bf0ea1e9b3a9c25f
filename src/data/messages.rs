//! Messages and tools, from the ways in which datasets spell them to the one that templates expect.

use super::chat::Conversation;
use super::containers::{Fields, is_same_name, parse_json};
use super::text::with_unix_lines;
use crate::Result;
use crate::error::{ensure, error};
use minijinja::value::ValueKind;
use minijinja::{Value, context};
use regex::Regex;
use std::sync::LazyLock;

/// ShareGPT's role for an assistant's turn that is a call, written as JSON.
const FUNCTION_CALL: &str = "function_call";
/// Each role, then its other spellings.
const ROLES: [&[&str]; 7] = [
    &["user", "human", "input"],
    &["assistant", "gpt", "chatgpt", "model", "output"],
    &["system"],
    &["tool", "observation", "function", "function_response"],
    &["developer"],
    &["ipython"],
    &[FUNCTION_CALL],
];
/// The fields that are read here. A message's others go to the template as they are.
const READ: [&str; 6] = ["role", "from", "content", "value", "tool_calls", FUNCTION_CALL];
/// And those that say whether a reply is learned.
const WEIGHTS: [&str; 4] = ["weight", "loss_weight", "train", "training"];

/// A value as text. Spreadsheets and Parquet give a reply such as `3` as a number.
pub(super) fn text_of(value: &Value, name: &str) -> Result<String> {
    match value.kind() {
        ValueKind::String => Ok(with_unix_lines(value.as_str().unwrap_or_default())),
        ValueKind::Number => Ok(value.to_string()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        _ => Err(error!(Input, "`{name}` is not a string")),
    }
}

/// A list or an object, which a table's cell and some datasets hold as JSON in a string.
pub(super) fn decoded(value: &Value) -> Value {
    value.as_str().and_then(parse_json).unwrap_or_else(|| value.clone())
}

/// The items of a list. An object alone counts as a list of one.
fn items(value: &Value) -> Option<Vec<Value>> {
    let value = decoded(value);
    match value.kind() {
        ValueKind::Seq => Some(value.try_iter().ok()?.map(|item| decoded(&item)).collect()),
        ValueKind::Map => Some(vec![value]),
        _ => None,
    }
}

/// Whether text is a list of messages written out, be it as JSON, as Python prints one, or damaged.
pub(super) fn is_written_out(text: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)^\s*\[\s*\{.*?["'](?:role|from)["'] *: *["']([A-Za-z_]+)["']"#).expect("it is valid")
    });
    let has_field = |name| ['"', '\''].iter().any(|quote| text.contains(&format!("{quote}{name}{quote}")));
    START.captures(text).is_some_and(|found| role_named(&found[1]).is_ok())
        && ["content", "value", "tool_calls"].into_iter().any(has_field)
}

/// A message alone, as ShareGPT gives a reply, becomes a list of one. Anything else stays as it is.
pub(super) fn as_list(side: &Value, in_cells: bool) -> Value {
    let is_in_cell = |text: &str| in_cells && is_written_out(&format!("[{text}]"));
    let is_message = side.as_str().map_or(side.kind() == ValueKind::Map, is_in_cell);
    if is_message { Value::from(vec![side.clone()]) } else { side.clone() }
}

/// Says that the field `name` does not list `what`, and why if it seems to.
pub(super) fn not_a_list(value: &Value, name: &str, what: &str) -> crate::Error {
    let is_python = value.as_str().is_some_and(|text| ["{'", "['", "('"].iter().any(|start| text.contains(start)));
    let cause = if is_python { "; it is as Python prints one, so write the column with json.dumps" } else { "" };
    error!(Input, "`{name}` is not a list of {what}, nor such a list as JSON{cause}")
}

/// Adds the messages that the field `name` lists. Its replies are learned if `may_be_learned`, unless they weigh 0.
pub(super) fn extend(conversation: &mut Conversation, list: &Value, name: &str, may_be_learned: bool) -> Result<()> {
    // `datasets` may store a list of objects as an object of lists.
    let rows = Fields::of(list).and_then(|columns| columns.transposed());
    let list = items(rows.as_ref().unwrap_or(list)).ok_or_else(|| not_a_list(list, name, "messages"))?;
    ensure!(!list.is_empty(), Input, "`{name}` has no messages");
    let has_objects = list.iter().any(|item| item.kind() == ValueKind::Map);
    ensure!(has_objects, Input, "`{name}` is a list, but not of messages with a `role` and a `content`");
    for (index, item) in list.iter().enumerate() {
        let fields = Fields::of(item).ok_or_else(|| error!(Input, "it is not an object with a `role` and a `content`"));
        let read = fields.and_then(|fields| Ok((message(&fields)?, is_weighed(&fields)?)));
        let (message, is_weighed) = read.map_err(|error| error.within(format_args!("message {}", index + 1)))?;
        conversation.push(message, may_be_learned && is_weighed);
    }
    Ok(())
}

fn is_weighed(fields: &Fields) -> Result<bool> {
    let Some((name, weight)) = WEIGHTS.iter().find_map(|name| Some((name, decoded(fields.get(name)?)))) else {
        return Ok(true);
    };
    let is_plain =
        weight.kind() == ValueKind::Bool || f64::try_from(weight.clone()).is_ok_and(|w| w == 0.0 || w == 1.0);
    ensure!(is_plain, Input, "its `{name}` is {weight}, and only 0 and 1 are supported");
    Ok(weight.is_true())
}

pub(super) fn role_named(spelled: &str) -> Result<&'static str> {
    let role = ROLES.iter().find(|spellings| spellings.iter().any(|known| is_same_name(known, spelled)));
    let spelled = &spelled[..spelled.floor_char_boundary(40)];
    role.map(|spellings| spellings[0])
        .ok_or_else(|| error!(Input, "its `role` is {spelled:?}, not system, user, assistant or tool"))
}

/// What a message says.
#[derive(Default)]
struct Said {
    text: String,
    reasoning: String,
    calls: Vec<Value>,
}

fn message(fields: &Fields) -> Result<Value> {
    let spelled = fields.get("role").or_else(|| fields.get("from")).ok_or_else(|| error!(Input, "it has no `role`"))?;
    let (role, mut said) = (role_named(&text_of(spelled, "role")?)?, Said::default());
    let content = fields.get("content").or_else(|| fields.get("value"));
    match content {
        Some(calls) if role == FUNCTION_CALL => said.add_calls(calls)?,
        Some(result) if role == "tool" && result.kind() != ValueKind::String && !is_parts(result) => {
            said.text = super::chat::to_json(result)?;
        }
        Some(parts) if matches!(parts.kind(), ValueKind::Seq | ValueKind::Map) => said.add_parts(parts)?,
        Some(text) => said.text = text_of(text, "content")?,
        None => {}
    }
    ["tool_calls", FUNCTION_CALL]
        .iter()
        .filter_map(|name| fields.get(name))
        .try_for_each(|calls| said.add_calls(calls))?;
    ensure!(content.is_some() || !said.calls.is_empty(), Input, "it has no `content`");

    let role = if role == FUNCTION_CALL { "assistant" } else { role };
    let mut message = vec![("role".into(), Value::from(role)), ("content".into(), Value::from(said.text))];
    message.extend((!said.reasoning.is_empty()).then(|| ("reasoning_content".into(), said.reasoning.into())));
    message.extend((!said.calls.is_empty()).then(|| ("tool_calls".into(), said.calls.into())));
    let is_read =
        |name: &Value| READ.iter().chain(&WEIGHTS).any(|read| is_same_name(read, name.as_str().unwrap_or_default()));
    message.extend(fields.0.iter().filter(|(name, value)| !is_read(name) && !value.is_none()).cloned());
    Ok(message.into_iter().collect())
}

/// Whether a tool's result is a list of parts, and not data that the tool returned.
fn is_parts(content: &Value) -> bool {
    let is_text = |part: &Value| part.get_attr("type").is_ok_and(|kind| kind.as_str() == Some("text"));
    content.kind() == ValueKind::Seq && items(content).is_some_and(|parts| parts.first().is_some_and(is_text))
}

impl Said {
    fn add_parts(&mut self, parts: &Value) -> Result<()> {
        let is_list = parts.kind() == ValueKind::Seq;
        for part in if is_list { parts.try_iter().into_iter().flatten().collect() } else { vec![parts.clone()] } {
            let Some(fields) = Fields::of(&part) else {
                self.text += &text_of(&part, "content")?;
                continue;
            };
            let kind = fields.get("type").and_then(Value::as_str).unwrap_or("text").to_lowercase();
            let value = ["text", "value", &kind, "content"].into_iter().find_map(|name| fields.get(name));
            let value = || value.ok_or_else(|| error!(Input, "a part of its `content` has no `text`"));
            match kind.as_str() {
                "text" | "input_text" | "output_text" => self.text += &text_of(value()?, "text")?,
                "reasoning" | "thinking" => self.reasoning += &text_of(value()?, &kind)?,
                "tool_call" => self.add_calls(value()?)?,
                _ => {
                    return Err(error!(
                        Input,
                        "its `content` has a part of type {kind:?}, and only text can be learned"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Each becomes `{type, function: {name, arguments}}`, with the arguments as an object.
    fn add_calls(&mut self, calls: &Value) -> Result<()> {
        let unnamed = || error!(Input, "a tool call is not an object with a `name` and `arguments`");
        for call in items(calls).ok_or_else(unnamed)? {
            let outer = Fields::of(&call).ok_or_else(unnamed)?;
            let inner = outer.get("function").and_then(Fields::of);
            let function = inner.as_ref().unwrap_or(&outer);
            let name = function.get("name").ok_or_else(unnamed)?.clone();
            let arguments = function.get("arguments").or_else(|| function.get("parameters"));
            let arguments = arguments.filter(|given| given.as_str() != Some("")).map_or_else(|| context!(), decoded);
            ensure!(
                arguments.kind() == ValueKind::Map,
                Input,
                "the `arguments` of a call to {name} are not a JSON object"
            );
            let function = Value::from_iter([("name", name), ("arguments", arguments)]);
            let id = outer.get("id").map(|id| ("id", id.clone()));
            self.calls.push(id.into_iter().chain([("type", "function".into()), ("function", function)]).collect());
        }
        Ok(())
    }
}

/// The list of tools, unless it is empty. ShareGPT lists bare functions, which are wrapped as a server is sent them.
pub(super) fn tools(list: &Value, is_sharegpt: bool) -> Result<Option<Value>> {
    if list.as_str().is_some_and(|text| text.trim().is_empty()) || decoded(list).is_none() {
        return Ok(None);
    }
    let tools = items(list).filter(|tools| tools.iter().all(|tool| tool.kind() == ValueKind::Map));
    let tools = tools.ok_or_else(|| not_a_list(list, "tools", "objects"))?;
    let wrapped = |tool: Value| match tool.get_attr("function") {
        Ok(function) if function.is_undefined() && is_sharegpt => {
            Value::from_iter([("type", "function".into()), ("function", tool)])
        }
        _ => tool,
    };
    Ok((!tools.is_empty()).then(|| tools.into_iter().map(wrapped).collect()))
}
