//! `--precision int8`: frozen products on integers, in training and in use.

use crate::common::{
    Folder, assert_contains, assert_within, cpu, options, steps, trainer_on_tales, weights, write_llama,
};
use serde_json::Value;
use tilegrad::{Model, ModelOptions, Precision};
use tilegrad_native::{Kernel, internal::gains_from_int8};

const TUNE: &str = "train --model llama --data text --lora-rank 4 --lr 1e-2 --sample-every 0 --device cpu --json";

fn start() -> Folder {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    folder.write("text", &tilegrad::TALES[..3000]);
    folder
}

fn notes(plan: &Value) -> String {
    plan["notes"].to_string()
}

#[test]
fn a_run_learns_as_in_f32_and_repeats_bit_for_bit() {
    let folder = start();
    let losses = |flags: &str| folder.run(&format!("{TUNE} {flags}")).succeeds().series("step", "loss");
    let (exact, whole) = (losses("--steps 6"), losses("--steps 6 --precision int8 --threads 3"));
    assert!(whole != exact && whole[5] < whole[0] - 0.2, "{whole:?}");
    assert_within(&whole, &exact, 0.05);
    assert_eq!(losses("--steps 6 --precision int8 --threads 1 --recompute"), whole);
    assert_eq!(losses("--steps 6 --precision int8 --weights q8"), whole);
    assert_eq!(losses("--steps 3 --precision int8 --out run"), whole[..3]);
    let resumed = folder.run("train --resume run --steps 6 --device cpu --json").succeeds();
    assert_eq!(resumed.series("step", "loss"), whole[3..]);
    let judged = folder.run("eval --model run --precision int8 --device cpu --json").json()["loss"].as_f64().unwrap();
    assert_within(&resumed.series("eval", "loss"), &[judged], 1e-5);
    for weights in ["bf16", "q4"] {
        let [rounded, widened] =
            ["int8", "f32"].map(|to| losses(&format!("--steps 2 --weights {weights} --precision {to}")));
        assert_ne!(rounded, widened);
        assert_within(&rounded, &widened, 0.05);
    }
}

#[test]
fn a_program_gets_the_same_steps_and_its_base_back_unchanged() {
    let (folder, mut lora) = (start(), ModelOptions::default());
    lora.lora_rank = Some(4);
    let train = |lora: &ModelOptions| {
        let model = Model::load_with(folder.path("llama").to_str().unwrap(), &cpu(None, 2), lora).unwrap();
        let before = weights(&model);
        let mut trainer = trainer_on_tales(model, options(|o| o.precision = Precision::Int8));
        let steps = steps(&mut trainer);
        let model = trainer.into_model();
        for ((name, after), before) in model.parameter_names().zip(weights(&model)).zip(before) {
            assert_eq!(after == before, !name.contains("lora_"), "{name}");
        }
        steps
    };
    let from_f32 = train(&lora);
    lora.precision = Precision::Int8; // which stores the base as the command line does
    assert_eq!(train(&lora), from_f32);
}

#[test]
fn the_plan_counts_both_copies_and_says_where_int8_helps() {
    let folder = start();
    let plan = |flags: &str| folder.run(&format!("{TUNE} --dry-run {flags}")).json();
    let bytes = |flags: &str| plan(flags)["buffer_bytes"].as_u64().unwrap();
    // A byte for each weight that the backward pass meets: the head, and every block's but for the first three layers.
    let met = 257 * 64 + 3 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64) - 64 * 64;
    let copies = bytes("--precision int8") - bytes("--weights q8");
    assert!((met..met * 3 / 2).contains(&copies), "{copies} for {met}");
    assert!(bytes("--precision int8") < bytes(""));

    let narrow = plan("--precision int8");
    assert!(narrow["precision"] == "int8" && notes(&narrow).contains("than f32") && !notes(&plan("")).contains("int8"));
    folder
        .run("train --layers 1 --width 256 --data text --steps 1 --sample-every 0 --device cpu --out wide")
        .succeeds();
    let wide = |flags: &str| {
        folder.run(&format!("train --model wide --data text --device cpu --json --dry-run {flags}")).json()
    };
    for &kernel in Kernel::available() {
        let [unasked, asked] =
            ["f32", "int8"].map(|to| notes(&wide(&format!("--lora-rank 4 --kernel {kernel} --precision {to}"))));
        assert_eq!(unasked.contains("--precision int8 should"), gains_from_int8(kernel), "{unasked}");
        assert_eq!(asked.contains("no faster than f32"), !gains_from_int8(kernel), "{asked}");
    }
    let whole = wide("--precision int8");
    assert!(whole["precision"] == "f32" && notes(&whole).contains("--lora-rank") && notes(&wide("")) == "[]");
}

#[test]
fn it_serves_evaluation_and_generation() {
    let folder = start();
    folder.run(&format!("{TUNE} --steps 5 --out run")).succeeds();
    let eval = |flags: &str| folder.run(&format!("eval --data text --json --device cpu {flags}")).json();
    let loss = |flags: &str| eval(flags)["loss"].as_f64().unwrap();
    let [exact, widened, rounded] =
        ["", "--weights q8", "--precision int8"].map(|flags| loss(&format!("--model run {flags}")));
    assert!(rounded != exact && rounded != widened);
    assert_within(&[rounded], &[exact], 0.02);
    let paired = eval("--model run --against base --precision int8");
    assert_eq!([&paired["loss"], &paired["against"]["loss"]], [rounded, loss("--model llama --precision int8")]);

    folder.write(
        "prompts.jsonl",
        ["Once upon a time there was", "The", "A small lamp"]
            .map(|text| format!("{{\"prompt\":\"{text}\"}}\n"))
            .concat(),
    );
    let generate = "generate --model run --data prompts.jsonl --max-tokens 12 --temperature 0 --precision int8 --json";
    let [alone, together] = [1, 3].map(|size| {
        let lines = folder.run(&format!("{generate} --device cpu --batch-size {size}")).succeeds().lines();
        crate::common::column(&lines, "text")
    });
    assert!(alone.len() == 3 && alone == together);
    let slow = folder.run(&format!("{generate} --kernel portable")).succeeds();
    assert_contains(&slow.stderr, &["no faster than f32"]);
}

#[test]
fn benchmarks_measure_against_the_peak_of_their_precision() {
    let folder = start();
    let bench = "bench train --model llama --lora-rank 2 --steps 1 --seq-len 8 --device cpu --json --precision";
    let [exact, rounded] = ["f32", "int8"].map(|precision| folder.run(&format!("{bench} {precision}")).json());
    assert!(exact["peak_gflops"] == exact["f32_peak_gflops"] && exact["precision"] == "f32");
    assert!(rounded["peak_gflops"] != rounded["f32_peak_gflops"] && rounded["precision"] == "int8");
    let product = "bench matmul 7x33x40 --precision int8 --millis 1 --device cpu --json";
    assert!(folder.run(product).json()["gflops"].as_f64().unwrap() > 0.0);
    folder.run(&format!("{product} --layout tn")).fails(2, &["--layout nn or nt"]);
    let generate = "bench generate --model llama --precision int8 --tokens 2 --device cpu --json --prompt-tokens";
    assert!(folder.run(&format!("{generate} 260")).json()["prompt_tokens_per_second"].as_f64().unwrap() > 0.0);
    folder.run(&format!("{generate} 301")).fails(2, &["at most 300"]);
}
