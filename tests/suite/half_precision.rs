//! `--precision f16`, and its loss scale.

use crate::common::{Folder, Outcome, SMALL, assert_contains, assert_within, write_llama, write_tensors};
use crate::released::stored_scale;

pub const ON_GPU: &str = "--device gpu --gpu-limits default";

/// Writes a Llama as `model`, and returns how to train it. Its first MLP's `up` is multiplied by `factor`, and its `down`
/// divided: the function stays the same, and the gradient between the two is divided too.
pub fn unbalanced(folder: &Folder, factor: f32) -> &'static str {
    let mut tensors = write_llama(&folder.path("model"));
    for (layer, factor) in [("up_proj", factor), ("down_proj", 1.0 / factor)] {
        let (_, values) = tensors.get_mut(&format!("model.layers.0.mlp.{layer}.weight")).unwrap();
        values.iter_mut().for_each(|value| *value *= factor);
    }
    write_tensors(folder.path("model/model.safetensors"), &tensors, safetensors::Dtype::F32);
    "train --model model --data tales --seq-len 16 --lr 1e-6 --sample-every 0 --val-fraction 0 --json"
}

/// Losses within 0.01, and the gradients' norms within 1%.
pub fn assert_steps_agree(in_f16: &Outcome, in_f32: &Outcome) {
    assert_within(&in_f16.series("step", "loss"), &in_f32.series("step", "loss"), 0.01);
    let [norms, expected] = [in_f16, in_f32].map(|run| run.series("step", "grad_norm"));
    let ratios = Vec::from_iter(norms.iter().zip(&expected).map(|(norm, expected)| norm / expected));
    assert_within(&ratios, &vec![1.0; expected.len()], 0.01);
}

#[test]
fn the_cpu_says_that_it_stays_in_f32_and_so_does_generation() {
    let (folder, train) = (Folder::new(), format!("train {SMALL} --data tales --steps 3 --json"));
    let [plain, asked] =
        ["f32", "f16"].map(|precision| folder.run(&format!("{train} --precision {precision}")).succeeds());
    assert_eq!(plain.series("step", "grad_norm"), asked.series("step", "grad_norm"));
    assert_contains(&asked.lines()[0].to_string(), &["only a GPU multiplies in f16", "\"precision\":\"f32\""]);
    let generated = folder.run("generate --model tiny --max-tokens 1 --device cpu --precision f16").succeeds();
    assert_contains(&generated.stderr, &["f16 is for training"]);
    folder.run("bench matmul 8x8x8 --device cpu --precision f16").fails(2, &["only a GPU with f16"]);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn an_adapter_without_f16_says_so() {
    let train =
        format!("train {} --data tales --dry-run --precision f16", SMALL.replace("cpu", "gpu --gpu-limits no-f16"));
    let planned = Folder::new().run(&train).succeeds();
    assert_contains(&(planned.stdout + &planned.stderr), &["has no f16 in its shaders, so this run is in f32"]);
}

/// f16 has 11 bits, so its results are near to PyTorch's f32, and not as near as f32's.
#[test]
#[ignore = "needs a GPU; a software one will do"]
fn gradients_are_pytorchs_but_for_rounding() {
    let device = crate::gpu::gpu("default");
    for name in ["gpt2", "qwen2", "llama-lora"] {
        let (error, place) = crate::pytorch::largest_error(name, &device, false, tilegrad::Precision::F16);
        assert!((1e-4..1e-2).contains(&error), "{place} of {name} is wrong by {error:e}");
    }
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn two_hundred_steps_end_where_f32_does() {
    let train = "train --layers 2 --heads 2 --width 48 --batch-size 4 --seq-len 32 --data tales --steps 200 --lr 3e-3 \
                 --eval-every 0 --eval-batches 8 --sample-every 0 --json";
    let [in_f32, in_f16] = ["--device cpu".to_owned(), format!("{ON_GPU} --precision f16")]
        .map(|how| Folder::new().run(&format!("{train} {how}")).succeeds());
    let losses = in_f16.series("eval", "loss");
    assert!(losses[1] < losses[0] - 2.0 && in_f16.series("step", "loss_scale").len() == 200, "{losses:?}");
    assert_within(&losses, &in_f32.series("eval", "loss"), 0.02);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn muon_and_preferences_follow_f32() {
    let folder = crate::preferences::with_pairs(20);
    let train = "train --model model --data pairs.jsonl --optimizer muon --steps 4 --lr 1e-3 --sample-every 0 --json";
    let [in_f32, in_f16] = ["--device cpu".to_owned(), format!("{ON_GPU} --precision f16")]
        .map(|how| folder.run(&format!("{train} {how}")).succeeds());
    assert!(in_f16.series("step", "loss_scale").len() == 4 && in_f16.series("step", "loss")[3] < 0.67);
    assert_steps_agree(&in_f16, &in_f32);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn an_overflow_lowers_the_scale_and_loses_no_batch_and_a_resumed_run_keeps_it() {
    let folder = Folder::new();
    let train = format!("{} --batch-size 2 --dropout 0.1", unbalanced(&folder, 1.0 / 1024.0));
    let in_f32 = folder.run(&format!("{train} --steps 4 --device cpu")).succeeds();
    let whole = folder.run(&format!("{train} --steps 4 {ON_GPU} --precision f16 --out whole")).succeeds();
    let scales = whole.series("step", "loss_scale");
    assert!(scales.len() == 4 && scales[0] < 256.0 * 32.0 && scales[3] >= 1.0, "{scales:?}");
    assert_steps_agree(&whole, &in_f32);

    folder.run(&format!("{train} --steps 2 {ON_GPU} --precision f16 --out parts")).succeeds();
    folder.run(&format!("train --resume parts --steps 4 {ON_GPU}")).succeeds();
    assert!(folder.read("parts/latest.safetensors") == folder.read("whole/latest.safetensors"));
    let stored = stored_scale(&folder, "parts");
    assert!(stored["exponent"] == scales[3].log2() as u64 && stored["clean_steps"].as_u64() > Some(0), "{stored}");
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn what_no_scale_cures_goes_on_in_f32_and_stays_there() {
    let folder = Folder::new();
    let train = format!("{} --batch-size 2 --dropout 0.1 {ON_GPU}", unbalanced(&folder, 1e6));
    let expected = folder.run(&format!("{train} --steps 3")).succeeds().series("step", "loss");
    let first = folder.run(&format!("{train} --steps 2 --precision f16 --out run")).succeeds();
    assert_contains(
        &first.stderr,
        &["At step 1 a weight or an activation is beyond the range of f16", "goes on in f32"],
    );
    let second = folder.run(&format!("train --resume run --steps 3 {ON_GPU} --json")).succeeds();
    assert_contains(&second.lines()[0].to_string(), &["outgrown the range of f16", "\"precision\":\"f32\""]);
    assert_eq!([first, second].map(|part| part.series("step", "loss")).concat(), expected);
}
