//! A long sequence of tokens: in memory if it is small, and otherwise mapped from files.

use super::chat::{Example, Layout};
use super::options::Settled;
use super::pairs::Rejected;
use super::sources::{Source, Storage};
use super::{DataOptions, Reading};
use crate::Result;
use crate::error::{IoContext, ensure, error};
use crate::formats::llmc;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Tokens beyond this many bytes go to a temporary file, except in a browser, which has none.
const IN_MEMORY: usize = 32 << 20;

/// Marks a token of an example that is not learned: it is in a prompt.
const PROMPT: u32 = 1 << 31;

/// Tokens to train or evaluate on: running text, or examples of chat. Clones share them.
#[derive(Clone)]
pub struct Dataset {
    shards: Arc<[Shard]>,
    pub(super) range: Range<u64>,
    /// Unless it is running text. They lie within `range`, in order.
    pub(super) examples: Option<Arc<[Window]>>,
    /// If each example is the chosen side of a pair.
    pub(super) rejected: Option<Rejected>,
    /// Of all the shards, whatever the range.
    summary: Summary,
    /// The files that [`Dataset::load`] read, and how: a saved run reads them again.
    pub(crate) files: Option<Arc<(Vec<PathBuf>, DataOptions)>>,
    pub(crate) origin: Arc<Origin>,
}

/// How a dataset came to be.
#[derive(Default)]
pub(crate) struct Origin {
    pub reading: Reading,
    pub settled: Settled,
    /// If it is conversations.
    pub layout: Option<Layout>,
}

/// Some tokens, counted from the start of the shards.
#[derive(Clone, Default)]
pub(crate) struct Window {
    pub(super) tokens: Range<u64>,
    /// How many of them count towards the loss. The first never does.
    pub targets: u64,
    /// For an example: the number of its row, which may give several, and whether it lacks some of the row's replies.
    pub(super) row: u32,
    pub(super) is_cut: bool,
}

impl Window {
    /// Windows are in the data's order when these are.
    pub fn start(&self) -> u64 {
        self.tokens.start
    }

    /// For an example, how many rows come before its own.
    pub fn row(&self) -> u64 {
        self.row.into()
    }

    pub fn len(&self) -> usize {
        (self.tokens.end - self.tokens.start) as usize
    }

    /// The tokens that go into the model: all but the last.
    pub fn inputs(&self) -> usize {
        self.len().saturating_sub(1)
    }
}

struct Shard {
    bytes: Bytes,
    header_bytes: usize,
    /// 2 or 4.
    token_bytes: usize,
    /// The index of its first token in the whole.
    first: u64,
}

enum Bytes {
    Owned(Vec<u8>),
    Mapped(memmap2::Mmap),
}

#[allow(unsafe_code)]
impl Bytes {
    fn map(file: &File) -> std::io::Result<Self> {
        // SAFETY: a map is unsound only if the file changes under it. Our temporary files have no name to be
        // opened by; a user's token file must be left alone during a run, as the docs say.
        unsafe { memmap2::Mmap::map(file) }.map(Self::Mapped)
    }

    /// Gives the pages read so far back to the system, so that one pass does not make the whole file resident.
    fn release(&self) {
        #[cfg(unix)]
        if let Self::Mapped(map) = self {
            // SAFETY: the map is shared and read-only, so its pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Mapped(map) => map,
        }
    }
}

#[derive(Clone, Default)]
struct Summary {
    count: u64,
    largest: u32,
    checksum: crc32fast::Hasher,
}

impl Summary {
    fn add(&mut self, tokens: &[u32]) {
        self.count += tokens.len() as u64;
        self.largest = tokens.iter().copied().fold(self.largest, u32::max);
        self.checksum.update(bytemuck::cast_slice(tokens));
    }
}

/// Tells one set of tokens from another, however they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Fingerprint {
    pub tokens: u64,
    pub crc32: u32,
}

fn token_at(bytes: &[u8], token_bytes: usize) -> u32 {
    match token_bytes {
        2 => u16::from_le_bytes([bytes[0], bytes[1]]).into(),
        _ => u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    }
}

/// Collects shards in order.
#[derive(Default)]
pub(super) struct Builder {
    shards: Vec<Shard>,
    summary: Summary,
    /// The largest token in any example, and where each lies.
    examples: (u32, Vec<Window>),
    /// Whether each row has given two: a chosen one, and a rejected one.
    pub has_pairs: bool,
}

