//! Breadth-first search on each device: six vertices in detail, then five million arcs against the clock.
//!
//!     cargo run --release --example bfs

use std::time::Instant;
use tilegrad::graph::Graph;
use tilegrad::{Device, DeviceKind, DeviceOptions, Result, block_on};

fn main() -> Result<()> {
    let (mut devices, mut options) = (vec![Device::cpu()?], DeviceOptions::default());
    options.kind = DeviceKind::Gpu;
    devices.extend(block_on(Device::open(&options)).inspect_err(|error| println!("Leaving out the GPU: {error}")));

    //  0 → 1 → 3 → 5
    //  ↓       ↓   ↑
    //  2 ────→ 4 ──┘
    let small = Graph::from_edges(&[(0, 1), (0, 2), (1, 3), (2, 4), (3, 4), (3, 5), (4, 5)], false)?;
    for device in &devices {
        let search = block_on(small.searcher(device)?.search(0))?;
        println!("\n{device}\n  (vertex, depth): {:?}", search.depths().collect::<Vec<_>>());
        println!("  a path to 5: {:?}", search.path_to(5).unwrap_or_default());
        println!(
            "  reached {}, greatest depth {}, sum of depths {}",
            search.reached(),
            search.max_depth(),
            search.depth_sum()
        );
    }

    let large = Graph::uniform(100_000, 5_000_000, false, 1)?;
    println!("\n{} vertices, {} arcs; the mean of 8 searches", large.vertices(), large.arcs());
    for device in &devices {
        let mut searcher = large.searcher(device)?; // uploaded once
        block_on(searcher.search(0))?.verify()?;
        let start = Instant::now();
        (1..=8).try_for_each(|source| block_on(searcher.search(source)).map(drop))?;
        println!("  {:8.2} ms  {device}", start.elapsed().as_secs_f64() * 1e3 / 8.0);
    }
    Ok(())
}
