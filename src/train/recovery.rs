//! What a trainer does after an error, so that no step is lost.

use super::Trainer;
use super::run::Run;
use crate::{Error, ErrorKind, Result};

impl Trainer {
    /// Moves the run to the CPU, if `error` is that a GPU which `auto` chose has run out of memory.
    pub(super) async fn go_on_with_cpu(&mut self, error: Error) -> Result<()> {
        let (cpu, architecture) = (self.model.device.cpu_instead(error)?, &self.model.architecture);
        self.planned.place_on(&cpu, architecture, self.model.recipe)?;
        let (mut model, mut step) = (self.model.copied_to(&cpu).await?, self.planned.allocate_step(architecture)?);
        self.planned.prepare(&mut model)?;
        let [to, from] = [&mut step, &mut self.step].map(|step| step.optimizer.state_mut().map(|(.., tensor)| tensor));
        self.model.copy_tensors(model.backend(), to.zip(from.map(|tensor| &*tensor)).collect()).await?;
        (self.model, self.step, self.backend) = (model, step, self.planned.backend()?);
        Ok(())
    }

    /// Returns `error`, with where the steps made so far have been saved.
    pub(super) async fn save_despite(&mut self, error: Error) -> Error {
        let is_safe = !self.is_unsaved() && self.run.as_mut().is_none_or(|run| run.find_folder().is_ok());
        // Weights on the brink of diverging must not replace a checkpoint from before.
        if is_safe || error.kind() == ErrorKind::Diverged {
            return error;
        }
        let saved = match self.save_latest().await {
            Err(again) if again.kind() == ErrorKind::Io => self.save_elsewhere().await.ok_or(again),
            saved => saved,
        };
        let (step, folder) = (self.steps_done(), self.folder().unwrap_or("".as_ref()).display());
        let outcome = match saved {
            Ok(()) => format!("step {step} is saved in {folder}; continue with: tilegrad train --resume {folder}"),
            Err(again) if again.to_string() == error.to_string() => return error,
            Err(again) => format!("step {step} could not be saved either: {again}"),
        };
        Error::new(error.kind(), format!("{error}; {outcome}"))
    }

    /// In a new run with the old one's metrics.
    async fn save_elsewhere(&mut self) -> Option<()> {
        let mut old = self.run.take()?;
        let metrics = old.metrics_text();
        for folder in old.refuges() {
            let has_room = self.planned.check_room_for_one_save(&folder).is_ok();
            if has_room && self.begin_run(&folder, &metrics, false).is_ok() && self.save_latest().await.is_ok() {
                return Some(());
            }
            self.run.take().into_iter().for_each(Run::discard);
        }
        self.run = Some(old);
        None
    }
}
