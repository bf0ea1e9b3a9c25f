//! Every control in every state, and that no model is lost on the way between states.

use super::driver::{ENDLESS, SMALL, Window};
use crate::common::{Folder, assert_contains};
use eframe::egui::{Event, Key, Modifiers, PointerButton, ViewportCommand, ViewportId};
use egui_kittest::kittest::NodeT;
use std::collections::BTreeMap;

const TABS: [&str; 8] = ["1 Data", "2 Model", "3 Train", "4 Judge", "5 Talk", "6 Export", "Runs", "Benchmark"];
/// Those that only change what is shown.
const VIEWS: [&str; 9] =
    ["Light", "Dark", "Dismiss", "By step", "By time", "Log scale", "Smooth", "More settings", "Size and tokenizer"];
/// Those that the engine's state enables one by one.
const ACTIONS: [&str; 12] = [
    "Start",
    "Pause",
    "Resume",
    "Stop",
    "Save",
    "Judge both",
    "Stop judging",
    "Send",
    "Stop reply",
    "Export",
    "Run on each engine",
    "Stop benchmark",
];

/// Goes through every tab. Of [`ACTIONS`], just the `enabled` must be so, and the settings of a run all or none.
#[track_caller]
fn assert_enables(window: &mut Window, enabled: &[&str], may_edit: bool) {
    window.ready(enabled[0]);
    let (mut actions, mut settings) = (BTreeMap::new(), 0);
    for (index, tab) in TABS.into_iter().enumerate() {
        window.click(tab);
        for (name, node) in window.controls() {
            let is_enabled = !node.accesskit_node().is_disabled();
            assert!(!name.is_empty(), "a control of {tab} has no name");
            if ACTIONS.contains(&&*name) {
                actions.insert(name, is_enabled);
            } else if TABS.contains(&&*name) || VIEWS.contains(&&*name) || name.starts_with("Next: ") {
                assert!(is_enabled, "{name}");
            } else if index < 3 && !["Until step", "Use it", "Cancel", "training", "validation"].contains(&&*name) {
                assert_eq!(is_enabled, may_edit, "{name}");
                settings += 1;
            }
        }
    }
    actions.retain(|_, is_enabled| *is_enabled);
    assert_eq!(actions, enabled.iter().map(|&name| (name.to_owned(), true)).collect());
    assert!(settings > 50, "{settings}");
    window.click("3 Train");
}

#[test]
fn each_state_enables_its_own_controls() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[ENDLESS]));
    for (tab, more) in [("2 Model", "Size and tokenizer"), ("3 Train", "More settings")] {
        window.click(tab);
        window.click(more);
    }
    let with_a_run = ["Save", "Judge both", "Send", "Export", "Run on each engine"];
    assert_enables(window, &["Start", "Send", "Run on each engine"], true);
    window.start();
    assert_enables(window, &[&["Pause", "Stop"][..], &with_a_run].concat(), false);

    // A job has a stop of its own, and the run goes on after that.
    let jobs = [
        ("5 Talk", "Longest reply", ["Send", "Stop reply"]),
        ("4 Judge", "Longest answer", ["Judge both", "Stop judging"]),
    ];
    for (tab, length, [start, stop]) in jobs {
        window.click(tab);
        window.fill(length, "1000000000");
        if start == "Send" {
            window.fill("Temperature", "0");
        }
        window.click(start);
        assert_enables(window, &[stop], false);
        let step = window.step();
        window.click(tab);
        window.click(stop);
        window.click("3 Train");
        window.wait_until(|window| window.step() > step + 1 && window.enables("Pause"));
    }

    window.click("Pause");
    assert_enables(window, &[&["Resume", "Stop"][..], &with_a_run].concat(), false);
    assert!(window.shows("Locked"));
    window.drop_file(folder.write("other.txt", "Other text."));
    window.wait_for("The settings are locked");
    let step = window.step();
    window.click("Benchmark");
    window.click("Run on each engine");
    assert_enables(window, &["Stop benchmark"], false);
    window.click("Cancel");
    window.ready("Resume");
    assert_eq!(window.step(), step);

    window.click("Stop");
    assert_enables(window, &[&["Start", "Resume"][..], &with_a_run].concat(), true);
    window.click("Save");
    window.save_as(&folder.path("run"));
    window.fill("Learning rate", "1e30");
    window.click("Start");
    window.wait_for("lower “Learning rate”");
    assert_enables(window, &[&["Start"][..], &with_a_run].concat(), true);

    window.drop_file(folder.path("run"));
    window.click("Discard it");
    window.wait_for(&format!("run has made {step} of"));
    assert_enables(window, &["Start", "Resume", "Judge both", "Send", "Export", "Run on each engine"], true);
}