impl Builder {
    pub fn is_empty(&self) -> bool {
        self.summary.count == 0
    }

    /// Adds the tokens that `produce` emits, all of them below `vocabulary`.
    pub fn add_tokens(
        &mut self,
        vocabulary: usize,
        produce: impl FnOnce(&mut dyn FnMut(&[u32]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (first, token_bytes) = (self.summary.count, if vocabulary <= 1 << 16 { 2 } else { 4 });
        let (mut bytes, mut spill) = (Vec::new(), None);
        let full = |cause| {
            error!(
                Io,
                "cannot keep the tokens in {} ({cause}); set TMPDIR to a folder with room",
                std::env::temp_dir().display()
            )
        };
        produce(&mut |tokens| {
            self.summary.add(tokens);
            match token_bytes {
                2 => bytes.extend(tokens.iter().flat_map(|&token| (token as u16).to_le_bytes())),
                _ => bytes.extend_from_slice(bytemuck::cast_slice(tokens)),
            }
            if bytes.len() > IN_MEMORY && !cfg!(target_arch = "wasm32") {
                let file = spill.take().map_or_else(tempfile::tempfile, Ok).map_err(full)?;
                spill.insert(file).write_all(&bytes).map_err(full)?;
                bytes.clear();
            }
            Ok(())
        })?;
        let bytes = match spill {
            Some(mut file) => file.write_all(&bytes).and_then(|()| Bytes::map(&file)).map_err(full)?,
            None => Bytes::Owned(bytes),
        };
        self.shards.push(Shard { bytes, header_bytes: 0, token_bytes, first });
        Ok(())
    }

    /// Adds the examples that `produce` emits, a row's at a time.
    pub fn add_rows(
        &mut self,
        produce: impl FnOnce(&mut dyn FnMut(&[Example]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (mut largest, mut windows) = (0, Vec::<Window>::new());
        self.add_tokens(usize::MAX, |emit| {
            produce(&mut |examples| {
                let row = windows.last().map_or(0, |last| last.row.wrapping_add(1));
                examples.iter().try_for_each(|&Example { ref tokens, is_cut }| {
                    let start = windows.last().map_or(0, |last| last.tokens.end);
                    windows.push(Window { tokens: start..start + tokens.len() as u64, targets: 0, row, is_cut });
                    largest = tokens.iter().fold(largest, |largest, &(token, _)| token.max(largest));
                    let stored = |&(token, is_target): &(u32, bool)| if is_target { token } else { token | PROMPT };
                    tokens.chunks(1 << 16).try_for_each(|part| emit(&part.iter().map(stored).collect::<Vec<_>>()))
                })
            })
        })?;
        self.examples = (largest, windows);
        Ok(())
    }

    pub fn add_token_file(&mut self, Source { name, storage, bytes: len, .. }: &Source) -> Result<()> {
        match storage {
            Storage::File(path) => {
                let file = File::open(path).or_cannot("read", path)?;
                self.add_stored_tokens(&file, (name, *len), || Bytes::map(&file).or_cannot("map", path))
            }
            Storage::Memory(bytes) => {
                let bytes = (**bytes).as_ref();
                self.add_stored_tokens(std::io::Cursor::new(bytes), (name, *len), || Ok(Bytes::Owned(bytes.to_vec())))
            }
        }
    }

    fn add_stored_tokens(
        &mut self,
        mut file: impl Read + Seek,
        (name, len): (&str, u64),
        keep: impl FnOnce() -> Result<Bytes>,
    ) -> Result<()> {
        let (header_bytes, token_bytes) = llmc::token_layout(&mut file, len).map_err(|error| error.within(name))?;
        let (first, path) = (self.summary.count, Path::new(name));
        // Read rather than walk the map, so that the whole file does not become resident.
        file.seek(std::io::SeekFrom::Start(header_bytes as u64)).or_cannot("read", path)?;
        let (mut block, mut tokens) = (Vec::new(), Vec::new());
        while (&mut file).take(1 << 20).read_to_end(&mut block).or_cannot("read", path)? > 0 {
            tokens.extend(block.chunks_exact(token_bytes).map(|bytes| token_at(bytes, token_bytes)));
            self.summary.add(&tokens);
            block.clear();
            tokens.clear();
        }
        if self.summary.count > first {
            self.shards.push(Shard { bytes: keep()?, header_bytes, token_bytes, first });
        }
        Ok(())
    }

    pub fn finish(self, origin: Origin) -> Dataset {
        let (largest, mut examples) = self.examples;
        let rejected = self.has_pairs.then(|| {
            let by_row = examples.iter().skip(1).step_by(2).cloned().collect();
            examples.dedup_by_key(|example| example.row);
            Rejected { by_row, most_rows: 0 }
        });
        let summary = if examples.is_empty() { self.summary } else { Summary { largest, ..self.summary } };
        Dataset {
            shards: self.shards.into(),
            range: 0..summary.count,
            examples: (!examples.is_empty()).then(|| examples.into()),
            rejected,
            summary,
            files: None,
            origin: origin.into(),
        }
    }
}

impl Dataset {
    /// These very tokens.
    pub fn from_tokens(tokens: &[u32]) -> Self {
        let mut builder = Builder::default();
        builder.summary.add(tokens);
        let bytes = Bytes::Owned(bytemuck::cast_slice(tokens).to_vec());
        builder.shards.push(Shard { bytes, header_bytes: 0, token_bytes: 4, first: 0 });
        builder.finish(Origin::default())
    }

    /// The number of tokens.
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The tokens at `range`, as far as it lies within the data.
    pub fn tokens(&self, range: Range<u64>) -> impl Iterator<Item = u32> + Clone + '_ {
        (range.start..range.end.min(self.len())).map(|index| self.marked_at(self.range.start + index).0)
    }

    /// The token at `index` of the shards, and whether it counts towards the loss.
    pub(super) fn marked_at(&self, index: u64) -> (u32, bool) {
        let shard = &self.shards[self.shards.partition_point(|shard| shard.first <= index) - 1];
        let token = token_at(
            &shard.bytes.as_slice()[shard.header_bytes + (index - shard.first) as usize * shard.token_bytes..],
            shard.token_bytes,
        );
        if self.examples.is_some() { (token & !PROMPT, token & PROMPT == 0) } else { (token, true) }
    }

    /// Whether some tokens lie in a file.
    pub(crate) fn is_mapped(&self) -> bool {
        self.shards.iter().any(|shard| matches!(shard.bytes, Bytes::Mapped(_)))
    }

    /// Gives back the pages of the files that hold these tokens, so that memory does not grow as a run goes on.
    pub(super) fn release(&self, tokens: &Range<u64>) {
        let from = self.shards.partition_point(|shard| shard.first <= tokens.start).saturating_sub(1);
        self.shards[from..].iter().take_while(|shard| shard.first < tokens.end).for_each(|shard| shard.bytes.release());
    }

    /// Writes the tokens in llm.c's format.
    pub(crate) fn write_token_file(&self, path: &Path, vocabulary: usize) -> Result<()> {
        let tokens = (0..self.len()).step_by(1 << 22).flat_map(|first| {
            self.release(&self.range);
            self.tokens(first..first + (1 << 22))
        });
        llmc::write_tokens(path, tokens, self.len(), vocabulary)
    }

    /// The first `count` tokens or examples, and the rest.
    pub(crate) fn split_at(&self, count: u64) -> (Self, Self) {
        let parts = self.examples.as_ref().map(|examples| examples.split_at(count.min(examples.len() as u64) as usize));
        let middle = parts.map_or(self.range.start + count.min(self.len()), |(_, rest)| {
            rest.first().map_or(self.range.end, |next| next.tokens.start)
        });
        let part =
            |range, examples: Option<&[Window]>| Self { range, examples: examples.map(Arc::from), ..self.clone() };
        (
            part(self.range.start..middle, parts.map(|parts| parts.0)),
            part(middle..self.range.end, parts.map(|parts| parts.1)),
        )
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        Fingerprint { tokens: self.summary.count, crc32: self.summary.checksum.clone().finalize() }
    }

    pub(super) fn largest_token(&self) -> u32 {
        self.summary.largest
    }

    pub(crate) fn check_vocabulary(&self, vocabulary: usize) -> Result<()> {
        let largest = self.summary.largest;
        ensure!(
            (largest as usize) < vocabulary,
            Input,
            "the data holds token {largest}, outside the model's vocabulary of {vocabulary}; if it was made with another tokenizer use the text instead, and if it spells a token for images, add --literal-special-tokens"
        );
        Ok(())
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} tokens)", self.len())
    }
}
