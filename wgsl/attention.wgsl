// Causal attention in TILE × TILE tiles of scores, one invocation to a score. A workgroup owns a tile of queries
// (forward, and their gradient) or of keys (their gradient and the values'), so nothing is summed across groups.
// Masked scores are skipped, never set to an infinity.

struct Arguments {
    first_group: u32, end_group: u32, sequences: u32, only_targets: u32, has_cache: u32, heads: u32, kv_heads: u32, scale: f32,
    q_stride: u32, kv_at: u32, kv_stride: u32,
    mask_key: u32, mask_threshold: u32, mask_scale: f32, mask_len: u32, mask_first_sequence: u32,
    window: u32, ring: u32,
}
#include "sequence"

@group(0) @binding(0) var<uniform> args: Arguments;
#if PASS == "forward"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;      // [queries, heads × HEAD]
@group(0) @binding(2) var<storage, read_write> log_sums: array<f32>; // [queries, heads]
@group(0) @binding(3) var<storage, read> sequences: array<Sequence>;
@group(0) @binding(4) var<storage, read> target_rows: array<u32>;
@group(0) @binding(5) var<storage, read> qkv: array<f32>;
@group(0) @binding(6) var<storage, read> kv: array<f32>;             // qkv again, or the cache
#else
@group(0) @binding(1) var<storage, read_write> d_qkv: array<f32>;
@group(0) @binding(2) var<storage, read> sequences: array<Sequence>;
@group(0) @binding(3) var<storage, read> target_rows: array<u32>;
@group(0) @binding(4) var<storage, read> d_out: array<f32>;
@group(0) @binding(5) var<storage, read> out: array<f32>;
@group(0) @binding(6) var<storage, read> log_sums: array<f32>;
@group(0) @binding(7) var<storage, read> qkv: array<f32>;
#endif

#set QUADS = (HEAD + 3) // 4
#set OWNED = (QUADS + TILE - 1) // TILE
// Metal has lost a barrier's ordering in workgroups of 32 or fewer, so a small tile gets planes that store nothing.
#set PLANES = (64 + TILE * TILE - 1) // (TILE * TILE)
#set STORES = "true" if PLANES == 1 else "local.z == 0u"
const TILE = {{ TILE }}u;
const HEAD = {{ HEAD }}u;
const QUADS = {{ QUADS }}u;
const STRIDE = QUADS + 1u;
var<workgroup> queries: array<vec4f, TILE * STRIDE>;
var<workgroup> keys: array<vec4f, TILE * STRIDE>;
var<workgroup> values: array<vec4f, TILE * STRIDE>;
var<workgroup> scores: array<array<f32, TILE>, TILE>;
var<workgroup> weights: array<array<vec2f, TILE>, TILE>;
#if PASS != "forward"
var<workgroup> gradients: array<vec4f, TILE * STRIDE>;
#endif

// Stages the head that starts at `start` as row local.y of `tile`, or zeros unless `present`.
#macro stage(tile, buffer, start, present)
    for (var quad = local.x; quad < QUADS && {{ STORES }}; quad += TILE) {
        var four = vec4f();
        if {{ present }} {
            four = {{ fetch(buffer, start) }};
        }
        {{ tile }}[local.y * STRIDE + quad] = four;
    }
#endmacro
#macro fetch(buffer, start)
vec4f({% for lane in range(4) %}select(0.0, {{ buffer }}[{{ start }} + min(4u * quad + {{ lane }}u, HEAD - 1u)], 4u * quad + {{ lane }}u < HEAD), {% endfor %})
#endmacro
// Runs over the vectors of a head that this invocation owns: `quad`, summed in `sum[i]`.
#macro each_owned()
#for i in range(OWNED)
    if local.x + {{ i * TILE }}u < QUADS {
        let quad = local.x + {{ i * TILE }}u;
        {{ caller(i) }}
    }
#endfor
#endmacro
#macro store(buffer, start, value)
#for lane in range(4)
        if 4u * quad + {{ lane }}u < HEAD { {{ buffer }}[{{ start }} + 4u * quad + {{ lane }}u] = ({{ value }})[{{ lane }}]; }
#endfor
#endmacro

// One head's query. `index` is its row in the output.
struct Query { present: bool, sequence: u32, head: u32, index: u32, row: u32, position: u32 }
// Up to TILE neighbouring keys, from this row and position on.
struct Keys { row: u32, position: u32, count: u32 }

// The first of a sequence's queries, and their number.
fn queries_of(sequence: Sequence) -> vec2u {
    return select(vec2u(sequence.first_row, sequence.rows), vec2u(sequence.first_target, sequence.targets), args.only_targets != 0u);
}

