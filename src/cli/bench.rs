//! `tilegrad bench`.

use super::Out;
use super::flags::{DeviceFlags, LoraFlags, ModelFlags, StoredFlags, sequences};
use crate::backend::{Form, LOSS_BUDGET};
use crate::bench::{generate, ladder, loss, matmul, train};
use crate::model::Cost;
use crate::model::load::FoundModel;
use crate::{Device, DeviceKind, DeviceOptions, ModelOptions, OptimizerKind, Precision, Result, TrainOptions};
use serde_json::json;

#[derive(clap::Subcommand)]
pub(super) enum Bench {
    /// Time matrix products, packing included
    Matmul(Matmul),
    /// Time whole training steps
    Train(Train),
    /// Time the output head and loss with both gradients, and show its memory
    Loss(Loss),
    /// Time generation, beside what the memory's bandwidth allows
    Generate(Generate),
    /// Time breadth-first search, beside the serial one
    Bfs(super::bfs::BenchBfs),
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
    /// The type of both operands; in int8, B is a frozen weight that was packed beforehand
    #[arg(long, default_value = "f32")]
    precision: Precision,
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
    /// Instead of a model: random weights in the shape that this config.json describes
    #[arg(long, value_name = "FILE", conflicts_with = "model")]
    shape: Option<std::path::PathBuf>,
    #[command(flatten)]
    stored: StoredFlags,
    /// Sequences in one batch
    #[arg(long, value_name = "B", default_value_t = 4)]
    batch_size: usize,
    /// Tokens in one sequence
    #[arg(long, value_name = "T", default_value_t = 64)]
    seq_len: usize,
    /// Steps to time, after two that are not; with --profile, 0 only counts, and needs no GPU
    #[arg(long, value_name = "N", default_value_t = 6)]
    steps: u64,
    /// The arithmetic of the forward and backward passes
    #[arg(long, default_value = "f32")]
    precision: Precision,
    /// What moves the weights (default: as for train)
    #[arg(long, ignore_case = true)]
    optimizer: Option<OptimizerKind>,
    /// Run each block twice instead of keeping its activations
    #[arg(long)]
    recompute: bool,
    /// Also give each kernel's time and floor. On a GPU, first count each kernel's work without running it
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    lora: LoraFlags,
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
pub(super) struct Generate {
    #[command(flatten)]
    model: ModelFlags,
    /// Tokens in each of three timings
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// Sequences to decode at once
    #[arg(long, value_name = "B", default_value_t = 1, value_parser = sequences())]
    batch_size: usize,
    /// Also time a prompt of this many tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prompt_tokens: Option<u16>,
    /// Time nothing, and count a GPU's work for the last of --tokens; it needs no GPU
    #[arg(long, conflicts_with = "prompt_tokens")]
    profile: bool,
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

#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
enum Counting<'a> {
    Step(&'a train::Workload),
    /// For so many sequences, the last of so many tokens.
    Token(&'a FoundModel, usize, usize),
}

/// Shows what the work would cost a GPU, and returns that as JSON.
#[cfg(feature = "gpu")]
async fn count(out: Out, work: Counting<'_>) -> Result<serde_json::Value> {
    use crate::bench::count;
    let (name, counted) = match work {
        Counting::Step(workload) => ("a step", count::step(workload).await?),
        Counting::Token(model, sequences, tokens) => ("a token", count::decoded_token(model, sequences, tokens).await?),
    };
    super::counted::show(out, name, &counted).map(|()| json!(counted))
}

#[cfg(not(feature = "gpu"))]
async fn count(_: Out, _: Counting<'_>) -> Result<serde_json::Value> {
    Err(crate::error::error!(Device, "this build has no GPU support (feature `gpu`), so it cannot count a GPU's work"))
}

impl Bench {
    pub async fn run(self, out: Out) -> Result<()> {
        match self {
            Self::Matmul(bench) => bench.run(out).await,
            Self::Train(bench) => bench.run(out).await,
            Self::Loss(bench) => bench.run(out).await,
            Self::Generate(bench) => bench.run(out).await,
            Self::Bfs(bench) => bench.run(out).await,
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
            let (gflops, peak) = (
                matmul::gflops(&device, shape, form, self.precision, self.bias_relu, seconds).await?,
                device.peak_gflops_in(self.precision),
            );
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
        let Self { batch_size, seq_len, steps, optimizer, recompute, precision, .. } = self;
        let only_counts = self.profile && steps == 0;
        let options = TrainOptions {
            batch_size: Some(batch_size),
            seq_len: Some(seq_len),
            steps: Some(steps).filter(|_| !only_counts),
            optimizer,
            recompute,
            precision,
            ..TrainOptions::default()
        };
        let model = self.model.as_deref().map(|model| self.stored.choose(model)).transpose()?;
        let model_options = ModelOptions { base: self.stored.base, ..self.lora.options() };
        let workload = train::Workload::find(model.as_deref(), self.shape.as_deref(), &model_options, options)?;
        if only_counts {
            return out.result(&json!({ "counted": count(out, Counting::Step(&workload)).await? }), "");
        }
        let device = workload.choose(&self.device.open_with(&crate::Progress::default()).await?)?;
        let counted = match self.profile && device.cpu.is_none() {
            true => Some(count(out, Counting::Step(&workload)).await?),
            false => None,
        };
        let report = train::TrainReport { counted, ..train::run(&device, workload, self.profile).await? };
        out.text(format_args!("{}, {} kernel", report.device, report.kernel))?;
        let train::TrainReport { parameters, step_ms, tokens_per_second, gflops, memory_mib, .. } = report;
        let (mut share, resident) = (share(gflops, report.peak_gflops), resident(report.peak_rss_mib));
        if let Some(peak) = report.f32_peak_gflops.filter(|_| report.precision != Precision::F32) {
            share +=
                &format!(" in {}, and {:.0}% of the {peak:.0} in f32", report.precision.name(), 100.0 * gflops / peak);
        }
        out.result(&report, format_args!(
            "{parameters} parameters, {batch_size} × {seq_len} tokens\n{step_ms:.1} ms a step, {tokens_per_second:.0} tokens/s, {gflops:.0} GFLOP/s{share}\n{memory_mib} MiB of buffers{resident}"
        ))?;
        if let Some(train::GpuStep { dispatches, submissions, objects_created, bytes_read, .. }) = report.gpu {
            out.text(format_args!("each step: {dispatches} dispatches in {submissions} submissions, {bytes_read} bytes read back, {objects_created} objects created"))?;
        }
        report.notes.iter().try_for_each(|note| out.text(format_args!("note: {note}")))?;
        if let Some(between) = report.between_kernels_ms {
            let total = between + report.profile.iter().map(|kernel| kernel.ms).sum::<f64>();
            out.text(format_args!(
                "\n{:24}{:>6}{:>10}{:>7}{:>10}{:>9}{:>8}{:>14}",
                "kernel", "calls", "ms", "share", "floor ms", "gap ms", "pieces", "ms below 16"
            ))?;
            for train::KernelTime { name, calls, ms, floor_ms, fewest_pieces, narrow_ms } in &report.profile {
                let floor = floor_ms.map_or(String::new(), |floor| format!("{floor:10.1}{:9.1}", ms - floor));
                let pieces =
                    narrow_ms.map_or(String::new(), |narrow| format!("{:8}{narrow:14.1}", fewest_pieces.unwrap_or(1)));
                out.text(format_args!("{name:24}{calls:6}{ms:10.1}{:6.1}%{floor}{pieces}", 100.0 * ms / total))?;
            }
            out.text(format_args!("{:30}{between:10.1}{:6.1}%", "between kernels", 100.0 * between / total))?;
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

impl Generate {
    async fn run(self, out: Out) -> Result<()> {
        if self.profile {
            let token = Counting::Token(&self.model.find()?, self.batch_size, self.tokens.into());
            return out.result(&json!({ "counted": count(out, token).await? }), "");
        }
        let model = self.model.load(&self.device, Cost::of_token_decoded).await?;
        out.text(model.device())?;
        let report =
            generate::run(&model, self.tokens.into(), self.batch_size, self.prompt_tokens.map(usize::from)).await?;
        let prompt =
            report.prompt_tokens_per_second.map_or(String::new(), |rate| format!("\n{rate:.0} tokens/s of a prompt"));
        let allowed = report.allowed_tokens_per_second.map_or(String::new(), |allowed| {
            format!(", {:.0}% of the {allowed:.1} that memory allows", 100.0 * report.tokens_per_second / allowed)
        });
        out.result(&report, format_args!("{:.1} tokens/s{allowed}{prompt}", report.tokens_per_second))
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
        let report = async |rung: ladder::Rung| {
            out.result(&rung, format_args!("{:28}{:10.1}{:8.1}×", rung.rung, rung.gflops, rung.gain))
        };
        let gpus = Device::gpu_with_each(&["naive", "tiled"], &self.device.options()).await?;
        gpus.first().map_or(Ok(()), |gpu| out.text(format_args!("(the GPU is {})", gpu.name)))?;
        ladder::climb(&cpu, &gpus, f64::from(self.millis) / 1e3, report).await
    }
}
