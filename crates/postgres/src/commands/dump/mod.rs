//! `txferry dump`: the capture's half of `run`, with an increment of a dump in the place of the
//! log.
//!
//! The first increment also holds the first copy: the records, and a blob for each range. The
//! source is told that it may discard an increment's changes only when that is published.

mod first_dump;
mod format;
mod sink;

use std::collections::BTreeSet;
use std::io::Write;
use std::mem::take;

use parking_lot::Mutex;
use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_dump::{Dump, IncrementWriter};
use txferry_job::{CopyPhase, Job, State, retry_transient};
use txferry_pgschema::{Schema, Settings};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_store::failure;
use txferry_stream::compact::Compactor;
use txferry_stream::lineage::{Landmark, Trail};
use txferry_stream::model;
use txferry_stream::screen::Passed;
use txferry_stream::setup::{Setup, to_json};

use self::first_dump::FirstDump;
use self::format::{BACKEND, FORMAT, Meta, RECORDS_BLOB};
use self::sink::IncrementSink;
use crate::capture::{Capture, Lineage, ResumePoint, START_OVER, SyncRequest, screening};
use crate::commands::policy::PolicyLock;
use crate::server::catalog::CatalogVersion;
use crate::server::incarnation;
use crate::server::session::{self, End};
use crate::state::seal;
use crate::state::slot::Slot;
use crate::sync::bootstrap::{self, Bootstrap};
use crate::sync::fill::{CHUNK_BYTES, Rows};
use crate::sync::meter::Meter;
use crate::sync::{preflight, snapshot};

pub use self::format::{Copy, first_copy, records, rows_blob};

/// How an increment is to be written.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub place: &'a str,
    pub compact: bool,
    pub policy_lock: PolicyLock,
}

pub fn dump(job: &Job, info: &ConnInfo, request: Request) -> Result<()> {
    retry_transient(job, || {
        attempt(job, info, request).map_err(|error| match error.code() {
            Some(START_OVER) => error.with_kind(ErrorKind::Transient),
            _ => error,
        })
    })
}

/// The setup of a dump's last increment, if it has any.
pub fn last_setup(place: &str) -> Result<Option<Setup>> {
    let dump = Dump::open(place)?;
    let meta = dump.last().map(Meta::of).transpose()?;
    Ok(meta.map(|meta| meta.setup))
}

fn attempt(job: &Job, info: &ConnInfo, request: Request) -> Result<()> {
    let dump = Dump::open(request.place)?;
    let mut conn = session::source(info, &job.stop)?;
    let mut planned = bootstrap::plan(job, &mut conn)?;
    let increment = dump.begin(BACKEND, &planned.origin(&job.name))?;
    session::lock(&mut conn, End::Source, &job.name, &job.stop)?;
    let marker = FirstDump::of(job, request.place);
    let compactor = request.compact.then(Compactor::default);
    let lock = request.policy_lock;
    let Some(last) = dump.last() else {
        planned.policy_is_locked = lock.applied_to(false);
        let meta = begin(job, info, &mut conn, &increment, &marker, planned)?;
        add_events(job, info, conn, increment, meta, compactor)?;
        marker.remove();
        return Ok(());
    };
    let mut meta = Meta {
        copy: None,
        ..Meta::of(last)?
    };
    let job = &Job {
        scope: lock.scope(&job.scope, &meta.setup)?.clone(),
        ..job.clone()
    };
    meta.setup.policy_is_locked = lock.applied_to(meta.setup.policy_is_locked);
    resume(job, info, &mut conn, &mut meta)?;
    marker.remove();
    add_events(job, info, conn, increment, meta, compactor)
}

