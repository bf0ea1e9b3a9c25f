//! How pieces of products become dispatches: joined where they bind the same buffers, and split along k where they would
//! not fill a GPU. A second dispatch adds the parts of a split in order, so results repeat.

use super::count::Figures;
use super::design::{Class, Design, Epilogue};
use super::matmul::{Finish, Multiply};
use super::queue::{Dispatch, Jobs, MAX_JOBS, lock, words};
use super::shaders::Shader;
use super::storage::View;
use super::{FILLING, Gpu, Scratch};
use crate::Result;
use crate::backend::Form;
use ahash::AHashSet;
use std::ops::Range;

/// A part of a split sums at least so much of k.
const LEAST_PART_DEPTH: usize = 64;
/// An operand of more bytes is in no cache, so it is counted again for each run of so many workgroups that reads it.
const CACHE_BYTES: u64 = 16 << 20;
const GROUPS_AT_ONCE: usize = 512;

/// A product, or a block of one, that fits one dispatch.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub multiply: Multiply<'a>,
    pub out: View<'a>,
    pub b: View<'a>,
    /// The result's shape before it was cut for time, with any planned rows.
    pub planned: [usize; 2],
}

/// What the pieces of a dispatch are to one another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Joined {
    /// Each has workgroups of its own.
    Jobs,
    /// They all go into the first one's result.
    Terms,
}

impl Joined {
    /// The pieces whose results are stored, and the k of each of those.
    fn results<'p, 'a>(self, pieces: &'p [Piece<'a>]) -> (&'p [Piece<'a>], usize) {
        let depths = pieces.iter().map(|piece| piece.multiply.depth());
        if self == Self::Jobs { (pieces, depths.max().unwrap_or(0)) } else { (&pieces[..1], depths.sum()) }
    }
}

impl<'a> Piece<'a> {
    /// `out` is the sum of the rows of `matrices`, each of which holds as many values as it does.
    pub fn adding(out: View<'a>, matrices: View<'a>, accumulate: bool) -> Self {
        let design = Some(Design::adding(matrices.rows));
        let multiply = Multiply { design, ..Multiply::new(Form::WeightGradient, matrices, accumulate) };
        Self { multiply, out, b: matrices, planned: [out.rows, out.cols] }
    }

    /// Of a forward product that stores nothing but its result.
    pub fn of_rows(mut self, rows: Range<usize>) -> Self {
        let of_rows = |view: View<'a>| view.block(rows.clone(), 0..view.cols);
        let Multiply { a, low_rank, finish: Finish { positions, .. }, .. } = &mut self.multiply;
        (self.out, *a, *positions) = (of_rows(self.out), of_rows(*a), positions.map(of_rows));
        *low_rank = low_rank.map(|[a, b]| [of_rows(a), b]);
        self
    }

    fn rank(&self) -> usize {
        self.multiply.low_rank.map_or(0, |[a, _]| a.cols)
    }

    /// In the order of matmul.wgsl's bindings.
    fn views(&self) -> [Option<View<'a>>; 8] {
        let Multiply { a, low_rank, finish: Finish { bias, other, positions, .. }, .. } = self.multiply;
        let [low_a, low_b] = low_rank.map_or([None; 2], |operands| operands.map(Some));
        [Some(self.out), other, bias, Some(a), Some(self.b), low_a, low_b, positions]
    }

    /// Whether one kernel, with one set of buffers, could compute both.
    pub fn shares_bindings(&self, other: &Self) -> bool {
        let kind = |Self { multiply, b, .. }: &Self| (multiply.form, multiply.finish.epilogue, b.number);
        let mut views = self.views().into_iter().zip(other.views()).filter_map(|(one, other)| one.zip(other));
        kind(self) == kind(other) && views.all(|(one, other)| one.buffer == other.buffer)
    }

    /// How much of k each of so many parts sums.
    fn part_depth(&self, design: Design, parts: usize) -> usize {
        self.multiply.depth().div_ceil(parts).next_multiple_of(design.tile()[2])
    }

    /// Down and across. To turn, a workgroup takes both halves of a head.
    fn tiles(&self, design: Design) -> [usize; 2] {
        let halves = if self.multiply.finish.epilogue == Epilogue::Turn { 2 } else { 1 };
        design.tiles([self.out.rows, self.out.cols / halves])
    }
}

impl Gpu {
    /// For a piece of this shape, in a dispatch that has so many `results` in all.
    pub(super) fn design_for(&self, multiply: &Multiply, shape: [usize; 2], results: usize, k: usize) -> Design {
        if let Some(Design::Parts { .. }) = multiply.design {
            return Design::adding(k);
        }
        let decodes = multiply.form == Form::Forward && shape[0] <= 4 && self.choices.has_vector;
        let thin = Design::thin(multiply.form, shape).filter(|_| self.choices.has_thin);
        let tuned = self.choices.designs[multiply.form as usize][Class::of(results, k) as usize];
        multiply.design.or(decodes.then_some(Design::VECTOR)).or(thin).unwrap_or(tuned)
    }

