//! All that touches the source: reading its catalogs, and what txferry installs there.
//!
//! No statement here waits long for a lock, and none waits for one on a user's table while it holds
//! another.

mod inspect;
mod omissions;
mod quiet;
mod read;
mod template;
mod triggers;
mod uninstall;
mod upkeep;

use txferry_core::{ErrorKind, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::{INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE};

pub use inspect::{Problem, inspect, some_of};
pub use omissions::{Omission, omissions};
pub use quiet::{quiet_transaction, without_event_triggers};
pub use read::{fingerprint, read, read_with_members, users_path};
pub use triggers::{Installed, install, replications, resend};
pub use uninstall::uninstall;
pub use upkeep::{check, is_sound, maintain};

/// The encoding in which a database's text is compared and sent: UTF-8, unless it holds bytes of no
/// known encoding.
pub const PORTABLE_ENCODING: &str =
    "CASE pg_catalog.getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END";

/// A query for the number of a view's rows and a sum over them, the same in any encoding.
pub(crate) fn digest_of(view: &str) -> String {
    let hash = format!(
        "pg_catalog.sha256(pg_catalog.convert_to(pg_catalog.format('%s', ROW(v.*)), {PORTABLE_ENCODING}))"
    );
    let number = format!(
        "('x' || pg_catalog.left(pg_catalog.encode({hash}, 'hex'), 15))::pg_catalog.bit(60)::pg_catalog.int8"
    );
    format!(
        "SELECT pg_catalog.count(*) || ':' || coalesce(pg_catalog.sum({number}), 0) FROM {view} v"
    )
}

/// Below the server's default `deadlock_timeout`, so that txferry gives way before the application
/// is made to.
const PINNED: &str = "set local search_path = pg_catalog, pg_temp; set local lock_timeout = '500ms'; \
    set local jit = off; set local row_security = on; set local standard_conforming_strings = on; \
    set local max_parallel_workers_per_gather = 0; set local client_min_messages = error";

/// Runs `work` with safe settings and undoes all of it, settings and locks too, in the caller's
/// transaction if any.
fn looking<T>(conn: &mut Conn, work: impl FnOnce(&mut Conn) -> Result<T>) -> Result<T> {
    let (begin, end) = match conn.in_transaction() {
        true => (
            "savepoint txferry_look",
            "rollback to txferry_look; release txferry_look",
        ),
        false => (
            "begin isolation level repeatable read read only",
            "rollback",
        ),
    };
    let result = conn
        .execute(&format!("{begin}; {PINNED}"))
        .and_then(|()| work(conn));
    let ended = conn.execute(end);
    let value = result.map_err(|error| match error.code() {
        Some(LOCK_NOT_AVAILABLE) => error
            .context("the schema is being changed")
            .with_kind(ErrorKind::Transient),
        _ => error,
    })?;
    ended.map(|()| value)
}

/// Whether the role may run the statement. Managed servers grant rights that no flag shows, so it
/// is tried.
fn attempt(conn: &mut Conn, sql: &str) -> Result<bool> {
    match conn.execute(&format!("savepoint attempt; {sql}; release attempt")) {
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => {
            conn.execute("rollback to attempt").map(|()| false)
        }
        result => result.map(|()| true),
    }
}
