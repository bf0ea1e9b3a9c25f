//! `tilegrad doctor`: a report fit to paste into a bug.

use super::Out;
use super::flags::DeviceFlags;
use crate::backend::Form;
use crate::bench::{conformance, limits, matmul};
use crate::error::ensure;
use crate::{Device, DeviceKind, Result};
use indicatif::HumanBytes;
use serde_json::json;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tilegrad_native::Kernel;

#[derive(clap::Args)]
pub(super) struct Doctor {
    /// Only check; time nothing
    #[arg(long)]
    no_timing: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Doctor {
    pub async fn run(self, out: Out) -> Result<()> {
        describe_machine(out)?;
        let mut failed = Vec::new();
        for device in self.devices().await? {
            if !self.examine(out, &device).await? {
                failed.push(device.kernel().to_owned());
            }
        }
        ensure!(
            failed.is_empty(),
            Device,
            "these kernels give wrong results here: {}; avoid them with --kernel, and please report this output",
            failed.join(", ")
        );
        out.text("\nEvery kernel matches its plain twin.")
    }

    async fn devices(&self) -> Result<Vec<Device>> {
        if self.device.kernel.is_some() || self.device.device == DeviceKind::Gpu {
            return Ok(vec![self.device.open().await?]);
        }
        Kernel::available().iter().map(|&kernel| Device::with_cpu_kernel(kernel, self.device.threads)).collect()
    }

    async fn examine(&self, out: Out, device: &Device) -> Result<bool> {
        let checks = conformance::run(&*device.backend).await?;
        let passed = checks.iter().all(conformance::Check::passed);
        let (cases, worst) =
            checks.iter().fold((0, 0.0f64), |(cases, worst), check| (cases + check.cases, worst.max(check.error)));
        let mut lines = format!(
            "\n{device}\n  {}: {cases} checks of {} operations, largest error {worst:.1e}",
            if passed { "ok" } else { "FAILED" },
            checks.len()
        );
        for check in checks.iter().filter(|check| !check.passed()) {
            lines += &format!("\n  {} is wrong by {:.1e}", check.operation, check.error);
        }
        let mut report = json!({ "device": device.kind(), "device_name": device.name, "kernel": device.kernel(), "passed": passed, "checks": checks });
        if !self.no_timing {
            let (gflops, peak) = (
                matmul::gflops(device, [256, 768, 768], Form::Forward, false, 0.2).await?,
                limits::peak_gflops(device),
            );
            lines += &format!(
                "\n  256x768x768 at {gflops:.0} GFLOP/s{}",
                peak.map_or(String::new(), |peak| format!("; the peak is {peak:.0}"))
            );
            (report["gflops"], report["peak_gflops"]) = (gflops.into(), peak.into());
        }
        out.result(&report, lines).map(|()| passed)
    }
}

fn describe_machine(out: Out) -> Result<()> {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything()),
    );
    let (version, arch, memory) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH, system.total_memory());
    let os = System::long_os_version().unwrap_or_else(|| std::env::consts::OS.to_owned());
    let (processor, cores) = (system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()), system.cpus().len());
    let kernels: Vec<_> = Kernel::available().iter().map(|kernel| kernel.name()).collect();
    out.result(
        &json!({ "version": version, "os": os, "arch": arch, "processor": processor, "cores": cores, "memory_bytes": memory, "cpu_kernels": kernels }),
        format_args!("tilegrad {version} on {os}, {arch}\n{processor}, {cores} logical cores, {}\nCPU kernels: {}", HumanBytes(memory), kernels.join(", ")),
    )
}
