//! `A · Pᵀ` for a packed P, read where it lies. This is how one copy of a frozen weight serves both passes.
//!
//! P's panels have their vectors along this product's k, which is no use to a micro-kernel's B. But its A is only ever
//! broadcast, a value at a time. So the roles are swapped: `P · Aᵀ` is summed in scratch, and turned on its way into C.

use super::lookahead::{Lookahead, Share};
use super::micro::{Micro, Tail, Tile, store_tile};
use super::pack::{SQUARE, pack_floats};
use super::plan::Plan;
use super::{Matmul, PackedMatrix, Position};
use crate::simd::{Simd, vectorize};
use crate::view::{MatMut, MatRef, pieces};

/// Computes the block `c` of the product, whose corner is at `at`, up to its epilogue.
pub(super) fn multiply(
    product: &Matmul,
    plan: &Plan,
    c: &mut MatMut,
    at: Position,
    p: &PackedMatrix,
    scratch: &mut [f32],
) {
    let (&Micro { mr, nr, run, .. }, kernel, k, first) = (plan.micro, product.kernel, product.a.cols(), at.col);
    let (own_rows, own_cols) = (at.row..at.row + c.rows(), at.col..at.col + c.cols());
    let a = product.a.block(at.batch, own_rows.clone(), 0..k);
    let (stride, height) = (c.rows().next_multiple_of(nr), plan.strip.max(plan.micro.a_panel));
    let (sums, scratch) = scratch.split_at_mut(c.cols().next_multiple_of(mr) * stride);
    // A second term swaps its roles too. Its b is copied, so that a whole tile can read past the last column.
    let (rank, width) = (product.low_rank.map_or(0, |[a, _]| a.cols()), (c.cols() + mr).next_multiple_of(SQUARE));
    let (low_b, scratch) = scratch.split_at_mut(rank * width);
    let (low_a, panels) = scratch.split_at_mut(rank * stride);
    let tail = product.low_rank.map_or(Tail::default(), |[a, b]| {
        pack_floats(kernel, low_a, rank * nr, a.block(0, own_rows, 0..rank).t(), nr);
        pack_floats(kernel, low_b, rank * width, b.block(0, 0..rank, own_cols), width);
        Tail::of(MatRef::new(low_b, rank, width).expect("it was cut to this size").t(), low_a, nr)
    });
    let padded_rows = c.rows().next_multiple_of(vectorize!(kernel, |s| s.lanes()));
    let (tiles, mut share) = (height / plan.strip * stride / nr, Share::new());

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
            let mut ahead = [Lookahead::new(p.runs(first + rows.start..first + rows.end, cols), tiles)];
            let of_p = &p.panels[depth.start / nr * p.panel_len + first * nr..];
            for strip in pieces(held, plan.strip) {
                for (index, cols) in pieces(0..padded_rows, nr).enumerate() {
                    let row = strip.start;
                    let tile = Tile {
                        rows: strip.len().next_multiple_of(mr),
                        cols: cols.len(),
                        steps,
                        a: of_p[row * nr..].as_ptr().cast(),
                        a_stride: 4 * nr,
                        a_step: 4 * p.panel_len,
                        a_in_panels: true,
                        b: panels[index * steps * nr..].as_ptr().cast(),
                        b_step: 4 * nr,
                        tail: if depth.end == k { tail.moved(row, index) } else { Tail::default() },
                        ahead: share.take(&mut ahead),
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

    let turned = MatRef::strided(sums, c.cols(), c.rows(), stride, 1).expect("it was cut to this size").t();
    for cols in pieces(0..c.cols(), SQUARE) {
        pack_floats(kernel, panels, c.rows() * SQUARE, turned.block(0, 0..c.rows(), cols.clone()), SQUARE);
        let tile = Tile { alpha: product.alpha, beta: product.beta, ..Tile::of(c.block(0..c.rows(), cols)) };
        // SAFETY: the tile is a block of c, and its sums were just laid out.
        vectorize!(kernel, |s| unsafe { store_tile(s, &tile, panels.as_ptr(), SQUARE) });
    }
}
