//! Runs a model on one growing sequence, with its keys and values cached.

use crate::backend::{Form, Memory, Output, Product, Tensor};
use crate::data::Batch;
use crate::model::{Architecture, Capacity, Network, Purpose};
use crate::{Model, Result};

/// Tokens of a prompt that go through the network together.
const PROMPT_CHUNK: usize = 128;

pub(crate) struct Decoder {
    network: Box<dyn Network>,
    batch: Batch,
    /// [1, V], for the last token.
    pub logits: Tensor,
    /// Positions that the cache has room for, and that it holds.
    pub capacity: usize,
    pub cached: usize,
}

impl Decoder {
    /// With room for `positions`, or the model's whole context if that is less.
    pub fn new(memory: &mut Memory, architecture: &Architecture, positions: usize) -> Result<Self> {
        let positions = positions.min(architecture.config.context);
        let capacity = Capacity { rows: positions.min(PROMPT_CHUNK), positions, purpose: Purpose::Generate };
        Ok(Self {
            network: architecture.network(memory, capacity)?,
            batch: Batch::default(),
            logits: memory.tensor(1, architecture.config.vocabulary)?,
            capacity: positions,
            cached: 0,
        })
    }

    /// Appends `tokens`, which must fit, and enqueues the logits of the token after them.
    pub fn feed(&mut self, model: &Model, tokens: &[u32]) -> Result<()> {
        let (backend, head, end) =
            (model.backend(), &model.weights[model.architecture.head], self.cached + tokens.len());
        backend.enqueue(&mut || {
            for chunk in tokens.chunks(PROMPT_CHUNK) {
                self.batch.clear(PROMPT_CHUNK);
                self.batch.begin_sequence(0, self.cached);
                for &token in chunk {
                    self.cached += 1;
                    // Only the last row reaches the head. Its target is what we are about to find out.
                    self.batch.push(token, (self.cached == end).then_some((0, 0.0)));
                }
                let hidden = self.network.forward(model.compute(), &self.batch)?;
                if self.cached == end {
                    backend.matmul(Output::overwrite(&mut self.logits), Product::new(Form::Forward, hidden, head))?;
                }
            }
            Ok(())
        })
    }
}
