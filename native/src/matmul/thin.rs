//! `Aᵀ · B` where both have many rows and one has few columns, as in the gradients of LoRA's halves.
//!
//! Packing the wide operand would cost more than the product. So it is read once, where it lies, a few rows at a time.

use super::Matmul;
use super::micro::{Tile, store_tile};
use super::pack::pack_floats;
use crate::arch::prefetch;
use crate::simd::{MAX_LANES, Simd, Vector, vectorize};
use crate::view::{MatMut, MatRef, pieces};

/// The most columns that the narrow operand may have, and that a task may take of the wide one.
pub(super) const NARROW: usize = 32;
pub(super) const WIDE: usize = 1024;
/// A tile is this many of the narrow operand's columns, by one vector, or by two where there are 32 registers.
const GROUP: usize = 8;
/// Rows in a sweep. The next are asked for meanwhile.
const SWEEP: usize = 32;

/// `c = alpha * a · b + beta * c`, where a's columns and b's rows are contiguous.
pub(super) fn multiply(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef, scratch: &mut [f32]) {
    let (kernel, a_is_narrow) = (product.kernel, product.a.rows() <= NARROW);
    let (narrow, wide) = if a_is_narrow { (a.t(), b) } else { (b, a.t()) };
    let stride = wide.cols().next_multiple_of(MAX_LANES);
    let (sums, spare) = scratch.split_at_mut(narrow.cols().next_multiple_of(GROUP) * stride);
    sums.fill(0.0);
    vectorize!(kernel, |s| for rows in pieces(0..wide.rows(), SWEEP) {
        for (cols, sums) in pieces(0..narrow.cols(), GROUP).zip(sums.chunks_mut(GROUP * stride)) {
            let mut factors = [[0.0; GROUP]; SWEEP];
            for (factors, row) in factors.iter_mut().zip(rows.clone()) {
                let given = &narrow.row(row)[cols.clone()];
                match given.as_array() {
                    Some(whole) => *factors = *whole,
                    None => factors[..cols.len()].copy_from_slice(given),
                }
            }
            sweep(s, sums, &factors[..rows.len()], wide.block(0, rows.clone(), 0..wide.cols()));
        }
    });

    let tile = Tile { alpha: product.alpha, beta: product.beta, ..Tile::of(c.block(0..c.rows(), 0..c.cols())) };
    let (sums, stride) = match a_is_narrow {
        true => (&*sums, stride),
        false => {
            let turned =
                MatRef::strided(sums, narrow.cols(), wide.cols(), stride, 1).expect("it was cut to this size").t();
            let width = narrow.cols().next_multiple_of(MAX_LANES);
            pack_floats(kernel, spare, wide.cols() * width, turned, width);
            (&*spare, width)
        }
    };
    // SAFETY: the tile is c, and the sums have its rows, padded to whole vectors.
    vectorize!(kernel, |s| unsafe { store_tile(s, &tile, sums.as_ptr(), stride) });
}

/// Adds to each of the `GROUP` rows of `sums` all the rows of `wide`, each times its factor.
#[inline(always)]
fn sweep<S: Simd>(s: S, sums: &mut [f32], factors: &[[f32; GROUP]], wide: MatRef) {
    let (stride, cols) = (sums.len() / GROUP, wide.cols());
    assert!(wide.has_f32_rows() && wide.rows() == factors.len() && stride >= cols.next_multiple_of(S::LANES));
    let paired = if S::LANES == 16 || cfg!(target_arch = "aarch64") { cols - cols % (2 * S::LANES) } else { 0 };
    // SAFETY: `wide` has those columns, and each row of `sums` has whole vectors for them.
    unsafe {
        for j in (0..paired).step_by(2 * S::LANES) {
            tile::<S, 2>(s, sums, factors, wide, j, S::LANES);
        }
        for j in (paired..cols).step_by(S::LANES) {
            tile::<S, 1>(s, sums, factors, wide, j, S::LANES.min(cols - j));
        }
    }
}

/// The part of a sweep from column `first` on, with `lanes` columns in each vector.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn tile<S: Simd, const VECTORS: usize>(
    s: S,
    sums: &mut [f32],
    factors: &[[f32; GROUP]],
    wide: MatRef,
    first: usize,
    lanes: usize,
) {
    let (stride, step) = (sums.len() / GROUP, wide.shape.row_stride);
    let (to, mut from) = (sums[first..].as_mut_ptr(), wide.address(0, first).cast::<f32>());
    // SAFETY: the caller's.
    unsafe {
        let mut tile = [[s.splat(0.0); VECTORS]; GROUP];
        for i in 0..GROUP {
            for j in 0..VECTORS {
                tile[i][j] = s.read(to.add(i * stride + j * S::LANES));
            }
        }
        let ahead = factors.len() * step;
        for factors in factors {
            for j in 0..VECTORS {
                prefetch(from.wrapping_add(ahead + j * S::LANES).cast());
                let values = s.load(std::slice::from_raw_parts(from.add(j * S::LANES), lanes));
                for i in 0..GROUP {
                    tile[i][j] = s.splat(factors[i]).mul_add(values, tile[i][j]);
                }
            }
            from = from.wrapping_add(step);
        }
        for i in 0..GROUP {
            for j in 0..VECTORS {
                tile[i][j].write(to.add(i * stride + j * S::LANES));
            }
        }
    }
}
