//! The list of named tensors that is all the optimiser and the file formats see of a model.

use super::WeightType;
use crate::Result;
use crate::backend::{Backend, Memory, Number, Output, Role, Shape, Tensor};
use crate::formats::peft::{self, Lora};
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use tilegrad_native::{Kernel, MatRef, internal as native};

/// A place in the list.
#[derive(Clone, Copy)]
pub(crate) struct ParameterId(pub(super) usize);

/// How a parameter starts, when training from scratch.
#[derive(Clone, Copy)]
pub(crate) enum Init {
    Constant(f32),
    /// Normal, with this deviation.
    Normal(f32),
    /// Evenly between this and its negative.
    Uniform(f32),
}

/// How a parameter's shape on the device relates to its shape in a Hugging Face file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// One row here, one dimension there.
    Vector,
    Matrix,
    /// A matrix that is an embedding, or the head.
    Table,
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
    pub number: Number,
    /// The type that it keeps while it is frozen, unless another is asked for: a GGUF file's, or else f32.
    pub own_number: Number,
    /// A frozen parameter gets no gradient and no optimiser state.
    pub trainable: bool,
    /// Whether it is one of the base's that the adapters have their own copy of.
    pub is_saved: bool,
}

impl Parameter {
    pub fn count(&self) -> u64 {
        self.shape.0 as u64 * self.shape.1 as u64
    }

    pub fn role(&self) -> Role {
        if self.trainable || self.number != Number::F32 { Role::Parameter } else { Role::Frozen }
    }

    pub fn is_adapter(&self) -> bool {
        self.name.starts_with(peft::PREFIX)
    }

    /// Whether a file of adapters has it or, if not `adapters`, a whole model's.
    pub fn is_in_file(&self, adapters: bool) -> bool {
        self.is_saved || self.is_adapter() == adapters
    }

    pub fn name_in_file(&self, adapters: bool) -> String {
        format!("{}{}", if adapters && self.is_saved { peft::PREFIX } else { "" }, self.name)
    }

    pub(super) fn may_be_rounded(&self) -> bool {
        self.layout != Layout::Vector && !self.is_adapter() && !self.name.ends_with("wpe.weight")
    }

    /// Whether products take it as integers, in int8.
    pub fn is_rounded_in_int8(&self) -> bool {
        self.may_be_rounded() && !self.trainable && !self.is_saved
    }

    pub fn file_shape(&self) -> Vec<usize> {
        let (rows, cols) = self.shape;
        match self.layout {
            Layout::Vector => vec![cols],
            Layout::Matrix | Layout::Table => vec![rows, cols],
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
        let mut values = vec![0.0; self.shape.0 * self.shape.1];
        values.par_chunks_mut(1 << 16).enumerate().for_each(|(index, values)| {
            let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(crate::mix(&[seed, index as u64]));
            values.fill_with(|| match self.init {
                Init::Constant(value) => value,
                Init::Normal(deviation) => deviation * random.sample::<f32, _>(rand_distr::StandardNormal),
                Init::Uniform(bound) => bound * (2.0 * random.random::<f32>() - 1.0),
            });
        });
        values
    }
}

pub(super) fn transpose(to: &mut [f32], values: &[f32], (rows, cols): Shape) -> Result<()> {
    Ok(native::decode(Kernel::best(), to, MatRef::new(values, rows, cols)?.t())?)
}

pub(super) fn transposed(values: &[f32], shape: Shape) -> Result<Vec<f32>> {
    let mut result = vec![0.0; values.len()];
    transpose(&mut result, values, shape).map(|()| result)
}

pub(super) fn encoded(number: Number, values: &[f32]) -> Result<Vec<u8>> {
    let mut bytes = vec![0; number.bytes_of(values.len() as u64) as usize];
    native::encode(Kernel::best(), number, &mut bytes, values)?;
    Ok(bytes)
}

#[derive(Clone)]
pub(crate) struct ParameterList {
    pub(super) list: Vec<Parameter>,
    /// With adapters, all that their file lacks is frozen.
    pub lora: Option<Lora>,
    /// The number of layers that have one.
    pub(super) adapters: usize,
    /// How the matrices are stored.
    pub weights: WeightType,
}

impl ParameterList {
    pub fn new(lora: Option<Lora>) -> Self {
        Self { list: Vec::new(), lora, adapters: 0, weights: WeightType::F32 }
    }

    pub fn add(&mut self, name: String, shape: Shape, layout: Layout, init: Init) -> ParameterId {
        let is_saved = self.lora.as_ref().is_some_and(|lora| lora.saved.contains(&name));
        let trainable = self.lora.is_none() || is_saved || name.starts_with(peft::PREFIX);
        self.list.push(Parameter {
            name,
            shape,
            layout,
            init,
            number: Number::F32,
            own_number: Number::F32,
            trainable,
            is_saved,
        });
        ParameterId(self.list.len() - 1)
    }

