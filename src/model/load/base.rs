//! The base that a model was tuned from: that of stored adapters, or the start of a run.

use super::FoundModel;
use super::place::{Place, lasting_name};
use super::presets::is_preset;
use super::stored::Stored;
use crate::error::{ensure, error};
use crate::files::folder_of;
use crate::formats::config::Config;
use crate::formats::peft::{self, Lora};
use crate::formats::run_record::StoredSettings;
use crate::formats::tensor_file::TensorFile;
use crate::formats::whereabouts;
use crate::model::architecture::HEAD;
use crate::model::parameters::Weights;
use crate::model::{Architecture, Origin};
use crate::{Error, Model, ModelOptions, Progress, Result};
use std::path::Path;

/// A base's configuration, as adapters with their own copy of the token table or the head change it.
fn config_with_saved(base: &Architecture, lora: &mut Lora, file: &TensorFile) -> Config {
    let (mut config, table) = (base.config.clone(), &base.parameters[0].name);
    let is_table = |name: &String| name == table || name == HEAD;
    lora.keeps_ties &= config.tied_head && lora.saved.contains(table);
    config.tied_head &= lora.keeps_ties || !lora.saved.iter().any(is_table);
    lora.saved.retain(|name| name != HEAD || !config.tied_head);
    // Such copies are mostly saved because tokens were added.
    let mut copies = file
        .header
        .tensors()
        .into_iter()
        .filter(|(name, _)| peft::saved_parameter(name).as_ref().is_some_and(is_table));
    let rows = copies.next().and_then(|(_, tensor)| tensor.shape.first().copied());
    config.vocabulary = rows.filter(|&rows| rows > 0 && !lora.saved.is_empty()).unwrap_or(config.vocabulary);
    config
}

impl FoundModel {
    /// `given` is where the user says that their base is.
    pub(super) fn from_adapters(
        name: &str,
        place: &Place,
        files: Vec<TensorFile>,
        given: Option<&str>,
        progress: &Progress,
    ) -> Result<Self> {
        let mut lora = place
            .parse(peft::CONFIG, |text| Lora::from_json(text, &files[0].header.offset_keys()))?
            .ok_or_else(|| error!(Input, "{name} has adapters, but no {}", peft::CONFIG))?;
        lora.base_checksum = lora.base_checksum.or_else(|| files[0].metadata(peft::BASE_CHECKSUM)?.parse().ok());
        let (base_name, base) = match given {
            Some(given) => (given.to_owned(), Self::given_base(name, given, &lora, progress)?),
            None => Self::find_base(&lora.base, Some(&lora), lora.base_checksum, folder_of(&files[0].path), progress)
                .map_err(|error| {
                let message = format!("the base model that {} of {name} names: {error}", peft::CONFIG);
                Error::new(error.kind(), message + "; if it is elsewhere, name it with --base")
            })?,
        };
        (lora.base, lora.base_checksum) = (lasting_name(&base_name), base.base_checksum()?);
        let architecture =
            base.architecture.rebuilt(config_with_saved(&base.architecture, &mut lora, &files[0]), Some(lora));
        let adapters = Some(Stored::match_tensors(files, &architecture.parameters, true)?);
        let mut tokenizer = if matches!(place, Place::Hub(_)) { None } else { place.tokenizer()? };
        // An adapter's own copy of the tokenizer may come without its base's `generation_config.json`.
        tokenizer.iter_mut().zip(&base.tokenizer).for_each(|(own, base)| own.inherit_stops(base));
        let tokenizer = tokenizer.or(base.tokenizer);
        Self { architecture, tokenizer: None, adapters, ..base }.with_tokenizer(tokenizer)
    }

    fn has_checksum(&self, checksum: Option<u32>) -> Result<bool> {
        Ok(checksum.is_none() || checksum == self.base_checksum()?)
    }

    fn given_base(name: &str, given: &str, lora: &Lora, progress: &Progress) -> Result<Self> {
        let base = Self::stored(given, Some(lora), None, progress).map_err(|error| error.within("--base"))?;
        ensure!(
            base.has_checksum(lora.base_checksum)?,
            Input,
            "--base {given} is a different model from {}, which the adapters in {name} were trained on",
            lora.base
        );
        Ok(base)
    }

    /// The model that a run of all the weights started from, if the run names one.
    pub fn start_of(origin: &Origin, options: &ModelOptions) -> Result<Option<Self>> {
        let Some(((run, _), name)) = origin.checkpoint.as_ref().zip(origin.setting("model")) else { return Ok(None) };
        if is_preset(&name) {
            return Ok(None);
        }
        let checksum = StoredSettings::read(run)?.0["model_checksum"].as_u64().map(|checksum| checksum as u32);
        let name = if checksum.is_some() { name } else { whereabouts::existing(&name, &run.path) };
        let (name, found) = Self::find_base(&name, None, checksum, &run.path, &options.progress)?;
        found.adjusted(&name, options).map(Some)
    }

    /// The model of this `name` or, if its `checksum` can confirm it, one near the `folder` of what was trained on it.
    fn find_base(
        name: &str,
        adapters: Option<&Lora>,
        checksum: Option<u32>,
        folder: &Path,
        progress: &Progress,
    ) -> Result<(String, Self)> {
        let changed =
            |name: &str| error!(Input, "{name} has changed since {} was trained on it; put it back", folder.display());
        let mut problem = match Self::stored(name, adapters, None, progress) {
            Ok(base) if base.has_checksum(checksum)? => return Ok((name.to_owned(), base)),
            Ok(_) => changed(name),
            Err(error) => error,
        };
        let guesses = whereabouts::guesses(&[name.into()], folder).into_iter().flatten();
        for guess in guesses.filter(|_| checksum.is_some()).map(|path| path.to_string_lossy().into_owned()) {
            match Self::stored(&guess, adapters, None, &Progress::silent()) {
                Ok(base) if base.has_checksum(checksum)? => {
                    progress.notice(&format!("The base model of {} is now {guess}.", folder.display()));
                    return Ok((guess, base));
                }
                Ok(_) if !Path::new(name).exists() => problem = changed(&guess),
                _ => {}
            }
        }
        Err(problem)
    }
}

impl Model {
    /// Without its adapters, in the memory that it has. The tokenizer stays, so that prompts are laid out as before.
    pub(crate) fn into_base(self) -> Result<Self> {
        let Some(lora) = self.parameters().lora.clone() else { return Ok(self) };
        let (weights, precision) = (self.parameters().weights, self.precision);
        // The base's own values of those parameters were never loaded.
        if !lora.saved.is_empty() {
            let device = self.device.clone();
            drop(self);
            let base = FoundModel::stored(&lora.base, Some(&lora), None, &Progress::default())?;
            return base
                .adjusted(&lora.base, &ModelOptions { weights, precision, ..ModelOptions::default() })?
                .frozen()
                .build(&device);
        }
        let mut architecture = self.architecture.rebuilt(self.config().clone(), None);
        architecture.parameters.weights = weights;
        architecture.set_base_trains(false);
        let tensors = self.weights.0.into_iter().zip(self.architecture.parameters.iter());
        let weights =
            Weights(tensors.filter(|(_, parameter)| !parameter.is_adapter()).map(|(tensor, _)| tensor).collect());
        Ok(Self { architecture, weights, origin: Origin::named(lora.base), ..self })
    }
}
