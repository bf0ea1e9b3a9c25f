//! From the name that a user gives to a model on a device, and from there to files for other programs.

mod base;
mod companions;
mod export;
mod export_gguf;
mod from_gguf;
mod gguf_tensors;
mod model_card;
mod modelfile;
mod new_adapters;
mod origin;
mod place;
mod presets;
mod shelved;
mod stored;

pub use export::ExportFormat;
pub(crate) use export::write_texts;
#[cfg(feature = "gui")]
pub(crate) use export_gguf::fits_gguf;
pub(crate) use origin::Origin;
pub(crate) use place::{Place, WEIGHTS, lasting_name, tokenizer_paths};
#[cfg(feature = "gui")]
pub(crate) use place::{holds_model, shards_in};
pub use presets::BlockKind;
#[cfg(feature = "gui")]
pub(crate) use presets::QUICK;
pub(crate) use presets::{PRESET_NAMES, is_preset};
#[cfg(feature = "gui")]
pub(crate) use shelved::SMALL_FILES;
pub(crate) use stored::{load_in_parts, read_in_parts, read_into, staging_lens, write_from};

use super::parameters::{Parameter, Weights};
use super::{Architecture, Cost, Model, Recipe, WeightType};
use crate::backend::{Backend, Job, Memory, Tensor};
use crate::error::{ensure, error};
use crate::files::{Blob, Shelf, folder_of};
use crate::formats::checkpoint::claimed_state;
use crate::formats::config::Config;
use crate::formats::gguf::GgufFile;
use crate::formats::llmc;
use crate::formats::peft::{self, Lora};
use crate::formats::run_folder::RunFolder;
use crate::formats::tensor_file::TensorFile;
use crate::{Device, Precision, Progress, Result, Tokenizer};
use indicatif::HumanBytes;
use presets::Preset;
use std::path::{Path, PathBuf};
use stored::{Staging, Stored};

/// How to load a model. Start from the default and set what you need.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// How the matrices are stored. In anything but f32 they are frozen, and only adapters can be trained.
    pub weights: WeightType,
    /// The arithmetic of evaluating and generating; training has its own. For int8, a
    /// CPU stores f32 weights as q8.
    #[serde(skip)]
    pub precision: Precision,
    /// Freezes the model, and adds LoRA adapters of this rank.
    pub lora_rank: Option<usize>,
    /// Adapters are scaled by this over their rank. The default is twice the rank.
    pub lora_alpha: Option<f64>,
    /// The layers to adapt, by the last parts of their names, such as `q_proj`. The default is every linear layer in the blocks.
    pub lora_targets: Vec<String>,
    /// Adapts only this many blocks, from the last one down, so that the backward pass stops there. The default is all.
    pub lora_layers: Option<usize>,
    /// Trains the token table and the head beside new adapters, in f32.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub train_embeddings: bool,
    /// For adapters: where their base is, if it has gone elsewhere. Any other model than their own is refused.
    #[serde(skip)]
    pub base: Option<String>,
    /// Seeds the starting weights of a preset, or of new adapters.
    pub seed: u64,
    /// For a preset: its architecture. The default is Qwen3's for `quick`, and otherwise GPT-2's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block: Option<BlockKind>,
    /// For a preset: the number of blocks.
    pub layers: Option<usize>,
    /// For a preset: the number of attention heads, which must divide the width.
    pub heads: Option<usize>,
    /// For a preset: the width of the residual stream.
    pub width: Option<usize>,
    /// For a preset: the longest sequence.
    pub context: Option<usize>,
    /// For a preset. The default is GPT-2's for `d12`, and otherwise bytes.
    #[serde(skip)]
    pub tokenizer: Option<Tokenizer>,
    /// Where the progress of downloads goes.
    #[serde(skip)]
    pub progress: Progress,
    #[serde(skip)]
    pub(crate) shelf: Shelf,
}

