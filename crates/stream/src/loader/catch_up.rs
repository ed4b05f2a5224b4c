//! Brings tables back into the stream, after their rows have been made equal to the source's at one
//! position.
//!
//! The loader goes on meanwhile, and passes over those tables' rows. It keeps the log from where
//! they stopped following, so that it can read their changes after that position again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Instant;

use txferry_core::event::Kind;
use txferry_core::{Error, ErrorKind, EventId, ObjectId, Position, Result};

use super::Loader;
use super::apply::{self, Task};
use super::retry::{Failure, RetryMode};
use crate::batch::{Batch, Checkpoint};
use crate::catalog::{Catalog, TxnState};
use crate::cursor::{Cursor, GO_ON};
use crate::model::Model;
use crate::sequencer::Sequencer;
use crate::shape::Shape;
use crate::target::{BatchEnd, Session, Target};

/// What a loader remembers for the tables that need a sync.
#[derive(Default)]
pub(super) struct Held {
    /// The log has every change after this checkpoint.
    pub from: Option<Checkpoint>,
    /// No table's row events tell its whole story from before this position.
    disturbed: BTreeMap<ObjectId, Position>,
    /// No command has been loaded after this position.
    last_command: Position,
}

impl Held {
    pub fn new(model: &Model, checkpoint: Checkpoint) -> Self {
        Self {
            from: model.first_needing_sync().map(|_| checkpoint),
            disturbed: BTreeMap::new(),
            last_command: checkpoint.position,
        }
    }

    /// Takes note of a batch that has been committed. `model` still has its edits.
    pub fn follow(&mut self, model: &Model, checkpoint: Checkpoint) {
        let edits = model.edits();
        if edits.has_commands {
            self.last_command = checkpoint.position;
        }
        if model.first_needing_sync().is_none() {
            self.from = None;
            self.disturbed.clear();
            return;
        }
        self.from.get_or_insert(checkpoint);
        for table in &edits.disturbed {
            self.disturbed.insert(*table, checkpoint.position);
        }
    }
}

impl<T: Target> Loader<T> {
    /// Whether the target's schema is the one that the source had at a position which it has passed.
    pub fn has_schema_of(&self, position: Position) -> bool {
        (self.held.last_command..=self.progress.checkpoint.position).contains(&position)
    }

    /// Whether a table that had the source's rows at `position` could be brought up to date.
    pub fn can_catch_up(&self, table: ObjectId, position: Position) -> bool {
        let held = &self.held;
        self.model.needs_sync(table)
            && position <= self.progress.checkpoint.position
            && held.from.is_some_and(|from| from.position <= position)
            && held.disturbed.get(&table).is_none_or(|at| *at <= position)
    }

    /// Lets the log go that is kept so far, since no table will catch up from before the present.
    pub fn release_held_changes(&mut self) -> Result<()> {
        if let Some(from) = &mut self.held.from {
            *from = self.progress.checkpoint;
        }
        self.prune_log()
    }

    pub(super) fn prune_log(&self) -> Result<()> {
        let kept = self.held.from.unwrap_or(self.ahead.answered);
        // A new loader reads the log from its start, and may not have come that far yet.
        let before = kept.replay_from.min(self.sequencer.next_id());
        self.feed.log().prune(before, kept.position)
    }

    /// Behind a prepared transaction the source sends again what the target has, and no batch comes
    /// of that. Every commit that was read must be loaded.
    pub(super) fn prune_replayed_log(&self) -> Result<()> {
        if !self.sequencer.is_replaying() || self.held.from.is_some() {
            return Ok(());
        }
        let opens = self.sequencer.open_txns().map(|(_, txn)| txn.opened);
        let before = opens.fold(self.sequencer.next_id(), Ord::min);
        let position = self.progress.checkpoint.position;
        self.feed.log().prune(before, position)
    }

