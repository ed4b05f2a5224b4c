//! Changes the source in steps. Each is a short transaction that can be repeated.

use std::time::{Duration, Instant};

use txferry_core::{Error, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::LOCK_NOT_AVAILABLE;

use super::quiet::without_event_triggers;
use super::session::SAFE_SETTINGS;
use super::templates;

/// How long one step keeps asking for its lock.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the application has its locks to itself between two tries.
const PAUSE: Duration = Duration::from_millis(250);
/// The advisory lock under which one process at a time installs or removes. It spells "txferry".
const LOCK_KEY: i64 = 0x74_7866_6572_7279;

/// Runs `work` while no other txferry installs or removes anything in this database.
pub(super) fn exclusively<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    let purpose = "wait for another txferry to finish setting up";
    step(conn, purpose, |conn| {
        conn.execute(&format!("select pg_advisory_lock({LOCK_KEY})"))
    })?;
    let outcome = work(conn);
    let unlocked = conn.execute(&format!("select pg_catalog.pg_advisory_unlock({LOCK_KEY})"));
    let value = outcome?;
    unlocked?;
    Ok(value)
}

/// A [`transaction`] that does not fire the user's event triggers.
pub(super) fn step<T>(
    conn: &mut Conn,
    purpose: &str,
    work: impl Fn(&mut Conn) -> Result<T>,
) -> Result<T> {
    transaction(conn, purpose, |conn| without_event_triggers(conn, &work))
}

/// Runs `work` in one transaction, which is tried again while it cannot get a lock. An error says
/// "cannot" and the `purpose`.
pub(super) fn transaction<T>(
    conn: &mut Conn,
    purpose: &str,
    work: impl Fn(&mut Conn) -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let error = match try_once(conn, &work) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let rolled_back = conn.execute("rollback");
        if rolled_back.is_err() || error.code() != Some(LOCK_NOT_AVAILABLE) {
            return Err(error.context(format!("cannot {purpose}")));
        }
        if Instant::now() > deadline {
            let message = format!("cannot {purpose}: another transaction holds a lock");
            let help =
                "end that transaction (see pg_stat_activity and pg_prepared_xacts), and try again";
            return Err(Error::failed(message).with_help(help));
        }
        std::thread::sleep(PAUSE);
    }
}

fn try_once<T>(conn: &mut Conn, work: impl Fn(&mut Conn) -> Result<T>) -> Result<T> {
    conn.execute(&format!(
        "begin isolation level read committed read write; {SAFE_SETTINGS}"
    ))?;
    let value = work(conn)?;
    conn.execute("commit")?;
    Ok(value)
}

/// Evaluates `call` for each of the users' relations that meets `condition`, in a step of its own,
/// and returns their names. Both are SQL on the row `c` of `pg_class`.
pub(super) fn for_each_relation(
    conn: &mut Conn,
    purpose: &str,
    condition: &str,
    call: &str,
) -> Result<Vec<String>> {
    let is_user_relation = templates::IS_USER_RELATION.render(conn.version())?;
    let listing = format!(
        "select c.oid, c.oid::regclass from pg_class c where {is_user_relation} and {condition}"
    );
    let relations = step(conn, "list the tables", |conn| conn.simple(&listing))?;
    let mut names = Vec::new();
    for relation in relations {
        let oid: u32 = relation.parse(0)?;
        let name = relation.text(1)?;
        let sql = format!("select {call} from pg_class c where c.oid = {oid}");
        step(conn, &format!("{purpose} {name}"), |conn| {
            conn.execute(&sql)
        })?;
        names.push(name.to_owned());
    }
    Ok(names)
}
