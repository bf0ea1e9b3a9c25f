//! How work is shared among rayon's threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Values in one piece of an element-wise kernel: a few microseconds, enough to repay a hand-off.
pub(crate) const PIECE: usize = 8192;

/// Rows of `width` values that make up one piece.
pub(crate) fn rows_per_piece(width: usize) -> usize {
    (PIECE / width.max(1)).max(1)
}

/// Runs `task(0..tasks)` on at most `threads` threads. Each takes the next task when it is free,
/// so fast and slow cores finish together.
pub(crate) fn for_each_task(tasks: usize, threads: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks.min(threads) <= 1 {
        return (0..tasks).for_each(task);
    }
    let next = AtomicUsize::new(0);
    on_threads(threads.min(tasks), &|| {
        loop {
            let index = next.fetch_add(1, Relaxed);
            if index >= tasks {
                break;
            }
            task(index);
        }
    });
}

fn on_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads == 1 {
        work();
    } else {
        rayon::join(|| on_threads(threads / 2, work), || on_threads(threads - threads / 2, work));
    }
}
