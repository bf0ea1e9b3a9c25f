//! A model's configuration as GGUF's keys. Much that `config.json` states is fixed in llama.cpp for each architecture.

use super::{GgufFile, Keys, Value};
use crate::Result;
use crate::backend::Activation;
use crate::error::{ensure, error};
use crate::formats::config::{
    Config, Family, Gpt2Settings, LayerSettings, LlamaKind, LlamaSettings, Rope, Scaling, decimal,
};

/// The tensor that stands for Llama 3's scaling: a divisor for each frequency.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// The last of each so many layers is without rotary positions in SmolLM3, and, unless a key says otherwise, without a
/// window in Gemma 3.
const SMOLLM3_PERIOD: usize = 4;
const GEMMA_PERIOD: usize = 6;

fn is_last_of(period: usize, layer: usize) -> bool {
    (layer + 1).is_multiple_of(period)
}

pub(crate) fn architecture_name(config: &Config) -> &'static str {
    config.llama().map_or("gpt2", |settings| settings.kind.names()[2])
}

/// No key has it. llama.cpp knows the one Gemma that differs by its number of layers.
pub(crate) fn llama_cpps_score_divisor(config: &Config, kind: LlamaKind) -> f64 {
    (if kind == LlamaKind::Gemma3 && config.layers == 62 {
        config.width / config.heads.max(1)
    } else {
        config.head_size
    }) as f64
}

/// The keys under one architecture's name.
struct Section<'a> {
    keys: &'a Keys,
    name: &'a str,
}

