//! Uses the window as a person would, through its real widgets.

use crate::common::Folder;
use eframe::egui::{Key, Modifiers, ViewportEvent, ViewportId, accesskit::Role};
use egui_kittest::Node;
use egui_kittest::kittest::{NodeT, Queryable};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tilegrad::app::{App, desktop};

pub struct Window(pub egui_kittest::Harness<'static, App>);

/// For a model that takes a millisecond a step.
pub const SMALL: [(&str, &str); 6] =
    [("model", "tiny"), ("layers", "1"), ("heads", "2"), ("width", "16"), ("batch-size", "2"), ("seq-len", "16")];
pub const ENDLESS: (&str, &str) = ("steps", "100000000");

/// Of a run's steps and validations.
pub fn losses(folder: &Folder, run: &str) -> Vec<Value> {
    let lines = folder.read_lines(&format!("{run}/metrics.jsonl"));
    lines
        .into_iter()
        .filter(|line| line["event"] == "step" || line["event"] == "eval")
        .map(|line| line["loss"].clone())
        .collect()
}

#[derive(Debug)]
struct Dropped(PathBuf);

impl eframe::egui::DroppedFile for Dropped {
    fn path(&self) -> &Path {
        &self.0
    }

    fn bytes(&self) -> Result<Vec<u8>, String> {
        std::fs::read(&self.0).map_err(|error| error.to_string())
    }
}

impl Window {
    /// `flags` are its first settings, beside the CPU.
    pub fn open(flags: &[(&str, &str)], runs: &[PathBuf]) -> Self {
        Self::sized([1200.0, 1600.0], flags, runs)
    }

    pub fn small(flags: &[(&str, &str)]) -> Self {
        Self::open(&[&SMALL, flags].concat(), &[])
    }

    pub fn sized(size: [f32; 2], flags: &[(&str, &str)], runs: &[PathBuf]) -> Self {
        let setup = serde_json::from_value([("device", "cpu")].iter().chain(flags).copied().collect()).unwrap();
        let builder = egui_kittest::Harness::builder().allow_missing_glyphs().with_size(size).with_step_dt(0.05);
        Self(builder.build_eframe(|cc| desktop::app(&cc.egui_ctx, setup, runs, None)))
    }

    #[track_caller]
    pub fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        self.0.step();
        while !holds(self) {
            assert!(start.elapsed() < Duration::from_secs(90), "{:#?}", self.texts());
            std::thread::sleep(Duration::from_millis(10));
            self.0.step();
        }
    }

    pub fn texts(&self) -> Vec<String> {
        self.0.query_all_by_role(Role::Label).filter_map(|label| label.value()).collect()
    }

    pub fn shows(&self, part: &str) -> bool {
        self.texts().iter().any(|text| text.contains(part))
    }

    #[track_caller]
    pub fn wait_for(&mut self, part: &str) {
        self.wait_until(|window| window.shows(part));
    }

    /// The text that follows each of this one.
    pub fn after(&self, text: &str) -> Vec<String> {
        self.texts().windows(2).filter(|pair| pair[0] == text).map(|pair| pair[1].clone()).collect()
    }

    /// All that can be clicked or typed into.
    pub fn controls(&self) -> impl Iterator<Item = (String, Node<'_>)> {
        use Role::*;
        let roles = [Button, CheckBox, ComboBox, DisclosureTriangle, TextInput, MultilineTextInput];
        let all = self.0.query_all_by(move |node| roles.contains(&node.role()));
        all.map(|node| (node.accesskit_node().label().unwrap_or_default(), node))
    }

    pub fn control(&self, name: &str) -> Option<Node<'_>> {
        self.controls().find(|(own, _)| own == name).map(|(_, node)| node)
    }

    pub fn enables(&self, name: &str) -> bool {
        self.control(name).is_some_and(|node| !node.accesskit_node().is_disabled())
    }

    #[track_caller]
    pub fn ready(&mut self, name: &str) -> Node<'_> {
        self.wait_until(|window| window.enables(name));
        self.control(name).unwrap()
    }

    #[track_caller]
    pub fn click(&mut self, name: &str) {
        self.ready(name).click_accesskit();
        self.0.run_steps(2);
    }

    #[track_caller]
    pub fn fill(&mut self, name: &str, text: &str) {
        self.ready(name).focus();
        self.0.step();
        self.0.key_press_modifiers(Modifiers::COMMAND, Key::A);
        self.0.key_press(Key::Backspace);
        self.control(name).unwrap().type_text(text);
        self.0.run_steps(2);
    }

    #[track_caller]
    pub fn choose(&mut self, list: &str, entry: &str) {
        self.click(list);
        self.click(entry);
    }

    pub fn value(&self, name: &str) -> String {
        self.control(name).and_then(|node| node.value()).unwrap_or_default()
    }

    /// Returns once the engine has looked at it.
    pub fn drop_file(&mut self, path: PathBuf) {
        self.0.input_mut().dropped_files.push(std::sync::Arc::new(Dropped(path)));
        self.0.step();
        self.wait_until(|window| ["Start", "Pause", "Resume"].iter().any(|name| window.enables(name)));
    }

    pub fn ask_to_close(&mut self) {
        self.0.input_mut().viewports.entry(ViewportId::ROOT).or_default().events.push(ViewportEvent::Close);
        self.0.step();
    }

    #[track_caller]
    pub fn save_as(&mut self, folder: &Path) {
        self.fill("Folder", folder.to_str().unwrap());
        self.click("Save it");
        self.wait_until(|window| window.control("Save it").is_none());
    }

    /// As the Train step shows it.
    pub fn step(&self) -> u64 {
        self.after("Step").first().and_then(|text| text.split_once(" / ")?.0.parse().ok()).unwrap_or(0)
    }

    /// Returns once it has made some steps.
    #[track_caller]
    pub fn start(&mut self) {
        self.click("Start");
        self.wait_until(|window| window.step() > 1);
    }

    /// Returns once the reply has ended.
    #[track_caller]
    pub fn say(&mut self, field: &str, text: &str) {
        self.fill(field, text);
        self.click("Send");
        self.ready("Send");
    }
}
