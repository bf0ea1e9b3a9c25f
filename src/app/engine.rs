//! Does what the interface asks, on a thread of its own or in a Web Worker. Its owner hands it commands, and calls
//! `tick` while it has work.

use super::library::Library;
use super::protocol::{Activity, Choice, Command, Prompt, Report, Setup};
use crate::bench::ladder;
use crate::bench::phases::TimedTrainer;
use crate::error::error;
use crate::model::Cost;
use crate::train::Host;
use crate::{Device, DeviceKind, DeviceOptions, Event, GenerateOptions, Message, Progress, Result, Trainer, Update};
use std::sync::Arc;
use web_time::Instant;

/// Steps that each engine takes in a comparison.
const COMPARED_STEPS: u64 = 20;

pub type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

pub struct Engine {
    pub(super) report: Reporter,
    pub(super) library: Library,
    device: Option<(Choice, Device)>,
    pub(super) session: Option<Session>,
    comparison: Option<Comparison>,
}

/// The run in the window.
pub(super) struct Session {
    pub timed: TimedTrainer,
    /// `None` for a trainer that a program handed over.
    pub setup: Option<Setup>,
    /// Every event so far, as `metrics.jsonl` has them.
    pub history: String,
    pub activity: Activity,
    /// In a browser: when to take the next snapshot.
    pub snapshot_due: Instant,
}

struct Comparison {
    setup: Setup,
    devices: Vec<Device>,
    turn: usize,
    trainer: Option<TimedTrainer>,
}

impl Engine {
    pub fn new(report: Reporter) -> Self {
        Self { report, library: Library::default(), device: None, session: None, comparison: None }
    }

    fn progress(&self) -> Progress {
        let report = self.report.clone();
        Progress::new(move |update| match update {
            // The estimate names the device, so there is no need to say why it was chosen.
            Update::Notice(text) if text.starts_with("Using the ") => {}
            Update::Notice(text) => report(Report::Notice { text: text.to_owned() }),
            Update::Task { name, done, total, .. } => report(Report::Task { name: name.to_owned(), done, total }),
        })
    }

    fn device_options(&self, choice: Choice) -> DeviceOptions {
        let kind = match choice {
            Choice::Auto => DeviceKind::Auto,
            Choice::Cpu => DeviceKind::Cpu,
            Choice::Gpu => DeviceKind::Gpu,
        };
        DeviceOptions { kind, progress: self.progress(), ..DeviceOptions::default() }
    }

    pub(super) async fn host(&mut self, choice: Choice) -> Result<Host> {
        let device = match self.device.take().filter(|(open, _)| *open == choice) {
            Some((_, device)) => device,
            None => Device::open(&self.device_options(choice)).await?,
        };
        self.device = Some((choice, device.clone()));
        Ok(Host::alone(device, self.progress()))
    }

    fn activity(&self) -> Activity {
        if self.comparison.is_some() {
            Activity::Comparing
        } else {
            self.session.as_ref().map_or(Activity::Idle, |session| session.activity)
        }
    }

    fn announce(&self, activity: Activity) {
        (self.report)(Report::Activity { activity });
    }

    /// Takes a trainer as the run in the window.
    pub(super) fn adopt(&mut self, trainer: Trainer, setup: Option<Setup>) -> &mut Session {
        (self.report)(Report::Began { setup: setup.clone() });
        self.announce(Activity::Training);
        self.session.insert(Session {
            timed: TimedTrainer::new(trainer),
            setup,
            history: String::new(),
            activity: Activity::Training,
            snapshot_due: Instant::now(),
        })
    }

    pub async fn handle(&mut self, command: Command) {
        let result = self.obey(command).await;
        self.settle(result);
    }

    /// Does the next piece of work, and says whether there is more.
    pub async fn tick(&mut self) -> bool {
        let before = self.activity();
        let result = match before {
            Activity::Comparing => self.compare().await,
            Activity::Training => self.train().await,
            _ => return false,
        };
        if result.is_err() || self.activity() != before {
            self.settle(result);
        }
        true
    }

