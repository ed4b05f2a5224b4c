//! What a target needs besides the stream: unlogged tables' rows, sequences, the database's
//! settings and statistics.

use txferry_core::{Error, ErrorKind, Result};
use txferry_pgschema::{Roles, Schema};
use txferry_pgwire::{Conn, encode, ident, literal};

use crate::server::{reading, sequences};
use crate::sync::first_copy;

/// Replaces their rows in the target's open transaction. Returns how many tables there are.
pub fn unlogged_tables(
    source: &mut Conn,
    target: &mut Conn,
    schema: &Schema,
    users_path: &str,
) -> Result<usize> {
    let named = |id| {
        Some((
            id,
            schema.table(id).filter(|table| !table.logged)?,
            schema.sql_name(id)?,
        ))
    };
    let tables: Vec<_> = schema.tables().filter_map(named).collect();
    reading::use_path(target, users_path)?;
    // Routed partitions can hold one another's rows, so all are emptied before any is filled.
    for sql in tables.iter().flat_map(|(id, ..)| schema.delete_all(*id)) {
        target.execute(&sql)?;
    }
    for (id, table, name) in &tables {
        let columns = table
            .stored_columns()
            .map(|column| ident(&column.name))
            .collect::<Vec<_>>()
            .join(", ");
        let list = if columns.is_empty() {
            String::new()
        } else {
            format!("({columns})")
        };
        let (mut lift, mut restore) = schema.always_triggers(*id);
        let (lift_checks, restore_checks) = schema.lift_checks(*id).unwrap_or_default();
        lift.extend(lift_checks);
        lift.push(format!(
            "copy {} {list} from stdin",
            schema.load_name(*id).unwrap_or_default()
        ));
        restore.extend(restore_checks);
        lift.iter().try_for_each(|sql| target.queue(sql, &[]))?;
        let read = format!("copy {name} {list} to stdout");
        let copied = source
            .copy_out(&read, |row| target.queue_copy_data(row))
            .and_then(|_| {
                target.queue_copy_done()?;
                restore.iter().try_for_each(|sql| target.queue(sql, &[]))?;
                target.finish().map_err(Error::from)
            });
        copied.map_err(|error| error.context(format!("cannot copy the unlogged table {name}")))?;
    }
    target.execute("set local search_path = pg_catalog, pg_temp")?;
    Ok(tables.len())
}

/// Returns how many there are.
pub fn sequences(source: &mut Conn, target: &mut Conn, schema: &Schema) -> Result<usize> {
    let values = sequences::read(source)?.unwrap_or_default();
    for id in schema.sequences() {
        let name = schema.sql_name(id).unwrap_or_default();
        let value = values.get(&id).ok_or_else(|| {
            Error::failed(format!("cannot read the sequence {name} on the source"))
                .with_help("grant this role SELECT on it, and see that no schema change holds it")
        })?;
        let params: [&[u8]; 3] = [
            &encode(&name),
            &value.last_value.to_be_bytes(),
            &[u8::from(value.is_called)],
        ];
        target.queue_prepared(
            "select pg_catalog.setval($1::text::regclass, $2, $3)",
            &params.map(Some),
        )?;
    }
    Ok(target.finish()?.len())
}

/// Repeats `ALTER DATABASE … SET` and `ALTER ROLE … IN DATABASE … SET`. Returns how many the target
/// took.
pub fn settings(source: &mut Conn, target: &mut Conn, roles: &Roles) -> Result<usize> {
    let sql = "select rolname, unnest(setconfig) from pg_db_role_setting left join pg_roles r on r.oid = setrole
               where setdatabase = (select oid from pg_database where datname = current_database())";
    let database = ident(
        target
            .query_one("select current_database()", &[])?
            .text(0)?,
    );
    let mut taken = 0;
    for row in source.query(sql, &[])? {
        let (name, value) = row.text(1)?.split_once('=').unwrap_or_default();
        let role = row.opt(0).map_or(String::new(), |role| {
            format!("role {} in ", ident(roles.on_target(role)))
        });
        match target.execute(&format!(
            "alter {role}database {database} set {} = {}",
            ident(name),
            setting(name, value)
        )) {
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::warn!(
                    "the target did not take the setting {name} of {role}database {database}: {error}"
                );
            }
            outcome => outcome.map(|()| taken += 1)?,
        }
    }
    Ok(taken)
}

/// A setting that is a list of names is stored with its quotes, and has to be given item by item.
fn setting(name: &str, value: &str) -> String {
    const LISTS: [&str; 4] = [
        "search_path",
        "temp_tablespaces",
        "session_preload_libraries",
        "local_preload_libraries",
    ];
    if !LISTS.contains(&name) {
        return literal(value);
    }
    let mut quoted = false;
    let items = value.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    let unquoted = |item: &str| match item
        .strip_prefix('"')
        .and_then(|item| item.strip_suffix('"'))
    {
        Some(inner) => inner.replace("\"\"", "\""),
        None => item.to_ascii_lowercase(),
    };
    items
        .map(|item| literal(&unquoted(item.trim())))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Analyzes the tables and materialized views whose statistics are missing or a tenth out of date.
/// A partition is done through its root, which autovacuum never analyzes.
pub fn analyze(target: &mut Conn, schema: &Schema, users_path: &str) -> Result<()> {
    let sql = "
        with stale as (
            select c.oid from pg_class c
            where (c.oid in (select to_regclass(unnest($1::text[]))) or relkind = 'm') and relispopulated
              and (reltuples < 0 or pg_stat_get_mod_since_analyze(c.oid) > reltuples / 10
                   or pg_relation_size(c.oid) > relpages * 1.1 * current_setting('block_size')::int
                   or reltuples > 0 and not exists (select from pg_stats s
                       where s.tablename = relname and s.schemaname = (select nspname from pg_namespace where oid = relnamespace))))
        select distinct coalesce(pg_partition_root(oid), oid::regclass) from stale";
    let quoted = |name: String| format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
    let names: Vec<String> = schema
        .tables()
        .filter_map(|id| schema.sql_name(id))
        .map(quoted)
        .collect();
    for row in target.query(sql, &[&format!("{{{}}}", names.join(","))])? {
        first_copy::analyze(target, row.text(0)?, users_path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_names_are_given_item_by_item() {
        assert_eq!(
            setting("search_path", r#""$user", "a,""b'", Public"#),
            r#"'$user', 'a,"b''', 'public'"#
        );
        assert_eq!(setting("search_path", r#""""#), "''");
        assert_eq!(setting("DateStyle", "ISO, DMY"), "'ISO, DMY'");
    }
}
