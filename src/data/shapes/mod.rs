//! Shapes: what the fields of a record mean. Each makes a document, a conversation or a question with choices,
//! from any container. This file finds a record's shape, and `rows` reads it by that.

mod rows;

use super::chat::Conversation;
use super::choices::{self, MultipleChoice};
use super::containers::{Container, Fields, Wanted, is_same_name};
use super::{DataOptions, Pairs};
use crate::Result;
use crate::error::error;
use crate::progress::listed;
use rows::{ends_with_reply, lists_messages, lists_turns};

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
/// The fields that may make the prompt beside a chosen and a rejected reply.
const PROMPTS_OF_PAIRS: [&[&str]; 7] =
    [&["prompt"], &["instruction", "input"], &["question"], &[LISTS[0]], &[LISTS[1]], &["input"], &[]];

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
        let prompts = if named.is_empty() { PROMPTS_OF_PAIRS.map(<[_]>::to_vec).to_vec() } else { vec![named] };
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
}
