//! Walks a product block by block.
//!
//! Each task owns a block of C and shares nothing with the others. For each slice of k it packs its
//! columns of B, which then stay in cache while the rows of A pass over them, a strip at a time.

use super::convert::{self, STAGING, pack};
use super::dot::{dot_products, sums_of_packed_rows, sums_of_rows};
use super::lookahead::Lookahead;
use super::micro::{Micro, Tail, Tile};
use super::pack::{pack_floats, panel_len};
use super::plan::{Path, Plan};
use super::{Matmul, Position, Source, thin, transposed};
use crate::buffer::with_scratch;
use crate::parallel::{Region, for_each_task};
use crate::simd::MAX_LANES;
use crate::view::{MatMut, MatRef, pieces};
use std::ops::Range;

/// Computes a checked product whose C is not empty.
pub(super) fn run(product: &Matmul, plan: &Plan, c: MatMut) {
    let tasks = plan.tasks(&c.shape);
    // A product held to one thread is a piece of someone else's region.
    let _region = (product.max_threads != Some(1)).then(|| Region::of(tasks));
    for_each_task(tasks, plan.threads, &|index| {
        let (batch, rows, cols) = plan.task(&c.shape, index);
        if !cols.is_empty() {
            let at = Position { batch, row: rows.start, col: cols.start };
            // SAFETY: each index is run once, and the blocks of different indices are disjoint.
            let block = unsafe { c.claim(batch, rows, cols) };
            with_scratch(|scratch| Task { product, plan, at, c: block }.run(scratch));
        }
    });
}

struct Task<'a> {
    product: &'a Matmul<'a>,
    plan: &'a Plan,
    at: Position,
    c: MatMut<'a>,
}

/// Where the items of an operand lie, in bytes: `step` leads along k, `stride` to the next row of A or column
/// of B within a panel, and `panel` to the next panel.
#[derive(Clone, Copy)]
struct Items {
    start: *const u8,
    step: usize,
    stride: usize,
    panel: usize,
}

impl Items {
    fn packed(micro: &Micro, panels: &[f32], depth: usize, width: usize) -> Self {
        let (start, stride) = (panels.as_ptr().cast(), micro.item_bytes());
        Self { start, step: width * stride, stride, panel: panel_len(micro, depth, width) * 4 }
    }
}

impl<'a> Task<'a> {
    fn run(mut self, scratch: &mut [f32]) {
        let (product, k) = (self.product, self.product.a.cols());
        let a = self.a_block(0..k);
        match (self.plan.path, product.b) {
            _ if k == 0 => {
                for i in 0..self.c.rows() {
                    let beta = product.beta;
                    self.c.row(i).iter_mut().for_each(|value| *value = if beta == 0.0 { 0.0 } else { beta * *value });
                }
            }
            (Path::Dot, Source::View(b)) => {
                let b = self.b_block(b, 0..k);
                dot_products(product, &mut self.c, a, b, scratch);
            }
            (Path::Rows, Source::View(b)) => {
                let b = self.b_block(b, 0..k);
                sums_of_rows(product, &mut self.c, a, b);
            }
            (Path::Thin, Source::View(b)) => {
                let b = self.b_block(b, 0..k);
                thin::multiply(product, &mut self.c, a, b, scratch);
            }
            (Path::Rows, Source::Packed(b)) => {
                sums_of_packed_rows(product, &mut self.c, a, (b, self.at.col), self.plan.kc);
            }
            (Path::Transposed, Source::Transposed(b)) => {
                transposed::multiply(product, self.plan, &mut self.c, self.at, b, scratch);
            }
            (path, _) => return pieces(0..k, self.plan.kc).for_each(|depth| self.multiply(path, depth, scratch)),
        }
        self.finish(0..self.c.rows());
    }

