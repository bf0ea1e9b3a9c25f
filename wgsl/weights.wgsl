// Reads weights that are stored in fewer bits, from `{{ WEIGHTS }}`. Q8 and Q4 blocks are GGUF's, except that the
// scale takes a whole word, which keeps every block aligned.

// Values `at` to `at + 3`, where `at` is a multiple of four.
fn four_weights(at: u32) -> vec4f {
#if NUMBER == "Bf16"
    let pairs = vec2u({{ WEIGHTS }}[at / 2u], {{ WEIGHTS }}[at / 2u + 1u]).xxyy;
    return bitcast<vec4f>((pairs << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u));
#elif NUMBER == "Q8"
    let block = at / 32u * 9u;
    let bytes = bitcast<vec4i>(vec4u({{ WEIGHTS }}[block + 1u + at % 32u / 4u]) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u);
    return bitcast<f32>({{ WEIGHTS }}[block]) * vec4f(bytes);
#else
    let block = at / 32u * 5u;
    let nibbles = (vec4u({{ WEIGHTS }}[block + 1u + at % 16u / 4u]) >> (vec4u(0u, 8u, 16u, 24u) + at % 32u / 16u * 4u)) & vec4u(15u);
    return bitcast<f32>({{ WEIGHTS }}[block]) * (vec4f(nibbles) - 8.0);
#endif
}
