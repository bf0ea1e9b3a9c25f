//! `A · Pᵀ` for a packed P, read where it lies. This is how one copy of a frozen weight serves both passes.
//!
//! P's panels have their vectors along this product's k, which is no use to a micro-kernel's B. But its A is only ever
//! broadcast, a value at a time. So the roles are swapped: `P · Aᵀ` is summed in scratch, and turned on its way into C.

use super::lookahead::Lookahead;
use super::micro::{Micro, Tile, store_tile};
use super::pack::{SQUARE, pack_floats};
use super::plan::Plan;
use super::{Matmul, PackedMatrix};
use crate::simd::{Simd, vectorize};
use crate::view::{MatMut, MatRef, pieces};

/// `c = alpha * a · Pᵀ + beta * c`, where c's columns are the rows of P from `first` on.
pub(super) fn multiply(
    product: &Matmul,
    plan: &Plan,
    c: &mut MatMut,
    a: MatRef,
    (p, first): (&PackedMatrix, usize),
    scratch: &mut [f32],
) {
    let (&Micro { mr, nr, run, .. }, kernel, k) = (plan.micro, product.kernel, a.cols());
    let (stride, height) = (c.rows().next_multiple_of(nr), plan.strip.max(plan.micro.a_panel));
    let (sums, panels) = scratch.split_at_mut(c.cols().next_multiple_of(mr) * stride);
    let lanes = vectorize!(kernel, |s| s.lanes());
    let tiles = height / mr * stride / nr;

    for depth in pieces(0..k, plan.kc) {
        let steps = depth.len().next_multiple_of(nr);
        if steps > depth.len() {
            panels[..steps * stride].fill(0.0);
        }
        pack_floats(kernel, panels, steps * nr, a.block(0, 0..a.rows(), depth.clone()).t(), nr);
        for held in pieces(0..c.cols(), height) {
            // P comes from memory: the next rows of this slice of k are asked for, or the first of the next slice.
            let (rows, cols) = match held.end < c.cols() {
                true => (held.end..c.cols().min(held.end + height), depth.clone()),
                false => (0..c.cols().min(height), depth.end..k.min(depth.end + plan.kc)),
            };
            let mut ahead = Lookahead::new(p.runs(first + rows.start..first + rows.end, cols), tiles);
            for strip in pieces(held, plan.strip) {
                for (index, cols) in pieces(0..c.rows(), nr).enumerate() {
                    for row in strip.clone().step_by(mr) {
                        ahead.advance();
                        let tile = Tile {
                            rows: mr,
                            cols: cols.len().next_multiple_of(lanes),
                            steps,
                            a: p.panels[depth.start / nr * p.panel_len + (first + row) * nr..].as_ptr().cast(),
                            a_stride: 4 * nr,
                            a_step: 4 * p.panel_len,
                            a_in_panels: true,
                            b: panels[index * steps * nr..].as_ptr().cast(),
                            b_step: 4 * nr,
                            c: sums[row * stride + cols.start..].as_mut_ptr(),
                            c_stride: stride,
                            alpha: 1.0,
                            beta: f32::from(depth.start > 0),
                        };
                        // SAFETY: `sums` has whole tiles, A's panels were just packed, and P's have spare rows.
                        unsafe { run(&tile) };
                    }
                }
            }
        }
    }

    let turned = MatRef::strided(sums, c.cols(), c.rows(), stride, 1).expect("it was cut to this size").t();
    for cols in pieces(0..c.cols(), SQUARE) {
        pack_floats(kernel, panels, c.rows() * SQUARE, turned.block(0, 0..c.rows(), cols.clone()), SQUARE);
        let tile = Tile { alpha: product.alpha, beta: product.beta, ..Tile::of(c.block(0..c.rows(), cols)) };
        // SAFETY: the tile is a block of c, and its sums were just laid out.
        vectorize!(kernel, |s| unsafe { store_tile(s, &tile, panels.as_ptr(), SQUARE) });
    }
}
