//! Nets events on their way into an increment of a dump, for `dump --compact`.
//!
//! Transactions that follow one another and change only rows become one, which holds their net
//! effect. All else passes as it is. Published increments are never merged: a target may stand
//! between any two, and a net effect is right only for the state that it starts from.

use foldhash::HashMap;
use txferry_core::event::{self, Block, Event, Kind};
use txferry_core::nullify::Rule;
use txferry_core::{EventId, ObjectId, Position, Result, SourceTxnId};

use crate::netting::rows::NetRows;
use crate::netting::{Netter, Order, Output};
use crate::payload::{self, Description, OWN_TXN, Payload, Time};
use crate::row::{Format, RowChange};

/// The bound on a transaction that can be merged, and on what is merged so far.
const MAX_BYTES: usize = 64 << 20;
const BLOCK_BYTES: usize = 256 << 10;

/// Takes each finished block.
pub type TakeBlock<'a> = &'a dyn Fn(&Block) -> Result<()>;

#[derive(Default)]
pub struct Compactor {
    candidate: Option<Candidate>,
    merged: Option<Merged>,
    /// The source's last description of each table.
    tables: HashMap<ObjectId, Description>,
    /// The events that are on their way out.
    block: Block,
}

/// A transaction that can be merged if its commit follows.
#[derive(Default)]
struct Candidate {
    txn: SourceTxnId,
    events: Block,
}

/// Several transactions as one, which takes the id, the position and the time of the last.
#[derive(Default)]
struct Merged {
    txn: SourceTxnId,
    position: Position,
    time: Time,
    /// Descriptions and truncates, which go before the rows that the netter holds.
    head: Block,
    netter: Netter<Layout>,
}

/// What it takes to write a table's net changes as events.
struct Layout {
    table: ObjectId,
    width: usize,
    key: Vec<usize>,
}

/// Turns net changes into events.
struct AsEvents<F>(F);

impl<F: FnMut(Event) -> Result<()>> Output<Layout> for AsEvents<F> {
    fn removed(&mut self, _: Rule, _: EventId, _: EventId) {}

    /// Net updates can collide on a unique index in any order. With all deletes before all inserts,
    /// nothing can.
    fn write(&mut self, layout: &Layout, _: Format, rows: &NetRows) -> Result<()> {
        let event = |kind| Event {
            object: layout.table,
            ..Event::new(kind, OWN_TXN)
        };
        let mut payload = Vec::new();
        for old in rows.changes().filter_map(|change| change.key) {
            old.encode_delete(&layout.key, layout.width, &mut payload);
            self.0(Event {
                payload: &payload,
                ..event(Kind::Delete)
            })?;
        }
        for row in rows.changes().filter_map(|change| change.row) {
            row.encode_insert(layout.width, &mut payload);
            self.0(Event {
                payload: &payload,
                ..event(Kind::Insert)
            })?;
        }
        Ok(())
    }
}

impl Merged {
    fn add_row(&mut self, event: &Event, description: &Description) -> Result<()> {
        let table = event.object;
        if self.netter.table(table).is_none() {
            let layout = Layout {
                table,
                width: description.columns.len(),
                key: description.key.clone(),
            };
            self.netter
                .open(table, description.key.clone(), Order::Netted, layout);
        }
        let change = RowChange::decode(event.kind, event.payload)?;
        let mut to_head = AsEvents(|event: Event| {
            self.head.push(event);
            Ok(())
        });
        self.netter.add(table, EventId(0), &change, &mut to_head)
    }
}

impl Compactor {
    pub fn accept(&mut self, block: &Block, output: TakeBlock) -> Result<()> {
        for event in event::events(block.bytes()) {
            let event = event?;
            self.route(event, output)?;
            // A new layout comes only after the rows of the old one have been written.
            self.learn_layout(&event)?;
        }
        Ok(())
    }

    pub fn finish(mut self, output: TakeBlock) -> Result<()> {
        self.release(output)?;
        output(&self.block)
    }

