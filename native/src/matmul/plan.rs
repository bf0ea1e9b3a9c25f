//! How a product is summed.
//!
//! The path, the micro-kernel and `kc` fix the order of every sum, and depend on shapes and layouts alone.

use super::convert;
use super::micro::{Micro, pick_micro};
use super::{Matmul, Source, narrow, thin};
use crate::MatRef;
use crate::numbers::{BLOCK, Number};
use crate::simd::{MAX_LANES, Simd, vectorize};
use crate::view::Geometry;

/// Up to this many rows or columns, a product of operands that both run along k is a set of dot products.
pub(super) const DOT_SIDE: usize = 4;
/// Beyond this depth, the short side of such a product would not fit in scratch.
const DOT_DEPTH: usize = 1 << 16;
/// Up to this many rows, B is used too few times to repay packing it; twice as many in wide panels.
pub(super) const SKINNY_ROWS: usize = 12;
/// A matrix of up to this many values is read where it lies, since it stays in cache at any stride.
const TINY_VALUES: usize = 8192;
/// Below this on any side, starting a matrix unit and padding its tiles costs more than it gains.
const UNIT_SIDE: usize = 32;
/// With nothing to pack, slices of k may be longer, which saves passes over C.
const PACKED_DEPTH: usize = 576;
/// A few rows wait for a B in blocks to come from memory, which is fastest if each panel is read in one run.
const STREAMED_DEPTH: usize = 4096;
/// Little arithmetic meets each value of A in a narrow product, so its rows are read in long runs.
const NARROW_DEPTH: usize = 2048;
/// Beyond this depth, a second term wastes little as a product of its own. A task has room for this much of its B.
const RIDING_RANK: usize = 64;
pub(super) const RIDING_COLS: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// Matrix-vector and the like, with no tiles.
    Dot,
    /// Each row of C is a sum of rows of B: A is one row, or one column.
    Rows,
    /// A tall matrix times a narrow one.
    Narrow,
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
    /// A task takes k in slices of this length.
    pub kc: usize,
    /// As in [`Micro`].
    pub strip: usize,
    /// Whether the tiles also sum the product's second term. If not, that is a product of its own.
    pub carries_low_rank: bool,
}

impl Plan {
    pub fn new(product: &Matmul, c: &Geometry) -> Self {
        let (a, kernel, micro) = (product.a, product.kernel, micro_for(product, c.cols));
        let (mut path, kc) = path_for(product, micro, c.cols);
        let unit = if matches!(product.b, Source::View(_)) { 16 } else { micro.nr.max(BLOCK).max(micro.step_depth()) };
        let kc = even_share(a.cols().max(1), kc, unit);
        let can_ride =
            |[a, b]: [MatRef; 2]| (1..=RIDING_RANK).contains(&a.cols()) && [a.number, b.number] == [Number::F32; 2];
        // A few rows times a packed B need no tiles. They are summed in the tiles' order all the same.
        let takes_rows = |rows: usize| {
            matches!(product.b, Source::Packed(b) if b.number == Number::F32)
                && (rows <= DOT_SIDE && a.has_f32_rows() && !kernel.rounds_to_bf16)
        };
        let carries_low_rank = product.low_rank.is_some_and(can_ride)
            && (matches!(path, Path::Tiled { .. } | Path::Transposed) && !takes_rows(product.planned_rows()))
            && (micro.strided && micro.input.bytes() != 2 && !kernel.rounds_to_bf16)
            && (product.alpha == 1.0 && a.cols() > 0);

        // The order of the sums is settled, so from here on the real rows count.
        if takes_rows(c.rows) && !carries_low_rank {
            path = Path::Rows;
        }
        let strip = match (path, product.b) {
            _ if micro.input.is_blocked() => micro.strip,
            // Short slices make short calls, unless those take more rows.
            _ if micro.has_wide_panels() && 3 * kc <= 2 * micro.kc => micro.a_panel,
            // The first strip must last while the next panel arrives from memory.
            (Path::Tiled { pack_b: false, .. }, Source::Packed(_)) if micro.strided => 2 * micro.strip,
            _ => micro.strip,
        };
        Self { path, micro, kc, strip, carries_low_rank }
    }
}

