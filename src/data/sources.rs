//! What `--data` names: files, folders, standard input and the two known corpora, as a stream of documents.

use super::chat::Example;
use super::text::{SNIFF_BYTES, TextReader, is_binary, with_unix_lines};
use super::{TALES, Tokenizer};
use crate::error::{IoContext, ensure, error};
use crate::formats::llmc;
use crate::formats::run_folder::RunFolder;
use crate::{Progress, Result};
use encoding_rs::Encoding;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

const MAX_FOLDER_DEPTH: usize = 64;
/// A new BPE is learned from about this much text, taken evenly from all of it.
const BPE_SAMPLE: u64 = 32 << 20;

/// How to read data files. Start from the default and set what you need.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DataOptions {
    /// The encoding of text without a byte-order mark, such as `latin1` or `shift_jis`. The default is to detect it.
    pub encoding: Option<String>,
    /// The field of each JSON line that holds its text. The default is `text`.
    pub text_field: Option<String>,
    /// Reads `<|endoftext|>` in the text as ordinary characters, not as the end token.
    pub literal_special_tokens: bool,
    /// Where progress and notices go.
    #[serde(skip)]
    pub progress: Progress,
}

pub(super) enum Content {
    Text(PathBuf),
    /// The built-in corpus, or a file that a browser was given.
    Memory(std::sync::Arc<dyn AsRef<[u8]> + Send + Sync>),
    Tokens(PathBuf),
}

pub(super) struct Source {
    pub name: String,
    pub content: Content,
    pub bytes: u64,
}

/// The files to read, in order. They can be read more than once.
pub(crate) struct Sources {
    pub(super) list: Vec<Source>,
    pub(super) options: DataOptions,
    encoding: Option<&'static Encoding>,
    /// Copies of standard input and of pipes.
    spooled: Vec<tempfile::TempPath>,
    /// Whether notices about the text have been given already.
    read_before: Cell<bool>,
}

/// What the files hold, a piece at a time.
pub(super) enum Piece<'a> {
    /// With whether it starts a document.
    Text(&'a str, bool),
    Example(Example),
}

impl Piece<'_> {
    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text, _) => vec![text],
            Self::Example(example) => example.texts().collect(),
        }
    }
}

pub(super) type Visit<'a> = &'a mut dyn FnMut(Piece) -> Result<()>;

/// A file's bytes, unpacked if it is gzip. `consumed` counts the file's own.
fn open<'a>(path: &Path, consumed: &'a Cell<u64>) -> std::io::Result<Box<dyn Read + 'a>> {
    struct Counting<'a>(File, &'a Cell<u64>);
    impl Read for Counting<'_> {
        fn read(&mut self, to: &mut [u8]) -> std::io::Result<usize> {
            self.0.read(to).inspect(|&count| self.1.set(self.1.get() + count as u64))
        }
    }
    unpacked(BufReader::new(Counting(File::open(path)?, consumed)))
}

fn unpacked<'a>(mut file: impl BufRead + 'a) -> std::io::Result<Box<dyn Read + 'a>> {
    Ok(if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(flate2::bufread::MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    })
}

/// Hands over each line of a text file, gzipped or not and in any encoding. An error gains the line's number.
pub(crate) fn read_lines(path: &Path, progress: &Progress, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
    let (name, consumed) = (path.display().to_string(), Cell::new(0));
    TextReader::new(open(path, &consumed).or_cannot("read", path)?, &name, None, progress)
        .each_line(String::new(), visit)
}

