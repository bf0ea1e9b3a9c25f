//! AVX-512: 32 registers of 16 lanes. The tile is 6 × 64: 24 sums, 4 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Avx512` and `F32x16` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(avx512_model)]
use super::avx512_model::*;
use crate::matmul::integer::{ByteDots, Signs, integers};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::Number;
use crate::peak::chains;
use crate::simd::{Simd, Vector, operators};
use half::{bf16, f16};
#[cfg(not(avx512_model))]
use std::arch::x86_64::*;
use std::mem::transmute;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
pub(crate) struct F32x16(__m512);

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = cfg!(avx512_model) || is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        let present = present && super::avx2::Avx2::detect().is_some();
        present.then_some(Self(()))
    }

    pub(crate) fn bf16(self) -> Option<&'static Micro> {
        (cfg!(avx512_model) || is_x86_feature_detected!("avx512bf16")).then_some(&BF16)
    }
}

pub(crate) static F32: Micro =
    Micro { a_panel: 48, strip: 24, block_bytes: |cache| cache * 3 / 8, ..Micro::vector(64, tile_f32) };
static BF16: Micro = Micro { input: Number::Bf16, group: 2, kc: 768, run: tile_bf16, peak: Some(peak_bf16), ..F32 };

#[cfg_attr(not(avx512_model), target_feature(enable = "avx512f"))]
unsafe fn tile_f32(tile: &Tile) {
    unsafe { vector_tile::<_, 6, 4>(Avx512(()), tile, Vector::mul_add) }
}

/// Each 32-bit lane holds two bf16 values that are adjacent in k, so the f32 loop serves unchanged.
#[inline(always)]
fn add_bf16_pairs(a: F32x16, b: F32x16, sum: F32x16) -> F32x16 {
    unsafe { F32x16(_mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0))) }
}

#[cfg_attr(not(avx512_model), target_feature(enable = "avx512f,avx512bf16"))]
#[allow(clippy::redundant_closure)] // a closure takes on the target features
unsafe fn tile_bf16(tile: &Tile) {
    unsafe { vector_tile::<_, 6, 4>(Avx512(()), tile, |a, b, sum| add_bf16_pairs(a, b, sum)) }
}

#[cfg_attr(not(avx512_model), target_feature(enable = "avx512f,avx512bf16"))]
#[allow(clippy::redundant_closure)] // a closure takes on the target features
unsafe fn peak_bf16(iterations: usize) -> f64 {
    2.0 * chains::<_, 24>(Avx512(()), iterations, |a, b, sum| add_bf16_pairs(a, b, sum))
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(16)) - 1) as __mmask16
}

impl Simd for Avx512 {
    type V = F32x16;
    const LANES: usize = 16;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[cfg_attr(not(avx512_model), target_feature(enable = "avx512f"))]
        fn avx512<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        #[cfg_attr(avx512_model, allow(unused_unsafe))]
        unsafe {
            avx512(f)
        }
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F32x16 {
        F32x16(unsafe { _mm512_set1_ps(x) })
    }
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x16 {
        F32x16(unsafe { _mm512_loadu_ps(from) })
    }
    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> F32x16 {
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }
    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x16 {
        unsafe {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)))
        }
    }
    #[inline(always)]
    fn load_short(self, from: &[f32], fill: f32) -> F32x16 {
        F32x16(unsafe { _mm512_mask_loadu_ps(self.splat(fill).0, first_lanes(from.len()), from.as_ptr()) })
    }
    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: F32x16) {
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), v.0) }
    }
    #[inline(always)]
    unsafe fn write_low_bytes(self, to: *mut i8, v: F32x16) {
        unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(v.bits())) }
    }
    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> F32x16 {
        F32x16(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) })
    }
    #[inline(always)]
    fn with_bits(self, v: F32x16, from: F32x16, left: i32, mask: u32) -> F32x16 {
        unsafe {
            let shift = _mm512_set1_epi32(left.unsigned_abs() as _);
            let shifted =
                if left < 0 { _mm512_srlv_epi32(from.bits(), shift) } else { _mm512_sllv_epi32(from.bits(), shift) };
            F32x16::of_bits(_mm512_or_si512(v.bits(), _mm512_and_si512(shifted, _mm512_set1_epi32(mask as _))))
        }
    }
    #[inline(always)]
    fn look_up(self, table: [u8; 16], v: F32x16) -> F32x16 {
        F32x16::of_bits(unsafe { _mm512_shuffle_epi8(transmute::<[[u8; 16]; 4], __m512i>([table; 4]), v.bits()) })
    }
    #[inline(always)]
    fn nibbles(self, v: F32x16) -> [F32x16; 2] {
        unsafe {
            let (mask, high) = (_mm512_set1_epi32(0x0f0f_0f0f), _mm512_srli_epi32::<4>(v.bits()));
            [F32x16::of_bits(_mm512_and_si512(v.bits(), mask)), F32x16::of_bits(_mm512_and_si512(high, mask))]
        }
    }
}

