//! Reads the source's changes into a sink: a backlog through SQL, then live through a walsender.
//!
//! Invariant: `confirmed <= safe <= position`. The source discards what is confirmed, so that is
//! only ever what the sink calls safe. After any failure, reading resumes at `position`, and what
//! was half sent is sent again.

mod backlog;
mod live;
mod preview;
mod slice;
pub mod table_sync;

use std::collections::BTreeSet;

use txferry_core::event::Block;
use txferry_core::{Error, ErrorKind, ObjectId, Position, Result, SourceTxnId};
use txferry_job::Job;
use txferry_pgwire::{Conn, ConnInfo, format_lsn};
use txferry_stream::payload::Payload;
use txferry_stream::setup::Setup;
use txferry_stream::translate::Translator;

use crate::capture::table_sync::SyncRequest;
use crate::server::sequences;
use crate::server::session::{self, End};
use crate::state::slot::{self, Slot};
use crate::sync::snapshot::Snapshot;

/// Where captured events go.
pub trait Sink: Sync {
    fn append(&self, block: &Block, pace: Pace) -> Result<()>;
    fn has_room(&self) -> bool;
    /// The position that the source may discard everything before.
    fn safe_position(&self) -> Result<Position>;
    fn take_refresh(&self) -> Option<SyncRequest>;
    /// Whether a target has few events left to load.
    fn runs_short(&self) -> bool {
        false
    }
    /// Hears that the source is out of reach.
    fn interrupted(&self) {}
    /// Hears that values are captured as text from now on, before any event that depends on it is
    /// appended.
    fn remember_text(&self) -> Result<()>;
}

/// What follows a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// More of a backlog, at once.
    Backlog,
    /// More of a backlog, after the source has decoded it.
    SliceEnd,
    /// Whatever the source does next.
    Live,
    /// Nothing.
    Last,
}

/// What a capture goes on from.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ResumePoint {
    pub position: Position,
    /// Whether values are captured as text, because some column's binary form would not cross
    /// servers.
    pub text: bool,
    /// The streamed transactions whose end is not logged.
    pub unsettled: BTreeSet<SourceTxnId>,
    /// The tables that the last refresh could not read.
    pub missed: BTreeSet<ObjectId>,
}

pub struct Capture<'a> {
    job: &'a Job,
    info: &'a ConnInfo,
    sink: &'a dyn Sink,
    source: String,
    slot: Slot,
    events: Translator,
    /// Whether the source is being asked for text.
    text: bool,
    refresh: Option<SyncRequest>,
    missed: BTreeSet<ObjectId>,
    logged_sequences: sequences::Values,
    conn: Option<Conn>,
}

const BLOCK_BYTES: usize = 256 << 10;

impl<'a> Capture<'a> {
    pub fn new(
        job: &'a Job,
        info: &'a ConnInfo,
        setup: &Setup,
        from: ResumePoint,
        sink: &'a dyn Sink,
    ) -> Self {
        let mut events = Translator::new(setup.installed.notes_table, from.position);
        (events.needs_text, events.unsettled) = (from.text, from.unsettled);
        Self {
            job,
            info,
            sink,
            source: setup.source.clone(),
            slot: Slot::of(&setup.source, &job.name),
            events,
            text: from.text,
            refresh: None,
            missed: from.missed,
            logged_sequences: Default::default(),
            conn: None,
        }
    }

    /// Starts on a connection that holds the source's lock and has claimed the slot.
    pub fn on(self, conn: Conn) -> Self {
        Self {
            conn: Some(conn),
            ..self
        }
    }

    pub fn bookmark(&self) -> ResumePoint {
        let (unsettled, missed) = (self.events.unsettled.clone(), self.missed.clone());
        ResumePoint {
            position: self.events.position,
            text: self.events.needs_text,
            unsettled,
            missed,
        }
    }

