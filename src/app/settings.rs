//! The settings, and the buttons that drive a run.

use super::library::IN_BROWSER;
use super::protocol::{Activity, Choice, Command, Setup};
use super::style::{caption, card, choose, primary};
use super::{App, Errand, Picked};
use crate::model::load::{QUICK, is_preset};
use clap::ValueEnum;
use eframe::egui::{self, DragValue, Ui};

/// The name, what to call it, and whether a browser can have it.
const MODELS: [(&str, &str, bool); 7] = [
    (QUICK, "quick: 0.9M, from scratch", true),
    ("tiny", "tiny: 0.8M, from scratch", true),
    ("mini", "mini: 11M, from scratch", true),
    ("distilgpt2", "distilgpt2: 82M, pretrained", true),
    ("gpt2", "GPT-2: 124M, pretrained", true),
    ("HuggingFaceTB/SmolLM2-135M", "SmolLM2: 135M, pretrained", false),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2 Instruct: 135M, chat", false),
];

/// The last part of a path.
pub(super) fn short(name: &str) -> &str {
    name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(name)
}

impl Setup {
    /// With the settings that suit it.
    pub(super) fn choose_model(&mut self, name: &str) {
        let defaults = Self::default();
        (self.steps, self.batch_size, self.lr) = match is_preset(name) {
            true if name == QUICK => (defaults.steps, defaults.batch_size, defaults.lr),
            true => (1500, 8, 2e-3),
            false => (60, 4, if self.lora_rank > 0 { 5e-4 } else { 1e-4 }),
        };
        self.model = name.to_owned();
    }
}

impl App {
    pub(super) fn run_buttons(&mut self, ui: &mut Ui) {
        ui.horizontal(|ui| {
            let (label, command) = match self.activity {
                Activity::Training => ("Pause", Some(Command::Pause)),
                Activity::Paused => ("Resume", Some(Command::Resume)),
                _ => ("Start", None),
            };
            if ui.add_enabled(command.is_some() || self.activity == Activity::Idle, primary(label)).clicked() {
                command.map(|command| self.link.send(command)).unwrap_or_else(|| self.begin(Errand::Start));
            }
            ui.add_enabled(matches!(self.activity, Activity::Training | Activity::Paused), egui::Button::new("Stop"))
                .clicked()
                .then(|| self.link.send(Command::Stop));
            if ui
                .add_enabled(self.run.step > 0, egui::Button::new(if IN_BROWSER { "Download" } else { "Save" }))
                .clicked()
            {
                self.save();
            }
        });
    }

    pub(super) fn settings(&mut self, ui: &mut Ui) {
        card(ui, |ui| {
            self.sources(ui);
            caption(ui, "Device");
            let (cpu, gpu) = if IN_BROWSER { ("WASM CPU", "WebGPU") } else { ("CPU", "GPU") };
            choose(ui, &mut self.setup.device, &[(Choice::Auto, "Auto"), (Choice::Cpu, cpu), (Choice::Gpu, gpu)]);
        });
        card(ui, |ui| {
            egui::Grid::new("numbers").num_columns(2).spacing([12.0, 6.0]).show(ui, |ui| numbers(ui, &mut self.setup))
        });
        card(ui, |ui| match &self.estimate {
            Some(Ok((device, bytes))) => {
                ui.strong(format!("Needs {}", indicatif::HumanBytes(*bytes)));
                caption(ui, device);
            }
            Some(Err(why)) if IN_BROWSER && why.contains("is free") => {
                _ = ui.colored_label(ui.visuals().warn_fg_color, format!("A page has 32-bit memory: {why}."))
            }
            Some(Err(why)) => _ = ui.colored_label(ui.visuals().warn_fg_color, super::sentence(why)),
            None => _ = caption(ui, "Working out the memory…"),
        });
        if IN_BROWSER {
            caption(ui, "Your text never leaves this page.");
        }
    }

