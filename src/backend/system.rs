//! What the system says of its memory, and of this process's.

/// Memory that the system, and any container around us, could still give.
pub(crate) fn free_system_memory() -> Option<u64> {
    #[cfg(not(target_arch = "wasm32"))]
    {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's page cache counts as used but gives way, so only its resident memory is taken off.
        let in_container =
            system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        // macOS compresses and swaps on demand, and reports little as available even when idle.
        let free = if cfg!(target_os = "macos") {
            system.total_memory()
        } else {
            system.available_memory() + system.free_swap()
        };
        Some(free.min(in_container)).filter(|&bytes| bytes > 0)
    }
    #[cfg(target_arch = "wasm32")]
    Some(3500 << 20) // of the 4 GiB that 32 bits address; what has been freed cannot be told from what is held
}

/// glibc keeps what has been freed, such as all that parsing a tokenizer took, until it is told otherwise.
#[allow(unsafe_code)]
pub(crate) fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it gives back only pages that no allocation uses.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The memory that this process holds now, and the most that it has held, as far as the system tells.
pub(crate) fn resident_memory() -> Option<[u64; 2]> {
    #[cfg(target_os = "linux")]
    {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let bytes = |field| {
            let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
            kib.parse::<u64>().ok().map(|kib| kib << 10)
        };
        Some([bytes("VmRSS:")?, bytes("VmHWM:")?])
    }
    #[cfg(not(any(target_os = "linux", target_arch = "wasm32")))]
    {
        use sysinfo::{ProcessRefreshKind, ProcessesToUpdate};
        let (mut system, id) = (sysinfo::System::new(), sysinfo::get_current_pid().ok()?);
        let wanted = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
        Some([system.process(id)?.memory(); 2])
    }
    #[cfg(target_arch = "wasm32")]
    None
}

/// The processor's name.
#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn processor() -> String {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned()
}
