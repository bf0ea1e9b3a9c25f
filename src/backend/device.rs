//! Choosing and opening a device.

use super::choice::Candidates;
use super::cpu::Cpu;
use super::measurements::median;
use super::{Backend, Precision};
use crate::error::{ensure, error};
use crate::{ErrorKind, Progress, Result};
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
    /// The CPU or a real GPU: whichever is faster for the job, and has room for it.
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
    /// One of several GPUs, by its number or part of its name. `tilegrad doctor` lists them.
    pub adapter: Option<String>,
    /// For tests: `default` holds a GPU to WebGPU's default limits, `tiny` cuts all work as small as it can,
    /// `small-heap` runs out of memory early, and `no-f16` hides that type. With any of them, `Auto` considers a software GPU.
    #[doc(hidden)]
    pub gpu_limits: Option<String>,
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
    pub(crate) memory_limit: Option<u64>,
    /// For the CPU: its kernel and number of threads.
    pub(crate) cpu: Option<(Kernel, usize)>,
    #[cfg(feature = "gpu")]
    pub(crate) gpu: Option<Arc<super::gpu::Gpu>>,
    /// If `auto` found a GPU: that and the CPU, one of which this is.
    pub(super) candidates: Option<Arc<Candidates>>,
}

impl Device {
    /// Opens the device that `options` describe.
    pub async fn open(options: &DeviceOptions) -> Result<Self> {
        #[cfg(feature = "gpu")]
        let names_a_gpu_kernel = options.kernel.as_deref().is_some_and(super::gpu::is_kernel_name);
        #[cfg(not(feature = "gpu"))]
        let names_a_gpu_kernel = false;
        let wants_a_gpu = names_a_gpu_kernel || options.adapter.is_some();
        match options.kind {
            DeviceKind::Cpu => Self::open_cpu(options),
            DeviceKind::Auto if options.kernel.is_some() && !wants_a_gpu => Self::open_cpu(options),
            DeviceKind::Auto if !wants_a_gpu => Self::open_both(options).await.or_else(|error| {
                options.progress.notice(&format!("Using the CPU: {error}."));
                Self::open_cpu(options)
            }),
            DeviceKind::Auto | DeviceKind::Gpu => Self::open_gpu(options).await.map_err(|error| match error.kind() {
                ErrorKind::Device if options.kind == DeviceKind::Gpu => error!(Device, "{error}; use --device cpu"),
                _ => error,
            }),
        }
    }

    /// A browser's CPU is one thread of WebAssembly, so there a real GPU is taken unmeasured.
    async fn open_both(options: &DeviceOptions) -> Result<Self> {
        let gpu = Self::open_gpu(options).await?;
        #[cfg(all(feature = "gpu", not(target_arch = "wasm32")))]
        return Candidates::measure(Self::open_cpu(options)?, gpu, &options.progress).await;
        #[cfg(not(all(feature = "gpu", not(target_arch = "wasm32"))))]
        Ok(gpu)
    }

    #[cfg(feature = "gpu")]
    async fn open_gpu(options: &DeviceOptions) -> Result<Self> {
        let adapter = super::gpu::Adapter::find(options.adapter.as_deref()).await?;
        if adapter.is_software() {
            let name = adapter.name();
            ensure!(
                options.kind == DeviceKind::Gpu || options.gpu_limits.is_some(),
                Device,
                "{name} is a software GPU, which only --device gpu accepts"
            );
            options
                .progress
                .notice(&format!("{name} is a software GPU: its results are right, but the CPU is faster."));
        }
        Self::with_adapter(&adapter, options).await
    }

    #[cfg(not(feature = "gpu"))]
    async fn open_gpu(_: &DeviceOptions) -> Result<Self> {
        Err(error!(Device, "this build has no GPU support (feature `gpu`)"))
    }

