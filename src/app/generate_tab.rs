//! The Generate tab.

use super::App;
use super::protocol::{Activity, Command, Prompt};
use super::style::{caption, card, primary};
use eframe::egui::{self, RichText, Slider, Ui};

pub(super) struct Writing {
    prompt: Prompt,
    /// The prompt as it was sent, and what has come since.
    pub shown: (String, String),
}

impl Default for Writing {
    fn default() -> Self {
        let prompt = Prompt {
            model: None,
            text: "Once there was".to_owned(),
            as_chat: false,
            max_tokens: 200,
            temperature: 0.8,
            top_k: 200,
            top_p: 1.0,
            seed: 0,
        };
        Self { prompt, shown: Default::default() }
    }
}

impl App {
    pub(super) fn generate_tab(&mut self, ui: &mut Ui) {
        let Writing { prompt, shown } = &mut self.writing;
        card(ui, |ui| {
            ui.horizontal_wrapped(|ui| {
                ui.strong("Model");
                ui.selectable_value(&mut prompt.model, None, "The one in training");
                let chosen = format!("As chosen: {}", super::settings::short(&self.setup.model));
                prompt.model = prompt.model.take().map(|_| self.setup.model.clone());
                ui.selectable_value(&mut prompt.model, Some(self.setup.model.clone()), chosen)
                    .on_hover_text("Choose or open a saved model in the settings.");
                ui.checkbox(&mut prompt.as_chat, "As a chat message");
            });
            let label = ui.label(RichText::new("Prompt").size(12.0).weak());
            ui.add(egui::TextEdit::multiline(&mut prompt.text).desired_rows(3).desired_width(f32::INFINITY))
                .labelled_by(label.id);
            super::style::flow(ui, 4, 290.0, |ui, index| {
                ui.add(match index {
                    0 => Slider::new(&mut prompt.temperature, 0.0..=2.0).text("Temperature"),
                    1 => Slider::new(&mut prompt.max_tokens, 1..=512).text("Tokens"),
                    2 => Slider::new(&mut prompt.top_k, 0..=500).text("Top k"),
                    _ => Slider::new(&mut prompt.top_p, 0.05..=1.0).text("Top p"),
                });
            });
            ui.horizontal(|ui| {
                if ui
                    .add_enabled(!matches!(self.activity, Activity::Generating | Activity::Preparing), primary("Write"))
                    .clicked()
                {
                    *shown = (prompt.text.clone() + if prompt.as_chat { "\n\n" } else { "" }, String::new());
                    self.link.send(Command::Generate { prompt: prompt.clone(), setup: self.setup.clone() });
                    self.error = None;
                }
                ui.add(egui::DragValue::new(&mut prompt.seed).prefix("Seed "));
            });
        });
        card(ui, |ui| {
            ui.set_min_height(180.0);
            caption(ui, "Text");
            let mut text = egui::text::LayoutJob::default();
            for (part, colour) in [(&shown.0, ui.visuals().weak_text_color()), (&shown.1, ui.visuals().text_color())] {
                RichText::new(part).size(16.0).color(colour).append_to(
                    &mut text,
                    ui.style(),
                    Default::default(),
                    egui::Align::Min,
                );
            }
            ui.label(text);
        });
    }
}
