//! Breadth-first search, on the CPU or a GPU.
//!
//! ```
//! use tilegrad::graph::Graph;
//! use tilegrad::{Device, block_on};
//!
//! let graph = Graph::from_edges(&[(10, 20), (20, 30), (10, 40)], false)?;
//! let mut searcher = graph.searcher(&Device::cpu()?)?;
//! let search = block_on(searcher.search(10))?;
//! assert_eq!(search.path_to(30), Some(vec![10, 20, 30]));
//! # Ok::<(), tilegrad::Error>(())
//! ```
//!
//! Vertices are always named by their own ids, as the file or the caller gave them.

mod cpu;
mod csr;
mod ends;
mod fields;
mod generate;
#[cfg(feature = "gpu")]
mod gpu;
mod header;
mod names;
mod read;
mod search;
mod table;

pub use search::{Search, Searcher};

use crate::Result;
use crate::error::{ensure, error};
use csr::Csr;
use rayon::prelude::*;
use std::ops::RangeInclusive;

/// Vertices and arcs are counted in 32 bits.
const MAX_COUNT: u64 = 4_000_000_000;
/// The depth, and the parent, of a vertex that a search has not reached.
const UNREACHED: u32 = u32::MAX;

/// A graph in compressed sparse rows. Repeated arcs and self-loops are kept.
pub struct Graph {
    outgoing: Csr,
    /// `None` if the graph is undirected, and so its own reverse.
    incoming: Option<Csr>,
    /// The id of each stored vertex, in order. `None` if they are the declared ones.
    ids: Option<Vec<u64>>,
    /// Ids that are vertices even if no arc touches them. Those need not be stored.
    declared: Option<RangeInclusive<u64>>,
}

impl Graph {
    /// The vertices are the ids that occur. If `undirected`, each edge is an arc in both directions.
    pub fn from_edges(edges: &[(u64, u64)], undirected: bool) -> Result<Self> {
        Self::from_ids(edges, None, undirected)
    }

    /// Memory goes by the number of edges, never by the size of an id.
    fn from_ids(edges: &[(u64, u64)], declared: Option<RangeInclusive<u64>>, undirected: bool) -> Result<Self> {
        let (ends, room) = (|| edges.par_iter().flat_map_iter(|&(from, to)| [from, to]), 4 * edges.len() as u64 + 1024);
        let numbered = |index: &(dyn Fn(u64) -> u32 + Sync)| {
            edges.par_iter().map(|&(from, to)| [index(from), index(to)]).collect::<Vec<_>>()
        };
        let (least, largest) = declared
            .clone()
            .map_or_else(|| (ends().min().unwrap_or(0), ends().max().unwrap_or(0)), RangeInclusive::into_inner);
        let span = largest.saturating_sub(least);
        if declared.is_some() && span < room {
            let graph =
                Self::numbered(span + u64::from(least <= largest), &numbered(&|id| (id - least) as u32), undirected)?;
            return Ok(Self { declared, ..graph });
        }
        let (ids, arcs) = if span < room {
            let mut table = vec![UNREACHED; span as usize + 1];
            edges.iter().for_each(|&(from, to)| [from, to].into_iter().for_each(|id| table[(id - least) as usize] = 0));
            let ids: Vec<_> = (least..=largest).filter(|id| table[(id - least) as usize] == 0).collect();
            (0..).zip(&ids).for_each(|(index, id)| table[(id - least) as usize] = index);
            (ids, numbered(&|id| table[(id - least) as usize]))
        } else {
            let mut ids: Vec<_> = ends().collect();
            ids.par_sort_unstable();
            ids.dedup();
            ids.shrink_to_fit();
            let arcs = numbered(&|id| ids.partition_point(|&other| other < id) as u32);
            (ids, arcs)
        };
        Ok(Self { declared, ..Self::numbered(ids.len() as u64, &arcs, undirected)? }.with_ids(ids))
    }

