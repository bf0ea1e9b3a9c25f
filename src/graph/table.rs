//! How an edge list is laid out, found from its first lines: its `header`, and the columns of an edge's two ends.

use super::ends::{self, Rows};
use super::fields::{MOST_COLUMNS, first_separator, number, split, unquoted};
use super::header;
use super::names::Name;
use crate::Result;
use crate::error::{ensure, error};
use crate::progress::listed;

const REMEDY: &str = "name the two ends with --columns A,B";

pub(super) struct Table {
    /// Unless each line goes by its own.
    separator: Option<char>,
    ends: [usize; 2],
    /// Gephi's `Type`, which says of each edge whether it is directed.
    direction: Option<usize>,
    /// The lines of the title and the header.
    pub lines_above: usize,
    pub columns: Columns,
}

/// Which columns a file's edges were read from.
#[derive(Clone)]
pub(crate) struct Columns {
    /// As the header has them, or else their numbers from 1.
    pub names: [String; 2],
    /// Why they may be the wrong ones.
    pub doubt: Option<String>,
}

/// The header's separator, if it splits every row into as many fields, or one more.
fn shared_separator(header: &str, lines: &[&str]) -> Option<char> {
    let separator = Some(header::separator(header)?);
    let named = split(header, separator).count();
    // Tabs that only align columns leave empty fields.
    let has_one_more = |line: &&str| split(line, separator).filter(|field| !field.is_empty()).count() == named + 1;
    separator
        .filter(|_| lines.iter().all(|line| split(line, separator).count() == named) || lines.iter().all(has_one_more))
}

/// Of rows with one field more than their header: whether that is their first, and whether it could be another.
/// R's `write.table` gives the names of the rows no place in the header, and pandas a blank.
fn has_row_names(header: &str, rows: &Rows) -> (bool, bool) {
    let is_quoted = rows.first_is_quoted_alone() || (0..3).all(|column| rows.is_quoted(column));
    let has_three = (0..3).all(|column| rows.holds_ids(column));
    let is_spaced = matches!(header::separator(header), None | Some('\t'));
    let has_blank = header.starts_with(' ') && !header.starts_with("  ");
    let is_certain = is_quoted || !rows.holds_ids(0);
    (is_certain || (has_three && is_spaced && (has_blank || rows.counts_rows(0))), has_three && !is_certain)
}

impl Table {
    /// `lines` are the file's first that are neither blank nor comments, and `comment` the last comment before them.
    /// `chosen` are the user's own two columns.
    pub fn find(lines: &[&str], comment: &str, chosen: Option<[&str; 2]>) -> Result<Self> {
        let lines_above = header::find(lines).map_or(0, |place| place + 1);
        let (above, lines) = lines.split_at(lines_above);
        let header = above.last().copied().or(Some(comment).filter(|_| header::is_commented_out(comment, lines)));
        let separator = header.and_then(|header| shared_separator(header, lines));
        let row = |line| split(line, separator.or_else(|| first_separator(line))).take(MOST_COLUMNS).collect();
        let rows = Rows(lines.iter().copied().map(row).collect());

        let mut texts = header.map(header::fields).unwrap_or_default();
        // One word, or more words than there are columns, is a title.
        if texts.len() < 2 || (header.and_then(header::separator).is_none() && texts.len() > rows.width()) {
            texts.clear();
        }
        let is_short = rows.width() == texts.len() + 1 && texts.first().is_some_and(|first| !first.is_empty());
        let (shifts, may_shift) =
            header.filter(|_| is_short).map_or((false, false), |header| has_row_names(header, &rows));
        texts.splice(..0, shifts.then_some(""));

        let (ends, doubt) = match chosen {
            Some(chosen) => (chosen_ends(chosen, &texts, rows.width())?, None),
            None if texts.is_empty() => {
                let (ends, doubt) = ends::unnamed(&rows);
                let is_of_pandas = lines.first().is_some_and(|first| ["0,1", "0,1,2"].contains(&first.trim()));
                let header = "the first row is ambiguous: it is read as an edge, so remove it if it is the header that pandas writes";
                (ends, doubt.or(is_of_pandas.then_some(header)).map(str::to_owned))
            }
            None => {
                let (ends, is_sure) = ends::named(&texts.iter().copied().map(Name::new).collect::<Vec<_>>(), &rows);
                let ambiguity = format!("the columns {} are ambiguous", quoted(&texts));
                ensure!(is_sure || ends.iter().all(|&end| rows.holds_ids(end)), Input, "{ambiguity}; {REMEDY}");
                let shift =
                    may_shift.then(|| "the rows have one field more than the header, which is ambiguous".to_owned());
                (ends, if is_sure { shift } else { Some(ambiguity) })
            }
        };
        let name = |column: usize| {
            texts.get(column).filter(|text| !text.is_empty()).map_or((column + 1).to_string(), |&text| text.to_owned())
        };
        let columns =
            Columns { names: ends.map(name), doubt: doubt.map(|doubt| format!("{doubt}; if need be, {REMEDY}")) };
        let says_direction =
            |&column: &usize| rows.0.iter().any(|row| row.get(column).and_then(|text| is_undirected(text)).is_some());
        let direction = texts.iter().position(|text| text.eq_ignore_ascii_case("type")).filter(says_direction);
        Ok(Self { separator, ends, direction, lines_above, columns })
    }

    /// A row's two ends, and whether it says that its edge goes both ways.
    pub fn edge(&self, line: &str) -> Result<(u64, u64, bool)> {
        let separator = self.separator.or_else(|| first_separator(line));
        let field = |column| split(line, separator).nth(column);
        let (from, to) =
            (number(field(self.ends[0]), "the first vertex")?, number(field(self.ends[1]), "the second vertex")?);
        let direction = self.direction.and_then(field).filter(|text| !unquoted(text).is_empty());
        let both_ways = direction.map_or(Ok(false), |text| {
            let is_mutual = unquoted(text).eq_ignore_ascii_case("mutual").then_some(true);
            is_undirected(text)
                .or(is_mutual)
                .ok_or_else(|| error!(Input, "the type {} is neither Directed nor Undirected", quoted(&[text])))
        });
        Ok((from, to, both_ways?))
    }
}

fn is_undirected(direction: &str) -> Option<bool> {
    ["directed", "undirected"]
        .iter()
        .position(|word| unquoted(direction).eq_ignore_ascii_case(word))
        .map(|place| place == 1)
}

fn quoted(texts: &[&str]) -> String {
    listed(texts.iter().map(|text| format!("`{}`", &text[..text.floor_char_boundary(40)])))
}

/// Each is a name in the header or, failing that, a number from 1.
fn chosen_ends(chosen: [&str; 2], texts: &[&str], width: usize) -> Result<[usize; 2]> {
    let width = width.max(texts.len());
    let [source, target] = chosen.map(str::trim).map(|wanted| {
        let named = texts.iter().position(|text| *text == wanted);
        let named = named.or_else(|| texts.iter().position(|text| text.to_lowercase() == wanted.to_lowercase()));
        named.or_else(|| wanted.parse::<usize>().ok()?.checked_sub(1).filter(|&column| column < width)).ok_or_else(
            || {
                let names = if texts.is_empty() { String::new() } else { format!("{}, or ", quoted(texts)) };
                error!(Usage, "--columns: there is no column `{wanted}`; there are {names}numbers from 1 to {width}")
            },
        )
    });
    let ends = [source?, target?];
    ensure!(ends[0] != ends[1], Usage, "--columns names one column twice");
    Ok(ends)
}