impl Model {
    /// Loads a hub id (`gpt2` and `distilgpt2` are aliases), a Hugging Face folder, a PEFT folder, a run, a checkpoint,
    /// a GGUF or an llm.c file, or starts one of the presets `quick`, `tiny`, `mini` and `d12` from scratch.
    pub fn load(name: &str, device: &Device) -> Result<Self> {
        Self::load_with(name, device, &ModelOptions::default())
    }

    /// As [`Model::load`], with options.
    pub fn load_with(name: &str, device: &Device, options: &ModelOptions) -> Result<Self> {
        FoundModel::find(name, options)?.in_its_files_types().build_for(device, Cost::of_usual_step)
    }
}

/// Zeroed, with a clear error if they would not fit.
pub(super) fn allocate_weights(architecture: &Architecture, device: &Device) -> Result<Weights> {
    let (needed, free) = (architecture.parameters.bytes(), device.free_memory().unwrap_or(u64::MAX));
    ensure!(
        needed <= free,
        Memory,
        "the model's weights need {}, and {} is free; choose a smaller model, or --weights q8",
        HumanBytes(needed),
        HumanBytes(free)
    );
    architecture.parameters.allocate(&mut Memory::allocating(&*device.backend))
}

/// A model's tokenizer, without its weights.
pub(crate) fn load_tokenizer(name: &str, progress: &Progress) -> Result<Tokenizer> {
    if is_preset(name) {
        return if name == "d12" { load_tokenizer("gpt2", progress) } else { Ok(Tokenizer::bytes()) };
    }
    let tokenizer = match Place::locate(name, None, progress)? {
        (place, None) => place.tokenizer()?,
        (_, Some(file)) if file.extension().is_some_and(|extension| extension == "json") => {
            Some(Tokenizer::read(&file)?)
        }
        (_, Some(_)) => FoundModel::stored(name, None, None, progress)?.tokenizer,
    };
    tokenizer.ok_or_else(|| error!(Input, "{name} has no tokenizer: there is no tokenizer.json or vocab.json"))
}

/// A model that has been found and checked, but has no memory yet.
pub(crate) struct FoundModel {
    pub architecture: Architecture,
    pub tokenizer: Option<Tokenizer>,
    /// What no file holds starts from the seed.
    base: Option<Stored>,
    adapters: Option<Stored>,
    /// If there is no base.
    recipe: Recipe,
    precision: Precision,
    seed: u64,
    name: String,
}

impl FoundModel {
    pub fn find(name: &str, options: &ModelOptions) -> Result<Self> {
        if let Some(preset) = Preset::named(name) {
            return preset.model(options);
        }
        let reshaped = options.layers.or(options.heads).or(options.width).or(options.context).is_some();
        ensure!(
            !reshaped && options.block.is_none() && options.tokenizer.is_none(),
            Usage,
            "{name} has its own size and tokenizer, and its own block; those settings apply to the presets {PRESET_NAMES}"
        );
        let stored = || Self::stored(name, None, options.base.as_deref(), &options.progress);
        Self::on_shelf(name, &options.shelf).unwrap_or_else(stored)?.adjusted(name, options)
    }

    /// A model of the hub by its small files alone: enough to plan with, and nothing to build. Any other has `None`.
    pub fn outline(name: &str, options: &ModelOptions) -> Result<Option<Self>> {
        let place = match Place::on_shelf(name, &options.shelf)? {
            _ if is_preset(name) || shelved::has_weights(name, &options.shelf) => return Ok(None),
            Some(place) => place,
            None => match Place::locate(name, None, &options.progress)? {
                (place @ Place::Hub(_), _) => place,
                _ => return Ok(None),
            },
        };
        let Some(config) = place.parse("config.json", Config::from_json)? else { return Ok(None) };
        let model = Self { recipe: Recipe::FineTuning, ..Self::random(config) }.with_tokenizer(place.tokenizer()?)?;
        model.adjusted(name, &ModelOptions { base: None, ..options.clone() }).map(Some)
    }

