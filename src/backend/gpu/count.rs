//! What work would cost a real GPU, counted without running it. docs/gpu.md defines each figure.
#![cfg_attr(target_arch = "wasm32", allow(dead_code))]

use super::design::{Choices, Design};
use super::queue::{Dispatch, Queue};
use super::{FILLING, Gpu, Limits};
use crate::Result;
use std::sync::Arc;

/// Those of a dispatch that do not follow from its shader and its workgroups.
#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    pub flop: f64,
    /// With whole tiles.
    pub executed_flop: f64,
    pub bytes: u64,
    /// Trips of the busiest invocation through loops that read storage.
    pub turns: usize,
}

impl Figures {
    /// Of a kernel with no loop, which reads and writes so many f32 values in all.
    pub fn moving(values: usize) -> Self {
        Self { bytes: 4 * values as u64, turns: 1, ..Self::default() }
    }

    pub fn in_turns(self, turns: usize) -> Self {
        Self { turns, ..self }
    }
}

/// A GPU on paper. Its times rank kernels, and are not speeds.
struct Nominal {
    flop_per_second: f64,
    bytes_per_second: f64,
    lanes: f64,
}

/// An M2 Max and an RTX 4090, as their makers give them.
const NOMINAL: [Nominal; 2] = [
    Nominal { flop_per_second: 13.6e12, bytes_per_second: 400e9, lanes: 4864.0 },
    Nominal { flop_per_second: 82.6e12, bytes_per_second: 1008e9, lanes: 16_384.0 },
];

impl Nominal {
    /// A launch, and the longest of the arithmetic, the traffic and the latency.
    fn seconds(&self, sum: &Sum, bytes_per_fma: f64) -> f64 {
        let efficiency = (1.0 / bytes_per_fma).min(0.7) * (sum.invocations as f64 / (2.0 * self.lanes)).min(1.0);
        let arithmetic = sum.executed_flop / (self.flop_per_second * efficiency);
        5e-6 + arithmetic.max(sum.bytes as f64 / (0.8 * self.bytes_per_second)).max(0.5e-6 * sum.serial_turns as f64)
    }
}

/// The figures of some dispatches.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub(crate) struct Sum {
    pub dispatches: u64,
    pub underfilled: u64,
    pub invocations: u64,
    pub flop: f64,
    pub executed_flop: f64,
    /// In kernels that read at most two bytes for a multiply-add.
    pub register_tiled_flop: f64,
    pub bytes: u64,
    /// The turns of those that are underfilled.
    pub serial_turns: u64,
    /// On each nominal GPU.
    #[serde(skip)]
    pub seconds: [f64; 2],
}

impl std::ops::AddAssign for Sum {
    fn add_assign(&mut self, more: Self) {
        self.dispatches += more.dispatches;
        self.underfilled += more.underfilled;
        self.invocations += more.invocations;
        self.flop += more.flop;
        self.executed_flop += more.executed_flop;
        self.register_tiled_flop += more.register_tiled_flop;
        self.bytes += more.bytes;
        self.serial_turns += more.serial_turns;
        self.seconds = [0, 1].map(|gpu| self.seconds[gpu] + more.seconds[gpu]);
    }
}

/// A sum for each kernel, by its name.
#[derive(Default)]
pub(crate) struct Tally(pub std::collections::BTreeMap<String, Sum>);

impl Tally {
    pub(super) fn add(&mut self, &Dispatch { shader, groups, figures, .. }: &Dispatch) {
        let (Figures { flop, executed_flop, bytes, turns }, invocations) = (figures(), groups * shader.invocations());
        let (underfilled, bytes_per_fma) = (u64::from(invocations < FILLING), shader.bytes_per_fma());
        let sum = Sum {
            dispatches: 1,
            underfilled,
            invocations: invocations as u64,
            flop,
            executed_flop,
            register_tiled_flop: if bytes_per_fma <= 2.0 { flop } else { 0.0 },
            bytes,
            serial_turns: underfilled * turns as u64,
            seconds: [0.0; 2],
        };
        *self.0.entry(shader.name()).or_default() +=
            Sum { seconds: NOMINAL.map(|gpu| gpu.seconds(&sum, bytes_per_fma)), ..sum };
    }
}

impl Gpu {
    /// One that runs nothing, and whose queue keeps a tally. Its settings are those of a large tuned GPU.
    pub fn counting() -> Result<Self> {
        let limits = Limits { submission_cost: 2e11, ..Limits::binding(u64::MAX) };
        let choices = |small, large| Choices { designs: [[small, large, small]; 3], ..Choices::all(small) };
        let in_f16 = choices(Design::TILED_F16[0], Design::TILED_F16[1]);
        let gpu = Self::new(Queue::new(None, limits)?, choices(Design::TILED[0], Design::TILED[3]))?;
        Ok(Self { f16_choices: Some(Arc::new(move |_| Ok(in_f16))), ..gpu })
    }
}
