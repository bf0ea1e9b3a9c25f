//! The calls into wgpu behind a queue, and what becomes of their failures.

use super::queue::{Binding, Buffer, Dispatch, lock};
use super::shaders::Shader;
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};
use ahash::AHashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use wgpu::BufferUsages as Usage;

/// In one submission.
pub(super) const MAX_DISPATCHES: usize = 512;
/// The arguments of all dispatches lie in one uniform buffer. Each sees so much, from an offset that is a multiple of the
/// largest alignment that may be asked for.
const ARGUMENT_BYTES: usize = 768;
const ARGUMENT_ALIGNMENT: usize = 256;
const MAX_BINDINGS: usize = 8;
/// A read-back buffer starts with the count of completed submissions.
const COUNTER_BYTES: u64 = 8;

pub(crate) struct Driver {
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    arguments: wgpu::Buffer,
    /// The first failure that wgpu reported. Only running out of memory is ever cleared.
    failure: Arc<Mutex<Option<Error>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffers: AHashMap<u64, wgpu::Buffer>,
    /// By the numbers of buffers written and read.
    layouts: AHashMap<(usize, usize), wgpu::BindGroupLayout>,
    pipelines: AHashMap<Shader, wgpu::ComputePipeline>,
    /// By the number written, and the bindings.
    bind_groups: AHashMap<(usize, [Binding; MAX_BINDINGS]), wgpu::BindGroup>,
    /// Each with the offset of its arguments.
    recorded: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, u32, Size)>,
    arguments: Vec<u8>,
    idle_readers: Vec<wgpu::Buffer>,
    objects_created: u64,
}

enum Size {
    Direct([u32; 2]),
    /// Three words that an earlier dispatch writes, at this byte of a buffer.
    Indirect(wgpu::Buffer, u64),
}

fn create_buffer(device: &wgpu::Device, size: u64, usage: Usage) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

pub(super) fn out_of_memory() -> Error {
    error!(Memory, "the GPU is out of memory; lower --batch-size or --seq-len, add --recompute, or use --device cpu")
}

fn lost(why: impl std::fmt::Display) -> Error {
    error!(
        Device,
        "the GPU failed ({why}); a run can be resumed from its last checkpoint, with --device cpu if this repeats"
    )
}

