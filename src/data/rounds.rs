//! Work on a stream of rows, on all threads and in order, with little of it in memory.

use crate::Result;
use rayon::prelude::*;
use std::sync::mpsc;

/// Rows are gathered to about this size. Two such rounds are held at a time.
const ROUND_BYTES: usize = 1 << 20;

/// Maps the rows that `read` pushes, each with its size, and hands them to `take` with the results. One round is
/// mapped while the next is read. The error is that of the earliest row.
pub(super) fn map_in_rounds<Row: Send + Sync, Mapped: Send>(
    read: impl FnOnce(&mut dyn FnMut(Row, usize) -> Result<()>) -> Result<()>,
    map: impl Fn(&Row) -> Mapped + Sync,
    mut take: impl FnMut(Row, Mapped) -> Result<()>,
) -> Result<()> {
    // A thread of the pool must not sleep on the pool's own work, and one thread was asked to be one.
    let overlaps = rayon::current_num_threads() > 1 && rayon::current_thread_index().is_none();
    let map = &map;
    rayon::in_place_scope(|scope| {
        let mut under_way: Option<mpsc::Receiver<(Vec<Row>, Vec<Mapped>)>> = None;
        let mut start = |round: Vec<Row>| {
            let (sender, receiver) = mpsc::channel();
            let work = move || {
                let mapped = round.par_iter().map(map).collect();
                // The rows go back to be freed, or each would wait for the reader's lock in the allocator.
                let _ = sender.send((round, mapped));
            };
            if overlaps {
                scope.spawn(|_| work())
            } else {
                work()
            }
            let (rows, mapped) = under_way.take().and_then(|earlier| earlier.recv().ok()).unwrap_or_default();
            rows.into_iter().zip(mapped).try_for_each(|(row, mapped)| take(row, mapped))?;
            under_way = Some(receiver);
            Ok(())
        };
        let (mut round, mut held) = (Vec::new(), 0);
        let outcome = read(&mut |row, bytes| {
            round.push(row);
            held += bytes;
            if held < ROUND_BYTES {
                return Ok(());
            }
            held = 0;
            start(std::mem::take(&mut round))
        });
        // The rows that wait come before any that failed to be read.
        start(round).and_then(|()| start(Vec::new())).and(outcome)
    })
}
