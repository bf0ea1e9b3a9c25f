//! How data is to be read.

use crate::Progress;
use crate::files::Shelf;
use serde::{Deserialize, Serialize};

/// What a data file holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DataFormat {
    /// Whatever its name or its start says.
    #[default]
    Auto,
    /// Running text, even if it looks like records.
    Text,
    /// JSON Lines, an array of objects, or objects one after another.
    Json,
    /// A table under a header, with any usual separator.
    #[value(alias = "tsv")]
    Csv,
}

/// How to read data files. Start from the default and set what you need.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DataOptions {
    /// The encoding of text without a byte-order mark, such as `latin1` or `shift_jis`. The default is to detect it.
    pub encoding: Option<String>,
    /// What the files hold. Parquet and token files are always known by their first bytes.
    pub format: DataFormat,
    /// The field of each record that holds its text. The default is `text`.
    pub text_field: Option<String>,
    /// The fields of each record that hold its prompt. Several are joined, a line each.
    pub prompt_fields: Vec<String>,
    /// The field of each record that holds its reply or, with no `prompt_fields`, its list of messages.
    pub reply_field: Option<String>,
    /// A system message for every conversation that has none.
    pub system: Option<String>,
    /// Counts the rows that cannot be read and goes on, where the first would be an error.
    pub skip_bad_rows: bool,
    /// Reads `<|endoftext|>` in the text as ordinary characters, not as the end token.
    pub literal_special_tokens: bool,
    /// Where progress and notices go.
    #[serde(skip)]
    pub progress: Progress,
    pub(crate) settled: Settled,
    #[serde(skip)]
    pub(crate) shelf: Shelf,
}

/// What else decides the tokens. The first reading settles it and a run stores it, so that resuming reads the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settled {
    /// What a template is told that today is, as 2024-07-26.
    pub date: Option<String>,
    /// A reply after a prompt of more tokens than this is never learned, and so is not looked for.
    pub longest_prompt: Option<usize>,
    /// The model began without a template. It has one once it has been tuned.
    pub without_template: bool,
    #[serde(default = "Pairs::before_they_were_read")]
    pub pairs: Pairs,
    /// The run is of version 1, and reads by that version's rules.
    #[serde(skip)]
    pub is_version_1: bool,
}

/// Whether a record with a chosen and a rejected reply is read as a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pairs {
    Never,
    /// Unless it is a line of JSON that the first release read otherwise.
    #[default]
    Usually,
    Always,
}

impl Pairs {
    fn before_they_were_read() -> Self {
        Self::Never
    }
}

impl Settled {
    /// The date, which from now on is today's if there was none.
    pub fn fix_date(&mut self) -> &str {
        self.date.get_or_insert_with(|| chrono::Local::now().date_naive().to_string())
    }
}
