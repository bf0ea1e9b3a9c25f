//! What the tests share.

mod binary;
mod data;
mod library;
mod llama;

pub use binary::*;
pub use data::*;
pub use library::*;
pub use llama::*;
