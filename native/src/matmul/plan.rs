//! How a product is cut up.
//!
//! The path, the micro-kernel and `kc` fix the order of every sum, and depend on shapes and layouts
//! alone. The thread count only moves the borders between tasks, which never changes a bit.

use super::convert;
use super::micro::{Micro, pick_micro};
use super::{Matmul, Source, thin};
use crate::MatRef;
use crate::numbers::Number;
use crate::simd::MAX_LANES;
use crate::view::Geometry;
use std::ops::Range;

/// Up to this many rows or columns, a product of operands that both run along k is a set of dot products.
pub(super) const DOT_SIDE: usize = 4;
/// Beyond this depth, the short side of such a product would not fit in scratch.
const DOT_DEPTH: usize = 1 << 16;
/// Up to this many rows, B is used too few times to repay packing it.
const SKINNY_ROWS: usize = 12;
/// A matrix of up to this many values is read where it lies, since it stays in cache at any stride.
const TINY_VALUES: usize = 8192;
/// Below this on any side, starting a matrix unit and padding its tiles costs more than it gains.
const UNIT_SIDE: usize = 32;
/// Below this depth, reading the operands costs little beside writing the result.
const SHALLOW: usize = 64;
/// With nothing to pack, slices of k may be longer, which saves passes over C.
const PACKED_DEPTH: usize = 576;
/// Little arithmetic meets each value of A in a narrow product, so its rows are read in long runs.
const NARROW_DEPTH: usize = 2048;
/// Beyond this depth, a second term wastes little as a product of its own. A task has room for this much of its B.
const RIDING_RANK: usize = 64;
const RIDING_COLS: usize = 2048;
/// A task on the transposed path sums a block of about this size in scratch.
const TRANSPOSED_ROWS: usize = 96;
const TRANSPOSED_COLS: usize = 768;
/// Multiply-adds that repay waking one more thread.
const WORK_PER_THREAD: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// Matrix-vector and the like, with no tiles.
    Dot,
    /// Each row of C is a sum of rows of B: A is one row, or one column.
    Rows,
    /// The transpose of a tall matrix times another, one of them narrow.
    Thin,
    /// Tiles of the transposed product, which reads the transpose of a packed B where it lies.
    Transposed,
    /// Tiles, with each operand either packed or read where it lies.
    Tiled { pack_a: bool, pack_b: bool },
}

pub(super) struct Plan {
    pub path: Path,
    pub micro: &'static Micro,
    /// A task is `mc` rows by `nc` columns of C, and takes k in blocks of `kc`.
    pub mc: usize,
    pub nc: usize,
    pub kc: usize,
    /// As in [`Micro`].
    pub strip: usize,
    pub threads: usize,
    /// Whether the tiles also sum the product's second term. If not, that is a product of its own.
    pub carries_low_rank: bool,
    /// This many of the last blocks are each two tasks, so that threads of unequal speed finish together.
    halved: usize,
}

