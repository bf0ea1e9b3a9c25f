//! How pieces of products become dispatches: joined where they bind the same buffers, and split along k where they would
//! not fill a GPU. A second dispatch adds the parts of a split in order, so results repeat.

use super::design::{Class, Design};
use super::matmul::{Finish, Multiply};
use super::piece::{Joined, Piece};
use super::queue::{Buffer, MAX_JOBS, lock};
use super::storage::View;
use super::{FILLING, Gpu, Scratch};
use crate::Result;
use crate::backend::Form;

/// A part of a split sums at least so much of k.
const LEAST_PART_DEPTH: usize = 64;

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

    /// In the units of a dispatch's cost.
    pub(super) fn cost_of_a_result(&self, design: Design, k: usize) -> f64 {
        let each = match design {
            Design::Parts { .. } => super::operations::VALUE_COST,
            Design::Naive | Design::Thin { .. } => 16.0,
            _ if design.is_half() => 2.0 * self.choices.cost_of_f16,
            _ => 2.0,
        };
        each * k as f64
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
        let rows: usize = results.iter().map(|piece| piece.planned[0].next_multiple_of(4)).sum();
        let room = (Scratch::RESULT_WORDS / values).min(Scratch::COLUMN_SUM_WORDS / rows);
        let room = room / if is_fixed { MAX_JOBS } else { 1 };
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
        let scratch = lock(&self.scratch);
        let (mut splits, mut column_sums) = (Splits::new(&scratch), Vec::new());
        for run in runs {
            let ((design, parts), mut run) = (self.plan(run, joined), run.to_vec());
            for piece in &mut run {
                // A browser lets no two writable bindings overlap.
                let is_apart = |sums: &View| !design.stages() || sums.buffer == piece.out.buffer;
                if let Some(sums) = piece.column_sums().filter(is_apart) {
                    column_sums.push(Piece::adding(sums, piece.multiply.a, piece.multiply.accumulate));
                    piece.multiply.finish = Finish::default();
                }
            }
            if parts > 1 && !splits.has_room(joined.results(&run).0, parts) {
                self.add_up(&std::mem::replace(&mut splits, Splits::new(&scratch)).to_add)?;
            }
            let run = if parts > 1 { splits.redirect(&run, joined, parts) } else { run };
            self.dispatch_products(&run, joined, design, parts)?;
        }
        self.add_up(&splits.to_add)?;
        drop(scratch);
        if column_sums.is_empty() { Ok(()) } else { self.launch_together(&column_sums) }
    }

    /// Runs pieces from [`Piece::adding`], unsplit, which is safe with the scratch in use.
    pub(super) fn add_up(&self, pieces: &[Piece]) -> Result<()> {
        self.join(pieces, Joined::Jobs).try_for_each(|run| {
            self.dispatch_products(run, Joined::Jobs, Design::adding(Joined::Jobs.results(run).1), 1)
        })
    }
}

/// Split products whose parts lie in the scratch, and the pieces that will add those up.
struct Splits<'a> {
    results: Room<'a>,
    column_sums: Room<'a>,
    to_add: Vec<Piece<'a>>,
}

/// What is left of a buffer, as one row.
struct Room<'a>(View<'a>);

impl<'a> Room<'a> {
    fn new(buffer: &'a Buffer) -> Self {
        Self(View::of(buffer))
    }

    fn words(result: View, parts: usize) -> usize {
        (parts * result.len()).next_multiple_of(4)
    }

    /// Where the first part of a result goes, and the piece that adds all its parts into it.
    fn take(&mut self, result: View<'a>, parts: usize, accumulate: bool) -> (View<'a>, Piece<'a>) {
        let taken = self.0;
        self.0 = taken.block(0..1, Self::words(result, parts)..taken.cols);
        (
            taken.reshaped(result.rows, result.cols),
            Piece::adding(result, taken.reshaped(parts, result.len()), accumulate),
        )
    }
}

impl<'a> Splits<'a> {
    fn new(scratch: &'a Scratch) -> Self {
        Self { results: Room::new(&scratch.results), column_sums: Room::new(&scratch.column_sums), to_add: Vec::new() }
    }

    fn has_room(&self, pieces: &[Piece], parts: usize) -> bool {
        let words = |result| Room::words(result, parts);
        pieces.iter().map(|piece| words(piece.out)).sum::<usize>() <= self.results.0.cols
            && pieces.iter().filter_map(Piece::column_sums).map(words).sum::<usize>() <= self.column_sums.0.cols
    }

    /// The same pieces, storing their bare sums in the scratch. All else that they did waits until those are added up.
    fn redirect(&mut self, run: &[Piece<'a>], joined: Joined, parts: usize) -> Vec<Piece<'a>> {
        let mut redirected: Vec<Piece> = Vec::new();
        for piece in run {
            let Multiply { scale, accumulate, mut finish, planned_rows, .. } = piece.multiply;
            let mut bare = Multiply { scale: 1.0, accumulate: false, finish: Finish::default(), ..piece.multiply };
            if let Some(sums) = piece.column_sums() {
                let (first, adding) = self.column_sums.take(sums, parts, accumulate);
                bare.finish = Finish { other: Some(first), ..std::mem::take(&mut finish) };
                // Beside the other column sums, with which it can share a dispatch.
                self.to_add.insert(0, adding);
            }
            let out = match redirected.first() {
                Some(first) if joined == Joined::Terms => first.out,
                _ => {
                    let (first, adding) = self.results.take(piece.out, parts, accumulate);
                    let multiply = Multiply { scale, finish, planned_rows, ..adding.multiply };
                    self.to_add.push(Piece { multiply, ..adding });
                    first
                }
            };
            redirected.push(Piece { multiply: bare, out, ..*piece });
        }
        redirected
    }
}
