//! Proves that a source which has restarted, or is another server, has the history that was read.
//! [`txferry_stream::lineage`] has the reasoning.

use std::time::{Duration, Instant};

use txferry_core::{Error, Position, Result};
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo, StreamMessage, format_lsn, parse_lsn};
use txferry_stream::lineage::{Incarnation, Landmark, Trail};
use txferry_stream::pgoutput::{self, Message};
use txferry_stream::target::Progress;

use super::detour::is_fault_of_decoding;
use super::plugin::{Early, Plugin, Values};
use crate::server::session;
use crate::state::slot::{self, Slot};
use crate::state::store::halt::FORKED;

/// A source, with its slot unused and at `confirmed`.
pub struct Lineage<'a> {
    pub job: &'a Job,
    pub info: &'a ConnInfo,
    pub slot: &'a Slot,
    pub confirmed: Position,
    pub now: Incarnation,
}

impl Lineage<'_> {
    /// Fails unless the source has all that a target holds. Returns the position up to which that
    /// is proved. The target holds nothing from past it, though its own position may be later.
    pub fn of_target(
        &self,
        conn: &mut Conn,
        earlier: Option<Incarnation>,
        progress: &Progress,
    ) -> Result<Position> {
        let position = progress.checkpoint.position;
        if earlier == Some(self.now) {
            return Ok(position);
        }
        if progress.last_commit == Landmark::default() {
            self.expect_reach(conn, earlier, position)?;
            return Ok(position);
        }
        self.expect_trail(conn, earlier, &Trail::up_to(progress.last_commit))?;
        Ok(position.min(self.confirmed.max(progress.last_commit.position)))
    }

    /// Fails unless the source's history ends as `trail` does, which was read from `earlier`.
    pub fn expect_trail(
        &self,
        conn: &mut Conn,
        earlier: Option<Incarnation>,
        trail: &Trail,
    ) -> Result<()> {
        /// Nearly every commit record is shorter, and what ends before it need not be sent.
        const COMMIT_BYTES: u64 = 64 << 10;
        self.expect_reach(conn, earlier, trail.end)?;
        if self.confirmed >= trail.end {
            return Ok(());
        }
        let near = Position(trail.last.position.0.saturating_sub(COMMIT_BYTES));
        let mut sent = self.last_sent(near.max(self.confirmed), trail.end)?;
        if sent.is_none() && near > self.confirmed {
            sent = self.last_sent(self.confirmed, trail.end)?;
        }
        if trail.is_matched_by(sent, self.confirmed) {
            return Ok(());
        }
        let end = format_lsn(trail.end.0);
        Err(forked(&format!("it has other transactions up to {end}")))
    }

    /// All that can be checked where no commit is known: that the WAL and the timeline of `earlier`
    /// go as far as `position`.
    pub fn expect_reach(
        &self,
        conn: &mut Conn,
        earlier: Option<Incarnation>,
        position: Position,
    ) -> Result<()> {
        if slot::head(conn)?.0 < position {
            return Err(ends_before(position));
        }
        let Some(earlier) = earlier.filter(|earlier| earlier.timeline != self.now.timeline) else {
            return Ok(());
        };
        let (old, new) = (earlier.timeline, self.now.timeline);
        match self.end_of_timeline(old)? {
            Some(end) if end >= position.max(self.confirmed) => Ok(()),
            Some(end) => Err(forked(&format!(
                "its timeline {new} leaves timeline {old} at {}, which is too early",
                format_lsn(end.0)
            ))),
            None => Err(forked(&format!(
                "its timeline {new} does not come from timeline {old}"
            ))),
        }
    }

    /// Where the source's history leaves an earlier timeline.
    fn end_of_timeline(&self, timeline: u32) -> Result<Option<Position>> {
        if timeline > self.now.timeline {
            return Ok(None);
        }
        let mut conn = session::replication(self.info, &self.job.stop)?;
        let rows = conn.simple(&format!("TIMELINE_HISTORY {}", self.now.timeline))?;
        // Each line has a timeline, the position at which it was left, and a reason.
        let history = rows.first().and_then(|row| row.opt(1)).unwrap_or_default();
        let end = history.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            (words.next()?.parse() == Ok(timeline)).then(|| words.next())?
        });
        end.map(|end| parse_lsn(end).map(Position)).transpose()
    }

    /// The last transaction that the source sends between two positions. Nothing is confirmed.
    fn last_sent(&self, from: Position, end: Position) -> Result<Option<Landmark>> {
        match self.read(from, end, Early::Prepared) {
            Err(error) if is_fault_of_decoding(&error) => self.read(from, end, Early::None),
            outcome => outcome,
        }
    }

    fn read(&self, from: Position, end: Position, early: Early) -> Result<Option<Landmark>> {
        const ASK_INTERVAL: Duration = Duration::from_millis(50);
        const PATIENCE: Duration = Duration::from_secs(600);
        let mut conn = session::replication(self.info, &self.job.stop)?;
        super::expect_incarnation(&mut conn, Some(self.now))?;
        let plugin = Plugin::new(&self.job.name, conn.version(), Values::Text, early);
        let mut copy = None;
        if early == Early::None {
            copy = Some(self.slot.needed_copy(&mut conn)?);
        }
        conn.start_copy_both(&plugin.start_replication(copy.as_ref().unwrap_or(self.slot), from))
            .map_err(super::in_use_is_transient)?;
        let mut last = None;
        let mut reached = Position(0);
        let mut moved_at = Instant::now();
        while reached < end {
            let before = reached;
            let bytes = conn.receive(ASK_INTERVAL, |message| {
                match message {
                    StreamMessage::Keepalive { wal_end, .. } => {
                        reached = reached.max(Position(wal_end));
                    }
                    StreamMessage::Data { bytes, .. } => {
                        moved_at = Instant::now();
                        if let Message::End { position, time, .. } = pgoutput::parse(bytes, false)?
                        {
                            reached = reached.max(position);
                            if position <= end {
                                last = Some(Landmark { position, time });
                            }
                        }
                    }
                }
                Ok(())
            })?;
            if reached > before {
                moved_at = Instant::now();
            } else if moved_at.elapsed() > PATIENCE {
                return Err(Error::transient("the source does not send its history"));
            }
            if bytes == 0 {
                conn.send_status(0, 0, true)?;
            }
        }
        conn.end_copy_both()?;
        Ok(last)
    }
}

/// The error for a source whose WAL is shorter than what was read of it.
pub fn ends_before(position: Position) -> Error {
    forked(&format!("its WAL ends before {}", format_lsn(position.0)))
}

fn forked(evidence: &str) -> Error {
    Error::failed(format!(
        "the source's history is not the one that was replicated: {evidence}"
    ))
    .with_code(FORKED)
    .with_note(
        "it has failed over to a standby that was behind, was restored, or is a clone; the target \
         is as it was, and may hold the only copy of commits that the source has lost",
    )
    .with_help(
        "check --from; if it is right, `txferry verify` shows what differs, and `txferry run \
         --reconcile` makes the target equal to this source; for a dump, run `txferry drop --yes` \
         and start a new one",
    )
}
