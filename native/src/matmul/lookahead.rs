//! Prefetches an operand's next block, a few lines for each tile, so that it is in cache when its turn comes.

use crate::arch::prefetch;
use crate::view::MatRef;

#[derive(Default)]
pub(super) struct Lookahead {
    run: usize,
    run_bytes: usize,
    run_stride: usize,
    runs_left: usize,
    offset: usize,
    lines_per_tile: usize,
}

impl Lookahead {
    pub fn new(block: MatRef, tiles: usize) -> Self {
        if block.shape.is_empty() {
            return Self::default();
        }
        let block = if block.shape.col_stride == 1 { block } else { block.t() };
        if block.shape.col_stride != 1 || block.number.is_blocked() {
            return Self::default();
        }
        let run_bytes = block.cols() * block.number.bytes();
        Self {
            run: block.start.addr(),
            run_bytes,
            run_stride: block.shape.row_stride * block.number.bytes(),
            runs_left: block.rows(),
            offset: 0,
            lines_per_tile: (run_bytes.div_ceil(64) * block.rows()).div_ceil(tiles).min(128),
        }
    }

    #[inline]
    pub fn advance(&mut self) {
        for _ in 0..self.lines_per_tile {
            if self.runs_left == 0 {
                return;
            }
            prefetch(std::ptr::without_provenance(self.run + self.offset));
            self.offset += 64;
            if self.offset >= self.run_bytes {
                (self.run, self.offset, self.runs_left) =
                    (self.run.wrapping_add(self.run_stride), 0, self.runs_left - 1);
            }
        }
    }
}
