//! What every layer is given: the device, the parameters, and the batch on its way through.

use super::batch::DeviceBatch;
use super::parameters::{Gradients, ParameterId, Weights};
use crate::Result;
use crate::backend::{Backend, Dropout, Ids, Lookup, Output, Tensor};

/// A model's weights, and the back end to compute with: its device's own, or that in another precision.
#[derive(Clone, Copy)]
pub(crate) struct Compute<'a> {
    pub backend: &'a dyn Backend,
    pub weights: &'a Weights,
}

/// The places where dropout acts.
#[derive(Clone, Copy)]
pub(super) enum Site {
    Embedding,
    AttentionWeights,
    AttentionBranch,
    MlpBranch,
}

/// The most linear layers that take one input, and so run together.
pub(super) const MOST_TOGETHER: usize = 3;

/// What passes between the two halves of the adapters: [N, rank] each.
pub(super) struct LowRank {
    /// One for each adapter, which its backward pass reads; without a backward pass, only for those that run together.
    pub values: Vec<Tensor>,
    /// For those that run together.
    pub gradients: Vec<Tensor>,
}

pub(super) struct Context<'a> {
    pub backend: &'a dyn Backend,
    pub weights: &'a Weights,
    /// In a backward pass.
    pub gradients: Option<&'a mut Gradients>,
    /// Whether there may be a backward pass.
    pub trains: bool,
    pub low_rank: &'a mut LowRank,
    pub batch: &'a DeviceBatch,
    /// The block whose turn it is.
    pub layer: usize,
    /// In the last block, the rows that ask in attention and go on from there, unless all do. No others reach the head.
    pub selection: Option<&'a Ids>,
}

impl Context<'_> {
    /// The number of rows that the block is given.
    pub fn input_rows(&self) -> usize {
        self.batch.tokens.len()
    }

    /// The number that it passes on.
    pub fn output_rows(&self) -> usize {
        self.selection.map_or(self.input_rows(), Ids::len)
    }

    /// The selected rows of `x`, copied to `spare`; or, with no selection, `x` itself.
    pub fn select<'t>(&self, spare: &'t mut Tensor, x: &'t Tensor) -> Result<&'t Tensor> {
        let Some(rows) = self.selection else { return Ok(x) };
        self.backend.embedding(Output::overwrite(spare.with_rows(rows.len())), x, Lookup::of(rows))?;
        Ok(spare)
    }

    /// The backward pass of `select`, in place: each row goes back to where it was, and the others are zero.
    pub fn deselect(&self, spare: &mut Tensor, gradient: &mut Tensor) -> Result<()> {
        let Some(rows) = self.selection else { return Ok(()) };
        self.backend.copy(spare.with_rows(rows.len()), gradient)?;
        self.backend.embedding_backward(
            Output::overwrite(gradient.with_rows(self.input_rows())),
            spare,
            Lookup::of(rows),
        )
    }

    /// The mask at one site of this block: the same each time it is asked for in this batch.
    pub fn mask(&self, site: Site) -> Option<Dropout> {
        let key = |seed| crate::mix(&[seed, self.layer as u64, site as u64]) as u32;
        self.batch.dropout.map(|masks| Dropout::new(masks.rate, key(masks.seed)))
    }

    /// Applies a mask to the rows that the block passes on, then adds any residual.
    pub fn dropout(&self, values: &mut Tensor, mask: Dropout, residual: Option<&Tensor>) -> Result<()> {
        let mask_rows = if self.selection.is_some() { &self.batch.target_mask_rows } else { &self.batch.mask_rows };
        self.backend.dropout(values, mask, mask_rows, residual)
    }

    /// `gradient` itself or, under dropout, its masked copy in `spare`.
    pub fn masked<'t>(&self, spare: &'t mut Tensor, gradient: &'t Tensor, site: Site) -> Result<&'t Tensor> {
        let Some(mask) = self.mask(site) else { return Ok(gradient) };
        self.backend.copy(spare.with_rows(gradient.rows()), gradient)?;
        self.dropout(spare, mask, None)?;
        Ok(spare)
    }

    /// Whether any parameter before this one in the list trains, so that the backward pass must go on.
    pub fn trains_before(&self, id: ParameterId) -> bool {
        self.gradients.as_ref().is_some_and(|gradients| gradients.lowest < id.0)
    }

    /// As [`Gradients::of_each`], in a backward pass.
    pub fn gradients<const N: usize>(&mut self, ids: [Option<ParameterId>; N]) -> [Option<Output<'_>>; N] {
        self.gradients.as_mut().expect("this is a backward pass").of_each(ids)
    }
}
