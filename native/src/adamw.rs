//! AdamW in one pass over the parameter, its gradient and both moments.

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
    /// The update as `p = keep * p - rate * m / (√v * root_correction + epsilon)`, in that order:
    /// keep, rate, root_correction.
    pub fn factors(&self) -> [f32; 3] {
        let correction = |beta: f64| 1.0 - beta.powf(self.step as f64);
        let keep = 1.0 - self.learning_rate * self.weight_decay;
        [keep, self.learning_rate / correction(self.beta1), 1.0 / correction(self.beta2).sqrt()].map(|x| x as f32)
    }
}

/// A gradient or first moment below this counts as zero. Next to epsilon it moves no weight, and left
/// alone it would become subnormal, which is a hundred times slower on many processors.
const NEGLIGIBLE: f32 = 1e-17;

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
    let [keep, rate, root_correction] = update.factors();
    let AdamW { beta1, beta2, epsilon, gradient_scale, .. } = *update;
    let [beta1, rest1, beta2, rest2, epsilon, gradient_scale] =
        [beta1, 1.0 - beta1, beta2, 1.0 - beta2, epsilon, gradient_scale].map(|x| x as f32);
    let _region = Region::of(values.len().div_ceil(PIECE));
    let moments = first.par_chunks_mut(PIECE).zip(second.par_chunks_mut(PIECE));
    values.par_chunks_mut(PIECE).zip(gradient.par_chunks(PIECE)).zip(moments).for_each(
        |((values, gradient), (first, second))| {
            vectorize!(kernel, |s| for i in s.steps(values.len()) {
                let g = flush(s, s.load(&gradient[i..]) * s.splat(gradient_scale), NEGLIGIBLE);
                let m = g.mul_add(s.splat(rest1), s.load(&first[i..]) * s.splat(beta1));
                let v = (g * g).mul_add(s.splat(rest2), s.load(&second[i..]) * s.splat(beta2));
                let direction = m / v.sqrt().mul_add(s.splat(root_correction), s.splat(epsilon));
                let value = direction.mul_add(s.splat(-rate), s.load(&values[i..]) * s.splat(keep));
                s.store(&mut values[i..], value);
                s.store(&mut first[i..], flush(s, m, NEGLIGIBLE));
                s.store(&mut second[i..], flush(s, v, NEGLIGIBLE * NEGLIGIBLE));
            });
        },
    );
    Ok(())
}

#[inline(always)]
fn flush<S: Simd>(s: S, x: S::V, below: f32) -> S::V {
    x.max(s.splat(0.0) - x).if_less(s.splat(below), s.splat(0.0), x)
}
