//! `train --config`: settings from a TOML file or an earlier run. They become flags, so that they mean what flags mean.

use crate::Result;
use crate::error::{ensure, error};
use crate::files::{folder_of, read_small_text};
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{Flags, StoredSettings};
use crate::formats::whereabouts;
use crate::progress::to_stderr;
use crate::train::TOKENIZER_KINDS;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The settings that may name a file to read.
const INPUTS: [&str; 5] = ["model", "base", "tokenizer", "data", "val-data"];
/// Flags that are no settings of a run.
const NO_SETTINGS: [&str; 4] = ["config", "resume", "overwrite", "help"];

/// The flags that any `--config` among `arguments` adds to them.
pub(super) fn flags_for(command: &Command, arguments: &[OsString]) -> Result<Vec<OsString>> {
    if !arguments.iter().any(|argument| argument.as_encoded_bytes().starts_with(b"--config")) {
        return Ok(Vec::new());
    }
    // What is required may be in the file, so errors are left to the real parse.
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(arguments) else {
        return Ok(Vec::new());
    };
    let Some(("train", given)) = matches.subcommand() else { return Ok(Vec::new()) };
    let Some(path) = given.get_one::<PathBuf>("config").filter(|_| !given.contains_id("resume")) else {
        return Ok(Vec::new());
    };
    let (train, run) = (command.find_subcommand("train").expect("it was matched"), run_at(path));
    let settings = run.as_ref().map_or_else(|| from_toml(path), from_run)?;
    let mut flags = Vec::new();
    for (name, value) in settings {
        flags.extend(flags_of(train, given, &name, &value).map_err(|error| error.within(path.display()))?);
    }
    Ok(flags)
}

/// The run that is at `path`, or whose `run.json` that is.
fn run_at(path: &Path) -> Option<RunFolder> {
    let own = Some(RunFolder::at(folder_of(path))).filter(|run| run.settings().file_name() == path.file_name());
    own.or_else(|| path.is_dir().then(|| RunFolder::at(path)))
}

fn from_run(run: &RunFolder) -> Result<Flags> {
    ensure!(run.is_run(), Usage, "--config takes a TOML file or a run, and {run} is not a run");
    let mut settings = StoredSettings::read(run)?.asked();
    relocate(&mut settings, |name| {
        let found = whereabouts::existing(name, &run.path);
        let mut others = whereabouts::guesses(&[name.into()], &run.path).into_iter().flatten();
        if let Some(other) = others.find(|other| found == name && !same_file::is_same_file(other, name).unwrap_or(true))
        {
            to_stderr(&format!("The run {run} names {name}, not {}; a flag can name that instead.", other.display()));
        }
        found
    });
    Ok(settings)
}

/// Tables are only headings. A relative path is taken from the file's own folder, if it leads anywhere from there.
fn from_toml(path: &Path) -> Result<Flags> {
    let document: serde_json::Map<String, Value> = toml::from_str(&read_small_text(path)?)
        .map_err(|cause| error!(Input, "{} is not TOML: {}", path.display(), cause.to_string().trim_end()))?;
    let entries = document.into_iter().flat_map(|entry| match entry {
        (_, Value::Object(table)) => Vec::from_iter(table),
        entry => vec![entry],
    });
    let mut settings = Flags::new();
    for (key, value) in entries {
        let name = key.trim_start_matches('-').replace('_', "-").to_lowercase();
        ensure!(settings.insert(name, value).is_none(), Input, "{} sets `{key}` twice", path.display());
    }
    let beside = |name: &str| path.parent().unwrap_or(path).join(name);
    relocate(&mut settings, |name| {
        Some(beside(name)).filter(|path| path.exists()).map_or(name.into(), |path| path.display().to_string())
    });
    if let Some(Value::String(out)) = settings.get_mut("out") {
        *out = beside(out).display().to_string();
    }
    Ok(settings)
}

fn relocate(settings: &mut Flags, find: impl Fn(&str) -> String) {
    for (name, value) in settings.iter_mut().filter(|(name, _)| INPUTS.contains(&name.as_str())) {
        let values = if let Value::Array(values) = value { &mut values[..] } else { std::slice::from_mut(value) };
        for value in values {
            let is_path = |text: &&str| name != "tokenizer" || !TOKENIZER_KINDS.contains(text);
            *value = value.as_str().filter(is_path).map_or(value.clone(), |text| find(text).into());
        }
    }
}

/// None, if the command line has that flag or one that conflicts with it.
fn flags_of(train: &Command, given: &ArgMatches, name: &str, value: &Value) -> Result<Vec<OsString>> {
    let flag = train.get_arguments().find(|flag| flag.get_long() == Some(name) && !NO_SETTINGS.contains(&name));
    let flag = flag
        .ok_or_else(|| error!(Usage, "`{name}` is not a setting; the keys are the flags of `tilegrad train --help`"))?;
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(error!(Usage, "`{name}` is not a text, a finite number or a list of those")),
    };
    let texts = match (flag.get_action(), value) {
        (ArgAction::SetTrue, Value::Bool(is_set)) => Vec::from_iter(is_set.then(|| format!("--{name}"))),
        (ArgAction::SetTrue, _) => return Err(error!(Usage, "`{name}` must be true or false")),
        (ArgAction::Append, Value::Array(values)) => {
            values.iter().map(|value| Ok(format!("--{name}={}", text(value)?))).collect::<Result<_>>()?
        }
        (_, Value::Array(_)) => return Err(error!(Usage, "`{name}` takes one value, not a list")),
        // A default says nothing, but as a flag it could conflict with another.
        _ if flag.get_default_values() == [text(value)?.as_str()] => Vec::new(),
        _ => vec![format!("--{name}={}", text(value)?)],
    };
    if let Err(problem) = train.clone().no_binary_name(true).try_get_matches_from(&texts)
        && matches!(problem.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation)
    {
        let problem = problem.to_string();
        return Err(error!(
            Usage,
            "{}",
            problem.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ")
        ));
    }
    let is_given = |flag: &&Arg| super::flags::is_given(given, flag.get_id().as_str());
    let excludes = |a: &Arg, b: &Arg| train.get_arg_conflicts_with(a).contains(&b);
    let is_overridden = train
        .get_arguments()
        .filter(is_given)
        .any(|other| other == flag || excludes(other, flag) || excludes(flag, other));
    Ok(if is_overridden { Vec::new() } else { texts.into_iter().map(OsString::from).collect() })
}
