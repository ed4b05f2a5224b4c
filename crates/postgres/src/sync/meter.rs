//! The progress of a first copy, and its limits, for `run`, `load` and `dump` alike.
//!
//! Rows take far less room in a COPY stream than on disk, or far more if they were compressed. So
//! each range counts for its size on disk, and what has been sent only says how much of it is done.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;
use txferry_core::{ObjectId, Result, Stop};
use txferry_job::{Activity, CopyPhase, CopyProgress, Job, State, Throttle, workers};
use txferry_pgschema::Schema;
use txferry_stream::payload::Time;

use crate::sync::copy_range::CopyRange;

/// About how much more room a row takes on disk than in a COPY stream.
const ROW_OVERHEAD_BYTES: u64 = 24;

/// Tells the job's monitor how far a first copy has come, until it is dropped.
pub struct Meter<'a> {
    job: &'a Job,
    throttle: Throttle,
    tables: Mutex<BTreeMap<ObjectId, TableMeter>>,
}

#[derive(Default)]
struct TableMeter {
    name: String,
    ranges_left: usize,
    /// Its size on disk, and how much of that is done.
    size: u64,
    done: u64,
    sent_bytes: u64,
}

impl<'a> Meter<'a> {
    /// Shows that a copy has begun.
    pub fn start(job: &'a Job) -> Self {
        job.monitor.update(|activity| {
            activity.state = State::Copying;
            activity.blocked_by = None;
            activity.copy = Some(CopyProgress::default());
            activity.tables.clear();
        });
        let meter = Self {
            job,
            throttle: Throttle::new(job.copy_limits),
            tables: Mutex::default(),
        };
        meter.enter(CopyPhase::Checks, 0);
        meter.show_age(Time::now());
        meter
    }

    /// Runs `work` on every item, on as many threads as a copy may use.
    pub fn in_parallel<T: Sync, W>(
        &self,
        items: &[T],
        open: impl Fn(&Stop) -> Result<W> + Sync,
        work: impl Fn(&mut W, &T) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = self.job.copy_limits.threads;
        let threads = threads.unwrap_or(workers::DEFAULT_THREADS);
        workers::map(&self.job.stop, threads, items, open, work)?;
        Ok(())
    }

    /// Shows the lag of a target that will hold the source's state of this time.
    pub fn show_age(&self, taken_at: Time) {
        self.update(|copy| copy.set_lag(taken_at.seconds_ago(), Instant::now()));
    }

    /// Shows a new phase, which has `total` units of work.
    pub fn enter(&self, phase: CopyPhase, total: u64) {
        self.job.monitor.update(|activity| {
            activity.done = 0;
            activity.total = total;
            if let Some(copy) = &mut activity.copy {
                copy.enter(phase, Instant::now());
            }
        });
    }

    /// Counts units of the phase's work as done.
    pub fn advance(&self, units: u64) {
        self.job.monitor.update(|activity| activity.done += units);
    }

    /// Shows the tables that are to be copied.
    pub fn expect<'r>(&self, schema: &Schema, ranges: impl Iterator<Item = &'r CopyRange>) {
        let mut tables = self.tables.lock();
        for range in ranges {
            let table = tables.entry(range.table).or_insert_with(|| TableMeter {
                name: schema.path(range.table).unwrap_or_default().to_string(),
                ..TableMeter::default()
            });
            table.ranges_left += 1;
            table.size += range.bytes;
        }
        self.update(|copy| copy.tables_total = tables.len() as u64);
        self.job.monitor.update(|activity| {
            for table in tables.values() {
                table.show(activity);
            }
        });
    }

    pub fn range<'r>(&'r self, range: &'r CopyRange) -> RangeMeter<'r> {
        RangeMeter {
            meter: self,
            range,
            sent_bytes: 0,
            rows: 0,
            done: 0,
        }
    }

    fn update(&self, change: impl FnOnce(&mut CopyProgress)) {
        self.job
            .monitor
            .update(|activity| activity.copy.as_mut().map(change));
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        let lag_seconds = self.job.monitor.snapshot().lag_seconds;
        self.job.monitor.update(|activity| {
            activity.state = State::CatchingUp;
            activity.lag_seconds = lag_seconds;
            activity.copy = None;
            activity.done = 0;
            activity.total = 0;
        });
    }
}

impl TableMeter {
    fn show(&self, activity: &mut Activity) {
        let shown = activity.table(&self.name);
        shown.bytes_copied = self.sent_bytes;
        shown.copied = self.ranges_left == 0;
        shown.bytes_total = if shown.copied {
            self.sent_bytes
        } else if self.done == 0 {
            self.size
        } else {
            (self.sent_bytes as f64 * self.size as f64 / self.done as f64) as u64
        };
    }
}

/// The progress of one range.
pub struct RangeMeter<'a> {
    meter: &'a Meter<'a>,
    range: &'a CopyRange,
    sent_bytes: u64,
    rows: u64,
    /// How much of the range's size on disk is done.
    done: u64,
}

impl RangeMeter<'_> {
    /// Counts what has been read, and waits if it came faster than the bandwidth limit allows.
    pub fn add(&mut self, bytes: usize, rows: u64, stop: &Stop) -> Result<()> {
        self.meter.throttle.wait(bytes as u64, stop)?;
        let sent_bytes = self.sent_bytes + bytes as u64;
        let rows = self.rows + rows;
        let nearly_all = self.range.bytes - self.range.bytes / 100;
        let done = nearly_all.min(sent_bytes + rows * ROW_OVERHEAD_BYTES);
        self.show(sent_bytes, rows, done, 0);
        Ok(())
    }

    /// Counts the range as done, with the number of rows that it turned out to have.
    pub fn finish(mut self, rows: u64) {
        self.show(self.sent_bytes, rows, self.range.bytes, 1);
    }

    fn show(&mut self, sent_bytes: u64, rows: u64, done: u64, ranges_ended: usize) {
        let mut tables = self.meter.tables.lock();
        let table = tables.entry(self.range.table).or_default();
        table.sent_bytes += sent_bytes - self.sent_bytes;
        table.done += done - self.done;
        table.ranges_left -= ranges_ended;
        self.meter.job.monitor.update(|activity| {
            table.show(activity);
            activity.done += done - self.done;
            if let Some(copy) = &mut activity.copy {
                copy.rows_copied = copy.rows_copied - self.rows + rows;
                copy.tables_done += u64::from(table.ranges_left == 0);
            }
        });
        self.sent_bytes = sent_bytes;
        self.rows = rows;
        self.done = done;
    }
}
