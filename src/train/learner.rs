//! What training keeps on the device besides the weights.

use crate::Result;
use crate::backend::{AdamW, Backend, Memory, Tensor, Trained};
use crate::model::Architecture;
use crate::model::network::Purpose;
use crate::model::parameters::{Gradients, Layout, ParameterList, Weights};
use crate::model::pass::Pass;

pub(super) struct Learner {
    pub pass: Pass,
    pub gradients: Gradients,
    /// AdamW's first and second moments, for each trainable parameter.
    pub moments: [Vec<Option<Tensor>>; 2],
    /// [1, 1].
    squared_norm: Tensor,
}

impl Learner {
    pub fn new(
        memory: &mut Memory,
        architecture: &Architecture,
        parameters: &ParameterList,
        tokens: usize,
        recompute: bool,
    ) -> Result<Self> {
        Ok(Self {
            pass: Pass::new(memory, architecture, tokens, Purpose::Train { recompute })?,
            gradients: Gradients::new(memory, parameters)?,
            moments: [parameters.allocate_trainable(memory)?, parameters.allocate_trainable(memory)?],
            squared_norm: memory.tensor(1, 1)?,
        })
    }

    pub async fn gradient_norm(&mut self, backend: &dyn Backend) -> Result<f64> {
        backend.enqueue(&mut || {
            backend.sum_of_squares(&mut self.squared_norm, &mut self.gradients.tensors.iter().flatten())
        })?;
        Ok(f64::from(backend.read_one(&self.squared_norm).await?).sqrt())
    }

    pub fn update(
        &mut self,
        backend: &dyn Backend,
        parameters: &ParameterList,
        weights: &mut Weights,
        update: &AdamW,
    ) -> Result<()> {
        let [first, second] = &mut self.moments;
        backend.enqueue(&mut || {
            let state = self.gradients.tensors.iter().zip(first.iter_mut().zip(second.iter_mut()));
            let mut trained = parameters.iter().zip(&mut weights.0).zip(state).filter_map(
                |((parameter, values), (gradient, moments))| {
                    let (gradient, first_moment, second_moment) =
                        (gradient.as_ref()?, moments.0.as_mut()?, moments.1.as_mut()?);
                    Some(Trained {
                        values,
                        gradient,
                        first_moment,
                        second_moment,
                        decays: parameter.layout != Layout::Vector,
                    })
                },
            );
            backend.adamw(&mut trained, update)
        })
    }
}
