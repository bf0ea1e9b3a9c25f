//! The page's side, which draws.

use eframe::egui::{self, accesskit::Node};
use js_sys::Function;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;
use tilegrad::app::{App, Command, Link, Report, Role};
use wasm_bindgen::prelude::*;

thread_local! {
    static REPORTS: RefCell<VecDeque<Report>> = const { RefCell::new(VecDeque::new()) };
    static CONTEXT: RefCell<Option<egui::Context>> = const { RefCell::new(None) };
    static CONTROLS: RefCell<Value> = const { RefCell::new(Value::Null) };
}

struct ToWorker {
    send: Function,
    pick: Function,
}

impl Link for ToWorker {
    fn send(&self, command: Command) {
        let _ = self.send.call1(&JsValue::NULL, &json!(command).to_string().into());
    }

    fn receive(&self) -> Option<Report> {
        REPORTS.with_borrow_mut(VecDeque::pop_front)
    }

    fn pick(&self, role: Role, is_folder: bool) {
        let _ = self.pick.call2(&JsValue::NULL, &json!(role).as_str().into(), &is_folder.into());
    }
}

/// Draws the app on `canvas`. `setup` is JSON with the first settings, and `run` is the stored one that this tab last had.
#[wasm_bindgen]
pub async fn start_page(
    canvas: web_sys::HtmlCanvasElement,
    setup: &str,
    run: Option<String>,
    send: Function,
    pick: Function,
) -> Result<(), JsValue> {
    let setup = serde_json::from_str(setup).unwrap_or_default();
    let create = |cc: &eframe::CreationContext| {
        CONTEXT.set(Some(cc.egui_ctx.clone()));
        let mut app = App::new(&cc.egui_ctx, Box::new(ToWorker { send, pick }), setup);
        app.send(Command::Restore { run });
        Ok(Box::new(app) as _)
    };
    eframe::WebRunner::new().start(canvas, eframe::WebOptions::default(), Box::new(create)).await
}

/// Hands the app a report.
#[wasm_bindgen]
pub fn deliver(report: &str) -> Result<(), JsError> {
    let report: Report = serde_json::from_str(report)?;
    // Drawing takes time from training.
    let delay = Duration::from_millis(if report.is_routine() { 250 } else { 30 });
    REPORTS.with_borrow_mut(|reports| reports.push_back(report));
    CONTEXT.with_borrow(|context| context.as_ref().map(|context| context.request_repaint_after(delay)));
    Ok(())
}

struct Watcher;

impl egui::Plugin for Watcher {
    fn debug_name(&self) -> &'static str {
        "watcher"
    }

    fn output_hook(&mut self, context: &egui::Context, output: &mut egui::FullOutput) {
        let Some(update) = &output.platform_output.accesskit_update else { return };
        let nodes = HashMap::<_, _>::from_iter(update.nodes.iter().map(|(id, node)| (*id, node)));
        let control = |node: &Node| {
            let (name, bounds) =
                (node.label().or_else(|| nodes.get(node.labelled_by().first()?)?.value()), node.bounds()?);
            Some(json!({
                "role": format!("{:?}", node.role()),
                "name": name,
                "value": node.value(),
                "disabled": node.is_disabled(),
                "bounds": [bounds.x0, bounds.y0, bounds.x1, bounds.y1],
            }))
        };
        // In the order of reading.
        let (mut all, mut waiting) = (Vec::new(), Vec::from_iter(update.tree.iter().map(|tree| tree.root)));
        while let Some(node) = waiting.pop().and_then(|id| nodes.get(&id)) {
            all.extend(control(node));
            waiting.extend(node.children().iter().rev());
        }
        CONTROLS.set(json!({ "frame": context.cumulative_pass_nr(), "all": all }));
    }
}

/// For the tests: what the last frame has drawn, as JSON. It asks for another, and has nothing before the first of those.
#[wasm_bindgen]
pub fn controls() -> String {
    if let Some(context) = CONTEXT.with_borrow(Clone::clone) {
        context.enable_accesskit();
        context.add_plugin(Watcher);
        context.request_repaint();
    }
    CONTROLS.with_borrow(Value::to_string)
}
