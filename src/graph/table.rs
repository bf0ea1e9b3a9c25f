//! How an edge list is laid out, found from its first lines: its header, and the columns of an edge's two ends.

use super::fields::{first_separator, number, split, unquoted, whole_number};
use super::names::Name;
use crate::Result;
use crate::error::{ensure, error};
use crate::progress::listed;

/// Lines that a title and a header may take.
const MOST_LINES_ABOVE: usize = 20;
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

/// A header's names may hold spaces, so it has its own way to find its separator.
fn header_separator(line: &str) -> Option<char> {
    [';', '\t', ','].into_iter().find(|&separator| split(line, Some(separator)).nth(1).is_some())
}

fn header_fields(line: &str) -> Vec<&str> {
    let mut fields: Vec<_> = split(line, header_separator(line)).map(unquoted).collect();
    fields.truncate(fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1));
    fields
}

fn names_both_ends(line: &str) -> bool {
    let names: Vec<_> = header_fields(line).into_iter().map(Name::new).collect();
    let mentioning = |end| names.iter().position(|name| name.mentions_end(end));
    mentioning(0).zip(mentioning(1)).is_some_and(|(source, target)| source != target)
}

/// The place of the header among `lines`, if there is one. What comes before it is a title.
fn find_header(lines: &[&str]) -> Option<usize> {
    let numbers = |line| header_fields(line).iter().filter(|field| field.parse::<f64>().is_ok()).count();
    let is_edge =
        |line| split(line, first_separator(line)).take(2).all(|field| whole_number(unquoted(field)).is_some());
    let may_be_edge = |line| {
        let fields = header_fields(line);
        // pandas heads its index with nothing, and columns that have no names with their numbers.
        let is_of_pandas = fields.len() > 2 && fields[..3] == ["", "0", "1"];
        let starts_as_number = |field: &&str| field.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c));
        !is_of_pandas && (fields.iter().take(2).any(starts_as_number) || numbers(line) >= 2)
    };
    let top = || lines.iter().take(MOST_LINES_ABOVE).enumerate();
    let named =
        top().take_while(|(_, line)| !is_edge(line)).filter(|(_, line)| names_both_ends(line) && numbers(line) == 0);
    // Of lines that name nothing, the widest, and of those the first.
    let others = top().take_while(|(_, line)| !may_be_edge(line) || names_both_ends(line));
    let width = |line| {
        (
            header_separator(line).is_some() == header_separator(lines[lines.len() - 1]).is_some(),
            header_fields(line).len(),
        )
    };
    named.last().or_else(|| others.min_by_key(|(_, line)| std::cmp::Reverse(width(line)))).map(|(place, _)| place)
}

/// The first rows, as fields that keep their quotes.
struct Rows<'a>(Vec<Vec<&'a str>>);

impl Rows<'_> {
    fn width(&self) -> usize {
        let filled = |row: &Vec<&str>| row.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
        self.0.iter().map(filled).max().unwrap_or(0)
    }

    fn values(&self, column: usize) -> impl Iterator<Item = Option<u64>> {
        self.0.iter().map(move |row| whole_number(unquoted(row.get(column)?)))
    }

    /// A few bad rows do not change that; they are reported with their lines.
    fn holds_ids(&self, column: usize) -> bool {
        2 * self.values(column).flatten().count() >= self.0.len()
    }

    fn first_counts_rows(&self) -> bool {
        self.0.len() > 1 && [0, 1].into_iter().any(|start| self.values(0).zip(start..).all(|(id, row)| id == Some(row)))
    }

    /// R quotes the names of rows, and no numbers.
    fn first_is_quoted_alone(&self) -> bool {
        let is_quoted = |field: &&str| field.starts_with('"');
        self.0.iter().all(|row| row.len() > 2 && is_quoted(&row[0]) && !row[1..3].iter().all(is_quoted))
    }
}