    /// Random weights and no tokenizer.
    pub fn random(config: Config) -> Self {
        Self {
            architecture: Architecture::new(config, None),
            tokenizer: None,
            base: None,
            adapters: None,
            recipe: Recipe::Classic,
            precision: Precision::F32,
            seed: 0,
            name: String::new(),
        }
    }

    /// Applies what `options` say of any model: its seed, new adapters, and how it is stored.
    pub fn adjusted(mut self, name: &str, options: &ModelOptions) -> Result<Self> {
        ensure!(
            options.base.is_none() || self.adapters.is_some(),
            Usage,
            "--base names the base of LoRA adapters, and {name} has none"
        );
        if let Some(rank) = options.lora_rank {
            let lora = self.new_adapters(name, rank, options)?;
            self.architecture = self.architecture.rebuilt(self.architecture.config.clone(), Some(lora));
        } else {
            ensure!(
                options.lora_alpha.is_none() && options.lora_targets.is_empty() && options.lora_layers.is_none(),
                Usage,
                "--lora-alpha, --lora-targets and --lora-layers need --lora-rank"
            );
            ensure!(
                !options.train_embeddings,
                Usage,
                "--train-embeddings needs --lora-rank; without that, what trains is settled already"
            );
        }
        self.architecture.store_as(options.weights);
        Ok(Self { name: lasting_name(name), precision: options.precision, seed: options.seed, ..self })
    }

    /// Of a sample of its weights, without any adapters.
    pub fn base_checksum(&self) -> Result<Option<u32>> {
        self.base
            .as_ref()
            .map(|base| {
                base.sample_checksum(
                    self.architecture.parameters.iter().filter(|parameter| !parameter.is_in_file(true)),
                )
            })
            .transpose()
    }

    /// With `adapters`, the model is their base. If it has adapters itself, any `base` is theirs.
    fn stored(name: &str, adapters: Option<&Lora>, base: Option<&str>, progress: &Progress) -> Result<Self> {
        let (place, file) = Place::locate(name, adapters.and_then(|lora| lora.base_revision.as_deref()), progress)?;
        if let Some(file) = file.as_ref().filter(|file| GgufFile::is_at(file)) {
            return Blob::open(file)
                .and_then(|blob| Self::from_gguf(file, blob))
                .map_err(|error| error.within(file.display()));
        }
        if let Some(file) =
            file.as_ref().filter(|file| file.extension().is_none_or(|extension| extension != "safetensors"))
        {
            return Self::from_llmc(file, progress);
        }
        // On the hub, a model that is not supported is refused before its weights are fetched.
        let described = if file.is_some() { None } else { place.first_of(&["config.json", peft::CONFIG])? };
        ensure!(
            file.is_some() || described.is_some(),
            Input,
            "there is no model at {name}: its config.json is missing; for a GGUF model, give the file itself"
        );
        if described.is_some_and(|path| path.ends_with("config.json")) {
            place.parse("config.json", Config::from_json)?;
        }
        let file = match (file, &place) {
            (None, Place::Folder(folder)) => RunFolder::at(folder).weights()?,
            (file, _) => file,
        };
        let weights = match file {
            Some(file) => file,
            None => place.first_of(&[WEIGHTS[0], WEIGHTS[1], peft::WEIGHTS])?.ok_or_else(|| {
                error!(Input, "{name} has no model.safetensors; weights in other formats must be converted first")
            })?,
        };
        let files = place.open_weights(&weights)?;
        let (place, tensors) = (Place::inside(&files[0]).unwrap_or(place), files[0].header.offset_keys());
        if !tensors.iter().any(|tensor| tensor.starts_with(peft::PREFIX)) {
            return Self::from_files(&place, files);
        }

        ensure!(adapters.is_none(), Input, "{name} is itself an adapter; merge it first with export --format hf");
        Self::from_adapters(name, &place, files, base, progress)
    }

