//! The target's side of a first copy: the schema, the rows in parallel, and then indexes,
//! constraints and statistics.
//!
//! The records are stored before any object is made, and the flag `copied` is set last. So what a
//! killed copy has left behind is known exactly, and is dropped before the next one starts.

mod fill;

use std::collections::BTreeSet;

use txferry_core::{ErrorKind, EventId, ObjectId, Position, Result, Stop};
use txferry_job::{CopyPhase, Job};
use txferry_pgschema::install::quiet_transaction;
use txferry_pgschema::{Schema, Table};
use txferry_pgwire::{Conn, ConnInfo, Row, encode, literal};
use txferry_stream::batch::Checkpoint;
use txferry_stream::payload::Time;
use txferry_stream::setup::Setup;
use txferry_stream::target::Progress;

use self::fill::Stage;
use crate::apply::link::prepare_session;
use crate::apply::refusal::schema_error;
use crate::server::reading::{self, NeededPath};
use crate::server::{generated, session};
use crate::state::scheduled_jobs;
use crate::state::store::{self, Stored, Write};
use crate::sync::copy_range::CopyRange;
use crate::sync::meter::Meter;

/// COPY data is passed on in chunks of about this size.
pub const CHUNK_BYTES: usize = 256 << 10;

/// A transaction holds a lock for each object that it makes or drops, and the server has room for
/// only so many locks.
const STATEMENTS_PER_TRANSACTION: usize = 100;

/// Where the rows come from: the source's snapshot, or a dump.
pub trait Rows: Sync {
    /// What each worker reads with, such as a connection.
    type Reader;
    /// 1 if [`Rows::read`] passes on one row at a time, and 0 if it cuts the data anywhere.
    const ROWS_PER_PIECE: u64;

    fn open(&self, stop: &Stop) -> Result<Self::Reader>;

    /// Passes the COPY data of one of [`FirstCopyLoad::ranges`] to `each`. Returns false, before
    /// any data, if the table cannot be read any more and needs a sync later.
    fn read(
        &self,
        reader: &mut Self::Reader,
        index: usize,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool>;

    /// The one row of a query on a table as it was copied, if that can still be asked.
    fn ask(&self, _reader: &mut Self::Reader, _table: &Table, _query: &str) -> Result<Option<Row>> {
        Ok(None)
    }
}

/// A first copy that is to be loaded into the target.
pub struct FirstCopyLoad<'a> {
    pub job: &'a Job,
    /// The target's address.
    pub info: &'a ConnInfo,
    pub setup: &'a Setup,
    pub schema: &'a Schema,
    pub ranges: &'a [CopyRange],
    /// The source's position that the schema and the rows belong to.
    pub position: Position,
    pub taken_at: Time,
    pub meter: &'a Meter<'a>,
}

