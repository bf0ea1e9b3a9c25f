//! Dropout whose mask is a hash of each value's index, so the backward pass recomputes it and stores nothing.

use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::{Region, rows_per_piece};
use crate::simd::vectorize;
use rayon::prelude::*;

/// One mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// Tells this mask from every other.
    pub key: u32,
    /// A value is dropped if its hash is below this.
    pub threshold: u32,
    /// Multiplies the values that stay.
    pub scale: f32,
}

impl Dropout {
    /// Drops a share `rate` of the values, which must be below 1.
    pub fn new(rate: f64, key: u32) -> Self {
        Self { key, threshold: (rate * 2f64.powi(32)) as u32, scale: (1.0 / (1.0 - rate)) as f32 }
    }

    /// 0 or `scale`. The hash is MurmurHash3's finaliser.
    #[inline(always)]
    pub fn factor(&self, index: u32) -> f32 {
        let mut hash = index.wrapping_mul(0x9e37_79b9) ^ self.key;
        hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        if hash ^ hash >> 16 < self.threshold { 0.0 } else { self.scale }
    }

    /// Masks `values`, whose indices count from `first` in steps of `stride`, and wrap at 2^32.
    pub(crate) fn apply(&self, kernel: Kernel, values: &mut [f32], first: usize, stride: usize) {
        vectorize!(kernel, |_s| for (i, value) in values.iter_mut().enumerate() {
            *value *= self.factor((first as u32).wrapping_add((i as u32).wrapping_mul(stride as u32)));
        });
    }
}

/// Masks each row of `values` with the row of the mask that `mask_rows` names, then adds any `residual`.
/// This is also its own backward pass.
pub fn dropout(
    kernel: Kernel,
    mask: Dropout,
    mask_rows: &[u32],
    values: &mut [f32],
    residual: Option<&[f32]>,
) -> Result<()> {
    let width = values.len().checked_div(mask_rows.len()).unwrap_or(0);
    same("the length of dropout's rows", values.len(), mask_rows.len() * width)?;
    same("the length of the residual", residual.map_or(values.len(), <[f32]>::len), values.len())?;
    let _region = Region::of(mask_rows.len().div_ceil(rows_per_piece(width)));
    values.par_chunks_mut(width.max(1)).enumerate().with_min_len(rows_per_piece(width)).for_each(|(row, values)| {
        mask.apply(kernel, values, (mask_rows[row] as usize).wrapping_mul(width), 1);
        let residual = residual.map_or(&[][..], |residual| &residual[row * width..]);
        vectorize!(kernel, |_s| for (value, addend) in values.iter_mut().zip(residual) {
            *value += addend;
        });
    });
    Ok(())
}
