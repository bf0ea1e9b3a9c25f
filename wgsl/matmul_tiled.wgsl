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
#if THEN == "sum_columns"
var<workgroup> column_sums: array<f32, {{ 4 * SIDE * SIDE }}>;
#endif

@compute @workgroup_size({{ SIDE }}, {{ SIDE }})
fn main(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u,
    @builtin(local_invocation_id) local: vec3u, @builtin(local_invocation_index) thread: u32,
) {
    let share = share_of(group_index(id, count));
    let job = share.job;
    let corner_a = share.tile.x * {{ 4 * QUADS }}u;
    let corner_b = share.tile.y * {{ 4 * QUADS }}u;
    if corner_a >= job.m {
        return;
    }
#for i in range(BLOCKS)
    {% for j in range(BLOCKS) %}var sums{{ i }}_{{ j }} = mat4x4f(); {% endfor %}
#endfor
    var column_sum = vec4f();

#call(low) each_step(DEPTH or 4)
#if DEPTH
        workgroupBarrier();
#for x, along_k in [("a", A_ALONG_K), ("b", B_ALONG_K)]
#for first in range(0, DEPTH * QUADS, SIDE * SIDE)
        {
            let i = thread + {{ first }}u;
#if along_k
            let row = i / {{ DEPTH // 4 }}u;
            let depth = i % {{ DEPTH // 4 }}u * 4u;
            let four = load_{{ low }}{{ x }}(term, corner_{{ x }} + row, p + depth);
            let at = (depth + row % 4u) * STRIDE + row / 4u;
#else
            let four = load_{{ low }}{{ x }}(term, p + i / {{ QUADS }}u, corner_{{ x }} + i % {{ QUADS }}u * 4u);
            let at = i / {{ QUADS }}u * STRIDE + i % {{ QUADS }}u;
#endif
            staged_{{ x }}[at] = {{ "narrowed(term, four, OVERFLOW_OF_" ~ x ~ ")" if HALF else "four" }};
#if x == "a" and THEN == "sum_columns"
            column_sum += four;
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
            let {{ x }}{{ i }} = block_{{ low }}{{ x }}(term, corner_{{ x }} + 4u * ({{ quad }}), p);
#endif
#endfor
#endfor
#for i in range(BLOCKS)
            {% for j in range(BLOCKS) %}sums{{ i }}_{{ j }} = add_product(sums{{ i }}_{{ j }}, a{{ i }}, b{{ j }}); {% endfor %}
#endfor
        }
#endfor
#endcall

    for (var row = corner_a + 4u * local.y; row < min(job.m, corner_a + 4u * local.y + 4u); row++) {
#for i in range(BLOCKS)
#for j in range(BLOCKS)
        finish(job, row + {{ 4 * i * SIDE }}u, corner_b + 4u * (local.x + {{ j * SIDE }}u), sums{{ i }}_{{ j }}[0]);
        sums{{ i }}_{{ j }} = shifted(sums{{ i }}_{{ j }});
#endfor
#endfor
    }
#if THEN == "sum_columns"
{{ finish_column_sums("column_sums", QUADS, SIDE * SIDE) }}
#endif
#if HALF
    report_overflows();
#endif
}
