//! Shapes: what the fields of a record mean. Each makes a document, a conversation or a question with choices,
//! from any container.

use super::chat::{Conversation, has_role};
use super::choices::{self, MultipleChoice};
use super::containers::{Container, Fields, Wanted, is_same_name};
use super::messages::{self, text_of};
use super::pairs::split_transcripts;
use super::{DataOptions, Pairs};
use crate::Result;
use crate::error::{ensure, error};
use crate::progress::listed;
use minijinja::Value;
use minijinja::value::ValueKind;

/// What records are read for, which decides the shapes that they may have.
#[derive(Clone, Default, PartialEq)]
pub(crate) enum Use {
    #[default]
    Learning,
    /// A prompt with its reply.
    Answers,
    /// A prompt, with or without one.
    Prompts,
    /// With the fields that hold the choices, unless they are among the usual ones.
    Choices(Vec<String>),
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// One field lists the messages.
    Messages,
    /// The first field makes a prompt, and any second is the reply.
    Pair,
    /// As that, with a rejected reply third; or only the two replies, each after the prompt.
    Preference,
    Text,
    /// A context, the answer, and then a list of choices, or a field for each.
    Choices,
}

pub(super) struct Shape {
    pub name: &'static str,
    form: Form,
    needed: Vec<String>,
    /// Fields that join the prompt, or the choices, where they are not empty.
    optional: Vec<String>,
    /// Others that it reads if they are there.
    beside: Vec<String>,
}

/// What any conversation may have beside its shape's own fields.
const BESIDE: [&str; 3] = ["system", "tools", "chat_template_kwargs"];
/// And what a pair may have.
const HISTORY: &str = "history";
const NAMED: &str = "named fields";
const COMPLETION: &str = "prompt/completion";
const SHAREGPT: &str = "ShareGPT";
pub(super) const MULTIPLE_CHOICE: &str = "multiple choice";
const LONE: &str = "prompt";
const PREFERENCES: &str = "preferences";
/// The fields that hold a list of messages.
const LISTS: [&str; 2] = ["conversations", "messages"];

pub(super) enum Row {
    Document(String),
    Conversation(Conversation),
    MultipleChoice(MultipleChoice),
}

/// The shapes that records may have, in order of preference.
pub(super) struct Shapes<'a> {
    list: Vec<Shape>,
    options: &'a DataOptions,
    purpose: &'a Use,
}

impl Shape {
    fn new(name: &'static str, form: Form, needed: &[&str], optional: &[impl AsRef<str>]) -> Self {
        let optional = optional.iter().map(|name| name.as_ref().to_owned()).collect();
        let beside = BESIDE.into_iter().filter(|_| matches!(form, Form::Messages | Form::Pair | Form::Preference));
        let beside =
            beside.chain(matches!(form, Form::Pair | Form::Preference).then_some(HISTORY)).map(str::to_owned).collect();
        Self { name, form, needed: needed.iter().map(|&name| name.to_owned()).collect(), optional, beside }
    }

    fn is_among<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> bool {
        self.needed.iter().all(|needed| names.clone().any(|name| is_same_name(name, needed)))
    }

    fn names(&self, name: &str) -> bool {
        self.needed.iter().chain(&self.optional).any(|own| is_same_name(name, own))
    }

    fn may_use(&self, name: &str) -> bool {
        self.names(name) || self.beside.iter().any(|own| is_same_name(name, own))
    }

    /// Whether it takes nothing from the field `name` of a record.
    pub fn passes_over(&self, fields: &Fields, name: &str) -> bool {
        let is_prose = || fields.get(name).is_some_and(|history| !lists_turns(history));
        !self.may_use(name) || (is_same_name(name, HISTORY) && !self.names(name) && is_prose())
    }

    pub fn is_text(&self) -> bool {
        self.form == Form::Text
    }
}

impl Wanted for Shapes<'_> {
    fn is_used(&self, name: &str) -> bool {
        self.list.iter().any(|shape| shape.may_use(name))
    }

    fn suffice(&self, names: &[&str]) -> bool {
        self.list.iter().any(|shape| shape.is_among(names.iter().copied()))
    }
}

