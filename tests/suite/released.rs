//! What users have stored must open in every later release. The files in `fixtures/version-1` were written by the
//! first release, with their paths made relative, and the figures here are what it went on to print. Never change either.

use crate::common::{Folder, assert_within};

fn stored() -> Folder {
    let folder = Folder::new();
    folder.copy_fixture("version-1", ".");
    folder
}

#[test]
fn runs_of_version_1_resume() {
    for (run, losses) in [("run", [3.062906, 2.988912, 2.98603]), ("lora-run", [3.075198, 3.027772, 3.065489])] {
        let folder = stored();
        let resumed = folder.run(&format!("train --resume {run} --steps 7 --device cpu --json")).succeeds();
        assert_within(&resumed.series("step", "loss"), &losses, 1e-5);
        let metrics = String::from_utf8(folder.read(&format!("{run}/metrics.jsonl"))).unwrap();
        assert_eq!(metrics.matches("\"event\":\"step\"").count(), 7);
    }
}

/// Its dropout masks were laid over batches padded to their longest example, two batches to a step.
pub fn resume_the_chat_run(flags: &str) {
    let resumed = stored().run(&format!("train --resume chat-run --steps 7 --json {flags}")).succeeds();
    assert_within(&resumed.series("step", "loss"), &[5.0871997, 4.958426, 4.8267212], 1e-5);
    assert_within(&resumed.series("step", "grad_norm"), &[1.1024975, 1.1121009, 1.1185313], 1e-5);
    assert_within(&resumed.series("eval", "loss"), &[5.0915216], 1e-5);
}

#[test]
fn a_chat_run_of_version_1_with_dropout_and_accumulation_resumes() {
    for passes in ["", "--pass-tokens 90 --recompute", "--pass-tokens 9999"] {
        resume_the_chat_run(&format!("--device cpu {passes}"));
    }
}

#[test]
fn checkpoints_and_token_files_of_version_1_open() {
    let result = stored().run("eval --model run/best.safetensors --data tokens.bin --device cpu --json").json();
    assert_within(&[result["loss"].as_f64().unwrap()], &[3.011725], 1e-5);
}

#[test]
fn a_model_downloaded_from_the_page_of_version_1_opens() {
    let result = stored().run("eval --model downloaded.safetensors --data text.txt --device cpu --json").json();
    assert_within(&[result["loss"].as_f64().unwrap()], &[2.987561], 1e-5);
}

/// A run stores only the name `tales`, and refuses to resume on changed data.
#[test]
fn the_built_in_tales_are_as_released() {
    assert_eq!(crc32fast::hash(tilegrad::TALES.as_bytes()), 0xe5c6_fc7d);
}
