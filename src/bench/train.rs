//! Whole training steps on random tokens, alternating with the machine's peak.

use super::limits::{peak_resident_mib, read_bandwidth};
use super::observed::{Observed, computes_in};
use super::profile::Profile;
use super::{median, random_ids};
use crate::files::read_small_text;
use crate::formats::config::Config;
use crate::model::Cost;
use crate::model::load::FoundModel;
use crate::{Dataset, Device, Event, Model, ModelOptions, Precision, Result, TrainOptions, Trainer};
use std::path::Path;
use std::sync::Arc;

/// The first steps touch new pages and compile pipelines.
const WARM_UP: u64 = 2;

#[derive(serde::Serialize)]
pub(crate) struct TrainReport {
    pub device: String,
    pub kernel: String,
    pub parameters: u64,
    pub batch_size: usize,
    pub seq_len: usize,
    /// The median step.
    pub step_ms: f64,
    pub tokens_per_second: f64,
    pub gflops: f64,
    pub precision: Precision,
    /// Of the instructions that its products use in that precision, and of those for f32.
    pub peak_gflops: Option<f64>,
    pub f32_peak_gflops: Option<f64>,
    /// All buffers on the device.
    pub memory_mib: u64,
    pub peak_rss_mib: Option<u64>,
    pub notes: Vec<String>,
    /// With a profile: the part of a mean step that is in no kernel, and runs on one thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub between_kernels_ms: Option<f64>,
    #[serde(flatten)]
    pub gpu: Option<GpuStep>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<KernelTime>,
    /// With a profile on a GPU: what the step would cost a large one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counted: Option<serde_json::Value>,
}

/// What one steady step asks of a GPU's queue.
#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct GpuStep {
    pub dispatches: u64,
    pub submissions: u64,
    pub waits: u64,
    /// Buffers, pipelines and bind groups.
    pub objects_created: u64,
    pub bytes_read: u64,
}

/// One operation's part of a step.
#[derive(serde::Serialize)]
pub(crate) struct KernelTime {
    pub name: &'static str,
    pub calls: u64,
    pub ms: f64,
    /// The longer of its arithmetic at the peak and its bytes at the memory's read rate.
    pub floor_ms: Option<f64>,
    /// On the CPU: the fewest pieces that any call offered its threads at once.
    pub fewest_pieces: Option<usize>,
    /// On the CPU: the time during which it offered fewer than 16.
    pub narrow_ms: Option<f64>,
}

/// A model, and how to train it.
pub(crate) struct Workload {
    pub found: FoundModel,
    pub options: TrainOptions,
}

impl Workload {
    /// With no `model`: random weights, in the `shape` of that config.json or else of GPT-2 124M.
    pub fn find(
        model: Option<&str>,
        shape: Option<&Path>,
        model_options: &ModelOptions,
        options: TrainOptions,
    ) -> Result<Self> {
        options.check()?;
        let found = match (model, shape) {
            (Some(name), _) => FoundModel::find(name, model_options)?,
            (None, Some(path)) => {
                let config =
                    Config::from_json(&read_small_text(path)?).map_err(|error| error.within(path.display()))?;
                FoundModel::random(config).adjusted(&path.to_string_lossy(), model_options)?
            }
            (None, None) => {
                FoundModel::random(Config::gpt2(50257, 1024, 12, 12, 768)).adjusted("d12", model_options)?
            }
        };
        Ok(Self { found, options })
    }

    /// The device that suits it, if `auto` has left that open.
    pub fn choose(&self, device: &Device) -> Result<Device> {
        let (batch_size, seq_len) = (self.options.batch_size.unwrap_or(1), self.options.seq_len.unwrap_or(1));
        let job = Cost::of_step(&self.found.architecture, batch_size.saturating_mul(seq_len) as u64, seq_len, 1);
        device.try_for(job, |device| Ok(device.pinned()))
    }
}

/// For so many `steps` on random tokens, and nothing else.
pub(super) fn trainer_for(model: Model, options: TrainOptions, steps: u64) -> Result<Trainer> {
    let batch_tokens = options.batch_size.unwrap_or(1).saturating_mul(options.seq_len.unwrap_or(1));
    let tokens = random_ids(batch_tokens.saturating_mul(8).clamp(1 << 14, 1 << 24), model.config().vocabulary, 1);
    let options =
        TrainOptions { steps: Some(steps), val_fraction: 0.0, sample_every: Some(0), lr: Some(1e-4), ..options };
    Trainer::new(model, Dataset::from_tokens(&tokens), None, options)
}