/// Checks that the source can go on from where the dump ends, and brings the setup up to date.
fn resume(job: &Job, info: &ConnInfo, conn: &mut Conn, meta: &mut Meta) -> Result<()> {
    let Job { name, stop, .. } = job;
    let position = meta.resume_point.position;
    let slot = Slot::of(&meta.setup.source, name);
    let now = incarnation::read(conn)?;
    let confirmed = slot.claim_from(conn, position, stop)?;
    seal::expect_unbroken(conn, name, &meta.setup)?;
    bootstrap::maintain(conn, name, &meta.setup)?;
    let lineage = Lineage {
        job,
        info,
        slot: &slot,
        confirmed,
        now,
    };
    let earlier = meta.setup.incarnation.replace(now);
    match meta.resume_point.last_end {
        _ if earlier == Some(now) => {}
        Some(last) => {
            let trail = Trail {
                end: position,
                ..Trail::up_to(last)
            };
            lineage.expect_trail(conn, earlier, &trail)?;
        }
        None => lineage.expect_reach(conn, earlier, position)?,
    }
    slot.enable_failover(conn, info, stop)?;
    bootstrap::widen(conn, name, &mut meta.setup, &job.scope)
}

/// The objects of the job's scope that the source has now.
fn passed_now(job: &Job, conn: &mut Conn) -> Result<Passed> {
    let settings = Settings {
        scope: job.scope.clone(),
        ..Settings::default()
    };
    let mut passed = Passed::default();
    passed.add_schema(&Schema::new(
        snapshot::read_present(conn, &job.stop)?,
        settings,
    ));
    Ok(passed)
}

/// Checks the source, installs the replication there, and writes the first copy.
fn begin(
    job: &Job,
    info: &ConnInfo,
    conn: &mut Conn,
    increment: &IncrementWriter,
    marker: &FirstDump,
    mut setup: Setup,
) -> Result<Meta> {
    let meter = Meter::start(job);
    if !marker.was_begun() {
        bootstrap::check_name_is_free(conn, &setup, &job.name)?;
    }
    let findings = preflight::source(conn, &job.scope, None)?;
    preflight::refuse(&findings)?;
    bootstrap::announce(&findings);
    marker.write()?;

    let version = conn.version();
    let meta = Bootstrap::start(job, info, conn, &mut setup, version, &meter)
        .and_then(|rows| write_copy(increment, &rows, setup, &meter));
    if meta
        .as_ref()
        .is_err_and(|error| error.kind() != ErrorKind::Transient)
    {
        bootstrap::abandon(info, &job.name);
        marker.remove();
    }
    meta
}

fn write_copy(
    increment: &IncrementWriter,
    rows: &Bootstrap,
    setup: Setup,
    meter: &Meter,
) -> Result<Meta> {
    let mut blob = increment.blob(RECORDS_BLOB)?;
    blob.write_all(to_json(&rows.schema.records().collect::<Vec<_>>())?.as_bytes())
        .map_err(failure)?;
    blob.finish()?;
    meter.expect(&rows.schema, rows.ranges.iter());
    let size = rows.ranges.iter().map(|range| range.bytes).sum();
    meter.enter(CopyPhase::Rows, size);
    let indexes: Vec<_> = (0..rows.ranges.len()).collect();
    let missed = Mutex::new(BTreeSet::new());
    let open = |stop: &Stop| Ok((rows.rows().open(stop)?, stop.clone()));
    meter.in_parallel(&indexes, open, |(conn, stop), index| {
        let range = &rows.ranges[*index];
        let mut blob = increment.blob(&rows_blob(*index))?;
        let mut progress = meter.range(range);
        let mut pieces: u64 = 0;
        let mut unshown_bytes = 0;
        let mut unshown_rows = 0;
        let is_whole = rows.rows().read(conn, range, &mut |data| {
            pieces += 1;
            unshown_rows += 1;
            unshown_bytes += data.len();
            if unshown_bytes >= CHUNK_BYTES {
                progress.add(take(&mut unshown_bytes), take(&mut unshown_rows), stop)?;
            }
            blob.write_all(data).map_err(failure)
        });
        let name = rows.schema.name(range.table).unwrap_or_default();
        if !is_whole.map_err(|error| error.context(format!("cannot copy {name}")))? {
            missed.lock().insert(range.table);
        }
        blob.finish()?;
        progress.add(unshown_bytes, unshown_rows, stop)?;
        // In the binary format, the last piece only marks the end.
        progress.finish(pieces.saturating_sub(range.binary.into()));
        Ok(())
    })?;

    let position = rows.snapshot.position;
    let missed = missed.into_inner();
    let resume_point = ResumePoint {
        position,
        text: model::needs_text(&rows.schema),
        missed: missed.clone(),
        last_end: Some(Landmark::of_slot(position)),
        ..ResumePoint::default()
    };
    let copy = Copy {
        setup: setup.clone(),
        position,
        taken_at_micros: rows.taken_at.0,
        ranges: rows.ranges.clone(),
        needs_sync: missed,
    };
    let mut passed = Passed::default();
    passed.add_schema(&rows.schema);
    Ok(Meta {
        format: FORMAT,
        passed: screening::is_needed(&setup, &setup.scope).then_some(passed),
        catalog: rows.snapshot.catalog.clone(),
        setup,
        resume_point,
        copy: Some(copy),
    })
}

