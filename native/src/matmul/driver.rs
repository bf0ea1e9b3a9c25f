//! Walks a product block by block.
//!
//! Each task owns a block of C and shares nothing with the others. For each slice of k it packs its
//! columns of B, which then stay in cache while the rows of A pass over them, a strip at a time.

use super::convert::{self, STAGING, pack};
use super::dot::{dot_products, sums_of_packed_rows, sums_of_rows};
use super::integer::{SELF_FETCHING_ROWS, quantize};
use super::lookahead::{Lookahead, Share};
use super::micro::{Micro, Tail, Tile};
use super::pack::{pack_floats, panel_len};
use super::plan::{Path, Plan};
use super::tasks::Tasks;
use super::{Matmul, Operand, Position, Source, narrow, thin, transposed};
use crate::buffer::with_scratch;
use crate::numbers::BLOCK;
use crate::parallel::{Region, for_each_task};
use crate::simd::MAX_LANES;
use crate::view::{MatMut, MatRef, pieces};
use std::ops::Range;

/// Computes a checked product whose C is not empty.
pub(super) fn run(product: &Matmul, plan: &Plan, c: MatMut) {
    let tasks = Tasks::new(product, plan, &c.shape);
    // A product held to one thread is a piece of someone else's region.
    let _region = (product.max_threads != Some(1)).then(|| Region::of(tasks.count()));
    for_each_task(tasks.count(), tasks.threads, &|index, following| {
        let (batch, rows, cols) = tasks.get(index);
        if !cols.is_empty() {
            let at = Position { batch, row: rows.start, col: cols.start };
            let following = following.map(|index| tasks.get(index));
            // SAFETY: each index is run once, and the blocks of different indices are disjoint.
            let block = unsafe { c.claim(batch, rows, cols) };
            with_scratch(|scratch| Task { product, plan, at, c: block, following }.run(scratch));
        }
    });
}

struct Task<'a> {
    product: &'a Matmul<'a>,
    plan: &'a Plan,
    at: Position,
    c: MatMut<'a>,
    /// The matrix, rows and columns of this thread's next task, if that is known.
    following: Option<(usize, Range<usize>, Range<usize>)>,
}

/// Where the items of an operand lie, in bytes: `step` leads along k, `stride` to the next row of A or column
/// of B within a panel, and `panel` to the next panel.
#[derive(Clone, Copy)]
struct Items {
    start: *const u8,
    step: usize,
    stride: usize,
    panel: usize,
    /// Of A, in one panel.
    rows: usize,
}

impl Items {
    fn packed(micro: &Micro, panels: &[f32], depth: usize, width: usize) -> Self {
        let (start, stride) = (panels.as_ptr().cast(), micro.item_bytes());
        Self { start, step: micro.step_bytes(width), stride, panel: panel_len(micro, depth, width) * 4, rows: width }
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
            (Path::Narrow, Source::View(b)) => {
                let b = self.b_block(b, 0..k);
                narrow::multiply(product, &mut self.c, a, b, scratch);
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
            (Path::Tiled { pack_a, pack_b }, _) => {
                return pieces(0..k, self.plan.kc).for_each(|depth| self.multiply([pack_a, pack_b], depth, scratch));
            }
            _ => unreachable!("the plan chose the path by the operands"),
        }
        self.finish(0..self.c.rows());
    }

    fn own_rows(&self) -> Range<usize> {
        self.at.row..self.at.row + self.c.rows()
    }

    fn own_cols(&self) -> Range<usize> {
        self.at.col..self.at.col + self.c.cols()
    }