    /// As [`Dispatch::cost`].
    pub(super) fn cost_of_a_result(&self, design: Design, k: usize) -> f64 {
        k as f64
            * match design {
                Design::Parts { .. } => super::operations::VALUE_COST,
                Design::Naive | Design::Thin { .. } => 16.0,
                _ if design.is_half() => 2.0 * self.choices.cost_of_f16,
                _ => 2.0,
            }
    }

    pub(super) fn cost(&self, piece: &Piece, design: Design) -> f64 {
        self.cost_of_a_result(design, piece.multiply.depth()) * piece.out.len() as f64
    }

    /// The design of a dispatch, and the parts into which it splits k.
    fn plan(&self, pieces: &[Piece], joined: Joined) -> (Design, usize) {
        // With planned rows, the order of a piece's sums does not depend on which others there are.
        let is_fixed = pieces[0].multiply.planned_rows.is_some();
        let (results, k) = joined.results(if is_fixed { &pieces[..1] } else { pieces });
        let values: usize = results.iter().map(|piece| piece.planned[0] * piece.planned[1].next_multiple_of(4)).sum();
        let design = self.design_for(&pieces[0].multiply, pieces[0].planned, values, k);
        let tiles: usize = results.iter().map(|piece| design.tiles(piece.planned).iter().product::<usize>()).sum();
        let wanted = FILLING.div_ceil(tiles * design.invocations());
        // The vector kernel has already spread k over a workgroup, and a second dispatch would cost decoding more.
        if wanted == 1
            || k < Class::SPLIT_DEPTH.min(self.queue.limits.depth)
            || [Design::Naive, Design::VECTOR].contains(&design)
        {
            return (design, 1);
        }
        let (step, least) = (design.tile()[2], LEAST_PART_DEPTH.min(self.queue.limits.depth / 4));
        let room = Scratch::RESULT_WORDS / if is_fixed { MAX_JOBS } else { 1 } / values;
        (design, k.div_ceil(((k / wanted).max(least) / step).max(1) * step).min(room).max(1))
    }

