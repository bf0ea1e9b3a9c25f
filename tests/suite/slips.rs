//! No slip of the user's loses work, and the plan's memory and disk hold.

use crate::checkpoints::{RUN, start};
#[cfg(unix)]
use crate::common::Outcome;
use crate::common::{Folder, SMALL, assert_contains, token_file};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Every file in the folder, with its bytes.
fn contents(folder: &Folder, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = walkdir::WalkDir::new(folder.path(name)).into_iter().map(|entry| entry.unwrap().into_path());
    files.filter(|path| path.is_file()).map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
}

/// Does `slip` to a run that is training, starts another in its place, and lets the first go on.
#[cfg(unix)]
fn replace_while_training(folder: &Folder, every: u32, slip: &str) -> Outcome {
    // The pipe holds fewer lines than these steps print, so the run waits for us.
    let train = |run| format!("train {SMALL} {RUN} --steps 600 --save-every {every} --out {run}");
    folder.run(&train("whole")).succeeds();
    let child = start(folder, &train("run"), 9);
    folder.shell(slip).succeeds();
    folder.run(&format!("train {SMALL} --data tales --steps 2 --seed 5 --out run")).succeeds();
    let (new_run, outcome) = (contents(folder, "run"), Outcome::from(child.wait_with_output().unwrap()));
    assert!(contents(folder, "run") == new_run, "the old process wrote into the new run");
    outcome
}

#[cfg(unix)]
#[test]
fn a_run_that_is_moved_goes_on_where_it_is_now() {
    for every in [0, 1] {
        let folder = Folder::new();
        let outcome = replace_while_training(&folder, every, "mkdir old && mv run old/moved").succeeds();
        assert_contains(&outcome.stderr, &["has been moved", "old/moved"]);
        crate::checkpoints::assert_same_run(&folder, "old/moved", "whole");
    }
}

#[cfg(unix)]
#[test]
fn a_run_that_is_deleted_is_saved_beside_where_it_was() {
    for every in [0, 7] {
        let folder = Folder::new();
        replace_while_training(&folder, every, "until rm -rf run; do :; done")
            .fails(1, &["deleted or replaced", "--resume run-rescued-1"]);
        folder.run("train --resume run-rescued-1 --device cpu").succeeds();
        crate::checkpoints::assert_same_run(&folder, "run-rescued-1", "whole");
    }
}

#[cfg(unix)]
#[test]
fn a_run_that_its_folder_can_no_longer_hold_is_saved_beside_it() {
    for slip in ["rm run/config.json", "mkdir run/latest.safetensors"] {
        let folder = Folder::new();
        let child = start(&folder, &format!("train {SMALL} {RUN} --steps 900 --out run"), 9);
        folder.shell(&format!("{slip}; kill -HUP {0}; kill -TERM {0}", child.id())).succeeds();
        Outcome::from(child.wait_with_output().unwrap()).fails(1, &["--resume run-rescued-1"]);
        folder.run("generate --model run-rescued-1 --max-tokens 1 --device cpu").succeeds();
    }
}

