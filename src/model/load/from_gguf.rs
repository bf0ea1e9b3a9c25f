//! A model from a GGUF file.

use super::FoundModel;
use super::gguf_tensors::GgufTensor;
use super::stored::{Stored, part_rows};
use crate::backend::{BLOCK, Backend, Number, Tensor};
use crate::error::{ensure, error};
use crate::files::Blob;
use crate::formats::config::Config;
use crate::formats::gguf::{self, GgufFile, ROPE_DIVISORS, TensorInfo};
use crate::model::architecture::HEAD;
use crate::model::parameters::{Layout, Parameter};
use crate::progress::ends;
use crate::{Result, Tokenizer};
use std::collections::BTreeSet;
use std::path::Path;
use tilegrad_native::{Kernel, internal as native};

pub(super) struct GgufWeights {
    pub file: GgufFile,
    config: Config,
}

impl FoundModel {
    pub(super) fn from_gguf(path: &Path, blob: Blob) -> Result<Self> {
        let (file, keys) = GgufFile::new(path, blob)?;
        let divisors = file.tensors.get(ROPE_DIVISORS).map(|tensor| read_divisors(&file, tensor)).transpose()?;
        let config = gguf::config_of(&file, &keys, divisors.as_deref())?;
        let mut found = Self::random(config.clone());
        let mut spare: BTreeSet<_> = file.tensors.keys().filter(|&name| name != ROPE_DIVISORS).collect();
        for parameter in &mut found.architecture.parameters.list {
            let GgufTensor { name, shape, .. } = GgufTensor::of(parameter, &config);
            let tensor = file.tensors.get(&name).ok_or_else(|| error!(Input, "the tensor `{name}` is missing"))?;
            ensure!(
                tensor.shape == shape,
                Input,
                "`{name}` has shape {:?} where its keys need {shape:?}",
                tensor.shape
            );
            if parameter.may_be_rounded() && parameter.shape.1.is_multiple_of(BLOCK) {
                parameter.own_number = tensor.number;
            }
            spare.remove(&name);
        }
        if let Some(name) = spare.first() {
            return Err(error!(Input, "its architecture has no place for the tensor `{}`", ends(name)));
        }
        found.base = Some(Stored::Gguf(Box::new(GgufWeights { file, config })));
        found.with_tokenizer(Tokenizer::from_gguf(&keys)?)
    }
}

fn read_divisors(file: &GgufFile, tensor: &TensorInfo) -> Result<Vec<f32>> {
    ensure!(
        tensor.number == Number::F32 && tensor.bytes <= 1 << 20,
        Input,
        "`{ROPE_DIVISORS}` is not a short list in F32"
    );
    let mut divisors = vec![0.0; tensor.bytes as usize / 4];
    file.read(tensor, 0, bytemuck::cast_slice_mut(&mut divisors)).map(|()| divisors)
}

impl GgufWeights {
    fn find(&self, parameter: &Parameter) -> (GgufTensor, &TensorInfo) {
        let wanted = GgufTensor::of(parameter, &self.config);
        // Adapters may part the head from the table, and have a copy of only one.
        let name = if parameter.name == HEAD && self.config.tied_head { "token_embd.weight" } else { &wanted.name };
        let tensor = &self.file.tensors[name];
        (wanted, tensor)
    }

    /// Blocks that stay in their type are copied, not rounded again.
    pub fn load(
        &self,
        backend: &dyn Backend,
        to: &mut Tensor,
        parameter: &Parameter,
        [bytes, values]: &mut [Vec<f32>; 2],
    ) -> Result<()> {
        let ((wanted, tensor), (rows, cols)) = (self.find(parameter), parameter.shape);
        let (number, part_rows) = (tensor.number, part_rows(parameter.shape).next_multiple_of(wanted.rows_together()));
        let row_bytes = number.bytes_of(cols as u64) as usize;
        for first in (0..rows).step_by(part_rows) {
            let count = part_rows.min(rows - first);
            bytes.resize(bytes.len().max((count * row_bytes).div_ceil(4)), 0.0);
            let bytes = &mut bytemuck::cast_slice_mut(bytes)[..count * row_bytes];
            self.file.read(tensor, first as u64 * row_bytes as u64, bytes)?;
            if parameter.layout != Layout::Vector {
                wanted.reorder(bytes, row_bytes, true);
            }
            if to.number() == number && number != Number::F32 {
                backend.write_encoded(to, first, bytes)?;
                continue;
            }
            values.resize(values.len().max(count * cols), 0.0);
            let values = &mut values[..count * cols];
            native::decode_bytes(Kernel::best(), number, values, bytes)?;
            if parameter.layout == Layout::Vector {
                wanted.reorder(values, 1, true);
                values.iter_mut().for_each(|value| *value -= wanted.offset);
            }
            backend.write(to, first, values)?;
        }
        Ok(())
    }

    /// Its first bytes, as many as fit in `to`.
    pub fn sample(&self, parameter: &Parameter, to: &mut [u8]) -> Result<()> {
        let (_, tensor) = self.find(parameter);
        let len = tensor.bytes.min(to.len() as u64) as usize;
        self.file.read(tensor, 0, &mut to[..len])
    }
}
