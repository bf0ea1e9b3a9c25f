//! What `tilegrad bench`, `tilegrad doctor` and the window's comparison measure.

pub(crate) mod conformance;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod generate;
pub(crate) mod ladder;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod limits;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod loss;
pub(crate) mod matmul;
mod observed;
#[cfg(feature = "gui")]
pub(crate) mod phases;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod profile;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod train;

use crate::Result;
use crate::backend::{Backend, Tensor};
use tilegrad_native::plain::noise;
use web_time::Instant;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The median time of `operation`, over at least three timings and about `budget` seconds.
async fn time(backend: &dyn Backend, budget: f64, mut operation: impl FnMut() -> Result<()> + Send) -> Result<f64> {
    let mut run = async |repeats: usize| -> Result<f64> {
        let start = Instant::now();
        backend.enqueue(&mut || (0..repeats).try_for_each(|_| operation()))?;
        backend.finish().await?;
        Ok(start.elapsed().as_secs_f64())
    };
    run(1).await?;
    // Repeat short work until the hand-off to the device and the clock's steps no longer count.
    let (mut repeats, mut times, start) = (1, Vec::new(), Instant::now());
    while times.len() < 3 || start.elapsed().as_secs_f64() < budget {
        match run(repeats).await? {
            seconds if seconds < 0.004 && times.is_empty() => repeats *= 2,
            seconds => times.push(seconds / repeats as f64),
        }
    }
    Ok(median(times))
}

/// Fills `tensor` with values between `-scale` and `scale`, in parts so that it is never in memory twice.
fn randomised(backend: &dyn Backend, mut tensor: Tensor, scale: f32, seed: u64) -> Result<Tensor> {
    let (rows, cols) = (tensor.rows(), tensor.cols());
    let part = ((1 << 18) / cols.max(1)).max(1);
    for first in (0..rows).step_by(part) {
        let mut values = noise(part.min(rows - first) * cols, crate::mix(&[seed, first as u64]));
        values.iter_mut().for_each(|value| *value *= scale);
        backend.write(&mut tensor, first, &values)?;
    }
    Ok(tensor)
}

/// `count` ids below `vocabulary`.
fn random_ids(count: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
    (0..count as u64).map(|index| (crate::mix(&[seed, index]) % vocabulary as u64) as u32).collect()
}
