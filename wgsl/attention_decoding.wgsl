// Attention for sequences that have one new row each. In "spans", a workgroup takes one query head and SPAN of its keys,
// an invocation to a key, and stores the new key and value in the cache. A query with several spans leaves their sums
// in `partial`, for "join". Spans follow from a sequence's own length, so its bits do not depend on the others.

// A dispatch takes `queries` pairs of a sequence and a head, from `first_query` on, with room for `spans` each.
struct Arguments {
    first_query: u32, queries: u32, spans: u32, heads: u32, kv_heads: u32, scale: f32, window: u32, ring: u32,
    head: u32, quads: u32,
}
#include "sequence"
#include "heads"

@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> out: array<Stored>;
@group(0) @binding(2) var<storage, read_write> log_sums: array<f32>;
@group(0) @binding(3) var<storage, read_write> partial: array<vec4f>; // for each span: its sums, then its peak and total
@group(0) @binding(4) var<storage, read_write> cache: array<Stored>;
@group(0) @binding(5) var<storage, read> sequences: array<Sequence>;
@group(0) @binding(6) var<storage, read> qkv: array<Stored>;

const SPAN = {{ SPAN }}u;
const THREADS = SPAN;
#include "reduce"

var<workgroup> weights: array<f32, SPAN>;
var<workgroup> places: array<vec2u, SPAN>;
var<workgroup> lane_sums: array<vec4f, THREADS>;

// Where a key's heads start, and whether that is in `qkv`: another workgroup may not have stored a new key yet.
fn place_of(index: u32, position: u32) -> vec2u {
    var own = index;
    while position < sequences[own].shared_len {
        own--;
    }
    let holder = sequences[own];
    let nth = position - holder.shared_len;
    let is_new = nth >= holder.cached;
    let in_qkv = holder.first_row * (args.heads + 2u * args.kv_heads) + args.heads;
    return vec2u(select(in_cache(holder, nth, args.ring) * 2u * args.kv_heads, in_qkv, is_new) * args.head, u32(is_new));
}

fn key_or_value(place: vec2u, head: u32, quad: u32) -> vec4f {
    let start = place.x + head * args.head;
    if place.y != 0u {
        return {{ load("qkv", "start") }};
    }
    return {{ load("cache", "start") }};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let each = {{ "args.spans" if PASS == "spans" else "1u" }};
    let nth = group_index(id, count) / each;
    let span = group_index(id, count) % each;
    if nth >= args.queries {
        return;
    }
    let query = args.first_query + nth;
    let sequence = sequences[query / args.heads];
    let end = sequence.shared_len + sequence.cached + 1u;
    let seen = min(end, args.window);
    let spans = (seen + SPAN - 1u) / SPAN;
    let first_partial = nth * args.spans * (args.quads + 1u);
#if PASS == "spans"
    if span >= spans {
        return;
    }
    let sharing = args.heads / args.kv_heads;
    let kv_head = query % args.heads / sharing;
    let terms = min(SPAN, seen - span * SPAN);
    // Invocations past the last key repeat it, so the peak is a real score.
    let place = place_of(query / args.heads, end - seen + span * SPAN + min(thread, terms - 1u));
    let start = (sequence.first_row * (args.heads + 2u * args.kv_heads) + query % args.heads) * args.head;
    var products = vec4f();
    for (var quad = 0u; quad < args.quads; quad++) {
        products = fma({{ load("qkv", "start") }}, key_or_value(place, kv_head, quad), products);
    }
    let score = args.scale * (products.x + products.y + products.z + products.w);
    let peak = group_max(thread, score);
    weights[thread] = select(0.0, exp(score - peak), thread < terms);
    places[thread] = place;
    let total = group_sum(thread, weights[thread]);

    for (var i = thread; i < 2u * args.quads && span == 0u && query % sharing == 0u; i += THREADS) {
        let quad = i % args.quads;
        let head = kv_head + i / args.quads * args.kv_heads;
        let four = key_or_value(place_of(query / args.heads, end - 1u), head, quad);
        {{ store("cache", "(in_cache(sequence, sequence.cached, args.ring) * 2u * args.kv_heads + head) * args.head", "four") }}
    }
#else
    if spans == 1u {
        return;
    }
    let terms = spans;
    var peak = partial[first_partial + args.quads].x;
    for (var i = thread; i < spans; i += THREADS) {
        peak = max(peak, partial[first_partial + i * (args.quads + 1u) + args.quads].x);
    }
    peak = group_max(thread, peak);
    var total = 0.0;
    for (var i = thread; i < spans; i += THREADS) {
        let own = partial[first_partial + i * (args.quads + 1u) + args.quads];
        total += exp(own.x - peak) * own.y;
    }
    total = group_sum(thread, total);
#endif

    // So many invocations lie along a head, and the others take turns along the keys or the spans.
    let across = min(args.quads, THREADS);
    let lanes = THREADS / across;
    let is_whole = {{ "spans == 1u" if PASS == "spans" else "true" }};
    for (var first_quad = 0u; first_quad < args.quads; first_quad += across) {
        let quad = min(first_quad + thread % across, args.quads - 1u);
        var sum = vec4f();
        for (var i = thread / across; i < terms && thread < lanes * across; i += lanes) {
#if PASS == "spans"
            sum += weights[i] * key_or_value(places[i], kv_head + args.kv_heads, quad);
#else
            let at = first_partial + i * (args.quads + 1u);
            sum += exp(partial[at + args.quads].x - peak) * partial[at + quad];
#endif
        }
        workgroupBarrier();
        lane_sums[thread] = sum;
        workgroupBarrier();
        if thread < min(across, args.quads - first_quad) {
            for (var lane = 1u; lane < lanes; lane++) {
                sum += lane_sums[lane * across + thread];
            }
            if is_whole {
                {{ store("out", "query * args.head", "sum / total") }}
            } else {
                partial[first_partial + span * (args.quads + 1u) + quad] = sum;
            }
        }
    }
    if thread == 0u && is_whole {
        log_sums[query] = peak + log(total);
    } else if thread == 0u {
        partial[first_partial + span * (args.quads + 1u) + args.quads] = vec4f(peak, total, 0.0, 0.0);
    }
}
