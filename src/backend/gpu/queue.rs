//! Turns dispatches into short submissions, and reads results back. It knows nothing of tensors.

use super::Limits;
use super::shaders::Shader;
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};
use ahash::AHashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use wgpu::BufferUsages as Usage;

/// Each dispatch's arguments get this much of one uniform buffer: the largest alignment that may be asked for.
const SLOT_BYTES: usize = 256;
const MAX_DISPATCHES: usize = 512;
const MAX_BINDINGS: usize = 8;
/// A read-back buffer starts with the count of completed submissions.
const COUNTER_BYTES: u64 = 8;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A storage buffer. It is always bound whole; kernels take their offsets as arguments.
pub(crate) struct Buffer {
    inner: wgpu::Buffer,
    id: u64,
    dropped: Arc<Mutex<Vec<(u64, wgpu::Buffer)>>>,
}

impl Drop for Buffer {
    /// Recorded work may still use it, so the queue frees it later.
    fn drop(&mut self) {
        lock(&self.dropped).push((self.id, self.inner.clone()));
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
    pub writes: &'a [&'a Buffer],
    pub reads: &'a [&'a Buffer],
    pub arguments: &'a [u32],
    pub groups: usize,
    /// Roughly the time it takes, in a fast matmul's operations.
    pub cost: f64,
}

/// What the queue has done since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub dispatches: u64,
    pub submissions: u64,
    /// Buffers, pipelines and bind groups.
    pub objects: u64,
    pub bytes_read: u64,
    /// In the buffers that are alive.
    pub bytes_held: u64,
}

pub(crate) struct Queue {
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    pub limits: Limits,
    arguments: wgpu::Buffer,
    counter: Buffer,
    /// The first failure that wgpu reported. Only running out of memory is ever cleared.
    failure: Arc<Mutex<Option<Error>>>,
    state: Mutex<State>,
}

enum Size {
    Direct([u32; 2]),
    /// Three words that an earlier dispatch writes, at this byte of a buffer.
    Indirect(wgpu::Buffer, u64),
}

#[derive(Default)]
struct State {
    /// By the numbers of buffers written and read.
    layouts: AHashMap<(usize, usize), wgpu::BindGroupLayout>,
    pipelines: AHashMap<Shader, wgpu::ComputePipeline>,
    /// By the number written, and the buffers' ids.
    bind_groups: AHashMap<(usize, [u64; MAX_BINDINGS]), wgpu::BindGroup>,
    recorded: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, Size)>,
    arguments: Vec<u8>,
    cost: f64,
    idle_readers: Vec<wgpu::Buffer>,
    counts: Counts,
}

