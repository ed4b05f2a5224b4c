//! The rights that txferry's role needs on the target, and the one that it needs at both ends.
//! `install::inspect` checks those on the source's own objects.

use std::collections::BTreeSet;

use txferry_core::{ObjectPath, Result};
use txferry_job::Finding;
use txferry_pgschema::{Schema, install};
use txferry_pgwire::Conn;
use txferry_pgwire::sqlstate::INSUFFICIENT_PRIVILEGE;

use super::error;

/// The finding that the role may not ask which cluster this is. `end` is "source" or "target".
pub(super) fn cannot_identify(conn: &mut Conn, end: &str) -> Result<Finding> {
    let role = role(conn)?;
    Ok(error(
        format!("the {end}'s role may not call pg_control_system, which tells servers apart"),
        format!("run on the {end}: GRANT EXECUTE ON FUNCTION pg_control_system() TO {role}"),
    ))
}

/// Checks what a target needs for any schema.
pub fn target_rights(conn: &mut Conn) -> Result<Vec<Finding>> {
    let role = role(conn)?;
    let mut findings = Vec::new();
    if holds(conn, "pg_is_in_recovery()")? {
        findings.push(error(
            "the target is a standby",
            "give --to a server that takes writes",
        ));
    }
    if !may_become_replica(conn)? {
        findings.push(error(
            "the target's role may not set session_replication_role, which keeps triggers from \
             firing twice",
            format!(
                "connect as a superuser, or run on the target: GRANT SET ON PARAMETER \
                 session_replication_role TO {role}"
            ),
        ));
    }
    if !holds(conn, "has_database_privilege(current_database(), 'create')")? {
        findings.push(error(
            "the target's role may not create schemas",
            format!("run on the target: GRANT CREATE ON DATABASE … TO {role}"),
        ));
    }
    Ok(findings)
}

/// Some hosted services allow the statement SET, and refuse the function `set_config`.
fn may_become_replica(conn: &mut Conn) -> Result<bool> {
    let outcome = conn.execute("begin; set local session_replication_role = replica");
    conn.execute("rollback")?;
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.code() == Some(INSUFFICIENT_PRIVILEGE) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(super) fn to_make_roles(conn: &mut Conn) -> Result<Option<Finding>> {
    let may = "(select rolsuper or rolcreaterole from pg_roles where rolname = current_user)";
    if holds(conn, may)? {
        return Ok(None);
    }
    Ok(Some(error(
        "the target's role may not create roles, which --roles needs",
        format!("run on the target: ALTER ROLE {} CREATEROLE", role(conn)?),
    )))
}

/// Checks that the target's role may make the objects of `schema`, and load its tables.
pub(super) fn to_make(conn: &mut Conn, schema: &Schema) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    if holds(conn, "current_setting('is_superuser')::boolean")? {
        return Ok(findings);
    }
    let role = role(conn)?;

    // From 16, a member may have a role's rights and yet be unable to give it objects.
    let may_give = if conn.version() >= 16 {
        "set"
    } else {
        "member"
    };
    let list_strangers = format!(
        "select rolname from pg_roles \
         where not (pg_has_role(oid, 'usage') and pg_has_role(oid, '{may_give}'))"
    );
    let strangers = among(conn, &list_strangers, &owners(schema))?;
    if !strangers.is_empty() {
        let names = install::some_of(&strangers);
        findings.push(error(
            format!(
                "the target's role is no member of {names}, so it cannot give them their objects"
            ),
            format!(
                "run on the target: GRANT each of them TO {role}; or use --no-owner or --map-role"
            ),
        ));
    }

    // A hosted service lets its administrator create extensions that no catalog shows as trusted.
    if !install::is_administrator(conn)? {
        let list_untrusted = "
            select name from pg_available_extensions e
            join pg_available_extension_versions v using (name)
            where v.version = default_version and installed_version is null
              and superuser and not trusted";
        let untrusted = among(conn, list_untrusted, &schema.extensions_needed())?;
        if !untrusted.is_empty() {
            let names = install::some_of(&untrusted);
            findings.push(error(
                format!("only a superuser may create the extensions {names} on the target"),
                "have a superuser run CREATE EXTENSION there first, or connect as one",
            ));
        }
    }

    let forced: Vec<String> = schema
        .records()
        .filter(|record| record.forces_row_security())
        .filter_map(|record| schema.name(record.id()))
        .collect();
    let bypasses = "(select rolbypassrls from pg_roles where rolname = current_user)";
    if !forced.is_empty() && !holds(conn, bypasses)? {
        findings.push(hidden_rows(&forced, &role));
    }
    Ok(findings)
}

