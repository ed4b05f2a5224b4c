//! `txferry status`: where a replication stands, from what the two servers say.

use txferry_core::Result;
use txferry_job::{Job, State, Status};
use txferry_pgwire::ConnInfo;
use txferry_stream::payload::Time;
use txferry_stream::setup::{check_source, gone};

use crate::commands::objects;
use crate::server::session::{self, End};
use crate::state::slot::{self, Slot};
use crate::state::store;

/// With more lag than this, a replication is catching up and not following.
const MAX_FOLLOWING_LAG_SECONDS: f64 = 10.0;
const SLOT_LOST: &str = "the source no longer has the replication slot";
const SYNCING: &str = "some objects do not follow the source until they have been synced";

pub fn status(job: &Job, from: &ConnInfo, to: &ConnInfo) -> Result<Status> {
    let name = &job.name;
    let mut source = session::source(from, &job.stop)?;
    let mut target = session::target(to, &job.stop)?;
    let stored = store::read(&mut target, name)?.ok_or_else(|| gone(name))?;
    check_source(name, &stored.setup, &session::identity(&mut source)?)?;
    let progress = stored.progress;

    let slot = Slot::of(&stored.setup.source, name).state(&mut source)?;
    let slot_is_lost = stored.copied && slot.as_ref().is_none_or(|slot| slot.lost);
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
    let state = if !is_running {
        State::Stopped
    } else if !stored.copied {
        State::Copying
    } else if lag_seconds > MAX_FOLLOWING_LAG_SECONDS {
        State::CatchingUp
    } else {
        State::Following
    };
    let (skipped, syncing) = objects::unfollowed(&mut target, name, &stored.setup)?;
    let unfit = if !stored.copied {
        Some(Status::NOT_COPIED)
    } else if slot_is_lost {
        Some(SLOT_LOST)
    } else {
        (!syncing.is_empty()).then_some(SYNCING)
    };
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
        blocked_by: slot_is_lost.then(|| SLOT_LOST.to_owned()),
        skipped: Vec::from_iter(skipped),
        syncing: Vec::from_iter(syncing),
        unfit,
        txn_map: store::txn_map(&mut target, name)?,
        ..Status::default()
    })
}
