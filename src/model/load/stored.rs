//! Weights in files: matched against the parameter list before any memory is given to them.

use super::from_gguf::GgufWeights;
use super::place::{Place, model_paths};
use crate::Result;
use crate::backend::{Backend, Shape, Tensor};
use crate::error::{ensure, error};
use crate::files::folder_of;
use crate::formats::tensor_file::TensorFile;
use crate::formats::{checkpoint, llmc, peft};
use crate::model::architecture::HEAD;
use crate::model::parameters::{Layout, Parameter, ParameterList, transpose};
use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;

/// Values read at a time, where a tensor can be read in parts.
const PART: usize = 1 << 20;

/// Room for values on their way to the device, as read and as transposed. Fresh pages cost more than the copying.
pub(crate) type Staging = [Vec<f32>; 2];

pub(super) enum Stored {
    /// For each parameter, its file and its name there.
    Safetensors(Vec<TensorFile>, HashMap<String, (usize, String)>),
    Llmc(Box<llmc::ModelFile>, PathBuf),
    Gguf(Box<GgufWeights>),
}

/// Older files store masks and tables of angles beside the weights. The dot matters: `c_attn.bias` is a weight.
fn is_weight(name: &str) -> bool {
    !name.starts_with(checkpoint::PREFIX)
        && ![".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"].iter().any(|end| name.ends_with(end))
}

impl Stored {
    /// Finds a tensor for each of the base's parameters, or each of the adapters', and no other.
    pub fn match_tensors(files: Vec<TensorFile>, parameters: &ParameterList, adapters: bool) -> Result<Self> {
        // A file of the bare transformer leaves out the first part of each name.
        let (mut places, table) = (HashMap::new(), &parameters[0].name);
        let root = if adapters { peft::PREFIX } else { table.split_inclusive('.').next().unwrap_or_default() };
        for (index, file) in files.iter().enumerate() {
            checkpoint::verify(file)?;
            let is_redundant = |name: &str| peft::is_redundant(name, |other| file.header.info(other).is_some());
            for name in file.header.offset_keys().into_iter().filter(|name| is_weight(name) && !is_redundant(name)) {
                let full_name =
                    if name.starts_with(root) || name == HEAD { name.clone() } else { format!("{root}{name}") };
                let full_name = peft::saved_parameter(&full_name).unwrap_or(full_name);
                let is_new = places.insert(full_name, (index, name.clone())).is_none();
                ensure!(
                    is_new,
                    Input,
                    "{} holds `{name}`, which the model has already; remove one",
                    file.path.display()
                );
            }
        }
        // A tied table may be stored under either of its names, or both.
        if parameters.position(HEAD).is_none()
            && let Some(head) = places.remove(HEAD)
        {
            let same = same_start(&files, &head, places.entry(table.clone()).or_insert_with(|| head.clone()))?;
            ensure!(
                same,
                Input,
                "config.json ties the head to the embedding, but `{HEAD}` differs from it; set `tie_word_embeddings` to false"
            );
        }
        let mismatch = |what: String| {
            error!(
                Input,
                "the weights in {} do not match {}: {what}",
                files[0].path.display(),
                if adapters { "their base model" } else { "config.json" }
            )
        };
        let mut spare = places.clone();
        for parameter in parameters.iter().filter(|parameter| parameter.is_in_file(adapters)) {
            let (file, name) =
                spare.remove(&parameter.name).ok_or_else(|| mismatch(format!("`{}` is missing", parameter.name)))?;
            check_shape(&files[file], &name, parameter).map_err(|cause| mismatch(cause.to_string()))?;
        }
        // Adapters may part the head from the table, and have a copy of only one.
        if let Some(place) = places.get(table).cloned() {
            places.entry(HEAD.to_owned()).or_insert(place);
        }
        match spare.into_values().map(|(_, name)| name).min() {
            Some(name) => Err(mismatch(format!("it has no place for `{name}`"))),
            None => Ok(Self::Safetensors(files, places)),
        }
    }

    /// The files that hold the weights and describe them, and any folder that is the model's own.
    pub fn paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Safetensors(files, _) => {
                let beside = Place::inside(&files[0]).is_none().then(|| model_paths(folder_of(&files[0].path)));
                files.iter().map(|file| file.path.clone()).chain(beside.into_iter().flatten()).collect()
            }
            Self::Llmc(_, path) => vec![path.clone(), path.with_extension("tokenizer.json")],
            Self::Gguf(weights) => vec![weights.file.path.clone()],
        }
    }

    pub fn load(
        &self,
        backend: &dyn Backend,
        to: &mut Tensor,
        parameter: &Parameter,
        staging: &mut Staging,
    ) -> Result<()> {
        match self {
            Self::Safetensors(files, places) => {
                let (file, name) = &places[&parameter.name];
                read_into(backend, to, parameter, (&files[*file], name), staging)
            }
            Self::Gguf(weights) => weights.load(backend, to, parameter, staging),
            Self::Llmc(file, _) => {
                load_in_parts(backend, to, &mut staging[0], |first, values| file.read(&parameter.name, first, values))
            }
        }
    }

    /// Of the first values of each parameter: enough to tell that a model has been replaced or trained on.
    pub fn sample_checksum<'a>(&self, parameters: impl Iterator<Item = &'a Parameter>) -> Result<u32> {
        let mut checksum = crc32fast::Hasher::new();
        for parameter in parameters {
            let mut values = vec![0.0; parameter.count().min(256) as usize];
            match self {
                Self::Safetensors(files, places) => {
                    files[places[&parameter.name].0].read(&places[&parameter.name].1, 0, &mut values)
                }
                Self::Llmc(file, _) => file.read(&parameter.name, 0, &mut values),
                Self::Gguf(weights) => weights.sample(parameter, bytemuck::cast_slice_mut(&mut values)),
            }?;
            checksum.update(bytemuck::cast_slice(&values));
        }
        Ok(checksum.finalize())
    }
}