#[test]
fn no_output_replaces_an_input_or_part_of_a_run() {
    let folder = Folder::new();
    folder.write("notes/text", &tilegrad::TALES[..3000]);
    folder.write("tokens.bin", token_file(&[1, 2, 3]));
    folder.write("out.partial", "some text");
    folder.write("foreign/run.json", "{\"fingerprints\": 3}");
    let tune = "--data notes --steps 1 --batch-size 1 --seq-len 8 --sample-every 0 --device cpu";
    folder.run(&format!("train {SMALL} --data notes --steps 1 --out run")).succeeds();
    for (format, out) in [("hf", "base"), ("llmc", "model.bin")] {
        folder.run(&format!("export --model run --format {format} --out {out}")).succeeds();
    }
    folder.run(&format!("train --model base --lora-rank 2 {tune} --out lora")).succeeds();
    folder.run(&format!("train --model run --lora-rank 2 {tune} --out lora-of-run")).succeeds();
    std::fs::hard_link(folder.path("notes/text"), folder.path("hard")).unwrap();

    let own = (2, "own input");
    #[allow(unused_mut)]
    let mut cases = vec![
        (format!("train --model run {tune} --out run"), own),
        (format!("train --model run/latest.safetensors {tune} --out ./run/"), own),
        (format!("train --model lora-of-run {tune} --out run"), own),
        (format!("train --model tiny --tokenizer run {tune} --out run"), own),
        (format!("train --model tiny {tune} --out notes"), own),
        (format!("train --model tiny {tune} --val-data run/metrics.jsonl --text-field event --out run"), own),
        (format!("train --model lora {tune} --out base"), (1, "not from a run")),
        (format!("train --model tiny {tune} --out foreign"), (1, "not from a run")),
        (format!("train --model run {tune} --out new/../run"), own),
        ("export --model base --format hf --out new/deep/../../base".into(), own),
        ("export --model base --format hf --weights bf16 --out base".into(), own),
        ("export --model lora --format hf --out base".into(), own),
        ("export --model lora --format peft --out base".into(), own),
        ("export --model lora --format gguf --out base/config.json".into(), own),
        ("export --model model.bin --format llmc --out model.bin".into(), own),
        ("export --model model.bin --format llmc --out model.other".into(), own),
        ("export --model base --format hf --out foreign".into(), (1, "another program's")),
        ("export --model base --format gguf --out run/latest.safetensors".into(), (1, "part of the run")),
        ("tokenize --model tiny --data notes --out run/run.json".into(), (1, "part of the run")),
        ("tokenize --model tiny --data notes/text --out notes/text".into(), own),
        ("tokenize --model tiny --data notes --out hard".into(), own),
        ("tokenize --model tiny --data out.partial --out out".into(), own),
        ("tokenize --model base --data notes --out base/tokenizer.json".into(), own),
    ];
    #[cfg(unix)]
    {
        folder.shell("ln -s run to-run; ln -s base to-base; ln -s notes/text to-text").succeeds();
        cases.extend([
            (format!("train --model to-run {tune} --out run"), own),
            (format!("train --model lora-of-run {tune} --out to-run"), own),
            ("export --model lora --format hf --out to-base".into(), own),
            ("export --model base --format gguf --out to-run/latest.safetensors".into(), (1, "part of the run")),
            ("tokenize --model tiny --data to-text --out notes/text".into(), own),
        ]);
        folder
            .shell("\"$TILEGRAD\" tokenize --model tiny --data - --out hard --overwrite < hard")
            .fails(2, &["own input"]);
    }
    let before = contents(&folder, "");
    folder.run("tokenize --model tiny --data tokens.bin --out tokens.bin").fails(2, &["own input"]);
    folder.run("train --resume foreign --device cpu").fails(1, &["run.json"]);
    for (command, (code, message)) in cases {
        let outcome = folder.run(&format!("{command} --overwrite"));
        assert!(outcome.code == Some(code) && outcome.stderr.contains(message), "{command}: {}", outcome.stderr);
    }
    assert!(contents(&folder, "") == before);

    // An earlier release left its lock in whatever folder it was asked to resume.
    folder.write("foreign/.tilegrad-run", "");
    folder.run(&format!("train --model tiny {tune} --out foreign --overwrite")).fails(1, &["not from a run"]);
    folder.run("export --model lora --format gguf --out base/tuned.gguf --overwrite").succeeds();
    folder.run(&format!("train --model base {tune} --out lora --overwrite")).succeeds();
}

#[test]
fn a_resume_neither_goes_backwards_nor_starts_again_unasked() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --steps 5 --out run")).succeeds();
    let before = contents(&folder, "run");
    folder.run("train --resume run --steps 4 --device cpu").fails(2, &["--steps 4", "the 5 steps"]);
    let mut options = tilegrad::ResumeOptions::default();
    options.steps = Some(1);
    let refusal = tilegrad::Trainer::resume(folder.path("run"), &crate::common::cpu(None, 1), options).unwrap_err();
    assert_eq!(refusal.kind(), tilegrad::ErrorKind::Usage);
    std::fs::rename(folder.path("run/latest.safetensors"), folder.path("kept")).unwrap();
    folder.run("train --resume run --device cpu").fails(1, &["latest.safetensors", "saved at step 5", "missing"]);
    std::fs::rename(folder.path("kept"), folder.path("run/latest.safetensors")).unwrap();
    assert!(contents(&folder, "run") == before);
    folder.run("train --resume run --steps 5 --device cpu").succeeds();

    let mut child = start(&folder, &format!("train {SMALL} {RUN} --steps 600 --out young"), 3);
    child.kill().and_then(|()| child.wait()).unwrap();
    let again = folder.run("train --resume young --steps 2 --json --device cpu").succeeds();
    assert!(again.stderr.contains("from the beginning") && again.series("step", "step") == [1.0, 2.0]);
}

#[test]
fn the_plan_states_the_disk_and_refuses_one_that_is_too_small() {
    let folder = Folder::new();
    let vast =
        "train --layers 1000 --width 65536 --heads 64 --seq-len 1 --data tales --max-memory 99999999999 --device cpu";
    assert_contains(&folder.run(&format!("{vast} --dry-run")).succeeds().stdout, &["disk    1.28 PiB"]);
    folder.run(&format!("{vast} --out deep/run")).fails(1, &["needs 1.28 PiB of disk", "deep/run"]);
    assert!(!folder.path("deep").exists());

    let train = "train --model tiny --batch-size 1 --data tales --steps 2 --device cpu --out small --max-disk 15";
    folder.run(train).fails(1, &["room for 15.00 MiB", "--save-every 0"]);
    folder.run(&format!("{train} --save-every 0")).succeeds();
    folder.run("train --resume small --steps 3 --max-disk 15 --device cpu").fails(1, &["of disk"]);

    for (every, while_saving) in [(0, 0), (1, 1)] {
        let train =
            "train --model tiny --batch-size 1 --data tales --steps 2 --json --device cpu --out run --overwrite";
        let planned = folder.run(&format!("{train} --save-every {every}")).succeeds().series("plan", "disk_bytes")[0];
        let at_rest: usize = contents(&folder, "run").values().map(Vec::len).sum();
        let most = (at_rest + while_saving * folder.read("run/latest.safetensors").len()) as f64;
        assert!((most..1.05 * most).contains(&planned), "{planned} for {most}");
    }
}

