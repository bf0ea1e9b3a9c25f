//! From people's files to batches.
//!
//! `sources` finds the files, and `splits` tells training from test. `containers` makes records of them, and `shapes`
//! makes a document or a conversation of each record. `documents` and `chat` turn those into tokens, through `encode`.
//! A `dataset` holds the tokens, `windows` cuts them, `order` shuffles them, and `batches` packs them into each `batch`.
//! `pairs` gives an example a rejected side. `questions` and `choices` read the same files as things to answer.

mod batch;
mod batches;
mod build;
mod chat;
mod choices;
#[cfg(feature = "gui")]
mod columns;
mod containers;
mod dataset;
mod documents;
mod downloads;
mod encode;
mod gguf_vocabulary;
mod messages;
mod options;
mod order;
mod pairs;
mod questions;
mod reading;
mod rounds;
mod shapes;
mod sources;
mod splits;
mod text;
mod text_stream;
mod tokenizer;
mod tokenizer_config;
mod version_1;
mod vocabularies;
mod windows;

pub(crate) use batch::{Batch, Masks};
pub(crate) use batches::Batches;
pub use chat::Message;
pub(crate) use chat::{Outline, Prompt, Question, Template};
pub(crate) use choices::MultipleChoice;
#[cfg(feature = "gui")]
pub(crate) use columns::Column;
pub use dataset::Dataset;
pub(crate) use dataset::{Fingerprint, Window};
pub(crate) use options::Pairs;
pub use options::{DataFormat, DataOptions};
pub(crate) use order::Order;
pub(crate) use reading::Reading;
pub(crate) use sources::{Sources, read_lines, read_whole_text};
pub(crate) use splits::Split;
pub(crate) use text_stream::TextStream;
pub use tokenizer::Tokenizer;
pub(crate) use windows::{Fitted, check_length};

/// The built-in corpus: 48 short tales, written by a language model for this project.
pub const TALES: &str = include_str!("tales.txt");
