// As in native/src/attention/sequences.rs: positions `shared_len` with the one before, then `cached`, then `rows`.
struct Sequence {
    first_row: u32, rows: u32, shared_len: u32, cached: u32, cache_row: u32, ring_row: u32, first_target: u32, targets: u32,
}

// Where a cache has the key of a sequence's own `nth` token. Unless `ring` is zero, so many rows take turns.
fn in_cache(sequence: Sequence, nth: u32, ring: u32) -> u32 {
    return select(sequence.ring_row + nth % max(ring, 1u), sequence.cache_row + nth, ring == 0u);
}
