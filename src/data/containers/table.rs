//! CSV and TSV, as spreadsheets save them: any usual separator, quoted line breaks, empty rows, and a title on top.

use super::{Container, Fields, Position, Record, VisitRecord, Wanted, is_same_name};
use crate::Result;
use crate::data::text::Lookahead;
use crate::error::{ensure, error};
use csv_core::ReadFieldResult;
use minijinja::Value;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::Read;

/// The header is looked for in so many rows, within so many bytes.
const FIRST_ROWS: usize = 20;
const FIRST_BYTES: usize = 64 << 10;

/// Which spaces after a separator are no part of the next cell. Tables that were typed have such.
#[derive(Clone, Copy)]
enum Padding {
    None,
    BeforeQuotes,
    All,
}

struct Parser {
    reader: csv_core::Reader,
    separator: u8,
    padding: Padding,
}

impl Parser {
    fn new(separator: u8, padding: Padding) -> Self {
        Self { reader: csv_core::ReaderBuilder::new().delimiter(separator).build(), separator, padding }
    }

    /// The cells of the row that starts `text`, and how many bytes were looked at.
    fn row(&mut self, text: &str) -> (Result<Vec<String>>, usize) {
        let (mut cells, mut at, mut buffer) = (Vec::new(), 0, [0; 1024]);
        self.reader.reset();
        loop {
            let unpadded = text[at..].trim_start_matches(' ');
            let is_padded = match self.padding {
                Padding::None => false,
                Padding::BeforeQuotes => unpadded.starts_with('"'),
                Padding::All => true,
            };
            if is_padded && !cells.is_empty() {
                at = text.len() - unpadded.len();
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
            let (mut parser, mut rows, mut end) = (Parser::new(separator, Padding::None), Vec::new(), 0);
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

    /// Whether its cells read as the names of columns, and not as numbers or prose.
    fn has_only_names(&self) -> bool {
        let names = || self.names.iter().filter(|name| !name.is_empty());
        let is_name = |name: &String| {
            let is_word = name.starts_with(|c: char| c.is_alphabetic() || c == '_') && name.trim() == name;
            is_word && name.len() <= 40 && !name.contains(['.', '!', '?'])
        };
        names().all(is_name) && BTreeSet::from_iter(names()).len() == names().count()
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

    /// The header, if text that is not named as a table plainly is one. With `may_be_any`, regular rows suffice.
    pub fn evident(text: &str, may_be_any: bool, wanted: &dyn Wanted) -> Option<Self> {
        let candidates = Self::candidates(text, false);
        let is_table = |rows: &&Vec<Self>| {
            let (Some(first), named) = (rows.first(), Self::naming(std::slice::from_ref(rows), wanted)) else {
                return false;
            };
            let header = named.unwrap_or(first);
            let below = || rows.iter().filter(|row| row.end > header.end);
            let unlike = below().filter(|row| row.names.len() != header.names.len()).count();
            // A page of Markdown may well start with a table.
            let is_rule = |row: &Self| row.names.iter().all(|cell| cell.trim_matches([' ', '-', ':']).is_empty());
            match (named, header.filled()) {
                _ if header.separator == b'|' && (named.is_none() || below().next().is_some_and(is_rule)) => false,
                (Some(_), 1) => below().next().is_some_and(|row| row.names[0].starts_with("[{")),
                (Some(_), _) => header.end == first.end || 2 * unlike < below().count(),
                (None, filled) => {
                    // The last row may have been cut short.
                    let is_regular = below().count() >= 2 + unlike && unlike <= usize::from(text.len() > FIRST_BYTES);
                    may_be_any && filled > 1 && is_regular && header.has_only_names()
                }
            }
        };
        candidates.iter().find(is_table).map(|_| Self::find(text, false, wanted))
    }
}

pub(super) fn read(
    text: &mut Lookahead<impl Read>,
    header: Header,
    wanted: &dyn Wanted,
    visit: VisitRecord,
) -> Result<()> {
    let is_padded = header.names.len() > 1 && header.names[1..].iter().all(|name| name.starts_with(' '));
    let padding = match header.separator {
        _ if is_padded => Padding::All,
        b'\t' => Padding::None,
        _ => Padding::BeforeQuotes,
    };
    let names: Vec<_> = header.names.iter().map(|name| name.trim().trim_matches('"')).collect();
    for (index, name) in names.iter().enumerate().filter(|(_, name)| wanted.is_used(name)) {
        let is_repeated = names[..index].iter().any(|other| is_same_name(other, name));
        ensure!(!is_repeated, Input, "{} has two columns named `{name}`; rename one", text.name());
    }
    let container = if header.separator == b'\t' { Container::Tsv } else { Container::Csv };
    let (mut parser, mut columns) =
        (Parser::new(header.separator, padding), Columns::new(&names, header.separator, wanted));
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
            let fields = cells.and_then(|cells| columns.fields(cells));
            visit(Record { container, position, fields })?;
        }
    }
}

/// Gives cells their names.
struct Columns {
    /// As far as the last that is not empty.
    names: Vec<Value>,
    separator: u8,
    header_width: usize,
    first_row_width: Option<usize>,
    /// If not, a stray separator may push out nothing but an empty cell.
    is_last_needed: bool,
}

impl Columns {
    fn new(header: &[&str], separator: u8, wanted: &dyn Wanted) -> Self {
        let named = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Self {
            names: header[..named].iter().map(|&name| Value::from(name)).collect(),
            separator,
            header_width: header.len(),
            first_row_width: None,
            is_last_needed: !wanted.suffice(&header[..named.saturating_sub(1)]),
        }
    }

    /// An empty cell is a missing value.
    fn fields(&mut self, cells: Vec<String>) -> Result<Fields> {
        let usual_width = self.header_width.max(*self.first_row_width.get_or_insert(cells.len()));
        let is_rest_blank = cells.iter().skip(self.names.len()).all(|cell| is_blank(cell));
        ensure!(
            is_rest_blank && (self.is_last_needed || cells.len() <= usual_width),
            Input,
            "this row has {} cells, and the header names {}; put quotes around a cell that holds {:?}",
            cells.len(),
            self.names.len(),
            char::from(self.separator)
        );
        let values = cells.into_iter().map(|cell| if cell.is_empty() { Value::from(()) } else { Value::from(cell) });
        Ok(Fields(self.names.iter().cloned().zip(values.chain(std::iter::repeat(Value::from(())))).collect()))
    }
}
