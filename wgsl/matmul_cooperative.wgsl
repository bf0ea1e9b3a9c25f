// A 64 × 64 tile on the GPU's matrix instructions. Each subgroup takes a 32 × 32 quarter, as SIDE × SIDE matrices.
// The workgroup is sized for four subgroups, but their width cannot be fixed: fewer take turns, and more repeat.
#include "matmul"
#set COUNT = 32 // SIDE
#set MATRIX = "coop_mat" ~ SIDE ~ "x" ~ SIDE

const THREADS = {{ THREADS }}u;
const DEPTH = 16u;
alias Staged = {{ "f16" if HALF else "f32" }};
// Each in the order that its operand has in memory.
var<workgroup> staged_a: array<Staged, 64u * DEPTH>;
var<workgroup> staged_b: array<Staged, 64u * DEPTH>;
var<workgroup> sums: array<f32, 64u * 64u>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32,
) {
    let tiles_across = (args.n + 63u) / 64u;
    let corner_a = group_index(id, count) / tiles_across * 64u;
    let corner_b = group_index(id, count) % tiles_across * 64u;
    // A workgroup past the end loads zeros and stores nothing: naga allows no early return before these instructions.
    for (var turn = 0u; turn < 4u; turn += max(subgroups, 1u)) {
        let quarter_a = (turn + subgroup) / 2u % 2u * 32u;
        let quarter_b = (turn + subgroup) % 2u * 32u;
#for i in range(COUNT)
        {% for j in range(COUNT) %}var sum{{ i }}_{{ j }} = {{ MATRIX }}<f32, C>(); {% endfor %}
#endfor
        for (var p = 0u; p < args.k; p += DEPTH) {
            workgroupBarrier();
            for (var i = 4u * thread; i < 64u * DEPTH; i += 4u * THREADS) {
#for x, along_k in [("a", A_ALONG_K), ("b", B_ALONG_K)]
#if along_k
                let four_{{ x }} = load_{{ x }}(corner_{{ x }} + i / DEPTH, p + i % DEPTH);
#else
                let four_{{ x }} = load_{{ x }}(p + i / 64u, corner_{{ x }} + i % 64u);
#endif
#for lane in range(4)
                staged_{{ x }}[i + {{ lane }}u] = Staged(four_{{ x }}[{{ lane }}]);
#endfor
#endfor
            }
            workgroupBarrier();
            // The T forms of load and store are row-major.
#for depth in range(0, 16, SIDE)
#for x, along_k, row_major in [("a", A_ALONG_K, A_ALONG_K), ("b", B_ALONG_K, not B_ALONG_K)]
#for i in range(COUNT)
#set place = "(quarter_" ~ x ~ " + " ~ i * SIDE ~ "u)"
            let {{ x }}{{ depth }}_{{ i }} = coopLoad{{ "T" if row_major else "" }}<{{ MATRIX }}<Staged, {{ x | upper }}>>(
                &staged_{{ x }}[{{ place ~ " * DEPTH + " ~ depth ~ "u], DEPTH" if along_k else depth ~ "u * 64u + " ~ place ~ "], 64u" }});
#endfor
#endfor
#for i in range(COUNT)
#for j in range(COUNT)
            sum{{ i }}_{{ j }} = coopMultiplyAdd(a{{ depth }}_{{ i }}, b{{ depth }}_{{ j }}, sum{{ i }}_{{ j }});
#endfor
#endfor
#endfor
        }
#for i in range(COUNT)
#for j in range(COUNT)
        coopStoreT(sum{{ i }}_{{ j }}, &sums[(quarter_a + {{ i * SIDE }}u) * 64u + quarter_b + {{ j * SIDE }}u], 64u);
#endfor
#endfor
    }
    workgroupBarrier();
    for (var i = 4u * thread; i < 64u * 64u; i += 4u * THREADS) {
        finish(corner_a + i / 64u, corner_b + i % 64u, vec4f(sums[i], sums[i + 1u], sums[i + 2u], sums[i + 3u]));
    }
}
