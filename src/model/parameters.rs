//! The list of named tensors that is all the optimiser and the file formats see of a model.

use crate::Result;
use crate::backend::{Backend, Memory, Output, Shape, Tensor};
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

/// A place in the list.
#[derive(Clone, Copy)]
pub(crate) struct ParameterId(usize);

/// How a parameter starts, when training from scratch.
#[derive(Clone, Copy)]
pub(crate) enum Init {
    Constant(f32),
    /// Normal, with this deviation.
    Normal(f32),
}

/// How a parameter's shape on the device relates to its shape in a Hugging Face file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// One row here, one dimension there.
    Vector,
    Matrix,
    /// [out, in] here, as every matrix is, but [in, out] there: GPT-2's Conv1D.
    Transposed,
}

#[derive(Clone)]
pub(crate) struct Parameter {
    /// As in the Hugging Face file.
    pub name: String,
    pub shape: Shape,
    pub layout: Layout,
    pub init: Init,
    /// A frozen parameter gets no gradient and no optimiser state.
    pub trainable: bool,
}

impl Parameter {
    pub fn count(&self) -> u64 {
        self.shape.0 as u64 * self.shape.1 as u64
    }

    pub fn file_shape(&self) -> Vec<usize> {
        let (rows, cols) = self.shape;
        match self.layout {
            Layout::Vector => vec![cols],
            Layout::Matrix => vec![rows, cols],
            Layout::Transposed => vec![cols, rows],
        }
    }

    /// Reads this parameter, or anything shaped like it, in the order that a Hugging Face file has.
    pub async fn read_as_in_file(&self, backend: &dyn Backend, tensor: &Tensor) -> Result<Vec<f32>> {
        let values = backend.read_all(tensor).await?;
        if self.layout == Layout::Transposed { transposed(&values, self.shape) } else { Ok(values) }
    }

    /// Starting values that depend on `seed` alone, not on the device or the threads.
    pub fn initial_values(&self, seed: u64) -> Vec<f32> {
        match self.init {
            Init::Constant(value) => vec![value; self.shape.0 * self.shape.1],
            Init::Normal(deviation) => {
                let mut values = vec![0.0; self.shape.0 * self.shape.1];
                values.par_chunks_mut(1 << 16).enumerate().for_each(|(index, values)| {
                    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(crate::mix(&[seed, index as u64]));
                    values.fill_with(|| deviation * random.sample::<f32, _>(rand_distr::StandardNormal));
                });
                values
            }
        }
    }
}

pub(crate) fn transposed(values: &[f32], (rows, cols): Shape) -> Result<Vec<f32>> {
    use tilegrad_native::{Kernel, MatRef, internal::copy_as_f32};
    let mut result = vec![0.0; values.len()];
    copy_as_f32(Kernel::best(), &mut result, MatRef::new(values, rows, cols)?.t())?;
    Ok(result)
}

#[derive(Default)]
pub(crate) struct ParameterList(Vec<Parameter>);

impl ParameterList {
    pub fn add(&mut self, name: String, shape: Shape, layout: Layout, init: Init) -> ParameterId {
        self.0.push(Parameter { name, shape, layout, init, trainable: true });
        ParameterId(self.0.len() - 1)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|parameter| parameter.name == name)
    }

    pub fn count(&self) -> u64 {
        self.iter().map(Parameter::count).sum()
    }

    /// A zeroed tensor for each parameter.
    pub fn allocate(&self, memory: &mut Memory) -> Result<Weights> {
        memory.group(&self.iter().map(|parameter| parameter.shape).collect::<Vec<_>>()).map(Weights)
    }

    /// A zeroed tensor for each trainable parameter, in its place in the list.
    pub fn allocate_trainable(&self, memory: &mut Memory) -> Result<Vec<Option<Tensor>>> {
        let shapes: Vec<_> =
            self.iter().filter(|parameter| parameter.trainable).map(|parameter| parameter.shape).collect();
        let mut tensors = memory.group(&shapes)?.into_iter();
        Ok(self.iter().map(|parameter| if parameter.trainable { tensors.next() } else { None }).collect())
    }
}

impl std::ops::Deref for ParameterList {
    type Target = [Parameter];
    fn deref(&self) -> &[Parameter] {
        &self.0
    }
}

/// The parameters' values.
pub(crate) struct Weights(pub Vec<Tensor>);

impl std::ops::Index<ParameterId> for Weights {
    type Output = Tensor;
    fn index(&self, id: ParameterId) -> &Tensor {
        &self.0[id.0]
    }
}

/// The gradients of the trainable parameters. In each step the first write to one overwrites it, and later writes add.
pub(crate) struct Gradients {
    pub tensors: Vec<Option<Tensor>>,
    written: Vec<bool>,
}

impl Gradients {
    pub fn new(memory: &mut Memory, parameters: &ParameterList) -> Result<Self> {
        Ok(Self { tensors: parameters.allocate_trainable(memory)?, written: vec![false; parameters.len()] })
    }

    pub fn start_step(&mut self) {
        self.written.fill(false);
    }

    /// `None` if the parameter is frozen.
    pub fn of(&mut self, id: ParameterId) -> Option<Output<'_>> {
        let accumulate = std::mem::replace(&mut self.written[id.0], true);
        Some(Output { tensor: self.tensors[id.0].as_mut()?, accumulate })
    }
}
