// Copies a block of columns, turning each head by its position's angles: value i with value i + head / 2.
// `angles` is [len, head], cosines then sines. A `sign` of -1 turns back, which is the backward pass.

struct Arguments { count: u32, cols: u32, head: u32, len: u32, sign: f32, out_at: u32, out_stride: u32, x_at: u32, x_stride: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> angles: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i >= args.count {
        return;
    }
    let row = i / args.cols;
    let col = i % args.cols;
    let at = args.x_at + row * args.x_stride + col;
    var value = x[at];
    if args.head != 0u {
        let half = args.head / 2u;
        let angle = row % args.len * args.head + col % half;
        let is_low = col % args.head < half;
        let partner = x[select(at - half, at + half, is_low)];
        value = value * angles[angle] + select(partner, -partner, is_low) * args.sign * angles[angle + half];
    }
    out[args.out_at + row * args.out_stride + col] = value;
}
