//! Runs in folders: saving one, opening one, going on with it, and following its events. The table of runs is here too.

use super::run::{Place, Run};
use super::subject::traits_of;
use super::{Engine, Inbox, Reporter};
use crate::Result;
use crate::app::Report;
use crate::app::controls::{Control, Group};
use crate::app::protocol::{Subject, Table};
use crate::app::state::Phase;
use crate::error::ensure;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{StoredSettings, state_in};
use crate::formats::run_table::{self, Row};
use crate::train::{Settings, StoredRun};
use serde_json::json;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

/// Between looks at a run that is followed.
const WAIT: Duration = Duration::from_millis(500);

impl Engine {
    /// From then on, the run keeps its checkpoints and metrics there.
    pub(super) async fn save(&mut self, folder: String) -> Result<()> {
        ensure!(!folder.trim().is_empty(), Usage, "name a folder for the run");
        let live = self.live_mut()?;
        live.timed.trainer.save_after(Path::new(&folder), &live.metrics).await?;
        let step = live.timed.trainer.steps_done();
        (self.report)(Report::Notice { text: format!("Step {step} is saved in {folder}.") });
        self.run_mut()?.name = Some(self.note_run(folder));
        self.list(&[], 0).await
    }

    /// Puts it in the table, and returns the name that it has there.
    fn note_run(&mut self, name: String) -> String {
        let known = self.listed.iter().find(|known| same_file::is_same_file(known, &name).unwrap_or(false));
        known.cloned().unwrap_or_else(|| self.listed.push_mut(name).clone())
    }

    /// It takes neither the run's lock nor any memory, so a terminal may be writing it.
    pub(super) async fn open_folder(&mut self, name: String) -> Result<()> {
        let folder = RunFolder::at(&name);
        let (stored, request) = (StoredSettings::read(&folder)?, Settings::read(&folder)?.request);
        let (name, step) = (self.note_run(name), state_in(&folder.latest()).map_or(0, |state| state.step));
        let (setup, place) = (self.setup_of(&stored), Place::Folder(request.into(), step));
        self.hold(Run { name: Some(name.clone()), setup, phase: Phase::Ended, traits: Default::default(), place });
        (self.report)(Report::Events { run: None, events: Vec::new(), afresh: true });
        // Where there is no model to read yet, whatever needs one says why.
        if let Ok(model) = self.find_saved(Subject::Latest, Default::default()) {
            self.run_mut()?.traits = traits_of(&model.architecture, model.tokenizer.as_ref());
        }
        self.follow(name).await
    }

    pub(super) async fn resume_folder(&mut self, until: u64) -> Result<()> {
        let (host, run) = (self.replacing_host(&self.progress()).await?, self.run_mut()?);
        let (name, folder, state) = (run.name.clone(), run.folder().expect("it is not in memory"), run.state());
        ensure!(until > state.step, Usage, "--until must be above the {} steps that the run has made", state.step);
        (self.loaded, self.conversation) = (None, None);
        let mut stored = StoredRun::open(&folder.path, host)?;
        stored.split_batch(None, None)?;
        stored.end_at(Some(until).filter(|&until| until != state.steps), None);
        let (model, planned) = stored.plan(None)?;
        planned.check_folder(&folder.path, false)?;
        let trainer = stored.resume(&model, planned)?;
        self.adopt(trainer, None, std::fs::read_to_string(folder.metrics()).unwrap_or_default());
        self.run_mut()?.name = name;
        Ok(())
    }

    pub(super) async fn list(&mut self, folders: &[String], depth: usize) -> Result<()> {
        for run in folders.iter().flat_map(|folder| run_table::runs_in(Path::new(folder), depth)) {
            self.note_run(
                run.path
                    .strip_prefix(".")
                    .ok()
                    .filter(|path| path.iter().next().is_some())
                    .unwrap_or(&run.path)
                    .display()
                    .to_string(),
            );
        }
        let read = |name: &String| {
            Row::read(&RunFolder::at(name)).ok().map(|mut row| {
                row.run.clone_from(name);
                row
            })
        };
        let mut rows = if self.browser.is_some() {
            self.stored_rows().await
        } else {
            self.listed.iter().filter_map(read).collect()
        };
        let mut names = Vec::from_iter(rows.iter().map(|row| Some(row.run.clone())));
        if let Some((run, live)) = self.run.as_ref().and_then(|run| Some((run, run.live()?))) {
            let row = Row::of(String::new(), &StoredSettings(json!(run.request())), &live.history);
            match names.iter().position(|name| *name == run.name) {
                Some(index) => rows[index] = row,
                None => (rows, names) = ([rows, vec![row]].concat(), [names, vec![run.name.clone()]].concat()),
            }
        }
        let mut flags = Vec::from(["model", "data"].map(str::to_owned));
        flags.extend(run_table::compare(&mut rows).into_iter().filter(|flag| flag != "model" && flag != "data"));
        let columns = Vec::from_iter(flags.iter().map(|flag| run_table::cells(flag, &rows)));
        let label = |flag: &String| {
            Control::of_flag(flag, Group::Picked).map_or(flag.clone(), |control| control.label.to_owned())
        };
        let results = ["Step", "Training", "Before", "Best", "At step", "Last", "Time", "State"].map(str::to_owned);
        let cells =
            |index: usize| columns.iter().map(|column| column[index].clone()).chain(rows[index].results()).collect();
        (self.report)(Report::Runs(Table {
            headings: flags.iter().map(label).chain(results).collect(),
            rows: names.into_iter().enumerate().map(|(index, name)| (name, cells(index))).collect(),
        }));
        Ok(())
    }

    pub(super) async fn follow(&mut self, run: String) -> Result<()> {
        if self.browser.is_some() {
            return self.send_stored_events(run).await;
        }
        if self.followed.insert(run.clone()) {
            let (inbox, report) = (self.inbox.clone(), self.report.clone());
            std::thread::spawn(move || {
                let path = RunFolder::at(&run).metrics();
                let failure = |cause| Report::Error { text: format!("Cannot read {}: {cause}.", path.display()) };
                send_events(&run, &path, &inbox, &report).unwrap_or_else(|cause| report(failure(cause)));
            });
        }
        Ok(())
    }
}

/// As they are written, until the window has gone.
fn send_events(run: &str, path: &Path, inbox: &Inbox, report: &Reporter) -> std::io::Result<()> {
    let (mut offset, mut last_line) = (0, Vec::new());
    while !inbox.is_closed() {
        let mut file = match std::fs::File::open(path) {
            Ok(file) => BufReader::new(file),
            // A run that is being replaced has none for a moment.
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                std::thread::sleep(WAIT);
                continue;
            }
            Err(cause) => return Err(cause),
        };
        // Resuming cuts the file back to its checkpoint.
        let mut there = vec![0; last_line.len()];
        let afresh =
            file.seek(SeekFrom::Start(offset - there.len() as u64)).and_then(|_| file.read_exact(&mut there)).is_err()
                || there != last_line;
        if afresh {
            (offset, last_line) = (file.seek(SeekFrom::Start(0))?, Vec::new());
        }
        let (mut events, mut line) = (Vec::new(), Vec::new());
        while events.len() < 20_000 && file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            events.extend(serde_json::from_slice(&line).ok());
            offset += line.len() as u64;
            last_line = std::mem::take(&mut line);
        }
        drop(file); // Windows may not replace a file that is open
        match events.is_empty() && !afresh {
            true => std::thread::sleep(WAIT),
            false => report(Report::Events { run: Some(run.to_owned()), events, afresh }),
        }
    }
    Ok(())
}
