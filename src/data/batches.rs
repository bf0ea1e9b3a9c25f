//! From windows to batches: as many windows as fit in a pass, with the prefixes that they share taken once.

use super::batch::{Batch, Masks};
use super::{Dataset, Window};

/// Cuts one set of windows after another into batches, in the same memory.
pub(crate) struct Batches {
    /// The most rows in a batch. No window has more.
    rows: usize,
    windows: Vec<(Window, Option<Masks>)>,
    taken: usize,
    loss_weight: f32,
    batch: Batch,
}

impl Batches {
    pub fn new(rows: usize) -> Self {
        Self { rows, windows: Vec::new(), taken: 0, loss_weight: 0.0, batch: Batch::default() }
    }

    /// Takes up `windows`, in which each target has this weight. Either all have masks, or none.
    pub fn start(&mut self, data: &Dataset, windows: impl Iterator<Item = (Window, Option<Masks>)>, loss_weight: f32) {
        self.windows.clear();
        self.windows.extend(windows);
        (self.taken, self.loss_weight) = (0, loss_weight);
        // In order of their tokens, each example shares with the one before it all that it shares with any before it.
        if data.example_count().is_some() && self.windows.iter().all(|(_, masks)| masks.is_none()) {
            let tokens = |window: &Window| data.marked(window).map(|(token, _)| token);
            self.windows
                .sort_unstable_by(|(a, _), (b, _)| tokens(a).cmp(tokens(b)).then(a.tokens.start.cmp(&b.tokens.start)));
        }
    }

    /// The windows that have been in a batch, in the order in which they were.
    pub fn taken(&self) -> impl DoubleEndedIterator<Item = &Window> {
        self.windows[..self.taken].iter().map(|(window, _)| window)
    }

    /// The next batch, and whether it is the last.
    pub fn next(&mut self, data: &Dataset) -> Option<(&Batch, bool)> {
        let (batch, mut previous) = (&mut self.batch, None);
        batch.dropout = self.windows.get(self.taken)?.1;
        batch.clear(self.rows);
        for (window, masks) in &self.windows[self.taken..] {
            // Under dropout no two examples compute the same.
            let shared =
                previous.filter(|_| masks.is_none()).map_or(0, |previous| shared_prompt(data, previous, window));
            let has_other_masks = masks.is_some_and(|masks| masks.first_sequence == 0);
            if previous.is_some() && (has_other_masks || batch.rows() + window.inputs() - shared > self.rows) {
                break;
            }
            batch.begin_sequence(shared);
            for ((token, _), (next, is_target)) in data.marked(window).zip(data.marked(window).skip(1)).skip(shared) {
                batch.push(token, is_target.then_some((next, self.loss_weight)));
            }
            data.release(&window.tokens);
            (previous, self.taken) = (Some(window), self.taken + 1);
        }
        Some((batch, self.taken == self.windows.len()))
    }
}

/// How many of `window`'s first inputs are also `previous`'s. A row with a target is never shared, so none has two.
fn shared_prompt(data: &Dataset, previous: &Window, window: &Window) -> usize {
    let theirs = data.marked(previous).take(previous.inputs());
    let ours = data.marked(window).zip(data.marked(window).skip(1));
    ours.zip(theirs).take_while(|&(((token, _), (_, has_target)), (other, _))| token == other && !has_target).count()
}
