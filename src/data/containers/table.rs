//! CSV and TSV, as spreadsheets save them: any usual separator, quoted line breaks, empty rows, and a title on top.

use super::{Container, Fields, Position, Record, VisitRecord, Wanted, is_same_name};
use crate::Result;
use crate::data::text::Lookahead;
use crate::error::{ensure, error};
use csv_core::ReadFieldResult;
use minijinja::Value;
use std::cmp::Reverse;
use std::io::Read;

/// The header is looked for in so many rows, within so many bytes.
const FIRST_ROWS: usize = 20;
const FIRST_BYTES: usize = 64 << 10;

struct Parser {
    reader: csv_core::Reader,
    separator: u8,
    /// Whether spaces follow each separator, as in a table that was typed.
    is_padded: bool,
}

impl Parser {
    fn new(separator: u8, is_padded: bool) -> Self {
        Self { reader: csv_core::ReaderBuilder::new().delimiter(separator).build(), separator, is_padded }
    }

    /// The cells of the row that starts `text`, and how many bytes were looked at.
    fn row(&mut self, text: &str) -> (Result<Vec<String>>, usize) {
        let (mut cells, mut at, mut buffer) = (Vec::new(), 0, [0; 1024]);
        self.reader.reset();
        loop {
            if self.is_padded && !cells.is_empty() {
                at = text.len() - text[at..].trim_start_matches(' ').len();
            }
            let (start, mut cell) = (at, Vec::new());
            let is_last = loop {
                let (result, read, written) = self.reader.read_field(&text.as_bytes()[at..], &mut buffer);
                at += read;
                cell.extend_from_slice(&buffer[..written]);
                match result {
                    ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                    ReadFieldResult::Field { record_end } => break record_end,
                    ReadFieldResult::End => break true,
                }
            };
            let end = if is_last { '\n' } else { char::from(self.separator) };
            let written = text[start..at].strip_suffix(end).unwrap_or(&text[start..at]);
            match self.checked(String::from_utf8_lossy(&cell).into_owned(), written) {
                Some(cell) => cells.push(cell),
                None => {
                    let remedy = "a cell that starts with a quote must end with one, and double those inside";
                    return (Err(error!(Input, "the quotes of cell {} do not pair up: {remedy}", cells.len() + 1)), at);
                }
            }
            if is_last {
                return (Ok(cells), at);
            }
        }
    }

    /// The parser takes any quotes, so a stray one would swallow the rows after it. TSV is often written unquoted.
    fn checked(&self, cell: String, written: &str) -> Option<String> {
        if !written.starts_with('"') || written == format!("\"{}\"", cell.replace('"', "\"\"")) {
            return Some(cell);
        }
        let is_plain = self.separator == b'\t' && !written.contains(['\t', '\n']) && !written.contains("\\\"");
        is_plain.then(|| written.to_owned())
    }
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

fn is_between_rows(c: char) -> bool {
    c == '\n' || c == '\u{feff}'
}

/// A row that may be the header.
#[derive(Clone)]
pub(super) struct Header {
    separator: u8,
    names: Vec<String>,
    /// Where the rows below it start.
    end: usize,
}

impl Header {
    /// The first rows that are not empty, as each separator would have them.
    fn candidates(text: &str, prefers_tabs: bool) -> [Vec<Self>; 4] {
        let text = &text[..text.floor_char_boundary(FIRST_BYTES)];
        (if prefers_tabs { *b"\t,;|" } else { *b",;\t|" }).map(|separator| {
            let (mut parser, mut rows, mut end) = (Parser::new(separator, false), Vec::new(), 0);
            while rows.len() < FIRST_ROWS && end < text.len() {
                let rest = text[end..].trim_start_matches(is_between_rows);
                let (names, len) = parser.row(rest);
                let len = if names.is_ok() { len } else { rest.find('\n').unwrap_or(rest.len()) };
                end = text.len() - rest.len() + len;
                rows.extend(names.ok().map(|names| Self { separator, names, end }).filter(|row| row.filled() > 0));
            }
            rows
        })
    }

    fn filled(&self) -> usize {
        self.names.iter().filter(|name| !is_blank(name)).count()
    }

