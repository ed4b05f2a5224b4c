//! Ways to query a database safely, whatever the settings of the connection's session.

use txferry_core::{ErrorKind, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::{INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE};

/// The settings of every transaction here. The lock timeout is below the server's default
/// `deadlock_timeout`, so that in a deadlock txferry fails before the application does.
pub(super) const SAFE_SETTINGS: &str = "\
    set local search_path = pg_catalog, pg_temp; \
    set local lock_timeout = '500ms'; \
    set local jit = off; \
    set local row_security = on; \
    set local standard_conforming_strings = on; \
    set local max_parallel_workers_per_gather = 0; \
    set local client_min_messages = error";

/// Runs `work` under the safe settings, and then undoes all of it, its settings and locks too. It
/// runs in the caller's transaction if there is one.
pub(super) fn read_only<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    let (begin, end) = if conn.in_transaction() {
        (
            "savepoint txferry_look",
            "rollback to txferry_look; release txferry_look",
        )
    } else {
        (
            "begin isolation level repeatable read read only",
            "rollback",
        )
    };
    let outcome = conn
        .execute(&format!("{begin}; {SAFE_SETTINGS}"))
        .and_then(|()| work(conn));
    let ended = conn.execute(end);
    let value = outcome.map_err(|error| match error.code() {
        Some(LOCK_NOT_AVAILABLE) => error
            .context("the schema is being changed")
            .with_kind(ErrorKind::Transient),
        _ => error,
    })?;
    ended?;
    Ok(value)
}

/// What came of [`attempt`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attempt {
    Done,
    /// The role may not run the statement. The transaction goes on without it.
    Denied,
}

/// Runs a statement if the role may. Managed servers grant rights that no catalog shows, so trying
/// is the only way to know.
pub(super) fn attempt(conn: &mut Conn, sql: &str) -> Result<Attempt> {
    match conn.execute(&format!("savepoint attempt; {sql}; release attempt")) {
        Ok(()) => Ok(Attempt::Done),
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
            conn.execute("rollback to attempt")?;
            Ok(Attempt::Denied)
        }
        Err(error) => Err(error),
    }
}

/// Whether an SQL condition is true, rather than false or null.
pub(super) fn holds(conn: &mut Conn, condition: &str) -> Result<bool> {
    conn.query_one(&format!("select coalesce({condition}, false)"), &[])?
        .bool(0)
}
