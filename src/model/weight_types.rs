//! The type that each of a model's parameters is stored in.

use super::Architecture;
use super::parameters::{Layout, Parameter};
use crate::backend::{BLOCK, Number};
use crate::formats::config::Config;
use crate::formats::peft::{Lora, block_of};
use std::collections::HashMap;

/// How a model's matrices are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum WeightType {
    /// 32 bits a weight. Nothing is rounded, so a GGUF file's frozen matrices stay as it has them.
    #[default]
    F32,
    /// 16 bits.
    Bf16,
    /// 8.5 bits, as GGUF's Q8_0.
    Q8,
    /// 4.5 bits, as GGUF's Q4_0; the token table and the head stay in Q8_0.
    Q4,
    /// About 5 bits, in llama.cpp's Q4_K_M mix: much nearer to f32 than q4 is.
    Q4k,
    /// 4.25 bits, as MXFP4; the token table and the head stay in Q8_0.
    Fp4,
}

impl Architecture {
    /// What a parameter is stored as among `weights`. Small tensors, and rows that are not whole blocks, stay in f32.
    pub(super) fn number_for(&self, parameter: &Parameter, weights: WeightType) -> Number {
        match weights {
            _ if !parameter.may_be_rounded() || !parameter.shape.1.is_multiple_of(BLOCK) => Number::F32,
            WeightType::F32 => Number::F32,
            WeightType::Bf16 => Number::Bf16,
            WeightType::Q8 => Number::Q8,
            WeightType::Q4 | WeightType::Fp4 if parameter.layout == Layout::Table => Number::Q8,
            WeightType::Q4 => Number::Q4,
            WeightType::Fp4 => Number::Fp4,
            WeightType::Q4k => self.number_in_q4_k_m(parameter),
        }
    }

    /// More bits go where errors hurt most: to the head, and to values and the MLP's output in the first and last
    /// eighth of the blocks and every third between.
    fn number_in_q4_k_m(&self, Parameter { name, shape: (_, cols), .. }: &Parameter) -> Number {
        let (layers, layer) = (self.config.layers, block_of(name).unwrap_or(0));
        let is_favoured = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let is_any = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
        // The second is for rows that are not whole blocks of the first.
        let [wanted, otherwise] = match () {
            _ if *name == self.parameters[self.head.0].name => [Number::Q6K, Number::Q8],
            _ if is_favoured && is_any(&["v_proj.weight", "down_proj.weight", "mlp.c_proj.weight"]) => {
                [Number::Q6K, Number::Q8]
            }
            _ if is_any(&["c_attn.weight"]) => [Number::Q5K, Number::Q5_1],
            _ => [Number::Q4K, Number::Q5_0],
        };
        if cols.is_multiple_of(wanted.block_len()) { wanted } else { otherwise }
    }

    /// In anything but f32, this also freezes all but what a file of adapters has.
    pub fn store_as(&mut self, weights: WeightType) {
        self.parameters.weights = weights;
        for index in 0..self.parameters.len() {
            let parameter = &self.parameters[index];
            let (number, trainable) = match weights {
                _ if parameter.is_in_file(true) => continue,
                WeightType::F32 if parameter.trainable => (Number::F32, true),
                WeightType::F32 => (parameter.own_number, false),
                _ => (self.number_for(parameter, weights), false),
            };
            (self.parameters.list[index].number, self.parameters.list[index].trainable) = (number, trainable);
        }
    }

    /// Whether the base trains, if it is in f32 and has no adapters. What a file of adapters has always does.
    pub fn set_base_trains(&mut self, trains: bool) {
        let trains = trains && self.parameters.lora.is_none();
        self.parameters
            .list
            .iter_mut()
            .for_each(|parameter| parameter.trainable = trains || parameter.is_in_file(true));
        self.store_as(self.parameters.weights);
    }

    /// With other adapters, or none, and perhaps another `config`. The base's parameters keep their own types.
    pub(super) fn rebuilt(&self, config: Config, lora: Option<Lora>) -> Self {
        let own: HashMap<_, _> =
            self.parameters.iter().map(|parameter| (&parameter.name, parameter.own_number)).collect();
        let (mut rebuilt, table) = (Self::new(config, lora), self.parameters[0].own_number);
        for parameter in rebuilt.parameters.list.iter_mut().filter(|parameter| !parameter.is_adapter()) {
            // Only a head that was tied to the table is new.
            parameter.own_number = own.get(&parameter.name).copied().unwrap_or(table);
        }
        rebuilt
    }
}
