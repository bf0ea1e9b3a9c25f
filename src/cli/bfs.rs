//! `tilegrad bfs` and `tilegrad bench bfs`.

use super::Out;
use super::flags::{DeviceFlags, limit_threads};
use crate::bench::limits::peak_resident_mib;
use crate::error::{ensure, error};
use crate::files::{check_apart, write_whole};
use crate::graph::Graph;
use crate::progress::to_stderr;
use crate::{Device, DeviceKind, Result};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::Instant;

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

#[derive(clap::Args)]
pub(super) struct Bfs {
    /// An edge list (SNAP, KONECT, CSV), Matrix Market or DIMACS file, gzipped or not
    file: PathBuf,
    /// The vertex to start from, as the file numbers it
    #[arg(long, value_name = "V")]
    source: u64,
    /// Print a shortest path to this vertex
    #[arg(long, value_name = "V")]
    to: Option<u64>,
    /// Follow each edge both ways
    #[arg(long)]
    undirected: bool,
    /// The columns of an edge's two ends: names in the header, or numbers from 1 (default: as the header says)
    #[arg(long, value_name = "A,B", value_parser = two_columns)]
    columns: Option<[String; 2]>,
    #[command(flatten)]
    device: DeviceFlags,
}

fn two_columns(text: &str) -> std::result::Result<[String; 2], &'static str> {
    let columns: Vec<_> = text.split(',').map(str::to_owned).collect();
    columns.try_into().map_err(|_| "give two columns with a comma between them, as in from,to or 2,3")
}

/// Says so if its columns may be the wrong ones.
fn read(path: &Path, undirected: bool, columns: &Option<[String; 2]>) -> Result<(Graph, [String; 2])> {
    let (graph, used) =
        Graph::read_file(path, undirected, columns.as_ref().map(|both| both.each_ref().map(String::as_str)))?;
    let [from, to] = &used.names;
    used.doubt.inspect(|doubt| to_stderr(&format!("Reading columns {from} and {to} of {}: {doubt}.", path.display())));
    Ok((graph, used.names))
}

impl Bfs {
    async fn open_device(&self) -> Result<Device> {
        let mut options = self.device.options();
        if options.kind == DeviceKind::Auto && options.kernel.is_none() && options.adapter.is_none() {
            to_stderr("Using the CPU: one search reads no more of the graph than copying it to a GPU would.");
            options.kind = DeviceKind::Cpu;
        }
        limit_threads(options.threads)?;
        Device::open(&options).await
    }

    pub async fn run(self, out: Out) -> Result<()> {
        let (device, (graph, columns)) = (self.open_device().await?, read(&self.file, self.undirected, &self.columns)?);
        self.to.map(|to| graph.index(to)).transpose()?;
        let (mut searcher, start) = (graph.searcher(&device)?, Instant::now());
        let (search, search_ms) = (searcher.search(self.source).await?, milliseconds(start));
        let (vertices, edges, reached, max_depth, depth_sum) =
            (graph.vertices(), graph.arcs(), search.reached(), search.max_depth(), search.depth_sum());
        let mut result = json!({ "vertices": vertices, "edges": edges, "reached": reached, "max_depth": max_depth, "depth_sum": depth_sum, "search_ms": search_ms, "columns": columns });
        let ([from, to], direction) = (columns, if graph.is_undirected() { "both ways" } else { "one way" });
        let mut lines = format!(
            "edges from column {from} to column {to}, followed {direction}\n{vertices} vertices, {edges} arcs\nreached {reached} in {search_ms:.2} ms; greatest depth {max_depth}, sum of depths {depth_sum}"
        );
        if let Some(to) = self.to {
            let path = search.path_to(to);
            result["path"] = json!(path);
            lines += &path.map_or(format!("\nthere is no path to {to}"), |path| {
                format!("\npath: {}", path.iter().map(u64::to_string).collect::<Vec<_>>().join(" → "))
            });
        }
        out.result(&result, lines)
    }
}

