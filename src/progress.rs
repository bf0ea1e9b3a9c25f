//! How slow work outside a training step reports: downloads, tokenising, tuning.

use crate::Result;
use crate::error::ensure;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;

/// Something worth telling the user.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Update<'a> {
    /// A sentence about a choice made on the user's behalf.
    Notice(&'a str),
    /// A task has got this far. It ends with `done == total`.
    #[non_exhaustive]
    Task {
        /// What is being done.
        name: &'a str,
        /// Units finished.
        done: u64,
        /// Units in all; `u64::MAX` while unknown.
        total: u64,
        /// Whether the units are bytes.
        bytes: bool,
    },
}

/// Where [`Update`]s go. The default draws bars and writes notices on standard error.
#[derive(Clone)]
pub struct Progress {
    report: Arc<dyn Fn(Update) + Send + Sync>,
    /// In the window: whether the user has asked for the work to stop.
    must_stop: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Progress {
    /// Hands each update to `report`.
    pub fn new(report: impl Fn(Update) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), must_stop: None }
    }

    /// Reports nothing.
    pub fn silent() -> Self {
        Self::new(|_| {})
    }

    /// The same, without the tasks.
    pub(crate) fn notices_only(self) -> Self {
        Self::new(move |update| {
            if let Update::Notice(text) = update {
                self.notice(text);
            }
        })
    }

    pub(crate) fn notice(&self, text: &str) {
        (self.report)(Update::Notice(text));
    }

    pub(crate) fn task(&self, name: &str, done: u64, total: u64, bytes: bool) {
        (self.report)(Update::Task { name, done, total, bytes });
    }

    #[cfg(feature = "gui")]
    pub(crate) fn stopping_when(self, must_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { must_stop: Some(Arc::new(must_stop)), ..self }
    }

    /// For a part of a run that has no bar on a terminal.
    pub(crate) fn silent_unless_stoppable(&self) -> Self {
        if self.must_stop.is_some() { self.clone() } else { Self::silent() }
    }

    /// Marks a place where long work may be given up.
    pub(crate) fn may_go_on(&self) -> Result<()> {
        ensure!(!self.must_stop.as_ref().is_some_and(|must_stop| must_stop()), Interrupted, "stopped");
        Ok(())
    }

    /// The same after a turn for others, since a browser's worker hears nothing until it has one.
    pub(crate) async fn give_way(&self) -> Result<()> {
        if self.must_stop.is_some() {
            yield_once().await;
        }
        self.may_go_on()
    }
}

pub(crate) async fn yield_once() {
    let mut has_waited = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Default for Progress {
    fn default() -> Self {
        let current = Mutex::new(None::<ProgressBar>);
        Self::new(move |update| {
            let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
            let is_for = |bar: &mut ProgressBar, name| bar.message() == printable(name);
            match update {
                Update::Notice(text) => current.clone().unwrap_or_else(ProgressBar::hidden).suspend(|| to_stderr(text)),
                Update::Task { name, done, total, .. } if done >= total => {
                    current.take_if(|bar| is_for(bar, name)).inspect(ProgressBar::finish_and_clear);
                }
                Update::Task { name, done, total, bytes } => {
                    current.take_if(|bar| !is_for(bar, name));
                    current.get_or_insert_with(|| start_bar(name, total, bytes)).set_position(done);
                }
            }
        })
    }
}

/// As text, whatever it quotes. A closed standard error is no reason to stop, as it is for `eprintln!`.
pub(crate) fn to_stderr(line: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// Data, a file's name or a model's output may hold anything, and a terminal would obey its control characters.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// Of a long text, only the two ends.
pub(crate) fn ends(text: &str) -> String {
    const SHOWN: usize = 600;
    let mut characters: Vec<_> = text.chars().collect();
    if characters.len() > SHOWN {
        characters.splice(SHOWN / 2..characters.len() - SHOWN / 2, " […] ".chars());
    }
    String::from_iter(characters)
}

/// A line of JSON that a terminal may be shown. JSON must escape only the controls below a space, but a terminal obeys
/// those from 0x7f to 0x9f too.
pub(crate) fn json_line(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let mut line = String::new();
    for character in serde_json::to_string(value)?.chars() {
        match character.is_control() {
            true => line += &format!("\\u{:04x}", u32::from(character)),
            false => line.push(character),
        }
    }
    Ok(line + "\n")
}

/// Names for a message: the first few, and how many more there are.
pub(crate) fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let first: Vec<_> = names.by_ref().take(12).map(|name| printable(name.as_ref())).collect();
    match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

fn start_bar(name: &str, total: u64, bytes: bool) -> ProgressBar {
    let template = match (total, bytes) {
        (u64::MAX, _) => "{msg} {spinner} {bytes}",
        (_, true) => "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
        (_, false) => "{msg} {wide_bar} {pos}/{len}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = ProgressBar::new(total).with_style(style).with_message(printable(name));
    // With no terminal there is no bar, so say once what a long wait is for.
    if bar.is_hidden() && !bytes {
        to_stderr(name);
    } else if bar.is_hidden() && (10 << 20..u64::MAX).contains(&total) {
        to_stderr(&format!("{name} ({})", HumanBytes(total)));
    }
    bar
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Progress")
    }
}
