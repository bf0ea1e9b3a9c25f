//! The settings of the Llama family's one block, and the fields in which each kind of model has them.

use super::{ACTIVATIONS, Config, Family, Fields, MAX_LAYERS, MAX_SIZE, Rope, SILU, decimal, name_of, read_activation};
use crate::Result;
use crate::backend::Activation;
use crate::error::{ensure, error};
use serde_json::{Map, Value, json};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LlamaKind {
    Llama,
    Qwen2,
    Qwen3,
    Gemma3,
    SmolLm3,
}

impl LlamaKind {
    pub const ALL: [Self; 5] = [Self::Llama, Self::Qwen2, Self::Qwen3, Self::Gemma3, Self::SmolLm3];

    /// Its `model_type`, its class in transformers, and its architecture in GGUF.
    pub fn names(self) -> [&'static str; 3] {
        match self {
            Self::Llama => ["llama", "LlamaForCausalLM", "llama"],
            Self::Qwen2 => ["qwen2", "Qwen2ForCausalLM", "qwen2"],
            Self::Qwen3 => ["qwen3", "Qwen3ForCausalLM", "qwen3"],
            Self::Gemma3 => ["gemma3_text", "Gemma3ForCausalLM", "gemma3"],
            Self::SmolLm3 => ["smollm3", "SmolLM3ForCausalLM", "smollm3"],
        }
    }

    /// Whether queries, keys and values have biases whatever the settings say.
    pub fn has_input_biases(self) -> bool {
        self == Self::Qwen2
    }

