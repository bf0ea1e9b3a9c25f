//! Containers: the ways in which a file holds records. Each gives named fields, and knows nothing of what they mean.

mod json;
#[cfg(feature = "parquet")]
pub(super) mod parquet;
mod table;

pub(super) use json::parse as parse_json;

use super::DataFormat;
use super::text::Lookahead;
use crate::Result;
use minijinja::Value;
use minijinja::value::ValueKind;
use std::io::Read;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Container {
    JsonLines,
    JsonArray,
    IndentedJson,
    Csv,
    Tsv,
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    Parquet,
}

impl Container {
    pub fn name(self) -> &'static str {
        match self {
            Self::JsonLines => "JSON Lines",
            Self::JsonArray => "JSON array",
            Self::IndentedJson => "indented JSON",
            Self::Csv => "CSV",
            Self::Tsv => "TSV",
            Self::Parquet => "Parquet",
        }
    }

    /// Whether a list may be written out as text in a cell. In JSON, text that looks like a list is text.
    pub fn has_cells(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv | Self::Parquet)
    }
}

/// Names and their values, in the file's order. Values are the template engine's own, which keep that order too.
pub(super) struct Fields(pub Vec<(Value, Value)>);

/// Whether two names are the same but for letter case and white space around them.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(str::trim);
    if a.is_ascii() { a.eq_ignore_ascii_case(b) } else { a.to_lowercase() == b.to_lowercase() }
}

impl Fields {
    /// `None` unless `value` is an object.
    pub fn of(value: &Value) -> Option<Self> {
        let object = value.as_object().filter(|_| value.kind() == ValueKind::Map)?;
        Some(Self(object.try_iter_pairs()?.collect()))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().filter_map(|(name, _)| name.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|own| is_same_name(own, name))
    }

    /// The value of the field that is spelled so or, failing that, in another letter case. Null counts as absent.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let exact = self.names().position(|own| own == name);
        let index = exact.or_else(|| self.names().position(|own| is_same_name(own, name)))?;
        Some(&self.0[index].1).filter(|value| !value.is_none())
    }

    /// The rows of an object whose fields are columns of one length: lists, or objects with a key for each row.
    pub fn transposed(&self) -> Option<Value> {
        let columns: Vec<_> = self.0.iter().filter(|(_, column)| !column.is_none()).collect();
        let (_, first) = columns.first()?;
        let keys: Vec<_> = match first.kind() {
            ValueKind::Seq => (0..first.len()?).map(Value::from).collect(),
            ValueKind::Map => first.try_iter().ok()?.collect(),
            _ => return None,
        };
        let row = |key: &Value| -> Option<Value> {
            let cell = |column: &Value| column.get_item(key).ok().filter(|cell| !cell.is_undefined());
            columns.iter().map(|(name, column)| Some((name.clone(), cell(column)?))).collect()
        };
        let are_alike = columns.iter().all(|(_, column)| column.kind() == first.kind() && column.len() == first.len());
        are_alike.then(|| keys.iter().map(row).collect())?
    }
}

/// Where in its file a record starts.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub line: Option<u64>,
    /// Counted from 1. It is given where lines would not tell records apart.
    pub row: Option<u64>,
}

impl std::fmt::Display for Position {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))?;
        self.row.map_or(Ok(()), |row| write!(f, ", row {row}"))
    }
}

pub(super) struct Record {
    pub container: Container,
    pub position: Position,
    /// An error here spoils this record alone.
    pub fields: Result<Fields>,
}

pub(super) type VisitRecord<'a> = &'a mut dyn FnMut(Record) -> Result<()>;

/// What a container needs to know of fields: a table to find its header, and Parquet to leave other columns unread.
pub(super) trait Wanted {
    fn is_used(&self, name: &str) -> bool;
    fn suffice(&self, names: &[&str]) -> bool;
}

/// The last extension but for `.gz`, and for a `.txt` that a browser or an editor added to that of records.
pub(super) fn extension(name: &str) -> String {
    let name = name.rsplit(['/', '\\']).next().unwrap_or(name).to_lowercase();
    let name = name.trim_end_matches(".gz");
    let last = |name: &str| name.rsplit_once('.').map(|(_, extension)| extension.to_owned());
    let inner = name.strip_suffix(".txt").and_then(last).filter(|inner| format_of(inner) != DataFormat::Auto);
    inner.or_else(|| last(name)).unwrap_or_default()
}

fn format_of(extension: &str) -> DataFormat {
    match extension {
        "jsonl" | "ndjson" | "json" => DataFormat::Json,
        "csv" | "tsv" => DataFormat::Csv,
        _ => DataFormat::Auto,
    }
}

pub(super) fn is_named_as_records(name: &str) -> bool {
    let extension = extension(name);
    format_of(&extension) != DataFormat::Auto || extension == "parquet"
}

/// What to do with a binary file that holds data in a way that is not read.
pub(super) fn remedy_for_packed(name: &str) -> Option<&'static str> {
    match extension(name).as_str() {
        "arrow" | "feather" => Some("it is Arrow, so save it as Parquet or JSON Lines"),
        "xlsx" | "xls" | "ods" | "numbers" => Some("it is a spreadsheet, so save it as CSV"),
        "zip" | "bz2" | "xz" | "zst" | "7z" | "rar" | "tar" | "tgz" => Some("it is an archive, so unpack it"),
        _ => None,
    }
}

/// Hands over the records of a file that is written as text. If it is running text, returns false with nothing taken.
pub(super) fn read_text(
    text: &mut Lookahead<impl Read>,
    format: DataFormat,
    wanted: &dyn Wanted,
    visit: VisitRecord,
) -> Result<bool> {
    let extension = extension(text.name());
    match if format == DataFormat::Auto { format_of(&extension) } else { format } {
        DataFormat::Text => return Ok(false),
        DataFormat::Json => json::read(text, visit)?,
        DataFormat::Auto if json::starts_as_json(text.rest()) => json::read(text, visit)?,
        DataFormat::Csv => {
            table::read(text, table::Header::find(text.rest(), extension == "tsv", wanted), wanted, visit)?
        }
        DataFormat::Auto => {
            match table::Header::evident(text.rest(), ["", "txt"].contains(&extension.as_str()), wanted) {
                Some(header) => table::read(text, header, wanted, visit)?,
                None => return Ok(false),
            }
        }
    }
    Ok(true)
}
