//! The disk that a run takes, and whether there is that much.

use crate::error::ensure;
use crate::formats::run_folder::RunFolder;
use crate::model::Architecture;
use crate::train::optimizer::state_bytes;
use crate::{OptimizerKind, Result};
use indicatif::HumanBytes;

/// In `tokenizer.json`, with its merges; and in a checkpoint's header.
const BYTES_FOR_A_TOKEN: u64 = 160;
const BYTES_FOR_A_TENSOR: u64 = 256;
/// In the metrics, with a share of the other events.
const BYTES_FOR_A_STEP: u64 = 512;
/// More steps than this often mean "until I stop it".
const COUNTED_STEPS: u64 = 100_000;

/// The most that a run's folder holds if it saves only once, and if it saves again: a checkpoint's successor is whole
/// before that one goes.
pub(in crate::train) fn disk_bytes(
    model: &Architecture,
    optimizer: OptimizerKind,
    steps: u64,
    validates: bool,
) -> [u64; 2] {
    let trained = model.parameters.iter().filter(|parameter| parameter.trainable);
    let headers = BYTES_FOR_A_TENSOR * trained.clone().count() as u64;
    let weights = trained.map(|parameter| 4 * parameter.count()).fold(headers, u64::saturating_add);
    let texts =
        BYTES_FOR_A_TOKEN * model.config.vocabulary as u64 + (64 << 10) + BYTES_FOR_A_STEP * steps.min(COUNTED_STEPS);
    // The best checkpoint has only the weights.
    let latest = weights.saturating_add(state_bytes(optimizer, &model.parameters)).saturating_add(2 * headers);
    [1, 2].map(|copies| {
        latest.saturating_mul(copies).saturating_add(weights * u64::from(validates)).saturating_add(texts)
    })
}

/// Fails unless the folder can grow to `needed` bytes, or `limit` allows that many. `least` is what it would need to
/// save only at its end.
pub(in crate::train) fn check_room(folder: &RunFolder, [needed, least]: [u64; 2], limit: Option<u64>) -> Result<()> {
    let room = limit.or_else(|| Some(free_bytes(folder)?.saturating_add(folder.bytes()))).unwrap_or(u64::MAX);
    let remedy = if least <= room { ", add --save-every 0" } else { "" };
    ensure!(
        needed <= room,
        Io,
        "this run needs {} of disk, and there is room for {} in {folder}; free some{remedy}, or choose another disk. If the system would make room, say how much with --max-disk",
        HumanBytes(needed),
        HumanBytes(room)
    );
    Ok(())
}

/// `None` where the file system does not tell, as some network ones do not.
fn free_bytes(folder: &RunFolder) -> Option<u64> {
    #[cfg(not(target_arch = "wasm32"))]
    {
        let path = std::path::absolute(&folder.path).ok()?;
        let disk = fs4::statvfs(path.ancestors().find(|path| path.exists())?).ok()?;
        (disk.total_space() > 0).then(|| disk.available_space())
    }
    #[cfg(target_arch = "wasm32")]
    folder.path.metadata().ok().and(None)
}
