//! Loads one batch, as one target transaction with the checkpoint in it.

mod locks;

use std::time::Instant;

use txferry_core::nullify::Tally;
use txferry_core::{Error, ErrorKind, Result, SourceTxnId};

use super::Loader;
use super::apply::{self, Applied, Task};
use super::retry::{Failure, RetryMode, is_out_of_room};
use super::txn_map::Committed;
use crate::batch::Batch;
use crate::catalog::TxnState;
use crate::cursor::Cursor;
use crate::feed::LoaderState;
use crate::lineage::Landmark;
use crate::model::Model;
use crate::target::{BatchEnd, Progress, Session, Target};

impl<T: Target> Loader<T> {
    pub(super) fn load(&mut self, batch: &Batch, now: Instant) -> Result<()> {
        self.target.batch_started(self.current_at);
        match batch.mapped {
            Some(txn) => self.load_mapped(txn, batch, now)?,
            None => self.load_with_retries(batch, now)?,
        }
        self.target.batch_ended();
        let checkpoint = self.progress.checkpoint;
        self.catalog.prune(checkpoint.replay_from);
        self.prune_log()
    }

    /// Commits a transaction that has a target transaction of its own, and then stores its
    /// position.
    fn load_mapped(&mut self, txn: SourceTxnId, batch: &Batch, now: Instant) -> Result<()> {
        self.announce_commit(batch)?;
        let committed = self.txn_map.commit(
            &mut self.target,
            &mut self.sequencer,
            &self.model,
            txn,
            batch,
        )?;
        let nullified = match committed {
            Committed::Yes { nullified } => nullified,
            Committed::Lost => return self.load_with_retries(batch, now),
        };

        let log = self.feed.log();
        let mut model = self.model.clone();
        if batch.object_events > 0 {
            model.follow_loaded(log, &batch.runs)?;
            model.schema.finish_syncs();
        }
        // The transaction may have begun while these tables still followed.
        for table in model.states().needing_sync() {
            model.disturb(table);
        }
        let mut applied = Applied {
            events: batch.events(),
            nullified,
            ..Applied::default()
        };
        let end = batch.runs.last().map_or(1, |run| run.ids.end);
        Cursor::new(log).read_all(end - 1..end, |id, commit| {
            applied.reach(id, &commit);
            Ok(())
        })?;

        self.target.session().begin()?;
        self.commit(batch, model, applied, Some(txn))?;
        self.txn_map.forget(&mut self.sequencer, txn);
        Ok(())
    }

    /// The target holds a mapped transaction before its checkpoint says so. So the commit is stored
    /// first, lest a source that has lost it go unnoticed.
    fn announce_commit(&mut self, batch: &Batch) -> Result<()> {
        const OPEN_AND_COMMIT: u64 = 2;
        if batch.events() <= OPEN_AND_COMMIT {
            return Ok(());
        }
        let end = batch.runs.last().map_or(1, |run| run.ids.end);
        Cursor::new(self.feed.log()).read_all(end - 1..end, |_, commit| {
            self.progress.last_commit = Landmark::of(&commit);
            Ok(())
        })?;
        self.target.store_time(&self.progress)
    }

    fn load_with_retries(&mut self, batch: &Batch, now: Instant) -> Result<()> {
        let mut batch = if batch.is_of_sequences {
            self.set_sequences_in_pieces(batch)?
        } else {
            batch.clone()
        };
        let mut attempts = self.retries.start_batch(self.job.nullify, now);
        loop {
            let mut model = self.model.clone();
            let error = match self.try_load(&batch, &attempts.mode, &mut model) {
                Ok(()) => break,
                Err(error) if error.kind() == ErrorKind::Failed => error,
                Err(error) => return Err(error),
            };
            let table = self.target.session().take_failed_table();
            self.target.session().roll_back()?;
            if is_out_of_room(&error)
                && let Some(half) = self.halve(&batch)?
            {
                tracing::debug!("loading a batch in halves: {error}");
                batch = half;
                continue;
            }
            self.retries.retry(
                &mut attempts,
                Failure {
                    error,
                    table,
                    model: &model,
                },
            )?;
        }
        self.retries.finish_batch(attempts, &self.model, now);
        Ok(())
    }

    fn try_load(&mut self, batch: &Batch, mode: &RetryMode, model: &mut Model) -> Result<()> {
        let task = Task {
            log: self.feed.log(),
            catalog: &self.catalog,
            tuning: &self.tuning,
            runs: &batch.runs,
            mode,
            state: TxnState::Committed,
            has_object_events: batch.object_events > 0,
            is_replay: false,
        };
        let session = self.target.session();
        session.begin()?;
        let applied = apply::apply(session, model, &task)?;
        session.run_ddl(model.schema.finish_syncs())?;
        self.commit(batch, model.clone(), applied, None)
    }

    /// Stores the model and the checkpoint in the open transaction, and commits it.
    fn commit(
        &mut self,
        batch: &Batch,
        mut model: Model,
        applied: Applied,
        passed_entry: Option<SourceTxnId>,
    ) -> Result<()> {
        let reached = applied
            .reached
            .ok_or_else(|| Error::failed("a batch ends without a commit"))?;
        if batch.object_events > 0 {
            model.keep_receivers_together();
        }
        let rest = batch.after(reached.event);
        self.dropped.merge(&self.sequencer.take_dropped());
        let events = applied.events + self.dropped.total();
        let mut nullified = applied.nullified;
        nullified.merge(&self.dropped);
        let decodes_cut_short = self.job.monitor.update(|now| now.decodes_cut_short);

        let before = self.progress;
        let position = reached.position.max(before.checkpoint.position);
        let after = Progress {
            checkpoint: self
                .sequencer
                .checkpoint(position, reached.event, rest.as_ref()),
            current_at: self.fresh_as_of(reached.time),
            last_commit: before.last_commit.max(applied.last_commit),
            events_read: before.events_read + events,
            events_nullified: before.events_nullified + nullified.total(),
            decodes_cut_short: before.decodes_cut_short
                + (decodes_cut_short - self.decodes_cut_short),
        };
        self.target.store_batch_end(BatchEnd {
            model: &model,
            before: &before,
            after: &after,
            passed_entry,
        })?;
        self.target.session().commit()?;

        self.held.follow(&model, after.checkpoint);
        let edits = model.take_edits();
        for warning in &edits.warnings {
            tracing::warn!("{warning}");
        }
        self.model = model;
        self.progress = after;
        self.current_at = after.current_at;
        self.dropped = Tally::default();
        self.decodes_cut_short = decodes_cut_short;
        self.sequencer.advance(after.checkpoint);
        if let Some(rest) = rest {
            self.sequencer.put_back(rest);
        }

        self.job.monitor.update(|now| {
            now.count(events, &nullified);
            for (table, rows) in &applied.written {
                now.table(&self.model.name(*table)).changes_applied += rows;
            }
        });
        self.send_feedback(LoaderState::Loading);
        self.show_lag();
        Ok(())
    }
}
