//! `txferry dump`: the capture's half of `run`, with an increment of a dump in the place of the log.
//!
//! The first increment also holds the first copy: the records, and a blob for each part. The source is told that it
//! may discard an increment's changes only when that is published.

mod compact;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use txferry_core::event::Block;
use txferry_core::{Error, ErrorKind, ObjectId, Position, Result};
use txferry_job::{Job, State, Stop, outlive};
use txferry_log::dump::{Dump, IncrementWriter, Manifest};
use txferry_pgschema::Record;
use txferry_pgwire::{Conn, ConnInfo};
use txferry_store::failure;

use self::compact::Compactor;
use crate::session::{self, End};
use crate::setup::{Setup, from_json, to_json};
use crate::source::bootstrap::{self, Bootstrap};
use crate::source::capture::{Bookmark, Capture, Pace, Sink};
use crate::source::refresh::Refresh;
use crate::source::slot::Slot;
use crate::source::snapshot::Part;
use crate::target::first_copy::{CHUNK_BYTES, Meter, Rows};
use crate::{preflight, workers};

pub const BACKEND: &str = "postgres";
const FORMAT: u32 = 1;
const RECORDS_BLOB: &str = "records";

/// This back end's part of a manifest.
#[derive(Serialize, Deserialize)]
pub struct Meta {
    format: u32,
    setup: Setup,
    bookmark: Bookmark,
    pub copy: Option<Copy>,
}

/// The first copy.
#[derive(Serialize, Deserialize)]
pub struct Copy {
    /// As it was then. The events tell of any wider scope.
    pub setup: Setup,
    pub position: Position,
    pub taken_at_micros: i64,
    pub parts: Vec<Part>,
    /// The tables whose rows come as events instead.
    pub stale: BTreeSet<ObjectId>,
}

impl Meta {
    fn of(manifest: &Manifest) -> Result<Self> {
        match manifest.meta.get("format").and_then(serde_json::Value::as_u64) {
            _ if manifest.backend != BACKEND => {
                Err(Error::failed(format!("the dump is of {}, not of PostgreSQL", manifest.backend)))
            }
            Some(format) if format > FORMAT.into() => {
                Err(Error::failed(format!("the dump has format {format}, from a newer txferry"))
                    .with_help(format!("upgrade txferry: this one reads format {FORMAT}")))
            }
            _ => from_json("the dump's manifest", manifest.meta.to_string().as_bytes()),
        }
    }
}

/// A dump's first increment, and the first copy that it holds.
pub fn first_copy(dump: &Dump) -> Result<(&Manifest, Copy)> {
    dump.increments().iter().rev().take(1).try_for_each(|last| Meta::of(last).map(drop))?;
    let missing = || Error::failed("the dump's first copy is missing");
    let first = dump.increments().first().ok_or_else(missing)?;
    Ok((first, Meta::of(first)?.copy.ok_or_else(missing)?))
}

pub fn records(dump: &Dump, first: &Manifest) -> Result<Vec<Record>> {
    let mut json = Vec::new();
    std::io::Read::read_to_end(&mut dump.blob(first, RECORDS_BLOB)?, &mut json).map_err(failure)?;
    from_json("the dump's schema", &json)
}

pub fn rows_blob(part: usize) -> String {
    format!("rows-{part}")
}

