//! How a run of version 1 reads its data. Such a run resumes only on the very tokens that it began with, so nothing
//! here may change, its faults included. New runs never come here.

use super::chat::{Conversation, PLAIN_TEMPLATE};
use super::containers::Position;
use super::encode::{Encoder, LONGEST_WORD, PIECE_BYTES, word_ends, words};
use super::reading::{Piece, Place, Visit};
use super::text::{TextReader, with_unix_lines};
use super::{DataOptions, Tokenizer};
use crate::Result;
use crate::error::{ensure, error};
use minijinja::{Environment, context};
use serde_json::{Map, Value, json};
use std::io::Read;
use std::ops::Range;
use std::path::Path;

/// Put inside a spelled-out special token while the template runs. The text is then tokenised in parts at it.
const BREAK: char = '\u{10fffd}';

/// A file is JSON Lines, or else running text.
pub(super) fn read_file<'s>(
    mut reader: TextReader<impl Read>,
    name: &'s str,
    options: &DataOptions,
    visit: Visit<'_, 's>,
) -> Result<()> {
    let pending = reader.next_block()?.unwrap_or_default();
    let lower = name.to_lowercase();
    let is_json_lines =
        match Path::new(lower.trim_end_matches(".gz")).extension().and_then(|extension| extension.to_str()) {
            Some("jsonl" | "ndjson") => true,
            None | Some("json") => {
                serde_json::from_str::<Map<_, _>>(pending.trim_start().lines().next().unwrap_or_default()).is_ok()
            }
            Some(_) => false,
        };
    if !is_json_lines {
        if !pending.is_empty() {
            visit(Piece::Text(&pending, true))?;
        }
        while let Some(block) = reader.next_block()? {
            visit(Piece::Text(&block, false))?;
        }
        return Ok(());
    }
    reader.each_line(pending, &mut |line| {
        if line.trim().is_empty() {
            return Ok(());
        }
        let changed = || error!(Input, "this is not a record that the run can have begun with");
        let record: Map<_, _> = serde_json::from_str(line).map_err(|_| changed())?;
        if let Some(conversation) = conversation(&record).filter(|_| options.text_field.is_none()) {
            return visit(Piece::Conversation(conversation, Place(name, Position { line: None, row: None })));
        }
        let text = record.get(options.text_field.as_deref().unwrap_or("text")).and_then(Value::as_str);
        visit(Piece::Text(&with_unix_lines(text.ok_or_else(changed)?), true))
    })
}

fn conversation(record: &Map<String, Value>) -> Option<Conversation> {
    let turns = |field: &str, role: &str| match record.get(field)? {
        Value::String(text) => Some(vec![json!({ "role": role, "content": text })]),
        list => list.as_array().cloned(),
    };
    let (prompt, rest) = match turns("messages", "") {
        Some(messages) => (Vec::new(), messages),
        None => (turns("prompt", "user")?, turns("completion", "assistant")?),
    };
    let is_bare = !record.contains_key("messages") && record["prompt"].is_string() && record["completion"].is_string();
    let mut conversation = Conversation { is_bare, ..Conversation::default() };
    for (index, mut message) in prompt.iter().cloned().chain(rest).enumerate() {
        message["content"] = with_unix_lines(message["content"].as_str()?).into();
        conversation.push(minijinja::Value::from_serialize(message), index >= prompt.len());
    }
    Some(conversation)
}

/// Pieces of a document, each of which is encoded as if nothing came before it.
pub(super) fn cut(mut text: &str) -> Vec<(&str, &str)> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let reach = &text[..text.floor_char_boundary(PIECE_BYTES + LONGEST_WORD)];
        let line_end = || word_ends(reach, PIECE_BYTES, b"\n").next().filter(|_| reach.len() < text.len());
        let piece;
        (piece, text) =
            text.split_at(word_ends(reach, PIECE_BYTES, b" ").next().or_else(line_end).unwrap_or(reach.len()));
        pieces.push(("", piece));
    }
    pieces
}

