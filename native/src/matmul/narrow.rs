//! `A · B` where A has many rows and B has few columns, as in the first half of an adapter.
//!
//! A tile's vectors would run across so few columns, and be mostly empty. So here they run along k.

use super::Matmul;
use super::pack::copy_by_squares;
use crate::arch::prefetch;
use crate::simd::{MAX_LANES, Simd, Vector, vectorize};
use crate::view::{MatMut, MatRef, pieces};

/// The most columns that B may have. Its rows must repay the sums across lanes, and fit in scratch.
pub(super) const COLS: usize = 8;
pub(super) const DEPTHS: std::ops::RangeInclusive<usize> = 128..=1 << 15;
/// A tile is so many rows of A by as many columns of B: a lane for each of its sums.
const SIDE: usize = 4;

/// Whether the path suits a kernel's vectors. Narrower ones are full in a tile, and have too few registers for this.
pub(super) fn suits(lanes: usize) -> bool {
    lanes == SIDE * SIDE
}

/// `c = alpha * a · b + beta * c`, where a has rows of f32. A row's sums do not depend on the others.
pub(super) fn multiply(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef, scratch: &mut [f32]) {
    let (k, n, mut columns) = (a.cols(), c.cols(), b.t());
    if !columns.has_f32_rows() {
        copy_by_squares(product.kernel, &mut scratch[..n * k], columns);
        columns = MatRef::new(scratch, n, k).expect("it was cut to this size");
    }
    // An edge repeats its last row.
    let group = |matrix: MatRef<'_>, first: usize| -> [*const f32; SIDE] {
        std::array::from_fn(|i| matrix.row((first + i).min(matrix.rows() - 1)).as_ptr())
    };
    vectorize!(product.kernel, |s| for rows in pieces(0..a.rows(), SIDE).filter(|_| suits(s.lanes())) {
        for cols in pieces(0..n, SIDE) {
            let ahead = if cols.start == 0 { SIDE * a.shape.row_stride } else { 0 };
            // SAFETY: all those rows have k values.
            let sums = s.spilled(unsafe { dots(s, group(a, rows.start), group(columns, cols.start), k, ahead) });
            for (row, sums) in rows.clone().zip(sums.chunks(SIDE)) {
                for (value, sum) in c.row(row)[cols.clone()].iter_mut().zip(sums) {
                    *value = product.alpha * sum + if product.beta == 0.0 { 0.0 } else { product.beta * *value };
                }
            }
        }
    });
}

/// Each of `rows` times each of `columns`. It asks for the values that lie `ahead` of the rows.
///
/// # Safety
/// They all have k values.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn dots<S: Simd>(s: S, rows: [*const f32; SIDE], columns: [*const f32; SIDE], k: usize, ahead: usize) -> S::V {
    let mut sums = [s.splat(0.0); MAX_LANES];
    macro_rules! step {
        ($p:expr, $count:expr) => {
            // SAFETY: the values lie below k.
            let load = |start: *const f32| s.load(unsafe { std::slice::from_raw_parts(start.add($p), $count) });
            let of_b = [load(columns[0]), load(columns[1]), load(columns[2]), load(columns[3])];
            for i in 0..SIDE {
                let of_a = load(rows[i]);
                prefetch(rows[i].wrapping_add($p + ahead).cast());
                for j in 0..SIDE {
                    sums[i * SIDE + j] = of_a.mul_add(of_b[j], sums[i * SIDE + j]);
                }
            }
        };
    }
    for p in (0..k / S::LANES).map(|index| index * S::LANES) {
        step!(p, S::LANES);
    }
    if !k.is_multiple_of(S::LANES) {
        step!(k - k % S::LANES, k % S::LANES);
    }
    s.reduce_each(sums, |a, b| a + b)
}
