//! The interface: what it knows, how it takes the engine's reports, and the frame around the steps. Each step has a file.

mod bar;
mod benchmark;
mod curves;
mod data;
mod export;
mod form;
mod judge;
mod model;
mod plots;
mod question;
mod runs;
mod style;
mod talk;
mod train;

use super::protocol::{Preview, Subject};
use super::state::{Action, State};
use super::{Command, Link, Report, Role, Setup};
use crate::Event;
use crate::formats::run_folder::RunFolder;
use curves::Curves;
use eframe::egui::containers::scroll_area::ScrollSource;
use eframe::egui::{self, Ui};

const IN_BROWSER: bool = cfg!(target_arch = "wasm32");
/// Below this, there is one column.
const WIDE: f32 = 760.0;

#[derive(Clone, Copy, PartialEq, Hash, Debug)]
enum Tab {
    Data,
    Model,
    Train,
    Judge,
    Talk,
    Export,
    Runs,
    Benchmark,
}

pub struct App {
    link: Box<dyn Link>,
    /// The engine's, and how many commands with an action it has been sent.
    state: State,
    sent: u64,
    tab: Tab,
    setup: Setup,
    /// What the plan of the run in hand made of its settings.
    settled: Setup,
    /// The latest answer, and the settings that were last asked about unless the files must be read again.
    preview: Option<Preview>,
    previewed: Option<Setup>,
    /// A name, and the share that is done.
    task: Option<(String, f32)>,
    notice: Option<String>,
    error: Option<String>,
    subject: Subject,
    /// Of the live run.
    curves: Curves,
    question: question::Question,
    hub_id: String,
    training: train::Training,
    judging: judge::Judging,
    talking: talk::Talking,
    exporting: export::Exporting,
    runs: runs::Runs,
    benchmark: benchmark::Benchmark,
}

impl App {
    pub fn new(ctx: &egui::Context, link: Box<dyn Link>, setup: Setup) -> Self {
        style::install(ctx);
        Self {
            link,
            state: State::default(),
            sent: 0,
            tab: Tab::Data,
            setup: setup.or_first_run(),
            settled: Setup::default(),
            preview: None,
            previewed: None,
            task: None,
            notice: None,
            error: None,
            subject: Subject::Latest,
            curves: Curves::default(),
            question: Default::default(),
            hub_id: String::new(),
            training: Default::default(),
            judging: Default::default(),
            talking: Default::default(),
            exporting: Default::default(),
            runs: Default::default(),
            benchmark: Default::default(),
        }
    }

    pub fn send(&mut self, command: Command) {
        if let Some(action) = command.action() {
            self.sent += 1;
            if action != Action::Cancel {
                (self.error, self.notice) = (None, None);
            }
        }
        self.link.send(command);
    }

    /// Whether the engine has yet to take up something that it was sent, so that its state is not known.
    fn is_waiting(&self) -> bool {
        self.sent > self.state.taken
    }

    fn may(&self, action: Action) -> bool {
        !self.is_waiting() && self.state.allows(action)
    }

    /// A button that the engine's state enables.
    fn button(&self, ui: &mut Ui, action: Action, button: egui::Button) -> bool {
        style::pressed(ui.add_enabled(self.may(action), button))
    }

    /// A button that starts a job, and one under the name `stop` while that runs.
    fn job_button(&mut self, ui: &mut Ui, action: Action, [start, stop]: [&str; 2]) -> bool {
        if self.state.job != Some(action) {
            return self.button(ui, action, style::primary(start));
        }
        if self.button(ui, Action::Cancel, egui::Button::new(stop)) {
            self.send(Command::Cancel);
        }
        false
    }

