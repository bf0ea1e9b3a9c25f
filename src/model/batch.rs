//! A batch on the device, and the limits that a network's buffers are planned for.

use crate::Result;
use crate::backend::{Backend, Ids, Memory, Sequences, Window};
use crate::data::{Batch, Masks};
use crate::formats::config::Config;

/// The most tokens of one sequence that a batch adds to a cache.
pub(crate) const CACHED_AT_ONCE: usize = 256;

pub(super) fn window_of(config: &Config, layer: usize) -> Option<Window> {
    config.window_of(layer).map(|keys| Window::new(keys, CACHED_AT_ONCE))
}

/// The most that any one batch will ask of a network.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub rows: usize,
    /// In the longest sequence, with what it shares or has cached.
    pub positions: usize,
    pub purpose: Purpose,
}

impl Capacity {
    /// The rows of what only a backward pass needs.
    pub(super) fn backward_rows(self) -> usize {
        if matches!(self.purpose, Purpose::Train(_)) { self.rows } else { 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Forward and backward.
    Train(Keep),
    /// Forward only.
    Evaluate,
    /// Forward only, with a cache for the keys and values of so many tokens; in blocks with a window, of `ring_rows`.
    Generate { cache_rows: usize, ring_rows: usize },
}

/// How a block's activations last until its backward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    /// Each block has its own.
    F32,
    /// The blocks share one set, and each stores a copy in bf16.
    Bf16,
    /// The blocks share one set, and each runs again.
    Nothing,
}

/// The part of a [`Batch`] that a network reads. The head takes the targets themselves.
pub(super) struct DeviceBatch {
    pub tokens: Ids,
    pub positions: Ids,
    pub sequences: Sequences,
    target_rows: Ids,
    pub dropout: Option<Masks>,
    pub planned_rows: Option<usize>,
    /// Under dropout: the row of a mask for each row, and for each target row.
    pub mask_rows: Ids,
    pub target_mask_rows: Ids,
    staging: [Vec<u32>; 2],
}

impl DeviceBatch {
    pub fn new(memory: &mut Memory, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            tokens: memory.ids(capacity.rows)?,
            positions: memory.ids(capacity.rows)?,
            sequences: memory.sequences(capacity.rows)?,
            target_rows: memory.ids(capacity.rows)?,
            dropout: None,
            planned_rows: None,
            mask_rows: memory.ids(capacity.backward_rows())?,
            target_mask_rows: memory.ids(capacity.backward_rows())?,
            staging: [(); 2].map(|()| memory.on_host(capacity.backward_rows())),
        })
    }

    pub fn write(&mut self, backend: &dyn Backend, batch: &Batch) -> Result<()> {
        self.tokens.write(backend, &batch.tokens)?;
        self.positions.write(backend, &batch.positions)?;
        self.sequences.write(backend, &batch.sequences)?;
        self.target_rows.write(backend, &batch.target_rows)?;
        (self.dropout, self.planned_rows) = (batch.dropout, batch.planned_rows);
        let Some(Masks { len, first_sequence, .. }) = batch.dropout else { return Ok(()) };

        self.staging.iter_mut().for_each(Vec::clear);
        let [all, of_targets] = &mut self.staging;
        for (line, sequence) in (first_sequence..).zip(&batch.sequences) {
            all.extend(
                batch.positions[sequence.own_rows()]
                    .iter()
                    .map(|position| position.wrapping_add(line.wrapping_mul(len) as u32)),
            );
        }
        of_targets.extend(batch.target_rows.iter().map(|&row| all[row as usize]));
        self.mask_rows.write(backend, all)?;
        self.target_mask_rows.write(backend, of_targets)
    }

    /// `None` if that is every row, as in running text.
    pub fn target_rows(&self) -> Option<&Ids> {
        Some(&self.target_rows).filter(|rows| rows.len() < self.tokens.len())
    }
}
