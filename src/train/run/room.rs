//! The disk that a run takes, and whether there is that much.

use crate::error::error;
use crate::formats::run_folder::RunFolder;
use crate::model::Architecture;
use crate::{Result, TrainOptions};
use indicatif::HumanBytes;

/// In `tokenizer.json`, with its merges; and in a checkpoint's header.
const BYTES_FOR_A_TOKEN: u64 = 160;
const BYTES_FOR_A_TENSOR: u64 = 256;
/// In the metrics, with a share of the other events.
const BYTES_FOR_A_STEP: u64 = 512;
/// More steps than this often mean "until I stop it".
const COUNTED_STEPS: u64 = 100_000;

/// The most that a run's folder holds. A checkpoint's successor is whole before that one goes.
pub(in crate::train) fn disk_bytes(model: &Architecture, options: &TrainOptions, validates: bool) -> u64 {
    let (steps, trained) =
        (options.steps.unwrap_or(1), model.parameters.iter().filter(|parameter| parameter.trainable));
    let weights = trained.map(|parameter| 4 * parameter.count() + BYTES_FOR_A_TENSOR).fold(0, u64::saturating_add);
    let saves_once = steps == 1 || options.save_every.is_some_and(|every| every == 0 || every >= steps);
    // The latest checkpoint has two moments beside each weight.
    let copies = if saves_once { 3 } else { 6 } + u64::from(validates);
    let texts = BYTES_FOR_A_TOKEN * model.config.vocabulary as u64 + (64 << 10);
    weights.saturating_mul(copies).saturating_add(texts + BYTES_FOR_A_STEP * steps.min(COUNTED_STEPS))
}

/// Fails unless the folder can grow to `needed` bytes. `least` is what a run needs that saves only at its end.
pub(in crate::train) fn check_room(folder: &RunFolder, needed: u64, least: u64) -> Result<()> {
    let Some(free) = free_bytes(folder) else { return Ok(()) };
    let room = free.saturating_add(folder.bytes());
    if needed <= room {
        return Ok(());
    }
    let remedy = if least <= room && !folder.latest().exists() { ", or add --save-every 0" } else { "" };
    Err(error!(
        Io,
        "this run needs {} of disk, and there is room for {} in {folder}; free some, choose another disk{remedy}",
        HumanBytes(needed),
        HumanBytes(room)
    ))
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
