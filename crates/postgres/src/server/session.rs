//! Connections, with the settings that make both ends read and write values alike.

use std::time::{Duration, Instant};

use txferry_core::error::BUSY;
use txferry_core::{Error, Result, Stop};
use txferry_pgwire::{Conn, ConnInfo, Options};

const COMMON: &[(&str, &str)] = &[
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("transform_null_equals", "off"),
    ("quote_all_identifiers", "off"),
    ("standard_conforming_strings", "on"),
    ("client_min_messages", "error"),
    ("row_security", "off"),
    ("jit", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    // Lets txferry's own schema changes through a cutover's block.
    ("txferry.session", "on"),
    // So that the server lets go of a dead runner's locks and slot.
    ("tcp_keepalives_idle", "10"),
    ("tcp_keepalives_interval", "5"),
    ("tcp_keepalives_count", "3"),
];

/// With these, every name that the server prints is qualified, and no user's function can stand in
/// for a built-in one.
const NEUTRAL: &[(&str, &str)] = &[("search_path", "pg_catalog, pg_temp"), ("TimeZone", "UTC")];

/// How long a newcomer waits for the lock or the slot of a runner that may have just died.
pub const HANDOVER: Duration = Duration::from_secs(15);

pub fn source(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    open(info, stop, false, NEUTRAL).map_err(|error| error.context("source"))
}

pub fn replication(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    let settings = [NEUTRAL, &[("wal_sender_timeout", "10min")]].concat();
    open(info, stop, true, &settings).map_err(|error| error.context("source"))
}

pub fn target(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    open(info, stop, false, NEUTRAL).map_err(|error| error.context("target"))
}

/// The `TimeZone` that the server gives a new session.
pub fn default_time_zone(conn: &mut Conn) -> Result<String> {
    Ok(conn
        .query_one(
            "select reset_val from pg_settings where name = 'TimeZone'",
            &[],
        )?
        .text(0)?
        .to_owned())
}

fn open(info: &ConnInfo, stop: &Stop, replication: bool, more: &[(&str, &str)]) -> Result<Conn> {
    const OLDEST_VERSION: u32 = 14;
    let mut conn = Conn::connect(
        info,
        &Options {
            replication,
            settings: Vec::new(),
            stop: stop.clone(),
        },
    )?;
    if conn.version() < OLDEST_VERSION {
        return Err(
            Error::failed(format!("PostgreSQL {} is too old", conn.version())).with_help(format!(
                "txferry works with version {OLDEST_VERSION} and later"
            )),
        );
    }
    let mut settings = [COMMON, more].concat();
    // A SQL_ASCII database holds any bytes, and refuses to send or take those that are not in the
    // client's encoding.
    let holds_any_bytes = conn.parameter("server_encoding") == Some("SQL_ASCII");
    settings.push((
        "client_encoding",
        if holds_any_bytes { "SQL_ASCII" } else { "UTF8" },
    ));
    if conn.version() >= 17 {
        settings.push(("transaction_timeout", "0"));
    }
    conn.configure(&settings)?;
    Ok(conn)
}

#[derive(Clone, Copy)]
pub enum End {
    Source = 1,
    Target = 2,
}

impl End {
    fn lock_class(self) -> String {
        (u32::from_be_bytes(*b"txf\0") + self as u32).to_string()
    }
}

/// Whether a runner holds the replication at this end.
pub fn is_locked(conn: &mut Conn, end: End, name: &str) -> Result<bool> {
    let sql = "select from pg_locks join pg_database d on d.oid = database where datname = current_database()
               and locktype = 'advisory' and classid = $1::oid and objid = hashtext($2)::oid and objsubid = 2";
    Ok(!conn.query(sql, &[&end.lock_class(), name])?.is_empty())
}

/// Makes this session the only runner of a replication, at one of its ends.
pub fn lock(conn: &mut Conn, end: End, name: &str, stop: &Stop) -> Result<()> {
    end_with_client(conn);
    let sql = "select pg_try_advisory_lock($1::int, hashtext($2))";
    if wait_until(stop, HANDOVER, || {
        conn.query_one(sql, &[&end.lock_class(), name])?.bool(0)
    })? {
        return Ok(());
    }
    Err(Error::failed(format!(
        "another txferry is running the replication {name:?}"
    ))
    .with_code(BUSY)
    .with_note("nothing was changed")
    .with_help("stop it first, or give this replication another --name"))
}

/// Without this, a dead runner's statement would run to its end. Some systems lack it, and then
/// that is all.
pub fn end_with_client(conn: &mut Conn) {
    drop(conn.execute("set client_connection_check_interval = '1s'"));
}

/// Polls until `holds` does, or `patience` has passed.
pub fn wait_until(
    stop: &Stop,
    patience: Duration,
    mut holds: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let started = Instant::now();
    while !holds()? {
        if started.elapsed() > patience {
            return Ok(false);
        }
        stop.sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        )?;
    }
    Ok(true)
}

/// What a database is known by, whatever the address: its cluster's identifier and its OID.
pub fn identity(conn: &mut Conn) -> Result<String> {
    let sql = "select system_identifier || '/' || d.oid from pg_catalog.pg_control_system(), pg_catalog.pg_database d
               where datname = pg_catalog.current_database()";
    Ok(conn.query_one(sql, &[])?.text(0)?.to_owned())
}