// Query number `nth` of a sequence that has some. Past its last, this is that one, but not present.
fn query_at(index: u32, head: u32, nth: u32) -> Query {
    let sequence = sequences[index];
    let own = queries_of(sequence);
    let at = own.x + min(nth, own.y - 1u);
    var row = at;
    if args.only_targets != 0u {
        row = target_rows[at];
    }
    return Query(nth < own.y, index, head, at, row, sequence.shared_len + sequence.cached + row - sequence.first_row);
}

// The position of the oldest key in a query's window.
fn oldest_seen(query: Query) -> u32 {
    return max(query.position + 1u, args.window) - args.window;
}

// The first of the keys that the query sees, and one past the last.
fn visible(query: Query, tile: Keys) -> vec2u {
    let positions = max(vec2u(oldest_seen(query), query.position + 1u), vec2u(tile.position));
    return min(positions - tile.position, vec2u(tile.count));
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

fn kept(query: Query, key_position: u32) -> f32 {
    let square = (args.mask_first_sequence + query.sequence) * args.heads + query.head;
    let index = (square * args.mask_len + query.position) * args.mask_len + key_position;
    return dropout_factor(index, args.mask_key, args.mask_threshold, args.mask_scale);
}

fn score(query: u32, key: u32) -> f32 {
    var sums = vec4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        sums += queries[query * STRIDE + quad] * keys[key * STRIDE + quad];
    }
    return args.scale * (sums.x + sums.y + sums.z + sums.w);
}

fn stage_keys(local: vec3u, kv_head: u32, tile: Keys) {
    let start = args.kv_at + (tile.row + local.y) * args.kv_stride + kv_head * HEAD;
#set SOURCE = "kv" if PASS == "forward" else "qkv"
    {{ stage("keys", SOURCE, "start", "local.y < tile.count") }}
    {{ stage("values", SOURCE, "start + args.kv_heads * HEAD", "local.y < tile.count") }}
}

fn stage_query(local: vec3u, query: Query) {
    {{ stage("queries", "qkv", "query.row * args.q_stride + query.head * HEAD", "query.present") }}
#if PASS != "forward"
    let start = (query.index * args.heads + query.head) * HEAD;
    {{ stage("gradients", "d_out", "start", "query.present") }}
    // This invocation's part of d_out · out: the mean of the weights' gradient under the weights themselves.
    var part = 0.0;
    for (var quad = local.x; quad < QUADS && query.present && {{ STORES }}; quad += TILE) {
        part += dot(gradients[local.y * STRIDE + quad], {{ fetch("out", "start") }});
    }
    if {{ STORES }} { scores[local.y][local.x] = part; }
#endif
}

#if PASS != "forward"
// Fills `weights` with each score's weight, after dropout, and the gradient of the raw score.
fn differentiate(local: vec3u, query: Query, tile: Keys) {
    var result = vec2f();
    let seen = visible(query, tile);
    if query.present && local.x >= seen.x && local.x < seen.y {
        var mean = 0.0;
        for (var i = 0u; i < TILE; i++) {
            mean += scores[local.y][i];
        }
        var d_weight = 0.0;
        for (var quad = 0u; quad < QUADS; quad++) {
            d_weight += dot(gradients[local.y * STRIDE + quad], values[local.x * STRIDE + quad]);
        }
        let weight = exp(score(local.y, local.x) - log_sums[query.index * args.heads + query.head]);
        let mask = kept(query, tile.position + local.x);
        result = weight * vec2f(mask, (d_weight * mask - mean) * args.scale);
    }
    if {{ STORES }} { weights[local.y][local.x] = result; }
}
#endif

