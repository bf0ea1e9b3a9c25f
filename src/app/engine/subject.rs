//! The model that is judged, talked to or exported: the live run's own, or one that is loaded for it.

use super::Engine;
use crate::app::Setup;
use crate::app::protocol::{Format, Subject};
use crate::app::state::Traits;
use crate::error::error;
use crate::formats::run_record::state_in;
use crate::formats::{llmc, whereabouts};
use crate::model::load::{FoundModel, fits_gguf, lasting_name};
use crate::model::{Architecture, Cost};
use crate::{Model, ModelOptions, Result, Tokenizer, WeightType};
use std::path::Path;

/// What tells some weights from any others that the engine may be asked for, and the step that they are from.
pub(super) type Identity = (String, u64);

pub(super) struct Loaded(Identity, Model);

pub(super) fn traits_of(model: &Architecture, tokenizer: Option<&Tokenizer>) -> Traits {
    let (lora, fits_gguf) = (model.parameters.lora.as_ref(), fits_gguf(&model.config, tokenizer));
    let fitting = [
        (Format::Gguf, fits_gguf),
        (Format::Peft, lora.is_some()),
        (Format::GgufLora, fits_gguf && lora.is_some_and(|lora| lora.saved.is_empty())),
        (Format::Llmc, llmc::model_header(&model.config).is_ok()),
    ];
    Traits {
        has_template: tokenizer.is_some_and(|tokenizer| tokenizer.chat_template.is_some()),
        unfit: fitting.into_iter().filter_map(|(format, fits)| (!fits).then_some(format)).collect(),
    }
}

impl Engine {
    pub(super) fn is_live(&self, subject: Subject) -> bool {
        subject == Subject::Latest && self.trainer().is_some()
    }

    fn checkpoint(&self, subject: Subject) -> Result<std::path::PathBuf> {
        let folder = self.run.as_ref().and_then(|run| run.folder());
        let folder =
            folder.ok_or_else(|| error!(Usage, "there is no tuned model yet; start a run, or open one under Runs"))?;
        let path = if subject == Subject::Best { Some(folder.best()) } else { folder.weights()? };
        // By way of `.`, so that a run called `owner/name` is not taken for a model of the hub.
        Ok(Path::new(".").join(path.unwrap_or(folder.latest())))
    }

    /// From the run's folder.
    pub(super) fn find_saved(&self, subject: Subject, weights: WeightType) -> Result<FoundModel> {
        let options = ModelOptions { weights, progress: self.progress(), ..ModelOptions::default() };
        FoundModel::find(&lasting_name(&self.checkpoint(subject)?.to_string_lossy()), &options)
    }

    /// As the run in hand began. `tuned` is its model now.
    pub(super) fn find_base(&self, tuned: &Model, weights: WeightType) -> Result<FoundModel> {
        let run = self.run.as_ref().expect("a tuned model is a run's");
        let mut request = run.request().clone();
        request.model = match (&tuned.parameters().lora, run.folder()) {
            (Some(lora), _) if request.model_options.lora_rank.is_some() || request.model.is_empty() => {
                lora.base.clone()
            }
            (_, Some(folder)) => whereabouts::existing(&request.model, &folder.path),
            _ => request.model,
        };
        request.model_options.weights = weights;
        request.model_at_start(tuned.tokenizer.clone(), &self.progress())
    }

    /// Loads it, unless it is in memory. `setup` names the chosen model.
    pub(super) async fn load(&mut self, subject: Subject, setup: &Setup) -> Result<Identity> {
        let identity = match (subject, self.trainer()) {
            (Subject::Latest, Some(trainer)) => return Ok((String::new(), trainer.steps_done())),
            (Subject::Chosen, _) => (format!("{setup:?}"), 0),
            _ => self
                .checkpoint(subject)
                .map(|path| (path.display().to_string(), state_in(&path).map_or(0, |state| state.step)))?,
        };
        self.loaded.take_if(|loaded| loaded.0 != identity);
        if self.loaded.is_none() {
            let found = if subject == Subject::Chosen {
                let mut request = self.request_of(setup).await?;
                self.fetch_for(&mut request, true).await?;
                request.find_model(None, &self.progress())?
            } else {
                let weights = self.run_mut()?.request().model_options.weights;
                self.find_saved(subject, weights)?
            };
            let model = found.frozen().build_for(&self.device().await?, Cost::of_token_decoded)?;
            self.loaded = Some(Loaded(identity.clone(), model));
        }
        Ok(identity)
    }

    /// Once it is loaded.
    pub(super) fn model(&self, subject: Subject) -> &Model {
        match self.trainer().filter(|_| subject == Subject::Latest) {
            Some(trainer) => trainer.model(),
            None => &self.loaded.as_ref().expect("it has been loaded").1,
        }
    }
}
