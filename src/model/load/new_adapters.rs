//! New adapters for a model, as the options ask for them.

use super::place::lasting_name;
use super::{FoundModel, ModelOptions};
use crate::Result;
use crate::error::{ensure, error};
use crate::formats::peft::{self, Lora};

impl FoundModel {
    pub(super) fn new_adapters(&self, name: &str, rank: usize, options: &ModelOptions) -> Result<Lora> {
        ensure!(
            self.adapters.is_none(),
            Usage,
            "{name} already has adapters; leave out --lora-rank to train them on, or merge them first with export --format hf"
        );
        let (parameters, config) = (&self.architecture.parameters, &self.architecture.config);
        let (layers, targets, blocks) = (parameters.linear_layers(), &options.lora_targets, config.layers);
        let known = peft::short_names(&layers);
        ensure!(
            options.lora_layers.is_none_or(|count| (1..=blocks).contains(&count)),
            Usage,
            "--lora-layers must be from 1 to {blocks}, the number of blocks in {name}"
        );
        if let Some(target) = targets.iter().find(|target| !layers.iter().any(|layer| Lora::matches(target, layer))) {
            return Err(error!(
                Usage,
                "--lora-targets `{target}` names no layer of this model, which has {}",
                known.join(", ")
            ));
        }
        let mut tables = Vec::from([0, self.architecture.head.0].map(|index| parameters[index].name.clone()));
        tables.dedup();
        let lora = Lora {
            rank,
            alpha: options.lora_alpha.unwrap_or(2.0 * rank as f64),
            rank_stabilised: false,
            targets: if targets.is_empty() { known } else { targets.clone() },
            blocks: options.lora_layers.filter(|&count| count < blocks).map(|count| (blocks - count..blocks).collect()),
            saved: if options.train_embeddings { tables } else { Vec::new() },
            keeps_ties: options.train_embeddings && config.tied_head,
            base: lasting_name(name),
            base_revision: None,
            base_checksum: self.base_checksum()?,
        };
        lora.check()?;
        ensure!(
            layers.iter().any(|layer| lora.adapts(layer)),
            Usage,
            "--lora-targets names no layer in the blocks that --lora-layers leaves"
        );
        Ok(lora)
    }
}
