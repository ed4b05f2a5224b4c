//! What `run` does once its replication has been reversed: it holds no lock and no file, since the
//! way back may need them, and goes on if a later cutover turns the direction again.

use std::time::Duration;

use txferry_core::{ErrorKind, Result};
use txferry_job::{Job, State};
use txferry_pgwire::{Conn, ConnInfo};

use super::rounds::After;
use crate::commands::reversal;
use crate::server::session;
use crate::state::store;
use crate::state::store::reversal::Reversal;

/// A round that was slow to notice has failed only because its slot was taken away.
pub(super) fn explain(after: Result<After>, job: &Job, to: &ConnInfo) -> Result<After> {
    let is_retired = || {
        let stored = store::read(&mut session::target(to, &job.stop).ok()?, &job.name).ok()??;
        Some(stored.reversal == Some(Reversal::Done))
    };
    match after {
        Err(error)
            if error.kind() == ErrorKind::Failed
                && !job.until_caught_up
                && is_retired() == Some(true) =>
        {
            tracing::debug!("{error}");
            Ok(After::Reversed)
        }
        after => after,
    }
}

/// Returns true when the replication is to go on, and false when it has been dropped.
pub(super) fn wait(job: &Job, from: &ConnInfo, to: &ConnInfo) -> Result<bool> {
    const INTERVAL: Duration = Duration::from_millis(500);
    if job.until_caught_up {
        return Err(reversal::refusal());
    }
    tracing::info!(
        "the replication has been cut over and reversed; `txferry run` with --from and --to \
         swapped keeps the old server current"
    );
    job.monitor.update(|now| {
        now.state = State::CutOver;
        (now.blocked_by, now.last_error) = (None, None);
        now.has_left_folder = true;
    });
    let mut target = None;
    loop {
        job.stop.sleep(INTERVAL)?;
        match look(job, from, to, &mut target) {
            Ok(Some(goes_on)) => {
                job.monitor.update(|now| now.has_left_folder = !goes_on);
                return Ok(goes_on);
            }
            Ok(None) => {}
            Err(error) => tracing::debug!("{error}"),
        }
    }
}

/// `kept` holds the session from one look to the next, unless it fails.
fn look(
    job: &Job,
    from: &ConnInfo,
    to: &ConnInfo,
    kept: &mut Option<Conn>,
) -> Result<Option<bool>> {
    let mut target = match kept.take() {
        Some(target) => target,
        None => session::target(to, &job.stop)?,
    };
    let stored = store::read(&mut target, &job.name)?;
    *kept = Some(target);
    let Some(stored) = stored else {
        tracing::info!("the replication has been dropped");
        return Ok(Some(false));
    };
    let waits = stored.reversal == Some(Reversal::Done)
        || txferry_log::disk::is_in_use(&job.state.join("log"))
        || reversal::is_reversed(&mut session::source(from, &job.stop)?, &job.name, &stored)?;
    Ok((!waits).then_some(true))
}
