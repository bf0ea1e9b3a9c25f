//! The commands that write files for other programs: `tokenize` and `export`.

use super::Out;
use super::flags::{DATA_HELP, MODEL_HELP, StoredFlags, TextFlags, limit_threads, output_path};
use crate::data::{Sources, Split};
use crate::error::ensure;
use crate::files::{Disk, check_apart};
use crate::formats::llmc;
use crate::formats::run_folder::check_replaceable;
use crate::model::load::{FoundModel, load_tokenizer, tokenizer_paths};
use crate::progress::to_stderr;
use crate::{Dataset, Device, ExportFormat, Progress, Result, WeightType};
use serde_json::json;
use std::path::PathBuf;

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
    #[command(flatten)]
    stored: StoredFlags,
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
        self.format.check_place(&self.out, self.overwrite)?;
        let found = FoundModel::find(&self.stored.choose(&self.model)?, &self.stored.options())?;
        self.format.check_apart(&self.out, self.overwrite, &found.paths())?;
        let companion = found
            .in_its_files_types()
            .build(&Device::cpu()?)?
            .export_with_companion(&mut Disk::default(), self.format, self.weights, &self.out)
            .await?;
        out.text(format_args!("wrote {}", self.out.display()))?;
        match companion {
            Some((path, true)) => out.text(format_args!("wrote {}", path.display()))?,
            Some((path, false)) => {
                to_stderr(&format!("{} is yours, so it stays; remove it to get a new one.", path.display()))
            }
            None => {}
        }
        Ok(())
    }
}
