//! Our checkpoints: safetensors whose metadata gives a version and the trainer's state, and whose last
//! tensor is the CRC-32 of every byte before it.

use super::tensor_file::{self, TensorFile};
use crate::Result;
use crate::error::{ensure, error};
use crate::files::Sink;
use safetensors::Dtype;

const VERSION: u32 = 1;
const VERSION_KEY: &str = "tilegrad_checkpoint";
const CHECKSUM: &str = "tilegrad.crc32";
/// Tensors that are not the model's start with this.
pub(crate) const PREFIX: &str = "tilegrad.";

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct State {
    /// Updates made.
    pub step: u64,
    pub validation_loss: Option<f64>,
    /// How many windows or examples that loss is over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_windows: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<LossScale>,
}

/// That of a run in f16.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct LossScale {
    /// Of two.
    pub exponent: u32,
    /// Since it last changed.
    pub clean_steps: u32,
    /// Whether the run has had to give f16 up.
    pub is_in_f32: bool,
}

/// Takes the tensors in the order in which they were announced.
pub(crate) struct Writer<'a> {
    sink: &'a mut (dyn Sink + Send),
    checksum: crc32fast::Hasher,
}

impl<'a> Writer<'a> {
    /// `files` are the names and texts of what would otherwise lie beside it, for a checkpoint that travels alone.
    pub fn new(
        sink: &'a mut (dyn Sink + Send),
        state: State,
        files: Vec<(&str, String)>,
        tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
    ) -> Result<Self> {
        let metadata = [
            ("format", "pt".to_owned()),
            (VERSION_KEY, VERSION.to_string()),
            ("state", serde_json::json!(state).to_string()),
        ];
        let tensors = tensors.chain([(CHECKSUM.to_owned(), Dtype::U32, vec![1])]);
        let mut writer = Self { sink, checksum: crc32fast::Hasher::new() };
        writer.write(&tensor_file::header(metadata.into_iter().chain(files), tensors)?).map(|()| writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        self.sink.write(bytes)
    }

    pub fn finish(self) -> Result<()> {
        self.sink.write(&self.checksum.finalize().to_le_bytes())
    }
}

/// The state of a checkpoint whose every byte is intact, or `None` for any other safetensors file.
pub(crate) fn verify(file: &TensorFile) -> Result<Option<State>> {
    let path = file.path.display();
    if file.metadata(VERSION_KEY).is_none() && file.header.info(CHECKSUM).is_none() {
        return Ok(None);
    }
    let version = file.metadata(VERSION_KEY).and_then(|version| version.parse().ok()).unwrap_or(VERSION);
    ensure!(version <= VERSION, Input, "{path} is a checkpoint of version {version}, which needs a newer tilegrad");
    // The CRC-32 of any bytes followed by their own CRC-32 is this constant.
    let is_intact = file.checksum()? == 0x2144_df1c;
    claimed_state(file)
        .filter(|_| is_intact)
        .map(Some)
        .ok_or_else(|| error!(Input, "{path} is damaged: its checksum does not match; restore it from a backup"))
}

/// The state in the header, unchecked.
pub(crate) fn claimed_state(file: &TensorFile) -> Option<State> {
    serde_json::from_str(file.metadata("state")?).ok()
}
