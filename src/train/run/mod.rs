//! A run on disk: its lock, its settings, its checkpoints and its metrics. Only this module writes to one.

pub(super) mod checkpoint;
mod settings;

pub(super) use settings::Settings;

use super::Event;
use super::optimizer::Optimizer;
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, LockFile, write_whole};
use crate::formats::checkpoint::State;
use crate::formats::run_folder::RunFolder;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::write_texts;
use crate::{Model, Result};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

pub(super) struct Run {
    pub folder: RunFolder,
    _lock: LockFile,
    metrics: Option<File>,
    pub best_loss: f64,
}

impl Run {
    /// Takes `folder` for a new run of `model`. `metrics` are the lines of any events so far.
    pub fn begin(
        folder: RunFolder,
        model: &Model,
        settings: &Settings,
        metrics: &str,
        overwrite: bool,
    ) -> Result<Self> {
        if let Some(target) = folder.path.canonicalize().ok().filter(|_| overwrite) {
            let is_there = |name: &String| {
                Path::new(name).canonicalize().is_ok_and(|path| path == target || path.parent() == Some(&target))
            };
            let base = model.parameters().lora.as_ref().map(|lora| &lora.base);
            ensure!(
                !is_there(&settings.request.model) && !base.is_some_and(is_there),
                Usage,
                "--out would replace the very model that the run starts from; choose another"
            );
        }
        folder.check_free(overwrite)?;
        let run = Self::lock(folder)?;
        run.folder.check_free(overwrite)?; // another process may have begun and ended meanwhile
        run.folder.clear()?;
        write_texts(&run.folder.path, model.description(true, true)?)?;
        write_whole(&run.folder.metrics(), metrics.as_bytes()).map(|()| run)
    }

    /// Takes the folder for this process, creating it if need be.
    pub fn lock(folder: RunFolder) -> Result<Self> {
        fs::create_dir_all(&folder.path).or_cannot("create", &folder.path)?;
        let path = folder.lock();
        let lock = File::options().append(true).create(true).open(&path).or_cannot("write", &path)?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                Err(error!(Io, "another process is writing to the run {folder}; wait for it, or stop it"))
            }
            // Some network file systems have no locks; that is no reason not to train.
            Ok(()) | Err(fs::TryLockError::Error(_)) => {
                Ok(Self { folder, _lock: LockFile(lock), metrics: None, best_loss: f64::INFINITY })
            }
        }
    }

    /// Gets ready to go on after `step`, with these settings.
    pub fn continue_at(&mut self, step: u64, settings: &Settings) -> Result<()> {
        self.folder.clear_partial_files()?;
        settings.write(&self.folder)?;
        // A damaged best checkpoint is simply replaced at the next validation.
        let best = TensorFile::open(&self.folder.best()).and_then(|file| checkpoint::state_of(&file));
        self.best_loss = best.ok().and_then(|state| state.validation_loss).unwrap_or(f64::INFINITY);
        let path = self.folder.metrics();
        self.metrics = Some(open_metrics(&path, step).or_cannot("write", &path)?);
        Ok(())
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        let Some(metrics) = &mut self.metrics else { return Ok(()) };
        // One write a line, so that a reader never sees half of one.
        let line = serde_json::to_string(event).map_err(std::io::Error::other);
        line.and_then(|line| metrics.write_all((line + "\n").as_bytes())).map_err(|cause| {
            error!(
                Io,
                "cannot write {}: {cause}; the run resumes from its last checkpoint",
                self.folder.metrics().display()
            )
        })
    }

    /// With `optimizer`, writes the latest checkpoint; without, the best.
    pub async fn save(&mut self, model: &Model, optimizer: Option<&Optimizer>, state: State) -> Result<PathBuf> {
        let path = if optimizer.is_some() { self.folder.latest() } else { self.folder.best() };
        // The metrics reach the disk first, so that they are never behind a checkpoint.
        self.metrics.as_ref().map_or(Ok(()), File::sync_data).or_cannot("write", &self.folder.metrics())?;
        let mut file = AtomicFile::create(&path)?;
        checkpoint::write(&mut file, model, optimizer, state, Vec::new()).await?;
        file.commit()?;
        self.best_loss = state.validation_loss.unwrap_or(self.best_loss);
        Ok(path)
    }
}

/// Opens the metrics for appending, without the lines that come after `step` and will be written again.
fn open_metrics(path: &Path, step: u64) -> std::io::Result<File> {
    File::options().append(true).create(true).open(path)?;
    let file = File::options().read(true).write(true).open(path)?;
    let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
    while step > 0 && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        let event: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        if event["step"].as_u64().is_some_and(|at| at > step) {
            break;
        }
        kept += line.len() as u64;
        line.clear();
    }
    file.set_len(kept)?;
    File::options().append(true).open(path)
}
