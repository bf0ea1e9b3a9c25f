//! Choosing and opening a device.

use super::Backend;
use super::cpu::Cpu;
use crate::error::{ensure, error};
use crate::{Progress, Result};
use std::sync::Arc;
use tilegrad_native::Kernel;

const MAX_THREADS: usize = 1024;

/// The number asked for, or one for each core that the process may use.
pub(crate) fn thread_count(threads: Option<usize>) -> Result<usize> {
    let threads =
        threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS));
    ensure!((1..=MAX_THREADS).contains(&threads), Usage, "--threads must be from 1 to {MAX_THREADS}");
    Ok(threads)
}

/// Which kind of device to compute on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A real GPU if there is one, and otherwise the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// A GPU, even a software one.
    Gpu,
}

/// How to pick a [`Device`]. Start from the default and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// The kind of device.
    pub kind: DeviceKind,
    /// A kernel by name, instead of the fastest. `tilegrad doctor` lists them.
    pub kernel: Option<String>,
    /// CPU threads. The default is one for each core that the process may use.
    pub threads: Option<usize>,
    /// The most bytes that a job may plan for. The default is what the device has free, where it can tell.
    pub memory_limit: Option<u64>,
    /// Where notices go.
    pub progress: Progress,
}

/// A CPU or GPU to compute on. Clones share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) name: String,
    pub(crate) kernel: String,
    memory_limit: Option<u64>,
    /// For the CPU: its kernel and number of threads.
    pub(crate) cpu: Option<(Kernel, usize)>,
}

impl Device {
    /// Opens the device that `options` describe.
    pub async fn open(options: &DeviceOptions) -> Result<Self> {
        match options.kind {
            DeviceKind::Gpu => Err(error!(Device, "this build has no GPU support; use --device cpu")),
            DeviceKind::Auto | DeviceKind::Cpu => Self::open_cpu(options),
        }
    }

    /// The CPU, with its fastest kernel and all its cores.
    pub fn cpu() -> Result<Self> {
        Self::open_cpu(&DeviceOptions::default())
    }

    fn open_cpu(options: &DeviceOptions) -> Result<Self> {
        let kernel = options.kernel.as_deref().map_or(Ok(Kernel::best()), Kernel::named)?;
        Ok(Self { memory_limit: options.memory_limit, ..Self::with_cpu_kernel(kernel, options.threads)? })
    }

    pub(crate) fn with_cpu_kernel(kernel: Kernel, threads: Option<usize>) -> Result<Self> {
        let threads = thread_count(threads)?;
        Ok(Self {
            backend: Arc::new(Cpu::new(kernel, threads)?),
            name: format!("CPU, {threads} thread{}", if threads == 1 { "" } else { "s" }),
            kernel: kernel.name().to_owned(),
            memory_limit: None,
            cpu: Some((kernel, threads)),
        })
    }

    /// The name of the kernel in use, such as `avx512`.
    pub fn kernel(&self) -> &str {
        &self.kernel
    }

    pub(crate) fn free_memory(&self) -> Option<u64> {
        self.memory_limit.or_else(|| self.backend.free_memory())
    }

    /// `cpu` or `gpu`.
    pub(crate) fn kind(&self) -> &'static str {
        if self.cpu.is_some() { "cpu" } else { "gpu" }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {} kernel", self.name, self.kernel)
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Device({self})")
    }
}
