//! A gated MLP's middle: `activation(gate) * up`. With SiLU it is SwiGLU.

use crate::error::{Result, same};
use crate::parallel::{PIECE, Region};
use crate::simd::{Simd, vectorize};
use crate::{Activation, Kernel};
use rayon::prelude::*;

/// Writes the gated values.
pub fn gated(kernel: Kernel, activation: Activation, out: &mut [f32], gate: &[f32], up: &[f32]) -> Result<()> {
    [gate.len(), up.len()].into_iter().try_for_each(|len| same("the length of a gate's input", len, out.len()))?;
    let _region = Region::of(out.len().div_ceil(PIECE));
    (out.par_chunks_mut(PIECE), gate.par_chunks(PIECE), up.par_chunks(PIECE)).into_par_iter().for_each(
        |(out, gate, up)| {
            vectorize!(kernel, |s| for i in s.steps(out.len()) {
                s.store(&mut out[i..], activation.value(s, s.load(&gate[i..])) * s.load(&up[i..]));
            });
        },
    );
    Ok(())
}

/// Writes the gradient of `gate`, and turns `d_out` into that of `up`.
pub fn gated_backward(
    kernel: Kernel,
    activation: Activation,
    d_gate: &mut [f32],
    d_out: &mut [f32],
    gate: &[f32],
    up: &[f32],
) -> Result<()> {
    [d_gate.len(), gate.len(), up.len()]
        .into_iter()
        .try_for_each(|len| same("the length of a gate's input", len, d_out.len()))?;
    let _region = Region::of(d_out.len().div_ceil(PIECE));
    let pieces =
        (d_gate.par_chunks_mut(PIECE), d_out.par_chunks_mut(PIECE), gate.par_chunks(PIECE), up.par_chunks(PIECE));
    pieces.into_par_iter().for_each(|(d_gate, d_out, gate, up)| {
        vectorize!(kernel, |s| for i in s.steps(gate.len()) {
            let (gate, d_gated) = (s.load(&gate[i..]), s.load(&d_out[i..]));
            // Named as a constant, SiLU shares one exponential between the two.
            let (value, slope) = match activation {
                Activation::Silu => (Activation::Silu.value(s, gate), Activation::Silu.slope(s, gate)),
                other => (other.value(s, gate), other.slope(s, gate)),
            };
            s.store(&mut d_gate[i..], d_gated * s.load(&up[i..]) * slope);
            s.store(&mut d_out[i..], d_gated * value);
        });
    });
    Ok(())
}
