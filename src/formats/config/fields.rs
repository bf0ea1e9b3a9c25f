//! The fields of a JSON file of settings, each read or refused by its name.

use crate::Result;
use crate::error::{ensure, error};
use serde_json::{Map, Value, json};

/// A JSON object of settings.
pub(crate) struct Fields(pub(super) Map<String, Value>);

impl Fields {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map(Self).map_err(|cause| error!(Input, "not a JSON object: {cause}"))
    }

    /// The value of the first of `names` that is present and not null.
    pub fn get<T: serde::de::DeserializeOwned>(&self, names: &[&str], default: T) -> Result<T> {
        let found = names.iter().find_map(|&name| Some((name, self.0.get(name).filter(|value| !value.is_null())?)));
        let Some((name, value)) = found else { return Ok(default) };
        T::deserialize(value).map_err(|cause| error!(Input, "`{name}` cannot be {value}: {cause}"))
    }

    /// For a field whose `default` holds only if it is absent, and not if it is null.
    pub(super) fn nullable<T: serde::de::DeserializeOwned>(&self, name: &str, default: Option<T>) -> Result<Option<T>> {
        if self.0.contains_key(name) { self.get(&[name], None) } else { Ok(default) }
    }

    /// Refuses a field unless it is absent, null, empty or one of `usual`.
    pub fn refuse_unless(&self, name: &str, usual: &[Value]) -> Result<()> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        ensure!(
            [Value::Null, json!({}), json!([])].iter().chain(usual).any(|allowed| allowed == value),
            Input,
            "`{name}` is {value}, which is not supported"
        );
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// One id or a list; `default` holds only if the field is absent.
    pub(super) fn ids(&self, name: &str, default: Option<u64>, vocabulary: usize) -> Vec<u32> {
        let ids: Vec<_> = match self.0.get(name) {
            None => default.into_iter().collect(),
            Some(Value::Array(ids)) => ids.iter().filter_map(Value::as_u64).collect(),
            Some(id) => id.as_u64().into_iter().collect(),
        };
        ids.into_iter().filter(|&id| id < vocabulary as u64).map(|id| id as u32).collect()
    }
}
