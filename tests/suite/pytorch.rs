//! Gradients and AdamW steps against PyTorch, on the models that tests/fixtures/make_fixtures.py makes.

use crate::common::{cpu, fixture, options, read_tensors};
use tilegrad::{Dataset, Device, Event, Model, Trainer, block_on};
use tilegrad_native::Kernel;

const FIXTURES: [&str; 2] = ["gpt2", "gpt2-unusual"];

/// The largest difference, over the largest expected value.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert!(actual.len() == expected.len() && actual.iter().all(|value| value.is_finite()));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, |largest, value| value.abs().max(largest));
    largest(&mut actual.iter().zip(expected).map(|(a, e)| a - e)) / largest(&mut expected.iter().copied())
}

fn check(name: &str, device: &Device, recompute: bool) {
    let expected = read_tensors(fixture(name).join("expected.safetensors"));
    let model = Model::load(fixture(name).to_str().unwrap(), device).unwrap();
    let data = Dataset::from_tokens(&expected["tokens"].1.iter().map(|&token| token as u32).collect::<Vec<_>>());
    let options = options(|o| {
        (o.steps, o.batch_size, o.seq_len, o.lr, o.weight_decay) = (Some(4), Some(3), Some(13), Some(3e-3), 0.5);
        (o.overfit_batch, o.recompute) = (true, recompute);
    });
    let (mut trainer, mut losses, mut norms) = (Trainer::new(model, data, None, options).unwrap(), vec![], vec![]);
    while let Some(event) = trainer.next() {
        let Event::Step { step, loss, grad_norm, .. } = event.unwrap() else { continue };
        losses.push(loss as f32);
        norms.push(grad_norm as f32);
        if step == 1 {
            // The norm, below, shows that there is no gradient besides these.
            for (parameter, (_, expected)) in
                expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("gradient.")?, value)))
            {
                let error = relative_error(&block_on(trainer.gradient(parameter)).unwrap(), expected);
                assert!(error < 1e-4, "the gradient of {parameter} of {name} on {device} is wrong by {error:e}");
            }
        }
    }
    for (actual, series) in [(losses, "losses"), (norms, "norms")] {
        assert!(
            relative_error(&actual, &expected[series].1) < 1e-4,
            "{series} of {name} on {device}: {actual:?}, not {:?}",
            expected[series].1
        );
    }
}

pub fn check_all(device: &Device) {
    for name in FIXTURES {
        [false, true].into_iter().for_each(|recompute| check(name, device, recompute));
    }
}

/// Under emulation, `TILEGRAD_TEST_KERNEL` names the one kernel to run, which must be available.
#[test]
fn every_cpu_kernel_matches_pytorch() {
    match std::env::var("TILEGRAD_TEST_KERNEL") {
        Ok(kernel) => check_all(&cpu(Some(&kernel), 2)),
        Err(_) => Kernel::available().iter().for_each(|kernel| check_all(&cpu(Some(kernel.name()), 2))),
    }
    assert_eq!(amx_model::instructions_run() > 0, std::env::var("TILEGRAD_AMX_MODEL").is_ok());
}
