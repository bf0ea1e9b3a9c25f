//! Products on 8-bit integers: rounding A into blocks, and the micro-kernel that multiplies those by a packed B.
//!
//! Both operands come in runs of 32 values along k, each with a scale. A run's sum is exact. It starts from the
//! bits of 1.5 * 2^23, so it reads as a float with no conversion, and two multiply-adds apply both scales.

use super::lookahead::{Span, prefetch_in_streams};
use super::micro::{Micro, Tile, finish_tile, prefetch_c};
use super::squares::byte_masks;
use crate::blocks::widened;
use crate::numbers::{BLOCK, Number};
use crate::simd::{MAX_LANES, ROUNDER, Simd, Vector, vectorize};
use crate::{Kernel, MatRef};
use std::ops::Range;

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
    /// The same for its first half alone, if B has a scale for each half.
    first_half_start: f32,
}

/// MXFP4's integers, plus the largest of them.
const FP4_OFFSET: u8 = 12;
const FP4_BYTES: [u8; 16] = {
    let (mut bytes, mut code) = ([0; 16], 0);
    while code < 16 {
        bytes[code] = (Number::Fp4.integer(code as u32) + FP4_OFFSET as i32) as u8;
        code += 1;
    }
    bytes
};

/// For weights of fewer than 8 bits, which no instruction takes for negative.
pub(crate) const fn signs_of(number: Number) -> Signs {
    Signs::Offset(if matches!(number, Number::Fp4) { FP4_OFFSET } else { number.middle() })
}

