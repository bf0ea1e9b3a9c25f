//! Muon: momentum whose singular values are brought near to one, by five turns of a Newton-Schulz iteration.
//! X is [m, n] with m ≤ n, which is the transpose of a tall matrix. Each turn has A = X Xᵀ, then X = (a + bA + cA²) X.

use super::{NEGLIGIBLE, flush};
use crate::error::{Result, same};
use crate::matmul::{SQUARE, copy_by_squares, pick_micro};
use crate::numbers::Number;
use crate::parallel::{PIECE, Region, for_each_task};
use crate::simd::{MAX_LANES, Simd, Vector, vectorize};
use crate::view::pieces;
use crate::{Kernel, MatMut, MatRef, Matmul};
use std::sync::{Mutex, PoisonError};

/// One update, as `torch.optim.Muon` defines it with Nesterov momentum and `match_rms_adamw`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Muon {
    pub learning_rate: f64,
    pub momentum: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first: this is how it is clipped.
    pub gradient_scale: f64,
}

/// Up to this many values of workspace, a matrix is done sooner by one thread, in its own cache, beside the others.
const ALONE: usize = 1 << 20;

impl Muon {
    /// a, b and c.
    pub const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
    /// Of the iteration.
    pub const TURNS: usize = 5;
    /// The least that X is divided by.
    pub const LEAST_NORM: f32 = 1e-7;

    /// The update as `W = keep * W - rate * X`, in that order. It then moves about as far as AdamW's does.
    pub fn factors(&self, (rows, cols): (usize, usize)) -> [f32; 2] {
        let stretch = 0.2 * (rows.max(cols) as f64).sqrt();
        [1.0 - self.learning_rate * self.weight_decay, self.learning_rate * stretch].map(|x| x as f32)
    }

    /// The floating-point operations for a matrix, with half of each symmetric product.
    pub fn flop((rows, cols): (usize, usize)) -> f64 {
        let (m, n) = (rows.min(cols) as f64, rows.max(cols) as f64);
        Self::TURNS as f64 * m * m * (3.0 * n + m)
    }

    /// The workspace for matrices of these shapes: how many are worked on at once, and the values for each.
    pub fn workspace(shapes: &[(usize, usize)], threads: usize) -> (usize, usize) {
        let len = |&(rows, cols): &(usize, usize)| {
            [rows.max(cols), rows.min(cols)].map(|side| aligned(rows.min(cols) * side)).iter().sum::<usize>() * 2
        };
        let most = shapes.iter().map(len).max().unwrap_or(0);
        (if most <= ALONE { threads.min(shapes.len()) } else { 1 }, most)
    }
}

fn aligned(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
}

/// A parameter, and what is shaped like it.
#[allow(missing_docs)]
pub struct MuonMatrix<'a> {
    pub values: MatMut<'a>,
    pub gradient: &'a [f32],
    pub momentum: &'a mut [f32],
}

/// Updates each matrix and its momentum. `workspace` has the shape that [`Muon::workspace`] gives.
pub fn muon<'a>(
    kernel: Kernel,
    update: &Muon,
    matrices: impl Iterator<Item = Result<MuonMatrix<'a>>> + Send,
    mut workspace: MatMut,
) -> Result<()> {
    let lanes = workspace.rows();
    if lanes == 1 {
        let worker = Worker { kernel, threads: rayon::current_num_threads() };
        return matrices.into_iter().try_for_each(|matrix| worker.update(update, matrix?, workspace.row(0)));
    }
    let (matrices, _region) = (Mutex::new(matrices), Region::of(lanes));
    let next = || matrices.lock().unwrap_or_else(PoisonError::into_inner).next();
    try_for_each_task(lanes, lanes, &|lane| {
        // SAFETY: each index is run once, and has its own row.
        let mut own = unsafe { workspace.claim(0, lane..lane + 1, 0..workspace.cols()) };
        std::iter::from_fn(next)
            .try_for_each(|matrix| Worker { kernel, threads: 1 }.update(update, matrix?, own.row(0)))
    })
}

