//! Runs in a browser's storage. Each is a checkpoint with its settings and metrics inside, the files that it was given,
//! and a record for the table. docs/formats.md has the versions.

use super::preview::beside_a_run;
use super::run::{events_in, history_of};
use super::{Browser, Engine};
use crate::app::state::Phase;
use crate::app::{Report, Setup};
use crate::error::{ensure, error};
use crate::files::{Blob, Shelf};
use crate::formats::hub::repository_id;
use crate::formats::run_record::StoredSettings;
use crate::formats::run_table::Row;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::is_preset;
use crate::train::{Request, Settings};
use crate::{DeviceKind, Event, ModelOptions, Plan, Precision, Result, Schedule, TrainOptions, Trainer, WeightType};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::Path;
use std::sync::Arc;
use web_time::{Duration, Instant};

const VERSION: u64 = 2;
/// Trained values beyond which a copy, at 12 bytes each, would crowd a page's memory.
const MAX_VALUES: u64 = 25_000_000;
/// The latest of the metrics are kept, within what a header may hold.
const MAX_METRICS_BYTES: usize = 20 << 20;
const INTERVAL: Duration = Duration::from_secs(10);

/// In the checkpoint's metadata.
const VERSION_KEY: &str = "stored_run";
const SETTINGS_KEY: &str = "run.json";
const METRICS_KEY: &str = "metrics.jsonl";
const DEVICE_KEY: &str = "device";
/// Version 1 has this in place of the version, the settings and the device.
const FIRST_SETUP_KEY: &str = "window_setup";

/// How far a live run has been kept.
#[derive(Default)]
pub(super) struct Storing {
    /// The step that is stored, and the mark by which the storage tells that no other tab has written since.
    stored: Option<(u64, String)>,
    pub downloaded_step: u64,
    due: Option<Instant>,
    has_failed: bool,
}

impl Storing {
    pub fn kept_step(&self) -> u64 {
        self.stored.as_ref().map_or(0, |&(step, _)| step).max(self.downloaded_step)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    row: Row,
    asked: Vec<String>,
}

#[derive(Deserialize)]
struct Loaded {
    mark: String,
    /// Of the files that follow the checkpoint.
    paths: Vec<String>,
}

/// The settings of version 1.
#[derive(Deserialize)]
struct FirstSetup {
    model: String,
    data: String,
    device: String,
    steps: u64,
    batch_size: usize,
    seq_len: usize,
    lr: f64,
    precision: Precision,
    lora_rank: usize,
    weights: WeightType,
}

impl FirstSetup {
    /// With all else that its page chose.
    fn request(&self) -> Request {
        let (is_new, every) = (is_preset(&self.model), Some((self.steps / 30).clamp(10, 500)));
        let options = TrainOptions {
            steps: Some(self.steps),
            batch_size: Some(self.batch_size),
            seq_len: Some(self.seq_len),
            lr: Some(self.lr),
            schedule: Some(if is_new { Schedule::Cosine } else { Schedule::Constant }),
            warmup: is_new.then_some(10),
            eval_every: every,
            eval_batches: Some(4),
            sample_every: every,
            precision: self.precision,
            ..TrainOptions::default()
        };
        let lora_rank = Some(self.lora_rank).filter(|&rank| rank > 0 && !is_new);
        let weights = lora_rank.map_or_else(Default::default, |_| self.weights);
        let model_options = ModelOptions { lora_rank, weights, ..ModelOptions::default() };
        let mut request = Request {
            model: self.model.clone(),
            model_options,
            data: vec![self.data.clone().into()],
            options,
            ..Request::default()
        };
        request.data_options.settled.is_version_1 = true;
        request
    }
}

/// Says so, if it is.
pub(super) fn too_large_to_store(plan: &Plan) -> Option<&'static str> {
    (plan.trainable_parameters > MAX_VALUES)
        .then_some("this run is too large to survive a reload; download the model to keep it, or use LoRA")
}

