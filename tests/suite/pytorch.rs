//! Gradients and AdamW steps against PyTorch, on the models that tests/fixtures/make_fixtures.py makes.

use crate::common::{Tensors, cpu, fixture, options, read_tensors, steps};
use tilegrad::{Dataset, Device, Event, Model, ModelOptions, Precision, TrainOptions, Trainer, block_on};
use tilegrad_native::Kernel;

const FIXTURES: [&str; 13] = [
    "gpt2",
    "gpt2-unusual",
    "llama",
    "qwen2",
    "qwen3",
    "smollm3",
    "gemma3",
    "gpt2-lora",
    "llama-lora",
    "llama-lora-last",
    "qwen2-lora-saved",
    "qwen3-lora",
    "gemma3-lora",
];

/// The largest difference, over the largest expected value.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert!(actual.len() == expected.len() && actual.iter().all(|value| value.is_finite()));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, |largest, value| value.abs().max(largest));
    largest(&mut actual.iter().zip(expected).map(|(a, e)| a - e)) / largest(&mut expected.iter().copied())
}

/// Among the first step's gradients, and four steps' losses and norms; and where it is.
pub fn largest_error(name: &str, device: &Device, recompute: bool, precision: Precision) -> (f32, String) {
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

/// A trainer that has taken one step on all of a fixture's ragged examples, and that step's loss.
fn ragged_step(model: Model, expected: &Tensors, change: impl FnOnce(&mut TrainOptions)) -> (Trainer, f32) {
    let mut marked =
        expected["tokens"].1.iter().zip(&expected["learned"].1).map(|(&token, &learned)| (token as u32, learned > 0.0));
    let examples: Vec<Vec<_>> =
        expected["lengths"].1.iter().map(|&len| marked.by_ref().take(len as usize).collect()).collect();
    let mut options = options(|o| (o.steps, o.batch_size, o.lr) = (Some(1), Some(examples.len()), Some(0.0)));
    change(&mut options);
    let mut trainer = Trainer::new(model, Dataset::from_examples(&examples).unwrap(), None, options).unwrap();
    let loss = steps(&mut trainer)[0][0] as f32;
    (trainer, loss)
}

/// With shared prefixes, in one pass and in several, against each example alone.
fn check_ragged(name: &str, device: &Device) {
    let expected = read_tensors(fixture(name).join("ragged.safetensors"));
    for (batch_size, pass_tokens, recompute) in [(9, None, false), (9, Some(13), true), (3, Some(22), false)] {
        let model = Model::load(fixture(name).to_str().unwrap(), device).unwrap();
        let (trainer, loss) = ragged_step(model, &expected, |o| {
            (o.batch_size, o.grad_accum, o.pass_tokens, o.recompute) =
                (Some(batch_size), 9 / batch_size, pass_tokens, recompute)
        });
        // Up to their last targets the examples have 63 inputs, of which 26 are another's too.
        assert_eq!(trainer.plan().pass_tokens, pass_tokens.unwrap_or(37));
        assert!(relative_error(&[loss], &expected["loss"].1) < 1e-4, "the loss of {name} on {device}");
        for (parameter, (_, expected)) in
            expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("gradient.")?, value)))
        {
            let error = relative_error(&block_on(trainer.gradient(parameter)).unwrap(), expected);
            assert!(
                error < 1e-4,
                "{parameter} of {name} on {device}, in passes of {pass_tokens:?}, is wrong by {error:e}"
            );
        }
    }
}

