// Looks rows up in one shard of a table, which holds `entries` rows from `first_entry` on; or adds their gradients.
// Forward, an invocation takes one value. Backward, the first token with each id sums the later ones in order,
// so there are no float atomics, and the bits never vary.

struct Arguments {
    first_token: u32, tokens: u32, width: u32, first_entry: u32, entries: u32, table_at: u32,
    scale: f32, accumulate: u32, padding: u32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
#if PASS == "forward"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> table: array<{{ "f32" if NUMBER == "F32" else "u32" }}>;
#if NUMBER != "F32"
#set WEIGHTS = "table"
#include "weights"
#endif
#else
@group(0) @binding(1) var<storage, read_write> d_table: array<f32>;
@group(0) @binding(2) var<storage, read> d_out: array<f32>;
#endif
@group(0) @binding(3) var<storage, read> ids: array<u32>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(id, count) * 256u + thread;
    if index >= args.tokens * args.width {
        return;
    }
    let token = args.first_token + index / args.width;
    let col = index % args.width;
    let entry = ids[token] - args.first_entry; // an id before the shard wraps past its end
    if entry >= args.entries {
        return;
    }
    let at = args.table_at + entry * args.width + col;
#if PASS == "forward"
    var value = args.scale * {{ "table[at]" if NUMBER == "F32" else "four_weights(at / 4u * 4u)[at % 4u]" }};
    if args.accumulate != 0u {
        value += out[token * args.width + col];
    }
    out[token * args.width + col] = value;
#else
    var sum = 0.0;
    for (var other = args.first_token; other < args.first_token + args.tokens; other++) {
        if ids[other] == ids[token] {
            if other < token {
                return;
            }
            sum += d_out[other * args.width + col];
        }
    }
    d_table[at] += select(args.scale * sum, 0.0, ids[token] == args.padding);
#endif
}