@compute @workgroup_size(TILE, TILE, {{ PLANES }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let group = args.first_group + group_index(id, count);
    if group >= args.end_group {
        return;
    }
    let owners = args.{{ "kv_heads" if PASS == "keys" else "heads" }};
    let index = sequence_of(group / owners);
    let sequence = sequences[index];
    let first = (group / owners - first_tile(index)) * TILE;
    if first >= owned(sequence).y {
        return;
    }
    let sharing = args.heads / args.kv_heads;
    // Each invocation helps to sum the row of query or key `first + local.y`.
    var sum: array<vec4f, {{ OWNED }}>;

#if PASS == "keys"
    let kv_head = group % owners;
    let mine = Keys(sequence.first_row + first, sequence.shared_len + first, min(TILE, sequence.rows - first));
    var value_sum: array<vec4f, {{ OWNED }}>;
    stage_keys(local, kv_head, mine);
    // This sequence sees them, and those after it for as long as each shares them with the one before.
    var last_asker = index;
    while last_asker + 1u < args.sequences && sequences[last_asker + 1u].shared_len > mine.position {
        last_asker++;
    }
    var seen = mine;
    for (var asker = index; asker <= last_asker; asker++) {
        seen.count = min(seen.count, select(sequences[asker].shared_len - mine.position, TILE, asker == index));
        let start = select(0u, first, asker == index && args.only_targets == 0u);
        for (var head = kv_head * sharing; head < (kv_head + 1u) * sharing; head++) {
            for (var nth = start; nth < queries_of(sequences[asker]).y; nth += TILE) {
                if oldest_seen(query_at(asker, head, nth)) >= mine.position + TILE {
                    break;
                }
                let query = query_at(asker, head, nth + local.y);
                workgroupBarrier();
                stage_query(local, query);
                workgroupBarrier();
                differentiate(local, query, seen);
                workgroupBarrier();
                for (var row = 0u; row < TILE; row++) {
                    let weight = weights[row][local.y];
#call(i) each_owned()
                    value_sum[{{ i }}] += weight.x * gradients[row * STRIDE + quad];
                    sum[{{ i }}] += weight.y * queries[row * STRIDE + quad];
#endcall
                }
            }
        }
    }
    if local.y < mine.count && {{ STORES }} {
        let start = args.kv_at + (mine.row + local.y) * args.kv_stride + kv_head * HEAD;
#call(i) each_owned()
        {{ store("d_qkv", "start", "sum[" ~ i ~ "]") }}
        {{ store("d_qkv", "start + args.kv_heads * HEAD", "value_sum[" ~ i ~ "]") }}
#endcall
    }
#else
    let query = query_at(index, group % owners, first + local.y);
    // The largest score so far, and the sum of exp(score - peak).
    var peak = 0.0;
    var total = 0.0;
    stage_query(local, query);
    // Its own keys, and then back through the sequences before it. Positions from `end` on are covered, or hidden.
    var end = query_at(index, 0u, first + TILE - 1u).position + 1u;
    let oldest = oldest_seen(query_at(index, 0u, first));
    for (var back = 0u; back <= index && end > oldest; back++) {
        let holder = sequences[index - back];
        // A window leaves whole tiles out, so a query's sums do not depend on those beside it.
        let skipped = (max(oldest, holder.shared_len) - holder.shared_len) / TILE * TILE;
        for (var position = holder.shared_len + skipped; position < end; position += TILE) {
            // Every size of tile divides a ring.
            let nth = position - holder.shared_len;
            let row = select(holder.first_row + nth, in_cache(holder, nth, args.ring), args.has_cache != 0u);
            let tile = Keys(row, position, min(TILE, end - position));
            workgroupBarrier();
            stage_keys(local, query.head / sharing, tile);
            workgroupBarrier();
#if PASS == "forward"
            if {{ STORES }} { scores[local.y][local.x] = score(local.y, local.x); }
            workgroupBarrier();
            // The peak starts from the first score that the query sees.
            let seen = visible(query, tile);
            let old_peak = select(peak, scores[local.y][min(seen.x, TILE - 1u)], total == 0.0);
            peak = old_peak;
            for (var key = seen.x; key < seen.y; key++) {
                peak = max(peak, scores[local.y][key]);
            }
            var weight = 0.0;
            if local.x >= seen.x && local.x < seen.y {
                weight = exp(scores[local.y][local.x] - peak);
            }
            if {{ STORES }} { weights[local.y][local.x] = weight * vec2f(1.0, kept(query, position + local.x)); }
            let shrink = exp(old_peak - peak);
            total *= shrink;
            {% for i in range(OWNED) %}sum[{{ i }}] *= shrink; {% endfor %}
#else
            differentiate(local, query, tile);
#endif
            workgroupBarrier();
            for (var key = 0u; key < TILE; key++) {
                let weight = weights[local.y][key];
                total += weight.x;
#call(i) each_owned()
                sum[{{ i }}] += weight.y * {{ "values" if PASS == "forward" else "keys" }}[key * STRIDE + quad];
#endcall
            }
        }
        end = min(end, holder.shared_len);
    }
    if query.present && {{ STORES }} {
#call(i) each_owned()
#if PASS == "forward"
        {{ store("out", "(query.index * args.heads + query.head) * HEAD", "sum[" ~ i ~ "] / total") }}
#else
        {{ store("d_qkv", "query.row * args.q_stride + query.head * HEAD", "sum[" ~ i ~ "]") }}
#endif
#endcall
#if PASS == "forward"
        if local.x == 0u {
            log_sums[query.index * args.heads + query.head] = peak + log(total);
        }
#endif
    }
#endif
}
