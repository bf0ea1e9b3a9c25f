//! A run's folder: its lock, its checkpoints and its metrics. docs/formats.md describes the files.

use super::Event;
use super::learner::Learner;
use crate::error::{IoContext, error};
use crate::formats::checkpoint::{self, BEST, LATEST, State};
use crate::formats::files::RUN_LOCK;
use crate::formats::tensor_file::TensorFile;
use crate::model::read_into;
use crate::{Model, Result};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

pub(super) const METRICS: &str = "metrics.jsonl";
const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

pub(super) struct Run {
    pub folder: PathBuf,
    /// The system releases it when the process ends, however that happens.
    _lock: File,
    metrics: Option<File>,
    pub best_loss: f64,
}

fn moment_name(moment: &str, parameter: &str) -> String {
    format!("{}{moment}.{parameter}", checkpoint::PREFIX)
}

fn open_checkpoint(path: &Path) -> Result<(TensorFile, State)> {
    let file = TensorFile::open(path)?;
    let state =
        checkpoint::verify(&file)?.ok_or_else(|| error!(Input, "{} is not a tilegrad checkpoint", path.display()))?;
    Ok((file, state))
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

    /// Loads the optimiser's state from the latest checkpoint, and returns its step: 0 if there is none.
    pub fn restore(&mut self, model: &Model, learner: &mut Learner) -> Result<u64> {
        let (latest, mut step) = (self.folder.join(LATEST), 0);
        if latest.exists() {
            let (file, state) = open_checkpoint(&latest)?;
            for (moment, tensors) in MOMENTS.iter().zip(&mut learner.moments) {
                for (parameter, tensor) in model.parameters.iter().zip(tensors) {
                    let name = moment_name(moment, &parameter.name);
                    tensor
                        .as_mut()
                        .map_or(Ok(()), |tensor| read_into(model.backend(), tensor, parameter, &file, &name))?;
                }
            }
            step = state.step;
        }
        // A damaged best checkpoint is simply replaced at the next validation.
        self.best_loss = open_checkpoint(&self.folder.join(BEST))
            .ok()
            .and_then(|(_, state)| state.validation_loss)
            .unwrap_or(f64::INFINITY);
        let path = self.folder.join(METRICS);
        self.metrics = Some(open_metrics(&path, step).or_cannot("write", &path)?);
        Ok(step)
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
        let mut tensors: Vec<_> =
            model.parameters.iter().zip(&model.weights.0).map(|(p, tensor)| (p.name.clone(), p, tensor)).collect();
        for (moment, moments) in MOMENTS.iter().zip(learner.iter().flat_map(|learner| &learner.moments)) {
            tensors.extend(
                model
                    .parameters
                    .iter()
                    .zip(moments)
                    .filter_map(|(p, tensor)| Some((moment_name(moment, &p.name), p, tensor.as_ref()?))),
            );
        }
        let path = self.folder.join(if learner.is_some() { LATEST } else { BEST });
        // The metrics reach the disk first, so that they are never behind a checkpoint.
        self.metrics.as_ref().map_or(Ok(()), File::sync_data).or_cannot("write", &self.folder.join(METRICS))?;
        let mut file = checkpoint::create(
            &path,
            state,
            tensors.iter().map(|(name, parameter, _)| (name.clone(), parameter.file_shape())),
        )?;
        for (name, parameter, tensor) in tensors {
            let values = parameter.read_as_in_file(model.backend(), tensor).await?;
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                return Err(error!(
                    Diverged,
                    "`{name}` is not finite after step {}, so the last checkpoint was kept; lower --lr", state.step
                ));
            }
            file.write(bytemuck::cast_slice(&values))?;
        }
        checkpoint::commit(file)?;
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
