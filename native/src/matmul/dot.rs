//! Products that need no tiles. With a side of at most four and a long operand that runs along k, as in
//! decoding a token, that operand is read once, in order, and never packed. Where A is one row or one column,
//! each row of C is a sum of rows of B.

use super::pack::Widen;
use super::plan::DOT_SIDE;
use super::{Matmul, PackedMatrix};
use crate::arch::prefetch;
use crate::numbers::{BLOCK, Number, decode_row, integers_of, scale_of};
use crate::simd::{Simd, Vector, vectorize};
use crate::view::{MatMut, MatRef, pieces};
use half::{bf16, f16};

/// Rows of the long operand that are read side by side.
const STREAMS: usize = 4;
/// How far ahead of its reads a stream asks for memory.
pub(crate) const AHEAD: usize = 1024;

/// 32 values of the short operand as 8-bit integers, to meet a block of the long one.
#[repr(C)]
pub(crate) struct Bytes {
    pub integers: [i8; BLOCK],
    pub scale: f32,
    /// `scale` times the sum of `integers`: with it, 4-bit weights can be taken unsigned.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub sum: f32,
}

/// The dot product of a row of Q8 or Q4 blocks and as many [`Bytes`], on integer instructions.
pub(crate) type BlockDot = unsafe fn(Number, &[u8], &[Bytes]) -> f32;

pub(crate) fn portable_block_dot(number: Number, blocks: &[u8], vector: &[Bytes]) -> f32 {
    let dot = |(block, x): (&[u8], &Bytes)| {
        let sum: i32 =
            integers_of(number, block).iter().zip(x.integers).map(|(&w, x)| i32::from(w) * i32::from(x)).sum();
        scale_of(block) * x.scale * sum as f32
    };
    blocks.chunks_exact(number.block_bytes()).zip(vector).map(dot).sum()
}

/// `c = alpha * a b + beta * c`, for one task's blocks of a product on the dot path.
pub(super) fn dot_products(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef, scratch: &mut [f32]) {
    let (k, kernel) = (a.cols(), product.kernel);
    let a_is_short = product.a.rows() <= DOT_SIDE && b.shape.row_stride == 1;
    let (mut short, long) = if a_is_short { (a, b.t()) } else { (b.t(), a) };
    let (widened, scratch) = scratch.split_at_mut(short.rows() * k);
    if !short.has_f32_rows() {
        widened.chunks_mut(k).enumerate().for_each(|(row, to)| decode_row(kernel, to, short, row));
        short = MatRef::new(widened, short.rows(), k).expect("it was cut to this size");
    }
    let mut store = |i: usize, j: usize, sum: f32| {
        let value = if a_is_short { &mut c.row(i)[j] } else { &mut c.row(j)[i] };
        *value = product.alpha * sum + if product.beta == 0.0 { 0.0 } else { product.beta * *value };
    };

    if long.number.is_blocked() {
        // SAFETY: any bits are valid `Bytes`, which are aligned as f32 is.
        let vectors = &mut unsafe { scratch.align_to_mut::<Bytes>() }.1[..short.rows() * k / BLOCK];
        vectorize!(kernel, |s| for (i, vector) in vectors.chunks_mut(k / BLOCK).enumerate() {
            quantize(s, vector, short.row(i));
        });
        for j in 0..long.rows() {
            for (i, vector) in vectors.chunks(k / BLOCK).enumerate() {
                // SAFETY: detection chose the function for this processor.
                store(i, j, unsafe { (kernel.block_dot)(long.number, long.blocks(j, 0..k).0, vector) });
            }
        }
        return;
    }
    // Each stream takes a quarter of the rows, so that it is one long run through memory.
    let quarter = long.rows().div_ceil(STREAMS);
    for first in 0..quarter {
        let rows: [usize; STREAMS] = std::array::from_fn(|stream| first + stream * quarter);
        let starts = rows.map(|row| long.address(row.min(long.rows() - 1), 0));
        for i in 0..short.rows() {
            let vector = short.row(i);
            // SAFETY: on this path the long operand's rows are contiguous, and as long as the vector.
            let sums = unsafe {
                match long.number {
                    Number::F16 => vectorize!(kernel, |s| dots::<_, f16>(s, vector, starts)),
                    Number::Bf16 => vectorize!(kernel, |s| dots::<_, bf16>(s, vector, starts)),
                    _ => vectorize!(kernel, |s| dots::<_, f32>(s, vector, starts)),
                }
            };
            rows.into_iter().zip(sums).filter(|&(j, _)| j < long.rows()).for_each(|(j, sum)| store(i, j, sum));
        }
    }
}

#[inline(always)]
fn quantize<S: Simd>(s: S, to: &mut [Bytes], values: &[f32]) {
    for (to, values) in to.iter_mut().zip(values.as_chunks::<BLOCK>().0) {
        // A value that is not finite makes the scale NaN, by way of x - x.
        let (mut largest, mut poison) = (s.splat(1e-30), s.splat(0.0));
        for i in s.steps(BLOCK) {
            let x = s.load(&values[i..]);
            (largest, poison) = (largest.max(x.max(s.splat(0.0) - x)), x.mul_add(s.splat(0.0), poison));
        }
        to.scale = largest.largest() / 127.0 + poison.sum();
        // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
        let inverse = 1.0 / to.scale;
        to.integers
            .iter_mut()
            .zip(values)
            .for_each(|(to, value)| *to = (value * inverse + 12_582_912.0).to_bits() as i8);
        to.sum = to.scale * to.integers.iter().map(|&integer| i32::from(integer)).sum::<i32>() as f32;
    }
}

