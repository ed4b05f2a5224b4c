//! Follows the source through a walsender, and each second does what the stream cannot: it reads
//! the sequences, asks about silent aborts, and finds out how fresh the stream is.

use std::time::{Duration, Instant};

use txferry_core::{Error, Position, Result};
use txferry_pgwire::{Conn, StreamMessage};
use txferry_stream::feed::Pace;
use txferry_stream::payload::Time;

use super::confirm::Confirmer;
use super::detour::PREPARE_UNSEEN;
use super::plugin::Early;
use super::{Capture, expect_incarnation, stream_by};
use crate::server::{sequences, session, standbys};
use crate::state::{seal, slot};

const TICK: Duration = Duration::from_secs(1);
/// A source that says nothing for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(90);
/// A walsender whose every message wakes its reader is a third as quick as one whose reader takes
/// many at a time. So above this rate the reader pauses between reads.
const BUSY_BYTES_PER_SECOND: f64 = 4e6;
const BUSY_PAUSE: Duration = Duration::from_millis(3);
const RECEIVE_BUFFER_BYTES: usize = 208 << 10;

/// What the source holds back of an open transaction is left to load after its commit.
const STREAMED_MEGABYTES: u64 = 2;

/// What a walsender reads from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Slot,
    /// A copy of the slot, which sends an earlier prepare again with its commit.
    Copy,
    /// A copy that sends no transaction before its commit.
    CopyOfCommits,
}

struct Stream {
    conn: Conn,
    route: Route,
    confirmer: Confirmer,
    /// Where a standby holds the stream back, and for how many ticks it has.
    stalled: (Position, u32),
    /// The server has sent all that ended up to here.
    head: Position,
    heard_at: Instant,
    next_tick: Instant,
    /// Set from a tick's time until a moment between transactions comes, at which it is done.
    is_tick_due: bool,
    commits_at_tick: u64,
    /// Values that wait for the stream to pass the position at which they were read.
    sequences: Option<(Position, sequences::Values)>,
    sequences_due: Instant,
    /// Where the source's WAL ended at some time. A stream that has passed that position is at
    /// least as fresh as that time.
    probe: Option<(Position, Time)>,
}

/// Whether to go on following.
#[derive(PartialEq, Eq)]
enum Following {
    GoesOn,
    Ends,
}

