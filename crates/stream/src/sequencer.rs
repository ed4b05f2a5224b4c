//! Turns the interleaved events of a log into batches of committed transactions, in the order of
//! their commits.
//!
//! Only ids are kept here; the events stay in the log. What has aborted, was rolled back, was sent
//! again or is on the target already never enters a batch.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use txferry_core::event::{Event, Kind};
use txferry_core::nullify::{Rule, Tally};
use txferry_core::{Error, EventId, Position, Result, SourceTxnId};

use crate::batch::{Batch, Checkpoint, SEQUENCES_AT_ONCE};
use crate::catalog::CatalogTxn;
use crate::id_set::IdSet;
use crate::payload::OWN_TXN;

const OPEN_AND_COMMIT: u64 = 2;

/// A transaction that has not ended.
#[derive(Debug, Default)]
pub struct OpenTxn {
    /// Its first event.
    pub opened: EventId,
    pub events: IdSet,
    pub bytes: u64,
    /// The position before its prepare, once it is prepared.
    pub prepared_after: Option<Position>,
    object_events: usize,
    /// How many of its events are not control events.
    changes: u64,
    /// How many of those are appends: the values of sequences, and the starts of table syncs.
    appends: u64,
    ends_batch: bool,
    catalog_txn: Option<CatalogTxn>,
    /// The first event of each subtransaction, with the transaction's size before it.
    subtxns: HashMap<SourceTxnId, (EventId, u64)>,
    last_subtxn: SourceTxnId,
}

impl OpenTxn {
    /// The transaction as the catalog knows it.
    pub fn catalog_txn(&mut self) -> &CatalogTxn {
        self.catalog_txn.get_or_insert_default()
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

    /// Forgets the transaction, and voids what it wrote to the catalog.
    fn discard(self) {
        if let Some(txn) = self.catalog_txn {
            txn.abort();
        }
    }
}

/// A prepared transaction whose commit waits in a batch.
struct WaitingCommit {
    commit: EventId,
    prepared_after: Position,
}

#[derive(Default)]
pub struct Sequencer {
    loaded: Checkpoint,
    open: HashMap<SourceTxnId, OpenTxn>,
    batches: VecDeque<Batch>,
    /// The transactions that have an entry in the txn map.
    mapped: HashSet<SourceTxnId>,
    aborted_mapped: Vec<SourceTxnId>,
    waiting_commits: VecDeque<WaitingCommit>,
    /// The highest position of the events so far.
    position: Position,
    next: EventId,
    /// The events that aborts have removed.
    dropped: Tally,
}

impl Sequencer {
    /// `next` is the first event that will be accepted.
    pub fn new(loaded: Checkpoint, next: EventId) -> Self {
        Self {
            loaded,
            next,
            ..Self::default()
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
            Kind::OpenTxn => self.open(id, event),
            Kind::PrepareTxn => self.prepare(id, event),
            Kind::CommitTxn => self.commit(id, event)?,
            Kind::AbortTxn => self.abort(id, event),
            Kind::AbortSubtxn => self.roll_back(id, event),
            Kind::Progress => self.progress(id, event),
            Kind::Resume => self.resume(event),
            _ => self.change(id, event),
        }
        self.position = self.position.max(event.position);
        Ok(())
    }

    /// A transaction that the source sends again starts afresh.
    #[inline]
    fn open(&mut self, id: EventId, event: &Event) {
        let mut txn = OpenTxn {
            opened: id,
            ..OpenTxn::default()
        };
        txn.events.push(id);
        if let Some(earlier) = self.open.insert(event.txn, txn) {
            earlier.discard();
        }
    }

    /// The source starts again, and will send anew each open transaction that is not prepared.
    fn resume(&mut self, event: &Event) {
        for (_, txn) in self.open.extract_if(|_, txn| txn.prepared_after.is_none()) {
            txn.discard();
        }
        self.position = event.position;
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
        if event.kind != Kind::Control {
            txn.changes += 1;
            txn.appends += u64::from(event.kind == Kind::Append);
        }
    }

    fn prepare(&mut self, id: EventId, event: &Event) {
        if let Some(txn) = self.open.get_mut(&event.txn) {
            txn.events.push(id);
            // One that was logged again stands after later commits, which tell nothing of it.
            let is_in_order = event.position > self.position;
            let before = if is_in_order {
                self.position
            } else {
                Position(0)
            };
            txn.prepared_after = Some(before.max(self.loaded.resume));
        }
    }

    #[inline]
    fn commit(&mut self, id: EventId, event: &Event) -> Result<()> {
        let txn = self.open.remove(&event.txn);
        if self.is_loaded(id, event) {
            // The catalog started out with whatever this transaction did to it.
            if let Some(txn) = txn {
                txn.discard();
            }
            return Ok(());
        }
        let mut txn = txn.ok_or_else(|| changes_missing(event.txn))?;
        txn.events.push(id);
        if let Some(catalog_txn) = &txn.catalog_txn {
            catalog_txn.commit(id);
        }
        if let Some(prepared_after) = txn.prepared_after {
            self.waiting_commits.push_back(WaitingCommit {
                commit: id,
                prepared_after,
            });
        }

        let mapped = self.mapped.contains(&event.txn).then_some(event.txn);
        let is_of_sequences = event.txn == OWN_TXN
            && txn.appends > SEQUENCES_AT_ONCE
            && txn.appends + OPEN_AND_COMMIT == txn.events.count()
            && txn.object_events == 0;
        if is_of_sequences && let Some(earlier) = self.batches.back_mut() {
            earlier.closed = true;
        }
        let batch = self.batch_for(mapped);
        batch.is_of_sequences = is_of_sequences;
        for run in txn.events.runs() {
            batch.push(run.clone(), txn.catalog_txn.as_ref());
        }
        batch.object_events += txn.object_events;
        batch.closed = txn.ends_batch || is_of_sequences || mapped.is_some() || batch.is_full();
        Ok(())
    }

