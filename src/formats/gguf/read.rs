//! Reads versions 2 and 3. No size in a header is believed before it has been checked against a limit and the file.

use super::{ALIGNMENT, Keys, MAGIC, NUMBERS, Value};
use crate::backend::Number;
use crate::error::{IoContext, ensure, error};
use crate::files::Blob;
use crate::progress::ends;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Take};
use std::path::{Path, PathBuf};

/// The largest published headers have a fifth of these bytes, and a quarter of these items in all their lists.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ITEMS: u64 = 1 << 22;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1 << 16;
const MAX_TEXT_BYTES: u64 = 16 << 20;

/// The other types of tensor, from id 9 on, for messages.
const OTHER_TYPES: &str = "Q8_1 Q2_K Q3_K - - - Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 \
    IQ1_M - Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 - - - - NVFP4 Q1_0";

pub(crate) struct TensorInfo {
    /// Slowest dimension first.
    pub shape: Vec<usize>,
    pub number: Number,
    /// From the start of all tensors.
    offset: u64,
    pub bytes: u64,
}

pub(crate) struct GgufFile {
    pub path: PathBuf,
    pub tensors: BTreeMap<String, TensorInfo>,
    blob: Blob,
    data_start: u64,
}

fn damaged(why: impl std::fmt::Display) -> Error {
    error!(Input, "the GGUF file is truncated or damaged: {why}; fetch or save it again")
}

impl GgufFile {
    /// Whether these are the first bytes of one.
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    /// By its name or its start: Ollama's files have no extension.
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; 4];
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
            || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok_and(|()| Self::starts(&start))
    }

    /// Reads the header, and checks that the file holds all that it lists.
    pub fn new(path: &Path, blob: Blob) -> Result<(Self, Keys)> {
        let (len, most) = (blob.len(), blob.len().min(MAX_HEADER_BYTES));
        let bytes = BufReader::new(blob.reader().or_cannot("read", path)?).take(most);
        let mut header = Header { bytes, items_left: MAX_ITEMS };
        let ((keys, tensors), header_len) = (header.read()?, most - header.bytes.limit());
        drop(header);

        let alignment = keys.size("general.alignment")?.unwrap_or(ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(damaged(format_args!("its alignment is {alignment}")));
        }
        let data_start = header_len.next_multiple_of(alignment as u64);
        // Tensors that shared their bytes would let a small file ask for any amount of memory.
        let (mut in_order, mut end) = (Vec::from_iter(&tensors), 0);
        in_order.sort_by_key(|(_, tensor)| tensor.offset);
        for (name, tensor) in in_order {
            if tensor.offset < end {
                return Err(damaged(format_args!("`{name}` overlaps another tensor")));
            }
            end = tensor.offset.saturating_add(tensor.bytes);
        }
        if end > len.saturating_sub(data_start) {
            return Err(damaged(format_args!(
                "it has {len} bytes, and its header lists {}",
                data_start.saturating_add(end)
            )));
        }
        Ok((Self { path: path.to_owned(), tensors, blob, data_start }, keys))
    }

    /// Fills `to` with a tensor's bytes, from byte `first` on.
    pub fn read(&self, tensor: &TensorInfo, first: u64, to: &mut [u8]) -> Result<()> {
        assert!(first + to.len() as u64 <= tensor.bytes, "the caller checks the shape");
        self.blob.read(self.data_start + tensor.offset + first, to).or_cannot("read", &self.path)
    }
}

struct Header<R> {
    bytes: Take<R>,
    items_left: u64,
}