impl<'a> Section<'a> {
    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    fn get<T>(&self, key: &str, get: fn(&'a Keys, &str) -> Result<Option<T>>) -> Result<Option<T>> {
        get(self.keys, &self.key(key))
    }

    fn needed<T>(&self, key: &str, get: fn(&'a Keys, &str) -> Result<Option<T>>) -> Result<T> {
        self.keys.needed(&self.key(key), get)
    }

    fn refuse_unless(&self, key: &str, usual: Value) -> Result<()> {
        let is_usual = self.keys.value(&self.key(key)).is_none_or(|value| *value == usual);
        ensure!(is_usual, Input, "`{}` is set, to what is not supported", self.key(key));
        Ok(())
    }

    /// A list with a bool for each layer.
    fn flags(&self, key: &str, layers: usize) -> Result<Option<&'a [i32]>> {
        let flags = self.get(key, Keys::integers)?;
        ensure!(
            flags.is_none_or(|flags| flags.len() >= layers),
            Input,
            "`{}` has fewer entries than there are layers",
            self.key(key)
        );
        Ok(flags)
    }
}

/// `divisors` are those of [`ROPE_DIVISORS`].
pub(crate) fn config_of(file: &GgufFile, keys: &Keys, divisors: Option<&[f32]>) -> Result<Config> {
    ensure!(
        keys.text("general.type")? != Some("adapter"),
        Input,
        "this is an adapter for llama.cpp, not a model; give the run or the PEFT folder that it was made from"
    );
    let name = keys.needed("general.architecture", Keys::text)?;
    let kind = LlamaKind::ALL.into_iter().find(|kind| kind.names()[2] == name);
    ensure!(
        kind.is_some() || name == "gpt2",
        Input,
        "`general.architecture` is \"{}\", and only these are supported: gpt2, {}",
        crate::progress::ends(name),
        LlamaKind::ALL.map(|kind| kind.names()[2]).join(", ")
    );
    let section = Section { keys, name };
    let unused = [
        ("expert_count", Value::Integer(0)),
        ("pooling_type", Value::Integer(0)),
        ("attention.causal", Value::Bool(true)),
        ("attention.max_alibi_bias", Value::Float(0.0)),
        ("attention.clamp_kqv", Value::Float(0.0)),
        ("attention.scale", Value::Float(0.0)),
        ("attn_logit_softcapping", Value::Float(0.0)),
        ("rope.scaling.attn_factor", Value::Float(1.0)),
        ("rope.scale_linear", Value::Float(1.0)),
    ];
    unused.into_iter().try_for_each(|(key, usual)| section.refuse_unless(key, usual))?;

    let table = file.tensors.get("token_embd.weight").ok_or_else(|| error!(Input, "`token_embd.weight` is missing"))?;
    let [context, layers, heads, width, mlp_width] =
        ["context_length", "block_count", "attention.head_count", "embedding_length", "feed_forward_length"]
            .map(|key| section.needed(key, Keys::size));
    let sizes = Config::gpt2(table.shape[0], context?, layers?, heads?, width?);
    let token = |name| {
        Ok(keys
            .size(&format!("tokenizer.ggml.{name}_token_id"))?
            .filter(|&id| id < sizes.vocabulary)
            .map(|id| id as u32))
    };
    let [start_token, end_token, padding_token]: [Result<_>; 3] = ["bos", "eos", "padding"].map(token);
    let epsilon = if kind.is_some() { "attention.layer_norm_rms_epsilon" } else { "attention.layer_norm_epsilon" };
    let mut config = Config {
        mlp_width: mlp_width?,
        epsilon: section.needed(epsilon, Keys::float)?,
        tied_head: !file.tensors.contains_key("output.weight"),
        start_token: start_token?,
        end_tokens: end_token?.into_iter().collect(),
        // Of the others, the tokenizer has one and `config.json` none.
        padding_token: padding_token?.filter(|_| kind == Some(LlamaKind::Gemma3)),
        ..sizes
    };
    if let Some(kind) = kind {
        config.kv_heads = section.get("attention.head_count_kv", Keys::size)?.unwrap_or(config.heads);
        config.head_size = section.get("attention.key_length", Keys::size)?.unwrap_or(config.head_size);
        config.family = Family::Llama(llama_settings(file, &section, kind, &config, divisors)?);
    }
    config.check().map(|()| config)
}

fn llama_settings(
    file: &GgufFile,
    section: &Section,
    kind: LlamaKind,
    sizes: &Config,
    divisors: Option<&[f32]>,
) -> Result<LlamaSettings> {
    for key in ["attention.value_length", "rope.dimension_count"] {
        section.refuse_unless(key, sizes.head_size.into())?;
    }
    let theta = |key| section.get(key, Keys::float).map(|theta| theta.map_or(1e4, decimal));
    let mut rope = Rope::unscaled(theta("rope.freq_base")?);
    let factor = section.get("rope.scaling.factor", Keys::float)?.filter(|&factor| factor != 0.0 && factor != 1.0);
    match (section.get("rope.scaling.type", Keys::text)?.unwrap_or("linear"), factor) {
        ("none", _) | ("linear", None) => {}
        ("linear", Some(factor)) if kind == LlamaKind::Gemma3 => {
            rope.scaling = Some(Scaling::Linear { factor: decimal(factor) })
        }
        (other, _) => {
            let (key, other) = (section.key("rope.scaling.type"), crate::progress::ends(other));
            return Err(error!(Input, "`{key}` is \"{other}\", which is not supported for this architecture"));
        }
    }
    if let Some(divisors) = divisors {
        let fitted = rope
            .with_divisors(divisors, sizes.context)
            .filter(|_| kind == LlamaKind::Llama && 2 * divisors.len() == sizes.head_size);
        rope = fitted
            .ok_or_else(|| error!(Input, "`{ROPE_DIVISORS}` is not Llama 3's scaling, and no other is supported"))?;
    }
    let has = |tensor| file.tensors.contains_key(tensor);
    let mut settings = LlamaSettings {
        attention_bias: has("blk.0.attn_output.bias") && !kind.has_input_biases(),
        mlp_bias: has("blk.0.ffn_down.bias") && matches!(kind, LlamaKind::Llama | LlamaKind::SmolLm3),
        score_divisor: llama_cpps_score_divisor(sizes, kind),
        ..LlamaSettings::plain(kind, sizes, rope)
    };
    if kind == LlamaKind::SmolLm3 {
        let flags = section.flags("attention.rope_pattern", sizes.layers)?;
        let turns = |layer| flags.map_or(!is_last_of(SMOLLM3_PERIOD, layer), |flags| flags[layer] != 0);
        settings.set_layers(None, |layer| LayerSettings { slides: false, turns: turns(layer) });
    }
    if kind == LlamaKind::Gemma3 {
        let (window, key) = (
            section.get("attention.sliding_window", Keys::size)?.filter(|&keys| keys > 0),
            "attention.sliding_window_pattern",
        );
        let (period, flags) = match section.get(key, Keys::size) {
            Ok(period) => (period.unwrap_or(GEMMA_PERIOD), None),
            Err(_) => (GEMMA_PERIOD, section.flags(key, sizes.layers)?),
        };
        let slides = |layer| window.is_some() && flags.map_or(!is_last_of(period, layer), |flags| flags[layer] != 0);
        settings.set_layers(window, |layer| LayerSettings { slides: slides(layer), turns: true });
        settings.gate = Activation::GeluTanh;
        settings.ropes[1] = Rope::unscaled(theta("rope.freq_base_swa")?);
        settings.logit_cap = section.get("final_logit_softcapping", Keys::float)?.filter(|&cap| cap != 0.0);
    }
    Ok(settings)
}

/// Fails if llama.cpp would compute anything else from them.
pub(crate) fn keys_of(config: &Config) -> Result<Vec<(String, Value)>> {
    let name = architecture_name(config);
    let refuse = |is_so: bool, what: &str| {
        ensure!(!is_so, Input, "llama.cpp's {name} cannot have this model's {what}; use --format hf");
        Ok(())
    };
    let mut keys: Vec<(_, Value)> = vec![
        ("block_count", config.layers.into()),
        ("context_length", config.context.into()),
        ("embedding_length", config.width.into()),
        ("feed_forward_length", config.mlp_width.into()),
        ("attention.head_count", config.heads.into()),
    ];
    match &config.family {
        Family::Gpt2(settings) => {
            refuse(
                *settings != Gpt2Settings::STANDARD,
                "settings: it has only tanh GELU and the usual attention scale",
            )?;
            keys.push(("attention.layer_norm_epsilon", Value::Float(config.epsilon)));
        }
        Family::Llama(settings @ LlamaSettings { kind, ropes: [rope, sliding_rope], layers, .. }) => {
            let (is_llama, is_gemma) = (*kind == LlamaKind::Llama, *kind == LlamaKind::Gemma3);
            let turns = |layer| *kind != LlamaKind::SmolLm3 || !is_last_of(SMOLLM3_PERIOD, layer);
            refuse(matches!(rope.scaling, Some(Scaling::Llama3 { .. })) && !is_llama, "Llama 3 scaling")?;
            refuse((settings.attention_bias || settings.mlp_bias) && !is_llama, "biases")?;
            refuse(settings.window.is_some() && !is_gemma, "`sliding_window`")?;
            refuse(is_gemma && settings.gate != Activation::GeluTanh, "`hidden_activation`")?;
            refuse((0..layers.len()).any(|layer| layers[layer].turns != turns(layer)), "`no_rope_layers`")?;
            keys.extend(
                ["attention.key_length", "attention.value_length", "rope.dimension_count"]
                    .map(|key| (key, config.head_size.into())),
            );
            keys.push(("attention.head_count_kv", config.kv_heads.into()));
            keys.push(("attention.layer_norm_rms_epsilon", Value::Float(config.epsilon)));
            keys.push(("rope.freq_base", Value::Float(rope.theta as f32)));
            if let Some(Scaling::Linear { factor }) = rope.scaling {
                keys.extend([
                    ("rope.scaling.type", "linear".into()),
                    ("rope.scaling.factor", Value::Float(factor as f32)),
                ]);
            }
            if let Some(window) = settings.window {
                let fits =
                    |&period: &usize| (0..layers.len()).all(|layer| layers[layer].slides != is_last_of(period, layer));
                let period = [GEMMA_PERIOD].into_iter().chain(2..layers.len() + 2).find(fits);
                refuse(period.is_none(), "`layer_types`, in which full attention does not come at even steps")?;
                keys.push(("attention.sliding_window", window.into()));
                keys.extend(period.map(|period| ("attention.sliding_window_pattern", period.into())));
                keys.push(("rope.freq_base_swa", Value::Float(sliding_rope.theta as f32)));
            }
            keys.extend(settings.logit_cap.map(|cap| ("final_logit_softcapping", Value::Float(cap))));
        }
    }
    let keys = keys.into_iter().map(|(key, value)| (format!("{name}.{key}"), value));
    Ok([("general.architecture".to_owned(), name.into())].into_iter().chain(keys).collect())
}
