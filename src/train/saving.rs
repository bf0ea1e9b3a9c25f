//! How a trainer takes a run, and writes its checkpoints.

use super::run::checkpoint::{self, Resumable};
use super::run::{Run, Settings};
use super::{Event, Trainer};
use crate::formats::checkpoint::State;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::History;
use crate::formats::tensor_file::TensorFile;
use crate::{Progress, Result};
use serde_json::json;
use std::path::Path;
use web_time::{Duration, Instant};

pub(super) const SAVE_INTERVAL: Duration = Duration::from_secs(300);

impl Trainer {
    /// Writes a checkpoint into `folder`, from which [`Trainer::resume`] goes on, and which is a model too.
    /// From then on the folder is this trainer's run, and gets its checkpoints and metrics as they fall due.
    /// A folder that holds another run or a model is refused.
    pub async fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let metrics =
            if self.is_announced() { format!("{}\n", json!(Event::Plan(self.plan().clone()))) } else { String::new() };
        self.save_after(folder.as_ref(), &metrics).await
    }

    /// As `save`. If the run is new, these lines start its metrics.
    pub(crate) async fn save_after(&mut self, folder: &Path, metrics: &str) -> Result<()> {
        if !self.run.as_ref().is_some_and(|run| run.is_in(&RunFolder::at(folder))) {
            self.planned.check_folder(folder, false)?;
            self.begin_run(folder, metrics, false)?;
        }
        self.save_latest().await
    }

    /// A checkpoint that is not among the events.
    pub(super) async fn save_latest(&mut self) -> Result<()> {
        let event = self.checkpoint(None).await?;
        let _ = self.record(&event); // the checkpoint is whole even if its line cannot be written
        Ok(())
    }

    /// Makes `folder` this trainer's run.
    pub(crate) fn begin_run(&mut self, folder: &Path, metrics: &str, overwrite: bool) -> Result<()> {
        self.keep_in(Run::begin(RunFolder::at(folder), &self.model, metrics, overwrite, &self.planned.host.progress)?)
    }

    pub(super) fn keep_in(&mut self, mut run: Run) -> Result<()> {
        if let Some((file, state)) = run.best().filter(|_| self.planned.validation.is_some()) {
            run.best_loss = match state.validation_loss {
                Some(loss) if state.validation_windows == Some(self.planned.validation_windows()) => loss,
                // Losses on other windows cannot be compared.
                _ => self.validation_loss_of(&file).unwrap_or(f64::INFINITY),
            };
        }
        run.continue_at(self.steps_done(), &self.settings())?;
        self.model.parameters().lora.as_ref().map_or(Ok(()), |lora| run.note_base(&lora.base))?;
        if !self.is_announced() {
            self.validations = History::read(&run.folder).validations;
            self.stop_if_out_of_patience();
        }
        self.run = Some(run);
        Ok(())
    }

    /// Of a checkpoint's weights, before the first step. They borrow the gradients' memory.
    fn validation_loss_of(&mut self, file: &TensorFile) -> Result<f64> {
        checkpoint::read_weights(&mut self.step.gradients.tensors, &self.model, file)?;
        let loss = async |trainer: &mut Self| Ok(trainer.evaluate(&Progress::silent()).await?.0.loss);
        pollster::block_on(self.with_gradients_as_weights(loss))
    }

    /// Does `work` with what the gradients' memory holds in place of the weights that train.
    pub(super) async fn with_gradients_as_weights<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let exchange = |Self { model, step, .. }: &mut Self| {
            let pairs = model.weights.0.iter_mut().zip(&mut step.gradients.tensors);
            pairs.for_each(|(own, other)| other.iter_mut().for_each(|other| std::mem::swap(own, other)));
        };
        exchange(self);
        let result = work(self).await;
        exchange(self);
        result
    }

    /// After they have changed.
    pub(super) fn store_settings(&mut self) -> Result<()> {
        let settings = self.settings();
        self.run.as_mut().map_or(Ok(()), |run| run.store_settings(&settings))
    }

    /// Where its run is now.
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.run.as_ref().map(|run| &*run.folder.path)
    }

    pub(super) fn state(&self) -> State {
        State { step: self.steps_done(), loss_scale: self.loss_scale, ..State::default() }
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings::new(self.planned.request.clone(), self.plan().ranks, self.planned.fingerprints.clone())
    }

    /// Saves the best weights, given their validation loss, or else the latest state.
    pub(super) async fn checkpoint(&mut self, validation_loss: Option<f64>) -> Result<Event> {
        let state @ State { step, .. } = self.state();
        let (run, best) = (self.run.as_mut().expect("queued only with a run"), validation_loss.is_some());
        let validation_windows = best.then(|| self.planned.validation_windows());
        let state = State { validation_loss, validation_windows, ..state };
        let resumable = Resumable { optimizer: &self.step.optimizer, preferences: self.preferences.as_ref() };
        let path = run.save(&self.model, (!best).then_some(resumable), state).await?;
        if !best {
            self.saved = (step, Instant::now());
        }
        Ok(Event::Checkpoint { step, path: path.display().to_string(), best })
    }
}
