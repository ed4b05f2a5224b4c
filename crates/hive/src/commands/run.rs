//! `run`: batch after batch, from the source straight to the target.
//!
//! The source's notification log is the log, and the target holds the position, so no local file
//! matters.

use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_job::{Job, State, outlive};

use crate::Hive;
use crate::apply::checkpoint::Checkpoint;
use crate::apply::{self, Target};
use crate::capture::{Request, Source};
use crate::commands::lock::Lock;
use crate::files::Files;
use crate::files::sync::FileOrigin;
use crate::image::{Cursor, SyncExtent};
use crate::metastore::Metastore;

const POLL: Duration = Duration::from_millis(100);
/// How soon an abort that the source did not log is found.
const OPEN_TXNS_EVERY: Duration = Duration::from_secs(1);
/// A position that only other databases have moved is stored this often.
const IDLE_SAVE_EVERY: Duration = Duration::from_secs(5);
/// External tables are listed this often, or more rarely if that would take over a tenth of the
/// time.
const RESCAN_EVERY: Duration = Duration::from_secs(10);
/// A command that ends by itself goes back so often for what changed while it was being copied.
pub const MAX_PASSES: u32 = 20;

pub fn run(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<()> {
    let (_lock, files) = (Lock::take(job)?, Files::new(job, &hive.copy));
    let (mut source, mut target) = (
        Metastore::new("source", from, &job.stop)?,
        Target::new(job, &files, to)?,
    );
    if job.until_caught_up {
        both(|| source.connect(), || target.metastore.connect())?;
    }
    let mut wants_bootstrap = hive.bootstrap;
    outlive(job, || {
        let (identity, found) = both(|| source.identity(), || target.checkpoint())?;
        let selection = hive.selection(job, found.as_ref())?;
        let mut source = Source {
            metastore: &mut source,
            job,
            files: &files,
            selection: selection.clone(),
        };
        target.expect_reachable()?;
        let checkpoint = match found {
            Some(found) if !wants_bootstrap => found.expect_source(&identity).map(|()| found)?,
            found => {
                let checkpoint =
                    Checkpoint::new(identity, selection, source.start()?, found.as_ref());
                target.begin(&checkpoint)?;
                wants_bootstrap = false;
                checkpoint
            }
        };
        Runner {
            job,
            source,
            target: &mut target,
            stored: checkpoint.clone(),
            checkpoint,
            stored_at: Instant::now(),
        }
        .run()
    })
}

/// One call at each end, at the same time.
fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        Ok((
            first
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            second?,
        ))
    })
}

struct Runner<'a, 'b> {
    job: &'a Job,
    source: Source<'a>,
    target: &'a mut Target<'b>,
    checkpoint: Checkpoint,
    /// What the target has, which may be older.
    stored: Checkpoint,
    stored_at: Instant,
}

impl Runner<'_, '_> {
    fn run(&mut self) -> Result<()> {
        self.owe_missing_tables()?;
        let (mut passes, mut rescan_at) = (0, Instant::now());
        loop {
            let (started, was_bootstrap) = (Instant::now(), self.checkpoint.cursor.owes_everything);
            let rescan_external =
                started >= rescan_at && (passes == 0 || !self.job.until_caught_up);
            if was_bootstrap {
                tracing::info!("copying {}", self.checkpoint.selection.scope.label());
                self.job.monitor.update(|now| now.state = State::Copying);
            }
            self.pass(
                Request {
                    rescan_external,
                    keep_events: false,
                },
                passes == 0,
            )?;
            passes += 1;
            if rescan_external {
                rescan_at = Instant::now()
                    + RESCAN_EVERY.max(started.elapsed() * if was_bootstrap { 1 } else { 10 });
            }
            let cursor = &self.checkpoint.cursor;
            if cursor.owes_nothing() && (self.job.until_caught_up || passes == 1) {
                tracing::info!("caught up at event {}", cursor.position);
            }
            match self.job.until_caught_up {
                true if cursor.owes_nothing() => return Ok(()),
                true if passes >= MAX_PASSES => return Err(never_settles(cursor)),
                true => {}
                false => self.wait(rescan_at)?,
            }
        }
    }

    /// A table that someone has dropped on the target is copied again.
    fn owe_missing_tables(&mut self) -> Result<()> {
        if self.checkpoint.cursor.owes_everything {
            return Ok(());
        }
        let selection = &self.checkpoint.selection;
        let list = || {
            selection
                .databases()
                .iter()
                .map(|db| self.source.metastore.table_names(db))
                .collect()
        };
        let (wanted, found): (Vec<_>, _) = both(list, || {
            apply::tables_in(&mut self.target.metastore, selection)
        })?;
        let found: std::collections::BTreeSet<_> = found.into_iter().collect();
        for db in selection
            .databases()
            .into_iter()
            .map(|db| selection.db_on_target(db))
        {
            if found.iter().all(|table| table.db != db)
                && self.target.metastore.database(db)?.is_none()
            {
                self.checkpoint.cursor.owes_everything = true;
            }
        }
        for name in wanted
            .iter()
            .flatten()
            .filter(|it| selection.contains(it) && !found.contains(&selection.on_target(it)))
        {
            self.checkpoint.cursor.owe(name, &SyncExtent::whole());
        }
        Ok(())
    }

    fn pass(&mut self, request: Request, is_first: bool) -> Result<()> {
        let batch = self.source.batch(&self.checkpoint.cursor, request)?;
        let is_due = !batch.image.is_empty()
            || self.job.until_caught_up
            || self.stored_at.elapsed() >= IDLE_SAVE_EVERY;
        if is_due && !is_first && self.target.checkpoint()?.as_ref() != Some(&self.stored) {
            return Err(Error::failed(
                "another txferry has loaded into this replication, or has dropped it",
            )
            .with_help("let only one run or load work under each --name"));
        }
        self.checkpoint = self
            .target
            .apply(&self.checkpoint, &batch.image, FileOrigin::Source)?;
        if is_due {
            if self.target.stored() != Some(&self.checkpoint) {
                self.target.save(&self.checkpoint)?;
            }
            (self.stored, self.stored_at) = (self.checkpoint.clone(), Instant::now());
        }
        let open_txns = self.target.open_pairs().map(<[_]>::to_vec);
        self.job.monitor.update(|now| {
            now.count(batch.image.events_read, &batch.tally);
            (now.state, now.lag_seconds, now.blocked_by) = (State::Following, 0.0, None);
            open_txns.into_iter().for_each(|txns| now.open_txns = txns);
        });
        Ok(())
    }

    /// Until there may be something to do.
    fn wait(&mut self, rescan_at: Instant) -> Result<()> {
        let (cursor, now) = (&self.checkpoint.cursor, Instant::now());
        let mut deadline = rescan_at;
        if !cursor.open.is_empty() || !cursor.owes_nothing() {
            deadline = deadline.min(now + OPEN_TXNS_EVERY);
        }
        if self.stored != self.checkpoint {
            deadline = deadline.min(self.stored_at + IDLE_SAVE_EVERY);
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

pub fn never_settles(cursor: &Cursor) -> Error {
    let names: Vec<String> = cursor
        .owed
        .iter()
        .take(5)
        .map(|(name, _)| name.to_string())
        .collect();
    Error::failed(format!(
        "{} changed on the source each time that it was being copied",
        names.join(", ")
    ))
    .with_note("everything else has been carried")
    .with_help("run this again when it is quieter")
}