    /// Whether each head of queries and of keys is normed before it is turned.
    pub fn norms_heads(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Gemma3)
    }

    /// Whether attention's and the MLP's results are normed before they join the stream.
    pub fn norms_branches(self) -> bool {
        self == Self::Gemma3
    }

    /// What every norm adds to its weights.
    pub fn norm_offset(self) -> f32 {
        f32::from(self == Self::Gemma3)
    }

    /// What multiplies a token's row as it is looked up.
    pub fn embedding_scale(self, width: usize) -> f32 {
        if self == Self::Gemma3 { (width as f32).sqrt() } else { 1.0 }
    }

    /// transformers' start and end tokens, for a file that names none.
    pub(super) fn default_ends(self) -> [Option<u64>; 2] {
        match self {
            Self::Llama => [Some(1), Some(2)],
            Self::Qwen2 | Self::Qwen3 => [None; 2],
            Self::Gemma3 => [Some(2), Some(1)],
            Self::SmolLm3 => [Some(128_000), Some(128_001)],
        }
    }

    fn default_padding(self) -> Option<u64> {
        match self {
            Self::Gemma3 => Some(0),
            Self::SmolLm3 => Some(128_004),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LlamaSettings {
    pub kind: LlamaKind,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub gate: Activation,
    /// Scores are divided by its root. It is mostly the head size.
    pub score_divisor: f64,
    /// Of the layers that do not slide, and of those that do.
    pub ropes: [Rope; 2],
    /// The most keys that a query sees in a layer that slides, its own included.
    pub window: Option<usize>,
    pub layers: Vec<LayerSettings>,
    /// Each logit becomes `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerSettings {
    pub slides: bool,
    /// Whether it has rotary positions.
    pub turns: bool,
}

impl LlamaSettings {
    /// Llama's own, for a model of these sizes.
    pub fn plain(kind: LlamaKind, sizes: &Config, rope: Rope) -> Self {
        Self {
            kind,
            attention_bias: false,
            mlp_bias: false,
            gate: Activation::Silu,
            score_divisor: sizes.head_size as f64,
            ropes: [rope; 2],
            window: None,
            layers: vec![LayerSettings { slides: false, turns: true }; sizes.layers.min(MAX_LAYERS)],
            logit_cap: None,
        }
    }

    /// `layer` gives each one's settings.
    pub fn set_layers(&mut self, window: Option<usize>, layer: impl Fn(usize) -> LayerSettings) {
        self.layers = (0..self.layers.len()).map(layer).collect();
        self.window = window.filter(|_| self.layers.iter().any(|layer| layer.slides));
    }

    pub(super) fn check(&self) -> Result<()> {
        let (slides, window) = (self.layers.iter().any(|layer| layer.slides), self.window.unwrap_or(0));
        ensure!(
            !slides || (1..=MAX_SIZE).contains(&window),
            Input,
            "`layer_types` has sliding attention, which needs a `sliding_window` from 1 to {MAX_SIZE} that is in use"
        );
        let numbers = [
            ("query_pre_attn_scalar", Some(self.score_divisor)),
            ("final_logit_softcapping", self.logit_cap.map(f64::from)),
        ];
        for (name, value) in numbers.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            ensure!((1e-30..1e30).contains(&value), Input, "`{name}` cannot be {value}");
        }
        self.ropes.into_iter().try_for_each(Rope::check)
    }

    /// The window, and which layers slide or turn. `layer_types` overrides the rule of any kind.
    fn read_layers(&mut self, fields: &Fields) -> Result<()> {
        let count = self.layers.len();
        let is_last_of = |period: usize, layer: usize| (layer + 1).is_multiple_of(period);
        let (in_use, mut turns) = (fields.get(&["use_sliding_window"], false)?, vec![true; count]);
        let (window, mut slides): (_, Vec<_>) = match self.kind {
            LlamaKind::Llama | LlamaKind::Qwen2 => {
                fields.refuse_unless("use_sliding_window", &[json!(false)])?;
                (None, vec![false; count])
            }
            LlamaKind::Qwen3 => {
                let (window, first) = (
                    fields.nullable("sliding_window", Some(4096))?.filter(|_| in_use),
                    fields.get(&["max_window_layers"], 28)?,
                );
                (window, (0..count).map(|layer| window.is_some() && layer >= first).collect())
            }
            LlamaKind::Gemma3 => {
                let period = fields.get(&["sliding_window_pattern", "_sliding_window_pattern"], 6)?;
                (
                    fields.nullable("sliding_window", Some(4096))?,
                    (0..count).map(|layer| !is_last_of(period, layer)).collect(),
                )
            }
            LlamaKind::SmolLm3 => {
                let (window, period) =
                    (fields.get(&["sliding_window"], None)?, fields.get(&["no_rope_layer_interval"], 4)?);
                // Despite its name, a 1 there means that the layer does turn.
                let periodic = (0..count).map(|layer| u8::from(!is_last_of(period, layer)));
                let flags: Vec<u8> = fields.get(&["no_rope_layers"], periodic.collect())?;
                ensure!(flags.len() >= count, Input, "`no_rope_layers` has {} entries for {count} layers", flags.len());
                turns = flags[..count].iter().map(|&flag| flag != 0).collect();
                (window, turns.iter().map(|&turns| in_use && window.is_some() && !turns).collect())
            }
        };
        let types: Vec<String> = fields.get(&["layer_types"], Vec::new())?;
        if let Some(other) = types.iter().find(|&name| name != FULL && name != SLIDING) {
            return Err(error!(Input, "`layer_types` has \"{other}\", and only {FULL} and {SLIDING} are supported"));
        }
        if slides.contains(&true) && !types.is_empty() || types.iter().any(|name| name == SLIDING) {
            ensure!(types.len() == count, Input, "`layer_types` has {} entries for {count} layers", types.len());
            slides = types.iter().map(|name| name == SLIDING).collect();
        }
        self.set_layers(window, |layer| LayerSettings { slides: slides[layer], turns: turns[layer] });
        Ok(())
    }

    fn read_gemma(&mut self, fields: &Fields) -> Result<()> {
        fields.refuse_unless("attn_logit_softcapping", &[])?;
        self.gate =
            read_activation(fields, "hidden_activation", "gelu_pytorch_tanh", &[&ACTIVATIONS[..], &SILU].concat())?;
        self.score_divisor = fields.get(&["query_pre_attn_scalar"], 256.0)?;
        self.logit_cap = fields.get(&["final_logit_softcapping"], None)?;
        // Either object may have one for each type of layer. What else it has is for the full ones.
        let (mut full, mut sliding) = (Map::new(), Map::new());
        for name in ["rope_parameters", "rope_scaling"] {
            let mut given = Fields(fields.get(&[name], Map::new())?);
            for (layers, to) in [(FULL, &mut full), (SLIDING, &mut sliding)] {
                to.extend(given.get(&[layers], Map::new())?);
                given.0.remove(layers);
            }
            full.extend(given.0);
        }
        self.ropes = [
            Rope::read(Fields(full), fields.get(&["rope_theta"], 1e6)?, "linear")?,
            Rope::read(Fields(sliding), fields.get(&["rope_local_base_freq"], 1e4)?, "default")?,
        ];
        Ok(())
    }
}

impl Config {
    pub(super) fn read_llama(fields: &Fields, kind: LlamaKind) -> Result<Self> {
        ["rope_interleaved", "use_mrope", "use_bidirectional_attention"]
            .iter()
            .try_for_each(|name| fields.refuse_unless(name, &[json!(false)]))?;
        fields.refuse_unless("partial_rotary_factor", &[json!(1), json!(1.0)])?;
        // transformers' own, for a file that leaves them out.
        let ([vocabulary, context, layers, heads, width, mlp_width], kv_heads, head_size, theta) = match kind {
            LlamaKind::Llama => ([32_000, 2048, 32, 32, 4096, 11_008], None, None, 1e4),
            LlamaKind::Qwen2 => ([151_936, 32_768, 32, 32, 4096, 22_016], None, None, 1e4),
            LlamaKind::Qwen3 => ([151_936, 32_768, 32, 32, 4096, 22_016], Some(32), Some(128), 1e4),
            LlamaKind::Gemma3 => ([262_208, 131_072, 26, 8, 2304, 9216], Some(4), Some(256), 1e6),
            LlamaKind::SmolLm3 => ([128_256, 32_768, 36, 16, 2048, 11_008], Some(4), None, 2e6),
        };
        let sizes = Self::gpt2(
            fields.get(&["vocab_size"], vocabulary)?,
            fields.get(&["max_position_embeddings"], context)?,
            fields.get(&["num_hidden_layers"], layers)?,
            fields.get(&["num_attention_heads"], heads)?,
            fields.get(&["hidden_size"], width)?,
        );
        let sizes = Self {
            mlp_width: fields.get(&["intermediate_size"], mlp_width)?,
            kv_heads: fields.nullable("num_key_value_heads", kv_heads)?.unwrap_or(sizes.heads),
            head_size: fields.get(&["head_dim"], head_size.unwrap_or(sizes.head_size))?,
            epsilon: fields.get(&["rms_norm_eps"], 1e-6)?,
            tied_head: fields.get(&["tie_word_embeddings"], matches!(kind, LlamaKind::Gemma3 | LlamaKind::SmolLm3))?,
            padding_token: fields.ids("pad_token_id", kind.default_padding(), sizes.vocabulary).pop(),
            ..sizes
        };
        let mut settings = LlamaSettings {
            attention_bias: fields.get(&["attention_bias"], false)? && !kind.has_input_biases(),
            mlp_bias: fields.get(&["mlp_bias"], false)? && matches!(kind, LlamaKind::Llama | LlamaKind::SmolLm3),
            ..LlamaSettings::plain(kind, &sizes, Rope::unscaled(theta))
        };
        if kind == LlamaKind::Gemma3 {
            settings.read_gemma(fields)?;
        } else {
            fields.refuse_unless("hidden_act", &[json!("silu"), json!("swish")])?;
            // transformers 5 gathers these in one object; before, the scaling alone had one.
            let rope = Fields(fields.get(&["rope_scaling", "rope_parameters"], Map::new())?);
            ensure!(
                rope.names().all(|name| name != FULL && name != SLIDING),
                Input,
                "`rope_parameters` for each type of layer are only Gemma's"
            );
            settings.ropes = [Rope::read(rope, fields.get(&["rope_theta"], theta)?, "llama3")?; 2];
        }
        settings.read_layers(fields)?;
        Ok(Self { family: Family::Llama(settings), ..sizes })
    }

    /// In the fields that transformers 4 and 5 both read.
    pub(super) fn llama_to_json(&self, settings: &LlamaSettings) -> Value {
        let (LlamaSettings { kind, window, layers, ropes, .. }, [model_type, class, _]) =
            (settings, settings.kind.names());
        let mut fields = vec![
            ("architectures", json!([class])),
            ("model_type", json!(model_type)),
            ("max_position_embeddings", json!(self.context)),
            ("hidden_size", json!(self.width)),
            ("intermediate_size", json!(self.mlp_width)),
            ("num_hidden_layers", json!(self.layers)),
            ("num_attention_heads", json!(self.heads)),
            ("num_key_value_heads", json!(self.kv_heads)),
            ("head_dim", json!(self.head_size)),
            ("rms_norm_eps", json!(decimal(self.epsilon))),
            ("attention_bias", json!(settings.attention_bias)),
            ("mlp_bias", json!(settings.mlp_bias)),
            ("rope_theta", json!(ropes[0].theta)),
            ("rope_scaling", json!(ropes[0].scaling)),
        ];
        if self.padding_token.is_some() || kind.default_padding().is_some() {
            fields.push(("pad_token_id", json!(self.padding_token)));
        }
        if !matches!(kind, LlamaKind::Llama | LlamaKind::Qwen2) {
            let types = Vec::from_iter(layers.iter().map(|layer| if layer.slides { SLIDING } else { FULL }));
            fields.push(("layer_types", json!(types)));
        }
        let sliding = [("use_sliding_window", json!(window.is_some())), ("sliding_window", json!(window))];
        match kind {
            LlamaKind::Llama | LlamaKind::Qwen2 => {}
            LlamaKind::Qwen3 => fields.extend(sliding),
            LlamaKind::SmolLm3 => {
                fields.extend(sliding);
                fields.push(("no_rope_layers", layers.iter().map(|layer| u8::from(layer.turns)).collect()));
            }
            LlamaKind::Gemma3 => {
                let divisor = settings.score_divisor;
                fields.extend([
                    ("sliding_window", json!(window.unwrap_or(self.context))),
                    ("rope_local_base_freq", json!(ropes[1].theta)),
                    // transformers wants this to be written as a whole number.
                    (
                        "query_pre_attn_scalar",
                        if divisor.fract() == 0.0 { json!(divisor as u64) } else { json!(divisor) },
                    ),
                    ("final_logit_softcapping", json!(settings.logit_cap.map(decimal))),
                ]);
            }
        }
        fields.push(match (kind, settings.gate) {
            (LlamaKind::Gemma3, Activation::GeluTanh) => ("hidden_activation", json!("gelu_pytorch_tanh")),
            (LlamaKind::Gemma3, gate) => ("hidden_activation", json!(name_of(gate))),
            (_, gate) => ("hidden_act", json!(name_of(gate))),
        });
        fields.into_iter().collect()
    }
}
