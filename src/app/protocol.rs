//! What the interface and the engine say to each other: between threads, or between a page and its worker.

use crate::bench::ladder::Rung;
use crate::model::Recipe;
use crate::model::load::QUICK;
use crate::train::{QUICK_STEPS, quick_rate};
use crate::{Event, Precision, WeightType};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::Arc;

/// The settings in the window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// As `--model` takes it, or the name of a model that was handed to the engine.
    pub(super) model: String,
    /// As `--data` takes it, or the name of a text that was handed to the engine.
    pub(super) data: String,
    pub(super) device: Choice,
    pub(super) steps: u64,
    pub(super) batch_size: usize,
    pub(super) seq_len: usize,
    pub(super) lr: f64,
    pub(super) precision: Precision,
    /// Zero trains every weight.
    pub(super) lora_rank: usize,
    pub(super) weights: WeightType,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            model: QUICK.to_owned(),
            data: "tales".to_owned(),
            device: Choice::Auto,
            steps: QUICK_STEPS,
            batch_size: Recipe::Quick.batch_size(),
            seq_len: 64,
            lr: quick_rate(QUICK_STEPS, 128, true),
            precision: Precision::F32,
            lora_rank: 0,
            weights: WeightType::F32,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Choice {
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    /// `None` is the model in training.
    pub(super) model: Option<String>,
    pub(super) text: String,
    pub(super) as_chat: bool,
    pub(super) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) seed: u64,
}

/// A file's contents. They travel beside a message's JSON, not in it.
pub type Bytes = Arc<Vec<u8>>;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Command {
    Estimate {
        setup: Setup,
    },
    Start {
        setup: Setup,
    },
    Pause,
    Resume,
    Stop,
    /// Makes the run a folder that the command line can resume.
    Save {
        folder: PathBuf,
    },
    /// Asks for the model as one file.
    Download,
    Generate {
        prompt: Prompt,
        setup: Setup,
    },
    Compare {
        setup: Setup,
    },
    /// In a browser: a text to train on.
    Text {
        name: String,
        #[serde(skip)]
        bytes: Bytes,
    },
    /// In a browser: a model's weights, with the texts of its small files unless it holds them.
    Model {
        name: String,
        files: std::collections::HashMap<String, String>,
        #[serde(skip)]
        bytes: Bytes,
    },
    /// In a browser: the worker could not do its part.
    Failed {
        text: String,
    },
    /// In a browser: a snapshot from before the page was reloaded.
    Restore {
        #[serde(skip)]
        bytes: Bytes,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Idle,
    Preparing,
    Training,
    Paused,
    Generating,
    Comparing,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "report", rename_all = "snake_case")]
#[allow(clippy::large_enum_variant)] // most are events
pub enum Report {
    Activity {
        activity: Activity,
    },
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
    /// The device and the memory, or why the settings will not do.
    Estimate {
        setup: Setup,
        result: Result<(String, u64), String>,
    },
    /// A run begins, or is restored; its events follow.
    Began {
        setup: Option<Setup>,
    },
    /// `engine` numbers a comparison's runs. `phases` are a step's seconds: forward, loss, backward and update.
    Event {
        event: Event,
        phases: Option<[f64; 4]>,
        engine: Option<usize>,
    },
    Text {
        piece: String,
    },
    Rung {
        rung: Rung,
    },
    /// Everything up to this step is safe.
    Saved {
        step: u64,
        place: String,
    },
    /// For the page to offer as a download.
    Download {
        #[serde(skip)]
        bytes: Bytes,
    },
    /// For the worker to keep in the browser's storage.
    Snapshot {
        setup: Setup,
        step: u64,
        #[serde(skip)]
        bytes: Bytes,
    },
    /// From the worker: that snapshot is in storage.
    Stored {
        step: u64,
    },
    /// New events of a run in a folder, or all of them again.
    Followed {
        run: usize,
        events: Vec<Event>,
        afresh: bool,
    },
}

/// The interface's end of the line.
pub trait Link {
    fn send(&self, command: Command);
    fn receive(&self) -> Option<Report>;
}