/// Checks that the target's role may write to the tables of a schema that is the target's own.
pub(super) fn to_write(conn: &mut Conn, schema: &Schema) -> Result<Vec<Finding>> {
    let sql = "
        select nspname, relname, row_security_active(c.oid)
        from pg_class c join pg_namespace n on n.oid = relnamespace
        where relkind in ('r', 'p') and c.oid >= 16384 and (
          row_security_active(c.oid) or not has_schema_privilege(n.oid, 'usage') or exists (
            select from unnest(array['select', 'insert', 'update', 'delete', 'truncate']) privilege
            where not has_table_privilege(c.oid, privilege)))";
    let carried = BTreeSet::from_iter(schema.tables().filter_map(|table| schema.name(table)));
    let (mut hidden, mut denied) = (Vec::new(), Vec::new());
    for row in conn.query(sql, &[])? {
        let name = ObjectPath::table(row.text(0)?, row.text(1)?).to_string();
        if carried.contains(&name) {
            let list = if row.bool(2)? {
                &mut hidden
            } else {
                &mut denied
            };
            list.push(name);
        }
    }
    let role = role(conn)?;
    let mut findings = Vec::new();
    if !hidden.is_empty() {
        findings.push(hidden_rows(&hidden, &role));
    }
    if !denied.is_empty() {
        findings.push(error(
            format!(
                "the target's role may not read and write {}",
                install::some_of(&denied)
            ),
            format!("run on the target: GRANT ALL on them, and USAGE on their schemas, TO {role}"),
        ));
    }
    Ok(findings)
}

fn hidden_rows(tables: &[String], role: &str) -> Finding {
    let names = install::some_of(tables);
    error(
        format!(
            "row security would hide rows of {names} from the target's role, which lacks BYPASSRLS"
        ),
        format!("run on the target: ALTER ROLE {role} BYPASSRLS"),
    )
}

/// The roles that are to own objects on the target. The built-in ones own what is there already.
fn owners(schema: &Schema) -> BTreeSet<String> {
    let roles = &schema.settings().roles;
    if roles.no_owner {
        return BTreeSet::new();
    }
    schema
        .records()
        .filter_map(|record| record.users_owner())
        .filter(|owner| !owner.starts_with("pg_"))
        .map(|owner| roles.on_target(owner).to_owned())
        .collect()
}

/// Those of the `names` that the query `list_names` returns.
fn among(conn: &mut Conn, list_names: &str, names: &BTreeSet<String>) -> Result<Vec<String>> {
    let rows = conn.query(list_names, &[])?;
    let listed = BTreeSet::from_iter(rows.iter().filter_map(|row| row.opt(0)));
    let is_listed = |name: &&String| listed.contains(name.as_str());
    Ok(names.iter().filter(is_listed).cloned().collect())
}

/// The session's role, quoted for SQL.
fn role(conn: &mut Conn) -> Result<String> {
    let row = conn.query_one("select quote_ident(current_user)", &[])?;
    Ok(row.text(0)?.to_owned())
}

fn holds(conn: &mut Conn, condition: &str) -> Result<bool> {
    conn.query_one(&format!("select {condition}"), &[])?.bool(0)
}
