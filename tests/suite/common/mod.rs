//! What the tests share.

mod binary;
mod library;

pub use binary::*;
pub use library::*;
