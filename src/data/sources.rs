//! What `--data` names: files, folders, standard input, datasets on the hub and the two known corpora.

use super::containers::remedy_for_packed;
use super::splits::{self, Split};
use super::text::{Lookahead, SNIFF_BYTES, TextReader, is_binary};
use super::{DataOptions, Reading, TALES, downloads};
use crate::error::{IoContext, ensure, error};
use crate::formats::llmc;
use crate::formats::run_folder::RunFolder;
use crate::progress::listed;
use crate::{Progress, Result};
use encoding_rs::Encoding;
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_FOLDER_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Running text, or records written as text.
    Text,
    Parquet,
    Tokens,
}

pub(super) enum Storage {
    File(PathBuf),
    /// The built-in corpus, or a file that a browser was given.
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

pub(super) struct Source {
    pub name: String,
    pub kind: Kind,
    pub storage: Storage,
    pub bytes: u64,
}

/// The files to read, in order. They can be read more than once.
pub(crate) struct Sources {
    pub(super) list: Vec<Source>,
    pub(super) options: DataOptions,
    pub(super) encoding: Option<&'static Encoding>,
    /// The folders among what was named that have validation files of their own.
    pub with_validation: Vec<PathBuf>,
    /// Copies of standard input and of pipes.
    spooled: Vec<tempfile::TempPath>,
    /// Whether notices about the text have been given already.
    pub(super) read_before: Cell<bool>,
    /// What has been found in the files so far.
    pub(super) reading: RefCell<Reading>,
}

impl Storage {
    /// The bytes, unpacked if they are gzip. `consumed` counts the stored ones.
    pub fn open<'a>(&'a self, consumed: &'a Cell<u64>) -> std::io::Result<Box<dyn Read + 'a>> {
        struct Counting<'a>(Box<dyn Read + 'a>, &'a Cell<u64>);
        impl Read for Counting<'_> {
            fn read(&mut self, to: &mut [u8]) -> std::io::Result<usize> {
                self.0.read(to).inspect(|&count| self.1.set(self.1.get() + count as u64))
            }
        }
        let stored: Box<dyn Read> = match self {
            Self::File(path) => Box::new(File::open(path)?),
            Self::Memory(bytes) => Box::new((**bytes).as_ref()),
        };
        let mut stored = BufReader::new(Counting(stored, consumed));
        Ok(if stored.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            Box::new(flate2::bufread::MultiGzDecoder::new(stored))
        } else {
            Box::new(stored)
        })
    }
}

/// Hands over each line of a text file, gzipped or not and in any encoding. An error gains the line's number.
pub(crate) fn read_lines(path: &Path, progress: &Progress, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
    let (name, storage, consumed) = (path.display().to_string(), Storage::File(path.to_owned()), Cell::new(0));
    TextReader::new(storage.open(&consumed).or_cannot("read", path)?, &name, None, progress)
        .each_line(String::new(), visit)
}

/// All of a text file, or of standard input, without a line break at its end. It has the limit of a record.
pub(crate) fn read_whole_text(path: &Path, options: &DataOptions) -> Result<String> {
    ensure!(!path.is_dir(), Input, "{} is a folder, where one file is needed", path.display());
    let (sources, consumed) = (Sources::find(&[path], Split::Test, options)?, Cell::new(0));
    let [source @ Source { kind: Kind::Text, .. }] = &sources.list[..] else {
        return Err(error!(Input, "{} is not one text file", path.display()));
    };
    let mut text = Lookahead::new(sources.text_reader(source, &consumed, &options.progress)?)?;
    while text.read_more()? {}
    Ok(text.rest().strip_suffix('\n').unwrap_or(text.rest()).to_owned())
}

fn encoding_named(name: &str) -> Result<&'static Encoding> {
    let spellings = [name.to_owned(), name.replace('_', "-"), name.replace(['-', '_'], "")];
    spellings.iter().find_map(|name| Encoding::for_label_no_replacement(name.as_bytes())).ok_or_else(|| {
        error!(Usage, "`{name}` is not a known encoding; try utf-8, utf-16le, latin1, windows-1251, shift_jis or gbk")
    })
}

