//! Flags that several commands share.

use crate::backend::Job;
use crate::error::error;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::state_in;
use crate::generate::MAX_SEQUENCES;
use crate::model::load::FoundModel;
use crate::model::{Architecture, Origin};
use crate::progress::{ends, to_stderr};
use crate::{
    DataFormat, DataOptions, Device, DeviceKind, DeviceOptions, Model, ModelOptions, Precision, Progress, Result,
    WeightType,
};
use clap::builder::{PathBufValueParser, TypedValueParser};
use std::path::{Component, PathBuf};

pub(super) const MODEL_HELP: &str = "A hub id (gpt2 and distilgpt2 are aliases), a Hugging Face or PEFT folder, a run, a GGUF or llm.c file, or a preset: quick, tiny, mini or d12";
pub(super) const DATA_HELP: &str = "Text, JSON, CSV, Parquet or token files, folders of them, - for standard input, hf:OWNER/NAME, tales or tinyshakespeare";

#[derive(clap::Args)]
pub(super) struct ModelFlags {
    #[arg(long, help = MODEL_HELP)]
    pub model: String,
    #[command(flatten)]
    stored: StoredFlags,
    /// How to store the matrices: fewer bits take less memory, and generate faster
    #[arg(long, default_value = "f32")]
    weights: WeightType,
    /// The arithmetic of the products: int8 is faster on prompts and batches, and stores f32 matrices as q8
    #[arg(long, default_value = "f32")]
    precision: Precision,
}

impl ModelFlags {
    /// Those that apply to any other model beside it too.
    pub fn options(&self) -> ModelOptions {
        ModelOptions { weights: self.weights, precision: self.precision, ..ModelOptions::default() }
    }

    /// For use, not for training.
    pub fn find(&self) -> Result<FoundModel> {
        let options = ModelOptions { base: self.stored.base.clone(), ..self.options() };
        FoundModel::find(&self.stored.choose(&self.model)?, &options).map(FoundModel::frozen)
    }

    /// On the device that suits the `job`.
    pub async fn load(&self, device: &DeviceFlags, job: fn(&Architecture) -> Job) -> Result<Model> {
        let device = device.open_with(&Progress::default()).await?;
        self.build(&self.find()?, &device, job)
    }

