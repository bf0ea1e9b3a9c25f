// What every matmul kernel shares: its jobs, how operands are loaded, the walk along k, and the epilogue.
// out [m, n] = then(scale * (A [m, k] · B [k, n] + low_a [m, rank] · low_b [rank, n]) + bias).
// An operand's rows in memory run along k, or across it; each low one lies as its main one does.

// With several `parts`, each workgroup sums `part_depth` of k, and the parts' results lie one after another.
struct Job {
    @align(16) first_group: u32, tiles_down: u32, tiles_across: u32, parts: u32, part_depth: u32,
    m: u32, n: u32, k: u32, rank: u32, scale: f32, accumulate: u32, has_bias: u32, clamps: u32, head: u32, bias_at: u32, positions_at: u32,
    {% for x in ["out", "other", "a", "b", "low_a", "low_b"] %}{{ x }}_at: u32, {{ x }}_stride: u32, {% endfor %}
}
#include "jobs"

#set VALUES = "vec4f" if ALIGNED else "f32"
#for name, access, value, is_bound in [
    ("out", "read_write", "f32", true),
    ("overflows", "read_write", "atomic<u32>", HALF),
    ("other", "read_write" if THEN in ["keep", "sum_columns"] else "read", "f32", true),
    ("bias", "read", "f32", true),
    ("a", "read", VALUES, true),
    ("b", "read", VALUES if NUMBER == "F32" else "u32", true),
    ("low_a", "read", "f32", LOW_RANK),
    ("low_b", "read", "f32", LOW_RANK),
    ("positions", "read", "u32", THEN == "turn"),
] if is_bound
@group(0) @binding({{ loop.index }}) var<storage, {{ access }}> {{ name }}: array<{{ value }}>;
#endfor

#if NUMBER != "F32"
#set WEIGHTS = "b"
#include "weights"
#endif
#if ACTIVATION
#include "activation"
#endif

// A workgroup's share. A workgroup past the last has a tile below the result.
struct Share { job: Job, index: u32, part: u32, tile: vec2u }

// Tiles are numbered along the result's shorter side, so that those which run together read the larger operand once.
fn share_of(group: u32) -> Share {
    let index = job_of(group);
    var job = jobs.each[index];
    let tiles = vec2u(job.tiles_down, job.tiles_across);
    let part = (group - job.first_group) / (tiles.x * tiles.y);
    let nth = (group - job.first_group) % (tiles.x * tiles.y);
    let tile = select(vec2u(nth / tiles.y, nth % tiles.y), vec2u(nth % tiles.x, nth / tiles.x), tiles.x < tiles.y);
    job.out_at += part * job.m * job.out_stride;
    job.other_at += part * job.m;
    return Share(job, index, part, select(tile, tiles, part >= job.parts));
}

#set SOURCES = ["", "low_"] if LOW_RANK else [""]
#for low in SOURCES
#for x, side, along_k in [(low ~ "a", "job.m", A_ALONG_K), (low ~ "b", "job.n", B_ALONG_K)]
#set depth = "job.rank" if low else "job.k"
// Four neighbours in memory, from a column that is a multiple of four. Outside the matrix they are zero.
fn load_{{ x }}(job: Job, row: u32, col: u32) -> vec4f {
    let size = vec2u({{ side ~ ", " ~ depth if along_k else depth ~ ", " ~ side }});
    let start = job.{{ x }}_at + min(row, size.x - 1u) * job.{{ x }}_stride;
    let cols = col + vec4u(0u, 1u, 2u, 3u);
#if x == "b" and NUMBER != "F32"
    let values = four_weights(start + min(col, size.y - 4u));
#elif ALIGNED and not low
    let values = {{ x }}[(start + min(col, size.y - 1u)) / 4u];
#else
    let at = start + min(cols, vec4u(size.y - 1u));
    let values = vec4f({{ x }}[at.x], {{ x }}[at.y], {{ x }}[at.z], {{ x }}[at.w]);
#endif
    return select(vec4f(), values, cols < vec4u(select(0u, size.y, row < size.x)));
}

// Rows or columns i to i + 3 of the operand, at depths p to p + 3, as four vectors from memory.
fn block_{{ x }}(job: Job, i: u32, p: u32) -> mat4x4f {
#set row, col = ("i", "p") if along_k else ("p", "i")
    return mat4x4f({% for r in range(4) %}load_{{ x }}(job, {{ row }} + {{ r }}u, {{ col }}), {% endfor %});
}

#endfor
#endfor
// Adds the product of two such blocks to 4 × 4 sums, which have a vector for each row. A transposition is only a
// choice of registers.
fn add_product(sums: mat4x4f, of_a: mat4x4f, of_b: mat4x4f) -> mat4x4f {
    return multiplied(sums, {{ "transpose(of_b)" if B_ALONG_K else "of_b" }}, {{ "of_a" if A_ALONG_K else "transpose(of_a)" }});
}

