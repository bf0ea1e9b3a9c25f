//! Parquet, as the hub stores datasets. Only the columns that are wanted are read, so images and the like cost nothing.

use super::{Container, Fields, Position, Record, Wanted};
use crate::Result;
use crate::data::sources::{Source, Storage};
use crate::error::{IoContext, ensure, error, unless_it_panics};
use minijinja::Value;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use std::cell::Cell;
use std::io::Read;
use std::path::Path;

/// Parquet is read from its end, so a file that is not on a disk as it is must fit in memory.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// Values decoded at a time in each column.
const BATCH: usize = 256;

/// `visit` also gets the share of the file's rows that has been read.
pub(in crate::data) fn read(
    source: &Source,
    wanted: &dyn Wanted,
    visit: &mut dyn FnMut(Record, f64) -> Result<()>,
) -> Result<()> {
    let file = open(source)?;
    let (metadata, name) = (file.metadata().file_metadata(), &source.name);
    let (columns, unread): (Vec<_>, Vec<_>) =
        metadata.schema().get_fields().iter().cloned().partition(|column| wanted.is_used(column.name()));
    let with_unread = |read: Vec<(String, Field)>| {
        let read = read.into_iter().map(|(name, field)| (name.into(), converted(&field)));
        Fields(read.chain(unread.iter().map(|column| (column.name().into(), Value::from(())))).collect())
    };
    let record = |row, read| Record {
        container: Container::Parquet,
        position: Position { line: None, row: Some(row) },
        fields: Ok(with_unread(read)),
    };
    if columns.is_empty() {
        return visit(record(1, Vec::new()), 1.0);
    }
    let projection = checked(name, || Type::group_type_builder(metadata.schema().name()).with_fields(columns).build())?;
    let mut rows = checked(name, || file.get_row_iter(Some(projection)))?.with_batch_size(BATCH);
    for number in 1.. {
        let Some(row) = checked(name, || rows.next().transpose())? else { break };
        visit(record(number, Row::into_columns(row)), number as f64 / metadata.num_rows().max(1) as f64)?;
    }
    Ok(())
}

fn open(source: &Source) -> Result<Box<dyn FileReader>> {
    let (name, consumed) = (&source.name, Cell::new(0));
    if let Storage::File(path) = &source.storage {
        let (file, mut start) = (std::fs::File::open(path).or_cannot("read", path)?, [0; 4]);
        (&file).read_exact(&mut start).or_cannot("read", path)?;
        if start == *b"PAR1" {
            return Ok(Box::new(checked(name, || SerializedFileReader::new(file))?));
        }
    }
    let mut bytes = Vec::new();
    let unpacked = source.storage.open(&consumed);
    unpacked
        .and_then(|file| file.take(MAX_UNPACKED_BYTES + 1).read_to_end(&mut bytes))
        .or_cannot("read", Path::new(name))?;
    ensure!(
        bytes.len() as u64 <= MAX_UNPACKED_BYTES,
        Input,
        "{name} is too large to read in memory; unpack it to a file"
    );
    Ok(Box::new(checked(name, || SerializedFileReader::new(bytes::Bytes::from(bytes)))?))
}

/// The crate panics on some damaged files instead of returning an error.
fn checked<T>(name: &str, work: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let result = unless_it_panics(work).ok_or_else(|| "it cannot be decoded".to_owned());
    result.and_then(|result| result.map_err(|cause| cause.to_string())).map_err(|cause| {
        let cause = crate::progress::printable(&cause[..cause.floor_char_boundary(200)]);
        error!(Input, "{name} is damaged, or is a kind of Parquet that is not supported ({cause})")
    })
}

fn converted(field: &Field) -> Value {
    match field {
        Field::Null => Value::from(()),
        Field::Bool(truth) => Value::from(*truth),
        Field::Str(text) => Value::from(text.as_str()),
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| Value::from_bytes(bytes.data().to_vec()), Value::from),
        Field::ListInternal(list) => list.elements().iter().map(converted).collect(),
        Field::MapInternal(map) => {
            map.entries().iter().map(|(name, value)| (converted(name), converted(value))).collect()
        }
        // Every struct of a column has every field that any has, so a null one was not there.
        Field::Group(row) => {
            let present = row.get_column_iter().filter(|(_, value)| **value != Field::Null);
            present.map(|(name, value)| (name.as_str(), converted(value))).collect()
        }
        // Numbers print as JSON has them, and dates as text.
        other => super::parse_json(&other.to_string()).unwrap_or_else(|| other.to_string().into()),
    }
}
