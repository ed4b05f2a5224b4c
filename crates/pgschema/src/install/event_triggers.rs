//! The four event triggers, which all replications of a database share.

use txferry_core::{Error, Result};
use txferry_pgwire::Conn;

use super::session::{Attempt, attempt, holds};
use super::steps::transaction;

/// An event, and the function in the schema `txferry` that it calls.
struct EventTrigger {
    event: &'static str,
    function: &'static str,
}

const TRIGGERS: [EventTrigger; 4] = [
    EventTrigger {
        event: "ddl_command_start",
        function: "command_started",
    },
    EventTrigger {
        event: "sql_drop",
        function: "objects_dropped",
    },
    EventTrigger {
        event: "table_rewrite",
        function: "table_rewriting",
    },
    EventTrigger {
        event: "ddl_command_end",
        function: "command_ended",
    },
];

const REMEDY: &str = "`txferry run --reconcile` installs it again, and makes the target equal";

enum State {
    /// It is enabled ALWAYS, as it was installed.
    Enabled,
    /// It does not fire, or not in every session, or not for every command.
    Disabled,
    Missing,
}

impl EventTrigger {
    fn name(&self) -> String {
        format!("txferry_{}", self.function)
    }

    fn create_statements(&self) -> String {
        let EventTrigger { event, function } = self;
        let name = self.name();
        format!(
            "create event trigger {name} on {event} execute function txferry.{function}(); \
             alter event trigger {name} enable always"
        )
    }

    fn state(&self, conn: &mut Conn) -> Result<State> {
        let sql = "select evtenabled = 'A' and evttags is null and evtevent = $2::name \
            and evtfoid::regproc::text = 'txferry.' || $3 \
            from pg_event_trigger where evtname = $1";
        let rows = conn.query(sql, &[&self.name(), self.event, self.function])?;
        Ok(match rows.first() {
            None => State::Missing,
            Some(row) if row.bool(0)? => State::Enabled,
            Some(_) => State::Disabled,
        })
    }

    fn disabled_error(&self) -> Error {
        let name = self.name();
        let message =
            format!("the event trigger {name} has been disabled, so schema changes may be missing");
        Error::failed(message).with_help(REMEDY)
    }

    fn missing_error(&self) -> Error {
        let name = self.name();
        let message = format!("the event trigger {name} is gone, so schema changes may be missing");
        Error::failed(message).with_help(REMEDY)
    }
}

/// Creates the triggers that are missing, if the role may. Fails if one has been disabled.
pub(super) fn create(conn: &mut Conn) -> Result<Attempt> {
    for trigger in &TRIGGERS {
        match trigger.state(conn)? {
            State::Enabled => {}
            State::Disabled => return Err(trigger.disabled_error()),
            State::Missing => {
                if attempt(conn, &trigger.create_statements())? == Attempt::Denied {
                    return Ok(Attempt::Denied);
                }
            }
        }
    }
    Ok(Attempt::Done)
}

/// Drops the triggers that have been disabled, so that [`create`] can make them again.
pub(super) fn drop_disabled(conn: &mut Conn) -> Result<()> {
    for trigger in &TRIGGERS {
        if let State::Disabled = trigger.state(conn)? {
            conn.execute(&format!("drop event trigger {}", trigger.name()))?;
        }
    }
    Ok(())
}

/// Fails if a trigger has been disabled or dropped.
pub(super) fn expect_enabled(conn: &mut Conn) -> Result<()> {
    for trigger in &TRIGGERS {
        match trigger.state(conn)? {
            State::Enabled => {}
            State::Disabled => return Err(trigger.disabled_error()),
            State::Missing => return Err(trigger.missing_error()),
        }
    }
    Ok(())
}

/// Whether all the triggers are enabled, and belong to the connection's role.
pub(super) fn are_enabled_and_ours(conn: &mut Conn) -> Result<bool> {
    let count = TRIGGERS.len();
    let names = TRIGGERS
        .map(|trigger| format!("'{}'", trigger.name()))
        .join(", ");
    let condition = format!(
        "(select count(*) = {count} \
         and bool_and(evtowner::regrole = to_regrole(quote_ident(current_user))) \
         from pg_event_trigger where evtname in ({names}) and evtenabled = 'A')"
    );
    holds(conn, &condition)
}

/// Whether the trigger that sends control events exists.
pub(super) fn are_recording(conn: &mut Conn) -> Result<bool> {
    holds(
        conn,
        "exists (select from pg_event_trigger where evtname = 'txferry_command_ended')",
    )
}

pub(super) fn drop_all(conn: &mut Conn) -> Result<()> {
    let drops = TRIGGERS.map(|trigger| format!("drop event trigger if exists {};", trigger.name()));
    conn.execute(&drops.concat())
}

/// Sends every record again, which carries what fires no event trigger: CLUSTER's mark, REASSIGN
/// OWNED, and new or changed event triggers. Does nothing where there are no triggers.
pub fn resend(conn: &mut Conn) -> Result<()> {
    // This is no `step`, because it must record the user's event triggers as they are, enabled.
    transaction(conn, "record the schema again", |conn| {
        if are_recording(conn)? {
            conn.execute("select txferry.resend()")?;
        }
        Ok(())
    })
}

/// The indexes that have been rebuilt, and changed after they were made. TRUNCATE, and before
/// PostgreSQL 17 REINDEX, make an invalid index valid in that way, and fire no event trigger.
pub(super) const REBUILT_INDEXES: &str = "
    select indexrelid::int8 from pg_index i join pg_class c on c.oid = indexrelid
    where indexrelid >= 16384 and indisvalid and relfilenode not in (0, c.oid)
      and relnamespace <> 'pg_toast'::regnamespace
      and exists (select from pg_depend d
                  where (classid, objid) = ('pg_class'::regclass, c.oid) and not d.xmin = i.xmin)";

/// Sends the records of the relations that a query lists, so that a loader finds those that it does
/// not know.
pub(super) fn resend_relations(conn: &mut Conn, query: &str) -> Result<()> {
    transaction(conn, "record what no event trigger has seen", |conn| {
        if are_recording(conn)? {
            conn.execute(&format!("select txferry.resend_names(array({query}))"))?;
        }
        Ok(())
    })
}
