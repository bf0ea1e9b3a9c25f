//! Training. A `request` is what was asked, and `planning` settles it into a `plan`, `placing` it on a device. The
//! `trainer` follows that, one `step` at a time, emitting `event`s, and keeps `saving` itself in a `run`, from which it can
//! `resume`. After an error, `recovery` saves what can be saved.

mod event;
mod footprint;
mod held_out;
mod loss_scale;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod mpi;
mod optimizer;
mod options;
mod placing;
mod plan;
mod planning;
mod ranks;
mod recovery;
mod request;
mod resume;
mod run;
mod samples;
mod saving;
mod selection;
mod step;
mod survey;
mod trainer;

pub use event::Event;
pub(crate) use held_out::HeldOut;
pub use options::{Schedule, TrainOptions};
pub use plan::Plan;
pub(crate) use planning::{Host, Planned};
pub(crate) use ranks::Ranks;
pub(crate) use request::{Request, TOKENIZER_KINDS};
pub use resume::ResumeOptions;
pub(crate) use resume::StoredRun;
pub(crate) use survey::{Counts, Lengths, Stretch, Survey};
pub use trainer::Trainer;
