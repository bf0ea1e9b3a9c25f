//! Runs that are in folders.

use super::driver::{Window, losses};
use crate::common::{Folder, SMALL};

fn train(folder: &Folder, flags: &str) {
    folder.run(&format!("train {SMALL} --data tales {flags}")).succeeds();
}

#[test]
fn an_opened_run_shows_its_own_settings_and_is_judged_talked_to_exported_and_resumed() {
    let folder = Folder::new();
    ["run", "twin"]
        .into_iter()
        .for_each(|run| train(&folder, &format!("--steps 6 --lr 0.004 --warmup 2 --eval-every 2 --out {run}")));
    let window = &mut Window::open(&[("model", "mini"), ("dropout", "0.5")], &[folder.path("run")]);
    window.wait_for("run has finished");
    window.click("More settings");
    let shown = ["Steps", "Batch size", "Learning rate", "Warm-up steps", "Dropout", "Last rate"]
        .map(|name| window.value(name));
    assert_eq!(shown, ["6", "2", "0.004", "2", "", ""]);
    assert!(window.shows("tiny on tales"));

    window.click("5 Talk");
    window.fill("Longest reply", "12");
    window.say("Start of a text", "The heron");
    let written = folder
        .run_with("generate --model run --max-tokens 12 --device cpu --json --prompt", &["The heron"])
        .succeeds()
        .lines();
    let written = written.last().unwrap()["text"]
        .as_str()
        .unwrap()
        .replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}");
    assert!(window.texts().contains(&format!("The heron{written}")), "{written}: {:#?}", window.texts());

    window.click("4 Judge");
    window.click("At its best");
    window.click("Judge both");
    window.wait_for("The tuned model does better");
    let best = folder.run("eval --model run --checkpoint best --device cpu --json").json()["loss"].as_f64().unwrap();
    assert_eq!(window.after("Tuned model")[0], format!("{best:.4}"));

    window.click("6 Export");
    window.click("Hugging Face folder");
    window.fill("Save as", folder.path("run").to_str().unwrap());
    window.click("Export");
    window.wait_for("run is a run; export to another “Save as”.");
    window.fill("Save as", folder.path("hf").to_str().unwrap());
    window.click("Export");
    window.wait_for("Wrote ");
    assert!(folder.read_text("hf/README.md").contains("Before training"));

    // A setting that is changed meanwhile visibly goes back.
    window.click("3 Train");
    window.fill("Learning rate", "0.5");
    window.fill("Until step", "5");
    window.click("Resume");
    window.wait_for("“Until step” must be above the 6 steps");
    window.fill("Until step", "10");
    window.click("Resume");
    window.wait_until(|window| window.step() == 10 && window.enables("Start"));
    assert_eq!(["Steps", "Learning rate"].map(|name| window.value(name)), ["10", "0.004"]);
    folder.run("train --resume twin --steps 10 --device cpu").succeeds();
    assert!(folder.read("run/latest.safetensors") == folder.read("twin/latest.safetensors"));
}

#[test]
fn a_stopped_run_goes_on_as_if_it_had_never_stopped() {
    // With eight passes a step, it is nearly sure to be stopped in the middle of one.
    let flags = [("steps", "400"), ("grad-accum", "4"), ("pass-tokens", "16"), ("sample-every", "0")];
    let (folder, window) = (Folder::new(), &mut Window::small(&flags));
    window.start();
    window.click("Stop");
    window.wait_for("The run has made");
    window.click("Resume");
    window.wait_for("The run has finished");
    window.click("Save");
    window.save_as(&folder.path("run"));
    train(&folder, "--steps 400 --grad-accum 4 --pass-tokens 16 --out twin");
    assert_eq!(losses(&folder, "run"), losses(&folder, "twin"));
    assert!(folder.read("run/latest.safetensors") == folder.read("twin/latest.safetensors"));
}

#[test]
fn runs_are_compared_in_a_table_and_opened_from_it() {
    let folder = Folder::new();
    train(&folder, "--steps 3 --lr 0.001 --out runs/slow");
    train(&folder, "--steps 5 --lr 0.02 --out runs/fast");
    let window = &mut Window::open(&[], &[folder.path("runs/slow"), folder.path("runs/fast")]);
    window.wait_for("3 / 3");
    window.click("Runs");
    window.wait_for("0.02");
    assert!(window.shows("Learning rate") && !window.shows("Batch size"));
    for row in folder.run("runs runs --json").succeeds().lines() {
        assert!(window.texts().contains(&format!("{:.4}", row["last_loss"].as_f64().unwrap())));
    }
    window.click("Open fast");
    window.wait_for("5 / 5");
    assert_eq!(window.value("Learning rate"), "0.02");
}

#[test]
fn a_run_that_a_terminal_writes_is_followed() {
    let folder = Folder::new();
    train(&folder, "--steps 3 --out run");
    let window = &mut Window::open(&[], &[folder.path("run")]);
    window.wait_for("3 / 3");
    folder.run("train --resume run --steps 7 --device cpu").succeeds();
    window.wait_for("7 / 7");
    train(&folder, "--steps 2 --out run --overwrite");
    window.wait_for("2 / 2");
}

#[test]
fn runs_of_version_1_open() {
    let folder = Folder::new();
    folder.copy_fixture("version-1", ".");
    for path in ["run", "lora-run", "chat-run"].map(|run| folder.path(run)) {
        let steps = folder.run_with("runs --json", &[path.to_str().unwrap()]).json()["steps"].to_string();
        let window = &mut Window::open(&[], &[path]);
        window.wait_until(|window| window.value("Steps") == steps);
    }
}
