//! GGUF's blocks. Whatever its type, a block is one or eight runs of 32 small integers, with what scales them.
//!
//! This file takes blocks apart and puts them together; `quantize` chooses their numbers.

use crate::numbers::{BLOCK, Number};
use std::array::from_fn;

/// The lowest bit of each byte of a word.
const EACH_BYTE: u32 = 0x0101_0101;

impl Number {
    /// The runs in a block.
    pub(crate) const fn runs(self) -> usize {
        self.block_len() / BLOCK
    }

    /// Of a code. A run's codes take as many words.
    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Q4 | Self::Q4_1 | Self::Q4K | Self::Fp4 => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => 5,
            Self::Q6K => 6,
            _ => 8,
        }
    }

    pub(crate) const fn has_minimum(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K)
    }

    /// The code in the middle of the range.
    pub(crate) const fn middle(self) -> u8 {
        1 << (self.bits() - 1)
    }

    /// The integer that a code stands for. MXFP4's is twice its value.
    #[inline(always)]
    pub(crate) const fn integer(self, code: u32) -> i32 {
        match self {
            Self::Fp4 => {
                let size = (code & 7) as i32;
                let size = size + if size > 4 { size - 4 } else { 0 } + if size == 7 { 2 } else { 0 };
                if code > 7 { -size } else { size }
            }
            _ if self.has_minimum() => code as i32,
            _ => code as i32 - self.middle() as i32,
        }
    }
}

/// The value of a finite f16, without the call that `half` would make, or a subnormal f32 on the way.
#[inline(always)]
pub(crate) fn widened(bits: u16) -> f32 {
    let size = u32::from(bits & 0x7fff);
    let size = if size < 0x400 { size as f32 / (1 << 24) as f32 } else { f32::from_bits((size << 13) + (112 << 23)) };
    f32::from_bits(size.to_bits() | u32::from(bits & 0x8000) << 16)
}

/// What turns a run's integers into values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scales {
    /// The block's: an f16, or MXFP4's exponent.
    pub scale: u16,
    /// The block's: an f16.
    pub minimum: u16,
    /// The run's own, in blocks of eight. They multiply the scale and minus the minimum. In Q6_K they multiply the
    /// scale in either half of the run, and are stored plus 128.
    pub factors: [u8; 2],
}

impl Scales {
    /// What multiplies the integers of each half of the run, and what is added then.
    #[inline(always)]
    pub fn terms(self, number: Number) -> [f32; 3] {
        let (scale, minimum, [first, second]) = (widened(self.scale), widened(self.minimum), self.factors);
        let (first, second) = (f32::from(first), f32::from(second));
        match number {
            Number::Q4K | Number::Q5K => [scale * first, scale * first, -minimum * second],
            Number::Q6K => [scale * (first - 128.0), scale * (second - 128.0), 0.0],
            Number::Fp4 => {
                let half = 0.5 * f32::from_bits(u32::from(self.scale) << 23);
                [half, half, 0.0]
            }
            _ => [scale, scale, minimum],
        }
    }
}

/// 32 neighbouring values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Run {
    pub scales: Scales,
    /// A byte each, without sign.
    pub codes: [u32; BLOCK / 4],
}

/// Some bits of 32 codes, which lie at one place in neighbouring bytes of a block.
#[derive(Clone, Copy)]
struct Plane {
    /// Of the first 16 codes, and of the others: the first byte, and the lowest bit there.
    places: [(usize, usize); 2],
    bits: usize,
    /// In a code.
    lowest_bit: usize,
}

impl Plane {
    /// Where run `index` has its codes, but for the fifth bits of Q5_0 and Q5_1.
    #[inline(always)]
    fn of(number: Number, index: usize) -> [Option<Self>; 2] {
        let along = |byte, shift, bits, lowest_bit| {
            Some(Self { places: [(byte, shift), (byte + 16, shift)], bits, lowest_bit })
        };
        let (end, half, quarter) = (number.block_bytes(), index / 4, index % 4);
        match number {
            Number::Q8 => [along(2, 0, 8, 0), None],
            Number::Q4K => [along(16 + index / 2 * 32, index % 2 * 4, 4, 0), None],
            Number::Q5K => [along(48 + index / 2 * 32, index % 2 * 4, 4, 0), along(16, index, 1, 4)],
            Number::Q6K => {
                [along(64 * half + quarter % 2 * 32, quarter / 2 * 4, 4, 0), along(128 + 32 * half, 2 * quarter, 2, 4)]
            }
            _ => [Some(Self { places: [(end - 16, 0), (end - 16, 4)], bits: 4, lowest_bit: 0 }), None],
        }
    }

    #[inline(always)]
    fn mask(self) -> u32 {
        ((1 << self.bits) - 1) * EACH_BYTE
    }
}

#[inline(always)]
fn word_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*block[at..].first_chunk().expect("the block has this word"))
}

