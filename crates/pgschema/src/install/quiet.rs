//! Keeps the DDL that installs and removes txferry from firing the user's event triggers, at either
//! end.
//!
//! Such a trigger may log the statement, refuse it, or run DDL of its own, and none of that is
//! meant for txferry.

use txferry_core::Result;
use txferry_pgwire::{Conn, ident, literal};

use super::session::{Attempt, attempt};

/// Runs `work` in the caller's transaction, with the user's event triggers kept from firing as far
/// as the role's rights allow.
pub fn without_event_triggers<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    let triggers = conn.simple(
        "select evtname, evtenabled from pg_catalog.pg_event_trigger \
         where evtenabled <> 'D' and evtname !~ '^txferry'",
    )?;
    if triggers.is_empty() {
        return work(conn);
    }
    // Ordinary triggers do not fire for a replica. Those that still would are disabled.
    let becoming_replica = attempt(conn, "set local session_replication_role = replica")?;
    let mut disabled = Vec::new();
    for trigger in &triggers {
        let enable = match (trigger.text(1)?, becoming_replica) {
            ("A", _) => "enable always",
            ("R", Attempt::Done) => "enable replica",
            ("O", Attempt::Denied) => "enable",
            _ => continue,
        };
        // No other session sees it disabled, since it is enabled again before the commit.
        let name = trigger.text(0)?;
        let alter = format!("alter event trigger {}", ident(name));
        if attempt(conn, &format!("{alter} disable"))? == Attempt::Done {
            disabled.push((name, format!("{alter} {enable}")));
        }
    }
    let value = work(conn)?;
    // Undoing a first copy drops the triggers that it made.
    let exists = "select from pg_catalog.pg_event_trigger where evtname = $1";
    for (name, enable) in disabled {
        if !conn.query(exists, &[name])?.is_empty() {
            conn.execute(&enable)?;
        }
    }
    Ok(value)
}

/// A statement that runs `ddl`, which must change nothing that is carried. txferry's own event
/// triggers pass over it, which is many times as quick, if this role may tell them to.
pub fn unrecorded(ddl: &str) -> String {
    let body = format!(
        "declare ddl pg_catalog.text := {};
         begin
           if exists (
             select from pg_catalog.pg_proc p
             join pg_catalog.pg_namespace n on n.oid = pronamespace
             join pg_catalog.pg_roles r on r.oid = proowner
             where nspname = 'txferry' and proname = 'run' and nspowner = proowner
               and (rolsuper or rolname = current_user) and pg_catalog.pg_has_role(r.oid, 'usage'))
           then
             perform txferry.run(ddl);
           else
             execute ddl;
           end if;
         end",
        literal(ddl)
    );
    format!("do {}", literal(&body))
}

/// As [`without_event_triggers`], in a transaction of its own.
pub fn quiet_transaction<T>(
    conn: &mut Conn,
    work: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<T> {
    conn.execute("begin")?;
    match without_event_triggers(conn, work) {
        Ok(value) => {
            conn.execute("commit")?;
            Ok(value)
        }
        Err(error) => {
            // The first error says more than any that the rollback meets.
            let _ = conn.execute("rollback");
            Err(error)
        }
    }
}
