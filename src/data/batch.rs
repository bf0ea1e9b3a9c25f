//! The one type that carries work through a model: a training batch, a validation batch, a prompt or a decoded token.

use crate::backend::Sequence;

/// Sequences of any lengths, end to end, with no padding. Only attention knows about the sequences; every other
/// operation sees rows.
#[derive(Default)]
pub(crate) struct Batch {
    /// [rows] each.
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// Each has its rows, and the earlier keys that it also sees: a shared prefix, or a cache.
    pub sequences: Vec<Sequence>,
    /// [targets] each. Only these rows reach the head.
    pub target_rows: Vec<u32>,
    pub targets: Vec<u32>,
    pub loss_weights: Vec<f32>,
    /// Of preferences: the data's row for each two sequences, which are a chosen reply and its rejected one.
    pub pairs: Vec<u32>,
    pub dropout: Option<Masks>,
    /// The layers' products sum as if there were so many rows, so that no row's bits depend on the others.
    pub planned_rows: Option<usize>,
}

/// Dropout's masks for some sequences. They are laid over a rectangle, with a line of `len` tokens for each sequence of
/// one `--batch-size`. So a token's mask does not depend on how those are split into passes.
#[derive(Clone, Copy)]
pub(crate) struct Masks {
    pub rate: f64,
    pub seed: u64,
    pub len: usize,
    /// The line of the first sequence.
    pub first_sequence: usize,
}

impl Batch {
    /// Empties the batch, and makes sure that filling `rows` rows will allocate nothing.
    pub fn clear(&mut self, rows: usize) {
        fn clear<T>(list: &mut Vec<T>, room: usize) {
            list.clear();
            list.reserve(room);
        }
        for list in [&mut self.tokens, &mut self.positions, &mut self.target_rows, &mut self.targets, &mut self.pairs] {
            clear(list, rows);
        }
        clear(&mut self.loss_weights, rows);
        clear(&mut self.sequences, rows);
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// Starts a sequence whose first positions are `shared` with the one before it.
    pub fn begin_sequence(&mut self, shared: usize) {
        self.begin(Sequence { shared: shared as u32, ..Sequence::default() });
    }

    /// Starts one whose first positions are `cached`, from these rows of a cache and of a ring on. Its own go after them.
    pub fn continue_sequence(&mut self, first_rows: [usize; 2], cached: usize) {
        let [cache_row, ring_row] = first_rows.map(|row| row as u32);
        self.begin(Sequence { cache_row, ring_row, cached: cached as u32, ..Sequence::default() });
    }

    fn begin(&mut self, sequence: Sequence) {
        let (first_row, first_target) = (self.rows() as u32, self.targets.len() as u32);
        self.sequences.push(Sequence { first_row, first_target, ..sequence });
    }

    /// Adds a row to the last sequence. It reaches the head only if it has a target, with that one's weight.
    pub fn push(&mut self, token: u32, target: Option<(u32, f32)>) {
        let sequence = self.sequences.last_mut().expect("a sequence has begun");
        if let Some((target, weight)) = target {
            self.target_rows.push(self.tokens.len() as u32);
            self.targets.push(target);
            self.loss_weights.push(weight);
            sequence.targets += 1;
        }
        self.tokens.push(token);
        self.positions.push(sequence.positions() as u32);
        sequence.rows += 1;
    }
}
