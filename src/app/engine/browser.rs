//! What the engine asks of a browser, whose side is `web/page/worker.js`.

use crate::Result;
use crate::error::error;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::pin::Pin;
use std::rc::Rc;

/// JSON and the contents of any files, or what went wrong.
pub type Answer = Pin<Box<dyn Future<Output = std::result::Result<(Value, Vec<Vec<u8>>), String>>>>;
type Call = dyn Fn(&str, Value, &[&[u8]]) -> Answer;

#[derive(Clone)]
pub struct Browser(Rc<Call>);

impl Browser {
    /// `call` takes the name of one of the worker's services, its JSON, and the contents of any files.
    pub fn new(call: impl Fn(&str, Value, &[&[u8]]) -> Answer + 'static) -> Self {
        Self(Rc::new(call))
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        service: &str,
        json: Value,
        files: &[&[u8]],
    ) -> Result<(T, Vec<Vec<u8>>)> {
        let (json, files) = self.0(service, json, files).await.map_err(|cause| error!(Io, "{cause}"))?;
        Ok((T::deserialize(json).map_err(|cause| error!(Input, "the browser's storage is damaged: {cause}"))?, files))
    }
}
