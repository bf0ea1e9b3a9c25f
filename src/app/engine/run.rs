//! The run in hand: starting it, training it, and pausing, stopping and resuming it.

use super::Engine;
use super::preview::{beside_a_run, settled};
use super::subject::traits_of;
use crate::app::controls::Group;
use crate::app::state::{Phase, RunState, Traits};
use crate::app::{Report, Setup};
use crate::bench::phases::TimedTrainer;
use crate::error::error;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{History, StoredSettings};
use crate::train::{Host, Piece, Planned, Request};
use crate::{Event, Result, Trainer};
use serde_json::json;
use web_time::Instant;

pub(super) struct Run {
    /// Its folder, or its name in a browser's storage.
    pub name: Option<String>,
    /// As it was asked for.
    pub setup: Setup,
    pub phase: Phase,
    pub traits: Traits,
    pub place: Place,
}

pub(super) enum Place {
    Memory(Box<Live>),
    /// With its settled request, and the step of its latest checkpoint when it was opened.
    Folder(Box<Request>, u64),
}

pub(super) struct Live {
    pub timed: TimedTrainer,
    /// Every event so far, as `metrics.jsonl` has them, and what they tell.
    pub metrics: String,
    pub history: History,
    /// When it last worked.
    idle_since: Instant,
    /// In a browser.
    pub storing: super::stored::Storing,
}

impl Run {
    pub fn live(&self) -> Option<&Live> {
        if let Place::Memory(live) = &self.place { Some(live) } else { None }
    }

    pub fn live_mut(&mut self) -> Option<&mut Live> {
        if let Place::Memory(live) = &mut self.place { Some(live) } else { None }
    }

    pub fn request(&self) -> &Request {
        match &self.place {
            Place::Memory(live) => live.timed.trainer.request(),
            Place::Folder(request, _) => request,
        }
    }

    pub fn folder(&self) -> Option<RunFolder> {
        match &self.place {
            Place::Memory(live) => live.timed.trainer.folder().map(RunFolder::at),
            Place::Folder(..) => self.name.as_ref().map(RunFolder::at),
        }
    }

    pub fn state(&self) -> RunState {
        let (step, steps, is_unsaved) = match &self.place {
            Place::Memory(live) => {
                let (trainer, step) = (&live.timed.trainer, live.timed.trainer.steps_done());
                let is_unsaved =
                    if trainer.folder().is_some() { trainer.is_unsaved() } else { step > live.storing.kept_step() };
                (step, trainer.plan().steps, is_unsaved)
            }
            Place::Folder(request, step) => (*step, request.options.steps.unwrap_or(*step), false),
        };
        RunState {
            name: self.name.clone(),
            phase: self.phase,
            step,
            steps,
            is_live: self.live().is_some(),
            is_unsaved,
            has_best: self.folder().is_some_and(|folder| folder.best().is_file()),
            traits: self.traits.clone(),
        }
    }
}

