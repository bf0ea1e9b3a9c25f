//! AVX2 with FMA: 16 registers of 8 lanes. The tile is 6 × 16: 12 sums, 2 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Avx2` and `F32x8` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(avx512_model)]
use super::avx512_model::_mm256_dpbusd_avx_epi32;
use crate::matmul::integer::{ByteDots, Signs, integers};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::simd::{MAX_LANES, Simd, Vector, operators};
use half::{bf16, f16};
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
pub(crate) struct F32x8(__m256);

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

pub(crate) static F32: Micro = Micro::vector(16, tile);

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn tile(tile: &Tile) {
    unsafe { vector_tile::<_, 6, 2>(Avx2(()), tile, Vector::mul_add) }
}

impl Avx2 {
    #[inline(always)]
    fn first_lanes(self, count: usize) -> __m256i {
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count.min(8) as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }
}

impl Simd for Avx2 {
    type V = F32x8;
    const LANES: usize = 8;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        unsafe { avx2(f) }
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F32x8 {
        F32x8(unsafe { _mm256_set1_ps(x) })
    }
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x8 {
        F32x8(unsafe { _mm256_loadu_ps(from) })
    }
    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> F32x8 {
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }
    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x8 {
        unsafe {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            F32x8(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)))
        }
    }
    #[inline(always)]
    fn load_short(self, from: &[f32], fill: f32) -> F32x8 {
        let mask = self.first_lanes(from.len());
        unsafe {
            let loaded = _mm256_maskload_ps(from.as_ptr(), mask);
            F32x8(_mm256_blendv_ps(self.splat(fill).0, loaded, _mm256_castsi256_ps(mask)))
        }
    }
    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: F32x8) {
        unsafe { _mm256_maskstore_ps(to.as_mut_ptr(), self.first_lanes(to.len()), v.0) }
    }
    #[inline(always)]
    unsafe fn write_low_bytes(self, to: *mut i8, v: F32x8) {
        unsafe {
            let halves = _mm256_shuffle_epi8(v.bits(), _mm256_set1_epi32(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storel_epi64(to.cast(), joined);
        }
    }
    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> F32x8 {
        F32x8(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))) })
    }
    #[inline(always)]
    fn with_bits(self, v: F32x8, from: F32x8, left: i32, mask: u32) -> F32x8 {
        unsafe {
            let shift = _mm256_set1_epi32(left.abs());
            let shifted =
                if left < 0 { _mm256_srlv_epi32(from.bits(), shift) } else { _mm256_sllv_epi32(from.bits(), shift) };
            F32x8::of_bits(_mm256_or_si256(v.bits(), _mm256_and_si256(shifted, _mm256_set1_epi32(mask as i32))))
        }
    }
    #[inline(always)]
    fn look_up(self, table: [u8; 16], v: F32x8) -> F32x8 {
        F32x8::of_bits(unsafe { _mm256_shuffle_epi8(_mm256_loadu_si256([table; 2].as_ptr().cast()), v.bits()) })
    }
    #[inline(always)]
    fn nibbles(self, v: F32x8) -> [F32x8; 2] {
        unsafe {
            let (mask, high) = (_mm256_set1_epi8(15), _mm256_srli_epi32::<4>(v.bits()));
            [F32x8::of_bits(_mm256_and_si256(v.bits(), mask)), F32x8::of_bits(_mm256_and_si256(high, mask))]
        }
    }
    /// Crossing the halves is slow, so that is done once, and the perfect shuffles stay within them.
    #[inline(always)]
    fn transposed(self, mut square: [F32x8; MAX_LANES]) -> [F32x8; MAX_LANES] {
        unsafe {
            for i in 0..4 {
                let (upper, lower) = (square[i].0, square[i + 4].0);
                square[i].0 = _mm256_permute2f128_ps::<0x20>(upper, lower);
                square[i + 4].0 = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
            for _ in 0..2 {
                let before = square;
                for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    square[to].0 = _mm256_unpacklo_ps(before[from].0, before[from + 2].0);
                    square[to + 1].0 = _mm256_unpackhi_ps(before[from].0, before[from + 2].0);
                }
            }
        }
        square
    }
}

