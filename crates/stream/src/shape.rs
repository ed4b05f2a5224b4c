//! What the versioned catalog holds for a table, and the reader that puts it there.

use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, ObjectId, Result};
use txferry_pgschema::{Change, Column, Generated, Record, Schema};

use crate::catalog::{Catalog, HistoricSnapshot};
use crate::payload::Payload;
use crate::sequencer::Sequencer;

/// How a table's rows are laid out in events.
#[derive(Debug)]
pub struct Shape {
    /// One for each cell of a row.
    pub columns: Vec<Column>,
    /// The cells that name a row, in rising order. Empty if nothing does.
    pub key: Vec<usize>,
    record: Record,
}

impl Shape {
    fn of(record: Record, generated_columns: bool) -> Option<Self> {
        let table = record.table()?;
        let is_sent = |column: &Column| match column.generated {
            Generated::No => true,
            Generated::Stored => generated_columns,
            Generated::Virtual => false,
        };
        let columns: Vec<_> = table.columns.into_iter().filter(is_sent).collect();
        let key = (0..columns.len())
            .filter(|cell| table.key.contains(&columns[*cell].attnum))
            .collect();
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

    pub fn is_binary(&self) -> bool {
        self.columns.iter().all(|column| column.binary)
    }
}

pub fn catalog_of(schema: &Schema, generated_columns: bool) -> Catalog<Shape> {
    let shape = |id| Some((id, Shape::of(schema.get(id)?.clone(), generated_columns)?));
    Catalog::new(schema.tables().filter_map(shape))
}

/// Gives the log's next event to the sequencer, and a schema change to the catalog too, committed
/// or not.
#[inline]
pub fn read_event(
    sequencer: &mut Sequencer,
    catalog: &Catalog<Shape>,
    generated_columns: bool,
    event: &Event,
) -> Result<()> {
    let id = sequencer.next_id();
    sequencer.accept(event)?;
    match event.kind {
        Kind::Alter | Kind::Drop | Kind::Truncate | Kind::Append => {
            read_object_event(sequencer, catalog, generated_columns, id, event)
        }
        _ => Ok(()),
    }
}

fn read_object_event(
    sequencer: &mut Sequencer,
    catalog: &Catalog<Shape>,
    generated_columns: bool,
    id: EventId,
    event: &Event,
) -> Result<()> {
    let Some(txn) = sequencer.txn(event.txn) else {
        return Ok(());
    };
    let payload = Payload::of(event)?;
    if !matches!(payload, Some(Payload::Sequence(_))) {
        txn.count_object_event();
    }
    let Some(Payload::Change { change, .. }) = payload else {
        return Ok(());
    };
    if change.ends_batch() {
        txn.end_batch();
    }
    let (object, writer): (ObjectId, _) = (event.object, txn.writer());
    let old = catalog.lookup(HistoricSnapshot::committed(Some(writer), id), object)?;
    let new = match *change {
        Change::Put { record, .. } => {
            let merged = old.as_ref().map(|old| record.merged(&old.record));
            Shape::of(merged.unwrap_or(record), generated_columns)
        }
        Change::Drop { .. } => None,
    };
    // Only a change of layout is a version. That takes an exclusive lock on the source, so it has
    // one writer at a time.
    if old.as_ref().map(|old| (&old.columns, &old.key))
        != new.as_ref().map(|new| (&new.columns, &new.key))
    {
        catalog.write(writer, id, object, new);
    }
    Ok(())
}
