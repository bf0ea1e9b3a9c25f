//! The part of a plan that depends on the device: its precision, the rows of a pass, and the memory.

use super::footprint::Footprint;
use super::optimizer::update_flop;
use super::samples::SAMPLE_TOKENS;
use super::step::Step;
use super::{Plan, Planned, TrainOptions};
use crate::backend::{Backend, Job, LARGE_LOSS_BUDGET, Memory, loss_budget};
use crate::data::Batches;
use crate::error::{ensure, error};
use crate::generate::{Decoder, Room};
use crate::model::{Architecture, Capacity, Cost, Keep, Purpose, Recipe};
use crate::{Dataset, Device, Model, Precision, Result};
use indicatif::HumanBytes;
use std::sync::Arc;

/// In a narrower model, rounding the activations takes most of what integer products save.
const INT8_WIDTH: usize = 128;

impl Planned {
    /// One rank's part of a step.
    pub(super) fn job(&self, model: &Architecture) -> Job {
        let Plan { batch_size, seq_len, grad_accum, tokens, examples, .. } = self.plan;
        let len = examples.map_or(seq_len, |examples| (tokens / examples.max(1)) as usize);
        let job =
            Cost::of_step(model, (batch_size as u64 * grad_accum as u64).saturating_mul(len as u64), len, grad_accum);
        Job { flop: job.flop + update_flop(self.plan.optimizer, &model.parameters), ..job }
    }

    /// Makes `device` the run's. It may be called again, for another.
    pub(super) fn place_on(&mut self, device: &Device, model: &Architecture, recipe: Recipe) -> Result<()> {
        let [(_, old_note), (precision, note)] =
            [&self.host.device, device].map(|device| precision(device, model, self.options().precision));
        let plan = &mut self.plan;
        plan.notes.retain(|note| Some(note) != old_note.as_ref());
        plan.notes.extend(note);
        (plan.device, plan.device_name, plan.kernel, plan.precision) =
            (device.kind().to_owned(), device.name.clone(), device.kernel().to_owned(), precision);
        (self.host.device, self.has_large_loss_chunks) = (device.clone(), false);
        let model = self.stored(model);
        self.settle_memory(&model, recipe)?;
        self.enlarge_loss_chunks(&model);
        Ok(())
    }

    /// On a GPU, if they fit beside all else. They change how sums are rounded, so a run that had no room never takes them.
    fn enlarge_loss_chunks(&mut self, model: &Architecture) {
        if self.host.device.cpu.is_some() || self.request.has_small_loss_chunks {
            return;
        }
        self.has_large_loss_chunks = true;
        let (bytes, free) = (self.buffer_bytes(model, self.capacity()).ok(), self.host.device.free_memory());
        match bytes.filter(|&bytes| bytes == self.plan.buffer_bytes || free.is_some_and(|free| bytes <= free)) {
            Some(bytes) => (self.plan.buffer_bytes, self.plan.memory_bytes) = (bytes, bytes),
            None => (self.has_large_loss_chunks, self.request.has_small_loss_chunks) = (false, true),
        }
    }

    fn capacity(&self) -> Capacity {
        self.capacity_with(self.plan.pass_tokens, self.longest_window(), self.options().recompute)
    }

    /// The device, in the run's precision.
    pub(super) fn backend(&self) -> Result<Arc<dyn Backend>> {
        self.host.device.backend_in(self.plan.precision)
    }

    /// How the run stores a model that it loads itself. A program may go on to export the base, which must stay exact.
    pub(super) fn stored(&self, model: &Architecture) -> Architecture {
        model.stored_for(if self.host.owns_process { self.plan.precision } else { Precision::F32 })
    }

    /// A run in int8 also validates and samples in it. One in bf16 or f16 does those in f32.
    pub(super) fn prepare(&self, model: &mut Model) -> Result<()> {
        if self.plan.precision == Precision::Int8 { model.compute_in(Precision::Int8, true) } else { Ok(()) }
    }

    pub(super) fn allocate_step(&self, model: &Architecture) -> Result<Step> {
        self.step_in(&mut Memory::allocating(&*self.host.device.backend), model, self.capacity())
    }

