//! What this machine can do at best, and what this process has used.

use crate::Device;
use rayon::prelude::*;
use std::time::Instant;
use tilegrad_native::internal::{Buffer, multiply_add_loop, sum_of_squares};

/// Runs `work` with the CPU's threads. `None` on a GPU.
fn on_cpu(device: &Device, work: impl Fn(tilegrad_native::Kernel) -> Option<f64> + Sync) -> Option<f64> {
    let ((kernel, _), mut result) = (device.cpu?, None);
    let mut run = || {
        result = work(kernel);
        Ok(())
    };
    device.backend.enqueue(&mut run).ok().and(result)
}

/// Multiply-adds on registers alone, on all the device's threads, for a twentieth of a second.
pub(crate) fn peak_gflops(device: &Device) -> Option<f64> {
    on_cpu(device, |kernel| {
        let rates = rayon::broadcast(|_| {
            let (start, mut flop) = (Instant::now(), 0.0);
            while start.elapsed().as_millis() < 50 {
                flop += multiply_add_loop(kernel, 20_000);
            }
            flop / start.elapsed().as_secs_f64() / 1e9
        });
        Some(rates.iter().sum())
    })
}

/// The rate at which the threads read 512 MiB, which is more than any cache holds, in GB/s.
pub(crate) fn read_bandwidth(device: &Device) -> Option<f64> {
    on_cpu(device, |kernel| {
        let mut buffer = Buffer::zeroed(128 << 20).ok()?;
        buffer.par_chunks_mut(1 << 20).for_each(|values| values.fill(1.0));
        let pass = |_| {
            let start = Instant::now();
            std::hint::black_box(sum_of_squares(kernel, &buffer));
            size_of_val(&*buffer) as f64 / start.elapsed().as_secs_f64() / 1e9
        };
        Some(super::median((0..7).map(pass).collect()))
    })
}

/// The most memory that this process has held, where the system tells.
pub(crate) fn peak_resident_mib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: u64 =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?.parse().ok()?;
    Some(kib >> 10)
}
