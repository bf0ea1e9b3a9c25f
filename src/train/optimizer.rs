//! The optimiser: which `Rule` moves each parameter, the state that those keep on the device, and the gradient's norm.

use super::{OptimizerKind, TrainOptions};
use crate::Result;
use crate::backend::{AdamW, Backend, Memory, Muon, Number, PackedMoments, Role, Shape, Tensor, Trained};
use crate::model::parameters::{Gradients, Layout, Parameter, ParameterList, Weights};

/// One way to move a parameter by its gradient.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    AdamW,
    AdamW8,
    Muon,
}

/// One of the things that a rule keeps for each of its parameters.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    /// In a checkpoint.
    pub name: &'static str,
    /// Whether it is [`PackedMoments`]. Otherwise it is shaped as its parameter.
    pub is_packed: bool,
}

impl Rule {
    const ALL: [Self; 3] = [Self::AdamW, Self::AdamW8, Self::Muon];

    /// Vectors are too small to be worth packing, and Muon is for the blocks' matrices.
    fn of(kind: OptimizerKind, parameter: &Parameter) -> Option<Self> {
        parameter.trainable.then_some(match (kind, parameter.layout) {
            (OptimizerKind::AdamW, _) | (_, Layout::Vector) | (OptimizerKind::Muon, Layout::Table) => Self::AdamW,
            (OptimizerKind::AdamW8, _) => Self::AdamW8,
            (OptimizerKind::Muon, _) => Self::Muon,
        })
    }

    fn keeps(self) -> &'static [Kept] {
        match self {
            Self::AdamW => {
                &[Kept { name: "first_moment", is_packed: false }, Kept { name: "second_moment", is_packed: false }]
            }
            Self::AdamW8 => &[Kept { name: "packed_moments", is_packed: true }],
            Self::Muon => &[Kept { name: "momentum", is_packed: false }],
        }
    }
}

impl Kept {
    fn shape(self, (rows, cols): Shape) -> Shape {
        (rows, if self.is_packed { PackedMoments::row_words(cols) } else { cols })
    }
}

/// The bytes of the state.
pub(super) fn state_bytes(kind: OptimizerKind, parameters: &ParameterList) -> u64 {
    let kept = |parameter| Rule::of(kind, parameter).map_or(&[][..], Rule::keeps);
    let shapes = parameters.iter().flat_map(|parameter| kept(parameter).iter().map(|kept| kept.shape(parameter.shape)));
    shapes.map(|(rows, cols)| 4 * rows as u64 * cols as u64).fold(0, u64::saturating_add)
}

/// The floating-point operations of an update's products.
pub(super) fn update_flop(kind: OptimizerKind, parameters: &ParameterList) -> f64 {
    let matrices = parameters.iter().filter(|parameter| Rule::of(kind, parameter) == Some(Rule::Muon));
    matrices.map(|matrix| Muon::flop(matrix.shape)).sum()
}

/// One of [`Rule::keeps`], with a tensor in the place of each of the rule's parameters.
struct State(Kept, Vec<Option<Tensor>>);

pub(super) struct Optimizer {
    /// Those that have a parameter.
    rules: Vec<(Rule, Vec<State>)>,
    /// Empty unless Muon has a parameter.
    muon_workspace: Vec<Tensor>,
    /// [1, 1].
    squared_norm: Tensor,
}

/// What differs from one update to the next.
#[derive(Clone, Copy)]
pub(super) struct Update {
    /// Counted from 1.
    pub step: u64,
    pub learning_rate: f64,
    /// Multiplies the gradient first.
    pub gradient_scale: f64,
}

