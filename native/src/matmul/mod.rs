//! The one matmul. This file is its checked interface; `plan` decides how a product is summed and `tasks` how it is
//! shared out. `driver` walks the blocks, `pack` and `convert` lay operands out, `micro` multiplies and `epilogue`
//! finishes; for blocks, `squares` lays out and `integer` multiplies. `dot`, `narrow`, `thin` and
//! `transposed` take the shapes that tiles would waste time on.

mod convert;
mod dot;
mod driver;
mod epilogue;
pub(crate) mod integer;
mod lookahead;
pub(crate) mod micro;
mod narrow;
mod operand;
mod pack;
mod packed;
mod plan;
mod squares;
mod tasks;
mod thin;
mod transposed;

pub use epilogue::Position;
pub(crate) use micro::pick_micro;
pub use operand::Operand;
pub(crate) use pack::{SQUARE, Widen, copy_by_squares, pack_floats};
pub use packed::PackedMatrix;

use crate::error::{Error, Result, same};
use crate::view::Geometry;
use crate::{Activation, Kernel, MatMut, MatRef};
use epilogue::Epilogue;
use operand::Source;
use plan::Plan;

/// `C = activation(alpha * A B + beta * C + bias) + residual`, with A [m, k], B [k, n] and C [m, n].
///
/// The steps apply in that order whatever the order of the calls, and a closure comes last.
/// If C is a batch, every other matrix is a batch of the same size or one matrix for all.
#[must_use = "nothing is computed until `run`"]
pub struct Matmul<'a> {
    a: MatRef<'a>,
    b: Source<'a>,
    low_rank: Option<[MatRef<'a>; 2]>,
    alpha: f32,
    beta: f32,
    kernel: Kernel,
    max_threads: Option<usize>,
    planned_rows: Option<usize>,
    epilogue: Epilogue<'a>,
}

impl<'a> Matmul<'a> {
    /// The plain product, on the fastest kernel, or on the one that B was packed for.
    pub fn new(a: MatRef<'a>, b: impl Into<Operand<'a>>) -> Self {
        let b = b.into().0;
        let kernel = match b {
            Source::View(_) => Kernel::best(),
            Source::Packed(packed) | Source::Transposed(packed) => packed.kernel,
        };
        let epilogue = Epilogue::default();
        Self { a, b, low_rank: None, alpha: 1.0, beta: 0.0, kernel, max_threads: None, planned_rows: None, epilogue }
    }

    /// Scales the product. The default is 1.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Scales what C held before. At the default, 0, C is never read, so it may hold NaN.
    pub fn beta(self, beta: f32) -> Self {
        Self { beta, ..self }
    }

    /// Runs on `kernel` instead of the fastest.
    pub fn kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    /// Uses at most this many of the pool's threads; at 1 the product stays on the calling thread.
    /// The default is all of them, or two for each of the chip's matrix units.
    pub fn max_threads(self, threads: usize) -> Self {
        Self { max_threads: Some(threads.max(1)), ..self }
    }

    /// Sums in the order that suits an A of so many rows, however many it has. Each row of C then has the same bits
    /// alone as among any others.
    #[doc(hidden)]
    pub fn planned_for(self, rows: usize) -> Self {
        Self { planned_rows: Some(rows), ..self }
    }

    /// Adds `a · b`, unscaled and before the bias. At a small depth, as LoRA has, it rides along with the main product:
    /// each tile goes on to sum it while its own sums are still in registers.
    #[doc(hidden)]
    pub fn plus(self, a: MatRef<'a>, b: MatRef<'a>) -> Self {
        Self { low_rank: Some([a, b]), ..self }
    }

    /// Adds n values to every row.
    pub fn bias(mut self, bias: &'a [f32]) -> Self {
        self.epilogue.bias = Some(bias);
        self
    }

