// A TILE × TILE tile on the GPU's matrix instructions. Each subgroup takes a quarter, as SIDE × SIDE matrices.
// The workgroup is sized for four subgroups, but their width cannot be fixed: fewer take turns, and more repeat.
#include "matmul"
#set COUNT = TILE // 2 // SIDE
#set MATRIX = "coop_mat" ~ SIDE ~ "x" ~ SIDE
// Each operand is staged in the order that it has in memory. Rows are padded by 16 bytes, which spreads them over the banks.
#set PADDING = 8 if HALF else 4
#set STRIDES = {"a": (16 if A_ALONG_K else TILE) + PADDING, "b": (16 if B_ALONG_K else TILE) + PADDING}
// Sums leave in rounds, through 256 floats for each quarter: so many matrices side by side, WIDTH in all.
#set STORED = "stored" if HALF else "staged_a"
#set AT_ONCE = 256 // (SIDE * SIDE)
#set ROUNDS_ACROSS = COUNT // AT_ONCE

const THREADS = {{ THREADS }}u;
const TILE = {{ TILE }}u;
const DEPTH = 16u;
const WIDTH = {{ AT_ONCE * SIDE }}u;
alias Staged = {{ "f16" if HALF else "f32" }};
var<workgroup> staged_a: array<Staged, {{ (TILE if A_ALONG_K else 16) * STRIDES.a }}>;
var<workgroup> staged_b: array<Staged, {{ (TILE if B_ALONG_K else 16) * STRIDES.b }}>;
#if HALF
var<workgroup> stored: array<f32, 1024>;
#endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32,
) {
    let share = share_of(group_index(id, count));
    let job = share.job;
    let corner_a = share.tile.x * TILE;
    let corner_b = share.tile.y * TILE;
    var column_sum = vec4f();
    // A workgroup past the end loads zeros and stores nothing: naga allows no early return before these instructions.
    for (var turn = 0u; turn < 4u; turn += max(subgroups, 1u)) {
        let quarter = (turn + subgroup) % 4u;
        let quarter_a = quarter / 2u * (TILE / 2u);
        let quarter_b = quarter % 2u * (TILE / 2u);
#for i in range(COUNT)
        {% for j in range(COUNT) %}var sum{{ i }}_{{ j }} = {{ MATRIX }}<f32, C>(); {% endfor %}
#endfor
        column_sum = vec4f();
#call(low) each_step(16)
            workgroupBarrier();
            for (var i = 4u * thread; i < TILE * DEPTH; i += 4u * THREADS) {
#for x, along_k in [("a", A_ALONG_K), ("b", B_ALONG_K)]
#set width = "DEPTH" if along_k else "TILE"
#if along_k
                let four_{{ x }} = load_{{ low }}{{ x }}(term, corner_{{ x }} + i / DEPTH, p + i % DEPTH);
#else
                let four_{{ x }} = load_{{ low }}{{ x }}(term, p + i / TILE, corner_{{ x }} + i % TILE);
#endif
                let kept_{{ x }} = {{ "narrowed(term, four_" ~ x ~ ", OVERFLOW_OF_" ~ x ~ ")" if HALF else "four_" ~ x }};
#for lane in range(4)
                staged_{{ x }}[i / {{ width }} * {{ STRIDES[x] }}u + i % {{ width }} + {{ lane }}u] = kept_{{ x }}[{{ lane }}];
#endfor
#endfor
#if THEN == "sum_columns"
                column_sum += four_a;
#endif
            }
            workgroupBarrier();
            // The T forms of load and store are row-major.
#for depth in range(0, 16, SIDE)
#for x, along_k, row_major in [("a", A_ALONG_K, A_ALONG_K), ("b", B_ALONG_K, not B_ALONG_K)]
#for i in range(COUNT)
#set place = "(quarter_" ~ x ~ " + " ~ i * SIDE ~ "u)"
#set row, col = (place, depth ~ "u") if along_k else (depth ~ "u", place)
            let {{ x }}{{ depth }}_{{ i }} = coopLoad{{ "T" if row_major else "" }}<{{ MATRIX }}<Staged, {{ x | upper }}>>(
                &staged_{{ x }}[{{ row }} * {{ STRIDES[x] }}u + {{ col }}], {{ STRIDES[x] }}u);
#endfor
#endfor
#for i in range(COUNT)
#for j in range(COUNT)
            sum{{ i }}_{{ j }} = coopMultiplyAdd(a{{ depth }}_{{ i }}, b{{ depth }}_{{ j }}, sum{{ i }}_{{ j }});
#endfor
#endfor
#endfor
#endcall
        for (var round = 0u; round < {{ COUNT * ROUNDS_ACROSS }}u; round++) {
            workgroupBarrier();
#for round in range(COUNT * ROUNDS_ACROSS)
            if round == {{ round }}u {
#for j in range(AT_ONCE)
                coopStoreT(sum{{ round // ROUNDS_ACROSS }}_{{ round % ROUNDS_ACROSS * AT_ONCE + j }}, &{{ STORED }}[256u * quarter + {{ j * SIDE }}u], WIDTH);
#endfor
            }
#endfor
            workgroupBarrier();
            let corner = vec2u(corner_a + round / {{ ROUNDS_ACROSS }}u * {{ SIDE }}u, corner_b + round % {{ ROUNDS_ACROSS }}u * WIDTH);
            for (var i = 256u * turn + 4u * thread; i < 256u * min(4u, turn + subgroups); i += 4u * THREADS) {
                let at = corner + vec2u(i / 512u, i / 256u % 2u) * (TILE / 2u) + vec2u(i % 256u / WIDTH, i % WIDTH);
                finish(job, at.x, at.y, vec4f({% for lane in range(4) %}{{ STORED }}[i + {{ lane }}u], {% endfor %}));
            }
        }
    }
#if THEN == "sum_columns"
{{ finish_column_sums(STORED, TILE // 4, THREADS) }}
#endif
#if HALF
    report_overflows();
#endif
}
