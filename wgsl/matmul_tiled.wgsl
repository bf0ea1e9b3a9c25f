// A workgroup of SIDE × SIDE invocations computes one square tile. Each keeps BLOCKS × BLOCKS blocks of 4 × 4 sums
// in registers. With a DEPTH, that much of k is staged in workgroup memory first; without, blocks come from memory.
#include "matmul"
#set QUADS = SIDE * BLOCKS

#if DEPTH
// Vector r of the block at quad q and depth 4d is at (4d + r) * STRIDE + q, whichever way the operand runs,
// so neighbouring invocations read neighbouring vectors.
const STRIDE = {{ QUADS + 1 }}u;
alias Staged = vec4<{{ "f16" if HALF else "f32" }}>;
var<workgroup> staged_a: array<Staged, {{ DEPTH }}u * STRIDE>;
var<workgroup> staged_b: array<Staged, {{ DEPTH }}u * STRIDE>;
#endif

@compute @workgroup_size({{ SIDE }}, {{ SIDE }})
fn main(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u,
    @builtin(local_invocation_id) local: vec3u, @builtin(local_invocation_index) thread: u32,
) {
    const TILE = {{ 4 * QUADS }}u;
    let tiles_across = (args.n + TILE - 1u) / TILE;
    let corner_a = group_index(id, count) / tiles_across * TILE;
    let corner_b = group_index(id, count) % tiles_across * TILE;
    if corner_a >= args.m {
        return;
    }
#for i in range(4 * BLOCKS)
    {% for j in range(BLOCKS) %}var sum{{ i }}_{{ j }} = vec4f(); {% endfor %}
#endfor

    for (var p = 0u; p < args.k; p += {{ DEPTH or 4 }}u) {
#if DEPTH
        workgroupBarrier();
#for x, along_k in [("a", A_ALONG_K), ("b", B_ALONG_K)]
#for first in range(0, DEPTH * QUADS, SIDE * SIDE)
        {
            let i = thread + {{ first }}u;
#if along_k
            let row = i / {{ DEPTH // 4 }}u;
            let depth = i % {{ DEPTH // 4 }}u * 4u;
            staged_{{ x }}[(depth + row % 4u) * STRIDE + row / 4u] = Staged(load_{{ x }}(corner_{{ x }} + row, p + depth));
#else
            let depth = i / {{ QUADS }}u;
            let quad = i % {{ QUADS }}u;
            staged_{{ x }}[depth * STRIDE + quad] = Staged(load_{{ x }}(p + depth, corner_{{ x }} + 4u * quad));
#endif
        }
#endfor
#endfor
        workgroupBarrier();
#endif
#for depth in range(0, DEPTH or 4, 4)
        {
#for x, axis in [("a", "y"), ("b", "x")]
#for i in range(BLOCKS)
#set quad = "local." ~ axis ~ " + " ~ i * SIDE ~ "u"
#if DEPTH
            let {{ x }}{{ i }} = mat4x4f({% for r in range(4) %}vec4f(staged_{{ x }}[{{ depth + r }}u * STRIDE + {{ quad }}]), {% endfor %});
#else
            let {{ x }}{{ i }} = block_{{ x }}(corner_{{ x }} + 4u * ({{ quad }}), p);
#endif
#endfor
#endfor
            // Once unrolled, a transposition is only a choice of registers.
#for d in range(4)
#for j in range(BLOCKS)
#if B_ALONG_K
            let b{{ j }}_{{ d }} = vec4f({% for r in range(4) %}b{{ j }}[{{ r }}][{{ d }}], {% endfor %});
#else
            let b{{ j }}_{{ d }} = b{{ j }}[{{ d }}];
#endif
#for i in range(4 * BLOCKS)
            sum{{ i }}_{{ j }} = fma(vec4f(a{{ i // 4 }}[{{ i % 4 if A_ALONG_K else d }}][{{ d if A_ALONG_K else i % 4 }}]), b{{ j }}_{{ d }}, sum{{ i }}_{{ j }});
#endfor
#endfor
#endfor
        }
#endfor
    }

#for i in range(4 * BLOCKS)
#for j in range(BLOCKS)
    finish(corner_a + 4u * (local.y + {{ i // 4 * SIDE }}u) + {{ i % 4 }}u, corner_b + 4u * (local.x + {{ j * SIDE }}u), sum{{ i }}_{{ j }});
#endfor
#endfor
}
