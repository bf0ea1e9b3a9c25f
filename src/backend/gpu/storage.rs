//! Where tensors lie in buffers.
//!
//! An activation has a buffer to itself. Parameters lie end to end in shared buffers, so that the optimiser
//! covers a model in a few dispatches, and one that exceeds a binding is cut into shards of whole rows.

use super::queue::{Buffer, Queue};
use crate::Result;
use crate::backend::tensor::Storage;
use crate::backend::{BLOCK, Number, Shape, Tensor};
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

impl View<'_> {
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

    /// An activation's own buffer.
    pub(super) fn buffer(&self) -> &Buffer {
        Some(self.whole()).filter(|view| view.at == 0).expect("an activation starts its buffer").buffer
    }
}

pub(super) fn check(queue: &Queue, (rows, cols): Shape, grouped: bool) -> Result<()> {
    ensure!(cols <= MAX_COLS, Memory, "a row of {cols} values is more than the {MAX_COLS} that the GPU kernels take");
    let (bytes, limit) =
        (4 * if grouped { 4 } else { rows as u64 } * cols as u64, 4 * queue.limits.binding_words as u64);
    ensure!(
        bytes <= limit,
        Memory,
        "one tensor needs {}, and this GPU binds at most {}",
        HumanBytes(bytes),
        HumanBytes(limit)
    );
    ensure!(
        grouped || rows <= MAX_ROWS,
        Memory,
        "a batch of {rows} tokens is more than the {MAX_ROWS} that the GPU kernels take"
    );
    Ok(())
}

pub(super) fn allocate(queue: &Queue, shapes: &[Shape], number: Number, grouped: bool) -> Result<Vec<Tensor>> {
    let room = if grouped { queue.limits.shard_words } else { usize::MAX };
    // The values in each buffer, and the one that is being filled with matrices, and with vectors.
    let (mut sizes, mut open) = (Vec::<usize>::new(), [None; 2]);
    let mut place = |(rows, cols): Shape| {
        // Cuts fall on multiples of four rows, which keeps vec4 loads aligned on either side.
        let step = if rows * cols <= room { rows.max(1) } else { (room / cols / 4).max(1) * 4 };
        let shard = |first: usize| {
            let (rows, open) = (first..rows.min(first + step), &mut open[usize::from(rows == 1)]);
            let words = (rows.len() * cols).next_multiple_of(4);
            let index = open.filter(|&index: &usize| sizes[index] + words <= room).unwrap_or_else(|| {
                sizes.push(0);
                *open.insert(sizes.len() - 1)
            });
            sizes[index] += words;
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

/// The words that `count` values take. A block's scale is widened to a word, which keeps blocks aligned.
fn words_of(number: Number, count: usize) -> usize {
    (number.bytes_of(count as u64) as usize + if number.is_blocked() { 2 * count / BLOCK } else { 0 }) / 4
}

pub(super) fn write(queue: &Queue, to: &Tensor, first_row: usize, values: &[f32]) -> Result<()> {
    let number = to.number;
    parts(to, first_row, values.len()).try_for_each(|(part, buffer, at)| {
        if number == Number::F32 {
            return queue.write(buffer, at, bytemuck::cast_slice(&values[part]));
        }
        let mut bytes = vec![0; number.bytes_of(part.len() as u64) as usize];
        native::encode(Kernel::best(), number, &mut bytes, &values[part])?;
        if number.is_blocked() {
            let widened = |block: &[u8]| {
                [&half::f16::from_le_bytes([block[0], block[1]]).to_f32().to_le_bytes(), &block[2..]].concat()
            };
            bytes = bytes.chunks(number.bytes_of(BLOCK as u64) as usize).flat_map(widened).collect();
        }
        queue.write(buffer, words_of(number, at), &bytemuck::pod_collect_to_vec(&bytes))
    })
}

pub(super) async fn read(queue: &Queue, to: &mut [f32], from: &Tensor, first_row: usize) -> Result<()> {
    let number = from.number;
    for (part, buffer, at) in parts(from, first_row, to.len()) {
        let (to, words) = (&mut to[part.clone()], words_of(number, part.len()));
        queue.read(bytemuck::cast_slice_mut(&mut to[..words]), buffer, words_of(number, at)).await?;
        if number != Number::F32 {
            let mut bytes: Vec<u8> = bytemuck::cast_slice(&to[..words]).to_vec();
            if number.is_blocked() {
                let narrowed = |block: &[f32]| {
                    [&half::f16::from_f32(block[0]).to_le_bytes(), bytemuck::cast_slice(&block[1..])].concat()
                };
                bytes = to[..words].chunks(words_of(number, BLOCK)).flat_map(narrowed).collect();
            }
            native::decode(
                Kernel::best(),
                to,
                native::encoded(&bytemuck::pod_collect_to_vec(&bytes), number, 1, part.len())?,
            )?;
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
