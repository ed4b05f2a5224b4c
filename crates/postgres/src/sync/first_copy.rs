//! The target's side of a first copy: the schema, the rows in parallel, then indexes, constraints
//! and statistics.
//!
//! The records are stored before any object is made, and `copied` is set last. So what a killed
//! copy left behind is known exactly, and is dropped before the next one starts.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use txferry_core::{Error, ErrorKind, EventId, ObjectId, Position, Result, Stop};
use txferry_job::{Job, workers};
use txferry_pgschema::install::quiet_transaction;
use txferry_pgschema::{Record, Schema, Table};
use txferry_pgwire::{Conn, ConnInfo, Row, encode, literal};
use txferry_stream::payload::Time;
use txferry_stream::sequencer::Checkpoint;
use txferry_stream::setup::Setup;

use crate::apply::link::{encoding_help, prepare_session, schema_error};
use crate::apply::statements;
use crate::server::{generated, reading, session};
use crate::state::scheduled_jobs;
use crate::state::store::{self, Progress, Stored, Write};
use crate::sync::meter::Meter;
use crate::sync::snapshot::CopyRange;

/// Where the rows come from: the source's snapshot, or a dump.
pub trait Rows: Sync {
    type Reader;
    fn open(&self, stop: &Stop) -> Result<Self::Reader>;
    /// Hands over a part's COPY data. Returns false if its table has to be copied again later.
    fn read(
        &self,
        reader: &mut Self::Reader,
        part: usize,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool>;
    /// The one row of a query on a table as it was copied, if that can still be asked.
    fn ask(&self, _reader: &mut Self::Reader, _table: &Table, _query: &str) -> Result<Option<Row>> {
        Ok(None)
    }
}

/// When a table is filled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    First,
    /// Its generated columns may read other tables.
    AfterOtherRows,
    /// Its values may name indexes.
    AfterIndexes,
}

pub struct FirstCopy<'a> {
    pub job: &'a Job,
    pub info: &'a ConnInfo,
    pub setup: &'a Setup,
    pub schema: &'a Schema,
    pub parts: &'a [CopyRange],
    pub position: Position,
    pub taken_at: Time,
}

