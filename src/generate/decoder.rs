//! Runs a model on one growing sequence, with its keys and values cached.

use crate::backend::{Form, Ids, Memory, Output, Product, Tensor};
use crate::model::Architecture;
use crate::model::network::{Context, Network, Purpose};
use crate::{Model, Result};

/// Tokens of a prompt that go through the network together.
const PROMPT_CHUNK: usize = 128;

pub(crate) struct Decoder {
    network: Box<dyn Network>,
    low_rank: [Tensor; 2],
    tokens: Ids,
    positions: Ids,
    last_row: Ids,
    /// [1, C] and [1, V], for the last token.
    hidden: Tensor,
    pub logits: Tensor,
    /// Positions that the cache has room for, and that it holds.
    pub capacity: usize,
    pub cached: usize,
}

impl Decoder {
    /// With room for `positions`, or the model's whole context if that is less.
    pub fn new(memory: &mut Memory, architecture: &Architecture, positions: usize) -> Result<Self> {
        let capacity = positions.min(architecture.config.context);
        let chunk = capacity.min(PROMPT_CHUNK);
        let (network, low_rank) = architecture.network(memory, chunk, Purpose::Generate { positions: capacity })?;
        Ok(Self {
            network,
            low_rank,
            tokens: memory.ids(chunk)?,
            positions: memory.ids(chunk)?,
            last_row: memory.ids(1)?,
            hidden: memory.tensor(1, architecture.config.width)?,
            logits: memory.tensor(1, architecture.config.vocabulary)?,
            capacity,
            cached: 0,
        })
    }

    /// Appends `tokens`, which must fit, and enqueues the logits of the token after them.
    pub fn feed(&mut self, model: &Model, tokens: &[u32]) -> Result<()> {
        let backend = model.backend();
        backend.enqueue(&mut || {
            for chunk in tokens.chunks(PROMPT_CHUNK) {
                let (past, len) = (self.cached, chunk.len());
                self.tokens.write(backend, chunk)?;
                self.positions.write(backend, &(past as u32..).take(len).collect::<Vec<_>>())?;
                self.last_row.write(backend, &[len as u32 - 1])?;
                let (tokens, positions, weights) = (&self.tokens, &self.positions, &model.weights);
                self.network.forward(&mut Context {
                    backend,
                    weights,
                    gradients: None,
                    finished: None,
                    low_rank: &mut self.low_rank,
                    tokens,
                    positions,
                    batch: 1,
                    len,
                    past,
                    dropout: None,
                })?;
                self.cached += len;
            }
            backend.embedding(Output::overwrite(&mut self.hidden), self.network.hidden(), &self.last_row)?;
            let head = &model.weights[model.architecture.head];
            backend.matmul(Output::overwrite(&mut self.logits), Product::new(Form::Forward, &self.hidden, head))
        })
    }
}
