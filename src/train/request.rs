//! What was asked: a model and files by their names, and the options. The command line and the window each build one,
//! and a run stores it.

use super::TrainOptions;
use super::rates::EarlierEnd;
use super::selection::USUAL_EXAMPLE_LEN;
use crate::data::{Pairs, Sources, Split, check_length};
use crate::error::ensure;
use crate::model::load::{FoundModel, PRESET_NAMES, Place, is_preset, lasting_name, load_tokenizer, tokenizer_paths};
use crate::{DataOptions, Dataset, ModelOptions, Progress, Result, Tokenizer};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// What `--tokenizer` takes besides a model.
pub(crate) const TOKENIZER_KINDS: [&str; 4] = ["char", "character", "byte", "bpe"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Request {
    /// Empty if a program gave the model itself.
    pub model: String,
    pub model_options: ModelOptions,
    /// For a preset: `char`, `byte`, `bpe`, or a model whose tokenizer to borrow.
    pub tokenizer: Option<String>,
    pub vocab_size: Option<usize>,
    /// Empty if a program gave the tokens themselves.
    pub data: Vec<PathBuf>,
    pub val_data: Vec<PathBuf>,
    pub data_options: DataOptions,
    pub options: TrainOptions,
    /// The same before the plan settled them, so that another run can start from what was chosen alone.
    pub asked: Option<TrainOptions>,
    /// Of a sample of the weights that it starts from.
    pub model_checksum: Option<u32>,
    /// Whether a GPU has had no room for larger ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_small_loss_chunks: bool,
    /// How a run against the clock has moved its end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_ends: Vec<EarlierEnd>,
}

impl Request {
    /// Finds the model, and reads the training data and then any separate validation data. Last come the paths of all
    /// that it has read.
    pub(super) fn open(&mut self, progress: &Progress) -> Result<(FoundModel, Vec<Dataset>, Vec<PathBuf>)> {
        let sources = self.find_sources(progress)?;
        let model = self.find_model(self.choose_tokenizer(&sources, progress)?, progress)?;
        self.model_checksum = model.base_checksum()?;
        let data = self.read(&sources, model.tokenizer.as_ref(), model.architecture.config.context)?;
        let mut inputs = [model.paths(), self.data.clone(), self.val_data.clone()].concat();
        inputs.extend(sources.iter().flat_map(Sources::paths));
        inputs.extend(self.tokenizer.iter().flat_map(|name| tokenizer_paths(name)));
        Ok((model, data, inputs))
    }

    pub fn read(&self, sources: &[Sources], tokenizer: Option<&Tokenizer>, context: usize) -> Result<Vec<Dataset>> {
        // Tokenising can take long, so what would be refused afterwards is refused now.
        self.options.seq_len.map_or(Ok(()), |len| check_length(len, context))?;
        sources.iter().map(|sources| Dataset::read(sources, tokenizer)).collect()
    }

    /// Whether its data can be read again by these names.
    pub fn has_data_in_files(&self) -> bool {
        !self.data.is_empty() && self.data.iter().chain(&self.val_data).all(|path| path.as_os_str() != "-")
    }

    /// Makes its names hold from any working folder.
    pub(super) fn make_lasting(&mut self) {
        self.model = lasting_name(&self.model);
        if let Some(name) = self.tokenizer.as_mut().filter(|name| !TOKENIZER_KINDS.contains(&name.as_str())) {
            *name = lasting_name(name);
        }
        for path in self.data.iter_mut().chain(&mut self.val_data).filter(|path| path.is_file() || path.is_dir()) {
            *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
        }
    }

    /// For a new run: as [`Request::sources`], once any folder with validation files has become the validation data.
    pub fn find_sources(&mut self, progress: &Progress) -> Result<Vec<Sources>> {
        self.options.check()?;
        self.data_options.settled.fix_date();
        if self.options.dpo_beta.is_some() {
            self.data_options.settled.pairs = Pairs::Always;
        }
        let training = Sources::find(&self.data, Split::Training, &self.reading_options(progress))?;
        if self.val_data.is_empty() && self.options.val_fraction > 0.0 && !self.options.overfit_batch {
            self.val_data = training.with_validation.clone();
        }
        self.with_validation(training, progress)
    }

    /// The training data's, then any separate validation data's.
    pub fn sources(&self, progress: &Progress) -> Result<Vec<Sources>> {
        self.with_validation(Sources::find(&self.data, Split::Training, &self.reading_options(progress))?, progress)
    }

    fn with_validation(&self, training: Sources, progress: &Progress) -> Result<Vec<Sources>> {
        let find = || Sources::find(&self.val_data, Split::Validation, &self.reading_options(progress));
        [Ok(training)].into_iter().chain((!self.val_data.is_empty()).then(find)).collect()
    }

    pub fn reading_options(&self, progress: &Progress) -> DataOptions {
        let mut options = DataOptions { progress: progress.clone(), ..self.data_options.clone() };
        options.settled.longest_prompt.get_or_insert(self.options.seq_len.unwrap_or(USUAL_EXAMPLE_LEN));
        options
    }

    /// The model, to plan with. No weights are downloaded for that.
    pub fn outline_model(&self, sources: &[Sources], progress: &Progress) -> Result<FoundModel> {
        let options = ModelOptions { progress: progress.clone(), ..self.model_options.clone() };
        let whole = || self.find_model(self.choose_tokenizer(sources, progress)?, progress);
        FoundModel::outline(&self.model, &options)?.map_or_else(whole, Ok)
    }

    pub fn find_model(&self, tokenizer: Option<Tokenizer>, progress: &Progress) -> Result<FoundModel> {
        // Positions beyond the training length would stay untrained, so the small presets end there.
        let context = self
            .model_options
            .context
            .or(self.options.seq_len.filter(|_| is_preset(&self.model) && self.model != "d12"));
        FoundModel::find(
            &self.model,
            &ModelOptions {
                tokenizer,
                context,
                seed: self.options.seed,
                progress: progress.clone(),
                ..self.model_options.clone()
            },
        )
    }

    /// The model as its run began, with the `tokenizer` that it has had since.
    #[cfg(feature = "gui")]
    pub fn model_at_start(&self, tokenizer: Option<Tokenizer>, progress: &Progress) -> Result<FoundModel> {
        ensure!(!self.model.is_empty(), Input, "the run does not say what model it began with");
        let model = self.find_model(tokenizer.clone().filter(|_| is_preset(&self.model)), progress)?;
        let is_same = self.model_checksum.is_none() || model.base_checksum()? == self.model_checksum;
        ensure!(is_same, Input, "{} has changed since the run began", self.model);
        model.with_tokenizer(tokenizer)
    }

    pub(super) fn choose_tokenizer(&self, sources: &[Sources], progress: &Progress) -> Result<Option<Tokenizer>> {
        let for_tokens =
            || -> Result<_> { Ok(if sources[0].nanogpt_characters()?.is_some() { "char" } else { "gpt2" }) };
        let kind = match self.tokenizer.as_deref() {
            Some(kind) => kind,
            None if self.vocab_size.is_some() => "bpe",
            None if is_preset(&self.model) && sources[0].has_token_files() => for_tokens()?,
            None => return Ok(None),
        };
        ensure!(
            is_preset(&self.model),
            Usage,
            "{} has its own tokenizer; --tokenizer and --vocab-size apply to the presets {PRESET_NAMES}",
            self.model
        );
        ensure!(kind == "bpe" || self.vocab_size.is_none(), Usage, "--vocab-size applies to --tokenizer bpe");
        Ok(Some(match kind {
            "char" | "character" => sources[0].character_tokenizer(sources.get(1))?,
            "byte" => Tokenizer::bytes(),
            "bpe" => sources[0].train_tokenizer(self.vocab_size.unwrap_or(4096))?,
            model if let Some(place) = Place::on_shelf(model, &self.model_options.shelf)? => return place.tokenizer(),
            model => load_tokenizer(model, progress)
                .map_err(|error| error.within("--tokenizer takes char, byte, bpe, gpt2 or a model"))?,
        }))
    }
}
