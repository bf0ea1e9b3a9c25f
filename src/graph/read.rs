//! Edge lists, Matrix Market and DIMACS, told apart by how they begin.

use super::Graph;
use crate::error::{ensure, error};
use crate::{Progress, Result};
use std::path::Path;

#[derive(Default)]
struct Reader {
    format: Format,
    edges: Vec<(u64, u64)>,
    /// From a header: the vertices, counted from 1, and the entries to come.
    promised: Option<(u64, u64)>,
    undirected: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Format {
    #[default]
    Unknown,
    /// With the columns of the two ends.
    EdgeList([usize; 2]),
    MatrixMarket,
    Dimacs,
}

fn number(field: Option<&str>, what: &str) -> Result<u64> {
    let field = field.filter(|field| !field.is_empty()).ok_or_else(|| error!(Input, "{what} is missing"))?;
    // pandas writes a column of ids as 7.0 once it has held a gap.
    field.strip_suffix(".0").unwrap_or(field).parse().map_err(|_| {
        error!(
            Input,
            "{what} is `{}`, not a whole number from 0 to 2^64 - 1",
            crate::progress::printable(&field[..field.floor_char_boundary(40)])
        )
    })
}

/// The first separator on the line splits it all, so that a decimal comma further on does no harm.
fn fields(line: &str) -> impl Iterator<Item = &str> {
    let line = line.trim_start_matches(' ');
    let unquoted = line.strip_prefix('"').and_then(|rest| rest.split_once('"')).map_or(line, |(_, rest)| rest);
    let after_first = unquoted.trim_start_matches(|c| !matches!(c, ' ' | '\t' | ',' | ';'));
    let separator = after_first.trim_start_matches(' ').chars().next().filter(|c| matches!(c, ',' | ';'));
    let mut is_quoted = false;
    let parts = line.split(move |c: char| {
        is_quoted ^= c == '"';
        !is_quoted && separator.map_or(c.is_ascii_whitespace(), |separator| c == separator)
    });
    parts
        .filter(move |field| separator.is_some() || !field.is_empty())
        .map(|field| field.trim_matches([' ', '\t', '"']))
}

/// The columns that a header row names as the two ends, or else the first two. `None` if the line is data.
fn header_columns(line: &str) -> Option<[usize; 2]> {
    let names: Vec<_> = line
        .split(if line.contains([',', ';', '\t']) { &[',', ';', '\t'][..] } else { &[' '][..] })
        .map(|name| name.trim_matches([' ', '"']).to_lowercase())
        .collect();
    let find = |wanted: &[&str]| names.iter().position(|name| wanted.iter().any(|wanted| name.starts_with(wanted)));
    let ends = find(&["source", "src", "from"]).zip(find(&["target", "dst", "dest", "to"]));
    let is_header =
        names.iter().take(2).all(|name| !name.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c)));
    is_header.then(|| ends.map_or([0, 1], <[usize; 2]>::from))
}

