// Causal attention in tiles of 32 × 32 scores. A workgroup owns a tile of queries (forward, and their gradient) or of
// keys (their gradient and the values'), and BLOCKS × 32 columns of the result, so nothing is summed across groups.
// Invocation (x, y) has 4 × 4 scores: vector i is own row y + 8i, and its lane j is the other side's row x + 8j.
// Masked scores are given no weight, and are never set to an infinity.

// A head's columns take `slices` workgroups. Backward, `parts` workgroups may share the query heads of a key head.
// Each then writes sums of its own.
struct Arguments {
    first_group: u32, end_group: u32, sequences: u32, only_targets: u32, has_cache: u32, heads: u32, kv_heads: u32, scale: f32,
    q_stride: u32, kv_at: u32, kv_stride: u32, parts: u32, d_kv_at: u32, d_kv_stride: u32, part_stride: u32,
    mask_key: u32, mask_threshold: u32, mask_scale: f32, mask_len: u32, mask_first_sequence: u32,
    window: u32, ring: u32, head: u32, quads: u32, slices: u32,
}
#include "sequence"
#include "heads"

@group(0) @binding(0) var<uniform> args: Arguments;
// `out` and `d_out` are [queries, heads × head], and `log_sums` and `means` [queries, heads]. `kv` is qkv again, or the cache.
#set OUTPUTS = {"forward": ["out", "log_sums"], "queries": ["d_qkv", "means"], "keys": ["d_qkv"]}[PASS]
#set INPUTS = {"forward": ["kv"], "queries": ["d_out", "log_sums", "out"], "keys": ["d_out", "log_sums", "means"]}[PASS]
#set TYPES = {"sequences": "Sequence", "target_rows": "u32", "log_sums": "f32", "means": "f32"}
#for name in OUTPUTS + ["sequences", "target_rows", "qkv"] + INPUTS
@group(0) @binding({{ loop.index }}) var<storage, read{{ "_write" if name in OUTPUTS else "" }}> {{ name }}: array<{{ TYPES[name] or "Stored" }}>;
#endfor

const TILE = 32u;
const EIGHTS = vec4u(0u, 8u, 16u, 24u);
// Below any score: a query may see no key of a tile.
const LOWEST = vec4f(-3.4e38);
// 16 values of each row of both sides, with rows padded; or 32 values of each row of one.
var<workgroup> staged: array<vec4f, 2u * TILE * 5u>;
var<workgroup> weights: array<vec4f, TILE * 9u>;
var<workgroup> exchanged: array<vec4f, 64>;

// Up to TILE neighbouring queries or keys of one head, from row `first` of the output or of the keys on.
struct Queries { first: u32, count: u32, head: u32, sequence: u32 }
struct Keys { first: u32, count: u32, head: u32, position: u32 }

// The first of a sequence's queries, and their number.
fn queries_of(sequence: Sequence) -> vec2u {
    return select(vec2u(sequence.first_row, sequence.rows), vec2u(sequence.first_target, sequence.targets), args.only_targets != 0u);
}

fn queries_from(index: u32, head: u32, nth: u32) -> Queries {
    let own = queries_of(sequences[index]);
    return Queries(own.x + nth, min(TILE, own.y - nth), head, index);
}

// Past a tile's last query, these three give that one's.
fn query_row(tile: Queries, nth: u32) -> u32 {
    let at = tile.first + min(nth, tile.count - 1u);
    if args.only_targets != 0u {
        return target_rows[at];
    }
    return at;
}

fn query_position(tile: Queries, nth: u32) -> u32 {
    let sequence = sequences[tile.sequence];
    return sequence.shared_len + sequence.cached + query_row(tile, nth) - sequence.first_row;
}

fn in_output(tile: Queries, nth: u32) -> u32 {
    return (tile.first + min(nth, tile.count - 1u)) * args.heads + tile.head;
}

#macro of_four(function, tile, first, buffer="")
vec4({% for i in range(4) %}{{ buffer ~ "[" if buffer else "" }}{{ function }}({{ tile }}, {{ first }} + {{ 8 * i }}u){{ "]" if buffer else "" }}, {% endfor %})
#endmacro
#set KV = "kv" if PASS == "forward" else "qkv"
#set KEY_START = "args.kv_at + (tile.first + min(nth, tile.count - 1u)) * args.kv_stride + tile.head * args.head"
#for name, side, buffer, start, is_used in [
    ("query", "Queries", "qkv", "query_row(tile, nth) * args.q_stride + tile.head * args.head", true),
    ("key", "Keys", KV, KEY_START, true),
    ("value", "Keys", KV, KEY_START ~ " + args.kv_heads * args.head", true),
    ("gradient", "Queries", "d_out", "in_output(tile, nth) * args.head", PASS != "forward"),
    ("output", "Queries", "out", "in_output(tile, nth) * args.head", PASS == "queries"),
] if is_used
// Four values of a head, or zeros past the tile's end or the head's.
fn {{ name }}(tile: {{ side }}, nth: u32, wanted: u32) -> vec4f {
    let start = {{ start }};
    let quad = min(wanted, args.quads - 1u);
    return select(vec4f(), {{ load(buffer, "start") }}, nth < tile.count && wanted < args.quads);
}

