//! Reading small files within a limit, and writing files whole or not at all.

use crate::Result;
use crate::error::{IoContext, ensure, error};
use same_file::Handle;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The most that a configuration or tokenizer file may be.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The text of a configuration file, in UTF-8 or, with a byte-order mark, UTF-16.
pub(crate) fn read_small_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)).or_cannot("read", path)?;
    small_text(path, &bytes)
}

/// The same, of a file that has been read.
pub(crate) fn small_text(path: &Path, bytes: &[u8]) -> Result<String> {
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        Input,
        "{} is larger than {} MiB",
        path.display(),
        MAX_TEXT_BYTES >> 20
    );
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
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
    Disk::default().put(path, bytes)
}

/// Files in memory, by paths with `/` in them. A browser has no others. Models and data are looked for here first.
#[derive(Clone, Default)]
pub(crate) struct Shelf(pub BTreeMap<String, Arc<Vec<u8>>>);

impl Shelf {
    /// The files below `folder`, in order, each by its path within that.
    pub fn within<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = (&'a str, &'a Arc<Vec<u8>>)> {
        self.0.iter().filter_map(move |(path, bytes)| Some((path.strip_prefix(folder)?.strip_prefix('/')?, bytes)))
    }
}

impl std::fmt::Debug for Shelf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

/// A file's bytes, on a disk or, in a browser, in memory.
pub(crate) enum Blob {
    File(File, u64),
    Memory(Arc<Vec<u8>>),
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

    /// All of it, from the start.
    pub fn reader(&self) -> std::io::Result<Box<dyn Read + '_>> {
        match self {
            Self::File(file, _) => { file }.rewind().map(|()| Box::new(file) as _),
            Self::Memory(bytes) => Ok(Box::new(&bytes[..])),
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

/// Takes the files of an export, one after another: the disk, or a browser's downloads.
pub(crate) trait Destination: Sink + Send {
    /// What is written next is this file's.
    fn begin(&mut self, path: &Path) -> Result<()>;
    fn commit(&mut self) -> Result<()>;

    fn put(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.begin(path).and_then(|()| self.write(bytes)).and_then(|()| self.commit())
    }
}

#[derive(Default)]
pub(crate) struct Disk(Option<AtomicFile>);

impl Sink for Disk {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.as_mut().expect("a file has been begun").write(bytes)
    }
}

impl Destination for Disk {
    fn begin(&mut self, path: &Path) -> Result<()> {
        AtomicFile::create(path).map(|file| self.0 = Some(file))
    }

