//! Multiple-choice questions: the fields that they come in, and the tokens that lm-evaluation-harness would score.

use super::containers::{Fields, is_same_name};
use super::messages::{decoded, not_a_list, text_of};
use super::{DataOptions, Message, Template, Tokenizer};
use crate::Result;
use crate::error::{ensure, error};
use minijinja::Value;
use minijinja::value::ValueKind;

/// These are scored as they are. So is `context`, unless there is a question, whose passage it then is.
const CONTEXTS: [&str; 3] = ["ctx", "query", "prompt"];
/// These are framed as the harness frames ARC's and PIQA's.
const QUESTIONS: [&str; 2] = ["question", "goal"];
/// What a question may be about. It goes on the line before.
const PASSAGES: [&str; 4] = ["context", "passage", "article", "paragraph"];
const ANSWERS: [&str; 4] = ["answer", "answerKey", "label", "gold"];
/// A list, or a field for each, of which two are needed.
const CHOICES: [&[&str]; 5] =
    [&["choices"], &["endings"], &["options"], &["A", "B", "C", "D", "E", "F", "G", "H"], &["sol1", "sol2"]];

pub(crate) struct MultipleChoice {
    /// What the choices continue.
    pub context: String,
    pub choices: Vec<String>,
    /// The place of the right one.
    pub answer: usize,
}

/// The fields that a shape needs: its context, its answer and its first choices. Then those of any further choices.
pub(super) type Names<'a> = (Vec<&'a str>, Vec<&'a str>);

/// Every combination of the fields that are named, and otherwise of the usual ones.
pub(super) fn names<'a>(options: &'a DataOptions, choices: &'a [String]) -> impl Iterator<Item = Names<'a>> {
    let or_usual = |named: Option<&'a String>, usual: Vec<&'a str>| named.map_or(usual, |name| vec![name.as_str()]);
    let contexts = or_usual(options.prompt_fields.first(), [&CONTEXTS[..], &QUESTIONS, &["context"]].concat());
    let answers = or_usual(options.reply_field.as_ref(), ANSWERS.to_vec());
    let mut sets = vec![choices.iter().map(String::as_str).collect::<Vec<_>>()];
    if choices.is_empty() {
        sets = CHOICES.map(<[_]>::to_vec).to_vec();
    }
    let mut all = Vec::new();
    for (context, answer) in contexts.iter().flat_map(|context| answers.iter().map(move |answer| (*context, *answer))) {
        for (first, further) in sets.iter().map(|set| set.split_at(set.len().min(2))) {
            all.push(([&[context, answer], first].concat(), further.to_vec()));
        }
    }
    all.into_iter()
}

/// From the field `name` of a record, and any others that are `named`, a line each.
pub(super) fn context(fields: &Fields, name: &str, named: &[String]) -> Result<String> {
    let text = |name: &str| fields.get(name).map(|value| text_of(value, name)).transpose();
    let own = text(name)?.ok_or_else(|| error!(Input, "`{name}` is empty"))?;
    let lines = match named {
        [_, _, ..] => named.iter().map(|name| text(name)).collect::<Result<Vec<_>>>()?,
        _ if is_question(name) => {
            let passage = PASSAGES.into_iter().find(|passage| fields.has(passage)).map_or(Ok(None), text)?;
            vec![passage, Some(format!("Question: {own}\nAnswer:"))]
        }
        _ => return Ok(own),
    };
    Ok(Vec::from_iter(lines.into_iter().flatten().filter(|line| !line.is_empty())).join("\n"))
}

/// The fields besides `name` that [`context`] may read.
pub(super) fn beside(name: &str, named: &[String]) -> Vec<String> {
    if named.len() < 2 && is_question(name) { PASSAGES.map(str::to_owned).to_vec() } else { named.to_vec() }
}

fn is_question(name: &str) -> bool {
    QUESTIONS.iter().any(|question| is_same_name(question, name))
}

pub(super) fn is_meant_as_list(value: &Value) -> bool {
    value
        .as_str()
        .map_or(matches!(value.kind(), ValueKind::Seq | ValueKind::Map), |text| text.trim().starts_with(['[', '{']))
}

/// The choices in one field, and any labels: a list of texts; ARC's `{"text": [...], "label": [...]}`, or a list of
/// such pairs; or an object with a text for each label.
fn listed(name: &str, value: &Value) -> Result<(Vec<String>, Vec<String>)> {
    let texts = |list: &Value| list.try_iter().into_iter().flatten().map(|item| text_of(&item, name)).collect();
    let list = decoded(value);
    let Some(object) = Fields::of(&list) else {
        ensure!(list.kind() == ValueKind::Seq, Input, "{}", not_a_list(value, name, "choices"));
        let column =
            |key| list.try_iter().ok()?.map(|item| Fields::of(&item)?.get(key).cloned()).collect::<Option<Value>>();
        let (choices, labels) = (column("text").unwrap_or(list.clone()), column("label").unwrap_or_default());
        return Ok((texts(&choices)?, texts(&labels)?));
    };
    match object.get("text").filter(|text| text.kind() == ValueKind::Seq) {
        Some(choices) => Ok((texts(choices)?, object.get("label").map_or(Ok(Vec::new()), texts)?)),
        None => {
            let filled = object.0.iter().filter(|(_, text)| !text.is_none());
            filled.map(|(label, text)| Ok((text_of(text, name)?, label.to_string()))).collect()
        }
    }
}

