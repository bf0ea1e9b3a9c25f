//! Which kernels are offered.

use amx_model as _;
use tilegrad_native::Kernel;
use tilegrad_native::internal::{Amx, CoreLevel, Sysctl, Units};

fn level(name: &str, cores: u32, cores_per_cluster: u32) -> CoreLevel {
    CoreLevel { name: name.to_owned(), cores, cores_per_cluster }
}

fn chip(brand: &str, family: u32, sme: u32, fast_cores: u32, cores_per_cluster: u32) -> Sysctl {
    let levels = vec![level("Performance", fast_cores, cores_per_cluster), level("Efficiency", 4, 4)];
    Sysctl { brand: brand.to_owned(), family, guest: 0, sme, levels }
}

fn m5(brand: &str, family: u32, levels: [CoreLevel; 2]) -> Sysctl {
    Sysctl { levels: levels.into(), ..chip(brand, family, 1, 0, 0) }
}

#[test]
fn each_apple_chip_gets_the_units_that_it_is_known_to_have() {
    let (m1, m2) = (Some(Amx::M1), Some(Amx::M2));
    let cases = [
        (chip("Apple M1", 0x1b58_8bb3, 0, 4, 4), m1, false, 1),
        (chip("Apple M1 Max", 0x1b58_8bb3, 0, 8, 4), m1, false, 2),
        (chip("Apple M2 Ultra", 0xda33_d83d, 0, 16, 4), m2, false, 4),
        (chip("Apple M3", 0xfa33_415e, 0, 4, 4), m2, false, 1),
        (chip("Apple M3 Pro", 0x5f4d_ea93, 0, 6, 6), m2, false, 1),
        (chip("Apple M3 Max", 0x7201_5832, 0, 10, 6), m2, false, 2),
        (chip("Apple M4", 0x6f51_29ac, 1, 4, 4), m2, true, 1),
        (chip("Apple M4 Pro", 0x17d5_b93a, 1, 10, 5), m2, true, 2),
        (m5("Apple M5", 0x1d5a_87e8, [level("Super", 4, 4), level("Efficiency", 6, 6)]), None, true, 1),
        (m5("Apple M5 Pro", 0xf76c_5b1a, [level("Super", 5, 5), level("Performance", 10, 5)]), None, true, 3),
        (m5("Apple M5 Max", 0xf76c_5b1a, [level("Super", 6, 6), level("Performance", 12, 6)]), None, true, 3),
        // Guests, by either sign, and chips that are not known.
        (chip("Apple M1 (Virtual)", 0x1b58_8bb3, 0, 3, 3), None, false, 1),
        (Sysctl { guest: 1, ..chip("Apple M2", 0xda33_d83d, 0, 4, 4) }, None, false, 1),
        (chip("Apple M9", 0x1234_5678, 0, 4, 0), None, false, 1),
        (Sysctl::default(), None, false, 1),
    ];
    for (chip, amx, sme, clusters) in cases {
        assert_eq!(chip.units(), Units { amx, sme, clusters }, "{chip:?}");
    }
}

/// Under emulation, `TILEGRAD_TEST_KERNEL` is what detection must end at: `neon`, if AMX is promised but broken.
#[test]
fn the_list_runs_from_portable_to_the_best() {
    let names: Vec<_> = Kernel::available().iter().map(|kernel| kernel.name()).collect();
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = avx2 && (cfg!(avx512_model) || has!("avx512f"));
        assert_eq!(names, ["portable", "avx2", "avx512"][..1 + usize::from(avx2) + usize::from(avx512)]);
    }
    #[cfg(target_arch = "aarch64")]
    assert_eq!(names[..2], ["portable", "neon"]);
    if let Ok(expected) = std::env::var("TILEGRAD_TEST_KERNEL") {
        assert_eq!(Kernel::best().name(), expected);
    }
}
