// Reads weights that are stored in fewer bits, from `{{ WEIGHTS }}`. Blocks are GGUF's, padded to whole words: in
// Q6_K at the end, and otherwise before the scale.

// The finite f16 in the low bits. `unpack2x16float` may take a subnormal for zero, and many scales are subnormal.
fn widened(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let value = select(bitcast<f32>((size << 13u) + (112u << 23u)), f32(size) / 16777216.0, size < 0x400u);
    return select(value, -value, (bits & 0x8000u) != 0u);
}

// Some bits of each byte of a word.
fn fields(word: u32, lowest_bit: u32, mask: u32) -> vec4u {
    return (vec4u({{ WEIGHTS }}[word]) >> (vec4u(0u, 8u, 16u, 24u) + lowest_bit)) & vec4u(mask);
}

#set WORDS = {"Q8": 9, "Q4": 5, "Q4_1": 5, "Q5_0": 6, "Q5_1": 6, "Fp4": 5, "Q4K": 36, "Q5K": 44, "Q6K": 53}[NUMBER]
// Values `at` to `at + 3`, where `at` is a multiple of four.
fn four_weights(at: u32) -> vec4f {
#if NUMBER in ["Bf16", "F16"]
    let halves = vec2u({{ WEIGHTS }}[at / 2u], {{ WEIGHTS }}[at / 2u + 1u]).xxyy >> vec4u(0u, 16u, 0u, 16u);
#if NUMBER == "Bf16"
    return bitcast<vec4f>(halves << vec4u(16u));
#else
    return vec4f(widened(halves.x), widened(halves.y), widened(halves.z), widened(halves.w));
#endif
#elif NUMBER in ["Q4K", "Q5K", "Q6K"]
    let block = at / 256u * {{ WORDS }}u;
    let run = at % 256u / 32u;
    let quad = at % 32u / 4u;
#if NUMBER == "Q6K"
    let low = fields(block + run / 4u * 16u + run % 2u * 8u + quad, run % 4u / 2u * 4u, 15u);
    let high = fields(block + 32u + run / 4u * 8u + quad, run % 4u * 2u, 3u);
    let factor = bitcast<i32>({{ WEIGHTS }}[block + 48u + run / 2u] << (24u - at % 64u / 16u * 8u)) >> 24u;
    return widened({{ WEIGHTS }}[block + 52u]) * f32(factor) * (vec4f(low + 16u * high) - 32.0);
#else
    // The run's six bits of scale and of minimum are spread over one byte of each of three words.
    let bytes = vec3u({{ WEIGHTS }}[block + 1u], {{ WEIGHTS }}[block + 2u], {{ WEIGHTS }}[block + 3u]) >> vec3u(run % 4u * 8u);
    let later = ((bytes.zz >> vec2u(0u, 4u)) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
    let factors = vec2f(select(later, bytes.xy & vec2u(63u), run < 4u));
    let low = fields(block + {{ WORDS - 32 }}u + run / 2u * 8u + quad, run % 2u * 4u, 15u);
    let codes = low{{ " + 16u * fields(block + 4u + quad, run, 1u)" if NUMBER == "Q5K" else "" }};
    let units = {{ WEIGHTS }}[block];
    return widened(units) * factors.x * vec4f(codes) - widened(units >> 16u) * factors.y;
#endif
#else
    let block = at / 32u * {{ WORDS }}u;
    let first = {{ WEIGHTS }}[block];
#if NUMBER == "Q8"
    let codes = fields(block + 1u + at % 32u / 4u, 0u, 255u) ^ vec4u(128u);
#else
    var codes = fields(block + {{ WORDS - 4 }}u + at % 16u / 4u, at % 32u / 16u * 4u, 15u);
#endif
#if NUMBER in ["Q5_0", "Q5_1"]
    codes += 16u * ((vec4u({{ WEIGHTS }}[block + 1u]) >> (vec4u(0u, 1u, 2u, 3u) + at % 32u)) & vec4u(1u));
#endif
#if NUMBER == "Fp4"
    // The sizes, doubled, are the digits of this constant.
    let sizes = vec4f((vec4u(0xc8643210u) >> (4u * (codes & vec4u(7u)))) & vec4u(15u));
    return 0.5 * bitcast<f32>((first >> 24u) << 23u) * select(sizes, -sizes, codes > vec4u(7u));
#elif NUMBER in ["Q4_1", "Q5_1"]
    return widened(first) * vec4f(codes) + widened(first >> 16u);
#else
    return widened(first >> 16u) * (vec4f(codes) - {{ {"Q8": 128, "Q4": 8, "Q5_0": 16}[NUMBER] }}.0);
#endif
#endif
}
