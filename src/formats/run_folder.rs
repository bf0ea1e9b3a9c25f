//! What a run's folder is: its files, and how to tell one. Nothing else names them. docs/formats.md has their contents.
//!
//! It is here, below `train`, because a run is also a model to load and a folder that data must skip.

use super::peft;
use crate::Result;
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, folder_of, read_json};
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

    /// A copy may have lost the hidden lock, so settings that are ours count too. Where they are another program's,
    /// the lock does not.
    pub fn is_run(&self) -> bool {
        match self.settings().is_file().then(|| read_json::<serde_json::Value>(&self.settings())) {
            Some(Ok(settings)) => ["version", "options", "fingerprints"].iter().all(|key| settings.get(key).is_some()),
            _ => self.lock().exists(),
        }
    }

    /// Every file that a run may have here.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        FILES.iter().map(|file| self.path.join(file))
    }

    /// How many of the files that describe a run and its model are here.
    pub fn count_texts(&self) -> usize {
        FILES.iter().filter(|file| file.ends_with(".json") && self.path.join(file).is_file()).count()
    }

    /// What a run takes here, with anything half written.
    pub fn bytes(&self) -> u64 {
        let paths = self.files().flat_map(|path| [AtomicFile::partial_path(&path), path]);
        paths.filter_map(|path| path.symlink_metadata().ok()).map(|file| file.len()).sum()
    }

    /// Fails if `file`, under whatever name, is part of a run. Only a trainer writes those.
    pub fn check_outside(file: &Path) -> Result<()> {
        for path in [Some(file.to_owned()), file.canonicalize().ok()].into_iter().flatten() {
            let folder = Self::at(folder_of(&path));
            let is_own = |name| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
            ensure!(
                !(FILES.into_iter().chain([LOCK]).any(is_own) && folder.is_run()),
                Io,
                "{} is part of the run {folder}; choose another --out",
                file.display()
            );
        }
        Ok(())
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
        remove_each(self.files())
    }

    /// Removes what a killed process left half written.
    pub fn clear_partial_files(&self) -> Result<()> {
        remove_each(self.files().map(|path| AtomicFile::partial_path(&path)))
    }
}

fn remove_each(paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    paths.filter(|path| path.exists()).try_for_each(|path| std::fs::remove_file(&path).or_cannot("remove", &path))
}

impl std::fmt::Display for RunFolder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.display().fmt(f)
    }
}

/// Refuses to replace any of `files` unless asked to, and a run's even then.
pub(crate) fn check_replaceable(files: &[PathBuf], overwrite: bool) -> Result<()> {
    for path in files {
        RunFolder::check_outside(path)?;
        ensure!(
            overwrite || !path.exists(),
            Io,
            "{} exists; replace it with --overwrite, or choose another path",
            path.display()
        );
    }
    Ok(())
}
