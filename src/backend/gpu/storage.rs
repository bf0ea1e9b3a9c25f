//! Where tensors lie in buffers.
//!
//! The tensors of a group lie end to end in shared buffers, so that one dispatch can cover several: the optimiser takes a
//! model in a few. A parameter that exceeds a binding is cut into shards of whole rows; an activation never is.

use super::queue::{BINDING_ALIGNMENT, Binding, Buffer, Queue};
use crate::Result;
use crate::backend::tensor::Storage;
use crate::backend::{Number, Shape, Tensor};
use crate::error::ensure;
use indicatif::HumanBytes;
use std::ops::Range;
use std::sync::Arc;
use tilegrad_native::{Kernel, internal as native};

/// These keep every kernel's loops short: a software GPU silently ends long ones.
const MAX_ROWS: usize = 1 << 18;
const MAX_COLS: usize = 1 << 20;

pub(crate) struct Shard {
    buffer: Arc<Buffer>,
    /// In values, and a multiple of four. The values up to the next shard's start are zero.
    at: usize,
    rows: Range<usize>,
}

/// A block of a matrix within one buffer.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub buffer: &'a Buffer,
    pub number: Number,
    /// In values, as `stride` is.
    pub at: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl<'a> View<'a> {
    /// A buffer of f32 values, as one row.
    pub fn of(buffer: &'a Buffer) -> Self {
        let cols = buffer.whole().words;
        Self { buffer, number: Number::F32, at: 0, rows: 1, cols, stride: cols }
    }

    /// The first values of one row, as a matrix.
    pub fn reshaped(self, rows: usize, cols: usize) -> Self {
        assert!(self.rows == 1 && rows * cols <= self.cols, "kernels are compiled without bounds checks");
        Self { rows, cols, stride: cols, ..self }
    }

    pub fn bytes(self) -> u64 {
        self.number.bytes_of(self.len() as u64)
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols, "kernels are compiled without bounds checks");
        Self { at: self.at + rows.start * self.stride + cols.start, rows: rows.len(), cols: cols.len(), ..self }
    }

    pub fn len(self) -> usize {
        self.rows * self.cols
    }

    pub fn is_aligned(self) -> bool {
        self.at.is_multiple_of(4) && (self.stride.is_multiple_of(4) || self.rows == 1)
    }
}

impl Tensor {
    /// Each shard, with the number of its first row.
    pub(super) fn shards(&self) -> impl Iterator<Item = (usize, View<'_>)> + Clone {
        let Storage::Gpu(shards) = &self.storage else { unreachable!("a tensor of another device") };
        shards.iter().map(|Shard { buffer, at, rows }| {
            (
                rows.start,
                View {
                    buffer,
                    number: self.number,
                    at: *at,
                    rows: (rows.start..rows.end.min(self.rows())).len(),
                    cols: self.cols(),
                    stride: self.cols(),
                },
            )
        })
    }

    /// A tensor of one shard: an activation, or a vector.
    pub(super) fn whole(&self) -> View<'_> {
        self.shards()
            .next()
            .map(|(_, view)| view)
            .filter(|view| view.rows == self.rows())
            .expect("only matrices of a group are cut")
    }

    /// An activation's own part of its buffer.
    pub(super) fn binding(&self) -> Binding {
        let Storage::Gpu(shards) = &self.storage else { unreachable!("a tensor of another device") };
        let [Shard { buffer, at, rows }] = &shards[..] else { unreachable!("an activation is never cut") };
        buffer.part(*at..at + padded(rows.len() * self.cols()))
    }
}

fn padded(values: usize) -> usize {
    values.max(1).next_multiple_of(4)
}