impl FirstCopy<'_> {
    /// `control` holds the replication's lock, and `store::begin` has run.
    pub fn run(&self, control: &mut Conn, rows: &impl Rows) -> Result<()> {
        let name = &self.job.name;
        let records = self
            .schema
            .records()
            .map(|record| Write::record(name, record.id(), Some(record)));
        write_all(control, records.chain([Write::setup(name, self.setup)]))?;
        let mut conn = self.connect(&self.job.stop)?;
        run_all(&mut conn, &self.schema.first_copy().before_rows)?;
        if scheduled_jobs::are_carried(self.schema) {
            run_all(&mut conn, &[scheduled_jobs::pause()])?;
        }

        let meter = Meter::start(self.job, self.schema, self.parts);
        let mut stale = self.copy_rows(&mut conn, rows, Stage::First, &meter)?;
        stale.extend(self.copy_rows(&mut conn, rows, Stage::AfterOtherRows, &meter)?);
        let steps = self.schema.first_copy();
        let open = |stop: &Stop| self.connect(stop);
        workers::for_each(&self.job.stop, &steps.indexes, open, |conn, group| {
            run_all(conn, group)
        })?;
        run_all(&mut conn, &steps.after_indexes)?;
        stale.extend(self.copy_rows(&mut conn, rows, Stage::AfterIndexes, &meter)?);
        meter.finish();
        let mut schema = self.schema.clone();
        stale.iter().for_each(|id| schema.set_needs_sync(*id, true));
        run_all(&mut conn, &schema.first_copy().after_rows)?;
        let tables: Vec<_> = schema
            .tables()
            .filter_map(|id| schema.sql_name(id))
            .collect();
        workers::for_each(&self.job.stop, &tables, open, |conn, table| {
            analyze(conn, table, &self.setup.search_path)
        })?;
        self.compare_generated(rows, &stale)?;

        // This commit is synchronous, and so makes all before it durable.
        let checkpoint = Checkpoint {
            position: self.position,
            resume: self.position,
            last_event: EventId(0),
            replay_from: EventId(1),
        };
        let progress = Progress {
            checkpoint,
            current_at: self.taken_at,
            ..Progress::default()
        };
        let last = [
            Write::progress(name, &Progress::default(), &progress),
            Write::copied(name),
        ];
        write_all(
            control,
            stale
                .iter()
                .map(|id| Write::stale(name, *id, true))
                .chain(last)
                .map(Ok),
        )
    }

    fn connect(&self, stop: &Stop) -> Result<Conn> {
        let mut conn = session::target(self.info, stop)?;
        prepare_session(&mut conn, self.setup)?;
        conn.execute("set synchronous_commit = off")?;
        Ok(conn)
    }

    fn name(&self, table: ObjectId) -> String {
        self.schema.path(table).unwrap_or_default().to_string()
    }

    /// The target computes stored generated columns itself, so those that come out otherwise are
    /// named.
    fn compare_generated<R: Rows>(&self, rows: &R, stale: &BTreeSet<ObjectId>) -> Result<()> {
        let is_copied =
            |id: &ObjectId| !stale.contains(id) && self.schema.routing_root(*id).is_none();
        let tables = self
            .schema
            .tables()
            .filter(is_copied)
            .filter_map(|id| Some((id, self.schema.table(id)?)));
        let tables: Vec<_> = tables
            .filter(|(_, table)| table.logged && !generated::columns(table).is_empty())
            .collect();
        let open = |stop: &Stop| Ok((rows.open(stop)?, session::target(self.info, stop)?));
        workers::for_each(
            &self.job.stop,
            &tables,
            open,
            |(reader, conn), (id, table)| {
                let columns = generated::columns(table);
                let from = format!("only {}", self.schema.sql_name(*id).unwrap_or_default());
                let query = generated::sums(&from, &[], &columns);
                let Some(ours) = rows.ask(reader, table, &query)? else {
                    return Ok(());
                };
                conn.execute("begin")?;
                if reading::lock(conn, &from)? {
                    reading::use_path(conn, &self.setup.search_path)?;
                }
                let theirs = conn.query_one(&query, &[])?;
                conn.execute("rollback")?;
                for column in generated::differing(&columns, &ours, &theirs) {
                    tracing::warn!("{}: {}", self.name(*id), generated::explain(column));
                }
                Ok(())
            },
        )
    }

    fn stage_of(&self, table: ObjectId) -> Stage {
        if self.schema.names_objects(table) {
            Stage::AfterIndexes
        } else if self.schema.computes_with_functions(table) {
            Stage::AfterOtherRows
        } else {
            Stage::First
        }
    }

    /// Copies the parts of one stage. Returns the tables that could not be read, which it leaves
    /// empty.
    fn copy_rows<R: Rows>(
        &self,
        conn: &mut Conn,
        rows: &R,
        stage: Stage,
        meter: &Meter,
    ) -> Result<BTreeSet<ObjectId>> {
        let indexes: Vec<_> = (0..self.parts.len())
            .filter(|index| self.stage_of(self.parts[*index].table) == stage)
            .collect();
        let stale = Mutex::new(BTreeSet::new());
        let open = |stop: &Stop| Ok((rows.open(stop)?, self.connect(stop)?));
        workers::for_each(&self.job.stop, &indexes, open, |(reader, conn), index| {
            let part = &self.parts[*index];
            let table = self
                .schema
                .table(part.table)
                .zip(self.schema.load_name(part.table));
            let (table, name) =
                table.ok_or_else(|| Error::failed("rows came for a table that is not defined"))?;
            let mut copy = Some(statements::copy_in(
                &name,
                table.stored_columns(),
                part.format(),
            ));
            let mut chunk = Vec::new();
            let mut send = |conn: &mut Conn, chunk: &mut Vec<u8>| {
                copy.take()
                    .iter()
                    .try_for_each(|sql| conn.queue(sql, &[]))?;
                meter.add(part, chunk.len());
                conn.queue_copy_data(chunk).map(|()| chunk.clear())
            };
            let intact = rows.read(reader, *index, &mut |data| {
                chunk.extend_from_slice(data);
                if chunk.len() >= CHUNK_BYTES {
                    send(conn, &mut chunk)
                } else {
                    Ok(())
                }
            })?;
            if intact {
                send(conn, &mut chunk)?;
                conn.queue_copy_done()?;
                conn.finish().map_err(|failure| {
                    let error = failure
                        .error
                        .context(format!("cannot copy {}", self.name(part.table)));
                    match encoding_help(&error) {
                        Some(help) => error.with_help(help),
                        None => error,
                    }
                })?;
            } else {
                stale
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .extend(self.schema.receivers(part.table));
            }
            Ok(())
        })?;
        let stale = stale.into_inner().unwrap_or_else(PoisonError::into_inner);
        for id in &stale {
            tracing::info!(
                "{} changed during the first copy, and will be copied again",
                self.name(*id)
            );
            let name = self.schema.sql_name(*id).unwrap_or_default();
            // An extension's script has made its foreign keys already, and those forbid TRUNCATE.
            let is_member = self.schema.get(*id).is_some_and(Record::is_member);
            run_all(
                conn,
                &[format!(
                    "{} only {name}",
                    if is_member { "delete from" } else { "truncate" }
                )],
            )?;
        }
        Ok(stale)
    }
}

