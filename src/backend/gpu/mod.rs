//! The GPU back end. `adapter` opens a device, `queue` submits to it, `storage` places tensors in its `memory`,
//! `operations`, `matmul` and `attention` dispatch the kernels that `shaders` makes, and `tuning` picks among them.

mod adapter;
mod attention;
mod design;
mod matmul;
mod memory;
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
    #[cfg_attr(target_arch = "wasm32", allow(dead_code))]
    pub driver: String,
    choices: matmul::Choices,
    /// Unless it has failed its check, `Design::Vector` takes the products of decoding.
    has_vector_kernel: bool,
    /// Held from the first round of a norm to the second, since other threads may share the device.
    partial_sums: std::sync::Mutex<queue::Buffer>,
    memory: memory::Pool,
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
    /// For tests: buffers fail beyond this, with no warning to the plan, as in the small heap of some drivers.
    pub heap_bytes: u64,
}
