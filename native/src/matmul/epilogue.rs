//! What happens to a strip of C after its last product, while it is still in the nearest cache.

use crate::activation::Activation;
use crate::simd::{Simd, vectorize};
use crate::{Kernel, MatMut, MatRef};

/// Where the values handed to a closure of [`Matmul::then`](super::Matmul::then) lie in the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// The matrix, within the batch.
    pub batch: usize,
    /// The row of all the values.
    pub row: usize,
    /// The column of the first value.
    pub col: usize,
}

pub(super) type Closure<'a> = &'a (dyn Fn(Position, &mut [f32]) + Sync);

/// The steps, in the order in which they apply.
#[derive(Default)]
pub(super) struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub pre_activation: Option<MatMut<'a>>,
    pub activation: Option<Activation>,
    pub gradient_of: Option<(Activation, MatRef<'a>)>,
    pub residual: Option<MatRef<'a>>,
    pub closure: Option<Closure<'a>>,
}

impl Epilogue<'_> {
    /// Finishes `strip`, whose corner is at `at`.
    ///
    /// # Safety
    /// No other thread may be finishing any of the same positions.
    pub unsafe fn apply(&self, kernel: Kernel, strip: &mut MatMut, at: Position) {
        let (rows, cols) = (at.row..at.row + strip.rows(), at.col..at.col + strip.cols());
        let bias = self.bias.map(|bias| &bias[cols.clone()]);
        // SAFETY: the caller has these positions to itself.
        let kept = self.pre_activation.as_ref().map(|kept| unsafe { kept.claim(at.batch, rows.clone(), cols.clone()) });
        if bias.is_some() || kept.is_some() || self.activation.is_some() {
            let activation = self.activation;
            vectorize!(kernel, |s| activate(s, strip, bias, kept, activation));
        }
        if let Some((activation, input)) = self.gradient_of {
            let input = input.block(at.batch, rows.clone(), cols.clone());
            vectorize!(kernel, |s| for i in 0..strip.rows() {
                let (row, input) = (strip.row(i), input.row(i));
                for j in s.steps(row.len()) {
                    let value = s.load(&row[j..]) * activation.slope(s, s.load(&input[j..]));
                    s.store(&mut row[j..], value);
                }
            });
        }
        if let Some(residual) = self.residual {
            let residual = residual.block(at.batch, rows.clone(), cols);
            vectorize!(kernel, |_s| for i in 0..strip.rows() {
                for (value, addend) in strip.row(i).iter_mut().zip(residual.row(i)) {
                    *value += addend;
                }
            });
        }
        if let Some(closure) = self.closure {
            for (i, row) in rows.enumerate() {
                closure(Position { row, ..at }, strip.row(i));
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(
    s: S,
    strip: &mut MatMut,
    bias: Option<&[f32]>,
    mut kept: Option<MatMut>,
    activation: Option<Activation>,
) {
    for i in 0..strip.rows() {
        let row = strip.row(i);
        let mut kept = kept.as_mut().map(|kept| kept.row(i));
        for j in s.steps(row.len()) {
            let mut value = s.load(&row[j..]);
            if let Some(bias) = bias {
                value = value + s.load(&bias[j..]);
            }
            if let Some(kept) = &mut kept {
                s.store(&mut kept[j..], value);
            }
            if let Some(activation) = activation {
                value = activation.value(s, value);
            }
            s.store(&mut row[j..], value);
        }
    }
}
