//! Which rows of a batch see which.

use crate::error::{Error, Result};
use crate::view::pieces;
use std::ops::Range;

/// The most queries in a tile, which is a whole number of any kernel's panels; and the most keys.
pub(super) const QUERY_TILE: usize = 64;
pub(super) const KEY_TILE: usize = 96;

/// One text of a batch. Its positions are, in order: `shared` with the sequence before it, `cached` by earlier
/// batches, and its own `rows`.
///
/// A sequence shares all kinds of positions of the one before it, so prefixes nest: texts in sorted order form a tree,
/// in which each token has one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Sequence {
    pub first_row: u32,
    pub rows: u32,
    pub shared: u32,
    pub cached: u32,
    /// Where its cached keys start, if there is a cache. Those of its rows are stored after them.
    pub cache_row: u32,
    /// Its part of the batch's target rows.
    pub first_target: u32,
    pub targets: u32,
}

impl Sequence {
    /// Its rows in the batch.
    pub fn own_rows(&self) -> Range<usize> {
        self.first_row as usize..self.first_row as usize + self.rows as usize
    }

    /// Where the keys of those go in a cache.
    pub fn new_cache_rows(&self) -> Range<usize> {
        let first = self.cache_row as usize + self.cached as usize;
        first..first + self.rows as usize
    }

    /// The position of its first row.
    pub fn past(&self) -> usize {
        self.shared as usize + self.cached as usize
    }

    /// Its length as a text.
    pub fn positions(&self) -> usize {
        self.past() + self.rows as usize
    }

    /// Its part of the target rows.
    pub fn own_targets(&self) -> Range<usize> {
        self.first_target as usize..self.first_target as usize + self.targets as usize
    }
}

/// The sequences of a batch, whose rows lie end to end.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Ragged<'a> {
    pub sequences: &'a [Sequence],
    /// If given, only these rows ask, and the output has a row for each. They ascend.
    pub target_rows: Option<&'a [u32]>,
}

/// Neighbouring queries, or neighbouring keys, of one sequence.
#[derive(Clone)]
pub(super) struct Tile {
    pub rows: Range<usize>,
    /// Of the first.
    pub position: usize,
}

impl Tile {
    /// How many of these keys a query sees.
    pub fn visible_from(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.position).min(self.rows.len())
    }
}

impl<'a> Ragged<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.sequences.last().map_or(0, |last| last.own_rows().end)
    }

    /// The number of those that ask.
    pub fn queries(&self) -> usize {
        self.target_rows.map_or(self.rows(), <[u32]>::len)
    }

    /// The sequences from `first` up to the next that shares nothing. If `first` shares nothing either, no others
    /// see their keys.
    pub fn family(&self, first: usize) -> Range<usize> {
        first..first + 1 + self.sequences[first + 1..].iter().take_while(|next| next.shared > 0).count()
    }

    /// Checks that the sequences divide the rows and the targets among them, and see only keys that exist.
    pub fn check(&self, cache_rows: Option<usize>) -> Result<()> {
        let (mut row, mut target, mut positions, mut holds) = (0, 0, 0, true);
        for sequence in self.sequences {
            holds &= sequence.first_row as usize == row && sequence.shared as usize <= positions;
            holds &= cache_rows.map_or(sequence.cached == 0, |rows| sequence.new_cache_rows().end <= rows);
            if let Some(target_rows) = self.target_rows {
                let ascend = |own: &[u32]| {
                    own.is_sorted_by(|a, b| a < b) && own.iter().all(|&at| sequence.own_rows().contains(&(at as usize)))
                };
                holds &= sequence.first_target as usize == target;
                holds &= target_rows.get(sequence.own_targets()).is_some_and(ascend);
            }
            (row, target, positions) = (sequence.own_rows().end, sequence.own_targets().end, sequence.positions());
        }
        if holds && self.target_rows.is_none_or(|rows| rows.len() == target) {
            Ok(())
        } else {
            Err(Error::Unsupported("the sequences do not fit their rows, their targets or their cache"))
        }
    }

    /// A sequence's queries, each tile with its rows in the output.
    pub(super) fn query_tiles(self, index: usize) -> impl Iterator<Item = (Tile, Range<usize>)> + Clone + 'a {
        let sequence = self.sequences[index];
        let own_targets = self.target_rows.map_or(&[][..], |rows| &rows[sequence.own_targets()]);
        let runs = own_targets.chunk_by(|a, b| a + 1 == *b).map(|run| run[0] as usize..run[0] as usize + run.len());
        let mut next = if self.target_rows.is_some() { sequence.first_target } else { sequence.first_row } as usize;
        let runs = runs.chain(self.target_rows.is_none().then(|| sequence.own_rows()));
        runs.flat_map(|run| pieces(run, QUERY_TILE)).map(move |rows| {
            let (position, output) =
                (sequence.past() + rows.start - sequence.first_row as usize, next..next + rows.len());
            next = output.end;
            (Tile { rows, position }, output)
        })
    }

    /// The keys that some of a sequence's `queries` see, in the cache or among the rows. They all see the first.
    pub(super) fn key_tiles(
        self,
        index: usize,
        queries: &Tile,
        in_cache: bool,
        most: usize,
    ) -> impl Iterator<Item = Tile> + 'a {
        // The positions from here on are covered, or hidden.
        let mut end = queries.position + queries.rows.len();
        let spans = self.sequences[..=index].iter().rev().map_while(move |sequence| {
            let (start, first_row) =
                (sequence.shared as usize, if in_cache { sequence.cache_row } else { sequence.first_row });
            let span = (end > 0).then_some((start, end.saturating_sub(start), first_row as usize));
            end = end.min(start);
            span
        });
        spans.flat_map(move |(position, len, row)| {
            pieces(0..len, most)
                .map(move |at| Tile { rows: row + at.start..row + at.end, position: position + at.start })
        })
    }
}
