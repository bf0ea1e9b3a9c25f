//! Making a trainer: from a model in memory, or from a plan and perhaps a checkpoint.

use super::{Action, Trainer};
use crate::formats::checkpoint::State;
use crate::formats::run_record::Validations;
use crate::formats::tensor_file::TensorFile;
use crate::model::load::FoundModel;
use crate::train::clock::Clock;
use crate::train::preferences::Preferences;
use crate::train::ranks::Exchange;
use crate::train::run::checkpoint;
use crate::train::step::Step;
use crate::train::{Host, Planned, Request, TrainOptions};
use crate::{Dataset, Device, Model, Precision, Progress, Result};
use serde_json::json;
use web_time::Instant;

impl Trainer {
    /// Checks the options against the model, the data and the memory, and allocates all that training needs.
    /// Without `validation`, the end of `data` is held out.
    pub fn new(model: Model, data: Dataset, validation: Option<Dataset>, options: TrainOptions) -> Result<Self> {
        let (model, data) = (model.into_trainable()?, Vec::from_iter([data].into_iter().chain(validation)));
        let mut request = Request { options, ..Request::default() };
        request.model_options.weights = model.parameters().weights;
        if let Some(files) = data.iter().map(|data| data.files.as_deref().cloned()).collect::<Option<Vec<_>>>() {
            (request.data, request.data_options) = files[0].clone();
            request.val_data = files.get(1).map_or(Vec::new(), |(paths, _)| paths.clone());
        }
        // The plan counts the weights, which have their memory already.
        let mut device = model.device.pinned();
        device.memory_limit = device.free_memory().map(|free| free.saturating_add(model.parameters().bytes()));
        let prepare = |device: Device| -> Result<_> {
            let (host, architecture) = (Host::alone(device, Progress::silent()), &model.architecture);
            let planned = Planned::new(request.clone(), architecture, model.recipe, data.clone(), host)?;
            Ok((planned.allocate_step(architecture)?, planned))
        };
        match prepare(device) {
            Ok((step, planned)) => Self::assemble(model, planned, step, None),
            Err(error) => {
                let cpu = model.device.cpu_instead(error)?;
                let (step, planned) = prepare(cpu.clone())?;
                Self::assemble(pollster::block_on(model.copied_to(&cpu))?, planned, step, None)
            }
        }
    }

    /// With a `checkpoint`, it goes on from there; `model` then stands for that checkpoint's weights.
    pub(crate) fn start(model: &FoundModel, mut planned: Planned, checkpoint: Option<&TensorFile>) -> Result<Self> {
        let mut shared = json!(planned.options());
        (shared["data"], shared["version"]) = (json!(planned.fingerprints), json!(env!("CARGO_PKG_VERSION")));
        (shared["model"], shared["checkpoint"]) =
            (model.identity()?, json!(checkpoint.and_then(|file| file.metadata("state"))));
        // A rank with less memory may take more passes.
        shared["pass_tokens"] = json!(null);
        planned.host.ranks.agree(shared)?;
        let allocate = |planned: &Planned| -> Result<_> {
            let model = model.build_as(planned.stored(&model.architecture), &planned.host.device)?;
            // As it is stored, which decides the size of a chunk of logits.
            let step = planned.allocate_step(&model.architecture)?;
            Ok((model, step))
        };
        let (model, step) = allocate(&planned).or_else(|error| {
            planned.place_on(&planned.host.device.cpu_instead(error)?, &model.architecture, model.recipe())?;
            allocate(&planned)
        })?;
        Self::assemble(model, planned, step, checkpoint)
    }

    fn assemble(
        mut model: Model,
        mut planned: Planned,
        mut step: Step,
        checkpoint: Option<&TensorFile>,
    ) -> Result<Self> {
        model.origin.checkpoint = None;
        planned.prepare(&mut model)?;
        model
            .tokenizer
            .iter_mut()
            .zip(&planned.data.origin.layout)
            .for_each(|(tokenizer, layout)| tokenizer.adopt(layout));
        let mut preferences = planned.plan.dpo_beta.map(Preferences::new);
        let restore = |file| checkpoint::restore(&mut step.optimizer, preferences.as_mut(), &model, file);
        let State { step: updates, loss_scale, .. } = checkpoint.map_or(Ok(State::default()), restore)?;
        let loss_scale = loss_scale.filter(|_| planned.options().precision == Precision::F16);
        if loss_scale.is_some_and(|scale| scale.is_in_f32) && planned.plan.precision == Precision::F16 {
            planned.plan.precision = Precision::F32;
            planned.plan.notes.push("this run has outgrown the range of f16, and goes on in f32".to_owned());
        }
        let clock = planned.options().minutes.map(Clock::new);
        let first = [
            (clock.is_some(), Action::Rehearse),
            (true, Action::Announce),
            (preferences.is_some(), Action::ScoreReferences),
            (updates == 0 && planned.host.ranks.leads() && planned.validation.is_some(), Action::Validate),
        ];
        let mut trainer = Self {
            backend: planned.backend()?,
            exchange: Exchange::new(&planned.host.ranks),
            model,
            planned,
            step,
            preferences,
            clock,
            run: None,
            updates,
            loss_scale,
            queue: first.into_iter().filter_map(|(is_due, action)| is_due.then_some(action)).collect(),
            validations: Validations::default(),
            stopping: None,
            ended: false,
            started: Instant::now(),
            saved: (updates, Instant::now()),
        };
        trainer.list_needed_references();
        Ok(trainer)
    }
}
