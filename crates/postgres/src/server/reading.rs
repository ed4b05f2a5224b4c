//! Reading a user's table.
//!
//! The planner looks into the functions of a table's indexes and statistics even for a plain scan,
//! and fails if one of them names something without its schema. Only such a table is read under the
//! `search_path` of the source's users. The planner may also run those functions, so on the target
//! such a table is read through the [sandbox](crate::apply::sandbox).

use txferry_core::{Error, Result};
use txferry_pgwire::sqlstate::{UNDEFINED_FUNCTION, UNDEFINED_OBJECT, UNDEFINED_TABLE};
use txferry_pgwire::{Conn, Row, literal};

use crate::apply::sandbox::{self, Access, Runner, Scanned};

/// The `search_path` under which a query on a table can be planned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NeededPath {
    /// The session's own, which holds no schema of a user.
    Neutral,
    /// That of the source's users. The caller has to set it with [`use_path`].
    Users,
}

/// Locks a table for reading in the caller's transaction. `from` is what follows FROM in a query.
///
/// Unlike LOCK TABLE, this locks no more than `from` names, and needs only the right to read.
pub fn lock(conn: &mut Conn, from: &str) -> Result<NeededPath> {
    let probe = format!("select from {from} limit 0");
    match conn.execute(&format!("savepoint probe; {probe}; release probe")) {
        Ok(()) => Ok(NeededPath::Neutral),
        Err(error) if is_unknown_name(&error) => {
            // A statement that is prepared takes its locks, and is not planned.
            conn.execute(&format!(
                "rollback to probe; prepare probe as {probe}; deallocate probe"
            ))?;
            Ok(NeededPath::Users)
        }
        Err(error) => Err(error),
    }
}

/// Readies a table on the target for reading in the caller's transaction, and sets the
/// `search_path` that it needs. With a runner, that transaction must be one that may write.
pub fn open(
    conn: &mut Conn,
    table: Scanned,
    runner: Option<Runner>,
    users_path: &str,
) -> Result<Access> {
    if runner.is_some() {
        sandbox::enlist(conn, users_path)?;
        // The users' ordinary event triggers then pass over the making of the sandbox.
        conn.execute(
            "select set_config('session_replication_role', 'replica', true)
             where current_setting('is_superuser')::bool",
        )?;
    }
    let access = Access::new(conn, table, runner)?;
    choose_path(conn, &access, users_path)?;
    Ok(access)
}

/// Locks a table for reading, and sets the `search_path` that its queries need.
pub fn choose_path(conn: &mut Conn, access: &Access, users_path: &str) -> Result<()> {
    if !access.is_confined() {
        if lock(conn, &access.scanned)? == NeededPath::Users {
            use_path(conn, users_path)?;
        }
        return Ok(());
    }
    let probe = access.query(&format!("select from {} limit 0", access.scanned));
    let neutral = "set local txferry.users_path = 'pg_catalog, pg_temp'";
    match conn.execute(&format!(
        "savepoint probe; {neutral}; {probe}; release probe"
    )) {
        Err(error) if is_unknown_name(&error) => {
            conn.execute(&format!("rollback to probe; {probe}"))?;
            use_path(conn, users_path)
        }
        outcome => outcome,
    }
}

/// Runs a query on a table of the target, in a transaction of its own. `query` is given what
/// follows FROM.
pub fn query(
    conn: &mut Conn,
    table: Scanned,
    users_path: &str,
    query: impl FnOnce(&str) -> String,
) -> Result<Vec<Row>> {
    let runner = Access::reader(conn, table)?;
    conn.execute("begin")?;
    let rows = open(conn, table, runner, users_path)
        .and_then(|access| conn.simple(&access.query(&query(&access.scanned))));
    let ended = conn.execute("rollback");
    rows.and_then(|rows| ended.map(|()| rows))
}

fn is_unknown_name(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(UNDEFINED_FUNCTION | UNDEFINED_TABLE | UNDEFINED_OBJECT)
    )
}

/// Sets the users' `search_path` for the rest of the transaction.
///
/// A user's function could then be chosen over a built-in one, so queries must give the schema of
/// each function and operator whose argument types are no exact match.
pub fn use_path(conn: &mut Conn, users_path: &str) -> Result<()> {
    let path = if users_path.is_empty() {
        "pg_catalog".to_owned()
    } else {
        format!("pg_catalog, {users_path}")
    };
    conn.execute(&format!(
        "select pg_catalog.set_config('search_path', {}, true)",
        literal(&path)
    ))
}
