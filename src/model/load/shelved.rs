//! Models whose files are in memory, as a browser has them.

use super::FoundModel;
use super::place::{Place, TEMPLATE, WEIGHTS, lasting_name, shards_in};
use crate::Result;
use crate::error::error;
use crate::files::{Blob, Shelf, small_text};
use crate::formats::gguf::GgufFile;
use crate::formats::tensor_file::TensorFile;
use std::path::Path;

/// What describes a model beside its weights. It needs the first two.
pub(crate) const SMALL_FILES: [&str; 6] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
];

pub(super) fn has_weights(name: &str, shelf: &Shelf) -> bool {
    shelf.0.contains_key(name) || shelf.within(&lasting_name(name)).any(|(file, _)| file.ends_with(".safetensors"))
}

impl Place {
    /// The small files of a model's folder, if the shelf has that.
    pub fn on_shelf(name: &str, shelf: &Shelf) -> Result<Option<Self>> {
        let folder = lasting_name(name);
        let small = shelf.within(&folder).filter(|(file, _)| SMALL_FILES.contains(file));
        let texts = small.map(|(file, bytes)| Ok((file.to_owned(), small_text(Path::new(file), bytes)?)));
        let texts = texts.collect::<Result<_>>()?;
        Ok(shelf.within(&folder).next().map(|_| Self::Texts(texts)))
    }
}

impl FoundModel {
    /// `None` if the shelf has no file or folder of this name.
    pub(super) fn on_shelf(name: &str, shelf: &Shelf) -> Option<Result<Self>> {
        let Some(bytes) = shelf.0.get(name) else {
            let place = Place::on_shelf(name, shelf).transpose()?;
            return Some(place.and_then(|place| Self::in_shelf_folder(&lasting_name(name), &place, shelf)));
        };
        let (path, blob) = (Path::new(name), Blob::Memory(bytes.clone()));
        if GgufFile::starts(bytes) || GgufFile::is_at(path) {
            return Some(Self::from_gguf(path, blob).map_err(|error| error.within(name)));
        }
        Some(TensorFile::new(path, blob).and_then(|file| {
            let alone = || error!(Input, "{name} holds weights alone; open it with its config.json and tokenizer.json");
            Self::from_files(&Place::inside(&file).ok_or_else(alone)?, vec![file])
        }))
    }

    fn in_shelf_folder(folder: &str, place: &Place, shelf: &Shelf) -> Result<Self> {
        let ([whole, index], bytes_of) = (WEIGHTS, |file: &str| shelf.0.get(&format!("{folder}/{file}")));
        let names = match bytes_of(index).filter(|_| bytes_of(whole).is_none()) {
            Some(bytes) => shards_in(Path::new(index), &small_text(Path::new(index), bytes)?)?,
            None => [whole.to_owned()].into(),
        };
        let open = |file: &String| {
            let bytes = bytes_of(file).ok_or_else(|| error!(Input, "{folder} has no {file}"))?;
            TensorFile::new(Path::new(file), Blob::Memory(bytes.clone()))
        };
        let files = names.iter().map(open).collect::<Result<_>>()?;
        Self::from_files(place, files)
    }
}