impl Run {
    /// Run `index` of a block.
    #[inline(always)]
    pub fn read(number: Number, block: &[u8], index: usize) -> Self {
        let (block, mut codes) = (&block[..number.block_bytes()], [0; BLOCK / 4]);
        for plane in Plane::of(number, index).into_iter().flatten() {
            for (codes, (byte, shift)) in codes.chunks_mut(4).zip(plane.places) {
                for (code, word) in codes.iter_mut().zip(block[byte..byte + 16].as_chunks().0) {
                    *code |= (u32::from_le_bytes(*word) >> shift & plane.mask()) << plane.lowest_bit;
                }
            }
        }
        if matches!(number, Number::Q5_0 | Number::Q5_1) {
            let fifths = word_at(block, block.len() - 20);
            // The product has each of four bits at the bottom of a byte.
            codes = from_fn(|i| codes[i] | (((fifths >> (4 * i) & 15) * 0x0020_4081) & EACH_BYTE) << 4);
        }
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let (scale, factors) = match number {
            Number::Fp4 => (block[0].into(), [0; 2]),
            Number::Q6K => (half(208), [0, 1].map(|half| block[192 + 2 * index + half] ^ 128)),
            Number::Q4K | Number::Q5K if index < 4 => (half(0), [block[4 + index] & 63, block[8 + index] & 63]),
            Number::Q4K | Number::Q5K => {
                let low = block[8 + index];
                (half(0), [low & 15 | block[index] >> 6 << 4, low >> 4 | block[4 + index] >> 6 << 4])
            }
            _ => (half(0), [0; 2]),
        };
        let scales = Scales { scale, minimum: if number.has_minimum() { half(2) } else { 0 }, factors };
        Self { scales, codes: if number == Number::Q8 { codes.map(|word| word ^ (128 * EACH_BYTE)) } else { codes } }
    }

    /// The reverse, into a block that began as zeros.
    #[inline(always)]
    pub fn write(self, number: Number, block: &mut [u8], index: usize) {
        let Scales { scale, minimum, factors: [first, second] } = self.scales;
        let codes = if number == Number::Q8 { self.codes.map(|word| word ^ (128 * EACH_BYTE)) } else { self.codes };
        let mut put = |at: usize, bytes: &[u8]| block[at..].iter_mut().zip(bytes).for_each(|(to, byte)| *to |= byte);
        for plane in Plane::of(number, index).into_iter().flatten() {
            for (codes, (byte, shift)) in codes.chunks(4).zip(plane.places) {
                let words: [_; 4] = from_fn(|i| ((codes[i] >> plane.lowest_bit & plane.mask()) << shift).to_le_bytes());
                put(byte, words.as_flattened());
            }
        }
        if matches!(number, Number::Q5_0 | Number::Q5_1) {
            let fifths = (0..BLOCK).fold(0, |fifths, i| fifths | (self.code(i) >> 4) << i);
            put(number.block_bytes() - 20, &fifths.to_le_bytes());
        }
        put(if number == Number::Q6K { 208 } else { 0 }, &scale.to_le_bytes());
        if number.has_minimum() {
            put(2, &minimum.to_le_bytes());
        }
        let mut put = |at: usize, byte: u8| block[at] |= byte;
        match number {
            Number::Q6K => _ = [0, 1].map(|half| put(192 + 2 * index + half, self.scales.factors[half] ^ 128)),
            Number::Q4K | Number::Q5K if index < 4 => _ = (put(4 + index, first), put(8 + index, second)),
            Number::Q4K | Number::Q5K => {
                put(8 + index, first & 15 | second << 4);
                put(index, first >> 4 << 6);
                put(4 + index, second >> 4 << 6);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn of_codes(scales: Scales, codes: [u8; BLOCK]) -> Self {
        Self { scales, codes: from_fn(|i| u32::from_le_bytes(codes.as_chunks().0[i])) }
    }

    #[inline(always)]
    fn code(&self, index: usize) -> u32 {
        self.codes[index / 4] >> (index % 4 * 8) & 255
    }

    #[inline(always)]
    pub fn values(&self, number: Number) -> [f32; BLOCK] {
        let terms = self.scales.terms(number);
        from_fn(|i| terms[i / 16] * number.integer(self.code(i)) as f32 + terms[2])
    }
}

/// `with_constant!(number, NUMBER => body)` compiles `body` once for each type of block, where that repays.
macro_rules! with_constant {
    ($number:expr, $name:ident => $body:expr) => {
        $crate::blocks::with_constant!($number, $name, $body, Q8 Q4 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K Fp4)
    };
    ($number:expr, $name:ident, $body:expr, $($variant:ident)*) => {
        match $number {
            $(Number::$variant => {
                const $name: Number = Number::$variant;
                $body
            })*
            Number::F32 | Number::F16 | Number::Bf16 => unreachable!("floats are not in blocks"),
        }
    };
}
pub(crate) use with_constant;
