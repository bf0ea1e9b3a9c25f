//! A model's `config.json`. Every field that changes the arithmetic is honoured, or refused by name.

mod fields;
mod llama;
mod rope;

pub(crate) use fields::Fields;
pub(crate) use llama::{LayerSettings, LlamaKind, LlamaSettings};
pub(crate) use rope::{Rope, Scaling};

use crate::Result;
use crate::backend::Activation;
use crate::error::{ensure, error};
use serde_json::{Value, json};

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
    /// Its row of the token table gets no gradient from being looked up.
    pub padding_token: Option<u32>,
    pub family: Family,
}

#[derive(Clone, Debug, PartialEq)]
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

/// What a gate may have besides.
const SILU: [(&str, Activation); 2] = [("silu", Activation::Silu), ("swish", Activation::Silu)];

fn read_activation(fields: &Fields, field: &str, default: &str, known: &[(&str, Activation)]) -> Result<Activation> {
    let given = fields.get(&[field], default.to_owned())?;
    known.iter().find(|(name, _)| *name == given).map(|&(_, activation)| activation).ok_or_else(|| {
        let known = Vec::from_iter(known.iter().map(|&(name, _)| name)).join(", ");
        error!(Input, "`{field}` is \"{given}\", and only these are supported: {known}")
    })
}

fn name_of(activation: Activation) -> Option<&'static str> {
    ACTIVATIONS.into_iter().chain(SILU).find(|&(_, known)| known == activation).map(|(name, _)| name)
}

/// Through text, so that 1e-5 does not get the tail of its nearest f32.
pub(crate) fn decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(f64::NAN)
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
            padding_token: None,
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
        let model_type = fields.get(&["model_type"], "gpt2".to_owned())?;
        let (config, [start, end]) = match LlamaKind::ALL.into_iter().find(|kind| kind.names()[0] == model_type) {
            Some(kind) => (Self::read_llama(&fields, kind)?, kind.default_ends()),
            None if model_type == "gpt2" => (Self::read_gpt2(&fields)?, [Some(50256); 2]),
            None => {
                let known = LlamaKind::ALL.map(|kind| kind.names()[0]).join(", ");
                return Err(error!(
                    Input,
                    "`model_type` is \"{model_type}\", and only these are supported: gpt2, {known}"
                ));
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
        let activation = read_activation(fields, "activation_function", "gelu_new", &ACTIVATIONS)?;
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

    pub fn llama(&self) -> Option<&LlamaSettings> {
        if let Family::Llama(settings) = &self.family { Some(settings) } else { None }
    }

    /// The most keys that a query sees, if this layer has a limit.
    pub fn window_of(&self, layer: usize) -> Option<usize> {
        self.llama().filter(|settings| settings.layers[layer].slides)?.window
    }

    pub fn logit_cap(&self) -> Option<f32> {
        self.llama()?.logit_cap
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
        self.llama().map_or(Ok(()), LlamaSettings::check)
    }

    pub fn to_json(&self) -> Value {
        let mut json = match &self.family {
            Family::Gpt2(settings) => json!({
                "architectures": ["GPT2LMHeadModel"],
                "model_type": "gpt2",
                "n_positions": self.context,
                "n_ctx": self.context,
                "n_embd": self.width,
                "n_inner": self.mlp_width,
                "n_layer": self.layers,
                "n_head": self.heads,
                "activation_function": name_of(settings.activation),
                "layer_norm_epsilon": decimal(self.epsilon),
                "scale_attn_weights": settings.scale_by_head_size,
                "scale_attn_by_inverse_layer_idx": settings.scale_by_layer,
            }),
            Family::Llama(settings) => self.llama_to_json(settings),
        };
        json["vocab_size"] = self.vocabulary.into();
        json["tie_word_embeddings"] = self.tied_head.into();
        json["initializer_range"] = decimal(self.init_deviation).into();
        json["bos_token_id"] = self.start_token.into();
        json["eos_token_id"] =
            if self.end_tokens.len() > 1 { json!(self.end_tokens) } else { json!(self.end_tokens.first()) };
        json
    }
}
