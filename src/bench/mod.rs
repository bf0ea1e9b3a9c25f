//! What `tilegrad bench`, `tilegrad doctor` and the window's benchmark measure.

pub(crate) mod conformance;
#[cfg(all(feature = "gpu", not(target_arch = "wasm32")))]
pub(crate) mod count;
#[cfg(test)]
mod faults;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod generate;
pub(crate) mod ladder;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod limits;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod loss;
pub(crate) mod matmul;
mod observed;
#[cfg(feature = "gui")]
pub(crate) mod phases;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod profile;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod train;

use crate::backend::measurements::{median, randomised, time};

/// `count` ids below `vocabulary`.
fn random_ids(count: usize, vocabulary: usize, seed: u64) -> Vec<u32> {
    (0..count as u64).map(|index| (crate::mix(&[seed, index]) % vocabulary as u64) as u32).collect()
}