impl Plan {
    pub fn new(product: &Matmul, c: &Geometry) -> Self {
        let (a, kernel) = (product.a, product.kernel);
        let (m, n, k) = (product.planned_rows(), c.cols, a.cols());
        let micro = match product.b {
            Source::Packed(b) | Source::Transposed(b) => pick_micro(kernel, b.number, b.number),
            Source::View(b) if m.min(n).min(k) < UNIT_SIDE => {
                pick_micro(kernel.without_matrix_unit(), a.number, b.number)
            }
            Source::View(b) => pick_micro(kernel, a.number, b.number),
        };

        let a_in_place = micro.strided
            && a.number == micro.input
            && !convert::is_needed(kernel, a.number)
            && if a.shape.col_stride == 1 {
                k.is_multiple_of(micro.group)
            } else {
                micro.group == 1 && m * k <= TINY_VALUES
            };
        let mut path = Path::Tiled { pack_a: !a_in_place, pack_b: true };
        let mut kc = micro.kc;
        let mut block_bytes = micro.block_bytes;
        if let (Source::View(b), false) = (product.b, kernel.rounds_to_bf16) {
            let long = if m <= DOT_SIDE && b.shape.row_stride == 1 {
                Some(b.t())
            } else {
                Some(a).filter(|_| n <= DOT_SIDE && a.shape.col_stride == 1)
            };
            if long.is_some_and(|long| !long.number.is_blocked() || long.has_whole_blocks())
                && (16..=DOT_DEPTH).contains(&k)
            {
                path = Path::Dot;
            } else if (k == 1 || m == 1) && b.has_f32_rows() {
                path = Path::Rows;
            } else if product.planned_rows.is_none()
                && m.min(n) <= thin::NARROW
                && m.max(n).min(k) > 2 * thin::NARROW
                && a.t().has_f32_rows()
                && b.has_f32_rows()
            {
                path = Path::Thin;
            } else if micro.strided && micro.input == Number::F32 && b.has_f32_rows() {
                let tiny = k.saturating_mul(n) <= TINY_VALUES && m <= 128;
                if tiny || m <= SKINNY_ROWS {
                    path = Path::Tiled { pack_a: !a_in_place, pack_b: false };
                }
                if !tiny && m <= SKINNY_ROWS {
                    // A few long rows of B at a time are streams that the prefetcher follows.
                    (kc, block_bytes) = (16, 256 << 10);
                }
            }
        }
        match product.b {
            // Rounding changes the values, and a matrix unit takes only its own panels: then B is packed again.
            _ if kernel.rounds_to_bf16 => {}
            Source::Packed(_) => {
                (path, kc) = (Path::Tiled { pack_a: !a_in_place, pack_b: false }, kc.max(PACKED_DEPTH))
            }
            Source::Transposed(_) if micro.strided && !a.number.is_blocked() => path = Path::Transposed,
            Source::View(_) if n <= MAX_LANES && m > SKINNY_ROWS && a_in_place => kc = NARROW_DEPTH,
            _ => {}
        }
        let kc =
            even_share(k.max(1), kc, if matches!(product.b, Source::Transposed(_)) { micro.nr.max(16) } else { 16 });
        let can_ride =
            |[a, b]: [MatRef; 2]| (1..=RIDING_RANK).contains(&a.cols()) && [a.number, b.number] == [Number::F32; 2];
        // A few rows times a packed B need no tiles. They are summed in the tiles' order all the same.
        let takes_rows = |rows: usize| {
            matches!(product.b, Source::Packed(b) if b.number == Number::F32)
                && (rows <= DOT_SIDE && a.has_f32_rows() && !kernel.rounds_to_bf16)
        };
        let carries_low_rank = product.low_rank.is_some_and(can_ride)
            && (matches!(path, Path::Tiled { .. } | Path::Transposed) && !takes_rows(m))
            && (micro.strided && micro.input == Number::F32 && !kernel.rounds_to_bf16)
            && (product.alpha == 1.0 && k > 0);

        // The order of the sums is settled, so from here on the real rows count.
        let m = c.rows;
        if takes_rows(m) && !carries_low_rank {
            path = Path::Rows;
        }
        // A shallow product spends its time writing C, which is quickest along the rows.
        let strip = match (path, product.b) {
            _ if kc < SHALLOW => micro.mr,
            // The first strip must last while the next panel arrives from memory.
            (Path::Tiled { pack_b: false, .. }, Source::Packed(_)) if micro.strip > micro.mr => 2 * micro.strip,
            _ => micro.strip,
        };

        // Memory, not arithmetic, limits a thin product: count its short side as a whole tile.
        let work = [m.max(8), n.max(8), k.max(8), c.batch].into_iter().fold(1, usize::saturating_mul);
        let unit_threads = kernel.unit.filter(|_| !micro.strided).map(|unit| unit.threads);
        let mut threads = product.max_threads.or(unit_threads).unwrap_or(usize::MAX).min(work / WORK_PER_THREAD).max(1);
        if threads > 1 {
            threads = threads.min(rayon::current_num_threads());
        }

        let tiled = matches!(path, Path::Tiled { .. });
        let widest = if tiled { (block_bytes / (kc * micro.input.bytes()) / micro.nr).max(1) * micro.nr } else { n };
        let widest = if carries_low_rank { widest.min(RIDING_COLS) } else { widest };
        let row_unit = if matches!(path, Path::Tiled { pack_a: true, .. }) { micro.a_panel } else { micro.mr };
        let (mut mc, mut nc) = (m, even_share(n, widest, micro.nr));
        if path == Path::Transposed {
            // A task packs its rows of A, so they are shared out first. Few rows repay reading all of B.
            mc = even_share(m, m.div_ceil(threads).clamp(TRANSPOSED_ROWS / 2, TRANSPOSED_ROWS), micro.nr);
            nc = even_share(n, n.div_ceil(threads.div_ceil(m.div_ceil(mc))).min(TRANSPOSED_COLS), micro.nr);
        } else if path == Path::Thin {
            let wide = if m <= thin::NARROW { &mut nc } else { &mut mc };
            *wide = even_share(*wide, wide.div_ceil(threads).min(thin::WIDE), MAX_LANES);
        } else if threads > 1 {
            // Several tasks a thread even out the finish. Short tasks repack B and narrow ones reread A,
            // so halve whichever side is longer.
            let each = match path {
                // Each task widens or quantises all of the short operand.
                Path::Dot if m.min(n) > DOT_SIDE => 1,
                Path::Dot => 2,
                _ if m <= SKINNY_ROWS => 1,
                _ => 3,
            };
            let (wanted, shortest) = (threads * each, if kc < SHALLOW && tiled { 64 } else { usize::MAX });
            let (mut row_parts, mut col_parts) = (1, n.div_ceil(nc));
            while c.batch * m.div_ceil(mc) * n.div_ceil(nc) < wanted && (mc > row_unit || nc > micro.nr) {
                if nc > micro.nr && (nc * 2 >= mc && mc <= shortest || mc <= row_unit) {
                    col_parts += 1;
                    nc = n.div_ceil(col_parts).next_multiple_of(micro.nr);
                } else {
                    row_parts += 1;
                    mc = m.div_ceil(row_parts).next_multiple_of(row_unit);
                }
            }
        }
        let mut plan = Self { path, micro, mc, nc, kc, strip, threads, carries_low_rank, halved: 0 };
        if threads > 1 && path != Path::Thin && plan.tasks(c) > threads && nc >= 4 * micro.nr {
            plan.halved = threads;
        }
        plan
    }

    pub fn tasks(&self, c: &Geometry) -> usize {
        c.batch * c.rows.div_ceil(self.mc) * c.cols.div_ceil(self.nc) + self.halved
    }

    /// The matrix, rows and columns of one task. Half of a ragged block may be empty.
    pub fn task(&self, c: &Geometry, index: usize) -> (usize, Range<usize>, Range<usize>) {
        let (down, across) = (c.rows.div_ceil(self.mc), c.cols.div_ceil(self.nc));
        let (blocks, half) = (c.batch * down * across, (self.nc / 2).next_multiple_of(self.micro.nr));
        let (block, within) = match index {
            _ if index < blocks - self.halved => (index, 0..self.nc),
            _ if index < blocks => (index, 0..half),
            _ => (index - self.halved, half..self.nc),
        };
        let (row, col) = (block / across % down * self.mc, block % across * self.nc);
        let cols = c.cols.min(col + within.start)..c.cols.min(col + within.end);
        (block / across / down, row..c.rows.min(row + self.mc), cols)
    }
}

/// The size of the fewest equal parts of `total` that stay within `most`, as a multiple of `unit`.
fn even_share(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(unit)
}
