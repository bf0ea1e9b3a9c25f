//! The GPU's matmul: how products become pieces that each fit one dispatch.

use super::Gpu;
use super::design::{Design, Epilogue};
use super::piece::{Joined, Piece};
use super::storage::View;
use crate::Result;
use crate::backend::{Activation, Form, Output, Product, Rotary, Tensor, Then};
use std::ops::Range;

pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start.saturating_add(size)))
}

/// What happens to the sums once all of k is in them.
#[derive(Clone, Copy, Default)]
pub(super) struct Finish<'a> {
    pub epilogue: Epilogue,
    pub bias: Option<View<'a>>,
    /// The kept values, the slope's input, the residual, the columns' sums or the angles.
    pub other: Option<View<'a>>,
    /// For a turn: of each row.
    pub positions: Option<View<'a>>,
}

/// A product, but for its result and its b, which may each come in shards.
#[derive(Clone, Copy)]
pub(super) struct Multiply<'a> {
    pub form: Form,
    pub a: View<'a>,
    /// The a and b of a second product, of the same form, which is summed as more of k.
    pub low_rank: Option<[View<'a>; 2]>,
    pub scale: f32,
    pub accumulate: bool,
    pub finish: Finish<'a>,
    /// Instead of the tuned one.
    pub design: Option<Design>,
    /// To choose the design and the order of the sums by, instead of the result's own.
    pub planned_rows: Option<usize>,
}

impl<'a> Multiply<'a> {
    pub fn new(form: Form, a: View<'a>, accumulate: bool) -> Self {
        let finish = Finish::default();
        Self { form, a, low_rank: None, scale: 1.0, accumulate, finish, design: None, planned_rows: None }
    }

    pub fn depth(&self) -> usize {
        if self.form == Form::WeightGradient { self.a.rows } else { self.a.cols }
    }