pub(super) fn events_in(metrics: &str) -> Vec<Event> {
    metrics.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

pub(super) fn history_of(metrics: &str) -> History {
    let mut history = History::default();
    metrics.lines().for_each(|line| history.add(line));
    history
}

impl Engine {
    pub(super) fn trainer(&self) -> Option<&Trainer> {
        Some(&self.run.as_ref()?.live()?.timed.trainer)
    }

    pub(super) fn run_mut(&mut self) -> Result<&mut Run> {
        self.run.as_mut().ok_or_else(|| error!(Usage, "there is no run yet; start one, or open one under Runs"))
    }

    pub(super) fn live_mut(&mut self) -> Result<&mut Live> {
        self.run_mut()?.live_mut().ok_or_else(|| error!(Usage, "the run is not in memory; resume it first"))
    }

    /// Takes a trainer as the run in hand. `metrics` are the lines of any events that it has had.
    pub(super) fn adopt(&mut self, mut trainer: Trainer, setup: Option<Setup>, metrics: String) {
        trainer.report_to(self.progress());
        let model = trainer.model();
        let (traits, name) = (
            traits_of(&model.architecture, model.tokenizer.as_ref()),
            trainer.folder().map(|path| path.display().to_string()),
        );
        let setup = setup.unwrap_or_else(|| self.setup_of(&StoredSettings(json!(trainer.request()))));
        let mut events = events_in(&metrics);
        events.push(Event::Plan(trainer.plan().clone()));
        (self.report)(Report::Events { run: None, events, afresh: true });
        let (history, idle_since, storing) = (history_of(&metrics), Instant::now(), Default::default());
        let live = Live { timed: TimedTrainer::new(trainer), metrics, history, idle_since, storing };
        self.hold(Run { name, setup, phase: Phase::Training, traits, place: Place::Memory(live.into()) });
    }

    pub(super) fn hold(&mut self, run: Run) {
        (self.run, self.loaded, self.conversation) = (Some(run), None, None);
        self.show_settings();
    }

    /// Of a stored run, on the device that is wanted now.
    pub(super) fn setup_of(&self, stored: &StoredSettings) -> Setup {
        let mut setup = Setup::asked_of(stored);
        setup.set("device", format!("{:?}", self.wanted_device).to_lowercase());
        setup
    }

    fn show_settings(&self) {
        self.run.iter().for_each(|run| {
            (self.report)(Report::Settings { setup: run.setup.clone(), settled: settled(run.request()) })
        });
    }

    /// Whatever can fail does so before the run in hand is let go.
    pub(super) async fn start(&mut self, setup: Setup) -> Result<()> {
        let (mut request, progress) = (self.request_of(&setup).await?, self.progress());
        // What would be refused is refused before any weights are downloaded.
        let further_memory = self.plan(request.clone(), &progress).await?.further_memory();
        self.studied.forget_files();
        self.fetch_for(&mut request, true).await?;
        let host = Host { further_memory, ..Host::alone(self.device().await?, progress.clone()) };
        let (model, planned) = Planned::of(request, host)?;
        progress.give_way().await?;
        self.make_room_for(&planned, beside_a_run(planned.request(), &model.architecture));
        self.adopt(Trainer::start(&model, planned, None)?, Some(setup), String::new());
        Ok(())
    }

    /// Lets the run in hand go only if the new one does not fit beside it. A page needs `beside` more for that one.
    pub(super) fn make_room_for(&mut self, planned: &Planned, beside: u64) {
        (self.loaded, self.conversation) = (None, None);
        let Some(old) = self.trainer() else { return };
        let (needed, free) = match self.browser {
            Some(_) => {
                let held = old.plan().buffer_bytes + beside_a_run(old.request(), &old.model().architecture);
                (planned.plan.buffer_bytes + beside + held, crate::backend::free_system_memory())
            }
            None => (planned.plan.buffer_bytes, planned.device().free_memory()),
        };
        if free.is_some_and(|free| needed > free) {
            self.run = None;
            (self.report)(Report::Events { run: None, events: Vec::new(), afresh: true });
        }
    }

    /// One piece of the run's work.
    pub(super) async fn train(&mut self) -> Result<()> {
        let live = self.live_mut()?;
        live.timed.trainer.skip_time(live.idle_since.elapsed());
        let piece = live.timed.next_piece().await;
        live.idle_since = Instant::now();
        let (event, phases) = match piece {
            Ok((Piece::Event(event), phases)) => (event, phases),
            Ok((Piece::Silent, _)) => return Ok(()),
            Ok((Piece::Ended, _)) | Err(_) => {
                return self.run_mut().map(|run| run.phase = Phase::Failed).and(piece.map(drop));
            }
        };
        let line = json!(event).to_string();
        live.history.add(&line);
        live.metrics += &format!("{line}\n");
        (self.report)(Report::Event { event: event.clone(), phases, engine: None });
        match event {
            // Against the clock, the steps are settled only now.
            Event::Plan(_) => self.show_settings(),
            Event::Step { .. } => self.store_if_due().await,
            Event::Done { .. } => {
                self.run_mut()?.phase = Phase::Ended;
                self.store().await;
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) async fn pause(&mut self) -> Result<()> {
        self.run_mut()?.phase = Phase::Paused;
        self.store().await;
        Ok(())
    }

    pub(super) async fn stop(&mut self) -> Result<()> {
        self.live_mut()?.timed.trainer.stop();
        while matches!(self.run_mut()?.phase, Phase::Training | Phase::Paused) {
            self.train().await?;
        }
        Ok(())
    }

    pub(super) async fn resume(&mut self, options: &Setup) -> Result<()> {
        let run = self.run_mut()?;
        if run.phase == Phase::Ended {
            let until = options.number("until", Group::Resuming)?.unwrap_or(run.state().usual_end());
            let Some(live) = run.live_mut() else { return self.resume_folder(until).await };
            let (before, trainer) = (live.timed.trainer.plan().steps, &mut live.timed.trainer);
            trainer.go_on_to(until).await?;
            let plan = Event::Plan(trainer.plan().clone());
            if until != before {
                run.setup.clear(&["epochs", "minutes"]);
                run.setup.set("steps", until.to_string());
            }
            (self.report)(Report::Event { event: plan, phases: None, engine: None });
            self.show_settings();
        }
        self.run_mut()?.phase = Phase::Training;
        Ok(())
    }
}
