//! The first reading of each event, ahead of the load: it goes to the sequencer, and a schema
//! change goes to the versioned catalog too, committed or not.

use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, Result};
use txferry_pgschema::Change;

use crate::catalog::{Catalog, HistoricSnapshot};
use crate::payload::Payload;
use crate::sequencer::Sequencer;
use crate::setup::Setup;
use crate::shape::Shape;

/// Takes the log's next event.
#[inline]
pub fn read_event(
    sequencer: &mut Sequencer,
    catalog: &Catalog<Shape>,
    setup: &Setup,
    event: &Event,
) -> Result<()> {
    let id = sequencer.next_id();
    sequencer.accept(event)?;
    match event.kind {
        Kind::Alter | Kind::Drop | Kind::Truncate | Kind::Append => {
            read_object_event(sequencer, catalog, setup, id, event)
        }
        _ => Ok(()),
    }
}

fn read_object_event(
    sequencer: &mut Sequencer,
    catalog: &Catalog<Shape>,
    setup: &Setup,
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

    let txn = txn.catalog_txn();
    let old = catalog.lookup(HistoricSnapshot::committed(Some(txn), id), event.object)?;
    let new = match (*change, &old) {
        (Change::Put { record, .. }, Some(old)) => Shape::of(record.merged(&old.record), setup),
        (Change::Put { record, .. }, None) => Shape::of(record, setup),
        (Change::Drop { .. }, _) => None,
    };
    // Only a change of layout makes a version. Such a change takes an exclusive lock on the source,
    // so a table has one writer at a time.
    let is_same = match (&old, &new) {
        (Some(old), Some(new)) => old.has_same_layout(new),
        (old, new) => old.is_none() && new.is_none(),
    };
    if !is_same {
        catalog.write(txn, id, event.object, new);
    }
    Ok(())
}
