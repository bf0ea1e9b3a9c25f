//! The worker's side. The engine is one long future. It is polled by a message, so that whenever it gives way, the page's
//! messages come in.

use js_sys::{Array, Function, Promise, Uint8Array};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use tilegrad::app::{Answer, Browser, Engine, Inbox, Report};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

thread_local! {
    static INBOX: Inbox = Inbox::default();
    static ENGINE: RefCell<Option<Pin<Box<dyn Future<Output = ()>>>>> = const { RefCell::new(None) };
    static REPORT: RefCell<Function> = RefCell::new(JsValue::UNDEFINED.into());
    static WAKE: RefCell<Function> = RefCell::new(JsValue::UNDEFINED.into());
}

struct ByMessage;

impl Wake for ByMessage {
    fn wake(self: Arc<Self>) {
        let _ = WAKE.with_borrow(|wake| wake.call0(&JsValue::NULL));
    }
}

/// `report` takes each report's JSON and bytes. `serve` takes a service's name, its JSON and files, and promises JSON and
/// files. `wake` asks for [`work`] to be called soon.
#[wasm_bindgen]
pub fn start_engine(report: Function, serve: Function, wake: Function) {
    std::panic::set_hook(Box::new(|panic| web_sys::console::error_1(&panic.to_string().into())));
    REPORT.set(report);
    WAKE.set(wake);
    let report = |report: Report| {
        let bytes = if let Report::FilePart { bytes, .. } = &report {
            Uint8Array::from(&bytes[..]).into()
        } else {
            JsValue::UNDEFINED
        };
        let _ = REPORT.with_borrow(|post| post.call2(&JsValue::NULL, &json!(report).to_string().into(), &bytes));
    };
    let browser = Browser::new(move |service, json, files| ask(&serve, service, &json, files));
    ENGINE.set(Some(Box::pin(Engine::new(INBOX.with(Inbox::clone), Arc::new(report), Some(browser)).serve(None))));
}

fn ask(serve: &Function, service: &str, json: &Value, files: &[&[u8]]) -> Answer {
    let files = Array::from_iter(files.iter().map(|&bytes| Uint8Array::from(bytes)));
    let promise = serve.call3(&JsValue::NULL, &service.into(), &json.to_string().into(), &files);
    Box::pin(async move {
        let failed = |cause: JsValue| cause.as_string().unwrap_or_default();
        let answer = Array::from(&JsFuture::from(Promise::from(promise.map_err(failed)?)).await.map_err(failed)?);
        let json = serde_json::from_str(&answer.get(0).as_string().unwrap_or_default()).unwrap_or_default();
        Ok((json, answer.iter().skip(1).map(|file| copied(&file.into())).collect::<Result<_, _>>()?))
    })
}

/// A failed allocation would end the engine, and with it the run in hand.
fn copied(file: &Uint8Array) -> Result<Vec<u8>, String> {
    let (mut bytes, len) = (Vec::new(), file.length() as usize);
    bytes.try_reserve_exact(len).map_err(|_| "the page has no memory left for it")?;
    bytes.resize(len, 0);
    file.copy_to(&mut bytes);
    Ok(bytes)
}

/// Takes a command's JSON.
#[wasm_bindgen]
pub fn take_command(command: &str) -> Result<(), JsError> {
    let command = serde_json::from_str(command)?;
    INBOX.with(|inbox| inbox.push(command));
    Ok(())
}

/// Lets the engine work until it waits or gives way.
#[wasm_bindgen]
pub fn work() {
    let waker = Waker::from(Arc::new(ByMessage));
    ENGINE
        .with_borrow_mut(|engine| engine.as_mut().map(|engine| engine.as_mut().poll(&mut Context::from_waker(&waker))));
}
