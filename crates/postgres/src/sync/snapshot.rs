//! The source as it was at one position: its records, and its tables' rows.
//!
//! A snapshot does not hold back the catalog that statements are planned with. A table may have
//! been renamed since, which is followed; or dropped, truncated or rewritten, and then it would
//! read as empty, which is noticed. No lock is waited for while another is held, so the application
//! never deadlocks with a copy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use txferry_core::{Error, ErrorKind, ObjectId, Position, Result, Stop};
use txferry_pgschema::{Record, Schema, Table, install};
use txferry_pgwire::sqlstate::LOCK_NOT_AVAILABLE;
use txferry_pgwire::{Conn, ConnInfo, Row, ident, literal};

use crate::server::{reading, session};
use crate::state::slot::{self, Slot};

pub struct Snapshot {
    /// The snapshot holds exactly the transactions that committed up to here.
    pub position: Position,
    pub records: Vec<Record>,
    name: String,
    fingerprint: String,
    /// The snapshot lasts while this connection stays idle.
    _exporter: Conn,
}

/// Rows that are copied in one go: a table, or a range of its pages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyRange {
    pub table: ObjectId,
    pub binary: bool,
    /// An estimate.
    pub bytes: u64,
    first_page: u64,
    end_page: Option<u64>,
}

impl CopyRange {
    pub fn whole_as_text(table: ObjectId) -> Self {
        Self {
            table,
            binary: false,
            bytes: 0,
            first_page: 0,
            end_page: None,
        }
    }

    pub fn format(&self) -> &'static str {
        if self.binary { "binary" } else { "text" }
    }
}

impl Snapshot {
    /// Takes a snapshot by making a slot: this one, or else a temporary one.
    pub fn take(
        info: &ConnInfo,
        conn: &mut Conn,
        slot: Option<&Slot>,
        stop: &Stop,
    ) -> Result<Self> {
        let mut taken = None;
        session::wait_until(stop, PATIENCE, || {
            slot.iter().try_for_each(|slot| slot.remove(conn, stop))?;
            taken = Self::try_take(info, conn, slot, stop)?;
            Ok(taken.is_some())
        })?;
        taken.ok_or_else(|| {
            Error::transient("the source's schema kept changing while it was being read")
                .with_help("run again when the migration on the source has ended")
        })
    }

    fn try_take(
        info: &ConnInfo,
        conn: &mut Conn,
        slot: Option<&Slot>,
        stop: &Stop,
    ) -> Result<Option<Self>> {
        let mut exporter = session::replication(info, stop)?;
        let (name, kind, options) = match slot {
            Some(slot) => (
                ident(&slot.name),
                "",
                if exporter.version() >= 15 {
                    "TWO_PHASE"
                } else {
                    ""
                },
            ),
            None => (ident(&Slot::temporary(&exporter).name), "TEMPORARY", ""),
        };
        announce_wait(conn)?;
        let create = format!(
            "CREATE_REPLICATION_SLOT {name} {kind} LOGICAL pgoutput EXPORT_SNAPSHOT {options}"
        );
        let rows = exporter
            .simple(&create)
            .map_err(|error| error.context("cannot make a replication slot"))?;
        let row = rows
            .first()
            .ok_or_else(|| Error::failed("the source exported no snapshot"))?;
        let (position, name) = (slot::position(row, 1)?, row.text(2)?.to_owned());
        let mut snapshot = Self {
            position,
            records: Vec::new(),
            name,
            fingerprint: String::new(),
            _exporter: exporter,
        };

        // The server prints definitions from its present catalog, so they are only right if that
        // has not moved.
        snapshot.enter(conn)?;
        conn.execute("set local lock_timeout = '100ms'")?;
        let before = install::fingerprint(conn);
        let records = install::read(conn);
        conn.execute("rollback")?;
        if before.as_ref().is_err_and(was_blocked) || records.as_ref().is_err_and(was_blocked) {
            return Ok(None);
        }
        snapshot.fingerprint = before?;
        if snapshot.is_outdated(conn)? {
            return Ok(None);
        }
        snapshot.records = records?;
        Ok(Some(snapshot))
    }

    /// Whether the source's schema has changed since the snapshot.
    pub fn is_outdated(&self, conn: &mut Conn) -> Result<bool> {
        Ok(install::fingerprint(conn)? != self.fingerprint)
    }

    fn enter(&self, conn: &mut Conn) -> Result<()> {
        let name = literal(&self.name);
        conn.execute(&format!(
            "begin isolation level repeatable read read only; set transaction snapshot {name}"
        ))
    }

    /// Hands over a part's rows in COPY's format, one message at a time. Returns false, before any
    /// row, if the table's rows are no longer those of the snapshot.
    pub fn copy(
        &self,
        conn: &mut Conn,
        table: &Table,
        part: &CopyRange,
        each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        self.enter(conn)?;
        let select = lock(conn, table)?;
        if let Some(select) = &select {
            let after = format!("ctid >= '({},0)'", part.first_page);
            let range = match part.end_page {
                Some(end) => format!("where {after} and ctid < '({end},0)'"),
                None if part.first_page > 0 => format!("where {after}"),
                None => String::new(),
            };
            conn.copy_out(
                &format!(
                    "copy ({select} {range}) to stdout (format {})",
                    part.format()
                ),
                each,
            )?;
        }
        conn.execute("rollback")?;
        Ok(select.is_some())
    }

    /// The one row of a query on a table, unless the table or the names in the query have changed
    /// since the snapshot.
    pub fn ask(&self, conn: &mut Conn, table: &Table, query: &str) -> Result<Option<Row>> {
        self.enter(conn)?;
        let answer = lock(conn, table)?
            .map(|_| conn.query_one(query, &[]))
            .transpose();
        conn.execute("rollback")?;
        match answer {
            Err(error) if error.kind() == ErrorKind::Failed => Ok(None),
            answer => answer,
        }
    }
}

