//! The forward pass: each tile of queries goes over its keys with a running maximum.

use super::sequences::Tile;
use super::{AttentionShape, KEY_TILE, QUERY_TILE, Ragged, Scores, tile_product};
use crate::error::{Result, same};
use crate::parallel::Region;
use crate::simd::vectorize;
use crate::softmax::{exponentiate, largest, scale};
use crate::{Kernel, MatMut, MatRef};
use rayon::prelude::*;
use std::ops::Range;

/// Each row of `qkv` holds all queries, then all keys, then all values. With a `cache` [rows, kv_width], the keys and
/// values are first stored there. `out` is [queries, query_width]; the backward pass needs `log_sums` [queries, heads].
pub fn attention(
    kernel: Kernel,
    shape: AttentionShape,
    batch: Ragged,
    [out, log_sums]: [&mut [f32]; 2],
    qkv: &[f32],
    cache: Option<&mut [f32]>,
) -> Result<()> {
    let (AttentionShape { heads, kv_heads, .. }, width, kv_width) = (shape, shape.query_width(), shape.kv_width());
    let cache_rows = cache.as_ref().map(|cache| cache.len().checked_div(kv_width).unwrap_or(0));
    shape.check(batch, out.len(), log_sums.len())?;
    batch.check(cache_rows)?;
    same("the length of the queries, keys and values", qkv.len(), batch.rows() * (width + kv_width))?;
    let qkv = MatRef::new(qkv, batch.rows(), width + kv_width)?;
    let mut kv = qkv.block(0, 0..qkv.rows(), width..qkv.cols());
    if let Some((cache, rows)) = cache.zip(cache_rows) {
        for (row, to) in batch.sequences.iter().flat_map(|sequence| sequence.own_rows().zip(sequence.new_cache_rows()))
        {
            cache[to * kv_width..][..kv_width].copy_from_slice(kv.row(row));
        }
        kv = MatRef::new(cache, rows, kv_width)?;
    }
    let (out, log_sums) = (MatMut::new(out, batch.queries(), width)?, MatMut::new(log_sums, batch.queries(), heads)?);

    let attend = |sequence: usize, head: usize, (queries, outputs): (Tile, Range<usize>)| {
        let (q, kv_head) = (qkv.block(0, queries.rows.clone(), shape.columns(head)), head / (heads / kv_heads));
        // SAFETY: each call has its own queries of its own head.
        let (mut out, mut log_sums) =
            unsafe { (out.claim(0, outputs.clone(), shape.columns(head)), log_sums.claim(0, outputs, head..head + 1)) };

        // For each query, the largest score so far and the sum of exp(score - largest).
        let (mut peaks, mut sums) = ([f32::NEG_INFINITY; QUERY_TILE], [0.0; QUERY_TILE]);
        let scores = &mut Scores([0.0; _]).0;
        for (turn, keys) in batch.key_tiles(sequence, &queries, cache_rows.is_some()).enumerate() {
            let [k, v] = [kv_head, kv_heads + kv_head].map(|head| kv.block(0, keys.rows.clone(), shape.columns(head)));
            tile_product(kernel, q, k.t()).run(MatMut::strided(scores, q.rows(), k.rows(), KEY_TILE)?)?;
            vectorize!(kernel, |s| for i in 0..q.rows() {
                let position = queries.position + i;
                let (seen, hidden) = scores[i * KEY_TILE..][..k.rows()].split_at_mut(keys.visible_from(position));
                hidden.fill(0.0);
                scale(s, seen, shape.scale);
                let peak = peaks[i].max(largest(s, seen));
                if turn > 0 && peak > peaks[i] {
                    let shrink = (peaks[i] - peak).exp();
                    scale(s, out.row(i), shrink);
                    sums[i] *= shrink;
                }
                sums[i] += exponentiate(s, seen, peak);
                peaks[i] = peak;
                shape.mask(kernel, seen, sequence, head, [position, keys.position]);
            });
            let weights = MatRef::strided(scores, q.rows(), k.rows(), KEY_TILE, 1)?;
            tile_product(kernel, weights, v).beta(f32::from(turn > 0)).run(out.block(0..q.rows(), 0..q.cols()))?;
        }
        vectorize!(kernel, |s| for i in 0..q.rows() {
            scale(s, out.row(i), 1.0 / sums[i]);
            log_sums.row(i)[0] = peaks[i] + sums[i].ln();
        });
        Ok(())
    };

    let (sequences, tasks) = (0..batch.sequences.len(), |sequence| heads * batch.query_tiles(sequence).count());
    let _region = Region::of(sequences.clone().map(tasks).sum());
    sequences.into_par_iter().with_max_len(1).try_for_each(|sequence| {
        (0..tasks(sequence)).into_par_iter().with_max_len(1).try_for_each(|task| {
            attend(sequence, task % heads, batch.query_tiles(sequence).nth(task / heads).expect("it was counted"))
        })
    })
}
