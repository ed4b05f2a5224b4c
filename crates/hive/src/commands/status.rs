//! `status`, from what the target has stored and what the source has logged since.

use txferry_core::{ErrorKind, EventId, Result};
use txferry_job::{Job, State, Status};

use super::not_started;
use crate::Hive;
use crate::apply::{Checkpoint, Target, TxnMap};
use crate::capture::{Change, changes_in, notifications};
use crate::files::Files;
use crate::image::Cursor;
use crate::metastore::Metastore;

pub fn status(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Status> {
    let files = Files::new(job, &hive.copy);
    let mut source = Metastore::new("source", from, &job.stop)?;
    let mut target = Target::new(job, &files, to)?;
    let checkpoint = target.read_checkpoint()?.ok_or_else(|| not_started(job))?;
    let txn_map = TxnMap::read(&mut target.metastore, &job.name, &checkpoint.selection)?;
    let mut status = Status {
        name: job.name.clone(),
        last_event_id: EventId(checkpoint.cursor.position),
        events_read: checkpoint.events_read,
        events_nullified: checkpoint.events_nullified,
        txn_map: txn_map.list(),
        ..Status::default()
    };
    if checkpoint.cursor.needs_bootstrap {
        status.unfit = Some(Status::NOT_COPIED.to_owned());
    }
    checkpoint.expect_source(&source.identity()?)?;
    match lag_seconds(&mut source, &checkpoint) {
        Ok(lag) => status.lag_seconds = lag,
        Err(error) if error.kind() == ErrorKind::Failed => {
            status.state = State::Blocked;
            status.blocked_by = Some(error.to_string());
        }
        Err(error) => return Err(error),
    }
    Ok(status)
}

/// The age of the oldest event that the target waits for.
fn lag_seconds(source: &mut Metastore, checkpoint: &Checkpoint) -> Result<f64> {
    /// After this many pages of other databases' events, the target counts as behind by the age of
    /// the last one.
    const MAX_PAGES: usize = 10;
    let latest = source.latest_notification()?;
    let mut position = checkpoint.cursor.position;
    let mut age = 0.0;
    for _ in 0..MAX_PAGES {
        if position >= latest {
            return Ok(0.0);
        }
        let events = notifications::fetch(source, position)?.notifications;
        let next_id = events.first().map_or(latest + 1, |event| event.id);
        if next_id != position + 1 {
            return Err(notifications::expired(position + 1, next_id - 1));
        }
        for event in &events {
            position = event.id;
            age = event.age_seconds();
            let changes = changes_in(event, &checkpoint.selection.scope)?;
            if changes.iter().any(|it| matters(it, &checkpoint.cursor)) {
                return Ok(age);
            }
        }
    }
    Ok(age)
}

/// A transaction matters to the target only once it has written in the policies.
fn matters(change: &Change, cursor: &Cursor) -> bool {
    match change {
        Change::Open { txn } | Change::Commit { txn, .. } | Change::Abort { txn } => {
            cursor.open.contains_key(txn)
        }
        _ => true,
    }
}
