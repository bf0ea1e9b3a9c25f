//! The GPU's matmul: how one product becomes dispatches.

use super::Gpu;
use super::design::{Design, Epilogue};
use super::queue::{Dispatch, words};
use super::shaders::Shader;
use super::storage::View;
use crate::Result;
use crate::backend::Form;
use std::ops::Range;

/// The design for each form of product, with a small result and with a large one.
pub(super) type Choices = [[Design; 2]; 3];

/// Whether a result has enough 64 × 64 tiles to fill a GPU.
fn is_large(m: usize, n: usize) -> bool {
    m * n >= 1 << 19
}

/// What happens to the sums once all of k is in them.
#[derive(Clone, Copy, Default)]
pub(super) struct Finish<'a> {
    pub epilogue: Epilogue,
    /// The a and b of a second product, of the same form.
    pub low_rank: Option<[View<'a>; 2]>,
    pub bias: Option<View<'a>>,
    /// The kept values, the slope's input or the residual.
    pub other: Option<View<'a>>,
}

/// A product, but for its result and its b, which may each come in shards.
#[derive(Clone, Copy)]
pub(super) struct Multiply<'a> {
    pub form: Form,
    pub a: View<'a>,
    pub scale: f32,
    pub accumulate: bool,
    pub finish: Finish<'a>,
    /// Instead of the tuned one.
    pub design: Option<Design>,
    /// To choose the design by, instead of the result's own.
    pub planned_rows: Option<usize>,
}

pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start.saturating_add(size)))
}

impl<'a> Multiply<'a> {
    pub fn new(form: Form, a: View<'a>, accumulate: bool) -> Self {
        Self { form, a, scale: 1.0, accumulate, finish: Finish::default(), design: None, planned_rows: None }
    }

    /// Cuts the product at the shards' borders, then into pieces short enough for one submission.
    pub fn run<'v>(
        self,
        gpu: &Gpu,
        out: impl Iterator<Item = (usize, View<'v>)>,
        b: impl Iterator<Item = (usize, View<'v>)> + Clone,
    ) -> Result<()> {
        let (limits, form) = (gpu.queue.limits, self.form);
        let k = if form == Form::WeightGradient { self.a.rows } else { self.a.cols };
        for ((first_row, out), (first_of_b, b)) in out.flat_map(|out| b.clone().map(move |b| (out, b))) {
            let (of_b, rows) = (first_of_b..first_of_b + b.rows, first_row..first_row + out.rows);
            let (cols, depths) = if form == Form::Forward { (of_b, 0..k) } else { (0..out.cols, of_b) };
            let planned_rows = self.planned_rows.unwrap_or(rows.len());
            let tuned = gpu.choices[form as usize][usize::from(is_large(planned_rows, cols.len()))];
            let decoding =
                form == Form::Forward && planned_rows <= 4 && tuned != Design::Naive && gpu.has_vector_kernel;
            let design = self.design.unwrap_or(if decoding { Design::Vector } else { tuned });
            for depth in pieces(depths, limits.depth) {
                let cost =
                    2.0 * depth.len() as f64 * if matches!(design, Design::Naive | Design::Vector) { 8.0 } else { 1.0 };
                let share = |len: usize, across: usize| {
                    let parts = (cost * len as f64 * across as f64 / limits.submission_cost).ceil() as usize;
                    len.div_ceil(parts.max(1)).max(1).next_multiple_of(64)
                };
                let (height, width) = if rows.len() > cols.len() {
                    (share(rows.len(), cols.len()), usize::MAX)
                } else {
                    (usize::MAX, share(cols.len(), rows.len()))
                };
                for (rows, cols) in pieces(rows.clone(), height)
                    .flat_map(|rows| pieces(cols.clone(), width).map(move |cols| (rows.clone(), cols)))
                {
                    let within = |range: &Range<usize>, first| range.start - first..range.end - first;
                    let a = if form == Form::WeightGradient {
                        self.a.block(depth.clone(), rows.clone())
                    } else {
                        self.a.block(rows.clone(), depth.clone())
                    };
                    let b = if form == Form::Forward {
                        b.block(within(&cols, first_of_b), depth.clone())
                    } else {
                        b.block(within(&depth, first_of_b), cols.clone())
                    };
                    let mut finish = if depth.end == k { self.finish } else { Finish::default() };
                    finish.low_rank = finish.low_rank.map(|[a, b]| {
                        let b = if form == Form::Forward {
                            b.block(cols.clone(), 0..a.cols)
                        } else {
                            b.block(0..a.cols, cols.clone())
                        };
                        [a.block(rows.clone(), 0..a.cols), b]
                    });
                    finish.bias = finish.bias.map(|bias| bias.block(0..1, cols.clone()));
                    finish.other = finish.other.map(|other| other.block(rows.clone(), cols.clone()));
                    let piece = Multiply { a, accumulate: self.accumulate || depth.start > 0, finish, ..self };
                    piece.dispatch(gpu, design, out.block(within(&rows, first_row), cols), b, depth.len(), cost)?;
                }
            }
        }
        Ok(())
    }

    fn dispatch(self, gpu: &Gpu, design: Design, out: View, b: View, k: usize, cost_of_each: f64) -> Result<()> {
        let Self { form, a, scale, accumulate, finish: Finish { epilogue, low_rank, bias, other }, .. } = self;
        // What a kernel does not use is bound all the same.
        let (has_bias, bias, other, [low_a, low_b]) =
            (bias.is_some(), bias.unwrap_or(a), other.unwrap_or(a), low_rank.unwrap_or([a; 2]));
        let buffers = [out, other, bias, a, b, low_a, low_b].map(|view| view.buffer);
        let buffers = &buffers[..if epilogue.low_rank { 7 } else { 5 }];
        let (writes, reads) = buffers.split_at(if epilogue.then == "keep" { 2 } else { 1 });
        gpu.queue.dispatch(Dispatch {
            shader: Shader::Matmul {
                design,
                form,
                number: b.number,
                aligned: design != Design::Naive && a.is_aligned() && b.is_aligned(),
                epilogue,
            },
            writes,
            reads,
            arguments: words![
                out.rows,
                out.cols,
                k,
                scale,
                accumulate,
                has_bias,
                out.at,
                out.stride,
                a.at,
                a.stride,
                b.at,
                b.stride,
                bias.at,
                other.at,
                other.stride,
                low_a.cols,
                low_a.at,
                low_b.at,
                low_b.stride,
            ],
            groups: out.rows.div_ceil(design.tile().0) * out.cols.div_ceil(design.tile().1),
            cost: cost_of_each * out.len() as f64,
        })
    }
}