    #[cfg(feature = "gpu")]
    pub(crate) async fn with_adapter(adapter: &super::gpu::Adapter, options: &DeviceOptions) -> Result<Self> {
        let (gpu, kernel) = adapter.open(options).await?;
        let (gpu, name) = (Arc::new(gpu), adapter.name() + if adapter.is_software() { " (software)" } else { "" });
        let (backend, memory_limit) = (gpu.clone(), options.memory_limit);
        Ok(Self { backend, name, kernel, memory_limit, cpu: None, gpu: Some(gpu), candidates: None })
    }

    /// A large GPU that runs nothing, and counts what it is given.
    #[cfg(all(feature = "gpu", not(target_arch = "wasm32")))]
    pub(crate) fn counting() -> Result<Self> {
        let (gpu, [name, kernel]) = (Arc::new(super::gpu::Gpu::counting()?), ["no GPU", "tiled"].map(str::to_owned));
        let (backend, memory_limit) = (gpu.clone(), Some(u64::MAX));
        Ok(Self { backend, name, kernel, memory_limit, cpu: None, gpu: Some(gpu), candidates: None })
    }

    /// The GPU that `options` select, once with each of `kernels` that it has. None, if `options` allow for that.
    pub(crate) async fn gpu_with_each(kernels: &[&str], options: &DeviceOptions) -> Result<Vec<Self>> {
        #[allow(unused_mut)]
        let mut devices = Vec::new();
        #[cfg(feature = "gpu")]
        match super::gpu::Adapter::find(options.adapter.as_deref()).await {
            _ if options.kind == DeviceKind::Cpu => {}
            Ok(adapter) if options.kind == DeviceKind::Gpu || !adapter.is_software() => {
                for kernel in
                    kernels.iter().map(|&kernel| kernel.to_owned()).filter(|kernel| adapter.kernels().contains(kernel))
                {
                    devices.push(
                        Self::with_adapter(&adapter, &DeviceOptions { kernel: Some(kernel), ..options.clone() })
                            .await?,
                    );
                }
            }
            Err(error) if options.kind == DeviceKind::Gpu || options.adapter.is_some() => return Err(error),
            _ => {}
        }
        let _ = (kernels, options);
        Ok(devices)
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
            #[cfg(feature = "gpu")]
            gpu: None,
            candidates: None,
        })
    }

    /// Runs `work` where issuing operations is cheapest: on the CPU, on one of the device's own threads,
    /// which saves each operation a hand-off.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.backend.run(work)
    }

    /// Measures the CPU's multiply-adds on registers alone, on all the device's threads, for about a twentieth of a
    /// second. `None` for a GPU.
    pub fn peak_gflops(&self) -> Option<f64> {
        self.peak_gflops_in(Precision::F32)
    }

    /// The same, with the instructions that its products use in `precision`.
    pub(crate) fn peak_gflops_in(&self, precision: Precision) -> Option<f64> {
        let (kernel, _) = self.cpu?;
        let burst = || {
            let (start, mut flop) = (web_time::Instant::now(), 0.0);
            while start.elapsed().as_micros() < 250 {
                flop += tilegrad_native::internal::multiply_add_loop(kernel, precision.number(), 20_000);
            }
            flop / start.elapsed().as_secs_f64() / 1e9
        };
        // On a busy machine, a mean would count the turns of other programs, and a short product could pass it. The
        // median also leaves out the turns of our own threads, so only one of those for each core may count.
        let rates = self.run(|| Ok(rayon::broadcast(|_| median((0..200).map(|_| burst()).collect())))).ok()?;
        let running = rates.len().min(thread_count(None).ok()?);
        Some(rates.iter().sum::<f64>() * running as f64 / rates.len() as f64)
    }

    /// The name of the kernel in use, such as `avx512`.
    pub fn kernel(&self) -> &str {
        &self.kernel
    }

    /// Its back end, in `precision` if it can be.
    pub(crate) fn backend_in(&self, precision: Precision) -> Result<Arc<dyn Backend>> {
        Ok(self.backend.rounding_to(precision)?.unwrap_or_else(|| self.backend.clone()))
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
