//! A second, shallow product that rides along with the first: LoRA's. It is added to a strip of C that is still in cache.

use super::convert::STAGING;
use super::micro::{Micro, Tile};
use super::pack::pack_floats;
use crate::numbers::Number;
use crate::view::pieces;
use crate::{Kernel, MatMut, MatRef};

/// Beyond this depth, a product of its own wastes little.
const MAX_RANK: usize = 64;

pub(super) fn can_ride(kernel: Kernel, [a, b]: [MatRef; 2]) -> bool {
    (1..=MAX_RANK).contains(&a.cols()) && a.has_f32_rows() && b.number == Number::F32 && !kernel.rounds_to_bf16
}

/// `c += a · b`.
pub(super) fn add(kernel: Kernel, c: &mut MatMut, [a, b]: [MatRef; 2], staging: &mut [f32]) {
    let (&Micro { mr, nr, run, .. }, rank) = (kernel.f32, a.cols());
    for cols in pieces(0..c.cols(), STAGING / rank / nr * nr) {
        pack_floats(kernel, staging, rank * nr, b.block(0, 0..rank, cols.clone()), nr);
        for rows in pieces(0..c.rows(), mr) {
            for (panel, cols) in staging.chunks(rank * nr).zip(pieces(cols.clone(), nr)) {
                let tile = Tile {
                    steps: rank,
                    a: a.address(rows.start, 0),
                    a_stride: 4 * a.shape.row_stride,
                    a_step: 4,
                    b: panel.as_ptr().cast(),
                    b_step: 4 * nr,
                    beta: 1.0,
                    ..Tile::of(c.block(rows.clone(), cols))
                };
                // SAFETY: the tile is a block of c, a has its rows, and the panel was just packed.
                unsafe { run(&tile) };
            }
        }
    }
}
