//! Causal attention in tiles, over the sequences of a ragged batch. Scores exist for one tile at a time, so memory
//! does not grow with a sequence.

mod backward;
mod decoding;
mod forward;
mod sequences;
mod tiles;

pub use backward::{attention_backward, attention_workspace};
pub use forward::attention;
pub use sequences::{Ragged, Sequence, Window};

use crate::Error;
use crate::dropout::Dropout;
use crate::error::{Result, same};
use std::ops::Range;

/// The sizes of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct AttentionShape {
    pub heads: usize,
    /// A divisor of `heads`: consecutive query heads share one head of keys and values.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies each score.
    pub scale: f32,
    pub window: Option<Window>,
    pub dropout: Option<WeightDropout>,
    /// Takes the queries one by one, which suits sequences that have one each. It sums in another order.
    pub decodes: bool,
}

/// Masks the weights, after the softmax. The mask is [sequences, heads, len, len], whatever the sequences' own lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct WeightDropout {
    pub mask: Dropout,
    pub len: usize,
    /// The place in the mask of the batch's first sequence.
    pub first_sequence: usize,
}

impl WeightDropout {
    /// The index in the mask of a query's weight for the first position.
    fn start(&self, sequence: usize, heads: usize, head: usize, position: usize) -> usize {
        let square = (self.first_sequence + sequence).wrapping_mul(heads).wrapping_add(head);
        square.wrapping_mul(self.len).wrapping_add(position).wrapping_mul(self.len)
    }
}

impl AttentionShape {
    /// The width of the queries, and of the output.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of the keys and values together.
    pub fn kv_width(&self) -> usize {
        2 * self.kv_heads * self.head_size
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.head_size..(head + 1) * self.head_size
    }

    fn check(&self, batch: Ragged, out: usize, log_sums: usize) -> Result<()> {
        if self.kv_heads == 0 || !self.heads.is_multiple_of(self.kv_heads) {
            return Err(Error::Unsupported("the number of heads must be a multiple of the number of key heads"));
        }
        if self.scale.is_nan() || self.scale <= 0.0 {
            return Err(Error::Unsupported("the scale of attention's scores must be above zero"));
        }
        if self.window.is_some_and(|window| window.keys() == 0) {
            return Err(Error::Unsupported("a window must hold a query's own key"));
        }
        if self.decodes && self.dropout.is_some() {
            return Err(Error::Unsupported("decoding has no dropout"));
        }
        same("the length of attention's output", out, batch.queries() * self.query_width())?;
        same("the number of attention's log-sums", log_sums, batch.queries() * self.heads)
    }
}
