// Layer norm or, unless `centred`, RMS norm; and its gradients. A workgroup takes a row at a time, `groups` apart.
// With "parameters", it also sums its own rows' gradients of the weight and the bias, as a row of each half of `partial`.

struct Arguments {
    first_row: u32, end_row: u32, groups: u32, width: u32, centred: u32, epsilon: f32, offset: f32, weight_at: u32, bias_at: u32, accumulate: u32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
// `stats` has the mean and the reciprocal deviation.
#set OUTPUTS = {"forward": ["out", "stats"], "backward": ["d_x"], "parameters": ["d_x", "partial"]}[PASS]
#for name in OUTPUTS + (["bias"] if PASS == "forward" else ["stats", "d_out"]) + ["x", "weight"]
@group(0) @binding({{ loop.index }}) var<storage, read{{ "_write" if name in OUTPUTS else "" }}> {{ name }}: array<{{ "vec2f" if name == "stats" else "f32" }}>;
#endfor

const THREADS = {{ THREADS }}u;
#include "reduce"

fn gain(j: u32) -> f32 {
    return weight[args.weight_at + j] + args.offset;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = group_index(id, count);
    let width = f32(args.width);
    for (var row = args.first_row + group; row < args.end_row && group < args.groups; row += args.groups) {
        let start = row * args.width;
#if PASS == "forward"
        var mean = 0.0;
        if args.centred != 0u {
            for (var j = thread; j < args.width; j += THREADS) {
                mean += x[start + j];
            }
            mean = group_sum(thread, mean) / width;
        }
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
            let normed = (x[start + j] - mean) * scale;
            var value = scale * (d_out[start + j] * gain(j) - discarded.x - normed * discarded.y);
            if args.accumulate != 0u {
                value += d_x[start + j];
            }
            d_x[start + j] = value;
#if PASS == "parameters"
            let at = vec2u(group, args.groups + group) * args.width + j;
            var own = d_out[start + j] * vec2f(normed, 1.0);
            if row >= args.groups {
                own += vec2f(partial[at.x], partial[at.y]);
            }
            partial[at.x] = own.x;
            partial[at.y] = own.y;
#endif
        }
#endif
    }
}
