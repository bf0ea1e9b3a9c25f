//! Timing a device, and remembering what was found so that it is measured once.

use super::{Backend, Tensor};
use crate::files::{read_json, user_cache, write_json};
use crate::{Progress, Result};
use serde::de::DeserializeOwned;
use tilegrad_native::plain::noise;
use web_time::Instant;

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The median time of `operation`, over at least three timings and about `budget` seconds.
pub(crate) async fn time(
    backend: &dyn Backend,
    budget: f64,
    mut operation: impl FnMut() -> Result<()> + Send,
) -> Result<f64> {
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
pub(crate) fn randomised(backend: &dyn Backend, mut tensor: Tensor, scale: f32, seed: u64) -> Result<Tensor> {
    let (rows, cols) = (tensor.rows(), tensor.cols());
    let part = ((1 << 18) / cols.max(1)).max(1);
    for first in (0..rows).step_by(part) {
        let mut values = noise(part.min(rows - first) * cols, crate::mix(&[seed, first as u64]));
        values.iter_mut().for_each(|value| *value *= scale);
        backend.write(&mut tensor, first, &values)?;
    }
    Ok(tensor)
}

/// What the user's cache has of this `kind` for a device, given by its name and its driver. If that is missing,
/// stale or damaged, `measure` finds it.
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub(super) async fn remembered<T: serde::Serialize + DeserializeOwned>(
    kind: &str,
    [name, driver]: [String; 2],
    is_usable: impl Fn(&T) -> bool,
    measure: impl Future<Output = Result<T>>,
    progress: &Progress,
) -> Result<T> {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Entry<T> {
        key: [String; 3],
        #[serde(flatten)]
        found: T,
    }
    let file = format!("tilegrad/{kind}-{:08x}.json", crc32fast::hash(name.as_bytes()));
    let (path, key) = (user_cache().map(|cache| cache.join(file)), [name, driver, env!("CARGO_PKG_VERSION").into()]);
    let stored = path.as_ref().and_then(|path| read_json::<Entry<T>>(path).ok());
    if let Some(entry) = stored.filter(|entry| entry.key == key && is_usable(&entry.found)) {
        return Ok(entry.found);
    }
    let entry = Entry { key, found: measure.await? };
    if let Some(Err(error)) = path.map(|path| write_json(&path, &entry)) {
        progress.notice(&format!("The {kind} will be measured again next time: {error}."));
    }
    Ok(entry.found)
}
