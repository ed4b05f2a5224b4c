//! Reading a user's table.
//!
//! The planner looks into the functions of a table's indexes and statistics even for a plain scan,
//! and fails if one of them names something without its schema. Only such a table is read under the
//! `search_path` of the source's users.

use txferry_core::Result;
use txferry_pgwire::{Conn, literal};

const NOT_FOUND: [&str; 3] = ["42883", "42P01", "42704"];

/// Locks a table for reading in the caller's transaction. Returns whether a query on it needs
/// [`use_path`] first.
///
/// Unlike LOCK TABLE, this goes no further than `from` says, and needs no more than the right to
/// read.
pub fn lock(conn: &mut Conn, from: &str) -> Result<bool> {
    let probe = format!("select from {from} limit 0");
    match conn.execute(&format!("savepoint probe; {probe}; release probe")) {
        Err(error) if error.code().is_some_and(|code| NOT_FOUND.contains(&code)) => {
            // A statement that is prepared takes its locks, and is not planned.
            conn.execute(&format!(
                "rollback to probe; prepare probe as {probe}; deallocate probe"
            ))?;
            Ok(true)
        }
        outcome => outcome.map(|()| false),
    }
}

/// For the rest of the transaction. Queries must then qualify each function and operator that is no
/// exact match.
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
