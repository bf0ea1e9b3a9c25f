//! AdamW: its state on the device, the gradient's norm, and the update.

use crate::Result;
use crate::backend::{AdamW, Backend, Memory, Tensor, Trained};
use crate::model::parameters::{Gradients, Layout, ParameterList, Weights};

pub(super) struct Optimizer {
    /// The first and second moments, for each trainable parameter.
    pub moments: [Vec<Option<Tensor>>; 2],
    /// [1, 1].
    squared_norm: Tensor,
}

impl Optimizer {
    pub fn new(memory: &mut Memory, parameters: &ParameterList) -> Result<Self> {
        let moments = [parameters.allocate_trainable(memory)?, parameters.allocate_trainable(memory)?];
        Ok(Self { moments, squared_norm: memory.tensor(1, 1)? })
    }

    /// [1, 1].
    pub fn squared_norm(&mut self, backend: &dyn Backend, gradients: &Gradients) -> Result<&Tensor> {
        backend
            .enqueue(&mut || backend.sum_of_squares(&mut self.squared_norm, &mut gradients.tensors.iter().flatten()))?;
        Ok(&self.squared_norm)
    }

    pub fn update(
        &mut self,
        backend: &dyn Backend,
        (parameters, weights): (&ParameterList, &mut Weights),
        gradients: &Gradients,
        update: &AdamW,
    ) -> Result<()> {
        let [first, second] = &mut self.moments;
        backend.enqueue(&mut || {
            let state = gradients.tensors.iter().zip(first.iter_mut().zip(second.iter_mut()));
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
