//! Applies a batch to the simulated database through both nullifiers, with each row's shape from
//! the catalog.

use std::collections::BTreeMap;

use txferry_core::event::{Event, Kind};
use txferry_core::nullify::objects::{self, Op, Task};
use txferry_core::{EventId, ObjectId, Position, SourceTxnId};
use txferry_log::Log;
use txferry_stream::catalog::{Catalog, HistoricSnapshot};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::row::RowChange;
use txferry_stream::sequencer::EventRun;

use crate::Planted;
use crate::data::{self, Broken, Change, Database};

/// An event that has been read back from the log.
pub struct Logged<'a> {
    pub id: EventId,
    pub part: &'a EventRun,
    pub kind: Kind,
    pub position: Position,
    pub table: ObjectId,
    pub change: Option<Change>,
}

pub fn read<'a>(log: &Log, parts: &'a [EventRun]) -> Result<Vec<Logged<'a>>, Broken> {
    let one = |part: &'a EventRun, id| {
        let frame = log
            .frame(id)
            .ok()
            .flatten()
            .ok_or_else(|| format!("event {id} is missing from the log"))?;
        let (_, event) = frame
            .events()
            .flatten()
            .find(|(other, _)| *other == id)
            .ok_or("a frame is damaged")?;
        Ok(Logged {
            id,
            part,
            kind: event.kind,
            position: event.position,
            table: event.object,
            change: Change::decode(&event),
        })
    };
    parts
        .iter()
        .flat_map(|part| part.ids.clone().map(move |id| (part, id)))
        .map(|(part, id)| one(part, EventId(id)))
        .collect()
}

fn task(table: ObjectId, change: Change, planted: Option<Planted>) -> Task {
    let view = ObjectId(table.0 | 1 << 32);
    match change {
        Change::Create => Task::new(Op::Create, table),
        Change::Alter { .. } => Task::new(Op::Alter { merges: true }, table),
        Change::Drop => Task::new(Op::Drop, table),
        Change::Truncate => Task::new(Op::Truncate, table),
        Change::Row { .. } => Task::new(Op::Write, table),
        Change::Refresh if planted == Some(Planted::BarrierIgnored) => Task {
            needs: vec![table],
            ..Task::new(Op::Append, view)
        },
        Change::Refresh => Task {
            reads: vec![table],
            ..Task::new(Op::Append, view)
        },
    }
}

/// Returns how many events were nullified.
pub fn apply(
    state: &mut Database,
    events: &[Logged],
    catalog: &Catalog<u8>,
    planted: Option<Planted>,
) -> Result<u64, Broken> {
    let changes: Vec<_> = events
        .iter()
        .filter_map(|event| Some((event, event.change?)))
        .collect();
    let tasks: Vec<_> = changes
        .iter()
        .map(|(event, change)| task(event.table, *change, planted))
        .collect();
    let (mut nets, mut nullified) = (BTreeMap::<ObjectId, NetRows>::new(), 0);
    for ((event, change), removal) in changes.into_iter().zip(objects::nullify(&tasks)) {
        match change {
            _ if removal.is_some() => nullified += 1,
            Change::Row { shape, .. } => {
                let found = catalog.lookup(
                    HistoricSnapshot::committed(event.part.writer.as_ref(), event.id),
                    event.table,
                );
                if found.ok().flatten().as_deref() != Some(&shape) {
                    return Err(format!(
                        "the catalog gave the wrong shape for event {}",
                        event.id
                    ));
                }
                let (kind, payload) = change.encode();
                let net = nets
                    .entry(event.table)
                    .or_insert_with(|| NetRows::new(vec![0]));
                let added = RowChange::decode(kind, &payload)
                    .and_then(|row| net.add(event.id, &row, |_, _, _| nullified += 1));
                added.map_err(|error| error.to_string())?;
            }
            _ => {
                flush(state, &mut nets)?;
                // An alter that a create was merged into makes the table.
                if matches!(change, Change::Alter { .. }) {
                    state.tables.entry(event.table.0).or_default();
                }
                state.apply(event.table.0, change)?;
            }
        }
    }
    flush(state, &mut nets).map(|()| nullified)
}

fn flush(state: &mut Database, nets: &mut BTreeMap<ObjectId, NetRows>) -> Result<(), Broken> {
    for (table, net) in std::mem::take(nets) {
        let shape = state.tables.get(&table.0).map_or(0, |table| table.shape);
        for key in net.changes().filter_map(|change| change.key) {
            state.apply(
                table.0,
                Change::Row {
                    shape,
                    old: Some(data::cells(key)[0]),
                    new: None,
                },
            )?;
        }
        for row in net
            .changes()
            .filter_map(|change| change.row)
            .map(data::cells)
        {
            state.apply(
                table.0,
                Change::Row {
                    shape: row[2],
                    old: None,
                    new: Some((row[0], row[1])),
                },
            )?;
        }
    }
    Ok(())
}

/// What a reader writes to the catalog for an event: a shape, or with `None` a drop.
pub fn definition(event: &Event) -> Option<Option<u8>> {
    let is_definition = matches!(event.kind, Kind::Create | Kind::Alter | Kind::Drop)
        && event.txn != SourceTxnId(0);
    is_definition.then(|| event.payload.first().copied())
}
