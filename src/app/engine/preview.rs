//! What some settings would do: the survey of `tilegrad data`, and the plan of `tilegrad train --dry-run` with its time.

use super::Engine;
use super::files::bytes_on;
use super::stored::too_large_to_store;
use super::subject::traits_of;
use crate::app::controls::Group;
use crate::app::protocol::{Forecast, Overview, Preview};
use crate::app::wording::for_people;
use crate::app::{Command, Report, Setup};
use crate::backend::{Speed, free_system_memory};
use crate::data::Column;
use crate::error::{ensure, error};
use crate::formats::run_record::StoredSettings;
use crate::model::Architecture;
use crate::model::load::{FoundModel, lasting_name};
use crate::progress::{ends, printable};
use crate::train::{Host, Planned, Request, Survey};
use crate::{Dataset, Device, Error, ErrorKind, Progress, Result};
use indicatif::HumanBytes;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use web_time::{Duration, Instant};

const SHOWN_EXAMPLES: usize = 3;
const TIMING: Duration = Duration::from_millis(1500);

/// What is slow to find, each with the settings that it was found for.
#[derive(Default)]
pub(super) struct Studied {
    model: Option<(Value, FoundModel)>,
    data: Option<(Value, Vec<Dataset>)>,
    columns: Vec<Column>,
    /// What reading the data has said.
    notices: Arc<Mutex<Vec<String>>>,
    /// By the device's name: the best so far, and the time that has gone into finding it.
    speeds: HashMap<String, (Option<Speed>, Duration)>,
}

impl Studied {
    pub fn forget_files(&mut self) {
        (self.model, self.data) = (None, None);
    }

    /// A moment's other work, such as the window's own opening, can halve a timing. So the first plan takes half of
    /// [`TIMING`] to find the best, and each later one tries once more until all is spent.
    async fn speed_of(&mut self, device: &Device) -> Result<Speed> {
        let (best, spent) = self.speeds.entry(device.to_string()).or_default();
        let until = (*spent + Duration::from_millis(1)).clamp(TIMING / 2, TIMING);
        while *spent < until {
            let (start, speed) = (Instant::now(), Speed::measure(&*device.backend).await?);
            (*best, *spent) = (Some(speed.best_with(best.unwrap_or(speed))), *spent + start.elapsed());
        }
        Ok(best.expect("it has been timed"))
    }

    /// Reads what the request has changed since the last.
    fn read(&mut self, request: &mut Request, progress: &Progress) -> Result<(&FoundModel, &[Dataset])> {
        let Request { model, model_options, tokenizer, vocab_size, data, val_data, data_options, options, .. } =
            &*request;
        let holds_out = options.val_fraction > 0.0 && !options.overfit_batch;
        let of_data = json!([
            model,
            model_options.context,
            tokenizer,
            vocab_size,
            data,
            val_data,
            data_options,
            options.seq_len,
            options.dpo_beta.is_some(),
            holds_out
        ]);
        let of_model = json!([of_data, model_options, model_options.base]);
        self.data.take_if(|(settings, _)| *settings != of_data);
        self.model.take_if(|(settings, _)| *settings != of_model);
        if self.data.is_none() {
            (self.columns, *self.notices.lock().expect("no holder panics")) = Default::default();
        }
        let (model, data) = match (self.model.take(), self.data.take()) {
            (Some(model), Some(data)) => (model, data),
            (_, data) => {
                // A slip in a setting of training must not hide the data.
                let mut reading = Request { options: Default::default(), ..request.clone() };
                let (to, from) = (&mut reading.options, &request.options);
                (to.seq_len, to.dpo_beta, to.val_fraction, to.overfit_batch) =
                    (from.seq_len, from.dpo_beta, from.val_fraction, from.overfit_batch);
                let sources = reading.find_sources(progress)?;
                self.columns = sources[0].columns();
                let model = reading.outline_model(&sources, progress)?;
                let read = || reading.read(&sources, model.tokenizer.as_ref(), model.architecture.config.context);
                let data = data.map_or_else(|| read().map(|data| (of_data, data)), Ok)?;
                ((of_model, model), data)
            }
        };
        Ok((&self.model.insert(model).1, &self.data.insert(data).1))
    }
}

fn overview(mut survey: Survey) -> Overview {
    let lines = survey.lines().into_iter().map(|(label, text)| (label.to_owned(), printable(&text))).collect();
    for stretch in survey.samples.iter_mut().chain(&mut survey.rejected).flatten() {
        (stretch.text, stretch.tokens) = (ends(&printable(&stretch.text)), Vec::new());
    }
    Overview { lines, samples: survey.samples, rejected: survey.rejected }
}

pub(super) fn settled(request: &Request) -> Setup {
    Setup::of_flags(&StoredSettings(json!(request)).settled())
}

