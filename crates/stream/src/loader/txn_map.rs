//! The txn map: the source transactions that have a target transaction of their own.
//!
//! An entry is committed before its target transaction holds any data, and is removed only with the
//! checkpoint that passes its end. In between, the target says what became of the transaction. So a
//! crash anywhere leaves a case that the rules in [`txferry_core::txn_map`] cover.

use std::collections::{BTreeMap, BTreeSet};

use txferry_core::txn_map::{EntryState, OnAbort, OnCommit, OnOpen};
use txferry_core::{Error, EventId, Result, SourceTxnId, TargetTxnId};
use txferry_job::Job;

use super::apply::Applied;
use super::worker::{Assignment, Ending, Spawner, StreamingWorker, WorkerContext, WorkerHandle};
use crate::batch::Batch;
use crate::catalog::CatalogTxn;
use crate::id_set::IdSet;
use crate::model::Model;
use crate::payload::OWN_TXN;
use crate::schedule::Streaming;
use crate::sequencer::{OpenTxn, Sequencer};
use crate::target::{NewEntry, Outcome, Target};

const MAX_IDLE_SESSIONS: usize = 2;

pub struct TxnMap<T: Target> {
    job: Job,
    context: WorkerContext,
    spawner: Box<dyn Spawner<T::Session>>,
    entries: BTreeMap<SourceTxnId, Entry<T::Session>>,
    /// The first events of the transactions whose worker has failed. They get no other.
    declined: BTreeSet<EventId>,
    idle: Vec<T::Session>,
    /// What GIDs start with, if the target can prepare.
    gid_prefix: Option<String>,
}

struct Entry<S> {
    target_txn: TargetTxnId,
    /// The event that opened the source's transaction, if this process has met it.
    opened: Option<EventId>,
    worker: Option<Worker<S>>,
    counts: Applied,
}

/// A streaming worker, as the loader knows it.
struct Worker<S> {
    handle: Box<dyn WorkerHandle<S>>,
    txn: CatalogTxn,
    /// The last assignment.
    assigned: Assignment,
}

impl<S> Worker<S> {
    fn assign(&mut self, assignment: Assignment) {
        self.handle.assign(assignment.clone());
        self.assigned = assignment;
    }

    /// Has the worker undo what a savepoint on the source has.
    fn take_back_undone(&mut self, txn: &OpenTxn) {
        if let Some(first_undone) = self.assigned.events.first_missing_from(&txn.events) {
            let mut assignment = self.assigned.clone();
            assignment.events.split_off(first_undone);
            self.assign(assignment);
        }
    }
}

/// What the target says of an entry.
struct Found {
    state: EntryState,
    /// Set if the target transaction is prepared.
    gid: Option<String>,
}

/// Whether the target transaction of an entry has committed.
pub enum Committed {
    /// The caller stores the checkpoint, which removes the entry, and calls [`TxnMap::forget`].
    Yes { counts: Box<Applied> },
    /// The entry has been removed, and the caller loads the whole transaction.
    Lost,
}

