// The definition: each invocation walks k for one result, straight from memory.
#include "matmul"

var<workgroup> sums: array<f32, 64>;

@compute @workgroup_size(8, 8)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let tiles_across = (args.n + 7u) / 8u;
    let row = group_index(id, count) / tiles_across * 8u + local.y;
    let col = group_index(id, count) % tiles_across * 8u + local.x;
    var sum = 0.0;
    if row < args.m && col < args.n {
        for (var p = 0u; p < args.k; p++) {
            let i = args.a_at + {{ "row * args.a_stride + p" if A_ALONG_K else "p * args.a_stride + row" }};
            let j = args.b_at + {{ "col * args.b_stride + p" if B_ALONG_K else "p * args.b_stride + col" }};
            sum += a[i] * {{ "b[j]" if NUMBER == "F32" else "four_weights(j / 4u * 4u)[j % 4u]" }};
        }
    }
    // The epilogue takes four results at a time.
    let i = local.y * 8u + local.x;
    sums[i] = sum;
    workgroupBarrier();
    if local.x % 4u == 0u {
        finish(row, col, vec4f(sums[i], sums[i + 1u], sums[i + 2u], sums[i + 3u]));
    }
}