pub const CHUNK_BYTES: usize = 256 << 10;

/// Drops what an unfinished first copy has made.
pub fn undo(conn: &mut Conn, name: &str, stored: &Stored) -> Result<()> {
    let schema = Schema::new(
        store::records(conn, name)?,
        stored.setup.settings(conn.version()),
    );
    for statements in schema.first_copy().undo.chunks(PER_TRANSACTION) {
        quiet_transaction(conn, |conn| run_all(conn, statements))?;
    }
    // From here on, an object of the same name is not ours to drop.
    conn.query(
        "delete from txferry.target_records where name = $1",
        &[name],
    )
    .map(drop)
}

/// Cleans up after a first copy that has failed or was stopped. Returns whether the target is rid
/// of it.
pub fn abandon(info: &ConnInfo, name: &str) -> bool {
    let removed = session::target(info, &Stop::default()).and_then(|mut conn| {
        conn.execute("set lock_timeout = '10s'")?;
        let Some(stored) = store::read(&mut conn, name)? else {
            return Ok(true);
        };
        if !stored.copied {
            undo(&mut conn, name, &stored)?;
            store::remove(&mut conn, name)?;
        }
        Ok(!stored.copied)
    });
    removed
        .inspect_err(|error| {
            tracing::warn!(
                "the unfinished copy stays until the next run or `txferry drop`: {error}"
            )
        })
        .unwrap_or(false)
}

/// Statistics only guide the planner, so an index expression that fails on some row does not stop
/// the load.
pub fn analyze(conn: &mut Conn, table: &str, users_path: &str) -> Result<()> {
    let path = literal(users_path);
    match conn.execute(&format!(
        "select pg_catalog.set_config('search_path', {path}, true); analyze {table}"
    )) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            tracing::warn!("the target could not analyze {table}: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}

/// A transaction holds a lock for each object that it makes or drops, so it takes only this many
/// statements.
const PER_TRANSACTION: usize = 100;

fn run_all(conn: &mut Conn, statements: &[String]) -> Result<()> {
    for chunk in statements.chunks(PER_TRANSACTION) {
        chunk.iter().try_for_each(|sql| conn.queue(sql, &[]))?;
        conn.finish()
            .map_err(|failure| schema_error(failure.error, &chunk[failure.index]))?;
        conn.take_warnings()
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
    }
    Ok(())
}

fn write_all(conn: &mut Conn, writes: impl Iterator<Item = Result<Write>>) -> Result<()> {
    conn.queue(
        "select pg_catalog.set_config('synchronous_commit', 'on', true)",
        &[],
    )?;
    for write in writes {
        let Write { sql, params } = write?;
        let params: Vec<_> = params.iter().map(|param| encode(param)).collect();
        conn.queue_prepared_text(
            sql,
            &params
                .iter()
                .map(|param| Some(&**param))
                .collect::<Vec<_>>(),
        )?;
    }
    conn.finish().map(drop).map_err(Error::from)
}
