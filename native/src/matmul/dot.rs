//! Products that need no tiles. With a side of at most four and a long operand that runs along k, as in
//! decoding a token, that operand is read once, in order, and never packed. Where A is one row or one column,
//! each row of C is a sum of rows of B.

use super::pack::Widen;
use super::plan::DOT_SIDE;
use super::{Matmul, PackedMatrix};
use crate::Kernel;
use crate::arch::prefetch;
use crate::numbers::{Number, decode_row};
use crate::simd::{Simd, Vector, vectorize};
use crate::view::{MatMut, MatRef, pieces};
use half::{bf16, f16};

/// Rows of the long operand that are read side by side.
const STREAMS: usize = 4;
/// Rows of the short operand that meet those at once: twelve sums fill the registers of AVX2.
const GROUP: usize = 3;
/// And those that one sweep over the long operand serves.
const SHORT_ROWS: usize = 64;
/// How far ahead of its reads a stream asks for memory.
const AHEAD: usize = 1024;

/// `c = alpha * a b + beta * c`, for one task's blocks of a product on the dot path.
pub(super) fn dot_products(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef, scratch: &mut [f32]) {
    let (k, kernel) = (a.cols(), product.kernel);
    let a_is_short = product.planned_rows() <= DOT_SIDE && b.shape.row_stride == 1;
    let (all, long) = if a_is_short { (a, b.t()) } else { (b.t(), a) };
    for rows in pieces(0..all.rows(), (scratch.len() / k).min(SHORT_ROWS)) {
        let (mut short, widened) = (all.block(0, rows.clone(), 0..k), &mut scratch[..rows.len() * k]);
        if !short.has_f32_rows() {
            widened.chunks_mut(k).enumerate().for_each(|(row, to)| decode_row(kernel, to, short, row));
            short = MatRef::new(widened, short.rows(), k).expect("it was cut to this size");
        }
        let store = |i: usize, j: usize, sum: f32| {
            let value = if a_is_short { &mut c.row(rows.start + i)[j] } else { &mut c.row(j)[rows.start + i] };
            *value = product.alpha * sum + if product.beta == 0.0 { 0.0 } else { product.beta * *value };
        };
        match long.number {
            Number::F32 => float_dots::<f32>(kernel, short, long, store),
            Number::F16 => float_dots::<f16>(kernel, short, long, store),
            Number::Bf16 => float_dots::<bf16>(kernel, short, long, store),
            _ => unreachable!("blocks are packed"),
        }
    }
}

/// Calls `store(i, j, short[i] · long[j])`, where `long` holds `T`.
fn float_dots<T: Widen>(kernel: Kernel, short: MatRef, long: MatRef, mut store: impl FnMut(usize, usize, f32)) {
    // Each stream takes a quarter of the rows, so that it is one long run through memory.
    let (k, quarter, groups) = (short.cols(), long.rows().div_ceil(STREAMS), short.rows().div_ceil(GROUP));
    let row_bytes = long.shape.row_stride * size_of::<T>();
    vectorize!(kernel, |s| for first in 0..quarter {
        let rows: [usize; STREAMS] = std::array::from_fn(|stream| first + stream * quarter);
        let starts = rows.map(|row| long.address(row.min(long.rows() - 1), 0));
        for (index, group) in pieces(0..short.rows(), GROUP).enumerate() {
            // With several groups, each asks for its part of the streams' next rows.
            let part = (k * size_of::<T>()).div_ceil(64 * groups);
            for line in (index * part..(index + 1) * part).filter(|_| groups > 1) {
                starts.iter().for_each(|start| prefetch(start.wrapping_add(row_bytes + 64 * line)));
            }
            let (mut sums, vector) = ([[0.0; STREAMS]; GROUP], |i: usize| short.row(group.start + i));
            // SAFETY: on this path the long operand's rows are contiguous, and as long as the vectors.
            unsafe {
                match group.len() {
                    1 => dots::<_, T, 1>(s, &mut sums, [vector(0)], starts),
                    2 => dots::<_, T, 2>(s, &mut sums, [vector(0), vector(1)], starts),
                    _ => dots::<_, T, 3>(s, &mut sums, [vector(0), vector(1), vector(2)], starts),
                }
            }
            for (i, sums) in group.zip(sums) {
                rows.into_iter().zip(sums).filter(|&(j, _)| j < long.rows()).for_each(|(j, sum)| store(i, j, sum));
            }
        }
    });
}

