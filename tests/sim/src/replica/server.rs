//! The target's server: transactions, locks, txferry's stored state, and connections that break.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use txferry_core::{Error, ObjectId, Position, Result, SourceTxnId, TargetTxnId};
use txferry_pgschema::Record;
use txferry_pgwire::sqlstate::{LOCK_NOT_AVAILABLE, UNDEFINED_TABLE, UNIQUE_VIOLATION};
use txferry_stream::lanes::LaneEnd;
use txferry_stream::model::{Edits, States};
use txferry_stream::target::{Progress, ROW_MISSING};

use crate::database::{Action, BASE_TABLE, Database, Operation, Refusal, Table};
use crate::hazards::{Hazard, Hazards};
use crate::source::records;

/// What the schema `txferry` holds, but for the txn map.
#[derive(Clone)]
pub struct Stored {
    pub progress: Progress,
    pub records: BTreeMap<ObjectId, Record>,
    pub states: States,
}

impl Stored {
    pub fn edit(&mut self, edits: &Edits) {
        for (id, record) in &edits.records {
            match record {
                Some(record) => self.records.insert(*id, record.clone()),
                None => self.records.remove(id),
            };
        }
        for (id, state) in &edits.states {
            match state {
                Some(state) => self.states.objects.insert(*id, state.clone()),
                None => self.states.objects.remove(id),
            };
        }
    }

    pub fn needing_sync(&self) -> BTreeSet<u32> {
        let tables = self.states.needing_sync();
        tables.iter().map(|table| table.0 as u32).collect()
    }
}

/// Whose transaction it is, which decides who gives way over a lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Loader,
    Worker,
}

/// A transaction that is open or prepared.
pub struct Txn {
    pub owner: Owner,
    /// They are its locks too.
    pub operations: Vec<Operation>,
    /// For each savepoint, how many operations came before it.
    pub savepoints: Vec<usize>,
    /// What a batch stores, and the entry of the txn map that it removes.
    pub batch_end: Option<(Stored, Option<SourceTxnId>)>,
    /// Set once it is prepared.
    pub gid: Option<String>,
}

/// What a reader of the target could see after a commit.
pub struct Sighting {
    pub data: Database,
    pub position: Position,
    /// The transactions in the txn map that have committed here.
    pub committed_entries: Vec<SourceTxnId>,
    pub needing_sync: BTreeSet<u32>,
    pub is_view_stale: bool,
}

/// When the connections break.
#[derive(Clone, Copy)]
pub struct Fuse {
    pub calls_left: u32,
    /// Whether the last call takes effect, so that only its answer is lost.
    pub loses_answer: bool,
}

pub struct Server {
    pub data: Database,
    /// Each skipped table as it was when it was skipped, or `None` if it had not been made.
    pub frozen: BTreeMap<u32, Option<Table>>,
    /// Whether the view was last refreshed while its table needed a sync.
    is_view_stale: bool,
    pub stored: Stored,
    pub map: BTreeMap<SourceTxnId, TargetTxnId>,
    pub lane_ends: BTreeMap<u16, LaneEnd>,
    pub open: BTreeMap<TargetTxnId, Txn>,
    /// For each transaction that was ever begun, whether it has committed.
    committed: Vec<bool>,
    pub can_prepare: bool,
    /// Only connections that were made in this epoch work.
    epoch: u64,
    pub fuse: Option<Fuse>,
    /// Those that have not been checked yet.
    pub sightings: Vec<Sighting>,
    pub hazards: Hazards,
}

impl Server {
    pub fn new(can_prepare: bool) -> Self {
        let records = records::first_copy()
            .into_iter()
            .map(|record| (record.id(), record))
            .collect();
        Self {
            data: Database::default(),
            frozen: BTreeMap::new(),
            is_view_stale: false,
            stored: Stored {
                progress: Progress::default(),
                records,
                states: States::default(),
            },
            map: BTreeMap::new(),
            open: BTreeMap::new(),
            committed: Vec::new(),
            can_prepare,
            epoch: 0,
            lane_ends: BTreeMap::new(),
            fuse: None,
            sightings: Vec::new(),
            hazards: Hazards::default(),
        }
    }

    /// Breaks every connection, which aborts all but the prepared transactions.
    pub fn disconnect_all(&mut self) {
        self.epoch += 1;
        self.open.retain(|_, txn| txn.gid.is_some());
    }

    pub fn begin(&mut self, owner: Owner) -> TargetTxnId {
        let id = TargetTxnId(self.committed.len() as u64);
        self.committed.push(false);
        self.open.insert(
            id,
            Txn {
                owner,
                operations: Vec::new(),
                savepoints: Vec::new(),
                batch_end: None,
                gid: None,
            },
        );
        id
    }

