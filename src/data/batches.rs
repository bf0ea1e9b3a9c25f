//! From windows to batches: as many windows as fit in a pass, with the prefixes that they share taken once.

use super::batch::{Batch, Masks};
use super::{Dataset, Window};

/// Cuts one set of windows after another into batches, in the same memory.
pub(crate) struct Batches {
    /// The most rows in a batch. No window has more, and no pair.
    rows: usize,
    windows: Vec<(Window, Option<Masks>)>,
    /// Whether each brings its rejected side along.
    in_pairs: bool,
    taken: usize,
    loss_weight: f32,
    batch: Batch,
}

/// A window as a batch takes it: without any target among its first `unlearned` tokens.
#[derive(Clone, Copy)]
struct Taken<'a> {
    data: &'a Dataset,
    window: &'a Window,
    unlearned: usize,
}

impl Batches {
    pub fn new(rows: usize) -> Self {
        Self { rows, windows: Vec::new(), in_pairs: false, taken: 0, loss_weight: 0.0, batch: Batch::default() }
    }

    /// Takes up `windows`, in which each target has this weight. Either all have masks, or none.
    pub fn start(&mut self, data: &Dataset, windows: impl Iterator<Item = (Window, Option<Masks>)>, loss_weight: f32) {
        self.windows.clear();
        self.windows.extend(windows);
        (self.taken, self.loss_weight, self.in_pairs) = (0, loss_weight, false);
        // In order of their tokens, each example shares with the one before it all that it shares with any before it.
        if data.example_count().is_some() && self.windows.iter().all(|(_, masks)| masks.is_none()) {
            let tokens = |window: &Window| data.marked(window).map(|(token, _)| token);
            self.windows
                .sort_unstable_by(|(a, _), (b, _)| tokens(a).cmp(tokens(b)).then(a.tokens.start.cmp(&b.tokens.start)));
        }
    }

    /// The same, with each window's rejected side after it in its batch, if the data has those.
    pub fn start_pairs(&mut self, data: &Dataset, windows: impl Iterator<Item = (Window, Option<Masks>)>, weight: f32) {
        self.start(data, windows, weight);
        self.in_pairs = true;
    }

    /// The windows that have been in a batch, in the order in which they were.
    pub fn taken(&self) -> impl DoubleEndedIterator<Item = &Window> {
        self.windows[..self.taken].iter().map(|(window, _)| window)
    }

    /// The next batch, and whether it is the last.
    pub fn next(&mut self, data: &Dataset) -> Option<(&mut Batch, bool)> {
        let (batch, mut previous) = (&mut self.batch, None);
        batch.dropout = self.windows.get(self.taken)?.1;
        batch.clear(self.rows);
        for (window, masks) in &self.windows[self.taken..] {
            let rejected = data.rejected(window).filter(|_| self.in_pairs);
            let own = Taken { data, window, unlearned: rejected.map_or(0, |rejected| data.alike(window, rejected)) };
            // Under dropout no two examples compute the same.
            let shared = previous.filter(|_| masks.is_none()).map_or(0, |previous| own.shared_with(previous));
            let rejected = rejected.map(|window| Taken { window, ..own });
            let sides = [Some((own, shared)), rejected.map(|side| (side, side.shared_with(window)))];
            let rows: usize = sides.iter().flatten().map(|(side, shared)| side.window.inputs() - shared).sum();
            let has_other_masks = masks.is_some_and(|masks| masks.first_sequence == 0);
            if previous.is_some() && (has_other_masks || batch.rows() + rows > self.rows) {
                break;
            }
            for (side, shared) in sides.into_iter().flatten() {
                batch.begin_sequence(shared);
                for (token, target) in side.rows().skip(shared) {
                    batch.push(token, target.map(|target| (target, self.loss_weight)));
                }
                data.release(&side.window.tokens);
                previous = Some(side.window);
            }
            batch.pairs.extend(rejected.map(|_| window.row));
            self.taken += 1;
        }
        Some((batch, self.taken == self.windows.len()))
    }
}

impl Taken<'_> {
    /// Each input, and its target if it has one.
    fn rows(self) -> impl Iterator<Item = (u32, Option<u32>)> {
        let following = (1..).zip(self.data.marked(self.window).skip(1));
        let target = move |(index, (token, is_target))| (is_target && index >= self.unlearned).then_some(token);
        self.data.marked(self.window).map(|(token, _)| token).zip(following.map(target))
    }

    /// How many of its first inputs are also `previous`'s. A row with a target is never shared, so none has two.
    fn shared_with(self, previous: &Window) -> usize {
        let theirs = self.data.marked(previous).take(previous.inputs());
        self.rows().zip(theirs).take_while(|&((token, target), (other, _))| token == other && target.is_none()).count()
    }
}

/// The rows of a batch that has only this pair.
pub(super) fn rows_of_pair(data: &Dataset, chosen: &Window, rejected: &Window) -> usize {
    let side = Taken { data, window: rejected, unlearned: data.alike(chosen, rejected) };
    chosen.inputs() + rejected.inputs() - side.shared_with(chosen)
}
