//! One module serves both sides: the page calls [`start_page`], and its worker makes an [`Engine`].
//! Messages cross as JSON, with any file's bytes beside it.
#![cfg(target_arch = "wasm32")]

use js_sys::{Function, Uint8Array};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tilegrad::app::{self, App, Command, Link, Report};
use wasm_bindgen::prelude::*;

thread_local! {
    /// Sends a message to the other side.
    static POST: RefCell<Option<Function>> = const { RefCell::new(None) };
    static INBOX: RefCell<VecDeque<Report>> = const { RefCell::new(VecDeque::new()) };
    static CONTEXT: RefCell<Option<eframe::egui::Context>> = const { RefCell::new(None) };
}

fn post(message: serde_json::Value, bytes: Option<&[u8]>) {
    let bytes = bytes.map_or(JsValue::UNDEFINED, |bytes| Uint8Array::from(bytes).into());
    POST.with_borrow(|post| post.as_ref().map(|post| post.call2(&JsValue::NULL, &message.to_string().into(), &bytes)));
}

struct ToWorker;

impl Link for ToWorker {
    fn send(&self, command: Command) {
        let bytes = if let Command::Text { bytes, .. } | Command::Model { bytes, .. } = &command {
            Some(&bytes[..])
        } else {
            None
        };
        post(serde_json::json!(command), bytes);
    }

    fn receive(&self) -> Option<Report> {
        INBOX.with_borrow_mut(VecDeque::pop_front)
    }
}

/// Draws the app on `canvas`. `setup` is JSON that overrides the first settings.
#[wasm_bindgen]
pub async fn start_page(canvas: web_sys::HtmlCanvasElement, setup: &str, to_worker: Function) -> Result<(), JsValue> {
    POST.set(Some(to_worker));
    let setup = serde_json::from_str(setup).unwrap_or_default();
    let create = |cc: &eframe::CreationContext| {
        CONTEXT.set(Some(cc.egui_ctx.clone()));
        Ok(Box::new(App::new(&cc.egui_ctx, Box::new(ToWorker), setup, &[])) as _)
    };
    eframe::WebRunner::new().start(canvas, eframe::WebOptions::default(), Box::new(create)).await
}

/// Hands the app a report from the worker.
#[wasm_bindgen]
pub fn deliver(report: &str) -> Result<(), JsError> {
    let report = serde_json::from_str(report)?;
    INBOX.with_borrow_mut(|inbox| inbox.push_back(report));
    CONTEXT.with_borrow(|context| {
        context.as_ref().map(|context| context.request_repaint_after(Duration::from_millis(200)))
    });
    Ok(())
}

/// The worker's side.
#[wasm_bindgen]
pub struct Engine(app::Engine);

#[wasm_bindgen]
impl Engine {
    /// `report` is called with each report's JSON and bytes.
    #[wasm_bindgen(constructor)]
    pub fn new(report: Function) -> Self {
        std::panic::set_hook(Box::new(|panic| web_sys::console::error_1(&panic.to_string().into())));
        POST.set(Some(report));
        Self(app::Engine::new(Arc::new(|report| {
            let bytes = if let Report::Download { bytes } | Report::Snapshot { bytes, .. } = &report {
                Some(&bytes[..])
            } else {
                None
            };
            post(serde_json::json!(report), bytes);
        })))
    }

    /// Carries out one command.
    pub async fn handle(&mut self, command: String, contents: Option<Vec<u8>>) -> Result<(), JsError> {
        let mut command = serde_json::from_str(&command)?;
        if let Command::Text { bytes, .. } | Command::Model { bytes, .. } | Command::Restore { bytes } = &mut command {
            *bytes = contents.unwrap_or_default().into();
        }
        self.0.handle(command).await;
        Ok(())
    }

    /// Does the next piece of work, and says whether there is more.
    pub async fn tick(&mut self) -> bool {
        self.0.tick().await
    }
}

/// For the tests: the name and WGSL of every kernel variant, as JSON.
#[wasm_bindgen]
pub fn shader_sources() -> Result<String, JsError> {
    Ok(serde_json::to_string(&app::shader_sources()?)?)
}
