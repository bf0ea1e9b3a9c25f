//! What the window does with a trainer besides taking its events: it lets it wait, goes on after its end, and keeps it
//! where there are no folders.

use super::Trainer;
use crate::error::ensure;
use crate::files::Sink;
use crate::formats::run_record::{Flags, History};
use crate::formats::tensor_file::TensorFile;
use crate::model::Architecture;
use crate::train::options::MAX_STEPS;
use crate::train::run::checkpoint::{self, Resumable};
use crate::train::{HeldOut, Host, Planned, Request};
use crate::{Model, Progress, Result};
use web_time::Duration;

impl Trainer {
    pub(crate) fn report_to(&mut self, progress: Progress) {
        self.planned.host.progress = progress;
    }

    /// Leaves time in which it waited out of `--minutes`.
    pub(crate) fn skip_time(&mut self, waited: Duration) {
        self.started += waited;
    }

    /// After it has finished or been stopped: goes on to this step, as a resumed run does.
    pub(crate) async fn go_on_to(&mut self, steps: u64) -> Result<()> {
        let (done, before) = (self.updates, self.plan().steps);
        ensure!(
            (done + 1..=MAX_STEPS).contains(&steps),
            Usage,
            "--until must be above the {done} steps that the run has made"
        );
        let progress = self.planned.host.progress.clone();
        self.clock = None;
        self.list_references(steps, true);
        if self.lacks_references() {
            let start = self.request().model_at_start(self.model.tokenizer.clone(), &progress)?;
            self.score_references_by(&start).await?;
        }
        let Planned { request, .. } = &mut self.planned;
        if steps != before || request.options.minutes.is_some() {
            request
                .asked
                .iter_mut()
                .for_each(|asked| (asked.steps, asked.epochs, asked.minutes) = (Some(steps), None, None));
            self.planned.settle_on(&self.model.architecture, self.model.recipe, steps)?;
            self.store_settings()?;
        }
        (self.stopping, self.ended) = (None, false);
        Ok(())
    }

    pub(crate) fn held_out(&self) -> Result<HeldOut> {
        HeldOut::new(self.planned.validation.clone(), self.plan().seq_len, self.request())
    }

    /// The model, which tells of these `settings` when it is exported.
    pub(crate) fn model_trained_with(&mut self, settings: Flags) -> &Model {
        self.model.origin.unsaved = settings;
        &self.model
    }

    /// Writes a checkpoint that belongs to no run, with `files` inside.
    pub(crate) async fn write_checkpoint(
        &self,
        sink: &mut (dyn Sink + Send),
        files: Vec<(&str, String)>,
    ) -> Result<()> {
        let resumable = Resumable { optimizer: &self.step.optimizer, preferences: self.preferences.as_ref() };
        checkpoint::write(sink, &self.model, Some(resumable), self.state(), files).await
    }

    /// Goes on from such a checkpoint of the run that `request` began. `make_room` is called before it allocates.
    pub(crate) fn restore(
        (mut request, history): (Request, &History),
        checkpoint: TensorFile,
        host: Host,
        make_room: impl FnOnce(&Planned, &Architecture),
    ) -> Result<Self> {
        let sources = request.sources(&host.progress)?;
        let mut model = request.find_model(request.choose_tokenizer(&sources, &host.progress)?, &host.progress)?;
        let (recipe, checksum) = (model.recipe(), model.base_checksum()?);
        let is_same =
            std::mem::replace(&mut request.model_checksum, checksum).is_none_or(|then| Some(then) == checksum);
        ensure!(is_same, Input, "{} has changed since the run began", request.model);
        model.take_trained(checkpoint)?;
        let data = request.read(&sources, model.tokenizer.as_ref(), model.architecture.config.context)?;
        let planned = Planned::new(request, &model.architecture, recipe, data, host)?;
        make_room(&planned, &model.architecture);
        let mut trainer = Self::start(&model, planned, model.trained_file())?;
        (trainer.model.recipe, trainer.validations) = (recipe, history.validations.clone());
        Ok(trainer)
    }
}
