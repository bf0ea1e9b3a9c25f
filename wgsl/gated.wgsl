// A gated MLP's middle, activation(gate) * up. Backward, `d_out` becomes the gradient of `up`.

struct Arguments { count: u32 }
@group(0) @binding(0) var<uniform> args: Arguments;
#if not BACKWARD
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> gate: array<f32>;
@group(0) @binding(3) var<storage, read> up: array<f32>;
#else
@group(0) @binding(1) var<storage, read_write> d_gate: array<f32>;
@group(0) @binding(2) var<storage, read_write> d_out: array<f32>;
@group(0) @binding(3) var<storage, read> gate: array<f32>;
@group(0) @binding(4) var<storage, read> up: array<f32>;
#endif

#include "activation"

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i < args.count {
        let activated = activate(vec4f(gate[i]));
#if not BACKWARD
        out[i] = activated[0].x * up[i];
#else
        d_gate[i] = d_out[i] * up[i] * activated[1].x;
        d_out[i] *= activated[0].x;
#endif
    }
}
