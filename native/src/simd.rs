//! The vector operations that every instruction set provides, so that each kernel is written once.
//!
//! Generic kernels are `#[inline(always)]` and are entered through [`vectorize!`], which compiles
//! them once for each instruction set, with its target features on.

use half::{bf16, f16};
use std::ops::{Add, Div, Mul, Sub};

/// The widest vector, in f32 lanes.
pub(crate) const MAX_LANES: usize = 16;
/// Vectors whose exponentials are best computed together.
pub(crate) const ABREAST: usize = 4;
/// Adding 1.5 * 2^23 rounds a value below 2^22 to a whole number, and leaves that in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Proof that an instruction set is present: values come only from detection, and vectors only from them.
pub(crate) trait Simd: Copy + Send + Sync {
    type V: Vector;
    const LANES: usize;
    /// Whether `mul_add` is one instruction.
    const FUSED: bool = true;

    /// Calls `f` with this instruction set's target features on.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    fn splat(self, x: f32) -> Self::V;

    /// # Safety
    /// `LANES` values must be readable at `from`, at any alignment. The same goes for the 16-bit loads.
    unsafe fn read(self, from: *const f32) -> Self::V;

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> Self::V {
        // SAFETY: the caller vouches for `LANES` values.
        unsafe { self.gather(Self::LANES, 0.0, |i| from.add(i).read_unaligned().to_f32()) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> Self::V {
        // SAFETY: the caller vouches for `LANES` values.
        unsafe { self.gather(Self::LANES, 0.0, |i| from.add(i).read_unaligned().to_f32()) }
    }

    /// `lane(0..count)`, then `fill`.
    #[inline(always)]
    fn gather(self, count: usize, fill: f32, lane: impl Fn(usize) -> f32) -> Self::V {
        let mut lanes = [fill; MAX_LANES];
        for (i, value) in lanes.iter_mut().enumerate().take(count.min(Self::LANES)) {
            *value = lane(i);
        }
        // SAFETY: no vector is wider than `MAX_LANES`.
        unsafe { self.read(lanes.as_ptr()) }
    }

    /// All of `from`, which is shorter than a vector, then `fill`.
    #[inline(always)]
    fn load_short(self, from: &[f32], fill: f32) -> Self::V {
        self.gather(from.len(), fill, |i| from[i])
    }

    /// The first values of `from`; lanes past its end hold `fill`.
    #[inline(always)]
    fn load_or(self, from: &[f32], fill: f32) -> Self::V {
        if from.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.read(from.as_ptr()) }
        } else {
            self.load_short(from, fill)
        }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::V {
        self.load_or(from, 0.0)
    }

    /// Fills `to`, which is shorter than a vector, with the first lanes.
    #[inline(always)]
    fn store_short(self, to: &mut [f32], v: Self::V) {
        to.copy_from_slice(&self.spilled(v)[..to.len()]);
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn spilled(self, v: Self::V) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is wider than `MAX_LANES`.
        unsafe { v.write(lanes.as_mut_ptr()) };
        lanes
    }

    /// Writes the lowest byte of each lane's bits.
    ///
    /// # Safety
    /// `LANES` bytes must be writable at `to`.
    #[inline(always)]
    unsafe fn write_low_bytes(self, to: *mut i8, v: Self::V) {
        for (i, lane) in self.spilled(v)[..Self::LANES].iter().enumerate() {
            // SAFETY: the caller vouches for `LANES` bytes.
            unsafe { to.add(i).write(lane.to_bits() as i8) };
        }
    }

    /// The low half of each byte of its bits, and the high half, as bytes.
    fn nibbles(self, v: Self::V) -> [Self::V; 2];

    /// `LANES` unsigned bytes, as floats.
    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> Self::V {
        // SAFETY: the caller vouches for `LANES` bytes.
        unsafe { self.gather(Self::LANES, 0.0, |i| from.add(i).read().into()) }
    }

    /// Sets those of the bits of `mask` that `from` has once it is shifted to the `left`, which may be negative.
    #[inline(always)]
    fn with_bits(self, v: Self::V, from: Self::V, left: i32, mask: u32) -> Self::V {
        let (v, from) = (self.spilled(v), self.spilled(from));
        let shifted = |bits: u32| bits << left.max(0) >> (-left).max(0);
        self.gather(Self::LANES, 0.0, |i| f32::from_bits(v[i].to_bits() | shifted(from[i].to_bits()) & mask))
    }

    /// Replaces each byte of its bits, which is below 16, with that entry of `table`.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], v: Self::V) -> Self::V {
        let v = self.spilled(v);
        self.gather(Self::LANES, 0.0, |i| {
            f32::from_ne_bytes(v[i].to_ne_bytes().map(|byte| table[usize::from(byte & 15)]))
        })
    }

