//! Tells the source what it may discard, without ever becoming its synchronous standby.
//!
//! A walsender whose client has reported a flushed position counts as a standby, and
//! `synchronous_standby_names = '*'` matches it. Commits would then wait for the target, and be
//! acknowledged without any real standby. So each such report is taken back at once. Where the
//! setting matches already, none is made: the stream is ended now and then, and SQL moves the slot.

use std::time::{Duration, Instant};

use txferry_core::{Position, Result};
use txferry_pgwire::Conn;

use crate::server::standbys;

/// The confirmations of one stream.
pub(super) struct Confirmer {
    started_at: Instant,
    /// What the source has been told, or what could be confirmed when the stream began.
    confirmed: Option<Position>,
    /// A later position that it has not been told.
    withheld: Option<Position>,
}

impl Confirmer {
    pub fn new() -> Self {
        Self {
            started_at: Instant::now(),
            confirmed: None,
            withheld: None,
        }
    }

    /// Also asks the walsender how far it has read.
    pub fn confirm(
        &mut self,
        conn: &mut Conn,
        walsender: &mut Conn,
        received: Position,
        position: Position,
    ) -> Result<()> {
        if standbys::may_match_us(conn)? {
            self.confirmed.get_or_insert(position);
            self.withheld = Some(position);
        } else {
            walsender.send_status(received.0, position.0, false)?;
            self.confirmed = Some(position);
            self.withheld = None;
        }
        walsender.send_status(received.0, 0, true)
    }

    /// Whether the stream should end, so that the slot can be moved. That makes the source send
    /// open transactions again, so it is put off while there are some.
    pub fn wants_pause(&self, has_open_txns: bool) -> bool {
        const INTERVAL: Duration = Duration::from_secs(15);
        const INTERVAL_WITH_OPEN_TXNS: Duration = Duration::from_secs(1800);
        let interval = if has_open_txns {
            INTERVAL_WITH_OPEN_TXNS
        } else {
            INTERVAL
        };
        self.withheld > self.confirmed && self.started_at.elapsed() > interval
    }

    pub fn withheld(&self) -> Option<Position> {
        self.withheld
    }
}
