//! `--device auto`. With `--gpu-limits` it considers a software GPU, and the tests choose that one's speeds.

use crate::common::{Folder, assert_contains, assert_within};
use serde_json::{Value, json};

const TINY: &str = "train --model tiny --data tales --sample-every 0 --eval-batches 1 --val-fraction 0.01 --json";

/// The CPU is given 100 GFLOP/s, and the GPU a hundred times that but a millisecond for each operation.
fn with_speeds() -> Folder {
    let folder = Folder::new();
    let measured = folder.run(&format!("{TINY} --dry-run --gpu-limits default")).succeeds();
    assert_contains(&measured.stderr, &["Using the ", "a step should be"]);
    let files: Vec<_> = std::fs::read_dir(folder.path(".cache/tilegrad")).unwrap().map(Result::unwrap).collect();
    assert_eq!(files.len(), 2);
    for file in files {
        folder.edit_json(&format!(".cache/tilegrad/{}", file.file_name().display()), |speed| {
            assert!(speed["gflops"].as_f64() > Some(0.0));
            let (gflops, operation) = if speed["key"][0].as_str().unwrap().starts_with("CPU") { (1e2, 0.0) } else { (1e4, 1e-3) };
            *speed = json!({ "key": speed["key"], "gflops": gflops, "gigabytes_per_second": gflops, "operation_seconds": operation, "wait_seconds": 0.0 });
        });
    }
    folder
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn each_job_goes_to_the_device_that_is_faster_for_it_and_has_room() {
    let folder = with_speeds();
    let plan = |flags: &str, why: &[&str]| -> Value {
        let outcome = folder.run(&format!("{TINY} --dry-run --gpu-limits default {flags}"));
        assert_contains(&outcome.stderr, why);
        outcome.json()["device"].clone()
    };
    assert_eq!(plan("--batch-size 1", &["Using the CPU", "as fast as on the GPU"]), "cpu");
    assert_eq!(plan("--batch-size 200", &["Using the GPU", "as fast as on the CPU"]), "gpu");
    assert_eq!(plan("--batch-size 1100", &["Using the CPU: the GPU has no room", "binds at most"]), "cpu");
    let generated = folder.run("generate --model mini --max-tokens 1 --gpu-limits default").succeeds();
    assert_contains(&generated.stderr, &["Using the CPU: a token should be"]);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn out_of_memory_on_the_gpu_it_goes_on_to_the_cpu() {
    let folder = with_speeds();
    for file in std::fs::read_dir(folder.path(".cache/tilegrad")).unwrap().map(Result::unwrap) {
        folder.edit_json(file.path().to_str().unwrap(), |speed| speed["operation_seconds"] = 0.into());
    }
    let moved = ["Using the GPU", "Using the CPU: the GPU has no room", "out of memory"];
    let train = "train --model mini --data tales --batch-size 1 --seq-len 8 --steps 1 --gpu-limits small-heap --json";
    folder.run(&format!("{train} --device gpu")).fails(1, &["out of memory"]);
    let at_the_start =
        folder.run(&format!("{train} --sample-every 0 --eval-batches 1 --context 16384 --out long")).succeeds();
    assert_contains(&at_the_start.stderr, &moved);
    assert_eq!(at_the_start.lines()[0]["device"], "cpu");

    // The weights fit, and then the keys and values do not.
    let generate =
        |flags| folder.run(&format!("generate --model long --max-tokens 16000 --top-k 0 --json {flags}")).succeeds();
    let [on_cpu, moving] = ["--device cpu", "--gpu-limits small-heap"].map(generate);
    assert_contains(&moving.stderr, &moved);
    assert_eq!(moving.json()["text"], on_cpu.json()["text"]);

    // Passes that, with 17 MiB of partial sums, fill the heap of 128 MiB so nearly that the first sample does not fit.
    let train = format!("{} --batch-size 64 --steps 3 --sample-every 1", TINY.replace("--sample-every 0", ""));
    let bytes = |rows| {
        let plan = folder.run(&format!("{TINY} --batch-size 64 --dry-run --pass-tokens {rows} --gpu-limits default"));
        plan.json()["buffer_bytes"].as_u64().unwrap()
    };
    let rows = 1000 + 1000 * ((111 << 20) - 300_000 - bytes(1000)) / (bytes(2000) - bytes(1000));
    let midway = folder.run(&format!("{train} --pass-tokens {rows} --gpu-limits small-heap")).succeeds();
    assert_contains(&midway.stderr, &moved);
    assert_eq!((&midway.lines()[0]["device"], midway.series("sample", "step").len()), (&"gpu".into(), 3));
    let expected = folder.run(&format!("{train} --device cpu")).succeeds();
    assert_within(&midway.series("step", "loss"), &expected.series("step", "loss"), 1e-4);
}
