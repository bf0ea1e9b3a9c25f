// For decoding: a few rows of A times B, both along k. A workgroup reads four rows of B once, side by side.
#include "matmul"

var<workgroup> partial: array<vec4f, 32>;

@compute @workgroup_size(32)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(id, count) % args.m;
    let col = group_index(id, count) / args.m * 4u;
    var sums = vec4f();
    for (var p = 4u * thread; p < args.k; p += 128u) {
        sums += load_a(row, p) * block_b(col, p);
    }
    partial[thread] = sums;
    workgroupBarrier();
    if thread == 0u {
        for (var i = 1u; i < 32u; i++) {
            sums += partial[i];
        }
        finish(row, col, sums);
    }
}
