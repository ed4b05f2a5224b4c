//! Turns the interleaved events of a log into batches of committed transactions, in the order of
//! their commits.
//!
//! Only ids are kept here; the events stay in the log. What has aborted, was rolled back, was sent
//! again or is on the target already never enters a batch. A transaction with the id 0 is the back
//! end's own, such as a reading of sequences. It may share its position with the commit before it,
//! so its event id decides whether it was loaded.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use txferry_core::event::{Event, Kind};
use txferry_core::nullify::{Rule, Tally};
use txferry_core::{Error, EventId, Position, Result, SourceTxnId};

use crate::catalog::CatalogTxn;
use crate::id_set::IdSet;

/// How far a target has come. It is stored with the data that it describes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Every transaction that ended up to here is loaded.
    pub position: Position,
    /// The event with that position.
    pub last_event: EventId,
    /// From here the source sends all that is still needed. It stays before each prepare that is
    /// not settled.
    pub resume: Position,
    /// From here the log holds all that is still needed.
    pub replay_from: EventId,
}

/// A transaction that has not ended.
#[derive(Debug, Default)]
pub struct OpenTxn {
    pub opened: EventId,
    pub events: IdSet,
    pub bytes: u64,
    /// The position before its prepare, once it is prepared.
    pub prepared_after: Option<Position>,
    object_events: usize,
    changes: u64,
    ends_batch: bool,
    writer: Option<CatalogTxn>,
    /// The first event of each subtransaction, with the transaction's size before it.
    subtxns: HashMap<SourceTxnId, (EventId, u64)>,
    last_subtxn: SourceTxnId,
}

impl OpenTxn {
    /// The transaction as the catalog knows it.
    pub fn writer(&mut self) -> &CatalogTxn {
        self.writer.get_or_insert_default()
    }

    /// Counts an event that changes a whole object, and so has to be planned.
    pub fn count_object_event(&mut self) {
        self.object_events += 1;
    }

    pub fn has_object_events(&self) -> bool {
        self.object_events > 0
    }

    pub fn has_subtxns(&self) -> bool {
        !self.subtxns.is_empty()
    }

    /// No later transaction may share a batch with this one.
    pub fn end_batch(&mut self) {
        self.ends_batch = true;
    }
}

/// Consecutive events. If they have a writer, they are all of that one transaction.
#[derive(Clone, Debug)]
pub struct EventRun {
    pub ids: Range<u64>,
    pub writer: Option<CatalogTxn>,
}

/// Committed transactions, each from its open to its commit, and `Progress` events.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub parts: Vec<EventRun>,
    /// Set if this is one transaction, which the txn map has a pair for.
    pub paired: Option<SourceTxnId>,
    /// How many events change a whole object.
    pub object_events: usize,
    closed: bool,
}

impl Batch {
    /// These bound the memory that planning a batch takes.
    const MAX_OBJECT_EVENTS: usize = 20_000;
    const MAX_PARTS: usize = 100_000;

    /// What follows the commit at `last`.
    #[must_use]
    pub fn after(&self, last: EventId) -> Option<Batch> {
        let mut parts = self.parts[self
            .parts
            .iter()
            .position(|part| part.ids.contains(&last.0))?..]
            .to_vec();
        parts[0].ids.start = last.0 + 1;
        parts.retain(|part| !part.ids.is_empty());
        (!parts.is_empty()).then_some(Batch { parts, ..*self })
    }

    #[inline]
    fn push(&mut self, ids: Range<u64>, writer: Option<&CatalogTxn>) {
        match self.parts.last_mut() {
            Some(last)
                if last.ids.end == ids.start && last.writer.is_none() && writer.is_none() =>
            {
                last.ids.end = ids.end
            }
            _ => self.parts.push(EventRun {
                ids,
                writer: writer.cloned(),
            }),
        }
    }
}

pub struct Sequencer {
    loaded: Checkpoint,
    open: HashMap<SourceTxnId, OpenTxn>,
    batches: VecDeque<Batch>,
    paired: HashSet<SourceTxnId>,
    aborted_pairs: Vec<SourceTxnId>,
    /// For each prepared transaction whose commit waits in a batch: that commit, and the position
    /// before the prepare.
    holds: VecDeque<(EventId, Position)>,
    position: Position,
    next: EventId,
    dropped: Tally,
}

