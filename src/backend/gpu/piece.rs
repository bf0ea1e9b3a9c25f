//! Pieces of products as the jobs of one dispatch of wgsl/matmul.wgsl, and that dispatch's figures.

use super::Gpu;
use super::count::Figures;
use super::design::{Design, Epilogue};
use super::matmul::{Finish, Multiply};
use super::queue::{Dispatch, Jobs, words};
use super::shaders::Shader;
use super::storage::View;
use crate::Result;
use crate::backend::Form;
use ahash::AHashSet;
use std::ops::Range;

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
    pub fn results<'p, 'a>(self, pieces: &'p [Piece<'a>]) -> (&'p [Piece<'a>], usize) {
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

    /// Where the sums of a's columns go, if it makes them.
    pub fn column_sums(&self) -> Option<View<'a>> {
        self.multiply.finish.other.filter(|_| self.multiply.finish.epilogue == Epilogue::SumColumns)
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
    /// Each result comes in so many `parts`, one after another.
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
                // To turn: the size of a head. Values have no angles, and any size that pairs their blocks will do.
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
        let (Multiply { form, finish: Finish { epilogue, .. }, .. }, number) = (pieces[0].multiply, pieces[0].b.number);
        let bound = |slot| pieces.iter().find_map(|piece| piece.views()[slot]).map(|view: View| view.buffer.whole());
        let [out, other, bias, a, b, low_a, low_b, positions] = std::array::from_fn(bound);
        // What a kernel does not use is bound all the same.
        let overflows = design.is_half().then(|| self.overflows.whole());
        let bindings = [out, overflows, other.or(a), bias.or(a), a, b, low_a, low_b, positions];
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

        // Jobs may share an operand. It counts once or, if it is large, once for each run, part and strip in `key`.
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
