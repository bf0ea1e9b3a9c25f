//! Compressed sparse rows.

use rayon::prelude::*;

/// The arcs of vertex v are `ends[offsets[v]..offsets[v + 1]]`, in the order in which they were given.
pub(super) struct Csr {
    pub offsets: Vec<u32>,
    pub ends: Vec<u32>,
    pub largest_degree: u32,
}

/// Ranges of vertices that the arcs are first dealt into, so that placing them stays in cache and needs no atomics.
const BINS: usize = 256;

impl Csr {
    /// Takes each edge `forward`, `backward` or both; a self-loop counts once.
    pub fn new(vertices: usize, edges: &[[u32; 2]], forward: bool, backward: bool) -> Self {
        let shift = vertices.div_ceil(BINS).next_power_of_two().ilog2();
        let deal = |edges: &[[u32; 2]]| {
            let mut bins = vec![Vec::new(); BINS];
            for &[from, to] in edges {
                let arcs = [(forward, [from, to]), (backward && !(forward && from == to), [to, from])];
                arcs.into_iter()
                    .filter(|&(wanted, _)| wanted)
                    .for_each(|(_, arc)| bins[(arc[0] >> shift) as usize].push(arc));
            }
            bins.iter_mut().for_each(Vec::shrink_to_fit);
            bins
        };
        let dealt: Vec<_> = edges.par_chunks(1 << 18).map(deal).collect();
        let arcs_of = |bin: usize| dealt.iter().map(move |bins| &bins[bin]);

        let (mut offsets, mut ends) = (vec![0; vertices + 1], vec![0; dealt.iter().flatten().map(Vec::len).sum()]);
        let (mut rest, mut first, mut parts) = (&mut ends[..], 0, Vec::new());
        for (bin, offsets) in offsets[1..].chunks_mut(1 << shift).enumerate() {
            let ends =
                rest.split_off_mut(..arcs_of(bin).map(Vec::len).sum::<usize>()).expect("the bins add up to the whole");
            first += ends.len() as u32;
            parts.push((bin, first - ends.len() as u32, offsets, ends));
        }
        // A counting sort in each bin. A vertex's cursor finishes at its end, which is the next one's offset.
        parts.into_par_iter().for_each(|(bin, first, cursors, ends)| {
            let slot = |from: u32| from as usize - (bin << shift);
            arcs_of(bin).flatten().for_each(|&[from, _]| cursors[slot(from)] += 1);
            cursors.iter_mut().fold(first, |start, cursor| start + std::mem::replace(cursor, start));
            for &[from, to] in arcs_of(bin).flatten() {
                ends[(cursors[slot(from)] - first) as usize] = to;
                cursors[slot(from)] += 1;
            }
        });
        Self { largest_degree: offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0), offsets, ends }
    }

    #[inline]
    pub fn of(&self, vertex: u32) -> &[u32] {
        &self.ends[self.offsets[vertex as usize] as usize..self.offsets[vertex as usize + 1] as usize]
    }
}
