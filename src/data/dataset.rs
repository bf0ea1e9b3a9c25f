//! A long sequence of tokens: in memory if it is small, and otherwise mapped from files.

use super::Tokenizer;
use super::chat::{Example, Message, Template};
use super::encode::Encoder;
use super::sources::{Content, DataOptions, Piece, Sources};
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
    /// Of all the shards, whatever the range.
    summary: Summary,
    /// The files that [`Dataset::load`] read, and how: a saved run reads them again.
    pub(crate) files: Option<Arc<(Vec<PathBuf>, DataOptions)>>,
}

/// Some tokens, counted from the start of the shards.
#[derive(Clone)]
pub(crate) struct Window {
    pub(super) tokens: Range<u64>,
    /// How many of them count towards the loss. The first never does.
    pub targets: u64,
}

impl Window {
    /// The tokens that go into the model: all but the last.
    pub fn inputs(&self) -> usize {
        (self.tokens.end - self.tokens.start).saturating_sub(1) as usize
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

fn mixed() -> crate::Error {
    error!(Input, "running text and chat examples cannot be mixed in one run; train on one kind, then the other")
}

/// Collects shards in order.
#[derive(Default)]
struct Builder {
    shards: Vec<Shard>,
    summary: Summary,
    /// The largest token in any example, and where each lies.
    examples: (u32, Vec<Window>),
}

impl Builder {
    /// Adds the tokens that `produce` emits, all of them below `vocabulary`.
    fn add_tokens(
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

    /// Adds the examples that `produce` emits: tokens, each with whether it is to be learned.
    fn add_marked(
        &mut self,
        produce: impl FnOnce(&mut dyn FnMut(&[(u32, bool)]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (mut largest, mut windows) = (0, Vec::<Window>::new());
        self.add_tokens(usize::MAX, |emit| {
            produce(&mut |tokens| {
                let start = windows.last().map_or(0, |last| last.tokens.end);
                windows.push(Window { tokens: start..start + tokens.len() as u64, targets: 0 });
                largest = tokens.iter().fold(largest, |largest, &(token, _)| token.max(largest));
                let stored = |&(token, is_target): &(u32, bool)| if is_target { token } else { token | PROMPT };
                emit(&tokens.iter().map(stored).collect::<Vec<_>>())
            })
        })?;
        self.examples = (largest, windows);
        Ok(())
    }

    /// Adds the files' examples, and returns how often they spell out a special token.
    fn add_examples(&mut self, sources: &Sources, tokenizer: &Tokenizer) -> Result<u64> {
        let (template, mut markers) = (Template::new(tokenizer, sources.options.literal_special_tokens)?, 0);
        self.add_marked(|add| {
            sources.read_text(&sources.list, "Tokenising", &mut |piece| match piece {
                Piece::Example(example) => {
                    markers += template.markers(&example);
                    add(&template.mark(&example)?)
                }
                Piece::Text("", _) => Ok(()),
                Piece::Text(..) => Err(mixed()),
            })
        })?;
        Ok(markers)
    }

    /// Adds running text and token files, and returns how often the text spells out the end token.
    fn add_text(&mut self, sources: &Sources, tokenizer: Option<&Tokenizer>) -> Result<u64> {
        let literal = tokenizer.filter(|_| sources.options.literal_special_tokens).map(Tokenizer::literal);
        let (is_text, mut markers) = (|content: &Content| !matches!(content, Content::Tokens(_)), 0);
        for group in sources.list.chunk_by(|a, b| is_text(&a.content) && is_text(&b.content)) {
            if let Content::Tokens(path) = &group[0].content {
                self.add_token_file(path, &group[0].name)?;
                continue;
            }
            let tokenizer = literal.as_ref().or(tokenizer).ok_or_else(|| {
                error!(Input, "{} is text, and the model has no tokenizer; add its tokenizer.json", group[0].name)
            })?;
            let mut encoder = Encoder::new(tokenizer, self.summary.count > 0);
            self.add_tokens(tokenizer.vocabulary(), |emit| {
                sources.read_text(group, "Tokenising", &mut |piece| {
                    if let Piece::Text(text, starts) = piece { encoder.push(text, starts, emit) } else { Err(mixed()) }
                })?;
                encoder.encode(true, emit)
            })?;
            markers += encoder.markers;
        }
        Ok(markers)
    }

    fn add_token_file(&mut self, path: &Path, name: &str) -> Result<()> {
        let mut file = File::open(path).or_cannot("read", path)?;
        let (header_bytes, token_bytes) = llmc::token_layout(&mut file).map_err(|error| error.within(name))?;
        let first = self.summary.count;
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
            self.shards.push(Shard {
                bytes: Bytes::map(&file).or_cannot("map", path)?,
                header_bytes,
                token_bytes,
                first,
            });
        }
        Ok(())
    }

    fn finish(self) -> Dataset {
        let (largest, examples) = self.examples;
        let summary = if examples.is_empty() { self.summary } else { Summary { largest, ..self.summary } };
        Dataset {
            shards: self.shards.into(),
            range: 0..summary.count,
            examples: (!examples.is_empty()).then(|| examples.into()),
            summary,
            files: None,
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
        builder.finish()
    }

    /// The tokens of one document.
    pub fn from_text(text: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let (mut builder, mut encoder) = (Builder::default(), Encoder::new(tokenizer, false));
        builder.add_tokens(tokenizer.vocabulary(), |emit| {
            encoder.push(text, true, emit)?;
            encoder.encode(true, emit)
        })?;
        Ok(builder.finish())
    }

    /// Conversations, laid out by the tokenizer's chat template. Only the assistant's replies are learned.
    pub fn from_conversations(conversations: &[impl AsRef<[Message]>], tokenizer: &Tokenizer) -> Result<Self> {
        let template = Template::new(tokenizer, false)?;
        Self::of_marked(conversations.iter().enumerate().map(|(index, messages)| {
            let marked = Example::of_messages(messages.as_ref()).and_then(|example| template.mark(&example));
            marked.map_err(|error| error.within(format_args!("conversation {}", index + 1)))
        }))
    }

    /// Examples that are tokens already, each token with whether it is to be learned. The first of each never is.
    pub fn from_examples(examples: &[impl AsRef<[(u32, bool)]>]) -> Result<Self> {
        Self::of_marked(examples.iter().map(Ok))
    }

    fn of_marked(mut examples: impl Iterator<Item = Result<impl AsRef<[(u32, bool)]>>>) -> Result<Self> {
        let mut builder = Builder::default();
        builder.add_marked(|add| examples.try_for_each(|example| add(example?.as_ref())))?;
        Ok(builder.finish())
    }

    /// Reads text, JSON Lines and token files, gzipped text, folders of those, `-` for standard input,
    /// `tales` or `tinyshakespeare`. The end token goes between documents. Only text needs a tokenizer.
    /// JSON Lines of `messages`, or of `prompt` and `completion`, are examples, of which only the replies are learned.
    pub fn load(paths: &[impl AsRef<Path>], tokenizer: Option<&Tokenizer>, options: &DataOptions) -> Result<Self> {
        let files = (paths.iter().map(|path| path.as_ref().to_owned()).collect(), options.clone());
        Ok(Self { files: Some(files.into()), ..Self::read(&Sources::find(paths, options)?, tokenizer)? })
    }

    pub(crate) fn read(sources: &Sources, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        if let (Some(characters), Some(tokenizer)) = (sources.nanogpt_characters()?, tokenizer) {
            let same = tokenizer.is_by_character()
                && (0..).zip(characters).all(|(id, c)| tokenizer.token_text(id) == Some(c.into()));
            ensure!(
                same,
                Input,
                "meta.pkl says that these tokens are nanoGPT's characters, which this model does not use; give it the text instead"
            );
        }
        let mut builder = Builder::default();
        let markers = match tokenizer {
            Some(tokenizer) if sources.holds_examples() => builder.add_examples(sources, tokenizer)?,
            _ => builder.add_text(sources, tokenizer)?,
        };
        let (Summary { count, largest, .. }, progress) = (&builder.summary, &sources.options.progress);
        if markers > 0 {
            progress.notice(&format!("The text spells out a special token, such as the end token, {markers} times; each is read as that token. --literal-special-tokens reads them as text."));
        }
        if sources.has_token_files()
            && *count >= 1000
            && tokenizer.is_some_and(|tokenizer| (*largest as usize) < tokenizer.vocabulary() / 50)
        {
            progress.notice(&format!("The largest token in the data is {largest}, far below the model's vocabulary: was it made with another tokenizer?"));
        }
        Ok(builder.finish())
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

    /// Writes the tokens in llm.c's format.
    pub(crate) fn write_token_file(&self, path: &Path, vocabulary: usize) -> Result<()> {
        let tokens = (0..self.len()).step_by(1 << 22).flat_map(|first| {
            self.shards.iter().for_each(|shard| shard.bytes.release());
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

    pub(crate) fn check_vocabulary(&self, vocabulary: usize) -> Result<()> {
        let largest = self.summary.largest;
        ensure!(
            (largest as usize) < vocabulary,
            Input,
            "the data holds token {largest}, outside the model's vocabulary of {vocabulary}; it was made with another tokenizer, so use the text instead"
        );
        Ok(())
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Dataset({} tokens)", self.len())
    }
}