impl Table {
    /// `lines` are the file's first that are neither blank nor comments, and `comment` the last comment before them.
    /// `chosen` are the user's own two columns.
    pub fn find(lines: &[&str], comment: &str, chosen: Option<[&str; 2]>) -> Result<Self> {
        let place = find_header(lines);
        let lines_above = place.map_or(0, |place| place + 1);
        let lines = (&lines[..lines_above], &lines[lines_above..]);
        // NumPy and SNAP write the header as a comment.
        let widths_agree = |line: &&str| split(line, first_separator(line)).count() == header_fields(comment).len();
        let commented = Some(comment).filter(|_| names_both_ends(comment) && lines.1.iter().all(widths_agree));
        let header = lines.0.last().copied().or(commented);

        let mut texts = header.map(header_fields).unwrap_or_default();
        let separator = header.and_then(|header| {
            let separator = Some(header_separator(header)?);
            let named = split(header, separator).count();
            let all_have = |count| lines.1.iter().all(|line| split(line, separator).count() == count);
            separator.filter(|_| all_have(named) || all_have(named + 1))
        });
        let rows = Rows(
            lines.1.iter().map(|line| split(line, separator.or_else(|| first_separator(line))).collect()).collect(),
        );
        // R's header has no place for the names of the rows.
        let is_short =
            header.is_some() && rows.width() == texts.len() + 1 && !Name::new(texts.first().unwrap_or(&"")).is_index();
        let may_count = rows.first_counts_rows() && rows.holds_ids(1) && rows.holds_ids(2);
        let has_row_names = rows.first_is_quoted_alone() || !rows.holds_ids(0) || may_count;
        if is_short && has_row_names {
            texts.insert(0, "");
        }

        let names: Vec<_> = texts.iter().copied().map(Name::new).collect();
        let (ends, doubt) = match chosen {
            Some(chosen) => (chosen_ends(chosen, &texts, rows.width())?, None),
            None if header.is_none() => unheaded_ends(&rows),
            None => {
                let (ends, is_sure) = headed_ends(&names, &rows)
                    .ok_or_else(|| error!(Input, "the columns {} are ambiguous; {REMEDY}", quoted(&texts)))?;
                let is_guess = is_short && !rows.first_is_quoted_alone() && (0..3).all(|column| rows.holds_ids(column));
                let doubt = match is_sure {
                    false => Some(format!("the columns {} are ambiguous", quoted(&texts))),
                    true => {
                        is_guess.then(|| "the rows have one field more than the header, which is ambiguous".to_owned())
                    }
                };
                (ends, doubt)
            }
        };
        let name = |column: usize| {
            texts.get(column).filter(|text| !text.is_empty()).map_or((column + 1).to_string(), |&text| text.to_owned())
        };
        let columns =
            Columns { names: ends.map(name), doubt: doubt.map(|doubt| format!("{doubt}; if need be, {REMEDY}")) };
        let direction = texts.iter().position(|text| text.eq_ignore_ascii_case("type"));
        Ok(Self { separator, ends, direction, lines_above, columns })
    }

    /// A row's two ends, and whether it says that its edge goes both ways.
    pub fn edge(&self, line: &str) -> Result<(u64, u64, bool)> {
        let separator = self.separator.or_else(|| first_separator(line));
        let field = |column| split(line, separator).nth(column);
        let says = |text: &str| ["undirected", "mutual"].iter().any(|word| unquoted(text).eq_ignore_ascii_case(word));
        let (from, to) =
            (number(field(self.ends[0]), "the first vertex")?, number(field(self.ends[1]), "the second vertex")?);
        Ok((from, to, self.direction.and_then(field).is_some_and(says)))
    }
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

fn unheaded_ends(rows: &Rows) -> ([usize; 2], Option<String>) {
    let has_three = rows.width() > 2 && rows.holds_ids(1) && rows.holds_ids(2);
    match has_three && rows.first_is_quoted_alone() {
        true => ([1, 2], Some("the first column is quoted alone, so it is taken for the names of the rows".to_owned())),
        false => {
            let doubt = || "the columns are ambiguous, since the first may only number the rows".to_owned();
            ([0, 1], (has_three && rows.first_counts_rows()).then(doubt))
        }
    }
}

/// The two ends, and whether nothing else could be meant. `None` if the signs contradict one another.
fn headed_ends(names: &[Name], rows: &Rows) -> Option<([usize; 2], bool)> {
    let width = if names.len() < 2 { rows.width() } else { names.len() };
    let mut open: Vec<_> = (0..width).collect();
    let mut leave_out = |is_no_end: &dyn Fn(usize) -> bool| {
        let rest: Vec<_> = open.iter().copied().filter(|&column| !is_no_end(column)).collect();
        if rest.len() >= 2 {
            open = rest;
        }
    };
    if names.len() < 2 {
        return Some(([0, 1], width <= 2));
    }
    let mentions = |column: usize| (0..2).any(|end| names[column].mentions_end(end));
    leave_out(&|column| names[column].is_index());
    leave_out(&|column| names[column].is_attribute());
    let first_two = [open[0], open[1]];
    let ids: Vec<_> = open.iter().copied().filter(|&column| rows.holds_ids(column)).collect();

    // Where the named columns hold no ids, their rows are reported; nothing else is read in their place.
    for (columns, is_named) in [&ids, &open]
        .into_iter()
        .flat_map(|columns| [(columns, Name::is_end as fn(&Name, usize) -> bool), (columns, Name::mentions_end)])
    {
        let [sources, targets] =
            [0, 1].map(|end| Vec::from_iter(columns.iter().copied().filter(|&column| is_named(&names[column], end))));
        match (&sources[..], &targets[..]) {
            (&[source], &[target]) if source != target => return Some(([source, target], true)),
            (&[source, ..], &[target, ..]) if source != target => {
                return ([source, target] == first_two).then_some((first_two, false));
            }
            _ => {}
        }
    }
    let pairs: Vec<_> = ids.windows(2).filter(|pair| names[pair[0]].pairs_with(&names[pair[1]])).collect();
    if let [&[source, target]] = pairs[..] {
        return Some(([source, target], true));
    }

    let is_sure = ids.iter().all(|column| first_two.contains(column));
    let is_reversed = names[first_two[0]].mentions_end(1) || names[first_two[1]].mentions_end(0);
    let names_another = ids.iter().any(|&column| mentions(column) && !first_two.contains(&column));
    let may_be_index = !is_sure && first_two[0] == 0 && (rows.first_counts_rows() || !rows.holds_ids(0));
    (!is_reversed && !names_another && !may_be_index).then_some((first_two, is_sure))
}
