//! `run`: batch after batch, from the source straight to the target.
//!
//! The source keeps the notification log, and the target holds the checkpoint, so no local file
//! matters.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::{Job, State, retry_transient, workers};

use super::{MAX_BATCHES, lock, never_settles};
use crate::Hive;
use crate::apply::{Checkpoint, Target};
use crate::capture::{self, BatchOptions, Source};
use crate::files::{FileOrigin, Files};
use crate::image::SyncExtent;
use crate::metastore::Metastore;
use crate::model::TableName;

/// How often an idle run asks the source for its latest event.
const POLL: Duration = Duration::from_millis(100);
/// While transactions are open or tables are pending, a batch is read this often even without
/// events. That finds the aborts that the source does not log.
const UNSETTLED_BATCH_EVERY: Duration = Duration::from_secs(1);
/// A position that only the events of other databases have moved is saved this often.
const IDLE_SAVE_EVERY: Duration = Duration::from_secs(5);
/// External tables are listed this often, or more rarely if that would take over a tenth of the
/// time.
const RESCAN_EVERY: Duration = Duration::from_secs(10);

pub fn run(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<()> {
    let _lock = lock::take(job)?;
    let files = Files::new(job, &hive.copy);
    let mut metastore = Metastore::new("source", from, &job.stop)?;
    let mut target = Target::new(job, &files, to)?;
    if job.until_caught_up {
        // A run that is meant to end does not wait for a metastore that is down at its start.
        concurrently(|| metastore.connect(), || target.metastore.connect())?;
    }
    let mut wants_bootstrap = hive.bootstrap;
    retry_transient(job, || {
        let (identity, found) = concurrently(|| metastore.identity(), || target.read_checkpoint())?;
        let selection = super::selection(hive, &job.scope, found.as_ref())?;
        let source = Source {
            metastore: &mut metastore,
            job,
            files: &files,
            selection: selection.clone(),
        };
        target.expect_reachable()?;
        let checkpoint = match found {
            Some(found) if !wants_bootstrap => {
                found.expect_source(&identity)?;
                found
            }
            found => {
                let position = capture::bootstrap_position(source.metastore, &source.selection)?;
                let fresh =
                    Checkpoint::for_bootstrap(identity, selection, position, found.as_ref());
                target.begin_bootstrap(&fresh)?;
                wants_bootstrap = false;
                fresh
            }
        };
        let mut runner = Runner {
            job,
            source,
            target: &mut target,
            saved: checkpoint.clone(),
            saved_at: Instant::now(),
            checkpoint,
            batches: 0,
            rescan_at: Instant::now(),
        };
        runner.run()
    })
}

/// Makes one call at each end, at the same time.
fn concurrently<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let thread = scope.spawn(first);
        let second = second();
        let first = workers::joined(thread.join());
        Ok((first?, second?))
    })
}

/// A run, from its start or from its last transient error.
struct Runner<'a, 'b> {
    job: &'a Job,
    source: Source<'a>,
    target: &'a mut Target<'b>,
    checkpoint: Checkpoint,
    /// The checkpoint that the target has, which may be older.
    saved: Checkpoint,
    saved_at: Instant,
    /// How many batches have been applied.
    batches: u32,
    /// When the external tables are to be listed next.
    rescan_at: Instant,
}

impl Runner<'_, '_> {
    fn run(&mut self) -> Result<()> {
        if !self.checkpoint.cursor.needs_bootstrap {
            self.mark_missing_tables_pending()?;
        }
        loop {
            self.next_batch()?;
            let cursor = &self.checkpoint.cursor;
            if cursor.is_settled() && (self.job.until_caught_up || self.batches == 1) {
                tracing::info!("caught up at event {}", cursor.position);
            }
            if !self.job.until_caught_up {
                self.wait_for_work()?;
            } else if cursor.is_settled() {
                return Ok(());
            } else if self.batches >= MAX_BATCHES {
                return Err(never_settles(cursor));
            }
        }
    }

