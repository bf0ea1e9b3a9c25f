//! One module serves both sides: the page calls [`start_page`], and its worker [`start_engine`].
//! Messages cross as JSON, with any file's bytes beside it.
#![cfg(target_arch = "wasm32")]

mod page;
mod worker;

pub use page::{controls, deliver, start_page};
pub use worker::{start_engine, take_command, work};

use wasm_bindgen::prelude::*;

/// For the tests: the name and WGSL of every kernel variant, as JSON.
#[wasm_bindgen]
pub fn shader_sources() -> Result<String, JsError> {
    Ok(serde_json::to_string(&tilegrad::app::shader_sources()?)?)
}
