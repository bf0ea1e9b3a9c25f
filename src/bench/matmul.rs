//! One product, timed with its packing.

use super::{randomised, time};
use crate::backend::{Activation, Form, Memory, Number, Output, Product, Then};
use crate::error::{ensure, error};
use crate::{Device, Precision, Result};

/// m × n × k: GPT-2's forward products, its weight gradient, long context and decoding; BERT; DLRM; squares.
pub(crate) const SHAPES: [&str; 18] = [
    "256x2304x768",
    "256x768x768",
    "256x3072x768",
    "256x768x3072",
    "256x50257x768",
    "768x3072x256",
    "1024x3072x768",
    "1x3072x768",
    "128x768x768",
    "128x3072x768",
    "128x768x3072",
    "2048x512x13",
    "2048x256x512",
    "2048x1024x479",
    "64x64x64",
    "255x257x253",
    "1024x1024x1024",
    "2048x2048x2048",
];

pub(crate) fn parse_shape(text: &str) -> Result<[usize; 3]> {
    let sizes: Option<Vec<usize>> =
        text.split(['x', 'X', '×']).map(|size| size.parse().ok().filter(|size| (1..=1 << 24).contains(size))).collect();
    sizes.and_then(|sizes| sizes.try_into().ok()).ok_or_else(|| {
        error!(Usage, "`{text}` is not a shape; write MxNxK with sizes from 1 to 16777216, such as 256x3072x768")
    })
}

/// The speed of `C [m, n] = A [m, k] · B [k, n]`, with the operands stored as `form` has them.
pub(crate) async fn gflops(
    device: &Device,
    [m, n, k]: [usize; 3],
    form: Form,
    precision: Precision,
    bias_relu: bool,
    seconds: f64,
) -> Result<f64> {
    let backend = &*device.backend;
    let bytes = [(m, k), (k, n), (m, n)].iter().map(|&(rows, cols)| 4 * rows as u64 * cols as u64).sum();
    ensure!(
        device.free_memory().is_none_or(|free| bytes <= free),
        Memory,
        "{m}x{n}x{k} needs {}, more than is free",
        indicatif::HumanBytes(bytes)
    );
    let memory = &mut Memory::allocating(backend);
    let (can, who) = match precision {
        Precision::F16 => (device.precision_for_training(precision).0 == precision, "a GPU with f16 in its shaders"),
        _ => (precision == Precision::F32 || device.cpu.is_some(), "the CPU"),
    };
    ensure!(can, Usage, "only {who} multiplies {}", precision.name());
    ensure!(
        precision != Precision::Int8 || form != Form::WeightGradient,
        Usage,
        "int8 multiplies by frozen weights, which have no gradient; use --layout nn or nt"
    );
    let (number, [a, b]) =
        (if precision == Precision::Bf16 { Number::Bf16 } else { Number::F32 }, form.operand_shapes([m, n, k]));
    let a = if number == Number::F32 { memory.tensor(a.0, a.1) } else { memory.parameter(a.0, a.1, number) }?;
    let (a, mut b) =
        (randomised(backend, a, 1.0, 1)?, randomised(backend, memory.parameter(b.0, b.1, number)?, 1.0, 2)?);
    let (bias, mut c) = (randomised(backend, memory.tensor(1, n)?, 1.0, 3)?, memory.tensor(m, n)?);
    // bf16 is already in the operands' type.
    let backend = &*device.backend_in(if precision == Precision::Bf16 { Precision::F32 } else { precision })?;
    if precision == Precision::Int8 {
        backend.add_int8_copy(&mut b, form)?;
    }
    let multiply = || {
        let plain = Product::new(form, &a, &b);
        let product = if bias_relu {
            Product { bias: Some(&bias), then: Then::Activate(Activation::Relu, None), ..plain }
        } else {
            plain
        };
        backend.matmul(Output::overwrite(&mut c), product)
    };
    Ok(2.0 * m as f64 * n as f64 * k as f64 / time(backend, seconds, multiply).await? / 1e9)
}

/// The same row-major product in Apple's Accelerate. `None` anywhere but on macOS.
#[cfg(not(target_arch = "wasm32"))]
pub(crate) async fn accelerate_gflops(device: &Device, [m, n, k]: [usize; 3], seconds: f64) -> Result<Option<f64>> {
    use tilegrad_native::{internal::Accelerate, plain::noise};
    let Some(accelerate) = Accelerate::load().filter(|_| device.cpu.is_some()) else { return Ok(None) };
    let (a, b, mut c) = (noise(m * k, 1), noise(k * n, 2), vec![0.0; m * n]);
    let seconds = time(&*device.backend, seconds, || Ok(accelerate.matmul(&mut c, &a, &b, [m, n, k])?)).await?;
    Ok(Some(2.0 * m as f64 * n as f64 * k as f64 / seconds / 1e9))
}
