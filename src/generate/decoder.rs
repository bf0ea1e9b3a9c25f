//! Runs a model on growing sequences, each with its keys and values in its own rows of one cache. Blocks with a
//! window have a smaller cache, in which a sequence's rows are a ring.
//!
//! Prompts and drawn tokens never share a pass, and each kind sums in an order of its own that no other row can change.
//! So a sequence's logits have the same bits alone as among others, and however its prompt was cut up.

use crate::backend::{Form, Memory, Output, Product, Tensor};
use crate::data::Batch;
use crate::error::ensure;
use crate::model::{Architecture, CACHED_AT_ONCE, Capacity, Network, Purpose};
use crate::{Model, Result};
use std::ops::Range;
use tilegrad_native::{Kernel, internal::cap_logits};

/// Tokens of prompts that go through the network together.
const PROMPT_ROWS: usize = CACHED_AT_ONCE;
/// Less than this is taken to fit, which saves asking the system.
const SMALL_BYTES: u64 = 64 << 20;

/// What a decoder is planned for.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub sequences: usize,
    /// In the longest of them. It is at most the model's context.
    pub positions: usize,
    /// Tokens in all of them together.
    pub cache_rows: usize,
    /// The same, in blocks with a window.
    pub ring_rows: usize,
}

/// A sequence's rows in the cache, and in that of blocks with a window.
#[derive(Clone)]
pub(crate) struct Place {
    pub rows: Range<usize>,
    pub ring: Range<usize>,
}

/// The rows of a ring that a sequence of so many `positions` takes.
pub(super) fn ring_rows(architecture: &Architecture, positions: usize) -> usize {
    architecture.window().map_or(0, |window| window.ring().min(positions))
}

impl Room {
    /// For `positions`, or the model's whole context if that is less.
    pub fn for_one(architecture: &Architecture, positions: usize) -> Self {
        Self::for_alike(architecture, 1, positions.min(architecture.config.context))
    }

    /// For sequences that may all be as long.
    pub fn for_alike(architecture: &Architecture, sequences: usize, positions: usize) -> Self {
        let [cache_rows, ring_rows] =
            [positions, ring_rows(architecture, positions)].map(|rows| rows.saturating_mul(sequences));
        Self { sequences, positions, cache_rows, ring_rows }
    }

    /// Of one of those.
    pub fn place(self, index: usize) -> Place {
        let [rows, ring] = [self.cache_rows, self.ring_rows]
            .map(|all| all / self.sequences)
            .map(|each| index * each..(index + 1) * each);
        Place { rows, ring }
    }

    /// Fails if the device cannot hold so large a cache.
    pub fn bytes(self, model: &Model) -> Result<u64> {
        Memory::measure(model.backend(), |memory| Decoder::new(memory, &model.architecture, self))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    /// Many tokens of each sequence.
    Prompts,
    /// The last one that each has drawn.
    Drawn,
}

pub(crate) struct Decoder {
    pub room: Room,
    network: Box<dyn Network>,
    batch: Batch,
    /// [sequences that asked, V], on the device and on the host.
    logits: Tensor,
    values: Vec<f32>,
}

impl Decoder {
    pub fn new(memory: &mut Memory, architecture: &Architecture, room: Room) -> Result<Self> {
        let purpose = Purpose::Generate { cache_rows: room.cache_rows, ring_rows: room.ring_rows };
        let capacity = Capacity { rows: Self::rows(room), positions: room.positions, purpose };
        Ok(Self {
            room,
            network: architecture.network(memory, capacity)?,
            batch: Batch::default(),
            logits: memory.tensor(room.sequences, architecture.config.vocabulary)?,
            values: Vec::new(),
        })
    }

    /// As `new`, with a clear error if it would not fit.
    pub fn allocate(model: &Model, room: Room) -> Result<Self> {
        let bytes = room.bytes(model)?;
        ensure!(
            bytes < SMALL_BYTES || model.device.free_memory().is_none_or(|free| bytes <= free),
            Memory,
            "the keys and values of so many tokens need {}, more than is free; lower --max-tokens",
            indicatif::HumanBytes(bytes)
        );
        Self::new(&mut Memory::allocating(model.backend()), &model.architecture, room)
    }

    fn rows(room: Room) -> usize {
        room.cache_rows.min(PROMPT_ROWS).max(room.sequences)
    }

    /// Starts to gather a pass.
    pub fn begin(&mut self, pass: Pass) {
        self.batch.clear(Self::rows(self.room));
        self.batch.planned_rows = Some(if pass == Pass::Prompts { PROMPT_ROWS } else { 1 });
    }

    /// Adds as many of `tokens` as the pass has room for, after so many `cached` ones, and returns their number. If that is
    /// all of them, the sequence gets a row of logits.
    pub fn add(&mut self, place: &Place, cached: usize, tokens: &[u32]) -> usize {
        let count = tokens.len().min(Self::rows(self.room) - self.batch.rows());
        if count > 0 {
            self.batch.continue_sequence([place.rows.start, place.ring.start], cached);
        }
        for (index, &token) in tokens[..count].iter().enumerate() {
            // Only the last row reaches the head. Its target is what we are about to find out.
            self.batch.push(token, (index + 1 == tokens.len()).then_some((0, 0.0)));
        }
        count
    }

