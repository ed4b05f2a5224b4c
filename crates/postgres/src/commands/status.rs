//! `txferry status`: where a replication stands, from what the two servers say.

use txferry_core::Result;
use txferry_job::{Job, State, Status};
use txferry_pgwire::ConnInfo;
use txferry_stream::setup::{check_source, gone};

use crate::server::session::{self, End};
use crate::state::slot::{self, Slot};
use crate::state::store;

pub fn status(job: &Job, from: &ConnInfo, to: &ConnInfo) -> Result<Status> {
    const BEHIND_SECONDS: f64 = 10.0;
    const SLOT_LOST: &str = "the source no longer has the replication slot";
    let (mut source, mut target) = (
        session::source(from, &job.stop)?,
        session::target(to, &job.stop)?,
    );
    let stored = store::read(&mut target, &job.name)?.ok_or_else(|| gone(&job.name))?;
    check_source(&job.name, &stored.setup, &session::identity(&mut source)?)?;
    let progress = stored.progress;
    let slot = Slot::of(&stored.setup.source, &job.name).state(&mut source)?;
    let lag_bytes = slot::head(&mut source)?
        .0
        .0
        .saturating_sub(progress.checkpoint.position.0);
    let lag_seconds = if lag_bytes == 0 || !stored.copied {
        0.0
    } else {
        progress.current_at.seconds_ago()
    };
    let is_lost = stored.copied && slot.as_ref().is_none_or(|slot| slot.lost);
    Ok(Status {
        name: job.name.clone(),
        state: match session::is_locked(&mut target, End::Target, &job.name)? {
            false => State::Stopped,
            true if !stored.copied => State::Copying,
            true if lag_seconds > BEHIND_SECONDS => State::CatchingUp,
            true => State::Following,
        },
        last_event_id: progress.checkpoint.last_event,
        events_read: progress.events_read,
        events_nullified: progress.events_nullified,
        decodes_cut_short: progress.decodes_cut_short,
        lag_seconds,
        lag_bytes: stored.copied.then_some(lag_bytes),
        wal_retained_bytes: slot.map(|slot| slot.retained_bytes),
        blocked_by: is_lost.then(|| SLOT_LOST.to_owned()),
        unfit: if stored.copied {
            is_lost.then_some(SLOT_LOST)
        } else {
            Some(Status::NOT_COPIED)
        },
        txn_map: store::txn_map(&mut target, &job.name)?,
        ..Status::default()
    })
}
