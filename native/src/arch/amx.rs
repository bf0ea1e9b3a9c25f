//! Apple's AMX coprocessor, on M1 to M4. The encodings are those that Peter Cawley documents (corsix/amx).
//!
//! X0-7 and Y0-7 are 64-byte registers. Y takes a column of A and X a row of B; an instruction adds their
//! outer product to Z, which has 64 rows of 64 bytes. In f32, Z is four 16 × 16 tiles, and all four must be
//! in flight to hide the latency. With 16-bit inputs it is one 32 × 32 tile.

use super::unit::{SIDE, Sums, micro, run_tile};
use crate::matmul::micro::{Micro, Tile};
use crate::numbers::Number;
use std::arch::asm;

const LDX: u32 = 0;
const LDY: u32 = 1;
const STX: u32 = 2;
const LDZ: u32 = 4;
const STZ: u32 = 5;
const LDZI: u32 = 6;
const STZI: u32 = 7;
const FMA32: u32 = 12;
const FMA16: u32 = 15;
const MATFP: u32 = 21;

/// A load or store of two registers. The address must be a multiple of 128.
const PAIR: u64 = 1 << 62;
/// From M2 on, a load of four.
const QUAD: u64 = PAIR | 1 << 60;
const F16_INTO_F32: u64 = 1 << 62;
/// On M1 this silently means f16.
const BF16_INTO_F32: u64 = 1 << 42;

pub(super) static M1: [Micro; 2] =
    [micro(Number::F32, 1, tile_f32::<2>), micro(Number::F16, 1, tile_halves::<2, FMA16, F16_INTO_F32>)];
pub(super) static M2: [Micro; 3] = [
    micro(Number::F32, 1, tile_f32::<4>),
    micro(Number::F16, 1, tile_halves::<4, FMA16, F16_INTO_F32>),
    micro(Number::Bf16, 1, tile_halves::<4, MATFP, BF16_INTO_F32>),
];

/// # Safety
/// The unit is on, and any memory that `operand` names may be used as the instruction does.
#[inline(always)]
unsafe fn issue<const OP: u32>(operand: u64) {
    // SAFETY: the caller's. The low five bits name the operand's register, x0.
    unsafe { asm!(".inst {}", const 0x0020_1000 | OP << 5, in("x0") operand, options(nostack, preserves_flags)) }
}

/// Runs `work` with the unit on and all its registers zero. That does not nest, so `work` calls nothing else.
///
/// # Safety
/// The chip has AMX.
#[inline(always)]
unsafe fn with_unit(work: impl FnOnce()) {
    // SAFETY: `set`, then `clr`, each after three no-ops as in Apple's own code.
    unsafe {
        asm!("nop", "nop", "nop", ".inst 0x00201220", options(nostack, preserves_flags));
        work();
        asm!("nop", "nop", "nop", ".inst 0x00201221", options(nostack, preserves_flags));
    }
}

#[inline(always)]
fn memory<T>(address: *const T, register: usize) -> u64 {
    address.expose_provenance() as u64 & ((1 << 56) - 1) | (register as u64) << 56
}

#[inline(always)]
const fn registers(x: usize, y: usize) -> u64 {
    ((x * 64) << 10 | (y * 64)) as u64
}

/// Streams the panels through all eight registers of each side, `LOAD` at a time, so that no load waits for
/// the product before it. `multiply` gets the first of the `STEP` registers that hold one k.
///
/// # Safety
/// The unit is on, and the tile's panels are packed for it.
#[inline(always)]
unsafe fn stream<const LOAD: usize, const STEP: usize>(tile: &Tile, multiply: impl Fn(usize)) {
    let (mut offset, end) = (0, tile.steps * STEP * 64);
    let mut advance = |first: usize, count: usize| {
        let width = [0, PAIR, QUAD][count / 2];
        // SAFETY: the bytes lie in the panels, which start on multiples of 128.
        unsafe {
            issue::<LDY>(memory(tile.a.add(offset), first) | width);
            issue::<LDX>(memory(tile.b.add(offset), first) | width);
        }
        (0..count / STEP).for_each(|k| multiply(first + k * STEP));
        offset += count * 64;
    };
    for _ in 0..end / 512 {
        (0..8 / LOAD).for_each(|load| advance(load * LOAD, LOAD));
    }
    (0..end % 512 / 64 / STEP).for_each(|k| advance(k * STEP, STEP));
}

