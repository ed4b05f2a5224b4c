//! When `run` carries roles: before a first copy, when it has caught up, and while it follows.

use std::time::{Duration, Instant};

use txferry_core::{ErrorKind, Result};
use txferry_job::Job;
use txferry_stream::setup::Setup;

use super::Run;
use super::background::Background;
use crate::sync::roles::RoleKeeper;

const INTERVAL: Duration = Duration::from_secs(2);
/// Comparing the roles takes at most this share of the time, however many there are.
const SHARE: u32 = 20;

impl Run<'_> {
    fn keeps_roles(&self, setup: &Setup) -> bool {
        setup.carries_roles && !self.options.leaves_roles_to_another
    }

    pub(super) fn carry_roles(&self, setup: &Setup) -> Result<()> {
        if !self.keeps_roles(setup) {
            return Ok(());
        }
        RoleKeeper::connect(self.job, self.from, self.to, &setup.roles)?.carry()
    }

    /// Goes on until the result is dropped.
    pub(super) fn follow_roles(&self, setup: &Setup) -> Option<Background<()>> {
        if !self.keeps_roles(setup) || self.job.until_caught_up {
            return None;
        }
        let job = Job {
            stop: self.job.stop.child(),
            ..self.job.clone()
        };
        let (from, to, mapping) = (self.from.clone(), self.to.clone(), setup.roles.clone());
        Some(Background::start(job.stop.clone(), move || {
            let mut last_failure = String::new();
            loop {
                let keeper = RoleKeeper::connect(&job, &from, &to, &mapping);
                // The replication itself tells of an outage.
                if let Err(error) = keeper.and_then(|keeper| keep_carrying(keeper, &job))
                    && error.kind() == ErrorKind::Failed
                    && error.to_string() != last_failure
                {
                    tracing::warn!("the roles are not being carried: {error}");
                    last_failure = error.to_string();
                }
                job.stop.sleep(INTERVAL)?;
            }
        }))
    }
}

fn keep_carrying(mut keeper: RoleKeeper, job: &Job) -> Result<()> {
    const LONGEST_PAUSE: Duration = Duration::from_secs(60);
    loop {
        let started = Instant::now();
        keeper.carry()?;
        job.stop
            .sleep((started.elapsed() * SHARE).clamp(INTERVAL, LONGEST_PAUSE))?;
    }
}
