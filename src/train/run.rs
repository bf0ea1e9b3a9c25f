//! A run's folder: its lock, its checkpoints and its metrics. docs/formats.md describes the files.

use super::Event;
use super::learner::{Learner, write_checkpoint};
use crate::error::{IoContext, error};
use crate::files::{AtomicFile, RUN_LOCK};
use crate::formats::checkpoint::{self, BEST, LATEST, State};
use crate::formats::tensor_file::TensorFile;
use crate::{Model, Result};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

pub(crate) const METRICS: &str = "metrics.jsonl";

pub(crate) struct Run {
    pub folder: PathBuf,
    /// The system releases it when the process ends, however that happens.
    _lock: File,
    metrics: Option<File>,
    pub best_loss: f64,
}

/// The state of a checkpoint that is intact.
pub(super) fn state_of(file: &TensorFile) -> Result<State> {
    checkpoint::verify(file)?.ok_or_else(|| error!(Input, "{} is not a tilegrad checkpoint", file.path.display()))
}

impl Run {
    /// Takes the folder for this process, creating it if need be.
    pub fn lock(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).or_cannot("create", folder)?;
        let path = folder.join(RUN_LOCK);
        let lock = File::options().append(true).create(true).open(&path).or_cannot("write", &path)?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                Err(error!(Io, "another process is writing to the run {}; wait for it, or stop it", folder.display()))
            }
            // Some network file systems have no locks; that is no reason not to train.
            Ok(()) | Err(fs::TryLockError::Error(_)) => {
                Ok(Self { folder: folder.to_owned(), _lock: lock, metrics: None, best_loss: f64::INFINITY })
            }
        }
    }

    /// Gets ready to go on after `step`.
    pub fn continue_at(&mut self, step: u64) -> Result<()> {
        // A damaged best checkpoint is simply replaced at the next validation.
        let best = TensorFile::open(&self.folder.join(BEST)).and_then(|file| state_of(&file));
        self.best_loss = best.ok().and_then(|state| state.validation_loss).unwrap_or(f64::INFINITY);
        let path = self.folder.join(METRICS);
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
                self.folder.join(METRICS).display()
            )
        })
    }

    /// With `learner`, writes the latest checkpoint; without, the best.
    pub async fn save(&mut self, model: &Model, learner: Option<&Learner>, state: State) -> Result<PathBuf> {
        let path = self.folder.join(if learner.is_some() { LATEST } else { BEST });
        // The metrics reach the disk first, so that they are never behind a checkpoint.
        self.metrics.as_ref().map_or(Ok(()), File::sync_data).or_cannot("write", &self.folder.join(METRICS))?;
        let mut file = AtomicFile::create(&path)?;
        write_checkpoint(&mut file, model, learner, state, Vec::new()).await?;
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