pub(super) fn encode_piece(encoder: &Encoder, piece: &str) -> Result<Vec<u32>> {
    if piece.len() <= LONGEST_WORD || !encoder.tokenizer.splits_as_gpt2() {
        return encoder.encode_piece("", piece);
    }
    let words = words(piece, [1, 1 + LONGEST_WORD], b" \n\t").map(|word| encoder.encode_piece("", word));
    Ok(words.collect::<Result<Vec<_>>>()?.concat())
}

pub(super) struct Template<'a> {
    tokenizer: &'a Tokenizer,
    environment: Environment<'a>,
    literal: bool,
}

impl<'a> Template<'a> {
    pub fn new(tokenizer: &'a Tokenizer, literal: bool) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(10_000_000));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let mut source = tokenizer.chat_template.as_deref().unwrap_or(PLAIN_TEMPLATE).to_owned();
        for (tag, plain) in [(" endgeneration ", " endif "), (" generation ", " if true ")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(&[open, tag, close].concat(), &[open, plain, close].concat());
            }
        }
        environment
            .add_template_owned("chat", source)
            .map_err(|cause| error!(Input, "the model's chat template is not supported: {cause}"))?;
        Ok(Self { tokenizer, environment, literal })
    }

    fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        let bos_token = self.tokenizer.named_tokens().find(|&(name, _)| name == "bos_token").unwrap_or_default().1;
        let variables = context!(messages, add_generation_prompt, bos_token, eos_token => self.tokenizer.end_text());
        let text = self.environment.get_template("chat").and_then(|template| template.render(variables));
        text.map_err(|cause| error!(Input, "the model's chat template refuses these messages: {cause}"))
    }

    /// Each token, and the bytes of `text` that it covers.
    fn locate(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        for part in text.split(|c| self.literal && c == BREAK) {
            let located = self.tokenizer.encode_located(part)?;
            tokens.extend(located.into_iter().map(|(token, (from, to))| (token, start + from..start + to)));
            start += part.len() + BREAK.len_utf8();
        }
        Ok(tokens)
    }

    /// The conversation's tokens, each with whether it is learned.
    pub fn mark(&self, conversation: &Conversation) -> Result<Vec<(u32, bool)>> {
        let mut messages: Vec<_> = conversation.messages.iter().map(|message| json!(message)).collect();
        for special in self.tokenizer.special_texts().filter(|_| self.literal) {
            let (first, rest) = special.split_at(special.ceil_char_boundary(1));
            for content in messages.iter_mut().map(|message| &mut message["content"]) {
                *content =
                    content.as_str().unwrap_or_default().replace(special, &format!("{first}{BREAK}{rest}")).into();
            }
        }
        let content = |index: usize| messages[index]["content"].as_str().unwrap_or_default();
        if conversation.is_bare && self.tokenizer.chat_template.is_none() {
            let start = self.tokenizer.start_token.or(self.tokenizer.end_token.filter(|_| content(0).is_empty()));
            let [prompt, completion] = [0, 1]
                .map(|index| self.locate(content(index)).map(|tokens| tokens.into_iter().map(|(token, _)| token)));
            let completion = completion?.chain(self.tokenizer.end_token).map(|token| (token, true));
            return Ok(start.into_iter().chain(prompt?).map(|token| (token, false)).chain(completion).collect());
        }
        let (mut text, end, mut replies) = (self.render(&messages, false)?, self.tokenizer.end_text(), Vec::new());
        for index in (1..messages.len()).filter(|&index| conversation.learned[index]) {
            let (before, through) = (self.render(&messages[..index], true)?, self.render(&messages[..=index], false)?);
            ensure!(through.starts_with(&before), Input, "the model's chat template rewrites earlier turns");
            replies.push(match through[before.len()..].rfind(&end).filter(|_| !end.is_empty()) {
                Some(at) => before.len()..before.len() + at + end.len(),
                None if index + 1 == messages.len() => {
                    text += &end;
                    before.len()..text.len()
                }
                None => before.len()..through.len(),
            });
        }
        let is_reply =
            |bytes: &Range<usize>| replies.iter().any(|reply| bytes.end > reply.start && bytes.start < reply.end);
        Ok(self.locate(&text)?.iter().map(|(token, bytes)| (*token, is_reply(bytes))).collect())
    }
}
