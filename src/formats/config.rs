//! A model's `config.json`. Every field that changes the arithmetic is honoured, or refused by name.

use crate::Result;
use crate::backend::Activation;
use crate::error::{ensure, error};
use serde_json::{Map, Value, json};

const MAX_LAYERS: usize = 1024;
/// The most that any one dimension may be. Products of two are checked when memory is planned.
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub epsilon: f32,
    pub tied_head: bool,
    pub init_deviation: f32,
    pub start_token: Option<u32>,
    /// Any of these ends a text.
    pub end_tokens: Vec<u32>,
    pub family: Family,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Gpt2(Gpt2Settings),
    Llama(LlamaSettings),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gpt2Settings {
    pub activation: Activation,
    pub scale_by_head_size: bool,
    pub scale_by_layer: bool,
}

impl Gpt2Settings {
    pub const STANDARD: Self =
        Self { activation: Activation::GeluTanh, scale_by_head_size: true, scale_by_layer: false };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LlamaSettings {
    /// Qwen2 is Llama with biases on the queries, keys and values.
    pub is_qwen: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub rope_theta: f64,
    pub rope_scaling: Option<Llama3Scaling>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: u64,
}

impl LlamaSettings {
    /// For each pair of a head's values: its angle per position, and what Llama 3's scaling divides that by.
    pub fn frequencies(self, head_size: usize) -> impl Iterator<Item = (f64, f64)> {
        (0..head_size / 2).map(move |pair| {
            let frequency = self.rope_theta.powf(-2.0 * pair as f64 / head_size as f64);
            // Fast pairs keep their rate, slow ones are slowed by the whole factor, and those between are blended.
            let divisor = self.rope_scaling.map_or(1.0, |scaling| {
                let turns = scaling.original_max_position_embeddings as f64 * frequency / std::f64::consts::TAU;
                let kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor))
                    .clamp(0.0, 1.0);
                1.0 / (kept + (1.0 - kept) / scaling.factor)
            });
            (frequency, divisor)
        })
    }
}

/// The first name of each function is the one that we write.
const ACTIVATIONS: [(&str, Activation); 7] = [
    ("gelu_new", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_accurate", Activation::GeluTanh),
    ("gelu", Activation::GeluErf),
    ("gelu_python", Activation::GeluErf),
    ("relu", Activation::Relu),
];

/// A JSON object of settings.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map(Self).map_err(|cause| error!(Input, "not a JSON object: {cause}"))
    }

    /// The value of the first of `names` that is present and not null.
    pub fn get<T: serde::de::DeserializeOwned>(&self, names: &[&str], default: T) -> Result<T> {
        let found = names.iter().find_map(|&name| Some((name, self.0.get(name).filter(|value| !value.is_null())?)));
        let Some((name, value)) = found else { return Ok(default) };
        T::deserialize(value).map_err(|cause| error!(Input, "`{name}` cannot be {value}: {cause}"))
    }

    /// Refuses a field unless it is absent, null, empty or one of `usual`.
    pub fn refuse_unless(&self, name: &str, usual: &[Value]) -> Result<()> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        ensure!(
            [Value::Null, json!({}), json!([])].iter().chain(usual).any(|allowed| allowed == value),
            Input,
            "`{name}` is {value}, which is not supported"
        );
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// One id or a list; `default` holds only if the field is absent.
    fn ids(&self, name: &str, default: Option<u64>, vocabulary: usize) -> Vec<u32> {
        let ids: Vec<_> = match self.0.get(name) {
            None => default.into_iter().collect(),
            Some(Value::Array(ids)) => ids.iter().filter_map(Value::as_u64).collect(),
            Some(id) => id.as_u64().into_iter().collect(),
        };
        ids.into_iter().filter(|&id| id < vocabulary as u64).map(|id| id as u32).collect()
    }
}

impl Config {
    /// GPT-2's own settings, at any size.
    pub fn gpt2(vocabulary: usize, context: usize, layers: usize, heads: usize, width: usize) -> Self {
        Self {
            vocabulary,
            context,
            width,
            mlp_width: width.saturating_mul(4),
            layers,
            heads,
            kv_heads: heads,
            head_size: width / heads.max(1),
            epsilon: 1e-5,
            tied_head: true,
            init_deviation: 0.02,
            start_token: None,
            end_tokens: Vec::new(),
            family: Family::Gpt2(Gpt2Settings::STANDARD),
        }
    }

