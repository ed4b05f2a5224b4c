//! One end as it was at one moment.

use parking_lot::Mutex;
use txferry_core::{Error, Result, Stop};
use txferry_pgwire::{Conn, ConnInfo, literal, sqlstate};

use super::relation::{ComparedRelation, LARGE_OBJECTS};
use crate::apply::sandbox::Access;
use crate::server::reading;
use crate::server::session::{self, End};

/// The code of the error for a relation whose rows are no longer those of a snapshot.
const REWRITTEN: &str = "moved";

/// What it takes to read the user's tables at one end.
#[derive(Clone, Copy)]
pub struct ComparedDatabase<'a> {
    pub end: End,
    pub info: &'a ConnInfo,
    /// The `search_path` of the source's users.
    pub users_path: &'a str,
}

/// A snapshot that many sessions can read under. It holds no lock between reads, so it holds up no
/// schema change.
pub struct SharedSnapshot<'a> {
    database: ComparedDatabase<'a>,
    /// What SET TRANSACTION SNAPSHOT takes.
    name: String,
    /// The snapshot lasts as long as this connection's transaction. The mutex is only there so that
    /// threads can share the rest.
    exporter: Mutex<Conn>,
}

impl<'a> SharedSnapshot<'a> {
    pub fn take(database: ComparedDatabase<'a>, stop: &Stop) -> Result<Self> {
        let mut exporter = session::connect(database.end, database.info, stop)?;
        exporter.execute("begin isolation level repeatable read read only")?;
        let exported = exporter.query_one("select pg_export_snapshot()", &[])?;
        Ok(Self {
            database,
            name: exported.text(0)?.to_owned(),
            exporter: Mutex::new(exporter),
        })
    }

    /// Runs `read` under the snapshot, and releases the locks that it has taken.
    ///
    /// It may take many, so it waits for none long enough to make another session the victim of a
    /// deadlock.
    pub fn read_catalog<T>(&mut self, read: impl FnOnce(&mut Conn) -> Result<T>) -> Result<T> {
        let conn = self.exporter.get_mut();
        conn.execute("savepoint reading; set local lock_timeout = '100ms'")?;
        let value = read(conn)?;
        conn.execute("rollback to reading")?;
        Ok(value)
    }

    /// Opens a session for [`Self::begin_reading`].
    pub fn connect(&self, stop: &Stop) -> Result<Conn> {
        session::connect(self.database.end, self.database.info, stop)
    }

    /// Starts a transaction under this snapshot, in which the relation is locked and ready to read.
    pub fn begin_reading(&self, conn: &mut Conn, relation: &ComparedRelation) -> Result<Access> {
        let table = relation.scanned();
        // What is read through a substitute is the target's own table, or an extension's.
        let may_need_sandbox = self.database.end == End::Target && relation.substitutes.is_none();
        let runner = match table.filter(|_| may_need_sandbox) {
            Some(table) => Access::reader(conn, table)?,
            None => None,
        };
        // The transaction makes the sandbox, and is rolled back.
        let mode = if runner.is_some() { "write" } else { "only" };
        conn.execute(&format!(
            "begin isolation level repeatable read read {mode};
             set transaction snapshot {};
             set local lock_timeout = '2s'",
            literal(&self.name)
        ))?;
        let Some(table) = table else {
            return Ok(Access::direct(LARGE_OBJECTS.to_owned(), String::new()));
        };
        let access = reading::open(conn, table, runner, self.database.users_path)?;
        check_not_rewritten(conn, relation)?;
        Ok(access)
    }
}

/// Fails if the relation has been truncated or rewritten since the transaction's snapshot. It would
/// then read as empty.
fn check_not_rewritten(conn: &mut Conn, relation: &ComparedRelation) -> Result<()> {
    let Some(name) = &relation.sql_name else {
        return Ok(());
    };
    // The users' schemas may be on the path by now, so each operator's types match exactly.
    let oid = format!("to_regclass({}::text)::oid", literal(name));
    let tables = if relation.is_routed {
        format!(
            "select relid::oid from pg_catalog.pg_partition_tree({oid}) where isleaf
             union select oid from pg_class where oid = {oid} and relkind = 'r'"
        )
    } else {
        format!("select {oid}")
    };
    // pg_class is read under the snapshot, while the functions see the present.
    let rows = conn.simple(&format!(
        "select bool_or(relfilenode is distinct from pg_catalog.pg_relation_filenode(id) or oid is null)
         from ({tables}) as tables (id) left join pg_class on oid = id"
    ))?;
    if rows.iter().any(|row| row.opt(0) == Some("t")) {
        return Err(Error::failed("it was rewritten meanwhile").with_code(REWRITTEN));
    }
    Ok(())
}

/// Whether a schema change may have caused an error, so that new snapshots may cure it.
pub fn is_from_schema_change(error: &Error) -> bool {
    const CODES: [&str; 8] = [
        REWRITTEN,
        sqlstate::LOCK_NOT_AVAILABLE,
        sqlstate::UNDEFINED_TABLE,
        sqlstate::INVALID_SCHEMA_NAME,
        sqlstate::UNDEFINED_COLUMN,
        sqlstate::UNDEFINED_OBJECT,
        // A materialized view has been emptied.
        sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
        // An object was dropped while a query described it.
        sqlstate::INTERNAL_ERROR,
    ];
    error.code().is_some_and(|code| CODES.contains(&code))
}