// The walk along k: the share's part of each `term`, at depths `p`. In the first part, an adapter's product is more of k.
#macro each_step(step, start="0u", job="share.index")
    for (var nth = 0u; nth < {{ "jobs.terms" if A_ALONG_K and not B_ALONG_K else "1u" }}; nth++) {
        let term = jobs.each[{{ job }} + nth];
        let end = min(term.k, (share.part + 1u) * term.part_depth);
        for (var p = share.part * term.part_depth + {{ start }}; p < end; p += {{ step }}u) {
{{ caller("") }}
        }
#if LOW_RANK
        for (var p = {{ start }}; p < select(0u, term.rank, share.part == 0u); p += {{ step }}u) {
{{ caller("low_") }}
        }
#endif
    }
#endmacro

#if HALF
// Bit 0 is for a gradient, which a lower loss scale would cure, and bit 1 for any other operand.
var<private> overflowed: u32;
const OVERFLOW_OF_a = {{ 2 if B_ALONG_K else 1 }}u;
const OVERFLOW_OF_b = 2u;

// The test is on the bits, and comes first: a compiler may assume that there is no infinity or NaN.
fn narrowed(job: Job, values: vec4f, overflow: u32) -> vec4<f16> {
    let bits = bitcast<vec4u>(values);
    let is_beyond = (bits & vec4u(0x7fffffffu)) > vec4u(select(0x7fffffffu, 0x477fe000u, job.clamps != 0u));
    overflowed |= select(0u, overflow, any(is_beyond));
    return vec4<f16>(bitcast<vec4f>(select(bits, (bits & vec4u(0x80000000u)) | vec4u(0x477fe000u), is_beyond)));
}

fn report_overflows() {
    if overflowed != 0u {
        atomicOr(&overflows[0], overflowed);
    }
}

#endif
// Lanes past the edge have the last column, and are never stored.
fn columns(job: Job, col: u32) -> vec4u {
    return min(col + vec4u(0u, 1u, 2u, 3u), vec4u(job.n - 1u));
}

#macro gather(buffer, at)
vec4f({% for lane in "xyzw" %}{{ buffer }}[{{ at }}.{{ lane }}], {% endfor %})
#endmacro
// Columns col to col + 3 of a row, but for `then`.
fn before_then(job: Job, row: u32, col: u32, sums: vec4f) -> vec4f {
    var value = job.scale * sums;
    if job.accumulate != 0u {
        let at = job.out_at + row * job.out_stride + columns(job, col);
        value += {{ gather("out", "at") }};
    }
    if job.has_bias != 0u {
        let at = job.bias_at + columns(job, col);
        value += {{ gather("bias", "at") }};
    }
    return value;
}

// Finishes and stores them, as far as they lie in the result. The `partner` is for a gate or a turn: the other
// product's value, or that of the other half of the head.
fn finish(job: Job, row: u32, col: u32, sums: vec4f{{ ", partner: vec4f" if THEN in ["gate", "turn"] else "" }}) {
    if row >= job.m || col >= job.n {
        return;
    }
    let at = job.out_at + row * job.out_stride + columns(job, col);
    let there = job.other_at + row * job.other_stride + columns(job, col);
    let before = before_then(job, row, col, sums);
#if THEN in ["activate", "keep"]
    let value = activate(before)[0];
#elif THEN == "slope"
    let value = before * activate({{ gather("other", "there") }})[1];
#elif THEN == "add"
    let value = before + {{ gather("other", "there") }};
#elif THEN == "gate"
    let value = activate(before)[0] * partner;
#elif THEN == "turn"
    // `other` has the angles, as in rotary.wgsl. Values have none.
    var value = before;
    if job.other_stride != 0u {
        let half = job.head / 2u;
        let cosines = job.other_at + positions[job.positions_at + row] * job.head + columns(job, col) % half;
        let sines = cosines + half;
        value = before * {{ gather("other", "cosines") }} + select(partner, -partner, col % job.head < half) * {{ gather("other", "sines") }};
    }
#else
    let value = before;
#endif
#for lane in "xyzw"
    if col + {{ loop.index0 }}u < job.n {
        out[at.{{ lane }}] = value.{{ lane }};
#if THEN == "keep"
        other[there.{{ lane }}] = before.{{ lane }};
#endif
    }
#endfor
}

// A bias's gradient, beside a weight's. Each invocation has a `column_sum` of the four columns of A that it staged,
// which recur every `quads` invocations. They meet in `room`, which has four floats for each.
#macro finish_column_sums(room, quads, threads)
    workgroupBarrier();
    {% for lane in range(4) %}{{ room }}[4u * thread + {{ lane }}u] = column_sum[{{ lane }}]; {% endfor %}
    workgroupBarrier();
    for (var i = thread; i < {{ 4 * quads }}u && corner_a + i < job.m && corner_b == 0u; i += {{ threads }}u) {
        var sum = 0.0;
        for (var at = i; at < {{ 4 * threads }}u; at += {{ 4 * quads }}u) {
            sum += {{ room }}[at];
        }
        if job.accumulate != 0u {
            sum += other[job.other_at + corner_a + i];
        }
        other[job.other_at + corner_a + i] = sum;
    }
#endmacro
