//! What scripts depend on: flags, JSON and exit statuses.

use crate::common::{Folder, SMALL, assert_contains};
use serde_json::Value;

#[track_caller]
fn assert_numbers(line: &Value, fields: &[&str]) {
    fields.iter().for_each(|field| assert!(line[field].as_f64().is_some_and(|value| value > 0.0), "{field} in {line}"));
}

#[test]
fn a_folder_of_notes_trains_with_no_other_flag_and_reports_each_event() {
    let folder = Folder::new();
    folder.write("notes/one.md", &tilegrad::TALES[..4000]);
    folder.run(&format!("train {SMALL} --data tales --steps 1 --out base")).succeeds();
    let run = folder.run("train --model base --data notes/ --out run --json").succeeds();
    let lines = run.lines();
    let mut kinds: Vec<_> = lines.iter().map(|line| line["event"].as_str().unwrap()).collect();
    kinds.dedup();
    assert_eq!(kinds[..3], ["plan", "eval", "step"]);
    assert_eq!(kinds[kinds.len() - 5..], ["eval", "checkpoint", "sample", "checkpoint", "done"]);
    assert_numbers(&lines[0], &["parameters", "tokens", "memory_bytes", "steps"]);
    assert_numbers(&lines[2], &["step", "loss", "grad_norm", "lr", "step_ms", "tokens_per_second"]);
    assert_eq!(folder.read("run/metrics.jsonl"), run.stdout.as_bytes());
    assert_numbers(
        &folder.run("eval --model run --data notes --seq-len 8 --json").json(),
        &["loss", "perplexity", "tokens"],
    );
    assert_numbers(
        &folder.run("generate --model run --prompt The --top-k 5 --top-p 0.9 --seed 1 --json").json(),
        &["tokens_per_second"],
    );
}

#[test]
fn off_a_terminal_the_lines_are_plain_and_without_out_nothing_is_written() {
    let folder = Folder::new();
    let run = folder.run(&format!("train {SMALL} --data tales --steps 2")).succeeds();
    assert_contains(&run.stdout, &["kernel", "parameters", "memory", "step    2  loss", "tokens/s", "validation loss"]);
    assert!(!(run.stdout + &run.stderr).contains(['\x1b', '\r']));
    folder.run(&format!("train {SMALL} --data tales --out run --dry-run --json")).json();
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 0);
}

#[test]
fn a_run_that_does_not_fit_is_refused_with_settings_that_do() {
    let folder = Folder::new();
    let train = "train --model mini --data tales --max-memory 500 --dry-run --device cpu";
    let refusal = folder.run(&format!("{train} --batch-size 64")).fails(1, &["this run needs", "500.00 MiB is free"]);
    let plan =
        folder.run(&format!("{train} --json {}", refusal.stderr.split_once("it would fit with").unwrap().1)).json();
    assert_eq!(plan["batch_size"].as_u64().unwrap() * plan["grad_accum"].as_u64().unwrap(), 64);
    // Sizes whose products pass 32 bits.
    folder.run("train --layers 1000 --width 1000000 --heads 1 --data tales --device cpu").fails(1, &["smaller model"]);
}

#[test]
fn bad_flags_exit_with_2_and_name_the_flag() {
    let folder = Folder::new();
    for flag in [
        "--steps 0",
        "--lr nan",
        "--dropout 1",
        "--batch-size 0",
        "--threads 0",
        "--heads 5",
        "--beta2 2",
        "--schedule steep",
        "--colour",
    ] {
        folder
            .run(&format!("train --model tiny --data tales --device cpu {flag}"))
            .fails(2, &[flag.split(' ').next().unwrap()]);
    }
    folder.run("generate --model tiny --top-p 0 --device cpu").fails(2, &["--top-p"]);
    folder.run("generate --model tiny --kernel abacus").fails(2, &["abacus", "portable"]);
    folder.run("bench matmul 4x4").fails(2, &["MxNxK"]);
    folder.run("train --model tiny --data missing.txt --device cpu").fails(1, &["missing.txt"]);
}

#[test]
fn benchmarks_report_their_figures() {
    let folder = Folder::new();
    let matmul = folder.run("bench matmul 33x65x17 --millis 1 --kernel portable --json").json();
    assert_eq!((matmul["shape"].as_str(), matmul["kernel"].as_str()), (Some("33x65x17"), Some("portable")));
    assert_numbers(&matmul, &["gflops", "peak_gflops"]);
    let train = folder.run("bench train --model tiny --steps 1 --profile --device cpu --json").json();
    assert_numbers(&train, &["step_ms", "gflops", "peak_gflops"]);
    assert_numbers(&train["profile"][0], &["calls", "ms", "floor_ms"]);
    assert_numbers(
        &folder.run("bench loss --tokens 70 --width 9 --vocab 300 --device cpu --json").json(),
        &["loss", "seconds"],
    );
    let ladder = folder.run("bench ladder --millis 1 --threads 2 --device cpu --json").succeeds().lines();
    assert!(ladder.len() >= 5 && ladder[0]["gain"] == 1.0);
}

#[test]
fn completions_are_generated() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert_contains(&Folder::new().run(&format!("completions {shell}")).succeeds().stdout, &["grad-accum"]);
    }
}
