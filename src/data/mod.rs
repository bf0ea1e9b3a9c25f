//! From people's files to tokens: `sources` finds the files, `text` decodes them, `tokenizer` and `encode`
//! make tokens, `chat` lays conversations out, `dataset` holds the tokens, `windows` cuts them, `order` shuffles them,
//! and `batches` packs them into each `batch`.

mod batch;
mod batches;
mod chat;
mod dataset;
mod encode;
mod order;
mod sources;
mod text;
mod tokenizer;
mod windows;

pub(crate) use batch::{Batch, Masks};
pub(crate) use batches::Batches;
pub use chat::Message;
pub(crate) use chat::Template;
pub use dataset::Dataset;
pub(crate) use dataset::{Fingerprint, Window};
pub(crate) use order::Order;
pub use sources::DataOptions;
pub(crate) use sources::{Sources, read_lines};
pub(crate) use tokenizer::TextStream;
pub use tokenizer::Tokenizer;
pub(crate) use windows::{Fitted, check_length};

/// The built-in corpus: 48 short tales, written by a language model for this project.
pub const TALES: &str = include_str!("tales.txt");
