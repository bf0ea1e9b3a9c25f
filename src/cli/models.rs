//! The commands that use a model as it is: `eval`, `generate`, `tokenize` and `export`.

use super::Out;
use super::flags::{
    DATA_HELP, DeviceFlags, MODEL_HELP, ModelFlags, TextFlags, check_replaceable, limit_threads, output_path,
};
use crate::data::{Sources, Split};
use crate::error::ensure;
use crate::files::check_apart;
use crate::formats::llmc;
use crate::formats::run_folder::RunFolder;
use crate::model::Cost;
use crate::model::load::{FoundModel, load_tokenizer, tokenizer_paths};
use crate::progress::{printable, to_stderr};
use crate::{
    Dataset, Device, ExportFormat, GenerateOptions, Generator, Model, ModelOptions, Progress, Result, WeightType,
};
use serde_json::json;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct Eval {
    #[command(flatten)]
    model: ModelFlags,
    #[arg(long, required = true, num_args = 1.., value_name = "PATH", help = DATA_HELP)]
    data: Vec<PathBuf>,
    /// Tokens in one window (default: the model's context, up to 1024)
    #[arg(long, value_name = "T")]
    seq_len: Option<usize>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Eval {
    pub async fn run(self, out: Out) -> Result<()> {
        let mut model = self.model.load(&self.device, Cost::of_evaluation).await?;
        let (seq_len, mut options) = (self.seq_len.unwrap_or(model.config().context.min(1024)), self.text.options());
        options.settled.longest_prompt = Some(seq_len);
        let data = Dataset::read(&Sources::find(&self.data, Split::Test, &options)?, model.tokenizer.as_ref())?;
        let result =
            model.wherever_it_fits(async |model| model.evaluate(&data, seq_len, &Progress::default()).await).await?;
        out.result(
            &result,
            format_args!("loss {:.4}  perplexity {:.2}  on {} tokens", result.loss, result.perplexity, result.tokens),
        )
    }
}

#[derive(clap::Args)]
pub(super) struct Generate {
    #[command(flatten)]
    model: ModelFlags,
    /// The text to continue (default: start a new text)
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    prompt: String,
    #[command(flatten)]
    options: GenerateOptions,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Generate {
    pub async fn run(self, out: Out) -> Result<()> {
        let mut model = self.model.load(&self.device, Cost::of_token_decoded).await?;
        let write = async |model: &Model| {
            let generator = model.generate(&self.prompt, &self.options)?;
            show(out, &self.prompt)?;
            stream(out, generator).await.map(drop)
        };
        model.wherever_it_fits(write).await
    }
}

fn show(out: Out, text: &str) -> Result<()> {
    if out.json {
        Ok(())
    } else {
        out.write(if std::io::stdout().is_terminal() { printable(text) } else { text.to_owned() })
    }
}

/// Prints the text as it comes, and returns it.
pub(super) async fn stream(out: Out, mut generator: Generator<'_>) -> Result<String> {
    if generator.unseen_prompt() > 0 {
        to_stderr(&format!(
            "The prompt is longer than the model's context; it does not see the first {} tokens.",
            generator.unseen_prompt()
        ));
    }
    let (mut text, start) = (String::new(), Instant::now());
    while let Some(piece) = generator.next_text().await? {
        show(out, &piece)?;
        text.push_str(&piece);
    }
    let tokens = generator.generated().len();
    out.result(&json!({ "text": text, "tokens": tokens, "tokens_per_second": tokens as f64 / start.elapsed().as_secs_f64().max(1e-9) }), "")?;
    Ok(text)
}

#[derive(clap::Args)]
pub(super) struct Tokenize {
    /// The model whose tokenizer to use, or a tokenizer.json
    #[arg(long)]
    model: String,
    #[arg(long, required = true, num_args = 1.., value_name = "PATH", help = DATA_HELP)]
    data: Vec<PathBuf>,
    /// The token file to write
    #[arg(long, value_name = "FILE", value_parser = output_path())]
    out: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    /// CPU threads (default: one for each core)
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    #[command(flatten)]
    text: TextFlags,
}

impl Tokenize {
    pub fn run(self, out: Out) -> Result<()> {
        limit_threads(self.threads)?;
        // An earlier token file is cheap to make again; anything else may be the user's text.
        let outputs = std::slice::from_ref(&self.out);
        check_replaceable(outputs, self.overwrite || llmc::is_token_file(&self.out))?;
        let sources = Sources::find(&self.data, Split::Training, &self.text.options())?;
        check_apart(outputs, &sources.paths().chain(tokenizer_paths(&self.model)).collect::<Vec<_>>())?;
        let tokenizer = load_tokenizer(&self.model, &Progress::default())?;
        let data = Dataset::read(&sources, Some(&tokenizer))?;
        ensure!(!data.is_empty(), Input, "the data holds no text");
        ensure!(
            data.example_count().is_none(),
            Input,
            "a token file cannot say which tokens are replies; give chat data to train as it is"
        );
        data.check_vocabulary(tokenizer.vocabulary())?;
        data.write_token_file(&self.out, tokenizer.vocabulary())?;
        out.result(
            &json!({ "tokens": data.len() }),
            format_args!("wrote {} tokens to {}", data.len(), self.out.display()),
        )
    }
}

#[derive(clap::Args)]
pub(super) struct Export {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    /// The format to write
    #[arg(long)]
    format: ExportFormat,
    /// How to store the matrices: gguf takes any, hf takes f32 or bf16
    #[arg(long, default_value = "f32")]
    weights: WeightType,
    /// The file or folder to write
    #[arg(long, value_name = "PATH", value_parser = output_path())]
    out: PathBuf,
    /// Replace a model that is already there
    #[arg(long)]
    overwrite: bool,
}

impl Export {
    pub async fn run(self, out: Out) -> Result<()> {
        let (folder, files) = (RunFolder::at(&self.out), self.format.files(&self.out));
        ensure!(!folder.is_run(), Io, "{folder} is a run; export to another --out");
        ensure!(
            !(self.overwrite && folder.settings().exists()),
            Io,
            "{folder} holds another program's run.json; export to another --out"
        );
        check_replaceable(&files, self.overwrite)?;
        let found = FoundModel::find(&self.model, &ModelOptions::default())?;
        let outputs: Vec<_> = self.overwrite.then(|| self.out.clone()).into_iter().chain(files).collect();
        check_apart(&outputs, &found.paths())?;
        found.build(&Device::cpu()?)?.export(self.format, self.weights, &self.out).await?;
        out.text(format_args!("wrote {}", self.out.display()))
    }
}
