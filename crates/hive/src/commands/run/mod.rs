//! `run`: batch after batch, from the source straight to the target.
//!
//! The source keeps the notification log, and the target holds the checkpoint, so no local file
//! matters.

mod scans;
mod start;

use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::{FolderLock, Job, State, retry_transient, workers};

use self::scans::Scans;
use self::start::Start;
use super::{MAX_BATCHES, expect_all_read, lock, never_settles, warn_of_unread};
use crate::Hive;
use crate::apply::{Checkpoint, Leftover, RequestKind, Target};
use crate::capture::{BatchOptions, Scan, Source};
use crate::files::{FileOrigin, Files};
use crate::image::{Cursor, Repair, Skipped, Sweep, SyncExtent, SyncLevel};
use crate::metastore::Metastore;
use crate::model::TableName;

/// How often an idle run asks the source for its latest event.
const POLL: Duration = Duration::from_millis(100);
/// While transactions are open or tables are pending, a batch is read this often even without
/// events. That finds the aborts that the source does not log.
const UNSETTLED_BATCH_EVERY: Duration = Duration::from_secs(1);
/// An idle run looks for requests this often.
const IDLE_BATCH_EVERY: Duration = Duration::from_secs(3);
/// A position that only the events of other databases have moved is saved this often.
const IDLE_SAVE_EVERY: Duration = Duration::from_secs(5);
/// If nothing else changes, the time of a checkpoint moves in steps of so many seconds.
const IDLE_TIME_STEP: u64 = 60;

