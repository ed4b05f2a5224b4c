//! A streaming worker loads a transaction that is still open or prepared on the source, in a target
//! transaction of its own.
//!
//! That only saves time. After any failure the target transaction is rolled back, and the source's
//! is loaded whole at its commit.
//!
//! The loader assigns the transaction's events as they stand, and the worker makes the target
//! match. Each piece that may hold a subtransaction starts with a savepoint. When events that were
//! loaded are taken back, the worker rolls back to the savepoint before them and loads again what
//! is left. That is what lets a piece be netted.

use std::sync::Arc;

use txferry_core::{Error, ErrorKind, EventId, Result};
use txferry_job::Monitor;
use txferry_log::Log;

use super::apply::{self, Applied, Task};
use super::retry::RetryMode;
use crate::batch::EventRun;
use crate::catalog::{Catalog, CatalogTxn, TxnState};
use crate::id_set::IdSet;
use crate::model::Model;
use crate::shape::Shape;
use crate::target::Session;
use crate::tuning::Tuning;

/// Runs streaming workers beside the loader.
pub trait Spawner<S> {
    fn spawn(&self, worker: StreamingWorker<S>) -> Result<Box<dyn WorkerHandle<S>>>;
}

/// A running worker. Dropping the handle stops it, which aborts its target transaction.
pub trait WorkerHandle<S> {
    /// Replaces any assignment that the worker has not taken up yet.
    fn assign(&mut self, assignment: Assignment);

    /// Whether the worker has failed, or has done an assignment with an ending.
    fn has_ended(&self) -> bool;

    /// Waits for a worker that has ended or has been assigned an ending.
    fn join(self: Box<Self>) -> Result<StreamingWorker<S>>;
}

/// What a worker shares with its loader.
#[derive(Clone)]
pub(super) struct WorkerContext {
    pub log: Log,
    pub catalog: Arc<Catalog<Shape>>,
    pub nullify: bool,
    pub monitor: Monitor,
    pub tuning: Tuning,
}

/// What a worker is to make its target transaction hold.
#[derive(Clone)]
pub struct Assignment {
    pub(super) events: IdSet,
    /// What the target holds without this transaction.
    pub(super) committed: Model,
    pub(super) has_object_events: bool,
    pub(super) has_subtxns: bool,
    pub(super) ending: Option<Ending>,
}

#[derive(Clone)]
pub(super) enum Ending {
    Commit,
    Prepare { gid: String },
}

/// What became of a worker's transaction in an assignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Worked {
    /// It waits for the next assignment.
    StillOpen,
    /// It was committed or prepared, and the session is idle.
    Ended,
}

pub struct StreamingWorker<S> {
    pub session: S,
    pub(super) counts: Applied,
    context: WorkerContext,
    txn: CatalogTxn,
    /// A committed model, with this transaction's own changes.
    model: Model,
    /// The generation of that committed model. `None` if the model must be made anew.
    based_on: Option<u64>,
    loaded: IdSet,
    /// For each savepoint, the first event that was loaded after it.
    savepoints: Vec<EventId>,
}

impl<S: Session> StreamingWorker<S> {
    /// `session` has begun the target transaction.
    pub(super) fn new(
        session: S,
        context: WorkerContext,
        txn: CatalogTxn,
        committed: &Model,
    ) -> Self {
        Self {
            session,
            counts: Applied::default(),
            context,
            txn,
            model: committed.clone(),
            based_on: Some(committed.generation),
            loaded: IdSet::default(),
            savepoints: Vec::new(),
        }
    }

    /// Whether the loader has read the abort of this worker's transaction.
    pub fn has_aborted(&self) -> bool {
        self.txn.has_aborted()
    }

    /// Does one assignment. After an error the worker is to be dropped.
    pub fn work(&mut self, assignment: &Assignment) -> Result<Worked> {
        match self.load(assignment) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::TransactionRollback => {
                self.context
                    .monitor
                    .update(|now| now.decodes_cut_short += 1);
                if self.has_aborted() || assignment.ending.is_some() {
                    return Err(error);
                }
                // Only a subtransaction has aborted, and the next assignment will be without it.
                self.roll_back_to(self.loaded.end())?;
            }
            Err(error) => return Err(error),
        }
        let Some(ending) = &assignment.ending else {
            return Ok(Worked::StillOpen);
        };
        self.session.run_ddl(self.model.schema.finish_syncs())?;
        match ending {
            Ending::Commit => self.session.commit()?,
            Ending::Prepare { gid } => self.session.prepare(gid)?,
        }
        Ok(Worked::Ended)
    }

    fn load(&mut self, assignment: &Assignment) -> Result<()> {
        if let Some(first_undone) = self.loaded.first_missing_from(&assignment.events) {
            self.roll_back_to(first_undone)?;
        }
        self.rebase_model(assignment)?;
        let piece = assignment.events.clone().split_off(self.loaded.end());
        if piece.is_empty() {
            return Ok(());
        }
        if assignment.has_subtxns {
            self.set_savepoint()?;
        }
        let task = Task {
            log: &self.context.log,
            catalog: &self.context.catalog,
            tuning: &self.context.tuning,
            runs: &self.runs(&piece),
            mode: &RetryMode {
                nullify: self.context.nullify,
                ..RetryMode::default()
            },
            state: TxnState::Uncommitted,
            has_object_events: assignment.has_object_events,
            is_replay: false,
        };
        let applied = apply::apply(&mut self.session, &mut self.model, &task)?;
        self.session.wait()?;
        self.counts.add_counts(&applied);
        self.loaded = assignment.events.clone();
        Ok(())
    }

    /// Other transactions may have committed schema changes since the last assignment.
    fn rebase_model(&mut self, assignment: &Assignment) -> Result<()> {
        if self.based_on == Some(assignment.committed.generation) {
            return Ok(());
        }
        self.model = assignment.committed.clone();
        self.based_on = Some(assignment.committed.generation);
        if assignment.has_object_events {
            let runs = self.runs(&self.loaded);
            self.model.follow_loaded(&self.context.log, &runs)?;
        }
        Ok(())
    }

    fn runs(&self, events: &IdSet) -> Vec<EventRun> {
        let run = |ids| EventRun {
            ids,
            txn: Some(self.txn.clone()),
        };
        events.runs().iter().cloned().map(run).collect()
    }

    /// When there are as many savepoints as may be, the newest is replaced.
    fn set_savepoint(&mut self) -> Result<()> {
        if self.savepoints.last() == Some(&self.loaded.end()) {
            return Ok(());
        }
        if self.savepoints.len() == self.context.tuning.max_savepoints {
            self.savepoints.pop();
            self.session.release_savepoint(self.savepoints.len())?;
        }
        self.session.savepoint(self.savepoints.len())?;
        self.savepoints.push(self.loaded.end());
        Ok(())
    }

    /// Undoes at least the events from `first` on.
    fn roll_back_to(&mut self, first: EventId) -> Result<()> {
        let kept = self
            .savepoints
            .partition_point(|savepoint| *savepoint <= first);
        self.savepoints.truncate(kept);
        let Some(&start) = self.savepoints.last() else {
            return Err(Error::failed("there is no savepoint to go back to"));
        };
        self.session.roll_back_to_savepoint(kept - 1)?;
        self.loaded.split_off(start);
        self.based_on = None;
        Ok(())
    }
}
