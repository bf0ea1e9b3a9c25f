//! Walks a product block by block.
//!
//! Each task owns a block of C and shares nothing with the others. For each slice of k it packs its
//! columns of B, which then stay in the second-level cache while every row of A passes over them.

use super::convert::{self, STAGING};
use super::dot::{dot_products, outer_product};
use super::micro::{Micro, Tile};
use super::pack::{pack, panel_len};
use super::plan::{Path, Plan};
use super::{Matmul, Position, Source};
use crate::arch::prefetch;
use crate::buffer::with_scratch;
use crate::parallel::{Region, for_each_task};
use crate::simd::MAX_LANES;
use crate::view::{MatMut, MatRef, pieces};
use std::ops::Range;

/// Computes a checked product whose C is not empty.
pub(super) fn run(product: &Matmul, c: MatMut) {
    let plan = Plan::new(product, &c.shape);
    let (m, n) = (c.rows(), c.cols());
    let (row_parts, col_parts) = (m.div_ceil(plan.mc), n.div_ceil(plan.nc));
    let tasks = c.shape.batch * row_parts * col_parts;
    // A product held to one thread is a piece of someone else's region.
    let _region = (product.max_threads != Some(1)).then(|| Region::of(tasks));
    for_each_task(tasks, plan.threads, &|index| {
        let (batch, index) = (index / (row_parts * col_parts), index % (row_parts * col_parts));
        let at = Position { batch, row: index / col_parts * plan.mc, col: index % col_parts * plan.nc };
        // SAFETY: each index is run once, and the blocks of different indices are disjoint.
        let block = unsafe { c.claim(batch, at.row..m.min(at.row + plan.mc), at.col..n.min(at.col + plan.nc)) };
        with_scratch(|scratch| Task { product, plan: &plan, at, c: block }.run(scratch));
    });
}

struct Task<'a> {
    product: &'a Matmul<'a>,
    plan: &'a Plan,
    at: Position,
    c: MatMut<'a>,
}

/// Where the items of an operand lie, in bytes: `step` leads along k, and `stride` to the next row
/// of A or the next panel of B.
#[derive(Clone, Copy)]
struct Items {
    start: *const u8,
    step: usize,
    stride: usize,
}

impl<'a> Task<'a> {
    fn run(mut self, scratch: &mut [f32]) {
        let (product, k) = (self.product, self.product.a.cols());
        match (self.plan.path, product.b) {
            _ if k == 0 => {
                for i in 0..self.c.rows() {
                    let beta = product.beta;
                    self.c.row(i).iter_mut().for_each(|value| *value = if beta == 0.0 { 0.0 } else { beta * *value });
                }
                self.finish(0..self.c.rows());
            }
            (Path::Dot, Source::View(b)) => {
                let (a, b) = (self.a_block(0..k), self.b_block(b, 0..k));
                dot_products(product, &mut self.c, a, b, scratch);
                self.finish(0..self.c.rows());
            }
            (Path::Outer, Source::View(b)) => {
                let (a, b) = (self.a_block(0..1), self.b_block(b, 0..1));
                outer_product(product, &mut self.c, a, b);
                self.finish(0..self.c.rows());
            }
            (path, _) => {
                for depth in pieces(0..k, self.plan.kc) {
                    self.multiply(path, depth, scratch);
                }
            }
        }
    }

