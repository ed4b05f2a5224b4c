//! Keeps the DDL that installs and removes txferry from firing the user's event triggers, at either
//! end.
//!
//! Such a trigger may log the statement, refuse it, or run DDL of its own, and none of that is
//! meant for txferry.

use txferry_core::Result;
use txferry_pgwire::{Conn, ident};

use super::attempt;

/// Runs `work` in the caller's transaction, as far as the role's rights let the triggers be kept
/// silent.
pub fn without_event_triggers<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    let sql = "select evtname, evtenabled from pg_catalog.pg_event_trigger where evtenabled <> 'D' and evtname !~ '^txferry'";
    let triggers = conn.simple(sql)?;
    if triggers.is_empty() {
        return work(conn);
    }
    let is_replica = attempt(conn, "set local session_replication_role = replica")?;
    let mut restore = String::new();
    for trigger in &triggers {
        let enable = match (trigger.text(1)?, is_replica) {
            ("A", _) => "enable always",
            ("R", true) => "enable replica",
            ("O", false) => "enable",
            _ => continue,
        };
        // No other session sees it disabled, since it is enabled again before the commit.
        let alter = format!("alter event trigger {}", ident(trigger.text(0)?));
        if attempt(conn, &format!("{alter} disable"))? {
            restore += &format!("{alter} {enable};");
        }
    }
    let value = work(conn)?;
    conn.execute(&restore)?;
    Ok(value)
}

/// As [`without_event_triggers`], in a transaction of its own.
pub fn quiet_transaction<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    conn.execute("begin")?;
    let outcome = without_event_triggers(conn, work);
    let ended = conn.execute(if outcome.is_ok() {
        "commit"
    } else {
        "rollback"
    });
    let value = outcome?;
    ended?;
    Ok(value)
}
