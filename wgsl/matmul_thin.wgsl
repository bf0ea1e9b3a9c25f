// For a result with a short side: an adapter's, or decoding's few rows. A workgroup has DOWN × ACROSS blocks of 4 × 4
// sums. LANES invocations take turns along k for each, straight from memory, and their sums are then added in order.
// To gate or to turn, there are two blocks, which are partners: the same columns of two jobs, or of a head's two halves.
#include "matmul"
#set BLOCKS = 2 if THEN in ["gate", "turn"] else DOWN * ACROSS

const LANES = {{ LANES }}u;
var<workgroup> partial: array<vec4f, {{ 4 * BLOCKS }}u * LANES>;

fn total(block: u32, row: u32) -> vec4f {
    var sum = vec4f();
    for (var lane = 0u; lane < LANES; lane++) {
        sum += partial[(lane * {{ BLOCKS }}u + block) * 4u + row];
    }
    return sum;
}

// A block's first row and column.
fn corner_of(share: Share, block: u32) -> vec2u {
#if THEN == "gate"
    return 4u * share.tile;
#elif THEN == "turn"
    let half = share.job.head / 2u;
    return vec2u(4u * share.tile.x, 4u * share.tile.y / half * share.job.head + 4u * share.tile.y % half + block * half);
#else
    return 4u * (share.tile * vec2u({{ DOWN }}u, {{ ACROSS }}u) + vec2u(block / {{ ACROSS }}u, block % {{ ACROSS }}u));
#endif
}

@compute @workgroup_size({{ BLOCKS * LANES }})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let share = share_of(group_index(id, count));
    // Neighbouring invocations read neighbouring values of A.
    let lane = thread {{ "% LANES" if A_ALONG_K else "/ " ~ BLOCKS ~ "u" }};
    let block = thread {{ "/ LANES" if A_ALONG_K else "% " ~ BLOCKS ~ "u" }};
    let corner = corner_of(share, block);
    var sums = mat4x4f();
#call(low) each_step(4 * LANES, "4u * lane", "block" if THEN == "gate" else "share.index")
#if DECODES
        // Up to four sequences share a read of the weights, and one alone does not pay for four.
        let weights = transpose(block_{{ low }}b(term, corner.y, p));
#for r in range(4)
        if corner.x + {{ r }}u < term.m {
            sums[{{ r }}] = column_multiplied(sums[{{ r }}], weights, load_{{ low }}a(term, corner.x + {{ r }}u, p));
        }
#endfor
#else
        sums = add_product(sums, block_{{ low }}a(term, corner.x, p), block_{{ low }}b(term, corner.y, p));
#endif
#endcall
    {% for r in range(4) %}partial[(lane * {{ BLOCKS }}u + block) * 4u + {{ r }}u] = sums[{{ r }}]; {% endfor %}
    workgroupBarrier();

    // An invocation finishes one row of a block.
    let own = thread / 4u;
    let row = corner_of(share, own).x + thread % 4u;
    let col = corner_of(share, own).y;
    if own < {{ 1 if THEN == "gate" else BLOCKS }}u && row < share.job.m {
#if THEN in ["gate", "turn"]
        let partner_job = {{ "jobs.each[1]" if THEN == "gate" else "share.job" }};
        let partner = before_then(partner_job, row, corner_of(share, 1u - own).y, total(1u - own, thread % 4u));
        finish(share.job, row, col, total(own, thread % 4u), partner);
#else
        finish(share.job, row, col, total(own, thread % 4u));
#endif
    }
}
