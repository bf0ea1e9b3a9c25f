//! The same steps on each engine in turn, and then the ladder.

use super::Engine;
use super::preview::beside_a_run;
use crate::app::{Report, Setup};
use crate::bench::ladder;
use crate::bench::phases::TimedTrainer;
use crate::train::{Host, Piece, Planned};
use crate::{Device, Result, Trainer};
use tilegrad_native::Kernel;

const STEPS: u64 = 20;

impl Engine {
    pub(super) async fn benchmark(&mut self, setup: &Setup) -> Result<()> {
        let (mut request, progress) = (self.request_of(setup).await?, self.progress());
        let options = &mut request.options;
        (options.steps, options.epochs, options.minutes, options.patience) = (Some(STEPS), None, None, None);
        (options.val_fraction, options.sample_every, request.val_data) = (0.0, Some(0), Vec::new());
        let mut further_memory =
            self.plan(request.clone(), &progress).await?.further_memory().map(|bytes| bytes.min(0));
        // The run in hand stays.
        if let Some(held) = self.trainer().filter(|_| self.browser.is_some()) {
            further_memory[0] -=
                (held.plan().buffer_bytes + beside_a_run(held.request(), &held.model().architecture)) as i64;
        }
        self.fetch_for(&mut request, true).await?;
        let cpus = Kernel::available()
            .iter()
            .map(|&kernel| Device::with_cpu_kernel(kernel, None))
            .collect::<Result<Vec<_>>>()?;
        let gpus = Device::gpu_with_each(&["naive", "tiled"], &self.device_options()).await?;

        for (engine, device) in cpus.iter().chain(&gpus).enumerate() {
            let host = Host { further_memory, ..Host::alone(device.clone(), progress.clone()) };
            let (model, planned) = Planned::of(request.clone(), host)?;
            let mut trainer = TimedTrainer::new(Trainer::start(&model, planned, None)?);
            loop {
                progress.give_way().await?;
                match trainer.next_piece().await? {
                    (Piece::Event(event), phases) => {
                        (self.report)(Report::Event { event, phases, engine: Some(engine) })
                    }
                    (Piece::Silent, _) => {}
                    (Piece::Ended, _) => break,
                }
            }
        }
        let report = async |rung| {
            (self.report)(Report::Rung { rung });
            progress.give_way().await
        };
        ladder::climb(&cpus[cpus.len() - 1], &gpus, 0.2, report).await
    }
}
