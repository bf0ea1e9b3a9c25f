//! Does what the interface asks, on a thread of its own or in a Web Worker.
//!
//! It takes a command from its `inbox` if its state allows that, and trains the `run` in hand when there is none. It has a
//! file for each job. Runs are kept in `folders` or, in a `browser`, `stored`.

mod benchmark;
mod browser;
mod downloads;
mod export;
mod files;
mod folders;
mod inbox;
mod judge;
mod preview;
mod run;
mod stored;
mod subject;
mod talk;

pub use browser::{Answer, Browser};
pub use inbox::Inbox;

use super::controls::Group;
use super::state::{Action, Phase, State};
use super::wording::for_people;
use super::{Command, Report, Setup};
use crate::error::error;
use crate::progress::yield_once;
use crate::{Device, DeviceKind, DeviceOptions, ErrorKind, Progress, Result, Trainer, Update};
use clap::ValueEnum;
use std::collections::BTreeSet;
use std::sync::Arc;

pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

pub struct Engine {
    inbox: Inbox,
    report: Reporter,
    browser: Option<Browser>,
    /// As the interface was last told.
    state: State,
    /// The one in the settings, and the last that was opened.
    wanted_device: DeviceKind,
    device: Option<(DeviceKind, Device)>,
    shelves: files::Shelves,
    studied: preview::Studied,
    run: Option<run::Run>,
    /// A model other than the live run's, and the conversation with whichever was last spoken to.
    loaded: Option<subject::Loaded>,
    conversation: Option<talk::Conversation>,
    /// The runs in the table, on a desktop, and those whose events a thread is sending.
    listed: Vec<String>,
    followed: BTreeSet<String>,
}

impl Engine {
    pub fn new(inbox: Inbox, report: Reporter, browser: Option<Browser>) -> Self {
        Self {
            inbox,
            report,
            browser,
            state: State::default(),
            wanted_device: DeviceKind::Auto,
            device: None,
            shelves: Default::default(),
            studied: Default::default(),
            run: None,
            loaded: None,
            conversation: None,
            listed: Vec::new(),
            followed: BTreeSet::new(),
        }
    }

    /// Until the inbox is closed. It takes over `trainer`, if there is one.
    pub async fn serve(mut self, trainer: Option<Trainer>) {
        trainer.into_iter().for_each(|trainer| self.adopt(trainer, None, String::new()));
        while !self.inbox.is_closed() {
            self.announce(self.state.taken, None);
            match self.inbox.take() {
                Some(command) => self.take_up(command).await,
                None if self.state.phase() == Some(Phase::Training) => {
                    let result = self.train().await;
                    self.tell_of(result, Group::Training);
                    yield_once().await;
                }
                None => self.inbox.wait().await,
            }
        }
    }

    fn announce(&mut self, taken: u64, job: Option<Action>) {
        let state = State { taken, job, run: self.run.as_ref().map(run::Run::state) };
        if state != self.state {
            self.state = state.clone();
            (self.report)(Report::State(state));
        }
    }

    async fn take_up(&mut self, command: Command) {
        let action = command.action();
        if let Some(action) = action {
            // The state may have changed while the command was on its way.
            let is_allowed = self.state.allows(action);
            self.announce(self.state.taken + 1, is_allowed.then_some(action));
            if !is_allowed {
                if action == Action::Edit {
                    self.notice(
                        "the settings are locked while a run is under way; stop it, and then choose the file again",
                    );
                }
                return;
            }
        }
        let group = match action {
            Some(Action::Judge) => Group::Judging,
            Some(Action::Say) => Group::Talking,
            Some(Action::Export) => Group::Exporting,
            _ => Group::Training,
        };
        let result = self.obey(command).await;
        self.tell_of(result, group);
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Preview { setup, afresh } => self.preview(setup, afresh).await,
            Command::List { folders, depth } => self.list(&folders, depth).await,
            Command::Follow { run } => self.follow(run).await,
            Command::Add { role, names } => self.add(role, names).await,
            Command::Start { setup } => self.start(setup).await,
            Command::Pause => self.pause().await,
            Command::Resume { options } => self.resume(&options).await,
            Command::Stop => self.stop().await,
            Command::Save { folder } => self.save(folder).await,
            Command::Open { run } if self.browser.is_some() => self.open_stored(run).await,
            Command::Open { run } => self.open_folder(run).await,
            Command::Restore { run } => self.restore(run).await,
            Command::Delete { run } => self.delete(run).await,
            Command::Judge { subject, options } => self.judge(subject, &options).await,
            Command::Say { subject, setup, options, turns, as_chat } => {
                self.reply((subject, &setup), &options, &turns, as_chat).await
            }
            Command::Export { subject, format, options } => self.export(subject, format, &options).await,
            Command::Benchmark { setup } => self.benchmark(&setup).await,
            // The job has seen it, and has ended.
            Command::Cancel => Ok(()),
        }
    }

    fn tell_of(&self, result: Result<()>, group: Group) {
        // A download that is cancelled fails in its own words.
        let is_cancelled = self.inbox.has(|command| matches!(command, Command::Cancel));
        if let Err(error) = result
            && error.kind() != ErrorKind::Interrupted
            && !(is_cancelled && error.kind() == ErrorKind::Io && self.browser.is_some())
        {
            (self.report)(Report::Error { text: for_people(&error.to_string(), group) });
        }
    }

    fn notice(&self, text: &str) {
        (self.report)(Report::Notice { text: for_people(text, Group::Training) });
    }

    /// For a job or the run, which stops when the user says so.
    fn progress(&self) -> Progress {
        self.progress_of("")
    }

    /// The name of each task has this `prefix`.
    fn progress_of(&self, prefix: &'static str) -> Progress {
        let (report, inbox) = (self.report.clone(), self.inbox.clone());
        let progress = self.progress_with(prefix, move |text| report(Report::Notice { text }));
        progress.stopping_when(move || {
            inbox.has(|command| matches!(command, Command::Cancel | Command::Pause | Command::Stop))
        })
    }

    fn progress_with(&self, prefix: &'static str, take_notice: impl Fn(String) + Send + Sync + 'static) -> Progress {
        let report = self.report.clone();
        Progress::new(move |update| match update {
            // The plan names the device, so there is no need to say why it was chosen.
            Update::Notice(text) if text.starts_with("Using the ") => {}
            Update::Notice(text) => take_notice(for_people(text, Group::Training)),
            Update::Task { name, done, total, .. } => {
                report(Report::Task { name: format!("{prefix}{name}"), done, total })
            }
        })
    }

    fn want_device_of(&mut self, setup: &Setup) -> Result<()> {
        let name = Some(setup.get("device")).filter(|name| !name.is_empty()).unwrap_or("auto");
        self.wanted_device =
            DeviceKind::from_str(name, true).map_err(|_| error!(Usage, "--device is auto, cpu or gpu, not {name}"))?;
        Ok(())
    }

    fn device_options(&self) -> DeviceOptions {
        DeviceOptions { kind: self.wanted_device, progress: self.progress(), ..DeviceOptions::default() }
    }

    async fn device(&mut self) -> Result<Device> {
        let device = match self.device.take().filter(|(kind, _)| *kind == self.wanted_device) {
            Some((_, device)) => device,
            None => Device::open(&self.device_options()).await?,
        };
        self.device = Some((self.wanted_device, device.clone()));
        Ok(device)
    }
}
