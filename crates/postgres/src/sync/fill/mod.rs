//! Gives the target's tables the source's rows, on several connections at once. A first copy,
//! `--reconcile`, `resync` and a wider policy all do it so.
//!
//! A table that has rows already is [mended](super::mend). Then the pages that it has never had are
//! copied, a range to a transaction.

mod comparers;
mod plan;
mod range_writer;

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use txferry_core::error::DAMAGED;
use txferry_core::{Error, ErrorKind, ObjectId, Result, Stop};
use txferry_job::{CopyPhase, Job};
use txferry_pgschema::{Schema, Table};
use txferry_pgwire::sqlstate::{NOT_NULL_VIOLATION, SERIALIZATION_FAILURE, UNIQUE_VIOLATION};
use txferry_pgwire::{Conn, ConnInfo, Row, literal};
use txferry_stream::loader::retry::{encoding_help, offer_skip};
use txferry_stream::setup::Setup;

use self::comparers::Comparers;
pub use self::plan::{Comparison, Holdings, RowPlan, holdings};
pub use self::range_writer::RangeWriter;
use crate::apply::link::prepare_session;
use crate::apply::sandbox::{self, Access, Intake};
use crate::server::session;
use crate::state::copiers;
use crate::state::store::Write;
use crate::sync::copy_range::CopyRange;
use crate::sync::meter::Meter;
use crate::sync::snapshot::SlotSnapshot;

/// COPY data is passed on in chunks of about this size.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Where the rows come from: the source's snapshot, or a dump.
pub trait Rows: Sync {
    /// What each worker reads with, such as a connection.
    type Reader;
    /// 1 if [`Rows::read`] passes on one row at a time, and 0 if it cuts the data anywhere.
    const ROWS_PER_PIECE: u64;

    /// What it takes to give these tables their rows.
    fn plan(&self, schema: &Schema, holdings: &Holdings) -> RowPlan;

    fn open(&self, stop: &Stop) -> Result<Self::Reader>;

    /// Passes the COPY data of one of the plan's ranges to `each`. Returns false, before any data,
    /// if the table cannot be read any more and needs a sync later.
    fn read(
        &self,
        reader: &mut Self::Reader,
        range: &CopyRange,
        each: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool>;

    /// The source's address and its snapshot, unless the rows are a dump's.
    fn source(&self) -> Option<(&ConnInfo, &SlotSnapshot)> {
        None
    }

    /// The one row of a query on a table as it was copied, if that can still be asked.
    fn ask(&self, _reader: &mut Self::Reader, _table: &Table, _query: &str) -> Result<Option<Row>> {
        Ok(None)
    }
}

/// When a table is filled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It configures an extension, and the user's objects may need its rows.
    Extensions,
    Main,
    /// Its generated columns call functions, which may read other tables.
    AfterOtherRows,
    /// Its values name objects, as a `regclass` does, and those may be indexes.
    AfterIndexes,
}

/// How the work on one range or one table ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filled {
    Done,
    /// The source has dropped, truncated or rewritten the table since the snapshot.
    TableHasChanged,
}

/// What has been written to one table.
#[derive(Clone, Copy, Default)]
pub struct Written {
    pub deleted: u64,
    pub inserted: u64,
}

/// Each table that a commit has been sent for, whether or not that was answered.
pub type Ledger = Mutex<BTreeMap<ObjectId, Written>>;

pub struct Filler<'a> {
    pub job: &'a Job,
    /// The target's address.
    pub info: &'a ConnInfo,
    pub setup: &'a Setup,
    /// The tables, under the names that they have on the target.
    pub schema: &'a Schema,
    /// The same tables, with those of their triggers and checks that the target has by now.
    pub standing: &'a Schema,
    /// The target's OID of each table whose name a loader could give to another meanwhile.
    pub oids: &'a BTreeMap<ObjectId, u32>,
    pub plan: &'a RowPlan,
    pub meter: &'a Meter<'a>,
    pub ledger: &'a Ledger,
}

/// The statements that go round the writes to a table, in their transaction.
pub struct Lifts {
    pub before: Vec<String>,
    pub after: Vec<String>,
}

