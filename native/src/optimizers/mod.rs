//! The updates of a parameter from its gradient.

mod adamw;
mod adamw8;
mod muon;

pub use adamw::{AdamW, adamw};
pub use adamw8::{PackedMoments, adamw8};
pub use muon::{Muon, MuonMatrix, muon};

use crate::simd::{Simd, Vector};

/// A gradient or first moment below this counts as zero. Next to epsilon it moves no weight, and left
/// alone it would become subnormal, which is a hundred times slower on many processors.
const NEGLIGIBLE: f32 = 1e-17;

#[inline(always)]
fn magnitude<S: Simd>(s: S, x: S::V) -> S::V {
    x.max(s.splat(0.0) - x)
}

#[inline(always)]
fn flush<S: Simd>(s: S, x: S::V, below: f32) -> S::V {
    magnitude(s, x).if_less(s.splat(below), s.splat(0.0), x)
}
