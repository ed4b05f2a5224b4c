//! Moves the slot at the end of a job that has caught up, and at the start of the next.
//!
//! A slot has two positions. The confirmed one can be set at once, through a walsender. The restart
//! point, from which the source keeps its WAL, moves only while the WAL is read, and is sure to
//! pass only what had been confirmed before that reading. So reading a backlog again at its end may
//! free little of it. The next start frees it, before anything is decoded.

use txferry_core::{Position, Result};
use txferry_pgwire::Conn;

use super::confirm::Confirmer;
use super::plugin::Early;
use super::slice_plan::WHOLE_BYTES;
use super::{Capture, expect_incarnation};
use crate::server::{session, standbys};

/// So much WAL may be left for the next start to free. It is the default of `max_wal_size`, which
/// the source has room for in any case.
const MAX_LEFT_BYTES: u64 = 1 << 30;

impl Capture<'_> {
    /// Lets the source discard what comes before `position`, after a run that has ended.
    pub fn release(mut self, position: Position) -> Result<()> {
        let conn = &mut self.take_conn()?;
        let bytes_since = |earlier: Position| position.0.saturating_sub(earlier.0);
        if let Some(state) = self.slot.state(conn)?
            && bytes_since(state.confirmed) > WHOLE_BYTES
        {
            let may_wait = !state.is_limited && bytes_since(state.restart) <= MAX_LEFT_BYTES;
            match self.confirm_unread(conn, position) {
                Ok(true) if may_wait => return Ok(()),
                Ok(_) => {}
                Err(error) => {
                    tracing::debug!("the slot is moved without a walsender: {error}");
                    self.slot.claim(conn, &self.job.stop)?;
                }
            }
        }
        self.slot.advance_if_it_frees(conn, position)
    }

    /// Frees what an earlier job has left. A decoding would take much longer to pass over it.
    pub(super) fn free_confirmed(&self, conn: &mut Conn) -> Result<()> {
        let Some(state) = self.slot.state(conn)? else {
            return Ok(());
        };
        let left = state.confirmed.0.saturating_sub(state.restart.0);
        // Moving the slot would wait for a standby without a word.
        if (WHOLE_BYTES..=MAX_LEFT_BYTES).contains(&left)
            && standbys::behind(conn, state.confirmed)?.is_none()
        {
            self.slot.advance_if_it_frees(conn, state.confirmed)?;
        }
        Ok(())
    }

    /// Returns false if the source must not be told so, since it would take txferry for a standby.
    fn confirm_unread(&self, conn: &mut Conn, position: Position) -> Result<bool> {
        let mut walsender = session::replication(self.info, &self.job.stop)?;
        expect_incarnation(&mut walsender, self.setup.incarnation)?;
        let plugin = self.plugin(walsender.version(), Early::LargeAndPrepared);
        walsender.start_copy_both(&plugin.start_replication(&self.slot, position))?;
        let mut confirmer = Confirmer::new();
        confirmer.confirm(conn, &mut walsender, position, position)?;
        walsender.end_copy_both()?;
        Ok(confirmer.withheld().is_none())
    }
}
