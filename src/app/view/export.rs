//! Step 6: a file that runs elsewhere.

use super::form::field;
use super::style::{caption, card, heading, option, pressed, primary};
use super::{App, IN_BROWSER};
use crate::app::controls::{CONTROLS, Group};
use crate::app::protocol::Format;
use crate::app::state::Action;
use crate::app::{Command, Role, Setup};
use eframe::egui::Ui;

/// Each with its name, a line about it, and what it needs of a model.
const FORMATS: [(Format, [&str; 3]); 6] = [
    (
        Format::Gguf,
        [
            "GGUF",
            "One file for llama.cpp and Ollama, with a Modelfile",
            "llama.cpp lacks this architecture or tokenizer",
        ],
    ),
    (Format::Hf, ["Hugging Face folder", "For transformers, with a model card", ""]),
    (Format::Peft, ["PEFT adapters", "The adapters alone, for transformers", "Only for a run with LoRA"]),
    (
        Format::GgufLora,
        [
            "GGUF adapters",
            "The adapters alone, for llama.cpp",
            "Only for LoRA on a model that GGUF can hold, with frozen embeddings",
        ],
    ),
    (Format::Llmc, ["llm.c", "A model file with its tokenizer", "Only for GPT-2's architecture"]),
    (Format::Whole, ["One file for tilegrad", "The program and the page both open it", ""]),
];

pub(super) struct Exporting {
    pub options: Setup,
    format: Format,
}

impl Default for Exporting {
    fn default() -> Self {
        Self { options: Setup::default(), format: Format::Gguf }
    }
}

impl App {
    fn fits(&self, format: Format) -> bool {
        self.state.run.as_ref().is_none_or(|run| !run.traits.unfit.contains(&format))
    }

    /// The chosen one, if it can hold the model.
    fn export_format(&self) -> Format {
        Some(self.exporting.format).filter(|&format| self.fits(format)).unwrap_or(Format::Hf)
    }

    pub(super) fn export_step(&mut self, ui: &mut Ui) {
        let subject = card(ui, |ui| {
            heading(ui, "Take it elsewhere");
            caption(
                ui,
                match self.state.run {
                    Some(_) => "Any adapters are merged into the weights, unless the format is for them alone.",
                    None => "Train a model first, or open one under Runs.",
                },
            );
            let (subject, chosen) = (self.choose_subject(ui, false), self.export_format());
            for (format, [name, about, needs]) in FORMATS {
                let fits = self.fits(format);
                if ui
                    .add_enabled_ui(fits, |ui| option(ui, format == chosen, name, if fits { about } else { needs }))
                    .inner
                {
                    self.exporting.format = format;
                }
            }
            subject
        });
        card(ui, |ui| {
            ui.set_max_width(ui.available_width().min(420.0));
            self.export_settings(ui);
            if ui.horizontal(|ui| self.button(ui, Action::Export, primary("Export"))).inner {
                let options = self.exporting.options.clone();
                self.send(Command::Export { subject, format: self.export_format(), options });
            }
        });
    }

    fn export_settings(&mut self, ui: &mut Ui) {
        let (format, mut usual) = (self.export_format(), Setup::default());
        usual.set("out", format.usual_name());
        usual.set("weights", "f32");
        let applies = |flag| (flag != "weights" || format.has_weight_types()) && (flag != "overwrite" || !IN_BROWSER);
        for control in CONTROLS.iter().filter(|control| control.group == Group::Exporting && applies(control.flag)) {
            field(ui, control, &mut self.exporting.options, &usual);
            if control.flag == "out" && !IN_BROWSER && pressed(ui.button("Elsewhere…")) {
                self.link.pick(Role::Export, false);
            }
            if control.flag == "weights" && format == Format::Gguf {
                caption(ui, "In q8 the file is about a quarter of the size, and answers nearly alike.");
            }
        }
    }
}