#endfor
// Declares `result`, the products over the head of each own row with each of the other side's.
#macro products(result, own, other)
    var {{ result }} = mat4x4f();
    for (var first = 0u; first < args.quads; first += 4u) {
        workgroupBarrier();
#for half in [0, 16]
        staged[({{ half }}u + thread / 4u) * 5u + thread % 4u] = {{ own }}(mine, {{ half }}u + thread / 4u, first + thread % 4u);
        staged[({{ 32 + half }}u + thread / 4u) * 5u + thread % 4u] = {{ other }}(theirs, {{ half }}u + thread / 4u, first + thread % 4u);
#endfor
        workgroupBarrier();
#for quad in range(4)
        {{ result }} = multiplied(
            {{ result }},
            transpose(mat4x4f({% for j in range(4) %}staged[({{ 32 + 8 * j }}u + local.x) * 5u + {{ quad }}u], {% endfor %})),
            mat4x4f({% for i in range(4) %}staged[({{ 8 * i }}u + local.y) * 5u + {{ quad }}u], {% endfor %}));
#endfor
    }
#endmacro
// Adds the other side's rows, times `factors`, to `sums`. Block c of those has quad `first_quad + 8c` of own rows.
#macro add_weighted(sums, factors, other)
    workgroupBarrier();
    {% for i in range(4) %}weights[({{ 8 * i }}u + local.y) * 9u + local.x] = {{ factors }}[{{ i }}]; {% endfor %}
#for c in range(BLOCKS)
    {{ "workgroupBarrier();" if c else "" }}
    {% for j in range(4) %}staged[{{ 64 * j }}u + thread] = {{ other }}(theirs, {{ 8 * j }}u + local.y, first_quad + {{ 8 * c }}u); {% endfor %}
    workgroupBarrier();
    for (var x = 0u; x < 8u; x++) {
        {{ sums }}{{ c }} = multiplied(
            {{ sums }}{{ c }},
            mat4x4f({% for j in range(4) %}staged[({{ 8 * j }}u + x) * 8u + local.x], {% endfor %}),
            mat4x4f({% for i in range(4) %}weights[({{ 8 * i }}u + local.y) * 9u + x], {% endfor %}));
    }
#endfor
#endmacro
// Visits the own rows `nth` that exist, each with its sums first in every block, for `store_sums`.
#macro each_row(all_sums)
    for (var nth = local.y; nth < mine.count; nth += 8u) {
{{ caller() }}
        {% for sums in all_sums %}{% for c in range(BLOCKS) %}{{ sums }}{{ c }} = shifted({{ sums }}{{ c }}); {% endfor %}{% endfor %}
    }
#endmacro
#macro store_sums(buffer, start, sums, divisor="")
#for c in range(BLOCKS)
        if first_quad + {{ 8 * c }}u < args.quads {
            let quad = first_quad + {{ 8 * c }}u;
            {{ store(buffer, start, sums ~ c ~ "[0]" ~ (" / " ~ divisor if divisor else "")) }}
        }
#endfor
#endmacro

// For each of the four own rows: the sum, or the largest, over the eight invocations that share it.
fn along_rows(thread: u32, values: vec4f, largest: bool) -> vec4f {
    workgroupBarrier();
    exchanged[thread] = values;
    workgroupBarrier();
    var result = exchanged[thread / 8u * 8u];
    for (var x = 1u; x < 8u; x++) {
        let next = exchanged[thread / 8u * 8u + x];
        result = select(result + next, max(result, next), largest);
    }
    return result;
}

// The positions of four of a tile's keys. Those past its end are after every query.
fn key_positions(tile: Keys, first: u32) -> vec4u {
    return select(vec4u(0xffffffffu), tile.position + first + EIGHTS, first + EIGHTS < vec4u(tile.count));
}

// The distance to a later key wraps.
fn is_visible(queries: vec4u, keys: vec4u) -> vec4<bool> {
    return queries - keys < min(queries + 1u, vec4u(args.window));
}

fn oldest_seen(position: u32) -> u32 {
    return max(position + 1u, args.window) - args.window;
}