    fn step_in(&self, memory: &mut Memory, model: &Architecture, capacity: Capacity) -> Result<Step> {
        Step::new(memory, model, capacity, self.loss_budget(model), self.plan.optimizer)
    }

    /// Most rows of examples have no target, so their logits get room for a little over a usual batch's.
    fn loss_budget(&self, model: &Architecture) -> usize {
        let small = loss_budget(model.config.vocabulary);
        let most = if self.has_large_loss_chunks { LARGE_LOSS_BUDGET } else { small };
        let Some(count) = self.plan.examples else { return most };
        let sampled = count.min(256);
        let targets: u64 = (0..sampled).map(|index| self.data.window(index * count / sampled, 0).targets).sum();
        let usual = 1.25 * (self.plan.sides() * self.plan.batch_size as u64) as f64 * targets as f64 / sampled as f64;
        ((4.0 * usual * model.config.vocabulary as f64) as usize).clamp(small / 4, most)
    }

    fn capacity_with(&self, rows: usize, positions: usize, recompute: bool) -> Capacity {
        let keep = match (recompute, self.plan.precision) {
            (true, _) => Keep::Nothing,
            (false, Precision::F32 | Precision::Int8 | Precision::F16) => Keep::F32,
            (false, Precision::Bf16) => Keep::Bf16,
        };
        Capacity { rows, positions, purpose: Purpose::Train(keep) }
    }

    /// Or pair.
    fn longest_window(&self) -> usize {
        let longest = |data: &Dataset| data.most_rows().unwrap_or(self.plan.seq_len);
        self.validation.iter().map(longest).fold(longest(&self.data), usize::max)
    }

    /// The rows that the median batch of examples needs. A pass with more than a ceiling would be no faster.
    /// Every rank goes by the first one's batches, since a run stores one figure for all.
    fn usual_rows(&self) -> usize {
        let ceiling = self.longest_window().max(if self.host.device.cpu.is_some() { 1024 } else { 2048 });
        let (mut batches, size) = (Batches::new(ceiling), self.plan.batch_size.min(ceiling + 1));
        let mut rows: [usize; 31] = std::array::from_fn(|updates| {
            batches.start_pairs(&self.data, self.windows_of(0, updates as u64).take(size), 1.0);
            batches.next(&self.data).filter(|&(_, is_last)| is_last).map_or(ceiling, |(batch, _)| batch.rows())
        });
        rows.sort_unstable();
        rows[rows.len() / 2]
    }

    fn buffer_bytes(&self, model: &Architecture, capacity: Capacity) -> Result<u64> {
        let (plan, device) = (&self.plan, &self.host.device);
        Memory::measure(&*device.backend, |memory| {
            let weights = &mut model.parameters.allocate(memory)?;
            model.add_copies(memory, weights, plan.precision, true)?;
            self.step_in(memory, model, capacity)?;
            // Ranks sum a copy of the gradients.
            (plan.ranks > 1 && device.cpu.is_some())
                .then(|| model.parameters.allocate_trainable(memory))
                .transpose()?;
            let longest = self.sample_exchanges().map(|[prompt, _]| prompt.len()).max().unwrap_or(0);
            let room = Room::for_one(model, SAMPLE_TOKENS + longest.clamp(1, capacity.positions));
            (self.options().sample_every != Some(0)).then(|| Decoder::new(memory, model, room)).transpose()
        })
    }