impl FirstCopyLoad<'_> {
    /// Loads the copy. The session `control` must hold the replication's lock on the target, and
    /// `store::begin` must have run.
    pub fn run(&self, control: &mut Conn, rows: &impl Rows) -> Result<()> {
        self.meter.show_age(self.taken_at);
        self.meter.expect(self.schema, self.ranges);
        self.meter.enter(CopyPhase::Schema, 0);
        self.store_records(control)?;
        let mut conn = self.connect(&self.job.stop)?;
        let steps = self.schema.first_copy();
        self.run_phase(&mut conn, CopyPhase::Schema, &steps.extensions)?;
        if scheduled_jobs::are_carried(self.schema) {
            run_statements(&mut conn, &[scheduled_jobs::pause()])?;
        }
        let mut needs_sync = self.fill(&mut conn, rows, &[Stage::Extensions])?;
        self.run_phase(&mut conn, CopyPhase::Schema, &steps.before_rows)?;

        let main_stages = [Stage::Main, Stage::AfterOtherRows];
        needs_sync.extend(self.fill(&mut conn, rows, &main_stages)?);
        self.create_indexes(&steps.indexes)?;
        run_statements(&mut conn, &steps.after_indexes)?;
        needs_sync.extend(self.fill(&mut conn, rows, &[Stage::AfterIndexes])?);

        // The last steps depend on which tables have been left empty.
        let mut schema = self.schema.clone();
        for id in &needs_sync {
            schema.set_needs_sync(*id, true);
        }
        let last_steps = schema.first_copy().after_rows;
        self.run_phase(&mut conn, CopyPhase::Constraints, &last_steps)?;
        self.analyze_tables(&schema)?;
        self.compare_generated_columns(rows, &needs_sync)?;
        self.store_success(control, &needs_sync)
    }

    /// Opens a session whose commits do not wait for the disk. See [`Self::store_success`].
    fn connect(&self, stop: &Stop) -> Result<Conn> {
        let mut conn = session::target(self.info, stop)?;
        prepare_session(&mut conn, self.setup)?;
        conn.execute("set synchronous_commit = off")?;
        Ok(conn)
    }

    fn run_phase(&self, conn: &mut Conn, phase: CopyPhase, statements: &[String]) -> Result<()> {
        self.meter.enter(phase, statements.len() as u64);
        for chunk in statements.chunks(STATEMENTS_PER_TRANSACTION) {
            run_statements(conn, chunk)?;
            self.meter.advance(chunk.len() as u64);
        }
        Ok(())
    }

    /// A table's name for messages.
    fn table_name(&self, table: ObjectId) -> String {
        self.schema.path(table).unwrap_or_default().to_string()
    }

    fn store_records(&self, control: &mut Conn) -> Result<()> {
        let name = &self.job.name;
        let mut writes = Vec::new();
        for record in self.schema.records() {
            writes.push(Write::record(name, record.id(), Some(record))?);
        }
        writes.push(Write::setup(name, self.setup)?);
        // `status` counts the lag from this time, on any machine.
        let begun = Progress {
            current_at: self.taken_at,
            ..Progress::default()
        };
        writes.push(Write::progress(name, &Progress::default(), &begun));
        commit_durably(control, &writes)
    }

    /// Stores that the copy is finished. This commit is synchronous, and so makes all the earlier
    /// ones durable too.
    fn store_success(&self, control: &mut Conn, needs_sync: &BTreeSet<ObjectId>) -> Result<()> {
        let name = &self.job.name;
        let progress = Progress {
            checkpoint: Checkpoint {
                position: self.position,
                resume: self.position,
                last_event: EventId(0),
                replay_from: EventId(1),
            },
            current_at: self.taken_at,
            ..Progress::default()
        };
        let mut writes = Vec::new();
        for id in needs_sync {
            writes.push(Write::needs_sync(name, *id, true));
        }
        writes.push(Write::progress(name, &Progress::default(), &progress));
        writes.push(Write::copied(name));
        commit_durably(control, &writes)
    }

    /// The groups run in parallel, and the statements of each group in order.
    fn create_indexes(&self, groups: &[Vec<String>]) -> Result<()> {
        self.meter.enter(CopyPhase::Indexes, groups.len() as u64);
        self.meter.in_parallel(
            groups,
            |stop| self.connect(stop),
            |conn, statements| {
                run_statements(conn, statements)?;
                self.meter.advance(1);
                Ok(())
            },
        )
    }

    fn analyze_tables(&self, schema: &Schema) -> Result<()> {
        let tables: Vec<String> = schema
            .tables()
            .filter_map(|id| schema.sql_name(id))
            .collect();
        self.meter.enter(CopyPhase::Statistics, tables.len() as u64);
        self.meter.in_parallel(
            &tables,
            |stop| self.connect(stop),
            |conn, table| {
                analyze(conn, table, &self.setup.search_path)?;
                self.meter.advance(1);
                Ok(())
            },
        )
    }

    /// Warns of each stored generated column for which the target has computed other values than
    /// the source has.
    fn compare_generated_columns(
        &self,
        rows: &impl Rows,
        needs_sync: &BTreeSet<ObjectId>,
    ) -> Result<()> {
        let mut tables = Vec::new();
        for id in self.schema.tables() {
            // A routed partition may hold other rows on the target than on the source.
            let has_same_rows = !needs_sync.contains(&id) && self.schema.routing_root(id).is_none();
            if has_same_rows
                && let Some(table) = self.schema.table(id)
                && table.logged
                && !generated::columns(&table).is_empty()
            {
                tables.push((id, table));
            }
        }
        self.meter.in_parallel(
            &tables,
            |stop| Ok((rows.open(stop)?, session::target(self.info, stop)?)),
            |(reader, conn), (id, table)| self.compare_generated_of(rows, reader, conn, *id, table),
        )
    }

    fn compare_generated_of<R: Rows>(
        &self,
        rows: &R,
        reader: &mut R::Reader,
        conn: &mut Conn,
        id: ObjectId,
        table: &Table,
    ) -> Result<()> {
        let columns = generated::columns(table);
        let from = format!("only {}", self.schema.sql_name(id).unwrap_or_default());
        let query = generated::sums(&from, &[], &columns);
        let Some(on_source) = rows.ask(reader, table, &query)? else {
            return Ok(());
        };
        conn.execute("begin")?;
        if reading::lock(conn, &from)? == NeededPath::Users {
            reading::use_path(conn, &self.setup.search_path)?;
        }
        let on_target = conn.query_one(&query, &[])?;
        conn.execute("rollback")?;
        for column in generated::differing(&columns, &on_source, &on_target) {
            tracing::warn!("{}: {}", self.table_name(id), generated::explain(column));
        }
        Ok(())
    }
}

