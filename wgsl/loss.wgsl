// Cross-entropy. A workgroup takes one token's logits, and yields its weighted loss. With `writes_back`, they become
// their gradient, weight * (softmax - one-hot). Unless `cap` is zero, each is taken as cap * tanh(logit / cap).

struct Arguments { rows: u32, cols: u32, stride: u32, first_token: u32, writes_back: u32, cap: f32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> losses: array<f32>;
@group(0) @binding(3) var<storage, read> targets: array<u32>;
@group(0) @binding(4) var<storage, read> weights: array<f32>;

const THREADS = 256u;
#include "reduce"

// Near zero tanh is a series, and elsewhere a sigmoid: Metal's own is NaN for large values.
fn logit(at: u32) -> f32 {
    if args.cap == 0.0 {
        return values[at];
    }
    let x = clamp(values[at] / args.cap, -20.0, 20.0);
    let series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0 - x * x * 17.0 / 315.0)));
    return args.cap * select(2.0 / (1.0 + exp(-2.0 * x)) - 1.0, series, abs(x) < 0.2);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(id, count);
    if row >= args.rows {
        return;
    }
    let start = row * args.stride;
    // One walk finds both: the sum of exp(logit - peak) shrinks whenever the peak rises.
    var peak = logit(start); // a real value: no constant is below every input
    var sum = 0.0;
    for (var j = thread; j < args.cols; j += THREADS) {
        let value = logit(start + j);
        let ratio = exp(-abs(value - peak));
        sum = select(sum + ratio, sum * ratio + 1.0, value > peak);
        peak = max(peak, value);
    }
    let largest = group_max(thread, peak);
    sum = group_sum(thread, sum * exp(peak - largest));

    let token = args.first_token + row;
    let wanted = targets[token];
    let weight = weights[token];
    // By the invocation that is about to overwrite that logit.
    if thread == wanted % THREADS {
        losses[token] = weight * (log(sum) + (largest - logit(start + wanted)));
    }
    storageBarrier();
    for (var j = thread; j < args.cols && args.writes_back != 0u; j += THREADS) {
        let value = logit(start + j);
        let share = value * select(1.0 / max(args.cap, 1e-30), 0.0, args.cap == 0.0);
        values[start + j] = weight * (1.0 - share * share) * (exp(value - largest) / sum - f32(j == wanted));
    }
}