impl Capture<'_> {
    /// Returns at `goal`, or when there is a new backlog.
    pub(super) fn follow(
        &mut self,
        conn: &mut Conn,
        goal: Option<Position>,
        route: Route,
    ) -> Result<()> {
        let mut stream = self.start_stream(route)?;
        let pace = if goal.is_some() {
            Pace::Backlog
        } else {
            Pace::Live
        };
        let mut rate = Rate::new();
        loop {
            let bytes = self.receive(&mut stream, pace, goal)?;
            if Instant::now() >= stream.next_tick {
                self.confirm(conn, &mut stream)?;
                if conn.version() >= 17 {
                    self.watch_standbys(conn, &mut stream)?;
                }
                stream.next_tick = Instant::now() + TICK;
                stream.is_tick_due = true;
            }
            let mut following = Following::GoesOn;
            if self.out.events.is_between_transactions() {
                following = self.between_transactions(conn, &mut stream, goal)?;
            }
            self.out.flush(pace)?;
            if following == Following::Ends {
                stream.conn.end_copy_both()?;
                let withheld = stream.confirmer.withheld();
                return withheld.map_or(Ok(()), |position| self.slot.advance(conn, position));
            }
            if rate.is_busy(bytes) {
                self.job.stop.sleep(BUSY_PAUSE)?;
            }
        }
    }

    /// The source has sent all that ended up to here.
    fn received(&self, stream: &Stream) -> Position {
        stream.head.max(self.position())
    }

    /// Tells the source what it may discard, and asks how far it has read.
    fn confirm(&mut self, conn: &mut Conn, stream: &mut Stream) -> Result<()> {
        let confirmable = self.out.sink.confirmable()?.min(self.position());
        let received = self.received(stream);
        (stream.confirmer).confirm(conn, &mut stream.conn, received, confirmable)
    }

    /// Says so when a standby holds the stream back. A job that ends by itself gives up in the end.
    fn watch_standbys(&mut self, conn: &mut Conn, stream: &mut Stream) -> Result<()> {
        const WARN_AFTER_TICKS: u32 = 5;
        const GIVE_UP_AFTER_TICKS: u32 = 60;
        let received = self.received(stream);
        let (head, _) = slot::head(conn)?;
        let (since, ticks) = stream.stalled;
        let slots = standbys::behind(conn, head)?.filter(|_| since == received);
        let Some(slots) = slots else {
            stream.stalled = (received, 0);
            return Ok(());
        };
        stream.stalled = (received, ticks + 1);
        let message = standbys::waiting_for(&slots);
        let help = "start that standby, or take its slot out of the setting";
        if ticks >= GIVE_UP_AFTER_TICKS && self.job.until_caught_up {
            return Err(Error::failed(message).with_help(help));
        }
        if ticks == WARN_AFTER_TICKS {
            tracing::warn!("{message}; {help}");
        }
        Ok(())
    }

    /// Adds txferry's own events, which may stand only between the source's transactions.
    fn between_transactions(
        &mut self,
        conn: &mut Conn,
        stream: &mut Stream,
        goal: Option<Position>,
    ) -> Result<Following> {
        let is_tick = stream.is_tick_due;
        stream.is_tick_due = false;
        let received = self.received(stream);
        let following = match goal {
            Some(goal) if goal <= received => Following::Ends,
            None if is_tick => self.tick(conn, stream)?,
            _ => Following::GoesOn,
        };
        if let Some((_, time)) = stream.probe.take_if(|(head, _)| *head <= received) {
            self.out.events.current_at = time;
        }
        let sequences = stream.sequences.take_if(|(head, _)| *head <= received);
        let wants_position = is_tick || sequences.is_some() || following == Following::Ends;
        if wants_position && received > self.position() {
            self.out.events.progress(received);
        }
        if let Some((_, values)) = sequences {
            self.log_sequences(values)?;
        }
        Ok(following)
    }

    fn start_stream(&mut self, route: Route) -> Result<Stream> {
        let mut conn = session::replication(self.info, &self.job.stop)?;
        expect_incarnation(&mut conn, self.setup.incarnation)?;
        stream_by(&mut conn, STREAMED_MEGABYTES)?;
        conn.set_receive_buffer(RECEIVE_BUFFER_BYTES);
        let mut copy = None;
        if route != Route::Slot {
            copy = Some(self.slot.needed_copy(&mut conn)?);
        }
        let early = match route {
            Route::Slot | Route::Copy => Early::LargeAndPrepared,
            Route::CopyOfCommits => Early::None,
        };
        let slot = copy.as_ref().unwrap_or(&self.slot);
        let plugin = self.plugin(conn.version(), early);
        conn.start_copy_both(&plugin.start_replication(slot, self.position()))?;
        self.out.events.resume();
        let now = Instant::now();
        Ok(Stream {
            conn,
            route,
            confirmer: Confirmer::new(),
            stalled: Default::default(),
            head: Position(0),
            heard_at: now,
            next_tick: now,
            commits_at_tick: self.out.events.commits,
            is_tick_due: false,
            probe: None,
            sequences: None,
            sequences_due: now,
        })
    }

    /// Takes what has arrived, waiting until the next tick at most. Returns its size in bytes.
    fn receive(
        &mut self,
        stream: &mut Stream,
        pace: Pace,
        goal: Option<Position>,
    ) -> Result<usize> {
        let checks_prepares = stream.route == Route::Slot && !self.detours.trusts_prepares;
        // What a copy sends past its goal may not have reached the standbys.
        let end = goal.filter(|_| stream.route != Route::Slot);
        let mut must_reply = false;
        let bytes = stream.conn.receive(
            stream.next_tick.saturating_duration_since(Instant::now()),
            |message| {
                match message {
                    _ if end.is_some_and(|end| end <= self.position()) => {}
                    StreamMessage::Data { bytes, .. }
                        if checks_prepares && self.out.events.lacks_prepare_of(bytes) =>
                    {
                        return Err(
                            Error::failed("a prepare was not read").with_code(PREPARE_UNSEEN)
                        );
                    }
                    StreamMessage::Data { bytes, .. } => self.accept(bytes, pace)?,
                    StreamMessage::Keepalive { wal_end, reply } => {
                        if self.out.events.is_between_transactions() {
                            stream.head = stream
                                .head
                                .max(Position(wal_end).min(end.unwrap_or(Position(u64::MAX))));
                        }
                        must_reply |= reply;
                    }
                }
                Ok(())
            },
        )?;
        if must_reply {
            // Confirming nothing lets a source shut down as soon as all is received.
            stream.conn.send_status(self.received(stream).0, 0, false)?;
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

    /// The following ends if there is a new backlog, or if the slot has to be moved through SQL.
    fn tick(&mut self, conn: &mut Conn, stream: &mut Stream) -> Result<Following> {
        /// Reading sequences takes at most this share of the time, however many there are.
        const SEQUENCE_SHARE: u32 = 20;
        self.find_aborts(conn)?;
        let started = Instant::now();
        let mut values = None;
        if stream.sequences.is_none() && started >= stream.sequences_due {
            values = sequences::read_for(conn, &self.job.name)?;
        }
        let asked_at = Time::now();
        let head = self.read_head(conn)?;
        seal::expect_unbroken(conn, &self.job.name, &self.setup)?;
        stream.probe.get_or_insert((head, asked_at));
        if let Some(values) = values {
            stream.sequences_due = started + started.elapsed() * SEQUENCE_SHARE;
            if values != self.logged_sequences
                || (self.out.events.schema_changed && !values.is_empty())
            {
                stream.sequences = Some((head, values));
            }
        }

        let commits = self.out.events.commits - stream.commits_at_tick;
        stream.commits_at_tick = self.out.events.commits;
        let has_open_txns = self.out.events.has_logged_streams();
        if self.has_new_backlog(conn, head, commits)? || stream.confirmer.wants_pause(has_open_txns)
        {
            return Ok(Following::Ends);
        }
        Ok(Following::GoesOn)
    }

    /// Whether the stream has fallen far behind on many small transactions, which SQL reads faster.
    fn has_new_backlog(
        &self,
        conn: &mut Conn,
        head: Position,
        commits_since_tick: u64,
    ) -> Result<bool> {
        const BACKLOG_BYTES: u64 = 64 << 20;
        const BACKLOG_COMMITS: u64 = 1000;
        let is_behind = head.0.saturating_sub(self.position().0) > BACKLOG_BYTES;
        Ok(is_behind
            && commits_since_tick > BACKLOG_COMMITS
            && !self.out.events.has_logged_streams()
            && !self.detours.avoids_sql
            && !self.is_older_txn_open(conn)?
            && !self.must_reread_much(conn, head)?)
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
            self.busy = self.bytes as f64 > BUSY_BYTES_PER_SECOND * elapsed.as_secs_f64();
            self.since = Instant::now();
            self.bytes = 0;
        }
        self.busy
    }
}
