// What every matmul kernel shares: its operands, how they are loaded, and the epilogue.
// out [m, n] = then(scale * A [m, k] · B [k, n] + low_a [m, rank] · low_b [rank, n] + bias).
// An operand's rows in memory run along k, or across it; `low_b` lies as B does.

struct Arguments {
    m: u32, n: u32, k: u32, scale: f32, accumulate: u32, has_bias: u32,
    out_at: u32, out_stride: u32, a_at: u32, a_stride: u32, b_at: u32, b_stride: u32,
    bias_at: u32, other_at: u32, other_stride: u32,
    rank: u32, low_a_at: u32, low_b_at: u32, low_b_stride: u32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
#if THEN == "keep"
@group(0) @binding(2) var<storage, read_write> other: array<f32>;
#else
@group(0) @binding(2) var<storage, read> other: array<f32>;
#endif
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read> a: array<{{ "vec4f" if ALIGNED else "f32" }}>;
@group(0) @binding(5) var<storage, read> b: array<{{ "u32" if NUMBER != "F32" else "vec4f" if ALIGNED else "f32" }}>;
#if LOW_RANK
@group(0) @binding(6) var<storage, read> low_a: array<f32>;
@group(0) @binding(7) var<storage, read> low_b: array<f32>;
#endif

#if NUMBER != "F32"
#set WEIGHTS = "b"
#include "weights"
#endif
#if ACTIVATION
#include "activation"
#endif

#for x, side, along_k in [("a", "m", A_ALONG_K), ("b", "n", B_ALONG_K)]
// Four neighbours in memory, from a column that is a multiple of four. Outside the matrix they are zero.
fn load_{{ x }}(row: u32, col: u32) -> vec4f {
    let size = vec2u({{ "args." ~ side ~ ", args.k" if along_k else "args.k, args." ~ side }});
    let start = args.{{ x }}_at + min(row, size.x - 1u) * args.{{ x }}_stride;
    let cols = col + vec4u(0u, 1u, 2u, 3u);
#if x == "b" and NUMBER != "F32"
    let values = four_weights(start + min(col, size.y - 4u));
#elif ALIGNED
    let values = {{ x }}[(start + min(col, size.y - 1u)) / 4u];
#else
    let at = start + min(cols, vec4u(size.y - 1u));
    let values = vec4f({{ x }}[at.x], {{ x }}[at.y], {{ x }}[at.z], {{ x }}[at.w]);
#endif
    return select(vec4f(), values, cols < vec4u(select(0u, size.y, row < size.x)));
}

// Rows or columns i to i + 3 of the operand, at depths p to p + 3, as four vectors from memory.
fn block_{{ x }}(i: u32, p: u32) -> mat4x4f {
#set row, col = ("i", "p") if along_k else ("p", "i")
    return mat4x4f({% for r in range(4) %}load_{{ x }}({{ row }} + {{ r }}u, {{ col }}), {% endfor %});
}

#endfor
// Finishes and stores columns col to col + 3 of a row, as far as they lie in the result.
fn finish(row: u32, col: u32, sums: vec4f) {
    if row >= args.m || col >= args.n {
        return;
    }
    // Lanes past the edge read the last column, and are never stored.
    let cols = min(col + vec4u(0u, 1u, 2u, 3u), vec4u(args.n - 1u));
    let at = args.out_at + row * args.out_stride + cols;
    let there = args.other_at + row * args.other_stride + cols;
    var value = args.scale * sums;
#if LOW_RANK
    for (var r = 0u; r < args.rank; r++) {
        let i = args.low_b_at + {{ "cols * args.low_b_stride + r" if B_ALONG_K else "r * args.low_b_stride + cols" }};
        value += low_a[args.low_a_at + row * args.rank + r] * vec4f(low_b[i.x], low_b[i.y], low_b[i.z], low_b[i.w]);
    }
#endif
    if args.accumulate != 0u {
        value += vec4f(out[at.x], out[at.y], out[at.z], out[at.w]);
    }
    if args.has_bias != 0u {
        let i = args.bias_at + cols;
        value += vec4f(bias[i.x], bias[i.y], bias[i.z], bias[i.w]);
    }
    let before = value;
#if THEN in ["activate", "keep"]
    value = activate(value)[0];
#elif THEN == "slope"
    value *= activate(vec4f(other[there.x], other[there.y], other[there.z], other[there.w]))[1];
#elif THEN == "add"
    value += vec4f(other[there.x], other[there.y], other[there.z], other[there.w]);
#endif
#for lane in "xyzw"
    if col + {{ loop.index0 }}u < args.n {
        out[at.{{ lane }}] = value.{{ lane }};
#if THEN == "keep"
        other[there.{{ lane }}] = before.{{ lane }};
#endif
    }
#endfor
}
