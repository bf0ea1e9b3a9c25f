//! The window, for the desktop and the browser. Not public API; `web/` and the tests use it.
//!
//! The [`App`] only draws. All work is the [`Engine`]'s, which it reaches through a [`Link`].
#![allow(missing_docs)]

mod compare_tab;
mod curves;
#[cfg(not(target_arch = "wasm32"))]
pub mod desktop;
mod engine;
mod generate_tab;
mod library;
mod plots;
mod protocol;
mod saving;
mod settings;
mod style;
mod train_tab;

pub use engine::Engine;
pub use protocol::{Command, Link, Report, Setup};

use crate::formats::gguf::GgufFile;
use curves::{Axis, Curves};
use eframe::egui::{self, RichText, Ui, ViewportCommand};
use library::IN_BROWSER;
use protocol::{Activity, Bytes};
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// The WGSL of every kernel variant that a browser can have, by name.
#[cfg(all(target_arch = "wasm32", feature = "gpu"))]
pub fn shader_sources() -> crate::Result<Vec<(String, String)>> {
    let variants =
        crate::backend::gpu::shaders::Shader::variants().into_iter().map(|shader| (format!("{shader:?}"), shader));
    variants
        .filter(|(name, _)| !name.contains("Cooperative"))
        .map(|(name, shader)| Ok((name, shader.source()?)))
        .collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Tab {
    Train,
    Generate,
    Compare,
}

/// Something that would lose an unsaved run, and so asks first.
#[derive(Clone, Copy, PartialEq)]
enum Errand {
    Start,
    Close,
}

/// What a dialog or a drop gave. In a browser a file is its name and its bytes; elsewhere, its path.
enum Picked {
    Text(String, Option<Bytes>),
    Model(String, Option<Bytes>),
    #[cfg_attr(target_arch = "wasm32", allow(dead_code))]
    SaveTo(PathBuf),
}

impl Picked {
    fn new(name: String, bytes: Option<Vec<u8>>) -> Self {
        let is_model = name.ends_with(".safetensors")
            || bytes.as_deref().map_or_else(|| crate::model::load::holds_model(&name), GgufFile::starts);
        if is_model { Self::Model(name, bytes.map(Bytes::new)) } else { Self::Text(name, bytes.map(Bytes::new)) }
    }

    async fn file(file: rfd::FileHandle) -> Option<Self> {
        #[cfg(target_arch = "wasm32")]
        return Some(Self::new(file.file_name(), Some(file.read().await)));
        #[cfg(not(target_arch = "wasm32"))]
        Some(Self::new(file.path().to_string_lossy().into_owned(), None))
    }
}

pub struct App {
    link: Box<dyn Link>,
    tab: Tab,
    setup: Setup,
    activity: Activity,
    /// The last answer, the settings that were last asked about, and whether that answer is awaited.
    estimate: Option<Result<(String, u64), String>>,
    estimated: (Option<Setup>, bool),
    task: Option<(String, f32)>,
    notice: Option<String>,
    error: Option<String>,
    run: Curves,
    /// The last step that is safe, and the folder that it is in.
    saved: (u64, Option<PathBuf>),
    followed: Vec<Curves>,
    view: plots::View,
    writing: generate_tab::Writing,
    engines: Vec<Curves>,
    rungs: Vec<crate::bench::ladder::Rung>,
    picking: Option<Pin<Box<dyn Future<Output = Option<Picked>>>>>,
    /// An errand that waits for an answer or, if `true`, for the run to be saved.
    errand: Option<(Errand, bool)>,
    /// The folder that the question offers.
    save_to: String,
    may_close: bool,
}

fn sentence(text: &str) -> String {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    // A file's name stays as it is.
    let is_word = text.split(' ').next().is_some_and(|word| word.chars().all(|c| c.is_ascii_lowercase()));
    format!("{}{}.", if is_word { first.to_uppercase() } else { first.to_owned() }, rest.trim_end_matches('.'))
}

impl App {
    /// `followed` names the runs whose events the link will bring.
    pub fn new(ctx: &egui::Context, link: Box<dyn Link>, setup: Setup, followed: &[String]) -> Self {
        style::install(ctx);
        Self {
            link,
            tab: Tab::Train,
            setup,
            activity: Activity::Idle,
            estimate: None,
            estimated: (None, false),
            task: None,
            notice: None,
            error: None,
            run: Curves::default(),
            saved: (0, None),
            followed: followed.iter().map(|name| Curves::named(name)).collect(),
            view: plots::View { axis: Axis::Step, log: false, smoothing: 0.8 },
            writing: Default::default(),
            engines: Vec::new(),
            rungs: Vec::new(),
            picking: None,
            errand: None,
            save_to: (1..)
                .map(|number| format!("run-{number}"))
                .find(|name| !std::path::Path::new(name).exists())
                .unwrap_or_default(),
            may_close: false,
        }
    }

    fn take(&mut self, report: Report) {
        match report {
            Report::Activity { activity } => (self.activity, self.task) = (activity, None),
            Report::Task { name, done, total } => {
                self.task = (done < total).then(|| (name, done as f32 / total as f32))
            }
            Report::Notice { text } => self.notice = Some(text),
            Report::Error { text } => (self.error, self.errand) = (Some(sentence(&text)), None),
            Report::Estimate { result, .. } => (self.estimate, self.estimated.1) = (Some(result), false),
            Report::Began { setup } => {
                (self.run, self.saved, self.setup) = (Curves::default(), (0, None), setup.unwrap_or(self.setup.clone()))
            }
            Report::Event { event, phases, engine: None } => {
                match &event {
                    crate::Event::Plan(plan) if !plan.notes.is_empty() => {
                        self.notice = Some(sentence(&plan.notes.join("; ")))
                    }
                    crate::Event::Checkpoint { step, best: false, .. } => self.saved.0 = *step,
                    _ => {}
                }
                self.run.add(event, phases);
            }
            Report::Event { event, phases, engine: Some(index) } => {
                if let crate::Event::Plan(plan) = &event {
                    self.engines.push(Curves::named(&format!("{} {}", plan.device.to_uppercase(), plan.kernel)));
                }
                self.engines.get_mut(index).into_iter().for_each(|engine| engine.add(event.clone(), phases));
            }
            Report::Text { piece } => self.writing.shown.1 += &crate::progress::printable(&piece),
            Report::Rung { rung } => self.rungs.push(rung),
            Report::Saved { step, place } => {
                self.notice = Some(format!("Step {step} is saved in {place}."));
                self.saved = (step, Some(place.into()));
                self.errand.take_if(|(_, saving)| *saving).into_iter().for_each(|(errand, _)| self.carry_out(errand));
            }
            Report::Followed { run, events, afresh } => {
                let curves = &mut self.followed[run];
                *curves = if afresh { Curves::named(&curves.name) } else { std::mem::take(curves) };
                events.into_iter().for_each(|event| curves.add(event, None));
            }
            Report::Stored { step } => self.saved.0 = step,
            Report::Download { .. } | Report::Snapshot { .. } => {} // the page and the worker see to these
        }
    }

    fn is_unsaved(&self) -> bool {
        self.run.step > self.saved.0 || (IN_BROWSER && self.run.step > 0)
    }

    fn begin(&mut self, errand: Errand) {
        if self.is_unsaved() { self.errand = Some((errand, false)) } else { self.carry_out(errand) }
    }

    /// Saves in the run's folder, or else the one that the question offers, and then does `errand`.
    fn save_before(&mut self, errand: Errand) {
        let folder = self.saved.1.clone().unwrap_or_else(|| self.save_to.clone().into());
        self.errand = Some((errand, true));
        [Command::Pause, Command::Save { folder }].into_iter().for_each(|command| self.link.send(command));
    }

    fn carry_out(&mut self, errand: Errand) {
        match errand {
            Errand::Close => self.may_close = true,
            Errand::Start => {
                (self.error, self.notice, self.tab, self.activity) = (None, None, Tab::Train, Activity::Preparing);
                self.link.send(Command::Start { setup: self.setup.clone() });
            }
        }
    }

    fn save(&mut self) {
        match self.saved.1.clone() {
            _ if IN_BROWSER => self.link.send(Command::Download),
            Some(folder) => self.link.send(Command::Save { folder }),
            #[cfg(not(target_arch = "wasm32"))]
            None => self.pick(async {
                Some(Picked::SaveTo(
                    rfd::AsyncFileDialog::new().set_file_name("run").save_file().await?.path().to_owned(),
                ))
            }),
            #[cfg(target_arch = "wasm32")]
            None => {}
        }
    }

    fn pick(&mut self, picking: impl Future<Output = Option<Picked>> + 'static) {
        self.picking = Some(Box::pin(picking));
    }

    fn accept(&mut self, picked: Picked) {
        match picked {
            Picked::SaveTo(folder) => self.link.send(Command::Save { folder }),
            Picked::Text(name, bytes) => {
                bytes.into_iter().for_each(|bytes| self.link.send(Command::Text { name: name.clone(), bytes }));
                self.setup.data = name;
            }
            Picked::Model(name, bytes) => {
                bytes.into_iter().for_each(|bytes| {
                    self.link.send(Command::Model { name: name.clone(), files: Default::default(), bytes })
                });
                self.setup.choose_model(&name);
            }
        }
    }

    fn top_bar(&mut self, ui: &mut Ui) {
        ui.horizontal_wrapped(|ui| {
            ui.label(RichText::new("tilegrad").size(20.0).strong());
            ui.add_space(8.0);
            self.run_buttons(ui);
            ui.add_space(12.0);
            style::choose(
                ui,
                &mut self.tab,
                &[(Tab::Train, "Train"), (Tab::Generate, "Generate"), (Tab::Compare, "Compare")],
            );
            ui.add_space(12.0);
            let (name, theme) =
                if ui.visuals().dark_mode { ("Light", egui::Theme::Light) } else { ("Dark", egui::Theme::Dark) };
            ui.add(egui::Button::new(RichText::new(name).weak()).frame(false))
                .clicked()
                .then(|| ui.ctx().set_theme(theme));
        });
    }

    fn messages(&mut self, ui: &mut Ui) {
        for (message, colour) in
            [(&mut self.error, ui.visuals().error_fg_color), (&mut self.notice, ui.visuals().text_color())]
        {
            let Some(text) = message.clone() else { continue };
            style::card(ui, |ui| {
                ui.horizontal(|ui| {
                    ui.button("Dismiss").clicked().then(|| *message = None);
                    ui.add(egui::Label::new(RichText::new(text).color(colour)).wrap());
                })
            });
        }
        if let Some((name, share)) =
            self.task.clone().or((self.activity == Activity::Preparing).then(|| ("Getting ready".to_owned(), 0.0)))
        {
            ui.add(egui::ProgressBar::new(share).text(name));
        }
    }

    fn question(&mut self, ctx: &egui::Context) {
        let Some((errand, saving)) = self.errand else { return };
        egui::Modal::new(egui::Id::unique("unsaved")).show(ctx, |ui| {
            ui.heading(if IN_BROWSER { "Replace this run?" } else { "Save this run first?" });
            if !IN_BROWSER && self.saved.1.is_none() {
                let label = ui.label("Folder");
                ui.text_edit_singleline(&mut self.save_to).labelled_by(label.id);
            }
            ui.add_enabled_ui(!saving, |ui| {
                ui.horizontal(|ui| {
                    if !IN_BROWSER && ui.add(style::primary("Save it")).clicked() {
                        self.save_before(errand);
                    }
                    if ui.button("Discard it").clicked() {
                        self.errand = None;
                        self.carry_out(errand);
                    }
                    ui.button("Cancel").clicked().then(|| self.errand = None);
                })
            });
        });
    }
}

impl eframe::App for App {
    fn logic(&mut self, ctx: &egui::Context, _: &mut eframe::Frame) {
        while let Some(report) = self.link.receive() {
            self.take(report);
        }
        if let Some(file) = ctx.input(|input| input.raw.dropped_files.first().cloned()) {
            let name = file.path().to_string_lossy().into_owned();
            #[cfg(target_arch = "wasm32")]
            self.pick(async move { Some(Picked::new(name, Some(file.bytes_async().await.ok()?))) });
            #[cfg(not(target_arch = "wasm32"))]
            self.accept(Picked::new(name, None));
        }
        match self.picking.as_mut().map(|picking| picking.as_mut().poll(&mut Context::from_waker(Waker::noop()))) {
            Some(Poll::Ready(picked)) => {
                self.picking = None;
                picked.into_iter().for_each(|picked| self.accept(picked));
            }
            Some(Poll::Pending) => ctx.request_repaint_after(std::time::Duration::from_millis(100)),
            None => {}
        }
        if ctx.input(|input| input.viewport().close_requested()) && !self.may_close {
            self.begin(Errand::Close);
            self.errand.inspect(|_| ctx.send_viewport_cmd(ViewportCommand::CancelClose));
        }
        if self.may_close {
            ctx.send_viewport_cmd(ViewportCommand::Close);
        }
    }

    /// The Dock's Quit, and logging out, end the program with no chance to ask.
    #[cfg(not(target_arch = "wasm32"))]
    fn on_exit(&mut self) {
        if self.is_unsaved() && !self.may_close {
            self.save_before(Errand::Close);
            let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
            while self.errand.is_some() && std::time::Instant::now() < deadline {
                match self.link.receive() {
                    Some(report) => self.take(report),
                    None => std::thread::sleep(std::time::Duration::from_millis(10)),
                }
            }
            self.error.iter().chain(&self.notice).take(1).for_each(|text| crate::progress::to_stderr(text));
        }
    }

    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        let page = egui::Frame::new().fill(ui.visuals().panel_fill);
        let margins = |left, right| page.inner_margin(egui::Margin { left, right, top: 0, bottom: 10 });
        egui::Panel::top("top").frame(page.inner_margin(10)).show_separator_line(false).show(ui, |ui| self.top_bar(ui));
        let is_wide = ui.available_width() >= 760.0;
        if is_wide {
            let side = egui::Panel::left("settings")
                .frame(margins(10, 0))
                .show_separator_line(false)
                .resizable(false)
                .exact_size(262.0);
            side.show(ui, |ui| egui::ScrollArea::vertical().show(ui, |ui| self.settings(ui)));
        }
        egui::CentralPanel::default().frame(margins(8, 10)).show(ui, |ui| {
            self.messages(ui);
            let height = ui.available_height();
            egui::ScrollArea::vertical().show(ui, |ui| {
                if !is_wide {
                    ui.collapsing("Settings", |ui| self.settings(ui));
                }
                match self.tab {
                    Tab::Train => self.train_tab(ui, height),
                    Tab::Generate => self.generate_tab(ui),
                    Tab::Compare => self.compare_tab(ui),
                }
            });
        });
        self.question(ui.ctx());
        // One question at a time, so that dragging a number queues nothing.
        if !self.estimated.1 && self.estimated.0.as_ref() != Some(&self.setup) {
            self.estimated = (Some(self.setup.clone()), true);
            self.link.send(Command::Estimate { setup: self.setup.clone() });
        }
    }
}
