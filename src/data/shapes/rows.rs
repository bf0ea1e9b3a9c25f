//! Reading a record whose shape is known.

use super::{COMPLETION, Form, HISTORY, LISTS, LONE, PROMPTS_OF_PAIRS, Row, SHAREGPT, Shape, Shapes, Use};
use crate::Result;
use crate::data::chat::{Conversation, has_role};
use crate::data::choices::{self, MultipleChoice};
use crate::data::containers::{Container, Fields};
use crate::data::messages::{self, text_of};
use crate::data::pairs::split_transcripts;
use crate::error::{ensure, error};
use crate::progress::listed;
use minijinja::Value;
use minijinja::value::ValueKind;

impl Shapes<'_> {
    pub fn read(&self, shape: &Shape, fields: &Fields, container: Container) -> Result<Row> {
        let needed = |index: usize| {
            let name = &shape.needed[index];
            fields.get(name).ok_or_else(|| error!(Input, "`{name}` is empty")).map(|value| (name.as_str(), value))
        };
        let (in_cells, finish) = (container.has_cells(), |conversation| self.finish(conversation, shape, fields));
        let conversation = match shape.form {
            Form::Text => return needed(0).and_then(|(name, text)| text_of(text, name)).map(Row::Document),
            Form::Choices => {
                let context = choices::context(fields, &shape.needed[0], &self.options.prompt_fields)?;
                let choices = shape.needed[2..].iter().chain(&shape.optional);
                let choices: Vec<_> = choices.map(|name| (name.as_str(), fields.get(name))).collect();
                return MultipleChoice::new(context, &choices, needed(1)?, in_cells).map(Row::MultipleChoice);
            }
            Form::Messages => finish(listed_in(needed(0)?)?)?,
            Form::Pair => {
                let (prompt, reply) =
                    (Self::prompt(shape, fields)?, (*self.purpose != Use::Prompts).then(|| needed(1)));
                finish(exchange(shape, fields, &prompt, reply.transpose()?, in_cells)?)?
            }
            Form::Preference => {
                let sides = [needed(shape.needed.len() - 2)?, needed(shape.needed.len() - 1)?];
                let [chosen, rejected] = Self::sides(shape, fields, sides, in_cells)?;
                finish(chosen)?.preferred_to(finish(rejected)?)?
            }
        };
        Ok(Row::Conversation(conversation))
    }

    /// The whole conversation with the chosen reply, and with the rejected one.
    fn sides(shape: &Shape, fields: &Fields, sides: [(&str, &Value); 2], in_cells: bool) -> Result<[Conversation; 2]> {
        let sides = sides.map(|(name, side)| (name, messages::as_list(side, in_cells)));
        let prompt = (shape.needed.len() == 3).then(|| Self::prompt(shape, fields)).transpose()?;
        // OpenAI's has the messages inside it, beside the tools.
        let inside =
            prompt.as_ref().map(messages::decoded).as_ref().and_then(Fields::of).filter(|it| it.has("messages"));
        let prompt = inside.as_ref().and_then(|inside| inside.get("messages").cloned()).or(prompt);
        let has_own_prompt = |(name, side): &(&str, Value)| {
            lists_messages(side, in_cells)
                && listed_in((name, side)).is_ok_and(|own| !has_role(&own.messages[0], "assistant"))
        };
        let [chosen, rejected] = match prompt {
            Some(prompt) if prompt.kind() == ValueKind::Seq || !sides.iter().all(has_own_prompt) => {
                sides.each_ref().map(|(name, side)| exchange(shape, fields, &prompt, Some((name, side)), in_cells))
            }
            _ if sides.iter().any(|(_, side)| lists_messages(side, in_cells)) => {
                sides.each_ref().map(|(name, side)| listed_in((name, side)))
            }
            _ => return transcripts(shape, fields, sides.each_ref().map(|(name, side)| text_of(side, name))),
        };
        let tools = inside.as_ref().and_then(|inside| inside.get("tools")).map(|tools| messages::tools(tools, false));
        let tools = tools.transpose()?.flatten();
        Ok([chosen?, rejected?].map(|side| Conversation { tools: tools.clone(), ..side }))
    }

    /// Adds what any conversation may have beside its messages.
    fn finish(&self, mut conversation: Conversation, shape: &Shape, fields: &Fields) -> Result<Conversation> {
        let own = fields.get("system").map(|system| text_of(system, "system")).transpose()?;
        if let Some(system) = own.as_ref().filter(|own| !own.trim().is_empty()).or(self.options.system.as_ref()) {
            conversation.open_with(system);
        }
        conversation.is_bare &= conversation.messages.len() == if *self.purpose == Use::Prompts { 1 } else { 2 };
        conversation.is_lone_text &= conversation.messages.len() == 1;
        let is_sharegpt = shape.name == SHAREGPT || (shape.form == Form::Preference && shape.needed[0] == LISTS[0]);
        conversation.tools = match fields.get("tools").map(|tools| messages::tools(tools, is_sharegpt)) {
            // Beside a question and its answer, a column of that name may be about hammers.
            Some(Err(_)) if shape.form != Form::Messages => None,
            tools => tools.transpose()?.flatten().or(conversation.tools),
        };
        if let Some(variables) = fields.get("chat_template_kwargs") {
            let variables = Fields::of(&messages::decoded(variables));
            conversation.variables =
                variables.ok_or_else(|| error!(Input, "`chat_template_kwargs` is not an object"))?.0;
        }
        Ok(conversation)
    }

    /// The prompt's one field as it is, or the texts of those that are not empty, a line each.
    fn prompt(shape: &Shape, fields: &Fields) -> Result<Value> {
        let named = shape.needed[..1].iter().chain(&shape.optional).filter_map(|name| Some((name, fields.get(name)?)));
        match &named.collect::<Vec<_>>()[..] {
            [] => Err(error!(Input, "`{}` is empty", shape.needed[0])),
            [(_, only)] => Ok((*only).clone()),
            several => {
                let mut lines = several.iter().map(|(name, value)| text_of(value, name)).collect::<Result<Vec<_>>>()?;
                lines.retain(|line| !line.is_empty());
                Ok(lines.join("\n").into())
            }
        }
    }
}

