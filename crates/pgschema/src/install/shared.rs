//! The schema `txferry` on the source, with the tables and functions that all replications of the
//! database share.

use sha2::{Digest, Sha256};
use txferry_core::{Error, Result};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::LOCK_NOT_AVAILABLE;

use super::session::{holds, read_only};
use super::{event_triggers, inspect, templates};
use crate::FORMAT;
use crate::record::check_format;

const CREATE_TABLES: &str = include_str!("../../sql/setup/tables.sql");
const CREATE_TRANSACTIONS: &str = include_str!("../../sql/setup/transactions.sql");
const GIVE_TO_INSTALLER: &str = include_str!("../../sql/setup/own.sql");
const REVOKE_FROM_OTHERS: &str = include_str!("../../sql/setup/revoke.sql");
const SHARE_WITH_OWNER: &str = include_str!("../../sql/setup/share.sql");

/// The statements that create this release's functions, and the digest by which the table
/// `txferry.installed` knows them.
struct Functions {
    sql: String,
    digest: String,
}

impl Functions {
    fn for_version(version: u32) -> Result<Functions> {
        let sql = templates::FUNCTIONS.render(version)?;
        let digest = Sha256::digest(&sql)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        Ok(Functions { sql, digest })
    }

    fn are_installed(&self, conn: &mut Conn) -> Result<bool> {
        let sql = "select exists (select from txferry.installed where digest = $1)";
        conn.query_one(sql, &[&self.digest])?.bool(0)
    }

    fn install(&self, conn: &mut Conn) -> Result<()> {
        conn.execute(&self.sql)?;
        conn.execute(CREATE_TRANSACTIONS)?;
        conn.execute(GIVE_TO_INSTALLER)?;
        conn.execute(REVOKE_FROM_OTHERS)?;
        conn.execute(&format!(
            "delete from txferry.installed; insert into txferry.installed values ({FORMAT}, '{}')",
            self.digest
        ))
    }
}

/// The names of the replications that this database is the source of.
pub fn replications(conn: &mut Conn) -> Result<Vec<String>> {
    let rows = read_only(conn, |conn| {
        let mut sql = String::from(
            r"select substr(pubname, 9) from pg_publication where pubname like 'txferry\_%'",
        );
        if can_read(conn, "replications")? {
            sql += " union select name from txferry.replications";
        }
        conn.simple(&format!("{sql} order by 1"))
    })?;
    rows.iter()
        .map(|row| row.text(0).map(str::to_owned))
        .collect()
}

/// Whether this table of the schema exists, and the role may read it.
pub(super) fn can_read(conn: &mut Conn, table: &str) -> Result<bool> {
    let sql = "select exists (\
        select from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = relnamespace \
        where nspname = 'txferry' and relname = $1 \
        and pg_catalog.has_schema_privilege(n.oid, 'usage') \
        and pg_catalog.has_table_privilege(c.oid, 'select'))";
    conn.query_one(sql, &[table])?.bool(0)
}

/// Whether the schema is installed, and is this role's to change.
pub(super) fn is_ours(conn: &mut Conn) -> Result<bool> {
    Ok(can_read(conn, "installed")? && inspect::foreign_schema(conn)?.is_none())
}

/// Whether [`install`] has nothing to do in a schema that is installed.
pub(super) fn is_up_to_date(conn: &mut Conn) -> Result<bool> {
    let functions = Functions::for_version(conn.version())?;
    Ok(functions.are_installed(conn)? && is_shared_with_owner(conn)?)
}

/// Makes the schema, or replaces its functions if they are another release's. It runs in the
/// caller's transaction.
pub(super) fn install(conn: &mut Conn) -> Result<()> {
    if let Some(problem) = inspect::foreign_schema(conn)? {
        return Err(Error::failed(problem.problem).with_help(problem.remedy));
    }
    if holds(conn, "to_regnamespace('txferry') is null")? {
        conn.execute("create schema txferry")?;
    }
    if holds(conn, "to_regclass('txferry.installed') is null")? {
        conn.execute(CREATE_TABLES)?;
    }
    let mut former_format = FORMAT;
    for row in conn.simple("select format from txferry.installed")? {
        former_format = row.parse(0)?;
        check_format(former_format)?;
    }
    let functions = Functions::for_version(conn.version())?;
    if !functions.are_installed(conn)? {
        functions.install(conn)?;
    }
    if former_format == 1 && event_triggers::are_recording(conn)? {
        conn.execute("select txferry.send_since_format_1()")?;
    }
    share_with_owner(conn)
}

/// Makes again each table that is missing, and has the next [`install`] replace all functions.
pub(super) fn distrust(conn: &mut Conn) -> Result<()> {
    if !is_ours(conn)? {
        return Ok(());
    }
    conn.execute(CREATE_TABLES)?;
    let is_unlogged =
        "(select relpersistence <> 'p' from pg_class where oid = 'txferry.notes'::regclass)";
    if holds(conn, is_unlogged)? {
        conn.execute("alter table txferry.notes set logged")?;
    }
    conn.execute("update txferry.installed set digest = ''")
}

fn is_shared_with_owner(conn: &mut Conn) -> Result<bool> {
    holds(
        conn,
        "has_table_privilege('pg_database_owner', 'txferry.notes', 'select')",
    )
}

/// Lets the database's owner read the tables, so that its `pg_dump` works.
///
/// Any transaction that has run DDL holds a lock on them, and a prepared one may hold it for long.
/// So this does not wait, and a later start tries again.
fn share_with_owner(conn: &mut Conn) -> Result<()> {
    if is_shared_with_owner(conn)? {
        return Ok(());
    }
    match conn.execute(&format!(
        "savepoint sharing; {SHARE_WITH_OWNER} release sharing"
    )) {
        Err(error) if error.code() == Some(LOCK_NOT_AVAILABLE) => {
            conn.execute("rollback to sharing")
        }
        outcome => outcome,
    }
}

/// Drops all that [`install`] made, with the functions of any other release. The schema itself
/// stays if it holds anything else, as it does in a database that is also a target.
pub(super) fn remove(conn: &mut Conn) -> Result<()> {
    // The marks that are left belong to tables whose identity a user's publication needs.
    conn.execute(
        "select txferry.mark_identity(substr(typname, 10)::oid, null) from pg_type \
         where typnamespace = 'txferry'::regnamespace and typname ~ '^identity_[0-9]+$'",
    )?;
    // The tables' triggers depend on functions.
    conn.execute(
        "drop table if exists txferry.transactions; \
         drop function if exists txferry.refuse_others() cascade",
    )?;
    let functions = conn.query_one(
        "select string_agg(oid::regprocedure::text, ', ') from pg_proc \
         where pronamespace = 'txferry'::regnamespace and proname !~ '^target_'",
        &[],
    )?;
    conn.execute(&format!("drop function {}", functions.text(0)?))?;
    conn.execute(
        "drop table if exists txferry.installed, txferry.replications, txferry.members, \
         txferry.notes, txferry.pending",
    )?;
    let holds_more = "exists (select from pg_depend where refclassid = 'pg_namespace'::regclass \
        and refobjid = 'txferry'::regnamespace and deptype = 'n')";
    if !holds(conn, holds_more)? {
        conn.execute("drop schema txferry")?;
    }
    Ok(())
}
