//! The progress of a first copy, for `run`, `load` and `dump` alike.

use txferry_job::{Job, State};
use txferry_pgschema::Schema;

use crate::sync::snapshot::CopyRange;

/// Shows how far the rows of a first copy have come.
pub struct Meter<'a> {
    job: &'a Job,
    schema: &'a Schema,
}

impl<'a> Meter<'a> {
    pub fn start(job: &'a Job, schema: &'a Schema, parts: &[CopyRange]) -> Self {
        let meter = Self { job, schema };
        job.monitor.update(|now| {
            (now.state, now.blocked_by) = (State::Copying, None);
            (now.done, now.total) = (0, parts.iter().map(|part| part.bytes).sum());
            now.tables.clear();
            parts
                .iter()
                .for_each(|part| now.table(&meter.name(part)).bytes_total += part.bytes);
        });
        meter
    }

    fn name(&self, part: &CopyRange) -> String {
        self.schema.path(part.table).unwrap_or_default().to_string()
    }

    pub fn add(&self, part: &CopyRange, bytes: usize) {
        let name = self.name(part);
        self.job.monitor.update(|now| {
            now.table(&name).bytes_copied += bytes as u64;
            now.done += bytes as u64;
            now.total = now.total.max(now.done);
        });
    }

    pub fn finish(self) {
        self.job.monitor.update(|now| {
            now.done = now.total;
            now.tables
                .values_mut()
                .for_each(|table| table.copied = true);
        });
    }
}
