//! The command line: arguments and terminal output. Not public API; the binary calls [`main`].

mod bench;
mod bfs;
mod chat;
mod config;
mod convert;
#[cfg(feature = "gpu")]
mod counted;
mod data;
mod doctor;
mod eval;
mod flags;
mod generate;
mod runs;
mod signals;
mod summary;
mod train;
mod typing;

use crate::error::error;
use crate::progress::{json_line, printable, to_stderr};
use crate::{ErrorKind, Result};
use clap::{CommandFactory, FromArgMatches};
use std::io::Write;
use std::process::ExitCode;

const INTERRUPTED: u8 = 130;

/// Trains and fine-tunes small language models on the computer you already own
#[derive(clap::Parser)]
#[command(name = "tilegrad", version, max_term_width = 110)]
#[command(
    after_help = "Start with:\n  tilegrad train --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples.csv --lora-rank 8 --out tuned\n  tilegrad eval --model tuned --generate --against base\n  tilegrad chat --model tuned"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Train a model from scratch, fine-tune one, or resume a run
    Train(Box<train::Train>),
    /// Show how data is read, and what of it would be learned
    Data(data::Data),
    /// Judge a model by its answers, its choices or its loss, alone or against another
    Eval(Box<eval::Eval>),
    /// Tabulate runs, with the settings that differ and their results
    Runs(runs::Runs),
    /// Continue or answer a prompt, or a file of them
    Generate(Box<generate::Generate>),
    /// Talk to a model
    Chat(chat::Chat),
    /// Turn text into an llm.c token file
    Tokenize(convert::Tokenize),
    /// Write a model for other programs
    Export(convert::Export),
    /// Search a graph breadth-first
    Bfs(bfs::Bfs),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// List the devices and kernels, check each against its plain twin, and time it
    Doctor(doctor::Doctor),
    /// Open the window, which does the whole job without a terminal
    Gui {
        /// The first is opened, and the curves of the others are laid over it. All are followed while they are written
        #[arg(value_name = "RUN")]
        runs: Vec<std::path::PathBuf>,
    },
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Standard output, for people or for programs.
#[derive(Clone, Copy)]
struct Out {
    json: bool,
    /// On all ranks but the first.
    muted: bool,
}

impl Out {
    /// Writes at once. A reader that has gone, as `head` does, counts as an interruption.
    fn write(self, text: impl AsRef<[u8]>) -> Result<()> {
        if self.muted {
            return Ok(());
        }
        let mut out = std::io::stdout().lock();
        out.write_all(text.as_ref()).and_then(|()| out.flush()).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::BrokenPipe => error!(Interrupted, "standard output was closed"),
            _ => error!(Io, "cannot write to standard output: {cause}"),
        })
    }

    /// A line that only people need.
    fn text(self, line: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { self.write(printable(&format!("{line}\n"))) }
    }

    /// A result, in whichever form was asked for.
    fn result(self, value: &impl serde::Serialize, line: impl std::fmt::Display) -> Result<()> {
        if !self.json {
            return self.text(line);
        }
        self.write(json_line(value).map_err(|cause| error!(Io, "cannot write JSON: {cause}"))?)
    }
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    let (parser, mut arguments) = (Arguments::command(), Vec::from_iter(std::env::args_os()));
    match config::flags_for(&parser, &arguments) {
        Ok(flags) => arguments.extend(flags),
        Err(error) => return fail(&error),
    }
    let matches = match parser.try_get_matches_from(arguments) {
        Ok(matches) => matches,
        Err(help) if !help.use_stderr() => help.exit(),
        // It quotes the argument, which may be a file's name.
        Err(error) => {
            to_stderr(error.to_string().trim_end());
            return ExitCode::from(2);
        }
    };
    let Arguments { command, json } = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (out, signals) = (Out { json, muted: false }, signals::Signals::watch());
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    let result = pollster::block_on(async {
        match command {
            Command::Train(train) => train.run(out, flags, &signals).await,
            Command::Data(data) => data.run(out),
            Command::Eval(eval) => eval.run(out, flags).await,
            Command::Runs(runs) => runs.run(out),
            Command::Generate(generate) => generate.run(out, flags).await,
            Command::Chat(chat) => chat.run(out, &signals).await,
            Command::Tokenize(tokenize) => tokenize.run(out),
            Command::Export(export) => export.run(out).await,
            Command::Bfs(bfs) => bfs.run(out).await,
            Command::Bench(bench) => bench.run(out).await,
            Command::Doctor(doctor) => doctor.run(out).await,
            #[cfg(feature = "gui")]
            Command::Gui { runs } => crate::app::desktop::open(&runs, None),
            #[cfg(not(feature = "gui"))]
            Command::Gui { .. } => Err(error!(Usage, "this build has no window (feature `gui`)")),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "tilegrad", &mut script);
                out.write(script)
            }
        }
    });
    result.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn fail(error: &crate::Error) -> ExitCode {
    if error.kind() == ErrorKind::Interrupted {
        to_stderr(&format!("tilegrad: {error}"));
        return ExitCode::from(INTERRUPTED);
    }
    to_stderr(&format!("error: {error}"));
    ExitCode::from(if error.kind() == ErrorKind::Usage { 2 } else { 1 })
}