    /// A whole model, from the small files at `place` and its weights.
    fn from_files(place: &Place, files: Vec<TensorFile>) -> Result<Self> {
        let config = place
            .parse("config.json", Config::from_json)?
            .ok_or_else(|| error!(Input, "{} has no config.json beside it", files[0].path.display()))?;
        let random = Self::random(config);
        Self { base: Some(Stored::match_tensors(files, &random.architecture.parameters, false)?), ..random }
            .with_tokenizer(place.tokenizer()?)
    }

    fn from_llmc(path: &Path, progress: &Progress) -> Result<Self> {
        let file = Blob::open(path)
            .and_then(|blob| llmc::ModelFile::new(path, blob))
            .map_err(|error| error.within(path.display()))?;
        // The format holds no tokenizer. Our exports leave one beside it, and llm.c's own models use GPT-2's.
        let beside = path.with_extension("tokenizer.json");
        let tokenizer = match beside.is_file() {
            true => Some(Tokenizer::read(&beside)?),
            false if file.config.vocabulary != 50257 => None,
            false => load_tokenizer("gpt2", progress)
                .inspect_err(|error| progress.notice(&format!("Going on without a tokenizer: {error}.")))
                .ok(),
        };
        let config = file
            .config
            .clone()
            .ending_with(tokenizer.as_ref().map_or(file.config.start_token, |tokenizer| tokenizer.end_token));
        Self { base: Some(Stored::Llmc(Box::new(file), path.to_owned())), ..Self::random(config) }
            .with_tokenizer(tokenizer)
    }

    pub fn with_tokenizer(self, mut tokenizer: Option<Tokenizer>) -> Result<Self> {
        if let Some(tokenizer) = &mut tokenizer {
            let (tokens, config) = (tokenizer.vocabulary(), &self.architecture.config);
            // Gemma's has a special token for images, which its models of text have no row for.
            let is_special = |id: usize| tokenizer.added_token_is_special(id as u32) == Some(true);
            let is_needed = |id: usize| tokenizer.stops_at(id as u32) || tokenizer.start_token == Some(id as u32);
            ensure!(
                (config.vocabulary..tokens).all(|id| is_special(id) && !is_needed(id)),
                Input,
                "the tokenizer has {tokens} tokens, but the model's vocabulary is {}; they do not belong together",
                config.vocabulary
            );
            tokenizer.join_model(&config.end_tokens, config.context);
        }
        Ok(Self { tokenizer, ..self })
    }

    /// Takes the weights that training changes from a checkpoint.
    #[cfg(feature = "gui")]
    pub fn take_trained(&mut self, file: TensorFile) -> Result<()> {
        let adapters = self.architecture.parameters.lora.is_some();
        *(if adapters { &mut self.adapters } else { &mut self.base }) =
            Some(Stored::match_tensors(vec![file], &self.architecture.parameters, adapters)?);
        Ok(())
    }

    /// What tells this model from another, wherever its files are.
    pub fn identity(&self) -> Result<serde_json::Value> {
        let (parameters, config) =
            (&self.architecture.parameters, crc32fast::hash(self.architecture.config.to_json().to_string().as_bytes()));
        let scale = parameters.lora.as_ref().map(Lora::scale);
        Ok(
            serde_json::json!({ "parameters": parameters.count(), "bytes": parameters.bytes(), "config": config, "weights": self.base_checksum()?, "lora_scale": scale }),
        )
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(super::no_tokenizer)
    }

    pub fn recipe(&self) -> Recipe {
        if self.base.is_some() { Recipe::FineTuning } else { self.recipe }
    }