    /// Writes as many lanes as `to` has room for.
    #[inline(always)]
    fn store(self, to: &mut [f32], v: Self::V) {
        if to.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { v.write(to.as_mut_ptr()) }
        } else {
            self.store_short(to, v);
        }
    }

    /// Transposes the first `LANES` vectors. Each perfect shuffle rotates the bits of (row, lane) by one.
    #[inline(always)]
    fn transposed(self, mut square: [Self::V; MAX_LANES]) -> [Self::V; MAX_LANES] {
        for _ in 0..Self::LANES.ilog2() {
            let before = square;
            for i in 0..Self::LANES / 2 {
                (square[2 * i], square[2 * i + 1]) = before[i].zip(before[i + Self::LANES / 2]);
            }
        }
        square
    }

    /// Lane i of the result combines all the lanes of vector i.
    #[inline(always)]
    fn reduce_each(self, mut vectors: [Self::V; MAX_LANES], combine: impl Fn(Self::V, Self::V) -> Self::V) -> Self::V {
        for level in (0..Self::LANES.ilog2()).rev() {
            for i in 0..1 << level {
                let (low, high) = vectors[i].zip(vectors[i + (1 << level)]);
                vectors[i] = combine(low, high);
            }
        }
        vectors[0]
    }

    /// The index at which each vector of a slice of `len` values starts.
    #[inline(always)]
    fn steps(self, len: usize) -> std::iter::StepBy<std::ops::Range<usize>> {
        (0..len).step_by(Self::LANES)
    }

    /// e^x within 2e-7 relative, for x up to 80, where it saturates. Below -70 it is zero, which
    /// keeps subnormals, slow on many processors, out of the products that follow.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        self.exp_of_each([x.min(self.splat(80.0))])[0]
    }

    /// The same, for values that are known to be no more than 80. Each step waits for the last, so several take it
    /// together.
    #[inline(always)]
    fn exp_of_each<const N: usize>(self, x: [Self::V; N]) -> [Self::V; N] {
        const LN_2_HIGH: f32 = 355.0 / 512.0; // few enough bits that n times it is exact
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
        // This rounds to a whole number n, and leaves n + 127 in the low bits.
        let (rounder, low) = (self.splat(ROUNDER + 127.0), self.splat(-70.0));
        let (mut powers, mut rests, mut taylor) = (x, x, [self.splat(1.0 / 5040.0); N]);
        for i in 0..N {
            let clamped = x[i].max(low);
            let biased = clamped.mul_add(self.splat(std::f32::consts::LOG2_E), rounder);
            let n = biased - rounder;
            rests[i] = n.mul_add(self.splat(-LN_2_LOW), n.mul_add(self.splat(-LN_2_HIGH), clamped));
            powers[i] = x[i].if_less(low, self.splat(0.0), biased.low_bits_to_exponent());
        }
        for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            for i in 0..N {
                taylor[i] = taylor[i].mul_add(rests[i], self.splat(coefficient));
            }
        }
        for i in 0..N {
            taylor[i] = taylor[i] * powers[i];
        }
        taylor
    }
}

/// A register of f32 lanes.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// # Safety
    /// A whole vector must be writable at `to`, at any alignment.
    unsafe fn write(self, to: *mut f32);
    /// `self * b + c`, fused where the instruction set can.
    fn mul_add(self, b: Self, c: Self) -> Self;
    /// A NaN in `self` stays a NaN, here and in `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn if_less(self, than: Self, then: Self, otherwise: Self) -> Self;
    /// Shifts each lane's bits left by 23.
    fn low_bits_to_exponent(self) -> Self;
    /// Interleaves two vectors: a0 b0 a1 b1 and so on.
    fn zip(self, other: Self) -> (Self, Self);
    fn sum(self) -> f32;
    fn largest(self) -> f32;
}

/// Implements the four arithmetic operators for a vector type from its intrinsics.
macro_rules! operators {
    ($vector:ident: $add:path, $sub:path, $mul:path, $div:path) => {
        $crate::simd::operators!(@one $vector, Add, add, $add);
        $crate::simd::operators!(@one $vector, Sub, sub, $sub);
        $crate::simd::operators!(@one $vector, Mul, mul, $mul);
        $crate::simd::operators!(@one $vector, Div, div, $div);
    };
    (@one $vector:ident, $operator:ident, $method:ident, $intrinsic:path) => {
        impl std::ops::$operator for $vector {
            type Output = Self;
            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    };
}
pub(crate) use operators;

/// `vectorize!(kernel, |s| body)` runs `body` with `s` as the kernel's [`Simd`].
macro_rules! vectorize {
    ($kernel:expr, |$s:ident| $body:expr) => {
        match $kernel.isa {
            $crate::arch::Isa::Portable($s) => $crate::simd::vectorize!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::arch::Isa::Avx2($s) => $crate::simd::vectorize!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::arch::Isa::Avx512($s) => $crate::simd::vectorize!(@enter $s, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::arch::Isa::Neon($s) => $crate::simd::vectorize!(@enter $s, $body),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            $crate::arch::Isa::Wasm($s) => $crate::simd::vectorize!(@enter $s, $body),
        }
    };
    (@enter $s:ident, $body:expr) => {
        $crate::simd::Simd::enter($s, #[inline(always)] || $body)
    };
}
pub(crate) use vectorize;
