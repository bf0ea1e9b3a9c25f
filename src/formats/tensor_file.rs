//! Safetensors files, read and written a tensor at a time so that none is ever in memory twice.

use super::files::AtomicFile;
use crate::Result;
use crate::error::{IoContext, ensure, error};
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const _: () = assert!(cfg!(target_endian = "little"), "files are read and written as they lie in memory");

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct TensorFile {
    pub path: PathBuf,
    pub header: Metadata,
    file: File,
    data_start: u64,
}

impl TensorFile {
    /// Reads the header, and checks that the file holds exactly what it lists.
    pub fn open(path: &Path) -> Result<Self> {
        let damaged = |why: String| {
            error!(Input, "{} is not a whole safetensors file: {why}; fetch or save it again", path.display())
        };
        let mut file = File::open(path).or_cannot("read", path)?;
        let len = file.metadata().or_cannot("read", path)?.len();
        let mut first = [0; 8];
        file.read_exact(&mut first).map_err(|_| damaged(format!("it is truncated at {len} bytes")))?;
        ensure!(
            &first != b"version ",
            Input,
            "{} is a Git LFS pointer, not the weights; run `git lfs pull`",
            path.display()
        );
        let header_len = u64::from_le_bytes(first);
        if header_len > MAX_HEADER_BYTES.min(len.saturating_sub(8)) {
            return Err(damaged(format!(
                "it is truncated or damaged: its header claims {header_len} of its {len} bytes"
            )));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header).or_cannot("read", path)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|cause| damaged(format!("its header is damaged ({cause})")))?;
        let data_start = 8 + header_len;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if len != expected {
            let how = if len < expected { "truncated" } else { "too long" };
            return Err(damaged(format!("it is {how}, with {len} bytes where its header lists {expected}")));
        }
        Ok(Self { path: path.to_owned(), header, file, data_start })
    }

    /// Fills `to` with the tensor's values from index `first` on, as f32.
    pub fn read(&self, name: &str, first: usize, to: &mut [f32]) -> Result<()> {
        let info =
            self.header.info(name).ok_or_else(|| error!(Input, "{} has no tensor `{name}`", self.path.display()))?;
        let number = match info.dtype {
            Dtype::F32 => Number::F32,
            Dtype::F16 => Number::F16,
            Dtype::BF16 => Number::Bf16,
            other => {
                return Err(error!(
                    Input,
                    "`{name}` in {} is {other}; only F32, F16 and BF16 are supported",
                    self.path.display()
                ));
            }
        };
        assert!(first + to.len() <= info.shape.iter().product(), "the caller checks the shape");
        let offset = self.data_start + info.data_offsets.0 as u64 + first as u64 * number.bytes();
        read_numbers(&self.file, offset, number, to).or_cannot("read", &self.path)
    }
}

/// How a file stores its values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Number {
    F32,
    F16,
    Bf16,
}

impl Number {
    pub fn bytes(self) -> u64 {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// Fills `to` from the values at byte `offset`, which need not be aligned.
pub(crate) fn read_numbers(mut file: &File, offset: u64, number: Number, to: &mut [f32]) -> std::io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    if number == Number::F32 {
        return file.read_exact(bytemuck::cast_slice_mut(to));
    }
    let mut halves = vec![0u16; to.len()];
    file.read_exact(bytemuck::cast_slice_mut(&mut halves))?;
    match number {
        Number::F16 => bytemuck::cast_slice::<_, half::f16>(&halves).convert_to_f32_slice(to),
        _ => bytemuck::cast_slice::<_, half::bf16>(&halves).convert_to_f32_slice(to),
    }
    Ok(())
}

/// Starts a file of 4-byte values. The caller writes the tensors in the same order, and commits.
pub(crate) fn create(
    path: &Path,
    metadata: HashMap<String, String>,
    tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
) -> Result<AtomicFile> {
    let mut end = 0;
    let infos = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let header = Metadata::new(Some(metadata), infos.collect()).map_err(std::io::Error::other);
    let mut header = header.and_then(|header| Ok(serde_json::to_vec(&header)?)).or_cannot("write", path)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = AtomicFile::create(path)?;
    file.write(&(header.len() as u64).to_le_bytes())?;
    file.write(&header)?;
    Ok(file)
}
