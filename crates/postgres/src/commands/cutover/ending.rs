//! One database's steps once the cutover is decided, or has failed. Each can be repeated.

use txferry_core::{Result, Stop};
use txferry_job::Job;
use txferry_pgwire::Conn;

use super::steps::Cutover;
use super::{Part, handover};
use crate::commands::reversal;
use crate::server::both_ends::BothEnds;
use crate::server::session;
use crate::state::fence::WriteFence;
use crate::state::scheduled_jobs;

impl Cutover<'_> {
    /// Lets another stop than the timed one interrupt the queries from here on.
    pub fn set_stop(&mut self, stop: &Stop) {
        self.job.stop = stop.clone();
        for conn in [&mut self.fence_holder, &mut self.source, &mut self.target] {
            conn.set_stop(stop.clone());
        }
    }

    /// Gives the target to the application.
    pub fn hand_over(&mut self) -> Result<()> {
        // Going back, neither end takes writes until this is done.
        if self
            .fence
            .guards_way_back_from(&mut self.target, &self.setup.source)?
        {
            self.fence.open(&mut self.target)?;
        }
        self.fence.keep_pledge(&mut self.fence_holder)?;
        let mut stored = self.stored()?;
        let name = &self.job.name;
        if self.was_done {
            handover::mark_late(&mut self.target, name, &mut stored)?;
            return scheduled_jobs::resume(&mut self.source, &mut self.target);
        }
        handover::Contents::forget(&self.job);
        // An undo compares the target with the mark, so the jobs come first.
        scheduled_jobs::resume(&mut self.source, &mut self.target)?;
        handover::mark(&mut self.target, name)
    }

    pub fn note_hook_run(&mut self) -> Result<()> {
        self.fence.note_hook_run(&mut self.source)
    }

    /// Does what the application need not wait for.
    pub fn tidy(&mut self) -> Result<()> {
        self.note_hook_run()?;
        let (job, new_server) = (self.job.clone(), session::identity(&mut self.target)?);
        if self
            .fence
            .guards_way_back_from(&mut self.source, &new_server)?
        {
            reversal::retire(&job, self.ends())?;
        } else if self.terms.reverse {
            tracing::warn!("the earlier cutover has left no way back, and none can be added now");
        }
        if self.setup.is_way_back {
            self.fence.uninstall(&mut self.target)?;
        }
        if !self.was_done
            && let Err(error) = self.analyze_target()
        {
            tracing::warn!(
                "the last changes were not analyzed: {error}; run ANALYZE on the target"
            );
        }
        Ok(())
    }
}

/// A source that takes writes again after a failure, unless it was blocked before.
pub struct Reopened {
    source: Conn,
    fence: WriteFence,
}

impl Reopened {
    /// The failure may have hidden a commit that made the fence permanent.
    pub fn open(part: &Part, was_blocked: bool) -> Result<Self> {
        let stop = Stop::default();
        let fence = WriteFence::of(&part.job.name);
        let mut source = session::source(&part.from, &stop)?;
        fence.claim(&mut source, &stop)?;
        if !was_blocked {
            fence.open(&mut source)?;
        }
        Ok(Self { source, fence })
    }

    /// Removes the fence, and what there is of a way back.
    pub fn tidy(mut self, part: &Part) -> Result<()> {
        let job = Job {
            stop: Stop::default(),
            ..part.job.clone()
        };
        self.fence.note_hook_run(&mut self.source)?;
        self.fence.uninstall(&mut self.source)?;
        let ends = BothEnds {
            source: &mut self.source,
            target: &mut session::target(&part.to, &job.stop)?,
        };
        reversal::abandon(&job, ends)
    }
}
