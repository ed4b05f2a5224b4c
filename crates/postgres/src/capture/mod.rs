//! Reads the source's changes into a sink: a backlog through SQL, then live through a walsender.
//!
//! Invariant: `confirmed <= confirmable <= position`. The source discards what is confirmed, so
//! that is only ever what the sink allows. After any failure, reading resumes at `position`, and
//! what was half sent is sent again.

mod backlog;
mod confirm;
mod detour;
mod lineage;
mod live;
mod plugin;
mod preview;
mod release;
pub mod screening;
mod sink;
mod slice;
mod slice_plan;
mod table_sync;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ErrorKind, ObjectId, Position, Result, SourceTxnId};
use txferry_job::Job;
use txferry_pgwire::sqlstate::{OBJECT_IN_USE, UNDEFINED_FUNCTION};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_stream::feed::Pace;
use txferry_stream::lineage::{Incarnation, Landmark};
use txferry_stream::payload::{Payload, Time};
use txferry_stream::screen::{Passed, Screen};
use txferry_stream::setup::Setup;
use txferry_stream::translate::Translator;

use self::detour::Detours;
pub use self::lineage::{Lineage, ends_before};
use self::live::Route;
use self::plugin::{Early, Plugin, Values};
use self::sink::Outbox;
pub use self::sink::Sink;
pub use self::table_sync::SyncRequest;
use crate::server::catalog::CatalogVersion;
use crate::server::session::{self, End};
use crate::server::{incarnation, sequences};
use crate::state::seal;
use crate::state::slot::{self, Slot};
use crate::state::store::halt::{FORKED, TAMPERED};

/// What a capture goes on from. Each increment of a dump stores one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ResumePoint {
    pub position: Position,
    /// Whether values are captured as text, because some column's binary form would not cross
    /// servers.
    pub text: bool,
    /// The streamed and the prepared transactions whose end is not logged.
    #[serde(rename = "unsettled")]
    pub unended: BTreeSet<SourceTxnId>,
    /// The objects that await a table sync: the last one could not read them, or no trigger has
    /// recorded their changes.
    pub missed: BTreeSet<ObjectId>,
    /// The last transaction that the source has sent, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_end: Option<Landmark>,
}

/// The [`Error::code`] of a capture or a loader that cannot go on until all that a start checks has
/// been checked again.
pub const START_OVER: &str = "start over";

pub fn start_over(reason: &str) -> Error {
    Error::failed(reason).with_code(START_OVER)
}

pub struct Capture<'a> {
    job: &'a Job,
    info: &'a ConnInfo,
    setup: Setup,
    slot: Slot,
    out: Outbox<'a>,
    /// Whether the source is being asked for text.
    text: bool,
    /// Whether it goes on when it has caught up.
    follows: bool,
    detours: Detours,
    sync_request: Option<SyncRequest>,
    missed: BTreeSet<ObjectId>,
    /// The catalog of the last table sync, on a source without event triggers.
    pub catalog: Option<CatalogVersion>,
    logged_sequences: sequences::Values,
    /// The connection that holds the source's lock, while it is not in use.
    conn: Option<Conn>,
}

const BLOCK_BYTES: usize = 256 << 10;

impl<'a> Capture<'a> {
    /// `conn` holds the source's lock, and has claimed the slot. The source has the history up to
    /// `from`, and is the incarnation that `setup` names.
    pub fn new(
        job: &'a Job,
        info: &'a ConnInfo,
        conn: Conn,
        setup: &Setup,
        from: ResumePoint,
        screen: Option<Screen>,
        sink: &'a mut dyn Sink,
    ) -> Self {
        let mut events = Translator::new(setup.installed.notes_table, from.position);
        events.needs_text = from.text;
        events.unended = from.unended;
        events.last_end = from.last_end.unwrap_or_default();
        events.replication.clone_from(&job.name);
        events.screen = screen;
        Self {
            job,
            info,
            setup: setup.clone(),
            slot: Slot::of(&setup.source, &job.name),
            out: Outbox::new(events, sink, job.stop.clone()),
            text: from.text,
            follows: !job.until_caught_up,
            detours: Detours::default(),
            sync_request: None,
            missed: from.missed,
            catalog: None,
            logged_sequences: sequences::Values::default(),
            conn: Some(conn),
        }
    }

