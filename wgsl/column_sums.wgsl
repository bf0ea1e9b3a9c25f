// The sum of the rows of `d_out`: a bias's gradient. For a norm's weight, each is first multiplied by the
// normalised input. A workgroup takes 16 columns, in 16 interleaved runs of rows.

struct Arguments { end_row: u32, cols: u32, out_at: u32, accumulate: u32, first_row: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> d_out: array<f32>;
#if PASS == "norm"
@group(0) @binding(3) var<storage, read> x: array<f32>;
@group(0) @binding(4) var<storage, read> stats: array<vec2f>;
#endif

var<workgroup> partial: array<array<f32, 16>, 16>;

@compute @workgroup_size(16, 16)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let col = group_index(id, count) * 16u + local.x;
    var sum = 0.0;
    for (var row = args.first_row + local.y; row < args.end_row && col < args.cols; row += 16u) {
        let at = row * args.cols + col;
        sum += d_out[at]{{ " * (x[at] - stats[row].x) * stats[row].y" if PASS == "norm" else "" }};
    }
    partial[local.y][local.x] = sum;
    workgroupBarrier();
    if local.y == 0u && col < args.cols {
        for (var run = 1u; run < 16u; run++) {
            sum += partial[run][local.x];
        }
        if args.accumulate != 0u {
            sum += out[args.out_at + col];
        }
        out[args.out_at + col] = sum;
    }
}
