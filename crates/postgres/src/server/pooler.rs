//! Tells a connection pooler from a server, before any setting or lock is left in its pool.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use txferry_core::{Error, ErrorKind, Result};
use txferry_pgwire::{Conn, ConnInfo, Options};

const HELP: &str = "give txferry the server's own host and port; only the application goes \
                    through the pooler";

/// The addresses that have been found to keep sessions apart, so that each is tried once.
static IN_SESSION_MODE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Names the pooler behind a failure to connect, if the words are a pooler's.
pub fn explain_refusal(error: Error) -> Error {
    if !error.to_string().contains("unsupported startup parameter") {
        return error;
    }
    error
        .context("this is a connection pooler such as PgBouncer, and not the server")
        .with_kind(ErrorKind::Failed)
        .with_help(HELP)
}

pub fn expect_no_console(conn: &Conn) -> Result<()> {
    let version = conn.parameter("server_version").unwrap_or_default();
    if !version.contains("bouncer") {
        return Ok(());
    }
    Err(Error::failed("this is the console of the connection pooler PgBouncer").with_help(HELP))
}

/// Refuses a proxy that does not give each client a server process of its own.
///
/// An idle pool may serve one client from the same process every time. So a second client takes
/// turns with the first, in an order that neither a stack nor a queue of processes can keep apart.
pub fn expect_session_mode(conn: &mut Conn, info: &ConnInfo, options: &Options) -> Result<()> {
    if IN_SESSION_MODE.lock().contains(&info.to_string()) {
        return Ok(());
    }
    let mut other = Conn::connect(info, options)?;
    let clients = [conn, &mut other];
    let mut processes = [BTreeSet::new(), BTreeSet::new()];
    for turn in [0, 0, 1, 0, 1, 1] {
        for row in clients[turn].simple("select pg_catalog.pg_backend_pid()")? {
            processes[turn].insert(row.parse::<i32>(0)?);
        }
    }
    let [first, second] = processes;
    if first.len() != 1 || second.len() != 1 || first == second {
        let message = format!(
            "{info} is a connection pooler such as PgBouncer, which shares sessions among its clients"
        );
        return Err(Error::failed(message).with_help(HELP));
    }
    if IN_SESSION_MODE.lock().insert(info.to_string()) {
        tracing::warn!(
            "{info} is a pooler or a proxy in session mode; that works, unless it is paused or \
             pointed at another server"
        );
    }
    Ok(())
}