    /// Applies `activation` after the bias.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.epilogue.activation = Some(activation);
        self
    }

    /// Also stores the values from just before the activation, which a backward pass needs.
    pub fn keep_pre_activation(mut self, to: MatMut<'a>) -> Self {
        self.epilogue.pre_activation = Some(to);
        self
    }

    /// Multiplies by the slope of `activation` at `input`, before the residual: the backward pass of an
    /// activation. `input` is f32 with contiguous rows.
    pub fn activation_gradient(mut self, activation: Activation, input: MatRef<'a>) -> Self {
        self.epilogue.gradient_of = Some((activation, input));
        self
    }

    /// Adds an f32 matrix with contiguous rows, after the activation.
    pub fn residual(mut self, residual: MatRef<'a>) -> Self {
        self.epilogue.residual = Some(residual);
        self
    }

    /// Hands each finished piece of a row to `closure` while it is still in the nearest cache.
    /// Every value is visited once, in no fixed order and from any thread.
    pub fn then(mut self, closure: &'a (dyn Fn(Position, &mut [f32]) + Sync)) -> Self {
        self.epilogue.closure = Some(closure);
        self
    }

    /// Computes the result into `c`.
    pub fn run(mut self, mut c: MatMut<'_>) -> Result<()> {
        self.check(&c.shape)?;
        if c.shape.is_empty() {
            return Ok(());
        }
        let plan = Plan::new(&self, &c.shape);
        if let Some([a, b]) = self.low_rank.take_if(|_| !plan.carries_low_rank) {
            let Self { beta, kernel, max_threads, planned_rows, .. } = self;
            let first = Matmul { beta, kernel, max_threads, planned_rows, ..Matmul::new(a, b) };
            first.run(c.block(0..c.rows(), 0..c.cols()))?;
            self.beta = 1.0;
        }
        driver::run(&self, &plan, c);
        Ok(())
    }

    /// The number of rows that the order of the sums is chosen by.
    fn planned_rows(&self) -> usize {
        self.planned_rows.unwrap_or(self.a.rows())
    }

    fn check(&self, c: &Geometry) -> Result<()> {
        match self.b {
            Source::Packed(b) | Source::Transposed(b)
                if b.kernel != self.kernel || !std::ptr::eq(b.kernel.integers, self.kernel.integers) =>
            {
                return Err(Error::Unsupported("B was packed for another kernel"));
            }
            Source::Packed(b) if b.number.bytes() == 2 && b.number != self.a.number => {
                return Err(Error::Unsupported("a packed f16 or bf16 matrix needs an A of the same type"));
            }
            _ => {}
        }
        if let Some([a, b]) = self.low_rank {
            same("the batch of a product with a second term", c.batch * a.shape.batch * b.shape.batch, 1)?;
            Matmul::new(a, b).check(c)?;
        }
        let Geometry { rows: b_rows, cols: b_cols, batch: b_batch, .. } = Operand(self.b).shape();
        let batch_or_one = |what, batch| if batch == 1 { Ok(()) } else { same(what, batch, c.batch) };
        same("the number of rows of B", b_rows, self.a.cols())?;
        same("the number of rows of C", c.rows, self.a.rows())?;
        same("the number of columns of C", c.cols, b_cols)?;
        batch_or_one("the batch of A", self.a.shape.batch)?;
        batch_or_one("the batch of B", b_batch)?;

        let Epilogue { bias, pre_activation, gradient_of, residual, .. } = &self.epilogue;
        same("the length of the bias", bias.map_or(c.cols, <[f32]>::len), c.cols)?;
        let like_c = |other: &Geometry| {
            same("the number of rows of an epilogue's matrix", other.rows, c.rows)?;
            same("the number of columns of an epilogue's matrix", other.cols, c.cols)
        };
        for input in residual.iter().chain(gradient_of.iter().map(|(_, input)| input)) {
            like_c(&input.shape)?;
            batch_or_one("the batch of an epilogue's matrix", input.shape.batch)?;
            if !input.has_f32_rows() {
                return Err(Error::Unsupported("an epilogue's matrix must be f32 with contiguous rows"));
            }
        }
        pre_activation.as_ref().map_or(Ok(()), |kept| {
            like_c(&kept.shape)?;
            same("the batch of the pre-activation", kept.shape.batch, c.batch)
        })
    }
}
