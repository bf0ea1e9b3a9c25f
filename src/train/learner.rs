//! What training keeps on the device besides the weights, and how that goes into a checkpoint and back.

use crate::backend::{AdamW, Backend, Memory, Tensor, Trained};
use crate::error::ensure;
use crate::files::Sink;
use crate::formats::checkpoint::{self, State};
use crate::formats::tensor_file::TensorFile;
use crate::model::network::{Keep, Purpose};
use crate::model::parameters::{Gradients, Layout, ParameterList, Weights};
use crate::model::pass::Pass;
use crate::model::{Architecture, read_into};
use crate::{Model, Result};

const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

pub(crate) struct Learner {
    pub(super) pass: Pass,
    pub(super) gradients: Gradients,
    /// AdamW's first and second moments, for each trainable parameter.
    moments: [Vec<Option<Tensor>>; 2],
    /// [1, 1].
    squared_norm: Tensor,
}

fn moment_name(moment: &str, parameter: &str) -> String {
    format!("{}{moment}.{parameter}", checkpoint::PREFIX)
}

impl Learner {
    pub(super) fn new(
        memory: &mut Memory,
        architecture: &Architecture,
        parameters: &ParameterList,
        tokens: usize,
        keep: Keep,
    ) -> Result<Self> {
        Ok(Self {
            pass: Pass::new(memory, architecture, tokens, Purpose::Train(keep))?,
            gradients: Gradients::new(memory, parameters)?,
            moments: [parameters.allocate_trainable(memory)?, parameters.allocate_trainable(memory)?],
            squared_norm: memory.tensor(1, 1)?,
        })
    }

    pub(super) async fn gradient_norm(&mut self, backend: &dyn Backend) -> Result<f64> {
        backend.enqueue(&mut || {
            backend.sum_of_squares(&mut self.squared_norm, &mut self.gradients.tensors.iter().flatten())
        })?;
        Ok(f64::from(backend.read_one(&self.squared_norm).await?).sqrt())
    }

    pub(super) fn update(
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

    /// Loads the optimiser's state from a checkpoint that has passed its check.
    pub(super) fn restore(&mut self, model: &Model, file: &TensorFile) -> Result<()> {
        let mut staging = Default::default();
        for (moment, tensors) in MOMENTS.iter().zip(&mut self.moments) {
            for (parameter, tensor) in model
                .parameters
                .iter()
                .zip(tensors)
                .filter_map(|(parameter, tensor)| Some((parameter, tensor.as_mut()?)))
            {
                read_into(
                    model.backend(),
                    tensor,
                    parameter,
                    (file, &moment_name(moment, &parameter.name)),
                    &mut staging,
                )?;
            }
        }
        Ok(())
    }
}

/// Writes the weights that training changes, which are the adapters if there are any, and the optimiser's state if
/// it is given. `files` go inside, for a checkpoint that travels alone.
pub(crate) async fn write_checkpoint(
    sink: &mut (dyn Sink + Send),
    model: &Model,
    learner: Option<&Learner>,
    state: State,
    files: Vec<(&str, String)>,
) -> Result<()> {
    let saved = || model.parameters_of(model.parameters.lora.is_some());
    let mut tensors: Vec<_> =
        saved().map(|(index, parameter)| (parameter.name.clone(), parameter, &model.weights.0[index])).collect();
    for (moment, moments) in MOMENTS.iter().zip(learner.iter().flat_map(|learner| &learner.moments)) {
        tensors.extend(saved().filter_map(|(index, parameter)| {
            Some((moment_name(moment, &parameter.name), parameter, moments[index].as_ref()?))
        }));
    }
    let mut file = checkpoint::Writer::new(
        sink,
        state,
        files,
        tensors.iter().map(|(name, parameter, _)| (name.clone(), parameter.file_shape())),
    )?;
    for (name, parameter, tensor) in tensors {
        let values = parameter.read_as_in_file(model.backend(), tensor).await?;
        let is_finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
        ensure!(
            is_finite,
            Diverged,
            "`{name}` is not finite after step {}, so the last checkpoint was kept; lower --lr",
            state.step
        );
        file.write(bytemuck::cast_slice(&values))?;
    }
    file.finish()
}
