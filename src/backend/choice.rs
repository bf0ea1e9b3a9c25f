//! What `--device auto` does where there is a GPU: each job goes to the device that is faster for it, and has room.
#![cfg_attr(not(feature = "gpu"), allow(dead_code))]

use super::{Device, Job, Speed};
use crate::{Error, ErrorKind, Progress, Result};
use std::sync::Arc;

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
impl Candidates {
    /// The device for the usual job, which can still make way for the other.
    pub(super) async fn measure(cpu: Device, gpu: Device, progress: &Progress) -> Result<Device> {
        let driver = gpu.gpu.as_ref().map(|gpu| gpu.driver.clone()).unwrap_or_default();
        let speed = async |device: Device, driver| -> Result<_> {
            let (identity, measure) = ([device.to_string(), driver], Speed::measure(&*device.backend));
            let speed =
                super::measurements::remembered("speed", identity, Speed::is_plausible, measure, progress).await?;
            Ok((device, speed))
        };
        let devices = [speed(cpu, crate::backend::processor()).await?, speed(gpu, driver).await?];
        let [(faster, _), _] = Arc::new(Self { devices, progress: progress.clone() }).ranked(Job::USUAL);
        Ok(faster)
    }
}
