//! Edge lists, Matrix Market and DIMACS, told apart by how they begin.

use super::Graph;
use super::fields::number;
use super::table::{Columns, Table};
use crate::error::{ensure, error};
use crate::{Progress, Result};
use std::path::Path;

/// An edge list's layout is found from so many of its first lines, or so many bytes of them.
const SAMPLE_LINES: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;
/// What a spreadsheet leaves in a cell. A row that starts with one is no comment.
const FAILED_CELLS: [&str; 7] = ["#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"];

#[derive(Default)]
struct Reader<'a> {
    name: String,
    chosen_columns: Option<[&'a str; 2]>,
    format: Format,
    lines_read: u64,
    /// The last one above the first edge, which may be a header.
    comment: String,
    edges: Vec<(u64, u64)>,
    /// The places of those that their own rows call undirected.
    both_ways: Vec<usize>,
    /// From a header: the vertices, counted from 1, and the entries to come.
    promised: Option<(u64, u64)>,
    undirected: bool,
    is_bipartite: bool,
    /// Whether a Matrix Market banner had one `%`, as in files that other programs have rewritten.
    is_loose: bool,
}

#[derive(Default)]
enum Format {
    #[default]
    Unknown,
    /// An edge list's first lines, with their numbers.
    Sampling(Vec<(u64, String)>),
    EdgeList(Table),
    MatrixMarket,
    Dimacs,
}

impl Reader<'_> {
    fn line(&mut self, line: &str) -> Result<()> {
        self.lines_read += 1;
        self.parse(line).map_err(|error| error.within(format_args!("{}, line {}", self.name, self.lines_read)))?;
        let Format::Sampling(lines) = &self.format else { return Ok(()) };
        let bytes: usize = lines.iter().map(|(_, line)| line.len()).sum();
        if lines.len() < SAMPLE_LINES && bytes < SAMPLE_BYTES { Ok(()) } else { self.settle_layout() }
    }

    fn parse(&mut self, line: &str) -> Result<()> {
        let (text, is_new) = (line.trim(), matches!(self.format, Format::Unknown));
        let mut words = text.split_whitespace();
        let keyword = words.next().unwrap_or_default();
        let is_failed_cell = || FAILED_CELLS.iter().any(|cell| text.starts_with(cell));
        if (text.starts_with(['#', '%']) && !is_failed_cell()) || text.starts_with("//") {
            return if is_new { self.opening_comment(text) } else { Ok(()) };
        }
        if (is_new && text.starts_with("sep="))
            || text.trim_matches([',', ';', '"', '\t', ' ']).is_empty()
            || (keyword == "c" && (is_new || matches!(self.format, Format::Dimacs)))
        {
            return Ok(());
        }
        match (&mut self.format, self.promised) {
            (Format::Unknown, _) if keyword == "p" && words.clone().count() == 3 => {
                self.undirected |= words.next().is_some_and(|problem| problem.starts_with("edge") || problem == "col");
                let vertices = number(words.next(), "the number of vertices")?;
                (self.format, self.promised) =
                    (Format::Dimacs, Some((vertices, number(words.next(), "the number of arcs")?)));
            }
            (Format::Unknown, _) => self.format = Format::Sampling(vec![(self.lines_read, line.to_owned())]),
            // With no line of sizes, it is an edge list under that banner.
            (Format::MatrixMarket, None) if self.is_loose && words.clone().count() == 1 => {
                self.format = Format::Sampling(vec![(self.lines_read, line.to_owned())]);
            }
            (Format::Sampling(lines), _) => lines.push((self.lines_read, line.to_owned())),
            (Format::EdgeList(table), _) => {
                let (from, to, both_ways) = table.edge(line)?;
                self.both_ways.extend(both_ways.then_some(self.edges.len()));
                self.push(from, to)?;
            }
            (Format::MatrixMarket, None) => {
                let (rows, cols) =
                    (number(Some(keyword), "the number of rows")?, number(words.next(), "the number of columns")?);
                ensure!(rows == cols, Input, "a {rows} × {cols} matrix is not square, so is not a graph");
                self.promised = Some((rows, number(words.next(), "the number of entries")?));
            }
            (Format::MatrixMarket, _) => self.add(Some(keyword), words.next())?,
            (Format::Dimacs, _) if keyword == "a" || keyword == "e" => self.add(words.next(), words.next())?,
            // A line that describes a node says nothing of the arcs.
            (Format::Dimacs, _) => {
                ensure!(keyword == "n", Input, "a DIMACS line starts with c, p, a, e or n");
            }
        }
        Ok(())
    }

    /// Matrix Market, KONECT and SNAP each say in a comment what their file is.
    fn opening_comment(&mut self, text: &str) -> Result<()> {
        let comment = text.trim_start_matches(['#', '%', '/']).trim();
        let words: Vec<_> = comment.split_whitespace().take(5).map(str::to_lowercase).collect();
        let is_weighting = |word: &str| {
            word.contains("weighted") || word.contains("signed") || ["positive", "dynamic"].contains(&word)
        };
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["matrixmarket", "matrix", "coordinate", _, symmetry] => {
                (self.format, self.undirected) = (Format::MatrixMarket, self.undirected || symmetry != "general");
                self.is_loose = !text.starts_with("%%");
            }
            ["matrixmarket", "matrix" | "vector", ..] | ["matrixmarket"] => {
                return Err(error!(Input, "only Matrix Market's `matrix coordinate` files are graphs"));
            }
            ["undirected", graph, ..] if graph.starts_with("graph") => self.undirected = true,
            ["sym"] => self.undirected = true,
            ["sym", weighting] if is_weighting(weighting) => self.undirected = true,
            ["bip", weighting] if is_weighting(weighting) => self.is_bipartite = true,
            _ => {}
        }
        comment.clone_into(&mut self.comment);
        Ok(())
    }

    /// Finds an edge list's columns, and reads the lines that were held back for that.
    fn settle_layout(&mut self) -> Result<()> {
        let Format::Sampling(held) = &mut self.format else { return Ok(()) };
        let held = std::mem::take(held);
        let lines: Vec<_> = held.iter().map(|(_, line)| line.as_str()).collect();
        let table =
            Table::find(&lines, &self.comment, self.chosen_columns).map_err(|error| error.within(&self.name))?;
        let rows = &held[table.lines_above..];
        self.format = Format::EdgeList(table);
        rows.iter().try_for_each(|(number, line)| {
            self.parse(line).map_err(|error| error.within(format_args!("{}, line {number}", self.name)))
        })
    }

    fn add(&mut self, from: Option<&str>, to: Option<&str>) -> Result<()> {
        self.push(number(from, "the first vertex")?, number(to, "the second vertex")?)
    }

    fn push(&mut self, from: u64, to: u64) -> Result<()> {
        let is_declared = |(vertices, _)| from.min(to) >= 1 && from.max(to) <= vertices;
        ensure!(
            self.promised.is_none_or(is_declared),
            Input,
            "{from} to {to} is outside the header's vertices, 1 to {}",
            self.promised.unwrap_or_default().0
        );
        self.edges.try_reserve(1).map_err(|_| error!(Memory, "there is no memory for more edges"))?;
        self.edges.push((from, to));
        Ok(())
    }

    /// Checks that the file was whole, and returns the columns that were read.
    fn finish(&mut self) -> Result<Columns> {
        self.settle_layout()?;
        let (name, found, promised) = (&self.name, self.edges.len() as u64, self.promised.map(|(_, entries)| entries));
        ensure!(
            !matches!(self.format, Format::MatrixMarket) || promised.is_some(),
            Input,
            "{name} ends before the size of its matrix"
        );
        ensure!(
            promised.is_none_or(|entries| entries == found),
            Input,
            "{name} is truncated or damaged: its header promises {} entries, and it has {found}",
            promised.unwrap_or_default()
        );
        ensure!(
            promised.is_none() || self.chosen_columns.is_none(),
            Usage,
            "--columns applies to edge lists, and the format of {name} fixes its own"
        );
        self.undirected |= found > 0 && self.both_ways.len() == self.edges.len();
        if !self.undirected {
            let reversed = self.both_ways.iter().map(|&place| (self.edges[place].1, self.edges[place].0));
            self.edges.extend(reversed.filter(|(from, to)| from != to).collect::<Vec<_>>());
        }
        let names = match &self.format {
            Format::EdgeList(table) if self.is_bipartite => {
                let doubt = "the graph is bipartite, and equal ids on its two sides are taken for one vertex; renumber one side";
                return Ok(Columns { doubt: Some(doubt.to_owned()), ..table.columns.clone() });
            }
            Format::EdgeList(table) => return Ok(table.columns.clone()),
            Format::Dimacs => ["2", "3"],
            _ => ["1", "2"],
        };
        Ok(Columns { names: names.map(str::to_owned), doubt: None })
    }
}

