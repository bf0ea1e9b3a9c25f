//! A run on disk: its lock, its settings, its checkpoints and its metrics. Only this module writes to one.

pub(super) mod checkpoint;
mod metrics;
mod room;
mod settings;

pub(super) use room::{check_room, disk_bytes};
pub(crate) use settings::Settings;

use super::Event;
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, Disk, LockFile, is_at, path_of, read_json, write_json, write_whole};
use crate::formats::checkpoint::State;
use crate::formats::peft;
use crate::formats::run_folder::RunFolder;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::write_texts;
use crate::{Model, Progress, Result};
use checkpoint::Resumable;
use metrics::Metrics;
use std::fs;
use std::path::PathBuf;

pub(super) struct Run {
    pub folder: RunFolder,
    /// A path may come to name another folder. This file, while it is open, tells ours from any other.
    lock: LockFile,
    metrics: Option<Metrics>,
    /// The number of small files that describe it.
    texts: usize,
    pub best_loss: f64,
    progress: Progress,
}

impl Run {
    /// Takes `folder` for a new run of `model`. `metrics` are the lines of any events so far.
    pub fn begin(
        folder: RunFolder,
        model: &Model,
        metrics: &str,
        overwrite: bool,
        progress: &Progress,
    ) -> Result<Self> {
        folder.check_free(overwrite)?;
        let run = Self::lock(folder, progress)?;
        run.folder.check_free(overwrite)?; // another process may have begun and ended meanwhile
        run.folder.clear()?;
        let written =
            model.description(true, true).and_then(|texts| write_texts(&mut Disk::default(), &run.folder.path, texts));
        match written.and_then(|()| write_whole(&run.folder.metrics(), metrics.as_bytes())) {
            Ok(()) => Ok(run),
            Err(error) => {
                run.discard();
                Err(error)
            }
        }
    }

    /// Unused names for a run that cannot be saved in its folder: beside that, and among temporary files.
    pub fn refuges(&self) -> [PathBuf; 2] {
        let name = self.folder.path.file_name().map_or("run".into(), |name| name.to_string_lossy());
        [self.folder.path.parent().unwrap_or(&self.folder.path), &std::env::temp_dir()].map(|parent| {
            let mut names = (1..).map(|number| parent.join(format!("{name}-rescued-{number}")));
            names.find(|path| !path.exists()).expect("the numbers never end")
        })
    }

    pub fn metrics_text(&mut self) -> String {
        self.metrics.as_mut().map(Metrics::text).unwrap_or_default()
    }

    /// Removes a run that was just begun, and could not be saved in.
    pub fn discard(self) {
        let folder = self.folder.clone();
        drop(self);
        let _ = folder.clear().map(|()| fs::remove_file(folder.lock()).and_then(|()| fs::remove_dir(&folder.path)));
    }

    /// Takes the folder for this process, creating it if need be.
    pub fn lock(folder: RunFolder, progress: &Progress) -> Result<Self> {
        let lock = LockFile::open(&folder.lock())?;
        match lock.0.try_lock() {
            Ok(()) => {}
            Err(fs::TryLockError::WouldBlock) => {
                return Err(error!(Io, "another process is writing to the run {folder}; wait for it, or stop it"));
            }
            // Some network file systems have no locks; that is no reason not to train.
            Err(fs::TryLockError::Error(cause)) => {
                progress.notice(&format!("{folder} cannot be locked ({cause}), so let no other process write to it."));
            }
        }
        Ok(Self { folder, lock, metrics: None, texts: 0, best_loss: f64::INFINITY, progress: progress.clone() })
    }

    /// Whether this run is what `folder` holds now.
    pub fn is_in(&self, folder: &RunFolder) -> bool {
        is_at(&self.lock.0, &folder.lock()) && folder.count_texts() >= self.texts
    }

    /// Follows the folder if it has been moved. Fails if it is gone, whatever has its name now.
    pub fn find_folder(&mut self) -> Result<()> {
        if !self.is_in(&self.folder) {
            let moved = path_of(&self.lock.0).and_then(|lock| lock.parent().map(RunFolder::at));
            let moved = moved.filter(|moved| self.is_in(moved)).ok_or_else(|| self.gone())?;
            self.progress.notice(&format!("The run {} has been moved, and goes on in {moved}.", self.folder));
            self.folder = moved;
        }
        Ok(())
    }

    fn gone(&self) -> crate::Error {
        error!(Io, "the run {} was deleted or replaced while it trained", self.folder)
    }

    /// Gets ready to go on after `step`, with these settings.
    pub fn continue_at(&mut self, step: u64, settings: &Settings) -> Result<()> {
        ensure!(is_at(&self.lock.0, &self.folder.lock()), Io, "{} was moved or deleted just now", self.folder);
        self.folder.clear_partial_files()?;
        settings.write(&self.folder)?;
        self.texts = self.folder.count_texts();
        let path = self.folder.metrics();
        self.metrics = Some(Metrics::open(&path, step).or_cannot("write", &path)?);
        Ok(())
    }

    pub fn store_settings(&mut self, settings: &Settings) -> Result<()> {
        self.find_folder().and_then(|()| settings.write(&self.folder))
    }

    /// Records where the adapters' base is now, if it has moved.
    pub fn note_base(&self, base: &str) -> Result<()> {
        let path = self.folder.path.join(peft::CONFIG);
        let mut settings: serde_json::Map<_, _> = read_json(&path)?;
        let old = settings.insert(peft::BASE.to_owned(), base.into());
        if old.is_some_and(|old| old == base) { Ok(()) } else { write_json(&path, &settings) }
    }

    /// The best checkpoint and its state. A damaged one counts for none, and is replaced at the next validation.
    pub fn best(&self) -> Option<(TensorFile, State)> {
        let file = TensorFile::open(&self.folder.best()).ok()?;
        checkpoint::state_of(&file).ok().map(|state| (file, state))
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let recorded = self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.record(event));
        recorded.or_cannot("write", &self.folder.metrics())
    }

    /// With `resumable`, writes the latest checkpoint; without, the best.
    pub async fn save(&mut self, model: &Model, resumable: Option<Resumable<'_>>, state: State) -> Result<PathBuf> {
        loop {
            self.find_folder()?;
            let written = self.write_checkpoint(model, resumable, state).await;
            // Otherwise the folder was moved in the middle of it.
            if written.is_ok() || self.is_in(&self.folder) {
                return written.inspect(|_| self.best_loss = state.validation_loss.unwrap_or(self.best_loss));
            }
        }
    }

    async fn write_checkpoint(&self, model: &Model, resumable: Option<Resumable<'_>>, state: State) -> Result<PathBuf> {
        let path = if resumable.is_some() { self.folder.latest() } else { self.folder.best() };
        // The metrics reach the disk first, so that they are never behind a checkpoint.
        self.metrics.as_ref().map_or(Ok(()), Metrics::sync).or_cannot("write", &self.folder.metrics())?;
        let mut file = AtomicFile::create(&path)?;
        checkpoint::write(&mut file, model, resumable, state, Vec::new()).await?;
        if self.is_in(&self.folder) { file.commit().map(|()| path) } else { Err(self.gone()) }
    }
}

/// The step of the latest checkpoint that the run's metrics record.
pub(super) fn last_saved_step(folder: &RunFolder) -> Option<u64> {
    metrics::last_saved_step(&folder.metrics())
}
