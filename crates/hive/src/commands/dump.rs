//! `dump`: adds what has happened on a source to a dump.

use txferry_core::Result;
use txferry_dump::Dump;
use txferry_job::{Job, retry_transient};

use super::{MAX_BATCHES, never_settles};
use crate::Hive;
use crate::capture::Source;
use crate::dump::{BACKEND, Increment, add_increment, compact};
use crate::files::Files;
use crate::metastore::Metastore;
use crate::model::TableSelection;

/// What becomes of a dump's increments once it is up to date.
pub enum AfterDump {
    KeepIncrements,
    Compact,
}

/// Adds an increment, and further ones while tables are pending.
pub fn dump(hive: &Hive, job: &Job, from: &str, place: &str, after: AfterDump) -> Result<()> {
    let files = Files::new(job, &hive.copy);
    let mut metastore = Metastore::new("source", from, &job.stop)?;
    let identity = metastore.identity()?;
    for batch in 1.. {
        let cursor = retry_transient(job, || {
            let dump = Dump::open(place)?;
            dump.expect(BACKEND, &identity)?;
            let mut last = dump.increments().last().map(Increment::of).transpose()?;
            let stored = last.as_ref().map(|last| &last.meta.selection);
            let mut source = Source {
                metastore: &mut metastore,
                job,
                files: &files,
                selection: TableSelection::resolve(stored, &job.scope, None)?,
            };
            if hive.bootstrap && batch == 1 {
                last = None;
            }
            add_increment(&mut source, &dump, &identity, last)
        })?;
        if cursor.is_settled() {
            break;
        }
        if batch == MAX_BATCHES {
            return Err(never_settles(&cursor));
        }
    }
    match after {
        AfterDump::KeepIncrements => Ok(()),
        AfterDump::Compact => retry_transient(job, || compact(&files, place)),
    }
}