/// Drops what an unfinished first copy has made.
pub fn undo(conn: &mut Conn, name: &str, stored: &Stored) -> Result<()> {
    let settings = stored.setup.settings(conn.version());
    let schema = Schema::new(store::records(conn, name)?, settings);
    for statements in schema.first_copy().undo.chunks(STATEMENTS_PER_TRANSACTION) {
        quiet_transaction(conn, |conn| run_statements(conn, statements))?;
    }
    // From here on, an object of the same name is the user's, and must not be dropped.
    let forget_records = "delete from txferry.target_records where name = $1";
    conn.query(forget_records, &[name])?;
    Ok(())
}

/// Cleans up after a first copy that has failed or was stopped.
///
/// Returns whether the target is rid of it. It is not if the copy turns out to have finished, or
/// if the target cannot be cleaned.
pub fn abandon(info: &ConnInfo, name: &str) -> bool {
    match remove_if_unfinished(info, name) {
        Ok(is_gone) => is_gone,
        Err(error) => {
            tracing::warn!(
                "the unfinished copy stays until the next run or `txferry drop`: {error}"
            );
            false
        }
    }
}

/// Returns false if the copy has finished, and so stays.
fn remove_if_unfinished(info: &ConnInfo, name: &str) -> Result<bool> {
    let mut conn = session::target(info, &Stop::default())?;
    conn.execute("set lock_timeout = '10s'")?;
    let Some(stored) = store::read(&mut conn, name)? else {
        return Ok(true);
    };
    if stored.copied {
        return Ok(false);
    }
    undo(&mut conn, name, &stored)?;
    store::remove(&mut conn, name)?;
    Ok(true)
}

/// Runs ANALYZE on a table, and only warns if the server refuses.
///
/// Statistics only guide the planner, so an index expression that fails on some row should not stop
/// the load.
pub fn analyze(conn: &mut Conn, table: &str, users_path: &str) -> Result<()> {
    let path = literal(users_path);
    let sql = format!("select pg_catalog.set_config('search_path', {path}, true); analyze {table}");
    match conn.execute(&sql) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            tracing::warn!("the target could not analyze {table}: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Runs DDL, several statements to a transaction, and logs the warnings that it raises.
fn run_statements(conn: &mut Conn, statements: &[String]) -> Result<()> {
    for chunk in statements.chunks(STATEMENTS_PER_TRANSACTION) {
        for sql in chunk {
            conn.queue(sql, &[])?;
        }
        conn.finish()
            .map_err(|failure| schema_error(failure.error, &chunk[failure.index]))?;
        for warning in conn.take_warnings() {
            tracing::warn!("{warning}");
        }
    }
    Ok(())
}

/// Runs the writes in one transaction, whose commit waits for the disk.
fn commit_durably(conn: &mut Conn, writes: &[Write]) -> Result<()> {
    let be_synchronous = "select pg_catalog.set_config('synchronous_commit', 'on', true)";
    conn.queue(be_synchronous, &[])?;
    for write in writes {
        let encoded: Vec<_> = write.params.iter().map(|param| encode(param)).collect();
        let params: Vec<Option<&[u8]>> = encoded.iter().map(|bytes| Some(&**bytes)).collect();
        conn.queue_prepared_text(write.sql, &params)?;
    }
    conn.finish()?;
    Ok(())
}
