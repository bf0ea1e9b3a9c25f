//! What both passes do with one tile of queries and one of keys.
//!
//! Everything that belongs to the queries is kept transposed, a column for each: their scores are [keys, QUERY_TILE].
//! Keys and values are then the A of every product, which a micro-kernel reads where it lies, and the softmax runs down
//! the columns, a vector of queries at a time. The products skip each panel's share of the hidden half.

use super::AttentionShape;
use super::sequences::{QUERY_TILE, Tile};
use crate::matmul::micro::{self, Micro, store_tile};
use crate::matmul::pack_floats;
use crate::simd::{ABREAST, MAX_LANES, Simd, Vector, vectorize};
use crate::view::pieces;
use crate::{Kernel, MatMut, MatRef};
use std::ops::Range;

/// The scores of a few neighbouring keys.
pub(super) type Keys = [[f32; QUERY_TILE]; ABREAST];

/// One head's queries, and keys that they may see.
pub(super) struct Meeting<'a> {
    pub kernel: Kernel,
    pub shape: &'a AttentionShape,
    pub sequence: usize,
    pub head: usize,
    pub queries: &'a Tile,
    pub keys: &'a Tile,
}

/// `to` [cols, QUERY_TILE] becomes the transpose of `matrix`, padded with zeros.
pub(super) fn transpose(kernel: Kernel, to: &mut [f32], matrix: MatRef) {
    pack_floats(kernel, to, matrix.cols() * QUERY_TILE, matrix.t(), QUERY_TILE);
}

/// The reverse, by way of `spare` [QUERY_TILE, padded(cols)].
pub(super) fn transpose_back(kernel: Kernel, to: MatMut, transposed: &[f32], spare: &mut [f32]) {
    let (matrix, stride) = (columns(transposed, to.cols(), 0..to.rows()).t(), padded(to.cols()));
    pack_floats(kernel, spare, to.rows() * stride, matrix, stride);
    let tile = micro::Tile::of(to);
    // SAFETY: the tile is `to`, and its values were just laid out in padded rows.
    vectorize!(kernel, |s| unsafe { store_tile(s, &tile, spare.as_ptr(), stride) });
}

/// A row of `len` values, with room for whole vectors.
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
}

/// Some columns of the first rows of a matrix that has one for each query.
fn columns(matrix: &[f32], rows: usize, cols: Range<usize>) -> MatRef<'_> {
    MatRef::strided(&matrix[cols.start..], rows, cols.len(), QUERY_TILE, 1).expect("the matrix has these rows")
}

/// `c = a · b + beta * c` on the vector micro-kernel, with nothing packed. B's rows are `b_stride` apart.
fn multiply(kernel: Kernel, mut c: MatMut, a: MatRef, (b, b_stride): (&[f32], usize), beta: f32) {
    let (&Micro { nr, run, .. }, lanes) = (kernel.f32, vectorize!(kernel, |s| s.lanes()));
    assert!(
        a.rows() == c.rows() && a.cols() > 0 && b.len() >= (a.cols() - 1) * b_stride + c.cols().next_multiple_of(lanes)
    );
    for cols in pieces(0..c.cols(), nr) {
        let tile = micro::Tile {
            steps: a.cols(),
            a: a.start,
            a_stride: 4 * a.shape.row_stride,
            a_step: 4 * a.shape.col_stride,
            b: b[cols.start..].as_ptr().cast(),
            b_step: 4 * b_stride,
            beta,
            ..micro::Tile::of(c.block(0..c.rows(), cols.clone()))
        };
        // SAFETY: the tile is a block of c, a has its rows in f32, and b's length was just checked.
        unsafe { run(&tile) };
    }
}

