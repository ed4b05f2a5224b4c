//! Reads the rows of an ORC file as text, with the ids that a transactional table gives them.

use std::fmt::Write;
use std::fs::File;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Fields, Int64Type, Schema};
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use orc_rust::ArrowReaderBuilder;
use txferry_core::{Error, Result};
use txferry_job::panics;

/// The columns of a transactional table's file. The last holds the table's own.
const ACID_COLUMNS: [&str; 6] = [
    "operation",
    "originalTransaction",
    "bucket",
    "rowId",
    "currentTransaction",
    "row",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId {
    pub write: i64,
    pub bucket: i64,
    pub number: i64,
}

/// Takes a row's id, if the file has ids, and its values.
type TakeRow<'a> = &'a mut dyn FnMut(Option<RowId>, &str);

/// A row's text leaves its nulls out, so that a column which was added later makes no difference.
pub fn read(file: File, each: TakeRow<'_>) -> Result<()> {
    match panics::contain(|| read_batches(file, each)) {
        Some(outcome) => {
            outcome.map_err(|error| Error::failed(format!("it cannot be read as ORC: {error}")))
        }
        None => Err(Error::failed("it is damaged")),
    }
}

fn read_batches(file: File, each: TakeRow<'_>) -> Result<(), ArrowError> {
    let builder = ArrowReaderBuilder::try_new(file)?;
    let fields = with_wide_timestamps(builder.schema().fields());
    let has_ids = fields.iter().map(|field| field.name()).eq(ACID_COLUMNS);
    for batch in builder.with_schema(Arc::new(Schema::new(fields))).build() {
        let batch = batch?;
        match batch
            .columns()
            .last()
            .and_then(|row| row.as_struct_opt())
            .filter(|_| has_ids)
        {
            Some(row) => hand_over(row.columns(), batch.num_rows(), &ids_in(&batch)?, each)?,
            None => hand_over(batch.columns(), batch.num_rows(), &[], each)?,
        }
    }
    Ok(())
}

fn ids_in(batch: &RecordBatch) -> Result<Vec<RowId>, ArrowError> {
    let numbers = |index| {
        let column = cast(batch.column(index), &DataType::Int64)?;
        Ok::<_, ArrowError>(column.as_primitive::<Int64Type>().values().clone())
    };
    let (writes, buckets, numbers) = (numbers(1)?, numbers(2)?, numbers(3)?);
    let id = |row: usize| RowId {
        write: writes[row],
        bucket: buckets[row],
        number: numbers[row],
    };
    Ok((0..batch.num_rows()).map(id).collect())
}

fn hand_over(
    columns: &[ArrayRef],
    rows: usize,
    ids: &[RowId],
    each: TakeRow<'_>,
) -> Result<(), ArrowError> {
    let options = FormatOptions::new().with_null("\0");
    let formatters = columns
        .iter()
        .map(|column| ArrayFormatter::try_new(column, &options));
    let formatters = formatters.collect::<Result<Vec<_>, _>>()?;
    let mut text = String::new();
    for row in 0..rows {
        text.clear();
        for (index, formatter) in formatters.iter().enumerate() {
            if columns[index].is_valid(row) {
                let _ = write!(text, "\u{1}{index}=");
                formatter.value(row).write(&mut text)?;
            }
        }
        each(ids.get(row).copied(), &text);
    }
    Ok(())
}

/// Arrow's timestamps in nanoseconds end in the year 2262, so they are read as decimals.
fn with_wide_timestamps(fields: &Fields) -> Fields {
    fields.iter().map(widen).collect()
}

fn widen(field: &FieldRef) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Timestamp(..) => DataType::Decimal128(38, 9),
        DataType::Struct(fields) => DataType::Struct(with_wide_timestamps(fields)),
        DataType::List(item) => DataType::List(widen(item)),
        DataType::Map(entry, is_sorted) => DataType::Map(widen(entry), *is_sorted),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(kind))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_damaged_file_is_an_error() {
        for bytes in [&b"O"[..], b"ORC\xff", b"ORC\x08\xff\xff\x03\x04"] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            assert!(read(file, &mut |_, _| {}).is_err());
        }
    }
}
