//! What a run's folder is: its files, and how to tell one. Nothing else names them. docs/formats.md has their contents.
//!
//! It is here, below `train`, because a run is also a model to load and a folder that data must skip.

use super::peft;
use crate::Result;
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, read_json};
use std::path::{Path, PathBuf};

const LOCK: &str = ".tilegrad-run";
const SETTINGS: &str = "run.json";
const LATEST: &str = "latest.safetensors";
const BEST: &str = "best.safetensors";
const METRICS: &str = "metrics.jsonl";
/// Everything that a run writes, in an order in which it is safe to delete.
const FILES: [&str; 9] = [
    SETTINGS,
    LATEST,
    BEST,
    METRICS,
    "config.json",
    peft::CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
];

/// A folder that holds a run, or may come to.
#[derive(Clone)]
pub(crate) struct RunFolder {
    pub path: PathBuf,
}

impl RunFolder {
    pub fn at(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().to_owned() }
    }

    /// Marks the folder as a run, and is locked while a process writes to it.
    pub fn lock(&self) -> PathBuf {
        self.path.join(LOCK)
    }

    pub fn settings(&self) -> PathBuf {
        self.path.join(SETTINGS)
    }

    /// The weights and the optimiser's state at the last save.
    pub fn latest(&self) -> PathBuf {
        self.path.join(LATEST)
    }

    /// The weights with the lowest validation loss.
    pub fn best(&self) -> PathBuf {
        self.path.join(BEST)
    }

    pub fn metrics(&self) -> PathBuf {
        self.path.join(METRICS)
    }

    /// A copy may have lost the hidden lock, so settings that are ours count too.
    pub fn is_run(&self) -> bool {
        #[derive(serde::Deserialize)]
        struct Ours {
            #[serde(rename = "fingerprints")]
            _fingerprints: serde::de::IgnoredAny,
        }
        self.lock().exists() || (self.settings().is_file() && read_json::<Ours>(&self.settings()).is_ok())
    }

    /// The weights that the folder stands for as a model, if it is a run.
    pub fn weights(&self) -> Result<Option<PathBuf>> {
        let has_saved = self.latest().is_file();
        ensure!(has_saved || !self.is_run(), Input, "the run {self} has saved no checkpoint yet");
        Ok(has_saved.then(|| self.latest()))
    }

    /// Fails unless a new run may go here.
    pub fn check_free(&self, overwrite: bool) -> Result<()> {
        let holds = |file: &&&str| self.path.join(file).exists();
        ensure!(!self.path.is_file(), Io, "{self} is a file; --out names a folder");
        if self.is_run() {
            // A run that was killed before it wrote its settings holds nothing.
            ensure!(
                overwrite || [SETTINGS, LATEST, BEST].iter().find(holds).is_none(),
                Io,
                "{self} already holds a run; continue it with --resume {self}, replace it with --overwrite, or choose another --out"
            );
        } else if let Some(file) = FILES.iter().chain(&["model.safetensors", "chat_template.jinja"]).find(holds) {
            return Err(error!(Io, "{self} already holds a {file} that is not from a run; choose another --out"));
        }
        Ok(())
    }

    /// Removes the run's own files, and no others.
    pub fn clear(&self) -> Result<()> {
        self.remove_each("")
    }

    /// Removes what a killed process left half written.
    pub fn clear_partial_files(&self) -> Result<()> {
        self.remove_each(AtomicFile::SUFFIX)
    }

    fn remove_each(&self, suffix: &str) -> Result<()> {
        let paths = FILES.iter().map(|file| self.path.join(format!("{file}{suffix}")));
        paths.filter(|path| path.exists()).try_for_each(|path| std::fs::remove_file(&path).or_cannot("remove", &path))
    }
}

impl std::fmt::Display for RunFolder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.display().fmt(f)
    }
}
