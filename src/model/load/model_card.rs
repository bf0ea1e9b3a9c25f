//! The README.md of an exported folder, as the Hugging Face hub shows it. It names no path of this machine.

use super::companions::write_unless_users;
use super::presets::is_preset;
use crate::files::Destination;
use crate::formats::hub::repository_id;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{Flags, History};
use crate::formats::whereabouts::public_name;
use crate::progress::{json_line, printable};
use crate::{Model, Result};
use indicatif::HumanCount;
use serde_json::Value;
use std::path::{Path, PathBuf};

/// Settings that say how a run was watched or fitted into memory, not what it learned.
const INCIDENTAL: [&str; 5] = ["eval-every", "sample-every", "save-every", "pass-tokens", "recompute"];

/// Any text as inline code, so that none of it is taken for Markdown or HTML.
fn code(text: &str) -> String {
    let text = printable(text).replace('\n', " ");
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0) + 1);
    let space = if fence.len() > 1 { " " } else { "" };
    format!("{fence}{space}{text}{space}{fence}")
}

fn without_folders(value: &Value) -> Value {
    match value {
        Value::String(path) => public_name(path).into(),
        Value::Array(paths) => paths.iter().map(without_folders).collect(),
        _ => value.clone(),
    }
}

fn settings_section(settings: &Flags) -> String {
    let lines = settings.iter().filter(|(name, _)| !INCIDENTAL.contains(&name.as_str()));
    let lines: String =
        lines.filter_map(|(name, value)| Some(format!("{name} = {}", json_line(value).ok()?))).collect();
    format!("## Settings\n\nThey are in the form that `tilegrad train --config` takes.\n\n```toml\n{lines}```\n")
}

fn results_section(run: &RunFolder, step: u64) -> String {
    let validations = History::read(run).validations;
    let lowest = validations.best().filter(|best| best.step != step);
    let rows = [
        ("Before training", 0, validations.at(0)),
        ("These weights", step, validations.at(step)),
        ("The run's lowest", lowest.map_or(0, |best| best.step), lowest.map(|best| best.loss)),
    ];
    let row = |(name, step, loss): (_, _, Option<f64>)| Some(format!("| {name} | {step} | {:.4} |\n", loss?));
    let (rows, unmeasured) = (String::from_iter(rows.into_iter().filter_map(row)), validations.at(step).is_none());
    let table = if rows.is_empty() { rows } else { format!("\n| | Step | Validation loss |\n|---|---|---|\n{rows}") };
    let remark =
        if unmeasured { format!("\nThese weights, from step {step}, were not validated.\n") } else { String::new() };
    format!("## Results\n{table}{remark}")
}

impl Model {
    /// Returns the card's path, and whether it was written there.
    pub(super) fn write_card(
        &self,
        to: &mut dyn Destination,
        folder: &Path,
        name: &str,
        of_adapters: bool,
    ) -> Result<(PathBuf, bool)> {
        let path = folder.join("README.md");
        let is_written = write_unless_users(to, &path, &self.card(name, of_adapters), ["<!-- ", " -->"])?;
        Ok((path, is_written))
    }

    fn card(&self, name: &str, of_adapters: bool) -> String {
        let (mut settings, lora) = (self.origin.settings(), self.parameters().lora.as_ref());
        let started_from = settings.get("model").and_then(Value::as_str);
        let base = lora.map(|lora| lora.base.as_str()).or(started_from);
        let base = base.or(self.origin.checkpoint.is_none().then_some(&self.origin.name)).map(str::to_owned);
        let base = base.filter(|base| !base.is_empty() && !is_preset(base));
        for name in ["model", "tokenizer", "data", "val-data"] {
            settings.entry(name.to_owned()).and_modify(|value| *value = without_folders(value));
        }

        let on_hub = base.as_deref().and_then(repository_id).map_or(String::new(), |id| format!("base_model: {id}\n"));
        let library = if of_adapters { "peft" } else { "transformers" };
        let kind = match lora {
            Some(lora) if of_adapters => format!("LoRA adapters of rank {}", lora.rank),
            Some(lora) => format!("A language model with LoRA adapters of rank {} merged in", lora.rank),
            None => format!("A language model of {} parameters", HumanCount(self.parameter_count())),
        };
        let base = base.map_or(String::new(), |base| format!(" Its base is {}.", code(&public_name(&base))));
        let names = settings.get("data").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
        let data = Some(crate::progress::listed(names.map(code))).filter(|names| !names.is_empty());
        let data = data.map_or(String::new(), |names| format!(" It was trained on {names}."));
        let mut sections = vec![
            format!("---\n{on_hub}library_name: {library}\npipeline_tag: text-generation\ntags:\n- tilegrad\n---\n"),
            format!("# {}\n\n{kind}, exported by tilegrad {}.{base}{data}\n", code(name), env!("CARGO_PKG_VERSION")),
        ];
        if let Some((run, step)) = &self.origin.checkpoint {
            sections.push(results_section(run, *step));
        }
        if self.origin.checkpoint.is_some() || !self.origin.unsaved.is_empty() {
            sections.push(settings_section(&settings));
        }
        sections.join("\n")
    }
}
