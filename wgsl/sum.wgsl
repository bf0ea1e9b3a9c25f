// Each workgroup sums `span` values, or their squares, into one. Two rounds give the gradient's norm.

struct Arguments { count: u32, span: u32, values_at: u32, out_at: u32, squared: u32, accumulate: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> values: array<f32>;

const THREADS = 256u;
#include "reduce"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = group_index(id, count);
    if group * args.span >= args.count {
        return;
    }
    var sum = 0.0;
    for (var i = group * args.span + thread; i < min(args.count, (group + 1u) * args.span); i += THREADS) {
        let value = values[args.values_at + i];
        sum += select(value, value * value, args.squared != 0u);
    }
    sum = group_sum(thread, sum);
    if thread == 0u {
        if args.accumulate != 0u {
            sum += out[args.out_at + group];
        }
        out[args.out_at + group] = sum;
    }
}
