// Adds up k matrices that lie one after another in A, and finishes them as a product: the parts of a split one, or
// the rows of a column sum. LANES invocations take turns at four values, and the order is fixed, so the bits never vary.
#include "matmul"

const LANES = {{ LANES }}u;
const QUADS = {{ THREADS // LANES }}u;
var<workgroup> partial: array<vec4f, {{ THREADS if LANES > 1 else 1 }}>;

@compute @workgroup_size({{ THREADS }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let share = share_of(group_index(id, count));
    let job = share.job;
    // The tiles run through all the rows.
    let quad = share.tile.y * QUADS + thread % QUADS;
    let row = quad / ((job.n + 3u) / 4u);
    let col = quad % ((job.n + 3u) / 4u) * 4u;
    var sums = vec4f();
    if row < job.m {
#call(low) each_step(LANES, "thread / QUADS")
            let at = term.a_at + p * term.a_stride + row * term.n + columns(term, col);
            sums += {{ "a[at.x / 4u]" if ALIGNED else gather("a", "at") }};
#endcall
    }
#if LANES > 1
    partial[thread] = sums;
    workgroupBarrier();
    for (var i = thread + QUADS; i < LANES * QUADS && thread < QUADS; i += QUADS) {
        sums += partial[i];
    }
#endif
    if thread < QUADS {
        finish(job, row, col, sums);
    }
}
