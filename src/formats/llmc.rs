//! llm.c's token and model files. Each opens with 256 little-endian 32-bit integers.

use super::config::Config;
use super::tensor_file::read_numbers;
use crate::Result;
use crate::backend::Number;
use crate::error::{IoContext, ensure, error};
use crate::files::{AtomicFile, Blob, Sink};
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const HEADER_BYTES: usize = 1024;
const TOKENS_16: u32 = 20240520;
const TOKENS_32: u32 = 20240801;
const MODEL: u32 = 20240326;

fn magic(start: &[u8]) -> Option<u32> {
    start.first_chunk().copied().map(u32::from_le_bytes)
}

pub(crate) fn starts_token_file(start: &[u8]) -> bool {
    matches!(magic(start), Some(TOKENS_16 | TOKENS_32))
}

pub(crate) fn is_token_file(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && starts_token_file(&start)
}

/// Zero past the end of a short file.
fn read_header(file: &mut dyn Read) -> Result<[u32; 256]> {
    let mut bytes = Vec::new();
    file.take(HEADER_BYTES as u64).read_to_end(&mut bytes).map_err(|cause| error!(Io, "cannot read it: {cause}"))?;
    bytes.resize(HEADER_BYTES, 0);
    Ok(bytemuck::pod_read_unaligned(&bytes))
}

fn header(fields: &[u32]) -> [u8; HEADER_BYTES] {
    let mut header = [0; 256];
    header[..fields.len()].copy_from_slice(fields);
    bytemuck::cast(header)
}

fn check_length(len: u64, expected: u64) -> Result<()> {
    let how = if len < expected { "truncated" } else { "too long" };
    ensure!(len == expected, Input, "it is {how}: its header calls for {expected} bytes, and it has {len}");
    Ok(())
}

/// The bytes of header, and of each token. A file with no header is nanoGPT's: bare 16-bit ids.
pub(crate) fn token_layout(file: &mut dyn Read, len: u64) -> Result<(usize, usize)> {
    let header = read_header(file)?;
    let token_bytes = match (header[0], header[1]) {
        (TOKENS_16, 1) => 2,
        (TOKENS_32, 7) => 4,
        (TOKENS_16 | TOKENS_32, version) => {
            return Err(error!(Input, "version {version} of llm.c's token format is not supported"));
        }
        (MODEL..=20240328, _) => return Err(error!(Input, "it is an llm.c model, state or tokenizer, not tokens")),
        (start, _) if start & 0xff_ffff == 0x08_8b1f => {
            return Err(error!(Input, "a token file cannot be read gzipped; unpack it first"));
        }
        _ => {
            ensure!(
                len.is_multiple_of(2),
                Input,
                "it has no llm.c header, and its {len} bytes are not whole 16-bit tokens"
            );
            return Ok((0, 2));
        }
    };
    check_length(len, HEADER_BYTES as u64 + token_bytes as u64 * u64::from(header[2]))?;
    Ok((HEADER_BYTES, token_bytes))
}

/// Writes `count` tokens, 16 bits each if `vocabulary` allows.
pub(crate) fn write_tokens(
    path: &Path,
    tokens: impl Iterator<Item = u32>,
    count: u64,
    vocabulary: usize,
) -> Result<()> {
    ensure!(count < 1 << 31, Input, "{count} tokens are more than one llm.c file holds; tokenise the data in parts");
    let (magic, version, token_bytes) = if vocabulary <= 1 << 16 { (TOKENS_16, 1, 2) } else { (TOKENS_32, 7, 4) };
    let (mut file, mut block) = (AtomicFile::create(path)?, header(&[magic, version, count as u32]).to_vec());
    for token in tokens {
        block.extend_from_slice(&token.to_le_bytes()[..token_bytes]);
        if block.len() >= 1 << 20 {
            file.write(&block)?;
            block.clear();
        }
    }
    file.write(&block)?;
    file.commit()
}

