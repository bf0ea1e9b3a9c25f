//! `tilegrad bench`.

use super::Out;
use super::flags::DeviceFlags;
use crate::backend::{Form, LOSS_BUDGET};
use crate::bench::limits::peak_gflops;
use crate::bench::{ladder, loss, matmul, train};
use crate::{Device, DeviceKind, DeviceOptions, Result, TrainOptions};
use serde_json::json;

#[derive(clap::Subcommand)]
pub(super) enum Bench {
    /// Time matrix products, packing included
    Matmul(Matmul),
    /// Time whole training steps
    Train(Train),
    /// Time the output head and loss with both gradients, and show its memory
    Loss(Loss),
    /// Show where speed comes from: one product, from three loops to the fastest kernel
    Ladder(Ladder),
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Layout {
    /// A and B row-major
    Nn,
    /// B transposed, as in a forward pass
    Nt,
    /// A transposed, as in a weight gradient
    Tn,
}

#[derive(clap::Args)]
pub(super) struct Matmul {
    /// Shapes (default: 18 from GPT-2, BERT and DLRM, and squares)
    #[arg(value_name = "MxNxK")]
    shapes: Vec<String>,
    /// How the operands are stored
    #[arg(long, default_value = "nn")]
    layout: Layout,
    /// Fuse a bias and ReLU
    #[arg(long)]
    bias_relu: bool,
    /// Milliseconds to spend on each shape
    #[arg(long, value_name = "MS", default_value_t = 400)]
    millis: u32,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
pub(super) struct Train {
    /// The model (default: GPT-2 124M's shape, with random weights)
    #[arg(long)]
    model: Option<String>,
    /// Sequences in one batch
    #[arg(long, value_name = "B", default_value_t = 4)]
    batch_size: usize,
    /// Tokens in one sequence
    #[arg(long, value_name = "T", default_value_t = 64)]
    seq_len: usize,
    /// Steps to time, after two that are not
    #[arg(long, value_name = "N", default_value_t = 6)]
    steps: u64,
    /// Run each block twice instead of keeping its activations
    #[arg(long)]
    recompute: bool,
    /// Also give each kernel's time and floor; a GPU then waits after every operation
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
pub(super) struct Loss {
    /// Tokens to predict
    #[arg(long, value_name = "N", default_value_t = 4096)]
    tokens: usize,
    /// The width of the hidden states
    #[arg(long, value_name = "C", default_value_t = 768)]
    width: usize,
    /// The size of the vocabulary
    #[arg(long, value_name = "V", default_value_t = 50257)]
    vocab: usize,
    /// Memory for one chunk of logits, in MiB
    #[arg(long, value_name = "MIB", default_value_t = (LOSS_BUDGET >> 20) as u16)]
    workspace: u16,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
pub(super) struct Ladder {
    /// Milliseconds to spend on each rung
    #[arg(long, value_name = "MS", default_value_t = 500)]
    millis: u32,
    #[command(flatten)]
    device: DeviceFlags,
}

fn share(gflops: f64, peak: Option<f64>) -> String {
    peak.map_or(String::new(), |peak| format!(", {:.0}% of the peak of {peak:.0}", 100.0 * gflops / peak))
}

fn resident(mib: Option<u64>) -> String {
    mib.map_or(String::new(), |mib| format!("; the process peaked at {mib} MiB"))
}

impl Bench {
    pub async fn run(self, out: Out) -> Result<()> {
        match self {
            Self::Matmul(bench) => bench.run(out).await,
            Self::Train(bench) => bench.run(out).await,
            Self::Loss(bench) => bench.run(out).await,
            Self::Ladder(bench) => bench.run(out).await,
        }
    }
}

impl Matmul {
    async fn run(self, out: Out) -> Result<()> {
        let names = if self.shapes.is_empty() {
            matmul::SHAPES.to_vec()
        } else {
            self.shapes.iter().map(String::as_str).collect()
        };
        let shapes = names.iter().map(|name| matmul::parse_shape(name)).collect::<Result<Vec<_>>>()?;
        let (device, seconds) = (self.device.open().await?, f64::from(self.millis) / 1e3);
        let form = match self.layout {
            Layout::Nn => Form::InputGradient,
            Layout::Nt => Form::Forward,
            Layout::Tn => Form::WeightGradient,
        };
        out.text(&device)?;
        for (name, shape) in names.into_iter().zip(shapes) {
            let (gflops, peak) =
                (matmul::gflops(&device, shape, form, self.bias_relu, seconds).await?, peak_gflops(&device));
            let mut row = json!({ "shape": name, "kernel": device.kernel(), "gflops": gflops, "peak_gflops": peak });
            let mut line = format!("{name:>16} {gflops:8.1} GFLOP/s{}", share(gflops, peak));
            if let Some(accelerate) = matmul::accelerate_gflops(&device, shape, seconds).await? {
                row["accelerate_gflops"] = accelerate.into();
                line += &format!("; Accelerate {accelerate:.1}");
            }
            out.result(&row, line)?;
        }
        Ok(())
    }
}

impl Train {
    async fn run(self, out: Out) -> Result<()> {
        let Self { batch_size, seq_len, steps, recompute, .. } = self;
        let options = TrainOptions {
            batch_size: Some(batch_size),
            seq_len: Some(seq_len),
            steps: Some(steps),
            recompute,
            ..TrainOptions::default()
        };
        let device = self.device.open().await?;
        out.text(&device)?;
        let report = train::run(&device, self.model.as_deref(), options, self.profile).await?;
        let train::TrainReport { parameters, step_ms, tokens_per_second, gflops, memory_mib, .. } = report;
        let (share, resident) = (share(gflops, report.peak_gflops), resident(report.peak_rss_mib));
        out.result(&report, format_args!(
            "{parameters} parameters, {batch_size} × {seq_len} tokens\n{step_ms:.1} ms a step, {tokens_per_second:.0} tokens/s, {gflops:.0} GFLOP/s{share}\n{memory_mib} MiB of buffers{resident}"
        ))?;
        if let Some(train::GpuStep { dispatches, submissions, objects_created, bytes_read }) = report.gpu {
            out.text(format_args!("each step: {dispatches} dispatches in {submissions} submissions, {bytes_read} bytes read back, {objects_created} objects created"))?;
        }
        if self.profile {
            let total: f64 = report.profile.iter().map(|kernel| kernel.ms).sum();
            out.text(format_args!(
                "\n{:24}{:>6}{:>10}{:>7}{:>10}{:>9}",
                "kernel", "calls", "ms", "share", "floor ms", "gap ms"
            ))?;
            for train::KernelTime { name, calls, ms, floor_ms } in &report.profile {
                let floor = floor_ms.map_or(String::new(), |floor| format!("{floor:10.1}{:9.1}", ms - floor));
                out.text(format_args!("{name:24}{calls:6}{ms:10.1}{:6.1}%{floor}", 100.0 * ms / total))?;
            }
        }
        Ok(())
    }
}

impl Loss {
    async fn run(self, out: Out) -> Result<()> {
        let device = self.device.open().await?;
        out.text(&device)?;
        let report = loss::run(&device, self.tokens, self.width, self.vocab, usize::from(self.workspace) << 20).await?;
        let loss::LossReport { loss, seconds, gflops, logits_mib, inputs_and_gradients_mib, workspace_mib, .. } =
            report;
        let (share, resident) = (share(gflops, report.peak_gflops), resident(report.peak_rss_mib));
        out.result(&report, format_args!(
            "loss {loss:.4} in {seconds:.2} s, {gflops:.0} GFLOP/s{share}\n{workspace_mib} MiB of workspace in place of {logits_mib} MiB of logits, beside {inputs_and_gradients_mib} MiB of inputs and gradients{resident}"
        ))
    }
}

impl Ladder {
    async fn run(self, out: Out) -> Result<()> {
        let cpu = Device::open(&DeviceOptions { kind: DeviceKind::Cpu, ..self.device.options() }).await?;
        let [m, n, k] = ladder::SHAPE;
        out.text(format_args!(
            "{m}x{n}x{k}, each rung checked against f64\n{:28}{:>10}{:>9}",
            "rung", "GFLOP/s", "gain"
        ))?;
        let report = |rung: ladder::Rung| {
            out.result(&rung, format_args!("{:28}{:10.1}{:8.1}×", rung.rung, rung.gflops, rung.gain))
        };
        let gpus = Device::gpu_with_each(&["naive", "tiled"], &self.device.options()).await?;
        gpus.first().map_or(Ok(()), |gpu| out.text(format_args!("(the GPU is {})", gpu.name)))?;
        ladder::climb(&cpu, &gpus, f64::from(self.millis) / 1e3, report).await
    }
}
