//! Products on 8-bit integers: rounding A into blocks, and the micro-kernel that multiplies those by a packed B.
//!
//! Both operands come in blocks of 32 values along k, each with a scale. A block's sum is exact. It starts from the
//! bits of 1.5 * 2^23, so it reads as a float with no conversion, and two multiply-adds apply both scales.

use super::lookahead::{Span, prefetch_in_streams};
use super::micro::{Tile, finish_tile, prefetch_c};
use crate::numbers::{BLOCK, scale_of};
use crate::simd::{MAX_LANES, ROUNDER, Simd, Vector, vectorize};
use crate::{Kernel, MatRef};

/// A tile of so few rows waits for memory, and asks for its own panel.
pub(super) const SELF_FETCHING_ROWS: usize = 2;

/// How an instruction that multiplies unsigned by signed bytes is given its operands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Signs {
    /// B's integers are stored plus this, and A's are signed. Where both may be signed, it is zero.
    Offset(u8),
    /// For an instruction that would saturate with an offset of 128. A's integers are unsigned, and are followed by a
    /// block of masks, which flip the bits of each weight that meets a negative one. That gives `-w - 1` for `-w`.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Flipped,
}

impl Signs {
    pub const fn offset(self) -> u8 {
        if let Self::Offset(offset) = self { offset } else { 0 }
    }

    /// How many [`Bytes`] a block of A takes.
    pub const fn parts(self) -> usize {
        if let Self::Flipped = self { 2 } else { 1 }
    }

    pub const fn block_bytes(self) -> usize {
        self.parts() * size_of::<Bytes>()
    }
}

/// One block of a row of A.
#[repr(C)]
pub(crate) struct Bytes {
    pub integers: [i8; BLOCK],
    pub scale: f32,
    /// What its sums start from: [`ROUNDER`], less what the [`Signs`] are going to add.
    pub start: f32,
}

/// Rounds each row of `a` to the nearest of 255 steps in each block, and lays the rows end to end in `to`.
/// A value that is not finite makes its block's scale NaN.
pub(super) fn quantize(kernel: Kernel, to: &mut [f32], a: MatRef, signs: Signs) {
    // SAFETY: any bits are valid `Bytes`, which are aligned as f32 is.
    let to = &mut unsafe { to.align_to_mut::<Bytes>() }.1[..a.rows() * a.cols().div_ceil(BLOCK) * signs.parts()];
    let mut sources = (0..a.rows()).flat_map(|row| a.row(row).chunks(BLOCK));
    vectorize!(kernel, |s| for to in to.chunks_mut(s.lanes() * signs.parts()) {
        match signs {
            Signs::Flipped if cfg!(target_arch = "x86_64") => {
                quantize_blocks::<_, 2>(s, to.as_chunks_mut().0, &mut sources, 1.0)
            }
            _ => quantize_blocks::<_, 1>(s, to.as_chunks_mut().0, &mut sources, signs.offset().into()),
        }
    });
}

/// A lane for each block, so that they share the reductions and the division. Each integer that has no mask, or a mask
/// that flips, adds `excess` times itself to a sum.
#[inline(always)]
fn quantize_blocks<'a, S: Simd, const PARTS: usize>(
    s: S,
    to: &mut [[Bytes; PARTS]],
    sources: &mut impl Iterator<Item = &'a [f32]>,
    excess: f32,
) {
    let (zero, rounder) = (s.splat(0.0), s.splat(ROUNDER));
    let (mut blocks, mut extremes, mut sums) = ([&[][..]; MAX_LANES], [zero; MAX_LANES], [zero; MAX_LANES]);
    for ((block, extreme), values) in blocks[..to.len()].iter_mut().zip(&mut extremes).zip(sources) {
        *block = values;
        *extreme = vectors_of(s, values).fold(s.splat(1e-30), |most, x| most.max(x.max(zero - x)));
    }
    let scales = s.reduce_each(extremes, Vector::max) / s.splat(127.0);
    let inverses = s.spilled(s.splat(1.0) / scales);
    for (((to, values), sum), inverse) in to.iter_mut().zip(blocks).zip(&mut sums).zip(inverses) {
        for (index, x) in vectors_of(s, values).enumerate() {
            // SAFETY: a block is a whole number of vectors.
            let mut write = |part: usize, rounded| unsafe {
                s.write_low_bytes(to[part].integers.as_mut_ptr().add(index * S::LANES), rounded)
            };
            let rounded = x.mul_add(s.splat(inverse), rounder);
            let integer = rounded - rounder;
            if PARTS == 1 {
                write(0, rounded);
            } else {
                write(0, rounded.max(rounder - integer));
                write(1, integer.if_less(zero, s.splat(ROUNDER + 255.0), rounder));
            }
            *sum = *sum + if PARTS == 1 { integer } else { integer.min(zero) };
        }
    }
    let sums = s.reduce_each(sums, |a, b| a + b);
    let (scales, starts) = (s.spilled(sums.mul_add(zero, scales)), s.spilled(sums.mul_add(s.splat(-excess), rounder)));
    for ((to, scale), start) in to.iter_mut().zip(scales).zip(starts) {
        (to[0].scale, to[0].start) = (scale, start);
    }
}

