//! A run that is killed, at any moment, goes on to the same bits.

use crate::checkpoints::{RUN, assert_same_run, start};
use crate::common::{Folder, SMALL, write_llama};
use std::time::{Duration, Instant};

/// Kills a run that saves after every step, which is most of its time, and resumes it each time.
fn kill_repeatedly(model: &str, kills: usize, seed: u64) {
    let (folder, mut mid_save) = (Folder::new(), 0);
    write_llama(&folder.path("llama"));
    // The end is out of reach until it is brought near.
    let train = |run, steps, every| {
        format!(
            "train {model} {RUN} --schedule constant --steps {steps} --sample-every 0 --save-every {every} --out {run}"
        )
    };
    let partial = folder.path("killed/latest.safetensors.partial");
    for (kill, moment) in tilegrad_native::plain::noise(kills, seed).into_iter().enumerate() {
        let command =
            if kill == 0 { train("killed", 1_000_000, 1) } else { "train --resume killed --json --device cpu".into() };
        // Every eighth is killed before it has printed anything, while it locks the run and cuts its metrics back.
        let lines = (kill + 1) % 8;
        let (mut child, started) = (start(&folder, &command, lines), Instant::now());
        if lines > 0 && kill % 5 == 0 {
            // On a slow disk, no other kill would wait long enough to meet a save.
            while !partial.exists() && started.elapsed() < Duration::from_secs(1) {
                std::thread::yield_now();
            }
        } else {
            std::thread::sleep(Duration::from_secs_f32(moment.abs() * if lines == 0 { 0.04 } else { 0.004 }));
        }
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(!output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"), "{output:?}");
        mid_save += usize::from(partial.exists());
    }
    assert!(mid_save > 0, "no kill came during a save");

    let metrics = folder.read_text("killed/metrics.jsonl");
    let steps = metrics.matches("\"event\":\"step\"").count() + 5;
    let resumed =
        folder.run(&format!("train --resume killed --steps {steps} --save-every 0 --json --device cpu")).succeeds();
    assert!(resumed.series("step", "step")[0] > kills as f64 / 2.0);
    folder.run(&train("whole", steps, 0)).succeeds();
    assert_same_run(&folder, "killed", "whole");
}

#[test]
fn fifty_kills_at_seeded_moments_lose_nothing() {
    kill_repeatedly(&SMALL.replace("--sample-every 0", ""), 50, 7);
}

#[test]
#[ignore = "takes half a minute"]
fn five_hundred_kills_of_a_whole_run_lose_nothing() {
    kill_repeatedly(&SMALL.replace("--sample-every 0", ""), 500, 8);
}

#[test]
#[ignore = "takes half a minute"]
fn five_hundred_kills_of_a_lora_run_lose_nothing() {
    kill_repeatedly("--model llama --lora-rank 4 --batch-size 1 --seq-len 8 --device cpu", 500, 9);
}
