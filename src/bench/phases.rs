//! Times the four parts of a step, which it tells apart by their operations.

use super::observed::{GRADIENT_NORM, LOSS, Observed, Observer, Operation, UPLOAD};
use crate::backend::Backend;
use crate::train::Piece;
use crate::{Event, Result, Trainer};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use web_time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Forward,
    Loss,
    Backward,
    Update,
}

#[derive(Default)]
struct Clock {
    /// Of the operations being enqueued.
    phase: Mutex<Option<Phase>>,
    /// When the device reached each phase.
    starts: Arc<Mutex<Vec<(Phase, Instant)>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer for Clock {
    fn observe(&self, backend: &dyn Backend, operation: Operation, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = *lock(&self.phase);
        let phase = match (operation.name, before) {
            (UPLOAD, _) | (_, None) => Phase::Forward,
            (LOSS, _) => Phase::Loss,
            (GRADIENT_NORM, _) => Phase::Update,
            (_, Some(Phase::Loss)) => Phase::Backward,
            (_, Some(same)) => same,
        };
        if lock(&self.phase).replace(phase) != Some(phase) {
            let starts = self.starts.clone();
            backend.when_finished(Box::new(move || lock(&starts).push((phase, Instant::now()))))?;
        }
        enqueue()
    }
}

/// A trainer whose steps are timed.
pub(crate) struct TimedTrainer {
    pub trainer: Trainer,
    clock: Arc<Clock>,
}

impl TimedTrainer {
    pub fn new(mut trainer: Trainer) -> Self {
        let clock = Arc::new(Clock::default());
        trainer.wrap_backend(|inner| Observed { inner, observer: clock.clone() });
        Self { trainer, clock }
    }

    /// Does the next piece of work. A step comes with its seconds in the forward pass, the loss, the backward pass and
    /// the update.
    pub async fn next_piece(&mut self) -> Result<(Piece, Option<[f64; 4]>)> {
        let piece = self.trainer.next_piece().await?;
        // A trainer leaves its update to run on, and here that is timed.
        self.trainer.model().backend().finish().await?;
        let (mut seconds, mut end) = ([0.0; 4], Instant::now());
        for (phase, start) in lock(&self.clock.starts).drain(..).rev() {
            seconds[phase as usize] += (std::mem::replace(&mut end, start) - start).as_secs_f64();
        }
        let is_step = matches!(piece, Piece::Event(Event::Step { .. }));
        Ok((piece, is_step.then_some(seconds)))
    }
}
