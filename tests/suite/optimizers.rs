//! Muon and AdamW in 8 bits: against PyTorch and f32, and through a checkpoint.

use crate::common::{Folder, SMALL, assert_within, cpu, fixture, options, read_tensors, steps};
use tilegrad::{Dataset, Device, Model, OptimizerKind, Trainer, block_on};

fn distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

pub fn check_muon_against_pytorch(device: &Device) {
    for name in ["gpt2-unusual", "qwen3"] {
        let [before, batch, expected] =
            ["model", "expected", "muon"].map(|file| read_tensors(fixture(&format!("{name}/{file}.safetensors"))));
        let data = Dataset::from_tokens(&Vec::from_iter(batch["tokens"].1.iter().map(|&token| token as u32)));
        let options = options(|o| {
            (o.steps, o.batch_size, o.seq_len, o.lr, o.weight_decay) = (Some(4), Some(3), Some(13), Some(0.01), 0.5);
            (o.overfit_batch, o.optimizer) = (true, Some(OptimizerKind::Muon));
        });
        let model = Model::load(fixture(name).to_str().unwrap(), device).unwrap();
        let mut trainer = Trainer::new(model, data, None, options).unwrap();
        let losses = Vec::from_iter(steps(&mut trainer).iter().map(|step| step[0]));
        for (series, tolerance) in [("losses", 1e-4), ("losses_in_bf16", 2e-3)] {
            assert_within(&losses, &tilegrad_native::plain::widen(&expected[series].1), tolerance);
        }
        for (parameter, (_, after)) in
            expected.iter().filter_map(|(key, value)| Some((key.strip_prefix("weight.")?, value)))
        {
            let ours = block_on(trainer.model().parameter(parameter)).unwrap();
            let error = distance(&ours, after) / distance(after, &before[parameter].1);
            assert!(error < 1e-3, "{parameter} of {name} on {device} is off by {error} of its move");
        }
    }
}

#[test]
fn muon_agrees_with_pytorch() {
    check_muon_against_pytorch(&cpu(None, 2));
}

/// The one run is stopped on the way, and goes on with other threads.
pub fn check_exact_resumes(device: &str) {
    for flags in ["--optimizer muon --block qwen3", "--optimizer adamw8"] {
        let folder = Folder::new();
        let train = format!("train {} {flags} --data tales --schedule constant", SMALL.replace("--device cpu", device));
        folder.run(&format!("{train} --steps 7 --out whole --threads 2")).succeeds();
        folder.run(&format!("{train} --steps 3 --out parts --threads 1")).succeeds();
        folder.run(&format!("train --resume parts --steps 7 --threads 3 {device}")).succeeds();
        assert!(folder.read("whole/latest.safetensors") == folder.read("parts/latest.safetensors"), "{flags}");
    }
}

#[test]
fn each_resumes_exactly() {
    check_exact_resumes("--device cpu");
}

#[test]
fn eight_bits_learn_as_f32_does_in_less_room() {
    let folder = Folder::new();
    let [exact, packed] = ["adamw", "adamw8"].map(|optimizer| {
        let flags = SMALL.replace("--width 16", "--width 64 --lr 3e-3 --steps 150 --eval-every 0 --json");
        let run =
            folder.run(&format!("train {flags} --data tales --optimizer {optimizer} --out {optimizer}")).succeeds();
        let saved = folder.read(&format!("{optimizer}/latest.safetensors")).len() as f64;
        [
            run.series("done", "last_loss")[0],
            run.series("plan", "buffer_bytes")[0],
            saved,
            run.series("plan", "parameters")[0],
        ]
    });
    assert_within(&[packed[0]], &[exact[0]], 0.01);
    // Of the eight bytes for each parameter, in memory and on the disk.
    assert_within(&[1, 2].map(|size| (exact[size] - packed[size]) / exact[3]), &[5.8; 2], 0.2);
}

#[test]
fn adapters_take_either_and_momentum_is_muons() {
    let folder = Folder::new();
    crate::common::write_llama(&folder.path("model"));
    let train =
        "train --model model --lora-rank 4 --data tales --steps 6 --overfit-batch --lr 1e-2 --device cpu --json";
    for optimizer in ["muon", "adamw8"] {
        let losses = folder.run(&format!("{train} --optimizer {optimizer}")).succeeds().series("step", "loss");
        assert!(losses[5] < losses[0] - 0.5, "{optimizer}: {losses:?}");
    }
    folder.run(&format!("{train} --momentum 0.9")).fails(2, &["--momentum is Muon's"]);
    folder.run(&format!("{train} --optimizer muon --momentum 1")).fails(2, &["--momentum must be"]);
}
