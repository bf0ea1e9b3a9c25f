//! AVX2 with FMA: 16 registers of 8 lanes. The tile is 6 × 16: 12 sums, 2 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Avx2` and `F32x8` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

use crate::matmul::dot::{AHEAD, Bytes};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::Number;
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
    unsafe { vector_tile::<_, 2>(Avx2(()), tile, Vector::mul_add) }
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

/// A [`BlockDots`](crate::matmul::dot::BlockDots). The instruction multiplies unsigned by signed bytes. So an 8-bit
/// weight hands its sign to the value that it meets, and a 4-bit one keeps its offset of 8 until the sum is made.
#[target_feature(enable = "avx2,fma,f16c")]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
pub(crate) unsafe fn block_dots(number: Number, blocks: &[u8], vectors: &[Bytes], sums: &mut [f32]) {
    /// Adds one block's products with block `index` of each vector.
    #[inline(always)]
    unsafe fn add<const BYTES: usize, const N: usize>(
        sums: &mut [__m256; N],
        block: &[u8; BYTES],
        vectors: [&[Bytes]; N],
        index: usize,
    ) {
        unsafe {
            let (is_q8, scale) = (BYTES == Number::Q8.block_bytes(), i16::from_le_bytes([block[0], block[1]]));
            let (unsigned, signs) = if is_q8 {
                let weights = _mm256_loadu_si256(block[2..].as_ptr().cast());
                (_mm256_abs_epi8(weights), weights)
            } else {
                let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(block[2..].as_ptr().cast()));
                let halves = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4));
                (_mm256_and_si256(halves, _mm256_set1_epi8(15)), halves)
            };
            let scale = _mm256_cvtph_ps(_mm_set1_epi16(scale));
            for i in 0..N {
                let x = vectors[i].get_unchecked(index);
                let (integers, x_scale) = (_mm256_loadu_si256(x.integers.as_ptr().cast()), _mm256_set1_ps(x.scale));
                let pairs =
                    _mm256_maddubs_epi16(unsigned, if is_q8 { _mm256_sign_epi8(integers, signs) } else { integers });
                let lanes = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                // Each of the eight lanes takes off an eighth of the offset's part.
                let dots = if is_q8 {
                    _mm256_mul_ps(lanes, x_scale)
                } else {
                    _mm256_fmsub_ps(lanes, x_scale, _mm256_set1_ps(x.sum))
                };
                sums[i] = _mm256_fmadd_ps(dots, scale, sums[i]);
            }
        }
    }
    #[inline(always)]
    unsafe fn run<const BYTES: usize, const N: usize>(blocks: &[[u8; BYTES]], vectors: &[Bytes], sums: &mut [f32]) {
        let vectors: [_; N] = std::array::from_fn(|i| &vectors[i * blocks.len()..][..blocks.len()]);
        let (pairs, last) = blocks.as_chunks();
        unsafe {
            let (mut even, mut odd) = ([_mm256_setzero_ps(); N], [_mm256_setzero_ps(); N]);
            for (pair, [first, second]) in pairs.iter().enumerate() {
                super::prefetch(first.as_ptr().wrapping_add(2 * AHEAD));
                add(&mut even, first, vectors, 2 * pair);
                add(&mut odd, second, vectors, 2 * pair + 1);
            }
            if let [block] = last {
                add(&mut even, block, vectors, blocks.len() - 1);
            }
            for i in 0..N {
                sums[i] = F32x8(_mm256_add_ps(even[i], odd[i])).sum();
            }
        }
    }
    /// A block is unpacked once for four vectors.
    #[inline(always)]
    unsafe fn by_fours<const BYTES: usize>(blocks: &[u8], vectors: &[Bytes], sums: &mut [f32]) {
        let (blocks, whole) = (blocks.as_chunks::<BYTES>().0, sums.len() / 4 * 4);
        for i in (0..whole).step_by(4) {
            unsafe { run::<BYTES, 4>(blocks, &vectors[i * blocks.len()..], &mut sums[i..]) };
        }
        for i in whole..sums.len() {
            unsafe { run::<BYTES, 1>(blocks, &vectors[i * blocks.len()..], &mut sums[i..]) };
        }
    }
    unsafe {
        if number == Number::Q8 { by_fours::<34>(blocks, vectors, sums) } else { by_fours::<18>(blocks, vectors, sums) }
    }
}
