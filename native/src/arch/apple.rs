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
    /// `hw.perflevel0` and on: each kind of core, fastest first.
    pub levels: Vec<CoreLevel>,
}

/// One kind of core.
#[derive(Clone, Debug)]
pub struct CoreLevel {
    /// `name`: Super, Performance or Efficiency.
    pub name: String,
    /// `physicalcpu`.
    pub cores: u32,
    /// `cpusperl2`.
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
        // The M5 Pro and Max have two kinds of fast core. Of a lower level with no name, nothing is assumed.
        let fast = self.levels.iter().enumerate().filter(|(index, level)| *index == 0 || level.name == "Performance");
        let clusters = fast
            .filter(|(_, level)| level.cores_per_cluster > 0)
            .map(|(_, level)| level.cores.div_ceil(level.cores_per_cluster))
            .sum::<u32>()
            .max(1);
        Units { amx: amx.filter(|_| !guest), sme: self.sme != 0, clusters: clusters as usize }
    }

    #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
    pub(super) fn read() -> Self {
        let text = |name: &str| String::from_utf8_lossy(&bytes(name)).trim_end_matches('\0').to_owned();
        let level = |index| CoreLevel {
            name: text(&format!("hw.perflevel{index}.name")),
            cores: number(&format!("hw.perflevel{index}.physicalcpu")),
            cores_per_cluster: number(&format!("hw.perflevel{index}.cpusperl2")),
        };
        Self {
            brand: text("machdep.cpu.brand_string"),
            family: number("hw.cpufamily"),
            guest: number("kern.hv_vmm_present"),
            sme: number("hw.optional.arm.FEAT_SME"),
            levels: (0..number("hw.nperflevels")).map(level).collect(),
        }
    }
}

/// The value of a key, or zeros.
#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
fn bytes(name: &str) -> [u8; 128] {
    let (name, mut value, mut len) = (format!("{name}\0"), [0u8; 128], 127);
    // SAFETY: the name ends in a zero, `len` bytes of `value` are writable, and nothing is set.
    unsafe { libc::sysctlbyname(name.as_ptr().cast(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
    value
}

#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
pub(crate) fn number(name: &str) -> u32 {
    bytes(name).first_chunk().copied().map_or(0, u32::from_le_bytes)
}
