//! Step 1: the file, how it was read, and what of it will be learned.

use super::style::{caption, card, colour, heading, named, pressed, primary, short, warning};
use super::{App, IN_BROWSER};
use crate::app::controls::Group;
use crate::app::{Role, Setup};
use crate::data::Column;
use crate::progress::printable;
use crate::train::Stretch;
use eframe::egui::{self, RichText, Ui, text::LayoutJob};

const FIELD_FLAGS: [&str; 3] = ["prompt-field", "reply-field", "text-field"];

impl App {
    /// What was said of the files before does not hold for these.
    pub(super) fn choose_data(&mut self, names: &[String]) {
        self.setup.set_list("data", names);
        self.setup.clear(&FIELD_FLAGS);
        self.setup.clear(&["val-data", "data-format", "encoding", "skip-bad-rows", "dpo-beta"]);
    }

    pub(super) fn data_step(&mut self, ui: &mut Ui) {
        self.editable(ui, |app, ui| {
            heading(ui, "Drop your examples or your text here");
            caption(ui, "JSON, CSV, Parquet or plain text, in any usual shape: conversations, prompts and replies, or preferences.");
            ui.horizontal_wrapped(|ui| {
                pressed(ui.add(primary("Choose files…"))).then(|| app.link.pick(Role::Data, false));
                pressed(ui.button("A folder of data…")).then(|| app.link.pick(Role::Data, true));
                if ui.add(egui::Button::new("Built-in tales").selected(app.setup.get("data") == "tales")).clicked() {
                    app.choose_data(&["tales".to_owned()]);
                }
            });
            if IN_BROWSER {
                caption(ui, "Your data never leaves this page.");
            }
        });
        card(ui, |ui| {
            heading(ui, &crate::progress::listed(self.setup.list("data").into_iter().map(short)));
            caption(ui, format!("As {} reads it", short(self.setup.get("model"))));
            let Some(preview) = &self.preview else { return };
            ui.multiply_opacity(if self.current_preview().is_some() { 1.0 } else { 0.5 });
            ui.spacing_mut().item_spacing.y = 4.0;
            match &preview.survey {
                Ok(survey) => {
                    survey.lines.iter().for_each(|(label, text)| _ = named(ui, (label, 72.0), |ui| ui.label(text)))
                }
                Err(why) => warning(ui, why),
            }
            preview.notices.iter().for_each(|notice| warning(ui, notice));
        });
        let columns = self.preview.as_ref().map(|preview| preview.columns.clone()).unwrap_or_default();
        if !columns.is_empty() {
            self.editable(ui, |app, ui| column_choice(ui, &columns, &mut app.setup));
        }
        if let Some(survey) = self.preview.as_ref().and_then(|preview| preview.survey.as_ref().ok()) {
            for (index, sample) in survey.samples.iter().enumerate() {
                card(ui, |ui| {
                    caption(ui, format!("Example {}, with what is learned in green", index + 1));
                    marked(ui, sample);
                    if let Some(side) = survey.rejected.get(index) {
                        caption(ui, "Its rejected side");
                        marked(ui, side);
                    }
                });
            }
        }
    }

    pub(super) fn data_side(&mut self, ui: &mut Ui) {
        self.lock_note(ui);
        self.editable(ui, |app, ui| {
            app.run_fields(ui, Group::Reading);
            ui.horizontal_wrapped(|ui| match app.setup.list("val-data").first().map(|name| short(name).to_owned()) {
                Some(name) => {
                    pressed(ui.button("Remove")).then(|| app.setup.clear(&["val-data"]));
                    caption(ui, format!("Validation file: {name}"));
                }
                None => _ = pressed(ui.button("Validation file…")).then(|| app.link.pick(Role::Validation, false)),
            });
        });
        self.plan_card(ui);
    }
}

/// Several columns may make the prompt. A reply, or a text, is one.
fn column_choice(ui: &mut Ui, columns: &[Column], setup: &mut Setup) {
    heading(ui, "Columns");
    caption(ui, "Usual names are found by themselves. Otherwise, say what each is for.");
    for Column { name, example } in columns {
        let mut buttons = |ui: &mut Ui| {
            ui.spacing_mut().item_spacing.x = 2.0;
            for (flag, role) in FIELD_FLAGS.into_iter().zip(["Prompt", "Reply", "Text"]) {
                let is_so = setup.list(flag).contains(&name.as_str());
                let button = ui.add(egui::Button::new(role).selected(is_so));
                ui.ctx().accesskit_node_builder(button.id, |node| node.set_label(format!("{name} as {role}")));
                if button.clicked() {
                    assign(setup, columns, name, Some(flag).filter(|_| !is_so));
                }
            }
            ui.add_space(8.0);
        };
        let about = |ui: &mut Ui| {
            ui.add(egui::Label::new(RichText::new(printable(name)).strong()).truncate());
            ui.add(egui::Label::new(RichText::new(printable(example).replace('\n', " ")).weak()).truncate());
        };
        if ui.available_width() >= 520.0 {
            ui.horizontal(|ui| {
                buttons(ui);
                about(ui);
            });
        } else {
            ui.horizontal(about);
            ui.horizontal(buttons);
        }
    }
}

/// Gives a column to one flag, or to none.
fn assign(setup: &mut Setup, columns: &[Column], name: &str, chosen: Option<&str>) {
    let [prompt, _, text] = FIELD_FLAGS;
    for flag in FIELD_FLAGS {
        let is_rival =
            chosen.is_some_and(|chosen| (chosen == text) != (flag == text) || (chosen == flag && flag != prompt));
        let stays = |other: &str| !is_rival && setup.list(flag).contains(&other);
        let is_given = |column: &&Column| if column.name == name { chosen == Some(flag) } else { stays(&column.name) };
        let names = Vec::from_iter(columns.iter().filter(is_given).map(|column| column.name.clone()));
        setup.set_list(flag, &names);
    }
}

fn marked(ui: &mut Ui, stretches: &[Stretch]) {
    let mut job = LayoutJob::default();
    for Stretch { text, learned, .. } in stretches {
        let text = RichText::new(text).monospace();
        let text = if *learned {
            text.color(ui.visuals().text_color()).background_color(colour(2).gamma_multiply(0.22))
        } else {
            text.weak()
        };
        text.append_to(&mut job, ui.style(), Default::default(), egui::Align::Min);
    }
    ui.label(job);
}
