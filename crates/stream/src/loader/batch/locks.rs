//! Keeps a batch within the locks that the target has room for.
//!
//! A transaction holds a lock on each table that it makes or writes, and on each sequence that it
//! sets, and a stock server has room for a few thousand. Each of the source's transactions has
//! fitted there, so a batch that does not is cut between two of them.

use txferry_core::event::Kind;
use txferry_core::nullify::Tally;
use txferry_core::{EventId, Result};

use crate::batch::{Batch, EventRun, SEQUENCES_AT_ONCE};
use crate::catalog::TxnState;
use crate::cursor::Cursor;
use crate::loader::Loader;
use crate::loader::apply::{self, Task};
use crate::loader::retry::RetryMode;
use crate::target::{Session, Target};

impl<T: Target> Loader<T> {
    /// Puts back the later half of a batch's transactions, and returns the earlier. Returns `None`
    /// if it has only one.
    pub(super) fn halve(&mut self, batch: &Batch) -> Result<Option<Batch>> {
        let mut commits = Vec::new();
        let mut cursor = Cursor::new(self.feed.log());
        for run in &batch.runs {
            cursor.read_all(run.ids.clone(), |id, event| {
                if event.kind == Kind::CommitTxn {
                    commits.push(id);
                }
                Ok(())
            })?;
        }
        let Some(middle) = (commits.len() / 2).checked_sub(1).map(|at| commits[at]) else {
            return Ok(None);
        };
        if let Some(later) = batch.after(middle) {
            self.sequencer.put_back(later);
        }
        Ok(Some(batch.until(middle)))
    }

    /// Sets most of the values of a batch that has nothing but sequences, a piece to a transaction,
    /// and returns the rest. No rollback undoes such a value anyway, and after a crash they are all
    /// set again.
    pub(super) fn set_sequences_in_pieces(&mut self, batch: &Batch) -> Result<Batch> {
        let mut rest = batch.clone();
        while rest.events() > SEQUENCES_AT_ONCE {
            let ids = rest.runs.iter().flat_map(|run| run.ids.clone());
            let last = ids.take(SEQUENCES_AT_ONCE as usize).last();
            let last = EventId(last.unwrap_or_default());
            self.load_without_checkpoint(&rest.until(last).runs)?;
            rest = rest.after(last).unwrap_or_default();
        }
        Ok(rest)
    }

    fn load_without_checkpoint(&mut self, runs: &[EventRun]) -> Result<()> {
        let task = Task {
            log: self.feed.log(),
            catalog: &self.catalog,
            tuning: &self.tuning,
            runs,
            mode: &RetryMode::default(),
            state: TxnState::Committed,
            has_object_events: false,
            is_replay: false,
        };
        let session = self.target.session();
        session.begin()?;
        let applied = apply::apply(session, &mut self.model.clone(), &task);
        let applied = applied.and_then(|applied| session.commit().map(|()| applied));
        let events = applied.inspect_err(|_| drop(session.roll_back()))?.events;
        self.progress.events_read += events;
        self.job
            .monitor
            .update(|now| now.count(events, &Tally::default()));
        Ok(())
    }
}
