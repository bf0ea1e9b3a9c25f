//! The floating-point operations of training, as llm.c counts them: for each row that meets a parameter, 2 forward,
//! 2 backward if that pass gets there, and 2 more if it trains; and causal attention. Recomputation is not counted.

use super::Architecture;
use super::parameters::Layout;
use crate::data::Batch;

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// For every row, and besides that for each target row: in the parameters, and for each key that it sees.
    row: [f64; 2],
    target: [f64; 2],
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
            rows[1] += 4.0 * passes * (config.heads * config.head_size) as f64;
        }
        cost
    }

    pub fn of_batch(&self, batch: &Batch) -> f64 {
        let at = |[fixed, each_key]: [f64; 2], position: u32| fixed + each_key * f64::from(position + 1);
        let rows = batch.positions.iter().map(|&position| at(self.row, position));
        rows.chain(batch.target_rows.iter().map(|&row| at(self.target, batch.positions[row as usize]))).sum()
    }

    /// The mean for a token of running text, in windows of `len`.
    pub fn of_token(&self, len: usize) -> f64 {
        self.row[0] + self.target[0] + (self.row[1] + self.target[1]) * (len + 1) as f64 / 2.0
    }
}
