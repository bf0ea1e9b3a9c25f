//! Training. A `request` is what was asked, and `planning` settles it into a `plan`, `placing` it on a device. The
//! `trainer` follows that, one `step` at a time, emitting `event`s, and keeps `saving` itself in a `run`, from which it can
//! `resume`. It may run against a `clock`, and learn `preferences`. After an error, `recovery` saves what can be saved.

mod clock;
mod defaults;
mod event;
mod footprint;
#[cfg(feature = "gui")]
mod forecast;
mod held_out;
mod loss_scale;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod mpi;
mod optimizer;
mod options;
mod placing;
mod plan;
mod planning;
mod preferences;
mod ranks;
mod rates;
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
pub use options::{OptimizerKind, Schedule, TrainOptions};
pub use plan::Plan;
pub(crate) use planning::{Host, Planned};
pub(crate) use ranks::Ranks;
pub(crate) use request::{Request, TOKENIZER_KINDS};
pub use resume::ResumeOptions;
pub(crate) use resume::StoredRun;
#[cfg(feature = "gui")]
pub(crate) use run::Settings;
pub(crate) use survey::{Counts, Stretch, Survey};
pub(crate) use trainer::Piece;
pub use trainer::Trainer;
