//! How a product is shared out. The caches and the thread count only move the borders between blocks of C, which
//! never changes a bit.

use super::pack::panel_len;
use super::plan::{DOT_SIDE, Path, Plan, RIDING_COLS, SKINNY_ROWS, even_share};
use super::{Matmul, Source, thin};
use crate::buffer::SCRATCH_BYTES;
use crate::caches::second_level_cache;
use crate::simd::MAX_LANES;
use crate::view::Geometry;
use std::ops::Range;

/// Below this depth, reading the operands costs little beside writing the result.
const SHALLOW: usize = 64;
/// A task on the transposed path sums a block of about this size in scratch, the wider if the cache has room.
const TRANSPOSED_ROWS: usize = 96;
const TRANSPOSED_COLS: [usize; 2] = [768, 1024];
/// A task that packs both operands needs about so many values of C to repay that.
const SMALL_BLOCK: usize = 1 << 15;
/// Multiply-adds that repay waking one more thread.
const WORK_PER_THREAD: usize = 1 << 18;

pub(super) struct Tasks {
    pub threads: usize,
    c: Geometry,
    /// A task is `mc` rows by `nc` columns of C, in panels of `nr`.
    mc: usize,
    nc: usize,
    nr: usize,
    /// This many of the last blocks are each two tasks, so that threads of unequal speed finish together.
    halved: usize,
}

impl Tasks {
    pub fn new(product: &Matmul, plan: &Plan, c: &Geometry) -> Self {
        let (&Plan { path, micro, .. }, m, n, k) = (plan, c.rows, c.cols, product.a.cols());
        // Memory, not arithmetic, limits a thin product: count its short side as a whole tile.
        let work = [m.max(8), n.max(8), k.max(8), c.batch].into_iter().fold(1, usize::saturating_mul);
        let unit_threads = product.kernel.unit.filter(|_| !micro.strided).map(|unit| unit.threads);
        let mut threads = product.max_threads.or(unit_threads).unwrap_or(usize::MAX).min(work / WORK_PER_THREAD).max(1);
        if threads > 1 {
            threads = threads.min(rayon::current_num_threads());
        }

        let nc = even_share(n, widest_block(product, plan).min(n), micro.nr);
        let mut tasks = Self { threads, c: *c, mc: m, nc, nr: micro.nr, halved: 0 };
        let Self { mc, nc, .. } = &mut tasks;
        match path {
            Path::Transposed => {
                // A task packs its rows of A, so they are shared out first. Few rows repay reading all of B.
                *mc = even_share(m, m.div_ceil(threads).clamp(TRANSPOSED_ROWS / 2, TRANSPOSED_ROWS), micro.nr);
                let widest = TRANSPOSED_COLS[usize::from(second_level_cache() >= 1 << 20)];
                *nc = even_share(n, n.div_ceil(threads.div_ceil(m.div_ceil(*mc))).min(widest), micro.nr);
            }
            Path::Thin => {
                let wide = if m <= thin::NARROW { nc } else { mc };
                *wide = even_share(*wide, wide.div_ceil(threads).min(thin::WIDE), MAX_LANES);
            }
            _ if threads == 1 => {}
            _ if micro.input.is_blocked() => tasks.split_rows_first(micro.mr, k),
            _ => tasks.split_longer_side(plan),
        }
        let may_halve = threads > 1 && path != Path::Thin && !micro.input.is_blocked();
        if may_halve && tasks.count() > threads && tasks.nc >= 4 * micro.nr {
            tasks.halved = threads;
        }
        tasks
    }

