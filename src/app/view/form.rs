//! Draws controls, and the plan that follows from them.

use super::App;
use super::style::{caption, card, duration, figure, warning};
use crate::Plan;
use crate::app::Setup;
use crate::app::controls::{CONTROLS, Control, Group, Kind};
use crate::app::protocol::Forecast;
use crate::app::state::Action;
use crate::app::wording::for_people;
use eframe::egui::{self, Align, Layout, RichText, TextEdit, Ui};
use indicatif::{HumanBytes, HumanCount};

const FIELD_WIDTH: f32 = 96.0;
/// Of each, only one can be given, so setting it clears the others.
const RIVALS: [&[&str]; 2] = [&["steps", "epochs", "minutes"], &["eval-examples", "eval-batches"]];

/// The controls of a group. An empty one shows in grey what `hints` say that it comes to.
pub(super) fn fields(ui: &mut Ui, group: Group, setup: &mut Setup, hints: &Setup) {
    CONTROLS.iter().filter(|control| control.group == group).for_each(|control| field(ui, control, setup, hints));
}

pub(super) fn field(ui: &mut Ui, &Control { flag, label, kind, .. }: &Control, setup: &mut Setup, hints: &Setup) {
    let (mut text, hint) = (setup.get(flag).to_owned(), hints.get(flag));
    match kind {
        Kind::Switch => {
            let mut is_on = !text.is_empty();
            ui.checkbox(&mut is_on, label);
            text = if is_on { "true" } else { "" }.to_owned();
        }
        Kind::Text => {
            let label = ui.label(label).id;
            ui.add(line(&mut text, hint).id_salt(flag).desired_width(f32::INFINITY)).labelled_by(label);
        }
        _ => {
            let row = |ui: &mut Ui| {
                let label = ui.label(label).id;
                let value = |ui: &mut Ui| match kind {
                    Kind::OneOf(names) => one_of(ui, flag, &mut text, names(), hint),
                    _ => ui.add(line(&mut text, hint).id_salt(flag).desired_width(FIELD_WIDTH)),
                };
                ui.with_layout(Layout::right_to_left(Align::Center), value).inner.labelled_by(label);
            };
            ui.horizontal(row);
        }
    }
    if text != setup.get(flag) {
        RIVALS.iter().filter(|rivals| rivals.contains(&flag)).for_each(|rivals| setup.clear(rivals));
        setup.set(flag, text);
    }
}

pub(super) fn line<'a>(text: &'a mut String, hint: &str) -> TextEdit<'a> {
    TextEdit::singleline(text)
        .hint_text(RichText::new(hint).weak())
        .margin(egui::vec2(8.0, 4.0))
        .align(egui::Align2::LEFT_CENTER)
}

fn one_of(ui: &mut Ui, flag: &str, text: &mut String, names: Vec<String>, hint: &str) -> egui::Response {
    let shown = if text.is_empty() {
        RichText::new(if hint.is_empty() { "auto" } else { hint }).weak()
    } else {
        RichText::new(&*text)
    };
    let list = |ui: &mut Ui| {
        ui.selectable_value(text, String::new(), "auto");
        names.iter().filter(|name| *name != "auto").for_each(|name| _ = ui.selectable_value(text, name.clone(), name));
    };
    egui::ComboBox::from_id_salt(flag).width(FIELD_WIDTH).selected_text(shown).show_ui(ui, list).response
}

impl App {
    /// Settings of the run, which are locked while one is under way.
    pub(super) fn editable(&mut self, ui: &mut Ui, contents: impl FnOnce(&mut Self, &mut Ui)) {
        card(ui, |ui| ui.add_enabled_ui(self.may(Action::Edit), |ui| contents(self, ui)));
    }

    pub(super) fn lock_note(&self, ui: &mut Ui) {
        if self.state.is_locked() {
            card(ui, |ui| {
                caption(ui, "Locked: these are the settings of the run that is under way. Stop it to change them.")
            });
        }
    }

    pub(super) fn run_fields(&mut self, ui: &mut Ui, group: Group) {
        let forecast = self.preview.as_ref().and_then(|preview| preview.forecast.as_ref().ok());
        let planned =
            if self.state.is_locked() { Some(&self.settled) } else { forecast.map(|forecast| &forecast.settled) };
        fields(ui, group, &mut self.setup, planned.unwrap_or(&Setup::default()));
    }

    /// A locked run's can still be unfolded and read.
    pub(super) fn more_fields(&mut self, ui: &mut Ui, title: &str, group: Group) {
        let fields = |ui: &mut Ui| ui.add_enabled_ui(self.may(Action::Edit), |ui| self.run_fields(ui, group));
        card(ui, |ui| egui::CollapsingHeader::new(title).show_unindented(ui, fields));
    }

    /// Of the run that is under way, or else of the next.
    pub(super) fn plan_card(&self, ui: &mut Ui) {
        card(ui, |ui| match (self.curves.plan.as_ref().filter(|_| self.state.is_locked()), &self.preview) {
            (Some(plan), _) => plan_lines(ui, plan, None),
            (None, Some(preview)) => {
                ui.multiply_opacity(if self.current_preview().is_some() { 1.0 } else { 0.5 });
                match &preview.forecast {
                    Ok(forecast) => plan_lines(ui, &forecast.plan, Some(forecast)),
                    Err(why) => warning(ui, why),
                }
            }
            (None, None) => _ = caption(ui, "Working out the plan…"),
        });
    }
}

fn plan_lines(ui: &mut Ui, plan: &Plan, forecast: Option<&Forecast>) {
    ui.columns(2, |columns| {
        figure(&mut columns[0], "Memory", &HumanBytes(plan.memory_bytes).to_string());
        forecast.inspect(|forecast| figure(&mut columns[1], "Time, roughly", &roughly(forecast.seconds)));
    });
    ui.spacing_mut().item_spacing.y = 4.0;
    let Plan { steps, batch_size, seq_len, epochs, device_name, kernel, .. } = plan;
    let [all, trained] = [plan.parameters, plan.trainable_parameters].map(HumanCount);
    let by_dpo = if plan.dpo_beta.is_some() { ", by DPO" } else { "" };
    let plural = if *steps == 1 { "" } else { "s" };
    caption(ui, format!("{steps} step{plural} of {batch_size} × {seq_len} tokens, {epochs:.2} epochs{by_dpo}"));
    caption(ui, format!("Trains {trained} of {all} parameters"));
    caption(ui, format!("{device_name}, {kernel} kernel"));
    if let Some(bytes) = forecast.and_then(|forecast| forecast.page_bytes) {
        caption(ui, format!("{} in all, with its files and room to judge", HumanBytes(bytes)));
    }
    plan.notes.iter().for_each(|note| warning(ui, &for_people(note, Group::Training)));
}

/// To no more figures than a forecast has.
fn roughly(seconds: f64) -> String {
    let unit = [(20.0, 1.0), (120.0, 5.0), (600.0, 30.0), (3600.0, 60.0)]
        .into_iter()
        .find(|&(below, _)| seconds < below)
        .map_or(600.0, |(_, unit)| unit);
    duration((seconds / unit).round().max(1.0) * unit).trim_end_matches(" 00 s").trim_end_matches(" 00 min").to_owned()
}
