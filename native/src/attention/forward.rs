//! The forward pass: each tile of queries goes over its keys with a running maximum.

use super::sequences::{KEY_TILE, QUERY_TILE, Tile};
use super::tiles::{Keys, Meeting, padded, transpose, transpose_back};
use super::{AttentionShape, Ragged, decoding};
use crate::buffer::with_scratch_of;
use crate::error::{Result, same};
use crate::parallel::Region;
use crate::simd::{ABREAST, Simd, Vector, vectorize};
use crate::{Kernel, MatMut, MatRef};
use rayon::prelude::*;

struct Forward<'a> {
    kernel: Kernel,
    shape: AttentionShape,
    batch: Ragged<'a>,
    /// The rows' own keys and values, or the cache.
    kv: MatRef<'a>,
    has_cache: bool,
}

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
    let (heads, width, kv_width) = (shape.heads, shape.query_width(), shape.kv_width());
    let cache_rows = cache.as_ref().map(|cache| cache.len().checked_div(kv_width).unwrap_or(0));
    shape.check(batch, out.len(), log_sums.len())?;
    batch.check(cache_rows, shape.window)?;
    same("the length of the queries, keys and values", qkv.len(), batch.rows() * (width + kv_width))?;
    let qkv = MatRef::new(qkv, batch.rows(), width + kv_width)?;
    let mut kv = qkv.block(0, 0..qkv.rows(), width..qkv.cols());
    if let Some((cache, rows)) = cache.zip(cache_rows) {
        for (row, to) in
            batch.sequences.iter().flat_map(|sequence| sequence.own_rows().zip(sequence.new_cache_rows(shape.window)))
        {
            cache[to * kv_width..][..kv_width].copy_from_slice(kv.row(row));
        }
        kv = MatRef::new(cache, rows, kv_width)?;
    }
    let (out, log_sums) = (MatMut::new(out, batch.queries(), width)?, MatMut::new(log_sums, batch.queries(), heads)?);

    let pass = Forward { kernel, shape, batch, kv, has_cache: cache_rows.is_some() };
    // In decoding, the heads that share their keys are one task.
    let abreast = if shape.decodes { heads / shape.kv_heads } else { 1 };
    let tasks = |sequence| heads / abreast * batch.query_tiles(sequence).count();
    let sequences = 0..batch.sequences.len();
    let _region = Region::of(sequences.clone().map(tasks).sum());
    sequences.into_par_iter().with_max_len(1).try_for_each(|sequence| {
        (0..tasks(sequence)).into_par_iter().with_max_len(1).try_for_each(|task| {
            // A head's tiles follow one another, so that its keys are still in cache.
            let tiles = batch.query_tiles(sequence).count();
            let (tile, head) = (task % tiles, task / tiles * abreast);
            let (queries, outputs) = batch.query_tiles(sequence).nth(tile).expect("it was counted");
            let columns = head * shape.head_size..(head + abreast) * shape.head_size;
            let q = qkv.block(0, queries.rows.clone(), columns.clone());
            // SAFETY: each task has its own queries of its own heads.
            let outputs =
                unsafe { [out.claim(0, outputs.clone(), columns), log_sums.claim(0, outputs, head..head + abreast)] };
            let attend = if shape.decodes { Forward::one_by_one } else { Forward::tile };
            attend(&pass, sequence, head, &queries, q, outputs)
        })
    })
}

impl<'a> Forward<'a> {
    fn keys_and_values(&self, head: usize, keys: &Tile) -> [MatRef<'a>; 2] {
        let AttentionShape { heads, kv_heads, .. } = self.shape;
        [0, kv_heads]
            .map(|first| self.kv.block(0, keys.rows.clone(), self.shape.columns(first + head / (heads / kv_heads))))
    }

    /// `q` has all the heads that share the keys of `head`.
    fn one_by_one(
        &self,
        sequence: usize,
        head: usize,
        queries: &Tile,
        q: MatRef,
        [mut out, mut log_sums]: [MatMut; 2],
    ) -> Result<()> {
        (0..q.rows()).try_for_each(|row| {
            let query = Tile { rows: row..row + 1, position: queries.position + row };
            let tiles = self.batch.key_tiles(sequence, &query, self.has_cache, self.shape.window);
            let tiles = tiles.map(|keys| self.keys_and_values(head, &keys));
            decoding::attend(self.kernel, &self.shape, q.row(row), tiles, [out.row(row), log_sums.row(row)])
        })
    }