    /// Makes it go on until it is stopped, although its job ends by itself.
    pub fn keep_following(&mut self) {
        self.follows = true;
    }

    /// For a capture whose loader cannot ask the source for what the triggers have not recorded.
    pub fn gather_unrecorded(&mut self) {
        self.out.events.unrecorded.get_or_insert_default();
    }

    /// The next run starts with this table sync.
    pub fn request_sync(&mut self, request: SyncRequest) {
        self.sync_request = Some(request);
    }

    pub fn resume_point(&self) -> ResumePoint {
        let events = &self.out.events;
        ResumePoint {
            position: events.position,
            text: events.needs_text,
            unended: &events.unended | &events.prepared,
            missed: (self.missed.iter())
                .chain(events.unrecorded.iter().flatten())
                .copied()
                .collect(),
            last_end: Some(events.last_end).filter(|end| *end != Landmark::default()),
        }
    }

    /// What has gone through the screen, if there is one.
    pub fn passed(&self) -> Option<&Passed> {
        self.out.events.screen.as_ref().map(Screen::passed)
    }

    /// Reads all that was committed before the call, and then goes on for good unless the job is to
    /// end there.
    pub fn run(&mut self) -> Result<()> {
        txferry_job::retry_transient(self.job, || self.attempt())
    }

    fn attempt(&mut self) -> Result<()> {
        loop {
            let mut conn = self.take_conn()?;
            conn.set_stop(self.job.stop.clone());
            let Err(error) = self.read(&mut conn) else {
                self.conn = Some(conn);
                return Ok(());
            };
            self.out.sink.disconnect();
            // Some column's type has no binary output function.
            if error.code() == Some(UNDEFINED_FUNCTION) {
                self.out.events.needs_text = true;
            }
            if self.detours.plan(&error) {
                continue;
            }
            if self.out.events.needs_text == self.text {
                return Err(explain(error));
            }
            tracing::info!(
                "a column has no binary form that crosses servers, so values go as text"
            );
            self.out.sink.remember_text()?;
            self.text = true;
        }
    }

    /// The connection that holds the source's lock, after a run that has ended.
    pub fn into_conn(mut self) -> Result<Conn> {
        self.take_conn()
    }

    fn take_conn(&mut self) -> Result<Conn> {
        if let Some(conn) = self.conn.take() {
            return Ok(conn);
        }
        let mut conn = session::source(self.info, &self.job.stop)?;
        if session::identity(&mut conn)? != self.setup.source {
            return Err(Error::failed("the source is no longer the same database")
                .with_help("check --from"));
        }
        expect_incarnation(&mut conn, self.setup.incarnation)?;
        session::lock(&mut conn, End::Source, &self.job.name, &self.job.stop)?;
        self.slot
            .claim_from(&mut conn, self.position(), &self.job.stop)?;
        Ok(conn)
    }

    /// Everything that ended up to here has become events.
    fn position(&self) -> Position {
        self.out.events.position
    }

    fn read(&mut self, conn: &mut Conn) -> Result<()> {
        /// Below this, the walsender is as quick, and there is little to nullify.
        const SMALL_BACKLOG_BYTES: u64 = 256 << 10;
        self.free_confirmed(conn)?;
        loop {
            let head = self.read_head(conn)?;
            if head < self.position() {
                return Err(lineage::ends_before(self.position()));
            }
            self.take_detour(conn)?;
            self.sync_tables(conn)?;
            if !self.follows {
                return self.catch_up(conn);
            }
            if head.0.saturating_sub(self.position().0) > SMALL_BACKLOG_BYTES {
                let goal = slot::durable_position(conn)?;
                self.read_backlog(conn, goal, Pace::SliceEnd)?;
            }
            self.follow(conn, None, Route::Slot)?;
        }
    }

    /// How far the source's WAL goes.
    fn read_head(&mut self, conn: &mut Conn) -> Result<Position> {
        let (head, recent_xid) = slot::head(conn)?;
        self.out.events.recent_xid = recent_xid;
        Ok(head)
    }

