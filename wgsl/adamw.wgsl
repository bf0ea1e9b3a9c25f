// AdamW on a run of parameters that lie end to end. The bias corrections come from the CPU, since pow is unreliable.

struct Arguments {
    quads: u32, values_at: u32, gradient_at: u32, first_at: u32, second_at: u32,
    keep: f32, rate: f32, root_correction: f32, beta1: f32, rest1: f32, beta2: f32, rest2: f32, epsilon: f32, gradient_scale: f32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> values: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> first: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> second: array<vec4f>;
@group(0) @binding(4) var<storage, read> gradient: array<vec4f>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i < args.quads {
        let g = gradient[args.gradient_at + i] * args.gradient_scale;
        let m = args.beta1 * first[args.first_at + i] + args.rest1 * g;
        let v = args.beta2 * second[args.second_at + i] + args.rest2 * g * g;
        first[args.first_at + i] = m;
        second[args.second_at + i] = v;
        values[args.values_at + i] = args.keep * values[args.values_at + i] - args.rate * m / (sqrt(v) * args.root_correction + args.epsilon);
    }
}
