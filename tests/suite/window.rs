//! The window, driven through its real widgets.

use crate::common::{Folder, SMALL, fixture};
use eframe::egui::{Event, Key, Modifiers, ViewportCommand, ViewportEvent, ViewportId, accesskit::Role};
use egui_kittest::kittest::{NodeT, Queryable};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tilegrad::app::{App, desktop};

type Window = egui_kittest::Harness<'static, App>;

fn open(mut setup: Value, runs: &[PathBuf]) -> Window {
    (setup["device"], setup["batch_size"], setup["seq_len"]) = ("cpu".into(), 1.into(), 8.into());
    let setup = serde_json::from_value(setup).unwrap();
    Window::builder()
        .allow_missing_glyphs()
        .with_size([1200.0, 900.0])
        .build_eframe(|cc| desktop::app(&cc.egui_ctx, setup, runs, None))
}

#[track_caller]
fn wait_until(window: &mut Window, holds: impl Fn(&Window) -> bool) {
    let start = Instant::now();
    window.step();
    while !holds(window) {
        assert!(start.elapsed() < Duration::from_secs(120), "{:#?}", texts(window));
        std::thread::sleep(Duration::from_millis(10));
        window.step();
    }
}

fn texts(window: &Window) -> Vec<String> {
    window.query_all_by_role(Role::Label).filter_map(|label| label.value()).collect()
}

#[track_caller]
fn wait_for(window: &mut Window, part: &str) {
    wait_until(window, |window| texts(window).iter().any(|text| text.contains(part)));
}

#[track_caller]
fn click(window: &mut Window, name: &str) {
    wait_until(window, |window| {
        window.query_by_label(name).is_some_and(|button| !button.accesskit_node().is_disabled())
    });
    window.get_by_label(name).click_accesskit();
    window.step();
}

/// In the question that closing asks.
fn name_the_folder(window: &mut Window, folder: &Folder) {
    wait_for(window, "Save this run first?");
    window.step();
    window.get_by_label("Folder").focus();
    window.key_press_modifiers(Modifiers::COMMAND, Key::A);
    window.get_by_label("Folder").type_text(folder.path("run").to_str().unwrap());
    window.step();
}

fn step(window: &Window) -> u64 {
    texts(window).iter().find_map(|text| text.split_once(" / ")?.0.parse().ok()).unwrap_or(0)
}

#[test]
fn a_run_starts_pauses_writes_resumes_and_is_saved_on_closing() {
    let (folder, window) = (Folder::new(), &mut open(json!({ "steps": 1_000_000 }), &[]));
    wait_for(window, "Needs ");
    click(window, "Start");
    wait_until(window, |window| step(window) > 3);
    click(window, "Pause");
    wait_until(window, |window| window.query_by_label("Resume").is_some());
    let paused = step(window);

    click(window, "Generate");
    window.get_by_label("Prompt").focus();
    window.get_by_label("Prompt").type_text(" Zoë 東京 مرحبا");
    window.step();
    click(window, "Write");
    wait_until(window, |window| {
        texts(window).iter().any(|text| text.split_once("مرحبا").is_some_and(|(_, written)| written.len() > 20))
    });
    click(window, "Train");
    window.step();
    assert_eq!(step(window), paused);
    click(window, "Resume");
    wait_until(window, |window| step(window) > paused + 3);

    window.input_mut().viewports.entry(ViewportId::ROOT).or_default().events.push(ViewportEvent::Close);
    name_the_folder(window, &folder);
    click(window, "Save it");
    wait_for(window, "is saved in");
    let saved = step(window);
    assert!(
        folder.read_text("run/metrics.jsonl").matches("\"event\":\"step\"").count() as u64 == saved && saved > paused
    );
    folder.run("generate --model run --max-tokens 3 --device cpu").succeeds();
}

#[test]
fn quitting_asks_first_and_saves_where_it_cannot_ask() {
    let (folder, window) = (Folder::new(), &mut open(json!({ "steps": 1_000_000 }), &[]));
    click(window, "Start");
    wait_until(window, |window| step(window) > 1);
    window.input_mut().events.push(Event::Key {
        key: Key::Q,
        physical_key: None,
        pressed: true,
        repeat: false,
        modifiers: Modifiers::COMMAND,
    });
    window.step();
    // The window system answers that command with a request to close.
    assert!(window.output().viewport_output[&ViewportId::ROOT].commands.contains(&ViewportCommand::Close));
    window.input_mut().viewports.entry(ViewportId::ROOT).or_default().events.push(ViewportEvent::Close);
    name_the_folder(window, &folder);
    click(window, "Cancel");

    eframe::App::on_exit(window.state_mut());
    folder.run("generate --model run --max-tokens 3 --device cpu").succeeds();
}

