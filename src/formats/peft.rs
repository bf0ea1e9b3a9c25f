//! LoRA adapters as PEFT stores them.

use super::config::Fields;
use crate::Result;
use crate::error::ensure;
use serde_json::{Value, json};
use std::collections::BTreeSet;

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
/// An adapter's tensors are named with this, their layer, and one of [`HALVES`].
pub(crate) const PREFIX: &str = "base_model.model.";
/// A [rank, in], then B [out, rank].
pub(crate) const HALVES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// The setting that names the model which they adapt.
pub(crate) const BASE: &str = "base_model_name_or_path";
/// In a run's copy of the settings. PEFT warns of fields that it does not know, so an export has it in the weights'
/// metadata.
pub(crate) const BASE_CHECKSUM: &str = "tilegrad_base_crc32";
/// In the names of a saved module's trained copy, and of the base's own.
const WRAPPER: &str = ".modules_to_save.";
const ORIGINAL: &str = ".original_module.";
/// PEFT keeps a tie only if a saved module has one of these names, which GPT-2's table does not.
const TIED_MODULES: [&str; 2] = ["lm_head", "embed_tokens"];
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
    /// The numbers of the blocks in which `targets` are adapted, unless that is all of them.
    pub blocks: Option<Vec<usize>>,
    /// The base's parameters that the adapter has its own copies of, which train too: PEFT's `modules_to_save`.
    pub saved: Vec<String>,
    /// Whether a head that is tied to a saved token table stays so. Otherwise each is a copy of its own.
    pub keeps_ties: bool,
    /// The model that it adapts, as `--model` takes it.
    pub base: String,
    /// A branch, tag or commit of it on the hub, instead of `main`.
    pub base_revision: Option<String>,
    /// Of a sample of that model's weights.
    pub base_checksum: Option<u32>,
}

/// The number in a name such as `model.layers.7.mlp.up_proj`.
pub(crate) fn block_of(layer: &str) -> Option<usize> {
    layer.split('.').find_map(|part| part.parse().ok())
}

/// The base's parameter that a tensor of an adapter's file stands in for, if it is such a copy.
pub(crate) fn saved_parameter(tensor: &str) -> Option<String> {
    let name = tensor.strip_prefix(PREFIX).filter(|name| !name.contains(".lora_") && !name.contains(ORIGINAL))?;
    Some(name.replace(WRAPPER, "."))
}

/// Where tokens were added, PEFT also stores a saved module's original, and its copy under a second name.
pub(crate) fn is_redundant(tensor: &str, is_in_file: impl Fn(&str) -> bool) -> bool {
    tensor.contains(ORIGINAL) || (tensor.contains(WRAPPER) && is_in_file(&tensor.replace(WRAPPER, ".")))
}

/// The last parts of the layers' names, each once.
pub(crate) fn short_names(layers: &[&str]) -> Vec<String> {
    let names: BTreeSet<_> = layers.iter().filter_map(|layer| layer.rsplit('.').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

impl Lora {
    pub fn scale(&self) -> f32 {
        (self.alpha / if self.rank_stabilised { (self.rank as f64).sqrt() } else { self.rank as f64 }) as f32
    }

    pub fn matches(target: &str, layer: &str) -> bool {
        layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    pub fn adapts(&self, layer: &str) -> bool {
        self.targets.iter().any(|target| Self::matches(target, layer))
            && self.blocks.as_ref().is_none_or(|blocks| block_of(layer).is_some_and(|block| blocks.contains(&block)))
    }

    /// The same choice among a model's `layers`, in PEFT's usual terms if it leaves blocks out: short names, and the
    /// blocks' numbers. Settings that came from a file name each layer in full.
    pub fn by_block(&self, layers: &[&str]) -> Self {
        let blocks_of = |layers: &[&str]| layers.iter().filter_map(|layer| block_of(layer)).collect::<BTreeSet<_>>();
        let adapted: Vec<_> = layers.iter().copied().filter(|layer| self.adapts(layer)).collect();
        let blocks = Some(blocks_of(&adapted).into_iter().collect());
        let short = Self { targets: short_names(&adapted), blocks, ..self.clone() };
        let is_same = layers.iter().all(|layer| short.adapts(layer) == self.adapts(layer));
        if is_same && blocks_of(&adapted) != blocks_of(layers) { short } else { self.clone() }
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
            "lora_bias",
            "rank_pattern",
            "alpha_pattern",
            "layer_replication",
            "trainable_token_indices",
            "target_parameters",
            "alora_invocation_tokens",
        ];
        // PEFT switches each variant of LoRA on with a `use_…` or a `…_config`, and adds more with every release.
        let harmless = ["use_rslora", "eva_config", "corda_config", "loftq_config", "lora_ga_config", "runtime_config"];
        let is_variant =
            |name: &&str| (name.starts_with("use_") || name.ends_with("_config")) && !harmless.contains(name);
        let mut refused = fields.names().filter(is_variant).chain(unsupported);
        refused.try_for_each(|name| fields.refuse_unless(name, &[json!(false)]))?;
        let modules: Vec<String> = fields.get(&["modules_to_save"], Vec::new())?;
        let saved: Vec<_> =
            tensors.iter().filter_map(|name| saved_parameter(name)).filter(|_| !modules.is_empty()).collect();
        let can_tie = modules.iter().chain(&saved).any(|name| name.split('.').any(|part| TIED_MODULES.contains(&part)));
        let lora = Self {
            rank: fields.get(&["r"], 8)?,
            alpha: fields.get(&["lora_alpha"], 8.0)?,
            rank_stabilised: fields.get(&["use_rslora"], false)?,
            targets: tensors
                .iter()
                .filter_map(|name| Some(name.strip_prefix(PREFIX)?.strip_suffix(HALVES[0])?.to_owned()))
                .collect(),
            blocks: None,
            saved,
            keeps_ties: fields.get(&["ensure_weight_tying"], false)? && can_tie,
            base: fields.get(&[BASE], String::new())?,
            base_revision: fields.get(&["revision"], None)?,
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

    /// GPT-2 stores its matrices as [in, out], and has another name for its list of blocks.
    pub fn to_json(&self, is_gpt2: bool, for_a_run: bool) -> Value {
        let mut json = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            BASE: self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.rank_stabilised,
            "target_modules": self.targets,
            "fan_in_fan_out": is_gpt2,
            "bias": "none",
        });
        if let Some(blocks) = &self.blocks {
            (json["layers_to_transform"], json["layers_pattern"]) =
                (json!(blocks), json!(if is_gpt2 { "h" } else { "layers" }));
        }
        if !self.saved.is_empty() {
            let modules = self.saved.iter().filter_map(|name| Some(name.rsplit_once('.')?.0));
            json["modules_to_save"] =
                json!(BTreeSet::from_iter(modules.chain(self.keeps_ties.then_some(TIED_MODULES[0]))));
        }
        if let Some(revision) = &self.base_revision {
            json["revision"] = json!(revision);
        }
        if self.keeps_ties {
            json["ensure_weight_tying"] = true.into();
        }
        if for_a_run {
            json[BASE_CHECKSUM] = self.base_checksum.into();
        }
        json
    }
}
