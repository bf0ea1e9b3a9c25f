// Copies a narrow matrix into some columns of a wide one, turning each head by its position's angles: value i with
// value i + head / 2. Backward, it copies from there, and turns back. `angles` is [positions, head], cosines then sines.

struct Arguments { count: u32, cols: u32, head: u32, backward: u32, has_rows: u32, first_col: u32, wide_cols: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> angles: array<f32>;
@group(0) @binding(4) var<storage, read> positions: array<u32>; // of the wide matrix's rows
@group(0) @binding(5) var<storage, read> rows: array<u32>;      // those of them that the narrow one has

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i >= args.count {
        return;
    }
    let backward = args.backward != 0u;
    let col = i % args.cols;
    var row = i / args.cols;
    if args.has_rows != 0u {
        row = rows[row];
    }
    let in_wide = row * args.wide_cols + args.first_col + col;
    let at = select(i, in_wide, backward);
    var value = x[at];
    if args.head != 0u {
        let half = args.head / 2u;
        let angle = positions[row] * args.head + col % half;
        let is_low = col % args.head < half;
        let partner = x[select(at - half, at + half, is_low)];
        value = value * angles[angle] + select(partner, -partner, is_low != backward) * angles[angle + half];
    }
    out[select(in_wide, i, backward)] = value;
}
