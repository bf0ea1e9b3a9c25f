//! `tilegrad doctor`: a report fit to paste into a bug. It runs no kernel and loads no driver itself.

mod child;
mod probes;

use super::Out;
use super::flags::{DeviceFlags, output_path};
use crate::error::{ensure, error};
use crate::files::{read_json, write_json};
use crate::formats::run_folder::check_replaceable;
use crate::{DeviceKind, Result};
use indicatif::HumanBytes;
use probes::{Gpu, Probe};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tilegrad_native::Kernel;

/// With the time that it takes to stop a child, a report is written within three minutes.
const REPORT_TIME: Duration = Duration::from_secs(170);
/// Names a report's version, and tells one from any other file.
const REPORT_KEY: &str = "tilegrad_report";
const LADDER: &str = "bench ladder --millis 100";
const TRAINING: &str = "bench train --model mini --batch-size 4 --seq-len 64 --steps 3";

#[derive(clap::Args)]
pub(super) struct Doctor {
    /// Only check; time nothing
    #[arg(long)]
    no_timing: bool,
    /// Also time the ladder and a training step on each device, and write it all to a file to send us
    #[arg(long, value_name = "FILE", conflicts_with = "no_timing", value_parser = output_path())]
    report: Option<PathBuf>,
    /// Replace that file, even if it is not an earlier report
    #[arg(long, requires = "report")]
    overwrite: bool,
    /// Seconds after which a kernel counts as hung (default: 120, or 600 on a software GPU, which is slow to compile)
    #[arg(long, value_name = "S", value_parser = clap::value_parser!(u16).range(1..))]
    time_limit: Option<u16>,
    #[arg(long, hide = true)]
    probe: Option<Probe>,
    #[command(flatten)]
    device: DeviceFlags,
}

/// The CPU, or one GPU.
struct Subject {
    kind: &'static str,
    name: String,
    /// What selects it for a child.
    flags: String,
    /// The one that is used by default comes first.
    kernels: Vec<String>,
    is_software: bool,
}

struct Examination<'a> {
    doctor: &'a Doctor,
    out: Out,
    started: Instant,
    report: Value,
    failed: Vec<String>,
}

impl Doctor {
    pub async fn run(self, out: Out) -> Result<()> {
        match self.probe {
            Some(Probe::Gpus) => return probes::list_gpus(out, &self.device).await,
            Some(Probe::Kernel) => return probes::examine_kernel(out, &self.device, !self.no_timing).await,
            None => {}
        }
        let report = json!({ REPORT_KEY: 1, "machine": describe_machine(out)?, "gpus": [], "kernels": [], "ladders": [], "training": [] });
        if let Some(path) = &self.report {
            let is_report = path.is_file() && read_json::<Value>(path).is_ok_and(|old| old.get(REPORT_KEY).is_some());
            check_replaceable(std::slice::from_ref(path), self.overwrite || is_report)?;
        }
        let mut examination = Examination { doctor: &self, out, started: Instant::now(), report, failed: Vec::new() };
        examination.save()?;
        examination.examine_all()?;
        self.report.iter().try_for_each(|path| out.text(format_args!("\nThe report is in {}.", path.display())))?;
        ensure!(
            examination.failed.is_empty(),
            Device,
            "these fail or give wrong results here: {}; avoid them with --kernel or --device, and please report this output",
            examination.failed.join(", ")
        );
        out.text("\nEvery kernel that was tried matches its plain twin.")
    }
}

