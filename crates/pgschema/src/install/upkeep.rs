//! What each start of a replication makes sure of. While nothing is amiss, it only reads.

use txferry_core::{Error, ErrorKind, Result};
use txferry_pgwire::{Conn, literal};

use super::template::functions;
use super::triggers::{
    self, IS_SHARED_WITH_OWNER, Installed, TRIGGERS, can_read, exclusively, for_each_relation,
    holds, step,
};
use super::{inspect, looking};

/// A condition for a table that refuses UPDATE and DELETE. No trigger fires for one that EXPLAIN
/// ANALYZE makes.
fn lacks_identity(name: &str) -> String {
    format!(
        "case when c.relkind = 'r' and c.relpersistence = 'p' and c.relreplident <> 'f' and not exists (select from \
         pg_index where indrelid = c.oid and case c.relreplident when 'd' then indisprimary else indisreplident end) \
         then txferry.publishes({}, c.oid) end",
        literal(name)
    )
}

/// Fails if the publication or an event trigger is no longer as it was installed.
pub fn check(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    looking(conn, |conn| expect_intact(conn, name, installed))
}

/// Whether [`maintain`] is sure to find nothing, for less than it costs and before the
/// replication's setup is known.
pub fn is_sound(conn: &mut Conn, name: &str) -> bool {
    let triggers = TRIGGERS
        .map(|(_, function)| format!("'txferry_{function}'"))
        .join(", ");
    let intact = format!(
        "exists (select from pg_publication where pubname = {}) and (select count(*) = {} \
         and bool_and(evtowner::regrole = to_regrole(quote_ident(current_user))) \
         from pg_event_trigger where evtname in ({triggers}) and evtenabled = 'A')",
        literal(&format!("txferry_{name}")),
        TRIGGERS.len()
    );
    looking(conn, |conn| {
        Ok(holds(conn, &intact)? && work_due(conn, name)? == (false, false))
    })
    .unwrap_or(false)
}

/// Whether the schema is another release's, and whether a published table has no identity.
fn work_due(conn: &mut Conn, name: &str) -> Result<(bool, bool)> {
    let digest = triggers::digest(&functions(conn.version()));
    let sql = format!(
        "select not exists (select from txferry.installed where digest = '{digest}') or not {IS_SHARED_WITH_OWNER}, \
         exists (select from pg_class c where c.oid >= 16384 and {})",
        lacks_identity(name)
    );
    let row = conn.query_one(&sql, &[])?;
    Ok((row.bool(0)?, row.bool(1)?))
}

/// Makes the same check as [`check`], replaces another release's functions, and gives an identity
/// to each published table that lacks one. Returns warnings.
pub fn maintain(conn: &mut Conn, name: &str, installed: &Installed) -> Result<Vec<String>> {
    let (is_outdated, has_keyless) = looking(conn, |conn| {
        expect_intact(conn, name, installed)?;
        // A role that may only read the slot leaves the rest to the schema's owner.
        let is_ours = can_read(conn, "installed")? && inspect::foreign_schema(conn)?.is_none();
        if is_ours {
            work_due(conn, name)
        } else {
            Ok((false, false))
        }
    })?;
    if is_outdated {
        exclusively(conn, |conn| {
            step(conn, "update the schema txferry", triggers::install_schema)
        })?;
    }
    if !has_keyless {
        return Ok(Vec::new());
    }
    let due = format!(
        "case when {} then (txferry.identity_due(c.oid)).due <> '?' end",
        lacks_identity(name)
    );
    match for_each_relation(
        conn,
        "set the replica identity of",
        &due,
        "txferry.fix_identity(c.oid)",
    ) {
        // The table is no worse off than before, and the others must not wait for it.
        Err(error) if error.kind() == ErrorKind::Failed => {
            Ok(vec![format!("{error}; it refuses UPDATE and DELETE")])
        }
        changed => Ok(triggers::identity_warning(&changed?).into_iter().collect()),
    }
}

fn expect_intact(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    let publication = literal(&format!("txferry_{name}"));
    if !holds(
        conn,
        &format!("exists (select from pg_publication where pubname = {publication})"),
    )? {
        return Err(triggers::publication_dropped(name));
    }
    if !installed.triggers {
        return Ok(());
    }
    let present = conn.simple("select evtname, evtenabled from pg_event_trigger")?;
    for (event, function) in TRIGGERS {
        let trigger = format!("txferry_{function}");
        match present
            .iter()
            .find(|row| row.opt(0) == Some(&trigger))
            .and_then(|row| row.opt(1))
        {
            Some("A") => {}
            Some(_) => return Err(triggers::trigger_disabled(&trigger)),
            None => {
                let create = triggers::create_trigger(event, function);
                let help = match holds(conn, "to_regnamespace('txferry') is null")? {
                    true => "run `txferry drop`, and start the replication afresh".to_owned(),
                    false => format!("run `{create}` on the source, then `txferry verify`"),
                };
                let message = format!(
                    "the event trigger {trigger} is gone, so schema changes may be missing"
                );
                return Err(Error::failed(message).with_help(help));
            }
        }
    }
    Ok(())
}
