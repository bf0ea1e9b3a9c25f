//! One file for each instruction set, and the list of those that this processor runs.

#[cfg(all(target_arch = "aarch64", any(target_os = "macos", target_os = "linux")))]
mod amx;
pub(crate) mod apple;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(avx512_model)]
mod avx512_model;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
#[cfg(all(target_arch = "aarch64", any(target_os = "macos", target_os = "linux")))]
pub(crate) mod probe;
#[cfg(all(target_arch = "aarch64", any(target_os = "macos", target_os = "linux")))]
mod sme;
#[cfg(all(target_arch = "aarch64", any(target_os = "macos", target_os = "linux")))]
mod unit;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub(crate) mod wasm;

use crate::Kernel;
use crate::matmul::micro::Integers;

/// The vector instructions that a kernel uses for everything but large matrix products.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    Wasm(wasm::Wasm),
}

impl Isa {
    /// Its ways to multiply 8-bit integers that this processor has, slowest first. There is at least one.
    pub fn integers(self) -> Vec<&'static Integers> {
        let listed: &[(&Integers, bool)] = match self {
            Self::Portable(_) => &[(&portable::PLAIN, true)],
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => {
                &[(&avx2::PAIRS, true), (&avx2::VNNI, cfg!(avx512_model) || is_x86_feature_detected!("avxvnni"))]
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => {
                &[(&avx512::PAIRS, true), (&avx512::VNNI, cfg!(avx512_model) || is_x86_feature_detected!("avx512vnni"))]
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => {
                let has_dots = std::arch::is_aarch64_feature_detected!("dotprod");
                let has_matrices = has_dots && std::arch::is_aarch64_feature_detected!("i8mm");
                &[(&neon::WIDENING, true), (&neon::DOTPROD, has_dots), (&neon::I8MM, has_matrices)]
            }
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Self::Wasm(_) => &[(&wasm::DOTS, true)],
        };
        listed.iter().filter_map(|&(integers, present)| present.then_some(integers)).collect()
    }
}

/// Every kernel that runs here, slowest first.
pub(crate) fn detect() -> Vec<Kernel> {
    #[allow(unused_mut)]
    let mut kernels = vec![Kernel::new("portable", Isa::Portable(portable::Portable), &portable::F32)];
    #[cfg(target_arch = "x86_64")]
    {
        kernels.extend(avx2::Avx2::detect().map(|s| Kernel::new("avx2", Isa::Avx2(s), &avx2::F32)));
        let avx512 =
            |s: avx512::Avx512| Kernel { bf16: s.bf16(), ..Kernel::new("avx512", Isa::Avx512(s), &avx512::F32) };
        kernels.extend(avx512::Avx512::detect().map(avx512));
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(s) = neon::Neon::detect() {
        let neon = Kernel { bf16: s.bf16(), ..Kernel::new("neon", Isa::Neon(s), &neon::F32) };
        kernels.push(neon);
        #[cfg(any(target_os = "macos", target_os = "linux"))]
        kernels.extend(probe::matrix_kernels(neon));
    }
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    kernels.push(Kernel::new("wasm", Isa::Wasm(wasm::Wasm), &wasm::F32));
    kernels
}

/// Asks for `value` to be brought into the nearest cache.
#[inline(always)]
pub fn prefetch_value<T>(value: &T) {
    prefetch_nearest(std::ptr::from_ref(value).cast());
}

/// As [`prefetch`], into the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_nearest(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, and every 64-bit Arm processor has it.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Asks for the cache line at `address` to be brought near. It never faults, whatever the address.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint, and every 64-bit Arm processor has it.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
