//! Our checkpoints: safetensors whose metadata gives a version and the trainer's state, and whose last
//! tensor is the CRC-32 of every byte before it.

use super::files::AtomicFile;
use super::tensor_file::{self, TensorFile};
use crate::Result;
use crate::error::{IoContext, ensure, error};
use safetensors::Dtype;
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

const VERSION: u32 = 1;
const VERSION_KEY: &str = "tilegrad_checkpoint";
pub(crate) const CHECKSUM: &str = "tilegrad.crc32";
/// Tensors that are not the model's start with this.
pub(crate) const PREFIX: &str = "tilegrad.";

/// In a run's folder: the weights and the optimiser's state at the last save.
pub(crate) const LATEST: &str = "latest.safetensors";
/// In a run's folder: the weights with the lowest validation loss.
pub(crate) const BEST: &str = "best.safetensors";

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct State {
    /// Updates made.
    pub step: u64,
    pub validation_loss: Option<f64>,
}

/// Starts a checkpoint of f32 tensors. The caller writes them in order, then calls [`commit`].
pub(crate) fn create(
    path: &Path,
    state: State,
    tensors: impl Iterator<Item = (String, Vec<usize>)>,
) -> Result<AtomicFile> {
    let state = serde_json::to_string(&state).map_err(std::io::Error::other).or_cannot("write", path)?;
    let metadata = [("format", "pt".to_owned()), (VERSION_KEY, VERSION.to_string()), ("state", state)];
    let tensors =
        tensors.map(|(name, shape)| (name, Dtype::F32, shape)).chain([(CHECKSUM.to_owned(), Dtype::U32, vec![1])]);
    tensor_file::create(path, metadata.map(|(key, value)| (key.to_owned(), value)).into(), tensors)
}

pub(crate) fn commit(mut file: AtomicFile) -> Result<()> {
    file.write(&file.checksum().to_le_bytes())?;
    file.commit()
}

/// The state of a checkpoint whose every byte is intact, or `None` for any other safetensors file.
pub(crate) fn verify(file: &TensorFile) -> Result<Option<State>> {
    let (path, empty) = (&file.path, HashMap::new());
    let metadata = file.header.metadata().as_ref().unwrap_or(&empty);
    if !metadata.contains_key(VERSION_KEY) && file.header.info(CHECKSUM).is_none() {
        return Ok(None);
    }
    let version = metadata.get(VERSION_KEY).and_then(|version| version.parse().ok()).unwrap_or(VERSION);
    ensure!(
        version <= VERSION,
        Input,
        "{} is a checkpoint of version {version}, which needs a newer tilegrad",
        path.display()
    );

    // The CRC-32 of any bytes followed by their own CRC-32 is this constant.
    const RESIDUE: u32 = 0x2144_df1c;
    let (mut checksum, mut block) = (crc32fast::Hasher::new(), vec![0; 1 << 20]);
    let mut input = std::fs::File::open(path).or_cannot("read", path)?;
    while let count @ 1.. = input.read(&mut block).or_cannot("read", path)? {
        checksum.update(&block[..count]);
    }
    let state = metadata
        .get("state")
        .and_then(|state| serde_json::from_str(state).ok())
        .filter(|_| checksum.finalize() == RESIDUE);
    state.map(Some).ok_or_else(|| {
        error!(Input, "{} is damaged: its checksum does not match; restore it from a backup", path.display())
    })
}
