//! A whole training job, by the names of its model and files: what `run.json` stores, and `--resume` reads.

use super::plan::{Settled, Subject};
use super::run::{METRICS, Run};
use super::{Plan, TrainOptions, Trainer};
use crate::data::{Fingerprint, Sources};
use crate::error::{IoContext, ensure, error};
use crate::formats::checkpoint::{BEST, LATEST};
use crate::formats::files::{AtomicFile, RUN_LOCK, read_json, write_json};
use crate::model::{Blueprint, is_preset, load_tokenizer, write_description};
use crate::{DataOptions, Dataset, Device, ModelOptions, Progress, Result, Tokenizer};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

const VERSION: u64 = 1;
const SETTINGS: &str = "run.json";
/// Everything that a run writes, in an order in which it is safe to delete.
const FILES: [&str; 7] = [SETTINGS, LATEST, BEST, METRICS, "config.json", "tokenizer.json", "tokenizer_config.json"];

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub model: String,
    pub model_options: ModelOptions,
    /// For a preset: `char`, `byte`, `bpe`, or a model whose tokenizer to borrow.
    pub tokenizer: Option<String>,
    pub vocab_size: Option<usize>,
    pub data: Vec<PathBuf>,
    pub val_data: Vec<PathBuf>,
    pub data_options: DataOptions,
    pub options: TrainOptions,
}

/// `run.json`.
#[derive(Serialize, Deserialize)]
struct Settings {
    version: u64,
    #[serde(flatten)]
    job: Job,
    /// Of the training data, then of any separate validation data.
    fingerprints: Vec<Fingerprint>,
}

/// A job that has passed every check, and has neither allocated nor written anything.
pub(crate) struct Prepared {
    device: Device,
    blueprint: Blueprint,
    settled: Settled,
    settings: Settings,
    /// The run being resumed.
    run: Option<Run>,
}

impl Job {
    pub fn prepare(self, device: &Device, progress: &Progress) -> Result<Prepared> {
        self.prepare_from(None, device, progress)
    }

    /// Picks a run up at its latest checkpoint. `change` may alter its settings first.
    pub fn resume(
        folder: &Path,
        change: impl FnOnce(&mut Job) -> Result<()>,
        device: &Device,
        progress: &Progress,
    ) -> Result<Prepared> {
        let path = folder.join(SETTINGS);
        ensure!(path.is_file(), Input, "there is no run to resume in {}: it has no {SETTINGS}", folder.display());
        let run = Run::lock(folder)?;
        let version = read_json::<serde_json::Value>(&path)?["version"].as_u64().unwrap_or(VERSION);
        ensure!(version <= VERSION, Input, "{} is of version {version}, which needs a newer tilegrad", path.display());
        let Settings { mut job, fingerprints, .. } = read_json(&path)?;
        change(&mut job)?;
        let prepared = job.prepare_from(Some(folder), device, progress)?;
        let now = &prepared.settings.fingerprints;
        if *now != fingerprints {
            let [then, now] =
                [&fingerprints, now].map(|all| all.iter().map(|fingerprint| fingerprint.tokens).sum::<u64>());
            let how = if then == now {
                format!("its {now} tokens are no longer the same")
            } else {
                format!("it had {then} tokens, and now has {now}")
            };
            let folder = folder.display();
            return Err(error!(
                Input,
                "the data has changed since the run began: {how}; put it back, or start a new run from these weights with --model {folder}"
            ));
        }
        Ok(Prepared { run: Some(run), ..prepared })
    }

