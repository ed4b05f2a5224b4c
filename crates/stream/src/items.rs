//! Reads a batch back from the log, with the events that belong together gathered into one item.

use txferry_core::event::{Event, Kind};
use txferry_core::{EventId, ObjectId, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::Change;

use crate::batch::EventRun;
use crate::catalog::{CatalogTxn, HistoricSnapshot, TxnState};
use crate::cursor::{Cursor, Flow, GO_ON};
use crate::payload::{self, Payload};

pub enum Item<'a> {
    Row(Event<'a>),
    Command(Command),
    /// Tables that are truncated together, each with its event.
    Truncate(Vec<(EventId, ObjectId)>),
    /// Any payload but a command's.
    Payload(ObjectId, Payload<'a>),
    /// An event that opens or ends a transaction, or `Progress`.
    Boundary(Event<'a>),
}

/// What one DDL command did.
#[derive(Default)]
pub struct Command {
    /// Set if this is the start of a table sync, which holds every record of the source.
    pub sync_scope: Option<Scope>,
    /// The event of each change.
    pub ids: Vec<EventId>,
    pub changes: Vec<Change>,
}

/// An item's last event, and its transaction if the catalog knows that.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub id: EventId,
    pub txn: Option<&'a CatalogTxn>,
}

impl<'a> Place<'a> {
    /// The view of the catalog from here.
    pub fn snapshot(self, state: TxnState) -> HistoricSnapshot<'a> {
        match (self.txn, state) {
            (Some(txn), TxnState::Uncommitted) => HistoricSnapshot::uncommitted(txn, self.id),
            (txn, _) => HistoricSnapshot::committed(txn, self.id),
        }
    }
}

/// Hands over each item of these events. `each` may break at an item that is one event.
pub fn walk(log: &Log, runs: &[EventRun], mut each: impl FnMut(Place, Item) -> Flow) -> Result<()> {
    let mut cursor = Cursor::new(log);
    for run in runs {
        let place = |id| Place {
            id: EventId(id),
            txn: run.txn.as_ref(),
        };
        let mut gathered: Option<Item<'static>> = None;
        let flow = cursor.read(run.ids.clone(), |id, event| {
            if let Some(whole) = gathered.take_if(|item| !continues(item, &event)) {
                let _goes_on = each(place(id.0 - 1), whole)?;
            }
            if event.kind.is_row() {
                return each(place(id.0), Item::Row(event));
            }
            match gather(&mut gathered, id, event)? {
                Some(item) => each(place(id.0), item),
                None => GO_ON,
            }
        })?;
        if let Some(whole) = gathered {
            let _goes_on = each(place(run.ids.end - 1), whole)?;
        }
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

/// Whether an event belongs to the item that is being gathered.
#[inline]
fn continues(gathered: &Item, event: &Event) -> bool {
    match gathered {
        Item::Command(_) => payload::continues_command(event),
        _ => event.kind == Kind::Truncate,
    }
}

/// Adds an event to the item that is being gathered, or returns it as an item of its own.
#[inline]
fn gather<'a>(
    gathered: &mut Option<Item<'static>>,
    id: EventId,
    event: Event<'a>,
) -> Result<Option<Item<'a>>> {
    match (Payload::of(&event)?, gathered.as_mut()) {
        (Some(Payload::SyncSchema(scope)), _) => {
            *gathered = Some(Item::Command(Command {
                sync_scope: Some(scope),
                ..Command::default()
            }));
        }
        (Some(Payload::Change { change, .. }), Some(Item::Command(command))) => {
            command.ids.push(id);
            command.changes.push(*change);
        }
        (Some(Payload::Change { change, .. }), _) => {
            *gathered = Some(Item::Command(Command {
                sync_scope: None,
                ids: vec![id],
                changes: vec![*change],
            }));
        }
        (Some(payload), _) => return Ok(Some(Item::Payload(event.object, payload))),
        (None, Some(Item::Truncate(tables))) => tables.push((id, event.object)),
        (None, _) if event.kind == Kind::Truncate => {
            *gathered = Some(Item::Truncate(vec![(id, event.object)]))
        }
        (None, _) => return Ok(Some(Item::Boundary(event))),
    }
    Ok(None)
}
