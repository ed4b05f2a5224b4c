//! Turns `pgoutput`'s messages into events. It does no I/O.
//!
//! Rows of the schema `txferry` are not data. Those of its table `notes` are control events. They
//! bring schema changes, and are the only proof that a logical message holds a rewritten table's
//! rows: any user may send a message, but none may write a control event.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use txferry_core::event::{Block, Event, Kind};
use txferry_core::{Error, ObjectId, Position, Result, Scope, SourceTxnId};
use txferry_pgschema::{Change, ControlEvent};

use crate::lineage::Landmark;
use crate::payload::{OWN_TXN, Payload, Time, Unsupported};
use crate::pgoutput::{self, Content, Message};
use crate::row::RowChange;
use crate::screen::Screen;

const OWN_SCHEMA: &str = "txferry";
const ROWS_PREFIX: &[u8] = b"txferry";

#[derive(Default)]
pub struct Translator {
    /// The events that are not in the log yet.
    pub block: Block,
    /// Everything that ended up to here has become events.
    pub position: Position,
    /// The events so far hold all that the source had committed at this time. The capture finds
    /// that out, and it is the time of the events that txferry adds.
    pub current_at: Time,
    /// The transactions that were streamed and have not been seen to end.
    pub unended: BTreeSet<SourceTxnId>,
    /// The transactions whose prepare has become events, and that have not been seen to end.
    pub prepared: BTreeSet<SourceTxnId>,
    /// A recent transaction id, which gives the others their epoch.
    pub recent_xid: u64,
    /// Whether some table has a column whose binary form would not cross servers.
    pub needs_text: bool,
    /// Set by each DDL command, for the capture to reset.
    pub schema_changed: bool,
    /// How many transactions have ended.
    pub commits: u64,
    /// The last end of a transaction that the source would send again.
    pub last_end: Landmark,
    /// That transaction.
    pub last_txn: SourceTxnId,
    /// Set if the scope leaves something out.
    pub screen: Option<Screen>,
    /// The replication's name.
    pub replication: String,
    /// If set, it gathers the objects that the source's triggers could not record.
    pub unrecorded: Option<BTreeSet<ObjectId>>,
    notes_table: Option<u32>,
    own_tables: HashSet<u32>,
    /// The prepared transactions that hold nothing. Some of them may have ended.
    empty_prepared: BTreeSet<SourceTxnId>,
    current: Option<Current>,
    /// The streams that are open on this connection, each as its last block has left it.
    streams: HashMap<SourceTxnId, Current>,
    /// The streams that the server still sends although their abort is logged.
    silenced: HashSet<SourceTxnId>,
}

/// The transaction whose changes are arriving.
#[derive(Clone, Copy, Default)]
struct Current {
    txn: SourceTxnId,
    streamed: bool,
    /// One that turns out to hold nothing is never opened.
    opened: bool,
    /// Whether the source has sent anything of it, even if that was passed over.
    has_content: bool,
    span: Option<Span>,
}

/// The messages between two control events. The span ends early if the subtransaction of the first
/// event aborts.
#[derive(Clone, Copy)]
struct Span {
    subxid: u32,
    content: SpanOf,
}

#[derive(Clone, Copy)]
enum SpanOf {
    /// All the rows of this table.
    Rows(u32),
    /// What an extension's script writes, which is passed over.
    Script,
}

#[derive(PartialEq, Eq)]
enum Changes {
    StartCommand,
    ContinueCommand,
}

impl Translator {
    pub fn new(notes_table: Option<u32>, position: Position) -> Self {
        Self {
            notes_table,
            position,
            ..Self::default()
        }
    }

    /// The source is about to send from `position` on, as to a new client.
    pub fn resume(&mut self) {
        self.current = None;
        self.streams.clear();
        self.silenced.clear();
        self.end(Kind::Resume, OWN_TXN, self.position, self.current_at);
    }

    pub fn is_between_transactions(&self) -> bool {
        self.current.is_none()
    }

    pub fn has_open_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Whether a new connection would have to log some open transaction again.
    pub fn has_logged_streams(&self) -> bool {
        self.streams.values().any(|stream| stream.opened)
    }

    /// Whether a message commits a prepared transaction whose changes have not been translated.
    #[inline]
    pub fn lacks_prepare_of(&self, bytes: &[u8]) -> bool {
        pgoutput::committed_prepare(bytes)
            .is_some_and(|xid| !self.prepared.contains(&self.widen(xid)))
    }

