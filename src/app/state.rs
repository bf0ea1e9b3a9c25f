//! The engine's states, and what may be done in each. The engine refuses, and the interface disables, by the same rule.

use super::protocol::Format;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The commands with an [`Action`] that the engine has taken up. The interface waits while it has sent more.
    pub(super) taken: u64,
    /// What it is doing now. A run waits meanwhile.
    pub(super) job: Option<Action>,
    pub(super) run: Option<RunState>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RunState {
    /// Its folder, or its name in a browser's storage.
    pub name: Option<String>,
    pub phase: Phase,
    /// Of the latest weights.
    pub step: u64,
    pub steps: u64,
    /// Whether it is in memory, and not only in a folder.
    pub is_live: bool,
    pub is_unsaved: bool,
    /// Whether its folder has a best checkpoint beside the latest.
    pub has_best: bool,
    pub traits: Traits,
}

impl RunState {
    /// Where it goes on to, unless it is told: its own end, or as far again.
    pub fn usual_end(&self) -> u64 {
        if self.step < self.steps { self.steps } else { 2 * self.step }
    }
}

/// Of a model.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Traits {
    pub has_template: bool,
    /// The formats that cannot hold it.
    pub unfit: Vec<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    Training,
    Paused,
    /// It has finished or been stopped, or was opened from a folder.
    Ended,
    /// The weights are those of its last good step.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Action {
    /// Of the data, the model or the settings of the next run.
    Edit,
    /// Choosing a file to judge on.
    Test,
    Start,
    Pause,
    Resume,
    Stop,
    Save,
    Open,
    Delete,
    Judge,
    Say,
    Export,
    Benchmark,
    /// Of the job, and never of the run.
    Cancel,
}

impl Action {
    fn may_be_cancelled(self) -> bool {
        matches!(self, Self::Start | Self::Open | Self::Judge | Self::Say | Self::Benchmark)
    }
}

impl State {
    pub(super) fn phase(&self) -> Option<Phase> {
        self.run.as_ref().map(|run| run.phase)
    }

    /// Whether the settings are those of a run that is under way.
    pub(super) fn is_locked(&self) -> bool {
        matches!(self.phase(), Some(Phase::Training | Phase::Paused))
    }

    pub(super) fn is_unsaved(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_unsaved || run.phase == Phase::Training)
    }

    pub(super) fn allows(&self, action: Action) -> bool {
        let (phase, run) = (self.phase(), self.run.as_ref());
        match action {
            Action::Cancel => self.job.is_some_and(Action::may_be_cancelled),
            _ if self.job.is_some() => false,
            Action::Edit | Action::Start => !self.is_locked(),
            Action::Pause => phase == Some(Phase::Training),
            Action::Resume => matches!(phase, Some(Phase::Paused | Phase::Ended)),
            Action::Stop => self.is_locked(),
            Action::Save => run.is_some_and(|run| run.is_live),
            Action::Open => phase != Some(Phase::Training),
            // A run that a terminal writes may have saved since it was opened.
            Action::Judge | Action::Export => run.is_some_and(|run| run.step > 0 || !run.is_live),
            Action::Test | Action::Delete | Action::Say | Action::Benchmark => true,
        }
    }
}
