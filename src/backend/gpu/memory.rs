//! How much memory a plan may count on. wgpu does not tell, so a card's own API is asked.

use crate::backend::free_system_memory;
use wgpu::{Backend, DeviceType};

/// Where a GPU's buffers lie.
#[derive(Clone)]
pub(super) struct Pool {
    adapter: wgpu::Adapter,
    kind: (Backend, DeviceType),
}

impl Pool {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        Self { adapter: adapter.clone(), kind: (info.backend, info.device_type) }
    }

    /// Bytes that could still be allocated, if that can be told.
    pub fn free(&self) -> Option<u64> {
        budget(self.kind, free_system_memory(), vulkan_heap(&self.adapter).or_else(|| dx12_heap(&self.adapter)))
    }
}

/// From what is free in the system, and in the heap that takes the buffers.
pub(super) fn budget(kind: (Backend, DeviceType), system: Option<u64>, heap: Option<u64>) -> Option<u64> {
    match kind {
        (Backend::BrowserWebGpu, _) => None,
        // Metal's working set is two thirds of the memory on many Macs. Beyond it, work pages or is killed.
        (Backend::Metal, DeviceType::IntegratedGpu) => system.map(|bytes| bytes / 3 * 2),
        // Its own heap may be a token 256 MB that overflows into the system's. If it does not, allocating fails.
        (_, DeviceType::IntegratedGpu | DeviceType::Cpu) => system,
        // The rest is for staging, pipelines and the allocator's blocks.
        _ => heap.map(|bytes| bytes / 100 * 95),
    }
}

/// What the driver would still give this process of the first heap that is on the card.
#[cfg(any(windows, target_os = "linux"))]
#[allow(unsafe_code)]
fn vulkan_heap(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::vk;
    // SAFETY: the adapter is only read, while its guard lives.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, capabilities) = (adapter.shared_instance(), adapter.physical_device_capabilities());
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 || !capabilities.supports_extension(ash::ext::memory_budget::NAME) {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the device is this instance's, Vulkan 1.1 has the function, and the device has the extension.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties);
    }
    let mut types = properties.memory_properties.memory_types_as_slice().iter();
    let heap = types.find(|kind| kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL))?.heap_index;
    Some(budget.heap_budget[heap as usize].saturating_sub(budget.heap_usage[heap as usize]))
}

#[cfg(not(any(windows, target_os = "linux")))]
fn vulkan_heap(_: &wgpu::Adapter) -> Option<u64> {
    None
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn dx12_heap(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the adapter is only read, while its guard lives.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // The default group of segments is the card's own.
    let heap = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
    Some(heap.Budget.saturating_sub(heap.CurrentUsage))
}

#[cfg(not(windows))]
fn dx12_heap(_: &wgpu::Adapter) -> Option<u64> {
    None
}
