//! The models that start from scratch, and have no files.

use super::place::holds_model;
use super::{FoundModel, ModelOptions, load_tokenizer};
use crate::Result;
use crate::error::{ensure, error};
use crate::formats::config::{Config, Family, LlamaKind, LlamaSettings, Rope};
use crate::model::parameters::Init;
use crate::model::{Architecture, Recipe};

/// The architecture of a new model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BlockKind {
    /// Learned positions, layer norm, GELU and biases.
    Gpt2,
    /// Rotary positions, RMS norm and SwiGLU.
    Llama,
    /// Llama's, with a norm on each head's queries and keys.
    Qwen3,
}

#[derive(Clone, Copy)]
pub(super) struct Preset {
    name: &'static str,
    block: BlockKind,
    /// The context, layers, heads and width.
    sizes: [usize; 4],
    recipe: Recipe,
}

pub(crate) const QUICK: &str = "quick";

const PRESETS: [Preset; 4] = [
    Preset { name: QUICK, block: BlockKind::Qwen3, sizes: [64, 4, 4, 128], recipe: Recipe::Quick },
    Preset { name: "tiny", block: BlockKind::Gpt2, sizes: [64, 4, 4, 128], recipe: Recipe::Classic },
    Preset { name: "mini", block: BlockKind::Gpt2, sizes: [256, 6, 6, 384], recipe: Recipe::Classic },
    Preset { name: "d12", block: BlockKind::Gpt2, sizes: [1024, 12, 12, 768], recipe: Recipe::Classic },
];

/// The matrices whose results join the residual stream.
const BRANCH_ENDS: [&str; 3] = ["o_proj.weight", "down_proj.weight", "c_proj.weight"];

/// For messages.
pub(crate) const PRESET_NAMES: &str = "quick, tiny, mini and d12";

pub(crate) fn is_preset(name: &str) -> bool {
    Preset::named(name).is_some()
}

impl Preset {
    /// A folder of the same name wins only if it holds a model.
    pub fn named(name: &str) -> Option<Self> {
        PRESETS.into_iter().find(|preset| preset.name == name && !holds_model(name))
    }

    pub fn model(self, options: &ModelOptions) -> Result<FoundModel> {
        let Self { name, block, sizes, recipe } = self;
        ensure!(
            options.lora_rank.is_none(),
            Usage,
            "--lora-rank adapts a trained model, and {name} starts from scratch"
        );
        let tokenizer = options.tokenizer.clone().map_or_else(|| load_tokenizer(name, &options.progress), Ok)?;
        let chosen = [options.context, options.layers, options.heads, options.width];
        let [context, layers, heads, width] = std::array::from_fn(|size| chosen[size].unwrap_or(sizes[size]));
        let gpt2 = Config::gpt2(tokenizer.vocabulary(), context, layers, heads, width).ending_with(tokenizer.end_token);
        let misfit = |cause| error!(Usage, "{cause}; change --layers, --heads, --width or --seq-len");
        gpt2.check().map_err(misfit)?;
        // So short a context leaves the slower turns of the usual base unused.
        let rope = Rope::unscaled(if recipe == Recipe::Quick { 4.0 * context as f64 } else { 1e4 });
        let config = match options.block.unwrap_or(block) {
            BlockKind::Gpt2 => gpt2,
            BlockKind::Llama => as_llama(gpt2, LlamaKind::Llama, rope),
            BlockKind::Qwen3 => as_llama(gpt2, LlamaKind::Qwen3, rope),
        };
        config.check().map_err(misfit)?;
        let mut model =
            FoundModel { recipe, ..FoundModel::random(Config { tied_head: recipe != Recipe::Quick, ..config }) };
        if recipe == Recipe::Quick {
            start_quickly(&mut model.architecture);
        }
        model.with_tokenizer(Some(tokenizer))?.adjusted(name, options)
    }
}

/// With about as many parameters: a gated MLP has three matrices, so it is two thirds as wide.
fn as_llama(gpt2: Config, kind: LlamaKind, rope: Rope) -> Config {
    let sizes = Config { mlp_width: (gpt2.mlp_width * 2 / 3).next_multiple_of(32), epsilon: 1e-6, ..gpt2 };
    Config { family: Family::Llama(LlamaSettings::plain(kind, &sizes, rope)), ..sizes }
}

/// Each block starts by adding nothing to the stream, and the tokens' rows start three times as large as usual.
fn start_quickly(model: &mut Architecture) {
    for parameter in &mut model.parameters.list {
        if BRANCH_ENDS.iter().any(|end| parameter.name.ends_with(end)) {
            parameter.init = Init::Constant(0.0);
        }
    }
    model.parameters.list[model.tokens.table.0].init = Init::Normal(0.06);
}
