//! Decoding, which reads every weight once for each pass, and so can go no faster than memory.

use super::limits::read_bandwidth;
use super::median;
use crate::error::ensure;
use crate::generate::{Decoder, Pass, Room};
use crate::model::parameters::Layout;
use crate::{Model, Result};

#[derive(serde::Serialize)]
pub(crate) struct GenerateReport {
    pub kernel: String,
    /// Decoded at once.
    pub sequences: usize,
    /// Of them all. It is the model alone, from an empty context: no sampling.
    pub tokens_per_second: f64,
    /// The memory's read rate over the bytes that a token needs.
    pub allowed_tokens_per_second: Option<f64>,
    /// From an empty context to the last token's logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_tokens_per_second: Option<f64>,
}

pub(crate) async fn run(
    model: &Model,
    tokens: usize,
    sequences: usize,
    prompt: Option<usize>,
) -> Result<GenerateReport> {
    let prompt_tokens_per_second = match prompt {
        Some(len) => Some(prompt_rate(model, len).await?),
        None => None,
    };
    let positions = tokens.min(model.config().context);
    let mut decoder = Decoder::allocate(model, Room::for_alike(&model.architecture, sequences, positions))?;
    let ids = super::random_ids(sequences * positions, model.config().vocabulary, 1);
    let (mut rates, mut bandwidths) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let start = std::time::Instant::now();
        for position in 0..positions {
            decoder.begin(Pass::Drawn);
            for first in (0..ids.len()).step_by(positions) {
                decoder.add(&decoder.room.place(first / positions), position, &[ids[first + position]]);
            }
            decoder.run(model)?;
            decoder.logits(model).await?;
        }
        rates.push(ids.len() as f64 / start.elapsed().as_secs_f64());
        bandwidths.extend(read_bandwidth(model.device()));
    }
    // Of the tables, only the head is read whole.
    let others =
        model.parameters().iter().zip(&model.weights.0).filter(|(parameter, _)| parameter.layout != Layout::Table);
    let bytes = model.weights[model.architecture.head].bytes() + others.map(|(_, tensor)| tensor.bytes()).sum::<u64>();
    let allowed_tokens_per_second =
        (!bandwidths.is_empty()).then(|| median(bandwidths) * 1e9 * sequences as f64 / bytes as f64);
    Ok(GenerateReport {
        kernel: model.device().kernel().to_owned(),
        sequences,
        tokens_per_second: median(rates),
        allowed_tokens_per_second,
        prompt_tokens_per_second,
    })
}

async fn prompt_rate(model: &Model, len: usize) -> Result<f64> {
    let context = model.config().context;
    ensure!(len <= context, Usage, "--prompt-tokens must be at most {context}, the model's context");
    let mut decoder = Decoder::allocate(model, Room::for_one(&model.architecture, len))?;
    let (ids, mut rates) = (super::random_ids(len, model.config().vocabulary, 1), Vec::new());
    for _ in 0..3 {
        let (start, mut done) = (std::time::Instant::now(), 0);
        while done < len {
            decoder.begin(Pass::Prompts);
            done += decoder.add(&decoder.room.place(0), done, &ids[done..]);
            decoder.run(model)?;
        }
        decoder.logits(model).await?;
        rates.push(len as f64 / start.elapsed().as_secs_f64());
    }
    Ok(median(rates))
}
