//! Safetensors files, read and written a tensor at a time so that none is ever in memory twice.

use crate::Result;
use crate::backend::Number;
use crate::error::{IoContext, ensure, error};
use crate::files::Blob;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use tilegrad_native::{Kernel, internal as native};

const _: () = assert!(cfg!(target_endian = "little"), "files are read and written as they lie in memory");

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct TensorFile {
    pub path: PathBuf,
    pub header: Metadata,
    blob: Blob,
    data_start: u64,
    checksum: OnceLock<u32>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(path, Blob::open(path)?)
    }

    /// Reads the header, and checks that the file holds exactly what it lists.
    pub fn new(path: &Path, blob: Blob) -> Result<Self> {
        let damaged = |why: String| {
            error!(Input, "{} is not a whole safetensors file: {why}; fetch or save it again", path.display())
        };
        let (len, mut first) = (blob.len(), [0; 8]);
        blob.read(0, &mut first).map_err(|_| damaged(format!("it is truncated at {len} bytes")))?;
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
        blob.read(8, &mut header).or_cannot("read", path)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|cause| damaged(format!("its header is damaged ({cause})")))?;
        let data_start = 8 + header_len;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if len != expected {
            let how = if len < expected { "truncated" } else { "too long" };
            return Err(damaged(format!("it is {how}, with {len} bytes where its header lists {expected}")));
        }
        Ok(Self { path: path.to_owned(), header, blob, data_start, checksum: OnceLock::new() })
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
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
        read_numbers(
            &self.blob,
            self.data_start + info.data_offsets.0 as u64 + number.bytes_of(first as u64),
            number,
            to,
        )
        .or_cannot("read", &self.path)
    }

    /// Fills `to` with the words of a U32 tensor, which must have this `shape`, from index `first` on.
    pub fn read_words(&self, name: &str, shape: &[usize], first: usize, to: &mut [u32]) -> Result<()> {
        let info = self.header.info(name).filter(|info| info.dtype == Dtype::U32 && info.shape == shape);
        let info =
            info.ok_or_else(|| error!(Input, "{} has no U32 tensor `{name}` of shape {shape:?}", self.path.display()))?;
        let offset = self.data_start + info.data_offsets.0 as u64 + 4 * first as u64;
        self.blob.read(offset, bytemuck::cast_slice_mut(to)).or_cannot("read", &self.path)
    }

    /// The CRC-32 of the whole file, which is read for it only once.
    pub fn checksum(&self) -> Result<u32> {
        if let Some(&known) = self.checksum.get() {
            return Ok(known);
        }
        let (mut checksum, mut block) = (crc32fast::Hasher::new(), vec![0; 1 << 20]);
        for offset in (0..self.blob.len()).step_by(block.len()) {
            block.truncate((self.blob.len() - offset).min(1 << 20) as usize);
            self.blob.read(offset, &mut block).or_cannot("read", &self.path)?;
            checksum.update(&block);
        }
        Ok(*self.checksum.get_or_init(|| checksum.finalize()))
    }
}

/// Fills `to` from the floats at byte `offset`, which need not be aligned.
pub(crate) fn read_numbers(blob: &Blob, offset: u64, number: Number, to: &mut [f32]) -> std::io::Result<()> {
    if number == Number::F32 {
        return blob.read(offset, bytemuck::cast_slice_mut(to));
    }
    let (len, mut words) = (to.len(), vec![0f32; to.len().div_ceil(2)]);
    blob.read(offset, &mut bytemuck::cast_slice_mut(&mut words)[..2 * len])?;
    native::encoded(&words, number, 1, len)
        .and_then(|halves| native::decode(Kernel::best(), to, halves))
        .map_err(std::io::Error::other)
}

/// The start of a file. The tensors' bytes follow it, in the same order.
pub(crate) fn header<'a>(
    metadata: impl Iterator<Item = (&'a str, String)>,
    tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
) -> Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += dtype.bitsize() / 8 * shape.iter().product::<usize>();
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let header = Metadata::new(Some(metadata.map(|(key, value)| (key.to_owned(), value)).collect()), infos.collect());
    // By way of a value, whose keys are sorted, so that the same tensors always give the same bytes.
    let mut header = header
        .map(|header| serde_json::json!(header).to_string().into_bytes())
        .map_err(|cause| error!(Io, "cannot describe the tensors: {cause}"))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}
