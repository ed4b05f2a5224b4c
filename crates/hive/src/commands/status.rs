//! `status`, from what the target has stored and what the source has logged since.

use txferry_core::{Error, ErrorKind, EventId, Result};
use txferry_job::{Job, State, Status};

use crate::Hive;
use crate::apply::Target;
use crate::apply::checkpoint::Checkpoint;
use crate::apply::txn_map::TxnMap;
use crate::capture::change::{Change, changes};
use crate::capture::notifications;
use crate::files::Files;
use crate::metastore::Metastore;

pub fn status(hive: &Hive, job: &Job, from: &str, to: &str) -> Result<Status> {
    let files = Files::new(job, &hive.copy);
    let (mut source, mut target) = (
        Metastore::new("source", from, &job.stop)?,
        Target::new(job, &files, to)?,
    );
    let checkpoint = target.checkpoint()?.ok_or_else(|| not_started(job))?;
    let mut status = Status {
        name: job.name.clone(),
        last_event_id: EventId(checkpoint.cursor.position),
        events_read: checkpoint.events_read,
        events_nullified: checkpoint.events_nullified,
        txn_map: TxnMap::read(&mut target.metastore, &job.name, &checkpoint.selection)?.list(),
        unfit: checkpoint
            .cursor
            .owes_everything
            .then_some(Status::NOT_COPIED),
        ..Status::default()
    };
    checkpoint.expect_source(&source.identity()?)?;
    match lag_seconds(&mut source, &checkpoint) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            (status.state, status.blocked_by) = (State::Blocked, Some(error.to_string()))
        }
        lag => status.lag_seconds = lag?,
    }
    Ok(status)
}

pub fn not_started(job: &Job) -> Error {
    Error::failed(format!("the target has no replication named {}", job.name))
        .with_help("check --name and --to")
}

/// The age of the oldest event that the target waits for.
fn lag_seconds(source: &mut Metastore, checkpoint: &Checkpoint) -> Result<f64> {
    /// Beyond this many pages of other databases' events, the target is behind whatever they hold.
    const MAX_PAGES: usize = 10;
    let (cursor, latest) = (&checkpoint.cursor, source.latest_notification()?);
    let (mut position, mut age) = (cursor.position, 0.0);
    for _ in 0..MAX_PAGES {
        if position >= latest {
            return Ok(0.0);
        }
        let (events, _) = notifications::page(source, position)?;
        let first = events.first().map_or(latest + 1, |event| event.id);
        if first != position + 1 {
            return Err(notifications::expired(position + 1, first - 1));
        }
        for event in &events {
            (position, age) = (event.id, notifications::age_seconds(event));
            let matters = |change: &Change| match change {
                Change::Open { txn } | Change::Commit { txn, .. } | Change::Abort { txn } => {
                    cursor.open.contains_key(txn)
                }
                _ => true,
            };
            if changes(event, &checkpoint.selection.scope)?
                .iter()
                .any(matters)
            {
                return Ok(age);
            }
        }
    }
    Ok(age)
}
