//! Causal attention in tiles. Scores exist for one tile at a time, so memory does not grow with the sequence.

use crate::dropout::Dropout;
use crate::error::{Result, same};
use crate::parallel::Region;
use crate::simd::{Simd, vectorize};
use crate::softmax::{exponentiate, largest, scale};
use crate::view::pieces;
use crate::{Error, Kernel, MatMut, MatRef, Matmul};
use rayon::prelude::*;
use std::ops::Range;

const QUERY_TILE: usize = 96;
const KEY_TILE: usize = 128;

#[repr(align(64))]
struct Scores([f32; QUERY_TILE * KEY_TILE]);

/// The sizes of one attention layer. Each of `batch` sequences has `len` queries, and `past + len` keys.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct AttentionShape {
    pub batch: usize,
    pub len: usize,
    /// Cached positions before the first query.
    pub past: usize,
    pub heads: usize,
    /// A divisor of `heads`: consecutive query heads share one head of keys and values.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// Masks the weights, after the softmax.
    pub dropout: Option<Dropout>,
}

impl AttentionShape {
    /// The width of the queries, and of the output.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of the keys and values together.
    pub fn kv_width(&self) -> usize {
        2 * self.kv_heads * self.head_size
    }

    fn columns(&self, head: usize) -> Range<usize> {
        head * self.head_size..(head + 1) * self.head_size
    }

    /// How many of `keys` the query at position `query` sees.
    fn visible(&self, query: usize, keys: &Range<usize>) -> usize {
        (self.past + query + 1).saturating_sub(keys.start).min(keys.len())
    }

    /// Masks one query's weights, or their gradient. `head` counts across the batch.
    #[inline(always)]
    fn mask(&self, kernel: Kernel, weights: &mut [f32], head: usize, query: usize, first_key: usize) {
        if let Some(dropout) = self.dropout {
            dropout.apply(kernel, weights, (head * self.len + query).wrapping_mul(self.len).wrapping_add(first_key));
        }
    }

    fn check(&self, out: usize, log_sums: usize) -> Result<()> {
        if self.kv_heads == 0 || !self.heads.is_multiple_of(self.kv_heads) {
            return Err(Error::Unsupported("the number of heads must be a multiple of the number of key heads"));
        }
        same("the length of attention's output", out, self.batch * self.len * self.query_width())?;
        same("the number of attention's log-sums", log_sums, self.batch * self.heads * self.len)
    }
}

