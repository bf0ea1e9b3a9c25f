//! In a browser, an export's files go to the page in parts, so that none is ever whole in the engine's memory.

use super::Reporter;
use crate::Result;
use crate::app::Report;
use crate::error::error;
use crate::files::{Destination, Sink};
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use zip::write::{SimpleFileOptions, ZipWriter};

const PART_BYTES: usize = 4 << 20;

/// A file that the page puts together.
pub(super) struct Download {
    report: Reporter,
    name: String,
    at: u64,
    len: u64,
}

impl Download {
    fn begin(report: &Reporter, name: String) -> BufWriter<Self> {
        report(Report::FileBegun);
        BufWriter::with_capacity(PART_BYTES, Self { report: report.clone(), name, at: 0, len: 0 })
    }

    fn end(mut file: BufWriter<Self>) -> Result<()> {
        file.flush().map_err(failed)?;
        let Self { report, name, .. } = file.get_ref();
        report(Report::FileEnded { name: name.clone() });
        Ok(())
    }
}

impl Write for Download {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let part = &bytes[..bytes.len().min(PART_BYTES)];
        (self.report)(Report::FilePart { offset: self.at, bytes: part.to_vec() });
        self.at += part.len() as u64;
        self.len = self.len.max(self.at);
        Ok(part.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// An archive goes back to give each file its size and checksum.
impl Seek for Download {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        self.at = match to {
            SeekFrom::Start(at) => at,
            SeekFrom::Current(by) => self.at.saturating_add_signed(by),
            SeekFrom::End(by) => self.len.saturating_add_signed(by),
        };
        Ok(self.at)
    }
}

fn failed(cause: impl std::fmt::Display) -> crate::Error {
    error!(Io, "cannot make the download: {cause}")
}

pub(super) enum Downloads {
    /// Each file on its own.
    Loose(Reporter, Option<BufWriter<Download>>),
    Zipped(Box<ZipWriter<BufWriter<Download>>>),
}

impl Downloads {
    /// With an `archive`, all the files go into a zip of that name.
    pub fn new(report: &Reporter, archive: Option<String>) -> Self {
        match archive {
            Some(name) => Self::Zipped(ZipWriter::new(Download::begin(report, name)).into()),
            None => Self::Loose(report.clone(), None),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Loose(..) => Ok(()),
            Self::Zipped(archive) => Download::end(archive.finish().map_err(failed)?),
        }
    }
}

impl Sink for Downloads {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Loose(_, file) => file.as_mut().expect("a file has been begun").write_all(bytes).map_err(failed),
            Self::Zipped(archive) => archive.write_all(bytes).map_err(failed),
        }
    }
}

impl Destination for Downloads {
    fn begin(&mut self, path: &Path) -> Result<()> {
        let name = path.display().to_string();
        match self {
            Self::Loose(report, file) => *file = Some(Download::begin(report, name)),
            Self::Zipped(archive) => archive.start_file(name, SimpleFileOptions::default()).map_err(failed)?,
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        match self {
            Self::Loose(_, file) => Download::end(file.take().expect("a file has been begun")),
            Self::Zipped(_) => Ok(()),
        }
    }
}