    fn a_block(&self, depth: Range<usize>) -> MatRef<'a> {
        self.product.a.block(self.at.batch, self.own_rows(), depth)
    }

    fn b_block<'b>(&self, b: MatRef<'b>, depth: Range<usize>) -> MatRef<'b> {
        b.block(self.at.batch, depth, self.own_cols())
    }

    /// Adds the product over one slice of k to the block, and finishes the block after the last slice.
    fn multiply(&mut self, [pack_a, pack_b]: [bool; 2], depth: Range<usize>, scratch: &mut [f32]) {
        let (product, &Plan { micro, strip, kc, .. }) = (self.product, self.plan);
        let (k, rows, cols) = (product.a.cols(), self.c.rows(), self.c.cols());
        let (height, a_block) = (strip.max(micro.a_panel), self.a_block(depth.clone()));
        let (staging, scratch) = scratch.split_at_mut(STAGING);
        let (tail, scratch) = match product.low_rank.filter(|_| depth.end == k) {
            Some([a, b]) => {
                let (len, b) = (a.cols() * micro.nr, self.b_block(b, 0..a.cols()));
                let (panels, scratch) = scratch.split_at_mut((len * cols.div_ceil(micro.nr)).next_multiple_of(32));
                pack_floats(product.kernel, panels, len, b, micro.nr);
                (Tail::of(a.block(0, self.own_rows(), 0..a.cols()), panels, micro.nr), scratch)
            }
            None => (Tail::default(), scratch),
        };
        let (a_scratch, b_scratch) = scratch.split_at_mut(match micro.input.is_blocked() {
            true => height * kc / BLOCK * micro.signs.block_bytes() / 4,
            false => panel_len(micro, kc, micro.a_panel) * height / micro.a_panel,
        });
        let b = self.b_items(pack_b, depth.clone(), b_scratch, staging);

        let rows_in_call = if pack_a && !micro.input.is_blocked() { strip.min(micro.a_panel) } else { strip };
        let calls = |rows: usize| rows.div_ceil(rows_in_call) * cols.div_ceil(micro.nr);
        let upcoming = self.upcoming(&depth);
        let mut ahead = [Lookahead::default(), Lookahead::default()];
        ahead[1] = match product.b {
            Source::View(_) if !pack_b => Lookahead::default(),
            _ if micro.input.is_blocked() && rows <= SELF_FETCHING_ROWS => Lookahead::default(),
            // The first strip takes long enough, or is all there is: each panel arrives during the one before.
            Source::Packed(b) if !pack_b && (!micro.has_wide_panels() || rows <= strip) => {
                let later = b.runs(depth.clone(), self.at.col + micro.nr..self.at.col + cols);
                Lookahead::new(later, strip.min(rows).div_ceil(rows_in_call) * later.rows())
            }
            b => upcoming.clone().map_or_else(Lookahead::default, |(batch, [_, cols, depth])| {
                Lookahead::new(Operand(b).memory(batch, depth, cols), calls(rows))
            }),
        };
        let mut share = Share::new();
        for held in pieces(0..rows, height) {
            let a = self.a_items(pack_a, a_block.block(0, held.clone(), 0..depth.len()), a_scratch, staging);
            // Wide panels leave the core no room to fetch rows that it will find by itself.
            if pack_a || !micro.has_wide_panels() {
                let next = match upcoming.clone().filter(|_| held.end == rows) {
                    Some((batch, [rows, _, depth])) => {
                        product.a.block(batch, rows.start..rows.end.min(rows.start + height), depth)
                    }
                    None => a_block.block(0, held.end..rows.min(held.end + height), 0..depth.len()),
                };
                ahead[0] = Lookahead::new(next, calls(held.len()));
            }
            for strip in pieces(held.clone(), strip) {
                let a = Items { start: a.start.wrapping_add((strip.start - held.start) * a.stride), ..a };
                self.multiply_strip(strip.clone(), &depth, [a, b], tail, &mut share, &mut ahead);
                if depth.end == k {
                    self.finish(strip);
                }
            }
        }
    }

    /// The matrix, and the rows, columns and slice of k, that this thread takes after `depth`, if that is known.
    fn upcoming(&self, depth: &Range<usize>) -> Option<(usize, [Range<usize>; 3])> {
        let (k, kc) = (self.product.a.cols(), self.plan.kc);
        if depth.end < k {
            return Some((self.at.batch, [self.own_rows(), self.own_cols(), depth.end..k.min(depth.end + kc)]));
        }
        let (batch, rows, cols) = self.following.clone().filter(|(_, _, cols)| !cols.is_empty())?;
        Some((batch, [rows, cols, 0..k.min(kc)]))
    }

    /// Runs the tiles of some rows: down the strip on one panel of B, and then on the next.
    #[inline(always)]
    fn multiply_strip(
        &mut self,
        rows: Range<usize>,
        depth: &Range<usize>,
        [a, b]: [Items; 2],
        tail: Tail,
        share: &mut Share,
        ahead: &mut [Lookahead],
    ) {
        let (micro @ &Micro { nr, run, .. }, c_stride) = (self.plan.micro, self.c.shape.row_stride);
        let mut tile = Tile {
            rows: 0,
            cols: 0,
            steps: depth.len().div_ceil(micro.step_depth()),
            a: a.start,
            a_stride: a.stride,
            a_step: a.step,
            a_in_panels: false,
            tail,
            ahead: &[],
            b: b.start,
            b_step: b.step,
            c: self.c.start,
            c_stride,
            alpha: self.product.alpha,
            beta: if depth.start == 0 { self.product.beta } else { 1.0 },
        };
        for (index, cols) in pieces(0..self.c.cols(), nr).enumerate() {
            for (panel, rows) in pieces(rows.clone(), a.rows).enumerate() {
                let tile = Tile {
                    rows: rows.len(),
                    cols: cols.len(),
                    a: a.start.wrapping_add(panel * a.panel),
                    tail: tail.moved(rows.start, index),
                    c: self.c.start.wrapping_add(rows.start * c_stride + cols.start),
                    ahead: share.take(ahead),
                    ..tile
                };
                // SAFETY: the tile lies in this task's block of C, and its operands in views of checked
                // shapes or in panels just packed for this micro-kernel, which detection made available.
                unsafe { run(&tile) };
            }
            tile.b = tile.b.wrapping_add(b.panel);
        }
    }

    fn a_items(&self, pack_a: bool, a: MatRef, scratch: &mut [f32], staging: &mut [f32]) -> Items {
        let (kernel, micro, item) = (self.product.kernel, self.plan.micro, self.plan.micro.item_bytes());
        let in_rows = |start, step, stride| Items { start, step, stride, panel: 0, rows: usize::MAX };
        if micro.input.is_blocked() {
            quantize(kernel, scratch, a, micro);
            return in_rows(
                scratch.as_ptr().cast(),
                micro.signs.block_bytes(),
                a.cols().div_ceil(BLOCK) * micro.signs.block_bytes(),
            );
        }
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
        let (kernel, cols) = (self.product.kernel, self.own_cols());
        match self.product.b {
            Source::Packed(_) | Source::Transposed(_) if pack_b => {
                convert::repack(kernel, micro, scratch, (Operand(self.product.b), [depth.clone(), cols]), staging);
                Items::packed(micro, scratch, depth.len(), micro.nr)
            }
            Source::Transposed(_) => unreachable!("tiles read a transpose only once it is packed"),
            Source::Packed(b) => {
                let whole = Items::packed(micro, &b.panels[self.at.col / micro.nr * b.panel_len..], b.rows, micro.nr);
                let start = whole.start.wrapping_add(depth.start / micro.step_depth() * whole.step);
                Items { start, panel: b.panel_len * 4, ..whole }
            }
            Source::View(b) => {
                let b = self.b_block(b, depth);
                if !pack_b && b.has_room_for_vectors() {
                    return Items {
                        start: b.start,
                        step: b.shape.row_stride * 4,
                        stride: 4,
                        panel: micro.nr * 4,
                        rows: 0,
                    };
                }
                // A lone panel is no wider than its vectors.
                let width = if micro.strided { micro.nr.min(b.cols().next_multiple_of(MAX_LANES)) } else { micro.nr };
                pack(kernel, micro, scratch, b, width, staging);
                Items::packed(micro, scratch, b.rows(), width)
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
