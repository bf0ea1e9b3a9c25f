//! A model as llama.cpp names, describes and orders it.

use crate::backend::Number;
use crate::data::Template;
use crate::error::{ensure, error};
use crate::formats::config::{Config, Family, Gpt2Settings};
use crate::formats::gguf::{Value, Writer};
use crate::model::parameters::{Layout, WeightType, encoded};
use crate::{Model, Result, Tokenizer};
use std::path::Path;

const NAMES: [(&str, &str); 23] = [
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
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

fn text(text: &str) -> Value {
    Value::Text(text.to_owned())
}

fn architecture_keys(config: &Config) -> Result<Vec<(String, Value)>> {
    let size = |size: usize| Value::U32(size as u32);
    let mut keys = vec![
        ("block_count", size(config.layers)),
        ("context_length", size(config.context)),
        ("embedding_length", size(config.width)),
        ("feed_forward_length", size(config.mlp_width)),
        ("attention.head_count", size(config.heads)),
    ];
    let name = match config.family {
        Family::Gpt2(settings) => {
            ensure!(
                settings == Gpt2Settings::STANDARD,
                Input,
                "llama.cpp's GPT-2 has only tanh GELU and the usual attention scale, which this model does not use; use --format hf"
            );
            keys.push(("attention.layer_norm_epsilon", Value::F32(config.epsilon)));
            "gpt2"
        }
        Family::Llama(settings) => {
            ensure!(
                !settings.is_qwen || settings.rope_scaling.is_none(),
                Input,
                "llama.cpp's Qwen2 has no Llama 3 scaling; use --format hf"
            );
            keys.extend(
                ["attention.key_length", "attention.value_length", "rope.dimension_count"]
                    .map(|key| (key, size(config.head_size))),
            );
            keys.push(("attention.head_count_kv", size(config.kv_heads)));
            keys.push(("attention.layer_norm_rms_epsilon", Value::F32(config.epsilon)));
            keys.push(("rope.freq_base", Value::F32(settings.rope_theta as f32)));
            if settings.is_qwen { "qwen2" } else { "llama" }
        }
    };
    Ok([("general.architecture".to_owned(), text(name))]
        .into_iter()
        .chain(keys.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)))
        .collect())
}

fn tokenizer_keys(tokenizer: &Tokenizer, config: &Config) -> Result<Vec<(String, Value)>> {
    let unsupported = || {
        error!(
            Input,
            "llama.cpp needs a byte-level tokenizer of a kind that it knows, with an end token; train with --tokenizer byte, bpe or gpt2, or use --format hf"
        )
    };
    let (splitting, end_token) =
        tokenizer.splitting_for_llama_cpp()?.zip(tokenizer.end_token).ok_or_else(unsupported)?;
    let mut merges: Vec<_> = tokenizer.merges()?.into_iter().map(|(left, right)| format!("{left} {right}")).collect();
    if merges.is_empty() {
        merges.push("<no> <merge>".to_owned()); // an empty list is refused; this pair never occurs
    }
    let (ids, (normal, control, user_defined, unused)) = (0..config.vocabulary as u32, (1, 3, 4, 5));
    let token_type = |id| match tokenizer.added_token_is_special(id) {
        Some(true) => control,
        Some(false) => user_defined,
        None => tokenizer.token_text(id).map_or(unused, |_| normal),
    };
    let keys = [
        ("ggml.model", text("gpt2")),
        ("ggml.pre", text(splitting)),
        (
            "ggml.tokens",
            Value::Texts(
                ids.clone().map(|id| tokenizer.token_text(id).unwrap_or_else(|| format!("[PAD{id}]"))).collect(),
            ),
        ),
        ("ggml.token_type", Value::Integers(ids.map(token_type).collect())),
        ("ggml.merges", Value::Texts(merges)),
        ("ggml.bos_token_id", Value::U32(tokenizer.start_token.or(config.start_token).unwrap_or(end_token))),
        ("ggml.eos_token_id", Value::U32(end_token)),
        ("ggml.add_bos_token", Value::Bool(tokenizer.start_token.is_some())),
    ];
    let template = tokenizer.chat_template.as_deref().map(|template| ("chat_template", text(template)));
    // llama.cpp stops at these two as well: the token that ends a turn, and one that ends a call to a tool.
    let closing = Template::new(tokenizer, false).ok().and_then(|template| template.closing_token());
    let mut stops: Vec<_> = tokenizer.stop_tokens().skip(1).collect();
    stops.sort_by_key(|&token| Some(token) != closing);
    let stops = ["ggml.eot_token_id", "ggml.eom_token_id"].into_iter().zip(stops.into_iter().map(Value::U32));
    Ok(keys.into_iter().chain(stops).chain(template).map(|(key, value)| (format!("tokenizer.{key}"), value)).collect())
}