    /// Reads all that was committed before the call, and then goes on for good unless the job is to
    /// end there.
    pub fn run(&mut self) -> Result<()> {
        txferry_job::outlive(self.job, || {
            loop {
                let mut conn = self.conn.take().map_or_else(|| self.connect(), Ok)?;
                conn.set_stop(self.job.stop.clone());
                let outcome = self.read(&mut conn);
                outcome.as_ref().err().inspect(|_| self.sink.interrupted());
                if self.switch_to_text(&outcome)? {
                    continue;
                }
                self.conn = outcome.is_ok().then_some(conn);
                return outcome.map_err(|error| in_use_is_transient(error).context("source"));
            }
        })
    }

    /// The connection that holds the source's lock, after a run that has ended.
    pub fn into_conn(mut self) -> Result<Conn> {
        self.conn.take().map_or_else(|| self.connect(), Ok)
    }

    fn connect(&mut self) -> Result<Conn> {
        let mut conn = session::source(self.info, &self.job.stop)?;
        if session::identity(&mut conn)? != self.source {
            return Err(Error::failed("the source is no longer the same database")
                .with_help("check --from"));
        }
        session::lock(&mut conn, End::Source, &self.job.name, &self.job.stop)?;
        self.slot
            .claim_from(&mut conn, self.events.position, &self.job.stop)?;
        Ok(conn)
    }

    fn read(&mut self, conn: &mut Conn) -> Result<()> {
        loop {
            let (head, recent_xid) = slot::head(conn)?;
            self.events.recent_xid = recent_xid;
            if head < self.events.position {
                let position = format_lsn(self.events.position.0);
                return Err(slot::gap(format!(
                    "its WAL ends before {position}, as if restored from a backup"
                )));
            }
            self.refresh_tables(conn)?;
            if self.job.until_caught_up {
                return self.catch_up(conn);
            }
            // Below this, the walsender is as quick, and there is little to nullify.
            const SMALL_BACKLOG_BYTES: u64 = 256 << 10;
            if head.0.saturating_sub(self.events.position.0) > SMALL_BACKLOG_BYTES {
                let goal = slot::mark(conn)?;
                self.read_backlog(conn, goal, Pace::SliceEnd)?;
            }
            self.follow(conn, None)?;
        }
    }

    fn catch_up(&mut self, conn: &mut Conn) -> Result<()> {
        let mut values = None;
        session::wait_until(&self.job.stop, session::HANDOVER, || {
            values = sequences::read_for(conn, &self.job.name)?;
            Ok(values.is_some())
        })?;
        let values = values.ok_or_else(|| Error::transient("its sequences could not be read"))?;
        let goal = slot::mark(conn)?;
        self.read_backlog(conn, goal, Pace::Backlog)?;
        self.find_aborts(conn)?;
        self.log_sequences(values)?;
        self.events.progress(goal);
        self.flush(Pace::Last)
    }

    fn refresh_tables(&mut self, conn: &mut Conn) -> Result<()> {
        self.refresh = self.sink.take_refresh().or(self.refresh.take());
        let Some(refresh) = self.refresh.clone() else {
            return Ok(());
        };
        let snapshot = Snapshot::take(self.info, conn, None, &self.job.stop)?;
        self.read_slices(conn, snapshot.position, Pace::Backlog)?
            .then_some(())
            .ok_or_else(|| {
                Error::failed("copying a table anew takes two spare replication slots").with_help(
                    "raise max_replication_slots on the source, or drop slots that are not used",
                )
            })?;
        let (job, sink) = (self.job, self.sink);
        let flush = |events: &mut Translator| flush(job, sink, events, Pace::Backlog);
        self.missed = refresh.write(&snapshot, conn, &mut self.events, flush)?;
        self.refresh = None;
        self.check_format()?;
        self.flush(Pace::SliceEnd)
    }