    /// Loads the changes of tables that hold the source's rows of `position`, and makes them live,
    /// in one transaction. [`Loader::can_catch_up`] must hold for each.
    pub fn catch_up(
        &mut self,
        tables: &BTreeSet<ObjectId>,
        position: Position,
        now: Instant,
    ) -> Result<()> {
        if !tables
            .iter()
            .all(|table| self.can_catch_up(*table, position))
        {
            return Err(Error::failed(
                "the changes that a table lacks are not at hand",
            ));
        }
        if tables.is_empty() {
            return Ok(());
        }
        let mut attempts = self.retries.start_batch(self.job.nullify, now);
        loop {
            let mut model = self.model.clone();
            let error = match self.try_catch_up(tables, position, &attempts.mode, &mut model) {
                Ok(()) => {
                    self.held.follow(&model, self.progress.checkpoint);
                    model.take_edits();
                    self.model = model;
                    return self.prune_log();
                }
                Err(error) if error.kind() == ErrorKind::Failed => error,
                Err(error) => {
                    // The loader goes on after a deadlock, and notices a lost connection itself.
                    let _ = self.target.session().roll_back();
                    return Err(error);
                }
            };
            let table = self.target.session().take_failed_table();
            self.target.session().roll_back()?;
            let model = &model;
            self.retries.retry(
                &mut attempts,
                Failure {
                    error,
                    table,
                    model,
                },
            )?;
        }
    }

    fn try_catch_up(
        &mut self,
        tables: &BTreeSet<ObjectId>,
        position: Position,
        mode: &RetryMode,
        model: &mut Model,
    ) -> Result<()> {
        let shape = |id: &ObjectId| {
            Some((
                *id,
                Shape::of(model.schema.get(*id)?.clone(), &model.setup)?,
            ))
        };
        let catalog = Catalog::new(tables.iter().filter_map(shape));
        let constraints = tables.iter().flat_map(|table| model.go_live(*table));
        let constraints: Vec<String> = constraints.collect();

        self.target.session().begin()?;
        let mut replay = self.replay_after(position);
        while let Some(batch) = replay.next_batch(self.feed.log())? {
            let task = Task {
                log: self.feed.log(),
                catalog: &catalog,
                tuning: &self.tuning,
                runs: &batch.runs,
                mode,
                state: TxnState::Committed,
                has_object_events: false,
                is_replay: true,
            };
            let applied = apply::apply(self.target.session(), model, &task)?;
            if let Some(rest) = applied
                .reached
                .and_then(|reached| batch.after(reached.event))
            {
                replay.sequencer.put_back(rest);
            }
            self.job.stop.check()?;
        }
        self.target.session().run_ddl(constraints)?;
        self.target.store_batch_end(BatchEnd {
            model,
            before: &self.progress,
            after: &self.progress,
            passed_entry: None,
        })?;
        self.target.session().commit()
    }

    fn replay_after(&self, position: Position) -> Replay {
        let kept_from = self.held.from.unwrap_or_default().replay_from;
        let copied = Checkpoint {
            position,
            ..Checkpoint::default()
        };
        Replay {
            sequencer: Sequencer::new(copied, kept_from.max(self.feed.log().first_id())),
            end: self.sequencer.next_id(),
            last: self.progress.checkpoint.position,
        }
    }
}

/// A second reading of the log, for the transactions that the loader has passed since a position.
struct Replay {
    sequencer: Sequencer,
    /// The first event that is not to be read.
    end: EventId,
    /// The loader's position.
    last: Position,
}

impl Replay {
    fn next_batch(&mut self, log: &txferry_log::Log) -> Result<Option<Batch>> {
        let Self {
            sequencer,
            end,
            last,
        } = self;
        if sequencer.waiting_batches() < 2 {
            let _may_break = Cursor::new(log).read(sequencer.next_id().0..end.0, |id, event| {
                if event.kind == Kind::CommitTxn && event.position > *last {
                    *end = id;
                    return Ok(ControlFlow::Break(()));
                }
                sequencer.accept(&event)?;
                // The first of two batches is complete.
                if sequencer.waiting_batches() > 1 {
                    return Ok(ControlFlow::Break(()));
                }
                GO_ON
            })?;
        }
        Ok(sequencer.take_batch())
    }
}
