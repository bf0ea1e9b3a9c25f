//! Finding GPUs, and opening one.

use super::design::{Choices, Design};
use super::driver::Driver;
use super::memory::Pool;
use super::queue::Queue;
use super::{Gpu, Limits};
use crate::error::{ensure, error};
use crate::{DeviceOptions, Result};
use std::sync::Arc;
use wgpu::{DeviceType, Features};

/// The kernel that is the fastest design for each class of shape.
const TUNED: &str = "tiled";

/// Whether some GPU has a kernel of this name.
pub(crate) fn is_kernel_name(name: &str) -> bool {
    ["naive", "tiled", "cooperative"].iter().any(|start| name.to_lowercase().starts_with(start))
}

#[derive(Clone)]
pub(crate) struct Adapter {
    inner: wgpu::Adapter,
    info: wgpu::AdapterInfo,
}

impl Adapter {
    /// Every GPU that can compute, fastest kind first.
    pub async fn all() -> Vec<Self> {
        // In a browser without WebGPU there is nothing to ask.
        if cfg!(target_arch = "wasm32") && !wgpu::util::is_browser_webgpu_supported().await {
            return Vec::new();
        }
        let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
        (settings.backends, settings.flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
        // No `memory_budget_thresholds`: they would forbid a small heap to overflow. Plans go by `memory::Pool`.
        let instance = wgpu::Instance::new(settings.with_env());
        let found = if cfg!(target_arch = "wasm32") {
            let fastest = wgpu::RequestAdapterOptions {
                power_preference: wgpu::PowerPreference::HighPerformance,
                ..Default::default()
            };
            instance.request_adapter(&fastest).await.into_iter().collect()
        } else {
            instance.enumerate_adapters(wgpu::Backends::PRIMARY).await
        };
        let computes = |adapter: &wgpu::Adapter| {
            adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
        };
        let mut adapters: Vec<_> =
            found.into_iter().filter(computes).map(|inner| Self { info: inner.get_info(), inner }).collect();
        adapters.sort_by_key(|adapter| (adapter.is_software(), adapter.info.device_type != DeviceType::DiscreteGpu));
        adapters
    }

    /// The one that `wanted` names, by number or part of its name; or else the first.
    pub async fn find(wanted: Option<&str>) -> Result<Self> {
        let mut adapters = Self::all().await;
        Ok(adapters.swap_remove(Self::choose(&adapters, wanted)?))
    }

    /// Its place among `adapters`.
    pub fn choose(adapters: &[Self], wanted: Option<&str>) -> Result<usize> {
        ensure!(!adapters.is_empty(), Device, "no GPU was found (Vulkan, Metal, DX12 or WebGPU)");
        let found = match wanted.map(|wanted| (wanted.parse::<usize>(), wanted.to_lowercase())) {
            None => Some(0),
            Some((Ok(number), _)) if number < adapters.len() => Some(number),
            Some((_, part)) => adapters.iter().position(|adapter| adapter.name().to_lowercase().contains(&part)),
        };
        found.ok_or_else(|| {
            let known: Vec<_> =
                adapters.iter().enumerate().map(|(number, adapter)| format!("{number}: {}", adapter.name())).collect();
            error!(Usage, "--adapter {} names no GPU; there are {}", wanted.unwrap_or_default(), known.join("; "))
        })
    }

    pub fn name(&self) -> String {
        if self.info.name.is_empty() {
            "WebGPU".to_owned()
        } else {
            format!("{} on {:?}", self.info.name, self.info.backend)
        }
    }

    pub fn driver(&self) -> String {
        format!("{} {}", self.info.driver, self.info.driver_info).trim().to_owned()
    }

    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Every design that this GPU can run.
    fn designs(&self) -> Vec<Design> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let features = self.inner.features();
        let cooperates = features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP);
        let cooperative = |tile: usize, half: bool| {
            let fits = |shape: &wgpu::CooperativeMatrixProperties| {
                [8, 16].contains(&shape.m_size)
                    && [shape.n_size, shape.k_size] == [shape.m_size; 2]
                    && (shape.ab_type, shape.cr_type) == (if half { F16 } else { F32 }, F32)
            };
            let side = self
                .inner
                .cooperative_matrix_properties()
                .into_iter()
                .filter(fits)
                .map(|shape| shape.m_size as usize)
                .max()?;
            // Metal gives only a range of widths; where 32 is in it, that is the likeliest.
            let threads =
                4 * 32.min(self.info.subgroup_max_size).max(self.info.subgroup_min_size).clamp(8, 64) as usize;
            // Of 8 × 8 matrices, the large tile would take more than a subgroup's registers hold.
            (cooperates && tile <= 8 * side).then_some(Design::Cooperative { tile, side, threads, half })
        };
        let designs = [Design::Naive]
            .into_iter()
            .chain(Design::TILED)
            .chain(cooperative(64, false))
            .chain(Design::TILED_F16)
            .chain([64, 128].into_iter().filter_map(|tile| cooperative(tile, true)));
        designs.filter(|design| !design.is_half() || features.contains(Features::SHADER_F16)).collect()
    }

    /// The names that `--kernel` takes for this GPU. The first is the default.
    pub fn kernels(&self) -> Vec<String> {
        [TUNED.to_owned()].into_iter().chain(self.designs().into_iter().map(Design::name)).collect()
    }

    /// The device, and the name of its kernel.
    pub async fn open(&self, options: &DeviceOptions) -> Result<(Gpu, String)> {
        let (designs, kernel) = (self.designs(), options.kernel.as_deref().unwrap_or(TUNED).to_lowercase());
        let named = designs.iter().copied().find(|design| design.name() == kernel);
        ensure!(
            named.is_some() || kernel == TUNED,
            Usage,
            "no kernel named `{kernel}` runs on {}; the available ones are {}",
            self.name(),
            self.kernels().join(", ")
        );

        let required_limits = if options.gpu_limits.is_some() { wgpu::Limits::default() } else { self.inner.limits() };
        let limits = self.limits(&required_limits, options.gpu_limits.as_deref())?;
        let wanted = Features::SHADER_F16 | Features::SUBGROUP | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wanted & self.inner.features(),
            required_limits,
            // SAFETY: only cooperative matrices are experimental, and their kernel is checked before it is used.
            #[allow(unsafe_code)]
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = self
            .inner
            .request_device(&descriptor)
            .await
            .map_err(|cause| error!(Device, "cannot open {} ({cause})", self.name()))?;
        let queue = Queue::new(Some(Driver::new(device, queue)), limits)?;

        // Without a loss scale f16 would flush small gradients to zero, so by name it serves forward products alone.
        let mut choices = Choices::all(named.filter(|design| !design.is_half()).unwrap_or(Design::TILED[0]));
        choices.designs[0] = [named.unwrap_or(Design::TILED[0]); 3];
        let mut gpu = Gpu { driver: self.driver(), memory: Some(Pool::of(&self.inner)), ..Gpu::new(queue, choices)? };
        if designs.contains(&Design::TILED_F16[0]) && options.gpu_limits.as_deref() != Some("no-f16") {
            let untuned = Choices::all(named.filter(|design| design.is_half()).unwrap_or(Design::TILED_F16[0]));
            gpu.f16_choices = Some(Arc::new(move |_| Ok(untuned)));
        }
        #[cfg(not(target_arch = "wasm32"))]
        match named {
            Some(design @ Design::Cooperative { .. }) => super::tuning::verify(&gpu, design).await?,
            None if options.gpu_limits.is_none() => {
                let (identity, progress) = ([self.name(), self.driver()], options.progress.clone());
                super::tuning::Tuner { identity, designs, progress }.tune(&mut gpu).await?
            }
            _ => {}
        }
        Ok((gpu, kernel))
    }

    fn limits(&self, granted: &wgpu::Limits, preset: Option<&str>) -> Result<Limits> {
        // The kernels are written for WebGPU's defaults, which a native adapter need not reach.
        let needs = [
            ("storage buffers in a shader", granted.max_storage_buffers_per_shader_stage, 8),
            ("invocations in a workgroup", granted.max_compute_invocations_per_workgroup, 256),
            ("bytes of workgroup memory", granted.max_compute_workgroup_storage_size, 16 << 10),
        ];
        for (what, has, needed) in needs {
            ensure!(has >= needed, Device, "{} allows {has} {what}, and {needed} are needed", self.name());
        }
        let usual = Limits::binding(granted.max_storage_buffer_binding_size.min(granted.max_buffer_size));
        let limits = Limits {
            groups: usual.groups.min(granted.max_compute_workgroups_per_dimension as usize),
            iterations: if self.is_software() { 60_000 } else { usize::MAX },
            ..usual
        };
        match preset {
            None | Some("default" | "no-f16") => Ok(limits),
            Some("tiny") => Ok(Limits {
                shard_words: 600,
                transfer_words: 1000,
                groups: 3,
                depth: 32,
                submission_cost: 2e5,
                ..limits
            }),
            Some("small-heap") => Ok(Limits { heap_bytes: 128 << 20, ..limits }),
            Some(other) => Err(error!(Usage, "--gpu-limits is default, tiny, small-heap or no-f16, not {other}")),
        }
    }
}