impl Sequencer {
    /// `next` is the first event that will be accepted.
    pub fn new(loaded: Checkpoint, next: EventId) -> Self {
        let (open, batches, paired, aborted_pairs, holds, dropped) = Default::default();
        Self {
            loaded,
            open,
            batches,
            paired,
            aborted_pairs,
            holds,
            position: Position(0),
            next,
            dropped,
        }
    }

    pub fn next_id(&self) -> EventId {
        self.next
    }

    /// Takes the log's next event.
    #[inline]
    pub fn accept(&mut self, event: &Event) -> Result<()> {
        let id = self.next;
        self.next.0 += 1;
        match event.kind {
            Kind::OpenTxn => {
                let mut txn = OpenTxn {
                    opened: id,
                    ..OpenTxn::default()
                };
                txn.events.push(id);
                if let Some(earlier) = self.open.insert(event.txn, txn) {
                    earlier.writer.inspect(|writer| writer.abort());
                }
            }
            Kind::PrepareTxn => self.prepare(id, event),
            Kind::CommitTxn => self.commit(id, event)?,
            Kind::AbortTxn => self.abort(id, event),
            Kind::AbortSubtxn => self.roll_back(id, event),
            Kind::Progress => self.progress(id, event),
            Kind::Resume => {
                for (_, txn) in self.open.extract_if(|_, txn| txn.prepared_after.is_none()) {
                    txn.writer.inspect(|writer| writer.abort());
                }
                self.position = event.position;
            }
            _ => self.change(id, event),
        }
        self.position = self.position.max(event.position);
        Ok(())
    }

    #[inline]
    fn change(&mut self, id: EventId, event: &Event) {
        // Without its open, this is the tail of a transaction that was loaded or has aborted.
        let Some(txn) = self.open.get_mut(&event.txn) else {
            return;
        };
        if event.subtxn != txn.last_subtxn {
            txn.last_subtxn = event.subtxn;
            txn.subtxns.entry(event.subtxn).or_insert((id, txn.bytes));
        }
        txn.events.push(id);
        txn.bytes += event.payload.len() as u64;
        txn.changes += u64::from(event.kind != Kind::Control);
    }

    fn prepare(&mut self, id: EventId, event: &Event) {
        if let Some(txn) = self.open.get_mut(&event.txn) {
            txn.events.push(id);
            txn.prepared_after = Some(self.position.max(self.loaded.resume));
        }
    }

    #[inline]
    fn commit(&mut self, id: EventId, event: &Event) -> Result<()> {
        let txn = self.open.remove(&event.txn);
        if self.is_loaded(id, event) {
            // The catalog started out with whatever this transaction did to it.
            txn.and_then(|txn| txn.writer)
                .inspect(|writer| writer.abort());
            return Ok(());
        }
        let paired = Some(event.txn).filter(|txn| self.paired.contains(txn));
        let Some(mut txn) = txn else {
            return Err(Error::failed(format!(
                "transaction {} committed, but its changes are missing",
                event.txn
            ))
            .with_note("the source no longer has them, and the log that did is gone")
            .with_help(
                "restore the state folder, or start afresh with `txferry drop` and an empty target",
            ));
        };
        txn.events.push(id);
        txn.writer.as_ref().inspect(|writer| writer.commit(id));
        self.holds
            .extend(txn.prepared_after.map(|position| (id, position)));
        let batch = self.last_batch(paired);
        txn.events
            .runs()
            .iter()
            .for_each(|run| batch.push(run.clone(), txn.writer.as_ref()));
        batch.object_events += txn.object_events;
        batch.closed = txn.ends_batch
            || paired.is_some()
            || batch.object_events >= Batch::MAX_OBJECT_EVENTS
            || batch.parts.len() >= Batch::MAX_PARTS;
        Ok(())
    }

    fn is_loaded(&self, id: EventId, event: &Event) -> bool {
        match event.txn {
            SourceTxnId(0) => {
                (event.position, id) <= (self.loaded.position, self.loaded.last_event)
            }
            _ => event.position <= self.loaded.position,
        }
    }

    fn abort(&mut self, id: EventId, event: &Event) {
        if let Some(txn) = self.open.remove(&event.txn) {
            txn.writer.inspect(|writer| writer.abort());
            self.count_dropped(id, txn.changes + 2);
        }
        if self.paired.contains(&event.txn) {
            self.aborted_pairs.push(event.txn);
        }
        self.progress(id, event);
    }

