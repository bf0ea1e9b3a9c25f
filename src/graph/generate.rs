//! Seeded graphs, with vertices numbered from 0.

use super::{Graph, check_size};
use crate::error::ensure;
use crate::{Result, mix};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::prelude::*;

fn drawn(count: u64, seed: u64, draw: impl Fn(&mut Pcg64Mcg) -> [u32; 2] + Sync) -> Vec<[u32; 2]> {
    let mut edges = vec![[0; 2]; count as usize];
    edges.par_chunks_mut(1 << 16).enumerate().for_each(|(index, edges)| {
        let mut random = Pcg64Mcg::seed_from_u64(mix(&[seed, index as u64]));
        edges.fill_with(|| draw(&mut random));
    });
    edges
}

impl Graph {
    /// Both ends of each edge are drawn evenly.
    pub fn uniform(vertices: u64, edges: u64, undirected: bool, seed: u64) -> Result<Self> {
        check_size(vertices, edges, undirected)?;
        ensure!(vertices > 0 || edges == 0, Usage, "edges need at least one vertex");
        Self::numbered(
            vertices,
            &drawn(edges, seed, |random| [(); 2].map(|()| random.random_range(0..vertices as u32))),
            undirected,
        )
    }

    /// Graph 500's undirected graph, of 2^`scale` vertices and `degree` edges for each: a few hubs, and many leaves.
    pub fn kronecker(scale: u32, degree: u64, seed: u64) -> Result<Self> {
        let vertices = 1u64.checked_shl(scale).unwrap_or(u64::MAX);
        check_size(vertices, degree.saturating_mul(vertices), true)?;
        let mut names: Vec<_> = (0..vertices as u32).collect();
        names.shuffle(&mut Pcg64Mcg::seed_from_u64(seed));
        // At each bit, the four quarters of the adjacency matrix have chances of 57, 19, 19 and 5 in 100.
        let quarter = |[from, to]: [u32; 2], draw: u32| {
            [2 * from + u32::from(draw >= 76), 2 * to + u32::from((57..76).contains(&draw) || draw >= 95)]
        };
        let edge = |random: &mut Pcg64Mcg| {
            (0..scale).fold([0; 2], |edge, _| quarter(edge, random.random_range(0..100))).map(|end| names[end as usize])
        };
        Self::numbered(vertices, &drawn(degree * vertices, seed, edge), true)
    }

    /// An undirected grid, numbered row by row. One of height 1 is a path.
    pub fn grid(width: u32, height: u32) -> Result<Self> {
        let vertices = u64::from(width) * u64::from(height);
        check_size(vertices, vertices.saturating_mul(2), true)?;
        let onward = |at: u32| {
            [(at % width + 1 < width).then(|| [at, at + 1]), (at / width + 1 < height).then(|| [at, at + width])]
        };
        Self::numbered(vertices, &(0..vertices as u32).flat_map(onward).flatten().collect::<Vec<_>>(), true)
    }
}