/// The request of the run in a checkpoint, and the name of its device.
fn settings_in(file: &TensorFile) -> Result<(Request, String)> {
    let damaged = |cause| error!(Input, "{} is damaged: {cause}", file.path.display());
    let text = |key| file.metadata(key).unwrap_or_default();
    if let Some(first) = file.metadata(FIRST_SETUP_KEY) {
        let first: FirstSetup = serde_json::from_str(first).map_err(damaged)?;
        return Ok((first.request(), first.device));
    }
    ensure!(
        text(VERSION_KEY).parse().is_ok_and(|version: u64| version <= VERSION),
        Input,
        "{} needs a newer page",
        file.path.display()
    );
    let stored = StoredSettings::checked(serde_json::from_str(text(SETTINGS_KEY)).map_err(damaged)?, &file.path)?;
    Ok((Settings::of(stored, &file.path)?.request, text(DEVICE_KEY).to_owned()))
}

async fn load(browser: &Browser, name: &str, with_files: bool) -> Result<(TensorFile, Shelf, String)> {
    let (Loaded { mark, paths }, contents) =
        browser.ask("loadRun", json!({ "name": name, "withFiles": with_files }), &[]).await?;
    let mut contents = contents.into_iter().map(Arc::new);
    let checkpoint = TensorFile::new(Path::new(name), Blob::Memory(contents.next().unwrap_or_default()))?;
    Ok((checkpoint, Shelf(paths.into_iter().zip(contents).collect()), mark))
}

impl Engine {
    fn browser(&self) -> Result<Browser> {
        self.browser.clone().ok_or_else(|| error!(Usage, "only a page has stored runs"))
    }

    /// The oldest first. A browser that has no storage has none.
    pub(super) async fn stored_rows(&self) -> Vec<Row> {
        let ask = async || self.browser()?.ask::<Vec<(String, Value)>>("listRuns", json!({}), &[]).await;
        let row = |(name, record)| {
            let Record { mut row, asked } = Record::deserialize(record).unwrap_or_default();
            (row.run, row.asked) = (name, asked);
            row
        };
        ask().await.map(|(records, _)| records).unwrap_or_default().into_iter().map(row).collect()
    }

    pub(super) async fn store_if_due(&mut self) {
        if self.live_mut().is_ok_and(|live| live.storing.due.is_none_or(|due| Instant::now() > due)) {
            self.store().await;
        }
    }

    /// Only in a browser. If it fails, what was stored before stays, and the run counts as unsaved.
    pub(super) async fn store(&mut self) {
        let (Some(browser), Some(trainer), start) = (self.browser.clone(), self.trainer(), Instant::now()) else {
            return;
        };
        if trainer.steps_done() == 0 || too_large_to_store(trainer.plan()).is_some() {
            return;
        }
        let result = self.write(&browser).await;
        let Ok(live) = self.live_mut() else { return };
        live.storing.due = Some(Instant::now() + INTERVAL.max(50 * start.elapsed()));
        if !std::mem::replace(&mut live.storing.has_failed, result.is_err())
            && let Err(error) = result
        {
            self.notice(&format!("this browser would not store the run ({error}); download the model to keep it, or delete others under Runs"));
        }
    }

    async fn write(&mut self, browser: &Browser) -> Result<()> {
        let run = self.run_mut()?;
        let (live, request) = (run.live().expect("it has a trainer"), run.request());
        let (trainer, settings, mut checkpoint) =
            (&live.timed.trainer, json!(live.timed.trainer.settings()), Vec::new());
        let recent =
            &live.metrics[live.metrics.ceil_char_boundary(live.metrics.len().saturating_sub(MAX_METRICS_BYTES))..];
        let texts = [VERSION.to_string(), settings.to_string(), recent.to_owned(), run.setup.get("device").to_owned()];
        trainer
            .write_checkpoint(
                &mut checkpoint,
                [VERSION_KEY, SETTINGS_KEY, METRICS_KEY, DEVICE_KEY].into_iter().zip(texts).collect(),
            )
            .await?;
        let (step, row) = (trainer.steps_done(), Row::of(String::new(), &StoredSettings(settings), &live.history));
        let record = Record { asked: row.asked.clone(), row };

        if let Some((name, (stored_step, mark))) = run.name.as_ref().zip(live.storing.stored.clone()) {
            let update = json!({ "name": name, "mark": mark, "record": record, "hasMoved": step != stored_step });
            // If another tab has written there, steps that this one has made become a run of their own.
            match browser.ask::<Option<String>>("updateRun", update, &[&checkpoint]).await?.0 {
                Some(mark) => return self.live_mut().map(|live| live.storing.stored = Some((step, mark))),
                None if step == stored_step => return Ok(()),
                None => {}
            }
        }
        // What is from the hub is in the browser's cache.
        let is_given = !is_preset(&request.model) && repository_id(&request.model).is_none();
        let files =
            request.data_options.shelf.0.iter().chain(request.model_options.shelf.0.iter().filter(|_| is_given));
        let (paths, mut contents): (Vec<_>, Vec<_>) = files.map(|(path, bytes)| (path, &bytes[..])).unzip();
        contents.insert(0, &checkpoint);
        let ((name, mark), _) = browser
            .ask::<(String, String)>("createRun", json!({ "record": record, "paths": paths }), &contents)
            .await?;
        let before = run.name.replace(name.clone());
        self.live_mut()?.storing.stored = Some((step, mark));
        before
            .inspect(|before| self.notice(&format!("another tab has changed {before}, so this one goes on as {name}")));
        Ok(())
    }

