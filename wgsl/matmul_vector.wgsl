// For decoding: a few rows of A times B, both along k. A workgroup reads four rows of B once, side by side.
#include "matmul"

// Metal has lost a barrier's ordering in a workgroup of 32.
const THREADS = 64u;
var<workgroup> partial: array<vec4f, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(id, count) % args.m;
    let col = group_index(id, count) / args.m * 4u;
    var sums = vec4f();
    for (var p = 4u * thread; p < args.k; p += 4u * THREADS) {
        sums += load_a(row, p) * block_b(col, p);
    }
    partial[thread] = sums;
    workgroupBarrier();
    if thread == 0u {
        for (var i = 1u; i < THREADS; i++) {
            sums += partial[i];
        }
        finish(row, col, sums);
    }
}
