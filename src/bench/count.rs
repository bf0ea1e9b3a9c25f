//! What a step, or a decoded token, would cost a real GPU. The real code runs on a device that only counts.

use super::train::{Workload, trainer_for};
use crate::backend::gpu::Gpu;
use crate::backend::gpu::count::Sum;
use crate::generate::{Decoder, Pass, Room};
use crate::model::load::FoundModel;
use crate::{Device, Event, Model, Result};

#[derive(serde::Serialize)]
pub(crate) struct Counted {
    #[serde(flatten)]
    pub total: Sum,
    pub register_tiled_share: f64,
    pub waits: u64,
    /// The costliest first.
    pub kernels: Vec<CountedKernel>,
}

#[derive(serde::Serialize)]
pub(crate) struct CountedKernel {
    pub name: String,
    #[serde(flatten)]
    pub sum: Sum,
    /// Of the calculated time, on a nominal M2 Max and a nominal RTX 4090.
    pub time_shares: [f64; 2],
}

fn unloaded(found: &FoundModel) -> Result<(Model, std::sync::Arc<Gpu>)> {
    let device = Device::counting()?;
    Ok((found.allocate(found.architecture.clone(), &device)?, device.gpu.expect("it is a GPU")))
}

async fn count(gpu: &Gpu, work: impl Future<Output = Result<()>>) -> Result<Counted> {
    let (_, waits_before) = (gpu.queue.take_tally(), gpu.queue.counts().waits);
    work.await?;
    let (tally, mut total) = (gpu.queue.take_tally().0, Sum::default());
    tally.values().for_each(|&sum| total += sum);
    let kernel = |(name, sum): (String, Sum)| CountedKernel {
        name,
        sum,
        time_shares: [0, 1].map(|gpu| sum.seconds[gpu] / total.seconds[gpu]),
    };
    let mut kernels: Vec<_> = tally.into_iter().map(kernel).collect();
    kernels.sort_by(|one, other| other.time_shares[0].total_cmp(&one.time_shares[0]));
    let waits = gpu.queue.counts().waits - waits_before;
    Ok(Counted { total, register_tiled_share: total.register_tiled_flop / total.flop, waits, kernels })
}

/// A steady one.
pub(crate) async fn step(Workload { found, options }: &Workload) -> Result<Counted> {
    let (model, gpu) = unloaded(found)?;
    let mut trainer = trainer_for(model, options.clone(), 2)?;
    while !matches!(trainer.next_event().await?, Some(Event::Step { .. }) | None) {}
    count(&gpu, async { trainer.next_event().await.map(drop) }).await
}

/// The last of so many `positions`, for each of the `sequences`.
pub(crate) async fn decoded_token(found: &FoundModel, sequences: usize, positions: usize) -> Result<Counted> {
    let ((model, gpu), positions) = (unloaded(found)?, positions.min(found.architecture.config.context));
    let mut decoder = Decoder::allocate(&model, Room::for_alike(&model.architecture, sequences, positions))?;
    decoder.begin(Pass::Drawn);
    for index in 0..sequences {
        decoder.add(&decoder.room.place(index), positions - 1, &[0]);
    }
    let token = async {
        decoder.run(&model)?;
        decoder.logits(&model).await.map(drop)
    };
    count(&gpu, token).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::config::Config;

    /// Eight for each of the 30 blocks, and one fewer while its keys fit one span.
    #[test]
    fn smollm2_decodes_a_token_in_246_dispatches_however_many_sequences_there_are() {
        let config = Config::from_json(include_str!("../../tests/peers/smollm2-135m.json")).unwrap();
        let model = FoundModel::random(config).frozen();
        for (sequences, positions, expected) in [(1, 1024, 246), (16, 1024, 246), (1, 128, 216)] {
            let token = crate::block_on(decoded_token(&model, sequences, positions)).unwrap();
            assert_eq!((token.total.dispatches, token.waits), (expected, 1));
        }
    }
}