operators!(F32x16: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Vector for F32x16 {
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        unsafe { _mm512_storeu_ps(to, self.0) }
    }
    #[inline(always)]
    fn mul_add(self, b: Self, c: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, b.0, c.0) })
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm512_max_ps(other.0, self.0) }) // x86 returns the second operand on NaN
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(unsafe { _mm512_min_ps(other.0, self.0) })
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { _mm512_sqrt_ps(self.0) })
    }
    #[inline(always)]
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, than.0), otherwise.0, then.0) })
    }
    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }
    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        }
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(self.0) }
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }
}

impl F32x16 {
    #[inline(always)]
    fn bits(self) -> __m512i {
        unsafe { _mm512_castps_si512(self.0) }
    }
    #[inline(always)]
    fn of_bits(bits: __m512i) -> Self {
        Self(unsafe { _mm512_castsi512_ps(bits) })
    }
}

integers! {
    #[cfg_attr(not(avx512_model), target_feature(enable = "avx512f,avx512bw"))]
    PAIRS = "AVX-512 without VNNI", Avx512(Avx512(())),
    tile: [6, 2], dots: [SignedPairs, NibblePairs, NibblePairs], outruns_f32: false
}
integers! {
    #[cfg_attr(not(avx512_model), target_feature(enable = "avx512f,avx512bw,avx512vnni"))]
    VNNI = "AVX-512 VNNI", Avx512(Avx512(())),
    tile: [6, 2], dots: [Vnni, Vnni, Vnni], outruns_f32: true
}

/// As AVX2's. Its four instructions share two pipes here, as the four multiply-adds that they replace do.
#[derive(Clone, Copy, Default)]
struct SignedPairs;

impl ByteDots<Avx512> for SignedPairs {
    const SIGNS: Signs = Signs::Flipped;

    #[inline(always)]
    fn flip(self, weights: F32x16, masks: F32x16) -> F32x16 {
        F32x16::of_bits(unsafe { _mm512_xor_si512(weights.bits(), masks.bits()) })
    }
    #[inline(always)]
    fn add(self, sums: F32x16, weights: F32x16, values: F32x16) -> F32x16 {
        unsafe {
            let pairs = _mm512_maddubs_epi16(values.bits(), weights.bits());
            let fours = _mm512_madd_epi16(pairs, _mm512_set1_epi32(0x0001_0001));
            F32x16::of_bits(in_order(_mm512_add_epi32(sums.bits(), fours)))
        }
    }
}

/// As AVX2's.
#[derive(Clone, Copy, Default)]
struct NibblePairs;

impl ByteDots<Avx512> for NibblePairs {
    #[inline(always)]
    fn begin(self, s: Avx512, _: F32x16) -> F32x16 {
        s.splat(0.0)
    }
    #[inline(always)]
    fn add(self, sums: F32x16, weights: F32x16, values: F32x16) -> F32x16 {
        unsafe {
            F32x16::of_bits(in_order(_mm512_add_epi16(
                sums.bits(),
                _mm512_maddubs_epi16(weights.bits(), values.bits()),
            )))
        }
    }
    #[inline(always)]
    fn end(self, sums: F32x16, start: F32x16) -> F32x16 {
        unsafe {
            let fours = _mm512_madd_epi16(sums.bits(), _mm512_set1_epi32(0x0001_0001));
            F32x16::of_bits(_mm512_add_epi32(start.bits(), fours))
        }
    }
}

/// As AVX2's.
#[inline]
#[cfg(not(avx512_model))]
#[target_feature(enable = "avx512f")]
fn in_order(mut sums: __m512i) -> __m512i {
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
#[cfg(avx512_model)]
use std::convert::identity as in_order;

#[derive(Clone, Copy, Default)]
struct Vnni;

impl ByteDots<Avx512> for Vnni {
    const SIGNS: Signs = Signs::Offset(128);

    #[inline(always)]
    fn add(self, sums: F32x16, weights: F32x16, values: F32x16) -> F32x16 {
        F32x16::of_bits(unsafe { _mm512_dpbusd_epi32(sums.bits(), weights.bits(), values.bits()) })
    }
}