    fn prepare_from(mut self, run: Option<&Path>, device: &Device, progress: &Progress) -> Result<Prepared> {
        self.options.check()?;
        (self.data_options.progress, self.model_options.progress) = (progress.clone(), progress.clone());
        let sources = Sources::find(&self.data, &self.data_options)?;
        let val_sources =
            (!self.val_data.is_empty()).then(|| Sources::find(&self.val_data, &self.data_options)).transpose()?;
        let blueprint = match run {
            Some(folder) if folder.join(LATEST).exists() => Blueprint::find(
                &absolute(folder).to_string_lossy(),
                &ModelOptions { progress: progress.clone(), ..ModelOptions::default() },
            )?,
            _ => {
                let tokenizer = match run {
                    Some(folder) if is_preset(&self.model) => Some(Tokenizer::read(&folder.join("tokenizer.json"))?),
                    _ => self.choose_tokenizer(&sources, val_sources.as_ref(), progress)?,
                };
                // Positions beyond the training length would stay untrained, so the small presets end there.
                let context = self.options.seq_len.filter(|_| is_preset(&self.model) && self.model != "d12");
                let (context, seed) = (self.model_options.context.or(context), self.options.seed);
                Blueprint::find(&self.model, &ModelOptions { tokenizer, context, seed, ..self.model_options.clone() })?
            }
        };
        let Blueprint { architecture, parameters, tokenizer, .. } = &blueprint;
        self.options.seq_len.map_or(Ok(()), |len| super::evaluate::check_length(len, architecture.config.context))?;
        let data = Dataset::read(&sources, tokenizer.as_ref())?;
        let validation = val_sources.map(|sources| Dataset::read(&sources, tokenizer.as_ref())).transpose()?;
        let fingerprints = [&data].into_iter().chain(&validation).map(Dataset::fingerprint).collect();

        let subject =
            Subject { device, architecture, parameters, from_scratch: blueprint.is_from_scratch(), loaded: false };
        let settled = subject.settle(data, validation, self.options)?;
        // Stored settings are complete, and hold from any working folder, so later defaults cannot change a run.
        self.options = settled.options.clone();
        self.data
            .iter_mut()
            .chain(&mut self.val_data)
            .filter(|path| path.is_file() || path.is_dir())
            .for_each(|path| *path = absolute(path));
        if !is_preset(&self.model) && Path::new(&self.model).exists() && !crate::model::is_alias(&self.model) {
            self.model = absolute(Path::new(&self.model)).to_string_lossy().into_owned();
        }
        Ok(Prepared {
            device: device.clone(),
            blueprint,
            settled,
            settings: Settings { version: VERSION, job: self, fingerprints },
            run: None,
        })
    }

    fn choose_tokenizer(
        &self,
        sources: &Sources,
        val_sources: Option<&Sources>,
        progress: &Progress,
    ) -> Result<Option<Tokenizer>> {
        let for_tokens = || -> Result<_> { Ok(if sources.nanogpt_characters()?.is_some() { "char" } else { "gpt2" }) };
        let kind = match self.tokenizer.as_deref() {
            Some(kind) => kind,
            None if self.vocab_size.is_some() => "bpe",
            None if is_preset(&self.model) && sources.has_token_files() => for_tokens()?,
            None => return Ok(None),
        };
        ensure!(
            is_preset(&self.model),
            Usage,
            "{} has its own tokenizer; --tokenizer and --vocab-size apply to the presets tiny, mini and d12",
            self.model
        );
        ensure!(kind == "bpe" || self.vocab_size.is_none(), Usage, "--vocab-size applies to --tokenizer bpe");
        Ok(Some(match kind {
            "char" | "character" => sources.character_tokenizer(val_sources)?,
            "byte" => Tokenizer::bytes(),
            "bpe" => sources.train_tokenizer(self.vocab_size.unwrap_or(4096))?,
            model => load_tokenizer(model, progress)
                .map_err(|error| error.within("--tokenizer takes char, byte, bpe, gpt2 or a model"))?,
        }))
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// Fails unless a new run may go into `folder`.
pub(crate) fn check_free(folder: &Path, overwrite: bool) -> Result<()> {
    let (name, is_run) = (folder.display(), folder.join(RUN_LOCK).exists() || folder.join(SETTINGS).exists());
    ensure!(!folder.is_file(), Io, "{name} is a file; --out names a folder");
    if is_run {
        // A run that was killed before it wrote its settings holds nothing.
        let begun = [SETTINGS, LATEST, BEST].iter().any(|file| folder.join(file).exists());
        ensure!(
            overwrite || !begun,
            Io,
            "{name} already holds a run; continue it with --resume {name}, replace it with --overwrite, or choose another --out"
        );
    } else if let Some(file) = FILES.iter().chain(&["model.safetensors"]).find(|file| folder.join(file).exists()) {
        return Err(error!(Io, "{name} already holds a {file} that is not from a run; choose another --out"));
    }
    Ok(())
}

impl Prepared {
    pub fn plan(&self) -> &Plan {
        &self.settled.plan
    }

    /// Allocates, and begins a new run in `out` unless one is being resumed.
    pub fn start(self, out: Option<&Path>, overwrite: bool) -> Result<Trainer> {
        let model = self.blueprint.build(&self.device)?;
        let mut run = self.run;
        if let (None, Some(folder)) = (&run, out) {
            check_free(folder, overwrite)?;
            run = Some(Run::lock(folder)?);
            check_free(folder, overwrite)?; // another process may have begun and ended meanwhile
            FILES.iter().try_for_each(|file| remove(&folder.join(file)))?;
            write_description(folder, model.config(), model.tokenizer.as_ref())?;
        }
        if let Some(Run { folder, .. }) = &run {
            FILES.iter().try_for_each(|file| remove(&folder.join(format!("{file}{}", AtomicFile::SUFFIX))))?;
            write_json(&folder.join(SETTINGS), &self.settings)?;
        }
        Trainer::start(model, self.settled, run)
    }
}

fn remove(path: &Path) -> Result<()> {
    if path.exists() { std::fs::remove_file(path).or_cannot("remove", path) } else { Ok(()) }
}