/// Each of `vectors` times each of `rows`. A sum's order does not depend on `N`.
///
/// # Safety
/// The vectors and the rows all have as many values.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn dots<S: Simd, T: Widen, const N: usize>(
    s: S,
    totals: &mut [[f32; STREAMS]; GROUP],
    vectors: [&[f32]; N],
    rows: [*const u8; STREAMS],
) {
    let (k, mut sums) = (vectors[0].len(), [[s.splat(0.0); STREAMS]; N]);
    let line = (64 / size_of::<T>()).max(S::LANES);
    for start in (0..k - k % line).step_by(line) {
        rows.iter().for_each(|row| prefetch(row.wrapping_add(start * size_of::<T>() + AHEAD)));
        for p in (0..line / S::LANES).map(|index| start + index * S::LANES) {
            let mut x = [s.splat(0.0); N];
            for i in 0..N {
                // SAFETY: a whole vector lies at p, here and in each row.
                x[i] = unsafe { s.read(vectors[i].as_ptr().add(p)) };
            }
            for stream in 0..STREAMS {
                // SAFETY: as above.
                let w = unsafe { T::load(s, rows[stream].add(p * size_of::<T>()), S::LANES) };
                for i in 0..N {
                    sums[i][stream] = w.mul_add(x[i], sums[i][stream]);
                }
            }
        }
    }
    for i in 0..N {
        for stream in 0..STREAMS {
            totals[i][stream] = sums[i][stream].sum();
        }
    }
    // The last values have sums of their own. Loading part of a vector is a call, which would push the others out of
    // their registers.
    for p in (k - k % line..k).step_by(S::LANES) {
        for stream in 0..STREAMS {
            // SAFETY: these are among the row's last values.
            let w = unsafe { T::load(s, rows[stream].add(p * size_of::<T>()), S::LANES.min(k - p)) };
            for i in 0..N {
                totals[i][stream] += (w * s.load(&vectors[i][p..])).sum();
            }
        }
    }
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

/// As [`sums_of_rows`], for a few rows of A and the columns of a packed f32 matrix from `first` on. Each sum runs along
/// k in slices of `kc`, as a tile's does.
pub(super) fn sums_of_packed_rows(product: &Matmul, c: &mut MatMut, a: MatRef, b: (&PackedMatrix, usize), kc: usize) {
    // A stream takes a panel's whole width, so that it is one long run through memory. At most 16 sums are in registers.
    // Matching on the lanes keeps other widths' loops out of each instruction set's code.
    vectorize!(product.kernel, |s| match (s.lanes(), b.0.micro.nr) {
        (4, 32) => sums_of_panels::<_, 2, 8>(s, product, c, a, b, kc),
        (4, 16) | (16, _) => sums_of_panels::<_, STREAMS, 4>(s, product, c, a, b, kc),
        _ => sums_of_panels::<_, STREAMS, 2>(s, product, c, a, b, kc),
    });
}

/// Reads `PANELS` panels side by side, each `VECTORS` vectors wide. Each stream takes an equal share of the columns.
#[inline(always)]
fn sums_of_panels<S: Simd, const PANELS: usize, const VECTORS: usize>(
    s: S,
    product: &Matmul,
    c: &mut MatMut,
    a: MatRef,
    (b, first): (&PackedMatrix, usize),
    kc: usize,
) {
    let (k, n, nr) = (a.cols(), c.cols(), VECTORS * S::LANES);
    assert!(b.micro.nr == nr && first.is_multiple_of(nr));
    let share = n.div_ceil(PANELS).next_multiple_of(nr);
    for offset in (0..share.min(n)).step_by(nr) {
        let cols: [_; PANELS] = std::array::from_fn(|stream| offset + stream * share);
        let starts = cols.map(|col| if col < n { col } else { offset });
        let starts = starts.map(|col| b.block(0..k, first + col..first + col + 1).start.cast::<f32>());
        for (depth, i) in pieces(0..k, kc).flat_map(|depth| (0..a.rows()).map(move |i| (depth.clone(), i))) {
            let (beta, mut sums) =
                (if depth.start == 0 { product.beta } else { 1.0 }, [[s.splat(0.0); VECTORS]; PANELS]);
            for (p, &x) in depth.clone().zip(&a.row(i)[depth]) {
                for (start, sums) in starts.iter().zip(&mut sums) {
                    let row = start.wrapping_add(p * nr);
                    (0..nr.div_ceil(16)).for_each(|line| prefetch(row.cast::<u8>().wrapping_add(64 * line + AHEAD)));
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: a panel's rows are padded to its whole width.
                        *sum = s.splat(x).mul_add(unsafe { s.read(row.add(vector * S::LANES)) }, *sum);
                    }
                }
            }
            for (col, sums) in cols.into_iter().zip(sums) {
                for (to, sum) in c.row(i)[col.min(n)..n.min(col + nr)].chunks_mut(S::LANES).zip(sums) {
                    let sum = s.splat(product.alpha) * sum;
                    s.store(to, if beta == 0.0 { sum } else { s.splat(beta).mul_add(s.load(to), sum) });
                }
            }
        }
    }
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
