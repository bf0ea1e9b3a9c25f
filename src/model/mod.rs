//! Models: an architecture, its named parameters on a device, and its tokenizer.
//!
//! A `batch` goes through a `network`, which is a stack of `gpt2` or `llama` blocks made of `layers` and
//! `norms`, and then the `head`. All of that is arithmetic; only `load` knows files.

mod architecture;
mod batch;
mod block;
mod context;
mod cost;
mod gpt2;
mod head;
mod layers;
mod llama;
pub(crate) mod load;
mod lora;
mod network;
mod norms;
pub(crate) mod parameters;
mod weight_types;

pub(crate) use architecture::Architecture;
pub(crate) use batch::{CACHED_AT_ONCE, Capacity, Keep, Purpose};
pub(crate) use context::Compute;
pub(crate) use cost::Cost;
pub(crate) use head::Head;
pub(crate) use load::Origin;
pub use load::{BlockKind, ExportFormat, ModelOptions};
pub(crate) use network::Network;
pub use weight_types::WeightType;

use crate::backend::{Backend, Memory, Tensor};
use crate::error::error;
use crate::formats::config::Config;
use crate::{Device, Precision, Result, Tokenizer};
use parameters::{ParameterList, Weights};
use std::sync::Arc;

/// A language model on a device.
pub struct Model {
    pub(crate) device: Device,
    /// What it was loaded to compute in, and its device in that precision or in a run's.
    precision: Precision,
    backend: Arc<dyn Backend>,
    pub(crate) architecture: Architecture,
    pub(crate) weights: Weights,
    pub(crate) tokenizer: Option<Tokenizer>,
    pub(crate) recipe: Recipe,
    pub(crate) origin: Origin,
}

/// The defaults for training that suit how a model's weights began.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Recipe {
    FineTuning,
    /// From scratch: nanoGPT's, and that of the preset `quick`.
    Classic,
    Quick,
}

impl Recipe {
    pub fn is_from_scratch(self) -> bool {
        self != Self::FineTuning
    }
}

fn no_tokenizer() -> crate::Error {
    error!(Input, "the model has no tokenizer; put its tokenizer.json beside it")
}

impl Model {
    /// The tokenizer. A model may come without one, and then works on tokens alone.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(no_tokenizer)
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of values in all the parameters.
    pub fn parameter_count(&self) -> u64 {
        self.parameters().count()
    }

    /// The parameters' names, as in a Hugging Face file.
    pub fn parameter_names(&self) -> impl Iterator<Item = &str> {
        self.parameters().iter().map(|parameter| parameter.name.as_str())
    }

    /// A copy of a parameter, laid out as in a Hugging Face file.
    pub async fn parameter(&self, name: &str) -> Result<Vec<f32>> {
        let index = self.index_of(name)?;
        self.parameters()[index].read_as_in_file(self.backend(), &self.weights.0[index]).await
    }

    /// A copy on another device.
    pub(crate) async fn copied_to(&self, device: &Device) -> Result<Self> {
        self.copied_as(self.architecture.clone(), device).await
    }

    /// A GGUF file is loaded in its own types, and is widened to f32 only if all of it is to train.
    pub(crate) fn into_trainable(self) -> Result<Self> {
        let mut architecture = self.architecture.clone();
        architecture.set_base_trains(true);
        match architecture.parameters.trainable_count() == self.parameters().trainable_count() {
            true => Ok(self),
            false => pollster::block_on(self.copied_as(architecture, &self.device)),
        }
    }

    /// The `architecture` differs from its own only in how it is stored.
    async fn copied_as(&self, architecture: Architecture, device: &Device) -> Result<Self> {
        let mut weights = load::allocate_weights(&architecture, device)?;
        self.copy_tensors(&*device.backend, weights.0.iter_mut().zip(&self.weights.0).collect()).await?;
        let tokenizer = self.tokenizer.clone();
        let (recipe, origin) = (self.recipe, self.origin.clone());
        let (precision, backend) = (self.precision, device.backend.clone());
        Self { device: device.clone(), precision, backend, architecture, weights, tokenizer, recipe, origin }.for_use()
    }

    /// Makes it ready to compute in its own precision.
    fn for_use(mut self) -> Result<Self> {
        self.compute_in(self.device.precision_for(self.precision).0, false).map(|()| self)
    }

    /// From now on it computes in `precision`, with the copies of its weights that this needs if it `trains` or not.
    pub(crate) fn compute_in(&mut self, precision: Precision, trains: bool) -> Result<()> {
        self.backend = self.device.backend_in(precision)?;
        self.architecture.add_copies(&mut Memory::allocating(&*self.backend), &mut self.weights, precision, trains)
    }

    /// Goes back to its own precision, and frees the copies that only training needed.
    pub(crate) fn end_training(&mut self) {
        let precision = self.device.precision_for(self.precision).0;
        self.backend = self.device.backend_in(precision).expect("only f16 can fail, and a model is never in it");
        self.weights.0.iter_mut().for_each(|weight| weight.drop_int8_copies(self.precision == Precision::Int8));
    }

    /// Fills the first of each pair, on `backend`, from the second, on this model's device.
    pub(crate) async fn copy_tensors(&self, backend: &dyn Backend, pairs: Vec<(&mut Tensor, &Tensor)>) -> Result<()> {
        let mut values = Vec::new();
        for (to, from) in pairs {
            // Rounding them again would change them.
            if to.number() == from.number() && to.number().is_blocked() {
                backend.write_encoded(to, 0, &self.backend().read_all_encoded(from).await?)?;
                continue;
            }
            load::read_in_parts(self.backend(), from, &mut values, |row, values| backend.write(to, row, values))
                .await?;
        }
        Ok(())
    }

    /// Does `work`, and does it again on the CPU if a GPU that `auto` chose runs out of memory.
    pub(crate) async fn wherever_it_fits<T>(&mut self, mut work: impl AsyncFnMut(&Self) -> Result<T>) -> Result<T> {
        match work(self).await {
            Err(error) => *self = self.copied_to(&self.device.cpu_instead(error)?).await?,
            done => return done,
        }
        work(self).await
    }

    pub(crate) fn index_of(&self, name: &str) -> Result<usize> {
        self.parameters().position(name).ok_or_else(|| error!(Usage, "the model has no parameter `{name}`"))
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn compute(&self) -> Compute<'_> {
        Compute { backend: self.backend(), weights: &self.weights }
    }

    pub(crate) fn parameters(&self) -> &ParameterList {
        &self.architecture.parameters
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
