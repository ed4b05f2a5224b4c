//! Reads a backlog through SQL, which is several times quicker than a walsender's system call for
//! each message.
//!
//! The server decodes a whole call before it sends a row, so the backlog is read in slices: the
//! target loads one while the source decodes the next. They are taken from a temporary copy of the
//! slot, which can move on while the slot itself waits for the target. Each call reads WAL again
//! from the slot's restart point, so the slices grow.

use std::time::{Duration, Instant};

use txferry_core::{Position, Result};
use txferry_pgwire::Conn;
use txferry_stream::feed::Pace;

use super::Capture;
use super::live::Route;
use crate::server::{session, standbys};
use crate::state::slot::Slot;

/// A backlog up to this size is read in one slice, and so nullified as one batch.
const WHOLE_BYTES: u64 = 48 << 20;
const FIRST_SLICE_BYTES: u64 = 16 << 20;
/// This bounds the source's temporary files, unless one transaction is larger.
const MAX_SLICE_BYTES: u64 = 512 << 20;
/// A slice whose WAL ends in this much without a commit has stopped within a long transaction.
const LONG_TRANSACTION_BYTES: u64 = 8 << 20;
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

/// How to read the next slice.
struct NextSlice {
    bytes: u64,
    /// Asks for a preview. It is how much WAL a long transaction may have written before the
    /// slice.
    begun: Option<u64>,
}

impl NextSlice {
    fn first(backlog_bytes: u64) -> Self {
        let bytes = if backlog_bytes <= WHOLE_BYTES {
            backlog_bytes
        } else {
            FIRST_SLICE_BYTES
        };
        Self { bytes, begun: None }
    }

    /// `unfinished` is how much of this slice's WAL may belong to a transaction that has not ended.
    fn following(&self, unfinished: u64) -> Self {
        if unfinished < LONG_TRANSACTION_BYTES {
            return Self {
                bytes: MAX_SLICE_BYTES.min(self.bytes * 3),
                begun: None,
            };
        }
        // A transaction that outlasts a slice is decoded again for the next, which must then reach
        // far.
        Self {
            bytes: MAX_SLICE_BYTES.max(self.bytes * 4),
            begun: (self.bytes < MAX_SLICE_BYTES).then_some(unfinished),
        }
    }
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
        let mut slice = NextSlice::first(total);
        let mut confirmed_at = Instant::now();
        while self.position() < goal {
            let from = self.position();
            self.job.monitor.update(|now| {
                now.done = from.0 - start.0;
                now.total = total;
            });
            let is_last = goal.0 - from.0 < slice.bytes + slice.bytes / 2;
            let end = if is_last {
                goal
            } else {
                Position(from.0 + slice.bytes)
            };
            let Some(reached) = self.read_slice(conn, &copy, end, slice.begun.take())? else {
                // The slice must be read again, and the copy has moved past it.
                copy.drop_own(conn)?;
                let Some(anew) = self.copy_slot(conn)? else {
                    return Ok(Slices::NoSpareSlot);
                };
                copy = anew;
                continue;
            };
            let after_last_commit = reached.0.saturating_sub(self.position().0);
            self.out.events.progress(reached);
            self.out
                .flush(if is_last { pace } else { Pace::SliceEnd })?;
            let unfinished = if self.out.events.has_open_streams() {
                slice.bytes
            } else {
                after_last_commit
            };
            slice = slice.following(unfinished);
            if !is_last && self.is_older_txn_open(conn)? {
                let rest = goal.0.saturating_sub(self.position().0);
                if rest > MAX_SLICE_BYTES && reach == Reach::AnyWay {
                    copy.drop_own(conn)?;
                    return Ok(Slices::RestartPointIsHeld);
                }
                slice.bytes = slice.bytes.max(MAX_SLICE_BYTES);
            } else if confirmed_at.elapsed() > CONFIRM_INTERVAL && !is_last {
                self.slot.advance(conn, self.out.sink.confirmable()?)?;
                confirmed_at = Instant::now();
            }
        }
        copy.drop_own(conn)?;
        Ok(Slices::Read)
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