    /// Takes the source's next message.
    #[inline]
    pub fn accept(&mut self, bytes: &[u8]) -> Result<()> {
        match pgoutput::parse(
            bytes,
            self.current
                .as_ref()
                .is_some_and(|current| current.streamed),
        )? {
            Message::Within { subxid, content } => return self.content(subxid, content),
            Message::Begin { xid } => {
                self.current = Some(Current {
                    txn: self.widen(xid),
                    ..Current::default()
                });
            }
            Message::StreamStart { xid, first } => self.start_stream(xid, first),
            Message::StreamStop => {
                if let Some(current) = self.current.take()
                    && let Some(kept) = self.streams.get_mut(&current.txn)
                {
                    *kept = current;
                }
            }
            Message::StreamAbort { xid, subxid } => self.abort_stream(xid, subxid),
            Message::End {
                kind,
                xid,
                position,
                time,
            } => return self.end_transaction(kind, xid, position, time),
            Message::Other => {}
        }
        Ok(())
    }

    fn start_stream(&mut self, xid: u32, first: bool) {
        let txn = self.widen(xid);
        let mut stream = Current {
            txn,
            streamed: true,
            opened: true,
            ..Current::default()
        };
        if first {
            // One that is in the log already must void its earlier events, whatever it holds now.
            stream.opened = self.unended.contains(&txn);
            if stream.opened {
                self.block.push(Event::new(Kind::OpenTxn, txn));
            }
            self.streams.insert(txn, stream);
        }
        self.current = Some(self.streams.get(&txn).copied().unwrap_or(stream));
    }

    fn abort_stream(&mut self, xid: u32, subxid: u32) {
        let txn = self.widen(xid);
        if xid == subxid {
            self.abort(txn);
            self.silenced.remove(&txn);
        } else if let Some(stream) = self.streams.get_mut(&txn) {
            stream.span.take_if(|span| span.subxid == subxid);
            if !stream.opened {
                return;
            }
            self.block.push(Event {
                subtxn: SourceTxnId(subxid.into()),
                ..Event::new(Kind::AbortSubtxn, txn)
            });
        }
    }

    /// Ends the prepared transactions that hold nothing, whose commit the source may not mention.
    pub fn abort_empty_prepared(&mut self) {
        for txn in &std::mem::take(&mut self.empty_prepared) & &self.prepared {
            self.unended.insert(txn);
            self.abort(txn);
        }
    }

    /// Logs the abort of a streamed transaction, once, whether or not the source has mentioned it.
    pub fn abort(&mut self, txn: SourceTxnId) {
        let is_being_sent = self.streams.remove(&txn).is_some();
        if is_being_sent {
            self.silenced.insert(txn);
        }
        self.prepared.remove(&txn);
        if self.unended.remove(&txn) {
            self.block.push(Event::new(Kind::AbortTxn, txn));
        }
    }

    #[inline]
    fn end_transaction(
        &mut self,
        kind: Kind,
        xid: Option<u32>,
        position: Position,
        time: Time,
    ) -> Result<()> {
        let mut current = self.current.take();
        let txn = xid
            .map(|xid| self.widen(xid))
            .or(current.as_ref().map(|current| current.txn));
        let txn = txn.ok_or_else(out_of_order)?;
        // Most transactions are never streamed, and are spared these lookups.
        let knows_streams =
            !(self.streams.is_empty() && self.unended.is_empty() && self.silenced.is_empty());
        if knows_streams {
            current = current.or(self.streams.remove(&txn));
            self.streams.remove(&txn);
            self.unended.remove(&txn);
            if self.silenced.remove(&txn) {
                return Ok(());
            }
        }
        if kind == Kind::PrepareTxn {
            self.prepared.insert(txn);
            self.empty_prepared
                .retain(|txn| self.prepared.contains(txn));
            if current.is_some_and(|current| !current.opened) {
                self.empty_prepared.insert(txn);
            }
        } else if !self.prepared.is_empty() && self.prepared.remove(&txn) {
            // One that is sent again at its commit may hold nothing this time, and must end still.
            if let Some(current) = current.as_mut().filter(|current| !current.opened) {
                self.block.push(Event::new(Kind::OpenTxn, txn));
                current.opened = true;
            }
        }
        let is_empty_stream = kind == Kind::CommitTxn
            && current.is_some_and(|current| current.streamed && !current.has_content);
        if txn != OWN_TXN && !is_empty_stream {
            self.last_end = Landmark { position, time };
            self.last_txn = txn;
        }
        if current.is_some_and(|current| !current.opened) {
            // An empty transaction only moves the position, unless it is prepared and so will be
            // mentioned again.
            if kind == Kind::CommitTxn {
                self.end(Kind::Progress, OWN_TXN, position, time);
                return Ok(());
            }
            self.block.push(Event::new(Kind::OpenTxn, txn));
        }
        self.commits += 1;
        self.end(kind, txn, position, time);
        Ok(())
    }