    /// A transaction of txferry's own may share its position with the commit before it, so its
    /// event id decides.
    fn is_loaded(&self, id: EventId, event: &Event) -> bool {
        if event.txn == OWN_TXN {
            return (event.position, id) <= (self.loaded.position, self.loaded.last_event);
        }
        event.position <= self.loaded.position
    }

    fn abort(&mut self, id: EventId, event: &Event) {
        if let Some(txn) = self.open.remove(&event.txn) {
            // The open and the abort count too.
            self.count_dropped(id, txn.changes + 2);
            txn.discard();
        }
        if self.mapped.contains(&event.txn) {
            self.aborted_mapped.push(event.txn);
        }
        self.progress(id, event);
    }

    fn roll_back(&mut self, id: EventId, event: &Event) {
        let Some(txn) = self.open.get_mut(&event.txn) else {
            return;
        };
        let Some((first, bytes_before)) = txn.subtxns.remove(&event.subtxn) else {
            return;
        };
        let undone = txn.events.split_off(first).count();
        txn.catalog_txn().roll_back(first..id);
        txn.bytes = txn.bytes.min(bytes_before);
        txn.changes = txn.changes.saturating_sub(undone);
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
            self.batch_for(None).push(id.0..id.0 + 1, None);
        }
    }

    /// The batch that takes the next commit. A transaction in the txn map gets one of its own.
    #[inline]
    fn batch_for(&mut self, mapped: Option<SourceTxnId>) -> &mut Batch {
        if mapped.is_some() || self.batches.back().is_none_or(|batch| batch.closed) {
            self.batches.push_back(Batch {
                mapped,
                ..Batch::default()
            });
        }
        let last = self.batches.len() - 1;
        &mut self.batches[last]
    }

    /// Whether the events so far lie before the target's position. A transaction that looks open
    /// may then have been loaded long ago, and must not enter the txn map.
    pub fn is_replaying(&self) -> bool {
        self.position < self.loaded.position
    }

    pub fn txn(&mut self, id: SourceTxnId) -> Option<&mut OpenTxn> {
        self.open.get_mut(&id)
    }

    pub fn open_txns(&self) -> impl Iterator<Item = (SourceTxnId, &OpenTxn)> {
        self.open.iter().map(|(id, txn)| (*id, txn))
    }

    /// Records that a transaction has entered the txn map.
    pub fn map(&mut self, id: SourceTxnId) {
        self.mapped.insert(id);
    }

    /// Records that a transaction has left the txn map.
    pub fn unmap(&mut self, id: SourceTxnId) {
        self.mapped.remove(&id);
    }

    /// The transactions in the txn map that have aborted. They must be rolled back on the target
    /// before the next batch is loaded.
    pub fn take_aborted_mapped(&mut self) -> Vec<SourceTxnId> {
        std::mem::take(&mut self.aborted_mapped)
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

    /// Takes back the part of a batch that was not loaded.
    pub fn put_back(&mut self, batch: Batch) {
        self.batches.push_front(batch);
    }

    /// The checkpoint of a target that has loaded up to `last_event`, with `rest` left over from
    /// its batch.
    pub fn checkpoint(
        &self,
        position: Position,
        last_event: EventId,
        rest: Option<&Batch>,
    ) -> Checkpoint {
        let still_prepared = self.open.values().filter_map(|txn| txn.prepared_after);
        let waiting = self
            .waiting_commits
            .iter()
            .filter(|waiting| waiting.commit > last_event);
        let prepares = still_prepared.chain(waiting.map(|waiting| waiting.prepared_after));
        let resume = prepares.fold(position, Ord::min);

        let opens = self.open.values().map(|txn| txn.opened);
        let runs = self
            .batches
            .iter()
            .chain(rest)
            .flat_map(|batch| &batch.runs);
        let needed = opens.chain(runs.map(|run| EventId(run.ids.start)));
        let replay_from = needed.fold(self.next.min(EventId(last_event.0 + 1)), Ord::min);
        Checkpoint {
            position,
            last_event,
            resume,
            replay_from,
        }
    }

    /// Records that the target has committed a checkpoint.
    pub fn advance(&mut self, checkpoint: Checkpoint) {
        self.loaded = checkpoint;
        let is_loaded = |waiting: &WaitingCommit| waiting.commit <= checkpoint.last_event;
        let loaded = self.waiting_commits.partition_point(is_loaded);
        self.waiting_commits.drain(..loaded);
    }
}

/// The [`Error::code`] of a commit whose changes neither the source nor the log has.
pub const CHANGES_MISSING: &str = "changes missing";

fn changes_missing(txn: SourceTxnId) -> Error {
    Error::failed(format!(
        "transaction {txn} committed, but its changes are missing"
    ))
    .with_code(CHANGES_MISSING)
    .with_note("the source no longer has them, and the log that did is gone")
    .with_help("restore the state folder, or mend the target with `txferry run --reconcile`")
}
