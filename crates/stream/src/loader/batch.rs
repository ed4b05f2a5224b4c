//! Loads one batch, as one target transaction with the checkpoint in it.

mod locks;

use std::time::Instant;

use txferry_core::nullify::Tally;
use txferry_core::{Error, ErrorKind, Result, SourceTxnId};

use super::Loader;
use super::ahead::Receipt;
use super::apply::{self, Applied, Task};
use super::retry::{Failure, RetryMode, is_out_of_room};
use super::txn_map::Committed;
use crate::batch::Batch;
use crate::catalog::TxnState;
use crate::cursor::Cursor;
use crate::lineage::Landmark;
use crate::model::Model;
use crate::target::{BatchEnd, Progress, Session, Target};

impl<T: Target> Loader<T> {
    pub(super) fn load(&mut self, batch: &Batch, now: Instant) -> Result<()> {
        let may_go_ahead = self.may_send_ahead(batch, now);
        if !may_go_ahead {
            self.await_answers(0)?;
        }
        if self.ahead.is_empty() {
            self.target.batch_started(self.current_at);
        }
        match batch.mapped {
            Some(txn) => self.load_mapped(txn, batch, now)?,
            None if may_go_ahead && self.try_ahead(batch, now)? => {}
            None if self.try_in_lanes(batch, now)? => {}
            None => self.load_with_retries(batch, now)?,
        }
        self.forget_finished_lanes();
        if self.ahead.is_empty() {
            self.target.batch_ended();
        }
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
        let counts = match committed {
            Committed::Yes { counts } => *counts,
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
            ..counts
        };
        let end = batch.runs.last().map_or(1, |run| run.ids.end);
        Cursor::new(log).read_all(end - 1..end, |id, commit| {
            applied.reach(id, &commit);
            Ok(())
        })?;

        self.target.session().begin()?;
        self.commit(batch, model, applied, Some(txn), None)?;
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

    /// Returns false if the batch has failed, and is to be loaded in the way that tells why.
    fn try_ahead(&mut self, batch: &Batch, now: Instant) -> Result<bool> {
        let Some(mode) = self
            .retries
            .plain_mode(self.job.nullify, now)
            .filter(|_| !batch.is_of_sequences)
        else {
            self.await_answers(0)?;
            return Ok(false);
        };
        match self.try_load(batch, &mode, &mut self.model.clone(), Some(now)) {
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::debug!("a batch is loaded again, and waited for: {error}");
                self.target.session().take_failed_table();
                self.target.session().roll_back()?;
                self.await_answers(0)?;
                self.be_cautious(now);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn load_with_retries(&mut self, batch: &Batch, now: Instant) -> Result<()> {
        let mut batch = if batch.is_of_sequences {
            self.set_sequences_in_pieces(batch)?
        } else {
            batch.clone()
        };
        let mut attempts = self.retries.start_batch(self.job.nullify, now);
        attempts.mode.loaded.clone_from(&self.unfinished);
        loop {
            let mut model = self.model.clone();
            let error = match self.try_load(&batch, &attempts.mode, &mut model, None) {
                Ok(()) => break,
                Err(error) if error.kind() == ErrorKind::Failed => error,
                Err(error) => return Err(error),
            };
            let table = self.target.session().take_failed_table();
            self.target.session().roll_back()?;
            self.be_cautious(now);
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

    /// With `ahead_at`, which is the present time, the commit is not waited for.
    pub(super) fn try_load(
        &mut self,
        batch: &Batch,
        mode: &RetryMode,
        model: &mut Model,
        ahead_at: Option<Instant>,
    ) -> Result<()> {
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
        match (mode.lanes, ahead_at) {
            (Some(lanes), _) => self.target.begin_lanes(lanes, model)?,
            (None, Some(_)) => self.target.session().begin_ahead()?,
            (None, None) => self.target.session().begin()?,
        }
        let session = self.target.session();
        let applied = apply::apply(session, model, &task)?;
        session.run_ddl(model.schema.finish_syncs())?;
        let Some(lanes) = mode.lanes else {
            return self.commit(batch, model.clone(), applied, None, ahead_at);
        };
        self.commit_lanes(lanes, &applied)?;
        // Only a new loader finds out which lanes have committed.
        let committed = self.commit(batch, model.clone(), applied, None, None);
        committed.map_err(|error| match error.kind() {
            ErrorKind::Failed => error.with_kind(ErrorKind::Transient),
            _ => error,
        })
    }

    /// Stores the model and the checkpoint in the open transaction, and commits it.
    fn commit(
        &mut self,
        batch: &Batch,
        mut model: Model,
        applied: Applied,
        passed_entry: Option<SourceTxnId>,
        ahead_at: Option<Instant>,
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
        // If the position stayed, the next batch could not tell that this one's commit has failed.
        let is_plain = position > before.checkpoint.position && model.edits().is_empty();
        let mut ahead_at = ahead_at.filter(|_| is_plain);
        if ahead_at.is_none() {
            self.target.session().commit()?;
        } else if !self.target.session().commit_ahead()? {
            ahead_at = None;
        }
        if ahead_at.is_none() {
            self.await_answers(0)?;
        }

        self.held.follow(&model, after.checkpoint);
        let edits = model.take_edits();
        for warning in &edits.warnings {
            tracing::warn!("{warning}");
        }
        self.model = model;
        self.progress = after;
        self.dropped = Tally::default();
        self.decodes_cut_short = decodes_cut_short;
        self.sequencer.advance(after.checkpoint);
        if let Some(rest) = rest {
            self.sequencer.put_back(rest);
        }

        let receipt = Receipt {
            checkpoint: after.checkpoint,
            current_at: after.current_at,
            events,
            nullified,
            written: applied.written,
        };
        match ahead_at {
            Some(now) => self.sent_ahead(receipt, now),
            None => self.acknowledge(receipt),
        }
        Ok(())
    }
}
