//! Picks the fastest matmul design for each class of shape, on the user's own GPU, and remembers it.

use super::Gpu;
use super::design::{Choices, Design};
use super::matmul::Multiply;
use crate::backend::measurements::remembered;
use crate::backend::{Backend, Form, Memory, Tensor};
use crate::error::ensure;
use crate::{Progress, Result};
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use tilegrad_native::plain;

/// What stands for each `Class`, as m × n × k: products of a model of width 768, at 256 tokens and at 2,048, and a piece
/// of its head's.
const CLASSES: [[usize; 3]; 3] = [[256, 768, 768], [2048, 1536, 768], [256, 768, 8192]];
/// The same for a device that would take over `SLOW_SECONDS` for the large one, which keeps its tuning to seconds.
const SLOW_CLASSES: [[usize; 3]; 3] = [[128, 96, 256], [256, 256, 128], [64, 64, 1024]];
const SLOW_SECONDS: f64 = 0.1;
/// Ragged in every direction, yet aligned, so that the very pipeline that is timed is the one checked.
const CHECKED: [usize; 3] = [68, 132, 44];
/// For the kernels whose invocations lie along k: deep enough that each sums a part, and that a thin product is split.
const CHECKED_DEPTH: usize = 1100;

#[derive(serde::Serialize, serde::Deserialize)]
struct Tuning {
    /// By form, then class.
    designs: [[String; 3]; 3],
    has_vector: bool,
    has_thin: bool,
    /// Of the slowest form, in the small class.
    gflops: f64,
}

struct Problem {
    form: Form,
    operands: [Tensor; 2],
    out: Tensor,
}

impl Problem {
    fn new(gpu: &Gpu, form: Form, sizes: [usize; 3]) -> Result<Self> {
        let [a, b] = form.operand_shapes(sizes).map(|(rows, cols)| -> Result<_> {
            let mut tensor = Memory::allocating(gpu).tensor(rows, cols)?;
            // Multiples of 1/64 are exact in f16 too.
            let values: Vec<_> =
                plain::noise(rows * cols, rows as u64).iter().map(|value| (value * 64.0).round() / 64.0).collect();
            gpu.write(&mut tensor, 0, &values).map(|()| tensor)
        });
        Ok(Self { form, operands: [a?, b?], out: Memory::allocating(gpu).tensor(sizes[0], sizes[1])? })
    }

    fn multiply(&self, gpu: &Gpu, design: Design) -> Result<()> {
        let multiply = Multiply { design: Some(design), ..Multiply::new(self.form, self.operands[0].whole(), false) };
        multiply.run(gpu, self.out.shards(), self.operands[1].shards())
    }

    /// The best of two timings. It goes by the wall clock, since some GPUs' timestamps are zero or reversed.
    async fn seconds(&self, gpu: &Gpu, design: Design) -> Result<f64> {
        let (mut repeats, mut times) = (1, Vec::new());
        while times.len() < 2 {
            let start = Instant::now();
            (0..repeats).try_for_each(|_| self.multiply(gpu, design))?;
            gpu.finish().await?;
            match start.elapsed().as_secs_f64() {
                seconds if seconds < 0.01 => repeats *= 4,
                seconds => times.push(seconds / f64::from(repeats)),
            }
        }
        Ok(times[0].min(times[1]))
    }
}

/// Whether `design` compiles, and gives what the naive kernel gives.
async fn agrees(gpu: &Gpu, form: Form, design: Design, sizes: [usize; 3]) -> Result<bool> {
    let (ours, naive, backend) =
        (Problem::new(gpu, form, sizes)?, Problem::new(gpu, form, sizes)?, gpu as &dyn Backend);
    naive.multiply(gpu, Design::Naive)?;
    let ran = ours.multiply(gpu, design).is_ok();
    Ok(plain::error(&backend.read_all(&ours.out).await?, &plain::widen(&backend.read_all(&naive.out).await?)) < 1e-5
        && ran)
}

/// Checks a design that was asked for by name.
pub(super) async fn verify(gpu: &Gpu, design: Design) -> Result<()> {
    for form in Form::ALL {
        ensure!(
            agrees(gpu, form, design, CHECKED).await?,
            Device,
            "the {} kernel gives wrong results on this GPU; use --kernel tiled",
            design.name()
        );
    }
    Ok(())
}

#[derive(Clone)]
pub(super) struct Tuner {
    /// The adapter's name and driver.
    pub identity: [String; 2],
    pub designs: Vec<Design>,
    pub progress: Progress,
}

