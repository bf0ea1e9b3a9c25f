//! From the name that a user gives to a model on a device.

use super::parameters::ParameterList;
use super::stored::Stored;
use super::{Architecture, Model};
use crate::backend::Memory;
use crate::error::{ensure, error};
use crate::formats::files::{RUN_LOCK, read_json, read_small_text};
use crate::formats::gpt2_config::Gpt2Config;
use crate::formats::hub::{self, Repository};
use crate::formats::{checkpoint, llmc};
use crate::{Device, Progress, Result, Tokenizer};
use indicatif::HumanBytes;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// How to load a model. Start from the default and set what you need. All but `progress` concern presets.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Seeds the starting weights.
    pub seed: u64,
    /// The number of blocks.
    pub layers: Option<usize>,
    /// The number of attention heads, which must divide the width.
    pub heads: Option<usize>,
    /// The width of the residual stream.
    pub width: Option<usize>,
    /// The longest sequence.
    pub context: Option<usize>,
    /// The default is bytes for `tiny` and `mini`, and GPT-2's for `d12`.
    #[serde(skip)]
    pub tokenizer: Option<Tokenizer>,
    /// Where the progress of downloads goes.
    #[serde(skip)]
    pub progress: Progress,
}

/// Name, then context, layers, heads and width.
const PRESETS: [(&str, [usize; 4]); 3] =
    [("tiny", [64, 4, 4, 128]), ("mini", [256, 6, 6, 384]), ("d12", [1024, 12, 12, 768])];

/// A folder of the same name wins only if it holds a model.
pub(crate) fn is_preset(name: &str) -> bool {
    PRESETS.iter().any(|(preset, _)| *preset == name) && !holds_model(name)
}

pub(crate) fn is_alias(name: &str) -> bool {
    hub::repository_id(name).is_some_and(|id| id != name) && !holds_model(name)
}

fn holds_model(name: &str) -> bool {
    [checkpoint::LATEST, WEIGHTS[0], WEIGHTS[1]].iter().any(|file| Path::new(name).join(file).is_file())
}

const WEIGHTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// Where a model's files are.
enum Place {
    Folder(PathBuf),
    Hub(Repository),
}

impl Place {
    fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(names.iter().map(|name| folder.join(name)).find(|path| path.is_file())),
            Self::Hub(repository) => repository.first_of(names),
        }
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let Some(path) = self.first_of(&["tokenizer.json", "vocab.json"])? else { return Ok(None) };
        if path.ends_with("tokenizer.json") {
            return Tokenizer::read(&path).map(Some);
        }
        let merges = self
            .first_of(&["merges.txt"])?
            .ok_or_else(|| error!(Input, "{} has no merges.txt beside it", path.display()))?;
        Tokenizer::read_pair(&path, &merges).map(Some)
    }

    /// The files that an index lists.
    fn shards(&self, index: &Path) -> Result<Vec<PathBuf>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
        let shard = |name: &String| {
            ensure!(
                hub::is_plain_name(name),
                Input,
                "{} lists `{name}`, which is not a plain file name",
                index.display()
            );
            self.first_of(&[name])?.ok_or_else(|| error!(Input, "{name}, which {} lists, is missing", index.display()))
        };
        names.iter().map(shard).collect()
    }
}

/// The place that `name` means, and the file if it names one.
fn locate(name: &str, progress: &Progress) -> Result<(Place, Option<PathBuf>)> {
    let (path, id) = (Path::new(name), hub::repository_id(name));
    let is_alias = is_alias(name);
    match id {
        _ if path.is_dir() && !is_alias => Ok((Place::Folder(path.to_owned()), None)),
        _ if path.is_file() && !is_alias => {
            Ok((Place::Folder(path.parent().unwrap_or(path).to_owned()), Some(path.to_owned())))
        }
        // `runs/typo` is a missing folder, not a repository, where `runs` exists.
        Some(id) if is_alias || !path.parent().is_some_and(Path::is_dir) => {
            Ok((Place::Hub(Repository::new(id, progress)?), None))
        }
        _ => Err(error!(
            Input,
            "there is no model `{name}`: it is no file or folder, no preset (tiny, mini, d12), and no hub id such as gpt2 or owner/name"
        )),
    }
}

/// A model's tokenizer, without its weights.
pub(crate) fn load_tokenizer(name: &str, progress: &Progress) -> Result<Tokenizer> {
    if is_preset(name) {
        return if name == "d12" { load_tokenizer("gpt2", progress) } else { Ok(Tokenizer::bytes()) };
    }
    let tokenizer = match locate(name, progress)? {
        (place, None) => place.tokenizer()?,
        (_, Some(file)) if file.extension().is_some_and(|extension| extension == "json") => {
            Some(Tokenizer::read(&file)?)
        }
        (_, Some(_)) => {
            Blueprint::find(name, &ModelOptions { progress: progress.clone(), ..ModelOptions::default() })?.tokenizer
        }
    };
    tokenizer.ok_or_else(|| error!(Input, "{name} has no tokenizer: there is no tokenizer.json or vocab.json"))
}

/// A model that has been found and checked, but has no memory yet.
pub(crate) struct Blueprint {
    pub architecture: Architecture,
    pub parameters: ParameterList,
    pub tokenizer: Option<Tokenizer>,
    origin: Origin,
}

enum Origin {
    Seed(u64),
    Files(Stored),
}