    /// A table or a database that someone has dropped on the target is copied again.
    fn mark_missing_tables_pending(&mut self) -> Result<()> {
        let selection = &self.checkpoint.selection;
        let cursor = &mut self.checkpoint.cursor;
        let list_source = || {
            let mut names = Vec::new();
            for db in selection.databases() {
                names.extend(self.source.metastore.table_names(db)?);
            }
            Ok(names)
        };
        let (on_source, on_target) =
            concurrently(list_source, || self.target.selected_tables(selection))?;
        let on_target: BTreeSet<TableName> = on_target.into_iter().collect();
        for db in selection.databases() {
            let db = selection.db_on_target(db);
            let has_tables = on_target.iter().any(|table| table.db == db);
            if !has_tables && self.target.metastore.database(db)?.is_none() {
                cursor.needs_bootstrap = true;
            }
        }
        for name in &on_source {
            if selection.contains(name) && !on_target.contains(&selection.on_target(name)) {
                cursor.add_pending(name, &SyncExtent::whole());
            }
        }
        Ok(())
    }

    /// Carries one batch, with a listing of the external tables if one is due.
    fn next_batch(&mut self) -> Result<()> {
        let started = Instant::now();
        let is_bootstrap = self.checkpoint.cursor.needs_bootstrap;
        let may_rescan = self.batches == 0 || !self.job.until_caught_up;
        let rescan_external = may_rescan && started >= self.rescan_at;
        if is_bootstrap {
            tracing::info!("copying {}", self.checkpoint.selection.scope.label());
            self.job.monitor.update(|now| now.state = State::Copying);
        }
        self.carry(BatchOptions {
            rescan_external,
            keep_events: false,
        })?;
        self.batches += 1;
        if rescan_external {
            // A bootstrap takes far longer than a listing of its external tables will.
            let factor = if is_bootstrap { 1 } else { 10 };
            self.rescan_at = Instant::now() + RESCAN_EVERY.max(started.elapsed() * factor);
        }
        Ok(())
    }

    /// Reads a batch, applies it, and saves the checkpoint if that is due.
    fn carry(&mut self, options: BatchOptions) -> Result<()> {
        let batch = self.source.batch(&self.checkpoint.cursor, options)?;
        let image = &batch.image;
        let must_save = !image.is_empty()
            || self.job.until_caught_up
            || self.saved_at.elapsed() >= IDLE_SAVE_EVERY;
        if must_save && self.batches > 0 {
            self.expect_no_other_writer()?;
        }
        self.checkpoint = self
            .target
            .apply(&self.checkpoint, image, FileOrigin::Source)?;
        if must_save {
            if self.target.stored_checkpoint() != Some(&self.checkpoint) {
                self.target.save_checkpoint(&self.checkpoint)?;
            }
            self.saved = self.checkpoint.clone();
            self.saved_at = Instant::now();
        }
        self.job.monitor.update(|now| {
            now.count(image.events_read, &batch.tally);
            now.state = State::Following;
            now.lag_seconds = 0.0;
            now.blocked_by = None;
            if let Some(open_txns) = self.target.open_txns() {
                now.open_txns = open_txns.to_vec();
            }
        });
        Ok(())
    }

    /// The lock does not keep out a process that has another state folder. Its work shows in the
    /// checkpoint.
    fn expect_no_other_writer(&mut self) -> Result<()> {
        if self.target.read_checkpoint()?.as_ref() != Some(&self.saved) {
            return Err(Error::failed(
                "another txferry has loaded into this replication, or has dropped it",
            )
            .with_help("let only one run or load work under each --name"));
        }
        Ok(())
    }

    /// Waits until the source has a new event, or something else is due.
    fn wait_for_work(&mut self) -> Result<()> {
        let cursor = &self.checkpoint.cursor;
        let mut deadline = self.rescan_at;
        if !cursor.open.is_empty() || !cursor.is_settled() {
            deadline = deadline.min(Instant::now() + UNSETTLED_BATCH_EVERY);
        }
        if self.saved != self.checkpoint {
            deadline = deadline.min(self.saved_at + IDLE_SAVE_EVERY);
        }
        loop {
            self.job.stop.sleep(POLL)?;
            if Instant::now() >= deadline
                || self.source.metastore.latest_notification()? != cursor.position
            {
                return Ok(());
            }
        }
    }
}