    fn a_block(&self, depth: Range<usize>) -> MatRef<'a> {
        self.product.a.block(self.at.batch, self.at.row..self.at.row + self.c.rows(), depth)
    }

    fn b_block<'b>(&self, b: MatRef<'b>, depth: Range<usize>) -> MatRef<'b> {
        b.block(self.at.batch, depth, self.at.col..self.at.col + self.c.cols())
    }

    /// Adds the product over one slice of k to the block, and finishes the block after the last slice.
    fn multiply(&mut self, path: Path, depth: Range<usize>, scratch: &mut [f32]) {
        let (product, &Plan { micro, strip, kc, .. }) = (self.product, self.plan);
        let (k, rows, cols) = (product.a.cols(), self.c.rows(), self.c.cols());
        let (height, a_block) = (strip.max(micro.a_panel), self.a_block(depth.clone()));
        let (staging, scratch) = scratch.split_at_mut(STAGING);
        let (tail, scratch) = match product.low_rank.filter(|_| depth.end == k) {
            Some([a, b]) => {
                let (len, b) = (a.cols() * micro.nr, self.b_block(b, 0..a.cols()));
                let (panels, scratch) = scratch.split_at_mut((len * cols.div_ceil(micro.nr)).next_multiple_of(32));
                pack_floats(product.kernel, panels, len, b, micro.nr);
                (Tail::of(a.block(0, self.at.row..self.at.row + rows, 0..a.cols()), panels, micro.nr), scratch)
            }
            None => (Tail::default(), scratch),
        };
        let (a_scratch, b_scratch) = scratch.split_at_mut(panel_len(micro, kc, micro.a_panel) * height / micro.a_panel);
        let (pack_a, pack_b) = match path {
            Path::Tiled { pack_a, pack_b } => (pack_a, pack_b),
            _ => (true, true),
        };
        let b = self.b_items(pack_b, depth.clone(), b_scratch, staging);
        let tiles = |rows: usize| rows.div_ceil(micro.mr) * cols.div_ceil(micro.nr);
        let mut b_ahead = match product.b {
            Source::View(b) if pack_b && depth.end < k => {
                Lookahead::new(self.b_block(b, depth.end..k.min(depth.end + kc)), tiles(rows))
            }
            // A packed B comes from memory during the first strip, so each panel is asked for during the one before.
            Source::Packed(b) if !pack_b && cols > micro.nr => {
                let later = b.runs(depth.clone(), self.at.col + micro.nr..self.at.col + cols);
                Lookahead::new(later, strip.div_ceil(micro.mr) * later.rows())
            }
            _ => Lookahead::default(),
        };

        for held in pieces(0..rows, height) {
            let a = self.a_items(pack_a, a_block.block(0, held.clone(), 0..depth.len()), a_scratch, staging);
            // The next rows of A are asked for meanwhile; they are in a far cache at best.
            let next = a_block.block(0, held.end..rows.min(held.end + height), 0..depth.len());
            let mut a_ahead = Lookahead::new(next, tiles(height));
            for strip in pieces(held.clone(), strip) {
                let a = Items { start: a.start.wrapping_add((strip.start - held.start) * a.stride), ..a };
                self.multiply_strip(strip.clone(), &depth, [a, b], tail, || {
                    b_ahead.advance();
                    a_ahead.advance();
                });
                if depth.end == k {
                    self.finish(strip);
                }
            }
        }
    }

    /// Runs the tiles of some rows: down the strip on one panel of B, and then on the next.
    #[inline(always)]
    fn multiply_strip(
        &mut self,
        rows: Range<usize>,
        depth: &Range<usize>,
        [a, b]: [Items; 2],
        tail: Tail,
        mut between: impl FnMut(),
    ) {
        let (&Micro { mr, nr, a_panel, group, run, .. }, c_stride) = (self.plan.micro, self.c.shape.row_stride);
        let mut tile = Tile {
            rows: 0,
            cols: 0,
            steps: depth.len().div_ceil(group),
            a: a.start,
            a_stride: a.stride,
            a_step: a.step,
            a_in_panels: false,
            tail,
            b: b.start,
            b_step: b.step,
            c: self.c.start,
            c_stride,
            alpha: self.product.alpha,
            beta: if depth.start == 0 { self.product.beta } else { 1.0 },
        };
        for (index, cols) in pieces(0..self.c.cols(), nr).enumerate() {
            let (mut row, mut panel, mut within) = (rows.start, a.start, 0);
            while row < rows.end {
                between();
                (tile.rows, tile.cols) = (mr.min(rows.end - row), cols.len());
                tile.a = panel.wrapping_add(within * a.stride);
                tile.tail = tail.moved(row, index);
                tile.c = self.c.start.wrapping_add(row * c_stride + cols.start);
                // SAFETY: the tile lies in this task's block of C, and its operands in views of checked
                // shapes or in panels just packed for this micro-kernel, which detection made available.
                unsafe { run(&tile) };
                (row, within) = (row + mr, within + mr);
                if within == a_panel {
                    (panel, within) = (panel.wrapping_add(a.panel), 0);
                }
            }
            tile.b = tile.b.wrapping_add(b.panel);
        }
    }

    fn a_items(&self, pack_a: bool, a: MatRef, scratch: &mut [f32], staging: &mut [f32]) -> Items {
        let (kernel, micro, item) = (self.product.kernel, self.plan.micro, self.plan.micro.item_bytes());
        let in_rows = |start, step, stride| Items { start, step, stride, panel: micro.a_panel * stride };
        if !pack_a {
            return in_rows(a.start, a.shape.col_stride * item, a.shape.row_stride * micro.input.bytes());
        }
        if micro.strided && kernel.rounds_to_bf16 && a.has_f32_rows() {
            // Only the values change, so the rows need no transposing.
            let len = a.cols().div_ceil(micro.group);
            (0..a.rows()).for_each(|i| convert::store(kernel, micro.input, &mut scratch[i * len..][..len], a.row(i)));
            return in_rows(scratch.as_ptr().cast(), item, len * item);
        }
        pack(kernel, micro, scratch, a.t(), micro.a_panel, staging);
        Items::packed(micro, scratch, a.cols(), micro.a_panel)
    }

    fn b_items(&self, pack_b: bool, depth: Range<usize>, scratch: &mut [f32], staging: &mut [f32]) -> Items {
        let micro: &Micro = self.plan.micro;
        let (kernel, cols) = (self.product.kernel, self.at.col..self.at.col + self.c.cols());
        let len = panel_len(micro, depth.len(), micro.nr);
        match self.product.b {
            Source::Packed(b) if pack_b => {
                for (to, cols) in scratch.chunks_mut(len).zip(pieces(cols, micro.nr)) {
                    pack(kernel, micro, to, b.block(depth.clone(), cols), micro.nr, staging);
                }
                Items::packed(micro, scratch, depth.len(), micro.nr)
            }
            // A square at a time, which is as much as is contiguous on both sides.
            Source::Transposed(b) => {
                for (index, cols) in pieces(cols, micro.nr).enumerate() {
                    for rows in pieces(depth.clone(), micro.nr) {
                        let to = &mut scratch
                            [index * len + (rows.start - depth.start) * micro.nr * micro.input.bytes() / 4..];
                        pack(kernel, micro, to, b.block(cols.clone(), rows).t(), micro.nr, staging);
                    }
                }
                Items::packed(micro, scratch, depth.len(), micro.nr)
            }
            Source::Packed(b) => {
                let whole = Items::packed(micro, &b.panels[self.at.col / micro.nr * b.panel_len..], b.rows, micro.nr);
                let start = whole.start.wrapping_add(depth.start / micro.group * whole.step);
                Items { start, panel: b.panel_len * 4, ..whole }
            }
            Source::View(b) => {
                let b = self.b_block(b, depth);
                // A ragged block is packed all the same: its last vector would reach past the view.
                if !pack_b && b.cols().is_multiple_of(MAX_LANES) {
                    return Items { start: b.start, step: b.shape.row_stride * 4, stride: 4, panel: micro.nr * 4 };
                }
                pack(kernel, micro, scratch, b, micro.nr, staging);
                Items::packed(micro, scratch, b.rows(), micro.nr)
            }
        }
    }

    fn finish(&mut self, rows: Range<usize>) {
        let at = Position { row: self.at.row + rows.start, ..self.at };
        let mut strip = self.c.block(rows, 0..self.c.cols());
        // SAFETY: the strip lies in this task's block.
        unsafe { self.product.epilogue.apply(self.product.kernel, &mut strip, at) };
    }
}