    #[inline]
    fn end(&mut self, kind: Kind, txn: SourceTxnId, position: Position, time: Time) {
        self.position = self.position.max(position);
        self.block.push(Event {
            position,
            payload: &time.0.to_be_bytes(),
            ..Event::new(kind, txn)
        });
    }

    /// The source has nothing more up to `position`.
    pub fn progress(&mut self, position: Position) {
        self.end(
            Kind::Progress,
            OWN_TXN,
            self.position.max(position),
            self.current_at,
        );
    }

    #[inline]
    fn content(&mut self, subxid: u32, content: Content) -> Result<()> {
        let mut span = None;
        if let Some(current) = &mut self.current {
            current.has_content = true;
            span = current.span;
        }
        let in_script = matches!(
            span,
            Some(Span {
                content: SpanOf::Script,
                ..
            })
        );
        match content {
            Content::Row { table, .. } if in_script && Some(table) != self.notes_table => Ok(()),
            Content::Row {
                kind,
                table,
                payload,
            } if self.carries_rows(table) => {
                self.push(kind, subxid, ObjectId(table.into()), payload)
            }
            Content::Row {
                kind: Kind::Insert,
                table,
                payload,
            } if Some(table) == self.notes_table => self.control_event(subxid, payload),
            Content::Relation { table, description } if description.path.db == OWN_SCHEMA => {
                self.own_tables.insert(table);
                Ok(())
            }
            Content::Relation { table, description } => {
                self.own_tables.remove(&table);
                if let Some(screen) = &mut self.screen {
                    screen.describe(ObjectId(table.into()), &description.path);
                }
                if in_script || !self.carries_rows(table) {
                    return Ok(());
                }
                self.put(
                    subxid,
                    ObjectId(table.into()),
                    &Payload::Describe(description),
                )
            }
            Content::Truncate { mut tables } => {
                tables.retain(|table| self.carries_rows(*table));
                for table in tables {
                    self.push(Kind::Truncate, subxid, ObjectId(table.into()), &[])?;
                }
                Ok(())
            }
            Content::Logical {
                transactional: true,
                prefix: ROWS_PREFIX,
                body,
            } => {
                let Some(Span {
                    subxid,
                    content: SpanOf::Rows(table),
                }) = span
                else {
                    return Ok(());
                };
                self.put(subxid, ObjectId(table.into()), &Payload::SyncRows(body))
            }
            Content::Row { .. } | Content::Logical { .. } => Ok(()),
        }
    }

    #[inline]
    fn carries_rows(&self, table: u32) -> bool {
        let passes = |screen: &Screen| screen.passes_rows(ObjectId(table.into()));
        !self.own_tables.contains(&table) && self.screen.as_ref().is_none_or(passes)
    }

    fn carries_reload(&self, table: u32) -> bool {
        let passes = |screen: &Screen| screen.passes_reload(ObjectId(table.into()));
        self.screen.as_ref().is_none_or(passes)
    }

    /// Whether the scope has any use for an object.
    pub fn carries(&self, id: ObjectId) -> bool {
        (self.screen.as_ref()).is_none_or(|screen| screen.passes_object(id))
    }