pub fn dump(job: &Job, info: &ConnInfo, place: &str, compact: bool) -> Result<()> {
    outlive(job, || {
        let (dump, mut conn) = (Dump::open(place)?, session::source(info, &job.stop)?);
        let planned = bootstrap::plan(job, info, &mut conn)?;
        let increment = dump.begin(BACKEND, &planned.origin(&job.name))?;
        session::lock(&mut conn, End::Source, &job.name, &job.stop)?;
        let marker = FirstDump::of(job, place);
        match dump.increments().last() {
            Some(last) => {
                let meta = Meta { copy: None, ..Meta::of(last)? };
                Slot::of(&planned.source, &job.name).claim_from(&mut conn, meta.bookmark.position, &job.stop)?;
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

/// A file that tells the slot of a killed first dump from that of another replication with the same name.
///
/// A kill can also leave it beside a finished dump, whose slot is in use. So it names its place, and holds for no other.
struct FirstDump {
    file: PathBuf,
    place: String,
}

impl FirstDump {
    fn of(job: &Job, place: &str) -> Self {
        let folder = std::path::absolute(place).ok().filter(|_| !place.contains(":/"));
        let place = folder.map_or(place.to_owned(), |folder| folder.display().to_string());
        Self { file: job.state.join("first-dump"), place: place.trim_end_matches('/').to_owned() }
    }

    /// An empty file holds for any place.
    fn was_begun(&self) -> bool {
        std::fs::read(&self.file).is_ok_and(|place| place.is_empty() || place == self.place.as_bytes())
    }

    fn write(&self) -> Result<()> {
        let folder = self.file.parent().map_or(Ok(()), std::fs::create_dir_all);
        let written = folder.and_then(|()| std::fs::write(&self.file, &self.place));
        written.map_err(|error| Error::failed(format!("cannot write {}: {error}", self.file.display())))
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
    if meta.as_ref().is_err_and(|error| error.kind() != ErrorKind::Transient) {
        bootstrap::abandon(info, &job.name);
        marker.remove();
    }
    meta
}

fn write_copy(job: &Job, increment: &IncrementWriter, rows: &Bootstrap, setup: Setup) -> Result<Meta> {
    let mut blob = increment.blob(RECORDS_BLOB)?;
    blob.write_all(to_json(&rows.schema.records().collect::<Vec<_>>())?.as_bytes()).map_err(failure)?;
    blob.finish()?;
    let meter = Meter::start(job, &rows.schema, &rows.parts);
    let (indexes, stale): (Vec<_>, _) = ((0..rows.parts.len()).collect(), Mutex::new(BTreeSet::new()));
    workers::for_each(
        &job.stop,
        &indexes,
        |stop: &Stop| rows.open(stop),
        |conn, index| {
            let (part, mut blob, mut unshown) = (&rows.parts[*index], increment.blob(&rows_blob(*index))?, 0);
            let intact = rows.read(conn, *index, &mut |data| {
                unshown += data.len();
                if unshown >= CHUNK_BYTES {
                    meter.add(part, std::mem::take(&mut unshown));
                }
                blob.write_all(data).map_err(failure)
            })?;
            stale.lock().unwrap_or_else(PoisonError::into_inner).extend((!intact).then_some(part.table));
            blob.finish().map(drop)
        },
    )?;
    meter.finish();
    let (position, stale) = (rows.snapshot.position, stale.into_inner().unwrap_or_else(PoisonError::into_inner));
    let text = crate::target::model::needs_text(&rows.schema);
    let bookmark = Bookmark { position, text, missed: stale.clone(), ..Bookmark::default() };
    let copy =
        Copy { setup: setup.clone(), position, taken_at_micros: rows.taken_at.0, parts: rows.parts.clone(), stale };
    Ok(Meta { format: FORMAT, setup, bookmark, copy: Some(copy) })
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
    let compactor = compact.then(Mutex::default);
    let sink = IncrementSink { increment, compactor, published: meta.bookmark.position, refresh: Mutex::new(None) };
    let mut capture = Capture::new(job, info, &meta.setup, meta.bookmark.clone(), &sink).on(conn);
    for _ in 0..MAX_ROUNDS {
        if meta.setup.scope != job.scope || !meta.bookmark.missed.is_empty() {
            let (stale, held) = (meta.bookmark.missed.clone(), meta.setup.settings(meta.setup.source_version));
            *sink.refresh.lock().unwrap_or_else(PoisonError::into_inner) =
                Some(Refresh { stale, held, scope: job.scope.clone() });
        }
        capture.run()?;
        (meta.setup.scope, meta.bookmark) = (job.scope.clone(), capture.bookmark());
        if meta.bookmark.missed.is_empty() {
            break;
        }
    }
    let (position, mut conn) = (meta.bookmark.position, capture.into_conn()?);
    let json = serde_json::to_value(&meta).map_err(|error| Error::failed(format!("cannot write JSON: {error}")))?;
    let manifest = sink.commit(position, json)?;
    tracing::info!("wrote increment {}, with {} events", manifest.number, manifest.next_id.0 - manifest.first_id.0);
    Slot::of(&meta.setup.source, &job.name).advance(&mut conn, position)
}

struct IncrementSink {
    increment: IncrementWriter,
    compactor: Option<Mutex<Compactor>>,
    published: Position,
    refresh: Mutex<Option<Refresh>>,
}

impl IncrementSink {
    fn commit(self, position: Position, meta: serde_json::Value) -> Result<Manifest> {
        if let Some(compactor) = self.compactor {
            let compactor = compactor.into_inner().unwrap_or_else(PoisonError::into_inner);
            compactor.finish(&|block| self.increment.append(block).map(drop))?;
        }
        self.increment.commit(position, meta)
    }
}

impl Sink for IncrementSink {
    fn append(&self, block: &Block, _: Pace) -> Result<()> {
        let write = |block: &Block| self.increment.append(block).map(drop);
        match &self.compactor {
            Some(compactor) => compactor.lock().unwrap_or_else(PoisonError::into_inner).accept(block, &write),
            None => write(block),
        }
    }

    fn has_room(&self) -> bool {
        true
    }

    fn safe_position(&self) -> Result<Position> {
        Ok(self.published)
    }

    fn take_refresh(&self) -> Option<Refresh> {
        self.refresh.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// The bookmark remembers it.
    fn remember_text(&self) -> Result<()> {
        Ok(())
    }
}
