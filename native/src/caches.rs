//! How much second-level cache each thread has, which decides how large a product's blocks are.

use std::sync::OnceLock;

/// Where the processor does not say, as in a browser.
const USUAL: usize = 512 << 10;

/// In bytes. Cores of two kinds may give either one's, so nothing that changes a result may depend on it.
pub(crate) fn second_level_cache() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| reported().filter(|&bytes| bytes > 0).unwrap_or(USUAL).clamp(256 << 10, 3 << 20))
}

/// Intel and AMD describe each cache in the same way, under different leaves. The two threads of a core are counted as
/// one, since virtual machines misreport them.
#[cfg(target_arch = "x86_64")]
fn reported() -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    let leaves = [4, 0x8000_001d].into_iter().filter(|&leaf| __cpuid(leaf & 0x8000_0000).eax >= leaf);
    let mut caches = leaves.flat_map(|leaf| (0..8).map(move |index| __cpuid_count(leaf, index)));
    let cache = caches.find(|cache| cache.eax & 31 != 0 && cache.eax >> 5 & 7 == 2)?;
    let [ways, partitions, line, sets, sharing] =
        [cache.ebx >> 22, cache.ebx >> 12 & 0x3ff, cache.ebx & 0xfff, cache.ecx, cache.eax >> 14 & 0xfff]
            .map(|less_one| less_one as usize + 1);
    Some((ways * partitions * line).checked_mul(sets)? / sharing.div_ceil(2))
}

#[cfg(all(target_arch = "aarch64", target_os = "macos"))]
fn reported() -> Option<usize> {
    let [bytes, sharing] = ["hw.perflevel0.l2cachesize", "hw.perflevel0.cpusperl2"].map(crate::arch::apple::number);
    bytes.checked_div(sharing).map(|bytes| bytes as usize)
}

/// Linux has a size such as `1024K`, and a mask of the cores that share it.
#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_os = "macos"))))]
fn reported() -> Option<usize> {
    let read = |name| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index2/{name}")).ok();
    let kib: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
    let sharing: u32 =
        read("shared_cpu_map")?.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
    kib.checked_mul(1024)?.checked_div(sharing as usize)
}
