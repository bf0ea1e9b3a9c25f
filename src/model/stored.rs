//! Weights in files: matched against the parameter list before any memory is given to them.

use super::parameters::{Layout, Parameter, ParameterList, transposed};
use crate::Result;
use crate::backend::{Backend, Tensor};
use crate::error::{ensure, error};
use crate::formats::tensor_file::TensorFile;
use crate::formats::{checkpoint, llmc};
use std::collections::HashMap;
use std::path::PathBuf;

/// Values read at a time, where a tensor can be read in parts.
const PART: usize = 1 << 20;

pub(super) enum Stored {
    /// For each parameter, its file and its name there.
    Safetensors(Vec<TensorFile>, HashMap<String, (usize, String)>),
    Llmc(llmc::ModelFile),
}

/// Older files store attention's masks beside the weights. The dot matters: `c_attn.bias` is a weight.
fn is_mask(name: &str) -> bool {
    name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")
}

impl Stored {
    pub fn open_safetensors(paths: &[PathBuf], parameters: &ParameterList) -> Result<Self> {
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;
        let mut places = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            checkpoint::verify(file)?;
            for name in file
                .header
                .offset_keys()
                .into_iter()
                .filter(|name| !is_mask(name) && !name.starts_with(checkpoint::PREFIX))
            {
                let prefixed = name.starts_with("transformer.") || name == "lm_head.weight";
                places.insert(if prefixed { name.clone() } else { format!("transformer.{name}") }, (index, name));
            }
        }
        // A tied table may be stored under either of its names, or both.
        if parameters.position("lm_head.weight").is_none()
            && let Some(head) = places.remove("lm_head.weight")
        {
            let table = places.entry("transformer.wte.weight".to_owned()).or_insert_with(|| head.clone());
            ensure!(
                same_start(&files, &head, table)?,
                Input,
                "config.json ties the head to the embedding, but `lm_head.weight` differs from it; set `tie_word_embeddings` to false"
            );
        }
        let mismatch =
            |what: String| error!(Input, "the weights in {} do not match config.json: {what}", paths[0].display());
        for parameter in parameters.iter() {
            let (file, name) =
                places.get(&parameter.name).ok_or_else(|| mismatch(format!("`{}` is missing", parameter.name)))?;
            check_shape(&files[*file], name, parameter).map_err(|cause| mismatch(cause.to_string()))?;
        }
        match places.iter().filter(|(name, _)| parameters.position(name).is_none()).map(|(_, (_, name))| name).min() {
            Some(name) => Err(mismatch(format!("it has no place for `{name}`"))),
            None => Ok(Self::Safetensors(files, places)),
        }
    }

    pub fn load(&self, backend: &dyn Backend, to: &mut Tensor, parameter: &Parameter) -> Result<()> {
        match self {
            Self::Safetensors(files, places) => {
                let (file, name) = &places[&parameter.name];
                read_into(backend, to, parameter, &files[*file], name)
            }
            Self::Llmc(file) => load_in_parts(backend, to, |first, values| file.read(&parameter.name, first, values)),
        }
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

/// Fills `to` from the tensor `name`, which is shaped as `parameter` is in a Hugging Face file.
pub(crate) fn read_into(
    backend: &dyn Backend,
    to: &mut Tensor,
    parameter: &Parameter,
    file: &TensorFile,
    name: &str,
) -> Result<()> {
    check_shape(file, name, parameter)?;
    if parameter.layout != Layout::Transposed {
        return load_in_parts(backend, to, |first, values| file.read(name, first, values));
    }
    let mut values = vec![0.0; to.len()];
    file.read(name, 0, &mut values)?;
    backend.write(to, 0, &transposed(&values, (to.cols(), to.rows()))?)
}

fn load_in_parts(backend: &dyn Backend, to: &mut Tensor, read: impl Fn(usize, &mut [f32]) -> Result<()>) -> Result<()> {
    let (rows, cols) = (to.rows(), to.cols());
    let part_rows = (PART / cols).clamp(1, rows);
    let mut values = vec![0.0; part_rows * cols];
    for first in (0..rows).step_by(part_rows) {
        let values = &mut values[..part_rows.min(rows - first) * cols];
        read(first * cols, values)?;
        backend.write(to, first, values)?;
    }
    Ok(())
}
