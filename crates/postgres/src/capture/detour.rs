//! Gets past what the usual reading cannot.
//!
//! The server decodes a transaction before its commit when that is prepared or large. If it has
//! been rolled back by then, the decoding can fail, and does so again each time. A copy of the slot
//! can decode without either feature. It then decodes only what commits, so nothing is passed over
//! on a guess.
//!
//! A transaction that is prepared during such a stretch is first heard of at its commit, for which
//! the slot itself sends no changes. A new copy sends it whole.

use txferry_core::{Error, ErrorKind, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::CONFIGURATION_LIMIT_EXCEEDED;

use super::Capture;
use super::live::Route;
use crate::server::{session, standbys};
use crate::state::slot;

/// The [`Error::code`] of the commit of a prepared transaction whose changes were not read.
pub(super) const PREPARE_UNSEEN: &str = "prepare unseen";
const DISK_FULL: &str = "53100";

/// How a capture reads, after the errors that it has met.
#[derive(Default)]
pub(super) struct Detours {
    /// The way up to the source's present position.
    next: Option<Route>,
    /// The way that is being taken.
    current: Option<Route>,
    /// The source has no room for the files that reading through SQL takes.
    pub avoids_sql: bool,
    /// The source has no slot to spare, so the loader must hope to have each prepare.
    pub trusts_prepares: bool,
}

impl Detours {
    /// Returns whether to read again, in another way.
    pub fn plan(&mut self, error: &Error) -> bool {
        let failed_route = self.current.take();
        let Some(code) = error.code() else {
            self.next = self.next.or(failed_route);
            return false;
        };
        let lacks_room = matches!(code, CONFIGURATION_LIMIT_EXCEEDED | DISK_FULL);
        match failed_route {
            None if code == PREPARE_UNSEEN => self.next = Some(Route::Copy),
            None if lacks_room && !self.avoids_sql => {
                tracing::info!("source: {error}; backlogs are read through a walsender instead");
                self.avoids_sql = true;
            }
            Some(Route::Copy) if lacks_room => self.trusts_prepares = true,
            None | Some(Route::Copy) if is_fault_of_decoding(error) => {
                tracing::info!(
                    "source: {error}; reading on with only the transactions that commit"
                );
                self.next = Some(Route::CopyOfCommits);
            }
            _ => return false,
        }
        true
    }
}

/// An object that a rolled back transaction has made is missing from the catalog, which the server
/// reports as an internal error or as an unknown object.
pub(super) fn is_fault_of_decoding(error: &Error) -> bool {
    let is_of_class = |class| error.code().is_some_and(|code| code.starts_with(class));
    error.kind() == ErrorKind::Failed && ["XX", "42P", "427", "3F"].into_iter().any(is_of_class)
}

impl Capture<'_> {
    /// Takes the detour that is planned, if any is.
    pub(super) fn take_detour(&mut self, conn: &mut Conn) -> Result<()> {
        let Some(route) = self.detours.next.take() else {
            return Ok(());
        };
        self.detours.current = Some(route);
        let goal = slot::durable_position(conn)?;
        // No standby holds a copy back.
        let (head, _) = slot::head(conn)?;
        let is_on_standbys = || Ok(standbys::behind(conn, head)?.is_none());
        if !session::wait_until(&self.job.stop, session::TAKEOVER_PATIENCE, is_on_standbys)? {
            return Err(Error::transient(
                "a standby of synchronized_standby_slots is behind",
            ));
        }
        // No rollback will be mentioned, and later commits may need the locks that it has released.
        let events = &mut self.out.events;
        if route == Route::CopyOfCommits {
            events.abort_empty_prepared();
        }
        events.unended.extend(events.prepared.iter().copied());
        self.find_aborts(conn)?;
        self.follow(conn, Some(goal), route)?;
        self.detours.current = None;
        Ok(())
    }
}