impl Examination<'_> {
    fn examine_all(&mut self) -> Result<()> {
        let subjects = self.subjects()?;
        // A report may run out of time, so what tells the most comes first.
        let first = |subject: &Subject| if self.doctor.report.is_some() { 1 } else { subject.kernels.len() };
        for subject in &subjects {
            subject.kernels[..first(subject)].iter().try_for_each(|kernel| self.examine(subject, kernel))?;
        }
        if self.doctor.report.is_some() {
            subjects.iter().try_for_each(|subject| self.benchmark(subject, "training", TRAINING))?;
            subjects.iter().try_for_each(|subject| self.benchmark(subject, "ladders", LADDER))?;
            for subject in &subjects {
                subject.kernels[1..].iter().try_for_each(|kernel| self.examine(subject, kernel))?;
            }
        }
        Ok(())
    }

    /// The devices and kernels that the flags select.
    fn subjects(&mut self) -> Result<Vec<Subject>> {
        let DeviceFlags { device, kernel, .. } = &self.doctor.device;
        let mut subjects = Vec::new();
        if *device != DeviceKind::Gpu {
            let kernels = Kernel::available().iter().map(|kernel| kernel.name().to_owned());
            let mut kernels: Vec<_> = kernels.collect();
            kernels.rotate_right(usize::from(self.doctor.report.is_some()));
            subjects.push(Subject {
                kind: "cpu",
                name: "CPU".to_owned(),
                flags: "--device=cpu".to_owned(),
                kernels,
                is_software: false,
            });
        }
        let is_cpu_kernel = kernel.as_deref().is_some_and(|kernel| Kernel::named(kernel).is_ok());
        if *device == DeviceKind::Gpu || (*device == DeviceKind::Auto && !is_cpu_kernel) {
            subjects.extend(self.list_gpus()?.into_iter().filter(|gpu| gpu.chosen).map(|gpu| {
                let flags = format!("--device=gpu --adapter={}", gpu.adapter);
                Subject { kind: "gpu", name: gpu.name, flags, kernels: gpu.kernels, is_software: gpu.software }
            }));
        }
        let Some(wanted) = kernel else { return Ok(subjects) };
        let known: Vec<_> = subjects.iter().flat_map(|subject| subject.kernels.clone()).collect();
        subjects.iter_mut().for_each(|subject| subject.kernels.retain(|kernel| kernel.eq_ignore_ascii_case(wanted)));
        let subject = subjects.into_iter().find(|subject| !subject.kernels.is_empty());
        let unknown =
            || error!(Usage, "no kernel named `{wanted}` runs here; the available ones are {}", known.join(", "));
        Ok(vec![subject.ok_or_else(unknown)?])
    }

    fn list_gpus(&mut self) -> Result<Vec<Gpu>> {
        let flags = &self.doctor.device;
        let kind = if flags.device == DeviceKind::Gpu { "gpu" } else { "auto" };
        let adapter = flags.adapter.as_ref().map(|adapter| format!("--adapter={adapter}"));
        let child::Outcome { lines, failure, .. } =
            self.run_child(&format!("doctor --probe=gpus --device={kind}"), adapter, false)?;
        let gpus: Vec<Gpu> = lines.into_iter().filter_map(|line| serde_json::from_value(line).ok()).collect();
        self.out.text(match gpus.is_empty() && failure.is_none() {
            true if cfg!(feature = "gpu") => "\nNo GPU was found.",
            true => "\nThis build has no GPU support.",
            false => "",
        })?;
        for gpu @ Gpu { adapter, name, driver, software, kernels, .. } in &gpus {
            let note = if *software {
                "\n  a software GPU: examined only with --device gpu, and its speed says nothing of a real one's"
            } else {
                ""
            };
            self.add(
                "gpus",
                json!(gpu),
                format!("GPU {adapter}: {name}, {driver}\n  kernels: {}{note}", kernels.join(", ")),
            )?;
        }
        if let Some(failure) = failure {
            self.failed.push(format!("looking for GPUs ({failure})"));
            let line = json!({ "device": "gpu", "passed": false, "error": failure });
            self.add("gpus", line, format!("Looking for GPUs\n  FAILED: {failure}"))?;
        }
        Ok(gpus)
    }

    fn examine(&mut self, subject: &Subject, kernel: &str) -> Result<()> {
        let timing = if self.doctor.no_timing { "--no-timing" } else { "" };
        let mut line =
            json!({ "device": subject.kind, "device_name": subject.name, "kernel": kernel, "passed": false });
        let command = format!("doctor --probe=kernel {} --kernel={kernel} {timing}", subject.flags);
        let child::Outcome { mut lines, failure, .. } = self.run_child(&command, None, subject.is_software)?;
        line = lines.pop().unwrap_or(line);
        if let Some(failure) = failure {
            // One that was only cut short by the report's time has neither passed nor failed.
            (line["passed"], line["error"]) =
                (json!(Some(false).filter(|_| !self.time_left().is_zero())), failure.into());
        }
        self.failed.extend((line["passed"] == false).then(|| kernel.to_owned()));
        let text = kernel_text(&line);
        self.add("kernels", line, text)
    }

    fn benchmark(&mut self, subject: &Subject, section: &str, command: &str) -> Result<()> {
        let child::Outcome { lines, failure, .. } =
            self.run_child(&format!("{command} {}", subject.flags), None, subject.is_software)?;
        let mut text = format!("\n{}: {command}", subject.name);
        for line in &lines {
            let step = || format!("{:.1} ms a step", line["step_ms"].as_f64().unwrap_or(f64::NAN));
            let (what, gflops) = (line["rung"].as_str().map_or_else(step, str::to_owned), line["gflops"].as_f64());
            text += &format!("\n  {what:28}{:10.1} GFLOP/s", gflops.unwrap_or(f64::NAN));
        }
        if let Some(failure) = &failure {
            text += &format!("\n  FAILED: {failure}");
            self.failed.extend((!self.time_left().is_zero()).then(|| format!("`{command}` on {}", subject.name)));
        }
        let line = json!({ "device": subject.kind, "device_name": subject.name, "command": command, "results": lines, "error": failure });
        self.add(section, line, text)
    }

    fn time_left(&self) -> Duration {
        self.doctor.report.as_ref().map_or(Duration::MAX, |_| REPORT_TIME.saturating_sub(self.started.elapsed()))
    }

    /// `command` is split at spaces, and `argument` is not.
    fn run_child(&self, command: &str, argument: Option<String>, is_software: bool) -> Result<child::Outcome> {
        let seconds = self.doctor.time_limit.unwrap_or(if is_software { 600 } else { 120 });
        let limit = self.time_left().min(Duration::from_secs(seconds.into()));
        if limit.is_zero() {
            let failure = Some("it was not tried, since the report's three minutes were up".to_owned());
            return Ok(child::Outcome { lines: Vec::new(), failure, is_misuse: false });
        }
        let words = command.split_whitespace().map(str::to_owned);
        let outcome = child::run(&words.chain(argument).chain(self.doctor.device.limits()).collect::<Vec<_>>(), limit);
        ensure!(!outcome.is_misuse, Usage, "{}", outcome.failure.unwrap_or_default());
        Ok(outcome)
    }

    /// Prints a finding. The file has it at once, in case the next kernel freezes the whole machine.
    fn add(&mut self, section: &str, line: Value, text: String) -> Result<()> {
        self.out.result(&line, text)?;
        self.report[section].as_array_mut().expect("the report has every section").push(line);
        self.save()
    }

    fn save(&mut self) -> Result<()> {
        self.report["seconds"] = self.started.elapsed().as_secs().into();
        self.doctor.report.iter().try_for_each(|path| write_json(path, &self.report))
    }
}