/// For Llama, llama.cpp turns neighbouring values of a head, where transformers turns value i with i + head_size / 2.
fn interleave_halves(values: &[f32], row_len: usize, head_size: usize) -> Vec<f32> {
    let source = |row: usize| row - row % head_size + row % 2 * (head_size / 2) + row % head_size / 2;
    (0..values.len() / row_len).flat_map(|row| &values[source(row) * row_len..][..row_len]).copied().collect()
}

impl Model {
    /// Whether llama.cpp has its architecture and its kind of tokenizer. It is quick, and takes no memory.
    pub(crate) fn fits_gguf(&self) -> bool {
        let is_known = |tokenizer: &Tokenizer| {
            tokenizer.end_token.is_some() && tokenizer.splitting_for_llama_cpp().is_ok_and(|name| name.is_some())
        };
        architecture_keys(self.config()).is_ok() && self.tokenizer.as_ref().is_some_and(is_known)
    }

    pub(super) async fn export_gguf(&self, path: &Path, name: &str, weights: WeightType) -> Result<()> {
        let config = self.config();
        let file_type = match weights {
            WeightType::F32 => 0,
            WeightType::Q4 => 2,
            WeightType::Q8 => 7,
            WeightType::Bf16 => 32,
        };
        let mut keys = architecture_keys(config)?;
        keys.push(("general.name".to_owned(), text(name)));
        keys.extend(
            [("general.file_type", file_type), ("general.quantization_version", 2)]
                .map(|(key, value)| (key.to_owned(), Value::U32(value))),
        );
        keys.extend(tokenizer_keys(self.tokenizer()?, config)?);
        let llama = if let Family::Llama(settings) = config.family {
            Some(settings).filter(|settings| !settings.is_qwen)
        } else {
            None
        };
        let divisors: Vec<_> = llama
            .filter(|settings| settings.rope_scaling.is_some())
            .iter()
            .flat_map(|settings| settings.frequencies(config.head_size))
            .map(|(_, divisor)| divisor as f32)
            .collect();

        let tensors = self.parameters_of(false).map(|(_, parameter)| {
            let ((rows, cols), name) = (
                parameter.shape,
                NAMES.iter().fold(parameter.name.clone(), |name, (ours, theirs)| name.replace(ours, theirs)),
            );
            (
                name,
                if parameter.layout == Layout::Vector { vec![cols] } else { vec![rows, cols] },
                parameter.number_for(weights),
            )
        });
        let tensors: Vec<_> = tensors
            .chain((!divisors.is_empty()).then(|| ("rope_freqs.weight".to_owned(), vec![divisors.len()], Number::F32)))
            .collect();
        let mut file = Writer::create(path, &keys, &tensors)?;
        for ((index, _), (name, shape, number)) in self.parameters_of(false).zip(&tensors) {
            let mut values = self.read_merged(index).await?;
            if llama.is_some() && (name.contains(".attn_q.") || name.contains(".attn_k.")) {
                values = interleave_halves(&values, values.len() / shape[0], config.head_size);
            }
            file.write_aligned(&encoded(*number, &values)?)?;
        }
        file.write_aligned(bytemuck::cast_slice(&divisors))?;
        file.commit()
    }
}
