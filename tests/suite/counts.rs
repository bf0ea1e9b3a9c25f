//! What a step would cost a real GPU. The figures are counted, not timed, so they are exact.

use crate::common::Folder;
use serde_json::Value;

fn counted(arguments: &str) -> Value {
    let folder = Folder::new();
    folder.write("smollm2.json", include_str!("../peers/smollm2-135m.json"));
    folder.run(&format!("bench train --profile --steps 0 --json {arguments}")).json()["counted"].take()
}

fn kernel<'a>(counted: &'a Value, name: &str) -> &'a Value {
    counted["kernels"].as_array().unwrap().iter().find(|kernel| kernel["name"] == name).unwrap()
}

/// A change that moves these figures also changes them in docs/performance.md.
#[test]
fn three_steps_keep_their_figures() {
    let steps = [
        ("--batch-size 4 --seq-len 64", [342, 2323, 6922]),
        ("--batch-size 8 --seq-len 1024", [417, 573, 47_805]),
        ("--batch-size 4 --seq-len 512 --shape smollm2.json --lora-rank 8", [1319, 261, 21_748]),
    ];
    for (arguments, expected) in steps {
        let step = counted(arguments);
        let [dispatches, turns, bytes] =
            ["dispatches", "serial_turns", "bytes"].map(|name| step[name].as_u64().unwrap());
        assert_eq!([dispatches, turns, (bytes + 500_000) / 1_000_000], expected, "{arguments}");
        assert_eq!((&step["register_tiled_share"], &step["waits"]), (&1.0.into(), &1.into()), "{arguments}");
    }
}

#[test]
fn figures_agree_with_their_definitions() {
    let (step, tokens, width, vocabulary) = (counted("--batch-size 8 --seq-len 1024"), 8192.0, 768.0, 50257.0);
    let figure = |name, figure| kernel(&step, name)[figure].as_f64().unwrap();
    // Three products for each matrix and the head; seven for each query and key that it sees.
    let (matrices, pairs) = (12.0 * 12.0 * width * width + vocabulary * width, 12.0 * 8.0 * 1024.0 * 1025.0 / 2.0);
    assert_eq!(step["flop"], 6.0 * tokens * matrices + 7.0 * 2.0 * width * pairs);
    // A sequence has 32 × 33 / 2 tiles of 32 × 32 scores, each with four products.
    assert_eq!(figure("attention keys", "executed_flop"), 12.0 * 8.0 * 528.0 * 1024.0 * 4.0 * 2.0 * width);
    assert_eq!(figure("adamw", "bytes"), 7.0 * 4.0 * 124_439_808.0);
    // Two walks and a write, and three values for each token.
    assert_eq!(figure("loss", "bytes"), 4.0 * tokens * (3.0 * vocabulary + 3.0));
}

#[test]
fn any_batch_is_counted_and_a_bad_one_refused() {
    let folder = Folder::new();
    let text = folder.run("bench train --model tiny --profile --steps 0 --precision f16 --recompute").succeeds().stdout;
    crate::common::assert_contains(&text, &["Nothing here is measured", "tiled-f16 weight gradient", "serial turns"]);
    folder.run("bench train --model tiny --steps 0").fails(2, &["--steps"]);
    folder.run("bench train --profile --steps 0 --batch-size 100000").fails(1, &["it would fit with"]);
    folder.write("shape.json", "{");
    folder.run("bench train --profile --steps 0 --shape shape.json").fails(1, &["shape.json"]);
    let token = folder.run("bench generate --model tiny --profile --batch-size 9 --json").json();
    assert_eq!(token["counted"]["waits"], 1);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_real_step_makes_the_dispatches_that_are_counted() {
    let train = "bench train --model tiny --batch-size 1 --steps 1 --device gpu --gpu-limits default --json";
    let [real, profiled] = ["", "--profile"].map(|more| Folder::new().run(&format!("{train} {more}")).json());
    assert_eq!((&real["dispatches"], &real["waits"]), (&profiled["counted"]["dispatches"], &1.into()));
    assert!(profiled["profile"].as_array().is_some_and(|kernels| kernels.len() > 8), "{profiled}");
}
