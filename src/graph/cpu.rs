//! The searches on the CPU. Each returns every stored vertex's depth and parent.

use super::csr::Csr;
use super::{Graph, UNREACHED};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use tilegrad_native::internal::prefetch_value;

/// The definition.
pub(super) fn serial(graph: &Csr, source: u32) -> [Vec<u32>; 2] {
    let [mut depths, mut parents] = [(); 2].map(|()| vec![UNREACHED; graph.offsets.len() - 1]);
    (depths[source as usize], parents[source as usize]) = (0, source);
    let mut queue = std::collections::VecDeque::from([source]);
    while let Some(from) = queue.pop_front() {
        for &to in graph.of(from) {
            if depths[to as usize] == UNREACHED {
                (depths[to as usize], parents[to as usize]) = (depths[from as usize] + 1, from);
                queue.push_back(to);
            }
        }
    }
    [depths, parents]
}

/// Arcs in a level that repay waking other threads.
const PARALLEL_ARCS: usize = 1 << 14;
/// Arcs in a level that also repay claiming with atomics, which pass the bitmap from core to core.
const SHARED_CLAIM_ARCS: usize = 1 << 18;

/// Vertices that are found before another thread is given them to record.
const BACKLOG: usize = 1 << 15;
/// How many vertices ahead in a frontier their arcs are asked for; and twice as far, where those lie.
const AHEAD: usize = 8;

/// What the levels on one thread have found. In a long, thin frontier each vertex has a page of its own in every array.
/// Writing one array at a time, for many levels, keeps the pages in use few enough for the processor to remember.
#[derive(Default)]
struct Backlog {
    /// Each vertex with its parent, up to `len`.
    found: Vec<[u32; 2]>,
    len: usize,
    /// Each level's part of those, and its depth.
    levels: Vec<(Range<usize>, u32)>,
}

impl Backlog {
    fn record(self, depths: &[AtomicU32], parents: &[AtomicU32]) {
        self.found[..self.len].iter().for_each(|&[vertex, parent]| parents[vertex as usize].store(parent, Relaxed));
        for (part, depth) in self.levels {
            self.found[part].iter().for_each(|&[vertex, _]| depths[vertex as usize].store(depth, Relaxed));
        }
    }
}

struct Levels<'a> {
    graph: &'a Graph,
    /// A bit for each vertex. It is the only thing that is read at random, and is small enough to stay in cache.
    reached: Vec<AtomicU64>,
    depths: &'a [AtomicU32],
    parents: &'a [AtomicU32],
    /// Of the vertices being found.
    depth: u32,
}