/// `vector` times each of `rows`.
///
/// # Safety
/// Each row has as many values as `vector`.
#[inline(always)]
unsafe fn dots<S: Simd, T: Widen>(s: S, vector: &[f32], rows: [*const u8; STREAMS]) -> [f32; STREAMS] {
    // Two sums a row hide the latency of the multiply-add.
    let mut sums = [[s.splat(0.0); 2]; STREAMS];
    let whole = vector.len() - vector.len() % (2 * S::LANES);
    for p in (0..whole).step_by(2 * S::LANES) {
        for (sums, row) in sums.iter_mut().zip(rows) {
            (0..(2 * S::LANES * size_of::<T>()).div_ceil(64))
                .for_each(|line| prefetch(row.wrapping_add(p * size_of::<T>() + 64 * line + AHEAD)));
            for (sum, p) in sums.iter_mut().zip([p, p + S::LANES]) {
                // SAFETY: a whole vector lies at p, in `vector` and in the row.
                *sum = unsafe {
                    T::load(s, row.add(p * size_of::<T>()), S::LANES).mul_add(s.read(vector.as_ptr().add(p)), *sum)
                };
            }
        }
    }
    let mut totals = [0.0; STREAMS];
    for ((total, [first, second]), row) in totals.iter_mut().zip(sums).zip(rows) {
        let mut sum = first + second;
        for p in (whole..vector.len()).step_by(S::LANES) {
            // SAFETY: these are among the row's last values.
            sum = unsafe { T::load(s, row.add(p * size_of::<T>()), S::LANES.min(vector.len() - p)) }
                .mul_add(s.load(&vector[p..]), sum);
        }
        *total = sum.sum();
    }
    totals
}

/// `c = alpha * a b + beta * c`, where b has rows of f32. A few of them at a time are added to each row of c.
pub(super) fn sums_of_rows(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef) {
    let (k, beta) = (a.cols(), |p| if p == 0 { product.beta } else { 1.0 });
    let (quarter, term) = (k / STREAMS, |i, p| (product.alpha * a.get(i, p), b.row(p)));
    vectorize!(product.kernel, |s| {
        for p in 0..quarter {
            for i in 0..c.rows() {
                let rows: [_; STREAMS] = std::array::from_fn(|stream| term(i, p + stream * quarter));
                add_rows(s, c.row(i), beta(p), rows);
            }
        }
        for p in quarter * STREAMS..k {
            for i in 0..c.rows() {
                add_rows(s, c.row(i), beta(p), [term(i, p)]);
            }
        }
    });
}

/// As [`sums_of_rows`], for a few rows of A and the columns of a packed f32 matrix from `first` on.
pub(super) fn sums_of_packed_rows(product: &Matmul, c: &mut MatMut, a: MatRef, (b, first): (&PackedMatrix, usize)) {
    let (k, quarter, nr) = (a.cols(), a.cols().div_ceil(STREAMS), b.micro.nr);
    vectorize!(product.kernel, |s| for cols in pieces(0..c.cols(), 2 * s.lanes()) {
        assert!(nr.is_multiple_of(2 * s.lanes()) && first.is_multiple_of(nr));
        let start = b.block(0..k, first + cols.start..first + cols.end).start.cast::<f32>();
        for i in 0..c.rows() {
            let (x, mut sums) = (a.row(i), [[s.splat(0.0); 2]; STREAMS]);
            for p in 0..quarter {
                for (stream, sums) in sums.iter_mut().enumerate() {
                    let Some(&x) = x.get(p + stream * quarter) else { continue };
                    let row = start.wrapping_add((p + stream * quarter) * nr);
                    prefetch(row.cast::<u8>().wrapping_add(AHEAD));
                    for (half, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: a panel's rows are padded to whole pairs of vectors.
                        *sum = s.splat(x).mul_add(unsafe { s.read(row.add(half * s.lanes())) }, *sum);
                    }
                }
            }
            for (half, to) in c.row(i)[cols.clone()].chunks_mut(s.lanes()).enumerate() {
                let sum = s.splat(product.alpha) * (sums[0][half] + sums[1][half] + sums[2][half] + sums[3][half]);
                s.store(to, if product.beta == 0.0 { sum } else { s.splat(product.beta).mul_add(s.load(to), sum) });
            }
        }
    });
}

/// `c = beta * c + Σ factor * row`.
#[inline(always)]
fn add_rows<S: Simd, const N: usize>(s: S, c: &mut [f32], beta: f32, rows: [(f32, &[f32]); N]) {
    assert!(rows.iter().all(|(_, row)| row.len() == c.len()));
    let whole = c.len() - c.len() % S::LANES;
    for j in (0..whole).step_by(S::LANES) {
        // SAFETY: a whole vector lies at j, in c and in each row.
        unsafe {
            let mut sum = if beta == 0.0 { s.splat(0.0) } else { s.splat(beta) * s.read(c.as_ptr().add(j)) };
            for (factor, row) in rows {
                if N > 1 {
                    prefetch(row.as_ptr().wrapping_add(j).cast::<u8>().wrapping_add(AHEAD));
                }
                sum = s.splat(factor).mul_add(s.read(row.as_ptr().add(j)), sum);
            }
            sum.write(c.as_mut_ptr().add(j));
        }
    }
    if whole < c.len() {
        let mut sum = if beta == 0.0 { s.splat(0.0) } else { s.splat(beta) * s.load(&c[whole..]) };
        for (factor, row) in rows {
            sum = s.splat(factor).mul_add(s.load(&row[whole..]), sum);
        }
        s.store(&mut c[whole..], sum);
    }
}
