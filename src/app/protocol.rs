//! What the interface and the engine say to each other: between threads, or between a page and its worker.

use super::setup::Setup;
use super::state::{Action, Phase, State, Traits};
use crate::bench::ladder::Rung;
use crate::data::Column;
use crate::train::Stretch;
use crate::{Event, Plan};
use serde::{Deserialize, Serialize};

/// The interface's end of the line.
pub trait Link {
    fn send(&self, command: Command);
    fn receive(&self) -> Option<Report>;
    /// Shows a dialog. What is chosen comes as [`Report::Picked`].
    fn pick(&self, role: Role, is_folder: bool);
}

/// What a file or a folder is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A model or else data, as its contents say.
    Dropped,
    Data,
    Validation,
    Test,
    Model,
    /// Runs, or a folder that has some.
    Runs,
    /// Where to write.
    RunFolder,
    Export,
}

/// Which weights to judge, talk to or export.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Latest,
    Best,
    /// The model in the settings, as it is before any training.
    Chosen,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Format {
    Gguf,
    Hf,
    Peft,
    GgufLora,
    Llmc,
    /// One file that `--model` and the page take.
    Whole,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    /// Asks what these settings would do. With `afresh`, the files are read again.
    Preview {
        setup: Setup,
        afresh: bool,
    },
    /// Asks for the table of runs, from now on with those in these folders and so many levels below.
    List {
        folders: Vec<String>,
        depth: usize,
    },
    /// Asks for a run's events, now and as they come.
    Follow {
        run: String,
    },
    Add {
        role: Role,
        names: Vec<String>,
    },
    Start {
        setup: Setup,
    },
    Pause,
    /// `options` say how far a run that has ended goes on.
    Resume {
        options: Setup,
    },
    Stop,
    /// Makes the run a folder that the command line can resume.
    Save {
        folder: String,
    },
    Open {
        run: String,
    },
    /// In a browser: opens this run if it is still stored, or else the latest, if any.
    Restore {
        run: Option<String>,
    },
    Delete {
        run: String,
    },
    Judge {
        subject: Subject,
        options: Setup,
    },
    /// Asks for a reply to the last of `turns`, which are the user's and the model's by turns.
    Say {
        subject: Subject,
        setup: Setup,
        options: Setup,
        turns: Vec<String>,
        as_chat: bool,
    },
    Export {
        subject: Subject,
        format: Format,
        options: Setup,
    },
    Benchmark {
        setup: Setup,
    },
    Cancel,
}

impl Command {
    /// One that only asks has none.
    pub(super) fn action(&self) -> Option<Action> {
        Some(match self {
            Self::Preview { .. } | Self::List { .. } | Self::Follow { .. } => return None,
            Self::Add { role: Role::Test, .. } => Action::Test,
            Self::Add { .. } => Action::Edit,
            Self::Start { .. } => Action::Start,
            Self::Pause => Action::Pause,
            Self::Resume { .. } => Action::Resume,
            Self::Stop => Action::Stop,
            Self::Save { .. } => Action::Save,
            Self::Open { .. } | Self::Restore { .. } => Action::Open,
            Self::Delete { .. } => Action::Delete,
            Self::Judge { .. } => Action::Judge,
            Self::Say { .. } => Action::Say,
            Self::Export { .. } => Action::Export,
            Self::Benchmark { .. } => Action::Benchmark,
            Self::Cancel => Action::Cancel,
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "report", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant)] // most are events
pub enum Report {
    State(State),
    Task {
        name: String,
        done: u64,
        total: u64,
    },
    Notice {
        text: String,
    },
    Error {
        text: String,
    },
    /// From a dialog or a drop.
    Picked {
        role: Role,
        names: Vec<String>,
    },
    /// The engine has taken those.
    Added {
        role: Role,
        names: Vec<String>,
    },
    Preview(Preview),
    /// The settings of the run in hand: as they were asked for, and as its plan has settled them.
    Settings {
        setup: Setup,
        settled: Setup,
    },
    /// `engine` numbers a benchmark's runs. `phases` are a step's seconds: forward, loss, backward and update.
    Event {
        event: Event,
        phases: Option<[f64; 4]>,
        engine: Option<usize>,
    },
    /// New events of a run that is followed or, with no name, of the live one. With `afresh`, all of them again.
    Events {
        run: Option<String>,
        events: Vec<Event>,
        afresh: bool,
    },
    Runs(Table),
    Judgement(Judgement),
    /// More of a reply.
    Text {
        piece: String,
    },
    Rung {
        rung: Rung,
    },
    /// In a browser: a file begins, gets bytes at an offset, and is offered for download. They travel beside the JSON.
    FileBegun,
    FilePart {
        offset: u64,
        #[serde(skip)]
        bytes: Vec<u8>,
    },
    FileEnded {
        name: String,
    },
}

impl Report {
    /// Whether it is one of a stream, and need not be drawn at once.
    pub fn is_routine(&self) -> bool {
        match self {
            Self::State(state) => state.job.is_none() && state.phase() == Some(Phase::Training),
            _ => matches!(self, Self::Event { .. } | Self::Events { .. } | Self::Task { .. }),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Preview {
    pub(super) setup: Setup,
    pub(super) columns: Vec<Column>,
    pub(super) notices: Vec<String>,
    pub(super) traits: Traits,
    pub(super) survey: Result<Overview, String>,
    pub(super) forecast: Result<Forecast, String>,
}

/// What `tilegrad data` shows.
#[derive(Serialize, Deserialize)]
pub(super) struct Overview {
    pub lines: Vec<(String, String)>,
    pub samples: Vec<Vec<Stretch>>,
    pub rejected: Vec<Vec<Stretch>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Forecast {
    pub plan: Plan,
    pub seconds: f64,
    /// In a page: with the run's files, and room to judge and export.
    pub page_bytes: Option<u64>,
    pub settled: Setup,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Table {
    pub(super) headings: Vec<String>,
    /// Each run's name, unless it is the unsaved one, and its cells.
    pub(super) rows: Vec<(Option<String>, Vec<String>)>,
}

/// Of each pair, the first is the tuned model's, and any second is its base's.
#[derive(Serialize, Deserialize)]
pub struct Judgement {
    pub(super) step: u64,
    pub(super) scores: Vec<Score>,
    pub(super) examples: Vec<Example>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Score {
    pub name: String,
    /// Each a figure, and a line about it.
    pub figures: Vec<[String; 2]>,
    pub verdict: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Example {
    pub prompt: String,
    pub reference: String,
    /// Each with whether it is right, if it is scored.
    pub answers: Vec<(String, Option<bool>)>,
}
