// Masks each row, in place, with the row of the mask that `mask_rows` names, and then adds any residual.

struct Arguments { count: u32, cols: u32, has_residual: u32, mask_key: u32, mask_threshold: u32, mask_scale: f32 }
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;
@group(0) @binding(2) var<storage, read> mask_rows: array<u32>;
@group(0) @binding(3) var<storage, read> residual: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = group_index(id, count) * 256u + thread;
    if i >= args.count {
        return;
    }
    let index = mask_rows[i / args.cols] * args.cols + i % args.cols;
    var value = values[i] * dropout_factor(index, args.mask_key, args.mask_threshold, args.mask_scale);
    if args.has_residual != 0u {
        value += residual[i];
    }
    values[i] = value;
}