/// Hugging Face's names and the lengths of the tensors, in the file's order: by kind, then by layer.
/// Matrices are [out, in], and the token table has `padded` rows.
pub(crate) fn tensor_order(config: &Config, padded: usize) -> Vec<(String, u64)> {
    let c = config.width as u64;
    let mut order = vec![
        ("transformer.wte.weight".to_owned(), padded as u64 * c),
        ("transformer.wpe.weight".to_owned(), config.context as u64 * c),
    ];
    let layers = [
        ("ln_1", c, 1),
        ("attn.c_attn", 3 * c, c),
        ("attn.c_proj", c, c),
        ("ln_2", c, 1),
        ("mlp.c_fc", 4 * c, c),
        ("mlp.c_proj", c, 4 * c),
    ];
    for (name, outputs, inputs) in layers {
        for (kind, len) in [("weight", outputs * inputs), ("bias", outputs)] {
            order.extend((0..config.layers).map(|layer| (format!("transformer.h.{layer}.{name}.{kind}"), len)));
        }
    }
    order.extend(["weight", "bias"].map(|kind| (format!("transformer.ln_f.{kind}"), c)));
    order
}

/// The start of an f32 model file, and the rows that its token table is padded to.
pub(crate) fn model_header(config: &Config) -> Result<([u8; HEADER_BYTES], usize)> {
    let Config { vocabulary, context, layers, heads, width, init_deviation, .. } = *config;
    ensure!(
        config.clone().ending_with(None)
            == Config { init_deviation, ..Config::gpt2(vocabulary, context, layers, heads, width) },
        Input,
        "llm.c's format holds only GPT-2's own settings (tanh GELU, an MLP of four times the width, a tied head, epsilon 1e-5, the usual attention scale); use --format hf"
    );
    let padded = vocabulary.next_multiple_of(128);
    let sizes = [context, vocabulary, layers, heads, width, padded].map(|size| size as u32);
    Ok((header(&[&[MODEL, 3][..], &sizes].concat()), padded))
}

pub(crate) struct ModelFile {
    pub config: Config,
    path: PathBuf,
    file: Blob,
    number: Number,
    offsets: HashMap<String, u64>,
}

impl ModelFile {
    pub fn new(path: &Path, file: Blob) -> Result<Self> {
        let (header, len) = (read_header(&mut file.reader().or_cannot("read", path)?)?, file.len());
        ensure!(
            header[0] == MODEL,
            Input,
            "it is neither an llm.c model nor a .safetensors file; give --model the model's folder"
        );
        let number = match header[1] {
            3 => Number::F32,
            5 => Number::Bf16,
            version => {
                return Err(error!(
                    Input,
                    "version {version} of llm.c's model format is not supported, only 3 (f32) and 5 (bf16)"
                ));
            }
        };
        let [context, vocabulary, layers, heads, width, padded] = std::array::from_fn(|i| header[2 + i] as usize);
        let config =
            Config::gpt2(vocabulary, context, layers, heads, width).ending_with((vocabulary == 50257).then_some(50256));
        config.check()?;
        ensure!(padded >= vocabulary, Input, "its padded vocabulary, {padded}, is below its vocabulary, {vocabulary}");
        let (mut offsets, mut end) = (HashMap::new(), HEADER_BYTES as u64);
        for (name, values) in tensor_order(&config, padded) {
            offsets.insert(name, end);
            end = end.saturating_add(number.bytes_of(values));
        }
        check_length(len, end)?;
        Ok(Self { config, path: path.to_owned(), file, number, offsets })
    }

    /// Fills `to` with a tensor's values from index `first` on.
    pub fn read(&self, name: &str, first: usize, to: &mut [f32]) -> Result<()> {
        let offset = self.offsets[name] + self.number.bytes_of(first as u64);
        read_numbers(&self.file, offset, self.number, to).or_cannot("read", &self.path)
    }
}
