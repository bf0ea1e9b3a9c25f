//! What every step has above it: the buttons that drive a run, the tabs, and any message.

use super::question::Errand;
use super::style::{card, choose, primary};
use super::{App, IN_BROWSER, Tab};
use crate::app::Command;
use crate::app::protocol::Subject;
use crate::app::state::{Action, Phase};
use eframe::egui::{self, Align, Button, Layout, RichText, Ui, vec2};

const TABS: [(Tab, &str); 8] = [
    (Tab::Data, "1 Data"),
    (Tab::Model, "2 Model"),
    (Tab::Train, "3 Train"),
    (Tab::Judge, "4 Judge"),
    (Tab::Talk, "5 Talk"),
    (Tab::Export, "6 Export"),
    (Tab::Runs, "Runs"),
    (Tab::Benchmark, "Benchmark"),
];

pub(super) fn theme_button(ui: &mut Ui) {
    let (name, theme) =
        if ui.visuals().dark_mode { ("Light", egui::Theme::Light) } else { ("Dark", egui::Theme::Dark) };
    if ui.add(Button::new(RichText::new(name).weak()).frame(false)).clicked() {
        ui.ctx().set_theme(theme);
    }
}

impl App {
    pub(super) fn top_bar(&mut self, ui: &mut Ui) {
        let (width, before) = (ui.available_width(), self.tab);
        let is_one_row = width >= 1060.0;
        ui.horizontal(|ui| {
            ui.spacing_mut().item_spacing.x = 6.0;
            ui.label(RichText::new("tilegrad").size(if width < 340.0 { 17.0 } else { 20.0 }).strong());
            self.run_buttons(ui);
            if is_one_row {
                ui.add_space(12.0);
                choose(ui, &mut self.tab, &TABS);
            }
            if width + 16.0 >= super::WIDE {
                ui.with_layout(Layout::right_to_left(Align::Center), theme_button);
            }
        });
        let across = if width >= 700.0 { 8 } else { 4 };
        ui.spacing_mut().item_spacing = vec2(2.0, 2.0);
        ui.spacing_mut().button_padding.x = 2.0;
        for row in TABS.chunks(across).filter(|_| !is_one_row) {
            ui.columns(across, |columns| {
                for (ui, &(tab, name)) in columns.iter_mut().zip(row) {
                    ui.vertical_centered_justified(|ui| ui.selectable_value(&mut self.tab, tab, name));
                }
            });
        }
        if self.tab == Tab::Runs && before != Tab::Runs {
            self.list_runs();
        }
    }

    /// Each keeps its place, whatever it says.
    fn run_buttons(&mut self, ui: &mut Ui) {
        let (label, action) = match self.state.phase() {
            Some(Phase::Training) => ("Pause", Action::Pause),
            Some(Phase::Paused) => ("Resume", Action::Resume),
            _ => ("Start", Action::Start),
        };
        if self.button(ui, action, primary(label)) {
            match action {
                Action::Pause => self.send(Command::Pause),
                Action::Resume => self.send(Command::Resume { options: Default::default() }),
                _ => self.start(),
            }
        }
        if self.button(ui, Action::Stop, Button::new("Stop")) {
            self.send(Command::Stop);
        }
        if IN_BROWSER && self.button(ui, Action::Export, Button::new("Download")) {
            self.download();
        } else if !IN_BROWSER && self.button(ui, Action::Save, Button::new("Save")) {
            self.save();
        }
    }

    /// There is no question about the run in hand, if another could not start in any case.
    pub(super) fn start(&mut self) {
        match self.current_preview().and_then(|preview| preview.forecast.as_ref().err()).cloned() {
            // The files may have been mended since.
            Some(why) => (self.error, self.previewed) = (Some(why), None),
            None => self.begin(Errand::Start),
        }
    }

    pub(super) fn messages(&mut self, ui: &mut Ui) {
        for (message, colour) in
            [(&mut self.error, ui.visuals().error_fg_color), (&mut self.notice, ui.visuals().text_color())]
        {
            let Some(text) = message.clone() else { continue };
            card(ui, |ui| {
                ui.horizontal(|ui| {
                    ui.button("Dismiss").clicked().then(|| *message = None);
                    ui.add(egui::Label::new(RichText::new(text).color(colour)).wrap());
                })
            });
        }
    }

    /// At the foot of the window, where its coming and going moves no control.
    pub(super) fn progress_bar(&mut self, ui: &mut Ui) {
        let doing = match self.state.job {
            Some(Action::Start) => "Getting ready",
            Some(Action::Open) => "Opening the run",
            Some(Action::Edit | Action::Test) => "Reading",
            Some(Action::Save) => "Saving",
            Some(Action::Export) => "Exporting",
            Some(Action::Judge) => "Judging",
            Some(Action::Say) if self.tab != Tab::Talk => "Writing a reply",
            Some(Action::Benchmark) if self.tab != Tab::Benchmark => "Running the benchmark",
            Some(Action::Resume) if !self.state.is_locked() => "Getting ready",
            _ => "",
        };
        // The Train step tells of a validation in a place of its own, so that nothing moves.
        let task = self.task.clone().filter(|_| self.state.job.is_some() || !self.state.is_locked());
        let Some((name, share)) = task.or((!doing.is_empty()).then(|| (doing.to_owned(), 0.0))) else { return };
        let own_tab = match self.state.job {
            Some(Action::Judge) => Some(Tab::Judge),
            Some(Action::Say) => Some(Tab::Talk),
            Some(Action::Benchmark) => Some(Tab::Benchmark),
            _ => None,
        };
        let row = |ui: &mut Ui| {
            let may_cancel = self.state.allows(Action::Cancel) && own_tab != Some(self.tab);
            if may_cancel && self.button(ui, Action::Cancel, Button::new("Cancel")) {
                self.send(Command::Cancel);
            }
            ui.add(egui::ProgressBar::new(share).text(name));
        };
        let frame = egui::Frame::new().fill(ui.visuals().faint_bg_color).inner_margin(10);
        egui::Panel::bottom("progress").frame(frame).show_separator_line(false).show(ui, |ui| ui.horizontal(row));
    }

    /// Those that there are. The chosen model is among them only if it `may_be_untuned`.
    fn subjects(&self, may_be_untuned: bool) -> Vec<(Subject, &'static str)> {
        let run = self.state.run.as_ref();
        let all = [
            (run.is_some(), Subject::Latest, "Tuned"),
            (run.is_some_and(|run| run.has_best), Subject::Best, "At its best"),
            (may_be_untuned, Subject::Chosen, "Untuned"),
        ];
        all.into_iter().filter_map(|(is_there, subject, name)| is_there.then_some((subject, name))).collect()
    }

    /// Lets the user choose, if there is a choice, and returns it.
    pub(super) fn choose_subject(&mut self, ui: &mut Ui, may_be_untuned: bool) -> Subject {
        let subjects = self.subjects(may_be_untuned);
        let chosen = subjects.iter().find(|(subject, _)| *subject == self.subject).or(subjects.first());
        let before = chosen.map_or(Subject::Latest, |&(subject, _)| subject);
        let mut subject = before;
        if subjects.len() > 1 {
            ui.add_enabled_ui(self.state.job.is_none(), |ui| choose(ui, &mut subject, &subjects));
        }
        self.subject = if subject == before { self.subject } else { subject };
        subject
    }
}
