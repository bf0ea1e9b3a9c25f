//! Writes a model for other programs.

use super::parameters::Layout;
use crate::backend::Activation;
use crate::error::{ensure, error};
use crate::formats::files::{write_json, write_whole};
use crate::formats::gguf::{self, Value};
use crate::formats::gpt2_config::Gpt2Config;
use crate::formats::{llmc, tensor_file};
use crate::{Model, Result, Tokenizer};
use std::path::Path;

/// A format for [`Model::export`]. Weights are written in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A Hugging Face folder, for transformers.
    Hf,
    /// One llm.c model file, with its tokenizer beside it.
    Llmc,
    /// One GGUF file, for llama.cpp.
    Gguf,
}

impl ExportFormat {
    /// The files that an export to `path` may write.
    pub(crate) fn files(self, path: &Path) -> Vec<std::path::PathBuf> {
        match self {
            Self::Hf => ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
                .map(|name| path.join(name))
                .into(),
            Self::Llmc => vec![path.to_owned(), path.with_extension("tokenizer.json")],
            Self::Gguf => vec![path.to_owned()],
        }
    }
}

/// Writes `config.json` and the tokenizer's files.
pub(crate) fn write_description(folder: &Path, config: &Gpt2Config, tokenizer: Option<&Tokenizer>) -> Result<()> {
    if let Some(tokenizer) = tokenizer {
        let (tokenizer, tokenizer_config) = tokenizer.to_json(config.context)?;
        write_whole(&folder.join("tokenizer.json"), tokenizer.as_bytes())?;
        write_json(&folder.join("tokenizer_config.json"), &tokenizer_config)?;
    }
    write_json(&folder.join("config.json"), &config.to_json())
}

impl Model {
    /// Writes the model to `path`, replacing files of the same names. No file is ever left half written.
    pub async fn export(&self, format: ExportFormat, path: impl AsRef<Path>) -> Result<()> {
        match format {
            ExportFormat::Hf => self.export_hf(path.as_ref()).await,
            ExportFormat::Llmc => self.export_llmc(path.as_ref()).await,
            ExportFormat::Gguf => self.export_gguf(path.as_ref()).await,
        }
    }

    async fn export_hf(&self, folder: &Path) -> Result<()> {
        let tensors = self
            .parameters
            .iter()
            .map(|parameter| (parameter.name.clone(), safetensors::Dtype::F32, parameter.file_shape()));
        let mut file = tensor_file::create(
            &folder.join("model.safetensors"),
            [("format".to_owned(), "pt".to_owned())].into(),
            tensors,
        )?;
        for name in self.parameter_names() {
            file.write(bytemuck::cast_slice(&self.parameter(name).await?))?;
        }
        file.commit()?;
        write_description(folder, self.config(), self.tokenizer.as_ref())
    }

    async fn export_llmc(&self, path: &Path) -> Result<()> {
        let (mut file, padded) = llmc::create_model(path, self.config())?;
        for (name, len) in llmc::tensor_order(self.config(), padded) {
            let mut values = self.backend().read_all(&self.weights.0[self.index_of(&name)?]).await?;
            values.resize(len as usize, 0.0);
            file.write(bytemuck::cast_slice(&values))?;
        }
        file.commit()?;
        let Some(tokenizer) = &self.tokenizer else { return Ok(()) };
        write_whole(&path.with_extension("tokenizer.json"), tokenizer.to_json(self.config().context)?.0.as_bytes())
    }

    async fn export_gguf(&self, path: &Path) -> Result<()> {
        let (config, tokenizer) = (self.config(), self.tokenizer()?);
        ensure!(
            config.activation == Activation::GeluTanh && config.scale_by_head_size && !config.scale_by_layer,
            Input,
            "llama.cpp's GPT-2 has only tanh GELU and the usual attention scale, which this model does not use; use --format hf"
        );
        let unsupported = || {
            error!(
                Input,
                "llama.cpp needs a byte-level tokenizer with an end token; train with --tokenizer byte, bpe or gpt2, or use --format hf"
            )
        };
        let (merges, end_token) = tokenizer.gpt2_merges()?.zip(tokenizer.end_token).ok_or_else(unsupported)?;
        let mut merges: Vec<_> = merges.into_iter().map(|(left, right)| format!("{left} {right}")).collect();
        if merges.is_empty() {
            merges.push("<no> <merge>".to_owned()); // an empty list is refused; this pair never occurs
        }
        let ids = || 0..config.vocabulary as u32;
        let (normal, control, unused) = (1, 3, 5);
        let token_type =
            |id| if tokenizer.is_special(id) { control } else { tokenizer.token_text(id).map_or(unused, |_| normal) };
        let (size, text) = (|size: usize| Value::U32(size as u32), |text: &str| Value::Text(text.to_owned()));
        let keys = [
            ("general.architecture", text("gpt2")),
            ("general.file_type", Value::U32(0)),
            ("gpt2.block_count", size(config.layers)),
            ("gpt2.context_length", size(config.context)),
            ("gpt2.embedding_length", size(config.width)),
            ("gpt2.feed_forward_length", size(config.mlp_width)),
            ("gpt2.attention.head_count", size(config.heads)),
            ("gpt2.attention.layer_norm_epsilon", Value::F32(config.epsilon)),
            ("tokenizer.ggml.model", text("gpt2")),
            ("tokenizer.ggml.pre", text("gpt-2")),
            (
                "tokenizer.ggml.tokens",
                Value::Texts(
                    ids().map(|id| tokenizer.token_text(id).unwrap_or_else(|| format!("[PAD{id}]"))).collect(),
                ),
            ),
            ("tokenizer.ggml.token_type", Value::Integers(ids().map(token_type).collect())),
            ("tokenizer.ggml.merges", Value::Texts(merges)),
            ("tokenizer.ggml.bos_token_id", Value::U32(end_token)),
            ("tokenizer.ggml.eos_token_id", Value::U32(end_token)),
            ("tokenizer.ggml.add_bos_token", Value::Bool(false)),
        ];
        let tensors = self.parameters.iter().map(|parameter| {
            let (rows, cols) = parameter.shape;
            (gguf_name(&parameter.name), if parameter.layout == Layout::Vector { vec![cols] } else { vec![rows, cols] })
        });
        let mut file = gguf::Writer::create(path, &keys, &tensors.collect::<Vec<_>>())?;
        for tensor in &self.weights.0 {
            file.write_aligned(bytemuck::cast_slice(&self.backend().read_all(tensor).await?))?;
        }
        file.commit()
    }
}

fn gguf_name(name: &str) -> String {
    const PARTS: [(&str, &str); 11] = [
        ("transformer.wte", "token_embd"),
        ("transformer.wpe", "position_embd"),
        ("transformer.ln_f", "output_norm"),
        ("transformer.h", "blk"),
        ("lm_head", "output"),
        ("ln_1", "attn_norm"),
        ("attn.c_attn", "attn_qkv"),
        ("attn.c_proj", "attn_output"),
        ("ln_2", "ffn_norm"),
        ("mlp.c_fc", "ffn_up"),
        ("mlp.c_proj", "ffn_down"),
    ];
    PARTS.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs))
}
