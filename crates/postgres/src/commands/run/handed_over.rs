//! What `run` does with a target that has been cut over: it writes nothing there.

use std::time::Duration;

use txferry_core::{Error, Result};
use txferry_job::{Job, State};
use txferry_pgwire::Conn;

use super::Run;
use crate::commands::cutover::handover::{self, take_back};
use crate::commands::reversal;
use crate::state::fence::WriteFence;
use crate::state::store::reversal::Reversal;
use crate::state::store::{self, Stored};

/// Whose the target is at a start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Replication,
    /// The application's, and the source takes no writes.
    Application,
    /// The application's, although the cutover has been undone.
    Disputed,
    /// It is the source of a way back, or has been.
    WayBack,
}

impl Run<'_> {
    pub(super) fn owner(
        &self,
        source: &mut Conn,
        target: &mut Conn,
        stored: &mut Stored,
    ) -> Result<Owner> {
        let name = &self.job.name;
        let fence = WriteFence::of(name);
        if stored.reversal == Some(Reversal::Done) {
            // Once the way back has been dropped, nothing would send the copy round in a circle.
            let has_way_back = store::sources(source)?
                .iter()
                .any(|(other, _)| other == name);
            if has_way_back || !self.may_overwrite(target)? {
                return Ok(Owner::WayBack);
            }
        }
        if fence.is_done(source)? {
            // A cutover may be just about to turn the direction again, so nothing is marked.
            if fence.guards_way_back(source)? {
                return Ok(Owner::WayBack);
            }
            handover::mark_late(target, name, stored)?;
            return Ok(Owner::Application);
        }
        // A cutover's own `run` ends by itself.
        if let Some(left) = reversal::leftovers(stored).filter(|_| !self.job.until_caught_up) {
            tracing::warn!("{}; {}", left.problem, left.remedy);
        }
        if stored.cutover.is_none() || self.may_overwrite(target)? || take_back(self.job, target)? {
            stored.cutover = None;
            return Ok(Owner::Replication);
        }
        Ok(Owner::Disputed)
    }

    /// Whether the user has named the target, to give up what the application has written there.
    pub(super) fn may_overwrite(&self, target: &mut Conn) -> Result<bool> {
        let named = self.options.overwrite_target.as_ref();
        let Some(named) = named.filter(|_| self.must_reconcile()) else {
            return Ok(false);
        };
        let row = target.query_one("select current_database()", &[])?;
        let database = row.text(0)?;
        if named == database {
            return Ok(true);
        }
        let message = format!("--overwrite-target names {named:?}, and --to is {database:?}");
        Err(Error::failed(message)
            .with_note("nothing was changed")
            .with_help("check that --to is the database whose writes may be lost"))
    }
}

/// Waits until the target is no longer just the application's. Returns what has happened, in words.
pub(super) fn wait(job: &Job, target: &mut Conn) -> Result<&'static str> {
    const POLL_INTERVAL: Duration = Duration::from_millis(250);
    if job.until_caught_up {
        return Err(handover::refusal());
    }
    tracing::info!("the replication has been cut over, so nothing more is written to the target");
    while let Some(stored) = store::read(target, &job.name)? {
        if stored.reversal == Some(Reversal::Done) {
            return Ok("the cutover has left a way back");
        }
        if stored.cutover.is_none() || take_back(job, target)? {
            break;
        }
        job.monitor.update(|now| {
            now.state = State::CutOver;
            now.blocked_by = None;
        });
        job.stop.sleep(POLL_INTERVAL)?;
    }
    Ok("the cutover has been undone")
}