pub(super) fn check(queue: &Queue, (rows, cols): Shape, is_parameter: bool) -> Result<()> {
    ensure!(cols <= MAX_COLS, Memory, "a row of {cols} values is more than the {MAX_COLS} that the GPU kernels take");
    let (bytes, limit) =
        (4 * if is_parameter { 4 } else { rows as u64 } * cols as u64, 4 * queue.limits.binding_words as u64);
    ensure!(
        bytes <= limit,
        Memory,
        "one tensor needs {}, and this GPU binds at most {}",
        HumanBytes(bytes),
        HumanBytes(limit)
    );
    ensure!(
        is_parameter || rows <= MAX_ROWS,
        Memory,
        "a batch of {rows} tokens is more than the {MAX_ROWS} that the GPU kernels take"
    );
    Ok(())
}

pub(super) fn allocate(queue: &Queue, shapes: &[Shape], number: Number, are_parameters: bool) -> Result<Vec<Tensor>> {
    let (room, alignment) = (queue.limits.shard_words, if are_parameters { 4 } else { BINDING_ALIGNMENT });
    // The values in each buffer, and the one that is being filled with matrices, and with vectors.
    let (mut sizes, mut open) = (Vec::<usize>::new(), [None; 2]);
    let mut place = |(rows, cols): Shape| {
        // Cuts fall on multiples of four rows, which keeps vec4 loads aligned on either side.
        let step = if rows * cols <= room || !are_parameters { rows.max(1) } else { (room / cols / 4).max(1) * 4 };
        let shard = |first: usize| {
            let (rows, open) = (first..rows.min(first + step), &mut open[usize::from(are_parameters && rows == 1)]);
            let words = padded(rows.len() * cols);
            let fits = |&index: &usize| sizes[index].next_multiple_of(alignment) + words <= room;
            let index = open.filter(fits).unwrap_or_else(|| {
                sizes.push(0);
                *open.insert(sizes.len() - 1)
            });
            sizes[index] = sizes[index].next_multiple_of(alignment) + words;
            (index, sizes[index] - words, rows)
        };
        (0..rows.max(1)).step_by(step).map(shard).collect::<Vec<_>>()
    };
    let places: Vec<_> = shapes.iter().map(|&shape| place(shape)).collect();
    let buffers =
        sizes.iter().map(|&words| queue.buffer(words_of(number, words)).map(Arc::new)).collect::<Result<Vec<_>>>()?;
    let shard = |(index, at, rows): (usize, _, _)| Shard { buffer: buffers[index].clone(), at, rows };
    let tensor = |(&shape, places): (&Shape, Vec<_>)| {
        Tensor::new(shape, number, Storage::Gpu(places.into_iter().map(shard).collect()))
    };
    Ok(shapes.iter().zip(places).map(tensor).collect())
}

/// The parts of `len` values from row `first_row` on: where each lies on the host, and on the device.
fn parts(tensor: &Tensor, first_row: usize, len: usize) -> impl Iterator<Item = (Range<usize>, &Buffer, usize)> {
    let start = first_row * tensor.cols();
    assert!(start + len <= tensor.len());
    tensor.shards().filter_map(move |(row, view)| {
        let (from, to) = (start.max(row * view.cols), (start + len).min(row * view.cols + view.len()));
        (from < to).then(|| (from - start..to - start, view.buffer, view.at + from - row * view.cols))
    })
}

/// The words that `count` values take. A block is padded to whole words.
fn words_of(number: Number, count: usize) -> usize {
    match number.is_blocked() {
        true => count / number.block_len() * number.block_bytes().div_ceil(4),
        false => count * number.block_bytes() / 4,
    }
}

/// Where GGUF's bytes lie in a padded block. The padding is beside the scale, which keeps the other fields aligned.
fn within_padding(number: Number) -> Range<usize> {
    let first = if number == Number::Q6K { 0 } else { number.block_bytes().wrapping_neg() % 4 };
    first..first + number.block_bytes()
}

fn bytes_of(number: Number, values: &Range<usize>) -> Range<usize> {
    number.bytes_of(values.start as u64) as usize..number.bytes_of(values.end as u64) as usize
}