impl<'a> Shapes<'a> {
    pub fn new(options: &'a DataOptions, purpose: &'a Use) -> Self {
        let mut list = Self::for_learning(options);
        match purpose {
            Use::Learning => {}
            Use::Answers => list.retain(|shape| !shape.is_text() || options.text_field.is_some()),
            Use::Prompts => {
                list.retain(|shape| shape.form != Form::Preference);
                let with_prompt = list.iter().filter(|shape| shape.form != Form::Messages);
                // Under its usual name, or as a document, a prompt alone is a text to continue.
                let name = |shape: &Shape| if shape.is_text() || shape.name == COMPLETION { LONE } else { shape.name };
                let lone =
                    with_prompt.map(|shape| Shape::new(name(shape), Form::Pair, &[&shape.needed[0]], &shape.optional));
                list.extend(lone.collect::<Vec<_>>());
                list.retain(|shape| !shape.is_text());
            }
            Use::Choices(fields) => {
                let shape = |(needed, optional): choices::Names| Shape {
                    beside: choices::beside(needed[0], &options.prompt_fields),
                    ..Shape::new(MULTIPLE_CHOICE, Form::Choices, &needed, &optional)
                };
                list = choices::names(options, fields).map(shape).collect();
            }
        }
        Self { list, options, purpose }
    }

    fn for_learning(options: &DataOptions) -> Vec<Shape> {
        let none: &[&str] = &[];
        let mut list = vec![
            Shape::new("messages", Form::Messages, &["messages"], none),
            Shape::new(COMPLETION, Form::Pair, &["prompt", "completion"], none),
            Shape::new(SHAREGPT, Form::Messages, &["conversations"], none),
            Shape::new("Alpaca", Form::Pair, &["instruction", "output"], &["input"]),
            Shape::new("question/answer", Form::Pair, &["question", "answer"], none),
            Shape::new("text", Form::Text, &["text"], none),
        ];
        if let Some(field) = &options.text_field {
            list = vec![Shape::new("text", Form::Text, &[field], none)];
        } else if !options.prompt_fields.is_empty() || options.reply_field.is_some() {
            // Where only one side is named, the other may have any of its usual names.
            list.retain(|shape| shape.form == Form::Pair);
            for shape in &mut list {
                let usual = shape.needed.clone();
                if let [first, others @ ..] = &options.prompt_fields[..] {
                    (shape.needed[0], shape.optional) = (first.clone(), others.to_vec());
                }
                shape.needed[1] = options.reply_field.clone().unwrap_or_else(|| usual[1].clone());
                if shape.needed != usual {
                    shape.name = NAMED;
                }
            }
            let alone = options.reply_field.as_deref().filter(|_| options.prompt_fields.is_empty());
            list.extend(alone.map(|field| Shape::new(NAMED, Form::Messages, &[field], none)));
        }
        let may_be_pairs =
            options.text_field.is_none() && options.reply_field.is_none() && options.settled.pairs != Pairs::Never;
        Self::for_preferences(options).filter(|_| may_be_pairs).chain(list).collect()
    }

    fn for_preferences(options: &DataOptions) -> impl Iterator<Item = Shape> {
        let named = Vec::from_iter(options.prompt_fields.iter().map(String::as_str));
        let usual: [&[&str]; 7] =
            [&["prompt"], &["instruction", "input"], &["question"], &LISTS[..1], &LISTS[1..], &["input"], &[]];
        let prompts = if named.is_empty() { usual.map(<[_]>::to_vec).to_vec() } else { vec![named] };
        prompts.into_iter().flat_map(|prompt| {
            [["chosen", "rejected"], ["preferred_output", "non_preferred_output"]].map(|replies| {
                let (first, others) = prompt.split_at(prompt.len().min(1));
                Shape::new(PREFERENCES, Form::Preference, &[first, &replies].concat(), others)
            })
        })
    }

    /// Whether a record has a chosen and a rejected reply, which its `shape` leaves unread though no flag says so.
    pub fn passes_over_pair(&self, shape: &Shape, fields: &Fields) -> bool {
        let is_there = |shape: &Shape| {
            shape.form == Form::Preference && shape.needed.iter().all(|name| fields.get(name).is_some())
        };
        *self.purpose == Use::Learning && shape.form != Form::Preference && self.list.iter().any(is_there)
    }

