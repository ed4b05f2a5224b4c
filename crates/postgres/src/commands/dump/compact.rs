//! Puts events through the nullifier on their way into an increment. It does no I/O.
//!
//! Transactions that follow one another and change only rows become one, which holds their net
//! effect. All else passes as it is. Published increments are never merged: a target may stand
//! between any two, and a net effect is right only for the state that it starts from.

use std::collections::BTreeMap;

use foldhash::HashMap;
use txferry_core::event::{self, Block, Event, Kind};
use txferry_core::{EventId, ObjectId, Position, Result, SourceTxnId};
use txferry_stream::netting::rows::NetRows;
use txferry_stream::payload::{self, Description, Payload, Time};
use txferry_stream::row::RowChange;

/// The bound on a transaction that can be merged, and on what is merged so far.
const MAX_BYTES: usize = 64 << 20;
const BLOCK_BYTES: usize = 256 << 10;

/// Takes each finished block.
pub type Output<'a> = &'a dyn Fn(&Block) -> Result<()>;

#[derive(Default)]
pub struct Compactor {
    /// A transaction that can be merged if its commit follows, and its events so far.
    candidate: Option<(SourceTxnId, Block)>,
    merged: Option<Merged>,
    tables: HashMap<ObjectId, Description>,
    block: Block,
}

/// It takes the id, the position and the time of its last transaction.
#[derive(Default)]
struct Merged {
    txn: SourceTxnId,
    end: (Position, Time),
    /// Descriptions and truncates, which go before all rows.
    head: Block,
    rows: BTreeMap<ObjectId, NetRows>,
    bytes: usize,
}

impl Compactor {
    pub fn accept(&mut self, block: &Block, output: Output) -> Result<()> {
        event::events(block.bytes()).try_for_each(|event| self.accept_event(event?, output))
    }

    pub fn finish(mut self, output: Output) -> Result<()> {
        self.release(output)?;
        output(&self.block)
    }

    fn accept_event(&mut self, event: Event, output: Output) -> Result<()> {
        let can_merge = self.can_merge(&event)?;
        match (&mut self.candidate, &mut self.merged, event.kind) {
            (Some((txn, events)), ..)
                if *txn == event.txn && can_merge && events.bytes().len() < MAX_BYTES =>
            {
                events.push(event)
            }
            (Some((txn, _)), _, Kind::CommitTxn) if *txn == event.txn => {
                self.merge(&event, output)?
            }
            (None, Some(merged), Kind::Progress) => merged.end = (event.position, Time::of(&event)),
            (candidate, _, Kind::OpenTxn) if event.txn != SourceTxnId(0) => {
                if candidate.is_some() {
                    self.release(output)?;
                }
                self.candidate
                    .insert((event.txn, Block::default()))
                    .1
                    .push(event);
            }
            _ => {
                self.release(output)?;
                self.write(event, output)?;
            }
        }
        // A new layout comes only after the rows of the old one have been written.
        if event.kind == Kind::Control
            && let Some(Payload::Describe(description)) = Payload::of(&event)?
        {
            self.tables.insert(event.object, description);
        }
        // An extension's script may have changed the layout of a table that it wrote, and is passed
        // over.
        if event.kind == Kind::Append {
            self.tables.remove(&event.object);
        }
        Ok(())
    }

    fn can_merge(&self, event: &Event) -> Result<bool> {
        let known = self.tables.get(&event.object);
        Ok(match event.kind {
            Kind::Truncate => true,
            Kind::Control => {
                matches!(Payload::of(event)?, Some(Payload::Describe(new)) if known.is_none_or(|old| *old == new))
            }
            // A row is written out as a delete and an insert, which takes all its values.
            kind if kind.is_row() => {
                let change = RowChange::decode(kind, event.payload)?;
                !change.partial && known.is_some_and(|table| table.columns.len() == change.width)
            }
            _ => false,
        })
    }

    fn merge(&mut self, commit: &Event, output: Output) -> Result<()> {
        let (txn, events) = self.candidate.take().unwrap_or_default();
        let merged = self.merged.get_or_insert_default();
        (merged.txn, merged.end) = (txn, (commit.position, Time::of(commit)));
        for event in event::events(events.bytes()).skip(1) {
            let event = event?;
            if event.kind == Kind::Truncate {
                merged.rows.remove(&event.object);
            }
            match self
                .tables
                .get(&event.object)
                .filter(|_| event.kind.is_row())
            {
                Some(table) => {
                    let rows = merged
                        .rows
                        .entry(event.object)
                        .or_insert_with(|| NetRows::new(table.key.clone()));
                    let before = rows.bytes();
                    rows.add(
                        EventId(0),
                        &RowChange::decode(event.kind, event.payload)?,
                        |_, _, _| {},
                    )?;
                    merged.bytes += rows.bytes() - before;
                }
                None => merged.head.push(event),
            }
        }
        if merged.bytes + merged.head.bytes().len() >= MAX_BYTES {
            self.release(output)
        } else {
            Ok(())
        }
    }

    /// Writes out all that is held back.
    fn release(&mut self, output: Output) -> Result<()> {
        if let Some(merged) = self.merged.take() {
            self.write_merged(&merged, output)?;
        }
        let Some((_, events)) = self.candidate.take() else {
            return Ok(());
        };
        event::events(events.bytes()).try_for_each(|event| self.write(event?, output))
    }

    /// Net updates can collide on a unique index in any order. With all deletes before all inserts,
    /// nothing can.
    fn write_merged(&mut self, merged: &Merged, output: Output) -> Result<()> {
        let (new, mut payload) = (|kind| Event::new(kind, merged.txn), Vec::new());
        self.write(new(Kind::OpenTxn), output)?;
        for event in event::events(merged.head.bytes()) {
            let Event {
                kind,
                object,
                payload,
                ..
            } = event?;
            self.write(
                Event {
                    object,
                    payload,
                    ..new(kind)
                },
                output,
            )?;
        }
        for (&object, rows) in &merged.rows {
            let Some((width, key)) = self
                .tables
                .get(&object)
                .map(|it| (it.columns.len(), it.key.clone()))
            else {
                continue;
            };
            for old in rows.changes().filter_map(|change| change.key) {
                old.encode_delete(&key, width, &mut payload);
                self.write(
                    Event {
                        object,
                        payload: &payload,
                        ..new(Kind::Delete)
                    },
                    output,
                )?;
            }
            for row in rows.changes().filter_map(|change| change.row) {
                row.encode_insert(width, &mut payload);
                self.write(
                    Event {
                        object,
                        payload: &payload,
                        ..new(Kind::Insert)
                    },
                    output,
                )?;
            }
        }
        let (position, time) = merged.end;
        self.write(
            Event {
                position,
                payload: &time.0.to_be_bytes(),
                ..new(Kind::CommitTxn)
            },
            output,
        )
    }

    fn write(&mut self, event: Event, output: Output) -> Result<()> {
        if self.block.bytes().len() >= BLOCK_BYTES && !payload::continues_command(&event) {
            output(&self.block)?;
            self.block.clear();
        }
        self.block.push(event);
        Ok(())
    }
}
