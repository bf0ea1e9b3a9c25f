//! The GPU back end. `adapter` opens a device, `queue` submits to its `driver` and can `count` the work, and `storage`
//! places tensors in its `memory`. `operations`, `norms`, `attention`, `optimizers`, and `matmul` by way of `launch` and
//! `piece`, dispatch the kernels that `shaders` makes; `tuning` picks among their `design`s.

mod adapter;
mod attention;
mod attention_count;
pub(crate) mod count;
mod design;
mod driver;
mod launch;
mod matmul;
mod memory;
mod norms;
mod operations;
mod optimizers;
mod piece;
pub(crate) mod queue;
pub(crate) mod shaders;
mod storage;
#[cfg(test)]
mod tests;
#[cfg(not(target_arch = "wasm32"))]
mod tuning;

pub(crate) use adapter::{Adapter, is_kernel_name};
pub(super) use storage::Shard;

use crate::Result;
use design::Choices;
use queue::{Buffer, Queue};
use std::sync::{Arc, Mutex};

/// A dispatch with fewer invocations leaves much of a large GPU idle.
const FILLING: usize = 32_768;

/// A GPU in one precision. Clones share the device.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub queue: Arc<Queue>,
    #[cfg_attr(target_arch = "wasm32", allow(dead_code))]
    pub driver: String,
    choices: Choices,
    /// Where it has f16: the choices for that.
    f16_choices: Option<Arc<F16Choices>>,
    /// One word, in which products set a bit if an operand was beyond f16. They do only if it is `watched`.
    overflows: Arc<Buffer>,
    watches_overflows: bool,
    /// Locked from the dispatch that fills it to the one that reads it, since other threads may share the device.
    scratch: Arc<Mutex<Scratch>>,
    memory: Option<memory::Pool>,
}

/// They are tuned at their first use.
type F16Choices = dyn Fn(&Gpu) -> Result<Choices> + Send + Sync;

/// Partial sums, on their way from one dispatch to the next.
struct Scratch {
    results: Buffer,
    column_sums: Buffer,
}

impl Scratch {
    const RESULT_WORDS: usize = 4 << 20;
    const COLUMN_SUM_WORDS: usize = 256 << 10;
}

impl Gpu {
    /// It has no f16, and cannot tell its memory.
    fn new(queue: Queue, choices: Choices) -> Result<Self> {
        let [results, column_sums] = [Scratch::RESULT_WORDS, Scratch::COLUMN_SUM_WORDS].map(|len| queue.buffer(len));
        Ok(Self {
            scratch: Arc::new(Mutex::new(Scratch { results: results?, column_sums: column_sums? })),
            overflows: Arc::new(queue.buffer(1)?),
            watches_overflows: false,
            queue: Arc::new(queue),
            driver: String::new(),
            choices,
            f16_choices: None,
            memory: None,
        })
    }

    pub fn has_f16(&self) -> bool {
        self.f16_choices.is_some()
    }
}

/// The sizes at which work is cut up. Words are 32 bits.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub binding_words: usize,
    /// Parameters share buffers of up to this size, and are cut into shards beyond it.
    pub shard_words: usize,
    /// One upload or read-back.
    pub transfer_words: usize,
    /// Workgroups in one dimension of a dispatch.
    pub groups: usize,
    /// The most of k in one dispatch.
    pub depth: usize,
    /// Loop iterations in one invocation. Mesa's software GPU silently ends all loops after 65,535.
    pub iterations: usize,
    /// The work in one submission. Systems kill those that take more than a fraction of a second.
    pub submission_cost: f64,
    /// For tests: buffers fail beyond this, with no warning to the plan, as in the small heap of some drivers.
    pub heap_bytes: u64,
}

impl Limits {
    /// Of an untuned GPU that binds so many bytes.
    fn binding(bytes: u64) -> Self {
        let binding_words = (bytes.min(1 << 31) / 16 * 4) as usize;
        Self {
            binding_words,
            shard_words: binding_words.min(64 << 20),
            transfer_words: 1 << 20,
            groups: 65_535,
            depth: 16_384,
            iterations: usize::MAX,
            // A tenth of a second on a slow integrated GPU. Tuning raises it on faster ones.
            submission_cost: 1e10,
            heap_bytes: u64::MAX,
        }
    }
}