    /// As [`FoundModel::build_for`]. It says if the precision brings no gain there.
    pub fn build(&self, found: &FoundModel, device: &Device, job: fn(&Architecture) -> Job) -> Result<Model> {
        let model = found.build_for(device, job)?;
        model.device().precision_for(self.precision).1.inspect(|note| to_stderr(&format!("Note: {note}.")));
        Ok(model)
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Checkpoint {
    /// The one with the lowest validation loss
    Best,
    /// The last one saved
    Latest,
}

#[derive(clap::Args)]
pub(super) struct StoredFlags {
    /// Which of a run's checkpoints to take (default: latest)
    #[arg(long, ignore_case = true)]
    checkpoint: Option<Checkpoint>,
    /// Where the base of LoRA adapters is, if it has gone elsewhere
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
}

impl StoredFlags {
    pub fn options(&self) -> ModelOptions {
        ModelOptions { base: self.base.clone(), ..ModelOptions::default() }
    }

    /// The name of the weights that `--checkpoint` picks from `model`.
    pub fn choose(&self, model: &str) -> Result<String> {
        let run = RunFolder::at(model);
        match self.checkpoint {
            Some(_) if !run.is_run() => {
                Err(error!(Usage, "--checkpoint chooses among a run's, and {model} is not a run"))
            }
            Some(Checkpoint::Best) if !run.best().is_file() => Err(error!(
                Input,
                "the run {run} has no best checkpoint, since it has not been validated after a step; use --checkpoint latest"
            )),
            Some(Checkpoint::Best) => Ok(run.best().to_string_lossy().into_owned()),
            Some(Checkpoint::Latest) => Ok(model.to_owned()),
            None => {
                let [latest, best] = [run.latest(), run.best()].map(|path| state_in(&path));
                if let Some((latest, best)) = latest.zip(best).filter(|(latest, best)| latest.step != best.step) {
                    let loss =
                        best.validation_loss.map_or(String::new(), |loss| format!(", with validation loss {loss:.4}"));
                    to_stderr(&format!(
                        "This is the latest checkpoint of {run}, from step {}. The best is from step {}{loss}; --checkpoint best takes that.",
                        latest.step, best.step
                    ));
                }
                Ok(model.to_owned())
            }
        }
    }
}

/// A model answers worse without the system message that it was tuned with.
pub(super) fn remind_of_system(origin: &Origin, given: Option<&String>) {
    if let Some(own) = origin.setting("system").filter(|_| given.is_none()) {
        to_stderr(&format!("The run was trained with --system {:?}; give that here too.", ends(&own)));
    }
}

/// How many sequences to decode at once.
pub(super) fn sequences() -> impl TypedValueParser<Value = usize> {
    clap::value_parser!(u64).range(1..=MAX_SEQUENCES as u64).map(|count| count as usize)
}

#[derive(clap::Args)]
#[command(next_help_heading = "LoRA")]
pub(super) struct LoraFlags {
    /// Freeze the model, and train adapters of this rank
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// Adapters are scaled by this over their rank (default: twice the rank)
    #[arg(long, value_name = "A")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj (default: every linear layer in the blocks)
    #[arg(long, value_name = "NAMES", value_delimiter = ',', num_args = 1..)]
    lora_targets: Vec<String>,
    /// Adapt only the last N blocks: less time and memory, since the backward pass stops there (default: all)
    #[arg(long, value_name = "N")]
    lora_layers: Option<usize>,
    /// Train the token table and the head too, as new or rare tokens need
    #[arg(long)]
    train_embeddings: bool,
    /// How to store the frozen matrices
    #[arg(long, default_value = "f32")]
    weights: WeightType,
}

impl LoraFlags {
    pub fn options(self) -> ModelOptions {
        let Self { lora_rank, lora_alpha, lora_targets, lora_layers, train_embeddings, weights } = self;
        ModelOptions {
            lora_rank,
            lora_alpha,
            lora_targets,
            lora_layers,
            train_embeddings,
            weights,
            ..ModelOptions::default()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub(super) struct DeviceFlags {
    /// Where to compute
    #[arg(long, default_value = "auto")]
    pub device: DeviceKind,
    /// A kernel instead of the fastest; `tilegrad doctor` lists them
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<String>,
    /// One of several GPUs, by its number or part of its name
    #[arg(long, value_name = "GPU")]
    pub adapter: Option<String>,
    #[arg(long, hide = true)]
    gpu_limits: Option<String>,
    /// CPU threads (default: one for each core)
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,
    /// The most memory to plan for, in MiB (default: what is free)
    #[arg(long, value_name = "MIB")]
    pub max_memory: Option<u64>,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        let memory_limit = self.max_memory.map(|mib| mib.saturating_mul(1 << 20));
        let [kernel, adapter, gpu_limits] = [&self.kernel, &self.adapter, &self.gpu_limits].map(Option::clone);
        DeviceOptions {
            kind: self.device,
            kernel,
            adapter,
            gpu_limits,
            threads: self.threads,
            memory_limit,
            ..DeviceOptions::default()
        }
    }

    /// Those flags that limit any device, as a child process takes them.
    pub fn limits(&self) -> impl Iterator<Item = String> {
        let threads = self.threads.map(|threads| format!("--threads={threads}"));
        let memory = self.max_memory.map(|mib| format!("--max-memory={mib}"));
        threads.into_iter().chain(memory).chain(self.gpu_limits.as_ref().map(|limits| format!("--gpu-limits={limits}")))
    }

    /// For work that has no model to choose by.
    pub async fn open(&self) -> Result<Device> {
        self.open_with(&Progress::default()).await?.for_usual_work()
    }

    /// Under `auto`, the job still has its choice.
    pub async fn open_with(&self, progress: &Progress) -> Result<Device> {
        limit_threads(self.threads)?;
        Device::open(&DeviceOptions { progress: progress.clone(), ..self.options() }).await
    }
}

/// Holds tokenising and loading, which run on rayon's global pool, to `--threads` as well.
pub(super) fn limit_threads(threads: Option<usize>) -> Result<()> {
    // This fails only if the pool exists already, or no thread can start; the device reports the latter.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(crate::backend::thread_count(threads)?).build_global();
    Ok(())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading data")]
pub(super) struct TextFlags {
    #[command(flatten)]
    pub fields: FieldFlags,
    /// Read `<|endoftext|>` in the text as ordinary characters, not as the end token
    #[arg(long)]
    literal_special_tokens: bool,
}

impl TextFlags {
    pub fn options(&self) -> DataOptions {
        DataOptions { literal_special_tokens: self.literal_special_tokens, ..self.fields.options() }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading data")]
pub(super) struct FieldFlags {
    /// The encoding of text with no byte-order mark, such as latin1 or shift_jis (default: detected)
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// What the files hold (default: as their names or their starts say)
    #[arg(long, value_name = "FORMAT", default_value = "auto", hide_default_value = true, ignore_case = true)]
    data_format: DataFormat,
    /// The field of each record that holds its text (default: text)
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The field of each record that holds its prompt; several, as in question,context, are joined a line each
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "text_field")]
    prompt_field: Vec<String>,
    /// The field of each record that holds its reply or, given alone, its list of messages
    #[arg(long, value_name = "NAME", conflicts_with = "text_field")]
    reply_field: Option<String>,
    /// A system message for every conversation that has none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Count the rows that cannot be read and go on, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
}

impl FieldFlags {
    /// The ids of those that say how a file is read.
    pub const OF_FILES: [&str; 6] =
        ["encoding", "data_format", "text_field", "prompt_field", "reply_field", "skip_bad_rows"];

    pub fn options(&self) -> DataOptions {
        DataOptions {
            encoding: self.encoding.clone(),
            format: self.data_format,
            text_field: self.text_field.clone(),
            prompt_fields: self.prompt_field.clone(),
            reply_field: self.reply_field.clone(),
            system: self.system.clone(),
            skip_bad_rows: self.skip_bad_rows,
            ..DataOptions::default()
        }
    }
}

pub(super) fn is_given(flags: &clap::ArgMatches, id: &str) -> bool {
    flags.value_source(id) == Some(clap::parser::ValueSource::CommandLine)
}

/// Fails if any of the flags with these ids is given. `why` follows its name.
pub(super) fn refuse(flags: &clap::ArgMatches, ids: &[&str], why: &str) -> Result<()> {
    let given = ids.iter().find(|id| is_given(flags, id));
    given.map_or(Ok(()), |id| Err(error!(Usage, "--{} {why}", id.replace('_', "-"))))
}

/// Takes `new/..` out of a path. That leads nowhere while the path is checked, and back once `new` has been made.
pub(super) fn output_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|given| {
        let mut path = PathBuf::new();
        for part in given.components() {
            match part {
                Component::ParentDir if path.file_name().is_some() && !path.exists() => _ = path.pop(),
                _ => path.push(part),
            }
        }
        match path.as_os_str().is_empty() {
            _ if path == given => given,
            true => ".".into(),
            false => path,
        }
    })
}
