//! The database's settings: `ALTER DATABASE … SET` and `ALTER ROLE … IN DATABASE … SET`.

use txferry_core::{ErrorKind, Result};
use txferry_pgschema::Roles;
use txferry_pgwire::{Conn, Row, ident, literal};

/// The settings whose value is a list of names. The server stores such a value with its quotes, and
/// it has to be given item by item.
const LISTS_OF_NAMES: [&str; 4] = [
    "search_path",
    "temp_tablespaces",
    "session_preload_libraries",
    "local_preload_libraries",
];

/// A setting of the session's database: the role that it is for, if only one, and `name=value`.
type Setting = (Option<String>, String);

fn read(conn: &mut Conn) -> Result<Vec<Setting>> {
    let sql = "
        select rolname, unnest(setconfig)
        from pg_db_role_setting left join pg_roles r on r.oid = setrole
        where setdatabase = (select oid from pg_database where datname = current_database())";
    let setting = |row: &Row| Ok((row.opt(0).map(str::to_owned), row.text(1)?.to_owned()));
    conn.query(sql, &[])?.iter().map(setting).collect()
}

/// The source's settings, under the target's names for their roles.
fn wanted(source: &mut Conn, roles: &Roles) -> Result<Vec<Setting>> {
    let on_target = |role: String| roles.on_target(&role).to_owned();
    let settings = read(source)?.into_iter();
    Ok(settings
        .map(|(role, setting)| (role.map(on_target), setting))
        .collect())
}

/// The target's names for the roles that have settings in the source's database.
pub fn roles_named(source: &mut Conn, roles: &Roles) -> Result<Vec<String>> {
    let settings = wanted(source, roles)?.into_iter();
    Ok(settings.filter_map(|(role, _)| role).collect())
}

/// Repeats the source's settings on the target, and warns of each that it refuses. Returns how many
/// it has taken.
pub fn copy(source: &mut Conn, target: &mut Conn, roles: &Roles) -> Result<usize> {
    let mut taken = 0;
    for (role, setting) in wanted(source, roles)? {
        let has_taken = alter(target, role.as_deref(), &setting, &set_clause(&setting))?;
        taken += usize::from(has_taken);
    }
    Ok(taken)
}

/// Resets those of the target's settings that the source lacks.
pub fn reset_others(source: &mut Conn, target: &mut Conn, roles: &Roles) -> Result<()> {
    let wanted = wanted(source, roles)?;
    for (role, setting) in read(target)? {
        let is_same = |other: &Setting| other.0 == role && name_of(&other.1) == name_of(&setting);
        if !wanted.iter().any(is_same) {
            alter(target, role.as_deref(), &setting, &reset_clause(&setting))?;
        }
    }
    Ok(())
}

/// Returns false, with a warning, if the target refuses.
fn alter(target: &mut Conn, role: Option<&str>, setting: &str, clause: &str) -> Result<bool> {
    let database = target.query_one("select current_database()", &[])?;
    let mut object = format!("database {}", ident(database.text(0)?));
    if let Some(role) = role {
        object = format!("role {} in {object}", ident(role));
    }
    match target.execute(&format!("alter {object} {clause}")) {
        Err(error) if error.kind() == ErrorKind::Failed => {
            let name = name_of(setting);
            tracing::warn!("the target did not take the setting {name} of {object}: {error}");
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// The name in a `name=value` of `pg_db_role_setting`.
pub fn name_of(setting: &str) -> &str {
    setting.split('=').next().unwrap_or_default()
}

/// The end of an ALTER ROLE or ALTER DATABASE that stores this `name=value`.
pub fn set_clause(setting: &str) -> String {
    let (name, value) = setting.split_once('=').unwrap_or_default();
    format!("set {} = {}", ident(name), value_in_sql(name, value))
}

pub fn reset_clause(setting: &str) -> String {
    format!("reset {}", ident(name_of(setting)))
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
