//! From the window's settings to a request. A browser has no files, so there the text and the model are handed over.

use super::protocol::{Bytes, Setup};
use crate::data::Sources;
use crate::error::{ensure, error};
use crate::files::Blob;
use crate::formats::config::Config;
use crate::formats::gguf::GgufFile;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::{FoundModel, Place, QUICK, is_preset};
use crate::train::{Host, Planned, Request};
use crate::{Dataset, ModelOptions, Progress, Result, Schedule, TrainOptions, Trainer};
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
        ensure!(
            !GgufFile::starts(&bytes),
            Input,
            "{name} is a GGUF file, which a page cannot open; `tilegrad gui` and the command line can"
        );
        let is_whole = !files.is_empty() || Place::inside(&in_memory(&name, &bytes)?).is_some();
        ensure!(
            is_whole,
            Input,
            "{name} holds weights alone; open a model that was downloaded from this page, which has its settings inside"
        );
        self.model = Some((name, files, bytes));
        Ok(())
    }

    pub fn request(&self, setup: &Setup) -> Request {
        let (is_new, every) = (is_preset(&setup.model), Some((setup.steps / 30).clamp(10, 500)));
        let (schedule, warmup) = match is_new {
            true if setup.model == QUICK => (None, None),
            true => (Some(Schedule::Cosine), Some(10)),
            false => (Some(Schedule::Constant), None),
        };
        let options = TrainOptions {
            steps: Some(setup.steps),
            batch_size: Some(setup.batch_size),
            seq_len: Some(setup.seq_len),
            lr: Some(setup.lr),
            schedule,
            warmup,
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
        Request {
            model: setup.model.clone(),
            model_options,
            data: vec![setup.data.clone().into()],
            options,
            ..Request::default()
        }
    }

    pub fn find_model(&self, request: &Request, progress: &Progress) -> Result<FoundModel> {
        match self.model.as_ref().filter(|(name, ..)| *name == request.model) {
            Some((name, files, bytes)) => {
                let file = in_memory(name, bytes)?;
                FoundModel::from_files(
                    &Place::inside(&file).unwrap_or_else(|| Place::Texts(files.clone())),
                    vec![file],
                )?
                .adjusted(name, &request.model_options)
            }
            None if IN_BROWSER && !is_preset(&request.model) => {
                Err(error!(Input, "{} is no longer in this page; open it again", request.model))
            }
            None => request.find_model(None, progress),
        }
    }

    /// With a `checkpoint`, given as a name and its bytes, the trainer goes on from there.
    pub fn start(&self, mut request: Request, host: Host, checkpoint: Option<(&str, &Bytes)>) -> Result<Trainer> {
        let sources = match self.text.as_ref().filter(|(name, _)| Path::new(name) == request.data[0]) {
            Some((name, bytes)) => {
                vec![Sources::of_bytes(name, bytes.clone(), &request.reading_options(&host.progress))?]
            }
            None => request.find_sources(&host.progress)?,
        };
        let mut model = self.find_model(&request, &host.progress)?;
        let recipe = model.recipe(); // as the run began
        checkpoint.map_or(Ok(()), |(name, bytes)| model.take_trained(in_memory(name, bytes)?))?;
        let data = request.read(&sources, model.tokenizer.as_ref(), model.architecture.config.context)?;
        let planned = Planned::new(request, &model.architecture, recipe, data, host)?;
        Trainer::start(&model, planned, checkpoint.and(model.trained_file()))
    }

    /// The device that a run would have, and the memory that it would take. It reads no data, and downloads no weights.
    pub fn estimate(&self, setup: &Setup, mut host: Host) -> Result<(String, u64)> {
        let mut request = self.request(setup);
        let gpt2 = |layers| Some(Config::gpt2(50257, 1024, layers, 12, 768));
        let outline = match setup.model.as_str() {
            "gpt2" | "d12" => gpt2(12),
            "distilgpt2" => gpt2(6),
            name if IN_BROWSER || is_preset(name) => None,
            name => Place::config_on_hub(name, &host.progress)?,
        };
        let model = match outline {
            Some(config) => FoundModel::random(config).adjusted(&setup.model, &request.model_options)?,
            None => self.find_model(&request, &host.progress)?,
        };
        if IN_BROWSER && host.device.cpu.is_some() && !is_preset(&setup.model) {
            // The file stays in the same 32-bit memory.
            host.device.memory_limit =
                host.device.free_memory().map(|free| free.saturating_sub(4 * model.architecture.parameters.count()));
        }
        request.options.val_fraction = 0.0;
        let stand_in = Dataset::from_tokens(&vec![0; setup.batch_size.saturating_mul(setup.seq_len).min(1 << 24) + 1]);
        let plan = Planned::new(request, &model.architecture, model.recipe(), vec![stand_in], host)?.plan;
        Ok((format!("{}, {} kernel", plan.device_name, plan.kernel), plan.memory_bytes))
    }
}
