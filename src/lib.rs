//! Trains and fine-tunes small language models on the computer you already own.
//!
//! Open a [`Device`], load a [`Model`] onto it, make a [`Dataset`], and take [`Event`]s from a [`Trainer`]:
//!
//! ```
//! use tilegrad::{Dataset, Device, Event, GenerateOptions, Model, TrainOptions, Trainer};
//!
//! let model = Model::load("tiny", &Device::cpu()?)?; // or "gpt2", a folder, a run
//! let data = Dataset::from_text(tilegrad::TALES, model.tokenizer()?)?;
//! let mut options = TrainOptions::default();
//! options.steps = Some(3);
//! let mut trainer = Trainer::new(model, data, None, options)?;
//! for event in &mut trainer {
//!     if let Event::Step { step, loss, .. } = event? {
//!         println!("{step}: {loss}");
//!     }
//! }
//! let text = trainer.model().generate("The heron", &GenerateOptions::default())?;
//! println!("{}", text.collect::<tilegrad::Result<String>>()?);
//! # Ok::<(), tilegrad::Error>(())
//! ```
//!
//! Whatever waits for the device is `async`, because a browser cannot block. Elsewhere, wrap such calls
//! in [`block_on`], or use the trainer and the generator as iterators.
// Much of the library serves only the command line, which a browser lacks.
#![cfg_attr(target_arch = "wasm32", allow(dead_code, unused_imports))]

#[cfg(feature = "gui")]
#[doc(hidden)]
pub mod app;
mod backend;
#[cfg(any(feature = "gui", not(target_arch = "wasm32")))]
mod bench;
#[cfg(not(target_arch = "wasm32"))]
#[doc(hidden)]
pub mod cli;
mod data;
mod error;
mod evaluate;
mod files;
mod formats;
mod generate;
pub mod graph;
mod model;
pub mod ops;
mod progress;
mod train;

pub use backend::{Device, DeviceKind, DeviceOptions, Precision};
pub use data::{DataFormat, DataOptions, Dataset, Message, TALES, Tokenizer};
pub use error::{Error, ErrorKind, Result};
pub use evaluate::Evaluation;
pub use generate::{FinishReason, GenerateOptions, Generator};
pub use model::{BlockKind, ExportFormat, Model, ModelOptions, WeightType};
pub use progress::{Progress, Update};
pub use train::{Event, OptimizerKind, Plan, ResumeOptions, Schedule, TrainOptions, Trainer};

/// Waits for one of this crate's futures on the calling thread.
#[cfg(not(target_arch = "wasm32"))]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    pollster::block_on(future)
}

/// A seed for one use, made from the run's seed and whatever tells that use from the others.
/// No random state is ever carried along, so none has to be saved. Each round is SplitMix64's.
fn mix(parts: &[u64]) -> u64 {
    parts.iter().fold(0, |state: u64, part| {
        let mut z = (state ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
        z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    })
}
