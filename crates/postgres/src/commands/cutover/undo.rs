//! `txferry cutover --undo`: lets the source take writes again, and then finds out whether the
//! replication may go on.

use std::time::Duration;

use txferry_core::{Error, Result};
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::setup::check_source;

use super::handover::{self, BlockedSource, Contents};
use crate::server::session::{self, End};
use crate::state::fence::WriteFence;
use crate::state::store;

/// What undoing a cutover has come to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Undone {
    NothingWasBlocked,
    /// The replication had been dropped, or its cutover had not finished.
    Lifted,
    TargetIsUnchanged,
    /// The target stays the application's, since this has changed there.
    TargetHasChanged(String),
    /// The next `run` with this state folder compares the target.
    TargetIsNotCompared,
    /// The target stays the application's, since this error kept it from being compared.
    CannotCompare(String),
}

pub fn undo(job: &Job, from: &ConnInfo, to: Option<&ConnInfo>) -> Result<Undone> {
    /// A `run` has noticed a cutover by then, and writes no more to the target.
    const NOTICE: Duration = Duration::from_millis(700);
    let mut conn = session::source(from, &job.stop)?;
    let fence = WriteFence::of(&job.name);
    fence.claim(&mut conn, &job.stop)?;
    if fence.guards_way_back(&mut conn)? {
        return Err(Error::failed(
            "this cutover has a way back, and lifting its block would let both servers take writes",
        )
        .with_note("nothing was changed")
        .with_help(
            "go back with `txferry cutover`, with --from and --to swapped; if the new server is \
             lost, run `txferry drop --to` on this one, and then --undo",
        ));
    }
    let mut blocked = Ok(None);
    if fence.is_done(&mut conn)? {
        // Nothing that fails here may keep the application waiting.
        blocked = session::source(from, &job.stop)
            .and_then(|reader| BlockedSource::take(reader, &job.name));
        if session::is_locked(&mut conn, End::Source, &job.name)? {
            job.stop.sleep(NOTICE)?;
        }
    }
    if !fence.lift(&mut conn)? {
        return Ok(Undone::NothingWasBlocked);
    }
    let compared = blocked.and_then(|blocked| match blocked {
        Some(blocked) => compare(job, &mut conn, blocked, to),
        None => Ok(Undone::Lifted),
    });
    Ok(compared.unwrap_or_else(|error| Undone::CannotCompare(error.to_string())))
}

fn compare(
    job: &Job,
    source: &mut Conn,
    blocked: BlockedSource,
    to: Option<&ConnInfo>,
) -> Result<Undone> {
    tracing::info!("the source takes writes; reading it, to tell whether the target has changed");
    let target = to.map(|to| marked_target(job, source, to)).transpose();
    let contents = blocked.contents()?;
    contents.save(job)?;
    let mut target = match target {
        Ok(Some(target)) => target,
        Ok(None) => return Ok(Undone::TargetIsNotCompared),
        Err(error) => {
            tracing::warn!("{error}");
            return Ok(Undone::TargetIsNotCompared);
        }
    };
    let change = contents.take_back(&mut target, &job.name)?;
    Contents::forget(job);
    Ok(change.map_or(Undone::TargetIsUnchanged, Undone::TargetHasChanged))
}

fn marked_target(job: &Job, source: &mut Conn, to: &ConnInfo) -> Result<Conn> {
    let name = &job.name;
    let mut target = session::target(to, &job.stop)?;
    let stored = store::read(&mut target, name)?;
    let mut stored = stored.ok_or_else(|| txferry_stream::setup::gone(name))?;
    check_source(name, &stored.setup, &session::identity(source)?)?;
    handover::mark_late(&mut target, name, &mut stored)?;
    Ok(target)
}
