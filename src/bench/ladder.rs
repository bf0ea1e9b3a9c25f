//! One GPT-2 product, from three loops up to the fastest kernel. docs/matmul.md explains each rung.

use super::{randomised, time};
use crate::backend::{Form, Memory, Number, Output, Product};
use crate::error::ensure;
use crate::{Device, Result};
use tilegrad_native::internal::vector_kernel;
use tilegrad_native::{Kernel, ladder, plain};

/// The MLP's first product, on 4 × 64 tokens.
pub(crate) const SHAPE: [usize; 3] = [256, 3072, 768];

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Rung {
    pub rung: String,
    pub gflops: f64,
    /// Over the first rung.
    pub gain: f64,
    /// Against f64, relative to the largest value.
    pub error: f64,
}

/// Times and checks each rung: the CPU's on `cpu`'s kernel and threads, then one for each of `gpus`.
pub(crate) async fn climb(
    cpu: &Device,
    gpus: &[Device],
    seconds: f64,
    mut report: impl AsyncFnMut(Rung) -> Result<()>,
) -> Result<()> {
    let ([m, n, k], (kernel, threads)) = (SHAPE, cpu.cpu.expect("the caller opened a CPU"));
    let operands = |device: &Device| -> Result<_> {
        let (backend, memory) = (&*device.backend, &mut Memory::allocating(&*device.backend));
        Ok((
            randomised(backend, memory.tensor(m, k)?, 1.0, 1)?,
            randomised(backend, memory.parameter(n, k, Number::F32)?, 1.0, 2)?,
        ))
    };
    let (x, weight) = operands(cpu)?;
    let (x, weight) = (cpu.backend.read_all(&x).await?, cpu.backend.read_all(&weight).await?);
    // Every 17th row: the first, the last, and each place in a tile.
    let expected =
        plain::matmul(m.div_ceil(17), n, k, |i, p| x[17 * i * k + p].into(), |p, j| weight[j * k + p].into());
    let mut first = None;
    let mut record = async |rung: String, seconds: f64, out: &[f32]| {
        let error = plain::error(&out.chunks(n).step_by(17).flatten().copied().collect::<Vec<_>>(), &expected);
        ensure!(
            error < 1e-4,
            Device,
            "the rung `{rung}` is wrong by {error:.1e}; please report this with the output of `tilegrad doctor`"
        );
        let gflops = 2.0 * (m * n * k) as f64 / seconds / 1e9;
        report(Rung { rung, gflops, gain: gflops / *first.get_or_insert(gflops), error }).await
    };

    type Loops = fn(Kernel, &mut [f32], &[f32], &[f32], usize);
    let vectors = vector_kernel(kernel);
    let loops: [(String, Loops); 3] = [
        ("naive loops".into(), ladder::naive),
        ("fused multiply-add".into(), ladder::fused),
        (format!("unrolled SIMD ({vectors})"), ladder::unrolled),
    ];
    for (name, multiply) in loops {
        let mut out = vec![f32::NAN; m * n];
        let run = || {
            multiply(vectors, &mut out, &x, &weight, k);
            Ok(())
        };
        record(name, time(&*cpu.backend, seconds, run).await?, &out).await?;
    }

    let mut devices = vec![("blocking and packing".to_owned(), Device::with_cpu_kernel(vectors, Some(1))?)];
    if threads > 1 {
        devices.push((format!("{threads} threads"), Device::with_cpu_kernel(vectors, Some(threads))?));
    }
    devices.extend((kernel != vectors).then(|| (format!("matrix unit ({kernel})"), cpu.clone())));
    devices.extend(gpus.iter().map(|gpu| (format!("GPU, {}", gpu.kernel()), gpu.clone())));
    for (name, device) in devices {
        let (backend, (x, weight)) = (&*device.backend, operands(&device)?);
        let mut out = Memory::allocating(backend).tensor(m, n)?;
        let seconds = time(backend, seconds, || {
            backend.matmul(Output::overwrite(&mut out), Product::new(Form::Forward, &x, &weight))
        })
        .await?;
        record(name, seconds, &backend.read_all(&out).await?).await?;
    }
    Ok(())
}
