//! SwiGLU: `gate * sigmoid(gate) * up`.

use crate::error::{Result, same};
use crate::parallel::{PIECE, Region};
use crate::simd::{Simd, Vector, vectorize};
use crate::{Activation, Kernel};
use rayon::prelude::*;

/// Writes the gated values.
pub fn swiglu(kernel: Kernel, out: &mut [f32], gate: &[f32], up: &[f32]) -> Result<()> {
    [gate.len(), up.len()].into_iter().try_for_each(|len| same("the length of SwiGLU's input", len, out.len()))?;
    let _region = Region::of(out.len().div_ceil(PIECE));
    (out.par_chunks_mut(PIECE), gate.par_chunks(PIECE), up.par_chunks(PIECE)).into_par_iter().for_each(
        |(out, gate, up)| {
            vectorize!(kernel, |s| for i in s.steps(out.len()) {
                let gate = s.load(&gate[i..]);
                s.store(&mut out[i..], gate * Activation::Sigmoid.value(s, gate) * s.load(&up[i..]));
            });
        },
    );
    Ok(())
}

/// Writes the gradient of `gate`, and turns `d_out` into that of `up`.
pub fn swiglu_backward(kernel: Kernel, d_gate: &mut [f32], d_out: &mut [f32], gate: &[f32], up: &[f32]) -> Result<()> {
    [d_gate.len(), gate.len(), up.len()]
        .into_iter()
        .try_for_each(|len| same("the length of SwiGLU's input", len, d_out.len()))?;
    let _region = Region::of(d_out.len().div_ceil(PIECE));
    let pieces =
        (d_gate.par_chunks_mut(PIECE), d_out.par_chunks_mut(PIECE), gate.par_chunks(PIECE), up.par_chunks(PIECE));
    pieces.into_par_iter().for_each(|(d_gate, d_out, gate, up)| {
        vectorize!(kernel, |s| for i in s.steps(gate.len()) {
            let (one, gate) = (s.splat(1.0), s.load(&gate[i..]));
            let sigmoid = Activation::Sigmoid.value(s, gate);
            let common = s.load(&d_out[i..]) * sigmoid;
            s.store(&mut d_gate[i..], common * s.load(&up[i..]) * gate.mul_add(one - sigmoid, one));
            s.store(&mut d_out[i..], common * gate);
        });
    });
    Ok(())
}
