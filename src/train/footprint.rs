//! The memory that a process takes beside a run's buffers.

use super::Planned;
use crate::Dataset;
use crate::backend::{resident_memory, return_freed_memory};
use crate::model::Architecture;
use crate::model::load::staging_lens;

/// The allocator's rounding, for a parameter and the buffers that come with it.
const BYTES_FOR_A_TENSOR: u64 = 2 << 10;
/// Its stack. It has its scratch for packing already.
const BYTES_FOR_A_THREAD: u64 = 96 << 10;
/// Code that has not run yet, and small allocations.
const BYTES_STILL_UNTOUCHED: u64 = if cfg!(debug_assertions) { 4 << 20 } else { 1 << 20 };
/// For holes in the heap, which grow with the model: a sixty-fourth of its buffers, and its tokenizer's leavings.
const MARGIN_DIVISOR: u64 = 64;
const BYTES_FOR_A_TOKEN: u64 = 64;
/// The pages around one window: a huge one at each end.
const BYTES_OF_MAPPED_TOKENS: u64 = 4 << 20;

pub(super) struct Footprint {
    /// What the process holds now, and the most that it has held.
    pub held: u64,
    peak: u64,
    to_come: u64,
}

impl Footprint {
    /// `None` unless the run is on the CPU, and has the process to itself.
    pub fn of(planned: &Planned, model: &Architecture) -> Option<Self> {
        let (_, threads) = planned.host.device.cpu.filter(|_| planned.host.owns_process)?;
        return_freed_memory();
        let [held, peak] = resident_memory()?;
        let is_mapped = planned.validation.iter().chain([&planned.data]).any(Dataset::is_mapped);
        let to_come = [
            if planned.host.saves { 4 * staging_lens(&model.parameters).iter().sum::<u64>() } else { 0 },
            if is_mapped { BYTES_OF_MAPPED_TOKENS } else { 0 },
            BYTES_FOR_A_TENSOR * model.parameters.len() as u64,
            BYTES_FOR_A_TOKEN * model.config.vocabulary as u64,
            BYTES_FOR_A_THREAD * threads as u64,
            BYTES_STILL_UNTOUCHED,
        ];
        Some(Self { held, peak, to_come: to_come.iter().sum() })
    }

    /// At most what the process takes from now on, with buffers of so many bytes.
    pub fn with(&self, buffers: u64) -> u64 {
        buffers.saturating_add(buffers / MARGIN_DIVISOR + self.held + self.to_come)
    }

    /// At most what it has taken already, as in reading the data.
    pub fn so_far(&self) -> u64 {
        self.peak + self.peak / MARGIN_DIVISOR
    }
}