#[test]
fn a_start_that_fails_keeps_the_model_and_one_that_works_asks_first() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[("steps", "9")]));
    let text = folder.write("text.txt", tilegrad::TALES);
    window.drop_file(text.clone());
    window.click("Start");
    window.wait_for("The run has finished");

    // The plan that is shown still holds, so only the engine finds out.
    window.wait_for("9 steps of");
    std::fs::write(&text, "").unwrap();
    window.click("Start");
    window.click("Not now");
    window.click("Start");
    window.click("Discard it");
    window.wait_for("The data holds no rows and no text.");
    window.drop_file(text.clone());
    window.wait_for("The data holds no rows and no text.");
    window.click("Start");
    assert!(window.control("Discard it").is_none());
    window.click("3 Train");
    assert_eq!(window.step(), 9);

    std::fs::write(&text, tilegrad::TALES).unwrap();
    window.drop_file(text);
    window.click("3 Train");
    window.fill("Steps", "4");
    window.wait_for("4 steps of");
    window.click("Start");
    window.fill("Folder", folder.write("a file", "").to_str().unwrap());
    window.click("Save it");
    window.wait_for("a file is a file, where a folder is needed.");
    window.save_as(&folder.path("run"));
    window.wait_for("4 / 4");
    assert_eq!(folder.run("runs run --json").json()["step"], 9);
}

#[test]
fn a_double_click_is_one_action() {
    let window = &mut Window::small(&[ENDLESS]);
    for (name, next) in [("Start", "Pause"), ("Pause", "Resume"), ("Resume", "Pause")] {
        window.0.run_steps(20);
        let pos = window.ready(name).rect().center();
        for is_second in [false, true] {
            for pressed in [true, false] {
                window.0.input_mut().events.push(Event::PointerButton {
                    pos,
                    button: PointerButton::Primary,
                    pressed,
                    modifiers: Modifiers::NONE,
                });
                window.0.step();
            }
            // The window's own clock stands still between frames, so the other button is there within a double click.
            for _ in 0..if is_second { 0 } else { 4 } {
                std::thread::sleep(std::time::Duration::from_millis(if window.enables(next) { 0 } else { 700 }));
                window.0.step();
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
        window.ready(next);
    }
}

#[test]
fn closing_asks_first_and_saves_every_step() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[ENDLESS]));
    window.start();
    window.click("5 Talk");
    window.fill("Longest reply", "1000000000");
    window.fill("Temperature", "0");
    window.fill("Start of a text", "Zoë 東京 مرحبا");
    window.click("Send");
    window.wait_until(|window| {
        window.texts().iter().any(|text| text.split_once("مرحبا").is_some_and(|(_, written)| written.len() > 20))
    });
    window.click("3 Train");
    window.ask_to_close();
    window.wait_for("Save this run first?");
    window.save_as(&folder.path("run"));
    window.0.step();
    assert!(window.0.output().viewport_output[&ViewportId::ROOT].commands.contains(&ViewportCommand::Close));
    assert_eq!(folder.read_text("run/metrics.jsonl").matches("\"event\":\"step\"").count() as u64, window.step());
    folder.run("generate --model run --max-tokens 3 --device cpu").succeeds();
}

#[test]
fn quitting_asks_first_and_saves_where_it_cannot_ask() {
    let (folder, window) = (Folder::new(), &mut Window::small(&[ENDLESS]));
    window.start();
    let asks_to_close = |window: &Window| {
        window.0.output().viewport_output[&ViewportId::ROOT].commands.contains(&ViewportCommand::Close)
    };
    window.0.input_mut().events.push(Event::Key {
        key: Key::Q,
        physical_key: None,
        pressed: true,
        repeat: false,
        modifiers: Modifiers::COMMAND,
    });
    window.0.step();
    // The window system answers that command with a request to close.
    assert!(asks_to_close(window));
    window.ask_to_close();
    window.fill("Folder", folder.path("run").to_str().unwrap());
    window.click("Not now");

    eframe::App::on_exit(window.0.state_mut());
    folder.run("generate --model run --max-tokens 3 --device cpu").succeeds();
}

#[test]
fn nothing_is_cut_off_at_the_width_of_a_phone() {
    let folder = Folder::new();
    folder
        .run(&format!("train {} --data tales --steps 3 --out a-run-with-a-rather-long-name", crate::common::SMALL))
        .succeeds();
    for width in [320.0, 430.0] {
        // The harness has a margin of its own.
        let window = &mut Window::sized([width + 16.0, 640.0], &SMALL, &[folder.path("a-run-with-a-rather-long-name")]);
        window.wait_for("3 / 3");
        window.click("4 Judge");
        window.click("Judge both");
        window.wait_for("Loss (lower is better)");
        window.click("5 Talk");
        window.say("Start of a text", "Once");
        for tab in TABS {
            window.click(tab);
            for (name, node) in window.controls() {
                assert!(
                    node.rect().left() >= 8.0 && node.rect().right() <= width + 8.0,
                    "{name} in {tab} is at {}",
                    node.rect()
                );
            }
        }
    }
}

#[test]
fn each_engine_is_timed() {
    let window = &mut Window::small(&[]);
    window.click("Benchmark");
    window.click("Run on each engine");
    window.wait_for("blocking and packing");
    assert_contains(
        &window.texts().join("\n"),
        &["CPU portable", &format!("CPU {}", tilegrad_native::Kernel::best()), " ms", "naive loops"],
    );
}
