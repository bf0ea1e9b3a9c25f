//! From a configuration to its layers and the list of their parameters.

use super::WeightType;
use super::batch::window_of;
use super::block::Blocks;
use super::gpt2::Gpt2;
use super::layers::Embedding;
use super::llama::Llama;
use super::norms::Norm;
use super::parameters::{Init, Layout, ParameterId, ParameterList, Weights};
use crate::backend::{Memory, Window};
use crate::formats::config::{Config, Family};
use crate::formats::peft::Lora;
use crate::{Precision, Result};

pub(super) const HEAD: &str = "lm_head.weight";

#[derive(Clone)]
pub(crate) struct Architecture {
    pub config: Config,
    pub parameters: ParameterList,
    pub(super) tokens: Embedding,
    pub(super) positions: Option<Embedding>,
    pub(super) blocks: AnyBlocks,
    pub(super) final_norm: Norm,
    /// [V, C]. It is the token table itself when they are tied.
    pub head: ParameterId,
}

#[derive(Clone)]
pub(super) enum AnyBlocks {
    Gpt2(Gpt2),
    Llama(Llama),
}

impl Architecture {
    /// The list has the token table first, and the rest in the order of the forward pass.
    pub fn new(config: Config, lora: Option<Lora>) -> Self {
        let mut parameters = ParameterList::new(lora);
        let (list, is_gpt2) = (&mut parameters, config.is_gpt2());
        let table = |list: &mut ParameterList, name: &str, rows| {
            list.add(name.to_owned(), (rows, config.width), Layout::Table, Init::Normal(config.init_deviation))
        };

        let tokens = Embedding {
            table: table(
                list,
                if is_gpt2 { "transformer.wte.weight" } else { "model.embed_tokens.weight" },
                config.vocabulary,
            ),
            scale: config.llama().map_or(1.0, |settings| settings.kind.embedding_scale(config.width)),
            padding: config.padding_token,
        };
        let positions = is_gpt2.then(|| Embedding {
            table: table(list, "transformer.wpe.weight", config.context),
            scale: 1.0,
            padding: None,
        });
        let blocks = match &config.family {
            Family::Gpt2(settings) => AnyBlocks::Gpt2(Gpt2::new(list, &config, *settings)),
            Family::Llama(settings) => AnyBlocks::Llama(Llama::new(list, &config, settings)),
        };
        let final_norm =
            Norm::new(list, if is_gpt2 { "transformer.ln_f" } else { "model.norm" }, config.width, &config);
        let head = if config.tied_head { tokens.table } else { table(list, HEAD, config.vocabulary) };
        Self { config, parameters, tokens, positions, blocks, final_norm, head }
    }

    /// That of the blocks which have one.
    pub fn window(&self) -> Option<Window> {
        (0..self.config.layers).find_map(|layer| window_of(&self.config, layer))
    }

    /// As [`Blocks::landmarks`].
    pub(super) fn landmarks(&self, layer: usize) -> [ParameterId; 2] {
        match &self.blocks {
            AnyBlocks::Gpt2(blocks) => blocks.landmarks(layer),
            AnyBlocks::Llama(blocks) => blocks.landmarks(layer),
        }
    }

    /// The block at which a backward pass ends.
    pub(super) fn lowest_trained_block(&self) -> usize {
        let lowest = self.parameters.lowest_trained();
        (0..self.config.layers).rfind(|&layer| self.landmarks(layer)[0].0 <= lowest).unwrap_or(0)
    }

    /// As it is best stored for computing in `precision` alone: int8 has no use for weights in f32.
    pub fn stored_for(&self, precision: Precision) -> Self {
        let mut stored = self.clone();
        if precision == Precision::Int8
            && self.parameters.weights == WeightType::F32
            && !self.parameters.iter().any(|parameter| parameter.number.is_blocked())
        {
            stored.store_as(WeightType::Q8);
        }
        stored
    }

    /// Gives its `weights` the copies that they need in `precision`, for a backward pass too if it `trains`.
    pub fn add_copies(
        &self,
        memory: &mut Memory,
        weights: &mut Weights,
        precision: Precision,
        trains: bool,
    ) -> Result<()> {
        let lowest = self.parameters.lowest_trained();
        for (index, (parameter, weight)) in self.parameters.iter().zip(&mut weights.0).enumerate() {
            if precision == Precision::Int8 && parameter.is_rounded_in_int8() {
                memory.int8_copies(weight, trains && (index > lowest || index == self.head.0))?;
            }
        }
        Ok(())
    }
}
