//! What the trainer and the generator ask of an architecture.

use super::parameters::{Gradients, Weights};
use crate::Result;
use crate::backend::{Backend, Dropout, Ids, Tensor};

/// What a network's buffers are planned for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Forward and backward. With `recompute`, only each block's input is kept, and the block runs twice.
    Train { recompute: bool },
    /// Forward only.
    Evaluate,
    /// Forward only, on one sequence whose keys and values are cached for up to `positions`.
    Generate { positions: usize },
}

/// One batch on its way through a network.
pub(crate) struct Context<'a> {
    pub backend: &'a dyn Backend,
    pub weights: &'a Weights,
    /// [batch × len] each.
    pub tokens: &'a Ids,
    pub positions: &'a Ids,
    pub batch: usize,
    pub len: usize,
    /// Positions already in the key-value cache.
    pub past: usize,
    /// The rate, and a seed for this batch.
    pub dropout: Option<(f64, u64)>,
}

impl Context<'_> {
    /// The mask at one `site` of one layer: the same each time it is asked for in this batch.
    pub fn mask(&self, layer: usize, site: u64) -> Option<Dropout> {
        self.dropout.map(|(rate, seed)| Dropout::new(rate, crate::mix(&[seed, layer as u64, site]) as u32))
    }
}

/// An architecture with its activations: everything between the token ids and the output head.
pub(crate) trait Network: Send + Sync {
    /// Takes at most as many tokens as were planned.
    fn forward(&mut self, cx: &Context) -> Result<()>;

    /// [N, C]: the input of the output head.
    fn hidden(&self) -> &Tensor;

    /// Follows a `forward` on the same context, when planned for training.
    fn backward(&mut self, cx: &Context, gradients: &mut Gradients, d_hidden: &Tensor) -> Result<()>;
}
