//! What `bench --profile` has counted of a GPU's work, as a table.

use super::Out;
use crate::Result;
use crate::backend::gpu::count::Sum;
use crate::bench::count::Counted;

fn figures(name: &str, sum: Sum) -> String {
    let Sum { dispatches, underfilled, flop, executed_flop, bytes, serial_turns, .. } = sum;
    let [flop, executed, bytes] = [flop, executed_flop, bytes as f64].map(|figure| figure / 1e9);
    format!("{name:34}{dispatches:11}{underfilled:12}{flop:9.1}{executed:10.1}{bytes:9.3}{serial_turns:13}")
}

/// `work` is what was counted, such as `a step`.
pub(super) fn show(out: Out, work: &str, counted: &Counted) -> Result<()> {
    out.text(format_args!("Counted for {work} on a large GPU, without running it. Nothing here is measured."))?;
    out.text(format_args!(
        "{:34}{:>11}{:>12}{:>9}{:>10}{:>9}{:>13}   share of the calculated time on an M2 Max, an RTX 4090",
        "kernel", "dispatches", "underfilled", "GFLOP", "executed", "GB", "serial turns"
    ))?;
    for kernel in &counted.kernels {
        let [laptop, card] = kernel.time_shares.map(|share| 100.0 * share);
        out.text(format_args!("{}{laptop:7.1}%{card:7.1}%", figures(&kernel.name, kernel.sum)))?;
    }
    let (share, waits) = (100.0 * counted.register_tiled_share, counted.waits);
    out.text(figures("all", counted.total))?;
    out.text(format_args!("{share:.2}% of the arithmetic is register-tiled; waits for the GPU: {waits}\n"))
}
