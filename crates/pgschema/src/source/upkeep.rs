//! What each start of a replication makes sure of. While nothing is amiss, it only reads.

use txferry_core::{Error, ErrorKind, Result};
use txferry_pgwire::{Conn, literal};

use super::install::{self, Installed, TRIGGERS, can_read, exclusively, for_each_relation, holds, step};
use super::template::{expand, functions};
use super::{inspect, looking};

/// The tables that refuse UPDATE and DELETE if they are published. No trigger fires for one that EXPLAIN ANALYZE makes.
const KEYLESS: &str = "c.relkind = 'r' and c.relpersistence = 'p' and c.relreplident <> 'f' and not exists (select \
    from pg_index where indrelid = c.oid and case c.relreplident when 'd' then indisprimary else indisreplident end)";

/// Fails if the publication or an event trigger is no longer as it was installed.
pub fn check(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    looking(conn, |conn| expect_intact(conn, name, installed))
}

/// Makes the same check, replaces another release's functions, and gives an identity to each published table that
/// lacks one. Returns warnings.
pub fn maintain(conn: &mut Conn, name: &str, installed: &Installed) -> Result<Vec<String>> {
    let (is_outdated, has_keyless) = looking(conn, |conn| {
        expect_intact(conn, name, installed)?;
        // A role that may only read the slot leaves the rest to the schema's owner.
        if !can_read(conn, "installed")? || inspect::foreign_schema(conn)?.is_some() {
            return Ok((false, false));
        }
        let digest = install::digest(conn, &functions(conn.version()))?;
        let sql = format!(
            "select not exists (select from txferry.installed where digest = '{digest}'), \
             exists (select from pg_class c where c.oid >= 16384 and {KEYLESS} and {{user relation}})"
        );
        let row = conn.query_one(&expand(&sql, conn.version()), &[])?;
        Ok((row.bool(0)?, row.bool(1)?))
    })?;
    if is_outdated {
        exclusively(conn, |conn| step(conn, "update the schema txferry", install::install_schema))?;
    }
    if !has_keyless {
        return Ok(Vec::new());
    }
    let due = format!(
        "case when {KEYLESS} then case when txferry.publishes({}, c.oid) \
         then (txferry.identity_due(c.oid)).due <> '?' end end",
        literal(name)
    );
    match for_each_relation(conn, "set the replica identity of", &due, "txferry.fix_identity(c.oid)") {
        // The table is no worse off than before, and the others must not wait for it.
        Err(error) if error.kind() == ErrorKind::Failed => Ok(vec![format!("{error}; it refuses UPDATE and DELETE")]),
        changed => Ok(install::identity_warning(&changed?).into_iter().collect()),
    }
}

fn expect_intact(conn: &mut Conn, name: &str, installed: &Installed) -> Result<()> {
    let publication = literal(&format!("txferry_{name}"));
    if !holds(conn, &format!("exists (select from pg_publication where pubname = {publication})"))? {
        return Err(install::publication_dropped(name));
    }
    if !installed.triggers {
        return Ok(());
    }
    let present = conn.simple("select evtname, evtenabled from pg_event_trigger")?;
    for (event, function) in TRIGGERS {
        let trigger = format!("txferry_{function}");
        match present.iter().find(|row| row.opt(0) == Some(&trigger)).and_then(|row| row.opt(1)) {
            Some("A") => {}
            Some(_) => return Err(install::trigger_disabled(&trigger)),
            None => {
                let create = install::create_trigger(event, function);
                let help = match holds(conn, "to_regnamespace('txferry') is null")? {
                    true => "run `txferry drop`, and start the replication afresh".to_owned(),
                    false => format!("run `{create}` on the source, then `txferry verify`"),
                };
                let message = format!("the event trigger {trigger} is gone, so schema changes may be missing");
                return Err(Error::failed(message).with_help(help));
            }
        }
    }
    Ok(())
}
