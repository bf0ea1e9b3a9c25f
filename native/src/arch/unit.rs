//! What AMX and SME share: a 32 × 32 tile that is always computed whole, from padded panels.

use super::neon::Neon;
use crate::matmul::integer::Signs;
use crate::matmul::micro::{Micro, Tile, store_tile};
use crate::numbers::Number;
use std::mem::MaybeUninit;

pub(super) const SIDE: usize = 32;

/// The units read from the cluster's second-level cache, which is megabytes, so blocks are large.
pub(super) const fn micro(input: Number, group: usize, run: unsafe fn(&Tile)) -> Micro {
    let (kc, block_bytes) = (768, |_| 1536 << 10);
    Micro {
        mr: SIDE,
        nr: SIDE,
        a_panel: SIDE,
        strip: SIDE,
        input,
        group,
        signs: Signs::Offset(0),
        strided: false,
        kc,
        block_bytes,
        run,
        peak: None,
    }
}

/// Where a unit puts its 32 rows of 32 sums.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    pub start: *mut f32,
    pub stride: usize,
    /// Whether they start from what is there.
    pub accumulate: bool,
}

/// Has `multiply` write straight to C if it can, and otherwise to a buffer that NEON then finishes.
///
/// # Safety
/// `tile` keeps its contract, and `multiply` writes all the sums.
#[inline(always)]
pub(super) unsafe fn run_tile(tile: &Tile, multiply: impl FnOnce(Sums)) {
    #[repr(align(128))]
    struct Spilled(MaybeUninit<[f32; SIDE * SIDE]>);
    tile.ahead.iter().for_each(|span| span.prefetch());
    let mut spilled = Spilled(MaybeUninit::uninit());
    let direct = tile.rows == SIDE && tile.cols == SIDE && tile.alpha == 1.0 && (tile.beta == 0.0 || tile.beta == 1.0);
    let (start, stride) = if direct { (tile.c, tile.c_stride) } else { (spilled.0.as_mut_ptr().cast(), SIDE) };
    multiply(Sums { start, stride, accumulate: direct && tile.beta == 1.0 });
    if !direct {
        // SAFETY: `multiply` has filled the buffer, and a chip with a unit has NEON.
        unsafe { store_tile(Neon(()), tile, start, stride) };
    }
}
