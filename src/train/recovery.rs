//! What a trainer does after an error, so that no step is lost.

use super::Trainer;
use crate::{Error, ErrorKind, Result};

impl Trainer {
    /// Moves the run to the CPU, if `error` is that a GPU which `auto` chose has run out of memory.
    pub(super) async fn go_on_with_cpu(&mut self, error: Error) -> Result<()> {
        let (cpu, architecture) = (self.model.device.cpu_instead(error)?, &self.model.architecture);
        self.planned.place_on(&cpu, architecture, self.model.from_scratch)?;
        let (model, mut step) = (self.model.copied_to(&cpu).await?, self.planned.allocate_step(architecture)?);
        let [to, from] = [&mut step, &mut self.step].map(|step| step.optimizer.moments.iter_mut().flatten().flatten());
        self.model.copy_tensors(model.backend(), to.zip(from.map(|tensor| &*tensor)).collect()).await?;
        (self.model, self.step, self.backend) = (model, step, self.planned.backend());
        Ok(())
    }

    /// Saves in the run's folder if `may_save`, or in a new one if that is gone. Returns `error`, with where the run is.
    pub(super) async fn save_despite(&mut self, error: Error, may_save: bool) -> Error {
        // Weights on the brink of diverging must not replace a checkpoint from before.
        let Some(run) = self.run.as_mut().filter(|_| error.kind() != ErrorKind::Diverged) else { return error };
        let found = match run.find_folder() {
            Ok(()) if !may_save => return error,
            Ok(()) => Ok(()),
            Err(_) => run.begin_elsewhere(&self.model).and_then(|run| self.keep_in(run)),
        };
        let (saved, step) = (async { found.map(|()| self.save_latest())?.await }.await, self.steps_done());
        let outcome = match saved.map(|()| self.folder().unwrap_or("".as_ref()).display()) {
            Ok(folder) => format!("step {step} is saved in {folder}; continue with: tilegrad train --resume {folder}"),
            Err(again) if again.to_string() == error.to_string() => return error,
            Err(again) => format!("step {step} could not be saved either: {again}"),
        };
        Error::new(error.kind(), format!("{error}; {outcome}"))
    }
}
