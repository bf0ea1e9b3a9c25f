// Put before every kernel. Lines that start with # and names in double braces are filled in by MiniJinja
// when a variant is compiled; docs/gpu.md lists the conventions.

// Dispatches are flat, but a dimension holds only 65,535 workgroups, so they are folded into two.
// The last row may have more groups than there is work: every kernel checks its index.
fn group_index(id: vec3u, count: vec3u) -> u32 {
    return id.y * count.x + id.x;
}

// 0 or `scale`: the CPU's dropout mask, bit for bit.
fn dropout_factor(index: u32, key: u32, threshold: u32, scale: f32) -> f32 {
    var hash = (index * 0x9e3779b9u) ^ key;
    hash = (hash ^ (hash >> 16u)) * 0x85ebca6bu;
    hash = (hash ^ (hash >> 13u)) * 0xc2b2ae35u;
    return select(scale, 0.0, (hash ^ (hash >> 16u)) < threshold);
}

// sums + left * right, always in this order: 64 multiply-adds for 32 values read.
fn multiplied(sums: mat4x4f, left: mat4x4f, right: mat4x4f) -> mat4x4f {
    return mat4x4f({% for i in range(4) %}column_multiplied(sums[{{ i }}], left, right[{{ i }}]), {% endfor %});
}

fn column_multiplied(sums: vec4f, left: mat4x4f, right: vec4f) -> vec4f {
    return fma(left[3], right.wwww, fma(left[2], right.zzzz, fma(left[1], right.yyyy, fma(left[0], right.xxxx, sums))));
}

// For a loop over the vectors of some sums. An index that is not constant would move them out of registers, and
// unrolling all that stores them would double the time to compile.
fn shifted(sums: mat4x4f) -> mat4x4f {
    return mat4x4f(sums[1], sums[2], sums[3], sums[3]);
}