impl Sources {
    /// Of a folder that is split by its files' names, only those that serve for `split` are taken.
    pub fn find(paths: &[impl AsRef<Path>], split: Split, options: &DataOptions) -> Result<Self> {
        let mut sources = Self::none(options)?;
        for path in paths.iter().map(AsRef::as_ref) {
            let name = path.display().to_string();
            match (std::fs::metadata(path), name.as_str()) {
                _ if let Some(bytes) = options.shelf.0.get(&name) => {
                    sources.add(Storage::Memory(bytes.clone()), name)?
                }
                _ if options.shelf.within(&name).next().is_some() => sources.add_shelf_folder(&name, split)?,
                (_, "-") => sources.spool(std::io::stdin(), "standard input")?,
                (Ok(found), _) if found.is_dir() => sources.add_folder(path, split)?,
                (Ok(found), _) if found.is_file() => sources.add(Storage::File(path.to_owned()), name)?,
                (Ok(_), _) => sources.spool(File::open(path).or_cannot("read", path)?, &name)?,
                (Err(_), "tales") => sources.add(Storage::Memory(Arc::new(TALES)), name)?,
                (Err(_), "tinyshakespeare") => {
                    sources.add(Storage::File(downloads::tiny_shakespeare(&options.progress)?), name)?;
                }
                (Err(_), _) if name.starts_with(downloads::HUB_PREFIX) => sources.add_from_hub(&name, split)?,
                (Err(cause), _) => return Err(cause).or_cannot("read", path),
            }
        }
        // A shell's `*` names every split.
        let names: Vec<_> = paths.iter().filter_map(|path| path.as_ref().file_name()?.to_str()).collect();
        if names.len() > 1 {
            sources.note_held_out(&names, split);
        }
        Ok(sources)
    }

