//! No run is ever lost.

use crate::common::{Folder, Outcome, SMALL, read_tensors};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

const RUN: &str =
    "--data tales --dropout 0.1 --grad-accum 2 --weight-decay 0.1 --eval-every 10 --eval-batches 1 --json";

/// The step and loss of each `step` line in the metrics.
fn recorded(folder: &Folder, run: &str) -> Vec<(f64, f64)> {
    let stdout = String::from_utf8(folder.read(&format!("{run}/metrics.jsonl"))).unwrap();
    let metrics = Outcome { code: None, stdout, stderr: String::new() };
    metrics.series("step", "step").into_iter().zip(metrics.series("step", "loss")).collect()
}

#[track_caller]
fn assert_same_run(folder: &Folder, run: &str, other: &str) {
    let state = |run: &str| {
        let mut tensors = read_tensors(folder.path(run).join("latest.safetensors"));
        tensors.remove("tilegrad.crc32");
        tensors
    };
    assert!(state(run) == state(other), "the weights or moments differ");
    assert_eq!(recorded(folder, run), recorded(folder, other));
}

/// Starts the binary, and returns once it has printed `lines` lines.
fn start(folder: &Folder, arguments: &str, lines: usize) -> Child {
    let mut child = folder.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines().take(lines).count(), lines);
    child
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_the_resumed_run_is_the_same_bit_for_bit() {
    let folder = Folder::new();
    // The pipe holds fewer lines than these steps print, so the run cannot end before the signal.
    let train = |run| format!("train {SMALL} {RUN} --steps 900 --out {run}");
    folder.run(&train("whole")).succeeds();
    for signal in ["INT", "TERM"] {
        let child = start(&folder, &train(signal), 9);
        folder.run(&format!("train --resume {signal} --device cpu")).fails(1, &["another process"]);
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &format!("kill -{signal} {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        Outcome::from(child.wait_with_output().unwrap()).fails(130, &[&format!("tilegrad train --resume {signal}")]);
        let saved = recorded(&folder, signal).len() as f64;
        let resumed = folder.run(&format!("train --resume {signal} --threads 3 --device cpu --json")).succeeds();
        assert_eq!(resumed.series("step", "step")[0], saved + 1.0);
        assert_same_run(&folder, signal, "whole");
    }
}

#[test]
fn fifty_kills_at_seeded_moments_lose_nothing() {
    let (folder, mut mid_save) = (Folder::new(), 0);
    let train = |run, every| format!("train {SMALL} {RUN} --steps 1500 --save-every {every} --out {run}");
    folder.run(&train("whole", 0)).succeeds();
    for (kill, moment) in tilegrad_native::plain::noise(50, 7).into_iter().enumerate() {
        // It saves after every step, which is most of its time.
        let mut child = start(
            &folder,
            &if kill == 0 { train("killed", 1) } else { "train --resume killed --json --device cpu".into() },
            1 + kill % 7,
        );
        std::thread::sleep(std::time::Duration::from_secs_f32(moment.abs() * 0.004));
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());
        mid_save += usize::from(folder.path("killed/latest.safetensors.partial").exists());
    }
    assert!(mid_save > 0, "no kill came during a save");
    assert!(
        folder.run("train --resume killed --save-every 0 --json --device cpu").succeeds().series("step", "step")[0]
            > 25.0
    );
    assert_same_run(&folder, "killed", "whole");
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let folder = Folder::new();
    let train = |run, steps| format!("train {SMALL} {RUN} --schedule constant --steps {steps} --out {run}");
    folder.run(&train("whole", 9)).succeeds();
    folder.run(&train("run", 4)).succeeds();
    // Writes fail past 32 KiB or less, which is within the checkpoint.
    let mut limited = std::process::Command::new("sh");
    limited.args([
        "-c",
        "ulimit -f 32; exec \"$0\" train --resume run --steps 9 --device cpu",
        env!("CARGO_BIN_EXE_tilegrad"),
    ]);
    Outcome::of(limited.current_dir(folder.path(""))).fails(1, &["cannot write", ".safetensors"]);
    assert_eq!(folder.run("train --resume run --json --device cpu").succeeds().series("step", "step")[0], 5.0);
    assert_same_run(&folder, "run", "whole");
}

#[test]
fn the_best_checkpoint_is_kept_beside_the_latest() {
    let folder = Folder::new();
    // The held-out letter only grows less likely, so the first checkpoint stays the best.
    folder.write("train", "ab".repeat(500));
    folder.write("val", "z".repeat(17));
    let run = folder
        .run(&format!(
            "train {SMALL} --data train --val-data val --steps 150 --lr 1e-2 --eval-every 2 --out run --json"
        ))
        .succeeds();
    let losses = &run.series("eval", "loss")[1..];
    let (best, last) = (losses.iter().copied().fold(f64::MAX, f64::min), losses[losses.len() - 1]);
    assert!(best < last - 0.1);
    let loss = |model| {
        folder.run(&format!("eval --model {model} --data val --json --device cpu")).json()["loss"].as_f64().unwrap()
    };
    crate::common::assert_within(&[loss("run/best.safetensors"), loss("run")], &[best, last], 1e-5);
}

#[test]
fn a_run_is_neither_overwritten_nor_resumed_on_other_terms() {
    let folder = Folder::new();
    folder.write("text", &tilegrad::TALES[..3000]);
    let train = format!("train {SMALL} --data text --steps 2 --out run");
    folder.run(&train).succeeds();
    let checkpoint = folder.read("run/latest.safetensors");
    folder.run(&train).fails(1, &["already holds a run", "--resume run", "--overwrite"]);
    folder.run("train --resume run --lr 0.1").fails(2, &["--lr cannot change"]);
    folder.run("train --resume run --batch-size 3 --device cpu").fails(2, &["must stay 2"]);
    folder.run("train --resume nothing --device cpu").fails(1, &["no run to resume"]);
    folder.write("text", tilegrad::TALES[..3000].replacen('e', "a", 1));
    folder.run("train --resume run --steps 4 --device cpu").fails(1, &["data has changed"]);
    assert!(folder.read("run/latest.safetensors") == checkpoint);

    folder.write("moved", &tilegrad::TALES[..3000]);
    folder.run("train --resume run --steps 4 --data moved --device cpu").succeeds();
    folder.run(&format!("{train} --overwrite")).succeeds();
    assert_eq!(recorded(&folder, "run").len(), 2);
}

#[test]
fn a_damaged_or_newer_checkpoint_is_detected() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --steps 2 --out run")).succeeds();
    let mut bytes = folder.read("run/latest.safetensors");
    bytes[30_000] ^= 1;
    folder.write("run/latest.safetensors", bytes);
    folder.run("train --resume run --device cpu").fails(1, &["latest.safetensors is damaged"]);
    folder.run("generate --model run --device cpu").fails(1, &["latest.safetensors is damaged"]);
    folder.edit_json("run/run.json", |settings| settings["version"] = 99.into());
    folder.run("train --resume run --device cpu").fails(1, &["version 99", "newer tilegrad"]);
}
