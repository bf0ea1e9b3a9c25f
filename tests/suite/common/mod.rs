//! What the tests share.

mod binary;
mod library;
mod llama;

pub use binary::*;
pub use library::*;
pub use llama::*;