/// The place that `answer` means. In a table's cell, a number cannot be told from a text.
fn place_of((name, answer): (&str, &Value), choices: &[String], labels: &[String], in_cells: bool) -> Result<usize> {
    let text = text_of(answer, name)?;
    let by_number = text.trim().parse::<f64>().ok().filter(|n| n.fract() == 0.0 && *n >= 0.0).map(|n| n as usize);
    let by_number = by_number.filter(|&place| place < choices.len());
    let by_text = choices.iter().position(|choice| *choice == text);
    let by_text = by_text.or_else(|| choices.iter().position(|choice| choice.trim() == text.trim()));
    let by_label = labels.iter().position(|label| is_same_name(label, &text));
    let by_letter = ('A'..='Z').take(choices.len()).position(|letter| is_same_name(&letter.to_string(), &text));
    let place = match (by_number, by_text) {
        _ if answer.kind() == ValueKind::Number => by_number,
        (Some(number), Some(text_place)) if in_cells && number != text_place && by_label.is_none() => {
            return Err(error!(
                Input,
                "`{name}` is {text}, which is both one choice's text and another's place; give the answers as letters"
            ));
        }
        _ => by_label.or(by_text).or(by_letter).or(by_number),
    };
    place.filter(|&place| place < choices.len()).ok_or_else(|| {
        error!(
            Input,
            "`{name}` is {:?}, which is not the text, the letter or the place, counted from 0, of any of the {} choices (to take it as a reply, give --reply-field)",
            &text[..text.floor_char_boundary(40)],
            choices.len()
        )
    })
}

impl MultipleChoice {
    /// Each field comes with its name.
    pub(super) fn new(
        context: String,
        fields: &[(&str, Option<&Value>)],
        answer: (&str, &Value),
        in_cells: bool,
    ) -> Result<Self> {
        let filled = fields.iter().rposition(|(_, value)| value.is_some_and(|value| value.as_str() != Some("")));
        let text = |&(name, value): &(&str, Option<&Value>)| {
            Ok((text_of(value.ok_or_else(|| error!(Input, "`{name}` is empty"))?, name)?, name.to_owned()))
        };
        let (choices, labels): (Vec<_>, Vec<_>) = match fields {
            [(name, Some(list))] => listed(name, list)?,
            _ => fields[..filled.map_or(0, |last| last + 1)].iter().map(text).collect::<Result<_>>()?,
        };
        ensure!(choices.len() >= 2, Input, "there are {} choices, and at least 2 are needed", choices.len());
        ensure!(choices.iter().all(|choice| !choice.is_empty()), Input, "one of the choices is empty");
        Ok(Self { context, answer: place_of(answer, &choices, &labels, in_cells)?, choices })
    }

    /// An example for each choice, in which that is learned. With a `template`, the context is a user's message.
    /// Each has at most `most` inputs.
    pub fn examples(
        &self,
        tokenizer: &Tokenizer,
        template: Option<&Template>,
        most: usize,
    ) -> Result<Vec<Vec<(u32, bool)>>> {
        let mut context = self.context.clone();
        let (mut start, mut space) = (tokenizer.start_token, " ");
        if let Some(template) = template {
            (context, start, space) = (template.prompt_text(&[Message::new("user", context)])?, None, "");
        }
        // White space that ends the context belongs to the choice's first token.
        let own = tokenizer.encode(context.trim_end())?;
        let start = start.or(tokenizer.end_token.filter(|_| own.is_empty()));
        let given: Vec<_> = start.iter().chain(&own).map(|&token| (token, false)).collect();
        ensure!(!given.is_empty(), Input, "the context is empty, and the model has no token to start a text with");
        let example = |choice: &String| {
            let whole = tokenizer.encode(&format!("{context}{space}{choice}"))?;
            let scored = whole.get(own.len()..).unwrap_or_default();
            ensure!(
                (1..=most).contains(&scored.len()),
                Input,
                "a choice has {} tokens, and the model can score from 1 to {most}",
                scored.len()
            );
            // What is too long loses its beginning.
            let unseen = (given.len() + scored.len() - 1).saturating_sub(most);
            Ok(given[unseen..].iter().copied().chain(scored.iter().map(|&token| (token, true))).collect())
        };
        self.choices.iter().map(example).collect()
    }
}