/// Rounds each row of `a` to the nearest of 255 steps in each block, and lays the rows end to end in `to`.
/// A value that is not finite makes its block's scale NaN.
pub(super) fn quantize(kernel: Kernel, to: &mut [f32], a: MatRef, &Micro { signs, input, .. }: &Micro) {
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
    for block in to.iter_mut().filter(|_| input == Number::Q6K) {
        let sum: i32 = block.integers[..BLOCK / 2].iter().map(|&integer| i32::from(integer)).sum();
        block.first_half_start = ROUNDER - (sum * i32::from(signs.offset())) as f32;
    }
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
pub(crate) trait ByteDots<S: Simd>: Copy + Default {
    /// For weights of 8 bits. The others have their [`signs_of`].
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

    /// What the sums are before their first products, and after their last. In between they fit in 16 bits for each
    /// two bytes.
    #[inline(always)]
    fn begin(self, _: S, start: S::V) -> S::V {
        start
    }
    #[inline(always)]
    fn end(self, sums: S::V, _start: S::V) -> S::V {
        sums
    }

    /// Each row's start, plus its products with some `steps` of four rows of a run of a panel.
    ///
    /// # Safety
    /// `words` are those of a run of `Number::BLOCKED[TYPE]`, in a panel `VECTORS` wide.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
    unsafe fn run<const ROWS: usize, const VECTORS: usize, const TYPE: usize>(
        self,
        s: S,
        (rows, starts): ([&[Bytes]; ROWS], [f32; ROWS]),
        words: *const f32,
        steps: Range<usize>,
    ) -> [[S::V; VECTORS]; ROWS] {
        let mut totals = [[s.splat(0.0); VECTORS]; ROWS];
        let (mut sums, mut done) = (totals, 0usize);
        for i in 0..ROWS {
            totals[i] = [s.splat(starts[i]); VECTORS];
        }
        let steps_in_16_bits = match Number::BLOCKED[TYPE] {
            Number::Q6K => 2,
            Number::Q5_0 | Number::Q5_1 | Number::Q5K | Number::Fp4 => 4,
            _ => 8,
        };
        // Written out, since the compiler would not unroll so much.
        macro_rules! steps {
            ($($step:literal)*) => {$(if steps.contains(&$step) {
                let mut weights = [s.splat(0.0); VECTORS];
                for j in 0..VECTORS {
                    // SAFETY: the caller's.
                    weights[j] = unsafe { bytes_of::<S, VECTORS, TYPE>(s, words.add(j * S::LANES), $step) };
                }
                for i in 0..ROWS {
                    // SAFETY: a block has eight groups of four.
                    let four = |part: &Bytes| unsafe { part.integers.as_ptr().cast::<f32>().add($step).read() };
                    let (values, masks) = (s.splat(four(&rows[i][0])), s.splat(four(&rows[i][Self::SIGNS.parts() - 1])));
                    for j in 0..VECTORS {
                        if done.is_multiple_of(steps_in_16_bits) {
                            sums[i][j] = self.begin(s, totals[i][j]);
                        }
                        sums[i][j] = self.add(sums[i][j], self.flip(weights[j], masks), values);
                        if (done + 1).is_multiple_of(steps_in_16_bits) {
                            totals[i][j] = self.end(sums[i][j], totals[i][j]);
                        }
                    }
                }
                done += 1;
            })*};
        }
        steps!(0 4 1 5 2 6 3 7);
        debug_assert!(done.is_multiple_of(steps_in_16_bits));
        totals
    }
}

/// A vector of columns' four weights from row `4 * step` on, as bytes.
///
/// # Safety
/// `words` is that vector's first word of a run, in a panel `VECTORS` wide.
#[inline(always)]
unsafe fn bytes_of<S: Simd, const VECTORS: usize, const TYPE: usize>(s: S, words: *const f32, step: usize) -> S::V {
    let number = Number::BLOCKED[TYPE];
    let [(low_word, low_shift, _), (high_word, high_shift, high_bits)] = number.places(step);
    // SAFETY: the caller's.
    unsafe {
        let low = s.read(words.add(low_word * VECTORS * S::LANES));
        match number {
            Number::Q8 => low,
            Number::Fp4 => s.look_up(FP4_BYTES, s.nibbles(low)[low_shift / 4]),
            _ if high_bits == 0 => s.nibbles(low)[low_shift / 4],
            _ => {
                let high = s.read(words.add(high_word * VECTORS * S::LANES));
                s.with_bits(s.nibbles(low)[low_shift / 4], high, 4 - high_shift as i32, byte_masks(high_bits) << 4)
            }
        }
    }
}

/// For the columns from `col` on, in one half of a run: what multiplies their centred integers, and what is added then.
/// The first has at most 19 bits.
///
/// # Safety
/// `block` is one of `Number::BLOCKED[TYPE]` in a panel of that `width`, and `run` one of its runs.
#[inline(always)]
unsafe fn terms_of<S: Simd, const TYPE: usize>(
    s: S,
    [block, run]: [*const u8; 2],
    [width, col, half]: [usize; 3],
) -> [S::V; 2] {
    #[inline(always)]
    unsafe fn halves<S: Simd>(s: S, from: *const u8) -> S::V {
        // SAFETY: the caller's.
        unsafe {
            match S::FUSED {
                true => s.read_f16(from.cast()),
                false => s.gather(S::LANES, 0.0, |i| widened(from.cast::<u16>().add(i).read())),
            }
        }
    }
    let (number, zero) = (Number::BLOCKED[TYPE], s.splat(0.0));
    // SAFETY: the caller's.
    let [scales, minima] = unsafe {
        match number {
            Number::Fp4 => {
                [(s.read_bytes(block.add(col)) + s.splat(ROUNDER)).low_bits_to_exponent() * s.splat(0.5), zero]
            }
            Number::Q6K => {
                [halves(s, block.add(2 * col)) * (s.read_bytes(run.add(half * width + col)) - s.splat(128.0)), zero]
            }
            Number::Q4K | Number::Q5K => [
                halves(s, block.add(2 * col)) * s.read_bytes(run.add(col)),
                zero - halves(s, block.add(2 * (width + col))) * s.read_bytes(run.add(width + col)),
            ],
            Number::Q4_1 | Number::Q5_1 => [halves(s, block.add(2 * col)), halves(s, block.add(2 * (width + col)))],
            _ => [halves(s, block.add(2 * col)), zero],
        }
    };
    [scales, scales.mul_add(s.splat(number.middle().into()), minima)]
}

/// Tiles of `ROWS` rows, which is at most 6, by one panel. A row's sums do not depend on the others.
///
/// # Safety
/// `tile` keeps its contract. A step is a block of B, which is a panel `VECTORS` wide of `Number::BLOCKED[TYPE]`. A has
/// [`Bytes`] for each of its runs.
#[inline(always)]
pub(crate) unsafe fn integer_tile<
    S: Simd,
    D: ByteDots<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const TYPE: usize,
>(
    s: S,
    tile: &Tile,
    dots: D,
) {
    let runs = tile.steps * Number::BLOCKED[TYPE].runs();
    let (ahead, mut row) = (&mut (tile.ahead.iter(), tile.ahead.len().div_ceil(runs * tile.rows.div_ceil(ROWS))), 0);
    // A smaller tile for every edge would be most of the code, so only the two commonest types have them all.
    macro_rules! tiles {
        ($($rows:expr, $is_compiled:expr;)*) => {$(
            while const { $is_compiled } && tile.rows - row >= $rows {
                // SAFETY: the sizes are the tile's own.
                unsafe { sized_tile::<S, D, { $rows }, VECTORS, TYPE>(s, tile, row, ahead, dots) };
                row += $rows;
            }
        )*};
    }
    tiles!(ROWS, true; 5, ROWS > 5 && TYPE < 2; 4, ROWS > 4 && TYPE < 2; 3, ROWS > 3 && TYPE < 2; 2, ROWS > 2; 1, true;);
}

/// `ROWS` rows from `row` on. With each run it prefetches so many of the spans `ahead`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn sized_tile<S: Simd, D: ByteDots<S>, const ROWS: usize, const VECTORS: usize, const TYPE: usize>(
    s: S,
    tile: &Tile,
    row: usize,
    (ahead, spans_per_run): &mut (std::slice::Iter<Span>, usize),
    dots: D,
) {
    let (number, width) = (Number::BLOCKED[TYPE], VECTORS * S::LANES);
    let (mut a, mut block, mut sums) =
        (tile.a.wrapping_add(row * tile.a_stride), tile.b, [[s.splat(0.0); VECTORS]; ROWS]);
    let fetch = |from: *const u8, bytes: usize| {
        if ROWS <= SELF_FETCHING_ROWS && row == 0 {
            (0..bytes.div_ceil(64)).for_each(|line| prefetch_in_streams(from.addr() + 64 * line));
        }
    };
    prefetch_c::<S, ROWS, VECTORS>(tile, row);
    for _ in 0..tile.steps {
        fetch(block, width * number.run_at(0));
        for index in 0..number.runs() {
            let run = block.wrapping_add(width * number.run_at(index));
            ahead.take(*spans_per_run).for_each(|span| span.prefetch());
            fetch(run, width * (number.run_at(1) - number.run_at(0)));
            // SAFETY: each row has this run.
            let rows: [&[Bytes]; ROWS] = std::array::from_fn(|i| unsafe {
                std::slice::from_raw_parts(a.add(i * tile.a_stride).cast(), D::SIGNS.parts())
            });
            // SAFETY: so has the panel.
            unsafe {
                if const { TYPE == Number::Q6K as usize } {
                    let first = rows.map(|row| row[0].first_half_start);
                    let second = rows.map(|row| row[0].start - row[0].first_half_start + ROUNDER);
                    add_run::<S, D, ROWS, VECTORS, TYPE>(s, dots, &mut sums, (rows, first), [block, run], 0..4);
                    add_run::<S, D, ROWS, VECTORS, TYPE>(s, dots, &mut sums, (rows, second), [block, run], 4..8);
                } else {
                    let starts = rows.map(|row| row[0].start);
                    add_run::<S, D, ROWS, VECTORS, TYPE>(s, dots, &mut sums, (rows, starts), [block, run], 0..8);
                }
            }
            a = a.wrapping_add(D::SIGNS.block_bytes());
        }
        block = block.wrapping_add(width * number.run_at(number.runs()));
    }
    // SAFETY: the caller's.
    unsafe { finish_tile(s, tile, row, sums) };
}

