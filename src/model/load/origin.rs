//! Where a model's weights are from.

use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::{Flags, StoredSettings};

#[derive(Clone)]
pub(crate) struct Origin {
    /// As it was loaded.
    pub name: String,
    /// The run, and the steps that it had made, while the weights are still that checkpoint's.
    pub checkpoint: Option<(RunFolder, u64)>,
    /// The settings of a run that is still in memory.
    pub unsaved: Flags,
}

impl Origin {
    pub fn named(name: String) -> Self {
        Self { name, checkpoint: None, unsaved: Flags::new() }
    }

    /// The settings of the run. There are none without one, or if they cannot be read.
    pub fn settings(&self) -> Flags {
        let stored = self.checkpoint.as_ref().and_then(|(run, _)| StoredSettings::read(run).ok());
        stored.map_or_else(|| self.unsaved.clone(), |stored| stored.settled())
    }

    /// One that is a text.
    pub fn setting(&self, flag: &str) -> Option<String> {
        Some(self.settings().get(flag)?.as_str()?.to_owned())
    }
}