impl Engine {
    pub(super) async fn preview(&mut self, setup: Setup, afresh: bool) -> Result<()> {
        if afresh {
            self.studied.forget_files();
        }
        let (inbox, notices) = (self.inbox.clone(), self.studied.notices.clone());
        let progress = self
            .progress_with("", move |text| notices.lock().expect("no holder panics").push(text))
            .stopping_when(move || inbox.has(|command| matches!(command, Command::Preview { .. })));
        progress.give_way().await?;
        let (survey, forecast) = match self.request_of(&setup).await {
            Ok(mut request) => {
                let survey = self.studied.read(&mut request, &progress).map(|(model, data)| {
                    Survey::of_data(data, model, request.options.clone(), SHOWN_EXAMPLES, &Progress::silent())
                });
                match survey {
                    Ok(Ok(survey)) => (Ok(overview(survey)), self.forecast(request, &progress).await),
                    Ok(Err(error)) => (Err(error), self.forecast(request, &progress).await),
                    Err(error) => (Err(error.clone()), Err(error)),
                }
            }
            Err(error) => (Err(error.clone()), Err(error)),
        };
        // A later preview has taken its place.
        progress.may_go_on()?;
        let worded = |error: Error| for_people(&error.to_string(), Group::Training);
        let Studied { columns, notices, model, .. } = &self.studied;
        let mut notices = notices.lock().expect("no holder panics").clone();
        notices.sort();
        notices.dedup();
        (self.report)(Report::Preview(Preview {
            setup,
            columns: columns.clone(),
            notices,
            traits: model
                .as_ref()
                .map(|(_, model)| traits_of(&model.architecture, model.tokenizer.as_ref()))
                .unwrap_or_default(),
            survey: survey.map_err(worded),
            forecast: forecast.map_err(worded),
        }));
        Ok(())
    }

    async fn forecast(&mut self, request: Request, progress: &Progress) -> Result<Forecast> {
        let mut planned = self.plan(request, progress).await?;
        let speed = self.studied.speed_of(planned.device()).await?;
        let model = &self.studied.model.as_ref().expect("it has been planned for").1.architecture;
        let (seconds, mut page_bytes) = (planned.seconds_at(speed, model), None);
        if self.browser.is_some() {
            page_bytes = Some(planned.plan.memory_bytes + beside_a_run(planned.request(), model));
            planned.plan.notes.extend(too_large_to_store(&planned.plan).map(str::to_owned));
        }
        Ok(Forecast { seconds, page_bytes, settled: settled(planned.request()), plan: planned.plan })
    }

    /// For a run that would replace the one in hand. No weights are downloaded.
    pub(super) async fn plan(&mut self, mut request: Request, progress: &Progress) -> Result<Planned> {
        request.options.check()?;
        let mut host = self.replacing_host(progress).await?;
        let is_in_page = self.browser.is_some();
        let (model, data) = self.studied.read(&mut request, progress)?;
        ensure!(!data[0].is_empty(), Input, "the data holds no rows and no text");
        if !is_in_page {
            return Planned::new(request, &model.architecture, model.recipe(), data.to_vec(), host);
        }
        let (beside, all) = (beside_a_run(&request, &model.architecture), free_system_memory().unwrap_or(u64::MAX));
        let in_a_page = format!(
            "a page has {} of memory, and this run's files, with a copy of the model to judge and export, take {}",
            HumanBytes(all),
            HumanBytes(beside)
        );
        ensure!(beside < all, Memory, "{in_a_page}; choose a smaller model, or use the desktop program");
        host.further_memory[0] = -(beside as i64);
        Planned::new(request, &model.architecture, model.recipe(), data.to_vec(), host).map_err(|error| {
            match error.kind() {
                ErrorKind::Memory => error!(Memory, "{in_a_page}. Of the rest, {error}"),
                _ => error,
            }
        })
    }

    /// It counts the memory of the run in hand as free. A page's is counted so in any case.
    pub(super) async fn replacing_host(&mut self, progress: &Progress) -> Result<Host> {
        let mut host = Host::alone(self.device().await?, progress.clone());
        if let Some(plan) = self.trainer().map(|trainer| trainer.plan()).filter(|_| self.browser.is_none()) {
            host.further_memory[usize::from(plan.device == "gpu")] = plan.buffer_bytes as i64;
        }
        Ok(host)
    }
}

/// What a page holds beside a run's buffers: its files, and room for the model once more in f32.
pub(super) fn beside_a_run(request: &Request, model: &Architecture) -> u64 {
    let (shelf, values, folder) =
        (&request.model_options.shelf, model.parameters.count(), lasting_name(&request.model));
    let mut files = shelf.within(&folder);
    let to_come = match files.find(|(file, _)| *file == "config.json") {
        Some((_, config)) if !files.any(|(file, _)| file.ends_with(".safetensors")) => {
            values * if String::from_utf8_lossy(config).contains("float16") { 2 } else { 4 }
        }
        _ => 0,
    };
    bytes_on(shelf) + to_come + bytes_on(&request.data_options.shelf) + 4 * values
}
