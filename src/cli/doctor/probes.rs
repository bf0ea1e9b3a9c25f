//! What `doctor` has its children do. Each prints JSON, and may crash or hang.

use crate::backend::Form;
use crate::bench::{conformance, matmul};
use crate::cli::Out;
use crate::cli::flags::DeviceFlags;
use crate::{Precision, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tilegrad_native::internal::{integer_instructions, multiplies_bf16};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Probe {
    /// A line for each GPU.
    Gpus,
    /// One line: the kernel against its plain twin, and its speed.
    Kernel,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Gpu {
    pub adapter: usize,
    pub name: String,
    pub driver: String,
    pub software: bool,
    pub kernels: Vec<String>,
    /// Whether the device flags select it.
    pub chosen: bool,
}

#[cfg(not(feature = "gpu"))]
pub(super) async fn list_gpus(_: Out, flags: &DeviceFlags) -> Result<()> {
    crate::error::ensure!(
        flags.device != crate::DeviceKind::Gpu,
        Device,
        "this build has no GPU support (feature `gpu`)"
    );
    Ok(())
}

#[cfg(feature = "gpu")]
pub(super) async fn list_gpus(out: Out, flags: &DeviceFlags) -> Result<()> {
    use crate::backend::gpu::Adapter;
    let (adapters, insists) = (Adapter::all().await, flags.device == crate::DeviceKind::Gpu);
    let only = (insists || flags.adapter.is_some()).then(|| Adapter::choose(&adapters, flags.adapter.as_deref()));
    for (adapter, found) in adapters.iter().enumerate() {
        let (name, driver, software, kernels) = (found.name(), found.driver(), found.is_software(), found.kernels());
        let is_named = only.as_ref().is_none_or(|only| only.as_ref().is_ok_and(|&only| only == adapter));
        out.result(&Gpu { adapter, name, driver, software, kernels, chosen: is_named && (insists || !software) }, "")?;
    }
    only.transpose().map(drop)
}

pub(super) async fn examine_kernel(out: Out, flags: &DeviceFlags, times: bool) -> Result<()> {
    let device = flags.open().await?;
    let checks = conformance::run(&device).await?;
    let mut report =
        json!({ "device": device.kind(), "device_name": device.name, "kernel": device.kernel(), "checks": checks });
    let wrong = checks.iter().filter(|check| !check.passed());
    let wrong: Vec<_> = wrong.map(|check| format!("{} is wrong by {:.1e}", check.operation, check.error)).collect();
    report["passed"] = wrong.is_empty().into();
    if !wrong.is_empty() {
        report["error"] = wrong.join(", ").into();
    }
    if times {
        report["gflops"] =
            matmul::gflops(&device, [256, 768, 768], Form::Forward, Precision::F32, false, 0.2).await?.into();
        report["peak_gflops"] = device.peak_gflops().into();
        if let Some((kernel, _)) = device.cpu {
            let peak = |precision| json!(device.peak_gflops_in(precision));
            report["bf16_peak_gflops"] = if multiplies_bf16(kernel) { peak(Precision::Bf16) } else { json!(null) };
            (report["int8_peak_gflops"], report["int8_instructions"]) =
                (peak(Precision::Int8), json!(integer_instructions(kernel)));
        }
    }
    out.result(&report, "")
}
