//! Reading small files within a limit, and writing files whole or not at all.

use crate::Result;
use crate::error::{IoContext, ensure, error};
use std::fs::{self, File};
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// The most that a configuration or tokenizer file may be.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The text of a configuration file, in UTF-8 or, with a byte-order mark, UTF-16.
pub(crate) fn read_small_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)).or_cannot("read", path)?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        Input,
        "{} is larger than {} MiB",
        path.display(),
        MAX_TEXT_BYTES >> 20
    );
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, Input, "{} is not UTF-8 text", path.display());
    Ok(text.into_owned())
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_small_text(path)?)
        .map_err(|cause| error!(Input, "{} is damaged: {cause}", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).map_err(std::io::Error::other).or_cannot("write", path)?;
    write_whole(path, format!("{text}\n").as_bytes())
}

pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write(bytes)?;
    file.commit()
}

/// A file's bytes, on a disk or, in a browser, in memory.
pub(crate) enum Blob {
    File(File, u64),
    #[cfg_attr(not(feature = "gui"), allow(dead_code))]
    Memory(std::sync::Arc<Vec<u8>>),
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        File::open(path)
            .and_then(|file| Ok((file.metadata()?.len(), file)))
            .map(|(len, file)| Self::File(file, len))
            .or_cannot("read", path)
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::File(_, len) => *len,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    /// Fills `to` from byte `offset` on.
    pub fn read(&self, offset: u64, to: &mut [u8]) -> std::io::Result<()> {
        match self {
            Self::File(file, _) => { file }.seek(SeekFrom::Start(offset)).and_then(|_| { file }.read_exact(to)),
            Self::Memory(bytes) => bytes.get(offset as usize..).unwrap_or_default().read_exact(to),
        }
    }
}

/// Where a file's bytes go.
pub(crate) trait Sink {
    fn write(&mut self, bytes: &[u8]) -> Result<()>;
}

impl Sink for Vec<u8> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.try_reserve(bytes.len()).map_err(|_| error!(Memory, "there is no memory for a copy of the model"))?;
        self.extend_from_slice(bytes);
        Ok(())
    }
}

impl Sink for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).or_cannot("write", &self.path)
    }
}

/// A file that appears under its name only when it is complete and on the disk.
/// If it is dropped before `commit`, whatever had that name is untouched.
pub(crate) struct AtomicFile {
    writer: BufWriter<File>,
    partial: PathBuf,
    path: PathBuf,
}

impl AtomicFile {
    pub const SUFFIX: &str = ".partial";

    pub fn create(path: &Path) -> Result<Self> {
        let special = fs::metadata(path).is_ok_and(|existing| !existing.is_file());
        ensure!(!special, Io, "cannot write {}: it exists and is not a regular file", path.display());
        let folder = folder_of(path);
        fs::create_dir_all(folder).or_cannot("create", folder)?;
        let mut partial = path.as_os_str().to_owned();
        partial.push(Self::SUFFIX);
        let writer = BufWriter::new(File::create(&partial).or_cannot("write", path)?);
        Ok(Self { writer, partial: partial.into(), path: path.to_owned() })
    }

    pub fn commit(mut self) -> Result<()> {
        self.writer.flush().and_then(|()| self.writer.get_ref().sync_all()).or_cannot("write", &self.path)?;
        fs::rename(&self.partial, &self.path).or_cannot("write", &self.path)?;
        // The rename lasts once the folder is synced. Windows and some network file systems cannot do that.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}

/// A file that may hold a lock against other processes. The system releases that when this one ends, however it does.
pub(crate) struct LockFile(pub File);

impl Drop for LockFile {
    /// Closing is not enough: a child that another thread is starting shares the lock until it runs its program.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A path from the environment, with `~` expanded.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path))
}

/// Where this user's caches are.
pub(crate) fn user_cache() -> Option<PathBuf> {
    path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}
