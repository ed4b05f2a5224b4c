//! How a table's rows are laid out in events. The versioned catalog holds one shape for each
//! version of a table.

use txferry_core::Error;
use txferry_pgschema::{Column, Generated, Record, Schema};

use crate::catalog::Catalog;
use crate::payload::Description;
use crate::setup::Setup;

#[derive(Debug)]
pub struct Shape {
    /// One for each cell of a row.
    pub columns: Vec<Column>,
    /// The cells that name a row, in rising order. Empty if nothing does.
    pub key: Vec<usize>,
    /// The record that this was made from, which completes the next one.
    pub(crate) record: Record,
}

impl Shape {
    /// `None` if the record is not of a table.
    pub(crate) fn of(record: Record, setup: &Setup) -> Option<Self> {
        let table = record.table()?;
        let is_sent = |column: &Column| match column.generated {
            Generated::No => true,
            Generated::Stored => setup.installed.generated_columns,
            Generated::Virtual => false,
        };
        let columns: Vec<_> = table.columns.into_iter().filter(is_sent).collect();
        let is_in_key = |cell: &usize| table.key.contains(&columns[*cell].attnum);
        let key = (0..columns.len()).filter(is_in_key).collect();
        Some(Self {
            columns,
            key,
            record,
        })
    }

    /// The cells that a statement may write.
    pub fn writable(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns
            .iter()
            .enumerate()
            .filter(|(_, column)| column.generated == Generated::No)
    }

    /// Whether the binary form of each column means the same on another server.
    pub fn is_binary(&self) -> bool {
        self.columns.iter().all(|column| column.binary)
    }

    pub(crate) fn has_same_layout(&self, other: &Shape) -> bool {
        self.columns == other.columns && self.key == other.key && self.types().eq(other.types())
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = (u32, i32)> {
        let columns = self.columns.iter();
        columns.map(|column| self.record.column_type(column.attnum).unwrap_or_default())
    }

    /// Whether the source's rows have these columns. Two types may well read one another's bytes,
    /// so nothing else would notice a change of type.
    pub(crate) fn fits(&self, described: &Description) -> bool {
        let names = self.columns.iter().map(|column| &column.name);
        let mut types = self.types().zip(&described.types);
        names.eq(&described.columns) && types.all(|(known, sent)| known == *sent || known == (0, 0))
    }
}

/// The catalog of a target that holds this schema.
pub fn catalog_of(schema: &Schema, setup: &Setup) -> Catalog<Shape> {
    let shape = |id| Some((id, Shape::of(schema.get(id)?.clone(), setup)?));
    Catalog::new(schema.tables().filter_map(shape))
}

/// The error for rows that do not have the shape that the catalog says.
pub(crate) fn changed_unseen(table: &str) -> Error {
    Error::failed(format!(
        "the columns of {table} have changed on the source, and no event trigger told of that DDL"
    ))
    .with_note("the target is as it was before the first row of the new shape")
    .with_help(format!(
        "run `txferry resync {}`, which brings the schema across and makes the table equal again",
        txferry_job::as_argument(table)
    ))
}
