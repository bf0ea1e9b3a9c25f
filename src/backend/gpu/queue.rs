//! Turns dispatches into short submissions, and reads results back. It knows nothing of tensors.

use super::Limits;
use super::count::{Figures, Tally};
use super::driver::{Driver, MAX_DISPATCHES, out_of_memory};
use super::shaders::Shader;
use crate::Result;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A part of a buffer is bound from a multiple of so many words.
pub(super) const BINDING_ALIGNMENT: usize = 64;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A storage buffer.
pub(crate) struct Buffer {
    pub(super) id: u64,
    words: usize,
    /// The ids and bytes of those that the queue has yet to free.
    dropped: Arc<Mutex<Vec<(u64, u64)>>>,
}

/// A buffer as a kernel sees it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub(super) id: u64,
    pub(super) at: usize,
    pub(super) words: usize,
}

impl Buffer {
    /// The kernel then takes its offsets as arguments.
    pub fn whole(&self) -> Binding {
        self.part(0..self.words)
    }

    pub(super) fn part(&self, words: Range<usize>) -> Binding {
        assert!(words.start.is_multiple_of(BINDING_ALIGNMENT) && words.end <= self.words);
        Binding { id: self.id, at: words.start, words: words.len() }
    }
}

impl Drop for Buffer {
    /// Recorded work may still use it, so the queue frees it later.
    fn drop(&mut self) {
        lock(&self.dropped).push((self.id, 4 * self.words as u64));
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// One kernel's run. Its bindings are the arguments, then `writes`, then `reads`.
pub(crate) struct Dispatch<'a> {
    pub shader: Shader,
    pub writes: &'a [Binding],
    pub reads: &'a [Binding],
    pub arguments: &'a [u32],
    pub groups: usize,
    /// Roughly the time it takes, in a fast matmul's operations.
    pub cost: f64,
    /// Only a queue that counts asks for them.
    pub figures: &'a dyn Fn() -> Figures,
}

/// What the queue has done since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub dispatches: u64,
    pub submissions: u64,
    pub waits: u64,
    /// Buffers, pipelines and bind groups.
    pub objects: u64,
    pub bytes_read: u64,
    /// In the buffers that are alive.
    pub bytes_held: u64,
}

pub(crate) struct Queue {
    pub limits: Limits,
    /// Without one, the queue runs nothing and reads zeros, but tallies each dispatch's figures.
    pub(super) driver: Option<Driver>,
    /// The submissions that the device has completed.
    counter: Buffer,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffers: u64,
    /// Since the last submission.
    recorded: usize,
    cost: f64,
    counts: Counts,
    tally: Tally,
}

impl Queue {
    pub(super) fn new(driver: Option<Driver>, limits: Limits) -> Result<Self> {
        let counter = Buffer { id: 0, words: 4, dropped: Arc::default() };
        driver.iter().try_for_each(|driver| driver.create(counter.whole()))?;
        Ok(Self { limits, driver, counter, state: Mutex::default() })
    }

    fn drive(&self, call: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        self.driver.as_ref().map_or(Ok(()), call)
    }

    pub fn counts(&self) -> Counts {
        Counts { objects: self.driver.as_ref().map_or(0, Driver::objects_created), ..lock(&self.state).counts }
    }

    /// Of the dispatches since the last call.
    #[cfg_attr(target_arch = "wasm32", allow(dead_code))]
    pub fn take_tally(&self) -> Tally {
        std::mem::take(&mut lock(&self.state).tally)
    }

    /// In buffers that have been dropped, which the next one makes way for.
    pub fn bytes_to_free(&self) -> u64 {
        lock(&self.counter.dropped).iter().map(|(_, bytes)| bytes).sum()
    }

    /// `words` zeroed 32-bit values.
    pub fn buffer(&self, words: usize) -> Result<Buffer> {
        let state = &mut *lock(&self.state);
        let dropped = std::mem::take(&mut *lock(&self.counter.dropped));
        if !dropped.is_empty() {
            self.submit(state)?;
            state.counts.bytes_held -= dropped.iter().map(|(_, bytes)| bytes).sum::<u64>();
            self.driver.iter().for_each(|driver| driver.destroy(dropped.iter().map(|&(id, _)| id)));
        }
        let (id, words) = (state.buffers + 1, words.max(1).next_multiple_of(4));
        if state.counts.bytes_held + 4 * words as u64 > self.limits.heap_bytes {
            return Err(out_of_memory());
        }
        self.drive(|driver| driver.create(Binding { id, at: 0, words }))?;
        state.buffers = id;
        state.counts.bytes_held += 4 * words as u64;
        Ok(Buffer { id, words, dropped: self.counter.dropped.clone() })
    }

    pub fn dispatch(&self, dispatch: Dispatch) -> Result<()> {
        self.dispatch_sized_by(dispatch, None)
    }

    /// With `counts`, the numbers of workgroups are read on the device, from that word of that buffer on.
    pub fn dispatch_sized_by(&self, dispatch: Dispatch, counts: Option<(&Buffer, usize)>) -> Result<()> {
        let state = &mut *lock(&self.state);
        if state.cost + dispatch.cost > self.limits.submission_cost || state.recorded + 1 == MAX_DISPATCHES {
            self.submit(state)?;
        }
        self.record(state, dispatch, counts)
    }

