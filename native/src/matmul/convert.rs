//! Packs any operand for any micro-kernel. That may change its values: from blocks, or rounding to bf16.
//! A part at a time is staged as f32 in cache, then stored as the micro-kernel takes it.

use super::micro::Micro;
use super::pack::{pack_floats, pack_halves, panel_len};
use crate::numbers::{Number, rounded_to_bf16};
use crate::simd::vectorize;
use crate::view::pieces;
use crate::{Kernel, MatRef, Operand};
use std::ops::Range;

/// Values in one part.
const PART: usize = 16 << 10;
/// The f32 slots that staging takes: the decoded part, and its panels.
pub(super) const STAGING: usize = 2 * PART;

/// Whether packing changes the values of `source`.
pub(super) fn is_needed(kernel: Kernel, source: Number) -> bool {
    kernel.rounds_to_bf16 && source != Number::Bf16
}

/// Packs `source` into consecutive panels at the start of `to`. Only a conversion touches `staging`.
pub(super) fn pack(kernel: Kernel, micro: &Micro, to: &mut [f32], source: MatRef, width: usize, staging: &mut [f32]) {
    let len = panel_len(micro, source.rows(), width);
    if is_needed(kernel, source.number) {
        // Parts are long in the direction that memory runs.
        let part = if source.shape.col_stride == 1 { [16, PART / 16] } else { [PART / width / 32 * 32, width] };
        pack_by_parts(kernel, micro, (to, width), (source.into(), [0..source.rows(), 0..source.cols()]), part, staging);
    } else if micro.input == Number::F32 {
        pack_floats(kernel, to, len, source, width);
    } else {
        for (index, cols) in pieces(0..source.cols(), width).enumerate() {
            pack_halves(
                kernel,
                micro.group,
                &mut to[index * len..][..len],
                source.block(0, 0..source.rows(), cols),
                width,
            );
        }
    }
}

/// Packs some rows and columns of a matrix that is itself packed, in blocks or in f32.
pub(super) fn repack(
    kernel: Kernel,
    micro: &Micro,
    to: &mut [f32],
    source: (Operand, [Range<usize>; 2]),
    staging: &mut [f32],
) {
    pack_by_parts(kernel, micro, (to, micro.nr), source, [64, 64], staging);
}

fn pack_by_parts(
    kernel: Kernel,
    micro: &Micro,
    (to, width): (&mut [f32], usize),
    (source, [all_rows, all_cols]): (Operand, [Range<usize>; 2]),
    [part_depth, part_cols]: [usize; 2],
    staging: &mut [f32],
) {
    let (len, (unpacked, panels)) = (panel_len(micro, all_rows.len(), width), staging[..STAGING].split_at_mut(PART));
    for cols in pieces(all_cols.clone(), part_cols / width * width) {
        for depth in pieces(all_rows.clone(), part_depth) {
            let part = source.part(depth.clone(), cols.clone(), unpacked);
            let corner = (cols.start - all_cols.start) / width * len
                + (depth.start - all_rows.start) * width * micro.input.bytes() / 4;
            if micro.input == Number::F32 && !kernel.rounds_to_bf16 {
                for (index, cols) in pieces(0..cols.len(), width).enumerate() {
                    let (to, part) = (&mut to[corner + index * len..], part.block(0, 0..depth.len(), cols));
                    pack_floats(kernel, to, depth.len() * width, part, width);
                }
                continue;
            }
            pack_floats(kernel, panels, depth.len() * width, part, width);
            for (index, panel) in panels.chunks(depth.len() * width).take(cols.len().div_ceil(width)).enumerate() {
                let to = &mut to[corner + index * len..];
                if micro.group == 2 {
                    store_pairs(kernel, to, panel, width)
                } else {
                    store(kernel, micro.input, to, panel)
                }
            }
        }
    }
}

/// Rounds `values` to bf16, and stores them in order at the start of `to`, as f32 or bf16. An odd last bf16 is followed
/// by a zero.
pub(super) fn store(kernel: Kernel, number: Number, to: &mut [f32], values: &[f32]) {
    vectorize!(kernel, |_s| match number {
        Number::F32 => {
            for (to, &value) in to.iter_mut().zip(values) {
                *to = f32::from_bits(rounded_to_bf16(value));
            }
        }
        _ => {
            let (pairs, odd) = values.as_chunks::<2>();
            for (to, &[low, high]) in to.iter_mut().zip(pairs) {
                *to = pair(low, high);
            }
            odd.iter().for_each(|&last| to[pairs.len()] = pair(last, 0.0));
        }
    });
}

/// Stores each two rows of a panel as one, of bf16 pairs.
fn store_pairs(kernel: Kernel, to: &mut [f32], panel: &[f32], width: usize) {
    vectorize!(kernel, |_s| for (to, rows) in to.chunks_mut(width).zip(panel.chunks(2 * width)) {
        let (low, high) = rows.split_at(width);
        if high.is_empty() {
            to.iter_mut().zip(low).for_each(|(to, &low)| *to = pair(low, 0.0));
        }
        for ((to, &low), &high) in to.iter_mut().zip(low).zip(high) {
            *to = pair(low, high);
        }
    });
}

#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(rounded_to_bf16(low) >> 16 | rounded_to_bf16(high))
}
