//! No run is ever lost.

use crate::common::{Folder, Outcome, SMALL, read_tensors};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

pub const RUN: &str =
    "--data tales --dropout 0.1 --grad-accum 2 --weight-decay 0.1 --eval-every 10 --eval-batches 1 --json";

/// The step and loss of each `step` line in the metrics.
fn recorded(folder: &Folder, run: &str) -> Vec<(f64, f64)> {
    let stdout = folder.read_text(&format!("{run}/metrics.jsonl"));
    let metrics = Outcome { code: None, stdout, stderr: String::new() };
    metrics.series("step", "step").into_iter().zip(metrics.series("step", "loss")).collect()
}

#[track_caller]
pub fn assert_same_run(folder: &Folder, run: &str, other: &str) {
    let state = |run: &str| {
        let mut tensors = read_tensors(folder.path(run).join("latest.safetensors"));
        tensors.remove("tilegrad.crc32");
        tensors
    };
    assert!(state(run) == state(other), "the weights or moments differ");
    assert_eq!(recorded(folder, run), recorded(folder, other));
}

/// Starts the binary, and returns once it has printed `lines` lines.
pub fn start(folder: &Folder, arguments: &str, lines: usize) -> Child {
    let mut command = folder.command(arguments);
    #[cfg(unix)]
    #[allow(unsafe_code)]
    // SAFETY: `signal` may be called between fork and exec. It undoes any `nohup` that the tests run under.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        });
    }
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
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
    for signal in ["INT", "TERM", "HUP"] {
        let child = start(&folder, &train(signal), 9);
        folder.shell(&format!("kill -{signal} {}", child.id())).succeeds();
        Outcome::from(child.wait_with_output().unwrap()).fails(130, &[&format!("tilegrad train --resume {signal}")]);
        let saved = recorded(&folder, signal).len() as f64;
        let resumed = folder.run(&format!("train --resume {signal} --threads 3 --device cpu --json")).succeeds();
        assert_eq!(resumed.series("step", "step")[0], saved + 1.0);
        assert_same_run(&folder, signal, "whole");
    }
}

#[cfg(unix)]
#[test]
fn under_nohup_a_closed_terminal_stops_nothing() {
    let folder = Folder::new();
    let script = format!(
        "mkfifo events; nohup \"$TILEGRAD\" train {SMALL} {RUN} --steps 600 > events &
         {{ head -n 3; kill -HUP $!; cat; }} < events > printed; wait $!"
    );
    folder.shell(&script).succeeds();
}

/// As on SMB and exFAT under macOS, by a library that replaces the C library's calls.
#[cfg(target_os = "linux")]
#[test]
fn a_disk_that_cannot_sync_fully_is_used_and_one_that_fails_is_not() {
    let folder = Folder::new();
    folder.write(
        "sync.c",
        "#include <errno.h>\nint fsync(int f) { errno = E; return -1; }\nint fdatasync(int f) { return fsync(f); }",
    );
    let train = |error| {
        let build = format!("cc -shared -fPIC -DE={error} sync.c -o sync.so");
        folder.shell(&format!(
            "{build} && LD_PRELOAD=./sync.so \"$TILEGRAD\" train {SMALL} --data tales --steps 1 --out {error}"
        ))
    };
    for error in ["ENOTSUP", "ENOTTY", "EINVAL"] {
        train(error).succeeds();
        assert!(folder.path(error).join("latest.safetensors").is_file());
    }
    train("EIO").fails(1, &["cannot write", "Input/output error"]);
}

#[cfg(unix)]
#[test]
fn metrics_that_cannot_be_written_do_not_cost_the_steps_made() {
    let folder = Folder::new();
    let train = |run| format!("train {SMALL} {RUN} --steps 1500 --save-every 0 --out {run}");
    folder
        .shell(&format!("ulimit -f 256; exec \"$TILEGRAD\" {}", train("run")))
        .fails(1, &["metrics.jsonl", "is saved in run"]);
    assert!(folder.run("train --resume run --json --device cpu").succeeds().series("step", "step")[0] > 300.0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_resume_reads_its_checkpoint_once_to_check_it_and_once_to_load_it() {
    let folder = Folder::new();
    folder
        .run("train --model tiny --batch-size 1 --data tales --val-fraction 0 --steps 1 --device cpu --out run")
        .succeeds();
    let io =
        folder.shell("\"$TILEGRAD\" train --resume run --device cpu > events && cat /proc/$$/io").succeeds().stdout;
    let read: f64 = io.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!((2.0..2.5).contains(&(read / folder.read("run/latest.safetensors").len() as f64)), "{io}");
}

#[test]
fn a_resume_that_validates_on_other_windows_still_keeps_the_best() {
    // One batch meets only the start of the held-out text, which is far easier than the rest, or far harder.
    let (letters, tales) = ("ab".repeat(400), &tilegrad::TALES[..800]);
    let cases =
        [(letters.clone() + tales, "ab".repeat(9) + tales, true), (letters.clone(), "zz".repeat(30) + &letters, false)];
    for (train, val, improves) in cases {
        let folder = Folder::new();
        folder.write("train", train);
        folder.write("val", val);
        let train =
            SMALL.replace("--batch-size 2", "--batch-size 1 --data train --val-data val --schedule constant --lr 1e-2");
        folder.run(&format!("train {train} --steps 20 --eval-batches 1 --out run")).succeeds();
        // A first resume that saves nothing must not make the old loss count again.
        folder.run("train --resume run --eval-batches 99 --device cpu").succeeds();
        let loss = |model| {
            folder.run(&format!("eval --model {model} --data val --json --device cpu")).json()["loss"].as_f64().unwrap()
        };
        let before = loss("run/best.safetensors");
        let resumed = folder.run("train --resume run --steps 60 --eval-every 60 --json --device cpu").succeeds();
        let now = resumed.series("eval", "loss")[0];
        assert_eq!(now < before, improves);
        crate::common::assert_within(&[loss("run/best.safetensors")], &[now.min(before)], 1e-5);
    }
}

#[test]
fn a_run_that_one_process_writes_is_refused_to_another() {
    let folder = Folder::new();
    let train = format!("train {SMALL} {RUN} --steps 900 --out run");
    let mut child = start(&folder, &train, 2);
    folder.run("train --resume run --device cpu").fails(1, &["another process"]);
    folder.run(&format!("{train} --overwrite")).fails(1, &["another process"]);
    child.kill().and_then(|()| child.wait()).unwrap();
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let folder = Folder::new();
    let train = |run, steps| format!("train {SMALL} {RUN} --schedule constant --steps {steps} --out {run}");
    folder.run(&train("whole", 9)).succeeds();
    folder.run(&train("run", 4)).succeeds();
    // Writes fail past 32 KiB or less, which is within the checkpoint.
    folder
        .shell("ulimit -f 32; exec \"$TILEGRAD\" train --resume run --steps 9 --device cpu")
        .fails(1, &["cannot write", ".safetensors"]);
    assert!(!folder.path("run-rescued-1").exists(), "a rescue that fails leaves nothing behind");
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
