//! WebAssembly SIMD128: 4 lanes and no fused multiply-add. The tile is 6 × 8, which fits a host with 16 registers.
//! A module either has these instructions or fails to load, so there is nothing to detect.

use crate::matmul::dot::Bytes;
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::numbers::{Number, integers_of, scale_of};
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
    unsafe { vector_tile::<_, 2>(Wasm, tile, Vector::mul_add) }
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

/// A [`BlockDots`](crate::matmul::dot::BlockDots).
pub(crate) fn block_dots(number: Number, blocks: &[u8], vectors: &[Bytes], sums: &mut [f32]) {
    crate::matmul::dot::one_by_one(vectors, sums, |vector| block_dot(number, blocks, vector));
}

fn block_dot(number: Number, blocks: &[u8], vector: &[Bytes]) -> f32 {
    let mut sum = Wasm.splat(0.0);
    for (block, x) in blocks.chunks_exact(number.block_bytes()).zip(vector) {
        let (weights, mut dots) = (integers_of(number, block), i32x4_splat(0));
        for (weights, x) in weights.chunks_exact(8).zip(x.integers.chunks_exact(8)) {
            // SAFETY: each chunk has the eight bytes that are read.
            dots = i32x4_add(dots, unsafe {
                i32x4_dot_i16x8(i16x8_load_extend_i8x8(weights.as_ptr()), i16x8_load_extend_i8x8(x.as_ptr()))
            });
        }
        sum = F32x4(f32x4_convert_i32x4(dots)).mul_add(Wasm.splat(scale_of(block) * x.scale), sum);
    }
    sum.sum()
}
