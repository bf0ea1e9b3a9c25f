//! Training: `options` are settled into a `plan`, and the `trainer` steps through it, emitting `event`s.
//! A `job` is all that as the command line gives it, stored in a `run` folder.

mod evaluate;
mod event;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod job;
mod learner;
mod options;
mod plan;
mod run;
mod trainer;

pub use evaluate::Evaluation;
pub use event::Event;
pub use options::{Schedule, TrainOptions};
pub use plan::Plan;
pub use trainer::Trainer;
