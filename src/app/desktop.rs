//! The window on a desktop: the engine's thread, and threads that follow runs in folders.

use super::{App, Command, Engine, Link, Report, Setup};
use crate::error::{ensure, error};
use crate::formats::run_folder::RunFolder;
use crate::{Result, Trainer};
use eframe::egui;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::Duration;

/// Between frames while reports come in. Drawing takes cores from training.
const FRAME: Duration = Duration::from_millis(250);

struct Threads(Sender<Command>, Receiver<Report>);

impl Link for Threads {
    fn send(&self, command: Command) {
        let _ = self.0.send(command);
    }

    fn receive(&self) -> Option<Report> {
        self.1.try_recv().ok()
    }
}

async fn serve(engine: &mut Engine, commands: &Receiver<Command>) {
    loop {
        match commands.try_recv() {
            Ok(command) => engine.handle(command).await,
            Err(TryRecvError::Empty) if engine.tick().await => {}
            Err(_) => {
                let Ok(command) = commands.recv() else { return };
                engine.handle(command).await;
            }
        }
    }
}

/// Sends a run's events as they are written, until the window has gone.
fn follow(run: usize, path: &Path, send: impl Fn(Report) -> bool) -> std::io::Result<()> {
    let (mut offset, mut last_line) = (0, Vec::new());
    loop {
        let mut file = BufReader::new(std::fs::File::open(path)?);
        // Resuming cuts the file back to its checkpoint.
        let mut there = vec![0; last_line.len()];
        let afresh =
            file.seek(SeekFrom::Start(offset - there.len() as u64)).and_then(|_| file.read_exact(&mut there)).is_err()
                || there != last_line;
        if afresh {
            (offset, last_line) = (file.seek(SeekFrom::Start(0))?, Vec::new());
        }
        let (mut events, mut line) = (Vec::new(), Vec::new());
        while events.len() < 20_000 && file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            events.extend(serde_json::from_slice(&line).ok());
            offset += line.len() as u64;
            last_line = std::mem::take(&mut line);
        }
        drop(file); // Windows may not replace a file that is open
        if events.is_empty() && !afresh {
            std::thread::sleep(2 * FRAME);
        } else if !send(Report::Followed { run, events, afresh }) {
            return Ok(());
        }
    }
}

/// The app with its threads started. It takes over `trainer`, if there is one.
pub fn app(ctx: &egui::Context, setup: Setup, runs: &[PathBuf], trainer: Option<Trainer>) -> App {
    let ((commands, their_commands), (their_reports, reports), wake) = (channel(), channel(), ctx.clone());
    let send = move |report: Report| {
        let delay = if matches!(report, Report::Event { .. } | Report::Task { .. } | Report::Followed { .. }) {
            FRAME
        } else {
            FRAME / 8
        };
        let is_open = their_reports.send(report).is_ok();
        wake.request_repaint_after(delay);
        is_open
    };
    for (run, path) in runs.iter().map(|folder| RunFolder::at(folder).metrics()).enumerate() {
        let send = send.clone();
        std::thread::spawn(move || {
            follow(run, &path, &send).inspect_err(|cause| {
                _ = send(Report::Error { text: format!("cannot read {}: {cause}", path.display()) })
            })
        });
    }
    std::thread::spawn(move || {
        let mut engine = Engine::new(std::sync::Arc::new(move |report| _ = send(report)));
        trainer.into_iter().for_each(|trainer| _ = engine.adopt(trainer, None));
        pollster::block_on(serve(&mut engine, &their_commands));
    });
    App::new(
        ctx,
        Box::new(Threads(commands, reports)),
        setup,
        &runs.iter().map(|run| run.display().to_string()).collect::<Vec<_>>(),
    )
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