fn try_for_each_task(tasks: usize, threads: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let outcome = Mutex::new(Ok(()));
    for_each_task(tasks, threads, &|index, _| {
        if let Err(error) = task(index) {
            *outcome.lock().unwrap_or_else(PoisonError::into_inner) = Err(error);
        }
    });
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
struct Worker {
    kernel: Kernel,
    threads: usize,
}

impl Worker {
    fn update(self, update: &Muon, matrix: MuonMatrix, workspace: &mut [f32]) -> Result<()> {
        let MuonMatrix { values, gradient, momentum } = matrix;
        let (shape @ (rows, cols), [a, b, c]) = ((values.rows(), values.cols()), Muon::COEFFICIENTS);
        let (m, n, needed) = (rows.min(cols), rows.max(cols), Muon::workspace(&[shape], 1).1);
        [gradient.len(), momentum.len()].into_iter().try_for_each(|len| same("a matrix's length", len, m * n))?;
        same("the length of Muon's workspace", workspace.len().min(needed), needed)?;
        let mut rest = workspace;
        let [mut x, mut next, gram, polynomial] = [m * n, m * n, m * m, m * m]
            .map(|len| &mut rest.split_off_mut(..aligned(len)).expect("its length was checked")[..len]);

        let norm = self.average(update, x, momentum, gradient).sqrt() as f32;
        if rows > cols {
            let tall = MatRef::new(x, rows, cols)?.t();
            for (strip, to) in pieces(0..m, SQUARE).zip(next.chunks_mut(SQUARE * n)) {
                copy_by_squares(self.kernel, to, tall.block(0, strip, 0..n));
            }
            (x, next) = (next, x);
        }
        // Scalings ride on the products: X is never divided by its norm, and `polynomial` is (a + bA + cA²) / b.
        let mut scale = 1.0 / norm.max(Muon::LEAST_NORM);
        for turn in 1..=Muon::TURNS {
            let wide = MatRef::new(x, m, n)?;
            self.symmetric_product(gram, scale * scale, [wide, wide.t()], None)?;
            let square = MatRef::new(gram, m, m)?;
            self.symmetric_product(polynomial, c / b, [square; 2], Some(square))?;
            polynomial.iter_mut().step_by(m + 1).for_each(|diagonal| *diagonal += a / b);
            let polynomial = MatRef::new(polynomial, m, m)?;
            if turn == Muon::TURNS {
                let [keep, rate] = update.factors(shape);
                let product =
                    if rows > cols { Matmul::new(wide.t(), polynomial) } else { Matmul::new(polynomial, wide) };
                return self.shared(product).alpha(-rate * b * scale).beta(keep).run(values);
            }
            self.shared(Matmul::new(polynomial, wide)).alpha(b * scale).run(MatMut::new(next, m, n)?)?;
            (x, next, scale) = (next, x, 1.0);
        }
        unreachable!("the last turn returns")
    }

    fn shared(self, product: Matmul<'_>) -> Matmul<'_> {
        if self.threads == 1 { product.max_threads(1) } else { product }.kernel(self.kernel)
    }

    /// Moves the momentum towards the gradient, writes Nesterov's look ahead to `x`, and returns the sum of its squares.
    fn average(self, update: &Muon, x: &mut [f32], momentum: &mut [f32], gradient: &[f32]) -> f64 {
        if x.len() > 2 * PIECE {
            let half = (x.len() / 2).next_multiple_of(PIECE);
            let (x, momentum) = (x.split_at_mut(half), momentum.split_at_mut(half));
            let mut left = || self.average(update, x.0, momentum.0, &gradient[..half]);
            let mut right = || self.average(update, x.1, momentum.1, &gradient[half..]);
            let (left, right) = if self.threads == 1 { (left(), right()) } else { rayon::join(left, right) };
            return left + right;
        }
        let [kept, taken] = [update.momentum, (1.0 - update.momentum) * update.gradient_scale].map(|x| x as f32);
        vectorize!(self.kernel, |s| {
            let mut squares = s.splat(0.0);
            for i in s.steps(x.len()) {
                let new = flush(s, s.load(&gradient[i..]) * s.splat(taken), NEGLIGIBLE);
                let average = flush(s, s.load(&momentum[i..]).mul_add(s.splat(kept), new), NEGLIGIBLE);
                let ahead = average.mul_add(s.splat(kept), new);
                s.store(&mut momentum[i..], average);
                s.store(&mut x[i..], ahead);
                squares = ahead.mul_add(ahead, squares);
            }
            f64::from(squares.sum())
        })
    }

    /// `out = alpha * a · b + plus`, where that is symmetric. Each strip of columns is computed from the diagonal down, and
    /// then mirrored.
    fn symmetric_product(self, out: &mut [f32], alpha: f32, [a, b]: [MatRef; 2], plus: Option<MatRef>) -> Result<()> {
        let (side, depth, panel) = (a.rows(), a.cols(), pick_micro(self.kernel, Number::F32, Number::F32).nr);
        let (out, width) = (MatMut::new(out, side, side)?, (side / 16).max(1).next_multiple_of(panel));
        let _region = (self.threads > 1).then(|| Region::of(side.div_ceil(width)));
        try_for_each_task(side.div_ceil(width), self.threads, &|index| {
            let (first, end) = (index * width, side.min((index + 1) * width));
            // SAFETY: each index is run once. Its strip and the image of that have no part in any other's.
            let [mut strip, image] = [(first..side, first..end), (first..end, end..side)]
                .map(|(rows, cols)| unsafe { out.claim(0, rows, cols) });
            let mut product = Matmul::new(a.block(0, first..side, 0..depth), b.block(0, 0..depth, first..end));
            if let Some(plus) = plus {
                product = product.residual(plus.block(0, first..side, first..end));
            }
            product
                .kernel(self.kernel)
                .max_threads(1)
                .alpha(alpha)
                .run(strip.block(0..side - first, 0..end - first))?;
            let below = strip.block(end - first..side - first, 0..end - first);
            vectorize!(self.kernel, |s| transpose(s, image, below));
            Ok(())
        })
    }
}

#[inline(always)]
fn transpose<S: Simd>(s: S, mut to: MatMut, mut from: MatMut) {
    for rows in pieces(0..from.rows(), S::LANES) {
        for cols in pieces(0..from.cols(), S::LANES) {
            let mut square = [s.splat(0.0); MAX_LANES];
            for (vector, row) in square.iter_mut().zip(rows.clone()) {
                *vector = s.load(&from.row(row)[cols.start..]);
            }
            for (vector, col) in s.transposed(square).into_iter().zip(cols) {
                s.store(&mut to.row(col)[rows.start..], vector);
            }
        }
    }
}