pub(super) fn write(queue: &Queue, to: &Tensor, first_row: usize, values: &[f32]) -> Result<()> {
    if to.number != Number::F32 {
        let mut bytes = vec![0; to.number.bytes_of(values.len() as u64) as usize];
        native::encode(Kernel::best(), to.number, &mut bytes, values)?;
        return write_encoded(queue, to, first_row, &bytes);
    }
    parts(to, first_row, values.len())
        .try_for_each(|(part, buffer, at)| queue.write(buffer, at, bytemuck::cast_slice(&values[part])))
}

pub(super) fn write_encoded(queue: &Queue, to: &Tensor, first_row: usize, bytes: &[u8]) -> Result<()> {
    let number = to.number;
    parts(to, first_row, bytes.len() / number.block_bytes() * number.block_len()).try_for_each(|(part, buffer, at)| {
        let (bytes, mut words) = (&bytes[bytes_of(number, &part)], vec![0; words_of(number, part.len())]);
        let padded: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        if padded.len() == bytes.len() {
            padded.copy_from_slice(bytes);
        } else {
            let blocks = padded.chunks_mut(4 * words_of(number, number.block_len()));
            blocks
                .zip(bytes.chunks(number.block_bytes()))
                .for_each(|(to, block)| to[within_padding(number)].copy_from_slice(block));
        }
        queue.write(buffer, words_of(number, at), &words)
    })
}

pub(super) async fn read(queue: &Queue, to: &mut [f32], from: &Tensor, first_row: usize) -> Result<()> {
    if from.number != Number::F32 {
        let mut bytes = vec![0; from.number.bytes_of(to.len() as u64) as usize];
        read_encoded(queue, &mut bytes, from, first_row).await?;
        return Ok(native::decode_bytes(Kernel::best(), from.number, to, &bytes)?);
    }
    for (part, buffer, at) in parts(from, first_row, to.len()) {
        queue.read(bytemuck::cast_slice_mut(&mut to[part]), buffer, at).await?;
    }
    Ok(())
}

pub(super) async fn read_encoded(queue: &Queue, to: &mut [u8], from: &Tensor, first_row: usize) -> Result<()> {
    let number = from.number;
    for (part, buffer, at) in parts(from, first_row, to.len() / number.block_bytes() * number.block_len()) {
        let (to, mut words) = (&mut to[bytes_of(number, &part)], vec![0u32; words_of(number, part.len())]);
        queue.read(bytemuck::cast_slice_mut(&mut words), buffer, words_of(number, at)).await?;
        let padded: &[u8] = bytemuck::cast_slice(&words);
        if padded.len() == to.len() {
            to.copy_from_slice(padded);
        } else {
            let blocks = padded.chunks(4 * words_of(number, number.block_len()));
            to.chunks_mut(number.block_bytes())
                .zip(blocks)
                .for_each(|(to, block)| to.copy_from_slice(&block[within_padding(number)]));
        }
    }
    Ok(())
}

/// Shards of N tensors each that lie end to end in all N, with a tag that they share.
pub(super) struct Run<'a, const N: usize> {
    pub starts: [View<'a>; N],
    /// A multiple of four.
    pub words: usize,
    pub tag: bool,
}

/// Joins the shards of equally shaped tensors into as few runs as their places allow.
pub(super) fn runs<'a, const N: usize>(tensors: impl Iterator<Item = ([&'a Tensor; N], bool)>) -> Vec<Run<'a, N>> {
    let mut runs = Vec::<Run<N>>::new();
    for (tensors, tag) in tensors {
        let mut shards = tensors.map(Tensor::shards);
        for _ in tensors[0].shards() {
            let starts = shards.each_mut().map(|shards| shards.next().expect("equal shapes are cut alike").1);
            let words = starts[0].len().next_multiple_of(4);
            let continues =
                |run: &&mut Run<N>| {
                    run.tag == tag
                        && run.starts.iter().zip(&starts).all(|(run_start, view)| {
                            run_start.buffer == view.buffer && run_start.at + run.words == view.at
                        })
                };
            match runs.iter_mut().rev().find(continues) {
                Some(run) => run.words += words,
                None => runs.push(Run { starts, words, tag }),
            }
        }
    }
    runs
}
