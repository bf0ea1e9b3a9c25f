//! What is counted of attention's passes. Only the device has the target rows, so they are taken to be a sequence's last.

use super::attention::{Pass, TILE};
use super::matmul::pieces;
use crate::backend::{Attention, Sequence};
use std::ops::Range;

impl Attention<'_> {
    /// The positions of a sequence's queries.
    fn asking(&self, sequence: &Sequence) -> Range<usize> {
        let count = if self.target_rows.is_some() { sequence.targets } else { sequence.rows };
        sequence.positions() - count as usize..sequence.positions()
    }

    pub(super) fn values_moved(&self, pass: Pass, parts: usize, has_cache: bool) -> usize {
        let sum = |count: &dyn Fn(&Sequence) -> usize| self.sequences.list.iter().map(count).sum::<usize>();
        let seen = |it: &Sequence| (it.rows + u32::from(has_cache) * it.cached) as usize;
        let queries = sum(&|sequence| self.asking(sequence).len());
        let keys = sum(&|it| seen(it).min(self.window()[0].saturating_add(it.rows as usize))) * self.shape.kv_width();
        let (wide, narrow) = (queries * self.shape.query_width(), queries * self.shape.heads);
        match pass {
            Pass::Forward => 2 * wide + narrow + keys,
            Pass::Queries => 4 * wide + 2 * narrow + keys,
            Pass::Keys => 2 * wide + 2 * narrow + (1 + parts) * keys,
        }
    }

    /// By the kernel's number of a tile: how many of the other side it visits, for one head.
    pub(super) fn walks(&self, pass: Pass) -> Vec<usize> {
        let (list, mut walks) = (&self.sequences.list, Vec::new());
        let oldest_seen = |position: usize| (position + 1).saturating_sub(self.window()[0]);
        for (index, sequence) in list.iter().enumerate() {
            let is_by_target = pass != Pass::Keys && self.target_rows.is_some();
            walks.resize(
                (if is_by_target { sequence.first_target } else { sequence.first_row }) as usize / TILE + index,
                0,
            );
            if pass == Pass::Keys {
                walks.extend((sequence.past()..sequence.positions()).step_by(TILE).map(|first| {
                    let sharers = list[index + 1..].iter().take_while(|next| next.shared as usize > first);
                    let own =
                        if self.target_rows.is_some() { self.asking(sequence) } else { first..sequence.positions() };
                    let askers = [own].into_iter().chain(sharers.map(|next| self.asking(next)));
                    askers.flat_map(|all| all.step_by(TILE)).filter(|&at| oldest_seen(at) < first + TILE).count()
                }));
                continue;
            }
            walks.extend(pieces(self.asking(sequence), TILE).map(|queries| {
                let (oldest, mut end) = (oldest_seen(queries.start), queries.end);
                let visits = list[..=index].iter().rev().map_while(|holder| {
                    let (start, own_end) = (holder.shared as usize, end);
                    end = end.min(start);
                    let first = start + oldest.saturating_sub(start) / TILE * TILE;
                    (own_end > oldest).then(|| own_end.saturating_sub(first).div_ceil(TILE))
                });
                visits.sum::<usize>()
            }));
        }
        walks
    }
}
