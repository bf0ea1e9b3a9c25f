//! Which rows of a batch see which.

use crate::error::{Error, Result};
use crate::view::pieces;
use std::ops::Range;

/// The most queries in a tile, which is a whole number of any kernel's panels; and the most keys.
pub(super) const QUERY_TILE: usize = 64;
pub(super) const KEY_TILE: usize = 96;

/// A limit on how far back a query sees. A cache for it is a ring: new keys replace those that no query can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    keys: usize,
    ring: usize,
}

impl Window {
    /// Of so many `keys`, a query's own included, for a cache that is given at most `new_rows` of a sequence at once.
    pub fn new(keys: usize, new_rows: usize) -> Self {
        // No tile of keys runs past the end of the ring, here or on a GPU, whose tiles divide this one.
        Self { keys, ring: (keys + new_rows).next_multiple_of(KEY_TILE) }
    }

    /// The most that a query sees.
    pub fn keys(self) -> usize {
        self.keys
    }

    /// The rows of a cache after which a sequence begins again at its first.
    pub fn ring(self) -> usize {
        self.ring
    }

    /// The position of the oldest key that a query sees.
    pub fn oldest_seen_from(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.keys)
    }
}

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
    /// The same, in a cache for a [`Window`].
    pub ring_row: u32,
    /// Its part of the batch's target rows.
    pub first_target: u32,
    pub targets: u32,
}

impl Sequence {
    /// Its rows in the batch.
    pub fn own_rows(&self) -> Range<usize> {
        self.first_row as usize..self.first_row as usize + self.rows as usize
    }

    /// Where a cache has the key of its own `nth` token, cached or new.
    pub fn in_cache(&self, nth: usize, window: Option<Window>) -> usize {
        window.map_or(self.cache_row as usize + nth, |window| self.ring_row as usize + nth % window.ring)
    }

    /// Where the keys of its rows go.
    pub fn new_cache_rows(self, window: Option<Window>) -> impl Iterator<Item = usize> {
        (0..self.rows as usize).map(move |row| self.in_cache(self.cached as usize + row, window))
    }

    fn fits_in(&self, cache_rows: usize, window: Option<Window>) -> bool {
        let (tokens, ring) = (self.cached as usize + self.rows as usize, window.map_or(usize::MAX, Window::ring));
        let needed = tokens.min(window.map_or(tokens, |window| window.keys + self.rows as usize));
        // What it shares, a ring may have lost.
        (window.is_none() || self.shared == 0)
            && needed <= ring
            && self.in_cache(0, window) + tokens.min(ring) <= cache_rows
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
    pub fn check(&self, cache_rows: Option<usize>, window: Option<Window>) -> Result<()> {
        let (mut row, mut target, mut positions, mut holds) = (0, 0, 0, true);
        for sequence in self.sequences {
            holds &= sequence.first_row as usize == row && sequence.shared as usize <= positions;
            holds &= cache_rows.map_or(sequence.cached == 0, |rows| sequence.fits_in(rows, window));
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

    /// The keys that some of a sequence's `queries` see, in the cache or among the rows. The first comes after none of
    /// them. A window only shortens tiles or leaves them out, so a query's sums do not depend on those beside it.
    pub(super) fn key_tiles(
        self,
        index: usize,
        queries: &Tile,
        in_cache: bool,
        window: Option<Window>,
    ) -> impl Iterator<Item = Tile> + 'a {
        // The positions from `end` on are covered, or hidden.
        let mut end = queries.position + queries.rows.len();
        let oldest = window.map_or(0, |window| window.oldest_seen_from(queries.position));
        let spans = self.sequences[..=index].iter().rev().map_while(move |sequence| {
            let start = sequence.shared as usize;
            let span = (end > oldest).then_some((sequence, oldest.saturating_sub(start), end.saturating_sub(start)));
            end = end.min(start);
            span
        });
        spans.flat_map(move |(sequence, first, len)| {
            pieces(first / KEY_TILE * KEY_TILE..len, KEY_TILE).map(move |at| {
                let nth = at.start.max(first);
                let row = if in_cache { sequence.in_cache(nth, window) } else { sequence.first_row as usize + nth };
                Tile { rows: row..row + at.end - nth, position: sequence.shared as usize + nth }
            })
        })
    }
}
