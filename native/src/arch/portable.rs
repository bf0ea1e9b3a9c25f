//! Plain Rust on four lanes, which the compiler maps to whatever vectors the target always has.

use crate::matmul::integer::{ByteDots, integers};
use crate::matmul::micro::{Micro, Tile, vector_tile};
use crate::simd::{Simd, Vector, operators};
use std::array::from_fn;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct F32x4([f32; 4]);

pub(crate) static F32: Micro = Micro::vector(8, tile);

unsafe fn tile(tile: &Tile) {
    // SAFETY: the caller keeps the contract of `Tile`.
    unsafe { vector_tile::<_, 6, 2>(Portable, tile, Vector::mul_add) }
}

impl Simd for Portable {
    type V = F32x4;
    const LANES: usize = 4;
    const FUSED: bool = false;

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F32x4 {
        F32x4([x; 4])
    }
    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> F32x4 {
        // SAFETY: the caller vouches for four values.
        F32x4(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }
    #[inline(always)]
    fn nibbles(self, v: F32x4) -> [F32x4; 2] {
        let halves = v.halves();
        [from_fn(|i| halves[i] & 0x0f0f), from_fn(|i| halves[i] >> 4 & 0x0f0f)].map(F32x4::of_halves)
    }
}

macro_rules! lanewise {
    ($($name:ident $operator:tt),*) => {$(
        #[inline(always)]
        fn $name(a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
            from_fn(|i| a[i] $operator b[i])
        }
    )*};
}
lanewise!(add +, sub -, mul *, div /);
operators!(F32x4: add, sub, mul, div);

impl Vector for F32x4 {
    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for four values.
        unsafe { to.cast::<[f32; 4]>().write_unaligned(self.0) }
    }
    #[inline(always)]
    fn mul_add(self, b: Self, c: Self) -> Self {
        self * b + c // without the instruction, a fused multiply-add is a slow library call
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.if_less(other, other, self)
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        other.if_less(self, other, self)
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }
    #[inline(always)]
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if self.0[i] < than.0[i] { then.0[i] } else { otherwise.0[i] }))
    }
    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(self.0.map(|x| f32::from_bits(x.to_bits() << 23)))
    }
    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.0, other.0);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }
    #[inline(always)]
    fn largest(self) -> f32 {
        self.0[0].max(self.0[1]).max(self.0[2].max(self.0[3]))
    }
}

integers! {
    PLAIN = "plain Rust", Portable(Portable),
    tile: [2, 2], dots: [Plain, Plain, Plain], outruns_f32: false
}

#[derive(Clone, Copy, Default)]
struct Plain;

impl ByteDots<Portable> for Plain {
    #[inline(always)]
    fn add(self, sums: F32x4, weights: F32x4, values: F32x4) -> F32x4 {
        let (weights, values) = (weights.halves(), values.halves());
        let pairs = from_fn(|i| (weights[i] >> 8) * (values[i] >> 8) + (weights[i] << 8 >> 8) * (values[i] << 8 >> 8));
        let pairs = F32x4::of_halves(pairs).0.map(|pair| pair.to_bits() as i32);
        let fours: [i32; 4] = from_fn(|i| (pairs[i] >> 16) + (pairs[i] << 16 >> 16));
        F32x4(from_fn(|i| f32::from_bits(sums.0[i].to_bits().wrapping_add_signed(fours[i]))))
    }
}

/// Halves of 16 bits, each with an even and an odd byte, are what compilers find vector instructions for.
impl F32x4 {
    #[inline(always)]
    fn halves(self) -> [i16; 8] {
        // SAFETY: any bits are valid integers.
        unsafe { std::mem::transmute(self.0) }
    }

    /// Hidden from the compiler, which would otherwise take the lanes apart.
    #[inline(always)]
    fn of_halves(halves: [i16; 8]) -> Self {
        // SAFETY: any bits are valid floats.
        Self(unsafe { std::mem::transmute::<[i16; 8], [f32; 4]>(std::hint::black_box(halves)) })
    }
}