impl Graph {
    /// Reads an edge list (SNAP, KONECT, CSV), Matrix Market or DIMACS file, gzipped or not. Weights are ignored.
    /// It is undirected if `undirected`, or if the file says so.
    pub fn read(path: impl AsRef<Path>, undirected: bool) -> Result<Self> {
        Ok(Self::read_file(path.as_ref(), undirected, None)?.0)
    }

    /// As [`Graph::read`], for an edge list whose ends are in these columns: names in its header, or numbers from 1.
    pub fn read_columns(path: impl AsRef<Path>, undirected: bool, columns: [&str; 2]) -> Result<Self> {
        Ok(Self::read_file(path.as_ref(), undirected, Some(columns))?.0)
    }

    pub(crate) fn read_file(
        path: &Path,
        undirected: bool,
        chosen_columns: Option<[&str; 2]>,
    ) -> Result<(Self, Columns)> {
        let (name, lower) = (path.display().to_string(), path.to_string_lossy().to_lowercase());
        let has_extension = |extension| lower.trim_end_matches(".gz").ends_with(extension);
        ensure!(
            !has_extension(".graph"),
            Input,
            "{name} is named as a METIS file, which lists neighbours; convert it to an edge list"
        );
        // The reader names the line itself, since it may be one that was held back.
        let (mut reader, mut failure) = (Reader { name, chosen_columns, undirected, ..Reader::default() }, None);
        let mut take = |line: &str| reader.line(line).inspect_err(|error| failure = Some(error.clone()));
        crate::data::read_lines(path, &Progress::silent(), &mut take).map_err(|error| failure.unwrap_or(error))?;
        let columns = reader.finish()?;
        // In the GAP suite's lists, every id up to the largest is a vertex.
        let from_zero = || reader.edges.iter().map(|&(from, to)| from.max(to)).max().map(|largest| 0..=largest);
        let declared = reader
            .promised
            .map(|(vertices, _)| 1..=vertices)
            .or_else(|| (has_extension(".el") || has_extension(".wel")).then(from_zero)?);
        Ok((Self::from_ids(&reader.edges, declared, reader.undirected)?, columns))
    }

    /// Whether every edge is followed both ways.
    pub(crate) fn is_undirected(&self) -> bool {
        self.incoming.is_none()
    }
}