impl<R: Read> Header<R> {
    fn read(&mut self) -> Result<(Keys, BTreeMap<String, TensorInfo>)> {
        let start = self.take::<8>()?;
        ensure!(&start != b"version ", Input, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
        ensure!(start.starts_with(MAGIC), Input, "this is not a GGUF file: it does not start with `GGUF`");
        match u32::from_le_bytes([start[4], start[5], start[6], start[7]]) {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => {
                return Err(error!(Input, "the GGUF file is big-endian, which is not supported"));
            }
            other => return Err(error!(Input, "the GGUF file is of version {other}, and only 2 and 3 are supported")),
        }
        let (tensor_count, key_count) = (self.count("tensors", MAX_ENTRIES)?, self.count("keys", MAX_ENTRIES)?);
        let (mut keys, mut tensors) = (Keys::default(), BTreeMap::new());
        for _ in 0..key_count {
            let (key, kind) = (self.text(MAX_NAME_BYTES)?, self.word()?);
            if keys.0.insert(key.clone(), self.value(kind)?).is_some() {
                return Err(damaged(format_args!("it has the key `{}` twice", ends(&key))));
            }
        }
        ensure!(
            keys.size("split.count")?.is_none_or(|count| count < 2),
            Input,
            "this is one part of a model (`split.count`); join the parts with `llama-gguf-split --merge`"
        );
        for _ in 0..tensor_count {
            let name = self.text(MAX_NAME_BYTES)?;
            if tensors.insert(name.clone(), self.tensor(&ends(&name))?).is_some() {
                return Err(damaged(format_args!("it has the tensor `{}` twice", ends(&name))));
            }
        }
        Ok((keys, tensors))
    }

    fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        let ended = |_| {
            damaged(format_args!("its header does not end within the file, or within {} MiB", MAX_HEADER_BYTES >> 20))
        };
        self.bytes.read_exact(to).map_err(ended)
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    /// Of things that take at least a byte each.
    fn count(&mut self, what: &str, most: u64) -> Result<usize> {
        match (u64::from_le_bytes(self.take()?), most.min(self.bytes.limit())) {
            (count, most) if count > most => {
                Err(damaged(format_args!("it claims {count} {what}, where at most {most} can follow")))
            }
            (count, _) => Ok(count as usize),
        }
    }

    fn text(&mut self, most: u64) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes of text", most)?];
        self.fill(&mut bytes)?;
        String::from_utf8(bytes).map_err(|_| damaged("a text in its header is not UTF-8"))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.take()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.take()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.take()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.take()?).into()),
            4 => Value::Integer(self.word()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.take()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.take()?)),
            7 => Value::Bool(self.take()? != [0]),
            8 => Value::Text(self.text(MAX_TEXT_BYTES)?),
            9 => self.list()?,
            10 | 11 => Value::Integer(i64::from_le_bytes(self.take()?)),
            12 => Value::Float(f64::from_le_bytes(self.take()?) as f32),
            _ => return Err(damaged(format_args!("a value is of the unknown type {kind}"))),
        })
    }

    fn list(&mut self) -> Result<Value> {
        let (kind, len) = (self.word()?, self.count("items in a list", self.items_left)?);
        self.items_left -= len as u64;
        let mut list = match kind {
            6 | 12 => Value::Floats(Vec::new()),
            8 => Value::Texts(Vec::new()),
            9 => return Err(damaged("it has a list of lists")),
            _ => Value::Integers(Vec::new()),
        };
        for _ in 0..len {
            match (&mut list, self.value(kind)?) {
                (Value::Floats(list), Value::Float(item)) => list.push(item),
                (Value::Texts(list), Value::Text(item)) => list.push(item),
                (Value::Integers(list), Value::Integer(item)) => list.push(item.try_into().unwrap_or(i32::MAX)),
                (Value::Integers(list), Value::Bool(item)) => list.push(item.into()),
                _ => unreachable!("the list was chosen by the type of its items"),
            }
        }
        Ok(list)
    }

    fn tensor(&mut self, name: &str) -> Result<TensorInfo> {
        let dimensions = self.word()?;
        if !(1..=4).contains(&dimensions) {
            return Err(damaged(format_args!("`{name}` has {dimensions} dimensions")));
        }
        let sizes = (0..dimensions).map(|_| self.take().map(u64::from_le_bytes)).collect::<Result<Vec<_>>>()?;
        let (id, offset) = (self.word()?, u64::from_le_bytes(self.take()?));
        let Some(&(_, number, _)) = NUMBERS.iter().find(|&&(known, ..)| known == id) else {
            let known = id
                .checked_sub(9)
                .and_then(|index| OTHER_TYPES.split(' ').nth(index as usize))
                .filter(|&name| name != "-");
            return Err(error!(
                Input,
                "`{name}` is of type {}, and only these are supported: {}; take another file of the model, such as its Q4_K_M or Q8_0",
                known.map_or(id.to_string(), str::to_owned),
                NUMBERS.map(|(.., name)| name).join(", ")
            ));
        };
        let count =
            sizes.iter().try_fold(1u64, |count, &size| count.checked_mul(size).filter(|_| size <= u32::MAX.into()));
        match count.filter(|&count| count < 1 << 48 && sizes[0].is_multiple_of(number.block_len() as u64)) {
            Some(count) => {
                let shape = sizes.iter().rev().map(|&size| size as usize).collect();
                Ok(TensorInfo { shape, number, offset, bytes: number.bytes_of(count) })
            }
            None => Err(damaged(format_args!("`{name}` cannot have the sizes {sizes:?} in its type"))),
        }
    }
}
