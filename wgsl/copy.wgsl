// Copies a block of rows, as when keys go into the cache. Or adds one, times `factor`; or clears one.

struct Arguments { count: u32, cols: u32, out_at: u32, x_at: u32, x_stride: u32, factor: f32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
#if PASS != "clear"
@group(0) @binding(2) var<storage, read> x: array<f32>;
#endif

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i < args.count {
#if PASS == "clear"
        out[args.out_at + i] = 0.0;
#else
        let value = x[args.x_at + i / args.cols * args.x_stride + i % args.cols];
        out[args.out_at + i] {{ "+= args.factor *" if PASS == "add" else "=" }} value;
#endif
    }
}