/// Adds the scaled products of some `steps` of a run: all, or one half.
///
/// # Safety
/// As for [`terms_of`], in a panel `VECTORS` wide.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // indexed loops over constants are what unrolls into registers
unsafe fn add_run<S: Simd, D: ByteDots<S>, const ROWS: usize, const VECTORS: usize, const TYPE: usize>(
    s: S,
    dots: D,
    sums: &mut [[S::V; VECTORS]; ROWS],
    (rows, starts): ([&[Bytes]; ROWS], [f32; ROWS]),
    [block, run]: [*const u8; 2],
    steps: Range<usize>,
) {
    let (number, width, half) = (Number::BLOCKED[TYPE], VECTORS * S::LANES, steps.start / 4);
    let words = run.wrapping_add(width * number.factor_count()).cast();
    // SAFETY: the caller's.
    let integers = unsafe { dots.run::<ROWS, VECTORS, TYPE>(s, (rows, starts), words, steps) };
    for j in 0..VECTORS {
        // SAFETY: the caller's.
        let [scales, offsets] = unsafe { terms_of::<S, TYPE>(s, [block, run], [width, j * S::LANES, half]) };
        let excess = scales * s.splat(-ROUNDER); // which is exact
        for i in 0..ROWS {
            let mut scaled = match S::FUSED {
                true => integers[i][j].mul_add(scales, excess),
                false => (integers[i][j] - s.splat(ROUNDER)) * scales,
            };
            if number.has_minimum() {
                let sum_of_a = (ROUNDER - starts[i]) / f32::from(number.middle());
                scaled = offsets.mul_add(s.splat(sum_of_a), scaled);
            }
            sums[i][j] = scaled.mul_add(s.splat(rows[i][0].scale), sums[i][j]);
        }
    }
}

