//! `txferry status`: where a replication stands, from what the two servers say.

use txferry_core::{ErrorKind, Result};
use txferry_job::{Job, State, Status};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::payload::Time;
use txferry_stream::setup::{check_source, gone};

use crate::commands::{objects, trust};
use crate::server::session::{self, End};
use crate::server::standbys;
use crate::state::fence::WriteFence;
use crate::state::slot::{self, Slot, SlotState};
use crate::state::store::{self, Stored};

/// With more lag than this, a replication is catching up and not following.
const MAX_FOLLOWING_LAG_SECONDS: f64 = 10.0;
const SLOT_LOST: &str = "the source no longer has the replication slot";
const SYNCING: &str = "some objects do not follow the source until they have been synced";
const UNSEEN_DDL: &str = "the source's schema has changes that the target does not have yet";
const CUT_OVER: &str = "the replication has been cut over, and the target follows no more";

pub fn status(job: &Job, from: &ConnInfo, to: &ConnInfo) -> Result<Status> {
    let name = &job.name;
    let mut source = session::source(from, &job.stop)?;
    let mut target = session::target(to, &job.stop)?;
    let stored = store::read(&mut target, name)?.ok_or_else(|| gone(name))?;
    check_source(name, &stored.setup, &session::identity(&mut source)?)?;
    let progress = stored.progress;

    let slot = Slot::of(&stored.setup.source, name).state(&mut source)?;
    let is_cut_over = stored.cutover.is_some() || WriteFence::of(name).is_done(&mut source)?;
    let (source_position, _) = slot::head(&mut source)?;
    let applied_position = progress.checkpoint.position;
    let lag_bytes = source_position.0.saturating_sub(applied_position.0);
    // A first copy stores its time when it has a snapshot.
    let has_time = progress.current_at != Time::default();
    let lag_seconds = if has_time && lag_bytes > 0 {
        progress.current_at.seconds_ago()
    } else {
        0.0
    };

    let is_running = session::is_locked(&mut target, End::Target, name)?;
    let state = if is_cut_over {
        State::CutOver
    } else if !is_running {
        State::Stopped
    } else if !stored.copied {
        State::Copying
    } else if lag_seconds > MAX_FOLLOWING_LAG_SECONDS {
        State::CatchingUp
    } else {
        State::Following
    };
    let (skipped, syncing) = objects::unfollowed(&mut target, name, &stored.setup)?;
    let trouble = match &slot {
        _ if !stored.copied || is_cut_over => None,
        Some(slot) if !slot.lost => trouble(job, from, &mut source, &stored, slot)?,
        _ => Some(SLOT_LOST.to_owned()),
    };
    // Nothing can get past a failure on a source that has written nothing since.
    let last_error = stored.last_failure().filter(|_| lag_bytes > 0);
    let last_error = last_error.map(|error| error.to_string());
    let unfit = if is_cut_over {
        Some(CUT_OVER.to_owned())
    } else if !stored.copied {
        Some(Status::NOT_COPIED.to_owned())
    } else if trouble.is_some() || last_error.is_some() {
        trouble.clone().or(last_error.clone())
    } else if !syncing.is_empty() {
        Some(SYNCING.to_owned())
    } else {
        trust::has_unseen_ddl(&mut source, name, &stored.setup)?.then(|| UNSEEN_DDL.to_owned())
    };
    let mut blocked_by = trouble;
    if blocked_by.is_none() && state == State::CatchingUp {
        let slots = standbys::behind(&mut source, source_position)?;
        blocked_by = slots.map(|slots| standbys::waiting_for(&slots));
    }
    Ok(Status {
        name: name.clone(),
        state,
        last_event_id: progress.checkpoint.last_event,
        events_read: progress.events_read,
        events_nullified: progress.events_nullified,
        decodes_cut_short: progress.decodes_cut_short,
        lag_seconds,
        lag_bytes: stored.copied.then_some(lag_bytes),
        wal_retained_bytes: slot.map(|slot| slot.retained_bytes),
        last_error,
        blocked_by,
        skipped: Vec::from_iter(skipped),
        syncing: Vec::from_iter(syncing),
        mixed_commits: store::lanes::are_ahead_of(&mut target, name, applied_position)?,
        unfit,
        txn_map: store::txn_map(&mut target, name)?,
        ..Status::default()
    })
}

/// Why `run` would refuse to go on, if it would.
fn trouble(
    job: &Job,
    from: &ConnInfo,
    source: &mut Conn,
    stored: &Stored,
    slot: &SlotState,
) -> Result<Option<String>> {
    match trust::expect_trusted(job, from, source, stored, slot) {
        Ok(()) => Ok(None),
        Err(error) if error.kind() == ErrorKind::Stopped => Err(error),
        Err(error) => Ok(Some(error.to_string())),
    }
}