fn create_buffer(device: &wgpu::Device, size: u64, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

fn out_of_memory() -> Error {
    error!(Memory, "the GPU is out of memory; lower --batch-size or --seq-len, add --recompute, or use --device cpu")
}

fn lost(why: impl std::fmt::Display) -> Error {
    error!(
        Device,
        "the GPU failed ({why}); a run can be resumed from its last checkpoint, with --device cpu if this repeats"
    )
}

impl Queue {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue, limits: Limits) -> Self {
        let failure = Arc::new(Mutex::new(None));
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |cause| {
            lock(&on_error).get_or_insert_with(|| match cause {
                wgpu::Error::OutOfMemory { .. } => out_of_memory(),
                other => lost(other),
            });
        }));
        device.set_device_lost_callback(move |reason, message| {
            *lock(&on_loss) = Some(lost(format_args!("the device was lost: {reason:?} {message}")))
        });
        let arguments = create_buffer(&device, (MAX_DISPATCHES * SLOT_BYTES) as u64, Usage::UNIFORM | Usage::COPY_DST);
        let counter = Buffer {
            inner: create_buffer(&device, COUNTER_BYTES, Usage::STORAGE | Usage::COPY_SRC),
            id: 0,
            dropped: Arc::default(),
        };
        Self { device, queue, limits, arguments, counter, failure, state: Mutex::default() }
    }

    pub fn counts(&self) -> Counts {
        lock(&self.state).counts
    }

    /// In buffers that have been dropped, which the next one makes way for.
    pub fn bytes_to_free(&self) -> u64 {
        lock(&self.counter.dropped).iter().map(|(_, buffer)| buffer.size()).sum()
    }

    fn check(&self) -> Result<()> {
        let mut failure = lock(&self.failure);
        failure.take_if(|error| error.kind() == ErrorKind::Memory).or_else(|| failure.clone()).map_or(Ok(()), Err)
    }

    /// `words` zeroed 32-bit values.
    pub fn buffer(&self, words: usize) -> Result<Buffer> {
        let state = &mut *lock(&self.state);
        let dropped = std::mem::take(&mut *lock(&self.counter.dropped));
        if !dropped.is_empty() {
            self.submit(state, None)?;
            state.bind_groups.retain(|(_, ids), _| dropped.iter().all(|(id, _)| !ids.contains(id)));
            for (_, buffer) in dropped {
                state.counts.bytes_held -= buffer.size();
                buffer.destroy();
            }
        }
        let bytes = 4 * words.max(1).next_multiple_of(4) as u64;
        if state.counts.bytes_held + bytes > self.limits.heap_bytes {
            return Err(out_of_memory());
        }
        let inner =
            create_buffer(&self.device, bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST | Usage::INDIRECT);
        self.check()?;
        state.counts.objects += 1;
        state.counts.bytes_held += inner.size();
        Ok(Buffer { inner, id: state.counts.objects, dropped: self.counter.dropped.clone() })
    }

    pub fn dispatch(&self, dispatch: Dispatch) -> Result<()> {
        self.dispatch_sized_by(dispatch, None)
    }

    /// With `counts`, the numbers of workgroups are read on the device, from that word of that buffer on.
    pub fn dispatch_sized_by(&self, dispatch: Dispatch, counts: Option<(&Buffer, usize)>) -> Result<()> {
        let state = &mut *lock(&self.state);
        if state.cost + dispatch.cost > self.limits.submission_cost || state.recorded.len() + 1 == MAX_DISPATCHES {
            self.submit(state, None)?;
        }
        self.record(state, dispatch, counts)
    }

    fn record(
        &self,
        state: &mut State,
        Dispatch { shader, writes, reads, arguments, groups, cost }: Dispatch,
        counts: Option<(&Buffer, usize)>,
    ) -> Result<()> {
        if groups == 0 {
            return Ok(());
        }
        let layout =
            state.layouts.entry((writes.len(), reads.len())).or_insert_with(|| self.layout(writes.len(), reads.len()));
        if !state.pipelines.contains_key(&shader) {
            state.counts.objects += 1;
            state.pipelines.insert(shader, self.compile(shader, layout)?);
        }
        let mut ids = [u64::MAX; MAX_BINDINGS];
        ids.iter_mut().zip(writes.iter().chain(reads)).for_each(|(id, buffer)| *id = buffer.id);
        let bind_group = state.bind_groups.entry((writes.len(), ids)).or_insert_with(|| {
            state.counts.objects += 1;
            let slot = wgpu::BufferBinding {
                buffer: &self.arguments,
                offset: 0,
                size: wgpu::BufferSize::new(SLOT_BYTES as u64),
            };
            let resources = [wgpu::BindingResource::Buffer(slot)]
                .into_iter()
                .chain(writes.iter().chain(reads).map(|buffer| buffer.inner.as_entire_binding()));
            let entries: Vec<_> =
                (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        let rows = groups.div_ceil(self.limits.groups);
        let size = counts.map_or(Size::Direct([groups.div_ceil(rows) as u32, rows as u32]), |(buffer, at)| {
            Size::Indirect(buffer.inner.clone(), 4 * at as u64)
        });
        state.recorded.push((state.pipelines[&shader].clone(), bind_group.clone(), size));
        state.arguments.extend_from_slice(bytemuck::cast_slice(arguments));
        state.arguments.resize(state.recorded.len() * SLOT_BYTES, 0);
        state.cost += cost;
        state.counts.dispatches += 1;
        self.check()
    }

    fn layout(&self, writes: usize, reads: usize) -> wgpu::BindGroupLayout {
        let entry = |binding: usize| {
            let ty = if binding == 0 {
                wgpu::BufferBindingType::Uniform
            } else {
                wgpu::BufferBindingType::Storage { read_only: binding > writes }
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: binding == 0, min_binding_size: None };
            wgpu::BindGroupLayoutEntry {
                binding: binding as u32,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty,
                count: None,
            }
        };
        let entries: Vec<_> = (0..=writes + reads).map(entry).collect();
        self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
    }

    #[allow(unsafe_code)]
    fn compile(&self, shader: Shader, layout: &wgpu::BindGroupLayout) -> Result<wgpu::ComputePipeline> {
        let label = format!("{shader:?}");
        let module = wgpu::ShaderModuleDescriptor {
            label: Some(&label),
            source: wgpu::ShaderSource::Wgsl(shader.source()?.into()),
        };
        // SAFETY: every kernel guards its own indices, and its loops count up to its arguments.
        // naga's checks would cost a third of a matmul's speed, and stop its loops from unrolling.
        let module =
            unsafe { self.device.create_shader_module_trusted(module, wgpu::ShaderRuntimeChecks::unchecked()) };
        let layout =
            wgpu::PipelineLayoutDescriptor { label: None, bind_group_layouts: &[Some(layout)], immediate_size: 0 };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: Some(&self.device.create_pipeline_layout(&layout)),
            module: &module,
            entry_point: None,
            // Kernels write workgroup memory before they read it. Clearing it is slow on Metal and DX12, and racy on one driver.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        // A kernel that a driver rejects leaves the device sound, so the tuner can go on to the next.
        lock(&self.failure).take_if(|error| error.to_string().contains(&label)).map_or(Ok(pipeline), Err)
    }

    /// Submits what is recorded as one compute pass, then whatever `copy` encodes.
    fn submit(&self, state: &mut State, copy: Option<&dyn Fn(&mut wgpu::CommandEncoder)>) -> Result<()> {
        if state.recorded.is_empty() && copy.is_none() {
            return Ok(());
        }
        let mut encoder = self.device.create_command_encoder(&Default::default());
        if !state.recorded.is_empty() {
            let shader = Shader::Plain("counter", "");
            self.record(
                state,
                Dispatch { shader, writes: &[&self.counter], reads: &[], arguments: &[], groups: 1, cost: 0.0 },
                None,
            )?;
            // The queue orders this write after earlier submissions, so each can use the same slots.
            self.queue.write_buffer(&self.arguments, 0, &state.arguments);
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (slot, (pipeline, bind_group, size)) in state.recorded.drain(..).enumerate() {
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, &bind_group, &[(slot * SLOT_BYTES) as u32]);
                match size {
                    Size::Direct([x, y]) => pass.dispatch_workgroups(x, y, 1),
                    Size::Indirect(buffer, at) => pass.dispatch_workgroups_indirect(&buffer, at),
                }
            }
            state.arguments.clear();
            state.cost = 0.0;
            state.counts.submissions += 1;
        }
        copy.inspect(|copy| copy(&mut encoder));
        self.guarded(|| _ = self.queue.submit([encoder.finish()]))
    }

    /// wgpu panics on some failures of a device instead of reporting them.
    fn guarded(&self, call: impl FnOnce()) -> Result<()> {
        self.check()?;
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err() {
            lock(&self.failure).get_or_insert_with(|| lost("its driver reported an error"));
        }
        self.check()
    }

    /// In a browser this returns at once.
    fn wait(&self) -> Result<()> {
        self.guarded(|| _ = self.device.poll(wgpu::PollType::wait_indefinitely()))
    }

    /// Copies `words` to the buffer, from word `at` on, after all earlier work.
    pub fn write(&self, to: &Buffer, at: usize, words: &[u32]) -> Result<()> {
        let (state, piece) = (&mut *lock(&self.state), self.limits.transfer_words);
        self.submit(state, None)?;
        for (index, words) in words.chunks(piece).enumerate() {
            self.guarded(|| {
                self.queue.write_buffer(&to.inner, 4 * (at + index * piece) as u64, bytemuck::cast_slice(words))
            })?;
            // Staging memory is held until its submission ends, and running out of it loses the device.
            if words.len() >= 1 << 16 {
                self.submit(state, Some(&|_| {}))?;
                self.wait()?;
            }
        }
        Ok(())
    }

    /// Copies from word `at` on, once all earlier work is done.
    pub async fn read(&self, to: &mut [u32], from: &Buffer, at: usize) -> Result<()> {
        for (index, to) in to.chunks_mut(self.limits.transfer_words).enumerate() {
            self.read_piece(to, from, at + index * self.limits.transfer_words).await?;
        }
        Ok(())
    }

    pub async fn finish(&self) -> Result<()> {
        self.read_piece(&mut [], &self.counter, 0).await
    }

    pub fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.submit(&mut lock(&self.state), None)?;
        self.queue.on_submitted_work_done(then);
        self.wait()
    }

    async fn read_piece(&self, to: &mut [u32], from: &Buffer, at: usize) -> Result<()> {
        let bytes = size_of_val(to) as u64;
        let (reader, submissions) = {
            let state = &mut *lock(&self.state);
            let reader = state.idle_readers.pop().unwrap_or_else(|| {
                state.counts.objects += 1;
                create_buffer(
                    &self.device,
                    COUNTER_BYTES + 4 * self.limits.transfer_words as u64,
                    Usage::MAP_READ | Usage::COPY_DST,
                )
            });
            self.submit(
                state,
                Some(&|encoder| {
                    encoder.copy_buffer_to_buffer(&self.counter.inner, 0, &reader, 0, COUNTER_BYTES);
                    encoder.copy_buffer_to_buffer(&from.inner, 4 * at as u64, &reader, COUNTER_BYTES, bytes);
                }),
            )?;
            state.counts.bytes_read += bytes;
            (reader, state.counts.submissions)
        };
        let (sender, receiver) = futures_channel::oneshot::channel();
        reader.map_async(wgpu::MapMode::Read, ..COUNTER_BYTES + bytes, move |result| _ = sender.send(result));
        self.wait()?;
        let mapped = receiver.await;
        self.check()?;
        mapped.map_err(lost)?.map_err(lost)?;
        let completed: u32 = {
            let view = reader.get_mapped_range(..COUNTER_BYTES + bytes).map_err(lost)?;
            bytemuck::cast_slice_mut(to).copy_from_slice(&view[COUNTER_BYTES as usize..]);
            bytemuck::pod_read_unaligned(&view[..4])
        };
        reader.unmap();
        lock(&self.state).idle_readers.push(reader);
        ensure!(
            completed == submissions as u32,
            Device,
            "{}",
            lost("the system stopped some of its work, perhaps to keep the display alive")
        );
        Ok(())
    }

    /// Acts as a watchdog that kills a submission.
    #[cfg(test)]
    pub fn lose_a_submission(&self) {
        lock(&self.state).counts.submissions += 1;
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
