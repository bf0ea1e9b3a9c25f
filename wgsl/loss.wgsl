// Cross-entropy. A workgroup takes one token's logits, and yields its weighted loss. With `writes_back`, they become
// their gradient, weight * (softmax - one-hot).

struct Arguments { rows: u32, cols: u32, stride: u32, first_token: u32, writes_back: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;
@group(0) @binding(2) var<storage, read_write> losses: array<f32>;
@group(0) @binding(3) var<storage, read> targets: array<u32>;
@group(0) @binding(4) var<storage, read> weights: array<f32>;

const THREADS = 256u;
#include "reduce"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(id, count);
    if row >= args.rows {
        return;
    }
    let start = row * args.stride;
    var largest = values[start]; // a real value: no constant is below every input
    for (var j = thread; j < args.cols; j += THREADS) {
        largest = max(largest, values[start + j]);
    }
    largest = group_max(thread, largest);
    var sum = 0.0;
    for (var j = thread; j < args.cols; j += THREADS) {
        sum += exp(values[start + j] - largest);
    }
    sum = group_sum(thread, sum);

    let token = args.first_token + row;
    let wanted = targets[token];
    let weight = weights[token];
    // By the invocation that is about to overwrite that logit.
    if thread == wanted % THREADS {
        losses[token] = weight * (log(sum) + (largest - values[start + wanted]));
    }
    storageBarrier();
    for (var j = thread; j < args.cols && args.writes_back != 0u; j += THREADS) {
        values[start + j] = weight * (exp(values[start + j] - largest) / sum - f32(j == wanted));
    }
}