impl Driver {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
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
        let usage = Usage::UNIFORM | Usage::COPY_DST;
        let arguments = create_buffer(&device, (MAX_DISPATCHES * ARGUMENT_BYTES) as u64, usage);
        Self { device, queue, arguments, failure, state: Mutex::default() }
    }

    /// Buffers, pipelines and bind groups.
    pub(super) fn objects_created(&self) -> u64 {
        lock(&self.state).objects_created
    }

    fn check(&self) -> Result<()> {
        let mut failure = lock(&self.failure);
        failure.take_if(|error| error.kind() == ErrorKind::Memory).or_else(|| failure.clone()).map_or(Ok(()), Err)
    }

    /// wgpu panics on some failures of a device instead of reporting them.
    fn guarded(&self, call: impl FnOnce()) -> Result<()> {
        self.check()?;
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err() {
            lock(&self.failure).get_or_insert_with(|| lost("its driver reported an error"));
        }
        self.check()
    }

    pub(super) fn create(&self, whole: Binding) -> Result<()> {
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST | Usage::INDIRECT;
        let buffer = create_buffer(&self.device, 4 * whole.words as u64, usage);
        self.check()?;
        let state = &mut *lock(&self.state);
        state.objects_created += 1;
        state.buffers.insert(whole.id, buffer);
        Ok(())
    }

    /// Nothing that is recorded may use them.
    pub(super) fn destroy(&self, ids: impl Iterator<Item = u64>) {
        let State { buffers, bind_groups, .. } = &mut *lock(&self.state);
        ids.filter_map(|id| buffers.remove(&id)).for_each(|buffer| buffer.destroy());
        bind_groups.retain(|(_, bindings), _| bindings.iter().all(|binding| buffers.contains_key(&binding.id)));
    }

    /// With a `grid` of workgroups, or as many as a buffer has from some word on.
    pub(super) fn record(&self, dispatch: &Dispatch, grid: [u32; 2], counts: Option<(&Buffer, usize)>) -> Result<()> {
        let (&Dispatch { shader, writes, reads, arguments, .. }, state) = (dispatch, &mut *lock(&self.state));
        let layout =
            state.layouts.entry((writes.len(), reads.len())).or_insert_with(|| self.layout(writes.len(), reads.len()));
        if !state.pipelines.contains_key(&shader) {
            state.objects_created += 1;
            state.pipelines.insert(shader, self.compile(shader, layout)?);
        }
        let mut key = [Binding::default(); MAX_BINDINGS];
        key.iter_mut().zip(writes.iter().chain(reads)).for_each(|(slot, binding)| *slot = *binding);
        let bind_group = state.bind_groups.entry((writes.len(), key)).or_insert_with(|| {
            state.objects_created += 1;
            let buffers = writes.iter().chain(reads).map(|it| (&state.buffers[&it.id], it.at, it.words));
            let entry = |(binding, (buffer, at, words)): (u32, (_, usize, usize))| {
                let part =
                    wgpu::BufferBinding { buffer, offset: 4 * at as u64, size: (4 * words as u64).try_into().ok() };
                wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) }
            };
            let entries: Vec<_> =
                (0..).zip([(&self.arguments, 0, ARGUMENT_BYTES / 4)].into_iter().chain(buffers)).map(entry).collect();
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        self.check()?;
        let size = counts.map_or(Size::Direct(grid), |(buffer, at)| {
            Size::Indirect(state.buffers[&buffer.id].clone(), 4 * at as u64)
        });
        state.recorded.push((state.pipelines[&shader].clone(), bind_group.clone(), state.arguments.len() as u32, size));
        assert!(size_of_val(arguments) <= ARGUMENT_BYTES);
        state.arguments.extend_from_slice(bytemuck::cast_slice(arguments));
        state.arguments.resize(state.arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT), 0);
        Ok(())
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

    /// Submits any uploads, and what is recorded as one compute pass.
    pub(super) fn submit(&self) -> Result<()> {
        let (state, mut encoder) = (&mut *lock(&self.state), self.device.create_command_encoder(&Default::default()));
        if !state.recorded.is_empty() {
            // The queue orders this write after earlier submissions, so each can use the same bytes.
            self.queue.write_buffer(&self.arguments, 0, &state.arguments);
            state.arguments.clear();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (pipeline, bind_group, offset, size) in state.recorded.drain(..) {
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, &bind_group, &[offset]);
                match size {
                    Size::Direct([x, y]) => pass.dispatch_workgroups(x, y, 1),
                    Size::Indirect(buffer, at) => pass.dispatch_workgroups_indirect(&buffer, at),
                }
            }
        }
        self.guarded(|| _ = self.queue.submit([encoder.finish()]))
    }

    /// In a browser this returns at once.
    pub(super) fn wait(&self) -> Result<()> {
        self.guarded(|| _ = self.device.poll(wgpu::PollType::wait_indefinitely()))
    }

    pub(super) fn when_finished(&self, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.queue.on_submitted_work_done(then);
        self.wait()
    }

    pub(super) fn write(&self, to: &Buffer, at: usize, words: &[u32]) -> Result<()> {
        let to = &lock(&self.state).buffers[&to.id];
        self.guarded(|| self.queue.write_buffer(to, 4 * at as u64, bytemuck::cast_slice(words)))
    }

    /// Submits the copying of the `counter`, and of these words of each buffer. No read-back has over `most_words`.
    pub(super) fn start_reading(
        &self,
        counter: &Buffer,
        from: &[(&Buffer, Range<usize>)],
        most_words: usize,
    ) -> Result<Reading<'_>> {
        let (state, mut encoder) = (&mut *lock(&self.state), self.device.create_command_encoder(&Default::default()));
        let reader = state.idle_readers.pop().unwrap_or_else(|| {
            state.objects_created += 1;
            create_buffer(&self.device, COUNTER_BYTES + 4 * most_words as u64, Usage::MAP_READ | Usage::COPY_DST)
        });
        let mut bytes = 0;
        for (buffer, words) in [(counter, 0..COUNTER_BYTES as usize / 4)].iter().chain(from) {
            let [start, len] = [words.start, words.len()].map(|words| 4 * words as u64);
            encoder.copy_buffer_to_buffer(&state.buffers[&buffer.id], start, &reader, bytes, len);
            bytes += len;
        }
        self.guarded(|| _ = self.queue.submit([encoder.finish()]))?;
        Ok(Reading { driver: self, reader, bytes })
    }
}

/// A read-back that has been submitted.
pub(super) struct Reading<'a> {
    driver: &'a Driver,
    reader: wgpu::Buffer,
    bytes: u64,
}

impl Reading<'_> {
    /// Fails unless the counter shows so many `submissions`.
    pub async fn finish(self, to: &mut [u32], submissions: u32) -> Result<()> {
        let (Self { driver, reader, bytes }, (sender, receiver)) = (self, futures_channel::oneshot::channel());
        reader.map_async(wgpu::MapMode::Read, ..bytes, move |result| _ = sender.send(result));
        driver.wait()?;
        let mapped = receiver.await;
        driver.check()?;
        mapped.map_err(lost)?.map_err(lost)?;
        let completed: u32 = {
            let view = reader.get_mapped_range(..bytes).map_err(lost)?;
            bytemuck::cast_slice_mut(to).copy_from_slice(&view[COUNTER_BYTES as usize..]);
            bytemuck::pod_read_unaligned(&view[..4])
        };
        reader.unmap();
        lock(&driver.state).idle_readers.push(reader);
        ensure!(
            completed == submissions,
            Device,
            "{}",
            lost("the system stopped some of its work, perhaps to keep the display alive")
        );
        Ok(())
    }
}