    /// Reads all that is committed by now, and ends the events.
    fn catch_up(&mut self, conn: &mut Conn) -> Result<()> {
        let mut values = None;
        session::wait_until(&self.job.stop, session::TAKEOVER_PATIENCE, || {
            values = sequences::read_for(conn, &self.job.name)?;
            Ok(values.is_some())
        })?;
        let values = values.ok_or_else(|| Error::transient("its sequences could not be read"))?;
        let asked_at = Time::now();
        let goal = slot::durable_position(conn)?;
        self.read_backlog(conn, goal, Pace::Backlog)?;
        seal::expect_unbroken(conn, &self.job.name, &self.setup)?;
        self.out.events.current_at = asked_at;
        self.find_aborts(conn)?;
        self.log_sequences(values)?;
        self.out.events.progress(goal);
        self.out.flush(Pace::Last)
    }

    /// The source does not always say that a streamed transaction has aborted, so it is asked.
    fn find_aborts(&mut self, conn: &mut Conn) -> Result<()> {
        let events = &mut self.out.events;
        if events.unended.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = events.unended.iter().map(SourceTxnId::to_string).collect();
        // Asking about an id that is in the future is an error, and after a crash one can be.
        let sql = "
            select id,
                   case when id < pg_snapshot_xmax(pg_current_snapshot()) then pg_xact_status(id)
                   end
            from unnest($1::xid8[]) as id";
        for row in conn.query(sql, &[&format!("{{{}}}", ids.join(","))])? {
            let txn = SourceTxnId(row.parse(0)?);
            match row.opt(1) {
                Some("aborted") => events.abort(txn),
                Some("committed") => {
                    events.unended.remove(&txn);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Logs the values that have changed. They must have been read before the present position was
    /// reached.
    fn log_sequences(&mut self, values: sequences::Values) -> Result<()> {
        let events = &mut self.out.events;
        // A schema change may have made a sequence anew on the target.
        if events.schema_changed {
            events.schema_changed = false;
            self.logged_sequences.clear();
        }
        let changed: Vec<_> = values
            .iter()
            .filter(|(id, now)| self.logged_sequences.get(id) != Some(now) && events.carries(**id))
            .collect();
        if !changed.is_empty() {
            events.begin_own();
            for (id, value) in changed {
                events.put(0, *id, &Payload::Sequence(*value))?;
            }
            events.commit_own()?;
        }
        self.logged_sequences = values;
        Ok(())
    }

    /// Takes one message of `pgoutput`.
    #[inline]
    fn accept(&mut self, message: &[u8], pace: Pace) -> Result<()> {
        self.out.events.accept(message)?;
        self.check_format()?;
        if self.out.events.block.bytes().len() >= BLOCK_BYTES {
            self.out.flush(pace)?;
        }
        Ok(())
    }

    /// Fails if a schema change has called for text, so that the reading starts again.
    #[inline]
    fn check_format(&self) -> Result<()> {
        if self.out.events.needs_text != self.text {
            return Err(Error::transient("values are needed as text"));
        }
        Ok(())
    }

    fn plugin(&self, version: u32, early: Early) -> Plugin {
        let values = if self.text {
            Values::Text
        } else {
            Values::Binary
        };
        Plugin::new(&self.job.name, version, values, early)
    }
}

/// A server that has restarted, or is another, may have lost some of what was read.
fn expect_incarnation(conn: &mut Conn, expected: Option<Incarnation>) -> Result<()> {
    let now = incarnation::read(conn)?;
    if expected.is_some_and(|expected| expected != now) {
        return Err(start_over("the source has restarted or failed over"));
    }
    Ok(())
}

/// txferry's own refusals name the source already.
fn explain(error: Error) -> Error {
    match error.code() {
        Some(START_OVER | FORKED | TAMPERED) => error,
        _ => in_use_is_transient(error).context("source"),
    }
}

/// Has the source send an open transaction whenever it holds this much of it, or less if it is set
/// so.
fn stream_by(conn: &mut Conn, megabytes: u64) -> Result<()> {
    let size = format!("'{megabytes}MB'");
    conn.execute(&format!(
        "select set_config('logical_decoding_work_mem', {size}, false)
         where pg_size_bytes(current_setting('logical_decoding_work_mem')) > pg_size_bytes({size})"
    ))
}

/// The slot may still belong to a session that has just lost its client.
fn in_use_is_transient(error: Error) -> Error {
    if error.code() == Some(OBJECT_IN_USE) {
        error.with_kind(ErrorKind::Transient)
    } else {
        error
    }
}
