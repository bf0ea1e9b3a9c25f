//! The backward pass, which recomputes the scores from one number a query.
//!
//! A key's gradient is a sum over every query that sees it, in any head of its group and any sequence of its family.
//! Where there are few families and key heads, those queries are dealt into parts. Each part sums on its own, and the
//! parts are then added in order. Shapes alone decide the parts, so the thread count changes no bit.

use super::sequences::{KEY_TILE, QUERY_TILE, Tile};
use super::tiles::{Meeting, padded, transpose, transpose_back, unless_hidden};
use super::{AttentionShape, Ragged};
use crate::buffer::with_scratch_of;
use crate::error::{Result, same};
use crate::matmul::pack_floats;
use crate::parallel::{Region, rows_per_piece};
use crate::simd::{Simd, vectorize};
use crate::{Kernel, MatMut, MatRef};
use rayon::prelude::*;
use std::ops::Range;

/// The tasks that a batch should offer.
const TASKS: usize = 16;

/// The values of workspace that the backward pass needs for each row.
pub fn attention_workspace(shape: AttentionShape) -> usize {
    (TASKS.div_ceil(shape.kv_heads.max(1)) - 1) * shape.kv_width()
}

struct Backward<'a> {
    kernel: Kernel,
    shape: AttentionShape,
    batch: Ragged<'a>,
    d_qkv: MatMut<'a>,
    /// [rows, kv_width] for each part but the first, which sums in `d_qkv`.
    partial_sums: MatMut<'a>,
    d_out: MatRef<'a>,
    out: MatRef<'a>,
    log_sums: &'a [f32],
    qkv: MatRef<'a>,
}

/// Writes `d_qkv`, which is shaped like `qkv`. Nothing is cached.
pub fn attention_backward(
    kernel: Kernel,
    shape: AttentionShape,
    batch: Ragged,
    [d_qkv, workspace]: [&mut [f32]; 2],
    [d_out, out, log_sums, qkv]: [&[f32]; 4],
) -> Result<()> {
    shape.check(batch, out.len(), log_sums.len())?;
    batch.check(None)?;
    let (rows, width, kv_width) = (batch.rows(), shape.query_width(), shape.kv_width());
    same("the length of the queries, keys and values", qkv.len(), rows * (width + kv_width))?;
    let pass = Backward {
        kernel,
        shape,
        batch,
        d_qkv: MatMut::new(d_qkv, rows, width + kv_width)?,
        partial_sums: MatMut::new(workspace, rows * (TASKS.div_ceil(shape.kv_heads) - 1), kv_width)?,
        d_out: MatRef::new(d_out, batch.queries(), width)?,
        out: MatRef::new(out, batch.queries(), width)?,
        log_sums,
        qkv: MatRef::new(qkv, rows, width + kv_width)?,
    };
    let (sequences, family) =
        (0..batch.sequences.len(), |first: usize| (batch.sequences[first].shared == 0).then(|| batch.family(first)));
    let _region =
        Region::of(sequences.clone().filter_map(family).map(|family| shape.kv_heads * pass.parts(family)).sum());
    sequences.into_par_iter().with_max_len(1).filter_map(family).try_for_each(|family| pass.family(family))
}

