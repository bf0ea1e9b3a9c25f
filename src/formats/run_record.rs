//! What a run's files say of it, for those who only read: its settings as flags, and its results.

use super::checkpoint::{State, claimed_state};
use super::run_folder::RunFolder;
use super::tensor_file::TensorFile;
use crate::Result;
use crate::error::ensure;
use crate::files::read_json;
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::BufRead;
use std::path::Path;

/// Of `run.json`. Version 1 read data by other rules. A run of that version keeps them, and so keeps its number.
pub(crate) const VERSION: u64 = 3;
/// A rise from the best validation loss is taken for overfitting if it is at least this share of it, and this much.
const OVERFIT: [f64; 2] = [0.02, 0.01];

/// Settings by the names of their flags. What is unset, off or empty is left out.
pub(crate) type Flags = BTreeMap<String, Value>;

#[derive(Clone, Copy, serde::Deserialize)]
pub(crate) struct Validation {
    pub step: u64,
    pub loss: f64,
    pub tokens: u64,
}

/// A run's validations in order. Losses on other tokens cannot be compared, so only the latest kind is kept.
#[derive(Clone, Default)]
pub(crate) struct Validations(Vec<Validation>);

impl Validations {
    pub fn push(&mut self, new: Validation) {
        self.0.retain(|old| old.tokens == new.tokens && old.step < new.step);
        self.0.push(new);
    }

    pub fn at(&self, step: u64) -> Option<f64> {
        self.0.iter().find(|validation| validation.step == step).map(|validation| validation.loss)
    }

    /// The first of the lowest, after any training.
    pub fn best(&self) -> Option<Validation> {
        self.0.iter().filter(|validation| validation.step > 0).min_by(|a, b| a.loss.total_cmp(&b.loss)).copied()
    }

    pub fn last(&self) -> Option<Validation> {
        self.0.last().filter(|validation| validation.step > 0).copied()
    }

    /// How many in a row have brought no new lowest loss.
    pub fn without_gain(&self) -> u64 {
        let lowest = (0..self.0.len()).min_by(|&a, &b| self.0[a].loss.total_cmp(&self.0[b].loss));
        lowest.map_or(0, |lowest| (self.0.len() - 1 - lowest) as u64)
    }

    /// Whether the last loss is clearly above the lowest, that before training included.
    pub fn show_overfitting(&self) -> bool {
        let lowest = self.0.iter().map(|validation| validation.loss).fold(f64::INFINITY, f64::min);
        self.last().is_some_and(|last| last.loss - lowest >= (OVERFIT[0] * lowest).max(OVERFIT[1]))
    }
}

/// What the metrics tell.
#[derive(Default)]
pub(crate) struct History {
    pub validations: Validations,
    /// The last step, its training loss, and the time that all the steps took.
    pub step: u64,
    pub loss: Option<f64>,
    pub seconds: f64,
    pub stopped_early: bool,
}

impl History {
    /// What cannot be read counts for nothing.
    pub fn read(folder: &RunFolder) -> Self {
        let lines =
            std::fs::File::open(folder.metrics()).into_iter().flat_map(|file| std::io::BufReader::new(file).lines());
        let mut history = Self::default();
        lines.map_while(std::io::Result::ok).for_each(|line| history.add(&line));
        history
    }

    /// Takes in a line of the metrics.
    pub fn add(&mut self, line: &str) {
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        match event["event"].as_str() {
            Some("step") => {
                (self.step, self.loss) = (event["step"].as_u64().unwrap_or(0), event["loss"].as_f64());
                self.seconds += event["step_ms"].as_f64().unwrap_or(0.0) / 1e3;
                self.stopped_early = false;
            }
            Some("eval") => serde_json::from_value(event).into_iter().for_each(|new| self.validations.push(new)),
            Some("done") => self.stopped_early = event["stopped_early"] == true,
            _ => {}
        }
    }
}

/// The state that a checkpoint's header claims.
pub(crate) fn state_in(checkpoint: &Path) -> Option<State> {
    claimed_state(&TensorFile::open(checkpoint).ok()?)
}

/// The contents of `run.json`.
pub(crate) struct StoredSettings(pub Value);

impl StoredSettings {
    pub fn read(folder: &RunFolder) -> Result<Self> {
        Self::checked(read_json(&folder.settings())?, &folder.settings())
    }

    /// `path` is where they are from.
    pub fn checked(settings: Value, path: &Path) -> Result<Self> {
        let version = settings["version"].as_u64().unwrap_or(VERSION);
        ensure!(version <= VERSION, Input, "{} is of version {version}, which needs a newer tilegrad", path.display());
        Ok(Self(settings))
    }

    /// As the plan settled them.
    pub fn settled(&self) -> Flags {
        self.flags(&self.0["options"])
    }

    /// Without what was left to the plan. Before version 3 that was not stored, and these are the settled ones.
    pub fn asked(&self) -> Flags {
        let mut flags =
            self.flags(Some(&self.0["asked"]).filter(|asked| asked.is_object()).unwrap_or(&self.0["options"]));
        // The usual least rate follows the peak, except in the recipe of `quick`.
        let follows = flags.contains_key("schedule") && self.0["model"] != "quick";
        let usual = flags.get("lr").and_then(Value::as_f64).map(|peak| peak / 10.0).filter(|_| follows);
        flags.retain(|name, rate| name != "min-lr" || rate.as_f64() != usual);
        // A folder's own validation files were found, not asked for.
        let is_data = |path: &Value| self.0["data"].as_array().is_some_and(|data| data.contains(path));
        flags.retain(|name, paths| {
            name != "val-data" || !paths.as_array().is_some_and(|paths| paths.iter().all(is_data))
        });
        flags
    }

    fn flags(&self, options: &Value) -> Flags {
        let top = ["model", "tokenizer", "vocab_size", "data", "val_data"].map(|name| (name, &self.0[name]));
        // The seed of the last is the one that counts.
        let groups = [&self.0["model_options"], &self.0["data_options"], options];
        let grouped =
            groups.into_iter().filter_map(Value::as_object).flatten().map(|(name, value)| (name.as_str(), value));
        let is_set = |value: &Value| match value {
            Value::Null | Value::Bool(false) | Value::Object(_) => false,
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        let flag = |name: &str| match name {
            "format" => "data-format".to_owned(),
            "prompt_fields" => "prompt-field".to_owned(),
            _ => name.replace('_', "-"),
        };
        let set =
            top.into_iter().chain(grouped).filter(|&(name, value)| is_set(value) && (name != "model" || value != ""));
        set.map(|(name, value)| (flag(name), value.clone())).collect()
    }
}
