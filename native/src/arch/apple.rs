//! Which matrix units an Apple chip may use, as a pure function of what macOS reports.

/// The values of `sysctl`. A missing key is zero.
#[derive(Clone, Debug, Default)]
pub struct Sysctl {
    /// `machdep.cpu.brand_string`.
    pub brand: String,
    /// `hw.cpufamily`.
    pub family: u32,
    /// `kern.hv_vmm_present`.
    pub guest: u32,
    /// `hw.optional.arm.FEAT_SME`.
    pub sme: u32,
    /// `hw.perflevel0.physicalcpu`.
    pub fast_cores: u32,
    /// `hw.perflevel0.cpusperl2`.
    pub cores_per_cluster: u32,
}

/// The generations of AMX that differ for a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amx {
    /// f32 and f16, with paired loads.
    M1,
    /// M2 to M4: also bf16, and quad loads.
    M2,
}

/// What may be tried on a chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Units {
    pub amx: Option<Amx>,
    pub sme: bool,
    /// Clusters of fast cores. Each has one unit.
    pub clusters: usize,
}

impl Sysctl {
    /// AMX is undocumented, so only on chips known to have it, and never in a virtual machine.
    pub fn units(&self) -> Units {
        let amx = match self.family {
            0x1b58_8bb3 => Some(Amx::M1),
            0xda33_d83d => Some(Amx::M2),
            0xfa33_415e | 0x5f4d_ea93 | 0x7201_5832 => Some(Amx::M2), // M3, Pro and Max
            0x6f51_29ac | 0x17d5_b93a => Some(Amx::M2),               // M4, and Pro or Max
            _ => None,
        };
        let guest = self.guest != 0 || self.brand.contains("(Virtual)");
        let clusters =
            if self.cores_per_cluster == 0 { 1 } else { self.fast_cores.div_ceil(self.cores_per_cluster).max(1) };
        Units { amx: amx.filter(|_| !guest), sme: self.sme != 0, clusters: clusters as usize }
    }

    #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
    pub(super) fn read() -> Self {
        let bytes = |name: &std::ffi::CStr| {
            let (mut value, mut len) = ([0u8; 128], 127);
            // SAFETY: `len` bytes of `value` are writable, and nothing is set. A missing key leaves zeros.
            unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
            value
        };
        let number = |name| bytes(name).first_chunk().copied().map_or(0, u32::from_le_bytes);
        Self {
            brand: String::from_utf8_lossy(&bytes(c"machdep.cpu.brand_string")).trim_end_matches('\0').to_owned(),
            family: number(c"hw.cpufamily"),
            guest: number(c"kern.hv_vmm_present"),
            sme: number(c"hw.optional.arm.FEAT_SME"),
            fast_cores: number(c"hw.perflevel0.physicalcpu"),
            cores_per_cluster: number(c"hw.perflevel0.cpusperl2"),
        }
    }
}
