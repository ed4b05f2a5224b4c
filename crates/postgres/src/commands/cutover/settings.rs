//! The database's settings: `ALTER DATABASE … SET` and `ALTER ROLE … IN DATABASE … SET`.

use txferry_core::{ErrorKind, Result};
use txferry_pgschema::Roles;
use txferry_pgwire::{Conn, ident, literal};

/// The settings whose value is a list of names. The server stores such a value with its quotes, and
/// it has to be given item by item.
const LISTS_OF_NAMES: [&str; 4] = [
    "search_path",
    "temp_tablespaces",
    "session_preload_libraries",
    "local_preload_libraries",
];

/// Repeats the source's settings on the target, and warns of each that it refuses. Returns how many
/// it has taken.
pub fn copy(source: &mut Conn, target: &mut Conn, roles: &Roles) -> Result<usize> {
    let list_settings = "
        select rolname, unnest(setconfig)
        from pg_db_role_setting left join pg_roles r on r.oid = setrole
        where setdatabase = (select oid from pg_database where datname = current_database())";
    let database = target.query_one("select current_database()", &[])?;
    let database = ident(database.text(0)?);
    let mut taken = 0;
    for row in source.query(list_settings, &[])? {
        let (name, value) = row.text(1)?.split_once('=').unwrap_or_default();
        let object = match row.opt(0) {
            Some(role) => {
                let role = ident(roles.on_target(role));
                format!("role {role} in database {database}")
            }
            None => format!("database {database}"),
        };
        let value = value_in_sql(name, value);
        match target.execute(&format!("alter {object} set {} = {value}", ident(name))) {
            Ok(()) => taken += 1,
            Err(error) if error.kind() == ErrorKind::Failed => {
                tracing::warn!("the target did not take the setting {name} of {object}: {error}");
            }
            Err(error) => return Err(error),
        }
    }
    Ok(taken)
}

/// A stored value as SET takes it.
fn value_in_sql(name: &str, value: &str) -> String {
    if !LISTS_OF_NAMES.contains(&name) {
        return literal(value);
    }
    let items: Vec<String> = split_list(value)
        .into_iter()
        .map(|item| literal(&unquote(item.trim())))
        .collect();
    items.join(", ")
}

/// Splits a list at the commas that are not within double quotes.
fn split_list(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut item_start = 0;
    let mut in_quotes = false;
    for (at, character) in list.char_indices() {
        if character == '"' {
            in_quotes = !in_quotes;
        } else if character == ',' && !in_quotes {
            items.push(&list[item_start..at]);
            item_start = at + 1;
        }
    }
    items.push(&list[item_start..]);
    items
}

/// The name that an SQL identifier stands for.
fn unquote(identifier: &str) -> String {
    let within_quotes = identifier
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    match within_quotes {
        Some(name) => name.replace("\"\"", "\""),
        None => identifier.to_ascii_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::value_in_sql;

    #[test]
    fn lists_of_names_are_given_item_by_item() {
        assert_eq!(
            value_in_sql("search_path", r#""$user", "a,""b'", Public"#),
            r#"'$user', 'a,"b''', 'public'"#
        );
        assert_eq!(value_in_sql("search_path", r#""""#), "''");
        assert_eq!(value_in_sql("DateStyle", "ISO, DMY"), "'ISO, DMY'");
    }
}
