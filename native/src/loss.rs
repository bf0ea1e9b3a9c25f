//! The output head, cross-entropy and both gradients, a chunk of tokens at a time.

use crate::activation::tanh;
use crate::error::{Result, in_vocabulary, same};
use crate::parallel::{Region, rows_per_piece};
use crate::simd::{Simd, vectorize};
use crate::softmax::{exponentiate, largest, scale};
use crate::view::pieces;
use crate::{Error, Kernel, MatMut, MatRef, Matmul, Operand};
use rayon::prelude::*;
use std::ops::Range;

/// Cross-entropy of `hidden · headᵀ` against `targets`, without the tokens × vocabulary matrix of logits.
///
/// The logits of as many tokens as fit in the workspace are computed, turned into their own gradient
/// in place, used for both products of the backward pass, and dropped. Nothing is approximated.
///
/// ```
/// use tilegrad_native::{HeadLoss, MatMut, MatRef};
///
/// let (tokens, width, vocabulary) = (3, 2, 4);
/// let (hidden, head) = ([0.0f32; 6], [0.5f32; 8]);
/// let (mut losses, mut d_hidden, mut d_head) = ([0.0; 3], [0.0; 6], [0.0; 8]);
/// let mut workspace = vec![0.0; HeadLoss::workspace_len(tokens, vocabulary, 64 << 20)];
/// HeadLoss::new(MatRef::new(&hidden, tokens, width)?, MatRef::new(&head, vocabulary, width)?, &[0, 3, 1])
///     .weights(&[0.5, 0.5, 0.0])
///     .hidden_gradient(MatMut::new(&mut d_hidden, tokens, width)?)
///     .head_gradient(MatMut::new(&mut d_head, vocabulary, width)?, false)
///     .run(&mut losses, &mut workspace)?;
/// assert!((losses.iter().sum::<f32>() - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), tilegrad_native::Error>(())
/// ```
#[must_use = "nothing is computed until `run`"]
pub struct HeadLoss<'a> {
    hidden: MatRef<'a>,
    head: Operand<'a>,
    /// The same, as the hidden gradient's product takes it.
    head_backward: Operand<'a>,
    targets: &'a [u32],
    weights: Option<&'a [f32]>,
    cap: Option<f32>,
    d_hidden: Option<MatMut<'a>>,
    d_head: Option<MatMut<'a>>,
    accumulate: bool,
    kernel: Kernel,
}

/// Rows of logits start on cache lines. The padding takes no part in the softmax.
fn row_stride(vocabulary: usize) -> usize {
    vocabulary.max(1).checked_next_multiple_of(16).unwrap_or(usize::MAX)
}

impl<'a> HeadLoss<'a> {
    /// `hidden` is [tokens, width] and `head` is [vocabulary, width]. With no gradient asked for,
    /// this is the forward pass alone.
    pub fn new(hidden: MatRef<'a>, head: MatRef<'a>, targets: &'a [u32]) -> Self {
        Self::of_operands(hidden, [head.into(); 2], targets)
    }