unsafe fn tile_f32<const LOAD: usize>(tile: &Tile) {
    /// Row i of C is two neighbouring rows of Z.
    #[inline(always)]
    unsafe fn transfer<const OP: u32>(sums: Sums) {
        for i in 0..SIDE {
            let (row, z) = (sums.start.wrapping_add(i * sums.stride), 4 * (i % 16) + 2 * (i / 16));
            // SAFETY: the row has 32 values, and a pair is moved only where it is aligned.
            unsafe {
                if row.addr().is_multiple_of(128) {
                    issue::<OP>(memory(row, z) | PAIR);
                } else {
                    issue::<OP>(memory(row, z));
                    issue::<OP>(memory(row.add(16), z + 1));
                }
            }
        }
    }
    // SAFETY: the caller keeps the contract of `Tile`, and detection has found the unit.
    unsafe {
        run_tile(tile, |sums| {
            with_unit(|| {
                if sums.accumulate {
                    transfer::<LDZ>(sums);
                }
                stream::<LOAD, 2>(tile, |first| {
                    (0..4).for_each(|z| issue::<FMA32>(registers(first + z % 2, first + z / 2) | (z as u64) << 20))
                });
                transfer::<STZ>(sums);
            });
        });
    }
}

unsafe fn tile_halves<const LOAD: usize, const MULTIPLY: u32, const MODE: u64>(tile: &Tile) {
    /// Row i of C is interleaved over rows 2i and 2i + 1 of Z; these instructions move half of it.
    #[inline(always)]
    unsafe fn transfer<const OP: u32>(sums: Sums) {
        for half in 0..2 * SIDE {
            // SAFETY: each row has 32 values.
            unsafe { issue::<OP>(memory(sums.start.add(half / 2 * sums.stride + half % 2 * 16), half)) };
        }
    }
    // SAFETY: the caller keeps the contract of `Tile`, and detection has found the unit.
    unsafe {
        run_tile(tile, |sums| {
            with_unit(|| {
                if sums.accumulate {
                    transfer::<LDZI>(sums);
                }
                stream::<LOAD, 1>(tile, |register| issue::<MULTIPLY>(registers(register, register) | MODE));
                transfer::<STZI>(sums);
            });
        });
    }
}

/// Whether a small product comes out right and, if `quads`, whether a quad load fills four registers.
/// It allocates nothing and takes no lock, so it may run straight after a fork.
///
/// # Safety
/// On a chip without AMX this is an illegal instruction.
pub(super) unsafe fn known_answer(quads: bool) -> bool {
    const STEPS: usize = 5;
    #[repr(align(128))]
    struct Aligned<const N: usize>([f32; N]);
    let panel = Aligned::<{ STEPS * SIDE }>(std::array::from_fn(|i| (i % 7 + 1) as f32));
    let (mut c, mut third) = (Aligned([f32::NAN; SIDE * SIDE]), [0.0f32; 16]);
    let (a, b) = (panel.0.as_ptr().cast(), panel.0.as_ptr().cast());
    let (rows, cols, c_stride) = (SIDE, SIDE, SIDE);
    let tile = Tile {
        ahead: &[],
        rows,
        cols,
        steps: STEPS,
        a,
        a_stride: 4,
        a_in_panels: false,
        tail: Default::default(),
        a_step: 128,
        b,
        b_step: 128,
        c: c.0.as_mut_ptr(),
        c_stride,
        alpha: 1.0,
        beta: 0.0,
    };
    // SAFETY: the panel and C are aligned and of the tile's size; the caller vouches for the chip.
    unsafe {
        if quads {
            tile_f32::<4>(&tile)
        } else {
            tile_f32::<2>(&tile)
        }
        with_unit(|| {
            issue::<LDX>(memory(a, 0) | QUAD);
            issue::<STX>(memory(third.as_mut_ptr(), 2));
        });
    }
    let expected =
        |at: usize| (0..STEPS).map(|k| panel.0[k * SIDE + at / SIDE] * panel.0[k * SIDE + at % SIDE]).sum::<f32>();
    (0..SIDE * SIDE).all(|at| c.0[at] == expected(at)) && (!quads || third == panel.0[32..48])
}
