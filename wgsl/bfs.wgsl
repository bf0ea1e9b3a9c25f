// Breadth-first search. Each level is a `plan`, then `expand` (top-down) or `gather` (bottom-up) on each shard of
// the arcs. `plan` sizes those two for indirect dispatch and gives the other no workgroups, so the host records
// many levels without knowing how far the search has got.

struct Arguments {
    vertices: u32, arcs: u32, queue_size: u32, hub_spans: u32, max_groups: u32,
    source: u32, first_arc: u32, end_arc: u32,
}
// A frontier has two queues: vertices with few arcs, and spans of the arcs of the others. Two frontiers take turns.
struct State {
    level: u32, narrow: u32, wide: u32, bottom_up: u32, size: u32, explored: u32,
    next_narrow: atomic<u32>, next_wide: atomic<u32>, next_size: atomic<u32>, next_arcs: atomic<u32>,
    // Workgroups in a row of this level's dispatch. DX12 does not tell an indirect dispatch its own size.
    groups_across: u32,
}
@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read_write> state: State;
#if PASS == "plan"
@group(0) @binding(2) var<storage, read_write> groups: array<u32, 6>;
#else
@group(0) @binding(2) var<storage, read_write> depths: array<atomic<u32>>;
@group(0) @binding(3) var<storage, read_write> parents: array<u32>;
@group(0) @binding(4) var<storage, read_write> queues: array<u32>;
@group(0) @binding(5) var<storage, read> offsets: array<u32>;
@group(0) @binding(6) var<storage, read> ends: array<u32>; // this shard of the arcs' far ends
@group(0) @binding(7) var<storage, read> incoming_offsets: array<u32>;
@group(0) @binding(8) var<storage, read> hub_spans: array<vec2u>; // a vertex, and the first of some incoming arcs
#endif

const THREADS = 64u;
const NARROW = 32u; // the most arcs of a narrow vertex
const SPAN = 1024u; // the most arcs that one invocation, or one wide entry, walks
const UNREACHED = 0xffffffffu;

#if PASS == "plan"
fn set_groups(at: u32, count: u32) {
    let rows = (count + args.max_groups - 1u) / args.max_groups;
    groups[at] = (count + rows - 1u) / max(rows, 1u) * min(count, 1u);
    groups[at + 1u] = rows;
    groups[at + 2u] = 1u;
    state.groups_across = max(state.groups_across, groups[at]);
}

@compute @workgroup_size(1)
fn main() {
    let size = atomicExchange(&state.next_size, 0u);
    let arcs = atomicExchange(&state.next_arcs, 0u);
    // Beamer's rules, as on the CPU.
    let is_large = size > args.vertices / 18u || size > state.size;
    let bottom_up = size > 0u && is_large && (state.bottom_up != 0u || arcs > (args.arcs - state.explored) / 15u);
    state.level += 1u;
    state.narrow = atomicExchange(&state.next_narrow, 0u);
    state.wide = atomicExchange(&state.next_wide, 0u);
    state.bottom_up = u32(bottom_up);
    state.size = size;
    state.explored += arcs;
    state.groups_across = 0u;
    set_groups(0u, select((state.narrow + THREADS - 1u) / THREADS + state.wide, 0u, bottom_up));
    set_groups(3u, select(0u, (args.vertices + THREADS - 1u) / THREADS + args.hub_spans, bottom_up));
}
#else

// The frontier at depth `state.level - 1` is being searched. Whoever lowers the depth first owns the vertex;
// a compare-and-exchange may fail for no reason, and this cannot.
fn claim(vertex: u32, parent: u32, depth: u32) {
    if atomicLoad(&depths[vertex]) != UNREACHED || atomicMin(&depths[vertex], depth) != UNREACHED {
        return;
    }
    parents[vertex] = parent;
    let degree = offsets[vertex + 1u] - offsets[vertex];
    let queue = depth % 2u * args.queue_size;
    atomicAdd(&state.next_size, 1u);
    atomicAdd(&state.next_arcs, degree);
    if degree > NARROW {
        let spans = (degree + SPAN - 1u) / SPAN;
        let at = queue + args.vertices + 2u * atomicAdd(&state.next_wide, spans);
        for (var i = 0u; i < spans; i++) {
            queues[at + 2u * i] = vertex;
            queues[at + 2u * i + 1u] = offsets[vertex] + i * SPAN;
        }
    } else if degree > 0u {
        queues[queue + atomicAdd(&state.next_narrow, 1u)] = vertex;
    }
}

