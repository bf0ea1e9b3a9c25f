//! Which two columns of an edge list hold an edge's ends.

use super::fields::{unquoted, whole_number};
use super::names::Name;

/// The first rows, as fields that keep their quotes.
pub(super) struct Rows<'a>(pub Vec<Vec<&'a str>>);

impl Rows<'_> {
    pub fn width(&self) -> usize {
        let filled = |row: &Vec<&str>| row.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
        self.0.iter().map(filled).max().unwrap_or(0)
    }

    fn values(&self, column: usize) -> impl Iterator<Item = Option<u64>> {
        self.0.iter().map(move |row| whole_number(unquoted(row.get(column)?)))
    }

    /// A few bad rows do not change that; they are reported with their lines.
    pub fn holds_ids(&self, column: usize) -> bool {
        2 * self.values(column).flatten().count() >= self.0.len()
    }

    pub fn counts_rows(&self, column: usize) -> bool {
        let counts_from = |start| self.values(column).zip(start..).all(|(id, row)| id == Some(row));
        self.0.len() > 1 && (counts_from(0) || counts_from(1))
    }

    pub fn is_quoted(&self, column: usize) -> bool {
        self.0.iter().all(|row| row.get(column).is_some_and(|field| field.starts_with('"')))
    }

    /// R quotes the names of rows, and no numbers.
    pub fn first_is_quoted_alone(&self) -> bool {
        self.is_quoted(0) && !self.is_quoted(1) && self.holds_ids(1) && self.holds_ids(2)
    }
}

/// The two ends of a list with no header, and why they may be others.
pub(super) fn unnamed(rows: &Rows) -> ([usize; 2], Option<&'static str>) {
    if rows.first_is_quoted_alone() {
        return ([1, 2], Some("the first column is quoted alone, so it is taken for the names of the rows"));
    }
    let may_be_index = rows.counts_rows(0) && rows.holds_ids(1) && rows.holds_ids(2);
    ([0, 1], may_be_index.then_some("the columns are ambiguous, since the first may only number the rows"))
}

/// The two ends under a header, and whether nothing else could be meant.
pub(super) fn named(names: &[Name], rows: &Rows) -> ([usize; 2], bool) {
    let mut open: Vec<_> = (0..names.len()).collect();
    let mut leave_out = |is_no_end: &dyn Fn(usize) -> bool| {
        let rest: Vec<_> = open.iter().copied().filter(|&column| !is_no_end(column)).collect();
        if rest.len() >= 2 {
            open = rest;
        }
    };
    leave_out(&|column| names[column].is_index());
    leave_out(&|column| names[column].is_attribute());
    let ids: Vec<_> = open.iter().copied().filter(|&column| rows.holds_ids(column)).collect();

    // Where the named columns hold no ids, their rows are reported; nothing else is read in their place.
    for columns in [&ids, &open] {
        for is_named in [Name::is_end, Name::mentions_end] {
            let naming =
                |end| columns.iter().copied().filter(|&column| is_named(&names[column], end)).collect::<Vec<_>>();
            let (sources, targets) = (naming(0), naming(1));
            if let Some((&source, &target)) = sources.first().zip(targets.first()).filter(|(one, other)| one != other) {
                return ([source, target], sources.len() + targets.len() == 2);
            }
        }
    }
    let pairs: Vec<_> = ids.windows(2).filter(|pair| names[pair[0]].pairs_with(&names[pair[1]])).collect();
    if let [&[source, target]] = pairs[..] {
        return ([source, target], true);
    }

    // `id` may as well be the source itself, as in `id,parent,depth`.
    let is_index = names[open[0]].may_be_index() && !names[open[0]].is_id() && rows.counts_rows(open[0]);
    let [source, target] = if is_index && ids.len() > 2 { [open[1], open[2]] } else { [open[0], open[1]] };
    let is_reversed = names[source].mentions_end(1) || names[target].mentions_end(0);
    ([source, target], !is_reversed && ids.iter().all(|column| [source, target].contains(column)))
}