/// The vectors of a block, padded with zeros.
#[inline(always)]
fn vectors_of<S: Simd>(s: S, values: &[f32]) -> impl Iterator<Item = S::V> {
    (0..BLOCK / S::LANES).map(
        #[inline(always)]
        move |index| match values.as_array::<BLOCK>() {
            Some(whole) => s.load(&whole[index * S::LANES..]),
            None => s.load(values.get(index * S::LANES..).unwrap_or_default()),
        },
    )
}

/// An instruction set's way to multiply bytes. Its vectors hold bits here: each lane is an i32, or four bytes.
pub(crate) trait ByteDots<S: Simd>: Copy {
    /// For weights of 8 bits. Those of 4 always have an offset of 8.
    const SIGNS: Signs = Signs::Offset(0);
    /// How many bytes of one column lie together in a panel.
    const GROUP: usize = 4;

    /// Adds to each lane of `sums` the products of that lane's `weights` and `values`.
    fn add(self, sums: S::V, weights: S::V, values: S::V) -> S::V;

    /// For [`Signs::Flipped`]: their exclusive or.
    #[inline(always)]
    fn flip(self, weights: S::V, _masks: S::V) -> S::V {
        weights
    }

    /// What a block's sums are before its first products, and after its last.
    #[inline(always)]
    fn begin(self, _: S, start: S::V) -> S::V {
        start
    }
    #[inline(always)]
    fn end(self, sums: S::V, _start: S::V) -> S::V {
        sums
    }

    /// The sums of one block of each row with the integers of one block of a panel.
    ///
    /// # Safety
    /// The panel is `VECTORS` wide, and holds four bits a weight if `Q4`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
    unsafe fn block<const ROWS: usize, const VECTORS: usize, const Q4: bool>(
        self,
        s: S,
        rows: [&[Bytes]; ROWS],
        integers: *const f32,
    ) -> [[S::V; VECTORS]; ROWS] {
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for i in 0..ROWS {
            sums[i] = [self.begin(s, s.splat(rows[i][0].start)); VECTORS];
        }
        // The four values from `4 * step` on. Written out, since the compiler would not unroll so much.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                let mut weights = [s.splat(0.0); VECTORS];
                for j in 0..VECTORS {
                    let stored = if Q4 { $step % 4 } else { $step };
                    // SAFETY: the block has so many steps of the panel's width.
                    let bytes = unsafe { s.read(integers.add((stored * VECTORS + j) * S::LANES)) };
                    weights[j] = if Q4 { s.nibbles(bytes)[$step / 4] } else { bytes };
                }
                for i in 0..ROWS {
                    // SAFETY: a block has eight groups of four.
                    let four = |part: &Bytes| unsafe { part.integers.as_ptr().cast::<f32>().add($step).read() };
                    let (values, masks) = (s.splat(four(&rows[i][0])), s.splat(four(&rows[i][Self::SIGNS.parts() - 1])));
                    for j in 0..VECTORS {
                        sums[i][j] = self.add(sums[i][j], self.flip(weights[j], masks), values);
                    }
                }
            )*};
        }
        steps!(0 4 1 5 2 6 3 7);
        for i in 0..ROWS {
            for j in 0..VECTORS {
                sums[i][j] = self.end(sums[i][j], s.splat(rows[i][0].start));
            }
        }
        sums
    }
}

/// Tiles of `ROWS` rows, which is at most 6, by one panel. A row's sums do not depend on the others.
///
/// # Safety
/// `tile` keeps its contract. A step is a block: A's items are [`Bytes`], and B is a panel `VECTORS` wide.
#[inline(always)]
pub(crate) unsafe fn integer_tile<S: Simd, D: ByteDots<S>, const ROWS: usize, const VECTORS: usize, const Q4: bool>(
    s: S,
    tile: &Tile,
    dots: D,
) {
    let whole = tile.rows / ROWS * ROWS;
    let ahead = &mut (tile.ahead.iter(), tile.ahead.len().div_ceil(tile.steps * tile.rows.div_ceil(ROWS)));
    // SAFETY: the sizes are the tile's own.
    unsafe {
        for row in (0..whole).step_by(ROWS) {
            sized_tile::<S, D, ROWS, VECTORS, Q4>(s, tile, row, ahead, dots);
        }
        match tile.rows - whole {
            1 => sized_tile::<S, D, 1, VECTORS, Q4>(s, tile, whole, ahead, dots),
            2 if ROWS > 2 => sized_tile::<S, D, 2, VECTORS, Q4>(s, tile, whole, ahead, dots),
            3 if ROWS > 3 => sized_tile::<S, D, 3, VECTORS, Q4>(s, tile, whole, ahead, dots),
            4 if ROWS > 4 => sized_tile::<S, D, 4, VECTORS, Q4>(s, tile, whole, ahead, dots),
            5 if ROWS > 5 => sized_tile::<S, D, 5, VECTORS, Q4>(s, tile, whole, ahead, dots),
            _ => {}
        }
    }
}