    /// With GPT-2's habit of one token for both ends of a text.
    pub fn ending_with(self, token: Option<u32>) -> Self {
        Self { start_token: token, end_tokens: token.into_iter().collect(), ..self }
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let fields = Fields::parse(text)?;
        fields.refuse_unless("is_causal", &[json!(true)])?;
        ["pruned_heads", "quantization_config"].iter().try_for_each(|name| fields.refuse_unless(name, &[]))?;
        let (config, [start, end]) = match fields.get(&["model_type"], "gpt2".to_owned())?.as_str() {
            "gpt2" => (Self::read_gpt2(&fields)?, [Some(50256); 2]),
            "llama" => (Self::read_llama(&fields, false)?, [Some(1), Some(2)]),
            "qwen2" => (Self::read_llama(&fields, true)?, [None; 2]),
            other => {
                return Err(error!(Input, "`model_type` is \"{other}\", and only gpt2, llama and qwen2 are supported"));
            }
        };
        config.check()?;
        Ok(Self {
            init_deviation: fields.get(&["initializer_range"], 0.02)?,
            start_token: fields.ids("bos_token_id", start, config.vocabulary).pop(),
            end_tokens: fields.ids("eos_token_id", end, config.vocabulary),
            ..config
        })
    }

    fn read_gpt2(fields: &Fields) -> Result<Self> {
        fields.refuse_unless("add_cross_attention", &[json!(false)])?;
        let activation = fields.get(&["activation_function"], "gelu_new".to_owned())?;
        let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(name, _)| *name == activation) else {
            let known = ACTIVATIONS.map(|(name, _)| name).join(", ");
            return Err(error!(
                Input,
                "`activation_function` is \"{activation}\", and only these are supported: {known}"
            ));
        };
        // transformers takes the generic name of a size over GPT-2's own.
        let standard = Self::gpt2(
            fields.get(&["vocab_size"], 50257)?,
            fields.get(&["max_position_embeddings", "n_positions"], 1024)?,
            fields.get(&["num_hidden_layers", "n_layer"], 12)?,
            fields.get(&["num_attention_heads", "n_head"], 12)?,
            fields.get(&["hidden_size", "n_embd"], 768)?,
        );
        Ok(Self {
            mlp_width: fields.get(&["n_inner"], standard.mlp_width)?,
            epsilon: fields.get(&["layer_norm_epsilon"], 1e-5)?,
            tied_head: fields.get(&["tie_word_embeddings"], true)?,
            family: Family::Gpt2(Gpt2Settings {
                activation,
                scale_by_head_size: fields.get(&["scale_attn_weights"], true)?,
                scale_by_layer: fields.get(&["scale_attn_by_inverse_layer_idx"], false)?,
            }),
            ..standard
        })
    }

    fn read_llama(fields: &Fields, is_qwen: bool) -> Result<Self> {
        fields.refuse_unless("hidden_act", &[json!("silu"), json!("swish")])?;
        ["use_sliding_window", "rope_interleaved", "use_mrope"]
            .iter()
            .try_for_each(|name| fields.refuse_unless(name, &[json!(false)]))?;
        let layer_types: Vec<String> = fields.get(&["layer_types"], Vec::new())?;
        ensure!(
            layer_types.iter().all(|kind| kind == "full_attention"),
            Input,
            "`layer_types` has other than full attention, which is not supported"
        );
        // transformers 5 gathers these in one object; before, the scaling alone had one.
        let rope = Fields(fields.get(&["rope_scaling", "rope_parameters"], Map::new())?);
        [fields, &rope]
            .iter()
            .try_for_each(|fields| fields.refuse_unless("partial_rotary_factor", &[json!(1), json!(1.0)]))?;
        let rope_scaling: Option<Llama3Scaling> = match rope.get(&["rope_type", "type"], "default".to_owned())?.as_str()
        {
            "default" => None,
            "llama3" => fields.get(&["rope_scaling", "rope_parameters"], None)?,
            other => {
                return Err(error!(Input, "`rope_scaling` is of type \"{other}\", and only \"llama3\" is supported"));
            }
        };
        let rope_theta: f64 = rope.get(&["rope_theta"], fields.get(&["rope_theta"], 10_000.0)?)?;
        ensure!(rope_theta > 0.0, Input, "`rope_theta` cannot be {rope_theta}");
        let is_sound =
            |scaling: Llama3Scaling| scaling.factor > 0.0 && scaling.high_freq_factor > scaling.low_freq_factor;
        ensure!(
            rope_scaling.is_none_or(is_sound),
            Input,
            "`rope_scaling` needs a positive factor, and a high_freq_factor above its low_freq_factor"
        );

        let sizes = Self::gpt2(
            fields.get(&["vocab_size"], if is_qwen { 151_936 } else { 32_000 })?,
            fields.get(&["max_position_embeddings"], if is_qwen { 32_768 } else { 2048 })?,
            fields.get(&["num_hidden_layers"], 32)?,
            fields.get(&["num_attention_heads"], 32)?,
            fields.get(&["hidden_size"], 4096)?,
        );
        let has = |bias| fields.get(&[bias], false).map(|present| present && !is_qwen);
        Ok(Self {
            mlp_width: fields.get(&["intermediate_size"], if is_qwen { 22_016 } else { 11_008 })?,
            kv_heads: fields.get(&["num_key_value_heads"], sizes.heads)?,
            head_size: fields.get(&["head_dim"], sizes.head_size)?,
            epsilon: fields.get(&["rms_norm_eps"], 1e-6)?,
            tied_head: fields.get(&["tie_word_embeddings"], false)?,
            family: Family::Llama(LlamaSettings {
                is_qwen,
                attention_bias: has("attention_bias")?,
                mlp_bias: has("mlp_bias")?,
                rope_theta,
                rope_scaling,
            }),
            ..sizes
        })
    }

    pub fn is_gpt2(&self) -> bool {
        matches!(self.family, Family::Gpt2(_))
    }

    pub fn check(&self) -> Result<()> {
        let Self { width, heads, kv_heads, head_size, epsilon, .. } = *self;
        let sizes = [
            ("the vocabulary", ["vocab_size"; 2], self.vocabulary, MAX_SIZE),
            ("the context", ["max_position_embeddings", "n_positions"], self.context, MAX_SIZE),
            ("the width", ["hidden_size", "n_embd"], width, MAX_SIZE),
            ("the MLP's width", ["intermediate_size", "n_inner"], self.mlp_width, MAX_SIZE),
            ("the number of layers", ["num_hidden_layers", "n_layer"], self.layers, MAX_LAYERS),
            ("the number of heads", ["num_attention_heads", "n_head"], heads, MAX_SIZE),
        ];
        for (what, names, size, most) in sizes {
            ensure!(
                (1..=most).contains(&size),
                Input,
                "{what} (`{}`) is {size}, but must be from 1 to {most}",
                names[usize::from(self.is_gpt2())]
            );
        }
        if self.is_gpt2() {
            ensure!(
                width.is_multiple_of(heads),
                Input,
                "the width (`n_embd`), {width}, does not divide into {heads} heads (`n_head`)"
            );
        } else {
            ensure!(
                heads.is_multiple_of(kv_heads),
                Input,
                "`num_key_value_heads`, {kv_heads}, does not divide the {heads} heads"
            );
            ensure!(
                head_size.is_multiple_of(2) && (2..=MAX_SIZE / heads).contains(&head_size),
                Input,
                "`head_dim` cannot be {head_size}: rotary positions turn pairs"
            );
        }
        ensure!(epsilon.is_finite() && epsilon >= 0.0, Input, "the norms' epsilon cannot be {epsilon}");
        Ok(())
    }

    pub fn to_json(&self) -> Value {
        // Through text, so that 1e-5 is not written with the tail of its nearest f32.
        let decimal = |value: f32| value.to_string().parse::<f64>().unwrap_or(f64::NAN);
        let mut json = match self.family {
            Family::Gpt2(settings) => json!({
                "architectures": ["GPT2LMHeadModel"],
                "model_type": "gpt2",
                "n_positions": self.context,
                "n_ctx": self.context,
                "n_embd": self.width,
                "n_inner": self.mlp_width,
                "n_layer": self.layers,
                "n_head": self.heads,
                "activation_function": ACTIVATIONS.iter().find(|(_, activation)| *activation == settings.activation).map(|(name, _)| name),
                "layer_norm_epsilon": decimal(self.epsilon),
                "scale_attn_weights": settings.scale_by_head_size,
                "scale_attn_by_inverse_layer_idx": settings.scale_by_layer,
            }),
            Family::Llama(settings) => json!({
                "architectures": [if settings.is_qwen { "Qwen2ForCausalLM" } else { "LlamaForCausalLM" }],
                "model_type": if settings.is_qwen { "qwen2" } else { "llama" },
                "max_position_embeddings": self.context,
                "hidden_size": self.width,
                "intermediate_size": self.mlp_width,
                "num_hidden_layers": self.layers,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": self.head_size,
                "hidden_act": "silu",
                "rms_norm_eps": decimal(self.epsilon),
                "attention_bias": settings.attention_bias,
                "mlp_bias": settings.mlp_bias,
                "rope_theta": settings.rope_theta,
                "rope_scaling": settings.rope_scaling,
            }),
        };
        if json["rope_scaling"].is_object() {
            json["rope_scaling"]["rope_type"] = "llama3".into();
        }
        json["vocab_size"] = self.vocabulary.into();
        json["tie_word_embeddings"] = self.tied_head.into();
        json["initializer_range"] = decimal(self.init_deviation).into();
        json["bos_token_id"] = self.start_token.into();
        json["eos_token_id"] =
            if self.end_tokens.len() > 1 { json!(self.end_tokens) } else { json!(self.end_tokens.first()) };
        json
    }
}
