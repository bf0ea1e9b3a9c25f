//! What users have stored must open in every later release. The files in each `fixtures/version-N` were written by the
//! first tilegrad with that version, with their paths made relative, and the figures here are what it went on to print.
//! Never change either.

use crate::common::{Folder, assert_within};
use serde_json::{Value, json};

fn stored() -> Folder {
    let folder = Folder::new();
    folder.copy_fixture("version-1", ".");
    folder
}

pub fn stored_scale(folder: &Folder, run: &str) -> Value {
    let bytes = folder.read(&format!("{run}/latest.safetensors"));
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    serde_json::from_str::<Value>(&header.metadata().as_ref().unwrap()["state"]).unwrap()["loss_scale"].take()
}

#[test]
fn runs_of_version_1_resume() {
    for (run, losses) in [("run", [3.062906, 2.988912, 2.98603]), ("lora-run", [3.075198, 3.027772, 3.065489])] {
        let folder = stored();
        let resumed = folder.run(&format!("train --resume {run} --steps 7 --device cpu --json")).succeeds();
        assert_within(&resumed.series("step", "loss"), &losses, 1e-5);
        let metrics = folder.read_text(&format!("{run}/metrics.jsonl"));
        assert_eq!(metrics.matches("\"event\":\"step\"").count(), 7);
    }
}

/// Their data would now give other tokens: a folder with a test split, a table and an array that were running text; a
/// long text under a tokenizer that prepends `▁`; and weights, tools and a base model's closing token that were ignored.
#[test]
fn runs_of_version_1_keep_reading_their_data_as_they_began() {
    let runs = [
        ("folder-run", [3.610145, 3.56997, 3.593522]),
        ("pieces-run", [5.928769, 5.879992, 5.837171]),
        ("template-run", [5.706259, 5.669912, 5.599651]),
    ];
    for (run, losses) in runs {
        let folder = stored();
        let resume =
            |steps| folder.run(&format!("train --resume {run} --steps {steps} --device cpu --json")).succeeds();
        assert_within(&[resume(5), resume(7)].map(|events| events.series("step", "loss")).concat(), &losses, 1e-5);
    }
}

/// Its template prints the date, its table has a title and a bad row, and its columns are named by flags.
#[test]
fn a_run_of_version_2_resumes() {
    let folder = Folder::new();
    folder.copy_fixture("version-2", ".");
    let resumed = folder.run("train --resume run --steps 7 --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss"), &[5.602102, 5.541877, 5.498755], 1e-5);
}

/// It stores what was asked beside what was settled, its patience, and how many examples a validation takes.
#[test]
fn a_run_of_version_3_resumes() {
    let folder = Folder::new();
    folder.copy_fixture("version-3", ".");
    let resumed = folder.run("train --resume run --epochs 2 --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss"), &[2.843477, 2.825490, 2.853868, 2.822786], 1e-5);
    assert_within(&resumed.series("eval", "loss"), &[2.827646, 2.817383], 1e-5);
    assert_within(&resumed.series("done", "loss_before"), &[2.971145], 1e-5);
}

/// It began on a GPU, whose rounding the losses have, and its scale has lasted three steps.
#[test]
fn a_run_in_f16_resumes_and_keeps_its_scale() {
    let folder = Folder::new();
    folder.copy_fixture("version-3", ".");
    let resumed = folder.run("train --resume f16-run --steps 6 --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss"), &[3.940459, 3.951514, 3.95936], 1e-4);
    let expected = json!({ "exponent": 13, "clean_steps": 6, "is_in_f32": false });
    assert_eq!(stored_scale(&folder, "f16-run"), expected);
}

/// It ran against the clock, which moved its end from step 30 to 34, and was stopped after step 8.
#[test]
fn a_run_with_muon_and_a_moved_end_resumes() {
    let folder = Folder::new();
    folder.copy_fixture("version-3", ".");
    let resumed = folder.run("train --resume muon-run --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss")[..3], &[2.416167, 2.374172, 2.319291], 1e-5);
    let rates = resumed.series("step", "lr");
    assert_within(&[rates[0], rates[rates.len() - 1], rates.len() as f64], &[0.0153318966, 0.001, 26.0], 1e-9);
}

/// Its checkpoint has moments in 8 bits, whose codes another kernel may round otherwise, and its pairs' reference.
#[test]
fn a_run_on_preferences_resumes() {
    let folder = Folder::new();
    folder.copy_fixture("version-3", ".");
    let resumed = folder.run("train --resume dpo-run --steps 7 --device cpu --json").succeeds();
    assert_within(&resumed.series("step", "loss"), &[0.687386, 0.687162, 0.693955], 1e-4);
    assert_within(&resumed.series("eval", "margin"), &[-0.008242], 1e-4);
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
