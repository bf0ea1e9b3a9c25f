//! Picking a run up at its latest checkpoint.

use super::run::{Run, Settings, last_saved_step};
use super::{Host, Planned, Request, TrainOptions, Trainer};
use crate::error::{ensure, error};
use crate::formats::run_folder::RunFolder;
use crate::formats::run_record::state_in;
use crate::formats::whereabouts;
use crate::model::load::{FoundModel, Place, is_preset, lasting_name};
use crate::{Dataset, Device, ModelOptions, Progress, Result};
use std::path::Path;

/// What may change when a run is resumed. Start from the default and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// Another last step. A falling rate is stretched to it.
    pub steps: Option<u64>,
    /// The training data that the run began with. The default is to read its files again, if it came from any.
    pub data: Option<Dataset>,
    /// Beside `data`: the separate validation data that the run began with, if any.
    pub validation: Option<Dataset>,
    /// Where progress and notices go.
    pub progress: Progress,
}

impl Trainer {
    /// Goes on with a run from its latest checkpoint, with the run's own settings, and keeps saving there.
    /// On the same CPU and kernel, the result has the same bits as if it had never stopped.
    pub fn resume(folder: impl AsRef<Path>, device: &Device, options: ResumeOptions) -> Result<Self> {
        let ResumeOptions { steps, data, validation, progress } = options;
        ensure!(data.is_some() || validation.is_none(), Usage, "give the training data beside the validation data");
        let mut stored = StoredRun::open(folder.as_ref(), Host::alone(device.clone(), progress))?;
        stored.split_batch(None, None)?;
        stored.end_at(steps, None);
        let (model, planned) = stored.plan(data.map(|data| [data].into_iter().chain(validation).collect()))?;
        planned.check_folder(folder.as_ref(), false)?;
        stored.resume(&model, planned)
    }
}

/// A run as it was left. Its request may be changed before it is planned again.
pub(crate) struct StoredRun {
    folder: RunFolder,
    settings: Settings,
    /// Only the leading rank holds it.
    run: Option<Run>,
    host: Host,
}

impl StoredRun {
    pub fn open(path: &Path, host: Host) -> Result<Self> {
        let folder = RunFolder::at(path);
        ensure!(
            folder.settings().is_file(),
            Input,
            "there is no run to resume in {folder}: {} is missing",
            folder.settings().display()
        );
        // The lock marks a folder as a run, so another program's must be refused before it gets one.
        Settings::read(&folder)?;
        let run = host.ranks.leads().then(|| Run::lock(folder.clone(), &host.progress)).transpose()?;
        if !folder.latest().exists() {
            if let Some(step) = last_saved_step(&folder) {
                return Err(error!(
                    Input,
                    "{}, which the run saved at step {step}, is missing; put it back, or start a new run",
                    folder.latest().display()
                ));
            }
            ensure!(
                folder.metrics().exists(),
                Input,
                "{} is missing, and so are the run's metrics; put them back, or start a new run",
                folder.latest().display()
            );
            host.progress
                .notice(&format!("The run {folder} has saved no checkpoint, so it starts from the beginning."));
        }
        Ok(Self { settings: Settings::read(&folder)?, folder, run, host })
    }

    pub fn request(&mut self) -> &mut Request {
        &mut self.settings.request
    }

    /// Applies a change to its options, as they were settled and as they were asked for.
    pub fn change_options(&mut self, change: impl Fn(&mut TrainOptions)) {
        let Request { options, asked, .. } = self.request();
        [options].into_iter().chain(asked).for_each(change);
    }

    /// Sets another end, if one is given. Both count from the run's start.
    pub fn end_at(&mut self, steps: Option<u64>, epochs: Option<f64>) {
        if steps.is_some() || epochs.is_some() {
            self.change_options(|options| (options.steps, options.epochs, options.minutes) = (steps, epochs, None));
            self.request().earlier_ends.clear();
        }
    }

