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

use crate::capture::{Capture, Pace};
use crate::state::slot::Slot;

/// A backlog up to this size is read in one slice, and so nullified as one batch.
const WHOLE_BYTES: u64 = 48 << 20;
const FIRST_SLICE_BYTES: u64 = 16 << 20;
/// This bounds the source's temporary files, unless one transaction is larger.
const MAX_SLICE_BYTES: u64 = 512 << 20;
/// A slice whose WAL ends in this much without a commit has stopped within a long transaction.
const LONG_TRANSACTION_BYTES: u64 = 8 << 20;
const CONFIRM_INTERVAL: Duration = Duration::from_secs(10);

impl Capture<'_> {
    /// Reads up to `goal`. `pace` is what follows there.
    pub(super) fn read_backlog(
        &mut self,
        conn: &mut Conn,
        goal: Position,
        pace: Pace,
    ) -> Result<()> {
        if self.read_slices(conn, goal, pace)? {
            Ok(())
        } else {
            self.follow(conn, Some(goal))
        }
    }

    /// Stops exactly at `goal`, if a record ends there. Returns false if the source has no slot to
    /// spare.
    pub(super) fn read_slices(
        &mut self,
        conn: &mut Conn,
        goal: Position,
        pace: Pace,
    ) -> Result<bool> {
        let Some(mut copy) = self.copy_slot(conn)? else {
            return Ok(false);
        };
        let (start, mut confirmed_at) = (self.events.position, Instant::now());
        let total = goal.0.saturating_sub(start.0);
        let (mut slice, mut begun) = (
            if total <= WHOLE_BYTES {
                total
            } else {
                FIRST_SLICE_BYTES
            },
            None,
        );
        while self.events.position < goal {
            let from = self.events.position;
            self.job
                .monitor
                .update(|now| (now.done, now.total) = (from.0 - start.0, total));
            let is_last = goal.0 - from.0 < slice + slice / 2;
            let end = if is_last {
                goal
            } else {
                Position(from.0 + slice)
            };
            let Some(reached) = self.read_slice(conn, &copy, end, begun.take())? else {
                copy.drop_own(conn)?;
                let Some(anew) = self.copy_slot(conn)? else {
                    return Ok(false);
                };
                copy = anew;
                continue;
            };
            let after_last_commit = reached.0.saturating_sub(self.events.position.0);
            self.events.progress(reached);
            self.flush(if is_last { pace } else { Pace::SliceEnd })?;
            // A transaction that outlasts a slice is decoded again for the next, which must then
            // reach far.
            let unfinished = if self.events.has_open_streams() {
                slice
            } else {
                after_last_commit
            };
            let in_one_transaction = unfinished >= LONG_TRANSACTION_BYTES;
            begun = Some(unfinished).filter(|_| in_one_transaction && slice < MAX_SLICE_BYTES);
            slice = if in_one_transaction {
                MAX_SLICE_BYTES.max(slice * 4)
            } else {
                MAX_SLICE_BYTES.min(slice * 3)
            };
            if confirmed_at.elapsed() > CONFIRM_INTERVAL && !is_last {
                self.slot.advance(conn, self.sink.safe_position()?)?;
                confirmed_at = Instant::now();
            }
        }
        copy.drop_own(conn)?;
        Ok(true)
    }

    fn copy_slot(&self, conn: &mut Conn) -> Result<Option<Slot>> {
        let copy = self.slot.temporary_copy(conn)?;
        copy.iter()
            .try_for_each(|copy| copy.advance(conn, self.events.position))?;
        Ok(copy)
    }
}