    fn commit(&mut self) -> Result<()> {
        self.0.take().expect("a file has been begun").commit()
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
    pub fn create(path: &Path) -> Result<Self> {
        let special = fs::metadata(path).is_ok_and(|existing| !existing.is_file());
        ensure!(!special, Io, "cannot write {}: it exists and is not a regular file", path.display());
        let folder = folder_of(path);
        fs::create_dir_all(folder).or_cannot("create", folder)?;
        // What a killed process left may be a link, which must not be written through.
        let partial = Self::partial_path(path);
        let _ = fs::remove_file(&partial);
        let writer = BufWriter::new(File::create_new(&partial).or_cannot("write", path)?);
        Ok(Self { writer, partial, path: path.to_owned() })
    }

    /// Where a file is until it is complete.
    pub fn partial_path(path: &Path) -> PathBuf {
        let mut partial = path.as_os_str().to_owned();
        partial.push(".partial");
        partial.into()
    }

    pub fn commit(mut self) -> Result<()> {
        self.writer.flush().and_then(|()| sync(self.writer.get_ref())).or_cannot("write", &self.path)?;
        ensure!(self.is_in_place(), Io, "cannot write {}: it was moved or replaced meanwhile", self.path.display());
        replace(&self.path, &self.partial).or_cannot("write", &self.path)?;
        // The rename lasts once the folder is synced. Windows and some network file systems cannot do that.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| sync(&folder));
        Ok(())
    }

    fn is_in_place(&self) -> bool {
        is_at(self.writer.get_ref(), &self.partial)
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        let _ = self.is_in_place().then(|| fs::remove_file(&self.partial));
    }
}

/// Windows may refuse while a reader or a virus scanner has either file open, which is mostly for a moment.
pub(crate) fn replace(path: &Path, by: &Path) -> std::io::Result<()> {
    const SHARING_VIOLATION: i32 = 32;
    let is_in_use = |cause: &std::io::Error| {
        cause.kind() == std::io::ErrorKind::PermissionDenied || cause.raw_os_error() == Some(SHARING_VIOLATION)
    };
    for _ in (0..200).filter(|_| cfg!(windows)) {
        match fs::rename(by, path) {
            Err(cause) if is_in_use(&cause) => std::thread::sleep(std::time::Duration::from_millis(50)),
            done => return done,
        }
    }
    fs::rename(by, path)
}

/// Waits until the file is on the disk, as far as its file system can tell.
pub(crate) fn sync(file: &File) -> std::io::Result<()> {
    #[cfg(unix)]
    {
        // macOS asks for `F_FULLFSYNC`, which SMB, exFAT and FUSE drivers refuse, each in its own way.
        let is_refusal = |code| [libc::ENOTSUP, libc::ENOTTY, libc::EINVAL, libc::ENOSYS].contains(&code);
        let unless_refused = |result: std::io::Result<()>| match result {
            Err(cause) if cause.raw_os_error().is_some_and(is_refusal) => None,
            result => Some(result),
        };
        unless_refused(file.sync_all())
            .or_else(|| unless_refused(rustix::fs::fsync(file).map_err(Into::into)))
            .unwrap_or(Ok(()))
    }
    #[cfg(not(unix))]
    file.sync_all()
}

/// Whether `path` still leads to this open file. It is taken to, if the file system cannot tell files apart.
pub(crate) fn is_at(file: &File, path: &Path) -> bool {
    let own = file.try_clone().and_then(Handle::from_file);
    own.map_or(true, |own| Handle::from_path(path).is_ok_and(|found| found == own))
}

/// Where an open file is now. Windows moves no folder that has one.
pub(crate) fn path_of(file: &File) -> Option<PathBuf> {
    #[cfg(target_os = "linux")]
    return fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))).ok();
    #[cfg(target_os = "macos")]
    return rustix::fs::getpath(file).ok()?.into_string().ok().map(PathBuf::from);
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    file.metadata().ok().and(None)
}

/// Fails if writing any of `outputs` would replace any of `inputs`, under whatever name or link. Both may be folders.
pub(crate) fn check_apart(outputs: &[PathBuf], inputs: &[PathBuf]) -> Result<()> {
    // Opening a pipe would wait for its other end.
    let open = |path: &Path| Handle::from_path(Some(path).filter(|path| path.is_file() || path.is_dir())?).ok();
    let written = outputs.iter().flat_map(|path| [path.clone(), AtomicFile::partial_path(path)]);
    let written: Vec<_> = written.filter_map(|path| open(&path)).collect();
    let is_written = |input: &&PathBuf| open(input).is_some_and(|input| written.contains(&input));
    inputs.iter().filter(|_| !written.is_empty()).find(is_written).map_or(Ok(()), |input| {
        Err(error!(
            Usage,
            "the output would replace {}, which is this command's own input; choose another",
            input.display()
        ))
    })
}

/// A file that may hold a lock against other processes. The system releases that when this one ends, however it does.
pub(crate) struct LockFile(pub File);

impl LockFile {
    /// Creates it and its folder if need be. Windows locks only a file that is open to read or write, not to append.
    pub fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(folder_of(path)).or_cannot("create", folder_of(path))?;
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
            .map(Self)
            .or_cannot("write", path)
    }
}

impl Drop for LockFile {
    /// Closing is not enough: a child that another thread is starting shares the lock until it runs its program.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_open_for_reading_as_windows_needs() {
        let folder = tempfile::tempdir().unwrap();
        let mut lock = LockFile::open(&folder.path().join("lock")).unwrap();
        assert_eq!(lock.0.read(&mut [0]).unwrap(), 0);
    }
}
