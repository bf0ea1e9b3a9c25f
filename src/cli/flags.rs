//! Flags that several commands share.

use crate::backend::Job;
use crate::formats::run_folder::RunFolder;
use crate::model::Architecture;
use crate::model::load::FoundModel;
use crate::{
    DataFormat, DataOptions, Device, DeviceKind, DeviceOptions, Model, ModelOptions, Progress, Result, WeightType,
};
use clap::builder::{PathBufValueParser, TypedValueParser};
use std::path::{Component, PathBuf};

pub(super) const MODEL_HELP: &str = "A hub id (gpt2 and distilgpt2 are aliases), a Hugging Face or PEFT folder, a run, an llm.c file, or a preset: tiny, mini or d12";
pub(super) const DATA_HELP: &str = "Text, JSON, CSV, Parquet or token files, folders of them, - for standard input, hf:OWNER/NAME, tales or tinyshakespeare";

#[derive(clap::Args)]
pub(super) struct ModelFlags {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    /// How to store the matrices: fewer bits take less memory, and generate faster
    #[arg(long, default_value = "f32")]
    weights: WeightType,
}

impl ModelFlags {
    /// On the device that suits the `job`.
    pub async fn load(&self, device: &DeviceFlags, job: fn(&Architecture) -> Job) -> Result<Model> {
        let device = device.open_with(&Progress::default()).await?;
        FoundModel::find(&self.model, &ModelOptions { weights: self.weights, ..ModelOptions::default() })?
            .build_for(&device, job)
    }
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
    /// How to store the frozen matrices
    #[arg(long, default_value = "f32")]
    weights: WeightType,
}

impl LoraFlags {
    pub fn options(self) -> ModelOptions {
        let Self { lora_rank, lora_alpha, lora_targets, lora_layers, weights } = self;
        ModelOptions { lora_rank, lora_alpha, lora_targets, lora_layers, weights, ..ModelOptions::default() }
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
    /// Read `<|endoftext|>` in the text as ordinary characters, not as the end token
    #[arg(long)]
    literal_special_tokens: bool,
}

impl TextFlags {
    pub fn options(self) -> DataOptions {
        DataOptions {
            encoding: self.encoding,
            format: self.data_format,
            text_field: self.text_field,
            prompt_fields: self.prompt_field,
            reply_field: self.reply_field,
            system: self.system,
            skip_bad_rows: self.skip_bad_rows,
            literal_special_tokens: self.literal_special_tokens,
            ..DataOptions::default()
        }
    }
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

/// Refuses to replace any of `files` unless asked to, and a run's even then.
pub(super) fn check_replaceable(files: &[PathBuf], overwrite: bool) -> Result<()> {
    for path in files {
        RunFolder::check_outside(path)?;
        crate::error::ensure!(
            overwrite || !path.exists(),
            Io,
            "{} exists; replace it with --overwrite, or choose another path",
            path.display()
        );
    }
    Ok(())
}
