//! Decoding, which reads every weight once for each token, and so can go no faster than memory.

use super::limits::read_bandwidth;
use super::median;
use crate::backend::Memory;
use crate::generate::Decoder;
use crate::model::parameters::Layout;
use crate::{Model, Result};

#[derive(serde::Serialize)]
pub(crate) struct GenerateReport {
    pub kernel: String,
    /// The model alone, from an empty context: no sampling.
    pub tokens_per_second: f64,
    /// The memory's read rate over the bytes that a token needs.
    pub allowed_tokens_per_second: Option<f64>,
}

pub(crate) async fn run(model: &Model, tokens: usize) -> Result<GenerateReport> {
    let mut decoder = Decoder::new(&mut Memory::allocating(model.backend()), &model.architecture, tokens)?;
    let (mut logits, mut rates, mut bandwidths) = (vec![0.0; model.config().vocabulary], Vec::new(), Vec::new());
    for _ in 0..3 {
        decoder.cached = 0;
        let start = std::time::Instant::now();
        for token in super::random_ids(decoder.capacity, logits.len(), 1) {
            decoder.feed(model, &[token])?;
            model.backend().read(&mut logits, &decoder.logits, 0).await?;
        }
        rates.push(decoder.capacity as f64 / start.elapsed().as_secs_f64());
        bandwidths.extend(read_bandwidth(model.device()));
    }
    // Of the tables, only the head is read whole.
    let others =
        model.parameters().iter().zip(&model.weights.0).filter(|(parameter, _)| parameter.layout != Layout::Table);
    let bytes = model.weights[model.architecture.head].bytes() + others.map(|(_, tensor)| tensor.bytes()).sum::<u64>();
    let allowed_tokens_per_second = (!bandwidths.is_empty()).then(|| median(bandwidths) * 1e9 / bytes as f64);
    Ok(GenerateReport {
        kernel: model.device().kernel().to_owned(),
        tokens_per_second: median(rates),
        allowed_tokens_per_second,
    })
}
