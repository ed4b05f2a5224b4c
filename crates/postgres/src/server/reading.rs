//! Reading a user's table.
//!
//! The planner looks into the functions of a table's indexes and statistics even for a plain scan,
//! and fails if one of them names something without its schema. Only such a table is read under the
//! `search_path` of the source's users.

use txferry_core::{Error, Result};
use txferry_pgwire::sqlstate::{UNDEFINED_FUNCTION, UNDEFINED_OBJECT, UNDEFINED_TABLE};
use txferry_pgwire::{Conn, literal};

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