    /// Several tasks a thread even out the finish. Short tasks repack B and narrow ones reread A.
    fn split_longer_side(&mut self, &Plan { path, micro, kc, .. }: &Plan) {
        let (m, n, nr) = (self.c.rows, self.c.cols, self.nr);
        let each = match path {
            // Each task lays out all of the short operand.
            Path::Dot if m.min(n) > DOT_SIDE => 1,
            Path::Narrow => 1,
            Path::Dot => 2,
            _ if m <= SKINNY_ROWS => 1,
            Path::Tiled { pack_a: true, .. } if m * n <= self.threads * SMALL_BLOCK => 1,
            _ => 3,
        };
        let row_unit = if matches!(path, Path::Tiled { pack_a: true, .. }) { micro.a_panel } else { micro.mr };
        let shortest = if kc < SHALLOW && matches!(path, Path::Tiled { .. }) { 64 } else { usize::MAX };
        let (mut row_parts, mut col_parts) = (1, n.div_ceil(self.nc));
        while self.count() < self.threads * each && (self.mc > row_unit || self.nc > nr) {
            if self.nc > nr && (self.nc * 2 >= self.mc && self.mc <= shortest || self.mc <= row_unit) {
                col_parts += 1;
                self.nc = n.div_ceil(col_parts).next_multiple_of(nr);
            } else {
                row_parts += 1;
                self.mc = m.div_ceil(row_parts).next_multiple_of(row_unit);
            }
        }
    }

    /// On integers, tasks side by side would each round the same rows of A. But each reads all its columns of B, which
    /// takes more rows to repay once they come from memory.
    fn split_rows_first(&mut self, mr: usize, k: usize) {
        let (m, n, threads, blocks) = (self.c.rows, self.c.cols, self.threads, self.c.cols.div_ceil(self.nc));
        let fewest_rows = if k.saturating_mul(self.nc) <= 2 * second_level_cache() { 24 } else { 48 };
        let row_parts = (3 * threads).div_ceil(blocks).min(m / fewest_rows).max(1);
        let row_parts = if row_parts > threads { row_parts / threads * threads } else { row_parts };
        self.mc = m.div_ceil(row_parts).next_multiple_of(mr);
        let col_parts =
            if row_parts == 1 { blocks.next_multiple_of(threads) } else { blocks.max(threads.div_ceil(row_parts)) };
        self.nc = n.div_ceil(col_parts).next_multiple_of(self.nr);
    }

    pub fn count(&self) -> usize {
        self.c.batch * self.c.rows.div_ceil(self.mc) * self.c.cols.div_ceil(self.nc) + self.halved
    }

    /// The matrix, rows and columns of one task. Half of a ragged block may be empty.
    pub fn get(&self, index: usize) -> (usize, Range<usize>, Range<usize>) {
        let (c, mc, nc) = (&self.c, self.mc, self.nc);
        let (down, across) = (c.rows.div_ceil(mc), c.cols.div_ceil(nc));
        let (blocks, half) = (c.batch * down * across, (nc / 2).next_multiple_of(self.nr));
        let (block, within) = match index {
            _ if index < blocks - self.halved => (index, 0..nc),
            _ if index < blocks => (index, 0..half),
            _ => (index - self.halved, half..nc),
        };
        let (row, col) = (block / across % down * mc, block % across * nc);
        let cols = c.cols.min(col + within.start)..c.cols.min(col + within.end);
        (block / across / down, row..c.rows.min(row + mc), cols)
    }
}

/// The most columns of B whose slice stays in cache, and fits in scratch if it is packed there.
fn widest_block(product: &Matmul, &Plan { path, micro, kc, carries_low_rank, .. }: &Plan) -> usize {
    let in_cache = (micro.block_bytes)(second_level_cache());
    let bytes = match (path, product.b) {
        (Path::Tiled { pack_b: false, .. }, Source::View(_)) => in_cache.min(256 << 10),
        (Path::Tiled { .. }, Source::Packed(_)) if micro.input.is_blocked() => in_cache,
        (Path::Tiled { .. }, _) if micro.strided => in_cache.min(SCRATCH_BYTES / 2),
        (Path::Tiled { .. }, _) => in_cache,
        _ => return usize::MAX,
    };
    let widest = (bytes / (4 * panel_len(micro, kc, micro.nr))).max(1) * micro.nr;
    if carries_low_rank { widest.min(RIDING_COLS) } else { widest }
}