/// Defines `static $name: Integers`, from the attribute that enables its instructions, the rows and vectors of its
/// tile, and the [`ByteDots`] for Q8, for Q4 and for the other types.
macro_rules! integers {
    (
        $(#[$features:meta])*
        $name:ident = $label:literal, $simd:ident($token:expr),
        tile: [$rows:literal, $vectors:literal], dots: [$q8:ident, $q4:ident, $others:ident], outruns_f32: $outruns:expr
    ) => {
        pub(crate) static $name: $crate::matmul::micro::Integers = {
            use $crate::matmul::integer::{integer_tile, signs_of};
            use $crate::matmul::micro::{Integers, Micro, Tile};
            use $crate::numbers::Number;
            use $crate::peak::{CHAINS, chains};
            $(#[$features])*
            unsafe fn run<D: ByteDots<$simd>, const TYPE: usize>(tile: &Tile) {
                // SAFETY: the caller keeps the contract of `Tile`, and detection has found the instructions.
                unsafe { integer_tile::<_, _, $rows, $vectors, TYPE>($token, tile, D::default()) }
            }
            $(#[$features])*
            unsafe fn peak(iterations: usize) -> f64 {
                // A sum is its own operand, so that no product can be hoisted out of the loop.
                let sum = chains::<_, CHAINS>($token, iterations, |a, b, sum| $q8.add(sum, $q8.flip(sum, a), b));
                <$q8 as ByteDots<$simd>>::GROUP as f64 * sum
            }
            const fn micro<D: ByteDots<$simd>, const TYPE: usize>() -> Micro {
                let (input, nr) = (Number::BLOCKED[TYPE], $vectors * <$simd as $crate::simd::Simd>::LANES);
                let signs = if matches!(input, Number::Q8) { D::SIGNS } else { signs_of(input) };
                Micro { mr: $rows, input, group: D::GROUP, signs, peak: Some(peak), ..Micro::integer(nr, run::<D, TYPE>) }
            }
            let micros = [
                micro::<$q8, 0>(),
                micro::<$q4, 1>(),
                micro::<$others, 2>(),
                micro::<$others, 3>(),
                micro::<$others, 4>(),
                micro::<$others, 5>(),
                micro::<$others, 6>(),
                micro::<$others, 7>(),
                micro::<$others, 8>(),
            ];
            Integers { name: $label, outruns_f32: || $outruns, micros }
        };
    };
}
pub(crate) use integers;
