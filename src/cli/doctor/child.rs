//! Runs this program again as a child, so that a fault or a hang in a kernel or a driver ends only that.

use serde_json::Value;
use std::io::Read;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// A process that is stuck in a driver may not even die when it is killed.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Outcome {
    /// The JSON that it printed, however far it got.
    pub lines: Vec<Value>,
    /// What went wrong, with no path in it.
    pub failure: Option<String>,
    /// Whether that was a wrong use of the flags, which is no fault of the machine's.
    pub is_misuse: bool,
}

/// Runs the command with `--json`, for at most `limit`.
pub(super) fn run(arguments: &[String], limit: Duration) -> Outcome {
    try_run(arguments, limit).unwrap_or_else(|cause| Outcome {
        lines: Vec::new(),
        failure: Some(format!("it could not be started ({cause})")),
        is_misuse: false,
    })
}

fn try_run(arguments: &[String], limit: Duration) -> std::io::Result<Outcome> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments).arg("--json").env_remove("RUST_BACKTRACE");
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
    let mut wait = |limit: Duration, kills: bool| -> std::io::Result<_> {
        let start = Instant::now();
        kills.then(|| child.kill());
        while child.try_wait()?.is_none() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(2));
        }
        child.try_wait()
    };
    let status = wait(limit, false)?;
    wait(GRACE, status.is_none())?;
    let [stdout, stderr] = [stdout, stderr].map(|text| text.recv_timeout(GRACE).unwrap_or_default());
    let failure = match status {
        Some(status) if status.success() => None,
        Some(status) => Some(without_paths(&describe(status, &stderr))),
        None => Some(format!("it did not end within {:.0} s, and was stopped", limit.as_secs_f64())),
    };
    let lines = stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    Ok(Outcome { lines, failure, is_misuse: status.and_then(|status| status.code()) == Some(2) })
}

/// Reads a pipe to its end on a thread of its own, so that the child never waits for us.
fn drain(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    receiver
}

fn describe(status: ExitStatus, stderr: &str) -> String {
    if let Some((_, error)) = stderr.rsplit_once("error: ").filter(|_| matches!(status.code(), Some(1 | 2))) {
        return error.trim().to_owned();
    }
    let lines: Vec<_> = stderr.lines().filter(|line| !line.trim().is_empty()).collect();
    let last_words = lines[lines.len().saturating_sub(4)..].iter().map(|line| format!("; {}", line.trim()));
    format!("it crashed ({status}){}", last_words.collect::<String>())
}

/// A driver's or a panic's message may name the user's folders, and so the user.
fn without_paths(text: &str) -> String {
    let own =
        [std::env::home_dir(), std::env::current_dir().ok(), crate::files::user_cache(), Some(std::env::temp_dir())];
    // These may hold spaces, which end any other path.
    let mut own: Vec<_> = own.into_iter().flatten().map(|path| path.to_string_lossy().into_owned()).collect();
    own.sort_by_key(|path| std::cmp::Reverse(path.len()));
    let text =
        own.iter().filter(|path| path.contains(' ')).fold(text.to_owned(), |text, path| text.replace(path, "/own"));
    let path = regex::Regex::new(r#"(^|[\s("'`=])(?:[A-Za-z]:|~)?[/\\][^\s)"'`]+"#).expect("the pattern is valid");
    path.replace_all(&text, "$1<path>").into_owned()
}
