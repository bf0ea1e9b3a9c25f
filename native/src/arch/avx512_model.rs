//! The AVX-512 intrinsics that we use, as plain loops written from Intel's definitions. Built with
//! `--cfg avx512_model`, the `avx512` kernel runs on these, so that its 16-lane logic is tested on any AVX2 processor.
//! So does the one instruction of AVX-VNNI.
#![allow(non_camel_case_types, clippy::too_many_arguments, clippy::undocumented_unsafe_blocks)]

pub use std::arch::x86_64::{__m128i, __m256i, _CMP_LT_OQ, _mm_loadu_si128, _mm_storeu_si128, _mm256_loadu_si256};
use std::array::from_fn;
use std::mem::transmute;

pub type __m512 = [f32; 16];
pub type __m512i = [u32; 16];
pub type __m512bh = [[half::bf16; 2]; 16];
pub type __mmask16 = u16;

macro_rules! intrinsics {
    ($(fn $name:ident$(<$constant:ident: $kind:ty>)?($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[allow(unused_unsafe)]
        pub unsafe fn $name$(<const $constant: $kind>)?($($argument: $type),*) -> $result {
            unsafe { $body }
        }
    )*};
}

fn has(mask: __mmask16, lane: usize) -> bool {
    mask >> lane & 1 == 1
}

fn bytes(a: __m512i) -> [i8; 64] {
    unsafe { transmute(a) }
}

fn halves(a: __m512i) -> [i16; 32] {
    unsafe { transmute(a) }
}

/// The sum of the products of each `count` neighbours, of which `a`'s are unsigned.
fn byte_products(a: &[i8], b: &[i8], count: usize, lane: usize) -> i32 {
    (count * lane..count * (lane + 1)).map(|i| i32::from(a[i] as u8) * i32::from(b[i])).sum()
}

intrinsics! {
    fn _mm512_srli_epi32<BITS: u32>(a: __m512i) -> __m512i = a.map(|x| x >> BITS);
    fn _mm512_srlv_epi32(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i] >> b[i]);
    fn _mm512_sllv_epi32(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i] << b[i]);
    fn _mm512_or_si512(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i] | b[i]);
    fn _mm512_cvtepu8_epi32(a: __m128i) -> __m512i = transmute::<__m128i, [u8; 16]>(a).map(u32::from);
    fn _mm512_cvtepi32_ps(a: __m512i) -> __m512 = a.map(|x| x as i32 as f32);
    fn _mm512_shuffle_epi8(a: __m512i, b: __m512i) -> __m512i = {
        let (a, b) = (bytes(a), bytes(b));
        transmute::<[i8; 64], _>(from_fn(|i| if b[i] < 0 { 0 } else { a[i / 16 * 16 + b[i] as usize % 16] }))
    };
    fn _mm512_and_si512(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i] & b[i]);
    fn _mm512_cvtepi32_epi8(a: __m512i) -> __m128i = transmute::<[u8; 16], _>(a.map(|x| x as u8));
    fn _mm512_xor_si512(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i] ^ b[i]);
    fn _mm512_add_epi16(a: __m512i, b: __m512i) -> __m512i =
        transmute::<[i16; 32], _>(from_fn(|i| halves(a)[i].wrapping_add(halves(b)[i])));
    fn _mm512_maddubs_epi16(a: __m512i, b: __m512i) -> __m512i =
        transmute::<[i16; 32], _>(from_fn(|i| byte_products(&bytes(a), &bytes(b), 2, i).clamp(-32768, 32767) as i16));
    fn _mm512_madd_epi16(a: __m512i, b: __m512i) -> __m512i =
        from_fn(|i| (2 * i..2 * i + 2).map(|i| i32::from(halves(a)[i]) * i32::from(halves(b)[i])).sum::<i32>() as u32);
    fn _mm512_dpbusd_epi32(sum: __m512i, a: __m512i, b: __m512i) -> __m512i =
        from_fn(|i| sum[i].wrapping_add_signed(byte_products(&bytes(a), &bytes(b), 4, i)));
    fn _mm256_dpbusd_avx_epi32(sum: __m256i, a: __m256i, b: __m256i) -> __m256i = {
        let (sum, [a, b]) = (transmute::<__m256i, [i32; 8]>(sum), transmute::<[__m256i; 2], [[i8; 32]; 2]>([a, b]));
        transmute::<[i32; 8], _>(from_fn(|i| sum[i].wrapping_add(byte_products(&a, &b, 4, i))))
    };
    fn _mm512_set1_ps(x: f32) -> __m512 = [x; 16];
    fn _mm512_set1_epi32(x: u32) -> __m512i = [x; 16];
    fn _mm512_setr_epi32(
        a: u32, b: u32, c: u32, d: u32, e: u32, f: u32, g: u32, h: u32,
        i: u32, j: u32, k: u32, l: u32, m: u32, n: u32, o: u32, p: u32
    ) -> __m512i = [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p];
    fn _mm512_loadu_ps(from: *const f32) -> __m512 = from.cast::<__m512>().read_unaligned();
    fn _mm512_storeu_ps(to: *mut f32, a: __m512) -> () = to.cast::<__m512>().write_unaligned(a);
    fn _mm512_mask_loadu_ps(fill: __m512, mask: __mmask16, from: *const f32) -> __m512 =
        from_fn(|i| if has(mask, i) { from.add(i).read() } else { fill[i] });
    fn _mm512_mask_storeu_ps(to: *mut f32, mask: __mmask16, a: __m512) -> () =
        (0..16).filter(|&i| has(mask, i)).for_each(|i| to.add(i).write(a[i]));
    fn _mm512_cvtph_ps(a: __m256i) -> __m512 = transmute::<__m256i, [half::f16; 16]>(a).map(f32::from);
    fn _mm512_cvtepu16_epi32(a: __m256i) -> __m512i = transmute::<__m256i, [u16; 16]>(a).map(u32::from);
    fn _mm512_castsi512_ps(a: __m512i) -> __m512 = a.map(f32::from_bits);
    fn _mm512_castps_si512(a: __m512) -> __m512i = a.map(f32::to_bits);
    fn _mm512_slli_epi32<BITS: u32>(a: __m512i) -> __m512i = a.map(|x| x << BITS);
    fn _mm512_add_epi32(a: __m512i, b: __m512i) -> __m512i = from_fn(|i| a[i].wrapping_add(b[i]));
    fn _mm512_add_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| a[i] + b[i]);
    fn _mm512_sub_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| a[i] - b[i]);
    fn _mm512_mul_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| a[i] * b[i]);
    fn _mm512_div_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| a[i] / b[i]);
    fn _mm512_sqrt_ps(a: __m512) -> __m512 = a.map(f32::sqrt);
    fn _mm512_fmadd_ps(a: __m512, b: __m512, c: __m512) -> __m512 = from_fn(|i| a[i].mul_add(b[i], c[i]));
    fn _mm512_max_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] });
    fn _mm512_min_ps(a: __m512, b: __m512) -> __m512 = from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] });
    fn _mm512_cmp_ps_mask<TEST: i32>(a: __m512, b: __m512) -> __mmask16 = {
        assert_eq!(TEST, _CMP_LT_OQ);
        (0..16).map(|i| u16::from(a[i] < b[i]) << i).sum()
    };
    fn _mm512_mask_blend_ps(mask: __mmask16, a: __m512, b: __m512) -> __m512 =
        from_fn(|i| if has(mask, i) { b[i] } else { a[i] });
    fn _mm512_permutex2var_ps(a: __m512, indices: __m512i, b: __m512) -> __m512 =
        indices.map(|index| [a, b][index as usize / 16 % 2][index as usize % 16]);
    fn _mm512_reduce_add_ps(a: __m512) -> f32 = a.iter().sum();
    fn _mm512_reduce_max_ps(a: __m512) -> f32 = a.into_iter().fold(a[0], |x, y| if x > y { x } else { y });
    fn _mm512_dpbf16_ps(sum: __m512, a: __m512bh, b: __m512bh) -> __m512 =
        from_fn(|i| [1, 0].into_iter().fold(sum[i], |sum, k| a[i][k].to_f32().mul_add(b[i][k].to_f32(), sum)));
}