    /// The files that are read.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.list.iter().filter_map(|source| match &source.storage {
            Storage::File(path) => Some(path.clone()),
            Storage::Memory(_) => None,
        });
        // The shell may have opened a file as standard input.
        files.chain((!self.spooled.is_empty()).then(|| "/dev/stdin".into()))
    }

    /// Says so if any of the `paths` that serve for `wanted` may have been meant to be held out.
    fn note_held_out(&self, paths: &[&str], wanted: Split) {
        let held_out = splits::held_out(paths);
        if wanted == Split::Training && !held_out.is_empty() {
            let notice = format!("These are trained on too, though named as if held out: {}.", listed(held_out));
            self.options.progress.notice(&notice);
        }
    }

    fn none(options: &DataOptions) -> Result<Self> {
        ensure!(
            options.text_field.is_none() || (options.prompt_fields.is_empty() && options.reply_field.is_none()),
            Usage,
            "give --text-field, or --prompt-field and --reply-field, not both"
        );
        Ok(Self {
            list: Vec::new(),
            options: options.clone(),
            encoding: options.encoding.as_deref().map(encoding_named).transpose()?,
            with_validation: Vec::new(),
            spooled: Vec::new(),
            read_before: Cell::new(false),
            reading: RefCell::default(),
        })
    }

    fn spool(&mut self, mut input: impl Read, name: &str) -> Result<()> {
        let copy =
            tempfile::NamedTempFile::new().and_then(|mut file| std::io::copy(&mut input, &mut file).map(|_| file));
        let copy =
            copy.map_err(|cause| error!(Io, "cannot copy {name} to a temporary file: {cause}"))?.into_temp_path();
        self.add(Storage::File(copy.to_path_buf()), name.to_owned())?;
        self.spooled.push(copy);
        Ok(())
    }

    /// Adds a file that was named directly. A `.bin` with no header is taken for nanoGPT's tokens.
    fn add(&mut self, storage: Storage, name: String) -> Result<()> {
        let path = if let Storage::File(path) = &storage { path } else { Path::new(&name) };
        let source = match path.extension().is_some_and(|extension| extension == "bin") {
            true => Some(Source { bytes: size(&storage)?, name: name.clone(), kind: Kind::Tokens, storage }),
            false => self.identify(storage, &name)?,
        };
        let remedy = remedy_for_packed(&name).unwrap_or(
            "it has zero or control bytes, so save it as CSV, JSON or UTF-8 text, or name its encoding with --encoding",
        );
        self.list.push(source.ok_or_else(|| error!(Input, "{name} is neither text nor a token file; {remedy}"))?);
        Ok(())
    }

    /// `None` if it is binary, and of no kind that we read.
    fn identify(&self, storage: Storage, name: &str) -> Result<Option<Source>> {
        let mut start = Vec::new();
        storage
            .open(&Cell::new(0))
            .and_then(|file| file.take(SNIFF_BYTES as u64).read_to_end(&mut start))
            .or_cannot("read", Path::new(name))?;
        let kind = if llmc::starts_token_file(&start) {
            Kind::Tokens
        } else if !is_binary(&start, self.encoding) {
            Kind::Text
        } else if start.starts_with(b"PAR1") && !self.options.settled.is_version_1 {
            Kind::Parquet
        } else {
            return Ok(None);
        };
        Ok(Some(Source { name: name.to_owned(), kind, bytes: size(&storage)?, storage }))
    }

    /// Every file below `folder` in order of name, without hidden ones, binary ones and runs.
    fn add_folder(&mut self, folder: &Path, split: Split) -> Result<()> {
        let wanted = |entry: &walkdir::DirEntry| {
            let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            entry.depth() == 0 || !(hidden || RunFolder::at(entry.path()).is_run())
        };
        let mut found = Vec::new();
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
            if entry.file_type().is_file() {
                let within = entry.path().strip_prefix(folder).unwrap_or(entry.path()).display().to_string();
                found.push((within, name, Storage::File(entry.into_path())));
            }
        }
        self.add_found(folder, found, split)
    }

    fn add_shelf_folder(&mut self, folder: &str, split: Split) -> Result<()> {
        let shown =
            self.options.shelf.within(folder).filter(|(path, _)| !path.split('/').any(|part| part.starts_with('.')));
        let found =
            shown.map(|(path, bytes)| (path.to_owned(), format!("{folder}/{path}"), Storage::Memory(bytes.clone())));
        self.add_found(Path::new(folder), found.collect(), split)
    }

    /// Each of the folder's files comes with its path within that, and its name.
    fn add_found(&mut self, folder: &Path, found: Vec<(String, String, Storage)>, split: Split) -> Result<()> {
        let (mut files, mut packed) = (Vec::new(), None);
        for (within, name, storage) in found {
            if let Some(source) = self.identify(storage, &name)? {
                files.push((within, source));
                continue;
            }
            let remedy = remedy_for_packed(&name);
            self.options.progress.notice(&format!("Skipping {name}: {}.", remedy.unwrap_or("it is not text")));
            packed = packed.or(remedy.map(|remedy| format!("{name} cannot be read; {remedy}")));
        }
        // What lies beside the data must not be taken for it.
        if let Some(problem) = packed.filter(|_| !self.options.settled.is_version_1) {
            let mut others: Vec<_> = files.iter().map(|(path, _)| path.as_str()).collect();
            others.retain(|path| !splits::is_description(path));
            let held_out = if split == Split::Training { splits::held_out(&others).len() } else { 0 };
            ensure!(others.len() > held_out, Input, "{problem}");
        }
        ensure!(!files.is_empty(), Input, "{} holds no text files", folder.display());
        let chosen = self.choose(folder, files, split)?;
        self.list.extend(chosen);
        Ok(())
    }

    fn add_from_hub(&mut self, name: &str, split: Split) -> Result<()> {
        let (repository, paths) = downloads::dataset_files(name, &self.options.progress)?;
        let files = paths.into_iter().map(|path| (path.clone(), path)).collect();
        for path in self.choose(Path::new(name), files, split)? {
            let name = format!("{}{}/{path}", downloads::HUB_PREFIX, repository.id());
            let file =
                repository.first_of(&[&path])?.ok_or_else(|| error!(Io, "the hub lists {name}, but lacks it"))?;
            self.add(Storage::File(file), name)?;
        }
        Ok(())
    }

    /// Those of a folder's files that serve for `wanted`. Each comes with its path within the folder.
    fn choose<T>(&mut self, folder: &Path, files: Vec<(String, T)>, wanted: Split) -> Result<Vec<T>> {
        let paths: Vec<_> = files.iter().map(|(path, _)| path.as_str()).collect();
        let is_taken: Vec<_> = match splits::assign(&paths) {
            _ if self.options.settled.is_version_1 => vec![true; paths.len()],
            None => {
                let is_dataset = splits::is_dataset(&paths);
                self.note_held_out(&paths, wanted);
                paths.iter().map(|path| !(is_dataset && splits::is_description(path))).collect()
            }
            Some(splits) => {
                let serving = splits::serving(wanted, &splits).ok_or_else(|| {
                    let names = listed(&paths);
                    error!(
                        Input,
                        "{} has only validation and test files ({names}); name one to train on it",
                        folder.display()
                    )
                })?;
                self.with_validation.extend(splits.contains(&Some(Split::Validation)).then(|| folder.to_owned()));
                splits.iter().map(|&split| split == Some(serving)).collect()
            }
        };
        let named = |taken| paths.iter().zip(&is_taken).filter(move |(_, is)| **is == taken).map(|(path, _)| path);
        if named(false).next().is_some() {
            let (taken, others) = (listed(named(true)), listed(named(false)));
            let purpose = match wanted {
                Split::Training => "training",
                Split::Validation => "validation",
                Split::Test => "evaluation",
            };
            self.options.progress.notice(&format!("For {purpose}, {} gives {taken}, not {others}.", folder.display()));
        }
        Ok(files.into_iter().zip(is_taken).filter_map(|((_, file), is_taken)| is_taken.then_some(file)).collect())
    }

    /// Replies that start after so many tokens are of no use, and are not looked for.
    pub fn look_for_replies_within(&mut self, tokens: usize) {
        self.options.settled.longest_prompt = Some(tokens);
    }

    pub fn has_token_files(&self) -> bool {
        self.list.iter().any(|source| source.kind == Kind::Tokens)
    }
}

fn size(storage: &Storage) -> Result<u64> {
    match storage {
        Storage::File(path) => path.metadata().map(|file| file.len()).or_cannot("read", path),
        Storage::Memory(bytes) => Ok((**bytes).as_ref().len() as u64),
    }
}
