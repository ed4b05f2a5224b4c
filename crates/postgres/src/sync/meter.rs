//! The progress of a first copy, for `run`, `load` and `dump` alike.

use txferry_job::{Job, State};
use txferry_pgschema::Schema;

use crate::sync::copy_range::CopyRange;

/// Tells the job's monitor how far the rows of a first copy have come.
pub struct Meter<'a> {
    job: &'a Job,
    schema: &'a Schema,
}

impl<'a> Meter<'a> {
    /// Shows that a copy of `ranges` has begun.
    pub fn start(job: &'a Job, schema: &'a Schema, ranges: &[CopyRange]) -> Self {
        let meter = Self { job, schema };
        job.monitor.update(|activity| {
            activity.state = State::Copying;
            activity.blocked_by = None;
            activity.done = 0;
            activity.total = ranges.iter().map(|range| range.bytes).sum();
            activity.tables.clear();
            for range in ranges {
                activity.table(&meter.table_name(range)).bytes_total += range.bytes;
            }
        });
        meter
    }

    fn table_name(&self, range: &CopyRange) -> String {
        let path = self.schema.path(range.table);
        path.unwrap_or_default().to_string()
    }

    /// Counts `bytes` more of a range as copied.
    pub fn add(&self, range: &CopyRange, bytes: usize) {
        let name = self.table_name(range);
        self.job.monitor.update(|activity| {
            activity.table(&name).bytes_copied += bytes as u64;
            activity.done += bytes as u64;
            // The total is only an estimate.
            activity.total = activity.total.max(activity.done);
        });
    }

    /// Shows that all rows are copied.
    pub fn finish(self) {
        self.job.monitor.update(|activity| {
            activity.done = activity.total;
            for table in activity.tables.values_mut() {
                table.copied = true;
            }
        });
    }
}
