//! How long a piece of work takes on a device, from a few timed products.
#![cfg_attr(not(all(feature = "gpu", feature = "gui")), allow(dead_code))]

use super::measurements::{randomised, time};
use super::{Backend, Form, Memory, Output, Product};
use crate::Result;
use web_time::Instant;

/// For each timing, beyond its least of three turns.
const SECONDS: f64 = 0.03;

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
    pub(super) const USUAL: Self =
        Self { name: "a step of GPT-2", flop: 190e9, bytes: 5e9, operations: 444.0, waits: 1.0 };
}

/// A device's price for each part of a [`Job`].
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Speed {
    gflops: f64,
    gigabytes_per_second: f64,
    operation_seconds: f64,
    wait_seconds: f64,
}

impl Speed {
    pub fn seconds(self, job: Job) -> f64 {
        let moving = (job.flop / self.gflops + job.bytes / self.gigabytes_per_second) / 1e9;
        moving + job.operations * self.operation_seconds + job.waits * self.wait_seconds
    }

    pub fn best_with(self, other: Self) -> Self {
        Self {
            gflops: self.gflops.max(other.gflops),
            gigabytes_per_second: self.gigabytes_per_second.max(other.gigabytes_per_second),
            operation_seconds: self.operation_seconds.min(other.operation_seconds),
            wait_seconds: self.wait_seconds.min(other.wait_seconds),
        }
    }

    pub(super) fn is_plausible(&self) -> bool {
        self.gflops > 0.0 && self.gigabytes_per_second > 0.0 && self.operation_seconds.min(self.wait_seconds) >= 0.0
    }

    pub async fn measure(backend: &dyn Backend) -> Result<Self> {
        let (operation_seconds, with_wait) = product_seconds(backend, [32, 32, 32], 3).await?;
        let [m, n, k] = [256, 768, 768];
        let (arithmetic, _) = product_seconds(backend, [m, n, k], 0).await?;
        // A software GPU would take a minute over more than a cache holds.
        let [rows, cols] = [if arithmetic > 0.2 { 256 } else { 12_288 }, 2048];
        let (reading, _) = product_seconds(backend, [1, rows, cols], 0).await?;
        Ok(Self {
            gflops: 2e-9 * (m * n * k) as f64 / arithmetic,
            gigabytes_per_second: 4e-9 * (rows * cols) as f64 / reading,
            operation_seconds,
            wait_seconds: (with_wait - operation_seconds).max(0.0),
        })
    }
}

/// The time of a product among many, and the least of so many that are each waited for.
async fn product_seconds(backend: &dyn Backend, [m, n, k]: [usize; 3], waits: usize) -> Result<(f64, f64)> {
    let memory = &mut Memory::allocating(backend);
    let (a, b) = (randomised(backend, memory.tensor(m, k)?, 1.0, 1)?, memory.tensor(n, k)?);
    let (b, mut out) = (randomised(backend, b, 1.0, 2)?, memory.tensor(m, n)?);
    let mut multiply = || backend.matmul(Output::overwrite(&mut out), Product::new(Form::Forward, &a, &b));
    let (among_many, mut alone) = (time(backend, SECONDS, &mut multiply).await?, f64::INFINITY);
    for _ in 0..waits {
        let start = Instant::now();
        multiply()?;
        backend.finish().await?;
        alone = alone.min(start.elapsed().as_secs_f64());
    }
    Ok((among_many, alone))
}