impl Blueprint {
    pub fn find(name: &str, options: &ModelOptions) -> Result<Self> {
        if let Some((_, [context, layers, heads, width])) =
            PRESETS.into_iter().find(|(preset, _)| *preset == name && is_preset(name))
        {
            let tokenizer = options.tokenizer.clone().map_or_else(|| load_tokenizer(name, &options.progress), Ok)?;
            let sizes =
                [(options.context, context), (options.layers, layers), (options.heads, heads), (options.width, width)];
            let [context, layers, heads, width] = sizes.map(|(chosen, preset)| chosen.unwrap_or(preset));
            let config = Gpt2Config {
                end_token: tokenizer.end_token,
                ..Gpt2Config::standard(tokenizer.vocabulary(), context, layers, heads, width)
            };
            config.check().map_err(|cause| error!(Usage, "{cause}; change --layers, --heads, --width or --seq-len"))?;
            return Ok(Self { tokenizer: Some(tokenizer), ..Self::random(config, options.seed) });
        }
        let reshaped = options.layers.or(options.heads).or(options.width).or(options.context).is_some()
            || options.tokenizer.is_some();
        ensure!(
            !reshaped,
            Usage,
            "{name} has its own size and tokenizer; those settings apply to the presets tiny, mini and d12"
        );

        let (place, file) = locate(name, &options.progress)?;
        if let Some(file) =
            file.as_ref().filter(|file| file.extension().is_none_or(|extension| extension != "safetensors"))
        {
            return Self::from_llmc(file, &options.progress);
        }
        let is_run = matches!(&place, Place::Folder(folder) if folder.join(RUN_LOCK).exists() || folder.join(checkpoint::LATEST).exists());
        let config = place
            .first_of(&["config.json"])?
            .ok_or_else(|| error!(Input, "there is no model at {name}: its config.json is missing"))?;
        let config =
            Gpt2Config::from_json(&read_small_text(&config)?).map_err(|error| error.within(config.display()))?;
        let weights = match file {
            Some(file) => file,
            None if is_run => place
                .first_of(&[checkpoint::LATEST])?
                .ok_or_else(|| error!(Input, "the run {name} has saved no checkpoint yet"))?,
            None => place.first_of(&WEIGHTS)?.ok_or_else(|| {
                error!(Input, "{name} has no model.safetensors; weights in other formats must be converted first")
            })?,
        };
        let files = if weights.ends_with(WEIGHTS[1]) { place.shards(&weights)? } else { vec![weights] };
        let (architecture, parameters) = Architecture::new(config);
        let origin = Origin::Files(Stored::open_safetensors(&files, &parameters)?);
        Self { architecture, parameters, tokenizer: None, origin }.with_tokenizer(place.tokenizer()?)
    }

    /// Random weights and no tokenizer.
    pub fn random(config: Gpt2Config, seed: u64) -> Self {
        let (architecture, parameters) = Architecture::new(config);
        Self { architecture, parameters, tokenizer: None, origin: Origin::Seed(seed) }
    }

    fn from_llmc(path: &Path, progress: &Progress) -> Result<Self> {
        let file = llmc::ModelFile::open(path).map_err(|error| error.within(path.display()))?;
        // The format holds no tokenizer. Our exports leave one beside it, and llm.c's own models use GPT-2's.
        let beside = path.with_extension("tokenizer.json");
        let tokenizer = match beside.is_file() {
            true => Some(Tokenizer::read(&beside)?),
            false if file.config.vocabulary != 50257 => None,
            false => load_tokenizer("gpt2", progress)
                .inspect_err(|error| progress.notice(&format!("Going on without a tokenizer: {error}.")))
                .ok(),
        };
        let end_token = tokenizer.as_ref().map_or(file.config.end_token, |tokenizer| tokenizer.end_token);
        let (architecture, parameters) = Architecture::new(Gpt2Config { end_token, ..file.config });
        Self { architecture, parameters, tokenizer: None, origin: Origin::Files(Stored::Llmc(file)) }
            .with_tokenizer(tokenizer)
    }

    fn with_tokenizer(self, mut tokenizer: Option<Tokenizer>) -> Result<Self> {
        if let Some(tokenizer) = &mut tokenizer {
            let (tokens, rows) = (tokenizer.vocabulary(), self.architecture.config.vocabulary);
            ensure!(
                tokens <= rows,
                Input,
                "the tokenizer has {tokens} tokens, but the model's vocabulary is {rows}; they do not belong together"
            );
            tokenizer.end_token = self.architecture.config.end_token.or(tokenizer.end_token);
        }
        Ok(Self { tokenizer, ..self })
    }

    pub fn is_from_scratch(&self) -> bool {
        matches!(self.origin, Origin::Seed(_))
    }

    /// Allocates the weights and fills them.
    pub fn build(self, device: &Device) -> Result<Model> {
        let (backend, from_scratch) = (&*device.backend, self.is_from_scratch());
        let (needed, free) = (self.parameters.count().saturating_mul(4), device.free_memory().unwrap_or(u64::MAX));
        ensure!(
            needed <= free,
            Memory,
            "the model's weights need {}, and {} is free; choose a smaller model",
            HumanBytes(needed),
            HumanBytes(free)
        );
        let mut weights = self.parameters.allocate(&mut Memory::allocating(backend))?;
        for (index, (parameter, tensor)) in self.parameters.iter().zip(&mut weights.0).enumerate() {
            match &self.origin {
                Origin::Seed(seed) => {
                    backend.write(tensor, 0, &parameter.initial_values(crate::mix(&[*seed, index as u64])))?
                }
                Origin::Files(stored) => stored.load(backend, tensor, parameter)?,
            }
        }
        let Self { architecture, parameters, tokenizer, .. } = self;
        Ok(Model { device: device.clone(), architecture, parameters, weights, tokenizer, from_scratch })
    }
}
