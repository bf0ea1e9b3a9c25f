//! How long a planned run will take, before anything is allocated for it.

use super::clock::FORWARD_SHARE;
use super::optimizer::update_flop;
use super::samples::SAMPLE_TOKENS;
use super::{Planned, Request};
use crate::Device;
use crate::backend::{Job, Speed};
use crate::data::Batches;
use crate::model::{Architecture, Cost};

/// A step's work is counted over so many steps, and at most so many windows of each.
const COUNTED: [usize; 2] = [16, 64];
/// Norms, attention and narrow products take their share, so a step gets this much of a large product's speed.
const EFFICIENCY: f64 = 0.75;

impl Planned {
    pub fn device(&self) -> &Device {
        &self.host.device
    }

    pub fn further_memory(&self) -> [i64; 2] {
        self.host.further_memory
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    /// At the `speed` of its device in f32, with validations and samples.
    pub fn seconds_at(&self, speed: Speed, model: &Architecture) -> f64 {
        let (plan, options) = (&self.plan, self.options());
        if let Some(minutes) = options.minutes {
            return 60.0 * minutes;
        }
        let (per_step, window_flop) = (plan.sequences_per_step() as f64, self.window_flop(model) / EFFICIENCY);
        let flop = per_step * window_flop + update_flop(plan.optimizer, &model.parameters);
        let step = speed.seconds(Job { flop, ..self.job(model) });
        let forward = FORWARD_SHARE * step / per_step * if model.parameters.lora.is_some() { 1.5 } else { 1.0 };

        let times = |every: Option<u64>| (plan.steps - 1).checked_div(every.unwrap_or(0)).unwrap_or(0) as f64 + 1.0;
        let references = plan.dpo_beta.map_or(0, |_| self.pairs_met(plan.steps) + self.validation_windows());
        let scored = (times(options.eval_every) + 1.0) * self.validation_windows() as f64 + references as f64;
        let samples = if options.sample_every == Some(0) { 0.0 } else { times(options.sample_every) };
        let sample = SAMPLE_TOKENS as f64 * speed.seconds(Cost::of_token_decoded(model));
        plan.steps as f64 * step + scored * forward + samples * sample
    }

    /// The mean operations for a window or a pair, with shared prefixes counted once.
    fn window_flop(&self, model: &Architecture) -> f64 {
        let (cost, mut batches) = (Cost::of(model), Batches::new(self.plan.pass_tokens));
        let (mut flop, taken) = (0.0, COUNTED[1].min(self.plan.batch_size));
        for updates in 0..COUNTED[0] as u64 {
            batches.start_pairs(&self.data, self.windows_of(0, updates).take(taken), 1.0);
            while let Some((batch, _)) = batches.next(&self.data) {
                flop += cost.of_batch(batch);
            }
        }
        flop / (COUNTED[0] * taken) as f64
    }
}
