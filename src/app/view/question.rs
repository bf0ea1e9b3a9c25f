//! The question that comes before anything that would lose a model.

use super::form::line;
use super::style::{pressed, primary};
use super::{App, IN_BROWSER};
use crate::app::protocol::{Format, Subject};
use crate::app::state::Action;
use crate::app::{Command, Role};
use eframe::egui::{self, Button, Ui, ViewportCommand};

/// What is to be done once the run in hand is safe, or given up.
#[derive(Clone, PartialEq)]
pub(super) enum Errand {
    Start,
    Open(String),
    Close,
    /// Nothing but saving.
    Save,
    /// Of a stored run, which need not be the one in hand.
    Delete(String),
}

pub(super) struct Question {
    errand: Option<Errand>,
    /// Whether it has been answered, and the run is being saved.
    is_saving: bool,
    /// The one that it offers.
    pub folder: String,
    may_close: bool,
}

impl Default for Question {
    fn default() -> Self {
        Self { errand: None, is_saving: false, folder: unused_folder(), may_close: false }
    }
}

fn unused_folder() -> String {
    (1..).map(|number| format!("run-{number}")).find(|name| !std::path::Path::new(name).exists()).unwrap_or_default()
}

impl App {
    pub(super) fn begin(&mut self, errand: Errand) {
        let must_ask = matches!(errand, Errand::Save | Errand::Delete(_)) || self.state.is_unsaved();
        if must_ask { (self.question.errand, self.error) = (Some(errand), None) } else { self.carry_out(errand) }
    }

    fn carry_out(&mut self, errand: Errand) {
        (self.question.errand, self.question.is_saving) = (None, false);
        match errand {
            Errand::Start => self.send(Command::Start { setup: self.setup.clone() }),
            Errand::Open(run) => self.send(Command::Open { run }),
            Errand::Delete(run) => {
                self.runs.forget(&run);
                self.send(Command::Delete { run });
            }
            Errand::Close => self.question.may_close = true,
            Errand::Save => {}
        }
    }

    fn own_folder(&self) -> Option<String> {
        self.state.run.as_ref()?.name.clone()
    }

    pub(super) fn save(&mut self) {
        match self.own_folder() {
            Some(folder) => self.send(Command::Save { folder }),
            None => self.begin(Errand::Save),
        }
    }

    pub(super) fn download(&mut self) {
        self.send(Command::Export { subject: Subject::Latest, format: Format::Whole, options: Default::default() });
    }

    /// In the run's own folder, or else the one that the question offers.
    fn save_before(&mut self, errand: Errand) {
        if errand == Errand::Close {
            [Command::Cancel, Command::Pause].into_iter().for_each(|command| self.send(command));
        }
        (self.question.errand, self.question.is_saving) = (Some(errand), true);
        match IN_BROWSER {
            true => self.download(),
            false => {
                self.send(Command::Save { folder: self.own_folder().unwrap_or_else(|| self.question.folder.clone()) })
            }
        }
    }

    /// Carries the errand out once the run is saved, or asks again if that has failed.
    fn finish_saving(&mut self) {
        if self.question.is_saving && !self.is_waiting() && self.state.job.is_none() {
            self.question.is_saving = false;
            if let Some(errand) = self.question.errand.clone().filter(|_| self.error.is_none()) {
                self.question.folder = unused_folder();
                self.carry_out(errand);
            }
        }
    }

    pub(super) fn follow_up(&mut self, ctx: &egui::Context) {
        self.finish_saving();
        if ctx.input(|input| input.viewport().close_requested()) && !self.question.may_close {
            self.begin(Errand::Close);
            if !self.question.may_close {
                ctx.send_viewport_cmd(ViewportCommand::CancelClose);
            }
        }
        if self.question.may_close {
            ctx.send_viewport_cmd(ViewportCommand::Close);
        }
    }

    /// The Dock's Quit, and logging out, end the program with no chance to ask.
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) fn save_unasked(&mut self) {
        use std::time::{Duration, Instant};
        if self.state.is_unsaved() && !self.question.may_close {
            self.save_before(Errand::Close);
            let deadline = Instant::now() + Duration::from_secs(120);
            while self.question.is_saving && Instant::now() < deadline {
                match self.link.receive() {
                    Some(report) => self.take(report),
                    None => std::thread::sleep(Duration::from_millis(10)),
                }
                self.finish_saving();
            }
            self.error.iter().chain(&self.notice).take(1).for_each(|text| crate::progress::to_stderr(text));
        }
    }

    pub(super) fn ask(&mut self, ctx: &egui::Context) {
        let Some(errand) = self.question.errand.clone() else { return };
        let frame = egui::Frame::popup(&ctx.global_style()).corner_radius(10).inner_margin(16);
        egui::Modal::new(egui::Id::unique("question")).frame(frame).show(ctx, |ui| {
            ui.set_width((ctx.content_rect().width() - 48.0).min(380.0));
            let (title, text) = match &errand {
                Errand::Delete(run) => {
                    (format!("Delete {run}?"), "Its weights and its data go from this browser for good.")
                }
                Errand::Save => ("Save this run".to_owned(), "From then on it keeps its checkpoints there."),
                _ if IN_BROWSER => {
                    ("Replace this model?".to_owned(), "It is neither stored in this browser nor downloaded.")
                }
                _ => ("Save this run first?".to_owned(), "Its latest steps are not saved."),
            };
            ui.heading(title);
            ui.label(text);
            self.error.iter().for_each(|error| _ = ui.colored_label(ui.visuals().error_fg_color, error));
            ui.add_enabled_ui(!self.question.is_saving, |ui| self.answers(ui, errand));
        });
    }

    fn answers(&mut self, ui: &mut Ui, errand: Errand) {
        if !IN_BROWSER && self.own_folder().is_none() {
            ui.horizontal(|ui| {
                let label = ui.label("Folder").id;
                ui.add(line(&mut self.question.folder, "").desired_width(ui.available_width() - 90.0))
                    .labelled_by(label);
                pressed(ui.button("Browse…")).then(|| self.link.pick(Role::RunFolder, true));
            });
        }
        ui.horizontal_wrapped(|ui| {
            let is_deletion = matches!(errand, Errand::Delete(_));
            if !is_deletion && pressed(ui.add(primary(if IN_BROWSER { "Download it" } else { "Save it" }))) {
                self.save_before(errand.clone());
            }
            let is_given_up = match errand {
                Errand::Delete(_) => self.button(ui, Action::Delete, Button::new("Delete it")),
                Errand::Save => false,
                _ => pressed(ui.button("Discard it")),
            };
            if is_given_up {
                self.carry_out(errand);
            }
            if pressed(ui.button("Not now")) {
                self.question.errand = None;
            }
        });
    }
}
