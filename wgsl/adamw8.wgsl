// AdamW on rows whose moments are packed as native/src/optimizers/adamw8.rs describes. A workgroup takes one block of up
// to 256 values, and an invocation the four whose codes share a word.

struct Arguments {
    blocks: u32, cols: u32, row_words: u32, values_at: u32, gradient_at: u32, moments_at: u32, step: u32,
    keep: f32, rate: f32, root_correction: f32, beta1: f32, rest1: f32, beta2: f32, rest2: f32, epsilon: f32, gradient_scale: f32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> moments: array<u32>;
@group(0) @binding(3) var<storage, read> gradient: array<f32>;

const BLOCK = {{ BLOCK }}u;
const THREADS = BLOCK / 4u;
const SHIFTS = vec4u(0u, 8u, 16u, 24u);
#include "reduce"

fn codes_in(word: u32) -> vec4f {
    return vec4f((vec4u(word) >> SHIFTS) & vec4u(255u));
}

fn word_of(codes: vec4f) -> u32 {
    let bytes = vec4u(codes) << SHIFTS;
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn largest_of(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let block = group_index(id, count);
    if block >= args.blocks {
        return;
    }
    let in_row = (args.cols + BLOCK - 1u) / BLOCK;
    let first_col = block % in_row * BLOCK;
    let len = min(BLOCK, args.cols - first_col);
    let code_words = (len + 15u) / 16u * 4u;
    let scales_at = args.moments_at + block / in_row * args.row_words + block % in_row * (2u + BLOCK / 2u);
    let codes_at = scales_at + 2u + thread;
    let at = block / in_row * args.cols + first_col + 4u * thread;

    var g = vec4f();
    for (var i = 0u; i < 4u && 4u * thread + i < len; i++) {
        g[i] = gradient[args.gradient_at + at + i] * args.gradient_scale;
    }
    let scales = bitcast<vec2f>(vec2u(moments[scales_at], moments[scales_at + 1u]));
    var first = vec4f();
    var second = vec4f();
    if thread < code_words {
        first = (codes_in(moments[codes_at]) - 128.0) * scales.x;
        second = codes_in(moments[codes_at + code_words]) * scales.y;
    }
    let m = args.beta1 * first * abs(first) + args.rest1 * g;
    let deviation = sqrt(args.beta2 * (second * second) * (second * second) + args.rest2 * g * g);
    let moves = args.rate * m / (deviation * args.root_correction + args.epsilon);
    for (var i = 0u; i < 4u && 4u * thread + i < len; i++) {
        values[args.values_at + at + i] = args.keep * values[args.values_at + at + i] - moves[i];
    }

    first = sign(m) * sqrt(abs(m));
    second = sqrt(deviation);
    let new_scales = reduce(thread, vec2f(largest_of(abs(first)), largest_of(second)), true) / vec2f(127.0, 255.0);
    // Every invocation has read the old scales by now.
    storageBarrier();
    if thread < code_words {
        let dither = (vec4f((4u * thread + args.step + vec4u(0u, 1u, 2u, 3u)) * {{ DITHER }}u % BLOCK) + 0.5) / f32(BLOCK);
        let steps = max(new_scales, vec2f(1e-30));
        moments[codes_at] = word_of(clamp(floor(first / steps.x + dither) + 128.0, vec4f(1.0), vec4f(255.0)));
        moments[codes_at + code_words] = word_of(clamp(floor(second / steps.y + dither), vec4f({{ LEAST_SECOND_CODE }}), vec4f(255.0)));
    }
    if thread == 0u {
        moments[scales_at] = bitcast<u32>(new_scales.x);
        moments[scales_at + 1u] = bitcast<u32>(new_scales.y);
    }
}
