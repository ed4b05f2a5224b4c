//! Connections, with the settings that make both ends read and write values alike, and the lock
//! that lets only one process run a replication.

use std::time::{Duration, Instant};

use txferry_core::error::BUSY;
use txferry_core::{Error, Result, Stop};
use txferry_pgwire::{Conn, ConnInfo, Options};

use super::pooler;

/// The settings of every session, whatever the defaults of the server, the database or the role.
const COMMON_SETTINGS: &[(&str, &str)] = &[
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
    // Lets txferry's own schema changes through the write fence.
    ("txferry.session", "on"),
    // These make the server release the locks and the slot of a txferry that has died.
    ("tcp_keepalives_idle", "10"),
    ("tcp_keepalives_interval", "5"),
    ("tcp_keepalives_count", "3"),
];

/// With these, every name that the server prints is qualified, and no user's function can stand in
/// for a built-in one.
const NEUTRAL_SETTINGS: &[(&str, &str)] =
    &[("search_path", "pg_catalog, pg_temp"), ("TimeZone", "UTC")];

const OLDEST_VERSION: u32 = 14;

/// How long to wait for the lock or the slot of another txferry, which may have just died.
pub const TAKEOVER_PATIENCE: Duration = Duration::from_secs(15);

/// One of the two servers of a replication. The numbers are part of the advisory locks' keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Source = 1,
    Target = 2,
}

impl End {
    pub const BOTH: [End; 2] = [End::Source, End::Target];

    pub fn other(self) -> End {
        match self {
            End::Source => End::Target,
            End::Target => End::Source,
        }
    }

    /// The first half of the key of the replication's advisory lock at this end.
    fn lock_class(self) -> String {
        (u32::from_be_bytes(*b"txf\0") + self as u32).to_string()
    }
}

/// Opens an ordinary session on the source.
pub fn source(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    open(info, stop, SessionKind::Ordinary).map_err(|error| error.context("source"))
}

/// Opens a session with a walsender on the source.
pub fn replication(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    open(info, stop, SessionKind::Replication).map_err(|error| error.context("source"))
}

/// Opens an ordinary session on the target.
pub fn target(info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    open(info, stop, SessionKind::Ordinary).map_err(|error| error.context("target"))
}

/// Opens an ordinary session at either end.
pub fn connect(end: End, info: &ConnInfo, stop: &Stop) -> Result<Conn> {
    match end {
        End::Source => source(info, stop),
        End::Target => target(info, stop),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionKind {
    Ordinary,
    Replication,
}

fn open(info: &ConnInfo, stop: &Stop, kind: SessionKind) -> Result<Conn> {
    let options = Options {
        replication: kind == SessionKind::Replication,
        settings: Vec::new(),
        stop: stop.clone(),
    };
    let mut conn = Conn::connect(info, &options).map_err(pooler::explain_refusal)?;
    pooler::expect_no_console(&conn)?;
    if conn.version() < OLDEST_VERSION {
        let message = format!("PostgreSQL {} is too old", conn.version());
        let help = format!("txferry works with version {OLDEST_VERSION} and later");
        return Err(Error::failed(message).with_help(help));
    }
    let mut settings = [COMMON_SETTINGS, NEUTRAL_SETTINGS].concat();
    if kind == SessionKind::Replication {
        settings.push(("wal_sender_timeout", "10min"));
    }
    settings.push(("client_encoding", client_encoding(&conn)));
    if conn.version() >= 17 {
        settings.push(("transaction_timeout", "0"));
    }
    if !conn.configure_if_direct(&settings)? {
        if kind == SessionKind::Ordinary {
            pooler::expect_session_mode(&mut conn, info, &options)?;
        }
        conn.configure(&settings)?;
    }
    Ok(conn)
}

/// Takes the users' schemas off the `search_path` of a session that has loaded.
pub fn use_neutral_path(conn: &mut Conn) -> Result<()> {
    conn.execute("set search_path = pg_catalog, pg_temp")
}

/// A SQL_ASCII database holds any bytes, and would refuse to send or take those that are not valid
/// in the client's encoding. So only there is the client's encoding not UTF8.
fn client_encoding(conn: &Conn) -> &'static str {
    match conn.parameter("server_encoding") {
        Some("SQL_ASCII") => "SQL_ASCII",
        _ => "UTF8",
    }
}

/// The `TimeZone` that the server gives a new session.
pub fn default_time_zone(conn: &mut Conn) -> Result<String> {
    let sql = "select reset_val from pg_settings where name = 'TimeZone'";
    Ok(conn.query_one(sql, &[])?.text(0)?.to_owned())
}

/// What a database is known by, whatever its address: its cluster's identifier and its OID.
pub fn identity(conn: &mut Conn) -> Result<String> {
    let sql = "
        select system_identifier || '/' || d.oid
        from pg_catalog.pg_control_system(), pg_catalog.pg_database d
        where datname = pg_catalog.current_database()";
    Ok(conn.query_one(sql, &[])?.text(0)?.to_owned())
}

/// The part of an [`identity`] that all databases of a server share.
pub fn server_of(identity: &str) -> &str {
    identity.split('/').next().unwrap_or_default()
}

/// Whether some session holds the replication's lock at this end.
pub fn is_locked(conn: &mut Conn, end: End, name: &str) -> Result<bool> {
    let sql = "
        select from pg_locks join pg_database d on d.oid = database
        where datname = current_database() and locktype = 'advisory'
          and classid = $1::oid and objid = hashtext($2)::oid and objsubid = 2";
    Ok(!conn.query(sql, &[&end.lock_class(), name])?.is_empty())
}

/// Takes the replication's lock at one end, for as long as this session lasts.
pub fn lock(conn: &mut Conn, end: End, name: &str, stop: &Stop) -> Result<()> {
    end_with_client(conn);
    let sql = "select pg_try_advisory_lock($1::int, hashtext($2))";
    let try_lock = || conn.query_one(sql, &[&end.lock_class(), name])?.bool(0);
    if wait_until(stop, TAKEOVER_PATIENCE, try_lock)? {
        return Ok(());
    }
    let message = format!("another txferry is running the replication {name:?}");
    Err(Error::failed(message)
        .with_code(BUSY)
        .with_note("nothing was changed")
        .with_help("stop it first, or give this replication another --name"))
}

/// Makes the server end this session soon after txferry has died, even within a long statement.
pub fn end_with_client(conn: &mut Conn) {
    // Some operating systems cannot do this. There the statement runs to its end.
    let _ = conn.execute("set client_connection_check_interval = '1s'");
}

/// Polls until `holds` returns true, or `patience` has passed. Returns whether it did hold.
pub fn wait_until(
    stop: &Stop,
    patience: Duration,
    mut holds: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
    const LONGEST_PAUSE: Duration = Duration::from_millis(200);
    let started = Instant::now();
    while !holds()? {
        let waited = started.elapsed();
        if waited > patience {
            return Ok(false);
        }
        stop.sleep((waited / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))?;
    }
    Ok(true)
}