/// The records as they are now, which is good enough for a check.
pub fn read_present(conn: &mut Conn, stop: &Stop) -> Result<Vec<Record>> {
    read_patiently(conn, stop, install::read)
}

/// As [`read_present`], with every member of every extension.
pub fn read_present_members(conn: &mut Conn, stop: &Stop) -> Result<Vec<Record>> {
    read_patiently(conn, stop, install::read_with_members)
}

fn read_patiently(
    conn: &mut Conn,
    stop: &Stop,
    read: fn(&mut Conn) -> Result<Vec<Record>>,
) -> Result<Vec<Record>> {
    let mut records = Err(Error::stopped());
    session::wait_until(stop, PATIENCE, || {
        conn.execute("begin isolation level repeatable read read only")?;
        records = read(conn);
        conn.execute("rollback")?;
        Ok(!records.as_ref().is_err_and(was_blocked))
    })?;
    records
}

/// How long a schema may keep changing while it is being read.
const PATIENCE: Duration = Duration::from_secs(120);

fn was_blocked(error: &Error) -> bool {
    error.code() == Some(LOCK_NOT_AVAILABLE) || error.kind() == ErrorKind::Transient
}

/// Making a slot waits for every transaction that has written, which can look like a hang.
fn announce_wait(conn: &mut Conn) -> Result<()> {
    let sql = "select format('process %s', pid) from pg_stat_activity
               where backend_xid is not null and xact_start < now() - interval '5s'
               union all select format('prepared transaction %L', gid) from pg_prepared_xacts limit 5";
    for row in conn.query(sql, &[])? {
        tracing::info!(
            "waiting for the source's {} to commit or roll back",
            row.text(0)?
        );
    }
    Ok(())
}

/// Locks a table under its present name, and gives the query for its rows if they are still the
/// snapshot's.
fn lock(conn: &mut Conn, table: &Table) -> Result<Option<String>> {
    const UNDEFINED: [Option<&str>; 2] = [Some("42P01"), Some("3F000")];
    let oid = table.oid.to_string();
    let name = conn
        .query_one("select $1::oid::regclass", &[&oid])?
        .text(0)?
        .to_owned();
    if name == oid {
        return Ok(None);
    }
    let needs_path = match reading::lock(conn, &format!("only {name}")) {
        Err(error) if UNDEFINED.contains(&error.code()) => return Ok(None),
        done => done?,
    };
    // pg_class is read under the snapshot, while the functions see the present.
    let unmoved = "select from pg_class where oid = $1::oid and oid = to_regclass($2)
                   and relfilenode = pg_relation_filenode(oid)";
    if conn.query(unmoved, &[&oid, &name])?.is_empty() {
        return Ok(None);
    }
    let attnums: Vec<_> = table
        .stored_columns()
        .map(|column| column.attnum.to_string())
        .collect();
    let names = "select (pg_identify_object_as_address('pg_class'::regclass, $1::oid, attnum)).object_names[3],
                        has_column_privilege($1::oid, attnum, 'select') is null
                 from unnest($2::int2[]) with ordinality as u(attnum, place) order by place";
    let mut columns = Vec::new();
    for row in conn.query(names, &[&oid, &format!("{{{}}}", attnums.join(","))])? {
        match row
            .opt(0)
            .filter(|name| !name.starts_with("........pg.dropped."))
        {
            Some(name) if !row.bool(1)? => columns.push(ident(name)),
            _ => return Ok(None),
        }
    }
    if needs_path {
        let path = install::users_path(conn)?;
        reading::use_path(conn, &path)?;
    }
    Ok(Some(format!(
        "select {} from only {name}",
        columns.join(", ")
    )))
}

/// The columns that a copy holds.
/// Cuts a schema's logged tables into parts, the largest first.
pub fn parts(conn: &mut Conn, schema: &Schema) -> Result<Vec<CopyRange>> {
    const PART_BYTES: u64 = 128 << 20;
    let tables: Vec<Table> = schema
        .tables()
        .filter_map(|id| schema.table(id))
        .filter(|t| t.logged)
        .collect();
    let oids = tables
        .iter()
        .map(|table| table.oid.to_string())
        .collect::<Vec<_>>()
        .join(",");
    let sizes = |size: &str| {
        format!(
            "select set_config('lock_timeout', '100ms', true);
             select coalesce({size}, 0), page from unnest('{{{oids}}}'::oid[]) with ordinality as u(id, place)
             left join pg_class on oid = id, cast(current_setting('block_size') as int8) as page order by place"
        )
    };
    let rows = match conn.simple(&sizes("pg_relation_size(id)")) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            conn.simple(&sizes("relpages * page"))?
        }
        rows => rows?,
    };
    let mut parts = Vec::new();
    for (table, row) in tables.iter().zip(rows) {
        let (bytes, page_bytes): (u64, u64) = (row.parse(0)?, row.parse(1)?);
        // The target's version of an extension may give its table's columns other types.
        let is_member = schema
            .get(ObjectId(table.oid.into()))
            .is_some_and(Record::is_member);
        let binary = !is_member && table.stored_columns().all(|column| column.binary);
        let count = bytes.div_ceil(PART_BYTES).max(1);
        let pages = (bytes / page_bytes.max(1)).div_ceil(count);
        parts.extend((0..count).map(|index| CopyRange {
            table: ObjectId(table.oid.into()),
            binary,
            bytes: bytes / count,
            first_page: index * pages,
            end_page: (index + 1 < count).then_some((index + 1) * pages),
        }));
    }
    parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
    Ok(parts)
}
