//! The search on a GPU; wgsl/bfs.wgsl has the method.

use super::Graph;
use super::csr::Csr;
use crate::Result;
use crate::backend::gpu::Gpu;
use crate::backend::gpu::queue::{Buffer, Dispatch, Queue, words};
use crate::backend::gpu::shaders::Shader;
use crate::error::ensure;
use std::ops::Range;
use std::sync::Arc;

// As in the kernel.
const THREADS: usize = 64;
const NARROW: usize = 32;
const SPAN: usize = 1024;
const STATE_WORDS: usize = 11;
/// Where the size of the next frontier is in the state.
const NEXT_SIZE: usize = 8;
/// Levels between read-backs double up to this.
const MOST_LEVELS: usize = 1024;

struct Rows {
    offsets: Buffer,
    /// Each holds the far ends of a range of arcs.
    shards: Vec<(Range<usize>, Buffer)>,
}

/// A graph on the device, with the buffers of one search.
pub(super) struct Uploaded {
    gpu: Arc<Gpu>,
    outgoing: Rows,
    incoming: Option<Rows>,
    hub_spans: Buffer,
    /// The first of the kernel's arguments: vertices, arcs, the size of a frontier's queues, and hub spans.
    sizes: [usize; 4],
    /// The state, depths, parents and queues.
    working: [Buffer; 4],
    groups: Buffer,
}

fn upload(queue: &Queue, values: &[u32]) -> Result<Buffer> {
    queue.buffer(values.len()).and_then(|buffer| queue.write(&buffer, 0, values).map(|()| buffer))
}

impl Rows {
    fn new(queue: &Queue, csr: &Csr) -> Result<Self> {
        let size = queue.limits.shard_words;
        let shard =
            |(index, ends): (usize, &[u32])| Ok((index * size..index * size + ends.len(), upload(queue, ends)?));
        Ok(Self {
            offsets: upload(queue, &csr.offsets)?,
            shards: csr.ends.chunks(size).enumerate().map(shard).collect::<Result<_>>()?,
        })
    }
}

impl Uploaded {
    pub fn new(gpu: &Arc<Gpu>, graph: &Graph) -> Result<Self> {
        let (queue, vertices, incoming) = (&gpu.queue, graph.stored(), graph.incoming());
        let degrees = graph.outgoing.offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize);
        let queue_size =
            vertices + 2 * degrees.filter(|&degree| degree > NARROW).map(|degree| degree.div_ceil(SPAN)).sum::<usize>();
        ensure!(
            2 * queue_size < queue.limits.binding_words,
            Memory,
            "{vertices} vertices are more than this GPU can bind; use --device cpu"
        );
        let hubs = (0..).zip(incoming.offsets.windows(2)).filter(|(_, pair)| (pair[1] - pair[0]) as usize > SPAN);
        let hub_spans: Vec<u32> = hubs
            .flat_map(|(vertex, pair)| (pair[0]..pair[1]).step_by(SPAN).flat_map(move |first| [vertex, first]))
            .collect();
        let [state, depths, parents, queues] =
            [STATE_WORDS, vertices, vertices, 2 * queue_size].map(|words| queue.buffer(words));
        Ok(Self {
            gpu: gpu.clone(),
            outgoing: Rows::new(queue, &graph.outgoing)?,
            incoming: graph.incoming.as_ref().map(|csr| Rows::new(queue, csr)).transpose()?,
            hub_spans: upload(queue, &hub_spans)?,
            sizes: [vertices, graph.outgoing.ends.len(), queue_size, hub_spans.len() / 2],
            working: [state?, depths?, parents?, queues?],
            groups: queue.buffer(6)?,
        })
    }

    /// Every stored vertex's depth and parent.
    pub async fn search(&self, source: u32) -> Result<[Vec<u32>; 2]> {
        let (queue, [state, depths, parents, _]) = (&self.gpu.queue, &self.working);
        queue.write(state, 0, &[0; STATE_WORDS])?;
        self.run("start", source, &(0..0), &self.hub_spans)?;
        let (mut levels, mut waiting) = (8, [1]);
        while waiting != [0] {
            for _ in 0..levels {
                self.run("plan", source, &(0..0), &self.hub_spans)?;
                for (pass, rows) in [("expand", &self.outgoing), ("gather", self.incoming())] {
                    rows.shards.iter().try_for_each(|(arcs, ends)| self.run(pass, source, arcs, ends))?;
                }
            }
            queue.read(&mut waiting, state, NEXT_SIZE).await?;
            levels = MOST_LEVELS.min(2 * levels);
        }
        let mut results = [(); 2].map(|()| vec![0; self.sizes[0]]);
        for (result, buffer) in results.iter_mut().zip([depths, parents]) {
            queue.read(result, buffer, 0).await?;
        }
        Ok(results)
    }

    fn incoming(&self) -> &Rows {
        self.incoming.as_ref().unwrap_or(&self.outgoing)
    }

    fn run(&self, pass: &'static str, source: u32, shard: &Range<usize>, ends: &Buffer) -> Result<()> {
        let (queue, [vertices, arcs, queue_size, hub_spans]) = (&self.gpu.queue, self.sizes);
        let dispatch = Dispatch {
            shader: Shader::Plain("bfs", pass),
            writes: &self.working.each_ref().map(Buffer::whole),
            reads: &[&self.outgoing.offsets, ends, &self.incoming().offsets, &self.hub_spans].map(Buffer::whole),
            arguments: words![
                vertices,
                arcs,
                queue_size,
                hub_spans,
                queue.limits.groups,
                source,
                shard.start,
                shard.end
            ],
            groups: vertices.div_ceil(THREADS),
            // A level touches an unknown share of the arcs, but a whole search touches each only a few times.
            cost: 10.0 * shard.len() as f64,
            figures: &Default::default,
        };
        match pass {
            "start" => queue.dispatch(dispatch),
            "plan" => queue.dispatch(Dispatch {
                writes: &[self.working[0].whole(), self.groups.whole()],
                reads: &[],
                groups: 1,
                ..dispatch
            }),
            _ => queue.dispatch_sized_by(dispatch, Some((&self.groups, if pass == "expand" { 0 } else { 3 }))),
        }
    }
}