    /// The source does not always say that a streamed transaction has aborted, so it is asked.
    fn find_aborts(&mut self, conn: &mut Conn) -> Result<()> {
        if self.events.unsettled.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = self
            .events
            .unsettled
            .iter()
            .map(SourceTxnId::to_string)
            .collect();
        // Asking about an id that is in the future is an error, and after a crash one can be.
        let sql = "select id, case when id < pg_snapshot_xmax(pg_current_snapshot()) then pg_xact_status(id) end
                   from unnest($1::xid8[]) as id";
        for row in conn.query(sql, &[&format!("{{{}}}", ids.join(","))])? {
            let txn = SourceTxnId(row.parse(0)?);
            match row.opt(1) {
                Some("aborted") => self.events.abort(txn),
                Some("committed") => _ = self.events.unsettled.remove(&txn),
                _ => {}
            }
        }
        Ok(())
    }

    /// Logs the values that have changed. They must have been read before the present position was
    /// reached.
    fn log_sequences(&mut self, values: sequences::Values) -> Result<()> {
        // A schema change may have made a sequence anew on the target.
        if std::mem::take(&mut self.events.schema_changed) {
            self.logged_sequences.clear();
        }
        let changed: Vec<_> = values
            .iter()
            .filter(|(id, now)| self.logged_sequences.get(id) != Some(now))
            .collect();
        if !changed.is_empty() {
            self.events.begin_own();
            changed
                .into_iter()
                .try_for_each(|(id, value)| self.events.put(0, *id, &Payload::Sequence(*value)))?;
            self.events.commit_own()?;
        }
        self.logged_sequences = values;
        Ok(())
    }

    #[inline]
    fn accept(&mut self, message: &[u8], pace: Pace) -> Result<()> {
        self.events.accept(message)?;
        self.check_format()?;
        if self.events.block.bytes().len() >= BLOCK_BYTES {
            self.flush(pace)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, pace: Pace) -> Result<()> {
        flush(self.job, self.sink, &mut self.events, pace)
    }

    #[inline]
    fn check_format(&self) -> Result<()> {
        if self.events.needs_text == self.text {
            Ok(())
        } else {
            Err(Error::transient("values are needed as text"))
        }
    }

    /// Whether reading has to start again, in text.
    fn switch_to_text(&mut self, outcome: &Result<()>) -> Result<bool> {
        const NO_BINARY_OUTPUT_FUNCTION: &str = "42883";
        self.events.needs_text |= outcome
            .as_ref()
            .is_err_and(|error| error.code() == Some(NO_BINARY_OUTPUT_FUNCTION));
        if self.events.needs_text == self.text {
            return Ok(false);
        }
        tracing::info!("a column has no binary form that crosses servers, so values go as text");
        self.sink.remember_text()?;
        self.text = true;
        Ok(true)
    }

    fn plugin_options(&self, version: u32) -> Vec<(&'static str, String)> {
        let mut options = vec![
            (
                "proto_version",
                if version >= 15 { "3" } else { "2" }.to_owned(),
            ),
            (
                "publication_names",
                txferry_pgwire::ident(&format!("txferry_{}", self.job.name)),
            ),
            ("binary", (!self.text).to_string()),
            ("streaming", "on".to_owned()),
            ("messages", "true".to_owned()),
        ];
        options.extend((version >= 15).then(|| ("two_phase", "on".to_owned())));
        options
    }
}

fn flush(job: &Job, sink: &dyn Sink, events: &mut Translator, pace: Pace) -> Result<()> {
    while !sink.has_room() {
        job.stop.sleep(std::time::Duration::from_millis(50))?;
    }
    if !events.block.is_empty() {
        // Waiting for room on the disk is the user's call, so a failure here ends the job.
        sink.append(&events.block, pace)
            .map_err(|error| error.with_kind(ErrorKind::Failed))?;
        events.block.clear();
    }
    Ok(())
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
    if error.code() == Some("55006") {
        error.with_kind(ErrorKind::Transient)
    } else {
        error
    }
}