impl Sources {
    pub fn find(paths: &[impl AsRef<Path>], options: &DataOptions) -> Result<Self> {
        let unknown = |name| {
            error!(
                Usage,
                "`{name}` is not a known encoding; try utf-8, utf-16le, latin1, windows-1251, shift_jis or gbk"
            )
        };
        let by_name = |name: &String| {
            let spellings = [name.clone(), name.replace('_', "-"), name.replace(['-', '_'], "")];
            spellings
                .iter()
                .find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()))
                .ok_or_else(|| unknown(name.clone()))
        };
        let encoding = options.encoding.as_ref().map(by_name).transpose()?;
        let mut sources = Self {
            list: Vec::new(),
            options: options.clone(),
            encoding,
            spooled: Vec::new(),
            read_before: Cell::new(false),
        };
        for path in paths.iter().map(AsRef::as_ref) {
            let name = path.display().to_string();
            match (std::fs::metadata(path), name.as_str()) {
                (_, "-") => sources.spool(std::io::stdin(), "standard input")?,
                (Ok(found), _) if found.is_dir() => sources.add_folder(path)?,
                (Ok(found), _) if found.is_file() => sources.add_named_file(path, name)?,
                (Ok(_), _) => sources.spool(File::open(path).or_cannot("read", path)?, &name)?,
                (Err(_), "tales") => sources.list.push(Source {
                    name,
                    content: Content::Memory(std::sync::Arc::new(TALES)),
                    bytes: TALES.len() as u64,
                }),
                (Err(_), "tinyshakespeare") => sources.add_named_file(&tiny_shakespeare(&options.progress)?, name)?,
                (Err(cause), _) => return Err(cause).or_cannot("read", path),
            }
        }
        Ok(sources)
    }

    #[cfg(feature = "gui")]
    pub fn of_bytes(name: &str, bytes: std::sync::Arc<Vec<u8>>, options: &DataOptions) -> Result<Self> {
        let mut start = Vec::new();
        unpacked(&bytes[..])
            .and_then(|file| file.take(SNIFF_BYTES as u64).read_to_end(&mut start))
            .or_cannot("read", Path::new(name))?;
        ensure!(!is_binary(&start, None), Input, "{name} is not text; save it as a plain text file");
        let list = vec![Source { name: name.to_owned(), bytes: bytes.len() as u64, content: Content::Memory(bytes) }];
        Ok(Self { list, ..Self::find(&[] as &[&str], options)? })
    }

    fn spool(&mut self, mut input: impl Read, name: &str) -> Result<()> {
        let copy =
            tempfile::NamedTempFile::new().and_then(|mut file| std::io::copy(&mut input, &mut file).map(|_| file));
        let copy =
            copy.map_err(|cause| error!(Io, "cannot copy {name} to a temporary file: {cause}"))?.into_temp_path();
        self.add_named_file(&copy, name.to_owned())?;
        self.spooled.push(copy);
        Ok(())
    }

    fn add_named_file(&mut self, path: &Path, name: String) -> Result<()> {
        let added = self.add_file(path, &name, path.extension().is_some_and(|extension| extension == "bin"))?;
        ensure!(
            added,
            Input,
            "{name} is neither text nor a token file; convert it to UTF-8 text, or name its encoding with --encoding"
        );
        Ok(())
    }

    /// False if the file is binary. `bare_tokens` takes one with no header for nanoGPT's.
    fn add_file(&mut self, path: &Path, name: &str, bare_tokens: bool) -> Result<bool> {
        let mut start = Vec::new();
        open(path, &Cell::new(0))
            .and_then(|file| file.take(SNIFF_BYTES as u64).read_to_end(&mut start))
            .or_cannot("read", Path::new(name))?;
        let content = if bare_tokens || llmc::starts_token_file(&start) {
            Content::Tokens(path.to_owned())
        } else if is_binary(&start, self.encoding) {
            return Ok(false);
        } else {
            Content::Text(path.to_owned())
        };
        self.list.push(Source {
            name: name.to_owned(),
            content,
            bytes: path.metadata().or_cannot("read", path)?.len(),
        });
        Ok(true)
    }

    /// Every file below `folder` in order of name, without hidden ones, binary ones and runs.
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let before = self.list.len();
        let wanted = |entry: &walkdir::DirEntry| {
            let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            entry.depth() == 0 || !(hidden || RunFolder::at(entry.path()).is_run())
        };
        for entry in
            walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(wanted)
        {
            let entry = match entry {
                Ok(entry) => entry,
                // A link that loops or leads nowhere holds no text.
                Err(cause) if cause.io_error().is_none_or(|cause| cause.kind() == std::io::ErrorKind::NotFound) => {
                    self.options.progress.notice(&format!("Skipping a link: {cause}."));
                    continue;
                }
                Err(cause) => return Err(error!(Io, "cannot read {}: {cause}", folder.display())),
            };
            let name = entry.path().display().to_string();
            ensure!(entry.depth() <= MAX_FOLDER_DEPTH, Input, "{name} is more than {MAX_FOLDER_DEPTH} folders deep");
            if entry.file_type().is_file() && !self.add_file(entry.path(), &name, false)? {
                self.options.progress.notice(&format!("Skipping {name}: it is not text."));
            }
        }
        ensure!(self.list.len() > before, Input, "{} holds no text files", folder.display());
        Ok(())
    }

    pub fn has_token_files(&self) -> bool {
        self.list.iter().any(|source| matches!(source.content, Content::Tokens(_)))
    }

    /// Whether the first thing in the files is an example. Any damage is reported when they are read in earnest.
    pub(super) fn holds_examples(&self) -> bool {
        let (mut is_example, mut stop) = (false, false);
        let silent = Progress::silent();
        for source in &self.list {
            let mut first = |piece: Piece| {
                (is_example, stop) = (matches!(piece, Piece::Example(_)), !matches!(piece, Piece::Text("", _)));
                Err(error!(Interrupted, "one piece is enough"))
            };
            if self.read_source(source, &Cell::new(0), &silent, &mut first).is_err() && stop {
                break;
            }
        }
        is_example
    }

    fn read_source(&self, source: &Source, consumed: &Cell<u64>, notices: &Progress, visit: Visit) -> Result<()> {
        match &source.content {
            Content::Memory(bytes) => {
                let input = unpacked((**bytes).as_ref()).or_cannot("read", Path::new(&source.name))?;
                self.read_file(TextReader::new(input, &source.name, self.encoding, notices), &source.name, visit)
            }
            Content::Text(path) => {
                let input = open(path, consumed).or_cannot("read", path)?;
                self.read_file(TextReader::new(input, &source.name, self.encoding, notices), &source.name, visit)
            }
            Content::Tokens(_) => Err(error!(Input, "{} holds tokens, where text is needed", source.name)),
        }
    }

    /// Hands over the text of `sources`, which are some of ours, while showing progress as `task`.
    pub(super) fn read_text(&self, sources: &[Source], task: &str, visit: Visit) -> Result<()> {
        let (total, consumed) = (sources.iter().map(|source| source.bytes).sum(), Cell::new(0));
        let notices = if self.read_before.get() { Progress::silent() } else { self.options.progress.clone() };
        let mut visit = |piece: Piece| {
            self.options.progress.task(task, consumed.get(), total, true);
            visit(piece)
        };
        let result = sources.iter().try_for_each(|source| self.read_source(source, &consumed, &notices, &mut visit));
        self.options.progress.task(task, total, total, true);
        result
    }

    fn read_file(&self, mut reader: TextReader<impl Read>, name: &str, visit: Visit) -> Result<()> {
        let pending = reader.next_block()?.unwrap_or_default();
        let lower = name.to_lowercase();
        let extension = Path::new(lower.trim_end_matches(".gz")).extension().and_then(|extension| extension.to_str());
        let first_line = pending.trim_start().lines().next().unwrap_or_default();
        let json_lines = match extension {
            Some("jsonl" | "ndjson") => true,
            None | Some("json") => serde_json::from_str::<serde_json::Map<_, _>>(first_line).is_ok(),
            Some(_) => false,
        };
        if !json_lines {
            if extension == Some("json") && first_line.starts_with('[') && !self.read_before.get() {
                let advice = "to train on its records, give them one to a line, as `jq -c '.[]'` does";
                self.options.progress.notice(&format!("{name} is read as plain text, brackets and all; {advice}."));
            }
            visit(Piece::Text(&pending, true)).map_err(|error| error.within(name))?;
            while let Some(block) = reader.next_block()? {
                visit(Piece::Text(&block, false))?;
            }
            return Ok(());
        }
        let field = self.options.text_field.as_deref();
        reader.each_line(pending, &mut |line| {
            if line.trim().is_empty() { Ok(()) } else { visit_record(line, field, visit) }
        })
    }

    /// A tokenizer with one token for each character in the text, in code-point order, as nanoGPT makes.
    pub fn character_tokenizer(&self, more: Option<&Sources>) -> Result<Tokenizer> {
        if let Some(characters) = self.nanogpt_characters()? {
            return Tokenizer::characters(characters.into_iter());
        }
        let (mut ascii, mut others) = ([false; 128], BTreeSet::new());
        for sources in [self].into_iter().chain(more) {
            sources.read_text(&sources.list, "Collecting characters", &mut |piece| {
                piece
                    .texts()
                    .into_iter()
                    .flat_map(str::chars)
                    .for_each(|c| if c.is_ascii() { ascii[c as usize] = true } else { others.extend([c]) });
                Ok(())
            })?;
            sources.read_before.set(true);
        }
        Tokenizer::characters(('\0'..='\x7f').filter(|&c| ascii[c as usize]).chain(others))
    }

    pub fn train_tokenizer(&self, size: usize) -> Result<Tokenizer> {
        let (mut sample, mut held, mut every, mut seen) = (Vec::new(), 0, 1u64, 0u64);
        self.read_text(&self.list, "Sampling text for the tokenizer", &mut |piece| {
            for piece in piece.texts().into_iter().flat_map(|text| super::encode::cut(text, 1 << 14)) {
                if seen.is_multiple_of(every) {
                    held += piece.len() as u64;
                    sample.push(piece.to_owned());
                }
                seen += 1;
                if held > BPE_SAMPLE {
                    sample = std::mem::take(&mut sample).into_iter().step_by(2).collect();
                    (held, every) = (sample.iter().map(|piece| piece.len() as u64).sum(), every * 2);
                }
            }
            Ok(())
        })?;
        self.read_before.set(true);
        Tokenizer::train(&sample, size)
    }

    /// The characters that nanoGPT's `meta.pkl` lists beside a token file, in order of id.
    pub fn nanogpt_characters(&self) -> Result<Option<Vec<char>>> {
        #[derive(serde::Deserialize)]
        struct Meta {
            itos: BTreeMap<u32, char>,
        }
        let mut token_files = self.list.iter().filter_map(|source| match &source.content {
            Content::Tokens(path) => Some(path.with_file_name("meta.pkl")),
            _ => None,
        });
        let Some(path) = token_files.find(|path| path.is_file()) else { return Ok(None) };
        let file = BufReader::new(File::open(&path).or_cannot("read", &path)?).take(8 << 20);
        let meta = serde_pickle::from_reader::<_, Meta>(file, Default::default()).ok();
        let meta = meta.filter(|meta| meta.itos.keys().copied().eq(0..meta.itos.len() as u32));
        let meta = meta.ok_or_else(|| error!(Input, "{} does not list characters as nanoGPT does", path.display()))?;
        Ok(Some(meta.itos.into_values().collect()))
    }
}

