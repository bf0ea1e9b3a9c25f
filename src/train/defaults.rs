//! What a run does where its options are left open.

use super::options::{OptimizerKind, Schedule, TrainOptions};
use super::rates::Rates;
use crate::error::ensure;
use crate::model::{Architecture, Recipe};
use crate::{Dataset, Result};

/// In a validation: examples; or tokens of running text, when fine-tuning and from scratch.
const VALIDATION_EXAMPLES: u64 = 100;
const VALIDATION_TOKENS: [u64; 2] = [4096, 16384];

/// The fewest that `quick` takes unless it is told.
const QUICK_STEPS: u64 = 300;

impl Recipe {
    pub(crate) fn batch_size(self) -> usize {
        match self {
            Self::FineTuning => 4,
            Self::Classic => 12,
            Self::Quick => 16,
        }
    }

    /// Where one epoch has fewer.
    fn least_steps(self, in_three_epochs: u64) -> u64 {
        match self {
            Self::FineTuning => in_three_epochs.min(100),
            Self::Classic => 1000,
            Self::Quick => QUICK_STEPS,
        }
    }

    fn peak_rate(self, model: &Architecture, options: &TrainOptions, steps: u64) -> f64 {
        match (self, model.parameters.lora.is_some(), options.dpo_beta.is_some()) {
            (Self::FineTuning, false, false) => 1e-4,
            (Self::FineTuning, true, false) => 5e-4,
            (Self::FineTuning, false, true) => 2e-6,
            (Self::FineTuning, true, true) => 5e-5,
            (Self::Classic, ..) if model.config.width >= 768 => 6e-4,
            (Self::Classic, ..) => 1e-3,
            (Self::Quick, ..) => quick_rate(steps, model.config.width, options.optimizer == Some(OptimizerKind::Muon)),
        }
    }
}

/// To two figures. The best rate falls with the root of the steps, and Muon's move grows with the root of the width.
fn quick_rate(steps: u64, width: usize, by_muon: bool) -> f64 {
    let rate =
        (0.135 / (steps as f64).sqrt()).min(0.015) * (128.0 / width as f64).sqrt() / if by_muon { 1.0 } else { 3.0 };
    format!("{rate:.1e}").parse().unwrap_or(rate)
}

/// Fills in the optimiser, and how preferences are learned.
pub(super) fn settle_method(
    recipe: Recipe,
    options: &mut TrainOptions,
    data: &Dataset,
    validation: Option<&Dataset>,
) -> Result<()> {
    let usual = if recipe == Recipe::Quick { OptimizerKind::Muon } else { OptimizerKind::AdamW };
    if *options.optimizer.get_or_insert(usual) == OptimizerKind::Muon {
        options.momentum.get_or_insert(if recipe == Recipe::Quick { 0.8 } else { 0.95 });
    } else {
        ensure!(options.momentum.is_none(), Usage, "--momentum is Muon's; AdamW has --beta1");
    }
    ensure!(
        validation.is_none_or(|validation| validation.has_pairs() == data.has_pairs()),
        Input,
        "of the training and the validation data, only one has chosen and rejected replies; give both in the same shape"
    );
    if data.has_pairs() {
        ensure!(
            options.dropout == 0.0,
            Usage,
            "--dropout cannot be used with preferences, whose two replies must meet the same model"
        );
        options.dpo_beta.get_or_insert(0.1);
    } else {
        ensure!(
            options.dpo_beta.is_none(),
            Usage,
            "--dpo-beta needs rows with a `chosen` and a `rejected` reply, and no --reply-field; `tilegrad data` shows how these were read"
        );
    }
    Ok(())
}

/// Fills in the number of steps, the rates, and how often things happen.
pub(super) fn settle_steps(
    model: &Architecture,
    recipe: Recipe,
    options: &mut TrainOptions,
    steps_in_epoch: f64,
) -> Result<Rates> {
    let steps_in = |epochs: f64| (epochs * steps_in_epoch).ceil() as u64;
    let usual = if options.overfit_batch { 10 } else { steps_in(1.0).max(recipe.least_steps(steps_in(3.0))) };
    let steps = options.steps.or(options.epochs.take().map(steps_in)).unwrap_or(usual).max(1);
    options.steps = Some(steps);

    let usual_peak = recipe.peak_rate(model, options, steps);
    let peak = *options.lr.get_or_insert(usual_peak);
    let schedule = *options.schedule.get_or_insert(match recipe {
        Recipe::FineTuning if options.min_lr.is_none() => Schedule::Constant,
        Recipe::FineTuning | Recipe::Classic => Schedule::Cosine,
        Recipe::Quick => Schedule::Trapezoid,
    });
    let least = *options.min_lr.get_or_insert(if recipe == Recipe::Quick { 0.0 } else { peak / 10.0 });
    ensure!(least <= peak || schedule == Schedule::Constant, Usage, "--min-lr {least} is above --lr {peak}");
    let warmup = *options.warmup.get_or_insert(if recipe == Recipe::Classic && schedule != Schedule::Constant {
        (steps / 10).min(100)
    } else {
        0
    });
    let usual_interval = (steps / 8).max(50);
    let samples = options.eval_every.map_or(usual_interval, |every| if every == 0 { steps } else { every });
    options.sample_every.get_or_insert(if options.overfit_batch { 0 } else { samples });
    // A few examples can be learned by heart between two of the usual validations.
    let is_patient = options.patience.is_some_and(|patience| patience > 0);
    options.eval_every.get_or_insert(if is_patient {
        usual_interval.min(steps_in(1.0).max(5))
    } else {
        usual_interval
    });
    Ok(Rates { schedule, peak, least, warmup, steps, earlier_ends: Vec::new() })
}

/// Fixes how many examples or windows a validation takes. Unless it is given in batches, the batch size has no part in it.
pub(super) fn settle_validation(
    options: &mut TrainOptions,
    data: Option<&Dataset>,
    seq_len: usize,
    recipe: Recipe,
) -> Result<()> {
    ensure!(
        options.patience.unwrap_or(0) == 0 || (data.is_some() && options.eval_every != Some(0)),
        Usage,
        "--patience counts validations, and this run has none between its ends; give it validation data, and an --eval-every above 0"
    );
    let usual = match data.and_then(Dataset::example_count) {
        Some(_) => VALIDATION_EXAMPLES,
        None => (VALIDATION_TOKENS[usize::from(recipe.is_from_scratch())] / seq_len as u64).max(8),
    };
    options.count_validation_in_examples();
    options.eval_examples.get_or_insert(usual);
    Ok(())
}
