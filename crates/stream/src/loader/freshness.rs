//! How far the target is behind.
//!
//! Lag is counted from the last time at which the source is known to have been in the state that
//! the target holds. Only the source moves that time on: by a commit, or by the capture finding
//! that there is nothing more to read. A loader that has nothing to do proves nothing, since the
//! capture may have stalled.

use txferry_core::Result;
use txferry_job::State;

use super::Loader;
use crate::payload::Time;
use crate::target::Target;

/// The capture looks at the head of the source each second, so a target that lacks nothing is known
/// to be at least this fresh.
const CAUGHT_UP_SECONDS: f64 = 3.0;
/// Past this a replication counts as catching up.
const BEHIND_SECONDS: f64 = 5.0;
/// While nothing is loaded, the stored time is moved on this often, for `status`.
const HEARTBEAT_SECONDS: f64 = 5.0;

impl<T: Target> Loader<T> {
    /// The target's freshness once it holds the source's state of `time`. It never goes back,
    /// unless a clock has.
    pub(super) fn fresh_as_of(&self, time: Time) -> Time {
        time.max(self.current_at.min(Time::now()))
    }

    /// Takes the capture's word for how fresh the target is. Every commit that was read is loaded.
    pub(super) fn learn_freshness(&mut self) -> Result<()> {
        let Some(time) = self.feed.delivered().current_at(self.sequencer.next_id()) else {
            return Ok(());
        };
        self.current_at = self.fresh_as_of(time);
        if self.current_at.seconds_since(self.progress.current_at) > HEARTBEAT_SECONDS {
            self.progress.current_at = self.current_at;
            self.target.store_time(&self.progress)?;
        }
        Ok(())
    }

    /// Tells the monitor of a loader that has just started, or has loaded a batch.
    pub(super) fn show_lag(&self) {
        let lag_seconds = self.current_at.seconds_ago();
        let is_following = self.feed.delivered().is_live() && lag_seconds < BEHIND_SECONDS;
        self.job.monitor.update(|now| {
            now.state = if is_following {
                State::Following
            } else {
                State::CatchingUp
            };
            now.lag_seconds = lag_seconds;
            now.blocked_by = None;
            now.mixed_commits &= !is_following;
        });
    }

    /// Tells the monitor of a loader that has found no new event.
    pub(super) fn show_idle(&self) {
        let lag_seconds = self.current_at.seconds_ago();
        if !self.feed.delivered().is_live() {
            // The capture may have said why it is blocked.
            self.job.monitor.update(|now| now.lag_seconds = lag_seconds);
        } else if lag_seconds >= CAUGHT_UP_SECONDS {
            self.show_lag();
        } else {
            self.job.monitor.update(|now| {
                now.state = State::Following;
                now.lag_seconds = 0.0;
                now.mixed_commits = false;
                now.blocked_by = None;
            });
        }
    }
}
