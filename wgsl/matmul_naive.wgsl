// The definition: each invocation walks k for one result, straight from memory.
#include "matmul"

var<workgroup> sums: array<f32, 64>;

@compute @workgroup_size(8, 8)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let share = share_of(group_index(id, count));
    let row = share.tile.x * 8u + local.y;
    let col = share.tile.y * 8u + local.x;
    var sum = 0.0;
    if row < share.job.m && col < share.job.n {
#call(low) each_step(1)
            let i = term.{{ low }}a_at + {{ "row" if A_ALONG_K else "p" }} * term.{{ low }}a_stride + {{ "p" if A_ALONG_K else "row" }};
            let j = term.{{ low }}b_at + {{ "col" if B_ALONG_K else "p" }} * term.{{ low }}b_stride + {{ "p" if B_ALONG_K else "col" }};
            sum += {{ low }}a[i] * {{ low ~ "b[j]" if low or NUMBER == "F32" else "four_weights(j / 4u * 4u)[j % 4u]" }};
#endcall
    }
    // The epilogue takes four results at a time.
    let i = local.y * 8u + local.x;
    sums[i] = sum;
    workgroupBarrier();
    if local.x % 4u == 0u {
        finish(share.job, row, col, vec4f(sums[i], sums[i + 1u], sums[i + 2u], sums[i + 3u]));
    }
}
