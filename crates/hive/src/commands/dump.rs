//! `dump`: adds what has happened on a source to a dump.

use txferry_core::Result;
use txferry_dump::Dump;
use txferry_job::{Job, retry_transient};

use super::{MAX_BATCHES, expect_all_read, never_settles, warn_of_unread};
use crate::Hive;
use crate::capture::Source;
use crate::dump::{BACKEND, Increment, add_increment, compact};
use crate::files::Files;
use crate::image::Skipped;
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
    let mut unread = Vec::new();
    for batch in 1.. {
        let mut is_widened = false;
        let cursor = retry_transient(job, || {
            let dump = Dump::open(place)?;
            dump.expect(BACKEND, &identity)?;
            let mut last = dump.last().map(Increment::of).transpose()?;
            let stored = last.as_ref().map(|last| &last.meta.selection);
            let mut source = Source {
                metastore: &mut metastore,
                job,
                files: &files,
                selection: TableSelection::resolve(stored, &job.scope, None)?,
                skipped: Skipped::default(),
            };
            is_widened = stored.is_some_and(|stored| *stored != source.selection);
            if hive.bootstrap && batch == 1 {
                last = None;
            }
            add_increment(&mut source, &dump, &identity, last)
        })?;
        // A folder is missing for a moment when its partition is dropped or overwritten. And a
        // batch that widens the policies does not scan the older tables.
        let is_confirmed = cursor.unread.is_empty() || cursor.unread == unread;
        let is_done =
            cursor.is_settled() && (batch == MAX_BATCHES || (is_confirmed && !is_widened));
        if is_done {
            warn_of_unread(&files, &cursor);
        } else if batch == MAX_BATCHES {
            return Err(never_settles(&cursor));
        }
        unread = cursor.unread;
        if is_done {
            break;
        }
    }
    if let AfterDump::Compact = after {
        retry_transient(job, || compact(&files, place))?;
    }
    expect_all_read(&unread).map_err(|error| {
        let remedy = unread[0]
            .remedy
            .as_deref()
            .unwrap_or("put that right on the source");
        error.with_help(format!(
            "{remedy}; or start a dump that leaves the table out with --exclude"
        ))
    })
}
