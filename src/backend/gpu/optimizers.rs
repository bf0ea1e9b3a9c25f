//! The optimisers' updates, as dispatches.

use super::Gpu;
use super::count::Figures;
use super::matmul::{Multiply, pieces};
use super::piece::Piece;
use super::queue::{Binding, Jobs, MAX_JOBS, lock, words};
use super::shaders::Shader;
use super::storage::{self, Run, View};
use crate::Result;
use crate::backend::{AdamW, EachTrained, Form, Muon, PackedMoments, Shape, Tensor, Trained};
use std::iter::once;

/// Matrices that Muon takes together have at most so many values, unless one alone has more.
const ROUND_VALUES: usize = 4 << 20;
/// The workspace is flat. This only makes it a shape that a device accepts.
const WORKSPACE_COLS: usize = 1024;
/// A strip of a symmetric product is whole tiles of any design.
const STRIP_UNIT: usize = 128;
/// A workgroup of wgsl/muon.wgsl takes at least so many values, and a job has at most so many workgroups.
const LEAST_SPAN: usize = 1024;
const MOST_GROUPS: usize = 1024;

/// The arguments that both kinds of AdamW end with.
fn factors(update: &AdamW) -> [u32; 9] {
    let ([keep, rate, root_correction], AdamW { beta1, beta2, epsilon, gradient_scale, .. }) =
        (update.factors(), *update);
    let [beta1, rest1, beta2, rest2, epsilon, gradient_scale] =
        [beta1, 1.0 - beta1, beta2, 1.0 - beta2, epsilon, gradient_scale].map(|x| x as f32);
    [keep, rate, root_correction, beta1, rest1, beta2, rest2, epsilon, gradient_scale].map(f32::to_bits)
}

impl Gpu {
    pub(super) fn update_by_adamw(&self, parameters: EachTrained<2>, update: &AdamW) -> Result<()> {
        let tensors = parameters.map(|Trained { values, gradient, state: [first, second], decays }| {
            ([&*values, gradient, first, second], decays)
        });
        storage::runs(tensors).into_iter().try_for_each(|Run { starts, words, tag: decays }| {
            let places = starts.map(|view| view.at as u32 / 4);
            let arguments = [words![words / 4], &places[..], &factors(&update.decaying(decays))].concat();
            let [values, gradient, first, second] = starts.map(|view| view.buffer.whole());
            let bindings = [&[values, first, second][..], &[gradient]];
            self.run_on_each(Shader::Plain("adamw", ""), bindings, &arguments, [words / 4, 4 * 7])
        })
    }