    /// Enqueues the pass.
    pub fn run(&mut self, model: &Model) -> Result<()> {
        let (backend, head) = (model.backend(), &model.weights[model.architecture.head]);
        backend.enqueue(&mut || {
            let hidden = self.network.forward(model.compute(), &self.batch)?;
            let product = Product { planned_rows: Some(1), ..Product::new(Form::Forward, hidden, head) };
            match self.logits.with_rows(hidden.rows()) {
                logits if logits.rows() == 0 => Ok(()),
                logits => backend.matmul(Output::overwrite(logits), product),
            }
        })
    }

    /// Waits for the last pass's logits, in the order in which the sequences were added.
    pub async fn logits(&mut self, model: &Model) -> Result<&mut [f32]> {
        self.values.resize(self.logits.len(), 0.0);
        model.backend().read(&mut self.values, &self.logits, 0).await?;
        model.config().logit_cap().inspect(|&cap| cap_logits(Kernel::best(), &mut self.values, cap));
        Ok(&mut self.values)
    }

    /// Gives a sequence the keys and values of another's first `count` tokens, as far as that still has them.
    pub fn copy_cached(&mut self, model: &Model, [to, from]: [&Place; 2], count: usize) -> Result<()> {
        self.network.caches().iter_mut().enumerate().try_for_each(|(layer, cache)| {
            let [to, from] = [to, from].map(|place| place.in_layer(model, layer));
            model.backend().copy_rows(cache, to.start, from.start..from.end.min(from.start + count))
        })
    }

    /// Takes over the first `count` tokens of a smaller decoder's one sequence.
    pub fn inherit(&mut self, model: &Model, mut smaller: Self, count: usize) -> Result<()> {
        for (cache, old) in self.network.caches().iter_mut().zip(smaller.network.caches()) {
            let (all, rows) = (cache.rows(), count.min(old.rows()));
            model.backend().copy(cache.with_rows(rows), old.with_rows(rows))?;
            cache.with_rows(all);
        }
        Ok(())
    }
}

impl Place {
    fn in_layer(&self, model: &Model, layer: usize) -> &Range<usize> {
        if model.config().window_of(layer).is_some() { &self.ring } else { &self.rows }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, ModelOptions, Precision, WeightType, block_on};

    /// The logits of the last of some texts: after its prompt, which goes in `part` at a time, and after two more tokens.
    fn last_logits(model: &Model, prompts: &[usize], part: usize) -> Vec<Vec<f32>> {
        let (vocabulary, sequences) = (model.config().vocabulary, prompts.len());
        let text =
            |len: usize| Vec::from_iter((0..len as u64 + 2).map(|at| (crate::mix(&[len as u64, at]) % 256) as u32));
        let room = Room::for_alike(&model.architecture, sequences, 150);
        let decoder = &mut Decoder::allocate(model, room).unwrap();
        let mut found = Vec::new();
        let mut run = |decoder: &mut Decoder| {
            decoder.run(model).unwrap();
            let logits = block_on(decoder.logits(model)).unwrap();
            found.push(logits[logits.len() - vocabulary..].to_vec());
        };
        let last = prompts[sequences - 1];
        for first in (0..last).step_by(part) {
            decoder.begin(Pass::Prompts);
            for (index, &len) in prompts.iter().enumerate().filter(|&(index, _)| first == 0 || index + 1 == sequences) {
                let end = if index + 1 == sequences { len.min(first + part) } else { len };
                assert_eq!(decoder.add(&room.place(index), first, &text(len)[first..end]), end - first);
            }
            run(decoder);
        }
        for step in 0..2 {
            decoder.begin(Pass::Drawn);
            for (index, &len) in prompts.iter().enumerate() {
                decoder.add(&room.place(index), len + step, &[text(len)[len + step]]);
            }
            run(decoder);
        }
        found.split_off(found.len() - 3)
    }

    fn check_same_bits(device: &Device, precision: Precision, types: &[WeightType]) {
        for &weights in types {
            let shape = ModelOptions {
                layers: Some(2),
                width: Some(64),
                context: Some(150),
                weights,
                precision,
                ..Default::default()
            };
            let found = crate::model::load::FoundModel::find("tiny", &shape).unwrap();
            for model in [found.build(device).unwrap(), found.frozen().build(device).unwrap()] {
                let alone = last_logits(&model, &[131], 131);
                for (prompts, part) in [(&[131][..], 65), (&[3, 131], 50), (&[1, 20, 7, 2, 9, 30, 131], 130)] {
                    assert!(last_logits(&model, prompts, part) == alone, "{weights:?}, {prompts:?} by {part}");
                }
            }
        }
    }

    #[test]
    fn logits_have_the_same_bits_alone_as_among_others() {
        let (device, types) =
            (Device::cpu().unwrap(), [WeightType::F32, WeightType::Bf16, WeightType::Q8, WeightType::Q4]);
        check_same_bits(&device, Precision::F32, &types);
        check_same_bits(&device, Precision::Int8, &types[1..]);
    }

    #[cfg(feature = "gpu")]
    #[test]
    #[ignore = "needs a GPU; a software one will do"]
    fn so_they_have_on_a_gpu() {
        // Within the tiny limits, even these products are split along k.
        for limits in ["default", "tiny"] {
            let (kind, gpu_limits) = (crate::DeviceKind::Gpu, Some(limits.into()));
            let device = block_on(Device::open(&crate::DeviceOptions { kind, gpu_limits, ..Default::default() }));
            check_same_bits(&device.unwrap(), Precision::F32, &[WeightType::F32]);
        }
    }
}
