//! How the window's run is kept: as a folder, as one file to download, or as a snapshot in a browser's storage.

use super::engine::{Engine, Session};
use super::library::{IN_BROWSER, in_memory};
use super::protocol::{Activity, Bytes, Report, Setup};
use crate::error::error;
use crate::formats::checkpoint::{State, Writer};
use crate::train::job::check_free;
use crate::train::learner::write_checkpoint;
use crate::{Event, ExportFormat, Result, WeightType};
use std::path::Path;
use web_time::{Duration, Instant};

/// Trained values beyond which a snapshot, at 12 bytes each, would crowd a page's memory.
const MAX_SNAPSHOT: u64 = 25_000_000;
const SETUP_KEY: &str = "window_setup";
const HISTORY_KEY: &str = "metrics.jsonl";

fn running(session: &mut Option<Session>) -> Result<&mut Session> {
    session.as_mut().ok_or_else(|| error!(Usage, "there is nothing to save yet; start a run first"))
}

impl Engine {
    /// From then on, the run keeps its checkpoints and metrics there.
    pub(super) async fn save(&mut self, folder: &Path) -> Result<()> {
        let Session { trainer, origin, history, .. } = running(&mut self.session)?;
        match origin {
            _ if trainer.folder() == Some(folder) => trainer.save_now(None).await?,
            Some((_, settings)) => {
                let run = settings.begin_run(folder, trainer.model(), false)?;
                trainer.save_now(Some((run, history))).await?;
            }
            // A program's own trainer has no settings to resume from, so it leaves the model alone.
            None => {
                check_free(folder, false)?;
                trainer.model().export(ExportFormat::Hf, WeightType::F32, folder).await?;
            }
        }
        (self.report)(Report::Saved { step: trainer.steps_done(), place: folder.display().to_string() });
        Ok(())
    }

    /// One file that `--model` takes: the weights, with any adapters merged, and the small files inside.
    pub(super) async fn download(&mut self) -> Result<()> {
        let (trainer, mut bytes) = (&running(&mut self.session)?.trainer, Vec::new());
        let (model, state) = (trainer.model(), State { step: trainer.steps_done(), validation_loss: None });
        let files = model.description(false, false)?;
        let size = 4 * model.parameter_count() as usize
            + 2 * files.iter().map(|(_, text)| text.len()).sum::<usize>()
            + (1 << 20);
        bytes.try_reserve_exact(size).map_err(|_| error!(Memory, "there is no memory left for a copy of the model"))?;
        let mut file = Writer::new(
            &mut bytes,
            state,
            files,
            model.parameters_of(false).map(|(_, parameter)| (parameter.name.clone(), parameter.file_shape())),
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
        let Some(Session { trainer, origin: Some((setup, _)), history, snapshot_due, .. }) =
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
        let files = vec![(SETUP_KEY, serde_json::json!(setup).to_string()), (HISTORY_KEY, recent.to_owned())];
        write_checkpoint(
            &mut bytes,
            trainer.model(),
            Some(&trainer.learner),
            State { step, validation_loss: None },
            files,
        )
        .await?;
        *snapshot_due = Instant::now() + (50 * start.elapsed()).max(Duration::from_secs(10));
        (self.report)(Report::Snapshot { setup: setup.clone(), step, bytes: bytes.into() });
        Ok(())
    }

    /// The run comes back paused, with its curves.
    pub(super) async fn restore(&mut self, bytes: Bytes) -> Result<()> {
        let snapshot = || in_memory("the run in this browser's storage", &bytes);
        let (file, report) = (snapshot()?, self.report.clone());
        let setup: Setup = serde_json::from_str(file.metadata(SETUP_KEY).unwrap_or_default())
            .map_err(|cause| error!(Input, "the stored run is damaged: {cause}"))?;
        let (host, history) =
            (self.host(setup.device).await?, file.metadata(HISTORY_KEY).unwrap_or_default().to_owned());
        let prepared = self.library.prepare(&setup, &host, Some(file))?.continuing(snapshot()?);
        let settings = prepared.settings();
        let session = self.adopt(prepared.start(None, false)?, Some((setup, settings)));
        let plan = Event::Plan(session.trainer.plan().clone());
        for event in history.lines().filter_map(|line| serde_json::from_str(line).ok()).chain([plan]) {
            report(Report::Event { event, phases: None, engine: None });
        }
        let step = session.trainer.steps_done();
        (session.history, session.activity) =
            (history, if step < session.trainer.plan().steps { Activity::Paused } else { Activity::Idle });
        report(Report::Saved { step, place: "this browser".to_owned() });
        Ok(())
    }
}