    /// Cuts `pieces` into runs that can each be one dispatch.
    fn join<'p, 'a>(&self, mut pieces: &'p [Piece<'a>], joined: Joined) -> impl Iterator<Item = &'p [Piece<'a>]> {
        let fit = move |run: &[Piece]| {
            let (last, earlier) = run.split_last().expect("a run has pieces");
            let [(design, parts), (own, own_parts)] = [&run[0], last].map(|piece| self.plan(&[*piece], joined));
            // Within these kinds, the design follows from the whole run.
            let is_tuned = |design| matches!(design, Design::Tiled { .. } | Design::Cooperative { .. });
            let adds = |design| matches!(design, Design::Parts { .. });
            let agree = match last.multiply.planned_rows {
                Some(_) => (design, parts) == (own, own_parts),
                None => design == own || (is_tuned(design) && is_tuned(own)) || (adds(design) && adds(own)),
            };
            let cost: f64 = run.iter().map(|piece| self.cost(piece, design)).sum();
            let is_short =
                cost <= self.queue.limits.submission_cost && joined.results(run).1 <= self.queue.limits.depth;
            agree && is_short && earlier.iter().all(|piece| piece.shares_bindings(last))
        };
        std::iter::from_fn(move || {
            let len = (2..=pieces.len().min(MAX_JOBS)).take_while(|&len| fit(&pieces[..len])).last().unwrap_or(1);
            pieces.split_off(..len)
        })
    }

    /// Each may add to what those before it have stored.
    pub(super) fn launch_in_turn(&self, pieces: &[Piece]) -> Result<()> {
        pieces.chunks(1).try_for_each(|piece| self.launch_together(piece))
    }

    /// None depends on another.
    pub(super) fn launch_together(&self, pieces: &[Piece]) -> Result<()> {
        self.launch(self.join(pieces, Joined::Jobs), Joined::Jobs)
    }

    /// They are input gradients with one result.
    pub(super) fn launch_sum(&self, terms: &[Piece]) -> Result<()> {
        self.join(terms, Joined::Terms).try_for_each(|run| self.launch([run].into_iter(), Joined::Terms))
    }

    fn launch<'p, 'a: 'p>(&self, runs: impl Iterator<Item = &'p [Piece<'a>]>, joined: Joined) -> Result<()> {
        let (scratch, mut to_add, mut used) = (lock(&self.scratch), Vec::new(), [0, 0]);
        let buffers = [(&scratch.results, Scratch::RESULT_WORDS), (&scratch.column_sums, Scratch::COLUMN_SUM_WORDS)];
        let mut apart = Vec::new();
        for run in runs {
            let ((design, parts), mut run) = (self.plan(run, joined), run.to_vec());
            let results = joined.results(&run).0.len();
            for Piece { multiply: Multiply { a, accumulate, finish, .. }, out, .. } in &mut run {
                let Some(sums) = finish.other.filter(|_| finish.epilogue == Epilogue::SumColumns) else { continue };
                // A browser lets no two writable bindings overlap.
                if !design.stages() || sums.buffer == out.buffer {
                    apart.push(Piece::adding(sums, *a, *accumulate));
                    *finish = Finish::default();
                }
            }
            if parts == 1 {
                self.dispatch_products(&run, joined, design, 1)?;
            } else {
                let column_sums = |piece: &Piece<'a>| {
                    piece.multiply.finish.other.filter(|_| piece.multiply.finish.epilogue == Epilogue::SumColumns)
                };
                let room = |view: View| (parts * view.len()).next_multiple_of(4);
                let needed = run[..results].iter().map(|piece| [room(piece.out), column_sums(piece).map_or(0, room)]);
                let needed = needed.fold([0; 2], |sums, more| [sums[0] + more[0], sums[1] + more[1]]);
                if (0..2).any(|which| used[which] + needed[which] > buffers[which].1) {
                    self.add_up(&std::mem::take(&mut to_add))?;
                    used = [0, 0];
                }
                // Where the first part of a result goes, and all its parts as the rows of a matrix.
                let mut take = |which: usize, like: View| {
                    let (buffer, words) = buffers[which];
                    let all = View::of(buffer, words).block(0..1, used[which]..used[which] + room(like));
                    used[which] += room(like);
                    [all.reshaped(like.rows, like.cols), all.reshaped(parts, like.len())]
                };
                let mut split: Vec<Piece> = Vec::new();
                for (index, piece) in run.iter().enumerate() {
                    let Multiply { scale, accumulate, mut finish, planned_rows, .. } = piece.multiply;
                    let (mut own, mut part) = (Finish::default(), split.first().map_or(piece.out, |first| first.out));
                    if let Some(sums) = column_sums(piece) {
                        let [first, all] = take(1, sums);
                        own = Finish { other: Some(first), ..std::mem::take(&mut finish) };
                        to_add.insert(0, Piece::adding(sums, all, accumulate));
                    }
                    if index < results {
                        let [first, all] = take(0, piece.out);
                        let adding = Piece::adding(piece.out, all, accumulate);
                        to_add.push(Piece {
                            multiply: Multiply { scale, finish, planned_rows, ..adding.multiply },
                            ..adding
                        });
                        part = first;
                    }
                    let multiply = Multiply { scale: 1.0, accumulate: false, finish: own, ..piece.multiply };
                    split.push(Piece { multiply, out: part, ..*piece });
                }
                self.dispatch_products(&split, joined, design, parts)?;
            }
        }
        self.add_up(&to_add)?;
        drop(scratch);
        if apart.is_empty() { Ok(()) } else { self.launch_together(&apart) }
    }

    /// Runs pieces from [`Piece::adding`], unsplit, which is safe with the scratch in use.
    pub(super) fn add_up(&self, pieces: &[Piece]) -> Result<()> {
        self.join(pieces, Joined::Jobs).try_for_each(|run| {
            self.dispatch_products(run, Joined::Jobs, Design::adding(Joined::Jobs.results(run).1), 1)
        })
    }

    pub(super) fn dispatch_products(
        &self,
        pieces: &[Piece],
        joined: Joined,
        design: Design,
        parts: usize,
    ) -> Result<()> {
        let mut jobs = Jobs::new();
        for (index, piece) in pieces.iter().enumerate() {
            let (Multiply { scale, accumulate, finish, .. }, [down, across]) = (piece.multiply, piece.tiles(design));
            let [out, other, bias, a, b, low_a, low_b, positions] = piece.views();
            let sizes = words![
                down,
                across,
                parts,
                piece.part_depth(design, parts),
                piece.out.rows,
                piece.out.cols,
                piece.multiply.depth(),
                piece.rank(),
                scale,
                accumulate,
                bias.is_some(),
                self.watches_overflows,
                finish.other.map_or(8, |angles| angles.cols),
                bias.map_or(0, |bias| bias.at),
                positions.map_or(0, |positions| positions.at),
            ];
            let places =
                [out, other, a, b, low_a, low_b].map(|view| view.map_or([0; 2], |view| [view.at, view.stride]));
            let fields: Vec<_> =
                sizes.iter().copied().chain(places.as_flattened().iter().map(|&at| at as u32)).collect();
            match joined {
                Joined::Terms if index > 0 => jobs.push_term(&fields),
                _ => jobs.push(down * across * parts, &fields),
            }
        }
        let (Multiply { form, a, finish: Finish { epilogue, .. }, .. }, number) =
            (pieces[0].multiply, pieces[0].b.number);
        let bound = |slot| pieces.iter().find_map(|piece| piece.views()[slot]).map(|view: View| view.buffer.whole());
        let [out, other, bias, a_or_any, b, low_a, low_b, positions] = std::array::from_fn(bound);
        // What a kernel does not use is bound all the same.
        let (overflows, any) = (design.is_half().then(|| self.overflows.whole()), Some(a.buffer.whole()));
        let bindings = [out, overflows, other.or(any), bias.or(any), a_or_any, b, low_a, low_b, positions];
        let bindings: Vec<_> = bindings.into_iter().flatten().collect();
        let writes_other = matches!(epilogue, Epilogue::Keep(_) | Epilogue::SumColumns);
        let (writes, reads) = bindings.split_at(1 + usize::from(design.is_half()) + usize::from(writes_other));
        let is_aligned = |piece: &Piece| match design {
            Design::Naive => false,
            Design::Parts { .. } => piece.b.is_aligned() && piece.out.cols.is_multiple_of(4),
            _ => piece.multiply.a.is_aligned() && piece.b.is_aligned(),
        };
        let (aligned, low_rank) = (pieces.iter().all(is_aligned), low_a.is_some());
        self.queue.dispatch(Dispatch {
            shader: Shader::Matmul { design, form, number, aligned, low_rank, epilogue },
            writes,
            reads,
            arguments: &jobs.words,
            groups: jobs.groups,
            cost: pieces.iter().map(|piece| self.cost(piece, design)).sum(),
            figures: &|| figures(pieces, joined, design, parts),
        })
    }
}

