//! Helpers for tests of the binary.

use super::{assert_contains, fixture};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

/// Flags for a model that takes a millisecond a step.
pub const SMALL: &str = "--layers 1 --heads 2 --width 16 --batch-size 2 --seq-len 16 --sample-every 0 --device cpu";

/// A temporary folder to run the binary in, with caches of its own and no network.
pub struct Folder(tempfile::TempDir);

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn read_lines(&self, name: &str) -> Vec<Value> {
        self.read_text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn rename(&self, from: &str, to: &str) {
        std::fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        std::fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn edit_json(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_slice(&self.read(name)).unwrap();
        change(&mut value);
        self.write(name, value.to_string());
    }

    pub fn copy_fixture(&self, name: &str, to: &str) {
        self.copy_in(&fixture(name), to);
    }

    pub fn copy_in(&self, folder: &std::path::Path, to: &str) {
        for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let to = format!("{to}/{}", file.file_name().display());
            if file.path().is_dir() {
                self.copy_in(&file.path(), &to);
            } else {
                self.write(&to, std::fs::read(file.path()).unwrap());
            }
        }
    }

    /// The binary with `arguments`, which are split at spaces, and the user's own caches and network.
    pub fn online(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilegrad"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.offline(self.online(arguments))
    }

    /// Runs a script, in which `$TILEGRAD` is the binary.
    #[cfg(unix)]
    pub fn shell(&self, script: &str) -> Outcome {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).env("TILEGRAD", env!("CARGO_BIN_EXE_tilegrad")).current_dir(self.0.path());
        Outcome::of(&mut self.offline(shell))
    }

    fn offline(&self, mut command: Command) -> Command {
        std::env::vars_os()
            .filter(|(name, _)| name.to_string_lossy().starts_with("HF_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.env("HF_HOME", self.path(".hf")).env("XDG_CACHE_HOME", self.path(".cache")).env("HF_HUB_OFFLINE", "1");
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// With `more` arguments, which may hold spaces.
    pub fn run_with(&self, arguments: &str, more: &[&str]) -> Outcome {
        Outcome::of(self.command(arguments).args(more))
    }

    pub fn run_on_input(&self, arguments: &str, input: &str) -> Outcome {
        Outcome::of(self.command(arguments).stdin(std::fs::File::open(self.write(".input", input)).unwrap()))
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, parts: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert_contains(&self.stderr, parts);
        self
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The one JSON line of a command that succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// One field of each event of one kind.
    pub fn series(&self, event: &str, field: &str) -> Vec<f64> {
        self.lines().iter().filter(|line| line["event"] == event).map(|line| line[field].as_f64().unwrap()).collect()
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self { code: output.status.code(), stdout, stderr }
    }
}

/// One field of each line.
pub fn column(lines: &[Value], field: &str) -> Vec<Value> {
    lines.iter().map(|line| line[field].clone()).collect()
}
