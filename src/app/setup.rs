//! What the user has set, as it was typed. It becomes the request that the same flags would make on the command line.

use super::controls::{Control, Group, Kind};
use crate::Result;
use crate::error::{ensure, error};
use crate::formats::run_record::{Flags, StoredSettings};
use crate::model::load::{QUICK, is_preset};
use crate::train::Request;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::str::FromStr;

/// Between the items of a list. No name or path has it.
const SEPARATOR: &str = "\0";

/// Texts by the names of their flags. What is absent is left to the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Setup(BTreeMap<String, String>);

impl Setup {
    /// With a model and data where it names none, so that the first click trains something.
    pub(super) fn or_first_run(mut self) -> Self {
        for (flag, name) in [("model", QUICK), ("data", "tales")] {
            self.0.entry(flag.to_owned()).or_insert_with(|| name.to_owned());
        }
        self
    }

    /// Empty if it is not set.
    pub(super) fn get(&self, flag: &str) -> &str {
        self.0.get(flag).map_or("", String::as_str)
    }

    pub(super) fn set(&mut self, flag: &str, text: impl Into<String>) {
        self.0.insert(flag.to_owned(), text.into());
        self.0.retain(|_, text| !text.is_empty());
    }

    pub(super) fn clear(&mut self, flags: &[&str]) {
        self.0.retain(|flag, _| !flags.contains(&flag.as_str()));
    }

    pub(super) fn list(&self, flag: &str) -> Vec<&str> {
        self.get(flag).split(SEPARATOR).filter(|item| !item.is_empty()).collect()
    }

    pub(super) fn set_list(&mut self, flag: &str, items: &[String]) {
        self.set(flag, items.join(SEPARATOR));
    }

    /// A control's number, if it has one.
    pub(super) fn number<T: FromStr>(&self, flag: &str, group: Group) -> Result<Option<T>> {
        let control = Control::of_flag(flag, group).expect("the caller names a control");
        let (text, wanted) =
            (self.get(flag).trim(), if matches!(control.kind, Kind::Whole) { "a whole number" } else { "a number" });
        let parse = || text.parse().map_err(|_| error!(Usage, "“{}” must be {wanted}, not `{text}`", control.label));
        (!text.is_empty()).then(parse).transpose()
    }

    pub(super) fn starts_from_scratch(&self) -> bool {
        is_preset(self.get("model"))
    }

    /// Whether the controls of this group are shown for its model. Hidden ones have no effect.
    pub(super) fn shows(&self, group: Group) -> bool {
        match group {
            Group::Adapting | Group::MoreAdapting => !self.starts_from_scratch(),
            Group::Shaping => self.starts_from_scratch(),
            _ => true,
        }
    }

    pub(super) fn request(&self) -> Result<Request> {
        ensure!(!self.get("model").is_empty(), Usage, "choose a model in the Model step");
        ensure!(!self.get("data").is_empty(), Usage, "choose a file in the Data step");
        let mut fields = serde_json::Map::new();
        for (flag, text) in &self.0 {
            let control = Control::of_flag(flag, Group::Picked).filter(|control| self.shows(control.group));
            let Some(&Control { kind, label, group, .. }) = control.filter(|_| !text.trim().is_empty()) else {
                continue;
            };
            let value = match kind {
                Kind::Whole => json!(self.number::<u64>(flag, group)?),
                Kind::Number => json!(self.number::<f64>(flag, group)?),
                Kind::Text => json!(text),
                Kind::Word if group == Group::Picked => json!(text),
                Kind::Word | Kind::OneOf(_) => json!(text.trim()),
                Kind::Names => text.split([',', ' ']).filter(|name| !name.is_empty()).collect(),
                Kind::List => json!(self.list(flag)),
                Kind::Switch => json!(true),
            };
            ensure!(!value.is_null(), Usage, "“{label}” must be a finite number");
            // A browser counts in 32 bits.
            ensure!(value.as_u64().is_none_or(|count| usize::try_from(count).is_ok()), Usage, "“{label}” is too large");
            fields.insert(field_of(flag), value);
        }
        fields.entry("val_data").or_insert(json!([]));
        // Each group takes the fields that it knows.
        let mut whole = Value::Object(fields.clone());
        ["model_options", "data_options", "options"].into_iter().for_each(|group| whole[group] = fields.clone().into());
        let mut request =
            Request::deserialize(whole).map_err(|cause| error!(Usage, "a setting is not valid: {cause}"))?;
        request.model_options.base = fields.get("base").and_then(Value::as_str).map(str::to_owned);
        Ok(request)
    }

    /// What a run was asked for, without what any run has.
    pub(super) fn asked_of(stored: &StoredSettings) -> Self {
        let (mut asked, usual) = (stored.asked(), StoredSettings(json!(Request::default())).settled());
        asked.retain(|flag, value| usual.get(flag) != Some(value));
        Self::of_flags(&asked)
    }

    pub(super) fn of_flags(flags: &Flags) -> Self {
        fn text(value: &Value, separator: &str) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(items) => Vec::from_iter(items.iter().map(|item| text(item, separator))).join(separator),
                _ => value.to_string(),
            }
        }
        let are_names =
            |flag| Control::of_flag(flag, Group::Picked).is_some_and(|control| matches!(control.kind, Kind::Names));
        Self(
            flags
                .iter()
                .map(|(flag, value)| (flag.clone(), text(value, if are_names(flag) { "," } else { SEPARATOR })))
                .collect(),
        )
    }
}

/// Its name in a request.
fn field_of(flag: &str) -> String {
    match flag {
        "data-format" => "format".to_owned(),
        "prompt-field" => "prompt_fields".to_owned(),
        _ => flag.replace('-', "_"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Args;

    /// Otherwise a run that was opened would lose that setting.
    #[test]
    fn every_option_of_a_run_has_a_control() {
        let command = crate::TrainOptions::augment_args(clap::Command::new("train"));
        let request = json!(Request::default());
        let fields =
            ["model_options", "data_options"].into_iter().flat_map(|group| request[group].as_object().unwrap().keys());
        let fields = fields.map(String::as_str).chain(command.get_arguments().map(|flag| flag.get_id().as_str()));
        let has_control =
            |field: &str| super::super::controls::CONTROLS.iter().any(|control| field_of(control.flag) == field);
        assert_eq!(Vec::from_iter(fields.filter(|field| !has_control(field))), ["settled"]);
    }
}