fn figures(pieces: &[Piece], joined: Joined, design: Design, parts: usize) -> Figures {
    let ([height, width, step], multiplies) = (design.tile(), !matches!(design, Design::Parts { .. }));
    let (mut figures, mut counted, mut first_group) = (Figures::default(), AHashSet::new(), 0);
    for piece in pieces {
        let Piece { multiply: Multiply { a, accumulate, finish, .. }, out, b, .. } = *piece;
        let ([down, across], k, depth) = (piece.tiles(design), piece.multiply.depth(), piece.part_depth(design, parts));
        let turns = depth / step + piece.rank().div_ceil(step);
        let is_in_turn = joined == Joined::Terms && !finish.epilogue.has_partners();
        figures.turns = if is_in_turn { figures.turns + turns } else { figures.turns.max(turns) };
        if multiplies {
            let rows = if design == Design::VECTOR { out.rows } else { down * height };
            let steps = k.div_ceil(step) + piece.rank().div_ceil(step);
            figures.flop += 2.0 * out.len() as f64 * (k + piece.rank()) as f64;
            figures.executed_flop += 2.0 * (rows * out.cols.next_multiple_of(width)) as f64 * (steps * step) as f64;
        }

        // Bytes count once for each `key`, which starts with what they belong to.
        let mut count = |view: View, key: [usize; 3], bytes: u64| {
            figures.bytes += u64::from(counted.insert((view.buffer.id, view.at, key))) * bytes
        };
        let [_, other, bias, _, _, low_a, low_b, positions] = piece.views();
        let copies = |view: View| (parts as u64 + u64::from(accumulate)) * view.bytes();
        count(out, [0; 3], copies(out));
        other.into_iter().for_each(|other| match finish.epilogue {
            Epilogue::SumColumns => count(other, [0; 3], copies(other)),
            Epilogue::Turn => count(other, [0; 3], 4 * (out.rows * other.cols) as u64),
            _ => count(other, [0; 3], other.bytes()),
        });
        [bias, low_a, low_b, positions].into_iter().flatten().for_each(|view| count(view, [0; 3], view.bytes()));
        for (operand, side, len, tile) in [(a, 0, out.rows, height), (b, 1, out.cols, width)] {
            if operand.bytes() <= CACHE_BYTES || !multiplies || finish.epilogue.has_partners() {
                count(operand, [0; 3], operand.bytes());
                continue;
            }
            for nth in 0..down * across * parts {
                let (part, at) = (nth / (down * across), nth % (down * across));
                let strip = if down < across { [at % down, at / down] } else { [at / across, at % across] }[side];
                let values = tile.min(len - strip * tile) * depth.min(k.saturating_sub(part * depth));
                count(
                    operand,
                    [1 + (first_group + nth) / GROUPS_AT_ONCE, part, strip],
                    operand.number.bytes_of(values as u64),
                );
            }
        }
        first_group += if joined == Joined::Jobs { down * across * parts } else { 0 };
    }
    figures
}
