//! Models: an architecture, its named parameters on a device, and its tokenizer.

mod architecture;
mod export;
mod export_gguf;
mod gpt2;
mod layers;
mod llama;
mod load;
mod lora;
pub(crate) mod network;
pub(crate) mod parameters;
pub(crate) mod pass;
pub(crate) mod place;
mod stored;

pub(crate) use architecture::Architecture;
pub use export::ExportFormat;
pub(crate) use export::write_texts;
pub use load::ModelOptions;
pub(crate) use load::{Blueprint, is_preset, load_tokenizer};
pub use parameters::WeightType;
pub(crate) use stored::read_into;

use crate::backend::Backend;
use crate::error::error;
use crate::formats::config::Config;
use crate::{Device, Result, Tokenizer};
use parameters::{ParameterList, Weights};

/// A language model on a device.
pub struct Model {
    pub(crate) device: Device,
    pub(crate) architecture: Architecture,
    pub(crate) parameters: ParameterList,
    pub(crate) weights: Weights,
    pub(crate) tokenizer: Option<Tokenizer>,
    /// Whether the weights started from random values, which changes the defaults for training.
    pub(crate) from_scratch: bool,
}

impl Model {
    /// Loads a hub id (`gpt2` and `distilgpt2` are aliases), a Hugging Face folder, a PEFT folder, a run, a checkpoint
    /// or an llm.c file, or starts one of the presets `tiny`, `mini` and `d12` from scratch.
    pub fn load(name: &str, device: &Device) -> Result<Self> {
        Self::load_with(name, device, &ModelOptions::default())
    }

    /// As [`Model::load`], with options.
    pub fn load_with(name: &str, device: &Device, options: &ModelOptions) -> Result<Self> {
        Blueprint::find(name, options)?.build(device)
    }

    /// The tokenizer. A model may come without one, and then works on tokens alone.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .as_ref()
            .ok_or_else(|| error!(Input, "the model has no tokenizer; put its tokenizer.json beside it"))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of values in all the parameters.
    pub fn parameter_count(&self) -> u64 {
        self.parameters.count()
    }

    /// The parameters' names, as in a Hugging Face file.
    pub fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.parameters.iter().map(|parameter| parameter.name.as_str())
    }

    /// A copy of a parameter, laid out as in a Hugging Face file.
    pub async fn parameter(&self, name: &str) -> Result<Vec<f32>> {
        let index = self.index_of(name)?;
        self.parameters[index].read_as_in_file(self.backend(), &self.weights.0[index]).await
    }

    pub(crate) fn index_of(&self, name: &str) -> Result<usize> {
        self.parameters.position(name).ok_or_else(|| error!(Usage, "the model has no parameter `{name}`"))
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.device.backend
    }

    pub(crate) fn config(&self) -> &Config {
        &self.architecture.config
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Model({} parameters on {})", self.parameter_count(), self.device)
    }
}
