//! JSON as Python writes it: a record a line, an array of records, or indented records one after another.

use super::{Container, Fields, Position, Record, VisitRecord};
use crate::Result;
use crate::data::text::Lookahead;
use crate::error::{ensure, error};
use jiter::{Jiter, JsonValue};
use minijinja::Value;
use std::io::Read;

/// An error this near the end of what has been read may only mean that the record goes on.
const NEAR_THE_END: usize = 16;

/// Whether text starts with an object and its first name, alone or in arrays.
pub(super) fn starts_as_json(text: &str) -> bool {
    let object = text.trim_start_matches(|c: char| c == '[' || c.is_whitespace()).strip_prefix('{');
    object.is_some_and(|names| names.trim_start().starts_with(['"', '\'']))
}

/// The value that is all of `text`, if there is one.
pub(in crate::data) fn parse(text: &str) -> Option<Value> {
    JsonValue::parse(text.as_bytes(), true).ok().as_ref().map(converted)
}

fn converted(value: &JsonValue) -> Value {
    match value {
        JsonValue::Null => Value::from(()),
        // It is how pandas writes a missing value.
        JsonValue::Float(number) if number.is_nan() => Value::from(()),
        JsonValue::Float(number) => Value::from(*number),
        JsonValue::Bool(truth) => Value::from(*truth),
        JsonValue::Int(number) => Value::from(*number),
        JsonValue::BigInt(number) => i128::try_from(number).map_or_else(|_| number.to_string().into(), Value::from),
        JsonValue::Str(text) => Value::from(text.as_ref()),
        JsonValue::Array(items) => items.iter().map(converted).collect(),
        JsonValue::Object(fields) => fields.iter().map(|(name, value)| (name.as_ref(), converted(value))).collect(),
    }
}

pub(super) fn read(text: &mut Lookahead<impl Read>, visit: VisitRecord) -> Result<()> {
    let (mut is_in_array, mut has_loose_records, mut row) = (false, false, 0);
    loop {
        // Files joined with `cat` carry their byte-order marks along.
        text.skip_while(|c| c.is_whitespace() || c == ',' || c == '\u{feff}')?;
        match text.rest().as_bytes().first() {
            None => break,
            Some(b'[') if !is_in_array && !has_loose_records => is_in_array = true,
            Some(b']') if is_in_array => is_in_array = false,
            Some(_) => {
                (has_loose_records, row) = (has_loose_records || !is_in_array, row + 1);
                visit(next_record(text, is_in_array.then_some(row))?)?;
                continue;
            }
        }
        text.advance(1);
    }
    ensure!(!is_in_array, Input, "{}, line {}: the file ends before its array does", text.name(), text.line());
    Ok(())
}

/// `row` is the record's place in an array, if it is in one.
fn next_record(text: &mut Lookahead<impl Read>, row: Option<u64>) -> Result<Record> {
    let position = Position { line: Some(text.line()), row };
    let parsed = loop {
        let mut parser = Jiter::new(text.rest().as_bytes()).with_allow_inf_nan();
        let parsed = parser.next_value().map(|value| converted(&value)).map(|value| (value, parser.current_index()));
        let reached = parsed.as_ref().map_or_else(|cause| cause.index, |&(_, len)| len);
        if reached + NEAR_THE_END < text.rest().len() || !text.read_more()? {
            break parsed;
        }
    };
    let (line, is_indented) = (text.line(), text.rest().starts_with("{\n"));
    let fields = match parsed {
        Ok((value, len)) => {
            text.advance(len);
            Fields::of(&value).ok_or_else(|| error!(Input, "this is JSON, but not an object"))
        }
        Err(cause) => {
            let at = jiter::LinePosition::find(text.rest().as_bytes(), cause.index);
            let place = if is_indented || row.is_some() {
                format!("in line {}", line + at.line as u64 - 1)
            } else if at.line > 1 {
                "at the end of the line".to_owned()
            } else {
                format!("in column {}", at.column)
            };
            let problem = error!(Input, "this is not JSON ({} {place})", cause.error_type);
            // Nothing says where an array's next record starts.
            ensure!(row.is_none(), Input, "{}{position}: {problem}", text.name());
            skip_damaged(text, is_indented)?;
            Err(problem)
        }
    };
    let container = match row {
        Some(_) => Container::JsonArray,
        None if is_indented => Container::IndentedJson,
        None => Container::JsonLines,
    };
    Ok(Record { container, position, fields })
}

/// Goes on to the next line or, after an indented record, to the next that starts an object at the margin.
fn skip_damaged(text: &mut Lookahead<impl Read>, is_indented: bool) -> Result<()> {
    loop {
        text.skip_line()?;
        if !is_indented || text.rest().is_empty() || text.rest().starts_with('{') {
            return Ok(());
        }
    }
}