impl Lifts {
    /// The statements that end the writes: [`Lifts::after`], and the sandbox's removal.
    pub fn ending(&self, access: &Access) -> impl Iterator<Item = &str> {
        let may_be_open =
            access.is_confined() || self.after.iter().any(|sql| sandbox::may_open(sql));
        let close = may_be_open.then(|| sandbox::CLOSE.as_str());
        self.after.iter().map(String::as_str).chain(close)
    }
}

/// Opens a session of a copy. Its commits do not wait for the disk, since the commit that ends the
/// copy does.
pub fn connect(job: &Job, info: &ConnInfo, setup: &Setup, stop: &Stop) -> Result<Conn> {
    let mut conn = session::target(info, stop)?;
    copiers::enlist(&mut conn, &job.name)?;
    prepare_session(&mut conn, setup)?;
    conn.execute("set synchronous_commit = off")?;
    Ok(conn)
}

impl Filler<'_> {
    /// Fills the tables of these stages, one stage after another. Returns those that could not be
    /// read.
    pub fn fill(&self, rows: &impl Rows, stages: &[Stage]) -> Result<BTreeSet<ObjectId>> {
        let is_due = |range: &&CopyRange| stages.contains(&self.stage_of(range.table));
        let size = self.plan.work().filter(is_due).map(|range| range.bytes);
        self.meter.enter(CopyPhase::Rows, size.sum());
        let missed = Mutex::new(BTreeSet::new());
        let note = |table: ObjectId, filled: Result<Filled>| {
            if filled.map_err(|error| self.explain(error, table))? == Filled::TableHasChanged {
                missed.lock().extend(self.schema.receivers(table));
            }
            Ok(())
        };
        for stage in stages {
            let is_due = |range: &CopyRange| self.stage_of(range.table) == *stage;
            if let Some((source, snapshot)) = rows.source() {
                let tables = self.plan.comparisons.iter();
                let tables = Vec::from_iter(tables.filter(|table| is_due(&table.whole)));
                Comparers::new(self, source, snapshot).mend(&tables, &note)?;
            }
            self.meter.in_parallel(
                &Vec::from_iter(self.plan.ranges.iter().filter(|range| is_due(range))),
                |stop| Ok((rows.open(stop)?, self.connect(stop)?, stop.clone())),
                |(reader, conn, stop), range| {
                    let copy = |lifts| self.copy_range(rows, reader, conn, range, lifts, stop);
                    note(range.table, self.with_lifts(range.table, copy))
                },
            )?;
        }
        Ok(missed.into_inner())
    }

    fn connect(&self, stop: &Stop) -> Result<Conn> {
        connect(self.job, self.info, self.setup, stop)
    }

    fn stage_of(&self, table: ObjectId) -> Stage {
        if self.schema.configures_extension(table) {
            Stage::Extensions
        } else if self.schema.names_objects(table) {
            Stage::AfterIndexes
        } else if self.schema.computes_with_functions(table) {
            Stage::AfterOtherRows
        } else {
            Stage::Main
        }
    }

    /// Runs `write` with the table's triggers out of the way. If a row fails, it runs once more
    /// without the table's checks too, since the source has that row.
    pub fn with_lifts(
        &self,
        table: ObjectId,
        mut write: impl FnMut(Lifts) -> Result<Filled>,
    ) -> Result<Filled> {
        let lifts = |(lift, restore): (Vec<String>, Vec<String>)| {
            let (disable, enable) = self.standing.always_triggers(table);
            let guard = Vec::from_iter(self.guard(table));
            Lifts {
                before: [disable, lift].concat(),
                after: [restore, enable, guard].concat(),
            }
        };
        let error = match write(lifts(Default::default())) {
            Err(error) if error.kind() == ErrorKind::Failed => error,
            outcome => return outcome,
        };
        match self.standing.lift_checks(table) {
            Some(checks) => write(lifts(checks)),
            None => Err(error),
        }
    }

    /// A statement that fails if the table's name has become another table's.
    pub fn guard(&self, table: ObjectId) -> Option<String> {
        let oid = self.oids.get(&table)?;
        let name = literal(&self.schema.load_name(table)?);
        let body = format!(
            "begin if pg_catalog.to_regclass({name})::pg_catalog.oid is distinct from {oid} then
               raise 'it was renamed meanwhile' using errcode = '{SERIALIZATION_FAILURE}';
             end if; end"
        );
        Some(format!("do {}", literal(&body)))
    }

    fn copy_range<R: Rows>(
        &self,
        rows: &R,
        reader: &mut R::Reader,
        conn: &mut Conn,
        range: &CopyRange,
        lifts: Lifts,
        stop: &Stop,
    ) -> Result<Filled> {
        let outcome = self.copy_in_transaction(rows, reader, conn, range, lifts, stop);
        // After any other error the connection is closed.
        let is_usable =
            (outcome.as_ref().err()).is_none_or(|error| error.kind() == ErrorKind::Failed);
        if is_usable && !matches!(outcome, Ok(Filled::Done)) {
            // The source may have failed in the middle of the target's COPY.
            let _ = conn.finish();
            conn.execute("rollback")?;
        }
        outcome
    }

    fn copy_in_transaction<R: Rows>(
        &self,
        rows: &R,
        reader: &mut R::Reader,
        conn: &mut Conn,
        range: &CopyRange,
        lifts: Lifts,
        stop: &Stop,
    ) -> Result<Filled> {
        let undefined = || Error::failed("rows came for a table that is not defined");
        let table = self.schema.table(range.table).ok_or_else(undefined)?;
        conn.queue("begin", &[])?;
        for sql in &lifts.before {
            conn.queue(sql, &[])?;
        }
        let access = Access::for_writing(conn, self.schema, range.table)?;
        let Intake { opening, closing } =
            access.intake(conn, &access.loaded, table.stored_columns(), range.format())?;
        let copy_at = opening.len() - 1;
        let mut meter = self.meter.range(range);
        let mut writer = RangeWriter::new(conn, &mut meter, stop, opening);
        if !rows.read(reader, range, &mut |data| {
            writer.write(data, R::ROWS_PER_PIECE)
        })? {
            meter.finish(0);
            return Ok(Filled::TableHasChanged);
        }
        writer.end()?;
        for sql in closing
            .iter()
            .map(String::as_str)
            .chain(lifts.ending(&access))
        {
            conn.queue(sql, &[])?;
        }
        Write::range(&self.job.name, range.table, range.pages(), range.bytes).queue(conn)?;
        conn.queue("commit", &[])?;
        let outcomes = conn.finish().inspect_err(|failure| {
            // Only the server's refusal shows that nothing was committed.
            if failure.error.kind() != ErrorKind::Failed {
                self.note_written(range.table, Written::default());
            }
        })?;
        let inserted = outcomes.get(copy_at).map_or(0, |outcome| outcome.count);
        self.note_written(
            range.table,
            Written {
                deleted: 0,
                inserted,
            },
        );
        meter.finish(inserted);
        Ok(Filled::Done)
    }

    pub fn note_written(&self, table: ObjectId, more: Written) {
        let mut ledger = self.ledger.lock();
        let written = ledger.entry(table).or_default();
        written.deleted += more.deleted;
        written.inserted += more.inserted;
    }

    fn explain(&self, error: Error, table: ObjectId) -> Error {
        let name = self.schema.name(table).unwrap_or_default();
        let error = error.context(format!("cannot copy {name}"));
        if error.kind() != ErrorKind::Failed || error.code() == Some(DAMAGED) {
            return error;
        }
        let is_turned_away = matches!(error.code(), Some(NOT_NULL_VIOLATION | UNIQUE_VIOLATION));
        let own_rule_help = is_turned_away.then_some(
            "if only the target has that column or constraint, drop or loosen it there, and run again",
        );
        match encoding_help(&error).or(own_rule_help) {
            Some(help) => offer_skip(error.with_help(help), &name),
            None => offer_skip(error, &name),
        }
    }

    /// Says what has been written to each table.
    pub fn report(&self) {
        let mut changed = 0;
        for (table, written) in self.ledger.lock().iter() {
            let Written { deleted, inserted } = written;
            if deleted + inserted > 0 {
                let root = self.schema.routing_root(*table).unwrap_or(*table);
                let name = self.schema.name(root).unwrap_or_default();
                tracing::info!("rows of {name}: {deleted} deleted, {inserted} inserted");
                changed += 1;
            }
        }
        if changed == 0 {
            tracing::info!("no row differed");
        }
    }
}