    /// Unless it is of other settings.
    fn current_preview(&self) -> Option<&Preview> {
        self.preview.as_ref().filter(|preview| preview.setup == self.setup)
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::State(state) => {
                self.task =
                    self.task.take().filter(|_| (state.job, state.phase()) == (self.state.job, self.state.phase()));
                self.state = state;
            }
            Report::Task { name, done, total } => {
                self.task = (done < total).then(|| (name, done as f32 / total as f32))
            }
            // The Data step shows it already.
            Report::Notice { text } if self.preview.as_ref().is_some_and(|preview| preview.notices.contains(&text)) => {
            }
            Report::Notice { text } => self.notice = Some(text),
            Report::Error { text } => {
                (self.error, self.task) = (Some(text), None);
                if self.state.job == Some(Action::Say) {
                    self.talking.take_back();
                }
            }
            Report::Picked { role, names } => self.take_picked(role, names),
            Report::Added { role, names } => self.take_added(role, &names),
            Report::Preview(preview) => (self.preview, self.task) = (Some(preview), None),
            Report::Settings { setup, settled } => (self.setup, self.settled) = (setup, settled),
            Report::Event { event, phases, engine: Some(engine) } => self.benchmark.add(engine, event, phases),
            Report::Event { event, phases, engine: None } => self.curves.add(event, phases),
            Report::Events { run: Some(name), events, afresh } => self.runs.add(name, events, afresh),
            Report::Events { run: None, events, .. } => self.begin_run(events),
            Report::Runs(table) => self.runs.table = table,
            Report::Judgement(judgement) => self.judging.show(judgement),
            Report::Text { piece } => self.talking.add(&piece),
            Report::Rung { rung } => self.benchmark.rungs.push(rung),
            Report::FileBegun | Report::FilePart { .. } | Report::FileEnded { .. } => {} // the page sees to these
        }
    }

    /// Another run is in hand, so what was said of the last no longer holds.
    fn begin_run(&mut self, events: Vec<Event>) {
        (self.curves, self.subject, self.tab) = (Curves::default(), Subject::Latest, Tab::Train);
        events.into_iter().for_each(|event| self.curves.add(event, None));
        self.judging.judgement = None;
        self.training.resuming = Setup::default();
        self.talking.start_afresh();
    }

    fn take_picked(&mut self, role: Role, names: Vec<String>) {
        let first = names.first().cloned().unwrap_or_default();
        let role = match (role, self.tab) {
            (Role::Dropped, _) if RunFolder::at(&first).is_run() => Role::Runs,
            (Role::Dropped, Tab::Judge) => Role::Test,
            _ => role,
        };
        match role {
            Role::RunFolder => self.question.folder = first,
            Role::Export => self.exporting.options.set("out", first),
            Role::Runs => self.open_runs(names),
            _ => self.send(Command::Add { role, names }),
        }
    }

    fn take_added(&mut self, role: Role, names: &[String]) {
        self.previewed = None;
        match role {
            Role::Test => self.judging.options.set_list("test-data", names),
            Role::Validation => self.setup.set_list("val-data", names),
            Role::Model => {
                self.setup.set("model", &names[0]);
                self.tab = Tab::Model;
            }
            _ => {
                self.choose_data(names);
                self.tab = Tab::Data;
            }
        }
    }

    /// What the step shows.
    fn step(&mut self, ui: &mut Ui, height: f32) {
        match self.tab {
            Tab::Data => self.data_step(ui),
            Tab::Model => self.model_step(ui),
            Tab::Train => self.train_step(ui, height),
            Tab::Judge => self.judge_step(ui),
            Tab::Talk => self.talk_step(ui),
            Tab::Export => self.export_step(ui),
            Tab::Runs => self.runs_tab(ui),
            Tab::Benchmark => self.benchmark_tab(ui),
        }
    }

    /// Its settings, if it has any.
    fn side(&self) -> Option<fn(&mut Self, &mut Ui)> {
        match self.tab {
            Tab::Data => Some(Self::data_side),
            Tab::Model => Some(Self::model_side),
            Tab::Train => Some(Self::train_side),
            Tab::Judge => Some(Self::judge_side),
            Tab::Talk => Some(Self::talk_side),
            Tab::Export | Tab::Runs | Tab::Benchmark => None,
        }
    }

    /// What follows at the foot of the step. A run that has ended leads on by itself.
    fn following(&self) -> Option<(&'static str, Tab)> {
        match self.tab {
            Tab::Data => Some(("Next: choose a model", Tab::Model)),
            Tab::Model => Some(("Next: train", Tab::Train)),
            Tab::Judge => Some(("Next: talk to it", Tab::Talk)),
            Tab::Talk => Some(("Next: export it", Tab::Export)),
            _ => None,
        }
    }

    /// A button that leads on to the next step.
    fn next_step(&mut self, ui: &mut Ui, label: &str, tab: Tab) {
        if style::pressed(ui.button(label)) {
            self.tab = tab;
        }
    }
}