/// The plan's memory, and the most that the process held by the time of its last event.
#[cfg(target_os = "linux")]
#[track_caller]
pub fn assert_memory_is_bounded(mut command: std::process::Command) {
    use std::io::BufRead;
    let mut child = command.arg("--json").stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let plan: serde_json::Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
    let status = format!("/proc/{}/status", child.id());
    // The figure only rises, and goes when the process ends.
    let high_water = || {
        std::thread::sleep(std::time::Duration::from_micros(200));
        let status = std::fs::read_to_string(&status).ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    let peak = 1024.0 * std::iter::from_fn(high_water).last().unwrap();
    assert!(lines.last().unwrap().contains("done") && child.wait().unwrap().success());
    let planned = plan["memory_bytes"].as_f64().unwrap();
    assert!((peak..1.1 * peak).contains(&planned), "{planned} planned and {peak} taken by {command:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn the_planned_memory_is_an_upper_bound_within_a_tenth() {
    let folder = Folder::new();
    folder.write("tokens.bin", token_file(&(0..40_000_000u32).map(|at| (at % 251) as u16).collect::<Vec<_>>()));
    for flags in [
        "--model tiny --data tales --out whole",
        "--model whole --lora-rank 8 --batch-size 16 --data tales --threads 6 --out lora",
        "--model mini --layers 2 --batch-size 2 --data tales --recompute --precision bf16 --out wide",
        "--model tiny --tokenizer byte --batch-size 24 --data tokens.bin --out mapped",
        "--resume whole",
        "--layers 1 --heads 8 --width 512 --seq-len 16 --batch-size 1 --data tales --threads 32",
    ] {
        let steps = if flags.contains("--resume") { 4 } else { 2 };
        assert_memory_is_bounded(
            folder.command(&format!("train {flags} --steps {steps} --eval-batches 1 --device cpu")),
        );
    }
}

#[cfg(unix)]
#[test]
fn escape_codes_stay_text() {
    let (folder, code) = (Folder::new(), "\u{1b}]0;title\u{7}\u{9b}2J\u{1b}[31m");
    let text = format!("{code} and some words. ").repeat(50);
    folder.write(&format!("text{code}"), tilegrad::TALES[..9000].to_owned() + &text);
    folder.write("rows.jsonl", serde_json::json!({ "text": text, code: 1 }).to_string());
    folder.write("odd.jsonl", serde_json::json!({ code: 1 }).to_string());
    folder.write("graph.csv", format!("a{code},b\n1,2\n").replace(';', ""));
    let train = SMALL.replace("--sample-every 0", "--tokenizer char --steps 1");
    let commands = [
        format!("train {train} --data text{code} --out run{code}"),
        format!("train --resume run{code} --steps 2 --json --device cpu"),
        format!("train {train} --data rows.jsonl"),
        format!("train {train} --data odd.jsonl"),
        format!("train {train} --data missing{code}"),
        format!("train {train} --data tales --schedule {code}"),
        format!("export --model run{code} --format hf --out hf{code}"),
        format!("generate --model run{code} --max-tokens 999 --json --device cpu"),
        "data --model tiny --data rows.jsonl".to_owned(),
        "data --model tiny --data rows.jsonl --json".to_owned(),
        "bfs graph.csv --source 1".to_owned(),
    ];
    for command in commands {
        let Outcome { stdout, stderr, .. } = folder.run(&command);
        let all = stdout + &stderr;
        assert!(!all.contains(|c: char| c.is_control() && c != '\n'), "{command:?}: {all:?}");
        assert!(
            all.contains('\u{fffd}') || all.contains("\\u009b") || command.contains("--schedule"),
            "{command:?}: {all}"
        );
    }
    let generated = folder.run(&format!("generate --model run{code} --max-tokens 999 --json --device cpu")).json();
    assert!(generated["text"].as_str().unwrap().contains('\u{9b}'), "JSON keeps the text itself");

    #[cfg(target_os = "linux")]
    {
        let on_terminal = folder
            .shell("script -qec '\"$TILEGRAD\" generate --model run* --max-tokens 999 --device cpu' /dev/null")
            .succeeds();
        assert!(on_terminal.stdout.contains('\u{fffd}') && !on_terminal.stdout.contains(['\u{1b}', '\u{9b}', '\u{7}']));
    }
}
