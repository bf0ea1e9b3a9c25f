// Copies narrow matrices into columns of a wide one, turning each head by its position's angles: value i with
// value i + head / 2. Backward, it copies from there, and turns back. `angles` is [positions, head], cosines then sines.

struct Job {
    @align(16) first_group: u32, count: u32, cols: u32, narrow_at: u32, head: u32, backward: u32, has_rows: u32, first_col: u32, wide_cols: u32,
}
#include "jobs"
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> angles: array<f32>;
@group(0) @binding(4) var<storage, read> positions: array<u32>; // of the wide matrix's rows
@group(0) @binding(5) var<storage, read> rows: array<u32>;      // those of them that a narrow one has

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = jobs.each[job_of(group_index(id, count))];
    let i = (group_index(id, count) - job.first_group) * 256u + thread;
    if i >= job.count {
        return;
    }
    let backward = job.backward != 0u;
    let col = i % job.cols;
    var row = i / job.cols;
    if job.has_rows != 0u {
        row = rows[row];
    }
    let in_wide = row * job.wide_cols + job.first_col + col;
    let at = select(job.narrow_at + i, in_wide, backward);
    var value = x[at];
    if job.head != 0u {
        let half = job.head / 2u;
        let angle = positions[row] * job.head + col % half;
        let is_low = col % job.head < half;
        let partner = x[select(at - half, at + half, is_low)];
        value = value * angles[angle] + select(partner, -partner, is_low != backward) * angles[angle + half];
    }
    out[select(in_wide, job.narrow_at + i, backward)] = value;
}
