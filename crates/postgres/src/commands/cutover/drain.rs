//! Brings the target up to a position of the source, whether or not a `run` is at work.

use std::time::Duration;

use txferry_core::error::BUSY;
use txferry_core::{ErrorKind, Position, Result, Stop};
use txferry_job::Job;
use txferry_pgschema::Roles;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::lineage::Incarnation;
use txferry_stream::setup::gone;

use crate::commands::run;
use crate::commands::trust::has_unseen_ddl;
use crate::server::both_ends::BothEnds;
use crate::server::session::{self, End};
use crate::state::store::{self, requests};

/// A wait for the target to reach `goal`, with no table in need of a sync, and with all DDL that no
/// trigger has sent.
pub struct Drain<'a> {
    pub job: &'a Job,
    pub from: &'a ConnInfo,
    pub to: &'a ConnInfo,
    pub roles: &'a Roles,
    pub goal: Position,
    /// The source that the goal is a position of.
    pub source: Incarnation,
}

/// Who has loaded the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DrainedBy {
    /// A `run` that may still be going.
    AnotherProcess,
    /// A `run` within the cutover, which has ended.
    ThisProcess,
}

impl Drain<'_> {
    /// Waits for another process's `run` while there is one, and otherwise does the work itself.
    pub fn run(&self, mut ends: BothEnds<&mut Conn>) -> Result<DrainedBy> {
        let stop = &self.job.stop;
        loop {
            let mut has_arrived = false;
            session::wait_until(stop, Duration::MAX, || {
                has_arrived = self.has_arrived(&mut ends)?;
                Ok(has_arrived || !self.another_run_is_going(ends.target)?)
            })?;
            if has_arrived {
                return Ok(DrainedBy::AnotherProcess);
            }
            match self.run_here(&mut ends) {
                Ok(()) => return Ok(DrainedBy::ThisProcess),
                // Unless the cutover itself was stopped, another `run` has taken the lock first.
                Err(error) if error.kind() == ErrorKind::Stopped || error.code() == Some(BUSY) => {
                    stop.check()?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn has_arrived(&self, ends: &mut BothEnds<&mut Conn>) -> Result<bool> {
        let BothEnds { source, target } = ends;
        let name = &self.job.name;
        let stored = store::read(target, name)?.ok_or_else(|| gone(name))?;
        let applied = stored.progress.checkpoint.position;
        // An older `run` stores no incarnation.
        let is_of_this_source = stored
            .setup
            .incarnation
            .is_none_or(|read| read == self.source);
        Ok(applied >= self.goal
            && is_of_this_source
            && store::states(target, name)?.are_settled()
            && !requests::any_is_pending(target, name)?
            && !has_unseen_ddl(source, name, &stored.setup)?)
    }

    fn another_run_is_going(&self, target: &mut Conn) -> Result<bool> {
        // A `run` that is starting has its log open before it has the target's lock.
        if txferry_log::disk::is_in_use(&self.job.state.join("log")) {
            return Ok(true);
        }
        session::is_locked(target, End::Target, &self.job.name)
    }

    /// Runs the replication in this process until it has caught up.
    ///
    /// A `run` that starts just now may win the race for the lock. This one would then go on
    /// waiting for the lock, so it is stopped once the other has done the work.
    fn run_here(&self, ends: &mut BothEnds<&mut Conn>) -> Result<()> {
        let job = Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        std::thread::scope(|scope| {
            scope.spawn(|| self.stop_on_arrival(ends, &job.stop));
            let options = run::Options {
                roles: self.roles.clone(),
                leaves_roles_to_another: true,
                ..run::Options::default()
            };
            let outcome = run::run(&job, self.from, self.to, &options);
            // This ends the other thread.
            job.stop.request();
            outcome
        })
    }

    fn stop_on_arrival(&self, ends: &mut BothEnds<&mut Conn>, stop: &Stop) {
        const INTERVAL: Duration = Duration::from_millis(500);
        while stop.sleep(INTERVAL).is_ok() {
            if self.has_arrived(ends).unwrap_or(false) {
                // A `run` that has done the work itself gets the time to end by itself.
                let _ = stop.sleep(INTERVAL);
                stop.request();
            }
        }
    }
}
