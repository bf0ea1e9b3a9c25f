//! LoRA adapters as PEFT stores them.

use super::config::Fields;
use crate::Result;
use crate::error::ensure;
use serde_json::{Value, json};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
/// An adapter's tensors are named with this, their layer, and one of [`HALVES`].
pub(crate) const PREFIX: &str = "base_model.model.";
/// A [rank, in], then B [out, rank].
pub(crate) const HALVES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// In a run's copy of the settings alone: PEFT warns of fields that it does not know.
const BASE_CHECKSUM: &str = "tilegrad_base_crc32";
const MAX_RANK: usize = 4096;

/// Each adapted layer computes `x · (W + scale * B A)ᵀ`.
#[derive(Clone, Debug)]
pub(crate) struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Whether alpha is divided by the root of the rank, not the rank.
    pub rank_stabilised: bool,
    /// Layers, each by its whole name or its last parts.
    pub targets: Vec<String>,
    /// The model that it adapts, as `--model` takes it.
    pub base: String,
    /// Of a sample of that model's weights.
    pub base_checksum: Option<u32>,
}

impl Lora {
    pub fn scale(&self) -> f32 {
        (self.alpha / if self.rank_stabilised { (self.rank as f64).sqrt() } else { self.rank as f64 }) as f32
    }

    pub fn matches(target: &str, layer: &str) -> bool {
        layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_RANK).contains(&self.rank),
            Usage,
            "--lora-rank must be from 1 to {MAX_RANK}, not {}",
            self.rank
        );
        ensure!(
            self.scale().is_finite() && self.alpha > 0.0,
            Usage,
            "--lora-alpha must be above 0, not {}",
            self.alpha
        );
        Ok(())
    }

    /// The targets are the layers that `tensors` name, which settles every way that PEFT has to select them.
    pub fn from_json(text: &str, tensors: &[String]) -> Result<Self> {
        let fields = Fields::parse(text)?;
        fields.refuse_unless("peft_type", &[json!("LORA")])?;
        fields.refuse_unless("bias", &[json!("none")])?;
        // These ways to start an adapter leave the base as it was.
        fields.refuse_unless(
            "init_lora_weights",
            &[json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")],
        )?;
        let unsupported = [
            "use_dora",
            "lora_bias",
            "use_qalora",
            "rank_pattern",
            "alpha_pattern",
            "modules_to_save",
            "layer_replication",
            "trainable_token_indices",
            "target_parameters",
            "alora_invocation_tokens",
        ];
        unsupported.iter().try_for_each(|name| fields.refuse_unless(name, &[json!(false)]))?;
        let lora = Self {
            rank: fields.get(&["r"], 8)?,
            alpha: fields.get(&["lora_alpha"], 8.0)?,
            rank_stabilised: fields.get(&["use_rslora"], false)?,
            targets: tensors
                .iter()
                .filter_map(|name| Some(name.strip_prefix(PREFIX)?.strip_suffix(HALVES[0])?.to_owned()))
                .collect(),
            base: fields.get(&["base_model_name_or_path"], String::new())?,
            base_checksum: fields.get(&[BASE_CHECKSUM], None)?,
        };
        ensure!(
            !lora.base.is_empty(),
            Input,
            "`base_model_name_or_path` is missing; set it to the model that this adapts"
        );
        lora.check()
            .map_err(|_| crate::error::error!(Input, "`r` cannot be {} with `lora_alpha` {}", lora.rank, lora.alpha))?;
        Ok(lora)
    }

    /// `conv1d` says that the base stores its matrices as [in, out], as GPT-2 does.
    pub fn to_json(&self, conv1d: bool, for_a_run: bool) -> Value {
        let mut json = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.rank_stabilised,
            "target_modules": self.targets,
            "fan_in_fan_out": conv1d,
            "bias": "none",
        });
        if for_a_run {
            json[BASE_CHECKSUM] = self.base_checksum.into();
        }
        json
    }
}
