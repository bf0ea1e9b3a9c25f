//! NEON: 32 registers of 4 lanes. The tile is 6 × 16: 24 sums, 4 vectors of B and one broadcast.
// Every intrinsic below is sound for one reason: `Neon` and `F32x4` exist only after detection.
#![allow(clippy::undocumented_unsafe_blocks)]

use crate::matmul::integer::{ByteDots, Bytes, integers};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::Number;
use crate::peak::{CHAINS, chains};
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

    pub(crate) fn bf16(self) -> Option<&'static Micro> {
        is_aarch64_feature_detected!("bf16").then_some(&BF16)
    }
}

pub(crate) static F32: Micro = Micro { block_bytes: |cache| (cache / 2).max(384 << 10), ..Micro::vector(16, tile_f32) };
static BF16: Micro = Micro { input: Number::Bf16, group: 2, kc: 768, run: tile_bf16, peak: Some(peak_bf16), ..F32 };

unsafe fn tile_f32(tile: &Tile) {
    unsafe { vector_tile::<_, 6, 4>(Neon(()), tile, Vector::mul_add) }
}

/// Each 32-bit lane holds two bf16 values that are adjacent in k, so the f32 loop serves unchanged.
#[inline]
#[target_feature(enable = "bf16")]
fn add_bf16_pairs(a: F32x4, b: F32x4, mut sum: F32x4) -> F32x4 {
    unsafe {
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum.0, in(vreg) a.0, in(vreg) b.0, options(pure, nomem, nostack));
    }
    sum
}

#[target_feature(enable = "bf16")]
unsafe fn tile_bf16(tile: &Tile) {
    unsafe { vector_tile::<_, 6, 4>(Neon(()), tile, |a, b, sum| add_bf16_pairs(a, b, sum)) }
}

#[target_feature(enable = "bf16")]
unsafe fn peak_bf16(iterations: usize) -> f64 {
    2.0 * chains::<_, CHAINS>(Neon(()), iterations, |a, b, sum| add_bf16_pairs(a, b, sum))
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
    #[inline(always)]
    unsafe fn write_low_bytes(self, to: *mut i8, v: F32x4) {
        unsafe {
            let halves = vmovn_s32(vreinterpretq_s32_f32(v.0));
            let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes));
        }
    }
    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> F32x4 {
        unsafe {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            F32x4(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }
    }
    #[inline(always)]
    fn with_bits(self, v: F32x4, from: F32x4, left: i32, mask: u32) -> F32x4 {
        unsafe {
            let shifted = vshlq_u32(vreinterpretq_u32_f32(from.0), vdupq_n_s32(left));
            F32x4(vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(v.0), vandq_u32(shifted, vdupq_n_u32(mask)))))
        }
    }
    #[inline(always)]
    fn look_up(self, table: [u8; 16], v: F32x4) -> F32x4 {
        F32x4(unsafe { vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_f32(v.0))) })
    }
    #[inline(always)]
    fn nibbles(self, v: F32x4) -> [F32x4; 2] {
        unsafe {
            let bytes = vreinterpretq_u8_f32(v.0);
            [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)].map(|half| F32x4(vreinterpretq_f32_u8(half)))
        }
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

integers! {
    WIDENING = "NEON without dot products", Neon(Neon(())),
    tile: [3, 4], dots: [Widening, Widening, Widening], outruns_f32: false
}
integers! {
    #[target_feature(enable = "dotprod")]
    DOTPROD = "NEON dot products", Neon(Neon(())),
    tile: [3, 4], dots: [Sdot, Sdot, Sdot], outruns_f32: true
}
integers! {
    #[target_feature(enable = "i8mm,dotprod")]
    I8MM = "NEON i8mm", Neon(Neon(())),
    tile: [6, 2], dots: [Smmla, Smmla, Sdot], outruns_f32: true
}

/// Products of 16 bits, added in pairs twice. 2 * 127 * 127 fits.
#[derive(Clone, Copy, Default)]
struct Widening;

impl ByteDots<Neon> for Widening {
    #[inline(always)]
    fn add(self, sums: F32x4, weights: F32x4, values: F32x4) -> F32x4 {
        unsafe {
            let (a, b) = (vreinterpretq_s8_f32(weights.0), vreinterpretq_s8_f32(values.0));
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
            F32x4(vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sums.0), pairs)))
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Sdot;

impl ByteDots<Neon> for Sdot {
    #[inline(always)]
    fn add(self, sums: F32x4, weights: F32x4, values: F32x4) -> F32x4 {
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn sdot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            unsafe {
                asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
            }
            sums
        }
        F32x4(unsafe { sdot(sums.0, weights.0, values.0) })
    }
}

/// One instruction takes eight values of each of two rows and two columns, and adds to their four sums.
#[derive(Clone, Copy, Default)]
struct Smmla;

impl ByteDots<Neon> for Smmla {
    const GROUP: usize = 8;

    #[inline(always)]
    fn add(self, sums: F32x4, weights: F32x4, values: F32x4) -> F32x4 {
        #[inline]
        #[target_feature(enable = "i8mm")]
        fn smmla(mut sums: float32x4_t, rows: float32x4_t, cols: float32x4_t) -> float32x4_t {
            unsafe {
                asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) rows, in(vreg) cols, options(pure, nomem, nostack));
            }
            sums
        }
        F32x4(unsafe { smmla(sums.0, values.0, weights.0) })
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
    unsafe fn run<const ROWS: usize, const VECTORS: usize, const TYPE: usize>(
        self,
        s: Neon,
        (rows, starts): ([&[Bytes]; ROWS], [f32; ROWS]),
        words: *const f32,
        _: std::ops::Range<usize>,
    ) -> [[F32x4; VECTORS]; ROWS] {
        // It serves Q8 and Q4 alone, which take all their steps at once.
        let (mut sums, is_q4) = ([[s.splat(0.0); VECTORS]; ROWS], TYPE == Number::Q4 as usize);
        for pair in 0..ROWS.div_ceil(2) {
            // An odd last row is its own partner.
            let (i, other) = (2 * pair, (2 * pair + 1).min(ROWS - 1));
            unsafe {
                let start = F32x4(vcombine_f32(vdup_n_f32(starts[i]), vdup_n_f32(starts[other])));
                let mut squares = [[start; 2]; VECTORS];
                for step in 0..4 {
                    let eight = |row: usize| vld1_s8(rows[row][0].integers.as_ptr().add(8 * step));
                    let values = F32x4(vreinterpretq_f32_s8(vcombine_s8(eight(i), eight(other))));
                    for (index, square) in squares.as_flattened_mut().iter_mut().enumerate() {
                        let bytes = s.read(words.add((if is_q4 { step % 2 } else { step } * 2 * VECTORS + index) * 4));
                        *square = self.add(*square, if is_q4 { s.nibbles(bytes)[step / 2] } else { bytes }, values);
                    }
                }
                for (j, [left, right]) in squares.into_iter().enumerate() {
                    sums[other][j] = F32x4(vcombine_f32(vget_high_f32(left.0), vget_high_f32(right.0)));
                    sums[i][j] = F32x4(vcombine_f32(vget_low_f32(left.0), vget_low_f32(right.0)));
                }
            }
        }
        sums
    }
}
