//! Gradients and AdamW steps against PyTorch, on the models that tests/fixtures/make_fixtures.py makes.

use crate::common::{cpu, fixture, options, read_tensors};
use tilegrad::{Dataset, Device, Event, Model, Precision, Trainer, block_on};
use tilegrad_native::Kernel;

const FIXTURES: [&str; 6] = ["gpt2", "gpt2-unusual", "llama", "qwen2", "gpt2-lora", "llama-lora"];

/// The largest difference, over the largest expected value.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert!(actual.len() == expected.len() && actual.iter().all(|value| value.is_finite()));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, |largest, value| value.abs().max(largest));
    largest(&mut actual.iter().zip(expected).map(|(a, e)| a - e)) / largest(&mut expected.iter().copied())
}

/// Among the first step's gradients, and four steps' losses and norms; and where it is.
fn largest_error(name: &str, device: &Device, recompute: bool, precision: Precision) -> (f32, String) {
    let expected = read_tensors(fixture(name).join("expected.safetensors"));
    let model = Model::load(fixture(name).to_str().unwrap(), device).unwrap();
    let data = Dataset::from_tokens(&expected["tokens"].1.iter().map(|&token| token as u32).collect::<Vec<_>>());
    let options = options(|o| {
        (o.steps, o.batch_size, o.seq_len, o.lr, o.weight_decay) = (Some(4), Some(3), Some(13), Some(3e-3), 0.5);
        (o.overfit_batch, o.recompute, o.precision) = (true, recompute, precision);
    });
    let (mut trainer, mut losses, mut norms) = (Trainer::new(model, data, None, options).unwrap(), vec![], vec![]);
    let mut errors = Vec::new();
    while let Some(event) = trainer.next() {
        let Event::Step { step, loss, grad_norm, .. } = event.unwrap() else { continue };
        losses.push(loss as f32);
        norms.push(grad_norm as f32);
        if step == 1 {
            // The norm, below, shows that there is no gradient besides these.
            for (parameter, (_, expected)) in
                expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("gradient.")?, value)))
            {
                errors.push((
                    relative_error(&block_on(trainer.gradient(parameter)).unwrap(), expected),
                    parameter.to_owned(),
                ));
            }
        }
    }
    errors.extend(
        [(losses, "losses"), (norms, "norms")]
            .map(|(actual, series)| (relative_error(&actual, &expected[series].1), series.to_owned())),
    );
    errors.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap()
}

pub fn check_all(device: &Device) {
    for (name, recompute) in FIXTURES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (error, place) = largest_error(name, device, recompute, Precision::F32);
        assert!(error < 1e-4, "{place} of {name} on {device} is wrong by {error:e}");
    }
}

/// bf16 keeps 8 bits of each operand, so it can agree only to a few percent; but it must not be f32.
#[test]
fn bf16_is_near_pytorch_whether_activations_are_stored_or_recomputed() {
    let kernel = std::env::var("TILEGRAD_TEST_KERNEL").ok();
    for name in ["gpt2", "llama-lora"] {
        let [stored, recomputed] = [false, true]
            .map(|recompute| largest_error(name, &cpu(kernel.as_deref(), 2), recompute, Precision::Bf16).0);
        assert!(
            [stored, recomputed].iter().all(|error| (1e-3..0.05).contains(error)),
            "{name}: {stored}, {recomputed}"
        );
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
