//! How trained weights and the optimiser's state go into a checkpoint, and back.

use crate::backend::Tensor;
use crate::error::{ensure, error};
use crate::files::Sink;
use crate::formats::checkpoint::{self, State};
use crate::formats::tensor_file::TensorFile;
use crate::model::load::{read_into, staging_lens, write_from};
use crate::train::optimizer::Optimizer;
use crate::{Model, Result};

const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

fn moment_name(moment: &str, parameter: &str) -> String {
    format!("{}{moment}.{parameter}", checkpoint::PREFIX)
}

/// The state of a checkpoint that is intact.
pub(in crate::train) fn state_of(file: &TensorFile) -> Result<State> {
    checkpoint::verify(file)?.ok_or_else(|| error!(Input, "{} is not a tilegrad checkpoint", file.path.display()))
}

/// Loads the optimiser's state, and returns the rest of the trainer's.
pub(in crate::train) fn restore(optimizer: &mut Optimizer, model: &Model, file: &TensorFile) -> Result<State> {
    let (state, mut staging) = (state_of(file)?, Default::default());
    for (moment, tensors) in MOMENTS.iter().zip(&mut optimizer.moments) {
        for (parameter, tensor) in model.parameters().iter().zip(tensors) {
            let Some(tensor) = tensor else { continue };
            read_into(model.backend(), tensor, parameter, (file, &moment_name(moment, &parameter.name)), &mut staging)?;
        }
    }
    Ok(state)
}

/// Fills `tensors`, which are shaped as the parameters that train, with a checkpoint's weights.
pub(in crate::train) fn read_weights(tensors: &mut [Option<Tensor>], model: &Model, file: &TensorFile) -> Result<()> {
    let (adapters, mut staging) = (model.parameters().lora.is_some(), Default::default());
    for (parameter, tensor) in model.parameters().iter().zip(tensors) {
        let Some(tensor) = tensor else { continue };
        read_into(model.backend(), tensor, parameter, (file, &parameter.name_in_file(adapters)), &mut staging)?;
    }
    Ok(())
}

/// Writes the weights that training changes, which are the adapters if there are any, and the optimiser's state if
/// it is given. `files` go inside, for a checkpoint that travels alone.
pub(in crate::train) async fn write(
    sink: &mut (dyn Sink + Send),
    model: &Model,
    optimizer: Option<&Optimizer>,
    state: State,
    files: Vec<(&str, String)>,
) -> Result<()> {
    let adapters = model.parameters().lora.is_some();
    let saved = || model.parameters_of(adapters);
    let mut tensors: Vec<_> = saved()
        .map(|(index, parameter)| (parameter.name_in_file(adapters), parameter, &model.weights.0[index]))
        .collect();
    for (moment, moments) in MOMENTS.iter().zip(optimizer.iter().flat_map(|optimizer| &optimizer.moments)) {
        tensors.extend(saved().filter_map(|(index, parameter)| {
            Some((moment_name(moment, &parameter.name), parameter, moments[index].as_ref()?))
        }));
    }
    let shapes = tensors.iter().map(|(name, parameter, _)| (name.clone(), parameter.file_shape()));
    let mut file = checkpoint::Writer::new(sink, state, files, shapes)?;
    // Taken at once, so that it is the size that was planned.
    let mut staging = staging_lens(model.parameters()).map(|len| Vec::with_capacity(len as usize));
    for (name, parameter, tensor) in tensors {
        let write = |values: &[f32]| {
            ensure!(
                values.iter().fold(true, |finite, value| finite & value.is_finite()),
                Diverged,
                "`{name}` is not finite after step {}, so the last checkpoint was kept; lower --lr",
                state.step
            );
            file.write(bytemuck::cast_slice(values))
        };
        write_from(model.backend(), tensor, parameter, &mut staging, write).await?;
    }
    file.finish()
}
