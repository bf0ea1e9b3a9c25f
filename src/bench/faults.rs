//! What a trainer and a generator do when their back end fails, or makes them wait. Only a wrapper can show that.

use super::observed::{Observed, Observer, Operation};
use crate::backend::{Backend, Pending};
use crate::error::ensure;
use crate::{Dataset, Device, Event, GenerateOptions, Model, ModelOptions, Result, TrainOptions, Trainer, block_on};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

#[derive(Default)]
struct Faults {
    failing: Mutex<&'static str>,
    /// Bit by bit, whether each of the next waits is pending once.
    pending: Mutex<u64>,
}

impl Observer for Faults {
    fn observe(&self, _: &dyn Backend, operation: Operation, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        ensure!(operation.name != *self.failing.lock().unwrap(), Device, "{} has failed", operation.name);
        enqueue()
    }

    fn wait<'a>(&self, mut pending: Pending<'a>) -> Pending<'a> {
        let mut bits = self.pending.lock().unwrap();
        let mut is_pending = *bits & 1 == 1;
        *bits >>= 1;
        Box::pin(std::future::poll_fn(move |cx| match std::mem::take(&mut is_pending) {
            true => Poll::Pending,
            false => pending.as_mut().poll(cx),
        }))
    }
}

fn trainer() -> (Trainer, Arc<Faults>) {
    let (mut device, observer) = (Device::cpu().unwrap(), Arc::<Faults>::default());
    device.backend = Arc::new(Observed { inner: device.backend, observer: observer.clone() });
    let shape = ModelOptions { layers: Some(1), width: Some(16), context: Some(8), ..ModelOptions::default() };
    let model = Model::load_with("tiny", &device, &shape).unwrap();
    let data = Dataset::from_text(&crate::TALES[..2000], model.tokenizer().unwrap()).unwrap();
    let options =
        TrainOptions { steps: Some(3), save_every: Some(0), eval_batches: Some(1), ..TrainOptions::default() };
    (Trainer::new(model, data, None, options).unwrap(), observer)
}

fn saved_step(folder: &std::path::Path) -> u64 {
    let file = crate::formats::tensor_file::TensorFile::open(&folder.join("latest.safetensors")).unwrap();
    crate::formats::checkpoint::verify(&file).unwrap().unwrap().step
}

/// Polls once, and gives up unless that is enough.
fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

#[test]
fn the_steps_made_are_saved_before_an_error_but_half_an_update_is_not() {
    // They fail in a sample, in a validation, in the next step's gradient, and in its update.
    let cases = [("attention", 3, 3), ("norm", 3, 3), ("norm backward", 2, 2), ("adamw", 2, 0)];
    for (operation, after, saved) in cases {
        let ((mut trainer, faults), folder) = (trainer(), tempfile::tempdir().unwrap());
        block_on(trainer.save(folder.path())).unwrap();
        trainer.find(|event| matches!(event, Ok(Event::Step { step, .. }) if *step == after));
        if operation == "attention" {
            trainer.find(|event| matches!(event, Ok(Event::Eval { .. })));
        }
        *faults.failing.lock().unwrap() = operation;
        let error = trainer.find_map(Result::err).unwrap().to_string();
        assert!(error.starts_with(operation) && error.contains("--resume") == (saved > 0), "{error}");
        assert_eq!((saved_step(folder.path()), trainer.next().is_none()), (saved, true), "{operation}");
    }
}

#[test]
fn a_dropped_future_loses_and_repeats_nothing() {
    let outcome = |pending: u64| {
        let ((mut trainer, faults), folder) = (trainer(), tempfile::tempdir().unwrap());
        block_on(trainer.save(folder.path())).unwrap();
        *faults.pending.lock().unwrap() = pending;
        let events = std::iter::repeat_with(|| poll_once(trainer.next_event())).flatten().map_while(Result::unwrap);
        let summary = |event| match event {
            Event::Step { step, loss, .. } | Event::Eval { step, loss, .. } => format!("{step} {loss}"),
            Event::Sample { text, .. } => text,
            _ => String::new(),
        };
        let events: Vec<_> = events.map(summary).collect();

        *faults.pending.lock().unwrap() = pending;
        let mut generator = trainer.model().generate("The", &GenerateOptions::default()).unwrap();
        let pieces = std::iter::repeat_with(|| poll_once(generator.next_text())).flatten().map_while(Result::unwrap);
        (events, pieces.collect::<String>(), std::fs::read(folder.path().join("latest.safetensors")).unwrap())
    };
    let undisturbed = outcome(0);
    for pending in (0..48).map(|wait| 1 << wait).chain([u64::MAX, crate::mix(&[1])]) {
        assert!(outcome(pending) == undisturbed, "{pending:b}");
    }
}
