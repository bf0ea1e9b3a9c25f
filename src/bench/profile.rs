//! Waits for each operation, times it and counts it.

use super::observed::{Observer, Operation};
use crate::Result;
use crate::backend::Backend;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;
use tilegrad_native::internal::record_sharing;

/// Threads that the work should be able to keep busy.
pub(crate) const MANY_THREADS: usize = 16;

/// All the calls of one operation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub name: &'static str,
    pub calls: u64,
    pub seconds: f64,
    pub flop: f64,
    /// Each operand read or written once.
    pub bytes: f64,
    /// The fewest pieces that any call offered at once.
    pub fewest_pieces: Option<usize>,
    /// The time spent with fewer than [`MANY_THREADS`] pieces on offer.
    pub narrow_seconds: f64,
}

#[derive(Default)]
pub(super) struct Profile {
    entries: Mutex<Vec<Entry>>,
}

impl Profile {
    /// The entries since the last call, longest first.
    pub fn take(&self) -> Vec<Entry> {
        let mut entries = std::mem::take(&mut *self.entries.lock().unwrap_or_else(PoisonError::into_inner));
        entries.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        entries
    }
}

impl Observer for Profile {
    fn observe(
        &self,
        backend: &dyn Backend,
        Operation { name, flop, bytes }: Operation,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let (result, shared) = record_sharing(enqueue);
        result.and_then(|()| pollster::block_on(backend.finish()))?;
        let seconds = start.elapsed().as_secs_f64();
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|entry| entry.name == name).unwrap_or_else(|| {
            entries.push(Entry { name, ..Entry::default() });
            entries.len() - 1
        });
        let entry = &mut entries[index];
        entry.calls += 1;
        entry.seconds += seconds;
        entry.flop += flop;
        entry.bytes += bytes as f64;
        entry.fewest_pieces = shared.iter().map(|stretch| stretch.pieces).chain(entry.fewest_pieces).min();
        entry.narrow_seconds += seconds
            - shared
                .iter()
                .filter(|stretch| stretch.pieces >= MANY_THREADS)
                .map(|stretch| stretch.seconds)
                .sum::<f64>();
        Ok(())
    }
}
