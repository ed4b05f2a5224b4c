//! Removes what was installed, in steps that can be repeated. A table keeps its identity until it
//! is unpublished.

use txferry_core::Result;
use txferry_pgwire::{Conn, ident, literal};

use super::inspect;
use super::triggers::{TRIGGERS, can_read, exclusively, fix_identities, holds, replications, step};

const TABLES: &str =
    "txferry.installed, txferry.replications, txferry.members, txferry.notes, txferry.pending";

/// Removes a replication, however much of it there is. The last one takes all that they shared with
/// it.
pub fn uninstall(conn: &mut Conn, name: &str) -> Result<()> {
    exclusively(conn, |conn| remove(conn, name))
}

pub(super) fn remove(conn: &mut Conn, name: &str) -> Result<()> {
    let publication = ident(&format!("txferry_{name}"));
    let name = literal(name);
    let installed = step(conn, "drop the publication", |conn| {
        conn.execute(&format!("drop publication if exists {publication}"))?;
        let installed = can_read(conn, "installed")? && inspect::foreign_schema(conn)?.is_none();
        if installed {
            conn.execute(&format!(
                "delete from txferry.replications where name = {name}; delete from txferry.members where name = {name}"
            ))?;
        }
        Ok(installed)
    })?;
    let is_last = replications(conn)?.is_empty();
    if is_last {
        let drops = TRIGGERS
            .map(|(_, function)| format!("drop event trigger if exists txferry_{function};"))
            .concat();
        step(conn, "drop the event triggers", |conn| conn.execute(&drops))?;
    }
    if installed {
        fix_identities(conn)?;
    }
    if !(is_last && installed) {
        return Ok(());
    }
    step(conn, "drop the schema txferry", |conn| {
        // What is left of these belongs to tables that another publication needs.
        conn.execute(
            "select txferry.mark_identity(substr(typname, 10)::oid, null) from pg_type \
            where typnamespace = 'txferry'::regnamespace and typname ~ '^identity_[0-9]+$'",
        )?;
        conn.execute("drop function if exists txferry.refuse_others() cascade")?;
        let functions = "select string_agg(oid::regprocedure::text, ', ') from pg_proc \
            where pronamespace = 'txferry'::regnamespace";
        let functions = conn.query_one(functions, &[])?;
        conn.execute(&format!(
            "drop function {}; drop table {TABLES}",
            functions.text(0)?
        ))?;
        let used = "exists (select from pg_depend where refclassid = 'pg_namespace'::regclass \
            and refobjid = 'txferry'::regnamespace and deptype = 'n')";
        if holds(conn, used)? {
            Ok(())
        } else {
            conn.execute("drop schema txferry")
        }
    })
}