    fn record(&self, state: &mut State, dispatch: Dispatch, counts: Option<(&Buffer, usize)>) -> Result<()> {
        if dispatch.groups == 0 {
            return Ok(());
        }
        let rows = dispatch.groups.div_ceil(self.limits.groups);
        match &self.driver {
            Some(driver) => driver.record(&dispatch, [dispatch.groups.div_ceil(rows) as u32, rows as u32], counts)?,
            None => state.tally.add(&dispatch),
        }
        state.recorded += 1;
        state.cost += dispatch.cost;
        state.counts.dispatches += 1;
        Ok(())
    }

    /// Submits what is recorded, as one compute pass that ends with the counter.
    fn submit(&self, state: &mut State) -> Result<()> {
        if state.recorded == 0 {
            return Ok(());
        }
        let (shader, figures) = (Shader::Plain("counter", ""), &|| Figures::moving(2));
        let writes = &[self.counter.whole()];
        self.record(
            state,
            Dispatch { shader, writes, reads: &[], arguments: &[], groups: 1, cost: 0.0, figures },
            None,
        )?;
        (state.recorded, state.cost) = (0, 0.0);
        state.counts.submissions += 1;
        self.drive(Driver::submit)
    }

    /// Copies `words` to the buffer, from word `at` on, after all earlier work.
    pub fn write(&self, to: &Buffer, at: usize, words: &[u32]) -> Result<()> {
        let (state, piece) = (&mut *lock(&self.state), self.limits.transfer_words);
        self.submit(state)?;
        for (index, words) in words.chunks(piece).enumerate() {
            self.drive(|driver| driver.write(to, at + index * piece, words))?;
            // Staging memory is held until its submission ends, and running out of it loses the device.
            if words.len() >= 1 << 16 {
                state.counts.waits += 1;
                self.drive(|driver| driver.submit().and_then(|()| driver.wait()))?;
            }
        }
        Ok(())
    }

    /// Copies from word `at` on, once all earlier work is done.
    pub async fn read(&self, to: &mut [u32], from: &Buffer, at: usize) -> Result<()> {
        for (index, to) in to.chunks_mut(self.limits.transfer_words).enumerate() {
            let start = at + index * self.limits.transfer_words;
            self.read_together(to, &[(from, start..start + to.len())]).await?;
        }
        Ok(())
    }

    pub async fn finish(&self) -> Result<()> {
        self.read_together(&mut [], &[]).await
    }

    pub fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        let state = &mut *lock(&self.state);
        self.submit(state)?;
        state.counts.waits += 1;
        self.drive(|driver| driver.when_finished(then))
    }

    /// Copies these words of each buffer, end to end, in one wait. It fails unless every submission was completed.
    pub async fn read_together(&self, to: &mut [u32], from: &[(&Buffer, Range<usize>)]) -> Result<()> {
        let (reading, submissions) = {
            let state = &mut *lock(&self.state);
            self.submit(state)?;
            state.counts.bytes_read += size_of_val(to) as u64;
            state.counts.waits += 1;
            let Some(driver) = &self.driver else {
                to.fill(0);
                return Ok(());
            };
            (driver.start_reading(&self.counter, from, self.limits.transfer_words)?, state.counts.submissions)
        };
        reading.finish(to, submissions as u32).await
    }

    /// Acts as a watchdog that kills a submission.
    #[cfg(test)]
    pub fn lose_a_submission(&self) {
        lock(&self.state).counts.submissions += 1;
    }
}

/// The most jobs in one dispatch: the gradients of three adapters.
pub(super) const MAX_JOBS: usize = 6;

/// The arguments of a kernel that includes wgsl/jobs.wgsl.
pub(super) struct Jobs {
    pub words: Vec<u32>,
    pub groups: usize,
}

impl Jobs {
    pub fn new() -> Self {
        Self { words: vec![0, 1, 0, 0], groups: 0 }
    }

    /// With the fields of its `Job`, after the first.
    pub fn push(&mut self, groups: usize, fields: &[u32]) {
        self.push_from(self.groups as u32, fields);
        self.groups += groups;
    }

    /// A job for the workgroups of the first.
    pub fn push_term(&mut self, fields: &[u32]) {
        self.push_from(u32::MAX, fields);
        self.words[1] += 1;
    }

    fn push_from(&mut self, first_group: u32, fields: &[u32]) {
        self.words[0] += 1;
        assert!(self.words[0] as usize <= MAX_JOBS);
        self.words.push(first_group);
        self.words.extend(fields);
        self.words.resize(self.words.len().next_multiple_of(4), 0);
    }
}

/// A kernel's argument: 32 bits.
pub(crate) trait Word {
    fn word(self) -> u32;
}

impl Word for u32 {
    fn word(self) -> u32 {
        self
    }
}

impl Word for usize {
    /// Sizes and offsets lie within one binding, which is under 4 GiB.
    fn word(self) -> u32 {
        self as u32
    }
}

impl Word for f32 {
    fn word(self) -> u32 {
        self.to_bits()
    }
}

impl Word for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

/// The fields of a kernel's `Arguments`, in their order.
macro_rules! words {
    ($($value:expr),* $(,)?) => { &[$($crate::backend::gpu::queue::Word::word($value)),*] };
}
pub(crate) use words;
