//! Reads a backlog through SQL, which is several times quicker than a walsender's system call for
//! each message.
//!
//! The server decodes a whole call before it sends a row, so the backlog is read in slices: the
//! target loads one while the source decodes the next. They are taken from a temporary copy of the
//! slot, which can move on while the slot itself waits for the target. Each call reads WAL again
//! from the slot's restart point, so the slices grow. While the target has little to load, a
//! [second session](super::slice) helps to decode.

use std::time::{Duration, Instant};

use txferry_core::{Position, Result};
use txferry_pgwire::Conn;
use txferry_stream::feed::Pace;

use super::Capture;
use super::live::Route;
use super::slice::Sliced;
use super::slice_plan::{Bottleneck, MAX_SLICE_BYTES, SlicePlan, WHOLE_BYTES};
use crate::server::{session, standbys};
use crate::state::slot::Slot;

const STANDBY_PATIENCE: Duration = Duration::from_secs(3);
const CONFIRM_INTERVAL: Duration = Duration::from_secs(10);

/// Whether a backlog could be read in slices.
#[derive(PartialEq, Eq)]
pub(super) enum Slices {
    Read,
    NoSpareSlot,
    /// A copy of a slot is not held back by `synchronized_standby_slots`, as the slot itself is.
    StandbyIsBehind,
    /// An open transaction makes each call read the WAL from its start, and much is left.
    RestartPointIsHeld,
}

/// Whether the slices must go all the way, or a walsender may take over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    InSlices,
    AnyWay,
}

impl Capture<'_> {
    /// Reads up to `goal`. `pace` is what follows there.
    pub(super) fn read_backlog(
        &mut self,
        conn: &mut Conn,
        goal: Position,
        pace: Pace,
    ) -> Result<()> {
        if self.detours.avoids_sql || self.must_reread_much(conn, goal)? {
            return self.follow_backlog(conn, goal);
        }
        match self.read_slices(conn, goal, pace, Reach::AnyWay)? {
            Slices::Read => Ok(()),
            Slices::NoSpareSlot | Slices::StandbyIsBehind | Slices::RestartPointIsHeld => {
                self.follow_backlog(conn, goal)
            }
        }
    }

    /// A capture that follows goes on to a walsender in any case, and a second one would read the
    /// WAL from the slot's restart point again.
    fn follow_backlog(&mut self, conn: &mut Conn, goal: Position) -> Result<()> {
        if self.follows {
            return Ok(());
        }
        self.follow(conn, Some(goal), Route::Slot)
    }

    /// Whether each call would read more WAL that is done with than the backlog has.
    pub(super) fn must_reread_much(&self, conn: &mut Conn, goal: Position) -> Result<bool> {
        let restart = self.slot.state(conn)?.map_or(goal, |state| state.restart);
        let reread = self.position().0.saturating_sub(restart.0);
        Ok(reread > WHOLE_BYTES.max(goal.0.saturating_sub(self.position().0)))
    }

    /// Stops exactly at `goal`, if a record ends there.
    pub(super) fn read_slices(
        &mut self,
        conn: &mut Conn,
        goal: Position,
        pace: Pace,
        reach: Reach,
    ) -> Result<Slices> {
        let is_on_standbys = || Ok(standbys::behind(conn, goal)?.is_none());
        if !session::wait_until(&self.job.stop, STANDBY_PATIENCE, is_on_standbys)? {
            return Ok(Slices::StandbyIsBehind);
        }
        let Some(mut copy) = self.copy_slot(conn)? else {
            return Ok(Slices::NoSpareSlot);
        };
        let start = self.position();
        let total = goal.0.saturating_sub(start.0);
        let mut slice = SlicePlan::first(total);
        let mut last_commit = start;
        let mut confirmed_at = Instant::now();
        while self.position() < goal {
            let from = self.position();
            self.job.monitor.update(|now| {
                now.done = from.0 - start.0;
                now.total = total;
            });
            let end = slice.end(from, goal);
            let is_last = end == goal;
            if self.read_slice(conn, &copy, end, slice.help.take())? == Sliced::DiffersFromPreview {
                // The slice must be read again, and the copy has moved past it.
                copy.drop_own(conn)?;
                let Some(anew) = self.copy_slot(conn)? else {
                    return Ok(Slices::NoSpareSlot);
                };
                copy = anew;
                continue;
            }
            let reached = copy.confirmed(conn)?;
            if self.position() > from {
                last_commit = self.position();
            }
            self.out.events.progress(reached);
            self.out
                .flush(if is_last { pace } else { Pace::SliceEnd })?;
            let unfinished = if self.out.events.has_open_streams() {
                slice.bytes
            } else {
                reached.0.saturating_sub(last_commit.0)
            };
            slice = slice.following(unfinished, self.bottleneck());
            if !is_last && self.is_older_txn_open(conn)? {
                let rest = goal.0.saturating_sub(self.position().0);
                if rest > MAX_SLICE_BYTES && reach == Reach::AnyWay {
                    copy.drop_own(conn)?;
                    return Ok(Slices::RestartPointIsHeld);
                }
                slice = slice.in_fewest_calls();
            } else if confirmed_at.elapsed() > CONFIRM_INTERVAL && !is_last {
                self.slot.advance(conn, self.out.sink.confirmable()?)?;
                confirmed_at = Instant::now();
            }
        }
        copy.drop_own(conn)?;
        Ok(Slices::Read)
    }

    /// Goes by what the target has loaded since the process started.
    fn bottleneck(&self) -> Bottleneck {
        const EVENTS_PER_WRITE: u64 = 20;
        const MIN_EVENTS: u64 = 2000;
        let writes_little = self.job.monitor.update(|now| {
            let tables = now.tables.values();
            let written: u64 = tables.map(|table| table.changes_applied).sum();
            MIN_EVENTS.max(written * EVENTS_PER_WRITE) < now.events_read
        });
        if writes_little {
            Bottleneck::Decoding
        } else {
            Bottleneck::Either
        }
    }

    /// Whether a transaction is still open that is older than the last one that was read.
    pub(super) fn is_older_txn_open(&self, conn: &mut Conn) -> Result<bool> {
        let oldest = conn.query_one("select pg_snapshot_xmin(pg_current_snapshot())", &[])?;
        Ok(oldest.parse::<u64>(0)? < self.out.events.last_txn.0)
    }

    /// A temporary copy of the slot, at the present position. `None` if the source has no slot to
    /// spare.
    fn copy_slot(&self, conn: &mut Conn) -> Result<Option<Slot>> {
        let Some(copy) = self.slot.temporary_copy(conn)? else {
            return Ok(None);
        };
        copy.advance(conn, self.position())?;
        Ok(Some(copy))
    }
}