    pub fn txn(&mut self, id: TargetTxnId) -> Result<&mut Txn> {
        self.open
            .get_mut(&id)
            .ok_or_else(|| Error::transient("the session was terminated"))
    }

    pub fn has_unfinished_lanes(&self) -> bool {
        let position = self.stored.progress.checkpoint.position;
        self.lane_ends.values().any(|end| end.until > position)
    }

    pub fn has_committed(&self, id: TargetTxnId) -> bool {
        self.committed[id.0 as usize]
    }

    pub fn prepared(&self, gid: &str) -> Option<TargetTxnId> {
        let (id, _) = self
            .open
            .iter()
            .find(|(_, txn)| txn.gid.as_deref() == Some(gid))?;
        Some(*id)
    }

    /// The data as a transaction sees it.
    pub fn seen_by(&mut self, id: TargetTxnId) -> Result<Database> {
        self.txn(id)?;
        Ok(self.data.with(&self.open[&id].operations))
    }

    /// Runs an operation in a transaction, and on `seen`, which is what that transaction sees.
    pub fn run(
        &mut self,
        id: TargetTxnId,
        seen: &mut Database,
        operation: Operation,
    ) -> Result<()> {
        self.lock(id, &operation)?;
        seen.apply(&operation).map_err(refused)?;
        self.txn(id)?.operations.push(operation);
        Ok(())
    }

    /// As on a real target, a worker's wait times out, and the watchdog rolls back a worker that a
    /// batch waits for.
    fn lock(&mut self, id: TargetTxnId, operation: &Operation) -> Result<()> {
        let owner = self.txn(id)?.owner;
        let is_in_the_way = |other: &TargetTxnId, txn: &Txn| {
            *other != id
                && txn
                    .operations
                    .iter()
                    .any(|held| held.conflicts_with(operation))
        };
        if !self
            .open
            .iter()
            .any(|(other, txn)| is_in_the_way(other, txn))
        {
            return Ok(());
        }
        self.hazards.meet(Hazard::LockConflict);
        if owner == Owner::Worker {
            return Err(Error::failed("the lock timed out").with_code(LOCK_NOT_AVAILABLE));
        }
        self.open.retain(|other, txn| !is_in_the_way(other, txn));
        Ok(())
    }

    pub fn commit(&mut self, id: TargetTxnId) -> Result<()> {
        self.data = self.seen_by(id)?;
        self.committed[id.0 as usize] = true;
        let mut operations = self.open[&id].operations.iter();
        if operations.any(|operation| matches!(operation.action, Action::Refresh)) {
            self.is_view_stale = self.stored.needing_sync().contains(&BASE_TABLE);
        }
        if let Some(txn) = self.open.remove(&id)
            && let Some((stored, passed_entry)) = txn.batch_end
        {
            self.stored = stored;
            self.map.retain(|txn, _| Some(*txn) != passed_entry);
        }
        // Until the loader's own lane has caught up, a reader sees no state of the source's.
        if self.has_unfinished_lanes() {
            return Ok(());
        }
        let committed = self.map.iter().filter(|(_, txn)| self.has_committed(**txn));
        self.sightings.push(Sighting {
            data: self.data.clone(),
            position: self.stored.progress.checkpoint.position,
            committed_entries: committed.map(|(txn, _)| *txn).collect(),
            needing_sync: self.stored.needing_sync(),
            is_view_stale: self.is_view_stale,
        });
        Ok(())
    }
}

pub fn refused(refusal: Refusal) -> Error {
    let code = match refusal {
        Refusal::RowMissing => ROW_MISSING,
        Refusal::Duplicate => UNIQUE_VIOLATION,
        Refusal::Schema => UNDEFINED_TABLE,
    };
    Error::failed(format!("the target refused an operation: {refusal:?}")).with_code(code)
}

#[derive(Clone)]
pub struct Connection {
    pub server: Rc<RefCell<Server>>,
    epoch: u64,
}

impl Connection {
    pub fn to(server: &Rc<RefCell<Server>>) -> Self {
        let epoch = server.borrow().epoch;
        Self {
            server: server.clone(),
            epoch,
        }
    }

    /// One round trip, before or after which the connection may break.
    pub fn call<T>(&self, work: impl FnOnce(&mut Server) -> Result<T>) -> Result<T> {
        let lost = || Error::transient("the connection was lost");
        let server = &mut *self.server.borrow_mut();
        if server.epoch != self.epoch {
            return Err(lost());
        }
        let Some(blown) = server.fuse.take_if(|fuse| fuse.calls_left == 0) else {
            if let Some(fuse) = &mut server.fuse {
                fuse.calls_left -= 1;
            }
            return work(server);
        };
        if blown.loses_answer {
            server.hazards.meet(Hazard::AnswerLost);
            let _unheard = work(server);
        }
        server.disconnect_all();
        Err(lost())
    }
}
