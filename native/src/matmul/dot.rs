//! Products with a side of at most four, whose long operand runs along k: decoding a token is one.
//! The long operand is read once, in order, and never packed.

use super::Matmul;
use super::pack::Widen;
use super::plan::DOT_SIDE;
use crate::simd::{Simd, Vector, vectorize};
use crate::view::{MatMut, MatRef, Number, pieces};
use half::{bf16, f16};

/// Rows of the long operand that are read side by side.
const STREAMS: usize = 4;

/// `c = alpha * a b + beta * c`, for one task's blocks of a product on the dot path.
pub(super) fn dot_products(product: &Matmul, c: &mut MatMut, a: MatRef, b: MatRef, scratch: &mut [f32]) {
    let k = a.cols();
    let a_is_short = product.a.rows() <= DOT_SIDE && b.shape.row_stride == 1;
    let (mut short, long) = if a_is_short { (a, b.t()) } else { (b.t(), a) };
    if !short.has_f32_rows() {
        for (index, value) in scratch[..short.rows() * k].iter_mut().enumerate() {
            *value = short.get(index / k, index % k);
        }
        short = MatRef::new(scratch, short.rows(), k).expect("the plan limits k to what scratch holds");
    }
    for rows in pieces(0..long.rows(), STREAMS) {
        let streams = long.block(0, rows.clone(), 0..k);
        for i in 0..short.rows() {
            let vector = short.row(i);
            let sums = match long.number {
                Number::F32 => vectorize!(product.kernel, |s| dots::<_, f32>(s, vector, streams)),
                Number::F16 => vectorize!(product.kernel, |s| dots::<_, f16>(s, vector, streams)),
                Number::Bf16 => vectorize!(product.kernel, |s| dots::<_, bf16>(s, vector, streams)),
            };
            for (j, sum) in rows.clone().zip(sums) {
                let value = if a_is_short { &mut c.row(i)[j] } else { &mut c.row(j)[i] };
                *value = product.alpha * sum + if product.beta == 0.0 { 0.0 } else { product.beta * *value };
            }
        }
    }
}

/// `vector` times each row of `streams`. The last row stands in for any that are missing.
#[inline(always)]
fn dots<S: Simd, T: Widen>(s: S, vector: &[f32], streams: MatRef) -> [f32; STREAMS] {
    assert!(streams.shape.col_stride == 1 && streams.cols() == vector.len());
    let rows: [*const u8; STREAMS] = std::array::from_fn(|i| streams.address(i.min(streams.rows() - 1), 0));
    let mut sums = [s.splat(0.0); STREAMS];
    let whole = vector.len() - vector.len() % S::LANES;
    for p in s.steps(whole) {
        // SAFETY: a whole vector lies at p, in `vector` and in each row.
        unsafe {
            let x = s.read(vector.as_ptr().add(p));
            for (sum, row) in sums.iter_mut().zip(rows) {
                *sum = T::load(s, row.add(p * size_of::<T>()), S::LANES).mul_add(x, *sum);
            }
        }
    }
    let mut totals = [0.0; STREAMS];
    for ((total, mut sum), row) in totals.iter_mut().zip(sums).zip(rows) {
        if whole < vector.len() {
            // SAFETY: these are the row's last values.
            let tail = unsafe { T::load(s, row.add(whole * size_of::<T>()), vector.len() - whole) };
            sum = tail.mul_add(s.load(&vector[whole..]), sum);
        }
        *total = sum.sum();
    }
    totals
}