/// Wherever the backward pass stops, what it did compute is whole. A new adapter's B is zero, so its gradient is
/// `scale * d_weight · Aᵀ`, from PyTorch's gradient for the weight beside it.
pub fn check_each_lowest_layer(device: &Device) {
    let llama =
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"].map(|target| ("llama", target));
    let gpt2 = ["c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"].map(|target| ("gpt2", target));
    let gemma = ["k_proj", "o_proj", "down_proj"].map(|target| ("gemma3", target));
    for ((name, target), blocks) in llama.into_iter().chain(gpt2).chain(gemma).flat_map(|case| [(case, 1), (case, 2)]) {
        let (expected, mut options) = (read_tensors(fixture(name).join("ragged.safetensors")), ModelOptions::default());
        (options.lora_rank, options.lora_targets, options.lora_layers) =
            (Some(2), vec![target.to_owned()], Some(blocks));
        let model = Model::load_with(fixture(name).to_str().unwrap(), device, &options).unwrap();
        let (trainer, _) = ragged_step(model, &expected, |o| o.pass_tokens = Some(30));
        let halves: Vec<_> = trainer.model().parameter_names().filter(|name| name.contains("lora_B")).collect();
        assert!(
            halves.len() == blocks && halves[blocks - 1].contains(if name == "gemma3" { ".2." } else { ".1." }),
            "{halves:?}"
        );
        for half in halves {
            let a = block_on(trainer.model().parameter(&half.replace("lora_B", "lora_A"))).unwrap();
            let d_weight = &expected[&half.replace("base_model.model", "gradient").replace("lora_B.", "")].1;
            let (inputs, outputs) = (a.len() / 2, d_weight.len() / (a.len() / 2));
            let at = |o: usize, i: usize| d_weight[if name == "gpt2" { i * outputs + o } else { o * inputs + i }];
            let d_b =
                |index: usize| 2.0 * (0..inputs).map(|i| at(index / 2, i) * a[index % 2 * inputs + i]).sum::<f32>();
            let error = relative_error(
                &block_on(trainer.gradient(half)).unwrap(),
                &(0..2 * outputs).map(d_b).collect::<Vec<_>>(),
            );
            assert!(error < 1e-4, "{half} on {device}, of {blocks} blocks, is wrong by {error:e}");
        }
    }
}

pub fn check_all(device: &Device) {
    FIXTURES.into_iter().for_each(|name| check_ragged(name, device));
    for (name, recompute) in FIXTURES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (error, place) = largest_error(name, device, recompute, Precision::F32);
        assert!(error < 1e-4, "{place} of {name} on {device} is wrong by {error:e}");
    }
}

/// bf16 keeps 8 bits of each operand, so it can agree only to a few percent; but it must not be f32.
#[test]
fn bf16_is_near_pytorch_whether_activations_are_stored_or_recomputed() {
    let kernel = std::env::var("TILEGRAD_TEST_KERNEL").ok();
    for name in ["gpt2", "llama-lora", "gemma3-lora"] {
        let [stored, recomputed] = [false, true]
            .map(|recompute| largest_error(name, &cpu(kernel.as_deref(), 2), recompute, Precision::Bf16).0);
        assert!(
            [stored, recomputed].iter().all(|error| (1e-3..0.05).contains(error)),
            "{name}: {stored}, {recomputed}"
        );
    }
}

/// Against PyTorch with the same rounding, which tests/fixtures/make_int8_fixtures.py adds.
#[test]
fn int8_matches_pytorch_on_every_kernel() {
    let named = std::env::var("TILEGRAD_TEST_KERNEL").ok();
    for kernel in named.map_or_else(|| Kernel::available().to_vec(), |name| vec![Kernel::named(&name).unwrap()]) {
        for name in FIXTURES.into_iter().filter(|name| name.contains("lora")) {
            let expected = read_tensors(fixture(name).join("int8.safetensors"));
            let tokens: Vec<_> = expected["tokens"].1.iter().map(|&token| token as u32).collect();
            let options = options(|o| {
                (o.steps, o.batch_size, o.seq_len) = (Some(1), Some(1), Some(tokens.len() - 1));
                (o.overfit_batch, o.precision) = (true, Precision::Int8);
            });
            let model = Model::load(fixture(name).to_str().unwrap(), &cpu(Some(kernel.name()), 2)).unwrap();
            let mut trainer = Trainer::new(model, Dataset::from_tokens(&tokens), None, options).unwrap();
            let loss = steps(&mut trainer)[0][0] as f32;
            assert!(relative_error(&[loss], &expected["loss"].1) < 1e-5, "the loss of {name} on {kernel}");
            for (parameter, (_, expected)) in
                expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("gradient.")?, value)))
            {
                let error = relative_error(&block_on(trainer.gradient(parameter)).unwrap(), expected);
                assert!(error < 1e-4, "{parameter} of {name} on {kernel} is wrong by {error:e}");
            }
        }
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