    /// The row that names most of what is wanted. Any rows above it are a title.
    fn naming<'a>(candidates: &'a [Vec<Self>], wanted: &dyn Wanted) -> Option<&'a Self> {
        let scored =
            candidates.iter().flat_map(|rows| rows.iter().enumerate().map(move |(index, row)| (&rows[..index], row)));
        let scored = scored.filter_map(|(above, row)| {
            let names: Vec<_> = row.names.iter().map(|name| name.trim_matches([' ', '"'])).collect();
            let used = names.iter().filter(|name| wanted.is_used(name)).count();
            // One word alone may be a cell's text, under a header that we do not know.
            let is_plausible = used > 1 || above.iter().all(|title| title.filled() < row.filled().max(2));
            (wanted.suffice(&names) && is_plausible).then_some((Reverse((used, row.filled())), row.end, row))
        });
        scored.min_by_key(|&(score, end, _)| (score, end)).map(|(.., row)| row)
    }

    /// The first of the largest set of rows that are equally wide.
    fn most_regular(candidates: &[Vec<Self>]) -> Option<&Self> {
        let counted = candidates.iter().flat_map(|rows| {
            let alike = move |row: &Self| rows.iter().filter(|other| other.names.len() == row.names.len()).count();
            rows.iter().filter(|row| row.filled() > 1).map(move |row| (row, alike(row)))
        });
        counted.min_by_key(|&(_, alike)| Reverse(alike)).map(|(row, _)| row)
    }

    /// The header of what is known to be a table. If it names nothing that is wanted, its records will say so.
    pub fn find(text: &str, prefers_tabs: bool, wanted: &dyn Wanted) -> Self {
        let candidates = Self::candidates(text, prefers_tabs);
        let found = Self::naming(&candidates, wanted).or_else(|| Self::most_regular(&candidates));
        found.or(candidates[0].first()).map_or(Self { separator: b',', names: Vec::new(), end: 0 }, Self::clone)
    }

    /// The header, if text that is not named as a table plainly is one. With `is_nameless`, regular rows suffice.
    pub fn evident(text: &str, is_nameless: bool, wanted: &dyn Wanted) -> Option<Self> {
        let candidates = Self::candidates(text, false);
        // Not `|`: a page of Markdown may well start with a table.
        let is_table = |rows: &&Vec<Self>| {
            let (Some(first), named) = (rows.first(), Self::naming(std::slice::from_ref(rows), wanted)) else {
                return false;
            };
            let header = named.unwrap_or(first);
            let below = || rows.iter().filter(|row| row.end > header.end);
            let unlike = below().filter(|row| row.names.len() != header.names.len()).count();
            let is_name = |name: &String| name.len() <= 40 && name.trim() == name && !name.contains(['.', '!', '?']);
            match (named, header.filled()) {
                (Some(_), 1) => below().next().is_some_and(|row| row.names[0].starts_with("[{")),
                (Some(_), _) => header.end == first.end || 2 * unlike < below().count(),
                (None, filled) => {
                    // The last row may have been cut short.
                    let is_regular = below().count() >= 2 + unlike && unlike <= usize::from(text.len() > FIRST_BYTES);
                    is_nameless && filled > 1 && is_regular && header.names.iter().all(is_name)
                }
            }
        };
        candidates[..3].iter().find(is_table).map(|_| Self::find(text, false, wanted))
    }
}

pub(super) fn read(
    text: &mut Lookahead<impl Read>,
    header: Header,
    wanted: &dyn Wanted,
    visit: VisitRecord,
) -> Result<()> {
    let is_padded = header.names.len() > 1 && header.names[1..].iter().all(|name| name.starts_with(' '));
    let names: Vec<_> = header.names.iter().map(|name| name.trim().trim_matches('"')).collect();
    for (index, name) in names.iter().enumerate().filter(|(_, name)| wanted.is_used(name)) {
        let is_repeated = names[..index].iter().any(|other| is_same_name(other, name));
        ensure!(!is_repeated, Input, "{} has two columns named `{name}`; rename one", text.name());
    }
    let container = if header.separator == b'\t' { Container::Tsv } else { Container::Csv };
    let (mut parser, keys) =
        (Parser::new(header.separator, is_padded), Vec::from_iter(names.iter().map(|&name| Value::from(name))));
    text.advance(header.end);
    loop {
        text.skip_while(is_between_rows)?;
        if text.rest().is_empty() {
            return Ok(());
        }
        let position = Position { line: Some(text.line()), row: None };
        let (cells, len) = loop {
            let (cells, len) = parser.row(text.rest());
            if len < text.rest().len() || !text.read_more()? {
                break (cells, len);
            }
        };
        match &cells {
            Ok(_) => text.advance(len),
            Err(_) => text.skip_line()?,
        }
        // Files joined with `cat` repeat their header.
        let is_header = |cells: &[String]| cells.iter().map(|cell| cell.trim()).eq(names.iter().copied());
        if !cells.as_ref().is_ok_and(|cells| cells.iter().all(|cell| is_blank(cell)) || is_header(cells)) {
            let fields = cells.and_then(|cells| fields(&keys, cells, header.separator));
            visit(Record { container, position, fields })?;
        }
    }
}

/// An empty cell is a missing value.
fn fields(names: &[Value], cells: Vec<String>, separator: u8) -> Result<Fields> {
    let named = names.iter().rposition(|name| name.as_str() != Some("")).map_or(0, |last| last + 1);
    ensure!(
        cells.iter().skip(named).all(|cell| is_blank(cell)),
        Input,
        "this row has {} cells, and the header names {named}; put quotes around a cell that holds {:?}",
        cells.len(),
        char::from(separator)
    );
    let values = cells.into_iter().map(|cell| if cell.is_empty() { Value::from(()) } else { Value::from(cell) });
    Ok(Fields(names[..named].iter().cloned().zip(values.chain(std::iter::repeat(Value::from(())))).collect()))
}
