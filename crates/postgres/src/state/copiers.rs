//! The target's sessions that copy rows, build indexes, or load a lane of a batch.
//!
//! Such a session can outlive its txferry, and commit when the next one has already looked at the
//! table. So each holds a shared lock, by which it is found and ended.

use txferry_core::{Error, Result, Stop};
use txferry_pgwire::Conn;

use crate::server::session::{self, TAKEOVER_PATIENCE};

/// The first half of the lock's key.
const LOCK_CLASS: u32 = u32::from_be_bytes(*b"txfy");

fn holders() -> String {
    format!(
        "select pid from pg_catalog.pg_locks
           join pg_catalog.pg_database d on d.oid = database
         where datname = pg_catalog.current_database() and locktype = 'advisory'
           and classid = {LOCK_CLASS} and objid = pg_catalog.hashtext($1)::pg_catalog.oid
           and objsubid = 2"
    )
}

pub fn enlist(conn: &mut Conn, name: &str) -> Result<()> {
    session::end_with_client(conn);
    let sql =
        format!("select pg_catalog.pg_advisory_lock_shared({LOCK_CLASS}, pg_catalog.hashtext($1))");
    conn.query(&sql, &[name])?;
    Ok(())
}

/// Ends those that are left of an earlier copy, and waits until they have gone.
pub fn evict(conn: &mut Conn, name: &str, stop: &Stop) -> Result<()> {
    let sql = format!(
        "select pg_catalog.pg_terminate_backend(pid) from ({}) as copiers",
        holders()
    );
    let are_gone = || Ok(conn.query(&sql, &[name])?.is_empty());
    if session::wait_until(stop, TAKEOVER_PATIENCE, are_gone)? {
        return Ok(());
    }
    Err(Error::transient(
        "a session of an earlier copy does not end on the target",
    ))
}

/// Whether the server process `pid` is waiting for one of them.
pub fn are_blocking(conn: &mut Conn, name: &str, pid: i32) -> Result<bool> {
    let sql = format!(
        "{} and pid = any (pg_catalog.pg_blocking_pids($2::pg_catalog.int4))",
        holders()
    );
    Ok(!conn.query(&sql, &[name, &pid.to_string()])?.is_empty())
}
