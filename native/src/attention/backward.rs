//! The backward pass, which recomputes the scores from one number a query.
//!
//! A key's gradient is a sum over every query that sees it, in any head of its group and any sequence of its family.
//! Where there are few families and key heads, those queries are dealt into parts. Each part sums on its own, and the
//! parts are then added in order. Shapes alone decide the parts, so the thread count changes no bit.

use super::sequences::{KEY_TILE, QUERY_TILE, Tile};
use super::tiles::{Keys, Meeting, padded, transpose, transpose_back};
use super::{AttentionShape, Ragged};
use crate::buffer::with_scratch_of;
use crate::error::{Result, same};
use crate::matmul::pack_floats;
use crate::parallel::{Region, rows_per_piece};
use crate::simd::{ABREAST, Simd, vectorize};
use crate::{Kernel, MatMut, MatRef};
use rayon::prelude::*;
use std::ops::Range;

/// The tasks that a batch should offer.
const TASKS: usize = 16;

/// The values of workspace that the backward pass needs for each row.
pub fn attention_workspace(shape: AttentionShape) -> usize {
    TASKS.div_ceil(shape.kv_heads.max(1)) * shape.kv_width()
}

struct Backward<'a> {
    kernel: Kernel,
    shape: AttentionShape,
    batch: Ragged<'a>,
    d_qkv: MatMut<'a>,
    /// [rows, head_size] for each head of keys, and then of values, of each part.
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
    batch.check(None, None)?;
    let (rows, width, kv_width) = (batch.rows(), shape.query_width(), shape.kv_width());
    same("the length of the queries, keys and values", qkv.len(), rows * (width + kv_width))?;
    let pass = Backward {
        kernel,
        shape,
        batch,
        d_qkv: MatMut::new(d_qkv, rows, width + kv_width)?,
        partial_sums: MatMut::new(
            workspace,
            rows * TASKS.div_ceil(shape.kv_heads) * 2 * shape.kv_heads,
            shape.head_size,
        )?,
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

    /// Where one part sums the gradients of some rows of one head of keys or values.
    ///
    /// # Safety
    /// As for [`MatMut::claim`].
    unsafe fn sums(&self, part: usize, head: usize, rows: Range<usize>) -> MatMut<'_> {
        let first = (part * 2 * self.shape.kv_heads + head) * self.batch.rows();
        // SAFETY: the caller's.
        unsafe { self.partial_sums.claim(0, first + rows.start..first + rows.end, 0..self.shape.head_size) }
    }

    fn family(&self, family: Range<usize>) -> Result<()> {
        let (shape, rows, parts) = (self.shape, self.rows_of(&family), self.parts(family.clone()));
        let (kv_heads, group) = (shape.kv_heads, shape.heads / shape.kv_heads);
        if self.batch.target_rows.is_some() {
            // SAFETY: the rows are this family's, and its tasks have not begun.
            unsafe { self.d_qkv.claim(0, rows.clone(), 0..shape.query_width()) }.clear();
        }
        (0..kv_heads * parts).into_par_iter().with_max_len(1).try_for_each(|task| {
            let (kv_head, part) = (task / parts, task % parts);
            let sums = |rows: &Range<usize>| {
                // SAFETY: each task has its own head of its own part, in this family's rows.
                [kv_head, kv_heads + kv_head].map(|head| unsafe { self.sums(part, head, rows.clone()) })
            };
            sums(&rows).into_iter().for_each(|mut sums| sums.clear());
            let tiles =
                family.clone().flat_map(|sequence| self.batch.query_tiles(sequence).map(move |tile| (sequence, tile)));
            let work =
                tiles.flat_map(|tile| (kv_head * group..(kv_head + 1) * group).map(move |head| (head, tile.clone())));
            work.skip(part)
                .step_by(parts)
                .try_for_each(|(head, (sequence, tile))| self.tile(sequence, head, tile, sums))
        })?;
        let piece = rows_per_piece(shape.kv_width()).max(8);
        rows.clone().into_par_iter().step_by(piece).for_each(|first| {
            let (rows, kv_columns) = (first..rows.end.min(first + piece), shape.query_width()..self.d_qkv.cols());
            // SAFETY: the family's tasks have ended, and each row comes up once, here and in the sums.
            let mut totals = unsafe { self.d_qkv.claim(0, rows.clone(), kv_columns) };
            vectorize!(self.kernel, |s| for (head, part) in
                (0..2 * kv_heads).flat_map(|head| (0..parts).map(move |part| (head, part)))
            {
                // SAFETY: as above.
                let mut sums = unsafe { self.sums(part, head, rows.clone()) };
                for i in 0..rows.len() {
                    let (total, sums) = (&mut totals.row(i)[shape.columns(head)], sums.row(i));
                    for j in s.steps(sums.len()) {
                        let sum = if part == 0 { s.load(&sums[j..]) } else { s.load(&total[j..]) + s.load(&sums[j..]) };
                        s.store(&mut total[j..], sum);
                    }
                }
            });
        });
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

        let len = padded(head_size).max(QUERY_TILE) * KEY_TILE;
        with_scratch_of(8 * len, |scratch| {
            let mut parts = scratch.chunks_mut(len);
            let [q_rows, d_out_rows, q_columns, d_out_columns, d_q_columns, weights, d_scores, spare] =
                std::array::from_fn(|_| parts.next().expect("there are eight"));
            for (rows, columns, matrix) in
                [(&mut *q_rows, &mut *q_columns, q), (&mut *d_out_rows, &mut *d_out_columns, d_out)]
            {
                pack_floats(kernel, rows, q.rows() * padded(head_size), matrix, padded(head_size));
                transpose(kernel, columns, matrix);
            }
            for (turn, keys) in self.batch.key_tiles(sequence, &queries, false, shape.window).enumerate() {
                let meeting = Meeting { kernel, shape, sequence, head, queries: &queries, keys: &keys };
                let [k, v] = [key_head, key_head + kv_heads]
                    .map(|head| self.qkv.block(0, keys.rows.clone(), shape.columns(head)));
                let k = meeting.gathered(k, spare);
                meeting.score(weights, k, q_columns);
                meeting.score(d_scores, v, d_out_columns);
                meeting.mask(d_scores);
                vectorize!(kernel, |s| for (cols, seen) in meeting.panels() {
                    for j in cols.step_by(s.lanes()) {
                        let (scores, gradient) =
                            (meeting.hide(s, weights, j, seen), d_scores.as_chunks_mut().0.as_chunks_mut().0);
                        softmax_backward(
                            s,
                            [scores, gradient],
                            j,
                            shape.scale,
                            [s.load(&log_sums[j..]), s.load(&means[j..])],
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

/// In the vector of columns at `j`, turns raw scores into weights, and the weights' gradient into the raw scores'.
#[inline(always)]
fn softmax_backward<S: Simd>(
    s: S,
    [scores, gradient]: [&mut [Keys]; 2],
    j: usize,
    scale: f32,
    [log_sum, mean]: [S::V; 2],
) {
    assert!(j + S::LANES <= QUERY_TILE);
    for (scores, gradient) in scores.iter_mut().zip(gradient) {
        let mut exponents = [log_sum; ABREAST];
        for (exponent, row) in exponents.iter_mut().zip(&*scores) {
            *exponent = s.load(&row[j..]) * s.splat(scale) - log_sum;
        }
        for ((weight, scores), gradient) in s.exp_of_each(exponents).into_iter().zip(scores).zip(gradient) {
            let slope = weight * (s.load(&gradient[j..]) - mean) * s.splat(scale);
            s.store(&mut gradient[j..], slope);
            s.store(&mut scores[j..], weight);
        }
    }
}
