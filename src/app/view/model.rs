//! Step 2: the model, how much of it trains, and where.

use super::form::line;
use super::style::{caption, choose, heading, option, pressed, short};
use super::{App, IN_BROWSER};
use crate::app::Role;
use crate::app::controls::{CONTROLS, Group};
use crate::model::load::{QUICK, lasting_name};
use eframe::egui::{self, Ui};

/// Each has its name as `--model` takes it, what to call it, and a line about it.
const TRAINED: [[&str; 3]; 6] = [
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "SmolLM2 135M Instruct",
        "135M parameters, 257 MiB. It chats, and tunes in minutes: start here",
    ],
    [
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "SmolLM2 360M Instruct",
        "362M parameters, 690 MiB. It chats better, in about three times the time",
    ],
    ["Qwen/Qwen3-0.6B", "Qwen3 0.6B", "596M parameters, 1.4 GiB. It chats in many languages"],
    ["HuggingFaceTB/SmolLM2-135M", "SmolLM2 135M", "135M parameters, 257 MiB. It continues text"],
    ["gpt2", "GPT-2", "124M parameters, 523 MiB. It continues text"],
    ["distilgpt2", "DistilGPT2", "82M parameters, 336 MiB. It continues text"],
];
const PRESETS: [[&str; 3]; 3] = [
    [QUICK, QUICK, "0.9M parameters. It learns the look of a text in seconds"],
    ["tiny", "tiny", "0.8M parameters, in GPT-2's architecture"],
    ["mini", "mini", "11M parameters, in GPT-2's architecture"],
];
/// What the switch to LoRA fills in.
const FIRST_RANK: &str = "8";

impl App {
    pub(super) fn model_step(&mut self, ui: &mut Ui) {
        let chosen = lasting_name(self.setup.get("model"));
        let lists = [("Tune a trained model", &TRAINED[..]), ("Or train one from scratch", &PRESETS)];
        for (title, models) in lists {
            self.editable(ui, |app, ui| {
                heading(ui, title);
                for &[name, label, about] in models {
                    option(ui, lasting_name(name) == chosen, label, about).then(|| app.setup.set("model", name));
                }
            });
        }
        self.editable(ui, |app, ui| {
            heading(ui, "Or bring your own");
            if !lists.iter().flat_map(|(_, models)| *models).any(|[name, ..]| lasting_name(name) == chosen) {
                option(ui, true, short(&chosen), &chosen);
            }
            ui.horizontal(|ui| {
                let label = ui.label("Hub id").id;
                let field = line(&mut app.hub_id, "owner/name").desired_width((ui.available_width() - 80.0).min(320.0));
                let is_entered = ui.add(field).labelled_by(label).lost_focus()
                    && ui.input(|input| input.key_pressed(egui::Key::Enter));
                let id = app.hub_id.trim().trim_start_matches("https://huggingface.co/").trim_end_matches('/');
                if (ui.add_enabled(!id.is_empty(), egui::Button::new("Use it")).clicked() || is_entered)
                    && !id.is_empty()
                {
                    app.setup.set("model", id);
                }
            });
            ui.horizontal_wrapped(|ui| {
                pressed(ui.button("A model's folder…")).then(|| app.link.pick(Role::Model, true));
                pressed(ui.button("A GGUF or other file…")).then(|| app.link.pick(Role::Model, false));
            });
            caption(ui, "Either can be dropped here too.");
        });
    }

    pub(super) fn model_side(&mut self, ui: &mut Ui) {
        self.lock_note(ui);
        self.plan_card(ui);
        if self.setup.starts_from_scratch() {
            self.more_fields(ui, "Size and tokenizer", Group::Shaping);
        } else {
            self.editable(ui, Self::method);
            self.more_fields(ui, "More of LoRA", Group::MoreAdapting);
        }
        self.editable(ui, |app, ui| {
            caption(ui, "Device");
            let (cpu, gpu) = if IN_BROWSER { ("WASM CPU", "WebGPU") } else { ("CPU", "GPU") };
            let before = app.setup.get("device").to_owned();
            let mut device = if before == "auto" { "" } else { &before };
            choose(ui, &mut device, &[("", "Auto"), ("cpu", cpu), ("gpu", gpu)]);
            if device != before && !(device.is_empty() && before == "auto") {
                app.setup.set("device", device);
            }
        });
    }

    fn method(&mut self, ui: &mut Ui) {
        caption(ui, "What trains");
        let had_lora = !self.setup.get("lora-rank").is_empty();
        let mut has_lora = had_lora;
        choose(ui, &mut has_lora, &[(false, "All weights"), (true, "LoRA adapters")]);
        if has_lora && !had_lora {
            self.setup.set("lora-rank", FIRST_RANK);
        } else if had_lora && !has_lora {
            let of_lora =
                CONTROLS.iter().filter(|control| matches!(control.group, Group::Adapting | Group::MoreAdapting));
            self.setup.clear(&Vec::from_iter(of_lora.map(|control| control.flag)));
        }
        caption(ui, "Adapters take far less memory, and suit a few thousand examples.");
        self.run_fields(ui, Group::Adapting);
    }
}