    pub fn of(&self, fields: &Fields, container: Container) -> Result<&Shape> {
        // A reply that is one text needs a prompt.
        let lacks_prompt = |shape: &Shape| {
            (shape.name, shape.form) == (NAMED, Form::Messages)
                && fields.get(&shape.needed[0]).is_some_and(|reply| !lists_messages(reply, true))
        };
        // One `options` field that is no list may be about anything.
        let lacks_choices = |shape: &Shape| {
            (shape.form, shape.needed.len() + shape.optional.len()) == (Form::Choices, 3)
                && fields.get(&shape.needed[2]).is_some_and(|choices| !choices::is_meant_as_list(choices))
        };
        let is_answered = |name: &str| LISTS.contains(&name) && fields.get(name).is_some_and(ends_with_reply);
        // Scripts depend on how the first release read JSON Lines.
        let was_read_otherwise = || {
            let has = |name| fields.get(name).is_some();
            let is_open = self.options.settled.pairs == Pairs::Usually && self.options.prompt_fields.is_empty();
            (container == Container::JsonLines && is_open)
                && (is_answered("messages") || (has("prompt") && has("completion")) || has("text"))
        };
        let is_no_pair =
            |shape: &Shape| shape.form == Form::Preference && (is_answered(&shape.needed[0]) || was_read_otherwise());
        let named = || {
            let is_ruled_out = |shape| lacks_prompt(shape) || lacks_choices(shape) || is_no_pair(shape);
            self.list.iter().filter(move |shape| shape.is_among(fields.names()) && !is_ruled_out(shape))
        };
        let must_be_filled = if *self.purpose == Use::Prompts { 1 } else { usize::MAX };
        let is_filled =
            |shape: &&Shape| shape.needed.iter().take(must_be_filled).all(|name| fields.get(name).is_some());
        let found = named().filter(|shape| !shape.is_text()).find(is_filled).or_else(|| named().next());
        // Scripts depend on JSON Lines with a `text` being documents, unless it has one of the first two shapes.
        let is_outranked = |shape: &Shape| {
            container == Container::JsonLines && !["messages", COMPLETION, PREFERENCES].contains(&shape.name)
        };
        let found = found.ok_or_else(|| self.unknown(fields))?;
        Ok(named().filter(|shape| shape.is_text() && is_outranked(found)).find(is_filled).unwrap_or(found))
    }

    /// The flags that would read a record as a prompt and a reply, if it has the fields of such a shape.
    pub fn flags_for_pair(&self, fields: &Fields) -> Option<String> {
        let shape = self.list.iter().find(|shape| shape.form == Form::Pair && shape.is_among(fields.names()))?;
        let optional = shape.optional.iter().filter(|name| fields.has(name));
        let prompt: Vec<_> = shape.needed[..1].iter().chain(optional).map(String::as_str).collect();
        Some(format!("--prompt-field {} --reply-field {}", prompt.join(","), shape.needed[1]))
    }

    fn unknown(&self, fields: &Fields) -> crate::Error {
        if fields.0.is_empty() {
            return error!(Input, "the object is empty");
        }
        let found = listed(fields.names().map(|name| format!("`{}`", &name[..name.floor_char_boundary(40)])));
        let options = self.options;
        let choices = if let Use::Choices(fields) = self.purpose { &fields[..] } else { &[] };
        let mut asked =
            options.text_field.iter().chain(&options.prompt_fields).chain(&options.reply_field).chain(choices);
        let problem = match asked.find(|asked| !fields.has(asked)) {
            Some(asked) => format!("there is no `{asked}` field, only {found}"),
            None => format!("the fields {found} are of no known shape"),
        };
        let remedy = match self.purpose {
            Use::Learning => {
                "name those to use with --prompt-field and --reply-field, a list of messages with --reply-field alone, or a document with --text-field; or read the file as running text with --data-format text"
            }
            Use::Answers => {
                "name those to use with --prompt-field and --reply-field, or a list of messages with --reply-field alone"
            }
            Use::Prompts => {
                "name the prompt with --prompt-field, or a list of messages with --reply-field; or take each line as a prompt with --data-format text"
            }
            Use::Choices(_) => {
                "name the context with --prompt-field, the list of choices with --choices-field, and the answer with --reply-field"
            }
        };
        error!(Input, "{problem}; {remedy}")
    }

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

fn ends_with_reply(list: &Value) -> bool {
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
fn lists_messages(side: &Value, in_cells: bool) -> bool {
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
fn lists_turns(history: &Value) -> bool {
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
