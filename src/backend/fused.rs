//! The operations that are made of others, for a device that has no one kernel for them.

use super::{Activation, Backend, Output, Product, Rotary, Tensor};
use crate::Result;

pub(super) fn gated_matmuls(
    backend: &(impl Backend + ?Sized),
    out: &mut Tensor,
    activation: Activation,
    [(gate, of_gate), (up, of_up)]: [(&mut Tensor, Product); 2],
) -> Result<()> {
    backend.matmuls(&mut [(Output::overwrite(gate), of_gate), (Output::overwrite(up), of_up)].into_iter())?;
    backend.gated(out, activation, gate, up)
}

pub(super) fn turned_matmuls(
    backend: &(impl Backend + ?Sized),
    qkv: &mut Tensor,
    [(q, of_q, turn_q), (k, of_k, turn_k), (v, of_v, turn_v)]: [(&mut Tensor, Product, Rotary); 3],
) -> Result<()> {
    let outs = [&mut *q, &mut *k, &mut *v].map(Output::overwrite);
    backend.matmuls(&mut outs.into_iter().zip([of_q, of_k, of_v]))?;
    backend.rotary(qkv, [(q, turn_q), (k, turn_k), (v, turn_v)])
}
