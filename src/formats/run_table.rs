//! Runs side by side, as `tilegrad runs` and the window list them.

use super::run_folder::RunFolder;
use super::run_record::{Flags, History, StoredSettings};
use super::whereabouts::public_name;
use crate::Result;
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::Path;

const WIDEST_CELL: usize = 40;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Row {
    pub run: String,
    /// `finished`, `stopped early` or `unfinished`.
    state: String,
    step: u64,
    steps: Option<u64>,
    /// Spent in steps.
    seconds: f64,
    train_loss: Option<f64>,
    loss_before: Option<f64>,
    best_loss: Option<f64>,
    best_step: Option<u64>,
    last_loss: Option<f64>,
    overfitted: bool,
    /// All of them, and those that the table shows.
    settings: Flags,
    differing: Flags,
    /// The names of those that were not left to the plan.
    #[serde(skip)]
    pub asked: Vec<String>,
}

impl Row {
    /// The headings of [`Row::results`].
    pub const RESULTS: [&str; 8] = ["step", "train", "before", "best", "at", "last", "time", "state"];

    pub fn read(folder: &RunFolder) -> Result<Self> {
        let name = folder.path.strip_prefix(".").ok().filter(|path| *path != Path::new("")).unwrap_or(&folder.path);
        Ok(Self::of(name.display().to_string(), &StoredSettings::read(folder)?, &History::read(folder)))
    }

    pub fn of(run: String, stored: &StoredSettings, history: &History) -> Self {
        let &History { ref validations, step, loss, seconds, stopped_early } = history;
        let (mut settings, asked) = (stored.settled(), stored.asked());
        settings.extend(asked.get_key_value("epochs").map(|(name, epochs)| (name.clone(), epochs.clone())));
        let steps = settings.get("steps").and_then(Value::as_u64);
        let state = match stopped_early {
            _ if Some(step) == steps => "finished",
            true => "stopped early",
            false => "unfinished",
        };
        Self {
            run,
            state: state.to_owned(),
            step,
            steps,
            seconds,
            train_loss: loss,
            loss_before: validations.at(0),
            best_loss: validations.best().map(|best| best.loss),
            best_step: validations.best().map(|best| best.step),
            last_loss: validations.last().map(|last| last.loss),
            overfitted: validations.show_overfitting(),
            settings,
            differing: Flags::new(),
            asked: asked.into_keys().collect(),
        }
    }

    pub fn results(&self) -> [String; 8] {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
        let loss = |loss: Option<f64>| or_dash(loss.map(|loss| format!("{loss:.4}")));
        [
            self.steps
                .filter(|&steps| steps != self.step)
                .map_or(self.step.to_string(), |steps| format!("{}/{steps}", self.step)),
            loss(self.train_loss),
            loss(self.loss_before),
            loss(self.best_loss),
            or_dash(self.best_step.map(|step| step.to_string())),
            loss(self.last_loss),
            format!("{:.0} s", self.seconds),
            format!("{}{}", self.state, if self.overfitted { ", overfitted" } else { "" }),
        ]
    }
}

/// Those at most `depth` folders down, in order of name. Hidden folders are passed over.
pub(crate) fn runs_in(folder: &Path, depth: usize) -> Vec<RunFolder> {
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || (entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    let walk = walkdir::WalkDir::new(folder).max_depth(depth).sort_by_file_name().into_iter().filter_entry(is_searched);
    walk.flatten().map(|entry| RunFolder::at(entry.path())).filter(RunFolder::is_run).collect()
}

/// Finds the settings in which the runs differ, and returns their names.
pub(crate) fn compare(rows: &mut [Row]) -> BTreeSet<String> {
    // What the plan filled in follows from what was asked for, and would only repeat it.
    let differs = |name: &&String| rows.iter().any(|row| row.settings.get(*name) != rows[0].settings.get(*name));
    let names: BTreeSet<_> = rows.iter().flat_map(|row| &row.asked).filter(differs).cloned().collect();
    for row in rows {
        row.differing = names.iter().map(|name| (name.clone(), row.settings.get(name).cloned().into())).collect();
    }
    names
}

/// A setting of each run. Paths are shown by their last parts, unless that would make two look alike.
pub(crate) fn cells(name: &str, rows: &[Row]) -> Vec<String> {
    fn text(value: &Value, shorten: bool) -> String {
        match value {
            Value::Null => "-".to_owned(),
            Value::String(path) if shorten => public_name(path),
            Value::String(text) => text.clone(),
            Value::Array(items) => Vec::from_iter(items.iter().map(|item| text(item, shorten))).join(","),
            _ => value.to_string(),
        }
    }
    let cells = |shorten| rows.iter().map(move |row| text(row.settings.get(name).unwrap_or(&Value::Null), shorten));
    let shorten = name != "system" && BTreeSet::from_iter(cells(true)).len() == BTreeSet::from_iter(cells(false)).len();
    let narrow = |cell: String| match cell.char_indices().nth_back(WIDEST_CELL - 1) {
        Some((start, _)) if start > 0 => format!("…{}", &cell[start..]),
        _ => cell,
    };
    cells(shorten).map(narrow).collect()
}
