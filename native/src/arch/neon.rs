//! NEON: 32 registers of 4 lanes. The tile is 6 × 16: 24 sums, 4 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Neon` and `F32x4` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

use crate::matmul::dot::{BlockDots, Bytes, one_by_one, portable_block_dots};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::{Number, scale_of};
use crate::simd::{Simd, Vector, operators};
use half::{bf16, f16};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

#[derive(Clone, Copy)]
pub(crate) struct Neon(pub(super) ());

#[derive(Clone, Copy)]
pub(crate) struct F32x4(float32x4_t);

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    pub(crate) fn block_dots(self) -> BlockDots {
        if is_aarch64_feature_detected!("dotprod") { block_dots } else { portable_block_dots }
    }

    pub(crate) fn bf16(self) -> Option<&'static Micro> {
        is_aarch64_feature_detected!("bf16").then_some(&BF16)
    }
}

pub(crate) static F32: Micro = Micro { block_bytes: 384 << 10, ..Micro::vector(16, tile_f32) };
static BF16: Micro = Micro { input: Number::Bf16, group: 2, kc: 768, run: tile_bf16, ..F32 };

unsafe fn tile_f32(tile: &Tile) {
    unsafe { vector_tile::<_, 4>(Neon(()), tile, Vector::mul_add) }
}

/// Each 32-bit lane holds two bf16 values that are adjacent in k, so the f32 loop serves unchanged.
#[target_feature(enable = "bf16")]
unsafe fn tile_bf16(tile: &Tile) {
    let dot = |a: F32x4, b: F32x4, mut sum: F32x4| unsafe {
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum.0, in(vreg) a.0, in(vreg) b.0, options(pure, nomem, nostack));
        sum
    };
    unsafe { vector_tile::<_, 4>(Neon(()), tile, dot) }
}

impl Simd for Neon {
    type V = F32x4;
    const LANES: usize = 4;

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F32x4 {
        F32x4(unsafe { vdupq_n_f32(x) })
    }
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x4 {
        F32x4(unsafe { from.cast::<float32x4_t>().read_unaligned() })
    }
    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> F32x4 {
        let widened;
        unsafe {
            let halves = from.cast::<uint16x4_t>().read_unaligned();
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) widened, in(vreg) halves, options(pure, nomem, nostack));
        }
        F32x4(widened)
    }
    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x4 {
        F32x4(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned())) })
    }
}

operators!(F32x4: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Vector for F32x4 {
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        unsafe { to.cast::<float32x4_t>().write_unaligned(self.0) }
    }
    #[inline(always)]
    fn mul_add(self, b: Self, c: Self) -> Self {
        Self(unsafe { vfmaq_f32(c.0, self.0, b.0) })
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { vmaxq_f32(self.0, other.0) })
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(unsafe { vminq_f32(self.0, other.0) })
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { vsqrtq_f32(self.0) })
    }
    #[inline(always)]
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { vbslq_f32(vcltq_f32(self.0, than.0), then.0, otherwise.0) })
    }
    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }
    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe { (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))) }
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { vaddvq_f32(self.0) }
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { vmaxvq_f32(self.0) }
    }
}

/// A [`BlockDots`].
#[target_feature(enable = "dotprod")]
unsafe fn block_dots(number: Number, blocks: &[u8], vectors: &[Bytes], sums: &mut [f32]) {
    one_by_one(vectors, sums, |vector| unsafe {
        let mut sum = vdupq_n_f32(0.0);
        for (block, x) in blocks.chunks_exact(number.block_bytes()).zip(vector) {
            let first = vld1q_u8(block[2..].as_ptr());
            let weights = match number {
                Number::Q8 => [first, vld1q_u8(block[18..].as_ptr())],
                _ => {
                    [vandq_u8(first, vdupq_n_u8(15)), vshrq_n_u8::<4>(first)].map(|half| vsubq_u8(half, vdupq_n_u8(8)))
                }
            };
            let mut dots = vdupq_n_s32(0);
            for (weights, x) in weights.into_iter().zip(x.integers.chunks_exact(16)) {
                let x = vld1q_s8(x.as_ptr());
                asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) dots, in(vreg) weights, in(vreg) x, options(pure, nomem, nostack));
            }
            sum = vfmaq_n_f32(sum, vcvtq_f32_s32(dots), scale_of(block) * x.scale);
        }
        vaddvq_f32(sum)
    });
}