impl Meeting<'_> {
    /// Each panel of the queries, in whole vectors, and how many of the keys its last query sees, if any.
    #[inline(always)]
    pub fn panels(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let lanes = vectorize!(self.kernel, |s| s.lanes());
        let panel = move |cols: Range<usize>| {
            (cols.start..cols.end.next_multiple_of(lanes), self.keys.visible_from(self.queries.position + cols.end - 1))
        };
        pieces(0..self.queries.rows.len(), self.kernel.f32.nr).map(panel).filter(|&(_, seen)| seen > 0)
    }

    /// `scores = of_keys · of_queries`, for [keys, head_size] and [head_size, QUERY_TILE].
    pub fn score(&self, scores: &mut [f32], of_keys: MatRef, of_queries: &[f32]) {
        for (cols, seen) in self.panels() {
            let c = MatMut::strided(&mut scores[cols.start..], seen, cols.len(), QUERY_TILE).expect("a tile fits");
            multiply(
                self.kernel,
                c,
                of_keys.block(0, 0..seen, 0..of_keys.cols()),
                (&of_queries[cols.start..], QUERY_TILE),
                0.0,
            );
        }
    }

    /// `sums = of_keysᵀ · weights + beta * sums`, which is [head_size, QUERY_TILE].
    pub fn sum_over_keys(&self, sums: &mut [f32], of_keys: MatRef, weights: &[f32], beta: f32) {
        for (cols, seen) in self.panels() {
            let c =
                MatMut::strided(&mut sums[cols.start..], of_keys.cols(), cols.len(), QUERY_TILE).expect("a tile fits");
            multiply(
                self.kernel,
                c,
                of_keys.block(0, 0..seen, 0..of_keys.cols()).t(),
                (&weights[cols.start..], QUERY_TILE),
                beta,
            );
        }
    }

    /// `sums += weights · of_queries`, for [keys, head_size] and [queries, padded(head_size)].
    pub fn sum_over_queries(&self, mut sums: MatMut, weights: &[f32], of_queries: &[f32]) {
        let (stride, mut done) = (padded(sums.cols()), 0);
        for (cols, seen) in self.panels() {
            // These keys are seen from this panel on.
            let (keys, queries) = (std::mem::replace(&mut done, seen)..seen, cols.start..self.queries.rows.len());
            let a = columns(weights, seen, queries.clone()).block(0, keys.clone(), 0..queries.len());
            multiply(
                self.kernel,
                sums.block(keys, 0..sums.cols()),
                a,
                (&of_queries[queries.start * stride..], stride),
                1.0,
            );
        }
    }

    /// Gives the vector of queries at `j` a score of minus infinity for the keys that they cannot see. Returns the scores
    /// of the `seen` keys, and of as many more as fill the last group.
    #[inline(always)]
    pub fn hide<'s, S: Simd>(&self, s: S, scores: &'s mut [f32], j: usize, seen: usize) -> &'s mut [Keys] {
        let rows = &mut scores.as_chunks_mut::<QUERY_TILE>().0[..seen.next_multiple_of(ABREAST)];
        let seen_by = |lane| self.keys.visible_from(self.queries.position + j + lane).min(seen);
        if seen_by(0) < rows.len() {
            let visible = s.gather(S::LANES, 0.0, |lane| seen_by(lane) as f32);
            for (key, row) in rows.iter_mut().enumerate().skip(seen_by(0)) {
                let score = s.splat(key as f32).if_less(visible, s.load(&row[j..]), s.splat(f32::NEG_INFINITY));
                s.store(&mut row[j..], score);
            }
        }
        if let Some(window) = self.shape.window {
            let too_old_for =
                |lane| window.oldest_seen_from(self.queries.position + j + lane).saturating_sub(self.keys.position);
            let too_old = s.gather(S::LANES, 0.0, |lane| too_old_for(lane) as f32);
            for (key, row) in rows.iter_mut().enumerate().take(too_old_for(S::LANES - 1)) {
                let score = s.splat(key as f32).if_less(too_old, s.splat(f32::NEG_INFINITY), s.load(&row[j..]));
                s.store(&mut row[j..], score);
            }
        }
        rows.as_chunks_mut().0
    }

    /// A copy of `of_keys` in `spare`, if that repays. [`Self::sum_over_keys`] passes over all its rows many times, and
    /// where they lie they may share a few sets of the cache, and each have a page of their own.
    pub fn gathered<'s>(&self, of_keys: MatRef<'s>, spare: &'s mut [f32]) -> MatRef<'s> {
        let (rows, stride) = (of_keys.rows(), padded(of_keys.cols()));
        if self.queries.rows.len() < QUERY_TILE / 2 {
            return of_keys;
        }
        pack_floats(self.kernel, spare, rows * stride, of_keys, stride);
        MatRef::strided(spare, rows, of_keys.cols(), stride, 1).expect("it was just laid out")
    }

    /// Applies any dropout to the weights, or to their gradient.
    pub fn mask(&self, weights: &mut [f32]) {
        let Some(dropout) = self.shape.dropout else { return };
        for (cols, seen) in self.panels() {
            let start = dropout.start(self.sequence, self.shape.heads, self.head, self.queries.position + cols.start);
            for (key, row) in (self.keys.position..).zip(weights.chunks_mut(QUERY_TILE).take(seen)) {
                dropout.mask.apply(self.kernel, &mut row[cols.clone()], start.wrapping_add(key), dropout.len);
            }
        }
    }
}