    pub fn run(
        self,
        gpu: &Gpu,
        out: impl Iterator<Item = (usize, View<'a>)>,
        b: impl Iterator<Item = (usize, View<'a>)> + Clone,
    ) -> Result<()> {
        gpu.launch_in_turn(&self.cut(gpu, out, b))
    }

    /// Cuts the product at the shards' borders, then into pieces short enough for one submission.
    pub fn cut(
        self,
        gpu: &Gpu,
        out: impl Iterator<Item = (usize, View<'a>)>,
        b: impl Iterator<Item = (usize, View<'a>)> + Clone,
    ) -> Vec<Piece<'a>> {
        let (limits, form, mut cuts) = (gpu.queue.limits, self.form, Vec::new());
        for ((first_row, out), (first_of_b, b)) in out.flat_map(|out| b.clone().map(move |b| (out, b))) {
            let (of_b, rows) = (first_of_b..first_of_b + b.rows, first_row..first_row + out.rows);
            let (cols, depths) = if form == Form::Forward { (of_b, 0..self.depth()) } else { (0..out.cols, of_b) };
            let planned = [self.planned_rows.unwrap_or(rows.len()), cols.len()];
            for depth in pieces(depths, limits.depth) {
                let design = gpu.design_for(&self, planned, planned[0] * planned[1], depth.len());
                let cost = gpu.cost_of_a_result(design, depth.len());
                let share = |len: usize, across: usize| {
                    let parts = (cost * len as f64 * across as f64 / limits.submission_cost).ceil() as usize;
                    len.div_ceil(parts.max(1)).max(1).next_multiple_of(64)
                };
                let (height, width) = if rows.len() > cols.len() {
                    (share(rows.len(), cols.len()), usize::MAX)
                } else {
                    (usize::MAX, share(cols.len(), rows.len()))
                };
                // The room for a split is reckoned for the planned rows.
                let height = if design == Design::VECTOR { height } else { height.min(planned[0].max(1)) };
                for (rows, cols) in pieces(rows.clone(), height)
                    .flat_map(|rows| pieces(cols.clone(), width).map(move |cols| (rows.clone(), cols)))
                {
                    let within = |range: &Range<usize>, first| range.start - first..range.end - first;
                    let b = if form == Form::Forward {
                        b.block(within(&cols, first_of_b), depth.clone())
                    } else {
                        b.block(within(&depth, first_of_b), cols.clone())
                    };
                    let out = out.block(within(&rows, first_row), cols.clone());
                    cuts.push(Piece { multiply: self.block([rows, cols, depth.clone()]), out, b, planned });
                }
            }
        }
        cuts
    }

    /// For these rows and columns of the result, and this much of k.
    fn block(self, [rows, cols, depth]: [Range<usize>; 3]) -> Self {
        let (is_last, Finish { epilogue, bias, other, .. }) = (depth.end == self.depth(), self.finish);
        let finish = match epilogue {
            Epilogue::SumColumns if cols.start == 0 => {
                Finish { other: other.map(|sums| sums.block(0..1, rows.clone())), ..self.finish }
            }
            _ if epilogue == Epilogue::SumColumns || !is_last => Finish::default(),
            _ => Finish {
                bias: bias.map(|bias| bias.block(0..1, cols.clone())),
                other: other.map(|other| other.block(rows.clone(), cols.clone())),
                ..self.finish
            },
        };
        let low_rank = self.low_rank.filter(|_| is_last).map(|[a, b]| match self.form {
            Form::Forward => [a.block(rows.clone(), 0..a.cols), b.block(cols.clone(), 0..a.cols)],
            _ => [a.block(rows.clone(), 0..a.cols), b.block(0..a.cols, cols.clone())],
        });
        let accumulate = self.accumulate || depth.start > 0;
        let a = if self.form == Form::WeightGradient { self.a.block(depth, rows) } else { self.a.block(rows, depth) };
        Self { a, low_rank, accumulate, finish, ..self }
    }
}

impl Gpu {
    /// The pieces of a product, which must run in their order.
    fn cut<'a>(&self, out: &'a Tensor, accumulate: bool, product: &'a Product) -> Vec<Piece<'a>> {
        let &Product { form, a, b, scale, planned_rows, .. } = product;
        let (epilogue, other) = match &product.then {
            Then::Nothing => (Epilogue::Store, None),
            Then::Activate(activation, None) => (Epilogue::Activate(*activation), None),
            Then::Activate(activation, Some(kept)) => (Epilogue::Keep(*activation), Some(kept.whole())),
            Then::Slope(activation, input) => (Epilogue::Slope(*activation), Some(input.whole())),
            Then::AddTo(residual) => (Epilogue::Add, Some(residual.whole())),
            Then::SumColumns(sums) => (Epilogue::SumColumns, Some(sums.whole())),
        };
        let (mut low_rank, mut cuts) = (product.low_rank, Vec::new());
        let finish = Finish { epilogue, bias: product.bias.map(Tensor::whole), other, positions: None };
        let mut multiply = Multiply { scale, finish, planned_rows, ..Multiply::new(form, a.whole(), accumulate) };
        if let Some([a, b]) = low_rank.take_if(|[_, b]| scale != 1.0 || b.shards().count() > 1) {
            let first = Multiply { planned_rows, ..Multiply::new(form, a.whole(), accumulate) };
            (cuts, multiply.accumulate) = (first.cut(self, out.shards(), b.shards()), true);
        }
        multiply.low_rank = low_rank.map(|operands| operands.map(Tensor::whole));
        cuts.extend(multiply.cut(self, out.shards(), b.shards()));
        cuts
    }

    /// Products that do not depend on one another.
    pub(super) fn multiply(&self, products: &[(Output, Product)]) -> Result<()> {
        let cuts = products.iter().map(|(out, product)| self.cut(out.tensor, out.accumulate, product));
        self.launch_cuts(cuts.collect())
    }

    /// The same, once each is in its pieces.
    pub(super) fn launch_cuts(&self, cuts: Vec<Vec<Piece>>) -> Result<()> {
        match cuts.iter().all(|pieces| pieces.len() <= 1) {
            true => self.launch_together(&cuts.concat()),
            false => self.launch_in_turn(&cuts.concat()),
        }
    }

    pub(super) fn multiply_and_sum(&self, out: Output, terms: &[Product]) -> Result<()> {
        let cuts = terms.iter().enumerate().map(|(nth, term)| self.cut(out.tensor, out.accumulate || nth > 0, term));
        let cuts: Vec<_> = cuts.collect();
        match cuts.iter().all(|pieces| pieces.len() <= 1) {
            true => self.launch_sum(&cuts.concat()),
            false => self.launch_in_turn(&cuts.concat()),
        }
    }

    /// A product of decoding that is one piece. The number of rows has no part in that, so it changes no bits.
    fn decoding_piece<'a>(&self, out: View<'a>, product: &'a Product) -> Option<Piece<'a>> {
        let &Product { form, a, b, scale, planned_rows, low_rank, bias, .. } = product;
        let is_whole = |tensor: &Tensor| tensor.shards().count() == 1;
        let fits = is_whole(b) && low_rank.is_none_or(|[_, b]| is_whole(b)) && a.cols() <= self.queue.limits.depth;
        (planned_rows == Some(1) && self.choices.has_vector && fits).then(|| {
            let (low_rank, bias) = (low_rank.map(|operands| operands.map(Tensor::whole)), bias.map(Tensor::whole));
            let (finish, plain) = (Finish { bias, ..Finish::default() }, Multiply::new(form, a.whole(), false));
            let multiply = Multiply { low_rank, scale, finish, planned_rows, ..plain };
            Piece { multiply, out, b: b.whole(), planned: [1, out.cols] }
        })
    }

    /// In decoding, computes `activation(gate) * up` from the two products in one dispatch, if that can be done.
    pub(super) fn decode_gated(
        &self,
        out: &Tensor,
        activation: Activation,
        halves: [&Product; 2],
    ) -> Option<Result<()>> {
        let [gate, up] = halves.map(|half| self.decoding_piece(out.whole(), half));
        let mut pair = [gate?, up?];
        pair.iter_mut().for_each(|piece| piece.multiply.finish.epilogue = Epilogue::Gate(activation));
        pair[0].shares_bindings(&pair[1]).then(|| self.launch_decoding(&pair, Joined::Terms))
    }

    /// In decoding, turns the products on their way into `qkv`, if that can be done.
    pub(super) fn decode_turned(&self, qkv: &Tensor, parts: [(&Product, &Rotary); 3]) -> Option<Result<()>> {
        let turned = parts.map(|(product, Rotary { columns, angles, positions, rows })| {
            let mut piece = self.decoding_piece(qkv.whole().block(0..qkv.rows(), columns.clone()), product)?;
            let (other, positions) = (angles.map(Tensor::whole), Some(positions.0.whole()));
            piece.multiply.finish = Finish { epilogue: Epilogue::Turn, other, positions, ..piece.multiply.finish };
            // Each half of a head is whole blocks of four.
            (rows.is_none() && angles.map_or(columns.len(), Tensor::cols).is_multiple_of(8)).then_some(piece)
        });
        let turned: Vec<_> = turned.into_iter().collect::<Option<_>>()?;
        Some(turned.chunk_by(Piece::shares_bindings).try_for_each(|jobs| self.launch_decoding(jobs, Joined::Jobs)))
    }

    /// Cuts only rows apart, and only if they would outlast a submission.
    fn launch_decoding(&self, jobs: &[Piece], joined: Joined) -> Result<()> {
        let (rows, cost) = (jobs[0].out.rows, jobs.iter().map(|job| self.cost(job, Design::VECTOR)).sum::<f64>());
        let height = ((rows as f64 * self.queue.limits.submission_cost / cost) as usize).max(1);
        pieces(0..rows, height).try_for_each(|rows| {
            let jobs: Vec<_> = jobs.iter().map(|job| job.of_rows(rows.clone())).collect();
            self.dispatch_products(&jobs, joined, Design::VECTOR, 1)
        })
    }
}
