//! The source as it was at one position: the records of its schema, and its tables' rows.
//!
//! Statements under an old snapshot are still planned with the present catalog. A table that has
//! been renamed since the snapshot is read under its new name. One that has been dropped, truncated
//! or rewritten would read as empty, so that is detected and reported to the caller.
//!
//! No lock is waited for while another is held, so the application never deadlocks with a copy.

use std::collections::BTreeSet;
use std::time::Duration;

use txferry_core::{Error, ErrorKind, ObjectId, Position, Result, Stop};
use txferry_job::Job;
use txferry_pgschema::{Record, Table, install};
use txferry_pgwire::sqlstate::{INVALID_SCHEMA_NAME, LOCK_NOT_AVAILABLE, UNDEFINED_TABLE};
use txferry_pgwire::{Conn, ConnInfo, Row, ident, literal};

use crate::server::catalog::CatalogVersion;
use crate::server::reading::{self, NeededPath};
use crate::server::{array, session};
use crate::state::slot::{self, Slot};
pub use crate::sync::copy_range::CopyRange;
use crate::sync::slot_wait;

/// How long a schema may keep changing while it is being read.
const PATIENCE: Duration = Duration::from_secs(120);

/// A snapshot that the source has exported while it made a replication slot.
pub struct SlotSnapshot {
    /// The snapshot holds exactly the transactions that committed up to here.
    pub position: Position,
    pub records: Vec<Record>,
    /// Set if the source has no event triggers.
    pub catalog: Option<CatalogVersion>,
    /// The tables in scope whose changes the source does not send.
    pub unpublished: BTreeSet<ObjectId>,
    /// What SET TRANSACTION SNAPSHOT takes.
    name: String,
    /// A checksum of the catalog as the snapshot sees it.
    fingerprint: String,
    /// The snapshot lasts while this connection stays idle.
    _exporter: Conn,
}

impl SlotSnapshot {
    /// Takes a snapshot by making `slot` anew, or a temporary slot if none is given.
    pub fn take(info: &ConnInfo, conn: &mut Conn, slot: Option<&Slot>, job: &Job) -> Result<Self> {
        let stop = &job.stop;
        let mut taken = None;
        session::wait_until(stop, PATIENCE, || {
            if let Some(slot) = slot {
                slot.remove(conn, stop)?;
            }
            taken = Self::try_take(info, conn, slot, job)?;
            Ok(taken.is_some())
        })?;
        taken.ok_or_else(|| {
            Error::transient("the source's schema kept changing while it was being read")
                .with_help("run again when the migration on the source has ended")
        })
    }

    /// Returns `None` if a schema change got in the way.
    fn try_take(
        info: &ConnInfo,
        conn: &mut Conn,
        slot: Option<&Slot>,
        job: &Job,
    ) -> Result<Option<Self>> {
        let mut exporter = session::replication(info, &job.stop)?;
        let pid = exporter.backend_pid();
        let make_slot = || create_slot(&mut exporter, slot);
        let created = slot_wait::watch(conn, pid, &job.monitor, make_slot)?;
        let position = slot::position(&created, 1)?;
        let mut name = created.text(2)?.to_owned();

        begin_under(conn, &name)?;
        conn.execute("set local lock_timeout = '100ms'")?;
        let fingerprint = install::fingerprint(conn);
        let records = install::read(conn);
        conn.execute("rollback")?;
        if was_disturbed(&fingerprint) || was_disturbed(&records) {
            return Ok(None);
        }
        // The server prints definitions from its present catalog. So the records, or the error
        // in reading them, only count if the catalog has not changed since the snapshot.
        let fingerprint = fingerprint?;
        if install::fingerprint(conn)? != fingerprint {
            return Ok(None);
        }
        let records = records?;
        // A temporary slot would hold a walsender and the WAL for as long as the rows take.
        if slot.is_none() {
            let mut holder = session::source(info, &job.stop)?;
            begin_under(&mut holder, &name)?;
            let exported = holder.query_one("select pg_export_snapshot()", &[])?;
            name = exported.text(0)?.to_owned();
            exporter = holder;
        }
        Ok(Some(Self {
            position,
            records,
            catalog: None,
            unpublished: BTreeSet::new(),
            name,
            fingerprint,
            _exporter: exporter,
        }))
    }

    /// Whether the source's schema has changed since the snapshot.
    pub fn is_outdated(&self, conn: &mut Conn) -> Result<bool> {
        Ok(install::fingerprint(conn)? != self.fingerprint)
    }

    /// Starts a transaction under the snapshot.
    pub fn begin(&self, conn: &mut Conn) -> Result<()> {
        begin_under(conn, &self.name)
    }

    /// Passes a range's rows to `each` in COPY's format, one message at a time.
    ///
    /// Returns false, before any row, if the table's rows are no longer those of the snapshot.
    pub fn copy(
        &self,
        conn: &mut Conn,
        table: &Table,
        range: &CopyRange,
        each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        begin_under(conn, &self.name)?;
        let locked = lock_for_reading(conn, table)?;
        if let Some(locked) = &locked {
            let sql = format!(
                "copy ({} where {}) to stdout (format {})",
                locked.query(),
                range.pages().condition(),
                range.format()
            );
            conn.copy_out(&sql, each)?;
        }
        conn.execute("rollback")?;
        Ok(locked.is_some())
    }

