// What Muon does between its products. X is Nesterov's look ahead, and each workgroup takes a `span` of one matrix.
//   average:   moves the momentum, writes X, and leaves a sum of its squares
//   normalise: divides X by the root of its `sums`
//   mirror:    out = own * out + other * input + diagonal, from the lower half to both halves
//   apply:     out = own * out + other * input

struct Job {
    @align(16) first_group: u32, count: u32, span: u32, out_at: u32, input_at: u32, own: f32, other: f32,
#if PASS == "average"
    x_at: u32, sums_at: u32,
#elif PASS == "normalise"
    sums: u32,
#elif PASS == "mirror"
    diagonal: f32, side: u32,
#endif
}
#include "jobs"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
#if PASS == "average"
@group(0) @binding(2) var<storage, read_write> x: array<f32>;
@group(0) @binding(3) var<storage, read_write> sums: array<f32>;
#endif
@group(0) @binding({{ 4 if PASS == "average" else 2 }}) var<storage, read> input: array<f32>;

const THREADS = 256u;
#include "reduce"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs.each[job_of(group_index(id, count))];
    let group = group_index(id, count) - job.first_group;
    if group * job.span >= job.count {
        return;
    }
    var squares = 0.0;
#if PASS == "normalise"
    for (var i = thread; i < job.sums; i += THREADS) {
        squares += input[job.input_at + i];
    }
    let norm = max(sqrt(group_sum(thread, squares)), job.other);
#endif
    for (var i = group * job.span + thread; i < min(job.count, (group + 1u) * job.span); i += THREADS) {
#if PASS == "average"
        let taken = job.other * input[job.input_at + i];
        let momentum = job.own * out[job.out_at + i] + taken;
        let ahead = job.own * momentum + taken;
        out[job.out_at + i] = momentum;
        x[job.x_at + i] = ahead;
        squares += ahead * ahead;
#elif PASS == "normalise"
        out[job.out_at + i] /= norm;
#elif PASS == "mirror"
        let row = i / job.side;
        let col = i % job.side;
        if row >= col {
            let value = job.own * out[job.out_at + i] + job.other * input[job.input_at + i] + select(0.0, job.diagonal, row == col);
            out[job.out_at + i] = value;
            out[job.out_at + col * job.side + row] = value;
        }
#else
        out[job.out_at + i] = job.own * out[job.out_at + i] + job.other * input[job.input_at + i];
#endif
    }
#if PASS == "average"
    squares = group_sum(thread, squares);
    if thread == 0u {
        sums[job.sums_at + group] = squares;
    }
#endif
}
