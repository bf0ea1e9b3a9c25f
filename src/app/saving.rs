//! How the window's run is kept: as a folder, as one file to download, or as a snapshot in a browser's storage.

use super::engine::{Engine, Session};
use super::library::{IN_BROWSER, in_memory};
use super::protocol::{Activity, Bytes, Report, Setup};
use crate::bench::phases::TimedTrainer;
use crate::data::Settled;
use crate::error::error;
use crate::formats::checkpoint::{State, Writer};
use crate::{Event, Result};
use std::path::Path;
use web_time::{Duration, Instant};

/// Trained values beyond which a snapshot, at 12 bytes each, would crowd a page's memory.
const MAX_SNAPSHOT: u64 = 25_000_000;
const SETUP_KEY: &str = "window_setup";
/// A stored run without it is of version 1, and reads its text by that version's rules.
const READING_KEY: &str = "data_reading";
const HISTORY_KEY: &str = "metrics.jsonl";

fn running(session: &mut Option<Session>) -> Result<&mut Session> {
    session.as_mut().ok_or_else(|| error!(Usage, "there is nothing to save yet; start a run first"))
}

impl Engine {
    /// From then on, the run keeps its checkpoints and metrics there.
    pub(super) async fn save(&mut self, folder: &Path) -> Result<()> {
        let Session { timed: TimedTrainer { trainer, .. }, history, .. } = running(&mut self.session)?;
        trainer.save_after(folder, history).await?;
        (self.report)(Report::Saved { step: trainer.steps_done(), place: folder.display().to_string() });
        Ok(())
    }

    /// One file that `--model` takes: the weights, with any adapters merged, and the small files inside.
    pub(super) async fn download(&mut self) -> Result<()> {
        let (trainer, mut bytes) = (&running(&mut self.session)?.timed.trainer, Vec::new());
        let (model, state) = (trainer.model(), State { step: trainer.steps_done(), ..State::default() });
        let files = model.description(false, false)?;
        let size = 4 * model.parameter_count() as usize
            + 2 * files.iter().map(|(_, text)| text.len()).sum::<usize>()
            + (1 << 20);
        bytes.try_reserve_exact(size).map_err(|_| error!(Memory, "there is no memory left for a copy of the model"))?;
        let mut file = Writer::new(
            &mut bytes,
            state,
            files,
            model
                .parameters_of(false)
                .map(|(_, parameter)| (parameter.name.clone(), safetensors::Dtype::F32, parameter.file_shape())),
        )?;
        for (index, _) in model.parameters_of(false) {
            file.write(bytemuck::cast_slice(&model.read_merged_as_in_file(index).await?))?;
        }
        file.finish()?;
        (self.report)(Report::Download { bytes: bytes.into() });
        Ok(())
    }

    /// Only in a browser.
    pub(super) async fn snapshot(&mut self) -> Result<()> {
        let Some(Session { timed: TimedTrainer { trainer, .. }, setup: Some(setup), history, snapshot_due, .. }) =
            self.session.as_mut().filter(|_| IN_BROWSER)
        else {
            return Ok(());
        };
        let (start, step, mut bytes) = (Instant::now(), trainer.steps_done(), Vec::new());
        if trainer.plan().trainable_parameters > MAX_SNAPSHOT {
            *snapshot_due = start + Duration::from_secs(1 << 20);
            (self.report)(Report::Notice {
                text: "This run is too large to survive a reload; download the model to keep it, or use LoRA."
                    .to_owned(),
            });
            return Ok(());
        }
        // The latest events, within what a header may hold.
        let recent = &history[history.ceil_char_boundary(history.len().saturating_sub(20 << 20))..];
        let mut files = vec![(SETUP_KEY, serde_json::json!(setup).to_string()), (HISTORY_KEY, recent.to_owned())];
        let settled = Some(trainer.settled()).filter(|settled| !settled.is_version_1);
        files.extend(settled.map(|settled| (READING_KEY, serde_json::json!(settled).to_string())));
        trainer.write_checkpoint(&mut bytes, files).await?;
        *snapshot_due = Instant::now() + (50 * start.elapsed()).max(Duration::from_secs(10));
        (self.report)(Report::Snapshot { setup: setup.clone(), step, bytes: bytes.into() });
        Ok(())
    }

    /// The run comes back paused, with its curves.
    pub(super) async fn restore(&mut self, bytes: Bytes) -> Result<()> {
        let name = "the run in this browser's storage";
        let (file, report) = (in_memory(name, &bytes)?, self.report.clone());
        let damaged = |cause| error!(Input, "the stored run is damaged: {cause}");
        let setup: Setup = serde_json::from_str(file.metadata(SETUP_KEY).unwrap_or_default()).map_err(damaged)?;
        let mut request = self.library.request(&setup);
        request.data_options.settled = match file.metadata(READING_KEY) {
            Some(text) => serde_json::from_str(text).map_err(damaged)?,
            None => Settled { is_version_1: true, ..Settled::default() },
        };
        let (host, history) =
            (self.host(setup.device).await?, file.metadata(HISTORY_KEY).unwrap_or_default().to_owned());
        let trainer = self.library.start(request, host, Some((name, &bytes)))?;
        let session = self.adopt(trainer, Some(setup));
        let plan = Event::Plan(session.timed.trainer.plan().clone());
        for event in history.lines().filter_map(|line| serde_json::from_str(line).ok()).chain([plan]) {
            report(Report::Event { event, phases: None, engine: None });
        }
        let step = session.timed.trainer.steps_done();
        (session.history, session.activity) =
            (history, if step < session.timed.trainer.plan().steps { Activity::Paused } else { Activity::Idle });
        report(Report::Saved { step, place: "this browser".to_owned() });
        Ok(())
    }
}