/// Times `options.steps` steps.
pub(crate) async fn run(device: &Device, Workload { found, options }: Workload, profile: bool) -> Result<TrainReport> {
    let steps = options.steps.unwrap_or(6);
    let bandwidth = profile.then(|| read_bandwidth(device)).flatten();
    // As the command line stores it.
    let precision =
        Some(options.precision).filter(|_| found.architecture.parameters.lora.is_some()).unwrap_or_default();
    let model = found.build_as(found.architecture.stored_for(device.precision_for(precision).0), device)?;
    let mut trainer = trainer_for(model, options, WARM_UP + steps)?;
    let profiled = profile.then(Arc::<Profile>::default);
    if let Some(observer) = profiled.clone() {
        trainer.wrap_backend(|inner| Observed { inner, observer });
    }

    let (precision, mut times, mut peaks) = (trainer.plan().precision, Vec::new(), [Vec::new(), Vec::new()]);
    #[allow(unused_mut)]
    let (mut gpu, mut memory_bytes) = (None, trainer.plan().buffer_bytes);
    loop {
        #[cfg(feature = "gpu")]
        let before = device.gpu.as_ref().map(|gpu| gpu.queue.counts());
        let Some(event) = trainer.next_event().await? else { break };
        #[cfg(feature = "gpu")]
        if let (Event::Step { .. }, Some((before, after))) =
            (&event, before.zip(device.gpu.as_ref().map(|gpu| gpu.queue.counts())))
        {
            memory_bytes = after.bytes_held;
            gpu = Some(GpuStep {
                dispatches: after.dispatches - before.dispatches,
                submissions: after.submissions - before.submissions,
                waits: after.waits - before.waits,
                objects_created: after.objects - before.objects,
                bytes_read: after.bytes_read - before.bytes_read,
            });
        }
        match event {
            Event::Step { step, .. } if step <= WARM_UP => drop(profiled.as_ref().map(|profiled| profiled.take())),
            Event::Step { step_ms, .. } => {
                times.push(step_ms);
                let in_f32 = device.peak_gflops();
                peaks[0].extend(if precision == Precision::F32 { in_f32 } else { device.peak_gflops_in(precision) });
                peaks[1].extend(in_f32);
            }
            _ => {}
        }
    }
    let mean_ms = times.iter().sum::<f64>() / steps as f64;
    let (plan, step_ms) = (trainer.plan(), median(times));
    let [peak, f32_peak] = peaks.map(|peaks| (!peaks.is_empty()).then(|| median(peaks)));
    let profile = profiled.iter().flat_map(|profiled| profiled.take()).map(|entry| KernelTime {
        name: entry.name,
        calls: entry.calls / steps,
        fewest_pieces: entry.fewest_pieces,
        narrow_ms: device.cpu.map(|_| entry.narrow_seconds * 1e3 / steps as f64),
        ms: entry.seconds * 1e3 / steps as f64,
        floor_ms: if computes_in(entry.name, precision) { peak } else { f32_peak }
            .zip(bandwidth)
            .map(|(peak, bandwidth)| (entry.flop / peak).max(entry.bytes / bandwidth) / 1e6 / steps as f64),
    });
    let profile: Vec<_> = profile.collect();
    Ok(TrainReport {
        notes: plan.notes.clone(),
        between_kernels_ms: profiled.as_ref().map(|_| mean_ms - profile.iter().map(|kernel| kernel.ms).sum::<f64>()),
        device: plan.device_name.clone(),
        kernel: plan.kernel.clone(),
        parameters: plan.parameters,
        batch_size: plan.batch_size,
        seq_len: plan.seq_len,
        step_ms,
        tokens_per_second: plan.tokens_per_step() as f64 / step_ms * 1e3,
        gflops: plan.flop_per_step / step_ms / 1e6,
        precision,
        peak_gflops: peak,
        f32_peak_gflops: f32_peak,
        memory_mib: memory_bytes >> 20,
        gpu,
        peak_rss_mib: peak_resident_mib(),
        profile,
        counted: None,
    })
}