pub fn run(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<()> {
    expect_all_read(&run_with(&lock::take(job)?, hive, job, from, to)?.unread)
}

/// Returns the cursor at which it has caught up.
pub fn run_with(
    _lock: &FolderLock,
    hive: &Hive,
    job: &Job,
    from: &str,
    to: &str,
) -> Result<Cursor> {
    let files = Files::new(job, &hive.copy);
    let mut metastore = Metastore::new("source", from, &job.stop)?;
    let mut target = Target::new(job, &files, to)?;
    if job.until_caught_up {
        // A run that is meant to end does not wait for a metastore that is down at its start.
        concurrently(|| metastore.connect(), || target.metastore.connect())?;
    }
    let mut wants_fresh_start = hive.bootstrap || hive.reconcile;
    retry_transient(job, || {
        let (identity, found) = concurrently(|| metastore.identity(), || target.read_checkpoint())?;
        target.expect_reachable()?;
        let mut start = Start {
            hive,
            job,
            files: &files,
            source: &mut metastore,
            target: &mut target,
            identity,
        };
        let checkpoint = match found {
            Some(found) if !wants_fresh_start => start.resume(found)?,
            found => start.afresh(found)?,
        };
        wants_fresh_start = false;
        let Sweep { after, copied, .. } = &checkpoint.cursor.sweep;
        let reads_all = checkpoint.cursor.needs_bootstrap && after.is_none() && copied.is_none();
        let mut runner = Runner {
            job,
            source: Source {
                metastore: &mut metastore,
                job,
                files: &files,
                selection: checkpoint.selection.clone(),
                skipped: Skipped::default(),
            },
            target: &mut target,
            saved: checkpoint.clone(),
            saved_at: Instant::now(),
            checkpoint,
            has_applied: false,
            scans: Scans::new(reads_all),
        };
        if reads_all
            && runner.checkpoint.generation > 1
            && !runner.checkpoint.cursor.is_reconciling()
        {
            runner.drop_earlier_copies()?;
        }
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
    has_applied: bool,
    scans: Scans,
}

impl Runner<'_, '_> {
    fn run(&mut self) -> Result<Cursor> {
        if self.checkpoint.cursor.needs_bootstrap {
            let verb = if self.checkpoint.cursor.is_reconciling() {
                "reconciling"
            } else {
                "copying"
            };
            tracing::info!("{verb} {}", self.checkpoint.selection.scope.label());
        }
        let mut has_caught_up = false;
        let mut retries = 0;
        loop {
            let unread_before = self.checkpoint.cursor.unread.clone();
            self.take_requests()?;
            self.carry()?;
            let cursor = &self.checkpoint.cursor;
            if cursor.needs_bootstrap || self.scans.is_under_way() {
                continue;
            }
            if !self.job.until_caught_up {
                if cursor.is_settled() && !std::mem::replace(&mut has_caught_up, true) {
                    tracing::info!("caught up at event {}", cursor.position);
                }
                self.wait_for_work()?;
                continue;
            }
            // A folder is missing for a moment when its partition is dropped or overwritten.
            let is_unread_new = cursor.unread.iter().any(|it| !unread_before.contains(it));
            retries += 1;
            if cursor.is_settled() && (!is_unread_new || retries == MAX_BATCHES) {
                tracing::info!("caught up at event {}", cursor.position);
                return Ok(cursor.clone());
            } else if retries == MAX_BATCHES {
                return Err(never_settles(cursor));
            } else if is_unread_new {
                self.scans.current = Scan::Unread;
            }
        }
    }

    /// A bootstrap that does not reconcile starts from nothing.
    fn drop_earlier_copies(&mut self) -> Result<()> {
        self.target.read_requests()?;
        self.target
            .clear_leftovers(&self.checkpoint, |_, was_made_here| {
                Ok(if was_made_here {
                    Leftover::Dropped
                } else {
                    Leftover::Stays
                })
            })
    }

    /// Learns what is skipped, and makes the object of each resync pending.
    fn take_requests(&mut self) -> Result<()> {
        let mut requests = self.target.read_requests()?;
        requests.retain(|it| it.kind == RequestKind::Resync);
        let skipped = self.target.skipped.clone();
        for request in &requests {
            let Some((table, partition)) = TableName::parse(&request.object) else {
                continue;
            };
            // The resync is about to remove the skip.
            if skipped.contains(&table, partition) {
                continue;
            }
            let mut extent = match partition {
                Some(_) => SyncExtent::of(partition, SyncLevel::Mirror),
                None => SyncExtent::whole(),
            };
            (extent.statistics, extent.repair) = (true, Repair::Bytes);
            self.checkpoint.cursor.add_pending(&table, &extent);
            self.expect_no_other_writer()?;
            self.save()?;
            self.target.remove_request(request)?;
        }
        self.source.skipped = skipped;
        Ok(())
    }

    /// Reads a batch, applies it, and saves the checkpoint if that is due.
    fn carry(&mut self) -> Result<()> {
        let before = self.checkpoint.clone();
        let is_bootstrap = before.cursor.needs_bootstrap;
        if is_bootstrap {
            self.job.monitor.update(|now| now.state = State::Copying);
        } else if !self.job.until_caught_up {
            self.scans.start_if_due();
        }
        let options = BatchOptions {
            scan: if is_bootstrap {
                Scan::None
            } else {
                self.scans.current
            },
            scan_after: self.scans.after.clone(),
            in_steps: true,
            keep_events: false,
        };
        let mut batch = self.source.batch(&before.cursor, &options)?;
        let must_save = !batch.image.is_empty()
            || is_bootstrap
            || self.job.until_caught_up
            || self.saved_at.elapsed() >= IDLE_SAVE_EVERY;
        if must_save && self.has_applied {
            self.expect_no_other_writer()?;
        }
        self.checkpoint = self
            .target
            .apply(&before, &mut batch.image, FileOrigin::Source)?;
        self.has_applied = true;
        if before.cursor.is_reconciling() && !self.checkpoint.cursor.needs_bootstrap {
            start::clear_after_reconcile(self.source.metastore, self.target, &self.checkpoint)?;
        }
        if !is_bootstrap {
            self.scans.advance(batch.scan_after);
        }
        self.hold_time_while_idle(&before);
        if must_save {
            self.save()?;
        }
        if !self.job.until_caught_up || self.checkpoint.cursor.unread == before.cursor.unread {
            warn_of_unread(self.source.files, &self.checkpoint.cursor);
        }
        self.job.monitor.update(|now| {
            now.count(batch.image.events_read, &batch.tally);
            if !self.checkpoint.cursor.needs_bootstrap {
                now.state = State::Following;
            }
            now.lag_seconds = 0.0;
            now.blocked_by = None;
            if let Some(open_txns) = self.target.open_txns() {
                now.open_txns = open_txns.to_vec();
            }
        });
        Ok(())
    }

    /// Each save is an event in the target's own log, so the time alone causes few.
    fn hold_time_while_idle(&mut self, before: &Checkpoint) {
        let is_idle = self.checkpoint.cursor == before.cursor && !self.job.until_caught_up;
        let times = self.checkpoint.as_of.zip(before.as_of);
        if is_idle && times.is_some_and(|(now, then)| now.abs_diff(then) < IDLE_TIME_STEP) {
            self.checkpoint.as_of = before.as_of;
        }
    }

    fn save(&mut self) -> Result<()> {
        if self.target.stored_checkpoint() != Some(&self.checkpoint) {
            self.target.save_checkpoint(&self.checkpoint)?;
        }
        self.saved = self.checkpoint.clone();
        self.saved_at = Instant::now();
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
        let mut deadline = self.scans.next_at().min(Instant::now() + IDLE_BATCH_EVERY);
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
