//! A whole training job, by the names of its model and files: what `run.json` stores, and `--resume` reads.

use super::plan::{Settled, Subject};
use super::ranks::Ranks;
use super::run::{METRICS, Run};
use super::{Plan, TrainOptions, Trainer};
use crate::data::{Fingerprint, Sources};
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, RUN_LOCK, read_json, write_json};
use crate::formats::checkpoint::{BEST, LATEST};
use crate::formats::peft;
use crate::formats::tensor_file::TensorFile;
use crate::model::place::lasting_name;
use crate::model::{Blueprint, is_preset, load_tokenizer, write_texts};
use crate::{DataOptions, Dataset, Device, Model, ModelOptions, Progress, Result, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::path::{Path, PathBuf};

const VERSION: u64 = 1;
const SETTINGS: &str = "run.json";
/// Everything that a run writes, in an order in which it is safe to delete.
const FILES: [&str; 8] =
    [SETTINGS, LATEST, BEST, METRICS, "config.json", peft::CONFIG, "tokenizer.json", "tokenizer_config.json"];

#[derive(Clone, Default, Serialize, Deserialize)]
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
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    version: u64,
    #[serde(flatten)]
    job: Job,
    ranks: usize,
    /// Of the training data, then of any separate validation data.
    fingerprints: Vec<Fingerprint>,
}

/// Where a job runs, and reports.
#[derive(Clone)]
pub(crate) struct Host {
    pub device: Device,
    pub progress: Progress,
    pub ranks: Ranks,
}

/// A job that has passed every check, and has neither allocated nor written anything.
pub(crate) struct Prepared {
    device: Device,
    blueprint: Blueprint,
    settled: Settled,
    settings: Settings,
    /// The run being resumed, which only the leading rank holds, and its checkpoint.
    run: Option<Run>,
    checkpoint: Option<TensorFile>,
}