impl<T: Target> TxnMap<T> {
    /// Reads the map, and clears it of the transactions that were lost with an earlier loader.
    pub fn recover(
        job: &Job,
        context: WorkerContext,
        spawner: Box<dyn Spawner<T::Session>>,
        target: &mut T,
        sequencer: &mut Sequencer,
    ) -> Result<Self> {
        let mut map = Self {
            job: job.clone(),
            context,
            spawner,
            entries: BTreeMap::new(),
            declined: BTreeSet::new(),
            idle: Vec::new(),
            gid_prefix: target.gid_prefix()?,
        };
        for (txn, target_txn) in target.entries()? {
            let entry = Entry {
                target_txn,
                opened: None,
                worker: None,
                counts: Applied::default(),
            };
            map.entries.insert(txn, entry);
            sequencer.map(txn);
            if map.find(target, txn)?.state.on_open() == OnOpen::Open {
                map.remove(target, sequencer, txn)?;
            }
        }
        Ok(map)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Rolls back what has aborted or failed, and takes back what savepoints have, so that no batch
    /// waits for its locks.
    pub fn settle(&mut self, target: &mut T, sequencer: &mut Sequencer) -> Result<()> {
        let mut aborted = sequencer.take_aborted_mapped();
        let mut ended = Vec::new();
        for (txn, entry) in &mut self.entries {
            let Some(worker) = &mut entry.worker else {
                continue;
            };
            if worker.txn.has_aborted() {
                aborted.push(*txn);
            } else if worker.handle.has_ended() {
                ended.push(*txn);
            } else if let Some(open) = sequencer.txn(*txn) {
                worker.take_back_undone(open);
            }
        }
        for txn in aborted {
            self.abort(target, sequencer, txn)?;
        }
        for txn in ended {
            self.join(txn)?;
            self.remove_if_lost(target, sequencer, txn)?;
        }
        Ok(())
    }

    /// Whether [`TxnMap::assign`] may have anything to do.
    pub fn has_due(&self, sequencer: &Sequencer, streaming: Streaming) -> bool {
        !self.due(sequencer, streaming).is_empty()
    }

    /// Assigns the open transactions' new events to their workers, and starts the workers that
    /// `streaming` asks for. Every commit before those events must be loaded.
    pub fn assign(
        &mut self,
        target: &mut T,
        sequencer: &mut Sequencer,
        model: &Model,
        mut streaming: Streaming,
    ) -> Result<()> {
        streaming.prepares &= self.gid_prefix.is_some();
        let due = self.due(sequencer, streaming);
        self.declined.retain(|opened| due.contains_key(opened));
        for txn in due.into_values() {
            let Some(open) = sequencer.txn(txn) else {
                continue;
            };
            let ending = match &self.gid_prefix {
                Some(prefix) if streaming.prepares && open.prepared_after.is_some() => {
                    Some(Ending::Prepare {
                        gid: format!("{prefix}_{txn}"),
                    })
                }
                _ => None,
            };
            if !self.has_work(txn, open, ending.as_ref()) {
                continue;
            }
            // A prepare goes ahead even when all workers are busy, and is then waited for.
            let must_wait = ending.is_some() && !self.has_room_for_worker();
            let assignment = Assignment {
                events: open.events.clone(),
                committed: model.clone(),
                has_object_events: open.has_object_events(),
                has_subtxns: open.has_subtxns(),
                ending,
            };
            match self.worker(txn) {
                Some(worker) => worker.assign(assignment),
                None => self.open(target, sequencer, txn, assignment)?,
            }
            if must_wait {
                self.join(txn)?;
                self.remove_if_lost(target, sequencer, txn)?;
            }
        }
        Ok(())
    }

    /// The open transactions that have an entry or should get one, by their first events.
    fn due(&self, sequencer: &Sequencer, streaming: Streaming) -> BTreeMap<EventId, SourceTxnId> {
        let mut due = BTreeMap::new();
        for (txn, open) in sequencer.open_txns() {
            let is_large = streaming.min_bytes.is_some_and(|bytes| open.bytes >= bytes);
            let is_prepared = streaming.prepares && open.prepared_after.is_some();
            if txn != OWN_TXN && (is_large || is_prepared || self.entries.contains_key(&txn)) {
                due.insert(open.opened, txn);
            }
        }
        due
    }

    /// Whether a transaction has something new for its worker, or may get one.
    fn has_work(&self, txn: SourceTxnId, open: &OpenTxn, ending: Option<&Ending>) -> bool {
        match self.entries.get(&txn) {
            None => {
                !self.declined.contains(&open.opened)
                    && (ending.is_some() || self.has_room_for_worker())
            }
            Some(Entry { worker: None, .. }) => false,
            Some(Entry {
                worker: Some(Worker { assigned, .. }),
                ..
            }) => assigned.ending.is_none() && (ending.is_some() || assigned.events != open.events),
        }
    }

    fn has_room_for_worker(&self) -> bool {
        let running = self.entries.values().filter(|entry| entry.worker.is_some());
        running.count() < self.context.tuning.max_workers
    }

    /// Begins a target transaction, stores its entry, and only then starts its worker.
    fn open(
        &mut self,
        target: &mut T,
        sequencer: &mut Sequencer,
        txn: SourceTxnId,
        assignment: Assignment,
    ) -> Result<()> {
        let Some(open) = sequencer.txn(txn) else {
            return Ok(());
        };
        let model = &assignment.committed;
        let (session, target_txn) = match target.begin_streaming(self.idle.pop(), model) {
            Ok(begun) => begun,
            Err(error) => {
                tracing::debug!("transaction {txn} will be loaded at its commit: {error}");
                self.declined.insert(open.opened);
                return self.job.stop.check();
            }
        };
        target.insert_entry(NewEntry {
            source_txn: txn,
            target_txn,
            policy: model.setup.scope.label(),
            bytes: open.bytes,
        })?;

        let catalog_txn = open.catalog_txn().clone();
        let streaming =
            StreamingWorker::new(session, self.context.clone(), catalog_txn.clone(), model);
        let mut handle = self.spawner.spawn(streaming)?;
        handle.assign(assignment.clone());
        let worker = Worker {
            handle,
            txn: catalog_txn,
            assigned: assignment,
        };
        let entry = Entry {
            target_txn,
            opened: Some(open.opened),
            worker: Some(worker),
            counts: Applied::default(),
        };
        self.entries.insert(txn, entry);
        sequencer.map(txn);
        Ok(())
    }

    /// Commits the target transaction of `txn`, whose events are the batch's.
    pub fn commit(
        &mut self,
        target: &mut T,
        sequencer: &mut Sequencer,
        model: &Model,
        txn: SourceTxnId,
        batch: &Batch,
    ) -> Result<Committed> {
        if let Some(worker) = self.worker(txn)
            && worker.assigned.ending.is_none()
        {
            worker.assign(last_assignment(batch, model));
        }
        self.join(txn)?;
        let mut found = self.find(target, txn)?;
        if let (OnCommit::Commit, Some(gid)) = (found.state.on_commit(), &found.gid) {
            target.commit_prepared(gid)?;
            found = self.find(target, txn)?;
        }
        match found.state.on_commit() {
            OnCommit::RemoveEntry | OnCommit::Nothing => {
                let entry = self.entries.get_mut(&txn);
                let counts = entry.map(|entry| std::mem::take(&mut entry.counts));
                Ok(Committed::Yes {
                    counts: Box::new(counts.unwrap_or_default()),
                })
            }
            OnCommit::Load => {
                self.remove(target, sequencer, txn)?;
                Ok(Committed::Lost)
            }
            OnCommit::Commit => Err(Error::transient(format!(
                "the target did not commit the source's transaction {txn}"
            ))),
        }
    }

    /// Lets what is being prepared finish, and rolls back every other transaction that has a
    /// worker.
    pub fn close(&mut self, target: &mut T, sequencer: &mut Sequencer) -> Result<()> {
        for txn in self.txns() {
            let Some(worker) = self.worker(txn) else {
                continue;
            };
            if worker.assigned.ending.is_some() {
                self.join(txn)?;
                self.remove_if_lost(target, sequencer, txn)?;
            } else {
                self.abort(target, sequencer, txn)?;
            }
        }
        Ok(())
    }

    /// Rolls back all that has not committed, to be loaded at its commit.
    pub fn abort_all(&mut self, target: &mut T, sequencer: &mut Sequencer) -> Result<()> {
        for txn in self.txns() {
            if self.find(target, txn)?.state == EntryState::Valid {
                self.abort(target, sequencer, txn)?;
            }
        }
        Ok(())
    }

    /// Keeps the stored sizes current, and removes the entries of prepared transactions that
    /// someone else has rolled back.
    pub fn maintain(&mut self, target: &mut T, sequencer: &mut Sequencer) -> Result<()> {
        for txn in self.txns() {
            let Some(open) = sequencer.txn(txn) else {
                continue;
            };
            if let Some(entry) = self.entries.get_mut(&txn) {
                entry.opened = Some(open.opened);
            }
            target.resize_entry(txn, open.bytes)?;
            self.remove_if_lost(target, sequencer, txn)?;
        }
        Ok(())
    }

    /// Forgets an entry that the target no longer has.
    pub fn forget(&mut self, sequencer: &mut Sequencer, txn: SourceTxnId) {
        sequencer.unmap(txn);
        self.entries.remove(&txn);
    }

    fn txns(&self) -> Vec<SourceTxnId> {
        self.entries.keys().copied().collect()
    }

    fn worker(&mut self, txn: SourceTxnId) -> Option<&mut Worker<T::Session>> {
        self.entries.get_mut(&txn)?.worker.as_mut()
    }

    fn find(&self, target: &mut T, txn: SourceTxnId) -> Result<Found> {
        let found = |state| Found { state, gid: None };
        let Some(entry) = self.entries.get(&txn) else {
            return Ok(found(EntryState::Absent { loaded: false }));
        };
        if entry.worker.is_some() {
            return Ok(found(EntryState::Valid));
        }
        match target.outcome(entry.target_txn)? {
            Outcome::Committed => Ok(found(EntryState::Committed)),
            Outcome::Aborted => Ok(found(EntryState::Aborted)),
            Outcome::Prepared { gid } => Ok(Found {
                state: EntryState::Valid,
                gid: Some(gid),
            }),
            Outcome::Unknown => Err(too_old(txn, entry.target_txn, &self.job.name)),
        }
    }

    /// Waits for a worker that has been assigned an ending, or has failed. Whether it succeeded is
    /// for the target to say.
    fn join(&mut self, txn: SourceTxnId) -> Result<()> {
        let Some(entry) = self.entries.get_mut(&txn) else {
            return Ok(());
        };
        let Some(worker) = entry.worker.take() else {
            return Ok(());
        };
        match worker.handle.join() {
            Ok(finished) => {
                entry.counts = finished.counts;
                if self.idle.len() < MAX_IDLE_SESSIONS {
                    self.idle.push(finished.session);
                }
            }
            Err(error) => {
                tracing::debug!("transaction {txn} will be loaded at its commit: {error}")
            }
        }
        self.job.stop.check()
    }

    fn abort(&mut self, target: &mut T, sequencer: &mut Sequencer, txn: SourceTxnId) -> Result<()> {
        if let Some(entry) = self.entries.get_mut(&txn) {
            // Dropping the worker aborts its transaction, unless it has prepared that.
            entry.worker = None;
        }
        let found = self.find(target, txn)?;
        match (found.state.on_abort(), found.gid) {
            (OnAbort::Nothing, _) => return Ok(()),
            (OnAbort::Abort, Some(gid)) => target.roll_back_prepared(&gid)?,
            _ => {}
        }
        self.remove(target, sequencer, txn)
    }

    fn remove_if_lost(
        &mut self,
        target: &mut T,
        sequencer: &mut Sequencer,
        txn: SourceTxnId,
    ) -> Result<()> {
        if self.find(target, txn)?.state == EntryState::Aborted {
            self.remove(target, sequencer, txn)?;
        }
        Ok(())
    }

    /// Removes the entry of a transaction that has not committed on the target.
    fn remove(
        &mut self,
        target: &mut T,
        sequencer: &mut Sequencer,
        txn: SourceTxnId,
    ) -> Result<()> {
        target.remove_entry(txn)?;
        if let Some(opened) = self.entries.get(&txn).and_then(|entry| entry.opened) {
            self.declined.insert(opened);
        }
        self.forget(sequencer, txn);
        Ok(())
    }
}

/// The assignment that loads the rest of a committed transaction, and commits.
fn last_assignment(batch: &Batch, committed: &Model) -> Assignment {
    let mut events = IdSet::default();
    for run in &batch.runs {
        events.push_run(run.ids.clone());
    }
    Assignment {
        events,
        committed: committed.clone(),
        has_object_events: batch.object_events > 0,
        // Nothing can be taken back any more, so no savepoint is needed.
        has_subtxns: false,
        ending: Some(Ending::Commit),
    }
}

fn too_old(txn: SourceTxnId, target_txn: TargetTxnId, name: &str) -> Error {
    Error::failed(format!(
        "the target no longer knows whether its transaction {target_txn} committed"
    ))
    .with_note(format!(
        "it held the source's transaction {txn}, in the replication {name:?}"
    ))
    .with_help("`txferry run --reconcile` makes the target equal again")
}