    /// The names of the layers that could be adapted.
    pub fn linear_layers(&self) -> Vec<&str> {
        let matrices = self.iter().filter(|parameter| matches!(parameter.layout, Layout::Matrix | Layout::Transposed));
        matrices
            .filter(|parameter| !parameter.is_adapter())
            .filter_map(|parameter| parameter.name.strip_suffix(".weight"))
            .collect()
    }

    /// The place of the first that trains.
    pub fn lowest_trained(&self) -> usize {
        self.iter().position(|parameter| parameter.trainable).unwrap_or(self.len())
    }

    pub fn trainable_count(&self) -> u64 {
        self.iter().filter(|parameter| parameter.trainable).map(Parameter::count).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|parameter| parameter.number.bytes_of(parameter.count())).fold(0, u64::saturating_add)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.iter().position(|parameter| parameter.name == name)
    }

    pub fn count(&self) -> u64 {
        self.iter().map(Parameter::count).sum()
    }

    /// A zeroed tensor for each parameter. The trainable ones are a group, laid out as their gradients will be.
    pub fn allocate(&self, memory: &mut Memory) -> Result<Weights> {
        let mut tensors = self.allocate_trainable(memory)?;
        for number in [Number::F32, Number::F16, Number::Bf16].into_iter().chain(Number::BLOCKED) {
            let frozen =
                self.allocate_some(memory, number, |parameter| !parameter.trainable && parameter.number == number)?;
            tensors = tensors.into_iter().zip(frozen).map(|(earlier, frozen)| earlier.or(frozen)).collect();
        }
        Ok(Weights(tensors.into_iter().flatten().collect()))
    }

    /// A zeroed tensor for each trainable parameter, in its place in the list.
    pub fn allocate_trainable(&self, memory: &mut Memory) -> Result<Vec<Option<Tensor>>> {
        self.allocate_some(memory, Number::F32, |parameter| parameter.trainable)
    }

    fn allocate_some(
        &self,
        memory: &mut Memory,
        number: Number,
        wanted: impl Fn(&Parameter) -> bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let role = self.iter().find(|parameter| wanted(parameter)).map_or(Role::Parameter, Parameter::role);
        let shapes: Vec<_> =
            self.iter().filter(|parameter| wanted(parameter)).map(|parameter| parameter.shape).collect();
        let mut tensors = memory.group(&shapes, number, role)?.into_iter();
        Ok(self.iter().map(|parameter| if wanted(parameter) { tensors.next() } else { None }).collect())
    }
}

impl std::ops::Deref for ParameterList {
    type Target = [Parameter];
    fn deref(&self) -> &[Parameter] {
        &self.list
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
    /// The place of the first parameter that trains.
    pub(super) lowest: usize,
}

/// Takes gradients while the backward pass is still computing those further down.
pub(crate) trait GradientSink {
    /// The gradients from place `first` in the list on are complete.
    fn take_from(&mut self, backend: &dyn Backend, gradients: &Gradients, first: usize) -> Result<()>;
}

impl Gradients {
    pub fn new(memory: &mut Memory, parameters: &ParameterList) -> Result<Self> {
        Ok(Self {
            tensors: parameters.allocate_trainable(memory)?,
            written: vec![false; parameters.len()],
            lowest: parameters.lowest_trained(),
        })
    }

    pub fn start_step(&mut self) {
        self.written.fill(false);
    }

    /// Each is `None` if its parameter is absent or frozen.
    pub fn of_each<const N: usize>(&mut self, ids: [Option<ParameterId>; N]) -> [Option<Output<'_>>; N] {
        let places = ids.map(|id| Some(id?.0));
        let mut written = pick(&mut self.written, places).into_iter();
        pick(&mut self.tensors, places).map(|tensor| {
            let accumulate = std::mem::replace(written.next()??, true);
            Some(Output { tensor: tensor?.as_mut()?, accumulate })
        })
    }
}

/// The items at those of the `places` that are given, which differ.
pub(super) fn pick<T, const N: usize>(items: &mut [T], places: [Option<usize>; N]) -> [Option<&mut T>; N] {
    let (given, mut picked) = (places.iter().flatten(), [const { None }; N]);
    let (Some(&first), Some(&last)) = (given.clone().min(), given.max()) else { return picked };
    for (place, item) in (first..).zip(&mut items[first..=last]) {
        if let Some(slot) = places.iter().position(|&wanted| wanted == Some(place)) {
            picked[slot] = Some(item);
        }
    }
    picked
}
