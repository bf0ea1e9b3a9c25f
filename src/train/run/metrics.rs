//! `metrics.jsonl`: a run's events, a line each.

use crate::Event;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Result, Seek, SeekFrom, Write};
use std::path::Path;

pub(super) struct Metrics {
    file: File,
    /// After a write that failed, the file may end in half a line, and nothing more is added.
    is_broken: bool,
}

impl Metrics {
    /// Cuts off the lines that come after `step`, and will be written again.
    pub fn open(path: &Path, step: u64) -> Result<Self> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
        while step > 0 && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let event: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
            if event["step"].as_u64().is_some_and(|at| at > step) {
                break;
            }
            kept += line.len() as u64;
            line.clear();
        }
        file.set_len(kept)?;
        file.seek(SeekFrom::Start(kept))?;
        Ok(Self { file, is_broken: false })
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        if self.is_broken {
            return Ok(());
        }
        // One write a line, so that a reader never sees half of one.
        let line = crate::progress::json_line(event)?;
        self.file.write_all(line.as_bytes()).inspect_err(|_| self.is_broken = true)
    }

    /// Metrics that cannot be written must not keep a checkpoint from being.
    pub fn sync(&self) -> Result<()> {
        if self.is_broken { Ok(()) } else { crate::files::sync(&self.file) }
    }

    /// All that can still be read, even if the file has been deleted.
    pub fn text(&mut self) -> String {
        let mut text = String::new();
        let _ = self.file.rewind().and_then(|()| self.file.read_to_string(&mut text));
        text
    }
}

pub(super) fn last_saved_step(path: &Path) -> Option<u64> {
    let lines = BufReader::new(File::open(path).ok()?).lines().map_while(Result::ok);
    let saved = |line: String| match serde_json::from_str(&line) {
        Ok(Event::Checkpoint { step, best: false, .. }) => Some(step),
        _ => None,
    };
    lines.filter_map(saved).last()
}
