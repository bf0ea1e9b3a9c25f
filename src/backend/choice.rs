//! What `--device auto` does where there is a GPU: each job goes to the device that is faster for it, and has room.
#![cfg_attr(not(feature = "gpu"), allow(dead_code))]

use super::Device;
use crate::{Error, ErrorKind, Progress, Result};
use std::sync::Arc;

/// The piece of work that a job repeats, such as a step or a token.
#[derive(Clone, Copy)]
pub(crate) struct Job {
    /// For the user: `a step`.
    pub name: &'static str,
    pub flop: f64,
    /// Of weights and the optimiser's state, which no cache holds.
    pub bytes: f64,
    pub operations: f64,
    /// Times that the host waits for a result.
    pub waits: f64,
}

impl Job {
    /// For work that is not known yet.
    const USUAL: Self = Self { name: "a step of GPT-2", flop: 190e9, bytes: 5e9, operations: 444.0, waits: 1.0 };
}

/// A device's price for each part of a [`Job`].
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Speed {
    gflops: f64,
    gigabytes_per_second: f64,
    operation_seconds: f64,
    wait_seconds: f64,
}

impl Speed {
    fn seconds(self, job: Job) -> f64 {
        let moving = (job.flop / self.gflops + job.bytes / self.gigabytes_per_second) / 1e9;
        moving + job.operations * self.operation_seconds + job.waits * self.wait_seconds
    }
}

pub(super) struct Candidates {
    /// The CPU, then the GPU.
    devices: [(Device, Speed); 2],
    progress: Progress,
}

impl Candidates {
    /// Both, each with the seconds that `job` takes there, the faster first.
    fn ranked(self: &Arc<Self>, job: Job) -> [(Device, f64); 2] {
        let timed = |(device, speed): &(Device, Speed)| {
            (Device { candidates: Some(self.clone()), ..device.clone() }, speed.seconds(job))
        };
        let mut ranked = self.devices.each_ref().map(timed);
        ranked.sort_by(|(_, one), (_, other)| one.total_cmp(other));
        ranked
    }

    fn announce(&self, device: &Device, why: impl std::fmt::Display) {
        self.progress.notice(&format!("Using the {}: {why}.", device.kind().to_uppercase()));
    }

    fn announce_no_room(&self, device: &Device, error: &Error) {
        let other = if device.cpu.is_some() { "GPU" } else { "CPU" };
        self.announce(device, format_args!("the {other} has no room ({error})"));
    }
}

impl Device {
    /// Makes `attempt` on this device or, if `auto` opened it, on the one that is faster for `job`; and then, if it
    /// runs out of memory there, on the other. It says which it took, and why.
    pub(crate) fn try_for<T>(&self, job: Job, mut attempt: impl FnMut(&Device) -> Result<T>) -> Result<T> {
        let Some(candidates) = &self.candidates else { return attempt(self) };
        let [(faster, less), (slower, more)] = candidates.ranked(job);
        match attempt(&faster) {
            Err(error) if error.kind() == ErrorKind::Memory => match attempt(&slower) {
                Err(again) if again.kind() == ErrorKind::Memory => Err(error),
                result => result.inspect(|_| candidates.announce_no_room(&slower, &error)),
            },
            result => result.inspect(|_| {
                let (name, gain, other) = (job.name, more / less, slower.kind().to_uppercase());
                candidates.announce(&faster, format_args!("{name} should be {gain:.1}× as fast as on the {other}"));
            }),
        }
    }

    /// As [`Device::try_for`], for work that says nothing of itself beforehand.
    pub(crate) fn for_usual_work(&self) -> Result<Device> {
        self.try_for(Job::USUAL, |device| Ok(device.clone()))
    }

    /// The CPU, if `error` is this GPU's running out of memory and `auto` chose it. Otherwise that error.
    pub(crate) fn cpu_instead(&self, error: Error) -> Result<Device> {
        let may_move = self.cpu.is_none() && error.kind() == ErrorKind::Memory;
        let Some(candidates) = self.candidates.as_ref().filter(|_| may_move) else { return Err(error) };
        let (cpu, _) = &candidates.devices[0];
        candidates.announce_no_room(cpu, &error);
        Ok(cpu.clone())
    }

    /// This device, whatever the job.
    pub(crate) fn pinned(&self) -> Device {
        Self { candidates: None, ..self.clone() }
    }
}

#[cfg(all(feature = "gpu", not(target_arch = "wasm32")))]
mod measuring {
    use super::{Arc, Candidates, Device, Job, Progress, Result, Speed};
    use crate::backend::measurements::{randomised, remembered, time};
    use crate::backend::{Backend, Form, Memory, Output, Product};
    use std::time::Instant;

    /// For each timing, beyond its least of three turns.
    const SECONDS: f64 = 0.03;

    impl Candidates {
        /// The device for the usual job, which can still make way for the other.
        pub(in crate::backend) async fn measure(cpu: Device, gpu: Device, progress: &Progress) -> Result<Device> {
            let driver = gpu.gpu.as_ref().map(|gpu| gpu.driver.clone()).unwrap_or_default();
            let speed = async |device: Device, driver| -> Result<_> {
                let (identity, measure) = ([device.to_string(), driver], Speed::measure(&*device.backend));
                let speed = remembered("speed", identity, Speed::is_plausible, measure, progress).await?;
                Ok((device, speed))
            };
            let devices = [speed(cpu, crate::backend::processor()).await?, speed(gpu, driver).await?];
            let [(faster, _), _] = Arc::new(Self { devices, progress: progress.clone() }).ranked(Job::USUAL);
            Ok(faster)
        }
    }

    impl Speed {
        fn is_plausible(&self) -> bool {
            self.gflops > 0.0 && self.gigabytes_per_second > 0.0 && self.operation_seconds.min(self.wait_seconds) >= 0.0
        }

        async fn measure(backend: &dyn Backend) -> Result<Self> {
            let (operation_seconds, with_wait) = product_seconds(backend, [32, 32, 32]).await?;
            let ([m, n, k], [rows, cols]) = ([256, 768, 768], [12_288, 2048]);
            let (arithmetic, _) = product_seconds(backend, [m, n, k]).await?;
            let (reading, _) = product_seconds(backend, [1, rows, cols]).await?;
            Ok(Self {
                gflops: 2e-9 * (m * n * k) as f64 / arithmetic,
                gigabytes_per_second: 4e-9 * (rows * cols) as f64 / reading,
                operation_seconds,
                wait_seconds: (with_wait - operation_seconds).max(0.0),
            })
        }
    }

    /// The time of a product among many, and of one that is waited for.
    async fn product_seconds(backend: &dyn Backend, [m, n, k]: [usize; 3]) -> Result<(f64, f64)> {
        let memory = &mut Memory::allocating(backend);
        let (a, b) = (randomised(backend, memory.tensor(m, k)?, 1.0, 1)?, memory.tensor(n, k)?);
        let (b, mut out) = (randomised(backend, b, 1.0, 2)?, memory.tensor(m, n)?);
        let mut multiply = || backend.matmul(Output::overwrite(&mut out), Product::new(Form::Forward, &a, &b));
        let (among_many, mut alone) = (time(backend, SECONDS, &mut multiply).await?, f64::INFINITY);
        for _ in 0..3 {
            let start = Instant::now();
            multiply()?;
            backend.finish().await?;
            alone = alone.min(start.elapsed().as_secs_f64());
        }
        Ok((among_many, alone))
    }
}
