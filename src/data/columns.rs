//! The fields of the first records, whatever their shape, for a person to choose among.

use super::containers::{self, Fields, Record};
use super::reading::{WRAPPERS, wrapped_records};
use super::shapes::{Shapes, Use};
use super::sources::{Kind, Source, Sources};
use super::text::Lookahead;
use crate::error::error;
use crate::{Progress, Result};
use std::cell::Cell;

/// One record may lack a field, or leave it empty.
const RECORDS: usize = 20;
const MAX_COLUMNS: usize = 64;
/// Of a value.
const SHOWN_CHARACTERS: usize = 120;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Column {
    pub name: String,
    /// The start of the first value that it has.
    pub example: String,
}

/// Leaves no column unread.
#[cfg(feature = "parquet")]
struct EveryField;

#[cfg(feature = "parquet")]
impl containers::Wanted for EveryField {
    fn is_used(&self, _: &str) -> bool {
        true
    }

    fn suffice(&self, _: &[&str]) -> bool {
        true
    }
}

impl Sources {
    /// As when a program gave the tokens themselves.
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Running text has none. Any damage is reported when the files are read in earnest.
    pub fn columns(&self) -> Vec<Column> {
        let (shapes, mut first) = (Shapes::new(&self.options, &Use::Learning), Vec::new());
        if let Some(source) = self.list.iter().find(|source| source.bytes > 0) {
            let _ = self.read_records(source, &shapes, &mut |Record { container, fields, .. }| {
                let Ok(fields) = fields else { return Ok(()) };
                let listed = || WRAPPERS.iter().find_map(|name| fields.get(name)).cloned();
                let inner = wrapped_records(&fields, container, &shapes)
                    .or_else(|| listed().filter(|_| shapes.of(&fields, container).is_err()));
                let rows = inner.and_then(|rows| rows.try_iter().ok()).into_iter().flatten();
                let wrapped = Vec::from_iter(rows.take(RECORDS).filter_map(|row| Fields::of(&row)));
                first.extend(if wrapped.is_empty() { vec![fields] } else { wrapped });
                if first.len() < RECORDS { Ok(()) } else { Err(error!(Interrupted, "those are enough")) }
            });
        }
        let mut columns: Vec<Column> = Vec::new();
        for (name, value) in first.into_iter().flat_map(|fields| fields.0) {
            let Some(name) = name.as_str().filter(|name| !name.is_empty()) else { continue };
            if columns.len() < MAX_COLUMNS && columns.iter().all(|column| column.name != name) {
                columns.push(Column { name: name.to_owned(), example: String::new() });
            }
            if let Some(column) = columns.iter_mut().find(|column| column.name == name && column.example.is_empty())
                && !value.is_none()
            {
                column.example = value.to_string().chars().take(SHOWN_CHARACTERS).collect();
            }
        }
        columns
    }

    fn read_records(&self, source: &Source, shapes: &Shapes, visit: containers::VisitRecord) -> Result<()> {
        let (consumed, silent) = (Cell::new(0), Progress::silent());
        match source.kind {
            Kind::Text => {
                let mut text = Lookahead::new(self.text_reader(source, &consumed, &silent)?)?;
                containers::read_text(&mut text, self.options.format, shapes, visit).map(drop)
            }
            #[cfg(feature = "parquet")]
            Kind::Parquet => containers::parquet::read(source, &EveryField, &mut |record, _| visit(record)),
            _ => Ok(()),
        }
    }
}