impl Optimizer {
    pub fn new(memory: &mut Memory, kind: OptimizerKind, parameters: &ParameterList) -> Result<Self> {
        let takes = |rule| move |parameter: &Parameter| Rule::of(kind, parameter) == Some(rule);
        let shapes =
            |rule| parameters.iter().filter(move |parameter| takes(rule)(parameter)).map(|parameter| parameter.shape);
        let mut rules = Vec::from_iter(
            Rule::ALL.into_iter().filter(|&rule| shapes(rule).count() > 0).map(|rule| (rule, Vec::new())),
        );
        for &mut (rule, ref mut states) in &mut rules {
            for &kept in rule.keeps() {
                let shapes: Vec<_> = shapes(rule).map(|shape| kept.shape(shape)).collect();
                let mut tensors = memory.group(&shapes, Number::F32, Role::Parameter)?.into_iter();
                let in_place = |parameter| if takes(rule)(parameter) { tensors.next() } else { None };
                states.push(State(kept, parameters.iter().map(in_place).collect()));
            }
        }
        let matrices: Vec<_> = shapes(Rule::Muon).collect();
        let workspace = if matrices.is_empty() { Vec::new() } else { memory.backend.muon_workspace(&matrices) };
        let muon_workspace =
            workspace.into_iter().map(|(rows, cols)| memory.tensor(rows, cols)).collect::<Result<_>>()?;
        Ok(Self { rules, muon_workspace, squared_norm: memory.tensor(1, 1)? })
    }

    /// Each tensor that lasts from step to step, with the place of its parameter.
    pub fn state(&self) -> impl Iterator<Item = (Kept, usize, &Tensor)> {
        self.rules.iter().flat_map(|(_, states)| states).flat_map(|State(kept, tensors)| {
            tensors.iter().enumerate().filter_map(|(place, tensor)| Some((*kept, place, tensor.as_ref()?)))
        })
    }

    pub fn state_mut(&mut self) -> impl Iterator<Item = (Kept, usize, &mut Tensor)> {
        self.rules.iter_mut().flat_map(|(_, states)| states).flat_map(|State(kept, tensors)| {
            tensors.iter_mut().enumerate().filter_map(|(place, tensor)| Some((*kept, place, tensor.as_mut()?)))
        })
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
        options: &TrainOptions,
        Update { step, learning_rate, gradient_scale }: Update,
    ) -> Result<()> {
        let &TrainOptions { beta1, beta2, weight_decay, momentum, .. } = options;
        let adamw = AdamW { step, learning_rate, beta1, beta2, epsilon: 1e-8, weight_decay, gradient_scale };
        let muon = Muon { learning_rate, momentum: momentum.unwrap_or_default(), weight_decay, gradient_scale };
        backend.enqueue(&mut || {
            self.rules.iter_mut().try_for_each(|(rule, states)| match rule {
                Rule::AdamW => backend.adamw(&mut trained(parameters, weights, gradients, states), &adamw),
                Rule::AdamW8 => backend.adamw8(&mut trained(parameters, weights, gradients, states), &adamw),
                Rule::Muon => {
                    backend.muon(&mut trained(parameters, weights, gradients, states), &mut self.muon_workspace, &muon)
                }
            })
        })
    }
}

/// The parameters that have a tensor in each of a rule's N `states`.
fn trained<'a, const N: usize>(
    parameters: &'a ParameterList,
    weights: &'a mut Weights,
    gradients: &'a Gradients,
    states: &'a mut [State],
) -> impl Iterator<Item = Trained<'a, N>> + Send {
    let states: &mut [State; N] = states.try_into().expect("the rule keeps so many");
    let mut states = states.each_mut().map(|State(_, tensors)| tensors.iter_mut());
    parameters.iter().zip(&mut weights.0).zip(&gradients.tensors).filter_map(move |((parameter, values), gradient)| {
        let state = states.each_mut().map(|tensors| tensors.next()?.as_mut());
        let state = state.iter().all(Option::is_some).then(|| state.map(|tensor| tensor.expect("all are there")))?;
        Some(Trained { values, gradient: gradient.as_ref()?, state, decays: parameter.layout != Layout::Vector })
    })
}