/// Direction-optimising search (Beamer, Asanović and Patterson, 2012). While the frontier is small it follows
/// the frontier's arcs. While it is large, each unreached vertex looks for one reached neighbour, and stops there.
pub(super) fn direction_optimising(graph: &Graph, source: u32) -> [Vec<u32>; 2] {
    let (count, outgoing) = (graph.stored(), &graph.outgoing);
    let unreached = || Vec::from_iter((0..count).map(|_| AtomicU32::new(UNREACHED)));
    let (depths, parents) = rayon::join(unreached, unreached);
    let mut levels = Levels {
        graph,
        reached: (0..count.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
        depths: &depths,
        parents: &parents,
        depth: 0,
    };
    levels.reached[source as usize / 64].store(1 << (source % 64), Relaxed);
    levels.record(source, source);

    let (mut frontier, mut backlog, mut unexplored) = (vec![source], Backlog::default(), outgoing.ends.len());
    rayon::in_place_scope(|helpers| {
        while !frontier.is_empty() {
            levels.depth += 1;
            // A frontier that cannot be large is not worth counting.
            let may_be_large = frontier.len().saturating_mul(outgoing.largest_degree as usize) >= PARALLEL_ARCS;
            let arcs = if may_be_large { frontier.iter().map(|&vertex| outgoing.of(vertex).len()).sum() } else { 0 };
            if arcs >= PARALLEL_ARCS && arcs > unexplored / 15 {
                frontier = levels.bottom_up(frontier.len());
            } else if arcs < SHARED_CLAIM_ARCS {
                levels.top_down_alone(&mut frontier, &mut backlog);
            } else {
                let parts = frontier.par_chunks(frontier.len().div_ceil(64));
                frontier = parts.map(|part| levels.top_down_shared(part)).collect::<Vec<_>>().concat();
            }
            unexplored -= arcs;
            if backlog.len >= BACKLOG || frontier.is_empty() {
                let (full, depths, parents) = (std::mem::take(&mut backlog), levels.depths, levels.parents);
                helpers.spawn(move |_| full.record(depths, parents));
            }
        }
    });
    [depths, parents].map(|values| values.into_iter().map(AtomicU32::into_inner).collect())
}

impl Levels<'_> {
    #[inline]
    fn record(&self, vertex: u32, parent: u32) {
        self.depths[vertex as usize].store(self.depth, Relaxed);
        self.parents[vertex as usize].store(parent, Relaxed);
    }

    /// One level on this thread. Whether an arc finds a vertex cannot be predicted, so nothing branches on it:
    /// every arc is written to `found`, and only a new vertex keeps its place.
    #[inline(never)]
    fn top_down_alone(&mut self, frontier: &mut Vec<u32>, backlog: &mut Backlog) {
        let (Csr { offsets, ends, .. }, reached) = (&self.graph.outgoing, &mut self.reached[..]);
        let (offsets, ends, found, mut len) = (&offsets[..], &ends[..], &mut backlog.found, backlog.len);
        let arcs_of = |vertex: u32| offsets[vertex as usize] as usize..offsets[vertex as usize + 1] as usize;
        for (index, &from) in frontier.iter().enumerate() {
            if let Some(&[sooner, .., later]) = frontier.get(index + AHEAD..index + 2 * AHEAD) {
                prefetch_value(&offsets[later as usize]);
                let arcs = &ends[arcs_of(sooner)];
                arcs.first().into_iter().for_each(prefetch_value);
                if arcs.len() > 16 {
                    arcs.iter().step_by(16).skip(1).take(7).for_each(prefetch_value);
                }
            }
            let arcs = &ends[arcs_of(from)];
            if found.len() < len + arcs.len() {
                found.resize(len + arcs.len() + BACKLOG / 4, [0; 2]);
            }
            let found = &mut found[..];
            for &to in arcs {
                let (word, bit) = (reached[to as usize / 64].get_mut(), 1 << (to % 64));
                let before = std::mem::replace(word, *word | bit);
                found[len] = [to, from];
                len += usize::from(before & bit == 0);
            }
        }
        let level = std::mem::replace(&mut backlog.len, len)..len;
        frontier.clear();
        frontier.extend(found[level.clone()].iter().map(|&[to, _]| to));
        backlog.levels.push((level, self.depth));
    }

    /// Part of a level, while other threads claim vertices too.
    fn top_down_shared(&self, frontier: &[u32]) -> Vec<u32> {
        let mut next = Vec::new();
        for &from in frontier {
            for &to in self.graph.outgoing.of(from) {
                let (word, bit) = (&self.reached[to as usize / 64], 1 << (to % 64));
                if word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Relaxed) & bit == 0 {
                    self.record(to, from);
                    next.push(to);
                }
            }
        }
        next
    }

    /// Runs levels until the frontier is small and shrinking, and returns it. A reached neighbour of an unreached
    /// vertex can only be in the frontier, so the frontier needs no bitmap of its own.
    fn bottom_up(&mut self, mut size: usize) -> Vec<u32> {
        let (count, incoming) = (self.graph.stored(), self.graph.incoming());
        let mut found = vec![0u64; self.reached.len()];
        loop {
            let is_reached = |vertex: u32| self.reached[vertex as usize / 64].load(Relaxed) >> (vertex % 64) & 1 == 1;
            found.par_iter_mut().enumerate().with_min_len(32).for_each(|(index, found)| {
                // First arcs are read in a loop of their own, with no branch on what they hold, so that their cache
                // misses overlap.
                let (mut waiting, mut firsts, mut len) = ([0; 64], [0; 64], 0);
                for vertex in
                    bits(index, !self.reached[index].load(Relaxed)).take_while(|&vertex| (vertex as usize) < count)
                {
                    let first = incoming.of(vertex).first();
                    (waiting[len], firsts[len]) = (vertex, first.copied().unwrap_or(vertex));
                    len += usize::from(first.is_some());
                }
                *found = 0;
                for (&vertex, first) in waiting[..len].iter().zip(firsts) {
                    if let Some(parent) = Some(first)
                        .filter(|&first| is_reached(first))
                        .or_else(|| incoming.of(vertex).iter().copied().find(|&from| is_reached(from)))
                    {
                        self.record(vertex, parent);
                        *found |= 1 << (vertex % 64);
                    }
                }
            });
            self.reached.iter_mut().zip(&found).for_each(|(reached, found)| *reached.get_mut() |= found);
            let before = std::mem::replace(&mut size, found.iter().map(|word| word.count_ones() as usize).sum());
            if size < before && size <= count / 18 {
                return found.iter().enumerate().flat_map(|(index, &word)| bits(index, word)).collect();
            }
            self.depth += 1;
        }
    }
}

/// The vertices whose bits are set in word number `index`.
#[inline]
fn bits(index: usize, mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let vertex = (word != 0).then(|| index as u32 * 64 + word.trailing_zeros());
        word &= word.wrapping_sub(1);
        vertex
    })
}