/// Without a named `field`, a record of messages, or of a prompt and a completion, is an example.
fn visit_record(line: &str, field: Option<&str>, visit: Visit) -> Result<()> {
    use serde_json::Value;
    let record: Value = serde_json::from_str(line)
        .map_err(|cause| error!(Input, "this is not JSON, from column {} on", cause.column()))?;
    let Value::Object(mut record) = record else { return Err(error!(Input, "this is JSON, but not an object")) };
    if let Some(example) = field.map_or_else(|| Example::from_record(&record), |_| Ok(None))? {
        return visit(Piece::Example(example));
    }
    let field = field.unwrap_or("text");
    match record.remove(field) {
        Some(Value::String(text)) if text.contains('\r') => visit(Piece::Text(&with_unix_lines(&text), true)),
        Some(Value::String(text)) => visit(Piece::Text(&text, true)),
        Some(_) => Err(error!(Input, "`{field}` is not a string")),
        None if record.is_empty() => Err(error!(Input, "the object is empty")),
        None => {
            let fields = record.keys().take(8).map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", ");
            Err(error!(
                Input,
                "there is no `{field}` field, only {fields}; name the one to use with --text-field, or give `messages`, or `prompt` and `completion`"
            ))
        }
    }
}

/// Andrej Karpathy's 1 MB of Shakespeare, from the cache or the web.
fn tiny_shakespeare(progress: &Progress) -> Result<PathBuf> {
    let cache = crate::files::user_cache()
        .ok_or_else(|| error!(Io, "there is no home folder for downloads; set XDG_CACHE_HOME"))?;
    let path = cache.join("tilegrad/tinyshakespeare.txt");
    if !path.is_file() {
        crate::formats::hub::ensure_online("tinyshakespeare")?;
        #[cfg(feature = "hub")]
        {
            use crate::formats::download::{Client, Expected};
            const URL: &str =
                "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt";
            const SHA256: &str = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed";
            let url = std::env::var("TILEGRAD_TINYSHAKESPEARE_URL").unwrap_or_else(|_| URL.to_owned());
            let expected = Expected { size: Some(1_115_394), sha256: Some(SHA256) };
            Client::new(&url, None, progress).download(
                &url,
                &path,
                &path.with_extension("lock"),
                expected,
                "Downloading tinyshakespeare",
            )?;
        }
    }
    let _ = progress;
    Ok(path)
}