impl Job {
    /// Picks a run up at its latest checkpoint. `change` may alter its settings first, and is told on how
    /// many ranks it ran.
    pub fn resume(folder: &Path, change: impl FnOnce(&mut Job, usize) -> Result<()>, host: &Host) -> Result<Prepared> {
        let (path, latest) = (folder.join(SETTINGS), folder.join(LATEST));
        ensure!(path.is_file(), Input, "there is no run to resume in {}: it has no {SETTINGS}", folder.display());
        let run = host.ranks.leads().then(|| Run::lock(folder)).transpose()?;
        let version = read_json::<serde_json::Value>(&path)?["version"].as_u64().unwrap_or(VERSION);
        ensure!(version <= VERSION, Input, "{} is of version {version}, which needs a newer tilegrad", path.display());
        let Settings { mut job, fingerprints, ranks, .. } = read_json(&path)?;
        job.options.check().map_err(|error| error.within(path.display()))?;
        change(&mut job, ranks)?;

        let (sources, options) =
            (job.sources(&host.progress)?, ModelOptions { progress: host.progress.clone(), ..ModelOptions::default() });
        let blueprint = match latest.exists() {
            true => Blueprint::find(
                &absolute(folder).to_string_lossy(),
                &ModelOptions { weights: job.model_options.weights, ..options },
            )?,
            false => job.blueprint(
                is_preset(&job.model).then(|| Tokenizer::read(&folder.join("tokenizer.json"))).transpose()?,
                &host.progress,
            )?,
        };
        let prepared = job.settle(blueprint, &sources, host)?;
        let now = &prepared.settings.fingerprints;
        if *now != fingerprints {
            let [then, now] = [&fingerprints, now]
                .map(|all| all.iter().map(|fingerprint| fingerprint.tokens).fold(0, u64::saturating_add));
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
        Ok(Prepared { run, checkpoint: latest.exists().then(|| TensorFile::open(&latest)).transpose()?, ..prepared })
    }

    pub fn prepare(self, host: &Host) -> Result<Prepared> {
        self.options.check()?;
        let sources = self.sources(&host.progress)?;
        let blueprint = self.blueprint(self.choose_tokenizer(&sources, &host.progress)?, &host.progress)?;
        self.settle(blueprint, &sources, host)
    }

    /// The training data's, then any separate validation data's.
    fn sources(&self, progress: &Progress) -> Result<Vec<Sources>> {
        let options = DataOptions { progress: progress.clone(), ..self.data_options.clone() };
        [&self.data]
            .into_iter()
            .chain(Some(&self.val_data).filter(|paths| !paths.is_empty()))
            .map(|paths| Sources::find(paths, &options))
            .collect()
    }

    pub fn blueprint(&self, tokenizer: Option<Tokenizer>, progress: &Progress) -> Result<Blueprint> {
        // Positions beyond the training length would stay untrained, so the small presets end there.
        let context = self
            .model_options
            .context
            .or(self.options.seq_len.filter(|_| is_preset(&self.model) && self.model != "d12"));
        Blueprint::find(
            &self.model,
            &ModelOptions {
                tokenizer,
                context,
                seed: self.options.seed,
                progress: progress.clone(),
                ..self.model_options.clone()
            },
        )
    }

    fn settle(self, blueprint: Blueprint, sources: &[Sources], host: &Host) -> Result<Prepared> {
        self.options
            .seq_len
            .map_or(Ok(()), |len| super::evaluate::check_length(len, blueprint.architecture.config.context))?;
        let data = sources
            .iter()
            .map(|sources| Dataset::read(sources, blueprint.tokenizer.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        self.settle_on(blueprint, data, host)
    }

    /// With the data already read: the training data, then any separate validation data.
    pub fn settle_on(mut self, blueprint: Blueprint, data: Vec<Dataset>, host: &Host) -> Result<Prepared> {
        let Blueprint { architecture, parameters, .. } = &blueprint;
        let subject = Subject {
            device: &host.device,
            architecture,
            parameters,
            from_scratch: blueprint.is_from_scratch(),
            loaded: false,
            ranks: host.ranks.clone(),
        };
        let settled = subject.settle(data[0].clone(), data.get(1).cloned(), self.options)?;
        // Stored settings are complete, and hold from any working folder, so later defaults cannot change a run.
        (self.options, self.model) = (settled.options.clone(), lasting_name(&self.model));
        self.data
            .iter_mut()
            .chain(&mut self.val_data)
            .filter(|path| path.is_file() || path.is_dir())
            .for_each(|path| *path = absolute(path));
        let settings = Settings {
            version: VERSION,
            job: self,
            ranks: host.ranks.count(),
            fingerprints: data.iter().map(Dataset::fingerprint).collect(),
        };
        Ok(Prepared { device: host.device.clone(), blueprint, settled, settings, run: None, checkpoint: None })
    }

    fn choose_tokenizer(&self, sources: &[Sources], progress: &Progress) -> Result<Option<Tokenizer>> {
        let for_tokens =
            || -> Result<_> { Ok(if sources[0].nanogpt_characters()?.is_some() { "char" } else { "gpt2" }) };
        let kind = match self.tokenizer.as_deref() {
            Some(kind) => kind,
            None if self.vocab_size.is_some() => "bpe",
            None if is_preset(&self.model) && sources[0].has_token_files() => for_tokens()?,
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
            "char" | "character" => sources[0].character_tokenizer(sources.get(1))?,
            "byte" => Tokenizer::bytes(),
            "bpe" => sources[0].train_tokenizer(self.vocab_size.unwrap_or(4096))?,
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

impl Settings {
    /// Takes `folder` for a new run of `model`.
    pub fn begin_run(&self, folder: &Path, model: &Model, overwrite: bool) -> Result<Run> {
        check_free(folder, overwrite)?;
        let run = Run::lock(folder)?;
        check_free(folder, overwrite)?; // another process may have begun and ended meanwhile
        FILES.iter().try_for_each(|file| remove(&folder.join(file)))?;
        write_texts(folder, model.description(true, true)?)?;
        self.write(folder).map(|()| run)
    }

    /// Also clears away what a killed process left half written.
    fn write(&self, folder: &Path) -> Result<()> {
        FILES.iter().try_for_each(|file| remove(&folder.join(format!("{file}{}", AtomicFile::SUFFIX))))?;
        write_json(&folder.join(SETTINGS), self)
    }
}

impl Prepared {
    pub fn plan(&self) -> &Plan {
        &self.settled.plan
    }

    #[cfg(feature = "gui")]
    pub fn settings(&self) -> Settings {
        self.settings.clone()
    }

    /// Continues from a checkpoint that is not in a run's folder. The blueprint holds its weights.
    #[cfg(feature = "gui")]
    pub fn continuing(self, checkpoint: TensorFile) -> Self {
        Self { checkpoint: Some(checkpoint), ..self }
    }

    /// Allocates, and begins a new run in `out` unless one is being resumed.
    pub fn start(self, out: Option<&Path>, overwrite: bool) -> Result<Trainer> {
        let Self { device, blueprint, settled, settings, mut run, checkpoint } = self;
        if let Some(folder) = out.filter(|_| run.is_none() && overwrite).and_then(|folder| folder.canonicalize().ok()) {
            let is_source = |name: &str| {
                Path::new(name).canonicalize().is_ok_and(|model| model == folder || model.parent() == Some(&folder))
            };
            let bases = [settings.job.model.as_str()]
                .into_iter()
                .chain(blueprint.parameters.lora.as_ref().map(|lora| lora.base.as_str()));
            ensure!(
                !settled.ranks.leads() || !{ bases }.any(is_source),
                Usage,
                "--out would replace the very model that the run starts from; choose another"
            );
        }
        let mut shared = json!(settings.job.options);
        (shared["data"], shared["version"]) = (json!(settings.fingerprints), json!(env!("CARGO_PKG_VERSION")));
        (shared["model"], shared["checkpoint"]) =
            (blueprint.identity()?, json!(checkpoint.as_ref().and_then(|file| file.metadata("state"))));
        settled.ranks.agree(shared)?;

        let model = blueprint.build(&device)?;
        match (&run, out) {
            (Some(resumed), _) => settings.write(&resumed.folder)?,
            (None, Some(folder)) if settled.ranks.leads() => run = Some(settings.begin_run(folder, &model, overwrite)?),
            _ => {}
        }
        Trainer::start(model, settled, run, checkpoint.as_ref())
    }
}

fn remove(path: &Path) -> Result<()> {
    if path.exists() { std::fs::remove_file(path).or_cannot("remove", path) } else { Ok(()) }
}
