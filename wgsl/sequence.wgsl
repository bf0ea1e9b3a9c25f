// As in native/src/attention/sequences.rs: positions `shared_len` with the one before, then `cached`, then `rows`.
struct Sequence { first_row: u32, rows: u32, shared_len: u32, cached: u32, cache_row: u32, first_target: u32, targets: u32 }