    fn settle(&self, result: Result<()>) {
        result.unwrap_or_else(|error| (self.report)(Report::Error { text: error.to_string() }));
        self.announce(self.activity());
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Estimate { setup } => {
                let result = self.host(setup.device).await.and_then(|host| self.library.estimate(&setup, host));
                (self.report)(Report::Estimate { setup, result: result.map_err(|error| error.to_string()) });
            }
            Command::Start { setup } => {
                self.announce(Activity::Preparing);
                let (host, _) = (self.host(setup.device).await?, self.session.take());
                self.adopt(self.library.start(self.library.request(&setup), host, None)?, Some(setup));
            }
            Command::Stop if self.comparison.is_some() => self.comparison = None,
            Command::Pause | Command::Resume | Command::Stop => {
                let Some(session) = self.session.as_mut().filter(|session| session.activity != Activity::Idle) else {
                    return Ok(());
                };
                session.activity =
                    if matches!(command, Command::Pause) { Activity::Paused } else { Activity::Training };
                match command {
                    Command::Pause => self.snapshot().await?,
                    Command::Stop => session.timed.trainer.stop(),
                    _ => {}
                }
            }
            Command::Save { folder } => self.save(&folder).await?,
            Command::Download => self.download().await?,
            Command::Restore { bytes } => self.restore(bytes).await?,
            Command::Generate { prompt, setup } => self.generate(prompt, &setup).await?,
            Command::Compare { setup } => {
                self.announce(Activity::Preparing);
                let mut devices = tilegrad_native::Kernel::available()
                    .iter()
                    .map(|&kernel| Device::with_cpu_kernel(kernel, None))
                    .collect::<Result<Vec<_>>>()?;
                devices.extend(Device::gpu_with_each(&["naive", "tiled"], &self.device_options(setup.device)).await?);
                self.comparison = Some(Comparison {
                    setup: Setup { steps: COMPARED_STEPS, ..setup },
                    devices,
                    turn: 0,
                    trainer: None,
                });
            }
            Command::Failed { text } => return Err(error!(Io, "{text}")),
            Command::Text { name, bytes } => self.library.text = Some((name, bytes)),
            Command::Model { name, files, bytes } => self.library.add_model(name, files, bytes)?,
        }
        Ok(())
    }

    async fn train(&mut self) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        session.activity = Activity::Idle; // it stays so after an error
        let Some((event, phases)) = session.timed.next_event().await? else { return Ok(()) };
        let is_done = matches!(event, Event::Done { .. });
        session.activity = if is_done { Activity::Idle } else { Activity::Training };
        session.history += &format!("{}\n", serde_json::json!(event));
        let is_due = is_done || (matches!(event, Event::Step { .. }) && Instant::now() > session.snapshot_due);
        (self.report)(Report::Event { event, phases, engine: None });
        if is_due { self.snapshot().await } else { Ok(()) }
    }

    /// One event of the engine whose turn it is; after the last engine, the ladder.
    async fn compare(&mut self) -> Result<()> {
        let Some(mut comparison) = self.comparison.take() else { return Ok(()) };
        let Some(device) = comparison.devices.get(comparison.turn).cloned() else {
            let (cpus, gpus) =
                comparison.devices.split_at(comparison.devices.partition_point(|device| device.cpu.is_some()));
            let report = |rung| {
                (self.report)(Report::Rung { rung });
                Ok(())
            };
            return ladder::climb(&cpus[cpus.len() - 1], gpus, 0.2, report).await;
        };
        let mut trainer = match comparison.trainer.take() {
            Some(trainer) => trainer,
            None => {
                let mut request = self.library.request(&comparison.setup);
                (request.options.val_fraction, request.options.sample_every) = (0.0, Some(0));
                TimedTrainer::new(self.library.start(request, Host::alone(device, self.progress()), None)?)
            }
        };
        match trainer.next_event().await? {
            Some((event, phases)) => {
                (self.report)(Report::Event { event, phases, engine: Some(comparison.turn) });
                comparison.trainer = Some(trainer);
            }
            None => comparison.turn += 1,
        }
        self.comparison = Some(comparison);
        Ok(())
    }

    async fn generate(&mut self, prompt: Prompt, setup: &Setup) -> Result<()> {
        self.announce(Activity::Generating);
        let saved = match &prompt.model {
            Some(name) => {
                let host = self.host(setup.device).await?;
                let request = self.library.request(&Setup { model: name.clone(), lora_rank: 0, ..setup.clone() });
                Some(
                    self.library
                        .find_model(&request, &host.progress)?
                        .build_for(&host.device, Cost::of_token_decoded)?,
                )
            }
            None => None,
        };
        let model = saved.as_ref().or(self.session.as_ref().map(|session| session.timed.trainer.model()));
        let model = model
            .ok_or_else(|| error!(Usage, "no model has been trained yet; start a run, or choose a saved model"))?;
        let Prompt { max_tokens, temperature, top_k, top_p, seed, .. } = prompt;
        let options = GenerateOptions { max_tokens, temperature, top_k, top_p, seed, ..GenerateOptions::default() };
        let mut generator = match prompt.as_chat {
            true => model.chat(&[Message::new("user", &prompt.text)], &options)?,
            false => model.generate(&prompt.text, &options)?,
        };
        while let Some(piece) = generator.next_text().await? {
            (self.report)(Report::Text { piece });
        }
        Ok(())
    }
}
