//! Where a model's files are: a folder, the hub, or inside one checkpoint. A preset has none.

use super::presets::{PRESET_NAMES, is_preset};
use crate::error::{ensure, error};
use crate::files::read_small_text;
use crate::formats::gguf::GgufFile;
use crate::formats::hub::{self, Repository};
use crate::formats::peft;
use crate::formats::run_folder::RunFolder;
use crate::formats::tensor_file::TensorFile;
use crate::{Progress, Result, Tokenizer};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub(crate) const WEIGHTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// Where it exists, it overrides the template in `tokenizer_config.json`.
pub(super) const TEMPLATE: &str = "chat_template.jinja";

pub(crate) fn holds_model(name: &str) -> bool {
    GgufFile::is_at(Path::new(name))
        || RunFolder::at(name).latest().is_file()
        || [WEIGHTS[0], WEIGHTS[1], peft::WEIGHTS].iter().any(|file| Path::new(name).join(file).is_file())
}

/// A model's folder, and the small files that it may have there.
pub(super) fn model_paths(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let settings = ["config.json", peft::CONFIG, WEIGHTS[1], "generation_config.json", TEMPLATE];
    let tokenizer = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"];
    [folder.to_owned()].into_iter().chain(settings.into_iter().chain(tokenizer).map(|name| folder.join(name)))
}

/// What is read for the tokenizer that `name` stands for, if that is a file or a folder.
pub(crate) fn tokenizer_paths(name: &str) -> Vec<PathBuf> {
    match Place::locate(name, None, &Progress::silent()) {
        Ok((_, Some(file))) => vec![file],
        Ok((Place::Folder(folder), _)) if !is_preset(name) => {
            model_paths(&folder).chain([WEIGHTS[0], peft::WEIGHTS].map(|file| folder.join(file))).collect()
        }
        _ => Vec::new(),
    }
}

fn is_alias(name: &str) -> bool {
    hub::repository_id(name).is_some_and(|id| id != name) && !holds_model(name)
}

/// A name for the same model that holds from any working folder, and for other programs.
pub(crate) fn lasting_name(name: &str) -> String {
    match std::path::absolute(name) {
        Ok(path) if path.exists() && !is_alias(name) && !is_preset(name) => path.to_string_lossy().into_owned(),
        _ => hub::repository_id(name).unwrap_or(name).to_owned(),
    }
}

pub(crate) enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
    /// The texts of the small files, by name.
    Texts(HashMap<String, String>),
}

impl Place {
    /// The place that `name` means, and the file if it names one. Only the hub has revisions.
    pub(super) fn locate(name: &str, revision: Option<&str>, progress: &Progress) -> Result<(Self, Option<PathBuf>)> {
        let (path, is_alias) = (Path::new(name), is_alias(name));
        match hub::repository_id(name) {
            _ if path.is_dir() && !is_alias => Ok((Self::Folder(path.to_owned()), None)),
            _ if path.is_file() && !is_alias => {
                Ok((Self::Folder(path.parent().unwrap_or(path).to_owned()), Some(path.to_owned())))
            }
            // `runs/typo` is a missing folder, not a repository, where `runs` exists.
            Some(id) if is_alias || !path.parent().is_some_and(Path::is_dir) => {
                Ok((Self::Hub(Repository::new(id, progress)?.at(revision)?.into()), None))
            }
            _ => Err(error!(
                Input,
                "there is no model `{name}`: it is no file or folder, none of the presets {PRESET_NAMES}, and no hub id such as gpt2 or owner/name"
            )),
        }
    }

    /// A checkpoint that travels alone holds the small files in its metadata.
    pub fn inside(file: &TensorFile) -> Option<Self> {
        file.header.metadata().clone().filter(|texts| texts.contains_key("config.json")).map(Self::Texts)
    }

    pub(super) fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(names.iter().map(|name| folder.join(name)).find(|path| path.is_file())),
            Self::Hub(repository) => repository.first_of(names),
            Self::Texts(_) => Ok(None),
        }
    }

    /// Parses a small file, if it is there.
    pub(super) fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        if let Self::Texts(texts) = self {
            return texts.get(name).map(|text| parse(text).map_err(|error| error.within(name))).transpose();
        }
        self.first_of(&[name])?
            .map(|path| parse(&read_small_text(&path)?).map_err(|error| error.within(path.display())))
            .transpose()
    }

    /// A file that a model can do without.
    fn optional(&self, name: &str) -> Result<Option<String>> {
        match self {
            Self::Hub(repository) => repository.optional(name)?.map(|path| read_small_text(&path)).transpose(),
            _ => self.parse(name, |text| Ok(text.to_owned())),
        }
    }

    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let tokenizer = match self.first_of(&["tokenizer.json", "vocab.json"])? {
            Some(path) if path.ends_with("vocab.json") => {
                let merges = self
                    .first_of(&["merges.txt"])?
                    .ok_or_else(|| error!(Input, "{} has no merges.txt beside it", path.display()))?;
                Some(Tokenizer::read_pair(&path, &merges)?)
            }
            _ => self.parse("tokenizer.json", Tokenizer::from_json)?,
        };
        let Some(mut tokenizer) = tokenizer else { return Ok(None) };
        self.optional("tokenizer_config.json")?
            .map_or(Ok(()), |text| tokenizer.configure(&text).map_err(|error| error.within("tokenizer_config.json")))?;
        if let Some(template) = self.optional(TEMPLATE)? {
            tokenizer.chat_template = Some(template);
            tokenizer.tool_template = self.optional("additional_chat_templates/tool_use.jinja")?;
        }
        self.optional("generation_config.json")?.map_or(Ok(()), |text| {
            tokenizer.configure_generation(&text).map_err(|error| error.within("generation_config.json"))
        })?;
        Ok(Some(tokenizer))
    }

    /// The files of weights that `path` is, or lists.
    pub(super) fn open_weights(&self, path: &Path) -> Result<Vec<TensorFile>> {
        if !path.ends_with(WEIGHTS[1]) {
            return Ok(vec![TensorFile::open(path)?]);
        }
        let shard = |name: &String| {
            TensorFile::open(
                &self
                    .first_of(&[name])?
                    .ok_or_else(|| error!(Input, "{name}, which {} lists, is missing", path.display()))?,
            )
        };
        shards_in(path, &read_small_text(path)?)?.iter().map(shard).collect()
    }
}

/// The files of weights that an index at `path` lists in its `text`.
pub(crate) fn shards_in(path: &Path, text: &str) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = path.display();
    let index: Index = serde_json::from_str(text).map_err(|cause| error!(Input, "{path} is damaged: {cause}"))?;
    ensure!(!index.weight_map.is_empty(), Input, "{path} lists no files");
    let checked = |name: String| {
        ensure!(hub::is_plain_name(&name), Input, "{path} lists `{name}`, which is not a plain file name");
        Ok(name)
    };
    index.weight_map.into_values().map(checked).collect()
}
