//! Follows the source through a walsender, and does each second what the stream cannot: sequences,
//! silent aborts and the position of an idle database.

use std::time::{Duration, Instant};

use txferry_core::{Error, Position, Result};
use txferry_pgwire::{Conn, Replication, format_lsn, ident, literal};

use crate::capture::{Capture, Pace, stream_by};
use crate::server::{sequences, session};
use crate::state::slot;

const TICK: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(90);
/// A walsender whose every message wakes its reader is a third as quick as one whose reader takes
/// large gulps.
const BUSY_BYTES_PER_SECOND: f64 = 4e6;
const GULP_PAUSE: Duration = Duration::from_millis(3);
const RECEIVE_BUFFER_BYTES: usize = 208 << 10;

/// What the source holds back of an open transaction is left to load after its commit.
const STREAMED_MEGABYTES: u64 = 2;

struct Stream {
    conn: Conn,
    /// The server has sent all that ended up to here.
    head: Position,
    heard_at: Instant,
    next_tick: Instant,
    commits_at_tick: u64,
    /// Values that wait for the stream to pass the position at which they were read.
    sequences: Option<(Position, sequences::Values)>,
    sequences_due: Instant,
}

impl Capture<'_> {
    /// Returns at `goal`, or when there is work for SQL: a refresh, or a new backlog.
    pub(super) fn follow(&mut self, conn: &mut Conn, goal: Option<Position>) -> Result<()> {
        let mut stream = self.start_stream()?;
        let pace = if goal.is_some() {
            Pace::Backlog
        } else {
            Pace::Live
        };
        let (mut rate, mut is_tick) = (Rate::new(), false);
        loop {
            let bytes = self.receive(&mut stream, pace)?;
            if Instant::now() >= stream.next_tick {
                is_tick = true;
                let safe = self.sink.safe_position()?.min(self.events.position);
                stream
                    .conn
                    .send_status(stream.head.max(self.events.position).0, safe.0, true)?;
                stream.next_tick = Instant::now() + TICK;
            }
            let mut leave = false;
            if self.events.is_between_transactions() {
                let awaited = goal.or(stream.sequences.as_ref().map(|(position, _)| *position));
                let arrived = awaited
                    .is_some_and(|position| position <= stream.head.max(self.events.position));
                if (is_tick || arrived) && stream.head > self.events.position {
                    self.events.progress(stream.head);
                }
                if let Some((_, values)) = stream.sequences.take_if(|_| arrived) {
                    self.log_sequences(values)?;
                }
                leave = if goal.is_some() {
                    arrived
                } else {
                    is_tick && self.tick(conn, &mut stream)?
                };
                is_tick = false;
            }
            self.flush(pace)?;
            if leave {
                return stream.conn.end_copy_both();
            }
            if rate.is_busy(bytes) {
                self.job.stop.sleep(GULP_PAUSE)?;
            }
        }
    }

    fn start_stream(&mut self) -> Result<Stream> {
        let mut conn = session::replication(self.info, &self.job.stop)?;
        stream_by(&mut conn, STREAMED_MEGABYTES)?;
        conn.set_receive_buffer(RECEIVE_BUFFER_BYTES);
        let options = self.plugin_options(conn.version());
        let options: Vec<_> = options
            .iter()
            .map(|(name, value)| format!("{name} {}", literal(value)))
            .collect();
        let (slot, from) = (ident(&self.slot.name), format_lsn(self.events.position.0));
        conn.start_copy_both(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} ({})",
            options.join(", ")
        ))?;
        self.events.resume();
        let now = Instant::now();
        Ok(Stream {
            conn,
            head: Position(0),
            heard_at: now,
            next_tick: now,
            commits_at_tick: self.events.commits,
            sequences: None,
            sequences_due: now,
        })
    }

    fn receive(&mut self, stream: &mut Stream, pace: Pace) -> Result<usize> {
        let mut must_reply = false;
        let bytes = stream.conn.receive(
            stream.next_tick.saturating_duration_since(Instant::now()),
            |message| {
                match message {
                    Replication::Data { bytes, .. } => self.accept(bytes, pace)?,
                    Replication::Keepalive { wal_end, reply } => {
                        if self.events.is_between_transactions() {
                            stream.head = stream.head.max(Position(wal_end));
                        }
                        must_reply |= reply;
                    }
                }
                Ok(())
            },
        )?;
        if must_reply {
            // Confirming nothing lets a source shut down as soon as all is received.
            stream
                .conn
                .send_status(stream.head.max(self.events.position).0, 0, false)?;
        }
        if bytes > 0 {
            stream.heard_at = Instant::now();
        } else if stream.heard_at.elapsed() > SILENCE {
            return Err(Error::transient(format!(
                "it has not answered for {} seconds",
                SILENCE.as_secs()
            )));
        }
        Ok(bytes)
    }

    /// Returns whether there is work for SQL.
    fn tick(&mut self, conn: &mut Conn, stream: &mut Stream) -> Result<bool> {
        /// Reading sequences takes at most this share of the time, however many there are.
        const SEQUENCE_SHARE: u32 = 20;
        const NEW_BACKLOG_BYTES: u64 = 64 << 20;
        const NEW_BACKLOG_COMMITS: u64 = 1000;
        self.find_aborts(conn)?;
        let started = Instant::now();
        let is_due = stream.sequences.is_none() && started >= stream.sequences_due;
        let values = if is_due {
            sequences::read_for(conn, &self.job.name)?
        } else {
            None
        };
        let (head, recent_xid) = slot::head(conn)?;
        self.events.recent_xid = recent_xid;
        if let Some(values) = values {
            stream.sequences_due = started + started.elapsed() * SEQUENCE_SHARE;
            if values != self.logged_sequences || (self.events.schema_changed && !values.is_empty())
            {
                stream.sequences = Some((head, values));
            }
        }
        self.refresh = self.sink.take_refresh();
        let commits = self.events.commits
            - std::mem::replace(&mut stream.commits_at_tick, self.events.commits);
        let is_behind = head.0.saturating_sub(self.events.position.0) > NEW_BACKLOG_BYTES;
        Ok(self.refresh.is_some()
            || (is_behind && commits > NEW_BACKLOG_COMMITS && !self.events.has_open_streams()))
    }
}

/// Tells from the last few milliseconds whether the source is sending flat out.
struct Rate {
    since: Instant,
    bytes: usize,
    busy: bool,
}

impl Rate {
    fn new() -> Self {
        Self {
            since: Instant::now(),
            bytes: 0,
            busy: false,
        }
    }

    fn is_busy(&mut self, bytes: usize) -> bool {
        const WINDOW: Duration = Duration::from_millis(10);
        self.bytes += bytes;
        let elapsed = self.since.elapsed();
        if elapsed >= WINDOW {
            *self = Self {
                busy: self.bytes as f64 > BUSY_BYTES_PER_SECOND * elapsed.as_secs_f64(),
                ..Self::new()
            };
        }
        self.busy
    }
}
