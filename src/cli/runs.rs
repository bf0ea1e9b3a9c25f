//! `tilegrad runs`.

use super::Out;
use crate::Result;
use crate::error::{IoContext, ensure};
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{Flags, History, StoredSettings};
use crate::formats::whereabouts::public_name;
use crate::progress::to_stderr;
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// How many folders down runs are looked for.
const DEPTH: usize = 4;
const WIDEST_CELL: usize = 40;

#[derive(clap::Args)]
pub(super) struct Runs {
    /// Runs, or folders that have runs up to four levels down
    #[arg(value_name = "DIR", default_value = ".")]
    folders: Vec<PathBuf>,
}

#[derive(serde::Serialize)]
struct Row {
    run: String,
    /// `finished`, `stopped early` or `unfinished`.
    state: &'static str,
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
    #[serde(skip)]
    asked: Flags,
}

impl Row {
    fn of(folder: &RunFolder) -> Result<Self> {
        let (stored, History { validations, step, loss, seconds, stopped_early }) =
            (StoredSettings::read(folder)?, History::read(folder));
        let (mut settings, asked) = (stored.settled(), stored.asked());
        settings.extend(asked.get_key_value("epochs").map(|(name, epochs)| (name.clone(), epochs.clone())));
        let steps = settings.get("steps").and_then(Value::as_u64);
        Ok(Self {
            run: folder
                .path
                .strip_prefix(".")
                .ok()
                .filter(|path| *path != Path::new(""))
                .unwrap_or(&folder.path)
                .display()
                .to_string(),
            state: match stopped_early {
                _ if Some(step) == steps => "finished",
                true => "stopped early",
                false => "unfinished",
            },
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
            asked,
        })
    }

    fn results(&self) -> [String; 8] {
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

impl Runs {
    pub fn run(self, out: Out) -> Result<()> {
        let mut rows = Vec::new();
        for folder in &self.folders {
            ensure!(
                folder.metadata().or_cannot("read", folder)?.is_dir(),
                Input,
                "{} is not a folder",
                folder.display()
            );
            for run in runs_in(folder) {
                match Row::of(&run) {
                    Ok(row) => rows.push(row),
                    Err(problem) => to_stderr(&format!("Skipping {run}: {problem}.")),
                }
            }
        }
        if rows.is_empty() {
            to_stderr("There are no runs here; `tilegrad train --out RUN` makes one.");
            return Ok(());
        }
        // What the plan filled in follows from what was asked for, and would only repeat it.
        let differs = |name: &&String| rows.iter().any(|row| row.settings.get(*name) != rows[0].settings.get(*name));
        let names: BTreeSet<_> = rows.iter().flat_map(|row| row.asked.keys()).filter(differs).cloned().collect();
        for row in &mut rows {
            row.differing = names.iter().map(|name| (name.clone(), row.settings.get(name).cloned().into())).collect();
        }
        if out.json {
            return rows.iter().try_for_each(|row| out.result(row, ""));
        }
        let results = ["step", "train", "before", "best", "at", "last", "time", "state"];
        let mut columns = vec![column("run", rows.iter().map(|row| row.run.clone()))];
        columns.extend(names.iter().map(|name| settings_column(name, &rows)));
        columns.extend(
            results.iter().enumerate().map(|(at, name)| column(name, rows.iter().map(|row| row.results()[at].clone()))),
        );
        (0..=rows.len()).try_for_each(|line| {
            out.text(Vec::from_iter(columns.iter().map(|cells| &*cells[line])).join("  ").trim_end())
        })
    }
}

/// In order of name. Hidden folders are passed over.
fn runs_in(folder: &Path) -> Vec<RunFolder> {
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || (entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    let walk = walkdir::WalkDir::new(folder).max_depth(DEPTH).sort_by_file_name().into_iter().filter_entry(is_searched);
    walk.flatten().map(|entry| RunFolder::at(entry.path())).filter(RunFolder::is_run).collect()
}

/// Paths are shown by their last parts, unless that would make two look alike.
fn settings_column(name: &str, rows: &[Row]) -> Vec<String> {
    fn text(value: &Value, shorten: bool) -> String {
        match value {
            Value::Null => "-".to_owned(),
            Value::String(path) if shorten => public_name(path),
            Value::String(text) => text.clone(),
            Value::Array(items) => Vec::from_iter(items.iter().map(|item| text(item, shorten))).join(","),
            _ => value.to_string(),
        }
    }
    let cells = |shorten| rows.iter().map(move |row| text(&row.differing[name], shorten));
    let shorten = name != "system" && BTreeSet::from_iter(cells(true)).len() == BTreeSet::from_iter(cells(false)).len();
    let narrow = |cell: String| match cell.char_indices().nth_back(WIDEST_CELL - 1) {
        Some((start, _)) if start > 0 => format!("…{}", &cell[start..]),
        _ => cell,
    };
    column(name, cells(shorten).map(narrow))
}

/// The heading and the cells, each on one line and all of one width.
fn column(heading: &str, cells: impl Iterator<Item = String>) -> Vec<String> {
    let cells: Vec<_> =
        [heading.to_owned()].into_iter().chain(cells.map(|cell| cell.replace(['\n', '\t'], " "))).collect();
    let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
    cells.iter().map(|cell| format!("{cell:width$}")).collect()
}
