// Causal attention in TILE × TILE tiles of scores, one invocation to a score. A workgroup owns a tile of queries
// (forward, and their gradient) or of keys (their gradient and the values'), so nothing is summed across groups.
// Masked scores are skipped, never set to an infinity.

struct Arguments {
    first_group: u32, end_group: u32, len: u32, past: u32, heads: u32, kv_heads: u32, scale: f32,
    q_stride: u32, kv_at: u32, kv_stride: u32, mask_key: u32, mask_threshold: u32, mask_scale: f32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
#if PASS == "forward"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;      // [N, heads × HEAD]
@group(0) @binding(2) var<storage, read_write> log_sums: array<f32>; // [batch, heads, len]
@group(0) @binding(3) var<storage, read> qkv: array<f32>;
@group(0) @binding(4) var<storage, read> kv: array<f32>;             // qkv again, or the cache
#else
@group(0) @binding(1) var<storage, read_write> d_qkv: array<f32>;
@group(0) @binding(2) var<storage, read> d_out: array<f32>;
@group(0) @binding(3) var<storage, read> out: array<f32>;
@group(0) @binding(4) var<storage, read> log_sums: array<f32>;
@group(0) @binding(5) var<storage, read> qkv: array<f32>;
#endif

#set QUADS = (HEAD + 3) // 4
#set OWNED = (QUADS + TILE - 1) // TILE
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
    for (var quad = local.x; quad < QUADS; quad += TILE) {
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

fn kept(sequence_head: u32, query: u32, key: u32) -> f32 {
    let index = (sequence_head * args.len + query) * args.len + key;
    return dropout_factor(index, args.mask_key, args.mask_threshold, args.mask_scale);
}

fn score(query: u32, key: u32) -> f32 {
    var sums = vec4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        sums += queries[query * STRIDE + quad] * keys[key * STRIDE + quad];
    }
    return args.scale * (sums.x + sums.y + sums.z + sums.w);
}

fn stage_keys(local: vec3u, sequence: u32, kv_head: u32, first_key: u32) {
    let positions = args.past + args.len;
    let start = args.kv_at + (sequence * positions + first_key + local.y) * args.kv_stride + kv_head * HEAD;
#set SOURCE = "kv" if PASS == "forward" else "qkv"
    {{ stage("keys", SOURCE, "start", "first_key + local.y < positions") }}
    {{ stage("values", SOURCE, "start + args.kv_heads * HEAD", "first_key + local.y < positions") }}
}

fn stage_queries(local: vec3u, sequence: u32, head: u32, first_query: u32) {
    let present = first_query + local.y < args.len;
    let token = sequence * args.len + first_query + local.y;
    {{ stage("queries", "qkv", "token * args.q_stride + head * HEAD", "present") }}
#if PASS != "forward"
    let start = (token * args.heads + head) * HEAD;
    {{ stage("gradients", "d_out", "start", "present") }}
    // This invocation's part of d_out · out: the mean of the weights' gradient under the weights themselves.
    var part = 0.0;
    for (var quad = local.x; quad < QUADS && present; quad += TILE) {
        part += dot(gradients[local.y * STRIDE + quad], {{ fetch("out", "start") }});
    }
    scores[local.y][local.x] = part;
#endif
}

#if PASS != "forward"
// Fills `weights` with each score's weight, after dropout, and the gradient of the raw score.
fn differentiate(local: vec3u, sequence_head: u32, first_query: u32, first_key: u32) {
    let query = first_query + local.y;
    let key = first_key + local.x;
    var result = vec2f();
    if key <= query && query < args.len {
        var mean = 0.0;
        for (var i = 0u; i < TILE; i++) {
            mean += scores[local.y][i];
        }
        var d_weight = 0.0;
        for (var quad = 0u; quad < QUADS; quad++) {
            d_weight += dot(gradients[local.y * STRIDE + quad], values[local.x * STRIDE + quad]);
        }
        let weight = exp(score(local.y, local.x) - log_sums[sequence_head * args.len + query]);
        let mask = kept(sequence_head, query, key);
        result = weight * vec2f(mask, (d_weight * mask - mean) * args.scale);
    }
    weights[local.y][local.x] = result;
}
#endif

@compute @workgroup_size(TILE, TILE)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let group = args.first_group + group_index(id, count);
    if group >= args.end_group {
        return;
    }
    let tiles = (args.len + TILE - 1u) / TILE;
    let first = group % tiles * TILE;
    let mine = first + local.y; // the query or key whose row this invocation helps to sum
    let sharing = args.heads / args.kv_heads;
    var sum: array<vec4f, {{ OWNED }}>;

#if PASS == "keys"
    let sequence = group / tiles / args.kv_heads;
    let kv_head = group / tiles % args.kv_heads;
    var value_sum: array<vec4f, {{ OWNED }}>;
    stage_keys(local, sequence, kv_head, first);
    for (var head = kv_head * sharing; head < (kv_head + 1u) * sharing; head++) {
        for (var first_query = first; first_query < args.len; first_query += TILE) {
            workgroupBarrier();
            stage_queries(local, sequence, head, first_query);
            workgroupBarrier();
            differentiate(local, sequence * args.heads + head, first_query, first);
            workgroupBarrier();
            for (var query = 0u; query < TILE; query++) {
                let weight = weights[query][local.y];
#call(i) each_owned()
                value_sum[{{ i }}] += weight.x * gradients[query * STRIDE + quad];
                sum[{{ i }}] += weight.y * queries[query * STRIDE + quad];
#endcall
            }
        }
    }
    if mine < args.len {
        let start = args.kv_at + (sequence * args.len + mine) * args.kv_stride + kv_head * HEAD;
#call(i) each_owned()
        {{ store("d_qkv", "start", "sum[" ~ i ~ "]") }}
        {{ store("d_qkv", "start + args.kv_heads * HEAD", "value_sum[" ~ i ~ "]") }}
#endcall
    }
#else
    let sequence_head = group / tiles;
    let sequence = sequence_head / args.heads;
    let head = sequence_head % args.heads;
    // The largest score so far, and the sum of exp(score - peak).
    var peak = 0.0;
    var total = 0.0;
    stage_queries(local, sequence, head, first);
    for (var first_key = 0u; first_key < args.past + min(first + TILE, args.len); first_key += TILE) {
        workgroupBarrier();
        stage_keys(local, sequence, head / sharing, first_key);
        workgroupBarrier();
#if PASS == "forward"
        scores[local.y][local.x] = score(local.y, local.x);
        workgroupBarrier();
        // Every query sees the first key, so the peak starts from a real score.
        let visible = min(TILE, max(args.past + mine + 1u, first_key) - first_key);
        let old_peak = select(peak, scores[local.y][0], first_key == 0u);
        peak = old_peak;
        for (var key = 0u; key < visible; key++) {
            peak = max(peak, scores[local.y][key]);
        }
        var weight = 0.0;
        if local.x < visible {
            weight = exp(scores[local.y][local.x] - peak);
        }
        weights[local.y][local.x] = weight * vec2f(1.0, kept(sequence_head, mine, first_key + local.x));
        let shrink = exp(old_peak - peak);
        total *= shrink;
        {% for i in range(OWNED) %}sum[{{ i }}] *= shrink; {% endfor %}
#else
        differentiate(local, sequence_head, first, first_key);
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
    if mine < args.len {
        let token = sequence * args.len + mine;
#call(i) each_owned()
#if PASS == "forward"
        {{ store("out", "(token * args.heads + head) * HEAD", "sum[" ~ i ~ "] / total") }}
#else
        {{ store("d_qkv", "token * args.q_stride + head * HEAD", "sum[" ~ i ~ "]") }}
#endif
#endcall
#if PASS == "forward"
        if local.x == 0u {
            log_sums[sequence_head * args.len + mine] = peak + log(total);
        }
#endif
    }
#endif
}