impl Backward<'_> {
    fn rows_of(&self, family: &Range<usize>) -> Range<usize> {
        self.batch.sequences[family.start].own_rows().start..self.batch.sequences[family.end - 1].own_rows().end
    }

    /// A family gets its share of the tasks, as far as it has tiles for them.
    fn parts(&self, family: Range<usize>) -> usize {
        let AttentionShape { heads, kv_heads, .. } = self.shape;
        let share = (TASKS * self.rows_of(&family).len()).div_ceil(kv_heads * self.batch.rows().max(1));
        let tiles: usize = family.map(|sequence| self.batch.query_tiles(sequence).count()).sum();
        share.min(tiles * heads / kv_heads).max(1)
    }

    /// Where one part sums the gradients of some rows and columns of the keys and values.
    ///
    /// # Safety
    /// As for [`MatMut::claim`].
    unsafe fn sums(&self, part: usize, rows: Range<usize>, cols: Range<usize>) -> MatMut<'_> {
        let shifted = |range: Range<usize>, by: usize| range.start + by..range.end + by;
        // SAFETY: the caller's.
        unsafe {
            match part {
                0 => self.d_qkv.claim(0, rows, shifted(cols, self.shape.query_width())),
                _ => self.partial_sums.claim(0, shifted(rows, (part - 1) * self.batch.rows()), cols),
            }
        }
    }

    fn family(&self, family: Range<usize>) -> Result<()> {
        let (shape, rows, parts) = (self.shape, self.rows_of(&family), self.parts(family.clone()));
        let (kv_heads, group) = (shape.kv_heads, shape.heads / shape.kv_heads);
        let clear = |mut block: MatMut| (0..block.rows()).for_each(|i| block.row(i).fill(0.0));
        if self.batch.target_rows.is_some() {
            // SAFETY: the rows are this family's, and its tasks have not begun.
            clear(unsafe { self.d_qkv.claim(0, rows.clone(), 0..shape.query_width()) });
        }
        (0..kv_heads * parts).into_par_iter().with_max_len(1).try_for_each(|task| {
            let (kv_head, part) = (task / parts, task % parts);
            let sums = |rows: &Range<usize>| {
                // SAFETY: each task has its own head of its own part, in this family's rows.
                [kv_head, kv_heads + kv_head].map(|head| unsafe { self.sums(part, rows.clone(), shape.columns(head)) })
            };
            sums(&rows).into_iter().for_each(clear);
            let tiles =
                family.clone().flat_map(|sequence| self.batch.query_tiles(sequence).map(move |tile| (sequence, tile)));
            let work =
                tiles.flat_map(|tile| (kv_head * group..(kv_head + 1) * group).map(move |head| (head, tile.clone())));
            work.skip(part)
                .step_by(parts)
                .try_for_each(|(head, (sequence, tile))| self.tile(sequence, head, tile, sums))
        })?;
        if parts > 1 {
            rows.into_par_iter().with_min_len(rows_per_piece(shape.kv_width())).for_each(|row| {
                // SAFETY: the family's tasks have ended, and each row comes up once.
                let sums = |part| unsafe { self.sums(part, row..row + 1, 0..shape.kv_width()) };
                vectorize!(self.kernel, |_s| for part in 1..parts {
                    sums(0).row(0).iter_mut().zip(sums(part).row(0)).for_each(|(sum, partial)| *sum += *partial);
                });
            });
        }
        Ok(())
    }

    /// Writes the gradient of a tile of one head's queries, and adds to the `sums` of the keys and values that they see.
    fn tile<'s>(
        &self,
        sequence: usize,
        head: usize,
        (queries, outputs): (Tile, Range<usize>),
        sums: impl Fn(&Range<usize>) -> [MatMut<'s>; 2],
    ) -> Result<()> {
        let (kernel, shape, AttentionShape { heads, kv_heads, head_size, .. }) = (self.kernel, &self.shape, self.shape);
        let (q, key_head) =
            (self.qkv.block(0, queries.rows.clone(), shape.columns(head)), heads + head / (heads / kv_heads));
        let [d_out, out] = [self.d_out, self.out].map(|matrix| matrix.block(0, outputs.clone(), shape.columns(head)));
        // For each query: its log-sum, and the mean of the weights' gradient under the weights themselves.
        let [mut log_sums, mut means] = [[0.0; QUERY_TILE]; 2];
        vectorize!(kernel, |s| for (i, output) in outputs.clone().enumerate() {
            (log_sums[i], means[i]) =
                (self.log_sums[output * heads + head], crate::reduce::dot(s, d_out.row(i), out.row(i)));
        });

        let len = padded(head_size).max(KEY_TILE) * QUERY_TILE;
        with_scratch_of(7 * len, |scratch| {
            let mut parts = scratch.chunks_mut(len);
            let [q_rows, d_out_rows, q_columns, d_out_columns, d_q_columns, weights, d_scores] =
                std::array::from_fn(|_| parts.next().expect("there are seven"));
            for (rows, columns, matrix) in
                [(&mut *q_rows, &mut *q_columns, q), (&mut *d_out_rows, &mut *d_out_columns, d_out)]
            {
                pack_floats(kernel, rows, q.rows() * padded(head_size), matrix, padded(head_size));
                transpose(kernel, columns, matrix);
            }
            for (turn, keys) in self.batch.key_tiles(sequence, &queries, false, KEY_TILE).enumerate() {
                let meeting = Meeting { kernel, shape, sequence, head, queries: &queries, keys: &keys };
                let [k, v] = [key_head, key_head + kv_heads]
                    .map(|head| self.qkv.block(0, keys.rows.clone(), shape.columns(head)));
                meeting.score(weights, k, q_columns);
                meeting.score(d_scores, v, d_out_columns);
                meeting.mask(d_scores);
                vectorize!(kernel, |s| for (cols, seen) in meeting.panels() {
                    for j in cols.step_by(s.lanes()) {
                        let (columns, numbers) = (
                            j..seen * QUERY_TILE,
                            [meeting.visible(s, j), s.load(&log_sums[j..]), s.load(&means[j..])],
                        );
                        softmax_backward(
                            s,
                            &mut weights[columns.clone()],
                            &mut d_scores[columns],
                            shape.scale,
                            numbers,
                        );
                    }
                });
                meeting.mask(weights);
                let [d_k, d_v] = sums(&keys.rows);
                meeting.sum_over_queries(d_v, weights, d_out_rows);
                meeting.sum_over_queries(d_k, d_scores, q_rows);
                meeting.sum_over_keys(d_q_columns, k, d_scores, f32::from(turn > 0));
            }
            // SAFETY: each tile of each head is dealt to one task.
            transpose_back(
                kernel,
                unsafe { self.d_qkv.claim(0, queries.rows.clone(), shape.columns(head)) },
                d_q_columns,
                q_rows,
            );
        })
    }
}

/// In the first vector of columns, turns raw scores into weights, and the weights' gradient into the raw scores'.
#[inline(always)]
fn softmax_backward<S: Simd>(
    s: S,
    scores: &mut [f32],
    gradient: &mut [f32],
    scale: f32,
    [visible, log_sum, mean]: [S::V; 3],
) {
    for (key, (scores, gradient)) in scores.chunks_mut(QUERY_TILE).zip(gradient.chunks_mut(QUERY_TILE)).enumerate() {
        let weight = s.exp(unless_hidden(s, s.load(scores) * s.splat(scale) - log_sum, key, visible));
        s.store(gradient, weight * (s.load(gradient) - mean) * s.splat(scale));
        s.store(scores, weight);
    }
}
