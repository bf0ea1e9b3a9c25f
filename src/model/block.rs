//! What an architecture provides: one block, forward and backward, and its buffers.

use super::batch::Capacity;
use super::context::Context;
use super::parameters::ParameterId;
use crate::Result;
use crate::backend::{Memory, Tensor};

/// The blocks of one architecture. Each takes N rows and passes on M: all of them, or in the last block the
/// context's selection.
pub(super) trait Blocks: Clone + Send + Sync + 'static {
    /// What a block computes on the way, and its backward pass reads.
    type Activations: Activations;
    /// What every block may overwrite.
    type Scratch: Send + Sync;

    fn activations(&self, memory: &mut Memory, rows: usize) -> Result<Self::Activations>;
    fn scratch(&self, memory: &mut Memory, capacity: Capacity) -> Result<Self::Scratch>;

    /// A block's parameters lie together in the list, in the order of its forward pass. These are its first, and its
    /// first after attention.
    fn landmarks(&self, layer: usize) -> [ParameterId; 2];

    /// With no `out` [M, C], this only fills the activations again.
    fn forward(
        &self,
        cx: &mut Context,
        turn: Turn<Self>,
        out: Option<&mut Tensor>,
        cache: Option<&mut Tensor>,
    ) -> Result<()>;

    /// Turns `d_stream` from the gradient of the block's output into that of its input. It stops short of that where
    /// nothing further down trains.
    fn backward(&self, cx: &mut Context, turn: Turn<Self>, d_stream: &mut Tensor) -> Result<()>;
}

pub(super) trait Activations: Send + Sync {
    /// Each tensor, and whether bf16 holds it well enough: that is, whether it only feeds products or an activation.
    fn each(&mut self) -> impl Iterator<Item = (&mut Tensor, bool)>;
}

/// One block's turn: its input `x` [N, C], and its buffers.
pub(super) struct Turn<'a, B: Blocks> {
    pub x: &'a Tensor,
    pub a: &'a mut B::Activations,
    pub s: &'a mut B::Scratch,
}