/// Its widgets keep their ids whatever comes before it, so a message between a press and its release loses no click.
fn scrolled(ui: &mut Ui, name: (&str, Tab), contents: impl FnOnce(&mut Ui)) {
    // A first swipe must scroll, and until then nothing tells of a touch screen.
    let area = egui::ScrollArea::vertical().scroll_source(ScrollSource::ALL).auto_shrink(false);
    ui.scope_builder(egui::UiBuilder::new().scope_id(egui::Id::unique(name)), |ui| area.show(ui, contents));
}

impl eframe::App for App {
    fn logic(&mut self, ctx: &egui::Context, _: &mut eframe::Frame) {
        while let Some(report) = self.link.receive() {
            self.take(report);
        }
        // A page takes its own drops.
        let dropped = ctx.input(|input| {
            Vec::from_iter(input.raw.dropped_files.iter().map(|file| file.path().to_string_lossy().into_owned()))
        });
        if !dropped.is_empty() {
            self.take_picked(Role::Dropped, dropped);
        }
        self.follow_up(ctx);
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn on_exit(&mut self) {
        self.save_unasked();
    }

    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        let is_wide = ui.available_width() >= WIDE;
        style::suit_touch(ui, !is_wide || ui.input(|input| input.has_touch_screen()));
        let page = egui::Frame::new().fill(ui.visuals().panel_fill);
        let margins = |left, right| page.inner_margin(egui::Margin { left, right, top: 0, bottom: 8 });
        egui::Panel::top("top").frame(page.inner_margin(8)).show_separator_line(false).show(ui, |ui| self.top_bar(ui));
        self.progress_bar(ui);
        let (side, tab) = (self.side(), self.tab);
        if let Some(side) = side.filter(|_| is_wide) {
            let panel = egui::Panel::left("side")
                .frame(margins(8, 0))
                .show_separator_line(false)
                .resizable(false)
                .exact_size(280.0);
            panel.show(ui, |ui| scrolled(ui, ("side", tab), |ui| side(self, ui)));
        }
        egui::CentralPanel::default().frame(margins(8, 8)).show(ui, |ui| {
            self.messages(ui);
            let height = ui.available_height();
            scrolled(ui, ("step", tab), |ui| {
                // In one column, the settings come before plots that are still empty.
                let (side, is_empty) = (side.filter(|_| !is_wide), tab == Tab::Train && self.state.run.is_none());
                side.filter(|_| is_empty).inspect(|side| side(self, ui));
                self.step(ui, height);
                side.filter(|_| !is_empty).inspect(|side| side(self, ui));
                self.following().inspect(|&(label, next)| self.next_step(ui, label, next));
                if !is_wide {
                    bar::theme_button(ui);
                }
            });
        });
        self.ask(ui.ctx());
        if self.previewed.as_ref() != Some(&self.setup) {
            let afresh = self.previewed.replace(self.setup.clone()).is_none();
            self.send(Command::Preview { setup: self.setup.clone(), afresh });
        }
        // What this frame changed shows in the next.
        if self.tab != tab {
            ui.ctx().request_repaint();
        }
    }
}