fn check_shape(file: &TensorFile, name: &str, parameter: &Parameter) -> Result<()> {
    let (found, expected) =
        (&file.header.info(name).ok_or_else(|| error!(Input, "`{name}` is missing"))?.shape, parameter.file_shape());
    ensure!(*found == expected, Input, "`{name}` has shape {found:?} where {expected:?} is needed");
    Ok(())
}

/// Whether two tensors have one shape, and begin with the same values.
fn same_start(files: &[TensorFile], a: &(usize, String), b: &(usize, String)) -> Result<bool> {
    let start = |(file, name): &(usize, String)| -> Result<_> {
        let shape = files[*file].header.info(name).map(|info| info.shape.clone()).unwrap_or_default();
        let mut values = vec![0.0; PART.min(shape.iter().product())];
        files[*file].read(name, 0, &mut values)?;
        Ok((shape, values))
    };
    Ok(a == b || start(a)? == start(b)?)
}

/// Fills `to` from a file's tensor of this name, which is shaped as `parameter` is in a Hugging Face file.
pub(crate) fn read_into(
    backend: &dyn Backend,
    to: &mut Tensor,
    parameter: &Parameter,
    (file, name): (&TensorFile, &str),
    [values, turned]: &mut Staging,
) -> Result<()> {
    check_shape(file, name, parameter)?;
    if parameter.layout != Layout::Transposed {
        return load_in_parts(backend, to, values, |first, values| file.read(name, first, values));
    }
    let (values, turned) = (room(values, to.len()), room(turned, to.len()));
    file.read(name, 0, values)?;
    transpose(turned, values, (to.cols(), to.rows()))?;
    backend.write(to, 0, turned)
}

fn room(values: &mut Vec<f32>, len: usize) -> &mut [f32] {
    values.resize(values.len().max(len), 0.0);
    &mut values[..len]
}

/// The rows of each part. They are whole panels, for a device that packs them.
pub(super) fn part_rows((rows, cols): Shape) -> usize {
    (PART / cols / 64 * 64).max((PART / cols).min(64)).clamp(1, rows)
}

fn parts(shape @ (rows, _): Shape) -> impl Iterator<Item = Range<usize>> {
    let part_rows = part_rows(shape);
    (0..rows).step_by(part_rows).map(move |first| first..rows.min(first + part_rows))
}

pub(crate) fn load_in_parts(
    backend: &dyn Backend,
    to: &mut Tensor,
    values: &mut Vec<f32>,
    read: impl Fn(usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let cols = to.cols();
    for rows in parts((to.rows(), cols)) {
        let values = room(values, rows.len() * cols);
        read(rows.start * cols, values)?;
        backend.write(to, rows.start, values)?;
    }
    Ok(())
}

/// Hands `take` the tensor's values a part at a time, each with the number of its first row.
pub(crate) async fn read_in_parts(
    backend: &dyn Backend,
    from: &Tensor,
    values: &mut Vec<f32>,
    mut take: impl FnMut(usize, &[f32]) -> Result<()>,
) -> Result<()> {
    for rows in parts((from.rows(), from.cols())) {
        let values = room(values, rows.len() * from.cols());
        backend.read(values, from, rows.start).await?;
        take(rows.start, values)?;
    }
    Ok(())
}

/// The reverse of [`read_into`]: hands `write` the values, in the order of a Hugging Face file.
pub(crate) async fn write_from(
    backend: &dyn Backend,
    from: &Tensor,
    parameter: &Parameter,
    [values, turned]: &mut Staging,
    mut write: impl FnMut(&[f32]) -> Result<()>,
) -> Result<()> {
    if parameter.layout != Layout::Transposed {
        return read_in_parts(backend, from, values, |_, values| write(values)).await;
    }
    let (values, turned) = (room(values, from.len()), room(turned, from.len()));
    backend.read(values, from, 0).await?;
    transpose(turned, values, parameter.shape)?;
    write(turned)
}

/// The values that a [`Staging`] needs for any of the parameters that train.
pub(crate) fn staging_lens(parameters: &ParameterList) -> [u64; 2] {
    let lens = parameters.iter().filter(|parameter| parameter.trainable).map(|parameter| match parameter.layout {
        Layout::Transposed => [parameter.count(); 2],
        _ => [parameter.count().min(PART.max(parameter.shape.1) as u64), 0],
    });
    lens.fold([0; 2], |most, lens| [most[0].max(lens[0]), most[1].max(lens[1])])
}
