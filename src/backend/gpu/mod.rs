//! The GPU back end. `adapter` opens a device, `queue` submits to it, `storage` places tensors,
//! `operations`, `matmul` and `attention` dispatch the kernels that `shaders` makes, and `tuning` picks among them.

mod adapter;
mod attention;
mod design;
mod matmul;
mod operations;
pub(crate) mod queue;
pub(crate) mod shaders;
mod storage;
#[cfg(test)]
mod tests;
#[cfg(not(target_arch = "wasm32"))]
mod tuning;

pub(crate) use adapter::{Adapter, is_kernel_name};
pub(super) use storage::Shard;

/// Room for the first round of the gradient's norm.
const PARTIAL_SUMS: usize = 1 << 16;

pub(crate) struct Gpu {
    pub queue: queue::Queue,
    choices: matmul::Choices,
    partial_sums: queue::Buffer,
    /// Whether its memory is the system's. wgpu cannot tell how much a card of its own has free.
    shares_memory: bool,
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
    pub workgroup_bytes: usize,
    /// The most of k in one dispatch.
    pub depth: usize,
    /// Loop iterations in one invocation. Mesa's software GPU silently ends all loops after 65,535.
    pub iterations: usize,
    /// The work in one submission. Systems kill those that take more than a fraction of a second.
    pub submission_cost: f64,
}
