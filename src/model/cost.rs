//! The floating-point operations of training, as llm.c counts them: for each row that meets a parameter, 2 forward,
//! 2 backward if that pass gets there, and 2 more if it trains; and causal attention. Recomputation is not counted.

use super::Architecture;
use super::parameters::Layout;
use crate::backend::Job;
use crate::data::Batch;

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// For every row, and besides that for each target row: in the parameters, for each key that it sees in the blocks
    /// with no window, and in those with one.
    row: [f64; 3],
    target: [f64; 3],
    window: usize,
}

impl Cost {
    pub fn of(model: &Architecture) -> Self {
        let (mut cost, config, lowest) = (Self::default(), &model.config, model.parameters.lowest_trained());
        let after_attention = model.landmarks(config.layers - 1)[1].0;
        for (index, parameter) in model.parameters.iter().enumerate() {
            let is_head = index == model.head.0;
            let passes = match parameter.layout {
                _ if parameter.trainable => 3.0,
                _ if is_head || index > lowest => 2.0,
                Layout::Table => 0.0,
                _ => 1.0,
            };
            let rows = if is_head || index >= after_attention { &mut cost.target } else { &mut cost.row };
            rows[0] += 2.0 * passes * parameter.count() as f64;
        }
        for layer in 0..config.layers {
            let passes = if lowest < model.landmarks(layer)[1].0 { 3.0 } else { 1.0 };
            let rows = if layer + 1 == config.layers { &mut cost.target } else { &mut cost.row };
            rows[1 + usize::from(config.window_of(layer).is_some())] +=
                4.0 * passes * (config.heads * config.head_size) as f64;
        }
        Self { window: model.window().map_or(0, |window| window.keys()), ..cost }
    }

    pub fn of_batch(&self, batch: &Batch) -> f64 {
        let at = |[fixed, whole, windowed]: [f64; 3], position: u32| {
            fixed + whole * f64::from(position + 1) + windowed * self.window.min(position as usize + 1) as f64
        };
        let rows = batch.positions.iter().map(|&position| at(self.row, position));
        rows.chain(batch.target_rows.iter().map(|&row| at(self.target, batch.positions[row as usize]))).sum()
    }

    /// The mean for a token of running text, in windows of `len`.
    pub fn of_token(&self, len: usize) -> f64 {
        let mean_keys = |most: f64| most - most * (most - 1.0) / (2 * len.max(1)) as f64;
        let factors = [1.0, mean_keys(len as f64), mean_keys(self.window.min(len) as f64)];
        (0..3).map(|term| (self.row[term] + self.target[term]) * factors[term]).sum()
    }

    /// A step over so many tokens, in `passes` with windows of `len`. A tensor of parameters takes about three
    /// operations in a pass, and AdamW moves seven values for each that trains.
    pub fn of_step(model: &Architecture, tokens: u64, len: usize, passes: usize) -> Job {
        let (parameters, passes) = (&model.parameters, passes as f64);
        Job {
            name: "a step",
            flop: tokens as f64 * Self::of(model).of_token(len),
            bytes: 2.0 * passes * parameters.bytes() as f64 + 28.0 * parameters.trainable_count() as f64,
            operations: 3.0 * passes * parameters.len() as f64,
            waits: 1.0,
        }
    }

    /// For a model whose use is not known.
    pub fn of_usual_step(model: &Architecture) -> Job {
        Self::of_step(model, 256, 64, 1)
    }

    pub fn of_token_decoded(model: &Architecture) -> Job {
        Self::of_pass(model, "a token", 1)
    }

    pub fn of_many_tokens_decoded(model: &Architecture) -> Job {
        Self::of_pass(model, "a token of many texts", 32)
    }

    pub fn of_evaluation(model: &Architecture) -> Job {
        Self::of_pass(model, "a batch", 1024)
    }

    fn of_pass(model: &Architecture, name: &'static str, rows: usize) -> Job {
        let parameters = &model.parameters;
        let flop = 2.0 * rows as f64 * parameters.count() as f64;
        Job { name, flop, bytes: parameters.bytes() as f64, operations: 1.5 * parameters.len() as f64, waits: 1.0 }
    }
}