impl Reader {
    fn line(&mut self, line: &str) -> Result<()> {
        let (text, is_new) = (line.trim(), self.format == Format::Unknown);
        if is_new && text.get(..14).is_some_and(|start| start.eq_ignore_ascii_case("%%MatrixMarket")) {
            let banner: Vec<_> = text.split_whitespace().map(str::to_lowercase).collect();
            ensure!(
                banner.len() >= 5 && banner[1..3] == ["matrix", "coordinate"],
                Input,
                "only Matrix Market's `matrix coordinate` files are graphs"
            );
            (self.format, self.undirected) = (Format::MatrixMarket, self.undirected || banner[4] != "general");
            return Ok(());
        }
        let keyword = text.split_whitespace().next().unwrap_or_default();
        if text.starts_with(['#', '%'])
            || text.starts_with("//")
            || (is_new && text.starts_with("sep="))
            || text.trim_matches([',', ';', '"', '\t', ' ']).is_empty()
            || (keyword == "c" && (is_new || self.format == Format::Dimacs))
        {
            // In SNAP's files, this is the only sign.
            self.undirected |= is_new && text.starts_with("# Undirected graph");
            return Ok(());
        }
        let mut words = text.split_whitespace();
        match (self.format, self.promised) {
            (Format::Unknown, _) if keyword == "p" && words.clone().count() == 4 => {
                self.undirected |= words.nth(1).is_some_and(|problem| problem.starts_with("edge") || problem == "col");
                (self.format, self.promised) = (
                    Format::Dimacs,
                    Some((
                        number(words.next(), "the number of vertices")?,
                        number(words.next(), "the number of arcs")?,
                    )),
                );
            }
            (Format::Unknown, _) => {
                self.format = Format::EdgeList(header_columns(line).unwrap_or([0, 1]));
                header_columns(line).map_or_else(|| self.line(line), |_| Ok(()))?;
            }
            (Format::EdgeList([from, to]), _) => self.add(fields(line).nth(from), fields(line).nth(to))?,
            (Format::MatrixMarket, None) => {
                let (rows, cols) =
                    (number(words.next(), "the number of rows")?, number(words.next(), "the number of columns")?);
                ensure!(rows == cols, Input, "a {rows} × {cols} matrix is not square, so is not a graph");
                self.promised = Some((rows, number(words.next(), "the number of entries")?));
            }
            (Format::MatrixMarket, _) => self.add(words.next(), words.next())?,
            (Format::Dimacs, _) if keyword == "a" || keyword == "e" => self.add(words.nth(1), words.next())?,
            (Format::Dimacs, _) => ensure_node_line(keyword)?,
        }
        Ok(())
    }

    fn add(&mut self, from: Option<&str>, to: Option<&str>) -> Result<()> {
        let (from, to) = (number(from, "the first vertex")?, number(to, "the second vertex")?);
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
}

/// A DIMACS line that describes a node says nothing of the arcs.
fn ensure_node_line(keyword: &str) -> Result<()> {
    ensure!(keyword == "n", Input, "a DIMACS line starts with c, p, a, e or n");
    Ok(())
}

impl Graph {
    /// Reads an edge list (SNAP, CSV), Matrix Market or DIMACS file, gzipped or not. Weights are ignored.
    /// It is undirected if `undirected`, or if the file says so.
    pub fn read(path: impl AsRef<Path>, undirected: bool) -> Result<Self> {
        let (path, mut reader) = (path.as_ref(), Reader { undirected, ..Reader::default() });
        let (name, lower) = (path.display(), path.to_string_lossy().to_lowercase());
        let has_extension = |extension| lower.trim_end_matches(".gz").ends_with(extension);
        ensure!(
            !has_extension(".graph"),
            Input,
            "{name} is named as a METIS file, which lists neighbours; convert it to an edge list"
        );
        crate::data::read_lines(path, &Progress::silent(), &mut |line| reader.line(line))?;
        let (found, promised) = (reader.edges.len() as u64, reader.promised.map(|(_, entries)| entries));
        ensure!(
            reader.format != Format::MatrixMarket || promised.is_some(),
            Input,
            "{name} ends before the size of its matrix"
        );
        ensure!(
            promised.is_none_or(|entries| entries == found),
            Input,
            "{name} is truncated or damaged: its header promises {} entries, and it has {found}",
            promised.unwrap_or_default()
        );
        // In the GAP suite's lists, every id up to the largest is a vertex.
        let from_zero = || reader.edges.iter().map(|&(from, to)| from.max(to)).max().map(|largest| 0..=largest);
        let declared = reader
            .promised
            .map(|(vertices, _)| 1..=vertices)
            .or_else(|| (has_extension(".el") || has_extension(".wel")).then(from_zero)?);
        Self::from_ids(&reader.edges, declared, reader.undirected)
    }
}