    fn roll_back(&mut self, id: EventId, event: &Event) {
        let Some(txn) = self.open.get_mut(&event.txn) else {
            return;
        };
        let Some((first, bytes)) = txn.subtxns.remove(&event.subtxn) else {
            return;
        };
        let undone = txn.events.split_off(first).count();
        txn.writer().roll_back(first..id);
        (txn.bytes, txn.changes) = (txn.bytes.min(bytes), txn.changes.saturating_sub(undone));
        txn.last_subtxn = SourceTxnId(0);
        self.count_dropped(id, undone + 1);
    }

    fn count_dropped(&mut self, id: EventId, events: u64) {
        if id > self.loaded.last_event {
            self.dropped.add(Rule::Aborted, events);
        }
    }

    fn progress(&mut self, id: EventId, event: &Event) {
        if event.position > self.loaded.position {
            self.last_batch(None).push(id.0..id.0 + 1, None);
        }
    }

    #[inline]
    fn last_batch(&mut self, paired: Option<SourceTxnId>) -> &mut Batch {
        if paired.is_some() || self.batches.back().is_none_or(|batch| batch.closed) {
            self.batches.push_back(Batch {
                paired,
                ..Batch::default()
            });
        }
        let last = self.batches.len() - 1;
        &mut self.batches[last]
    }

    /// Whether the events so far lie before the target's position. A transaction that looks open
    /// may then have been loaded long ago, and must not be given a pair.
    pub fn is_replaying(&self) -> bool {
        self.position < self.loaded.position
    }

    pub fn txn(&mut self, id: SourceTxnId) -> Option<&mut OpenTxn> {
        self.open.get_mut(&id)
    }

    pub fn open_txns(&self) -> impl Iterator<Item = (SourceTxnId, &OpenTxn)> {
        self.open.iter().map(|(id, txn)| (*id, txn))
    }

    /// Says whether the txn map has a pair for a transaction. The commit of one that has gets a
    /// batch of its own.
    pub fn set_paired(&mut self, id: SourceTxnId, paired: bool) {
        if paired {
            self.paired.insert(id)
        } else {
            self.paired.remove(&id)
        };
    }

    /// The paired transactions that have aborted. They must be settled before the next batch is
    /// loaded.
    pub fn take_aborted_pairs(&mut self) -> Vec<SourceTxnId> {
        std::mem::take(&mut self.aborted_pairs)
    }

    /// The events that aborts have removed since the last call.
    pub fn take_dropped(&mut self) -> Tally {
        std::mem::take(&mut self.dropped)
    }

    pub fn waiting_batches(&self) -> usize {
        self.batches.len()
    }

    /// Whether anything that is not handed on yet, committed or not, changes a whole object.
    pub fn has_object_events(&self) -> bool {
        self.batches.iter().any(|batch| batch.object_events > 0)
            || self.open.values().any(OpenTxn::has_object_events)
    }

    pub fn take_batch(&mut self) -> Option<Batch> {
        self.batches.pop_front()
    }

    /// Returns the part of a batch that was not loaded.
    pub fn put_back(&mut self, batch: Batch) {
        self.batches.push_front(batch);
    }

    /// The mark of a target that has loaded up to `last_event`, with `rest` left over from its
    /// batch.
    pub fn mark(
        &self,
        position: Position,
        last_event: EventId,
        rest: Option<&Batch>,
    ) -> Checkpoint {
        let waiting = self
            .holds
            .iter()
            .filter(|(commit, _)| *commit > last_event)
            .map(|(_, position)| *position);
        let resume = self
            .open
            .values()
            .filter_map(|txn| txn.prepared_after)
            .chain(waiting)
            .fold(position, Ord::min);
        let parts = self
            .batches
            .iter()
            .chain(rest)
            .flat_map(|batch| &batch.parts)
            .map(|part| EventId(part.ids.start));
        let replay_from = self
            .open
            .values()
            .map(|txn| txn.opened)
            .chain(parts)
            .fold(self.next, Ord::min);
        Checkpoint {
            position,
            last_event,
            resume,
            replay_from: replay_from.min(EventId(last_event.0 + 1)),
        }
    }

    /// Records that the target has committed a mark.
    pub fn advance(&mut self, mark: Checkpoint) {
        self.loaded = mark;
        while self
            .holds
            .pop_front_if(|(commit, _)| *commit <= mark.last_event)
            .is_some()
        {}
    }
}
