//! From a configuration to its layers and the list of their parameters.

use super::gpt2::Gpt2;
use super::layers::{Embedding, Norm};
use super::llama::Llama;
use super::network::{Network, Purpose, Stack};
use super::parameters::{Init, Layout, ParameterId, ParameterList};
use crate::Result;
use crate::backend::{Memory, Tensor};
use crate::formats::config::{Config, Family};
use crate::formats::peft::Lora;

pub(super) const HEAD: &str = "lm_head.weight";

#[derive(Clone)]
pub(crate) struct Architecture {
    pub config: Config,
    pub(super) tokens: Embedding,
    pub(super) positions: Option<Embedding>,
    blocks: AnyBlocks,
    pub(super) final_norm: Norm,
    /// [V, C]. It is the token table itself when they are tied.
    pub head: ParameterId,
    /// Of any adapters.
    rank: usize,
}

#[derive(Clone)]
enum AnyBlocks {
    Gpt2(Gpt2),
    Llama(Llama),
}

impl Architecture {
    /// The list has the token table first, and the rest in the order of the forward pass.
    pub fn new(config: Config, lora: Option<Lora>) -> (Self, ParameterList) {
        let (rank, mut parameters) = (lora.as_ref().map_or(0, |lora| lora.rank), ParameterList::new(lora));
        let (list, is_gpt2) = (&mut parameters, config.is_gpt2());
        let table = |list: &mut ParameterList, name: &str, rows| {
            list.add(name.to_owned(), (rows, config.width), Layout::Table, Init::Normal(config.init_deviation))
        };

        let tokens = Embedding(table(
            list,
            if is_gpt2 { "transformer.wte.weight" } else { "model.embed_tokens.weight" },
            config.vocabulary,
        ));
        let positions = is_gpt2.then(|| Embedding(table(list, "transformer.wpe.weight", config.context)));
        let blocks = match config.family {
            Family::Gpt2(settings) => AnyBlocks::Gpt2(Gpt2::new(list, &config, settings)),
            Family::Llama(settings) => AnyBlocks::Llama(Llama::new(list, &config, settings)),
        };
        let final_norm = Norm::new(
            list,
            if is_gpt2 { "transformer.ln_f" } else { "model.norm" },
            config.width,
            config.epsilon,
            is_gpt2,
        );
        let head = if config.tied_head { tokens.0 } else { table(list, HEAD, config.vocabulary) };
        (Self { config, tokens, positions, blocks, final_norm, head, rank }, parameters)
    }

    /// Plans the buffers for up to `tokens` tokens at a time: the network's, and its context's `low_rank`.
    pub fn network(
        &self,
        memory: &mut Memory,
        tokens: usize,
        purpose: Purpose,
    ) -> Result<(Box<dyn Network>, [Tensor; 2])> {
        let network = match &self.blocks {
            AnyBlocks::Gpt2(blocks) => Stack::plan(memory, self, blocks, tokens, purpose),
            AnyBlocks::Llama(blocks) => Stack::plan(memory, self, blocks, tokens, purpose),
        };
        Ok((network?, memory.tensors(tokens, [self.rank; 2])?))
    }
}
