//! File formats, other people's and ours, and the hub.

pub(crate) mod checkpoint;
pub(crate) mod config;
#[cfg(feature = "hub")]
pub(crate) mod download;
pub(crate) mod gguf;
pub(crate) mod hub;
pub(crate) mod llmc;
pub(crate) mod peft;
pub(crate) mod run_folder;
pub(crate) mod run_record;
pub(crate) mod run_table;
pub(crate) mod tensor_file;
pub(crate) mod whereabouts;
