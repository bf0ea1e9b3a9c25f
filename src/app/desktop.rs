//! The window on a desktop: the engine's thread, and the system's dialogs.

use super::engine::Reporter;
use super::{App, Command, Engine, Inbox, Link, Report, Role, Setup};
use crate::error::{ensure, error};
use crate::formats::run_folder::RunFolder;
use crate::{Result, Trainer};
use eframe::egui;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

/// Between frames while reports come in. Drawing takes cores from training.
const FRAME: Duration = Duration::from_millis(250);

struct Threads {
    inbox: Inbox,
    report: Reporter,
    reports: Receiver<Report>,
}

impl Link for Threads {
    fn send(&self, command: Command) {
        self.inbox.push(command);
    }

    fn receive(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }

    fn pick(&self, role: Role, is_folder: bool) {
        // macOS needs a dialog to be made on this thread.
        let (dialog, report) = (rfd::AsyncFileDialog::new(), self.report.clone());
        let one = |picked: Pin<Box<dyn Future<Output = Option<rfd::FileHandle>> + Send>>| async {
            picked.await.map(|file| vec![file])
        };
        let picked: Pin<Box<dyn Future<Output = _> + Send>> = match role {
            Role::RunFolder | Role::Export => Box::pin(one(Box::pin(dialog.save_file()))),
            _ if is_folder => Box::pin(one(Box::pin(dialog.pick_folder()))),
            Role::Model => Box::pin(one(Box::pin(dialog.pick_file()))),
            _ => Box::pin(dialog.pick_files()),
        };
        std::thread::spawn(move || {
            let names = |files: Vec<rfd::FileHandle>| {
                files.iter().map(|file| file.path().to_string_lossy().into_owned()).collect()
            };
            pollster::block_on(picked).map(names).map(|names| report(Report::Picked { role, names }))
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

/// The app with its engine started. It opens the first of `runs` and overlays the others, or takes over `trainer`.
pub fn app(ctx: &egui::Context, setup: Setup, runs: &[PathBuf], trainer: Option<Trainer>) -> App {
    let (inbox, (sender, reports), wake) = (Inbox::default(), channel(), ctx.clone());
    let report: Reporter = Arc::new(move |report: Report| {
        let delay = if report.is_routine() { FRAME } else { FRAME / 8 };
        let _ = sender.send(report);
        wake.request_repaint_after(delay);
    });
    let link = Threads { inbox: inbox.clone(), report: report.clone(), reports };
    std::thread::spawn(move || pollster::block_on(Engine::new(inbox, report, None).serve(trainer)));
    let mut app = App::new(ctx, Box::new(link), setup);
    app.open_runs(runs.iter().map(|run| run.display().to_string()).collect());
    app
}

/// Returns when the window is closed.
pub(crate) fn open(runs: &[PathBuf], trainer: Option<Trainer>) -> Result<()> {
    for run in runs.iter().map(RunFolder::at) {
        ensure!(run.metrics().is_file(), Input, "{run} is not a run: {} is missing", run.metrics().display());
    }
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_display = cfg!(any(windows, target_os = "macos"))
        || ["DISPLAY", "WAYLAND_DISPLAY", "WAYLAND_SOCKET"].into_iter().any(is_set);
    ensure!(has_display, Device, "there is no display to open a window on; `tilegrad train` needs none");
    let viewport =
        egui::ViewportBuilder::default().with_inner_size([1200.0, 820.0]).with_min_inner_size([380.0, 420.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    // The default menu's Quit ends the process unasked. Without it, Cmd-Q is a request to close like any other.
    #[cfg(target_os = "macos")]
    let options = eframe::NativeOptions {
        event_loop_builder: Some(Box::new(|builder| {
            winit::platform::macos::EventLoopBuilderExtMacOS::with_default_menu(builder, false);
        })),
        ..options
    };
    let result = eframe::run_native(
        "tilegrad",
        options,
        Box::new(|cc| Ok(Box::new(app(&cc.egui_ctx, Setup::default(), runs, trainer)))),
    );
    result
        .map_err(|cause| error!(Device, "cannot open a window on this display ({cause}); `tilegrad train` needs none"))
}

impl Trainer {
    /// Trains in the window of `tilegrad gui`, and returns when that is closed. Call it from the main thread.
    pub fn show_in_window(self) -> Result<()> {
        open(&[], Some(self))
    }
}