fn kernel_text(line: &Value) -> String {
    let text = |field: &str| line[field].as_str().unwrap_or_default();
    let mut lines = format!("\n{}, {} kernel", text("device_name"), text("kernel"));
    if let Some(checks) = line["checks"].as_array() {
        let cases: u64 = checks.iter().filter_map(|check| check["cases"].as_u64()).sum();
        let worst = checks.iter().map(|check| check["error"].as_f64().unwrap_or(f64::INFINITY)).fold(0.0, f64::max);
        let verdict = if line["passed"] == true { "ok: " } else { "" };
        lines += &format!("\n  {verdict}{cases} checks of {} operations, largest error {worst:.1e}", checks.len());
    }
    if line["passed"] != true {
        lines += &format!("\n  {}: {}", if line["passed"] == false { "FAILED" } else { "skipped" }, text("error"));
    }
    if let Some(gflops) = line["gflops"].as_f64() {
        let peak = line["peak_gflops"].as_f64().map_or(String::new(), |peak| format!("; the peak is {peak:.0}"));
        lines += &format!("\n  256x768x768 at {gflops:.0} GFLOP/s{peak}");
        lines.extend(line["bf16_peak_gflops"].as_f64().map(|peak| format!(", {peak:.0} in bf16")));
        let with = text("int8_instructions");
        lines.extend(line["int8_peak_gflops"].as_f64().map(|peak| format!(", and {peak:.0} in int8 with {with}")));
    }
    lines
}

fn describe_machine(out: Out) -> Result<Value> {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything()),
    );
    let (version, arch, memory) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH, system.total_memory());
    let os = System::long_os_version().unwrap_or_else(|| std::env::consts::OS.to_owned());
    let (processor, cores) = (crate::backend::processor(), system.cpus().len());
    let kernels: Vec<_> = Kernel::available().iter().map(|kernel| kernel.name()).collect();
    let machine = json!({ "version": version, "os": os, "arch": arch, "processor": processor, "cores": cores, "memory_bytes": memory, "cpu_kernels": kernels });
    let (memory, kernels) = (HumanBytes(memory), kernels.join(", "));
    let text = format!(
        "tilegrad {version} on {os}, {arch}\n{processor}, {cores} logical cores, {memory}\nCPU kernels: {kernels}"
    );
    out.result(&machine, text).map(|()| machine)
}