/// `ROWS` rows from `row` on. With each block it prefetches so many of the spans `ahead`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn sized_tile<S: Simd, D: ByteDots<S>, const ROWS: usize, const VECTORS: usize, const Q4: bool>(
    s: S,
    tile: &Tile,
    row: usize,
    (ahead, spans_per_block): &mut (std::slice::Iter<Span>, usize),
    dots: D,
) {
    let (mut a, mut b, width) = (tile.a.wrapping_add(row * tile.a_stride), tile.b, VECTORS * S::LANES);
    let (block_bytes, mut sums) = (width * (2 + if Q4 { BLOCK / 2 } else { BLOCK }), [[s.splat(0.0); VECTORS]; ROWS]);
    prefetch_c::<S, ROWS, VECTORS>(tile, row);
    for _ in 0..tile.steps {
        ahead.take(*spans_per_block).for_each(|span| span.prefetch());
        if ROWS <= SELF_FETCHING_ROWS && row == 0 {
            (0..block_bytes.div_ceil(64)).for_each(|line| prefetch_in_streams(b.addr() + 64 * line));
        }
        // SAFETY: each row has this block, and so has the panel: its scales, and then its integers.
        unsafe {
            let rows: [&[Bytes]; ROWS] =
                std::array::from_fn(|i| std::slice::from_raw_parts(a.add(i * tile.a_stride).cast(), D::SIGNS.parts()));
            let integers = dots.block::<ROWS, VECTORS, Q4>(s, rows, b.add(2 * width).cast());
            for j in 0..VECTORS {
                let scales = b.add(2 * j * S::LANES);
                let scales = match S::FUSED {
                    true => s.read_f16(scales.cast()),
                    false => s.gather(S::LANES, 0.0, |i| scale_of(std::slice::from_raw_parts(scales.add(2 * i), 2))),
                };
                // A scale has 11 bits, so this is exact.
                let excess = scales * s.splat(-ROUNDER);
                for i in 0..ROWS {
                    let scaled = match S::FUSED {
                        true => integers[i][j].mul_add(scales, excess),
                        false => (integers[i][j] - s.splat(ROUNDER)) * scales,
                    };
                    sums[i][j] = scaled.mul_add(s.splat(rows[i][0].scale), sums[i][j]);
                }
            }
        }
        (a, b) = (a.wrapping_add(D::SIGNS.block_bytes()), b.wrapping_add(block_bytes));
    }
    // SAFETY: the caller's.
    unsafe { finish_tile(s, tile, row, sums) };
}

/// Defines `static $name: Integers`, from the attribute that enables its instructions, the rows and vectors of its
/// tile, and the [`ByteDots`] for Q8 and for Q4.
macro_rules! integers {
    (
        $(#[$features:meta])*
        $name:ident = $label:literal, $simd:ident($token:expr),
        tile: [$rows:literal, $vectors:literal], dots: [$q8:ident, $q4:ident], outruns_f32: $outruns:expr
    ) => {
        pub(crate) static $name: $crate::matmul::micro::Integers = {
            use $crate::matmul::integer::{Signs, integer_tile};
            use $crate::matmul::micro::{Integers, Micro, Tile};
            use $crate::numbers::Number;
            use $crate::peak::{CHAINS, chains};
            const GROUP: usize = <$q8 as ByteDots<$simd>>::GROUP;
            $(#[$features])*
            unsafe fn q8(tile: &Tile) {
                // SAFETY: the caller keeps the contract of `Tile`, and detection has found the instructions.
                unsafe { integer_tile::<_, _, $rows, $vectors, false>($token, tile, $q8) }
            }
            $(#[$features])*
            unsafe fn q4(tile: &Tile) {
                // SAFETY: as above.
                unsafe { integer_tile::<_, _, $rows, $vectors, true>($token, tile, $q4) }
            }
            $(#[$features])*
            unsafe fn peak(iterations: usize) -> f64 {
                // A sum is its own operand, so that no product can be hoisted out of the loop.
                GROUP as f64 * chains::<_, CHAINS>($token, iterations, |a, b, sum| $q8.add(sum, $q8.flip(sum, a), b))
            }
            let (mr, nr) = ($rows, $vectors * <$simd as $crate::simd::Simd>::LANES);
            let signs = <$q8 as ByteDots<$simd>>::SIGNS;
            let q8 = Micro { mr, group: GROUP, signs, peak: Some(peak), ..Micro::integer(nr, q8) };
            let q4 = Micro { input: Number::Q4, signs: Signs::Offset(8), run: q4, ..q8 };
            Integers { name: $label, outruns_f32: || $outruns, q8, q4 }
        };
    };
}
pub(crate) use integers;