    fn a_block(&self, depth: Range<usize>) -> MatRef<'a> {
        self.product.a.block(self.at.batch, self.at.row..self.at.row + self.c.rows(), depth)
    }

    fn b_block<'b>(&self, b: MatRef<'b>, depth: Range<usize>) -> MatRef<'b> {
        b.block(self.at.batch, depth, self.at.col..self.at.col + self.c.cols())
    }

    /// Adds the product over one slice of k to the block, and finishes the block after the last slice.
    fn multiply(&mut self, path: Path, depth: Range<usize>, scratch: &mut [f32]) {
        let (product, micro) = (self.product, self.plan.micro);
        let (k, cols) = (product.a.cols(), self.c.cols());
        let (staging, scratch) = scratch.split_at_mut(STAGING);
        let (a_scratch, b_scratch) = scratch.split_at_mut(panel_len(micro, self.plan.kc, micro.a_panel));
        let (pack_a, pack_b) = match path {
            Path::Tiled { pack_a, pack_b } => (pack_a, pack_b),
            Path::Dot | Path::Outer => (true, true),
        };
        let a_block = self.a_block(depth.clone());
        let b = self.b_items(pack_b, depth.clone(), b_scratch, staging);

        let tiles = self.c.rows().div_ceil(micro.mr) * cols.div_ceil(micro.nr);
        let mut ahead = match product.b {
            Source::View(b) if pack_b && depth.end < k => {
                Lookahead::new(self.b_block(b, depth.end..k.min(depth.end + self.plan.kc)), tiles)
            }
            _ => Lookahead::default(),
        };

        for panel_rows in pieces(0..self.c.rows(), micro.a_panel) {
            let a_panel = a_block.block(0, panel_rows.clone(), 0..depth.len());
            let a = self.a_items(pack_a, a_panel, a_scratch, staging);
            // The next panel of A is asked for meanwhile; it is in a far cache at best.
            let next_rows = panel_rows.end..self.c.rows().min(panel_rows.end + micro.a_panel);
            let mut a_ahead = Lookahead::new(
                a_block.block(0, next_rows, 0..depth.len()),
                micro.a_panel / micro.mr * cols.div_ceil(micro.nr),
            );
            for rows in pieces(panel_rows.clone(), micro.mr) {
                let mut tile = Tile {
                    rows: rows.len(),
                    cols: 0,
                    steps: depth.len().div_ceil(micro.group),
                    a: a.start.wrapping_add((rows.start - panel_rows.start) * a.stride),
                    a_stride: a.stride,
                    a_step: a.step,
                    b: b.start,
                    b_step: b.step,
                    c: self.c.start.wrapping_add(rows.start * self.c.shape.row_stride),
                    c_stride: self.c.shape.row_stride,
                    alpha: product.alpha,
                    beta: if depth.start == 0 { product.beta } else { 1.0 },
                };
                for tile_cols in pieces(0..cols, micro.nr) {
                    ahead.advance();
                    a_ahead.advance();
                    tile.cols = tile_cols.len();
                    // SAFETY: the tile lies in this task's block of C, and its operands in views of checked
                    // shapes or in panels just packed for this micro-kernel, which detection made available.
                    unsafe { (micro.run)(&tile) };
                    (tile.b, tile.c) = (tile.b.wrapping_add(b.stride), tile.c.wrapping_add(micro.nr));
                }
                if depth.end == k {
                    self.finish(rows);
                }
            }
        }
    }

    fn a_items(&self, pack_a: bool, a: MatRef, scratch: &mut [f32], staging: &mut [f32]) -> Items {
        let (kernel, micro, item) = (self.product.kernel, self.plan.micro, self.plan.micro.item_bytes());
        if !pack_a {
            return Items {
                start: a.start,
                step: a.shape.col_stride * item,
                stride: a.shape.row_stride * micro.input.bytes(),
            };
        }
        if micro.strided && kernel.rounds_to_bf16 && a.has_f32_rows() {
            // Only the values change, so the rows need no transposing.
            let len = a.cols().div_ceil(micro.group);
            (0..a.rows()).for_each(|i| convert::store(kernel, micro.input, &mut scratch[i * len..][..len], a.row(i)));
            return Items { start: scratch.as_ptr().cast(), step: item, stride: len * item };
        }
        pack(kernel, micro, scratch, a.t(), micro.a_panel, staging);
        Items { start: scratch.as_ptr().cast(), step: micro.a_panel * item, stride: item }
    }

    fn b_items(&self, pack_b: bool, depth: Range<usize>, scratch: &mut [f32], staging: &mut [f32]) -> Items {
        let micro: &Micro = self.plan.micro;
        let step = micro.nr * micro.item_bytes();
        match self.product.b {
            Source::Packed(b) => {
                let panel = b.panels[self.at.col / micro.nr * b.panel_len..].as_ptr().cast::<u8>();
                Items { start: panel.wrapping_add(depth.start / micro.group * step), step, stride: b.panel_len * 4 }
            }
            Source::View(b) => {
                let b = self.b_block(b, depth);
                // A ragged block is packed all the same: its last vector would reach past the view.
                if !pack_b && b.cols().is_multiple_of(MAX_LANES) {
                    return Items { start: b.start, step: b.shape.row_stride * 4, stride: step };
                }
                pack(self.product.kernel, micro, scratch, b, micro.nr, staging);
                Items { start: scratch.as_ptr().cast(), step, stride: panel_len(micro, b.rows(), micro.nr) * 4 }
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

/// Prefetches an operand's next block, a few lines for each tile, so that it is in cache when its turn comes.
#[derive(Default)]
struct Lookahead {
    run: usize,
    run_bytes: usize,
    run_stride: usize,
    runs_left: usize,
    offset: usize,
    lines_per_tile: usize,
}

impl Lookahead {
    fn new(block: MatRef, tiles: usize) -> Self {
        if block.shape.is_empty() {
            return Self::default();
        }
        let block = if block.shape.col_stride == 1 { block } else { block.t() };
        if block.shape.col_stride != 1 || block.number.is_blocked() {
            return Self::default();
        }
        let run_bytes = block.cols() * block.number.bytes();
        Self {
            run: block.start.addr(),
            run_bytes,
            run_stride: block.shape.row_stride * block.number.bytes(),
            runs_left: block.rows(),
            offset: 0,
            lines_per_tile: (run_bytes.div_ceil(64) * block.rows()).div_ceil(tiles).min(128),
        }
    }

    #[inline]
    fn advance(&mut self) {
        for _ in 0..self.lines_per_tile {
            if self.runs_left == 0 {
                return;
            }
            prefetch(std::ptr::without_provenance(self.run + self.offset));
            self.offset += 64;
            if self.offset >= self.run_bytes {
                (self.run, self.offset, self.runs_left) =
                    (self.run.wrapping_add(self.run_stride), 0, self.runs_left - 1);
            }
        }
    }
}