    pub(super) fn update_by_adamw8(&self, parameters: EachTrained<1>, update: &AdamW) -> Result<()> {
        for Trained { values, gradient, state: [moments], decays } in parameters {
            // The moments' rows are shorter, so their shards are cut elsewhere.
            for ((first, values), (_, gradient)) in values.shards().zip(gradient.shards()) {
                for (first_of_moments, moments) in moments.shards() {
                    let rows = first.max(first_of_moments)..(first + values.rows).min(first_of_moments + moments.rows);
                    if rows.is_empty() {
                        continue;
                    }
                    let at = |view: View, first: usize| view.at + (rows.start - first) * view.cols;
                    let (blocks, step) = (
                        rows.len() * values.cols.div_ceil(PackedMoments::BLOCK),
                        update.step as usize % PackedMoments::BLOCK,
                    );
                    let places = [at(values, first), at(gradient, first), at(moments, first_of_moments)];
                    let sizes = words![blocks, values.cols, moments.cols, places[0], places[1], places[2], step];
                    self.run(
                        Shader::PackedAdamW,
                        [&[values.buffer.whole(), moments.buffer.whole()], &[gradient.buffer.whole()]],
                        &[sizes, &factors(&update.decaying(decays))[..]].concat(),
                        blocks,
                        Figures::moving(rows.len() * (3 * values.cols + 2 * moments.cols)),
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// The values in a matrix's X, and in its A.
fn lens((rows, cols): Shape) -> [usize; 2] {
    [rows * cols, rows.min(cols).pow(2)].map(|len| len.next_multiple_of(4))
}

/// For X and its successor, and for A and its polynomial.
pub(super) fn muon_workspace(matrices: &[Shape]) -> Vec<Shape> {
    let room = |part: usize| {
        let most = matrices.iter().map(|&shape| lens(shape)[part]).max().unwrap_or(0);
        ((most * matrices.len().min(MAX_JOBS)).min(ROUND_VALUES).max(most).div_ceil(WORKSPACE_COLS), WORKSPACE_COLS)
    };
    [0, 0, 1, 1].map(room).to_vec()
}

/// One matrix's places in the workspace. X keeps the matrix's own shape, and A is as wide as its shorter side.
struct Iteration<'a> {
    of: Trained<'a, 1>,
    x: View<'a>,
    next: View<'a>,
    gram: View<'a>,
    polynomial: View<'a>,
}

/// A job of wgsl/muon.wgsl. The last of its bindings is only read.
struct Pass {
    bindings: Vec<Binding>,
    count: usize,
    fields: Vec<u32>,
}

impl Pass {
    /// `out = own * out + other * input`, with the fields and the written buffers that its kind has besides.
    fn new([out, input]: [View; 2], [own, other]: [f32; 2], fields: &[u32], written: &[View]) -> Self {
        let bindings = once(&out).chain(written).chain([&input]).map(|view| view.buffer.whole()).collect();
        Self { bindings, count: out.len(), fields: [words![out.at, input.at, own, other], fields].concat() }
    }

    fn span(count: usize) -> usize {
        count.div_ceil(MOST_GROUPS).next_multiple_of(LEAST_SPAN)
    }

    fn groups(count: usize) -> usize {
        count.div_ceil(Self::span(count))
    }
}

impl Gpu {
    /// As many matrices as the workspace holds go through each stage together.
    pub(super) fn update_by_muon(&self, parameters: EachTrained<1>, workspace: &[Tensor], update: &Muon) -> Result<()> {
        let (mut round, mut taken) = (Vec::new(), [0; 2]);
        for of in parameters {
            let shape @ (rows, cols) = (of.values.rows(), of.values.cols());
            if round.len() == MAX_JOBS || (0..2).any(|part| taken[part] + lens(shape)[part] > workspace[2 * part].len())
            {
                self.iterate(&mut round, update)?;
                (round, taken) = (Vec::new(), [0; 2]);
            }
            let [x, next, gram, polynomial] = std::array::from_fn(|index| {
                let (all, side) = (View::of(workspace[index].whole().buffer), rows.min(cols));
                let (rows, cols) = if index < 2 { shape } else { (side, side) };
                all.block(0..1, taken[index / 2]..all.cols).reshaped(rows, cols)
            });
            round.push(Iteration { of, x, next, gram, polynomial });
            taken = [0, 1].map(|part| taken[part] + lens(shape)[part]);
        }
        self.iterate(&mut round, update)
    }

    fn iterate(&self, round: &mut [Iteration], update: &Muon) -> Result<()> {
        let [a, b, c] = Muon::COEFFICIENTS;
        // Tall matrices take other forms of product, and only neighbours share a dispatch.
        round.sort_by_key(|matrix| matrix.x.rows > matrix.x.cols);
        self.average(round, update)?;
        for _ in 0..Muon::TURNS {
            let mirror = |views: [View; 2], factors, diagonal: f32| {
                Pass::new(views, factors, words![diagonal, views[0].cols], &[])
            };
            self.launch_cuts(round.iter().flat_map(|matrix| self.lower_half(matrix.gram, matrix.x)).collect())?;
            let halved = round.iter().filter(|matrix| self.strip_width(matrix.gram.cols) < matrix.gram.cols);
            self.run_passes("mirror", halved.map(|matrix| mirror([matrix.gram, matrix.x], [1.0, 0.0], 0.0)))?;
            self.launch_cuts(
                round.iter().flat_map(|matrix| self.lower_half(matrix.polynomial, matrix.gram)).collect(),
            )?;
            self.run_passes("mirror", round.iter().map(|matrix| mirror([matrix.polynomial, matrix.gram], [c, b], a)))?;

            let products = round.iter().map(|&Iteration { x, next, polynomial, .. }| {
                let (form, a, b) =
                    if x.rows > x.cols { (Form::Forward, x, polynomial) } else { (Form::InputGradient, polynomial, x) };
                Multiply::new(form, a, false).cut(self, once((0, next)), once((0, b)))
            });
            self.launch_cuts(products.collect())?;
            round.iter_mut().for_each(|matrix| std::mem::swap(&mut matrix.x, &mut matrix.next));
        }
        let moves = round.iter().flat_map(|Iteration { of, x, .. }| {
            let [keep, rate] = update.factors((x.rows, x.cols));
            of.values.shards().map(move |(first, values)| {
                Pass::new([values, x.block(first..first + values.rows, 0..x.cols)], [keep, -rate], &[], &[])
            })
        });
        self.run_passes("apply", moves)
    }

    /// Moves each momentum, and leaves each X with a norm of 1.
    fn average(&self, round: &[Iteration], update: &Muon) -> Result<()> {
        let (scratch, mut averages, mut divisions, mut taken) = (lock(&self.scratch), Vec::new(), Vec::new(), 0);
        let factors = [update.momentum, (1.0 - update.momentum) * update.gradient_scale].map(|x| x as f32);
        for &Iteration { ref of, x, .. } in round {
            let sums = View { at: taken, ..View::of(&scratch.results) };
            for ((first, momentum), (_, gradient)) in of.state[0].shards().zip(of.gradient.shards()) {
                averages.push(Pass::new(
                    [momentum, gradient],
                    factors,
                    words![x.at + first * x.cols, taken],
                    &[x, sums],
                ));
                taken += Pass::groups(momentum.len());
            }
            divisions.push(Pass::new([x, sums], [0.0, Muon::LEAST_NORM], words![taken - sums.at], &[]));
        }
        self.run_passes("average", averages.into_iter())?;
        self.run_passes("normalise", divisions.into_iter())
    }

    fn strip_width(&self, side: usize) -> usize {
        side.div_ceil(MAX_JOBS).next_multiple_of(STRIP_UNIT.min(self.queue.limits.depth))
    }

    /// The products of `x` with itself along its longer side, in strips of columns from the diagonal down.
    fn lower_half<'a>(&self, out: View<'a>, x: View<'a>) -> impl Iterator<Item = Vec<Piece<'a>>> {
        pieces(0..out.cols, self.strip_width(out.cols)).map(move |cols| {
            let rows = cols.start..out.rows;
            let (form, [a, b]) = match x.rows > x.cols {
                true => (Form::WeightGradient, [&rows, &cols].map(|part| x.block(0..x.rows, part.clone()))),
                false => (Form::Forward, [&rows, &cols].map(|part| x.block(part.clone(), 0..x.cols))),
            };
            Multiply::new(form, a, false).cut(self, once((0, out.block(rows, cols))), once((0, b)))
        })
    }

    fn run_passes(&self, name: &'static str, passes: impl Iterator<Item = Pass>) -> Result<()> {
        let passes: Vec<_> = passes.collect();
        for passes in passes.chunk_by(|one, other| one.bindings == other.bindings).flat_map(|run| run.chunks(MAX_JOBS))
        {
            let mut jobs = Jobs::new();
            for Pass { count, fields, .. } in passes {
                jobs.push(Pass::groups(*count), &[words![*count, Pass::span(*count)], &fields[..]].concat());
            }
            let (writes, reads) = passes[0].bindings.split_at(passes[0].bindings.len() - 1);
            let values = passes.iter().map(|pass| pass.count * (2 + writes.len()).min(4)).sum();
            let turns = passes.iter().map(|pass| Pass::span(pass.count) / 256).max().unwrap_or(1);
            let figures = Figures::moving(values).in_turns(turns);
            self.run(Shader::Plain("muon", name), [writes, reads], &jobs.words, jobs.groups, figures)?;
        }
        Ok(())
    }
}
