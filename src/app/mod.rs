//! The window, for the desktop and the browser. Not public API; `web/` and the tests use it.
//!
//! The [`App`] only draws, in `view`. All work is the [`Engine`]'s, which it reaches through a [`Link`] by the `protocol`.
//! Both go by the engine's `state`. A `setup` holds what the `controls` are set to.
#![allow(missing_docs)]

mod controls;
#[cfg(not(target_arch = "wasm32"))]
pub mod desktop;
mod engine;
mod protocol;
mod setup;
mod state;
mod view;
mod wording;

pub use engine::{Answer, Browser, Engine, Inbox};
pub use protocol::{Command, Link, Report, Role};
pub use setup::Setup;
pub use view::App;

/// The WGSL of every kernel variant that a browser can have, by name.
#[cfg(all(target_arch = "wasm32", feature = "gpu"))]
pub fn shader_sources() -> crate::Result<Vec<(String, String)>> {
    let variants =
        crate::backend::gpu::shaders::Shader::variants().into_iter().map(|shader| (format!("{shader:?}"), shader));
    variants
        .filter(|(name, _)| !name.contains("Cooperative"))
        .map(|(name, shader)| Ok((name, shader.source()?)))
        .collect()
}
