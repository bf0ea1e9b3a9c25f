//! `tilegrad runs`.

use super::Out;
use crate::Result;
use crate::error::{IoContext, ensure};
use crate::formats::run_table::{self, Row};
use crate::progress::to_stderr;
use std::path::PathBuf;

/// How many folders down runs are looked for.
const DEPTH: usize = 4;

#[derive(clap::Args)]
pub(super) struct Runs {
    /// Runs, or folders that have runs up to four levels down
    #[arg(value_name = "DIR", default_value = ".")]
    folders: Vec<PathBuf>,
}

impl Runs {
    pub fn run(self, out: Out) -> Result<()> {
        let mut rows = Vec::new();
        for folder in &self.folders {
            ensure!(
                folder.metadata().or_cannot("read", folder)?.is_dir(),
                Input,
                "{} is not a folder",
                folder.display()
            );
            for run in run_table::runs_in(folder, DEPTH) {
                match Row::read(&run) {
                    Ok(row) => rows.push(row),
                    Err(problem) => to_stderr(&format!("Skipping {run}: {problem}.")),
                }
            }
        }
        if rows.is_empty() {
            to_stderr("There are no runs here; `tilegrad train --out RUN` makes one.");
            return Ok(());
        }
        let names = run_table::compare(&mut rows);
        if out.json {
            return rows.iter().try_for_each(|row| out.result(row, ""));
        }
        let mut columns = vec![column("run", rows.iter().map(|row| row.run.clone()))];
        columns.extend(names.iter().map(|name| column(name, run_table::cells(name, &rows).into_iter())));
        columns.extend(
            Row::RESULTS
                .iter()
                .enumerate()
                .map(|(at, name)| column(name, rows.iter().map(|row| row.results()[at].clone()))),
        );
        (0..=rows.len()).try_for_each(|line| {
            out.text(Vec::from_iter(columns.iter().map(|cells| &*cells[line])).join("  ").trim_end())
        })
    }
}

/// The heading and the cells, each on one line and all of one width.
fn column(heading: &str, cells: impl Iterator<Item = String>) -> Vec<String> {
    let cells: Vec<_> =
        [heading.to_owned()].into_iter().chain(cells.map(|cell| cell.replace(['\n', '\t'], " "))).collect();
    let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
    cells.iter().map(|cell| format!("{cell:width$}")).collect()
}
