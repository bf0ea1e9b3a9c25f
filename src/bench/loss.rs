//! The output head and loss with both gradients, at sizes whose logits would not fit.

use super::limits::peak_resident_mib;
use super::{random_ids, randomised};
use crate::backend::{HeadLoss, LossWorkspace, Memory, Number, Output, Role};
use crate::error::ensure;
use crate::{Device, Result};
use indicatif::HumanBytes;

#[derive(serde::Serialize)]
pub(crate) struct LossReport {
    pub kernel: String,
    pub tokens: usize,
    pub width: usize,
    pub vocab: usize,
    pub loss: f32,
    pub seconds: f64,
    pub gflops: f64,
    pub peak_gflops: Option<f64>,
    /// What the whole matrix of logits would take.
    pub logits_mib: u64,
    pub inputs_and_gradients_mib: u64,
    pub workspace_mib: u64,
    pub peak_rss_mib: Option<u64>,
}

pub(crate) async fn run(
    device: &Device,
    tokens: usize,
    width: usize,
    vocab: usize,
    budget: usize,
) -> Result<LossReport> {
    ensure!(
        [tokens, width, vocab].iter().all(|size| (1..=1 << 24).contains(size)),
        Usage,
        "--tokens, --width and --vocab must be from 1 to 16777216"
    );
    let backend = &*device.backend;
    let inputs = 8 * (tokens + vocab) as u64 * width as u64;
    let workspace_bytes =
        Memory::measure(backend, |memory| LossWorkspace::new(memory, tokens, vocab, budget, Role::Parameter))?;
    let needed = inputs + workspace_bytes;
    ensure!(
        device.free_memory().is_none_or(|free| needed <= free),
        Memory,
        "these sizes need {}, more than is free",
        HumanBytes(needed)
    );

    let memory = &mut Memory::allocating(backend);
    let scale = (width as f32).powf(-0.25);
    let (hidden, head) = (
        randomised(backend, memory.tensor(tokens, width)?, scale, 1)?,
        randomised(backend, memory.parameter(vocab, width, Number::F32)?, scale, 2)?,
    );
    let (mut d_hidden, mut d_head, mut total) =
        (memory.tensor(tokens, width)?, memory.parameter(vocab, width, Number::F32)?, memory.tensor(1, 1)?);
    let (mut targets, mut weights, mut workspace) = (
        memory.ids(tokens)?,
        memory.tensor(tokens, 1)?,
        LossWorkspace::new(memory, tokens, vocab, budget, Role::Parameter)?,
    );
    targets.write(backend, &random_ids(tokens, vocab, 3))?;
    backend.write(&mut weights, 0, &vec![1.0 / tokens as f32; tokens])?;
    backend.finish().await?;

    let (peak_before, start) = (device.peak_gflops(), std::time::Instant::now());
    backend.head_loss(HeadLoss {
        total: Output::overwrite(&mut total),
        d_hidden: Some(&mut d_hidden),
        d_head: Some(Output::overwrite(&mut d_head)),
        workspace: &mut workspace,
        hidden: &hidden,
        head: &head,
        targets: &targets,
        weights: &weights,
        cap: None,
    })?;
    let (loss, seconds) = (backend.read_one(&total).await?, start.elapsed().as_secs_f64());
    Ok(LossReport {
        kernel: device.kernel().to_owned(),
        tokens,
        width,
        vocab,
        loss,
        seconds,
        gflops: 6.0 * tokens as f64 * width as f64 * vocab as f64 / seconds / 1e9,
        peak_gflops: peak_before.zip(device.peak_gflops()).map(|(before, after)| before.max(after)),
        logits_mib: (4 * tokens as u64 * vocab as u64) >> 20,
        inputs_and_gradients_mib: inputs >> 20,
        workspace_mib: workspace_bytes.div_ceil(1 << 20),
        peak_rss_mib: peak_resident_mib(),
    })
}
