//! `tilegrad doctor`: a report fit to paste into a bug.

use super::Out;
use super::flags::DeviceFlags;
use crate::backend::Form;
use crate::bench::{conformance, matmul};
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
        let (options, mut failed) = (self.device.options(), Vec::new());
        if options.kernel.is_some() {
            self.examine(out, &self.device.open().await?, &mut failed).await?;
        }
        for &kernel in
            Kernel::available().iter().filter(|_| options.kernel.is_none() && options.kind != DeviceKind::Gpu)
        {
            self.examine(out, &Device::with_cpu_kernel(kernel, options.threads)?, &mut failed).await?;
        }
        if options.kernel.is_none() && options.kind != DeviceKind::Cpu {
            self.examine_gpus(out, &mut failed).await?;
        }
        ensure!(
            failed.is_empty(),
            Device,
            "these kernels give wrong results here: {}; avoid them with --kernel, and please report this output",
            failed.join(", ")
        );
        out.text("\nEvery kernel matches its plain twin.")
    }

    #[cfg(not(feature = "gpu"))]
    async fn examine_gpus(&self, out: Out, _: &mut [String]) -> Result<()> {
        ensure!(self.device.device != DeviceKind::Gpu, Device, "this build has no GPU support (feature `gpu`)");
        out.text("\nThis build has no GPU support.")
    }

    /// Lists them all, and examines each kernel of those that could be chosen.
    #[cfg(feature = "gpu")]
    async fn examine_gpus(&self, out: Out, failed: &mut Vec<String>) -> Result<()> {
        use crate::backend::gpu::Adapter;
        let (options, mut adapters) = (self.device.options(), Adapter::all().await);
        out.text(if adapters.is_empty() { "\nNo GPU was found." } else { "" })?;
        for (number, adapter) in adapters.iter().enumerate() {
            let (name, driver, software, kernels) =
                (adapter.name(), adapter.driver(), adapter.is_software(), adapter.kernels());
            let note = if software {
                "\n  a software GPU: examined only with --device gpu, and its speed says nothing of a real one's"
            } else {
                ""
            };
            let line = format!("GPU {number}: {name}, {driver}\n  kernels: {}{note}", kernels.join(", "));
            out.result(
                &json!({ "adapter": number, "name": name, "driver": driver, "software": software, "kernels": kernels }),
                line,
            )?;
        }
        if options.adapter.is_some() || options.kind == DeviceKind::Gpu {
            adapters = vec![Adapter::find(options.adapter.as_deref()).await?];
        }
        for adapter in adapters.iter().filter(|adapter| !adapter.is_software() || options.kind == DeviceKind::Gpu) {
            for kernel in adapter.kernels() {
                let options = crate::DeviceOptions { kernel: Some(kernel.clone()), ..options.clone() };
                match async { self.examine(out, &Device::with_adapter(adapter, &options).await?, failed).await }.await {
                    Err(error) if error.kind() == crate::ErrorKind::Device => {
                        let report = json!({ "device": "gpu", "device_name": adapter.name(), "kernel": kernel, "passed": false, "error": error.to_string() });
                        out.result(&report, format_args!("\n{}, {kernel} kernel\n  FAILED: {error}", adapter.name()))?;
                        failed.push(kernel);
                    }
                    result => result?,
                }
            }
        }
        Ok(())
    }

    async fn examine(&self, out: Out, device: &Device, failed: &mut Vec<String>) -> Result<()> {
        let checks = conformance::run(device).await?;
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
                matmul::gflops(device, [256, 768, 768], Form::Forward, crate::Precision::F32, false, 0.2).await?,
                device.peak_gflops(),
            );
            lines += &format!(
                "\n  256x768x768 at {gflops:.0} GFLOP/s{}",
                peak.map_or(String::new(), |peak| format!("; the peak is {peak:.0}"))
            );
            (report["gflops"], report["peak_gflops"]) = (gflops.into(), peak.into());
        }
        failed.extend((!passed).then(|| device.kernel().to_owned()));
        out.result(&report, lines)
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