/// Captures up to the present, publishes the increment, and confirms it.
fn add_events(
    job: &Job,
    info: &ConnInfo,
    mut conn: Conn,
    increment: IncrementWriter,
    mut meta: Meta,
    compactor: Option<Compactor>,
) -> Result<()> {
    /// Another round is needed when a table has changed again before it could be synced.
    const MAX_ROUNDS: usize = 20;
    job.monitor.update(|now| now.state = State::CatchingUp);
    let mut sink = IncrementSink {
        increment,
        compactor,
        published: meta.resume_point.position,
    };
    let is_screened = screening::is_needed(&meta.setup, &job.scope);
    let passed = meta.passed.take().filter(|_| is_screened);
    let screen = passed.map(|passed| screening::screen(&mut conn, &job.scope, passed));
    let mut has_unseen_ddl = !meta.setup.installed.triggers
        && Some(CatalogVersion::read(&mut conn, &job.name)?.digest) != meta.setup.catalog;
    let mut capture = Capture::new(
        job,
        info,
        conn,
        &meta.setup,
        meta.resume_point.clone(),
        screen.transpose()?,
        &mut sink,
    );
    capture.gather_unrecorded();
    for _ in 0..MAX_ROUNDS {
        let has_missed = !meta.resume_point.missed.is_empty();
        if take(&mut has_unseen_ddl) || meta.setup.scope != job.scope || has_missed {
            capture.request_sync(SyncRequest {
                tables: meta.resume_point.missed.clone(),
                held: meta.setup.settings(meta.setup.source_version),
                scope: job.scope.clone(),
                catalog: meta.catalog.clone(),
            });
        }
        capture.run()?;
        meta.setup.scope = job.scope.clone();
        meta.resume_point = capture.resume_point();
        if let Some(catalog) = capture.catalog.take() {
            meta.setup.catalog = Some(catalog.digest.clone());
            meta.catalog = Some(catalog);
        }
        if meta.resume_point.missed.is_empty() {
            break;
        }
    }
    let position = meta.resume_point.position;
    meta.passed = capture.passed().cloned();
    let mut conn = capture.into_conn()?;
    // A dump that an older txferry began does not say what it holds.
    if is_screened && meta.passed.is_none() {
        meta.passed = Some(passed_now(job, &mut conn)?);
    }
    let json = serde_json::to_value(&meta)
        .map_err(|error| Error::failed(format!("cannot write JSON: {error}")))?;
    let manifest = sink.commit(position, json)?;
    tracing::info!(
        "wrote increment {}, with {} events",
        manifest.number,
        manifest.next_id.0 - manifest.first_id.0
    );
    Slot::of(&meta.setup.source, &job.name).advance(&mut conn, position)
}
