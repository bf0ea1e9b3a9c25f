// Reductions over a workgroup of THREADS invocations, by barriers alone: a subgroup's width varies by shader.

var<workgroup> reduction: array<vec2f, THREADS>;

// Sums both components; or, if `largest`, finds the largest of each.
fn reduce(thread: u32, value: vec2f, largest: bool) -> vec2f {
    workgroupBarrier();
    reduction[thread] = value;
    workgroupBarrier();
    if thread < 8u {
        var result = value;
        for (var i = thread + 8u; i < THREADS; i += 8u) {
            result = select(result + reduction[i], max(result, reduction[i]), largest);
        }
        reduction[thread] = result;
    }
    workgroupBarrier();
    var result = reduction[0];
    for (var i = 1u; i < 8u; i++) {
        result = select(result + reduction[i], max(result, reduction[i]), largest);
    }
    return result;
}

fn group_sum(thread: u32, value: f32) -> f32 {
    return reduce(thread, vec2f(value), false).x;
}

fn group_max(thread: u32, value: f32) -> f32 {
    return reduce(thread, vec2f(value), true).x;
}
