// The last dispatch of every submission. A watchdog may kill a submission while wgpu reports success;
// this count, read back with every result, is how that is noticed.

@group(0) @binding(1) var<storage, read_write> completed: u32;

@compute @workgroup_size(1)
fn main() {
    completed += 1u;
}
