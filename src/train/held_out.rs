//! The data that a run validated on and never trained on, to judge it by.

use super::Request;
use super::run::Settings;
use super::selection::Selection;
use crate::data::Sources;
use crate::error::{ensure, error};
use crate::formats::run_folder::RunFolder;
use crate::model::load::FoundModel;
use crate::{Dataset, Progress, Result};

pub(crate) struct HeldOut {
    /// As the run had it, in windows of `seq_len`.
    pub data: Dataset,
    pub seq_len: usize,
    /// The files that it is in, and how many of their rows come before it.
    pub sources: Sources,
    pub rows_before: u64,
}

impl HeldOut {
    /// `model` is from that run.
    pub fn of(run: &RunFolder, model: &FoundModel, progress: &Progress) -> Result<Self> {
        let mut settings = Settings::read(run)?;
        ensure!(
            settings.request.has_data_in_files(),
            Usage,
            "the run {run} did not take its data from files; name some with --data"
        );
        let data = settings.read_data(run, model, progress)?;
        let (Settings { mut request, ranks, .. }, context) = (settings, model.architecture.config.context);
        let Selection { validation, seq_len, .. } =
            Selection::new(data, &mut request.options, context, model.recipe(), ranks)?;
        ensure!(validation.is_some(), Usage, "the run {run} held no data out; name some with --data");
        Self::new(validation, seq_len, &request)
    }

    /// Of the run that `request` began.
    pub(super) fn new(validation: Option<Dataset>, seq_len: usize, request: &Request) -> Result<Self> {
        let data = validation.ok_or_else(|| error!(Usage, "the run held no data out"))?;
        let rows_before = data.rows().next().map_or(0, |row| row[0].row());
        let sources = request.sources(&Progress::silent())?.pop().expect("there is training data");
        Ok(Self { data, seq_len, sources, rows_before })
    }
}
