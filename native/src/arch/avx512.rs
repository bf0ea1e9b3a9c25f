//! AVX-512: 32 registers of 16 lanes. The tile is 6 × 64: 24 sums, 4 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Avx512` and `F32x16` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(avx512_model)]
use super::avx512_model::*;
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::Number;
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
        let present =
            (cfg!(avx512_model) || is_x86_feature_detected!("avx512f")) && super::avx2::Avx2::detect().is_some();
        present.then_some(Self(()))
    }

    pub(crate) fn bf16(self) -> Option<&'static Micro> {
        (cfg!(avx512_model) || is_x86_feature_detected!("avx512bf16")).then_some(&BF16)
    }
}

pub(crate) static F32: Micro =
    Micro { a_panel: 48, strip: 6, kc: 768, block_bytes: 384 << 10, ..Micro::vector(64, tile_f32) };
static BF16: Micro = Micro { input: Number::Bf16, group: 2, run: tile_bf16, ..F32 };

#[cfg_attr(not(avx512_model), target_feature(enable = "avx512f"))]
unsafe fn tile_f32(tile: &Tile) {
    unsafe { vector_tile::<_, 4>(Avx512(()), tile, Vector::mul_add) }
}

/// Each 32-bit lane holds two bf16 values that are adjacent in k, so the f32 loop serves unchanged.
#[cfg_attr(not(avx512_model), target_feature(enable = "avx512f,avx512bf16"))]
unsafe fn tile_bf16(tile: &Tile) {
    let pairs = |v: F32x16| unsafe { transmute::<__m512, __m512bh>(v.0) };
    unsafe { vector_tile::<_, 4>(Avx512(()), tile, |a, b, c| F32x16(_mm512_dpbf16_ps(c.0, pairs(a), pairs(b)))) }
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