// The part of the arcs from `first` to `end` that lies in this shard: its start there, and its length.
fn in_shard(first: u32, end: u32) -> vec2u {
    let bounds = clamp(vec2u(first, end), vec2u(args.first_arc), vec2u(args.end_arc)) - args.first_arc;
    return vec2u(bounds.x, bounds.y - bounds.x);
}

// For each entry of the workgroup: its vertex, its first arc, and the arcs in the entries before it.
var<workgroup> entries: array<vec3u, THREADS>;
var<workgroup> arc_counts: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
#if PASS == "start"
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
#else
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let count = vec3u(state.groups_across);
#endif
    let group = group_index(id, count);
    let index = group * THREADS + thread;
#if PASS == "start"
    if index < args.vertices {
        atomicStore(&depths[index], UNREACHED);
        parents[index] = UNREACHED;
        if index == args.source {
            claim(index, index, 0u);
        }
    }
#elif PASS == "expand"
    // A workgroup takes 64 narrow vertices or one wide span, and shares all their arcs evenly, in order.
    let queue = (state.level - 1u) % 2u * args.queue_size;
    let narrow_groups = (state.narrow + THREADS - 1u) / THREADS;
    var entry = vec3u();
    if index < state.narrow {
        let vertex = queues[queue + index];
        entry = vec3u(vertex, in_shard(offsets[vertex], offsets[vertex + 1u]));
    } else if thread == 0u && group >= narrow_groups && group < narrow_groups + state.wide {
        let at = queue + args.vertices + 2u * (group - narrow_groups);
        let first = queues[at + 1u];
        entry = vec3u(queues[at], in_shard(first, first + min(SPAN, offsets[queues[at] + 1u] - first)));
    }
    arc_counts[thread] = entry.z;
    workgroupBarrier();
    // Each sums for itself: Metal's compiler can drop the read of a value that one invocation stored for all.
    var before = 0u;
    var total = 0u;
    for (var i = 0u; i < THREADS; i++) {
        before = select(before, total, i == thread);
        total += arc_counts[i];
    }
    entries[thread] = vec3u(entry.xy, before);
    workgroupBarrier();
    for (var arc = thread; arc < total; arc += THREADS) {
        var owner = 0u;
#for half in [32, 16, 8, 4, 2, 1]
        owner += select(0u, {{ half }}u, entries[owner + {{ half }}u].z <= arc);
#endfor
        claim(ends[entries[owner].y + arc - entries[owner].z], entries[owner].x, state.level);
    }
#else
    // Each unreached vertex looks for a parent in the frontier. A workgroup shares each span of a hub's arcs.
    let vertex_groups = (args.vertices + THREADS - 1u) / THREADS;
    var vertex = index;
    var arcs = vec2u();
    var walk = vec2u(0u, 1u);
    if index < args.vertices && incoming_offsets[index + 1u] - incoming_offsets[index] <= SPAN {
        arcs = in_shard(incoming_offsets[index], incoming_offsets[index + 1u]);
    } else if group >= vertex_groups && group < vertex_groups + args.hub_spans {
        let span = hub_spans[group - vertex_groups];
        vertex = span.x;
        arcs = in_shard(span.y, span.y + min(SPAN, incoming_offsets[vertex + 1u] - span.y));
        walk = vec2u(thread, THREADS);
    }
    if arcs.y == 0u || atomicLoad(&depths[vertex]) != UNREACHED {
        return;
    }
    var parent = UNREACHED;
    for (var i = walk.x; i < arcs.y && parent == UNREACHED; i += walk.y) {
        let other = ends[arcs.x + i];
        parent = select(UNREACHED, other, atomicLoad(&depths[other]) == state.level - 1u);
    }
    if parent != UNREACHED {
        claim(vertex, parent, state.level);
    }
#endif
}
#endif
