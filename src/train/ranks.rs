//! Training as one of several processes: each takes its share of a batch, and the gradients are summed.

use super::trainer::Stop;
use crate::Result;
use crate::backend::{Backend, Tensor};
use crate::error::{ensure, error};
use crate::model::parameters::{GradientSink, Gradients};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// Values in a bucket: enough to hide a message's latency, and few enough to start early.
const BUCKET: usize = 4 << 20;

/// The other processes. Every rank makes the same calls in the same order.
pub(crate) trait Peers: Send + Sync {
    fn rank(&self) -> usize;
    fn count(&self) -> usize;
    /// Every rank's text, in order of rank.
    fn gather(&self, text: String) -> Result<Vec<String>>;
    /// Starts summing over all ranks, and returns at once.
    fn start_sum(&self, values: Vec<f32>) -> Result<()>;
    /// Waits for the oldest sum.
    fn finish_sum(&self) -> Result<Vec<f32>>;
}

/// This process's place among the ranks. The default is to be alone.
#[derive(Clone, Default)]
pub(crate) struct Ranks(pub Option<Arc<dyn Peers>>);

impl Ranks {
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |peers| peers.rank())
    }

    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(1, |peers| peers.count())
    }

    /// Whether this rank reports and writes.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// Every rank's value, in order of rank.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some(peers) = &self.0 else { return Ok(vec![own]) };
        let read = |text: &String| serde_json::from_str(text).map_err(|_| error!(Device, "the ranks are out of step"));
        peers.gather(serde_json::json!(own).to_string())?.iter().map(read).collect()
    }

    /// The leading rank's value, for all.
    pub fn leaders<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        Ok(if self.0.is_none() { own } else { self.gather(own)?.swap_remove(0) })
    }

    /// Fails, on every rank, unless all have the same value in each field.
    pub fn agree(&self, fields: Value) -> Result<()> {
        let all = self.gather(fields)?;
        for (rank, other) in all.iter().enumerate() {
            let differing = all[0].as_object().into_iter().flatten().find(|(name, value)| other[name] != **value);
            if let Some((name, value)) = differing {
                return Err(error!(
                    Input,
                    "ranks 0 and {rank} disagree on `{name}`: {value} against {}; give every rank the same files and flags",
                    other[name]
                ));
            }
        }
        Ok(())
    }
}

/// One step's gradients on their way through the ranks.
pub(super) struct Exchange {
    peers: Arc<dyn Peers>,
    /// Why this rank wants to stop; after a step, why any does.
    pub stopping: Option<Stop>,
    /// Parameters from this one on have been sent.
    sent_from: usize,
    in_flight: VecDeque<Range<usize>>,
    /// In the order in which a step uses them, so that each keeps its size.
    buckets: VecDeque<Vec<f32>>,
}

fn tensors<'a>(gradients: &'a Gradients, parameters: &Range<usize>) -> impl Iterator<Item = &'a Tensor> {
    gradients.tensors[parameters.clone()].iter().flatten()
}

impl Exchange {
    pub fn new(ranks: &Ranks) -> Option<Self> {
        Some(Self {
            peers: ranks.0.clone()?,
            stopping: None,
            sent_from: usize::MAX,
            in_flight: VecDeque::new(),
            buckets: VecDeque::new(),
        })
    }

    /// Replaces every gradient, and each of `numbers`, by its sum over the ranks.
    pub fn finish(&mut self, backend: &dyn Backend, gradients: &mut Gradients, numbers: &mut [f32]) -> Result<()> {
        self.take_from(backend, gradients, 0)?;
        self.peers.start_sum([numbers, &Stop::ALL.map(|why| f32::from(self.stopping == Some(why)))[..]].concat())?;
        for parameters in self.in_flight.drain(..) {
            let (bucket, mut taken) = (self.peers.finish_sum()?, 0);
            for tensor in gradients.tensors[parameters].iter_mut().flatten() {
                backend.write(tensor, 0, &bucket[taken..][..tensor.len()])?;
                taken += tensor.len();
            }
            self.buckets.push_back(bucket);
        }
        self.sent_from = usize::MAX;
        let sums = self.peers.finish_sum()?;
        numbers.copy_from_slice(&sums[..numbers.len()]);
        self.stopping =
            Stop::ALL.into_iter().zip(&sums[numbers.len()..]).find_map(|(why, &ranks)| (ranks > 0.0).then_some(why));
        Ok(())
    }
}

impl GradientSink for Exchange {
    /// Sends what has not been sent, if it fills a bucket.
    fn take_from(&mut self, backend: &dyn Backend, gradients: &Gradients, first: usize) -> Result<()> {
        let parameters = first..self.sent_from.min(gradients.tensors.len());
        let len: usize = tensors(gradients, &parameters).map(Tensor::len).sum();
        if len < BUCKET && first > 0 {
            return Ok(());
        }
        ensure!(i32::try_from(len).is_ok(), Memory, "a layer of {len} values is more than one MPI message holds");
        let (mut bucket, mut filled) = (self.buckets.pop_front().unwrap_or_default(), 0);
        bucket.resize(len, 0.0);
        for tensor in tensors(gradients, &parameters) {
            pollster::block_on(backend.read(&mut bucket[filled..][..tensor.len()], tensor, 0))?;
            filled += tensor.len();
        }
        self.sent_from = first;
        self.in_flight.push_back(parameters);
        self.peers.start_sum(bucket)
    }
}
