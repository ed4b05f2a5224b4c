//! `status`, from what the target has stored and what the source has logged since.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use txferry_core::{ErrorKind, EventId, Result};
use txferry_job::{Job, State, Status};

use super::not_started;
use crate::Hive;
use crate::apply::{Checkpoint, RequestKind, Target, TxnMap};
use crate::capture::{Change, changes_in, notifications};
use crate::files::Files;
use crate::image::{Cursor, Repair, Unread};
use crate::metastore::Metastore;

/// Without a source, the lag is the age of what the target holds.
pub fn status(hive: &Hive, job: &Job, from: Option<&str>, to: &str) -> Result<Status> {
    let files = Files::new(job, &hive.copy);
    let source = from
        .map(|from| Metastore::new("source", from, &job.stop))
        .transpose()?;
    let mut target = Target::new(job, &files, to)?;
    let checkpoint = target.read_checkpoint()?.ok_or_else(|| not_started(job))?;
    let mut status = of_target(job, &mut target, &checkpoint)?;
    let Some(mut source) = source else {
        let age = time_of(&checkpoint).and_then(|time| time.elapsed().ok());
        status.lag_seconds = age.unwrap_or_default().as_secs_f64();
        if checkpoint.as_of.is_none() {
            status
                .unfit
                .get_or_insert("the target does not know how old it is".to_owned());
        }
        return Ok(status);
    };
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

fn of_target(job: &Job, target: &mut Target<'_>, checkpoint: &Checkpoint) -> Result<Status> {
    let Checkpoint {
        cursor, selection, ..
    } = checkpoint;
    let requests = target.read_requests()?;
    let is_followed = |it: &&Unread| !target.skipped.contains(&it.table, it.partition.as_deref());
    let unread = Vec::from_iter(cursor.unread.iter().filter(is_followed));
    let mut syncing = BTreeSet::from_iter(unread.iter().map(|it| it.object()));
    let resyncs = requests
        .into_iter()
        .filter(|it| it.kind == RequestKind::Resync);
    syncing.extend(resyncs.map(|it| it.object));
    let repairs = cursor
        .pending
        .iter()
        .filter(|(_, extent)| extent.repair > Repair::None);
    syncing.extend(repairs.map(|(name, _)| name.to_string()));
    let unfit = match syncing.first() {
        _ if cursor.needs_bootstrap => Some(Status::NOT_COPIED.to_owned()),
        first => first.map(|name| format!("{name} is not in sync")),
    };
    Ok(Status {
        name: job.name.clone(),
        last_event_id: EventId(cursor.position),
        events_read: checkpoint.events_read,
        events_nullified: checkpoint.events_nullified,
        last_error: unread.first().map(ToString::to_string),
        skipped: Vec::from_iter(target.skipped.0.clone()),
        syncing: Vec::from_iter(syncing),
        policies: Vec::from_iter(selection.scope.include.iter().map(ToString::to_string)),
        as_of: time_of(checkpoint).map(|time| humantime::format_rfc3339_seconds(time).to_string()),
        unfit,
        txn_map: TxnMap::read(&mut target.metastore, &job.name, selection)?.list(),
        ..Status::default()
    })
}

fn time_of(checkpoint: &Checkpoint) -> Option<SystemTime> {
    /// The end of the year 9999, after which RFC 3339 has no times.
    const LATEST: u64 = 253_402_300_799;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(checkpoint.as_of?.min(LATEST)))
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
