//! How work is shared among rayon's threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Values in one piece of an element-wise kernel: a few microseconds, enough to repay a hand-off.
pub(crate) const PIECE: usize = 8192;

/// How long a thread waits awake. Rayon's own sleep after a few microseconds, and waking a core can take longer than a
/// decoded token's product.
const PATIENCE: Duration = Duration::from_millis(1);

/// Rows of `width` values that make up one piece.
pub(crate) fn rows_per_piece(width: usize) -> usize {
    (PIECE / width.max(1)).max(1)
}

/// Runs `task(index, following)` for each index below `tasks`, on at most `threads` threads. While plenty are left, a
/// thread takes its following task early, so that it can prefetch for it. After that it takes one when it is free, so
/// fast and slow cores finish together.
pub(crate) fn for_each_task(tasks: usize, threads: usize, task: &(dyn Fn(usize, Option<usize>) + Sync)) {
    if tasks.min(threads) <= 1 {
        return (0..tasks).for_each(|index| task(index, Some(index + 1).filter(|&next| next < tasks)));
    }
    let (next, finished) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let take = || Some(next.fetch_add(1, Relaxed)).filter(|&index| index < tasks);
    on_threads(threads.min(tasks), &|| {
        let mut current = take();
        while let Some(index) = current {
            let following = if next.load(Relaxed) + threads < tasks { take() } else { None };
            task(index, following);
            finished.fetch_add(1, Relaxed);
            current = following.or_else(take);
        }
        wait_awake(|| finished.load(Relaxed) == tasks, || false);
    });
}

/// Until `is_over`, or until `help` has found nothing to do for [`PATIENCE`].
fn wait_awake(is_over: impl Fn() -> bool, help: impl Fn() -> bool) {
    let mut idle_since = None;
    while !is_over() {
        if help() {
            idle_since = None;
        } else if idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
            std::thread::yield_now();
        } else {
            return;
        }
    }
}

/// Runs `work`, while the pool's other threads stay awake between its kernels. The pool must be the caller's own.
pub fn with_threads_awake<T>(work: impl FnOnce() -> T) -> T {
    let (running, own_index) = (Arc::new(()), rayon::current_thread_index());
    let watched = Arc::downgrade(&running);
    rayon::spawn_broadcast(move |thread| {
        if Some(thread.index()) != own_index {
            wait_awake(|| watched.strong_count() == 0, || rayon::yield_now() == Some(rayon::Yield::Executed));
        }
    });
    work()
}

fn on_threads(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads == 1 {
        work();
    } else {
        rayon::join(|| on_threads(threads / 2, work), || on_threads(threads - threads / 2, work));
    }
}

/// One stretch of work that threads may share, as a profile sees it.
#[derive(Clone, Copy, Debug)]
pub struct Shared {
    /// Independent pieces on offer.
    pub pieces: usize,
    /// From its start to the end of the last piece.
    pub seconds: f64,
}

static RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDED: Mutex<Vec<Shared>> = Mutex::new(Vec::new());

/// Runs `work`, and lists the shared stretches that any thread began meanwhile.
pub fn record_sharing<T>(work: impl FnOnce() -> T) -> (T, Vec<Shared>) {
    RECORDING.store(true, Relaxed);
    let result = work();
    RECORDING.store(false, Relaxed);
    (result, std::mem::take(&mut *RECORDED.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Marks the rest of a scope as shared in so many pieces.
pub(crate) struct Region(usize, Option<Instant>);

impl Region {
    pub(crate) fn of(pieces: usize) -> Self {
        Self(pieces, RECORDING.load(Relaxed).then(Instant::now))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(start) = self.1 {
            RECORDED
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(Shared { pieces: self.0, seconds: start.elapsed().as_secs_f64() });
        }
    }
}
