//! AdamW in one pass over the parameter, its gradient and both moments.

use super::{NEGLIGIBLE, flush};
use crate::Kernel;
use crate::error::{Result, same};
use crate::parallel::{PIECE, Region};
use crate::simd::{Simd, Vector, vectorize};
use rayon::prelude::*;

/// One update, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct AdamW {
    /// Counted from 1.
    pub step: u64,
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first: this is how it is clipped.
    pub gradient_scale: f64,
}

impl AdamW {
    /// For a parameter that `decays`, or does not.
    pub fn decaying(&self, decays: bool) -> Self {
        Self { weight_decay: if decays { self.weight_decay } else { 0.0 }, ..*self }
    }

    /// The update as `p = keep * p - rate * m / (√v * root_correction + epsilon)`, in that order:
    /// keep, rate, root_correction.
    pub fn factors(&self) -> [f32; 3] {
        let correction = |beta: f64| 1.0 - beta.powf(self.step as f64);
        let keep = 1.0 - self.learning_rate * self.weight_decay;
        [keep, self.learning_rate / correction(self.beta1), 1.0 / correction(self.beta2).sqrt()].map(|x| x as f32)
    }
}

/// An update in the precision that it is applied in.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    of_update: [f32; 3],
    betas: [f32; 2],
    rests: [f32; 2],
    epsilon: f32,
    gradient_scale: f32,
}

impl Factors {
    pub fn of(update: &AdamW) -> Self {
        let (betas, [epsilon, gradient_scale]) =
            ([update.beta1, update.beta2], [update.epsilon, update.gradient_scale].map(|x| x as f32));
        let (betas, rests) = (betas.map(|beta| beta as f32), betas.map(|beta| (1.0 - beta) as f32));
        Self { of_update: update.factors(), betas, rests, epsilon, gradient_scale }
    }

    /// Both moments, with this gradient taken in.
    #[inline(always)]
    pub fn moments<S: Simd>(self, s: S, gradient: S::V, [m, v]: [S::V; 2]) -> [S::V; 2] {
        let Self { betas, rests, gradient_scale, .. } = self;
        let g = flush(s, gradient * s.splat(gradient_scale), NEGLIGIBLE);
        let m = g.mul_add(s.splat(rests[0]), m * s.splat(betas[0]));
        [m, (g * g).mul_add(s.splat(rests[1]), v * s.splat(betas[1]))]
    }

    /// The new value, given the first moment and the root of the second.
    #[inline(always)]
    pub fn moved<S: Simd>(self, s: S, value: S::V, m: S::V, deviation: S::V) -> S::V {
        let Self { of_update: [keep, rate, root_correction], epsilon, .. } = self;
        let direction = m / deviation.mul_add(s.splat(root_correction), s.splat(epsilon));
        direction.mul_add(s.splat(-rate), value * s.splat(keep))
    }
}

/// Updates `values` and both moments.
pub fn adamw(
    kernel: Kernel,
    update: &AdamW,
    values: &mut [f32],
    gradient: &[f32],
    first: &mut [f32],
    second: &mut [f32],
) -> Result<()> {
    for len in [gradient.len(), first.len(), second.len()] {
        same("the length of a gradient or moment", len, values.len())?;
    }
    let factors = Factors::of(update);
    let _region = Region::of(values.len().div_ceil(PIECE));
    let moments = first.par_chunks_mut(PIECE).zip(second.par_chunks_mut(PIECE));
    values.par_chunks_mut(PIECE).zip(gradient.par_chunks(PIECE)).zip(moments).for_each(
        |((values, gradient), (first, second))| {
            vectorize!(kernel, |s| for i in s.steps(values.len()) {
                let moments = [s.load(&first[i..]), s.load(&second[i..])];
                let [m, v] = factors.moments(s, s.load(&gradient[i..]), moments);
                let value = factors.moved(s, s.load(&values[i..]), m, v.sqrt());
                s.store(&mut values[i..], value);
                s.store(&mut first[i..], flush(s, m, NEGLIGIBLE));
                s.store(&mut second[i..], flush(s, v, NEGLIGIBLE * NEGLIGIBLE));
            });
        },
    );
    Ok(())
}