/// A product that stays on this thread and off the matrix unit, which the other threads share.
fn tile_product<'a>(kernel: Kernel, a: MatRef<'a>, b: MatRef<'a>) -> Matmul<'a> {
    Matmul::new(a, b).kernel(kernel.without_matrix_unit()).max_threads(1)
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// `q` is [batch × len, heads × head_size]. `kv` is [batch × (past + len), kv_width]: all keys, then all
/// values. `out` is shaped like `q`; `log_sums`, [batch, heads, len], is what the backward pass needs.
pub fn attention(
    kernel: Kernel,
    shape: AttentionShape,
    out: &mut [f32],
    log_sums: &mut [f32],
    q: MatRef,
    kv: MatRef,
) -> Result<()> {
    let AttentionShape { batch, len, past, heads, kv_heads, .. } = shape;
    shape.check(out.len(), log_sums.len())?;
    same("the number of queries", q.rows(), batch * len)?;
    same("the width of the queries", q.cols(), shape.query_width())?;
    same("the number of keys", kv.rows(), batch * (past + len))?;
    same("the width of the keys and values", kv.cols(), shape.kv_width())?;
    let out = MatMut::new(out, batch * len, shape.query_width())?;
    let log_sums = MatMut::new(log_sums, batch * heads, len)?;

    let tiles = len.div_ceil(QUERY_TILE);
    let _region = Region::of(batch * heads * tiles);
    (0..batch * heads * tiles).into_par_iter().with_max_len(1).try_for_each(|index| {
        let (sequence, head, tile) = (index / tiles / heads, index / tiles % heads, index % tiles);
        let queries = tile * QUERY_TILE..len.min((tile + 1) * QUERY_TILE);
        let (rows, kv_head) = (shifted(&queries, sequence * len), head / (heads / kv_heads));
        let q = q.block(0, rows.clone(), shape.columns(head));
        // SAFETY: each index has its own queries of its own head.
        let (mut out, mut log_sums) = unsafe {
            (
                out.claim(0, rows, shape.columns(head)),
                log_sums.claim(0, index / tiles..index / tiles + 1, queries.clone()),
            )
        };

        // For each query, the largest score so far and the sum of exp(score - largest).
        let (mut peaks, mut sums) = ([f32::NEG_INFINITY; QUERY_TILE], [0.0; QUERY_TILE]);
        let scores = &mut Scores([0.0; _]).0;
        for keys in pieces(0..past + queries.end, KEY_TILE) {
            let key_rows = shifted(&keys, sequence * (past + len));
            let k = kv.block(0, key_rows.clone(), shape.columns(kv_head));
            let v = kv.block(0, key_rows, shape.columns(kv_heads + kv_head));
            tile_product(kernel, q, k.t()).run(MatMut::strided(scores, q.rows(), keys.len(), KEY_TILE)?)?;
            vectorize!(kernel, |s| for (i, query) in queries.clone().enumerate() {
                let (seen, hidden) = scores[i * KEY_TILE..][..keys.len()].split_at_mut(shape.visible(query, &keys));
                hidden.fill(0.0);
                scale(s, seen, shape.scale);
                let peak = peaks[i].max(largest(s, seen));
                if keys.start > 0 && peak > peaks[i] {
                    let shrink = (peaks[i] - peak).exp();
                    scale(s, out.row(i), shrink);
                    sums[i] *= shrink;
                }
                sums[i] += exponentiate(s, seen, peak);
                peaks[i] = peak;
                shape.mask(kernel, seen, index / tiles, query, keys.start);
            });
            let weights = MatRef::strided(scores, q.rows(), keys.len(), KEY_TILE, 1)?;
            tile_product(kernel, weights, v)
                .beta(f32::from(keys.start > 0))
                .run(out.block(0..q.rows(), 0..q.cols()))?;
        }
        vectorize!(kernel, |s| for i in 0..queries.len() {
            scale(s, out.row(i), 1.0 / sums[i]);
            log_sums.row(0)[i] = peaks[i] + sums[i].ln();
        });
        Ok(())
    })
}

/// Writes `d_qkv`. Like `qkv`, it is [batch × len, query_width + kv_width]; there are no cached positions.
pub fn attention_backward(
    kernel: Kernel,
    shape: AttentionShape,
    d_qkv: &mut [f32],
    d_out: &[f32],
    out: &[f32],
    log_sums: &[f32],
    qkv: &[f32],
) -> Result<()> {
    let AttentionShape { batch, len, heads, kv_heads, head_size, .. } = shape;
    let (tokens, width) = (batch * len, shape.query_width());
    shape.check(out.len(), log_sums.len())?;
    same("the number of cached positions in a backward pass", shape.past, 0)?;
    let (d_out, out) = (MatRef::new(d_out, tokens, width)?, MatRef::new(out, tokens, width)?);
    let qkv = MatRef::new(qkv, tokens, width + shape.kv_width())?;
    let d_qkv = MatMut::new(d_qkv, tokens, qkv.cols())?;

    let _region = Region::of(batch * kv_heads);
    // One task owns all three gradients of a key head, so no sum depends on the order of the tasks.
    (0..batch * kv_heads).into_par_iter().with_max_len(1).try_for_each(|index| {
        let (sequence, kv_head) = (index / kv_heads, index % kv_heads);
        let rows = shifted(&(0..len), sequence * len);
        // SAFETY: below, each head of this sequence that belongs to this task is claimed once.
        let cleared = |head| unsafe {
            let mut gradient = d_qkv.claim(0, rows.clone(), shape.columns(head));
            (0..len).for_each(|i| gradient.row(i).fill(0.0));
            gradient
        };
        let (key_head, value_head) = (heads + kv_head, heads + kv_heads + kv_head);
        let (mut d_k, mut d_v) = (cleared(key_head), cleared(value_head));
        let (weights, d_scores) = (&mut Scores([0.0; _]).0, &mut Scores([0.0; _]).0);
        let group = heads / kv_heads;
        for head in kv_head * group..(kv_head + 1) * group {
            let mut d_q = cleared(head);
            let log_sums = &log_sums[(sequence * heads + head) * len..][..len];
            for queries in pieces(0..len, QUERY_TILE) {
                let [q, d_out, out] =
                    [qkv, d_out, out].map(|m| m.block(0, shifted(&queries, rows.start), shape.columns(head)));
                // The mean of the weights' gradient under the weights themselves, for each query.
                let mut means = [0.0; QUERY_TILE];
                vectorize!(kernel, |s| for (i, mean) in means[..queries.len()].iter_mut().enumerate() {
                    *mean = crate::reduce::dot(s, d_out.row(i), out.row(i));
                });
                for keys in pieces(0..queries.end, KEY_TILE) {
                    let [k, v] =
                        [key_head, value_head].map(|h| qkv.block(0, shifted(&keys, rows.start), shape.columns(h)));
                    let (m, n) = (queries.len(), keys.len());
                    tile_product(kernel, q, k.t()).run(MatMut::strided(weights, m, n, KEY_TILE)?)?;
                    tile_product(kernel, d_out, v.t()).run(MatMut::strided(d_scores, m, n, KEY_TILE)?)?;
                    vectorize!(kernel, |s| for (i, query) in queries.clone().enumerate() {
                        let (weights, d_scores) =
                            (&mut weights[i * KEY_TILE..][..n], &mut d_scores[i * KEY_TILE..][..n]);
                        let seen = shape.visible(query, &keys);
                        shape.mask(kernel, d_scores, sequence * heads + head, query, keys.start);
                        softmax_backward(
                            s,
                            &mut weights[..seen],
                            &mut d_scores[..seen],
                            shape.scale,
                            log_sums[query],
                            means[i],
                        );
                        shape.mask(kernel, weights, sequence * heads + head, query, keys.start);
                        weights[seen..].fill(0.0);
                        d_scores[seen..].fill(0.0);
                    });
                    let weights = MatRef::strided(weights, m, n, KEY_TILE, 1)?;
                    let d_scores = MatRef::strided(d_scores, m, n, KEY_TILE, 1)?;
                    tile_product(kernel, weights.t(), d_out).beta(1.0).run(d_v.block(keys.clone(), 0..head_size))?;
                    tile_product(kernel, d_scores.t(), q).beta(1.0).run(d_k.block(keys, 0..head_size))?;
                    tile_product(kernel, d_scores, k).beta(1.0).run(d_q.block(queries.clone(), 0..head_size))?;
                }
            }
        }
        Ok(())
    })
}

/// Turns one query's raw scores into its weights, and the weights' gradient into the raw scores'.
#[inline(always)]
fn softmax_backward<S: Simd>(s: S, scores: &mut [f32], gradient: &mut [f32], scale: f32, log_sum: f32, mean: f32) {
    for j in s.steps(scores.len()) {
        let weight = s.exp(s.load(&scores[j..]) * s.splat(scale) - s.splat(log_sum));
        let d_score = weight * (s.load(&gradient[j..]) - s.splat(mean)) * s.splat(scale);
        s.store(&mut scores[j..], weight);
        s.store(&mut gradient[j..], d_score);
    }
}
