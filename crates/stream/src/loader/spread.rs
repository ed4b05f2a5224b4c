//! Loads a backlog's batches over several [lanes](crate::lanes), and finishes one that an earlier
//! loader has left committed in only some.

use std::time::Instant;

use txferry_core::{ErrorKind, Position, Result};

use super::Loader;
use super::apply::Applied;
use super::retry::RetryMode;
use crate::batch::Batch;
use crate::lanes::{LaneEnd, Route};
use crate::target::{Progress, Session, Target};

impl<T: Target> Loader<T> {
    /// The last commit of a batch that only some lanes have committed. Nothing past it is read
    /// until it is loaded, so that each change that is read is one that those lanes have seen.
    pub(super) fn unfinished_until(&self) -> Option<Position> {
        self.unfinished.first().map(|end| end.until)
    }

    pub(super) fn forget_finished_lanes(&mut self) {
        let position = self.progress.checkpoint.position;
        self.unfinished.retain(|end| end.until > position);
    }

    /// An event on a whole object keeps its batch in one lane, and so is a barrier for all.
    fn mode_for_lanes(&self, batch: &Batch, now: Instant) -> Option<RetryMode> {
        let is_fit = self.tuning.lanes > 1
            && self.job.nullify
            && batch.object_events == 0
            && !batch.is_of_sequences
            && batch.events() >= self.tuning.min_events_in_lanes
            && !self.feed.delivered().is_live()
            && !self.model.setup.rows_only
            && self.is_undisturbed(now);
        let mode = self.retries.plain_mode(true, now).filter(|_| is_fit)?;
        Some(RetryMode {
            lanes: Some(self.tuning.lanes),
            shares_guarded: !self.have_lanes_failed,
            ..mode
        })
    }

    /// Returns false if the batch is to be loaded in one lane.
    pub(super) fn try_in_lanes(&mut self, batch: &Batch, now: Instant) -> Result<bool> {
        let Some(mode) = self.mode_for_lanes(batch, now) else {
            return Ok(false);
        };
        self.job.monitor.update(|now| now.mixed_commits = true);
        match self.try_load(batch, &mode, &mut self.model.clone(), None) {
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::info!("loading over one connection for a while: {error}");
                self.target.session().take_failed_table();
                self.target.session().roll_back()?;
                self.be_cautious(now);
                self.have_lanes_failed = true;
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Commits every lane but the loader's own.
    pub(super) fn commit_lanes(&mut self, lanes: u16, applied: &Applied) -> Result<()> {
        let tables = |is_routed_so: &dyn Fn(Route) -> bool| {
            let routes = applied
                .routes
                .iter()
                .filter(|(_, route)| is_routed_so(**route));
            routes.map(|(table, _)| *table).collect()
        };
        let end = |lane| LaneEnd {
            lane,
            lanes,
            run_bits: self.tuning.lane_run_bits,
            until: applied.last_commit.position,
            whole: tables(&|route| route == Route::Lane(lane)),
            split: tables(&|route| matches!(route, Route::ByKey(_))),
        };
        // From here on the target may hold that commit, so the source must not lose it.
        let progress = Progress {
            last_commit: self.progress.last_commit.max(applied.last_commit),
            ..self.progress
        };
        self.target
            .commit_lanes(&Vec::from_iter((1..lanes).map(end)), &progress)
    }
}