#[derive(clap::Args)]
pub(super) struct BenchBfs {
    /// Files, or uniform:VERTICES:ARCS, kronecker:SCALE:DEGREE or grid:WIDTH:HEIGHT
    #[arg(value_name = "GRAPH", default_values = ["uniform:100000:5000000", "kronecker:20:16", "grid:1000:1000"])]
    graphs: Vec<String>,
    /// Follow each edge of a file or a uniform graph both ways
    #[arg(long)]
    undirected: bool,
    /// The columns of an edge's two ends in a file, as for `bfs`
    #[arg(long, value_name = "A,B", value_parser = two_columns)]
    columns: Option<[String; 2]>,
    /// Seeded sources to take the mean over
    #[arg(long, value_name = "N", default_value_t = 32)]
    sources: u16,
    /// Write the arcs as pairs of 32-bit ids, for a peer to search
    #[arg(long, value_name = "FILE", hide = true)]
    dump: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceFlags,
}

impl BenchBfs {
    fn graph(&self, name: &str) -> Result<Graph> {
        let size = |text: &str| text.parse::<u32>().map_err(|_| error!(Usage, "`{text}` in {name} is not a size"));
        match name.split(':').collect::<Vec<_>>()[..] {
            ["uniform", vertices, edges] => {
                Graph::uniform(size(vertices)?.into(), size(edges)?.into(), self.undirected, 1)
            }
            ["kronecker", scale, degree] => Graph::kronecker(size(scale)?, size(degree)?.into(), 1),
            ["grid", width, height] => Graph::grid(size(width)?, size(height)?),
            _ => {
                let (graph, [from, to]) = read(name.as_ref(), self.undirected, &self.columns)?;
                to_stderr(&format!("The edges of {name} go from column {from} to column {to}."));
                Ok(graph)
            }
        }
    }

    /// The two searches take turns, and the first answer is verified.
    pub async fn run(self, out: Out) -> Result<()> {
        let device = self.device.open().await?;
        out.text(&device)?;
        for name in &self.graphs {
            let start = Instant::now();
            let graph = self.graph(name)?;
            let (mut searcher, load_ms, sources) =
                (graph.searcher(&device)?, milliseconds(start), graph.random_sources(self.sources.into()));
            ensure!(!sources.is_empty(), Input, "{name} has no arcs to follow, or --sources is 0");
            searcher.search(sources[0]).await?.verify()?;
            let (mut search_ms, mut serial_ms) = (0.0, 0.0);
            for &source in &sources {
                let start = Instant::now();
                let (search, middle) = (searcher.search(source).await?, Instant::now());
                let serial = graph.search_serially(source)?;
                serial_ms += milliseconds(middle) / sources.len() as f64;
                search_ms += (middle - start).as_secs_f64() * 1e3 / sources.len() as f64;
                ensure!(
                    search.depths().eq(serial.depths()),
                    Device,
                    "the search from {source} differs from the serial one"
                );
            }
            let (vertices, edges) = (graph.vertices(), graph.arcs());
            let result = json!({ "graph": name, "vertices": vertices, "edges": edges, "load_ms": load_ms, "search_ms": search_ms, "serial_ms": serial_ms, "peak_rss_mib": peak_resident_mib(), "sources": sources });
            out.result(&result, format_args!("{name}: {vertices} vertices, {edges} arcs, ready in {load_ms:.0} ms; {search_ms:.2} ms a search, {:.1}× the serial one", serial_ms / search_ms))?;
            if let Some(path) = &self.dump {
                check_apart(std::slice::from_ref(path), &[name.into()])?;
                write_whole(
                    path,
                    bytemuck::cast_slice(
                        &graph.each_arc().flat_map(|(from, to)| [from as u32, to as u32]).collect::<Vec<_>>(),
                    ),
                )?;
            }
        }
        Ok(())
    }
}