fn micro_for(product: &Matmul, n: usize) -> &'static Micro {
    let (a, kernel, m) = (product.a, product.kernel, product.planned_rows());
    // A few rows wait for memory, and widening the blocks would take longer than reading them.
    let rounds_a = (kernel.rounds_to_int8 || m <= DOT_SIDE) && !kernel.rounds_to_bf16 && a.has_f32_rows();
    match product.b {
        Source::Packed(b) if b.number.is_blocked() && rounds_a => b.micro,
        Source::Packed(b) | Source::Transposed(b) if b.number.is_blocked() => {
            pick_micro(kernel, Number::F32, Number::F32)
        }
        Source::Packed(b) | Source::Transposed(b) => pick_micro(kernel, b.number, b.number),
        Source::View(b) if m.min(n).min(a.cols()) < UNIT_SIDE => {
            pick_micro(kernel.without_matrix_unit(), a.number, b.number)
        }
        Source::View(b) => pick_micro(kernel, a.number, b.number),
    }
}

/// The path, and the longest slice of k.
fn path_for(product: &Matmul, micro: &Micro, n: usize) -> (Path, usize) {
    let (a, kernel, m, k) = (product.a, product.kernel, product.planned_rows(), product.a.cols());
    let a_in_place = (micro.strided && a.number == micro.input && !convert::is_needed(kernel, a.number))
        && if a.shape.col_stride == 1 {
            k.is_multiple_of(micro.group)
        } else {
            micro.group == 1 && m * k <= TINY_VALUES
        };
    let [in_place, packing] = [false, true].map(|pack_b| Path::Tiled { pack_a: !a_in_place, pack_b });
    let b = match product.b {
        // Rounding and widening change the values, and a matrix unit takes only its own panels: B is packed again.
        _ if kernel.rounds_to_bf16 => return (packing, micro.kc),
        Source::Packed(b) | Source::Transposed(b) if b.number.is_blocked() && !micro.input.is_blocked() => {
            return (packing, micro.kc);
        }
        Source::Transposed(_) => return (if micro.strided { Path::Transposed } else { packing }, micro.kc),
        Source::Packed(_) if micro.input.is_blocked() && m <= DOT_SIDE => return (in_place, STREAMED_DEPTH),
        Source::Packed(_) if micro.has_wide_panels() => return (in_place, micro.kc),
        Source::Packed(_) => return (in_place, micro.kc.max(PACKED_DEPTH)),
        Source::View(b) => b,
    };

    let runs_along_k = (m <= DOT_SIDE && b.shape.row_stride == 1) || (n <= DOT_SIDE && a.shape.col_stride == 1);
    let is_narrow = (n <= narrow::COLS && m > SKINNY_ROWS && narrow::DEPTHS.contains(&k))
        && (a.has_f32_rows() && narrow::suits(vectorize!(kernel, |s| s.lanes())));
    let is_thin = (product.planned_rows.is_none() && m.min(n) <= thin::NARROW && m.max(n).min(k) > 2 * thin::NARROW)
        && (a.t().has_f32_rows() && b.has_f32_rows());
    let b_in_place = micro.strided && micro.input == Number::F32 && b.has_f32_rows();
    let breadth = if micro.has_wide_panels() { 2 } else { 1 };
    match () {
        _ if runs_along_k && (16..=DOT_DEPTH).contains(&k) => (Path::Dot, micro.kc),
        _ if (k == 1 || m == 1) && b.has_f32_rows() => (Path::Rows, micro.kc),
        _ if is_narrow => (Path::Narrow, micro.kc),
        _ if is_thin => (Path::Thin, micro.kc),
        _ if b_in_place && k.saturating_mul(n) <= TINY_VALUES && m <= 128 => (in_place, micro.kc),
        _ if n <= MAX_LANES && m > SKINNY_ROWS && a_in_place => (packing, NARROW_DEPTH),
        // A few long rows of B at a time are streams that the prefetcher follows.
        _ if b_in_place && m <= breadth * SKINNY_ROWS => (in_place, breadth * 16),
        _ => (packing, micro.kc),
    }
}

/// The size of the fewest equal parts of `total` that stay within `most`, as a multiple of `unit`.
pub(super) fn even_share(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(unit)
}
