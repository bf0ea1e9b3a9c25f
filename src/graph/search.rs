//! Running a search, and what it found.

use super::{Graph, UNREACHED, cpu};
use crate::error::ensure;
use crate::{Device, Result};
use rayon::prelude::*;

/// A graph on a device, ready for any number of searches.
pub struct Searcher<'a> {
    graph: &'a Graph,
    device: Device,
    #[cfg(feature = "gpu")]
    uploaded: Option<super::gpu::Uploaded>,
}

/// The vertices that can be reached from a source, each with its depth and a parent on a shortest path.
/// Where there are several such parents, which one is given may vary from run to run.
pub struct Search<'a> {
    graph: &'a Graph,
    source: u64,
    /// By stored vertex. Both are empty if the source is not stored.
    depths: Vec<u32>,
    parents: Vec<u32>,
}

impl Graph {
    /// Uploads the graph, if the device is a GPU.
    pub fn searcher(&self, device: &Device) -> Result<Searcher<'_>> {
        Ok(Searcher {
            graph: self,
            device: device.clone(),
            #[cfg(feature = "gpu")]
            uploaded: device.gpu.as_ref().map(|gpu| super::gpu::Uploaded::new(gpu, self)).transpose()?,
        })
    }

    /// The plain search on this thread, which defines the others.
    pub fn search_serially(&self, source: u64) -> Result<Search<'_>> {
        let [depths, parents] = self.index(source)?.map(|index| cpu::serial(&self.outgoing, index)).unwrap_or_default();
        Ok(Search { graph: self, source, depths, parents })
    }
}

impl<'a> Searcher<'a> {
    /// Fails if `source` is not a vertex.
    pub async fn search(&mut self, source: u64) -> Result<Search<'a>> {
        let graph = self.graph;
        let [depths, parents] = match (graph.index(source)?, &*self) {
            (None, _) => Default::default(),
            #[cfg(feature = "gpu")]
            (Some(index), Self { uploaded: Some(uploaded), .. }) => uploaded.search(index).await?,
            (Some(index), _) => self.device.run(|| Ok(cpu::direction_optimising(graph, index)))?,
        };
        Ok(Search { graph, source, depths, parents })
    }
}

impl Search<'_> {
    fn lookup(&self, values: &[u32], vertex: u64) -> Option<u32> {
        values.get(self.graph.index(vertex).ok()?? as usize).copied().filter(|&value| value != UNREACHED)
    }

    /// The number of arcs on a shortest path, if there is one.
    pub fn depth(&self, vertex: u64) -> Option<u32> {
        self.lookup(&self.depths, vertex).or((vertex == self.source).then_some(0))
    }

    /// The vertex before this one on a shortest path. The source has none.
    pub fn parent(&self, vertex: u64) -> Option<u64> {
        self.lookup(&self.parents, vertex).filter(|_| vertex != self.source).map(|index| self.graph.id(index))
    }

    /// A shortest path, from the source to `vertex`.
    pub fn path_to(&self, vertex: u64) -> Option<Vec<u64>> {
        let len = self.depth(vertex)? as usize + 1;
        let mut path: Vec<_> = std::iter::successors(Some(vertex), |&vertex| self.parent(vertex)).take(len).collect();
        path.reverse();
        Some(path)
    }

    /// Each vertex that was reached, in order of id, with its depth.
    pub fn depths(&self) -> impl Iterator<Item = (u64, u32)> + '_ {
        let stored = (0..)
            .zip(&self.depths)
            .filter(|&(_, &depth)| depth != UNREACHED)
            .map(|(index, &depth)| (self.graph.id(index), depth));
        stored.chain(self.depths.is_empty().then_some((self.source, 0)))
    }

    /// The number of vertices reached, the source included.
    pub fn reached(&self) -> u64 {
        self.depths().count() as u64
    }

    /// The greatest depth.
    pub fn max_depth(&self) -> u32 {
        self.depths().map(|(_, depth)| depth).max().unwrap_or(0)
    }

    /// The sum of all the depths.
    pub fn depth_sum(&self) -> u64 {
        self.depths().map(|(_, depth)| u64::from(depth)).sum()
    }

    /// Checks what must hold of any right answer: the source alone is at depth 0, every other reached vertex
    /// has an arc from a parent one level up, and no arc skips a level or leaves the reached vertices.
    pub fn verify(&self) -> Result<()> {
        let (graph, depth) = (self.graph, |vertex: u32| self.depths.get(vertex as usize).copied().unwrap_or(UNREACHED));
        let is_wrong = |&vertex: &u32| {
            let (own, parent) = (depth(vertex), self.parents[vertex as usize]);
            let is_rooted = match graph.id(vertex) == self.source {
                true => own == 0,
                false => {
                    own == UNREACHED
                        || (own.checked_sub(1) == Some(depth(parent)) && graph.incoming().of(vertex).contains(&parent))
                }
            };
            !is_rooted || (own != UNREACHED && graph.outgoing.of(vertex).iter().any(|&next| depth(next) > own + 1))
        };
        let wrong = (0..self.depths.len() as u32).into_par_iter().find_any(is_wrong).map(|vertex| graph.id(vertex));
        ensure!(
            wrong.is_none(),
            Device,
            "the search from {} is wrong at vertex {}",
            self.source,
            wrong.unwrap_or_default()
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verifier_notices_each_kind_of_wrong_answer() {
        let graph = Graph::from_edges(&[(0, 1), (0, 2), (1, 2), (2, 3)], false).unwrap();
        let verifies = |depths: [u32; 4], parents: [u32; 4]| {
            Search { graph: &graph, source: 0, depths: depths.into(), parents: parents.into() }.verify().is_ok()
        };
        assert!(verifies([0, 1, 1, 2], [0, 0, 0, 2]));
        assert!(!verifies([0, 1, 2, 3], [0, 0, 1, 2]), "a path that is not the shortest");
        assert!(!verifies([0, 1, 1, 2], [0, 0, 0, 1]), "a parent with no such arc");
        assert!(!verifies([0, 1, 1, UNREACHED], [0, 0, 0, UNREACHED]), "a vertex left out");
        assert!(!verifies([1, 2, 2, 3], [0, 0, 0, 2]), "a source below the top");
    }
}
