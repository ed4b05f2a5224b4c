//! `txferry dump`: the capture's half of `run`, with an increment of a dump in the place of the
//! log.
//!
//! The first increment also holds the first copy: the records, and a blob for each part. The source
//! is told that it may discard an increment's changes only when that is published.

mod compact;
mod format;
mod sink;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use txferry_core::{Error, ErrorKind, Result, Stop};
use txferry_dump::{Dump, IncrementWriter};
use txferry_job::{Job, State, outlive, workers};
use txferry_pgwire::{Conn, ConnInfo};
use txferry_store::failure;
use txferry_stream::setup::{Setup, to_json};

use self::format::{BACKEND, FORMAT, Meta, RECORDS_BLOB};
use self::sink::IncrementSink;
use crate::capture::table_sync::SyncRequest;
use crate::capture::{Capture, ResumePoint};
use crate::server::session::{self, End};
use crate::state::slot::Slot;
use crate::sync::bootstrap::{self, Bootstrap};
use crate::sync::first_copy::{CHUNK_BYTES, Rows};
use crate::sync::meter::Meter;
use crate::sync::preflight;

pub use self::format::{Copy, first_copy, records, rows_blob};

pub fn dump(job: &Job, info: &ConnInfo, place: &str, compact: bool) -> Result<()> {
    outlive(job, || {
        let (dump, mut conn) = (Dump::open(place)?, session::source(info, &job.stop)?);
        let planned = bootstrap::plan(job, &mut conn)?;
        let increment = dump.begin(BACKEND, &planned.origin(&job.name))?;
        session::lock(&mut conn, End::Source, &job.name, &job.stop)?;
        let marker = FirstDump::of(job, place);
        match dump.increments().last() {
            Some(last) => {
                let meta = Meta {
                    copy: None,
                    ..Meta::of(last)?
                };
                Slot::of(&planned.source, &job.name).claim_from(
                    &mut conn,
                    meta.bookmark.position,
                    &job.stop,
                )?;
                marker.remove();
                bootstrap::maintain(&mut conn, &job.name, &meta.setup)?;
                bootstrap::widen(&mut conn, &job.name, &meta.setup.scope, &job.scope)?;
                add_events(job, info, conn, increment, meta, compact)
            }
            None => {
                let meta = begin(job, info, &mut conn, &increment, &marker, planned)?;
                add_events(job, info, conn, increment, meta, compact)?;
                marker.remove();
                Ok(())
            }
        }
    })
}

/// A file that tells the slot of a killed first dump from that of another replication with the same
/// name.
///
/// A kill can also leave it beside a finished dump, whose slot is in use. So it names its place,
/// and holds for no other.
struct FirstDump {
    file: PathBuf,
    place: String,
}

impl FirstDump {
    fn of(job: &Job, place: &str) -> Self {
        let folder = std::path::absolute(place)
            .ok()
            .filter(|_| !place.contains(":/"));
        let place = folder.map_or(place.to_owned(), |folder| folder.display().to_string());
        Self {
            file: job.state.join("first-dump"),
            place: place.trim_end_matches('/').to_owned(),
        }
    }

    /// An empty file holds for any place.
    fn was_begun(&self) -> bool {
        std::fs::read(&self.file)
            .is_ok_and(|place| place.is_empty() || place == self.place.as_bytes())
    }

    fn write(&self) -> Result<()> {
        let folder = self.file.parent().map_or(Ok(()), std::fs::create_dir_all);
        let written = folder.and_then(|()| std::fs::write(&self.file, &self.place));
        written.map_err(|error| {
            Error::failed(format!("cannot write {}: {error}", self.file.display()))
        })
    }

    fn remove(&self) {
        drop(std::fs::remove_file(&self.file));
    }
}

fn begin(
    job: &Job,
    info: &ConnInfo,
    conn: &mut Conn,
    increment: &IncrementWriter,
    marker: &FirstDump,
    mut setup: Setup,
) -> Result<Meta> {
    if !marker.was_begun() {
        bootstrap::check_name_is_free(conn, &setup, &job.name)?;
    }
    let findings = preflight::source(conn, &job.scope)?;
    preflight::refuse(&findings)?;
    bootstrap::announce(&findings);
    marker.write()?;

    let version = conn.version();
    let meta = Bootstrap::start(job, info, conn, &mut setup, version)
        .and_then(|rows| write_copy(job, increment, &rows, setup));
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
    job: &Job,
    increment: &IncrementWriter,
    rows: &Bootstrap,
    setup: Setup,
) -> Result<Meta> {
    let mut blob = increment.blob(RECORDS_BLOB)?;
    blob.write_all(to_json(&rows.schema.records().collect::<Vec<_>>())?.as_bytes())
        .map_err(failure)?;
    blob.finish()?;
    let meter = Meter::start(job, &rows.schema, &rows.parts);
    let (indexes, stale): (Vec<_>, _) =
        ((0..rows.parts.len()).collect(), Mutex::new(BTreeSet::new()));
    workers::for_each(
        &job.stop,
        &indexes,
        |stop: &Stop| rows.open(stop),
        |conn, index| {
            let (part, mut blob, mut unshown) =
                (&rows.parts[*index], increment.blob(&rows_blob(*index))?, 0);
            let intact = rows.read(conn, *index, &mut |data| {
                unshown += data.len();
                if unshown >= CHUNK_BYTES {
                    meter.add(part, std::mem::take(&mut unshown));
                }
                blob.write_all(data).map_err(failure)
            })?;
            stale
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .extend((!intact).then_some(part.table));
            blob.finish().map(drop)
        },
    )?;
    meter.finish();
    let (position, stale) = (
        rows.snapshot.position,
        stale.into_inner().unwrap_or_else(PoisonError::into_inner),
    );
    let text = crate::apply::model::needs_text(&rows.schema);
    let bookmark = ResumePoint {
        position,
        text,
        missed: stale.clone(),
        ..ResumePoint::default()
    };
    let copy = Copy {
        setup: setup.clone(),
        position,
        taken_at_micros: rows.taken_at.0,
        parts: rows.parts.clone(),
        stale,
    };
    Ok(Meta {
        format: FORMAT,
        setup,
        bookmark,
        copy: Some(copy),
    })
}

/// Captures up to the present, publishes the increment, and confirms it.
fn add_events(
    job: &Job,
    info: &ConnInfo,
    conn: Conn,
    increment: IncrementWriter,
    mut meta: Meta,
    compact: bool,
) -> Result<()> {
    const MAX_ROUNDS: usize = 20;
    job.monitor.update(|now| now.state = State::CatchingUp);
    let sink = IncrementSink::new(increment, compact, meta.bookmark.position);
    let mut capture = Capture::new(job, info, &meta.setup, meta.bookmark.clone(), &sink).on(conn);
    for _ in 0..MAX_ROUNDS {
        if meta.setup.scope != job.scope || !meta.bookmark.missed.is_empty() {
            let (stale, held) = (
                meta.bookmark.missed.clone(),
                meta.setup.settings(meta.setup.source_version),
            );
            sink.ask_for(SyncRequest {
                stale,
                held,
                scope: job.scope.clone(),
            });
        }
        capture.run()?;
        (meta.setup.scope, meta.bookmark) = (job.scope.clone(), capture.bookmark());
        if meta.bookmark.missed.is_empty() {
            break;
        }
    }
    let (position, mut conn) = (meta.bookmark.position, capture.into_conn()?);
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
