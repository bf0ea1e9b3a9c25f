//! Picks the fastest matmul design for each class of shape, on the user's own GPU, and remembers it.

use super::Gpu;
use super::design::Design;
use super::matmul::Multiply;
use crate::backend::measurements::remembered;
use crate::backend::{Backend, Form, Memory, Tensor};
use crate::error::ensure;
use crate::{Progress, Result};
use std::time::Instant;
use tilegrad_native::plain;

/// What stands for a small result and for a large one, as m × n × k.
const CLASSES: [[usize; 3]; 2] = [[256, 768, 256], [512, 2048, 128]];
/// Ragged in every direction, yet aligned, so that the very pipeline that is timed is the one checked.
const CHECKED: [usize; 3] = [68, 132, 44];
/// For the kernel of decoding: deep enough that every invocation sums a part.
const CHECKED_VECTOR: [usize; 3] = [3, 132, 300];

#[derive(serde::Serialize, serde::Deserialize)]
struct Tuning {
    /// By form, then class.
    designs: [[String; 2]; 3],
    has_vector_kernel: bool,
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
async fn agrees(gpu: &Gpu, form: Form, design: Design) -> Result<bool> {
    let sizes = if design == Design::Vector { CHECKED_VECTOR } else { CHECKED };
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
            agrees(gpu, form, design).await?,
            Device,
            "the {} kernel gives wrong results on this GPU; use --kernel tiled",
            design.name()
        );
    }
    Ok(())
}

async fn measure(gpu: &Gpu, designs: &[Design], progress: &Progress) -> Result<Tuning> {
    let passes = async |form, design: Design| -> Result<bool> {
        let passes = agrees(gpu, form, design).await?;
        if !passes {
            progress.notice(&format!("The {} kernel fails on this GPU, and will not be used.", design.name()));
        }
        Ok(passes)
    };
    let has_vector_kernel = passes(Form::Forward, Design::Vector).await?;
    let mut tuning = Tuning { designs: Default::default(), has_vector_kernel, gflops: f64::INFINITY };
    let report = |done: usize| {
        progress.task("Tuning the matmul for this GPU, once", done as u64, 3 * designs.len() as u64, false)
    };
    // On a very slow device, smaller products keep this to seconds.
    let sample = Problem::new(gpu, Form::Forward, [256, 256, 64])?;
    let is_slow = sample.seconds(gpu, Design::TILED[0]).await? > 1e-3;
    let classes = CLASSES.map(|[m, n, k]| if is_slow { [m / 2, n / 8, k] } else { [m, n, k] });
    for form in Form::ALL {
        let problems = classes.iter().map(|&sizes| Problem::new(gpu, form, sizes)).collect::<Result<Vec<_>>>()?;
        // If every design is wrong, the naive one remains.
        let mut best = [(Design::Naive, f64::INFINITY); 2];
        for (index, &design) in designs.iter().enumerate() {
            report(form as usize * designs.len() + index);
            if !passes(form, design).await? {
                continue;
            }
            for (problem, best) in problems.iter().zip(&mut best) {
                // A later design must win by more than the noise.
                let seconds = problem.seconds(gpu, design).await?;
                *best = if seconds < 0.97 * best.1 { (design, seconds) } else { *best };
            }
        }
        tuning.designs[form as usize] = best.map(|(design, _)| design.name());
        tuning.gflops = tuning.gflops.min(2e-9 * classes[0].iter().product::<usize>() as f64 / best[0].1);
    }
    report(usize::MAX);
    Ok(tuning)
}

/// Sets the GPU's choices from the cache or, if that is missing, stale or damaged, by measuring.
pub(super) async fn tune(gpu: &mut Gpu, identity: [String; 2], designs: &[Design], progress: &Progress) -> Result<()> {
    let find = |name: &String| designs.iter().copied().find(|design| design.name() == *name && !design.is_half());
    let is_usable = |tuning: &Tuning| tuning.designs.as_flattened().iter().all(|name| find(name).is_some());
    let candidates: Vec<_> =
        designs.iter().copied().filter(|&design| design != Design::Naive && !design.is_half()).collect();
    let tuning = remembered("tuning", identity, is_usable, measure(gpu, &candidates, progress), progress).await?;
    gpu.has_vector_kernel = tuning.has_vector_kernel;
    gpu.choices = tuning.designs.map(|names| names.map(|name| find(&name).unwrap_or(Design::Naive)));
    // A thirtieth of a second at the slowest form's speed.
    gpu.queue.limits.submission_cost = (tuning.gflops * 1e9 / 30.0).clamp(gpu.queue.limits.submission_cost, 1e12);
    Ok(())
}