/// The conversation in a field that lists its messages.
fn listed_in((name, list): (&str, &Value)) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    messages::extend(&mut conversation, list, name, true).map(|()| conversation)
}

pub(super) fn ends_with_reply(list: &Value) -> bool {
    listed_in(("", list)).is_ok_and(|all| all.messages.last().is_some_and(|last| has_role(last, "assistant")))
}

/// Any history, a prompt, and any reply.
fn exchange(
    shape: &Shape,
    fields: &Fields,
    prompt: &Value,
    reply: Option<(&str, &Value)>,
    in_cells: bool,
) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    if let Some(history) = fields.get(HISTORY).filter(|found| !shape.names(HISTORY) && lists_turns(found)) {
        add_history(&mut conversation, history)?;
    }
    let is_listed = shape.form == Form::Preference && LISTS.contains(&&*shape.needed[0]);
    add_side(&mut conversation, (&shape.needed[0], prompt), "user", in_cells || is_listed)?;
    if let Some(reply) = reply {
        let mut answer = Conversation::default();
        add_side(&mut answer, reply, "assistant", in_cells)?;
        conversation.go_on_with(answer);
    }
    let is_plain =
        ![prompt].into_iter().chain(reply.map(|(_, reply)| reply)).any(|side| lists_messages(side, in_cells));
    let is_completed = shape.name == COMPLETION || (shape.form == Form::Preference && shape.needed[0] == LONE);
    (conversation.is_bare, conversation.is_lone_text) = (is_plain && is_completed, is_plain && shape.name == LONE);
    Ok(conversation)
}

/// Two texts that each begin with the prompt.
fn transcripts(shape: &Shape, fields: &Fields, [chosen, rejected]: [Result<String>; 2]) -> Result<[Conversation; 2]> {
    if let Some(name) =
        PROMPTS_OF_PAIRS.into_iter().flatten().find(|name| fields.has(name) && fields.get(name).is_none())
    {
        return Err(error!(Input, "`{name}` is empty"));
    }
    let (chosen, rejected) = (chosen?, rejected?);
    let [prompt, replies @ ..] = split_transcripts([&chosen, &rejected]);
    // Two replies may begin alike too, and their prompt have a name that is not known here.
    let is_other_text =
        |name: &&str| !shape.may_use(name) && fields.get(name).is_some_and(|value| value.kind() != ValueKind::Number);
    let others = Vec::from_iter(fields.names().filter(is_other_text).map(|name| format!("`{name}`")));
    let remedy = if others.is_empty() {
        "add a `prompt`".to_owned()
    } else {
        format!("if it is among {}, name it with --prompt-field", listed(&others))
    };
    ensure!(
        !prompt.is_empty() && (others.is_empty() || prompt.contains('\n')),
        Input,
        "there is no prompt beside `{}` and `{}`, or at the start of both; {remedy}",
        shape.needed[0],
        shape.needed[1]
    );
    Ok(replies.map(|reply| {
        let mut side = Conversation { is_bare: true, is_transcript: true, ..Conversation::default() };
        side.say("user", prompt);
        side.say("assistant", reply);
        side
    }))
}

/// Text counts only `in_cells`, which may have no other way to hold a list.
pub(super) fn lists_messages(side: &Value, in_cells: bool) -> bool {
    side.kind() == ValueKind::Seq || (in_cells && side.as_str().is_some_and(messages::is_written_out))
}

/// Adds a prompt or a reply, which is one text or a list of messages. Replies within a prompt are not learned.
fn add_side(conversation: &mut Conversation, (name, side): (&str, &Value), role: &str, in_cells: bool) -> Result<()> {
    if lists_messages(side, in_cells) {
        return messages::extend(conversation, side, name, role == "assistant");
    }
    conversation.say(role, &text_of(side, name)?);
    Ok(())
}

/// Whether a `history` is meant as a list. It may also be a patient's.
pub(super) fn lists_turns(history: &Value) -> bool {
    let inside = history.as_str().and_then(|text| text.trim_start().strip_prefix('['));
    history.kind() == ValueKind::Seq || inside.is_some_and(|text| text.trim_start().starts_with(['[', '(', '{', ']']))
}

/// Alpaca's earlier turns: pairs of a prompt and its reply.
fn add_history(conversation: &mut Conversation, history: &Value) -> Result<()> {
    let not_pairs = || messages::not_a_list(history, HISTORY, "[prompt, reply] pairs");
    let list = Some(messages::decoded(history)).filter(|list| list.kind() == ValueKind::Seq).ok_or_else(not_pairs)?;
    for pair in list.try_iter().into_iter().flatten() {
        if pair.kind() == ValueKind::Map {
            messages::extend(conversation, &Value::from(vec![pair]), HISTORY, true)?;
            continue;
        }
        if pair.kind() != ValueKind::Seq || pair.len() != Some(2) {
            return Err(not_pairs());
        }
        for (role, text) in ["user", "assistant"].into_iter().zip(pair.try_iter().into_iter().flatten()) {
            conversation.say(role, &text_of(&text, HISTORY)?);
        }
    }
    Ok(())
}