#[test]
fn an_error_appears_in_words() {
    let folder = Folder::new();
    let window = &mut open(json!({ "data": folder.write("短い.txt", "abc") }), &[]);
    click(window, "Start");
    wait_for(window, "There is too little text");
    click(window, "Dismiss");
    wait_until(window, |window| window.query_by_label("Dismiss").is_none());
}

#[test]
fn a_table_is_read_as_the_command_line_reads_it() {
    let folder = Folder::new();
    let window = &mut open(json!({ "data": folder.write("a.csv", "Ask;Say\na;b\n") }), &[]);
    click(window, "Start");
    wait_for(window, "the fields `Ask`, `Say` are of no known shape");
    let table = folder.write("b.csv", format!("Prompt;Completion\n{}", "a;b\n".repeat(20)));
    let window = &mut open(json!({ "data": table, "steps": 3 }), &[]);
    click(window, "Start");
    wait_for(window, "3 / 3");
}

#[derive(Debug)]
struct Dropped(PathBuf);

impl eframe::egui::DroppedFile for Dropped {
    fn path(&self) -> &std::path::Path {
        &self.0
    }

    fn bytes(&self) -> Result<Vec<u8>, String> {
        std::fs::read(&self.0).map_err(|error| error.to_string())
    }
}

#[test]
fn a_gguf_file_that_is_dropped_on_it_is_tuned() {
    let (folder, window) = (Folder::new(), &mut open(json!({ "lora_rank": 2 }), &[]));
    window.input_mut().dropped_files.push(std::sync::Arc::new(Dropped(fixture("gguf/gemma3.gguf"))));
    click(window, "Start");
    wait_for(window, "60 / 60");
    window.input_mut().viewports.entry(ViewportId::ROOT).or_default().events.push(ViewportEvent::Close);
    name_the_folder(window, &folder);
    click(window, "Save it");
    wait_for(window, "is saved in");
    assert!(folder.read_text("run/adapter_config.json").contains("gemma3.gguf"));
}

#[test]
fn each_engine_is_compared() {
    let window = &mut open(json!({}), &[]);
    click(window, "Compare");
    click(window, "Run on each engine");
    wait_for(window, "blocking and packing");
    crate::common::assert_contains(
        &texts(window).join("\n"),
        &["CPU portable", &format!("CPU {}", tilegrad_native::Kernel::best()), " ms", "naive loops"],
    );
}

#[test]
fn a_run_in_a_folder_is_followed() {
    let folder = Folder::new();
    folder.run(&format!("train {SMALL} --data tales --steps 3 --out run")).succeeds();
    let window = &mut open(json!({}), &[folder.path("run")]);
    wait_for(window, "3 / 3");
    folder.run("train --resume run --steps 7 --device cpu").succeeds();
    wait_for(window, "7 / 7");
    folder.run(&format!("train {SMALL} --data tales --steps 2 --out run --overwrite")).succeeds();
    wait_for(window, "2 / 2");
}

#[cfg(target_os = "linux")]
#[test]
fn with_no_display_it_says_so() {
    let folder = Folder::new();
    crate::common::Outcome::of(folder.command("gui").env_remove("DISPLAY").env_remove("WAYLAND_DISPLAY"))
        .fails(1, &["no display"]);
    folder.run("gui nowhere").fails(1, &["nowhere is not a run"]);
}

/// The real window opens, and draws the accent colour of its Start button.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs xvfb-run, ImageMagick and a GPU; a software one will do"]
fn the_real_window_opens() {
    let script = r#""$0" gui & for try in $(seq 60); do sleep 1
        import -window root -crop 400x60+0+0 -depth 8 txt:- | grep -qi 3B82F6 && kill $! && exit 0; done; kill $!; exit 1"#;
    let mut command = std::process::Command::new("xvfb-run");
    crate::common::Outcome::of(
        command
            .args(["-a", "-s", "-screen 0 1200x820x24", "sh", "-c", script, env!("CARGO_BIN_EXE_tilegrad")])
            .env_remove("WAYLAND_DISPLAY"),
    )
    .succeeds();
}