    /// Holds an event back, or writes it after all that was held back.
    fn route(&mut self, event: Event, output: TakeBlock) -> Result<()> {
        let can_merge = self.can_merge(&event)?;
        if let Some(candidate) = &mut self.candidate
            && candidate.txn == event.txn
        {
            if can_merge && candidate.events.bytes().len() < MAX_BYTES {
                candidate.events.push(event);
                return Ok(());
            }
            if event.kind == Kind::CommitTxn {
                return self.merge(&event, output);
            }
        }
        if event.kind == Kind::Progress
            && self.candidate.is_none()
            && let Some(merged) = &mut self.merged
        {
            merged.position = event.position;
            merged.time = merged.time.max(Time::of(&event));
            return Ok(());
        }
        if event.kind == Kind::OpenTxn && event.txn != OWN_TXN {
            if self.candidate.is_some() {
                self.release(output)?;
            }
            let mut events = Block::default();
            events.push(event);
            self.candidate = Some(Candidate {
                txn: event.txn,
                events,
            });
            return Ok(());
        }
        self.release(output)?;
        self.write(event, output)
    }

    fn learn_layout(&mut self, event: &Event) -> Result<()> {
        match event.kind {
            Kind::Control => {
                if let Some(Payload::Describe(description)) = Payload::of(event)? {
                    self.tables.insert(event.object, description);
                }
            }
            // An extension's script may have changed the layout of a table that it wrote, and is
            // passed over.
            Kind::Append => {
                self.tables.remove(&event.object);
            }
            _ => {}
        }
        Ok(())
    }

    fn can_merge(&self, event: &Event) -> Result<bool> {
        let known = self.tables.get(&event.object);
        Ok(match event.kind {
            Kind::Truncate => true,
            Kind::Control => match Payload::of(event)? {
                Some(Payload::Describe(new)) => known.is_none_or(|old| *old == new),
                _ => false,
            },
            // A row is written out as a delete and an insert, which takes all its values.
            kind if kind.is_row() => {
                let change = RowChange::decode(kind, event.payload)?;
                !change.partial && known.is_some_and(|table| table.columns.len() == change.width)
            }
            _ => false,
        })
    }

    /// Adds the candidate, which has committed, to what is merged.
    fn merge(&mut self, commit: &Event, output: TakeBlock) -> Result<()> {
        let candidate = self.candidate.take().unwrap_or_default();
        let merged = self.merged.get_or_insert_default();
        merged.txn = candidate.txn;
        merged.position = commit.position;
        merged.time = Time::of(commit);
        // The first event is the open.
        for event in event::events(candidate.events.bytes()).skip(1) {
            let event = event?;
            if event.kind == Kind::Truncate {
                merged.netter.discard(event.object);
            }
            match self.tables.get(&event.object) {
                Some(description) if event.kind.is_row() => merged.add_row(&event, description)?,
                _ => merged.head.push(event),
            }
        }
        if merged.netter.bytes() + merged.head.bytes().len() >= MAX_BYTES {
            self.release(output)?;
        }
        Ok(())
    }

    /// Writes out all that is held back.
    fn release(&mut self, output: TakeBlock) -> Result<()> {
        if let Some(merged) = self.merged.take() {
            self.write_merged(merged, output)?;
        }
        if let Some(candidate) = self.candidate.take() {
            for event in event::events(candidate.events.bytes()) {
                self.write(event?, output)?;
            }
        }
        Ok(())
    }

    fn write_merged(&mut self, merged: Merged, output: TakeBlock) -> Result<()> {
        let Merged {
            txn,
            position,
            time,
            head,
            mut netter,
        } = merged;
        let mut write = |event: Event| {
            self.write(
                Event {
                    txn,
                    subtxn: SourceTxnId(0),
                    ..event
                },
                output,
            )
        };
        write(Event::new(Kind::OpenTxn, txn))?;
        for event in event::events(head.bytes()) {
            write(event?)?;
        }
        netter.flush(&mut AsEvents(&mut write))?;
        write(Event {
            position,
            payload: &time.0.to_be_bytes(),
            ..Event::new(Kind::CommitTxn, txn)
        })
    }

    fn write(&mut self, event: Event, output: TakeBlock) -> Result<()> {
        if self.block.bytes().len() >= BLOCK_BYTES && !payload::continues_command(&event) {
            output(&self.block)?;
            self.block.clear();
        }
        self.block.push(event);
        Ok(())
    }
}