    /// The one row of a query on a table. Returns `None` if the table or the names in the query
    /// have changed since the snapshot.
    pub fn ask(&self, conn: &mut Conn, table: &Table, query: &str) -> Result<Option<Row>> {
        begin_under(conn, &self.name)?;
        if lock_for_reading(conn, table)?.is_none() {
            conn.execute("rollback")?;
            return Ok(None);
        }
        let answer = conn.query_one(query, &[]);
        conn.execute("rollback")?;
        match answer {
            Ok(row) => Ok(Some(row)),
            Err(error) if error.kind() == ErrorKind::Failed => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// The records of the schema as it is now, at no known position. That is good enough for a check.
pub fn read_present(conn: &mut Conn, stop: &Stop) -> Result<Vec<Record>> {
    read_until_undisturbed(conn, stop, install::read)
}

/// As [`read_present`], with every member of every extension.
pub fn read_present_members(conn: &mut Conn, stop: &Stop) -> Result<Vec<Record>> {
    read_until_undisturbed(conn, stop, install::read_with_members)
}

fn read_until_undisturbed(
    conn: &mut Conn,
    stop: &Stop,
    read: fn(&mut Conn) -> Result<Vec<Record>>,
) -> Result<Vec<Record>> {
    let mut last_outcome = Ok(Vec::new());
    session::wait_until(stop, PATIENCE, || {
        conn.execute("begin isolation level repeatable read read only")?;
        last_outcome = read(conn);
        conn.execute("rollback")?;
        Ok(!was_disturbed(&last_outcome))
    })?;
    last_outcome
}

/// Whether a read of the catalog has failed in a way that another try may cure.
fn was_disturbed<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| {
        error.code() == Some(LOCK_NOT_AVAILABLE) || error.kind() == ErrorKind::Transient
    })
}

/// Makes a slot. The row holds the slot's name, its position and the name of its snapshot.
fn create_slot(exporter: &mut Conn, slot: Option<&Slot>) -> Result<Row> {
    const PLUGIN: &str = "LOGICAL pgoutput EXPORT_SNAPSHOT";
    let definition = match slot {
        Some(slot) if exporter.version() >= 17 => format!(
            "{} LOGICAL pgoutput (SNAPSHOT 'export', TWO_PHASE, FAILOVER)",
            ident(&slot.name)
        ),
        Some(slot) if exporter.version() >= 15 => {
            format!("{} {PLUGIN} TWO_PHASE", ident(&slot.name))
        }
        Some(slot) => format!("{} {PLUGIN}", ident(&slot.name)),
        None => {
            let name = Slot::temporary(exporter).name;
            format!("{} TEMPORARY {PLUGIN}", ident(&name))
        }
    };
    let rows = exporter
        .simple(&format!("CREATE_REPLICATION_SLOT {definition}"))
        .map_err(|error| error.context("cannot make a replication slot"))?;
    rows.into_iter()
        .next()
        .ok_or_else(|| Error::failed("the source exported no snapshot"))
}

/// Starts a transaction under an exported snapshot.
fn begin_under(conn: &mut Conn, snapshot_name: &str) -> Result<()> {
    let name = literal(snapshot_name);
    conn.execute(&format!(
        "begin isolation level repeatable read read only; set transaction snapshot {name}"
    ))
}

/// A table under the names that it has at present. They are quoted.
pub struct LockedTable {
    pub oid: u32,
    pub name: String,
    /// Its stored columns.
    pub columns: Vec<String>,
}

impl LockedTable {
    /// The query for its rows.
    pub fn query(&self) -> String {
        format!("select {} from only {}", self.columns.join(", "), self.name)
    }
}

/// Locks a table, in a transaction under a snapshot. Returns `None` if its rows are no longer the
/// snapshot's.
pub fn lock_for_reading(conn: &mut Conn, table: &Table) -> Result<Option<LockedTable>> {
    let oid = table.oid.to_string();
    let row = conn.query_one("select $1::oid::regclass", &[&oid])?;
    let name = row.text(0)?;
    // The server prints the bare OID of a table that has been dropped.
    if name == oid {
        return Ok(None);
    }
    let needed_path = match reading::lock(conn, &format!("only {name}")) {
        Ok(needed_path) => needed_path,
        Err(error) if matches!(error.code(), Some(UNDEFINED_TABLE | INVALID_SCHEMA_NAME)) => {
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    // pg_class is read under the snapshot, while the functions see the present.
    let has_same_file = "
        select from pg_class
        where oid = $1::oid and oid = to_regclass($2) and relfilenode = pg_relation_filenode(oid)";
    if conn.query(has_same_file, &[&oid, name])?.is_empty() {
        return Ok(None);
    }
    let Some(columns) = present_column_names(conn, table)? else {
        return Ok(None);
    };
    if needed_path == NeededPath::Users {
        let users_path = install::users_path(conn)?;
        reading::use_path(conn, &users_path)?;
    }
    Ok(Some(LockedTable {
        oid: table.oid,
        name: name.to_owned(),
        columns,
    }))
}

/// The present names of the table's stored columns, quoted. Returns `None` if one has been dropped.
fn present_column_names(conn: &mut Conn, table: &Table) -> Result<Option<Vec<String>>> {
    /// PostgreSQL gives a dropped column a name that starts like this.
    const DROPPED_PREFIX: &str = "........pg.dropped.";
    // Both functions see the present catalog. The second returns null for a dropped column.
    let sql = "
        select
          (pg_identify_object_as_address('pg_class'::regclass, $1::oid, attnum)).object_names[3],
          has_column_privilege($1::oid, attnum, 'select') is null
        from unnest($2::int2[]) with ordinality as u(attnum, place)
        order by place";
    let attnums = array::of_numbers(table.stored_columns().map(|column| column.attnum));
    let mut names = Vec::new();
    for row in conn.query(sql, &[&table.oid.to_string(), &attnums])? {
        let Some(name) = row.opt(0) else {
            return Ok(None);
        };
        if name.starts_with(DROPPED_PREFIX) || row.bool(1)? {
            return Ok(None);
        }
        names.push(ident(name));
    }
    Ok(Some(names))
}