    /// Settles the rows of a pass, and the run's memory. If that does not fit, the error has settings that do.
    fn settle_memory(&mut self, model: &Architecture, recipe: Recipe) -> Result<()> {
        let (Plan { batch_size, seq_len, grad_accum, .. }, &TrainOptions { recompute, pass_tokens, .. }) =
            (self.plan.clone(), self.options());
        let (longest, device, process) = (self.longest_window(), &self.host.device, Footprint::of(self, model));
        let held = process.as_ref().map_or(0, |process| process.held);
        let limit = device.memory_limit.or_else(|| device.free_memory()?.checked_add(held)).unwrap_or(u64::MAX);
        let limit = limit.saturating_add_signed(self.host.further_memory[usize::from(device.cpu.is_none())]);
        let buffers = |rows, len, recompute| self.buffer_bytes(model, self.capacity_with(rows, len, recompute));
        let with_process = |buffers| process.as_ref().map_or(buffers, |process| process.with(buffers));
        ensure!(
            pass_tokens.is_none_or(|rows| rows >= longest),
            Usage,
            "--pass-tokens must hold the longest sequence, which has {longest} tokens; raise it, or lower --seq-len"
        );
        let fits = |rows, len, recompute| buffers(rows, len, recompute).is_ok_and(|bytes| with_process(bytes) <= limit);
        let most = |size: usize, len: usize| size.saturating_mul(len).min(pass_tokens.unwrap_or(usize::MAX));
        let mut rows = most(batch_size, longest);
        let is_open = pass_tokens.is_none() && self.plan.examples.is_some();
        if is_open {
            rows = self.usual_rows().max(longest);
            while rows > longest && !fits(rows, longest, recompute) {
                rows = longest.max(rows * 7 / 8);
            }
        }

        let problem = match buffers(rows, longest, recompute).map(|bytes| (bytes, with_process(bytes))) {
            Ok((buffer_bytes, needed)) if needed <= limit => {
                (self.plan.pass_tokens, self.plan.buffer_bytes) = (rows, buffer_bytes);
                self.plan.memory_bytes = process.map_or(needed, |process| needed.max(process.so_far()));
                // The split changes how sums are rounded, so a resumed run must have the same.
                self.request.options.pass_tokens = if is_open { Some(rows) } else { pass_tokens };
                return Ok(());
            }
            Ok((_, needed)) => {
                format!("this run needs {} of memory, and {} is free", HumanBytes(needed), HumanBytes(limit))
            }
            Err(beyond_the_device) => beyond_the_device.to_string(),
        };
        // First what leaves the result as it is, then shorter sequences.
        let smaller = (1..=batch_size)
            .rev()
            .filter(|&size| batch_size.is_multiple_of(size))
            .map(|size| (size, seq_len, recompute));
        let shorter =
            std::iter::successors(Some(seq_len), |&len| (len > 1).then_some(len / 2)).map(|len| (1, len, true));
        let fitting = smaller.chain(shorter).find(|&(size, len, recompute)| {
            let rows = longest.min(len * self.plan.sides() as usize);
            fits(most(size, rows), rows, recompute)
        });
        let remedy = match fitting {
            Some((size, len, recompute)) => {
                let (accumulate, recompute) =
                    (grad_accum * (batch_size / size), if recompute { " --recompute" } else { "" });
                format!("it would fit with --batch-size {size} --grad-accum {accumulate} --seq-len {len}{recompute}")
            }
            None if recipe.is_from_scratch() => "no batch is small enough, so choose a smaller model".to_owned(),
            None => "no batch is small enough, so try --lora-rank 8 --weights q4k, or a smaller model".to_owned(),
        };
        Err(error!(Memory, "{problem}; {remedy}"))
    }
}

/// The precision that a run will use, and what to say if it brings no gain, or if int8 would.
fn precision(device: &Device, model: &Architecture, wanted: Precision) -> (Precision, Option<String>) {
    let (has_frozen, is_wide) = (model.parameters.lora.is_some(), model.config.width >= INT8_WIDTH);
    let (precision, note) = device.precision_for_training(wanted);
    let own_note = match precision {
        Precision::Int8 if !has_frozen => {
            let note =
                "int8 is for frozen weights and all of these train, so this run is in f32; add --lora-rank to use it";
            return (Precision::F32, Some(note.to_owned()));
        }
        Precision::Int8 if !is_wide => Some("this model is so narrow that int8 is little faster than f32"),
        Precision::F32 if has_frozen && is_wide && device.precision_for(Precision::Int8).1.is_none() => {
            Some("--precision int8 should make this run faster on this processor, for nearly the same loss")
        }
        _ => None,
    };
    (precision, note.or(own_note.map(str::to_owned)))
}
