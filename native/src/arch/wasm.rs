//! WebAssembly SIMD128: 4 lanes and no fused multiply-add. The tile is 6 × 8, which fits a host with 16 registers.
//! A module either has these instructions or fails to load, so there is nothing to detect.

use crate::matmul::integer::{ByteDots, integers};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::simd::{Simd, Vector, operators};
use half::bf16;
use std::arch::wasm32::*;

#[derive(Clone, Copy)]
pub(crate) struct Wasm;

#[derive(Clone, Copy)]
pub(crate) struct F32x4(v128);

/// Four rows, not six: an engine on x86-64 keeps some of the 16 registers for itself, and would spill the sums.
pub(crate) static F32: Micro = Micro { mr: 4, ..Micro::vector(8, tile) };

unsafe fn tile(tile: &Tile) {
    // SAFETY: the caller keeps the contract of `Tile`.
    unsafe { vector_tile::<_, 4, 2>(Wasm, tile, Vector::mul_add) }
}

impl Simd for Wasm {
    type V = F32x4;
    const LANES: usize = 4;
    const FUSED: bool = false;

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F32x4 {
        F32x4(f32x4_splat(x))
    }
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x4 {
        // SAFETY: the caller vouches for four values.
        F32x4(unsafe { v128_load(from.cast()) })
    }
    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> F32x4 {
        // SAFETY: the caller vouches for four values.
        F32x4(u32x4_shl(unsafe { u32x4_load_extend_u16x4(from.cast()) }, 16))
    }
    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> F32x4 {
        // SAFETY: the caller vouches for four bytes.
        let bytes = u32x4_splat(unsafe { from.cast::<u32>().read_unaligned() });
        F32x4(f32x4_convert_i32x4(u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(bytes))))
    }
    #[inline(always)]
    fn with_bits(self, v: F32x4, from: F32x4, left: i32, mask: u32) -> F32x4 {
        let shifted =
            if left < 0 { u32x4_shr(from.0, left.unsigned_abs()) } else { u32x4_shl(from.0, left.unsigned_abs()) };
        F32x4(v128_or(v.0, v128_and(shifted, u32x4_splat(mask))))
    }
    #[inline(always)]
    fn look_up(self, table: [u8; 16], v: F32x4) -> F32x4 {
        // SAFETY: the table is as long as a vector.
        F32x4(u8x16_swizzle(unsafe { v128_load(table.as_ptr().cast()) }, v.0))
    }
    #[inline(always)]
    fn nibbles(self, v: F32x4) -> [F32x4; 2] {
        [v.0, u32x4_shr(v.0, 4)].map(|bytes| F32x4(v128_and(bytes, u8x16_splat(15))))
    }
}

operators!(F32x4: f32x4_add, f32x4_sub, f32x4_mul, f32x4_div);

impl F32x4 {
    #[inline(always)]
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        let two = combine(self, Self(u32x4_shuffle::<2, 3, 0, 1>(self.0, self.0)));
        f32x4_extract_lane::<0>(combine(two, Self(u32x4_shuffle::<1, 0, 3, 2>(two.0, two.0))).0)
    }
}

impl Vector for F32x4 {
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for four values.
        unsafe { v128_store(to.cast(), self.0) }
    }
    #[inline(always)]
    fn mul_add(self, b: Self, c: Self) -> Self {
        self * b + c
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(f32x4_pmax(self.0, other.0))
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(f32x4_pmin(self.0, other.0))
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(f32x4_sqrt(self.0))
    }
    #[inline(always)]
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self {
        Self(v128_bitselect(then.0, otherwise.0, f32x4_lt(self.0, than.0)))
    }
    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(u32x4_shl(self.0, 23))
    }
    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        (Self(u32x4_shuffle::<0, 4, 1, 5>(self.0, other.0)), Self(u32x4_shuffle::<2, 6, 3, 7>(self.0, other.0)))
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        self.fold(|a, b| a + b)
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        self.fold(Self::max)
    }
}

integers! {
    DOTS = "WASM SIMD", Wasm(Wasm),
    tile: [3, 2], dots: [Halves, Halves, Halves], outruns_f32: false
}

/// The instruction takes pairs of 16 bits: the even bytes, and then the odd ones.
#[derive(Clone, Copy, Default)]
struct Halves;

impl ByteDots<Wasm> for Halves {
    #[inline(always)]
    fn add(self, sums: F32x4, weights: F32x4, values: F32x4) -> F32x4 {
        let odd = |a: v128, b: v128| i32x4_dot_i16x8(i16x8_shr(a, 8), i16x8_shr(b, 8));
        let even = odd(i16x8_shl(weights.0, 8), i16x8_shl(values.0, 8));
        F32x4(i32x4_add(sums.0, i32x4_add(even, odd(weights.0, values.0))))
    }
}
