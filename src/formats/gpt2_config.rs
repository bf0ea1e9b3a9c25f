//! GPT-2's `config.json`. Every field that changes the arithmetic is honoured, or refused by name.

use crate::Result;
use crate::backend::Activation;
use crate::error::{ensure, error};
use serde_json::{Map, Value, json};

const MAX_LAYERS: usize = 1024;
/// The most that any one dimension may be. Products of two are checked when memory is planned.
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gpt2Config {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub activation: Activation,
    pub epsilon: f32,
    pub scale_by_head_size: bool,
    pub scale_by_layer: bool,
    pub tied_head: bool,
    pub init_deviation: f32,
    /// The token that ends a text.
    pub end_token: Option<u32>,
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

struct Fields(Map<String, Value>);

impl Fields {
    /// The value of the first of `names` that is present and not null.
    fn get<T: serde::de::DeserializeOwned>(&self, names: &[&str], default: T) -> Result<T> {
        let found = names.iter().find_map(|&name| Some((name, self.0.get(name).filter(|value| !value.is_null())?)));
        let Some((name, value)) = found else { return Ok(default) };
        T::deserialize(value).map_err(|cause| error!(Input, "`{name}` cannot be {value}: {cause}"))
    }
}

impl Gpt2Config {
    /// GPT-2's own settings, at any size.
    pub fn standard(vocabulary: usize, context: usize, layers: usize, heads: usize, width: usize) -> Self {
        Self {
            vocabulary,
            context,
            width,
            mlp_width: width.saturating_mul(4),
            layers,
            heads,
            activation: Activation::GeluTanh,
            epsilon: 1e-5,
            scale_by_head_size: true,
            scale_by_layer: false,
            tied_head: true,
            init_deviation: 0.02,
            end_token: None,
        }
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let fields = Fields(serde_json::from_str(text).map_err(|cause| error!(Input, "not a JSON object: {cause}"))?);
        let model_type = fields.get(&["model_type"], "gpt2".to_owned())?;
        ensure!(model_type == "gpt2", Input, "`model_type` is \"{model_type}\", and only \"gpt2\" is supported");
        ensure!(!fields.get(&["add_cross_attention"], false)?, Input, "`add_cross_attention` is not supported");
        ensure!(
            fields.get(&["is_causal"], true)?,
            Input,
            "`is_causal` is false, and only causal attention is supported"
        );
        for name in ["pruned_heads", "quantization_config"] {
            ensure!(fields.get(&[name], Map::new())?.is_empty(), Input, "`{name}` is not supported");
        }
        let activation = fields.get(&["activation_function"], "gelu_new".to_owned())?;
        let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(name, _)| *name == activation) else {
            let known = ACTIVATIONS.map(|(name, _)| name).join(", ");
            return Err(error!(
                Input,
                "`activation_function` is \"{activation}\", and only these are supported: {known}"
            ));
        };

        // transformers takes the generic name of a size over GPT-2's own.
        let width: usize = fields.get(&["hidden_size", "n_embd"], 768)?;
        let vocabulary = fields.get(&["vocab_size"], 50257)?;
        let end_token = match fields.0.get("eos_token_id") {
            None => Some(50256),
            Some(Value::Array(ids)) => ids.first().and_then(Value::as_u64),
            Some(id) => id.as_u64(),
        };
        let config = Self {
            vocabulary,
            context: fields.get(&["max_position_embeddings", "n_positions"], 1024)?,
            width,
            mlp_width: fields.get(&["n_inner"], width.saturating_mul(4))?,
            layers: fields.get(&["num_hidden_layers", "n_layer"], 12)?,
            heads: fields.get(&["num_attention_heads", "n_head"], 12)?,
            activation,
            epsilon: fields.get(&["layer_norm_epsilon"], 1e-5)?,
            scale_by_head_size: fields.get(&["scale_attn_weights"], true)?,
            scale_by_layer: fields.get(&["scale_attn_by_inverse_layer_idx"], false)?,
            tied_head: fields.get(&["tie_word_embeddings"], true)?,
            init_deviation: fields.get(&["initializer_range"], 0.02)?,
            end_token: end_token.filter(|&id| id < vocabulary as u64).map(|id| id as u32),
        };
        config.check()?;
        Ok(config)
    }

    pub fn check(&self) -> Result<()> {
        let sizes = [
            ("the vocabulary (`vocab_size`)", self.vocabulary, MAX_SIZE),
            ("the context (`n_positions`)", self.context, MAX_SIZE),
            ("the width (`n_embd`)", self.width, MAX_SIZE),
            ("the MLP's width (`n_inner`)", self.mlp_width, MAX_SIZE),
            ("the number of layers (`n_layer`)", self.layers, MAX_LAYERS),
            ("the number of heads (`n_head`)", self.heads, MAX_SIZE),
        ];
        for (name, size, most) in sizes {
            ensure!((1..=most).contains(&size), Input, "{name} is {size}, but must be from 1 to {most}");
        }
        let Self { width, heads, epsilon, .. } = *self;
        ensure!(
            width.is_multiple_of(heads),
            Input,
            "the width (`n_embd`), {width}, does not divide into {heads} heads (`n_head`)"
        );
        ensure!(epsilon.is_finite() && epsilon >= 0.0, Input, "`layer_norm_epsilon` cannot be {epsilon}");
        Ok(())
    }

    pub fn to_json(self) -> Value {
        // Through text, so that 1e-5 is not written with the tail of its nearest f32.
        let decimal = |value: f32| value.to_string().parse::<f64>().unwrap_or(f64::NAN);
        json!({
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_ctx": self.context,
            "n_embd": self.width,
            "n_inner": self.mlp_width,
            "n_layer": self.layers,
            "n_head": self.heads,
            "activation_function": ACTIVATIONS.iter().find(|(_, activation)| *activation == self.activation).map(|(name, _)| name),
            "layer_norm_epsilon": decimal(self.epsilon),
            "scale_attn_weights": self.scale_by_head_size,
            "scale_attn_by_inverse_layer_idx": self.scale_by_layer,
            "tie_word_embeddings": self.tied_head,
            "initializer_range": decimal(self.init_deviation),
            "bos_token_id": self.end_token,
            "eos_token_id": self.end_token,
        })
    }
}