    fn control_event(&mut self, subxid: u32, payload: &[u8]) -> Result<()> {
        const BODY_COLUMN: usize = 1;
        let row = RowChange::decode(Kind::Insert, payload)?.new;
        let body = row.and_then(|row| row.cells().nth(BODY_COLUMN)?.value());
        match ControlEvent::parse(&txferry_pgwire::decode(body.unwrap_or_default()))? {
            ControlEvent::RowsBegin { table } | ControlEvent::RowsEnd { table }
                if !self.carries_reload(table) =>
            {
                self.set_span(None)
            }
            ControlEvent::Command(changes) => {
                self.put_changes(subxid, changes, Changes::StartCommand)
            }
            ControlEvent::RowsBegin { table } => {
                self.set_span(Some(Span {
                    subxid,
                    content: SpanOf::Rows(table),
                }))?;
                self.put(subxid, ObjectId(table.into()), &Payload::SyncBegin)
            }
            ControlEvent::RowsEnd { table } => {
                self.set_span(None)?;
                self.put(subxid, ObjectId(table.into()), &Payload::SyncEnd)
            }
            ControlEvent::ScriptBegin => self.set_span(Some(Span {
                subxid,
                content: SpanOf::Script,
            })),
            ControlEvent::ScriptEnd => self.set_span(None),
            ControlEvent::Unsupported {
                replication: Some(name),
                ..
            } if name != self.replication => Ok(()),
            ControlEvent::Unsupported {
                message,
                stops_load,
                objects,
                relabeled,
                ..
            } => {
                // A trigger that has failed may not have sent the end of its span.
                if stops_load {
                    self.set_span(None)?;
                }
                if let Some(unrecorded) = &mut self.unrecorded {
                    unrecorded.extend(&objects);
                }
                self.put(
                    subxid,
                    ObjectId(0),
                    &Payload::Unsupported(Unsupported {
                        message,
                        stops_load,
                        objects,
                        relabeled,
                    }),
                )
            }
        }
    }

    fn set_span(&mut self, span: Option<Span>) -> Result<()> {
        self.current.as_mut().ok_or_else(out_of_order)?.span = span;
        Ok(())
    }

    /// Starts a table sync within a transaction of txferry's own, with all the source's records.
    pub fn put_sync_schema(&mut self, scope: Scope, records: Vec<Change>) -> Result<()> {
        self.put(0, ObjectId(0), &Payload::SyncSchema(scope))?;
        self.put_changes(0, records, Changes::ContinueCommand)
    }

    /// Adds a command of txferry's own to the present transaction.
    pub fn put_command(&mut self, changes: Vec<Change>) -> Result<()> {
        self.put_changes(0, changes, Changes::StartCommand)
    }

    fn put_changes(&mut self, subxid: u32, mut changes: Vec<Change>, first: Changes) -> Result<()> {
        if let Some(screen) = &mut self.screen {
            screen.command(&mut changes);
        }
        let mut starts_command = first == Changes::StartCommand;
        self.schema_changed = true;
        for change in changes {
            if let Change::Put { record, .. } = &change {
                self.needs_text |= record.needs_text();
            }
            self.put(
                subxid,
                change.id(),
                &Payload::Change {
                    starts_command,
                    change: Box::new(change),
                },
            )?;
            starts_command = false;
        }
        Ok(())
    }

    /// Begins a transaction of txferry's own, which ends at the present position.
    pub fn begin_own(&mut self) {
        self.current = Some(Current {
            txn: OWN_TXN,
            ..Current::default()
        });
    }

    pub fn commit_own(&mut self) -> Result<()> {
        self.end_transaction(Kind::CommitTxn, None, self.position, self.current_at)
    }

    /// Adds an event to the present transaction.
    pub fn put(&mut self, subxid: u32, object: ObjectId, payload: &Payload) -> Result<()> {
        self.push(payload.kind(), subxid, object, &payload.encode()?)
    }

    #[inline]
    fn push(&mut self, kind: Kind, subxid: u32, object: ObjectId, payload: &[u8]) -> Result<()> {
        let current = self.current.as_mut().ok_or_else(out_of_order)?;
        if !current.opened {
            current.opened = true;
            self.block.push(Event::new(Kind::OpenTxn, current.txn));
            if current.streamed {
                self.unended.insert(current.txn);
            }
        }
        if !self.silenced.contains(&current.txn) {
            let subtxn = SourceTxnId(if subxid == current.txn.0 as u32 {
                0
            } else {
                subxid.into()
            });
            self.block.push(Event {
                subtxn,
                object,
                payload,
                ..Event::new(kind, current.txn)
            });
        }
        Ok(())
    }

    /// The 64-bit id nearest to a recent one, as `pg_current_xact_id()` gives it.
    #[inline]
    fn widen(&self, xid: u32) -> SourceTxnId {
        let distance = xid.wrapping_sub(self.recent_xid as u32) as i32;
        SourceTxnId(
            self.recent_xid
                .checked_add_signed(distance.into())
                .unwrap_or(xid.into()),
        )
    }
}

fn out_of_order() -> Error {
    Error::failed("the source sent a replication message outside any transaction")
}