    /// Shares the same sequences a step among the ranks that there are now, in batches of another size if one is given.
    pub fn split_batch(&mut self, batch_size: Option<usize>, grad_accum: Option<usize>) -> Result<()> {
        let product = |factors: [usize; 3]| {
            factors.into_iter().fold(1u64, |product, factor| product.saturating_mul(factor as u64))
        };
        let (options, ranks) = (&mut self.settings.request.options, self.host.ranks.count());
        let sequences = product([options.batch_size.unwrap_or(1), options.grad_accum, self.settings.ranks]);
        options.grad_accum = grad_accum.unwrap_or(options.grad_accum);
        let batch_size = *options
            .batch_size
            .insert(batch_size.unwrap_or((sequences / product([1, options.grad_accum, ranks])) as usize));
        ensure!(
            product([batch_size, options.grad_accum, ranks]) == sequences,
            Usage,
            "the run takes {sequences} sequences a step, so --batch-size times --grad-accum, times any ranks, must stay {sequences}"
        );
        Ok(())
    }

    /// With `data`, that stands in for the request's files.
    pub fn plan(&mut self, data: Option<Vec<Dataset>>) -> Result<(FoundModel, Planned)> {
        self.request().model = whereabouts::existing(&self.settings.request.model, &self.folder.path);
        let (model, Self { folder, settings, host, .. }) = (self.find_model()?, self);
        if let Some(lora) =
            model.architecture.parameters.lora.as_ref().filter(|_| settings.request.model_options.lora_rank.is_some())
        {
            settings.request.model.clone_from(&lora.base);
        }
        ensure!(
            data.is_some() || !settings.request.data.is_empty(),
            Input,
            "the run {folder} was trained on data that a program held in memory; give that data again"
        );
        let data = match data {
            Some(data) => settings.check_data(folder, &data).map(|()| data)?,
            None => settings.read_data(folder, &model, &host.progress)?,
        };
        let planned = Planned::new(settings.request.clone(), &model.architecture, model.recipe(), data, host.clone())?;
        let (steps, done) = (planned.plan.steps, state_in(&folder.latest()).map_or(0, |state| state.step));
        let end = settings
            .request
            .options
            .epochs
            .map_or(format!("--steps {steps}"), |epochs| format!("--epochs {epochs}, or {steps} steps,"));
        ensure!(
            steps >= done,
            Usage,
            "{end} is below the {done} steps that the run has made; it counts from the run's start"
        );
        Ok((model, if folder.latest().exists() { planned.saving_again() } else { planned }))
    }

    /// As of the latest checkpoint or, if there is none yet, as the run began.
    fn find_model(&self) -> Result<FoundModel> {
        let (Self { folder, settings: Settings { request, .. }, .. }, progress) = (self, self.host.progress.clone());
        if folder.latest().exists() || request.model.is_empty() {
            let ModelOptions { weights, base, .. } = request.model_options.clone();
            let options = ModelOptions { weights, base, progress, ..ModelOptions::default() };
            // By way of `.`, so that a run called `tiny` or `gpt2` is not taken for that model.
            return FoundModel::find(&lasting_name(&Path::new(".").join(&folder.path).to_string_lossy()), &options);
        }
        self.model_at_start()
    }

    fn model_at_start(&self) -> Result<FoundModel> {
        let (Self { folder, settings: Settings { request, .. }, .. }, progress) = (self, self.host.progress.clone());
        // The run's own tokenizer has the template that it began with.
        let own = Place::Folder(folder.path.clone()).tokenizer()?;
        let mut request = request.clone();
        // With nothing trained yet, the base of new adapters is the model itself.
        if let Some(base) = request.model_options.base.take_if(|_| request.model_options.lora_rank.is_some()) {
            request.model = base;
        }
        let model = request.find_model(own.clone().filter(|_| is_preset(&request.model)), &progress)?;
        model.with_tokenizer(own)
    }

    pub fn resume(self, model: &FoundModel, planned: Planned) -> Result<Trainer> {
        let checkpoint = model.trained_file().filter(|_| self.folder.latest().exists());
        let mut trainer = Trainer::start(model, planned, checkpoint)?;
        if trainer.steps_done() > 0 && trainer.lacks_references() {
            let Request { model: name, model_checksum, .. } = &self.settings.request;
            let scored = self.model_at_start().and_then(|start| {
                ensure!(start.base_checksum()? == *model_checksum, Input, "it has changed since the run began");
                pollster::block_on(trainer.score_references_by(&start))
            });
            scored.map_err(|error| {
                error.within(format_args!(
                    "going on to pairs that the run has not met needs the model that it began with, {name}"
                ))
            })?;
        }
        self.run.map_or(Ok(()), |run| trainer.keep_in(run))?;
        Ok(trainer)
    }
}