operators!(F32x8: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Vector for F32x8 {
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        unsafe { _mm256_storeu_ps(to, self.0) }
    }
    #[inline(always)]
    fn mul_add(self, b: Self, c: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, b.0, c.0) })
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm256_max_ps(other.0, self.0) }) // x86 returns the second operand on NaN
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(unsafe { _mm256_min_ps(other.0, self.0) })
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { _mm256_sqrt_ps(self.0) })
    }
    #[inline(always)]
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, than.0)) })
    }
    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }
    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        }
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl F32x8 {
    #[inline(always)]
    fn bits(self) -> __m256i {
        unsafe { _mm256_castps_si256(self.0) }
    }
    #[inline(always)]
    fn of_bits(bits: __m256i) -> Self {
        Self(unsafe { _mm256_castsi256_ps(bits) })
    }
}

integers! {
    #[target_feature(enable = "avx2,fma,f16c")]
    PAIRS = "AVX2 without VNNI", Avx2(Avx2(())),
    tile: [4, 2], dots: [SignedPairs, NibblePairs, NibblePairs], outruns_f32: has_four_integer_pipes()
}
integers! {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[cfg_attr(not(avx512_model), target_feature(enable = "avxvnni"))]
    VNNI = "AVX-VNNI", Avx2(Avx2(())),
    tile: [6, 2], dots: [Vnni, Vnni, Vnni], outruns_f32: true
}

/// Without VNNI, four instructions replace four multiply-adds, so they gain only by having more pipes. AMD's cores have
/// four from Zen 3 on, which is family 0x19. On Intel's three, the gain pays for no more than the rounding.
fn has_four_integer_pipes() -> bool {
    let (vendor, signature) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
    &vendor == b"Auth" && (signature >> 8 & 15) + (signature >> 20 & 255) >= 0x19
}

/// The instruction saturates the sum of each pair at 16 bits, and 2 * 127 * 128 fits. Negating the weights instead of
/// flipping them would take the pipes that multiply.
#[derive(Clone, Copy, Default)]
struct SignedPairs;

impl ByteDots<Avx2> for SignedPairs {
    const SIGNS: Signs = Signs::Flipped;

    #[inline(always)]
    fn flip(self, weights: F32x8, masks: F32x8) -> F32x8 {
        F32x8::of_bits(unsafe { _mm256_xor_si256(weights.bits(), masks.bits()) })
    }
    #[inline(always)]
    fn add(self, sums: F32x8, weights: F32x8, values: F32x8) -> F32x8 {
        unsafe {
            let fours = _mm256_madd_epi16(_mm256_maddubs_epi16(values.bits(), weights.bits()), _mm256_set1_epi16(1));
            F32x8::of_bits(in_order(_mm256_add_epi32(sums.bits(), fours)))
        }
    }
}

/// With small weights, several steps' pairs add up within 16 bits.
#[derive(Clone, Copy, Default)]
struct NibblePairs;

impl ByteDots<Avx2> for NibblePairs {
    #[inline(always)]
    fn begin(self, s: Avx2, _: F32x8) -> F32x8 {
        s.splat(0.0)
    }
    #[inline(always)]
    fn add(self, sums: F32x8, weights: F32x8, values: F32x8) -> F32x8 {
        unsafe {
            F32x8::of_bits(in_order(_mm256_add_epi16(sums.bits(), _mm256_maddubs_epi16(weights.bits(), values.bits()))))
        }
    }
    #[inline(always)]
    fn end(self, sums: F32x8, start: F32x8) -> F32x8 {
        F32x8::of_bits(unsafe { _mm256_add_epi32(start.bits(), _mm256_madd_epi16(sums.bits(), _mm256_set1_epi16(1))) })
    }
}

/// Hides a sum from the compiler, which would regroup a block's additions and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

#[derive(Clone, Copy, Default)]
struct Vnni;

impl ByteDots<Avx2> for Vnni {
    const SIGNS: Signs = Signs::Offset(128);

    #[inline(always)]
    fn add(self, sums: F32x8, weights: F32x8, values: F32x8) -> F32x8 {
        F32x8::of_bits(unsafe { _mm256_dpbusd_avx_epi32(sums.bits(), weights.bits(), values.bits()) })
    }
}
