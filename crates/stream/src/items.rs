//! Reads a batch back from the log, with the events that belong together gathered into one item.

use std::ops::{ControlFlow, Range};

use txferry_core::event::{Event, Frame, Kind};
use txferry_core::{Error, EventId, ObjectId, Result, Scope};
use txferry_log::Log;
use txferry_pgschema::Change;

use crate::catalog::{CatalogTxn, HistoricSnapshot};
use crate::payload::{self, Payload};
use crate::sequencer::EventRun;

pub enum Item<'a> {
    Row(Event<'a>),
    Command(Command),
    /// Tables that are truncated together.
    Truncate(Vec<(EventId, ObjectId)>),
    /// Any payload but a command's.
    Payload(ObjectId, Payload<'a>),
    /// An event that opens or ends a transaction, or `Progress`.
    Boundary(Event<'a>),
}

/// What one DDL command did.
#[derive(Default)]
pub struct Command {
    pub adopts: Option<Scope>,
    pub ids: Vec<EventId>,
    pub changes: Vec<Change>,
}

/// An item's last event, and its transaction if that wrote to the catalog.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub id: EventId,
    pub writer: Option<&'a CatalogTxn>,
}

impl<'a> Place<'a> {
    /// The view of the catalog from here.
    pub fn snapshot(self, uncommitted: bool) -> HistoricSnapshot<'a> {
        match self.writer {
            Some(writer) if uncommitted => HistoricSnapshot::uncommitted(writer, self.id),
            writer => HistoricSnapshot::committed(writer, self.id),
        }
    }
}

pub type Flow = Result<ControlFlow<()>>;
pub const GO_ON: Flow = Ok(ControlFlow::Continue(()));

pub fn walk(
    log: &Log,
    parts: &[EventRun],
    mut each: impl FnMut(Place, Item) -> Flow,
) -> Result<()> {
    let mut cursor = Cursor::new(log);
    for part in parts {
        let place = |id| Place {
            id: EventId(id),
            writer: part.writer.as_ref(),
        };
        let mut gathered: Option<Item<'static>> = None;
        let flow = cursor.read(part.ids.clone(), |id, event| {
            let continues = |item: &Item| match item {
                Item::Command(_) => payload::continues_command(&event),
                _ => event.kind == Kind::Truncate,
            };
            if let Some(whole) = gathered.take_if(|item| !continues(item)) {
                each(place(id.0 - 1), whole).map(drop)?;
            }
            if event.kind.is_row() {
                return each(place(id.0), Item::Row(event));
            }
            gather(&mut gathered, id, event)?.map_or(GO_ON, |item| each(place(id.0), item))
        })?;
        if let Some(whole) = gathered {
            each(place(part.ids.end - 1), whole).map(drop)?;
        }
        if flow.is_break() {
            break;
        }
    }
    Ok(())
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
                adopts: Some(scope),
                ..Command::default()
            }));
        }
        (Some(Payload::Change { change, .. }), Some(Item::Command(command))) => {
            command.ids.push(id);
            command.changes.push(*change);
        }
        (Some(Payload::Change { change, .. }), _) => {
            *gathered = Some(Item::Command(Command {
                adopts: None,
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

/// Reads ranges of events, going on within a frame from where the last range ended.
pub struct Cursor<'a> {
    log: &'a Log,
    /// A frame, with the id and the offset of an event in it.
    at: Option<(Frame, u64, usize)>,
}

impl<'a> Cursor<'a> {
    pub fn new(log: &'a Log) -> Self {
        Self { log, at: None }
    }

    #[inline]
    pub fn read(
        &mut self,
        mut ids: Range<u64>,
        mut each: impl FnMut(EventId, Event) -> Flow,
    ) -> Flow {
        while !ids.is_empty() {
            let (frame, mut id, offset) = match self.at.take() {
                Some((frame, id, offset)) if (id..frame.end().0).contains(&ids.start) => {
                    (frame, id, offset)
                }
                _ => {
                    let missing =
                        || Error::failed(format!("event {} is missing from the log", ids.start));
                    let frame = self.log.frame(EventId(ids.start))?.ok_or_else(missing)?;
                    let first = frame.first.0;
                    (frame, first, 0)
                }
            };
            let (mut rest, end) = (&frame.bytes[offset..], ids.end.min(frame.end().0));
            while id < end {
                let event = Event::decode(&mut rest)?;
                if id >= ids.start && each(EventId(id), event)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                id += 1;
            }
            let offset = frame.bytes.len() - rest.len();
            (ids.start, self.at) = (end, Some((frame, id, offset)));
        }
        GO_ON
    }
}