    pub(super) async fn restore(&mut self, wanted: Option<String>) -> Result<()> {
        let mut names = Vec::from_iter(self.stored_rows().await.into_iter().map(|row| row.run));
        let Some(name) = wanted.filter(|name| names.contains(name)).or_else(|| names.pop()) else { return Ok(()) };
        let result = self.open_stored(name.clone()).await;
        result
            .map_err(|error| error.within(format_args!("{name} is still stored, under Runs, but could not be opened")))
    }

    /// It comes back with its curves, and paused unless it had ended.
    pub(super) async fn open_stored(&mut self, name: String) -> Result<()> {
        let (checkpoint, files, mark) = load(&self.browser()?, &name, true).await?;
        let ((mut request, device), progress) = (settings_in(&checkpoint)?, self.progress());
        for (path, bytes) in &files.0 {
            let is_of_model = Path::new(path).starts_with(&request.model);
            let shelf = if is_of_model { &mut request.model_options.shelf } else { &mut request.data_options.shelf };
            shelf.0.insert(path.clone(), bytes.clone());
        }
        self.fetch_for(&mut request, true).await?;
        let mut setup = Setup::default();
        setup.set("device", device);
        self.want_device_of(&setup)?;
        if self.device().await.is_err() {
            self.wanted_device = DeviceKind::Auto;
        }
        let (metrics, host) =
            (checkpoint.metadata(METRICS_KEY).unwrap_or_default().to_owned(), self.replacing_host(&progress).await?);
        progress.give_way().await?;
        let mut trainer = Trainer::restore((request, &history_of(&metrics)), checkpoint, host, |planned, model| {
            self.make_room_for(planned, beside_a_run(planned.request(), model));
        })?;
        let step = trainer.steps_done();
        let has_ended = step >= trainer.plan().steps || matches!(events_in(&metrics).last(), Some(Event::Done { .. }));
        if has_ended {
            trainer.stop();
        }
        self.shelves.replace(&files, trainer.request());
        self.studied.forget_files();
        self.adopt(trainer, None, metrics);
        self.live_mut()?.storing.stored = Some((step, mark));
        let run = self.run_mut()?;
        (run.name, run.phase) = (Some(name), if has_ended { Phase::Ended } else { Phase::Paused });
        Ok(())
    }

    pub(super) async fn send_stored_events(&self, name: String) -> Result<()> {
        let (checkpoint, ..) = load(&self.browser()?, &name, false).await?;
        let events = events_in(checkpoint.metadata(METRICS_KEY).unwrap_or_default());
        (self.report)(Report::Events { run: Some(name), events, afresh: true });
        Ok(())
    }

    /// A run that is in hand stays so, unsaved.
    pub(super) async fn delete(&mut self, name: String) -> Result<()> {
        self.browser()?.ask::<()>("deleteRun", json!({ "name": name }), &[]).await?;
        if self.run.as_mut().is_some_and(|run| run.name.take_if(|own| *own == name).is_some()) {
            self.live_mut()?.storing.stored = None;
        } else {
            // There may be room now.
            self.store().await;
        }
        self.list(&[], 0).await
    }
}
