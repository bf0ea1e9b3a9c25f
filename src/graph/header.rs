//! Which of an edge list's first lines is its header, if any is.

use super::fields::{MOST_COLUMNS, first_separator, split, unquoted, whole_number};
use super::names::Name;

/// Lines that a title and a header may take.
const MOST_LINES_ABOVE: usize = 20;

/// A header's names may hold spaces, so its separator is the one that it has most of.
pub(super) fn separator(line: &str) -> Option<char> {
    let counts = [',', '\t', ';'].map(|separator| (separator, split(line, Some(separator)).count()));
    counts.into_iter().filter(|&(_, count)| count > 1).max_by_key(|&(_, count)| count).map(|(separator, _)| separator)
}

/// Without any that are empty at the end.
pub(super) fn fields(line: &str) -> Vec<&str> {
    let mut fields: Vec<_> = split(line, separator(line)).take(MOST_COLUMNS).map(unquoted).collect();
    fields.truncate(fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1));
    fields
}

fn names_both_ends(line: &str) -> bool {
    let names: Vec<_> = fields(line).into_iter().map(Name::new).collect();
    let mentioning = |end| names.iter().position(|name| name.mentions_end(end));
    mentioning(0).zip(mentioning(1)).is_some_and(|(source, target)| source != target)
}

fn count_numbers(line: &str) -> usize {
    fields(line).iter().filter(|field| field.parse::<f64>().is_ok()).count()
}

fn width_as_row(line: &str) -> usize {
    split(line, first_separator(line)).count()
}

/// The place of the header among `lines`. What comes before it is a title.
pub(super) fn find(lines: &[&str]) -> Option<usize> {
    let last = lines.last()?;
    // pandas heads its index with nothing, and columns that have no names with their numbers.
    let is_of_pandas = |line: &str| {
        fields(line).starts_with(&["", "0", "1"])
            || (line.starts_with(" 0 1") && width_as_row(line) + 1 == width_as_row(last))
    };
    let is_edge =
        |line| split(line, first_separator(line)).take(2).all(|field| whole_number(unquoted(field)).is_some());
    let may_be_edge = |line| {
        let starts_as_number = |field: &&str| field.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c));
        !is_of_pandas(line) && (fields(line).iter().take(2).any(starts_as_number) || count_numbers(line) >= 2)
    };
    let top = || lines.iter().copied().take(MOST_LINES_ABOVE).enumerate();
    let named = top()
        .take_while(|(_, line)| !is_edge(line))
        .filter(|(_, line)| names_both_ends(line) && count_numbers(line) == 0);
    // Of lines that name nothing: one that is separated as the rows are, then the widest, then the first.
    let others = top().take_while(|(_, line)| !may_be_edge(line) || names_both_ends(line));
    let fitness =
        |line| std::cmp::Reverse((separator(line).is_some() == separator(last).is_some(), fields(line).len()));
    named.last().or_else(|| others.min_by_key(|(_, line)| fitness(line))).map(|(place, _)| place)
}

/// Whether a comment is a header, as NumPy and SNAP write one, rather than prose: each word must be a known name.
pub(super) fn is_commented_out(comment: &str, rows: &[&str]) -> bool {
    let texts = fields(comment);
    let names: Vec<_> = texts.iter().copied().map(Name::new).collect();
    let is_other = |name: &&Name| name.is_attribute() || name.may_be_index();
    let ends: Vec<_> = names.iter().filter(|name| !is_other(name)).collect();
    let are_ends = |one: &Name, two: &Name| (one.is_end(0) && two.is_end(1)) || one.pairs_with(two);
    matches!(ends[..], [one, two] if are_ends(one, two) || are_ends(two, one))
        && rows.iter().all(|row| width_as_row(row) == texts.len())
}