impl Tuner {
    /// Sets the GPU's choices, and leaves those for f16 to be found when they are first needed.
    pub async fn tune(self, gpu: &mut Gpu) -> Result<()> {
        let (choices, gflops) = self.choose(gpu, false).await?;
        gpu.choices = choices;
        // A thirtieth of a second at the slowest form's speed.
        let limits = &mut Arc::get_mut(&mut gpu.queue).expect("nothing shares it yet").limits;
        limits.submission_cost = (gflops * 1e9 / 30.0).clamp(limits.submission_cost, 1e12);
        let found = OnceLock::new();
        let in_f16 = move |gpu: &Gpu| {
            let tune = || pollster::block_on(self.choose(gpu, true));
            let (choices, in_f16) = found.get_or_init(tune).clone()?;
            Ok(Choices { cost_of_f16: gflops / in_f16, ..choices })
        };
        if let Some(choices) = &mut gpu.f16_choices {
            *choices = Arc::new(in_f16);
        }
        Ok(())
    }

    /// From the cache or, if that is missing, stale or damaged, by measuring. They come with their speed.
    async fn choose(&self, gpu: &Gpu, half: bool) -> Result<(Choices, f64)> {
        let designs: Vec<_> = self
            .designs
            .iter()
            .copied()
            .filter(|&design| design != Design::Naive && design.is_half() == half)
            .collect();
        let find = |name: &String| designs.iter().copied().chain([Design::Naive]).find(|design| design.name() == *name);
        let is_usable = |tuning: &Tuning| {
            tuning.gflops > 0.0 && tuning.designs.as_flattened().iter().all(|name| find(name).is_some())
        };
        let (kind, measure) = (if half { "f16-tuning" } else { "tuning" }, self.measure(gpu, &designs, half));
        let Tuning { designs: names, has_vector, has_thin, gflops } =
            remembered(kind, self.identity.clone(), is_usable, measure, &self.progress).await?;
        let mut designs = names.map(|names| names.map(|name| find(&name).unwrap_or(Design::Naive)));
        // Where no design for f16 is right, that for f32 stands in.
        let pairs = designs.as_flattened_mut().iter_mut().zip(gpu.choices.designs.as_flattened());
        pairs.filter(|(design, _)| half && **design == Design::Naive).for_each(|(design, in_f32)| *design = *in_f32);
        Ok((Choices { designs, has_vector, has_thin, cost_of_f16: 1.0 }, gflops))
    }

    async fn passes(&self, gpu: &Gpu, form: Form, design: Design, sizes: [usize; 3]) -> Result<bool> {
        let passes = agrees(gpu, form, design, sizes).await?;
        if !passes {
            self.progress.notice(&format!("The {} kernel fails on this GPU, and will not be used.", design.name()));
        }
        Ok(passes)
    }

    async fn measure(&self, gpu: &Gpu, designs: &[Design], half: bool) -> Result<Tuning> {
        let has_vector = self.passes(gpu, Form::Forward, Design::VECTOR, [3, 132, CHECKED_DEPTH]).await?;
        let mut tuning = Tuning { designs: Default::default(), has_vector, has_thin: true, gflops: f64::INFINITY };
        for (form, [m, n]) in Form::ALL.into_iter().map(|form| (form, [68, 8])).chain([(Form::WeightGradient, [8, 68])])
        {
            let design = Design::thin(form, [m, n]).expect("these are thin");
            tuning.has_thin = tuning.has_thin && self.passes(gpu, form, design, [m, n, CHECKED_DEPTH]).await?;
        }
        let name = if half { "Tuning f16 for this GPU, once" } else { "Tuning the matmul for this GPU, once" };
        let report = |done: usize| self.progress.task(name, done as u64, 3 * designs.len() as u64, false);
        let (flop, sample) = (|sizes: [usize; 3]| 2.0 * sizes.iter().product::<usize>() as f64, [512, 512, 256]);
        let seconds = Problem::new(gpu, Form::Forward, sample)?.seconds(gpu, Design::TILED[0]).await?;
        let classes = if seconds * flop(CLASSES[1]) / flop(sample) > SLOW_SECONDS { SLOW_CLASSES } else { CLASSES };
        for form in Form::ALL {
            let problems = classes.iter().map(|&sizes| Problem::new(gpu, form, sizes)).collect::<Result<Vec<_>>>()?;
            // If every design is wrong, the naive one remains.
            let mut best = [(Design::Naive, f64::INFINITY); 3];
            for (index, &design) in designs.iter().enumerate() {
                report(form as usize * designs.len() + index);
                if !self.passes(gpu, form, design, CHECKED).await? {
                    continue;
                }
                for (problem, best) in problems.iter().zip(&mut best) {
                    // A later design must win by more than the noise.
                    let seconds = problem.seconds(gpu, design).await?;
                    *best = if seconds < 0.97 * best.1 { (design, seconds) } else { *best };
                }
            }
            tuning.designs[form as usize] = best.map(|(design, _)| design.name());
            tuning.gflops = tuning.gflops.min((1e-9 * flop(classes[0]) / best[0].1).max(1.0));
        }
        report(usize::MAX);
        Ok(tuning)
    }
}
