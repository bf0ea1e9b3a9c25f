//! Jinja as transformers runs it in Python, where minijinja differs.

use chrono::NaiveDateTime;
use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use std::fmt::Write;
use std::sync::LazyLock;

/// A template is a program from a stranger: these bound its steps, and the nesting and indent of what it prints.
const MAX_STEPS: u64 = 10_000_000;
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

fn refusal(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

pub(super) fn environment(now: NaiveDateTime) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&as_str(value)?)?),
    });
    environment.add_function("raise_exception", |why: String| Err::<(), _>(refusal(why)));
    environment.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", now.format(format))
            .map(|()| text)
            .map_err(|_| refusal(format!("{format:?} is not a date's format")))
    });
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| as_str(value));
    environment.add_filter(
        "length",
        |value: &Value| if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) },
    );
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment
}

/// Python's methods: those of text that `pycompat` lacks, and then its own.
fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(part()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(part()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let part = part()?;
            Value::from_iter(text.split_once(part).map_or([text, "", ""], |(head, tail)| [head, part, tail]))
        }
        (Some(text), "rpartition") => {
            let part = part()?;
            Value::from_iter(text.rsplit_once(part).map_or(["", "", text], |(head, tail)| [head, part, tail]))
        }
        (Some(text), "rsplit") => {
            let (part, most): (&str, Option<usize>) = from_args(arguments)?;
            let pieces = text.rsplitn(most.map_or(usize::MAX, |most| most.saturating_add(1)), part);
            Vec::from_iter(pieces).into_iter().rev().collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    })
}

/// Makes plain blocks of transformers' `{% generation %}` tags. A reply is found by rendering the prompt before it.
pub(super) fn without_generation_tags(source: &str) -> String {
    static TAG: LazyLock<regex::Regex> = LazyLock::new(|| {
        regex::Regex::new(r"(\{%[-+]?)[ \t\n]*(end)?generation[ \t\n]*([-+]?%\})").expect("it is valid")
    });
    let plain =
        |tag: &regex::Captures| format!("{} {} {}", &tag[1], tag.get(2).map_or("if true", |_| "endif"), &tag[3]);
    TAG.replace_all(source, plain).into_owned()
}

/// Writes values as `json.dumps` does or, unless `is_json`, as `repr` does.
struct Printer {
    is_json: bool,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
}

impl Printer {
    fn new(is_json: bool) -> Self {
        Self {
            is_json,
            ensure_ascii: false,
            sort_keys: false,
            indent: None,
            separators: [", ", ": "].map(str::to_owned),
        }
    }

    fn print(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0).map(|()| text)
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(refusal("a value is nested too deeply to print")),
            ValueKind::String => self.write_text(out, value.as_str().unwrap_or_default()),
            ValueKind::Number if !value.is_integer() => *out += &float(f64::try_from(value.clone())?, self.is_json),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => return self.write_items(out, value, depth),
            ValueKind::Undefined if self.is_json => {
                return Err(refusal("an undefined value cannot be written as JSON"));
            }
            ValueKind::None if self.is_json => *out += "null",
            ValueKind::Bool if self.is_json => write!(out, "{}", value.is_true())?,
            _ => write!(out, "{value}")?,
        }
        Ok(())
    }

    fn write_items(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let (is_map, mut items) = (value.kind() == ValueKind::Map, value.try_iter()?.collect::<Vec<_>>());
        if is_map && self.sort_keys {
            items.sort();
        }
        let new_line =
            |depth| self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *out += if index > 0 { &self.separators[0] } else { "" };
            *out += &new_line(depth + 1);
            if is_map {
                let key = if self.is_json && item.as_str().is_none() { self.print(item)?.into() } else { item.clone() };
                self.write(out, &key, depth + 1)?;
                *out += &self.separators[1];
            }
            self.write(out, &if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            *out += &new_line(depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_text(&self, out: &mut String, text: &str) {
        let quote = if self.is_json || (text.contains('\'') && !text.contains('"')) { '"' } else { '\'' };
        out.push(quote);
        for c in text.chars() {
            match c {
                '\n' | '\r' | '\t' | '\\' => out.extend(c.escape_default()),
                _ if c == quote => out.extend(['\\', c]),
                '\u{8}' if self.is_json => *out += "\\b",
                '\u{c}' if self.is_json => *out += "\\f",
                _ if self.is_json && (c < ' ' || (self.ensure_ascii && c > '~')) => {
                    c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| *out += &format!("\\u{unit:04x}"));
                }
                _ if !self.is_json && (c.is_control() || c == '\u{a0}') => *out += &format!("\\x{:02x}", u32::from(c)),
                _ => out.push(c),
            }
        }
        out.push(quote);
    }
}

/// Rust chooses the same digits as Python, and an exponent at the same sizes, but gives that no sign or second digit.
fn float(number: f64, is_json: bool) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None if is_json => text.replace("inf", "Infinity"),
        None => text.to_lowercase(),
    }
}

/// Python's `str`.
fn as_str(value: &Value) -> Result<String, Error> {
    value.as_str().map_or_else(|| Printer::new(false).print(value), |text| Ok(text.to_owned()))
}

fn tojson(value: &Value, ensure_ascii: Option<bool>, settings: Kwargs) -> Result<String, Error> {
    let mut printer = Printer::new(true);
    printer.ensure_ascii = settings.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    printer.sort_keys = settings.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if let Some(indent) = settings.get::<Option<Value>>("indent")? {
        printer.indent =
            Some(indent.as_usize().map_or_else(|| indent.to_string(), |width| " ".repeat(width.min(MAX_INDENT))));
        printer.separators[0] = ",".to_owned();
    }
    if let Some(separators) = settings.get::<Option<Value>>("separators")? {
        printer.separators =
            [separators.get_item_by_index(0)?.to_string(), separators.get_item_by_index(1)?.to_string()];
    }
    settings.assert_all_used()?;
    printer.print(value)
}

/// As a template's `tojson` writes it.
pub(in crate::data) fn to_json(value: &Value) -> crate::Result<String> {
    Printer::new(true).print(value).map_err(|cause| crate::error::error!(Input, "{cause}"))
}