// Dropout's factors.
fn kept(tile: Queries, queries: vec4u, keys: vec4u) -> vec4f {
    if args.mask_threshold == 0u {
        return vec4f(args.mask_scale);
    }
    let square = (args.mask_first_sequence + tile.sequence) * args.heads + tile.head;
    let at = (square * args.mask_len + queries) * args.mask_len + keys;
    return vec4f({% for lane in "xyzw" %}dropout_factor(at.{{ lane }}, args.mask_key, args.mask_threshold, args.mask_scale), {% endfor %});
}

// Backward: four scores' weights, after dropout, and the gradients of the raw scores. `mean` is d_out · out: the mean
// of the weights' gradient under the weights themselves.
fn differentiate(tile: Queries, queries: vec4u, keys: vec4u, scores: vec4f, d_weights: vec4f, log_sum: vec4f, mean: vec4f) -> mat2x4f {
    let weight = select(vec4f(), exp(min(args.scale * scores - log_sum, vec4f())), is_visible(queries, keys));
    let mask = kept(tile, queries, keys);
    return mat2x4f(weight * mask, weight * (d_weights * mask - mean) * args.scale);
}

// The first of the rows or queries that a sequence's workgroups own, and their number.
fn owned(sequence: Sequence) -> vec2u {
    return {{ "vec2u(sequence.first_row, sequence.rows)" if PASS == "keys" else "queries_of(sequence)" }};
}

// Tiles are numbered so that each sequence has room for a ragged one at its end. Some numbers go unused.
fn first_tile(index: u32) -> u32 {
    return owned(sequences[index]).x / TILE + index;
}

// A binary search, bit by bit: Mesa's compiler never finishes with a loop that narrows two bounds.
fn sequence_of(tile: u32) -> u32 {
    var low = 0u;
    for (var bit = 1u << firstLeadingBit(args.sequences); bit > 0u; bit >>= 1u) {
        let later = min(low + bit, args.sequences - 1u);
        low = select(low, later, first_tile(later) <= tile);
    }
    return low;
}