    /// `q` has a row for each of the `queries`. A row's sums do not depend on the others.
    fn tile(
        &self,
        sequence: usize,
        head: usize,
        queries: &Tile,
        q: MatRef,
        [out, mut log_sums]: [MatMut; 2],
    ) -> Result<()> {
        let (kernel, shape, len) = (self.kernel, &self.shape, padded(q.cols()) * QUERY_TILE);
        with_scratch_of(2 * len + KEY_TILE * (QUERY_TILE + padded(q.cols())), |scratch| {
            let (q_columns, scratch) = scratch.split_at_mut(len);
            let (out_columns, scratch) = scratch.split_at_mut(len);
            let (scores, spare) = scratch.split_at_mut(KEY_TILE * QUERY_TILE);
            let out_columns = &mut out_columns[..q.cols() * QUERY_TILE];
            transpose(kernel, q_columns, q);
            // For each query, the largest score so far and the sum of exp(score - largest). A window may hide a whole
            // tile from it, so the first is finite.
            let (mut peaks, mut sums) = ([f32::MIN; QUERY_TILE], [0.0; QUERY_TILE]);
            for (turn, keys) in self.batch.key_tiles(sequence, queries, self.has_cache, self.shape.window).enumerate() {
                let meeting = Meeting { kernel, shape, sequence, head, queries, keys: &keys };
                let [k, v] = self.keys_and_values(head, &keys);
                meeting.score(scores, k, q_columns);
                vectorize!(kernel, |s| for (cols, seen) in meeting.panels() {
                    for j in cols.step_by(s.lanes()) {
                        let (scores, old_peak) = (meeting.hide(s, scores, j, seen), s.load(&peaks[j..]));
                        let (peak, sum) = softmax_columns(s, scores, j, shape.scale, old_peak);
                        let shrink = s.exp(old_peak - peak);
                        if turn > 0 {
                            scale_columns(s, &mut out_columns[j..], shrink);
                        }
                        let sum = s.load(&sums[j..]).mul_add(shrink, sum);
                        s.store(&mut sums[j..], sum);
                        s.store(&mut peaks[j..], peak);
                    }
                });
                meeting.mask(scores);
                meeting.sum_over_keys(out_columns, meeting.gathered(v, spare), scores, f32::from(turn > 0));
            }
            vectorize!(kernel, |s| for j in s.steps(q.rows()) {
                scale_columns(s, &mut out_columns[j..], s.splat(1.0) / s.load(&sums[j..]));
            });
            (0..q.rows()).for_each(|i| log_sums.row(i)[0] = peaks[i] + sums[i].ln());
            transpose_back(kernel, out, out_columns, q_columns);
        })
    }
}

/// Turns the vector of columns at `j` from raw scores into `exp(score - peak)`. Returns the new peaks, and the sums.
#[inline(always)]
fn softmax_columns<S: Simd>(s: S, scores: &mut [Keys], j: usize, scale: f32, peak: S::V) -> (S::V, S::V) {
    assert!(j + S::LANES <= QUERY_TILE);
    let (scale, mut peaks) = (s.splat(scale), [s.splat(f32::NEG_INFINITY); ABREAST]);
    for keys in &*scores {
        for (peak, row) in peaks.iter_mut().zip(keys) {
            *peak = peak.max(s.load(&row[j..]));
        }
    }
    let (peak, mut sum) = (peak.max(peaks[0].max(peaks[1]).max(peaks[2].max(peaks[3])) * scale), s.splat(0.0));
    for keys in scores {
        let mut exponents = peaks;
        for (exponent, row) in exponents.iter_mut().zip(&*keys) {
            *exponent = s.load(&row[j..]) * scale - peak;
        }
        for (weight, row) in s.exp_of_each(exponents).into_iter().zip(keys) {
            s.store(&mut row[j..], weight);
            sum = sum + weight;
        }
    }
    (peak, sum)
}

#[inline(always)]
fn scale_columns<S: Simd>(s: S, matrix: &mut [f32], factors: S::V) {
    for row in matrix.chunks_mut(QUERY_TILE) {
        s.store(row, s.load(row) * factors);
    }
}