    /// The head may have a copy for each pass.
    #[doc(hidden)]
    pub fn of_operands(hidden: MatRef<'a>, [head, head_backward]: [Operand<'a>; 2], targets: &'a [u32]) -> Self {
        let kernel = Kernel::best();
        Self {
            hidden,
            head,
            head_backward,
            targets,
            weights: None,
            cap: None,
            d_hidden: None,
            d_head: None,
            accumulate: false,
            kernel,
        }
    }

    /// The f32 values of workspace that give the fewest equal chunks within `budget_bytes`.
    /// It is never less than one token's logits.
    pub fn workspace_len(tokens: usize, vocabulary: usize, budget_bytes: usize) -> usize {
        let most = (budget_bytes / size_of::<f32>() / row_stride(vocabulary)).max(1);
        let tokens = tokens.max(1);
        tokens.div_ceil(tokens.div_ceil(most)) * row_stride(vocabulary)
    }

    /// Multiplies each token's loss, and so its gradients: 0 masks it, and 1/n gives a mean. The default is 1.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Takes each logit as `cap * tanh(logit / cap)`.
    #[doc(hidden)]
    pub fn capped(self, cap: Option<f32>) -> Self {
        Self { cap, ..self }
    }

    /// Writes the gradient of the summed losses for `hidden`.
    pub fn hidden_gradient(self, to: MatMut<'a>) -> Self {
        Self { d_hidden: Some(to), ..self }
    }

    /// Writes the gradient of the summed losses for `head`, or adds it if `accumulate`.
    pub fn head_gradient(self, to: MatMut<'a>, accumulate: bool) -> Self {
        Self { d_head: Some(to), accumulate, ..self }
    }

    /// Runs on `kernel` instead of the fastest.
    pub fn kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    /// Writes each token's weighted loss, and the gradients asked for. The size of `workspace` sets
    /// the size of a chunk; its contents do not matter.
    pub fn run(mut self, losses: &mut [f32], workspace: &mut [f32]) -> Result<()> {
        self.check(losses.len(), workspace.len())?;
        let (tokens, width, vocabulary) = (self.hidden.rows(), self.hidden.cols(), self.head.shape().rows);
        let stride = row_stride(vocabulary);
        let chunk_len = tokens.div_ceil(tokens.div_ceil(workspace.len() / stride).max(1)).max(1);
        // With no tokens, one empty chunk still clears the head's gradient.
        for chunk in pieces(0..tokens, chunk_len).chain((tokens == 0).then_some(0..0)) {
            let hidden = self.hidden.block(0, chunk.clone(), 0..width);
            let logits = &mut workspace[..chunk.len() * stride];
            Matmul::new(hidden, self.head.t()).kernel(self.kernel).run(MatMut::strided(
                logits,
                chunk.len(),
                vocabulary,
                stride,
            )?)?;

            self.cross_entropy(&mut losses[chunk.clone()], logits, chunk.clone());

            let d_logits = MatRef::strided(logits, chunk.len(), vocabulary, stride, 1)?;
            if let Some(d_hidden) = &mut self.d_hidden {
                Matmul::new(d_logits, self.head_backward)
                    .kernel(self.kernel)
                    .run(d_hidden.block(chunk.clone(), 0..width))?;
            }
            if let Some(d_head) = &mut self.d_head {
                let beta = f32::from(self.accumulate || chunk.start > 0);
                Matmul::new(d_logits.t(), hidden)
                    .beta(beta)
                    .kernel(self.kernel)
                    .run(d_head.block(0..vocabulary, 0..width))?;
            }
        }
        Ok(())
    }

    /// Writes the chunk's losses and, if a gradient is wanted, turns its logits into `weight * (softmax - one-hot)`.
    fn cross_entropy(&self, losses: &mut [f32], logits: &mut [f32], chunk: Range<usize>) {
        let (vocabulary, backward) = (self.head.shape().rows, self.d_hidden.is_some() || self.d_head.is_some());
        let _region = Region::of(chunk.len().div_ceil(rows_per_piece(vocabulary)));
        let rows = logits.par_chunks_mut(row_stride(vocabulary)).zip(losses).zip(chunk);
        rows.with_min_len(rows_per_piece(vocabulary)).for_each(|((row, loss), token)| {
            let (row, target) = (&mut row[..vocabulary], self.targets[token] as usize);
            let weight = self.weights.map_or(1.0, |weights| weights[token]);
            if weight == 0.0 {
                *loss = 0.0;
                return row.fill(0.0);
            }
            if let Some(cap) = self.cap {
                *loss = weight * capped_cross_entropy(self.kernel, row, target, cap, backward.then_some(weight));
                return;
            }
            vectorize!(self.kernel, |s| {
                let (target_logit, largest) = (row[target], largest(s, row));
                let sum = exponentiate(s, row, largest);
                *loss = weight * (sum.ln() + (largest - target_logit));
                if backward {
                    scale(s, row, weight / sum);
                    row[target] -= weight;
                }
            });
        });
    }

    fn check(&self, losses: usize, workspace: usize) -> Result<()> {
        let (tokens, width, vocabulary) = (self.hidden.rows(), self.hidden.cols(), self.head.shape().rows);
        let matrices = [
            (Some(self.hidden.shape), "the number of rows of the hidden states", tokens),
            (Some(self.head.shape()), "the number of rows of the head", vocabulary),
            (self.d_hidden.as_ref().map(|d| d.shape), "the number of rows of the hidden gradient", tokens),
            (self.d_head.as_ref().map(|d| d.shape), "the number of rows of the head's gradient", vocabulary),
        ];
        for (shape, what, rows) in matrices {
            let Some(shape) = shape else { continue };
            same(what, shape.rows, rows)?;
            same("the width of the head or of a gradient", shape.cols, width)?;
            same("the batch of a matrix of the loss", shape.batch, 1)?;
        }
        same("the number of targets", self.targets.len(), tokens)?;
        same("the number of weights", self.weights.map_or(tokens, <[f32]>::len), tokens)?;
        same("the number of losses", losses, tokens)?;
        if workspace < row_stride(vocabulary) {
            return Err(Error::Shape {
                what: "the workspace's length",
                expected: row_stride(vocabulary),
                actual: workspace,
            });
        }
        in_vocabulary(self.targets, vocabulary)
    }
}

/// Replaces each logit with `cap * tanh(logit / cap)`.
pub fn cap_logits(kernel: Kernel, logits: &mut [f32], cap: f32) {
    vectorize!(kernel, |s| for logits in logits.chunks_mut(s.lanes()) {
        s.store(logits, s.splat(cap) * tanh(s, s.load(logits) / s.splat(cap)));
    });
}

/// Returns the loss and, given a `weight`, leaves the gradient in `row`. That needs the logits as well as their
/// exponentials, so those are computed twice.
fn capped_cross_entropy(kernel: Kernel, row: &mut [f32], target: usize, cap: f32, weight: Option<f32>) -> f32 {
    cap_logits(kernel, row, cap);
    vectorize!(kernel, |s| {
        let (target_logit, largest, mut copy, mut sum) = (row[target], largest(s, row), [0.0; 1024], 0.0f64);
        for logits in row.chunks(copy.len()) {
            copy[..logits.len()].copy_from_slice(logits);
            sum += f64::from(exponentiate(s, &mut copy[..logits.len()], largest));
        }
        if let Some(weight) = weight {
            for logits in row.chunks_mut(s.lanes()) {
                let (logit, share) = (s.load(logits), s.load(logits) / s.splat(cap));
                let slope = (s.splat(1.0) - share * share) * s.splat(weight / sum as f32);
                s.store(logits, slope * s.exp(logit - s.splat(largest)));
            }
            row[target] -= weight * (1.0 - (target_logit / cap).powi(2));
        }
        sum.ln() as f32 + (largest - target_logit)
    })
}