    /// Its files and folders, and those of any base.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.base.iter().chain(&self.adapters).flat_map(Stored::paths).collect()
    }

    /// The file that the weights which training changes come from.
    pub fn trained_file(&self) -> Option<&TensorFile> {
        let Stored::Safetensors(files, _) = self.adapters.as_ref().or(self.base.as_ref())? else { return None };
        files.first()
    }

    pub fn origin(&self) -> Origin {
        let checkpoint = self.trained_file().filter(|file| Place::inside(file).is_none()).and_then(|file| {
            Some((RunFolder::at(std::path::absolute(folder_of(&file.path)).ok()?), claimed_state(file)?.step))
        });
        Origin { checkpoint: checkpoint.filter(|(run, _)| run.is_run()), ..Origin::named(self.name.clone()) }
    }

    /// For a model that will not be trained. The device may then lay its weights out as products read them best.
    pub fn frozen(mut self) -> Self {
        self.architecture.set_base_trains(false);
        self
    }

    /// For a model whose use is not known: a GGUF file's matrices are not widened until they are to train.
    pub fn in_its_files_types(self) -> Self {
        if matches!(self.base, Some(Stored::Gguf(_))) { self.frozen() } else { self }
    }

    /// As [`FoundModel::build`], on the device that suits the `job` if `auto` has left that open.
    pub fn build_for(&self, device: &Device, job: impl FnOnce(&Architecture) -> Job) -> Result<Model> {
        device.try_for(job(&self.architecture), |device| self.build(device))
    }

    /// Allocates the weights and fills them.
    pub fn build(&self, device: &Device) -> Result<Model> {
        self.build_as(self.architecture.stored_for(device.precision_for(self.precision).0), device)
    }

    /// The same, as an `architecture` that differs from its own only in how it is stored.
    pub fn build_as(&self, architecture: Architecture, device: &Device) -> Result<Model> {
        let (backend, mut model, mut staging) =
            (&*device.backend, self.allocate(architecture, device)?, Default::default());
        for (index, (parameter, tensor)) in model.architecture.parameters.iter().zip(&mut model.weights.0).enumerate() {
            self.load(backend, tensor, (index, parameter), &mut staging)?;
        }
        model.for_use()
    }

    /// Fills `tensors`, which are shaped as those of a `trained` copy of this model that train, with its own values.
    pub fn load_trainable(&self, trained: &Model, tensors: &mut [Option<Tensor>]) -> Result<()> {
        let shapes =
            |list: &[Parameter]| Vec::from_iter(list.iter().map(|parameter| (parameter.name.clone(), parameter.shape)));
        ensure!(
            shapes(&self.architecture.parameters) == shapes(trained.parameters()),
            Input,
            "it has other parameters now"
        );
        let (mut staging, parameters) = (Default::default(), self.architecture.parameters.iter().enumerate());
        let mut each = parameters.zip(tensors).filter_map(|(parameter, tensor)| Some((parameter, tensor.as_mut()?)));
        each.try_for_each(|(parameter, tensor)| self.load(trained.backend(), tensor, parameter, &mut staging))
    }

    fn load(
        &self,
        backend: &dyn Backend,
        to: &mut Tensor,
        (index, parameter): (usize, &Parameter),
        staging: &mut Staging,
    ) -> Result<()> {
        // The copies that new adapters have of the base's parameters start as those.
        let (adapters, base) = (self.adapters.as_ref().filter(|_| parameter.is_in_file(true)), self.base.as_ref());
        match adapters.or(base.filter(|_| !parameter.is_adapter())) {
            Some(stored) => stored.load(backend, to, parameter, staging),
            None => backend.write(to, 0, &parameter.initial_values(crate::mix(&[self.seed, index as u64]))),
        }
    }

    /// With weights that are all zero.
    pub fn allocate(&self, architecture: Architecture, device: &Device) -> Result<Model> {
        let (weights, recipe) = (allocate_weights(&architecture, device)?, self.recipe());
        let (precision, backend, tokenizer) = (self.precision, device.backend.clone(), self.tokenizer.clone());
        let (device, origin) = (device.clone(), self.origin());
        Ok(Model { device, precision, backend, architecture, weights, tokenizer, recipe, origin })
    }
}
