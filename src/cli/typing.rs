//! The messages of a chat: typed on a terminal, with editing and history, or read from a pipe.

use crate::Result;
use crate::error::{ensure, error};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use std::io::{BufRead, IsTerminal, Read};

/// A line of only this opens a message of several lines, and the next such line closes it.
pub(super) const FENCE: &str = r#"""""#;
const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub(super) enum Typed {
    Message(String),
    New,
    Quit,
}

enum Line {
    Text(String),
    /// Ctrl-C, on a terminal.
    Cancelled,
    End,
}

/// Its history lasts as long as the chat, and is never written anywhere.
pub(super) struct Keyboard(Option<DefaultEditor>);

fn unreadable(cause: impl std::fmt::Display) -> crate::Error {
    error!(Input, "cannot read standard input: {cause}")
}

impl Keyboard {
    pub fn open() -> Result<Self> {
        // The prompt goes to the terminal even when the replies go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        std::io::stdin()
            .is_terminal()
            .then(|| DefaultEditor::with_config(config))
            .transpose()
            .map(Self)
            .map_err(unreadable)
    }

    pub fn is_terminal(&self) -> bool {
        self.0.is_some()
    }

    pub fn read(&mut self) -> Result<Typed> {
        loop {
            let message = match self.line("> ")? {
                Line::End => return Ok(Typed::Quit),
                Line::Cancelled => {
                    crate::progress::to_stderr("/quit or Ctrl-D ends the chat.");
                    continue;
                }
                Line::Text(line) => match line.trim_start_matches('\u{feff}').trim() {
                    "/quit" => return Ok(Typed::Quit),
                    "/new" => return Ok(Typed::New),
                    FENCE => self.fenced()?,
                    // A fenced message that is pasted comes all at once.
                    text => {
                        let inside = text.strip_prefix(FENCE).and_then(|rest| rest.strip_suffix(FENCE));
                        inside.and_then(|text| text.strip_prefix('\n')?.strip_suffix('\n')).unwrap_or(text).to_owned()
                    }
                },
            };
            if !message.trim().is_empty() {
                return Ok(Typed::Message(message));
            }
        }
    }

    /// The lines up to the next fence, or to the end of the input.
    fn fenced(&mut self) -> Result<String> {
        let mut message = String::new();
        loop {
            match self.line(". ")? {
                Line::Text(line) if line.trim_end() != FENCE => message += &(line + "\n"),
                Line::Cancelled => return Ok(String::new()),
                _ => return Ok(message.strip_suffix('\n').unwrap_or_default().to_owned()),
            }
            check_size(&message)?;
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Line> {
        let Some(editor) = &mut self.0 else {
            let mut line = String::new();
            let count =
                std::io::stdin().lock().take(MAX_MESSAGE_BYTES as u64 + 1).read_line(&mut line).map_err(unreadable)?;
            check_size(&line)?;
            return Ok(if count == 0 { Line::End } else { Line::Text(line.trim_end_matches(['\r', '\n']).to_owned()) });
        };
        match editor.readline(prompt) {
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Line::Cancelled),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(cause) => Err(unreadable(cause)),
        }
    }
}

fn check_size(message: &str) -> Result<()> {
    ensure!(message.len() <= MAX_MESSAGE_BYTES, Input, "a message may hold at most {} MiB", MAX_MESSAGE_BYTES >> 20);
    Ok(())
}
