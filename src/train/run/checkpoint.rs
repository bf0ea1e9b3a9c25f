//! How trained weights and the optimiser's state go into a checkpoint, and back.

use crate::backend::Tensor;
use crate::error::{ensure, error};
use crate::files::Sink;
use crate::formats::checkpoint::{self, State};
use crate::formats::tensor_file::TensorFile;
use crate::model::load::{load_in_parts, read_in_parts, read_into, staging_lens, write_from};
use crate::model::parameters::Parameter;
use crate::train::optimizer::{Kept, Optimizer};
use crate::train::preferences::Preferences;
use crate::{Model, Result};
use safetensors::Dtype;

/// Of the training and of the validation pairs.
const REFERENCES: [&str; 2] = ["tilegrad.reference.training", "tilegrad.reference.validation"];

/// What a run needs to go on, beside its weights.
#[derive(Clone, Copy)]
pub(in crate::train) struct Resumable<'a> {
    pub optimizer: &'a Optimizer,
    pub preferences: Option<&'a Preferences>,
}

fn state_name(kept: Kept, parameter: &Parameter) -> String {
    format!("{}{}.{}", checkpoint::PREFIX, kept.name, parameter.name)
}

/// The state of a checkpoint that is intact.
pub(in crate::train) fn state_of(file: &TensorFile) -> Result<State> {
    checkpoint::verify(file)?.ok_or_else(|| error!(Input, "{} is not a tilegrad checkpoint", file.path.display()))
}

/// Loads the optimiser's state and any reference, and returns the rest of the trainer's.
pub(in crate::train) fn restore(
    optimizer: &mut Optimizer,
    preferences: Option<&mut Preferences>,
    model: &Model,
    file: &TensorFile,
) -> Result<State> {
    let (state, mut staging) = (state_of(file)?, <[Vec<f32>; 2]>::default());
    for (kept, place, tensor) in optimizer.state_mut() {
        let (parameter, shape) = (&model.parameters()[place], [tensor.rows(), tensor.cols()]);
        let name = state_name(kept, parameter);
        let read_words = |first, to: &mut [f32]| file.read_words(&name, &shape, first, bytemuck::cast_slice_mut(to));
        match kept.is_packed {
            true => load_in_parts(model.backend(), tensor, &mut staging[0], read_words)?,
            false => read_into(model.backend(), tensor, parameter, (file, &name), &mut staging)?,
        }
    }
    for (name, reference) in REFERENCES.into_iter().zip(preferences.into_iter().flat_map(|it| &mut it.reference)) {
        let mut entries =
            vec![[0; 2]; file.header.info(name).map_or(0, |info| (info.data_offsets.1 - info.data_offsets.0) / 8)];
        file.read_words(name, &[entries.len(), 2], 0, entries.as_flattened_mut())?;
        reference.extend(entries.into_iter().map(|[row, bits]| (row, f32::from_bits(bits))));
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

/// Writes the weights that training changes, which are the adapters if there are any, and what a run needs to go on
/// if that is given. `files` go inside, for a checkpoint that travels alone.
pub(in crate::train) async fn write(
    sink: &mut (dyn Sink + Send),
    model: &Model,
    resumable: Option<Resumable<'_>>,
    state: State,
    files: Vec<(&str, String)>,
) -> Result<()> {
    let adapters = model.parameters().lora.is_some();
    // What is packed has words in its own shape, and no parameter's.
    let weights = model.parameters_of(adapters);
    let mut tensors: Vec<_> = weights
        .map(|(place, parameter)| (parameter.name_in_file(adapters), Some(parameter), &model.weights.0[place]))
        .collect();
    tensors.extend(resumable.iter().flat_map(|it| it.optimizer.state()).map(|(kept, place, tensor)| {
        let parameter = &model.parameters()[place];
        (state_name(kept, parameter), (!kept.is_packed).then_some(parameter), tensor)
    }));
    let shapes = tensors.iter().map(|(name, parameter, tensor)| match parameter {
        Some(parameter) => (name.clone(), Dtype::F32, parameter.file_shape()),
        None => (name.clone(), Dtype::U32, vec![tensor.rows(), tensor.cols()]),
    });
    let references = resumable.and_then(|it| it.preferences).map_or(&[][..], |preferences| &preferences.reference);
    let of_references =
        REFERENCES.iter().zip(references).map(|(&name, leads)| (name.into(), Dtype::U32, vec![leads.len(), 2]));
    let mut file = checkpoint::Writer::new(sink, state, files, shapes.chain(of_references))?;
    // Taken at once, so that it is the size that was planned.
    let mut staging = staging_lens(model.parameters()).map(|len| Vec::with_capacity(len as usize));
    for (name, parameter, tensor) in tensors {
        let Some(parameter) = parameter else {
            read_in_parts(model.backend(), tensor, &mut staging[0], |_, words| file.write(bytemuck::cast_slice(words)))
                .await?;
            continue;
        };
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
    let entries = Vec::from_iter(references.iter().flatten().flat_map(|(&row, lead)| [row, lead.to_bits()]));
    file.write(bytemuck::cast_slice(&entries))?;
    file.finish()
}