    fn with_ids(self, ids: Vec<u64>) -> Self {
        Self { ids: Some(ids), ..self }
    }

    /// With vertices numbered from 0.
    fn numbered(vertices: u64, edges: &[[u32; 2]], undirected: bool) -> Result<Self> {
        check_size(vertices, edges.len() as u64, undirected)?;
        let build = |forward, backward| Csr::new(vertices as usize, edges, forward, backward);
        Ok(Self {
            outgoing: build(true, undirected),
            incoming: (!undirected).then(|| build(false, true)),
            ids: None,
            declared: vertices.checked_sub(1).map(|last| 0..=last),
        })
    }

    /// The number of vertices.
    pub fn vertices(&self) -> u64 {
        self.declared
            .as_ref()
            .filter(|ids| !ids.is_empty())
            .map_or(self.stored() as u64, |ids| (ids.end() - ids.start()).saturating_add(1))
    }

    /// The number of arcs. An undirected edge is two, unless it is a self-loop.
    pub fn arcs(&self) -> u64 {
        self.outgoing.ends.len() as u64
    }

    /// Each arc's two ends.
    pub fn each_arc(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        (0..self.stored() as u32)
            .flat_map(move |from| self.outgoing.of(from).iter().map(move |&to| (self.id(from), self.id(to))))
    }

    fn stored(&self) -> usize {
        self.outgoing.offsets.len() - 1
    }

    fn incoming(&self) -> &Csr {
        self.incoming.as_ref().unwrap_or(&self.outgoing)
    }

    fn id(&self, index: u32) -> u64 {
        self.ids.as_ref().map_or_else(
            || self.declared.as_ref().map_or(0, |ids| *ids.start()) + u64::from(index),
            |ids| ids[index as usize],
        )
    }

    /// Where a vertex is stored: nowhere, for some that no arc touches.
    pub(crate) fn index(&self, id: u64) -> Result<Option<u32>> {
        let declared = self.declared.as_ref().filter(|ids| ids.contains(&id));
        let index = self
            .ids
            .as_ref()
            .map_or(declared.map(|ids| (id - ids.start()) as usize), |ids| ids.binary_search(&id).ok());
        if index.is_none() && declared.is_none() {
            let range = self
                .declared
                .clone()
                .or_else(|| self.ids.as_ref().and_then(|ids| Some(*ids.first()?..=*ids.last()?)))
                .filter(|ids| !ids.is_empty());
            return Err(error!(
                Input,
                "the graph has no vertex {id}; {}",
                range.map_or("it is empty".to_owned(), |ids| format!(
                    "its ids are between {} and {}",
                    ids.start(),
                    ids.end()
                ))
            ));
        }
        Ok(index.map(|index| index as u32))
    }

    /// Seeded vertices that have an arc to follow.
    pub(crate) fn random_sources(&self, count: usize) -> Vec<u64> {
        let candidates: Vec<_> =
            (0..self.stored() as u32).filter(|&index| !self.outgoing.of(index).is_empty()).collect();
        (0..count as u64)
            .filter_map(|draw| {
                Some(self.id(candidates[crate::mix(&[draw]).checked_rem(candidates.len() as u64)? as usize]))
            })
            .collect()
    }
}

fn check_size(vertices: u64, edges: u64, undirected: bool) -> Result<()> {
    let arcs = edges.saturating_mul(1 + u64::from(undirected));
    ensure!(
        vertices.max(arcs) <= MAX_COUNT,
        Input,
        "a graph may have {MAX_COUNT} vertices and as many arcs, and this has {vertices} and {arcs}"
    );
    let needed = 24 * (vertices + arcs);
    let fits = needed < 1 << 28 || crate::backend::free_system_memory().is_none_or(|free| needed <= free);
    ensure!(fits, Memory, "building this graph needs about {}, more than is free", indicatif::HumanBytes(needed));
    Ok(())
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({} vertices, {} arcs)", self.vertices(), self.arcs())
    }
}
