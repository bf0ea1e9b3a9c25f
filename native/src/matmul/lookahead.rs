//! Lists the memory of an operand's next block, a share for each tile, so that it is in cache when its turn comes.
//!
//! The micro-kernel asks for a little at a time, between its steps. Asked for at once, it would stall the core.

use crate::arch::{prefetch, prefetch_nearest};
use crate::view::MatRef;
use std::mem::MaybeUninit;

const SPAN_BYTES: usize = 256;
/// The most that one tile asks for.
const SPANS: usize = 256;

/// Four neighbouring cache lines, by the address of the first.
#[derive(Clone, Copy)]
pub(crate) struct Span(usize);

impl Span {
    #[inline(always)]
    pub fn prefetch(self) {
        (0..SPAN_BYTES / 64).for_each(|line| prefetch(std::ptr::without_provenance(self.0.wrapping_add(64 * line))));
    }
}

/// What is left of a block, which is runs of contiguous bytes.
#[derive(Default)]
pub(crate) struct Lookahead {
    run: usize,
    run_stride: usize,
    runs_left: usize,
    /// From the start of a run: where its next span starts, and its last.
    offset: usize,
    last_offset: usize,
    spans_per_tile: usize,
}

impl Lookahead {
    #[inline]
    pub fn new(block: MatRef, tiles: usize) -> Self {
        let block = if block.shape.col_stride == 1 { block } else { block.t() };
        if block.shape.is_empty() || block.shape.col_stride != 1 {
            return Self::default();
        }
        let (size, stride) = (block.number.bytes(), block.shape.row_stride);
        let (runs, len) =
            if stride == block.cols() { (1, block.rows() * block.cols()) } else { (block.rows(), block.cols()) };
        let bytes = (block.start.addr() % 64 + len * size).next_multiple_of(64);
        Self {
            run: block.start.addr(),
            run_stride: stride * size,
            runs_left: runs,
            offset: 0,
            last_offset: bytes.saturating_sub(SPAN_BYTES),
            spans_per_tile: (bytes.div_ceil(SPAN_BYTES) * runs).div_ceil(tiles.max(1)),
        }
    }
}

/// Room for one tile's share.
pub(crate) struct Share([MaybeUninit<Span>; SPANS]);

impl Share {
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); SPANS])
    }

    /// Takes the next from each block.
    #[inline(always)]
    pub fn take(&mut self, blocks: &mut [Lookahead]) -> &[Span] {
        let mut len = 0;
        for block in blocks {
            let Lookahead { mut run, run_stride, mut runs_left, mut offset, last_offset, spans_per_tile } = *block;
            let end = SPANS.min(len + spans_per_tile);
            while len < end && runs_left > 0 {
                self.0[len].write(Span(run.wrapping_add(offset.min(last_offset))));
                len += 1;
                (run, runs_left, offset) = match offset < last_offset {
                    true => (run, runs_left, offset + SPAN_BYTES),
                    false => (run.wrapping_add(run_stride), runs_left - 1, 0),
                };
            }
            (block.run, block.runs_left, block.offset) = (run, runs_left, offset);
        }
        // SAFETY: these were just written.
        unsafe { self.0[..len].assume_init_ref() }
    }
}

/// For a reader of one long run that is now at `address`: asks for one line of the next four pages. The pages take
/// turns, since memory serves four streams a fifth faster than one. Only a line that is about to be read goes on to the
/// first-level cache: asking for that from so far costs Zen 4 a fifth of its speed.
#[inline(always)]
pub(super) fn prefetch_in_streams(address: usize) {
    const PAGE: usize = 4096;
    const STREAMS: usize = 4;
    const NEAR: usize = 18 * 64;
    let (window, line) = (address / (STREAMS * PAGE) + 1, address % (STREAMS * PAGE) / 64);
    let ahead = window.wrapping_mul(STREAMS * PAGE) + line % STREAMS * PAGE + line / STREAMS * 64;
    prefetch(std::ptr::without_provenance(ahead));
    prefetch_nearest(std::ptr::without_provenance(address.wrapping_add(NEAR)));
}
