//! From the window's settings to a job. A browser has no files, so there the text and the model are handed over.

use super::protocol::{Bytes, Setup};
use crate::data::Sources;
use crate::error::{ensure, error};
use crate::files::Blob;
use crate::formats::config::Config;
use crate::formats::tensor_file::TensorFile;
use crate::model::place::Place;
use crate::model::{Blueprint, is_preset};
use crate::train::job::{Host, Job, Prepared};
use crate::{DataOptions, Dataset, ModelOptions, Progress, Result, Schedule, TrainOptions};
use std::collections::HashMap;
use std::path::Path;

pub(super) const IN_BROWSER: bool = cfg!(target_arch = "wasm32");

#[derive(Default)]
pub(super) struct Library {
    pub text: Option<(String, Bytes)>,
    /// Only the latest: its name, its small files and its weights.
    model: Option<(String, HashMap<String, String>, Bytes)>,
}

pub(super) fn in_memory(name: &str, bytes: &Bytes) -> Result<TensorFile> {
    TensorFile::new(Path::new(name), Blob::Memory(bytes.clone()))
}

impl Library {
    pub fn add_model(&mut self, name: String, files: HashMap<String, String>, bytes: Bytes) -> Result<()> {
        let is_whole = !files.is_empty() || Place::inside(&in_memory(&name, &bytes)?).is_some();
        ensure!(
            is_whole,
            Input,
            "{name} holds weights alone; open a model that was downloaded from this page, which has its settings inside"
        );
        self.model = Some((name, files, bytes));
        Ok(())
    }

    pub fn job(&self, setup: &Setup) -> Job {
        let (is_new, every) = (is_preset(&setup.model), Some((setup.steps / 30).clamp(10, 500)));
        let options = TrainOptions {
            steps: Some(setup.steps),
            batch_size: Some(setup.batch_size),
            seq_len: Some(setup.seq_len),
            lr: Some(setup.lr),
            schedule: Some(if is_new { Schedule::Cosine } else { Schedule::Constant }),
            warmup: is_new.then_some(10),
            eval_every: every,
            eval_batches: Some(4),
            sample_every: every,
            precision: setup.precision,
            ..TrainOptions::default()
        };
        let lora_rank = Some(setup.lora_rank).filter(|&rank| rank > 0 && !is_new);
        let model_options = ModelOptions {
            lora_rank,
            weights: lora_rank.map_or_else(Default::default, |_| setup.weights),
            ..ModelOptions::default()
        };
        Job {
            model: setup.model.clone(),
            model_options,
            data: vec![setup.data.clone().into()],
            options,
            ..Job::default()
        }
    }

    pub fn blueprint(&self, job: &Job, progress: &Progress) -> Result<Blueprint> {
        match self.model.as_ref().filter(|(name, ..)| *name == job.model) {
            Some((name, files, bytes)) => {
                let file = in_memory(name, bytes)?;
                Blueprint::from_files(&Place::inside(&file).unwrap_or_else(|| Place::Texts(files.clone())), vec![file])?
                    .adjusted(name, &job.model_options)
            }
            None if IN_BROWSER && !is_preset(&job.model) => {
                Err(error!(Input, "{} is no longer in this page; open it again", job.model))
            }
            None => job.blueprint(None, progress),
        }
    }

    /// With a `checkpoint`, the weights that training changes come from there.
    pub fn prepare(&self, setup: &Setup, host: &Host, checkpoint: Option<TensorFile>) -> Result<Prepared> {
        self.prepare_job(self.job(setup), host, checkpoint)
    }

    pub fn prepare_job(&self, job: Job, host: &Host, checkpoint: Option<TensorFile>) -> Result<Prepared> {
        let options = DataOptions { progress: host.progress.clone(), ..DataOptions::default() };
        let sources = match self.text.as_ref().filter(|(name, _)| Path::new(name) == job.data[0]) {
            Some((name, bytes)) => Sources::of_bytes(name, bytes.clone(), &options)?,
            None => Sources::find(&job.data, &options)?,
        };
        let mut blueprint = self.blueprint(&job, &host.progress)?;
        checkpoint.map_or(Ok(()), |file| blueprint.take_trained(file))?;
        let data = Dataset::read(&sources, blueprint.tokenizer.as_ref())?;
        job.settle_on(blueprint, vec![data], host)
    }

    /// The memory that a run would take. It reads no data, and downloads no weights.
    pub fn estimate(&self, setup: &Setup, mut host: Host) -> Result<u64> {
        let mut job = self.job(setup);
        let gpt2 = |layers| Some(Config::gpt2(50257, 1024, layers, 12, 768));
        let outline = match setup.model.as_str() {
            "gpt2" | "d12" => gpt2(12),
            "distilgpt2" => gpt2(6),
            name if IN_BROWSER || is_preset(name) => None,
            name => Place::config_on_hub(name, &host.progress)?,
        };
        let blueprint = match outline {
            Some(config) => Blueprint::random(config).adjusted(&setup.model, &job.model_options)?,
            None => self.blueprint(&job, &host.progress)?,
        };
        if IN_BROWSER && host.device.cpu.is_some() && !is_preset(&setup.model) {
            // The file stays in the same 32-bit memory.
            host.device.memory_limit =
                host.device.free_memory().map(|free| free.saturating_sub(4 * blueprint.parameters.count()));
        }
        job.options.val_fraction = 0.0;
        let stand_in = Dataset::from_tokens(&vec![0; setup.batch_size.saturating_mul(setup.seq_len).min(1 << 24) + 1]);
        Ok(job.settle_on(blueprint, vec![stand_in], &host)?.plan().memory_bytes)
    }
}
