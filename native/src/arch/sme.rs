//! Arm's SME with 64-byte streaming vectors, as on Apple's M4 onwards.
//!
//! ZA is four 16 × 16 tiles: za0 and za1 are the upper half of C, za2 and za3 the lower. Streaming mode
//! forbids NEON and wipes every vector register, so each micro-kernel is a single block of assembly.

use super::unit::{micro, run_tile};
use crate::matmul::micro::{Micro, Tile};
use crate::numbers::Number;
use std::arch::asm;

/// With 16-bit inputs a 32-bit lane holds two values adjacent in k, so one loop serves all three.
pub(super) static MICROS: [Micro; 3] =
    [micro(Number::F32, 1, tile_f32), micro(Number::F16, 2, tile_f16), micro(Number::Bf16, 2, tile_bf16)];

/// The bytes in a streaming vector.
///
/// # Safety
/// The system reports SME.
pub(super) unsafe fn vector_bytes() -> usize {
    let bytes;
    // SAFETY: `rdsvl` is legal outside streaming mode wherever there is SME.
    unsafe { asm!(".arch_extension sme", "rdsvl {}, #1", out(reg) bytes, options(nomem, nostack, preserves_flags)) };
    bytes
}

macro_rules! kernel {
    ($name:ident, $multiply:literal, $lane:literal) => {
        unsafe fn $name(tile: &Tile) {
            // SAFETY: the caller keeps the contract of `Tile`, so both panels hold 128 bytes a step and the sums
            // have 32 rows of 32. Detection has found 64-byte vectors. All that streaming mode wipes is clobbered.
            unsafe {
                run_tile(tile, |sums| {
                    asm!(
                        ".arch_extension sve", // for the assembler alone: these run in streaming mode
                        ".arch_extension sme",
                        "smstart", // which zeroes ZA
                        "ptrue p0.b",
                        "cbz x5, 3f",
                        // Start from C: two rows a turn, through vector registers, which beats loading ZA directly.
                        "mov x6, x3",
                        "mov w12, #0",
                        "2:",
                        "add x7, x6, x4, lsl #4",
                        "ldr z0, [x6]",
                        "ldr z1, [x6, #1, mul vl]",
                        "ldr z2, [x7]",
                        "ldr z3, [x7, #1, mul vl]",
                        "mova za0h.s[w12, 0], p0/m, z0.s",
                        "mova za1h.s[w12, 0], p0/m, z1.s",
                        "mova za2h.s[w12, 0], p0/m, z2.s",
                        "mova za3h.s[w12, 0], p0/m, z3.s",
                        "add x6, x6, x4",
                        "add w12, w12, #1",
                        "cmp w12, #16",
                        "b.ne 2b",
                        // Each step: a column of A in z0-1, a row of B in z2-3, and all four tiles in flight.
                        "3:",
                        "ldr z0, [x0]",
                        "ldr z1, [x0, #1, mul vl]",
                        "ldr z2, [x1]",
                        "ldr z3, [x1, #1, mul vl]",
                        concat!($multiply, " za0.s, p0/m, p0/m, z0.", $lane, ", z2.", $lane),
                        concat!($multiply, " za1.s, p0/m, p0/m, z0.", $lane, ", z3.", $lane),
                        concat!($multiply, " za2.s, p0/m, p0/m, z1.", $lane, ", z2.", $lane),
                        concat!($multiply, " za3.s, p0/m, p0/m, z1.", $lane, ", z3.", $lane),
                        "add x0, x0, #128",
                        "add x1, x1, #128",
                        "subs x2, x2, #1",
                        "b.ne 3b",
                        // Store.
                        "mov w12, #0",
                        "4:",
                        "add x7, x3, x4, lsl #4",
                        "mova z0.s, p0/m, za0h.s[w12, 0]",
                        "mova z1.s, p0/m, za1h.s[w12, 0]",
                        "mova z2.s, p0/m, za2h.s[w12, 0]",
                        "mova z3.s, p0/m, za3h.s[w12, 0]",
                        "str z0, [x3]",
                        "str z1, [x3, #1, mul vl]",
                        "str z2, [x7]",
                        "str z3, [x7, #1, mul vl]",
                        "add x3, x3, x4",
                        "add w12, w12, #1",
                        "cmp w12, #16",
                        "b.ne 4b",
                        "smstop",
                        in("x0") tile.a,
                        in("x1") tile.b,
                        in("x2") tile.steps,
                        in("x3") sums.start,
                        in("x4") sums.stride * size_of::<f32>(),
                        in("x5") usize::from(sums.accumulate),
                        clobber_abi("C"),
                        options(nostack),
                    )
                });
            }
        }
    };
}
kernel!(tile_f32, "fmopa", "s");
kernel!(tile_f16, "fmopa", "h");
kernel!(tile_bf16, "bfmopa", "h");
