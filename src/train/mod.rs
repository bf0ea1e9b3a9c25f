//! Training: `options` are settled into a `plan`, and the `trainer` steps through it, emitting `event`s.
//! A `job` is all that as the command line gives it, stored in a `run` folder.

mod evaluate;
mod event;
pub(crate) mod job;
pub(crate) mod learner;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod mpi;
mod options;
mod plan;
pub(crate) mod ranks;
pub(crate) mod run;
mod trainer;

pub use evaluate::Evaluation;
pub use event::Event;
pub use options::{Precision, Schedule, TrainOptions};
pub use plan::Plan;
pub use trainer::Trainer;