@compute @workgroup_size(8, 8)
fn main(
    @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u,
    @builtin(local_invocation_id) local: vec3u, @builtin(local_invocation_index) thread: u32,
) {
    let group = args.first_group + group_index(id, count);
    if group >= args.end_group {
        return;
    }
    let owners = {{ "args.kv_heads * args.parts" if PASS == "keys" else "args.heads" }};
    let owner = group / args.slices % owners;
    let index = sequence_of(group / args.slices / owners);
    let sequence = sequences[index];
    let first_own = (group / args.slices / owners - first_tile(index)) * TILE;
    if first_own >= owned(sequence).y {
        return;
    }
    let first_quad = group % args.slices * {{ 8 * BLOCKS }}u + local.x;
    let sharing = args.heads / args.kv_heads;
    {% for c in range(BLOCKS) %}var sums{{ c }} = mat4x4f(); {% endfor %}

#if PASS == "keys"
    let mine = Keys(sequence.first_row + first_own, min(TILE, sequence.rows - first_own), owner / args.parts, sequence.shared_len + first_own);
    {% for c in range(BLOCKS) %}var value_sums{{ c }} = mat4x4f(); {% endfor %}
    // This sequence sees them, and those after it for as long as each shares them with the one before.
    var last_asker = index;
    while last_asker + 1u < args.sequences && sequences[last_asker + 1u].shared_len > mine.position {
        last_asker++;
    }
    var seen = mine;
    for (var asker = index; asker <= last_asker; asker++) {
        seen.count = min(seen.count, select(sequences[asker].shared_len - mine.position, TILE, asker == index));
        let keys = key_positions(seen, local.y);
        let start = select(0u, first_own, asker == index && args.only_targets == 0u);
        for (var head = owner * sharing / args.parts; head < (owner + 1u) * sharing / args.parts; head++) {
            for (var nth = start; nth < queries_of(sequences[asker]).y; nth += TILE) {
                // Past the tile's last query, the rows that are weighted are zero.
                let theirs = queries_from(asker, head, nth);
                if oldest_seen(query_position(theirs, 0u)) >= mine.position + TILE {
                    break;
                }
                {{ products("scores", "key", "query") }}
                {{ products("d_weights", "value", "gradient") }}
                let queries = {{ of_four("query_position", "theirs", "local.x") }};
                let log_sum = {{ of_four("in_output", "theirs", "local.x", "log_sums") }};
                let mean = {{ of_four("in_output", "theirs", "local.x", "means") }};
#for i in range(4)
                let both{{ i }} = differentiate(theirs, queries, vec4u(keys[{{ i }}]), scores[{{ i }}], d_weights[{{ i }}], log_sum, mean);
                scores[{{ i }}] = both{{ i }}[0];
                d_weights[{{ i }}] = both{{ i }}[1];
#endfor
                {{ add_weighted("value_sums", "scores", "gradient") }}
                {{ add_weighted("sums", "d_weights", "query") }}
            }
        }
    }
    let start = args.d_kv_at + owner % args.parts * args.part_stride + mine.first * args.d_kv_stride + mine.head * args.head;
#call each_row(["sums", "value_sums"])
        {{ store_sums("d_qkv", "start + nth * args.d_kv_stride", "sums") }}
        {{ store_sums("d_qkv", "start + nth * args.d_kv_stride + args.kv_heads * args.head", "value_sums") }}
#endcall
#else
    let mine = queries_from(index, owner, first_own);
    let queries = {{ of_four("query_position", "mine", "local.y") }};
#if PASS == "forward"
    // For each own row: the largest score so far, and this invocation's share of the sum of exp(score - peak).
    var peaks = LOWEST;
    var totals = vec4f();
#else
    let log_sum = {{ of_four("in_output", "mine", "local.y", "log_sums") }};
    var mean = vec4f();
    for (var quad = local.x; quad < args.quads; quad += 8u) {
        mean += vec4f({% for i in range(4) %}dot(gradient(mine, local.y + {{ 8 * i }}u, quad), output(mine, local.y + {{ 8 * i }}u, quad)), {% endfor %});
    }
    mean = along_rows(thread, mean, false);
#endif
    // Its own keys, and then back through the sequences before it. Positions from `end` on are covered, or hidden.
    var end = query_position(mine, TILE - 1u) + 1u;
    let oldest = oldest_seen(query_position(mine, 0u));
    for (var back = 0u; back <= index && end > oldest; back++) {
        let holder = sequences[index - back];
        // A window leaves whole tiles out, so a query's sums do not depend on those beside it.
        let skipped = (max(oldest, holder.shared_len) - holder.shared_len) / TILE * TILE;
        for (var position = holder.shared_len + skipped; position < end; position += TILE) {
            // A tile divides a ring.
            let nth = position - holder.shared_len;
            let row = select(holder.first_row + nth, in_cache(holder, nth, args.ring), args.has_cache != 0u);
            let theirs = Keys(row, min(TILE, end - position), owner / sharing, position);
            let keys = key_positions(theirs, local.x);
            {{ products("scores", "query", "key") }}
#if PASS == "forward"
            var largest = peaks;
#for i in range(4)
            let visible{{ i }} = is_visible(vec4u(queries[{{ i }}]), keys);
            scores[{{ i }}] *= args.scale;
            let seen{{ i }} = select(LOWEST, scores[{{ i }}], visible{{ i }});
            largest[{{ i }}] = max(peaks[{{ i }}], max(max(seen{{ i }}.x, seen{{ i }}.y), max(seen{{ i }}.z, seen{{ i }}.w)));
#endfor
            largest = along_rows(thread, largest, true);
            let shrink = exp(max(peaks - largest, vec4f(-80.0)));
            peaks = largest;
#for i in range(4)
            let weight{{ i }} = select(vec4f(), exp(min(scores[{{ i }}] - peaks[{{ i }}], vec4f())), visible{{ i }});
            totals[{{ i }}] = fma(totals[{{ i }}], shrink[{{ i }}], dot(weight{{ i }}, vec4f(1.0)));
            scores[{{ i }}] = weight{{ i }} * kept(mine, vec4u(queries[{{ i }}]), keys);
            {% for c in range(BLOCKS) %}sums{{ c }}[{{ i }}] *= shrink[{{ i }}]; {% endfor %}
#endfor
            {{ add_weighted("sums", "scores", "value") }}
#else
            {{ products("d_weights", "gradient", "value") }}
#for i in range(4)
            scores[{{ i }}] = differentiate(mine, vec4u(queries[{{ i }}]), keys, scores[{{ i }}], d_weights[{{ i }}], vec4f(log_sum[{{ i }}]), vec4f(mean[{{ i }}]))[1];
#endfor
            {{ add_weighted("sums", "scores", "key") }}
#endif
        }
        end = min(end, holder.shared_len);
    }
#if PASS == "forward"
    totals = along_rows(thread, totals, false);
    var of_rows = peaks + log(totals);
#else
    var of_rows = mean;
#endif
#call each_row(["sums"])
#if PASS == "forward"
        {{ store_sums("out", "in_output(mine, nth) * args.head", "sums", "totals.x") }}
        totals = totals.yzww;
#else
        let start = query_row(mine, nth) * args.q_stride + mine.head * args.head;
        {{ store_sums("d_qkv", "start", "sums") }}
#endif
        if first_quad == 0u {
            {{ OUTPUTS[1] }}[in_output(mine, nth)] = of_rows.x;
        }
        of_rows = of_rows.yzww;
#endcall
#endif
}
