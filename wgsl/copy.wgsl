// Copies a block of rows: to another buffer, within one, or to each sequence's place in a cache. Or adds one, times
// `factor`; or clears one.

struct Arguments { count: u32, cols: u32, out_at: u32, x_at: u32, x_stride: u32, factor: f32, sequences: u32, ring: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
#if PASS not in ["clear", "within"]
@group(0) @binding(2) var<storage, read> x: array<f32>;
#endif
#if PASS == "cache"
#include "sequence"
@group(0) @binding(3) var<storage, read> sequences: array<Sequence>;
#endif

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i < args.count {
#if PASS == "clear"
        out[args.out_at + i] = 0.0;
#else
        let row = i / args.cols;
        let value = {{ "out" if PASS == "within" else "x" }}[args.x_at + row * args.x_stride + i % args.cols];
#if PASS == "cache"
        var index = 0u;
        for (var later = 1u; later < args.sequences; later++) {
            index = select(index, later, sequences[later].first_row <= row);
        }
        let own = sequences[index];
        out[in_cache(own, own.cached + row - own.first_row, args.ring) * args.cols + i % args.cols] = value;
#else
        out[args.out_at + i] {{ "+= args.factor *" if PASS == "add" else "=" }} value;
#endif
#endif
    }
}
