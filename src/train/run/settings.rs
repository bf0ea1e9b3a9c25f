//! What a run stores about itself, so that it can go on in another process.

use crate::Result;
use crate::data::Fingerprint;
use crate::error::ensure;
use crate::files::{read_json, write_json};
use crate::formats::run_folder::RunFolder;
use crate::train::Request;
use serde::{Deserialize, Serialize};

/// Version 1 read data by other rules. A run of that version keeps them, and so keeps its number.
const VERSION: u64 = 2;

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
        let path = folder.settings();
        let version = read_json::<serde_json::Value>(&path)?["version"].as_u64().unwrap_or(VERSION);
        ensure!(version <= VERSION, Input, "{} is of version {version}, which needs a newer tilegrad", path.display());
        let mut settings: Self = read_json(&path)?;
        settings.request.data_options.settled.is_version_1 = version == 1;
        settings.request.options.check().map_err(|error| error.within(path.display()))?;
        Ok(settings)
    }

    pub fn write(&self, folder: &RunFolder) -> Result<()> {
        write_json(&folder.settings(), self)
    }
}
