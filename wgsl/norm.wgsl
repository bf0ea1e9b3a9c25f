// Layer norm or, unless `centred`, RMS norm; and the gradient of its input. A workgroup takes one row.

struct Arguments { rows: u32, width: u32, centred: u32, epsilon: f32, offset: f32, weight_at: u32, bias_at: u32, accumulate: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
#if PASS == "forward"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read_write> stats: array<vec2f>; // the mean and the reciprocal deviation
@group(0) @binding(3) var<storage, read> bias: array<f32>;
#else
@group(0) @binding(1) var<storage, read_write> d_x: array<f32>;
@group(0) @binding(2) var<storage, read> stats: array<vec2f>;
@group(0) @binding(3) var<storage, read> d_out: array<f32>;
#endif
@group(0) @binding(4) var<storage, read> x: array<f32>;
@group(0) @binding(5) var<storage, read> weight: array<f32>;

const THREADS = 64u;
#include "reduce"

fn gain(j: u32) -> f32 {
    return weight[args.weight_at + j] + args.offset;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(id, count);
    if row >= args.rows {
        return;
    }
    let start = row * args.width;
    let width = f32(args.width);
#if PASS == "forward"
    var sum = 0.0;
    for (var j = thread; j < args.width; j += THREADS) {
        sum += x[start + j];
    }
    let mean = f32(args.centred) * group_sum(thread, sum) / width;
    var squares = 0.0;
    for (var j = thread; j < args.width; j += THREADS) {
        squares += (x[start + j] - mean) * (x[start + j] - mean);
    }
    let scale = 1.0 / sqrt(group_sum(thread, squares) / width + args.epsilon);
    for (var j = thread; j < args.width; j += THREADS) {
        out[start + j] = (x[start + j] - mean) * scale * gain(j) + f32(args.centred) * bias[args.bias_at + j];
    }
    if thread == 0u {
        stats[row] = vec2f(mean, scale);
    }
#else
    // The norm discards shifts and scalings of x, so both directions leave the gradient.
    let mean = stats[row].x;
    let scale = stats[row].y;
    var sums = vec2f();
    for (var j = thread; j < args.width; j += THREADS) {
        sums += d_out[start + j] * gain(j) * vec2f(f32(args.centred), (x[start + j] - mean) * scale);
    }
    let discarded = reduce(thread, sums, false) / width;
    for (var j = thread; j < args.width; j += THREADS) {
        var value = scale * (d_out[start + j] * gain(j) - discarded.x - (x[start + j] - mean) * scale * discarded.y);
        if args.accumulate != 0u {
            value += d_x[start + j];
        }
        d_x[start + j] = value;
    }
#endif
}
