//! What a run stores about itself, so that it can go on in another process.

use crate::data::Fingerprint;
use crate::error::{ensure, error};
use crate::files::write_json;
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{StoredSettings, VERSION};
use crate::formats::whereabouts;
use crate::model::load::FoundModel;
use crate::progress::listed;
use crate::train::Request;
use crate::{Dataset, Error, ErrorKind, Progress, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;

#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    version: u64,
    #[serde(flatten)]
    pub request: Request,
    pub ranks: usize,
    /// Of the training data, then of any separate validation data.
    pub fingerprints: Vec<Fingerprint>,
}

impl Settings {
    pub fn new(request: Request, ranks: usize, fingerprints: Vec<Fingerprint>) -> Self {
        Self {
            version: if request.data_options.settled.is_version_1 { 1 } else { VERSION },
            request,
            ranks,
            fingerprints,
        }
    }

    pub fn read(folder: &RunFolder) -> Result<Self> {
        Self::of(StoredSettings::read(folder)?, &folder.settings())
    }

    /// `path` is where they are from.
    pub fn of(StoredSettings(json): StoredSettings, path: &Path) -> Result<Self> {
        let mut settings =
            Self::deserialize(json).map_err(|cause| error!(Input, "{} is damaged: {cause}", path.display()))?;
        settings.request.data_options.settled.is_version_1 = settings.version == 1;
        settings.request.options.check().map_err(|error| error.within(path.display()))?;
        settings.request.options.count_validation_in_examples();
        Ok(settings)
    }

    /// Reads the training data, then any separate validation data, and fails if they have changed. Files that were
    /// moved along with the run are found, and named in the request from then on.
    pub fn read_data(&mut self, run: &RunFolder, model: &FoundModel, progress: &Progress) -> Result<Vec<Dataset>> {
        let read = |request: &Request, progress| {
            let data = request.read(
                &request.sources(progress)?,
                model.tokenizer.as_ref(),
                model.architecture.config.context,
            )?;
            self.check_data(run, &data).map(|()| data)
        };
        let (problem, silent) = (read(&self.request, progress), Progress::silent());
        let Err(problem) = problem else { return problem };
        for mut data in whereabouts::guesses(&[&self.request.data[..], &self.request.val_data].concat(), &run.path) {
            let val_data = data.split_off(self.request.data.len());
            let moved = Request { data, val_data, ..self.request.clone() };
            if let Ok(data) = read(&moved, &silent) {
                let names = listed(moved.data.iter().map(|path| path.to_string_lossy()));
                progress.notice(&format!("The data of {run} is now {names}."));
                self.request = moved;
                return Ok(data);
            }
        }
        let remedy = if problem.kind() == ErrorKind::Io { "; if it is elsewhere, name it with --data" } else { "" };
        Err(Error::new(problem.kind(), format!("{problem}{remedy}")))
    }

    pub fn check_data(&self, run: &RunFolder, data: &[Dataset]) -> Result<()> {
        let fingerprints: Vec<_> = data.iter().map(Dataset::fingerprint).collect();
        let [then, now] = [&self.fingerprints, &fingerprints]
            .map(|all| all.iter().map(|fingerprint| fingerprint.tokens).fold(0, u64::saturating_add));
        let how = match then == now {
            true => format!("its {now} tokens are no longer the same"),
            false => format!("it had {then} tokens, and now has {now}"),
        };
        ensure!(
            fingerprints == self.fingerprints,
            Input,
            "the data has changed since the run began: {how}; put it back, or start a new run from these weights with --model {run}"
        );
        Ok(())
    }

    pub fn write(&self, folder: &RunFolder) -> Result<()> {
        write_json(&folder.settings(), self)
    }
}