    fn sources(&mut self, ui: &mut Ui) {
        caption(ui, "Text: pick a file, or drop one here");
        ui.horizontal(|ui| {
            ui.selectable_label(self.setup.data == "tales", "Built-in tales")
                .clicked()
                .then(|| self.setup.data = "tales".to_owned());
            if ui.selectable_label(self.setup.data != "tales", "A file…").clicked() {
                self.pick(async { Picked::file(rfd::AsyncFileDialog::new().pick_file().await?).await });
            }
        });
        if self.setup.data != "tales" {
            ui.add(egui::Label::new(short(&self.setup.data)).truncate()).on_hover_text(&self.setup.data);
        }
        let label = caption(ui, "Model");
        let current = MODELS
            .iter()
            .find(|(name, ..)| *name == self.setup.model)
            .map_or(short(&self.setup.model), |(_, title, _)| title)
            .to_owned();
        let list = egui::ComboBox::from_id_salt("model")
            .selected_text(current)
            .width(ui.available_width())
            .truncate()
            .show_ui(ui, |ui| {
                for (name, title, _) in MODELS.into_iter().filter(|&(.., anywhere)| anywhere || !IN_BROWSER) {
                    ui.selectable_label(self.setup.model == name, title)
                        .clicked()
                        .then(|| self.setup.choose_model(name));
                }
                if ui.selectable_label(false, "A saved model…").clicked() {
                    #[cfg(target_arch = "wasm32")]
                    self.pick(async {
                        Picked::file(
                            rfd::AsyncFileDialog::new().add_filter("Model", &["safetensors"]).pick_file().await?,
                        )
                        .await
                    });
                    #[cfg(not(target_arch = "wasm32"))]
                    self.pick(async {
                        Some(Picked::Model(
                            rfd::AsyncFileDialog::new().pick_folder().await?.path().to_string_lossy().into_owned(),
                            None,
                        ))
                    });
                }
                if !IN_BROWSER && ui.selectable_label(false, "A GGUF file…").clicked() {
                    self.pick(async {
                        Picked::file(rfd::AsyncFileDialog::new().add_filter("GGUF", &["gguf"]).pick_file().await?).await
                    });
                }
            });
        list.response.labelled_by(label);
    }
}

fn numbers(ui: &mut Ui, setup: &mut Setup) {
    let mut row = |name: &str, value: DragValue| {
        let label = ui.label(name);
        ui.add(value).labelled_by(label.id);
        ui.end_row();
    };
    let (speed, is_trained) = (setup.lr / 50.0, !is_preset(&setup.model));
    row("Steps", DragValue::new(&mut setup.steps).range(1..=100_000_000).speed(10));
    row("Batch size", DragValue::new(&mut setup.batch_size).range(1..=1024).speed(0.1));
    row("Sequence length", DragValue::new(&mut setup.seq_len).range(1..=8192));
    row(
        "Learning rate",
        DragValue::new(&mut setup.lr).range(1e-7..=1.0).speed(speed).custom_formatter(|rate, _| format!("{rate:.1e}")),
    );
    if is_trained {
        row("LoRA rank (0 is off)", DragValue::new(&mut setup.lora_rank).range(0..=256).speed(0.1));
    }
    if is_trained && setup.lora_rank > 0 {
        list_row(ui, "Frozen weights", &mut setup.weights);
    }
    list_row(ui, "Precision", &mut setup.precision);
}

/// A row of the grid with one of a flag's values, named as on the command line.
fn list_row<T: ValueEnum + PartialEq + Copy>(ui: &mut Ui, label: &str, value: &mut T) {
    let name = |value: T| value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let label_id = ui.label(label).id;
    let list = egui::ComboBox::from_id_salt(label).width(60.0).selected_text(name(*value)).show_ui(ui, |ui| {
        T::value_variants().iter().for_each(|&choice| _ = ui.selectable_value(value, choice, name(choice)));
    });
    list.response.labelled_by(label_id);
    ui.end_row();
}
